import tempfile
from contextlib import ExitStack

from clickrank.jobs.display import percent, print_splits, print_table, show
from clickrank.pipeline import defaults, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config, load_config, parse_config
from clickrank.pipeline.config.data import CATALOG_SCHEME, FileFormat
from clickrank.pipeline.config.load import changed, checked_source, with_overrides
from clickrank.pipeline.drafting.draft import draft
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import with_counters
from clickrank.pipeline.preprocessing.glance import glance
from clickrank.pipeline.preprocessing.logs import prepare
from clickrank.pipeline.preprocessing.manifest import MANIFEST, Manifest, prepared_folder
from clickrank.pipeline.preprocessing.profile import profile
from clickrank.pipeline.preprocessing.side_tables import unmatched_shares
from clickrank.pipeline.preprocessing.splitting import make_splits
from clickrank.pipeline.workspace import in_use


def main(path: str, label: str | None, overrides: list[str]) -> None:
    with ExitStack() as exits:
        scratch = exits.enter_context(tempfile.TemporaryDirectory(prefix="clickrank-"))
        cluster = exits.enter_context(Cluster())
        if stored := _stored(checked_source(path)):
            folder, manifest = stored
        else:
            config = _config(path, label, overrides, scratch)
            exits.enter_context(in_use(config))
            folder, manifest = prepared_folder(config), prepare(config, cluster)
        splits = make_splits(manifest.config.data, manifest, folder, scratch, cluster)
        _, splits = with_counters(manifest, splits, folder, cluster)
        chosen = defaults.choose(
            manifest.config, splits.train, None, glance(manifest.config.features, splits.train)
        )
        found = list(profile(defaults.filled(manifest.config, chosen), splits, cluster))
    print_splits(splits, manifest.config.data)
    for place, share in unmatched_shares(manifest.encoder, manifest.files).items():
        show(f"Unmatched in {manifest.config.data.join[place].table[0]}: {percent(share)} of rows")
    print()
    header = ["feature", "kind", "missing", "distinct", "coverage", "unseen in valid"]
    rows = (
        [f.name, f.kind, percent(f.missing), f.distinct, percent(f.coverage), percent(f.unseen)]
        for f in found
    )
    print_table(header, rows, text_columns=2)


def _stored(uri: str) -> tuple[str, Manifest] | None:
    for folder in (
        ()
        if uri.startswith(CATALOG_SCHEME) or storage.find(uri)
        else (uri, storage.join(uri, "prepared"))
    ):
        if manifest := storage.load(storage.join(folder, MANIFEST), Manifest):
            return folder, manifest
    return None


def _config(path: str, label: str | None, overrides: list[str], scratch: str) -> Config:
    if path.endswith((".yaml", ".yml")):
        return load_config(path, overrides)
    if label is None:
        raise UserError(f"{path} is neither a config nor prepared data. For a log, give --label.")
    drafted = draft(checked_source(path), label, with_overrides(FileFormat(), overrides))
    for reason, names in drafted.left_out.items():
        show(f"Left out, {reason}: {', '.join(map(repr, names))}")
    return changed(parse_config(drafted.settings), {"output": scratch})
