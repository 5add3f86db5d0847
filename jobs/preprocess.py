from clickrank.jobs.display import print_splits
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import load_config
from clickrank.pipeline.job import preprocess
from clickrank.pipeline.workspace import in_use


def main(path: str, overrides: list[str]) -> None:
    config = load_config(path, overrides)
    with in_use(config), Cluster() as cluster:
        splits = preprocess(config, cluster).splits
    print_splits(splits, config.data)
