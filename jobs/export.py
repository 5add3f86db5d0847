from rich.filesize import decimal

from clickrank.jobs.display import show
from clickrank.pipeline.config.load import checked_uri, load_config
from clickrank.pipeline.serving.bundle import Precision


def main(path: str, overrides: list[str], to: str, precision: Precision) -> None:
    config = load_config(path, overrides)
    from clickrank.pipeline.training.export import export

    bundle = export(config.output, checked_uri(to), precision, config.serving.weights)
    size = decimal(sum(file.size for file in bundle.files.values()))
    show(f"Wrote {bundle.origin.model} to {to}: version {bundle.version}, {size}")
