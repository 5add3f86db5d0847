import tempfile

from clickrank.jobs.display import percent, print_splits, print_table
from clickrank.pipeline import defaults, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config, load_config, parse_config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.load import changed, checked_uri, with_overrides
from clickrank.pipeline.data.carve import carve
from clickrank.pipeline.data.manifest import MANIFEST, Manifest, prepared_folder
from clickrank.pipeline.data.prepare import find_logs, prepare, with_declared_lists
from clickrank.pipeline.data.profile import profile
from clickrank.pipeline.drafting.draft import draft
from clickrank.pipeline.errors import UserError


def main(path: str, label: str | None, overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory(prefix="clickrank-") as scratch, Cluster() as cluster:
        folder, manifest = _stored(checked_uri(path)) or _prepared(
            _config(path, label, overrides, scratch), cluster
        )
        splits = carve(manifest.config.data, manifest, folder, scratch, cluster)
        chosen = defaults.choose(manifest.config, splits.train.rows, splits.train.clicks)
        features = defaults.filled(manifest.config, chosen).features
        found = list(profile(features, splits, cluster))
    print_splits(splits)
    print()
    header = ["feature", "kind", "missing", "distinct", "coverage", "unseen in valid"]
    rows = (
        [f.name, f.kind, percent(f.missing), f.distinct, percent(f.coverage), percent(f.unseen)]
        for f in found
    )
    print_table(header, rows, text_columns=2)


def _stored(uri: str) -> tuple[str, Manifest] | None:
    for folder in () if storage.find(uri) else (uri, storage.join(uri, "prepared")):
        if manifest := storage.load(storage.join(folder, MANIFEST), Manifest):
            return folder, manifest
    return None


def _config(path: str, label: str | None, overrides: list[str], scratch: str) -> Config:
    if path.endswith((".yaml", ".yml")):
        return load_config(path, overrides)
    if label is None:
        raise UserError(f"{path} is neither a config nor prepared data. For a log, give --label.")
    drafted = draft(checked_uri(path), label, with_overrides(FileFormat(), overrides))
    for reason, names in drafted.left_out.items():
        print(f"Left out, {reason}: {', '.join(map(repr, names))}")
    return changed(parse_config(drafted.settings), {"output": scratch})


def _prepared(config: Config, cluster: Cluster) -> tuple[str, Manifest]:
    logs = find_logs(config)
    return prepared_folder(config), prepare(
        with_declared_lists(config, logs["train"][0]), logs, cluster
    )
