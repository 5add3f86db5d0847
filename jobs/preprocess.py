from clickrank.jobs.display import print_table
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import load_config
from clickrank.pipeline.job import preprocess


def main(path: str, overrides: list[str]) -> None:
    with Cluster() as cluster:
        splits = preprocess(load_config(path, overrides), cluster).splits
    named = {"train": splits.train, "valid": splits.valid, "test": splits.test}
    print_table(["", "rows", "clicks"], ([n, s.rows, s.clicks] for n, s in named.items()))
