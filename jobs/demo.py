import yaml

from clickrank.jobs import train
from clickrank.pipeline import storage
from clickrank.pipeline.config.load import checked_uri
from clickrank.pipeline.data.synthetic import synthetic_log

ROWS = 100_000


def main(output: str, overrides: list[str]) -> None:
    output = checked_uri(output)
    log, path = storage.join(output, "synthetic.csv"), storage.join(output, "demo.yaml")
    settings = {
        "output": output,
        "data": {"train": log, "label": "clicked"},
        "features": {
            "dense": ["price"],
            "sparse": ["user", "ad", "site", "position", {"name": "topics", "separator": "|"}],
        },
        "evaluation": {"slices": ["position"], "user": "user"},
    }
    storage.write(log, [synthetic_log(ROWS).write_csv().encode()])
    storage.write(path, [yaml.safe_dump(settings, sort_keys=False).encode()])
    print(f"This log is synthetic: {ROWS:,} made-up rows. Its config is {path}", flush=True)
    train.main(path, overrides, restart=True)
