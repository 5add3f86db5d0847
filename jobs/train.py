from functools import partial
from typing import Any

from clickrank.jobs.display import print_metrics
from clickrank.pipeline.config import Config, load_config
from clickrank.pipeline.job import for_training
from clickrank.pipeline.training.launch import launch


def train(config: Config, restart: bool = False) -> dict[str, Any] | None:
    return launch(config.train, partial(for_training, config, restart))


def main(path: str, overrides: list[str], restart: bool = False) -> None:
    config = load_config(path, overrides)
    print_metrics(train(config, restart), config.output)
