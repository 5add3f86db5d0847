from functools import partial

from clickrank.jobs.display import print_metrics
from clickrank.pipeline.config import load_config
from clickrank.pipeline.job import for_evaluation
from clickrank.pipeline.training.launch import launch


def main(path: str, overrides: list[str]) -> None:
    config = load_config(path, overrides)
    print_metrics(launch(config.train, partial(for_evaluation, config)), config.output)
