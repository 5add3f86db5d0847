from clickrank.jobs.display import show
from clickrank.pipeline.config.load import checked_source, checked_uri
from clickrank.pipeline.serving.bundle import find_bundle, format_of_logs
from clickrank.pipeline.serving.predict import predict
from clickrank.pipeline.sources import find_files


def main(
    path: str,
    log: str,
    to: str,
    keep: list[str],
    max_bad_rows: int,
    overrides: list[str],
    force: bool = False,
    where: bool = False,
) -> None:
    (folder, bundle), files = (
        find_bundle(checked_uri(path)),
        find_files([checked_source(log)], "LOG"),
    )
    written = format_of_logs(bundle, files[0], overrides)
    target = checked_uri(to)
    rows = predict(folder, bundle, files, written, target, keep, max_bad_rows, force, where)
    show(f"Wrote {rows:,} rows to {to}")
