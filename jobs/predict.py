from clickrank.pipeline.config.load import checked_uri
from clickrank.pipeline.data.raw import find_files
from clickrank.pipeline.serving.bundle import find_bundle, format_of_logs
from clickrank.pipeline.serving.predict import predict


def main(
    path: str, log: str, to: str, keep: list[str], max_bad_rows: int, overrides: list[str]
) -> None:
    (folder, bundle), files = find_bundle(checked_uri(path)), find_files([checked_uri(log)], "LOG")
    written = format_of_logs(bundle, files[0], overrides)
    rows = predict(folder, bundle, files, written, checked_uri(to), keep, max_bad_rows)
    print(f"Wrote {rows:,} rows to {to}")
