from clickrank.jobs.display import print_splits
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import load_config
from clickrank.pipeline.job import preprocess


def main(path: str, overrides: list[str]) -> None:
    with Cluster() as cluster:
        splits = preprocess(load_config(path, overrides), cluster).splits
    print_splits(splits)
