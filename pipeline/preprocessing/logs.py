"""Finds and prepares a config's logs, and records them in a manifest.

A rerun or an evaluation reuses the splits of an earlier manifest where it can, so that it still
works after the raw logs have expired.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from clickrank.pipeline import progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.encoding import joins
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.expansion import Expansion
from clickrank.pipeline.encoding.settle import settle
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.manifest import (
    MANIFEST,
    REJECTS,
    SPLITS,
    Manifest,
    PreparedFile,
    SplitName,
    prepared_folder,
)
from clickrank.pipeline.preprocessing.prepare import check_found, prepare_files
from clickrank.pipeline.preprocessing.side_tables import (
    check_matched,
    found_in,
    report_unmatched,
    with_side_tables,
)
from clickrank.pipeline.sources import RawFile, find_files, list_columns, mixed
from clickrank.pipeline.sources.packs import packs_of
from clickrank.pipeline.sources.tables import TableFinder

Logs = dict[SplitName, list[RawFile]]


class EarlierRun(NamedTuple):
    """The encoder and manifest that a model was trained with, for a rerun or an evaluation.

    Raw logs expire, so a split is taken from this manifest for as long as its sources show no new
    or changed file. The flags let the caller keep the recorded data in more cases than that.
    """

    encoder: Encoder
    manifest: Manifest | None
    same_snapshot: bool = False
    """Whether to keep the recorded rows of a Delta, Iceberg or side table that has changed."""
    same_training_files: bool = False
    """Whether to stay with the recorded training files, whatever `data.train` now holds."""
    scores_training_files: bool = True
    """Whether held-out rows are split off from the training files.

    If they are, those files need the extra columns that evaluation reads.
    """


def prepare(config: Config, cluster: Cluster, earlier: EarlierRun | None = None) -> Manifest:
    """Prepares the logs of every split, then saves and returns their manifest.

    Use the manifest's config from then on, because it marks as lists the features that the log
    declares as lists.
    """
    folder = prepared_folder(config)
    if earlier:
        encoder = _encoder_after(earlier, config)
        recalled, logs = _recall(config, encoder, earlier)
    else:
        recalled, logs = {}, find_logs(config)
    files = list({file.uri: file for found in logs.values() for file in found}.values())
    if not earlier:
        config, encoder = first_encoder(config, files)
    prepared = prepare_files(config, encoder, _packs(logs, earlier), cluster) if files else {}
    splits = recalled | {split: [prepared[f.uri] for f in found] for split, found in logs.items()}
    recorded = earlier.manifest.snapshots if recalled and earlier and earlier.manifest else {}
    manifest = Manifest(
        config=config,
        encoder=encoder,
        splits={split: splits[split] for split in SPLITS if split in splits},
        snapshots=snapshots_of(files) | recorded,
    )
    for split, listed in manifest.splits.items():
        check_found(listed, f"data.{split}")
        report_unmatched(config, encoder, listed, f"data.{split}")
    check_matched(config, encoder, manifest.splits["train"])
    _gather_rejects(folder, manifest.files)
    storage.save(storage.join(folder, MANIFEST), manifest)
    return manifest


def _packs(logs: Logs, earlier: EarlierRun | None) -> list[list[RawFile]]:
    """A pack lies within one split. A run that goes on must get the same parts as it had before."""
    identities = {file.uri: storage.identity(file.uri) for own in logs.values() for file in own}
    uses = Counter(identities[file.uri] for own in logs.values() for file in own)
    alone = {uri for uri, identity in identities.items() if uses[identity] > 1}
    if earlier and earlier.manifest:
        alone |= {file.uri for file in earlier.manifest.files if not file.pack}
    if earlier and not (earlier.manifest and any(file.pack for file in earlier.manifest.files)):
        alone |= {file.uri for file in logs.get("train", []) + logs.get("valid", [])}
    packs = {pack[0].uri: pack for own in logs.values() for pack in packs_of(own, alone)}
    return list(packs.values())


def first_encoder(config: Config, files: list[RawFile]) -> tuple[Config, Encoder]:
    """Returns the encoder for a new model, and the config with the lists that the log declares."""
    new = [name for name, found in config.data.explode.items() if name != found.column]
    known = [*new, *(found.column for found in config.data.explode.values())]
    for name in set(new) & {*(found_in(files[0], config.data.file_format, known) if new else ())}:
        raise UserError(
            f"data.explode: the log already has a column {name!r}, which scoring would take for "
            "the candidate's. Give the new column another name."
        )
    joined = with_side_tables(Encoder.for_training(config), config, files[0]).expansion
    config = _with_declared_lists(config, files[0], joined)
    encoder = Encoder.for_training(config).model_copy(update={"expansion": joined})
    return config, settle(encoder, files)


def _encoder_after(earlier: EarlierRun, config: Config) -> Encoder:
    """Takes the side tables as they are now or, if one has expired, as training had them."""
    encoder = Encoder.for_training(config, like=earlier.encoder)
    listed = enumerate(config.data.join)
    if all(find_files(join.table, f"data.join.{place}.table", True) for place, join in listed):
        return with_side_tables(encoder, config, None)
    return encoder.with_expansion(
        tables=earlier.encoder.expansion.tables, folder=prepared_folder(config)
    )


def snapshots_of(files: list[RawFile]) -> dict[str, str]:
    return {file.in_table.table: file.in_table.snapshot for file in files if file.in_table}


def find_logs(
    config: Config, splits: Collection[SplitName] = SPLITS, missing_ok: Collection[SplitName] = ()
) -> Logs:
    """Lists the raw files of each split, leaving held-out files out of the training split."""
    tables = TableFinder()
    logs = {
        split: find_files(sources, f"data.{split}", split in missing_ok, tables)
        for split in splits
        if (sources := getattr(config.data, split))
    }
    # A folder or glob in data.train may well take in the held-out files too.
    held_out = {storage.identity(f.uri) for split in logs if split != "train" for f in logs[split]}
    train = logs.get("train", [])
    rest = [file for file in train if storage.identity(file.uri) not in held_out]
    if len(rest) < len(train) and (rest or "train" in missing_ok):
        progress.say(f"Not training on {len(train) - len(rest)} held-out file(s)")
        logs["train"] = rest
    return logs


def _recall(
    config: Config, encoder: Encoder, earlier: EarlierRun
) -> tuple[dict[SplitName, list[PreparedFile]], Logs]:
    """Returns the splits that the earlier manifest can supply, and the raw files of the others."""
    usable = _still_prepared(config, encoder, earlier)
    fixed = ["train"] if earlier.same_training_files and "train" in usable else []
    try:
        logs = find_logs(config, [split for split in SPLITS if split not in fixed], usable)
    except UserError as error:
        if "train" in usable or not str(error).startswith("data.train: no file"):
            raise
        raise UserError(
            f"{error} The raw log is needed because the prepared one is gone, or lacks a column "
            "that this config reads, such as a new slice."
        ) from None
    for split, files in list(usable.items()):
        known, found = {file.uri: file for file in files}, logs.get(split, [])
        edited = [f for f in found if f.uri not in known or not known[f.uri].is_from(f)]
        # A table that has lost files has had rows deleted; a folder has only let them expire.
        moved_on = any(file.in_table for file in found) and (edited or len(found) < len(files))
        if any(not file.in_table for file in edited) or (moved_on and not earlier.same_snapshot):
            del usable[split]
        elif logs.pop(split, None) is not None and (moved_on or len(found) < len(files)):
            progress.say(
                f"data.{split} no longer has all that it had, so its prepared rows are used"
            )
    if empty := next((split for split, found in logs.items() if not found), None):
        raise UserError(f"data.{empty} has no files.")
    return usable, logs


def _still_prepared(
    config: Config, encoder: Encoder, earlier: EarlierRun
) -> dict[SplitName, list[PreparedFile]]:
    """Returns the earlier splits that suit this config and whose parts are all still stored."""
    if (manifest := earlier.manifest) is None:
        return {}
    before = manifest.encoder
    if any(getattr(before, k) != getattr(encoder, k) for k in ("written", "columns", "derivation")):
        return {}
    if before.expansion.tables != encoder.expansion.tables and not earlier.same_snapshot:
        return {}
    stored = {storage.name_of(e.uri) for e in storage.list_files(prepared_folder(config), False)}
    has_extras, usable = set(encoder.extras) <= set(before.extras), {}
    for split, files in manifest.splits.items():
        fixed = split == "train" and earlier.same_training_files
        if (
            (fixed or getattr(config.data, split) == getattr(manifest.config.data, split))
            and (has_extras or (split == "train" and not earlier.scores_training_files))
            and all(part.name in stored for file in files for part in file.parts)
        ):
            usable[split] = files
    return usable


def _with_declared_lists(config: Config, file: RawFile, expansion: Expansion) -> Config:
    """Returns a config in which a feature is a list if the file's schema says that it is one."""
    config = config.model_copy(deep=True)
    plain = [f for f in config.features.sparse if not f.multi_valued and not f.part]
    derived = Encoder.for_training(config).derivation.columns
    raw = [f.source for f in plain if f.source not in derived and f.source not in expansion.made]
    lists = list_columns(file, config.data.file_format, raw)
    for table in expansion.tables:
        cells = joins.fetch(storage.join(expansion.folder, table.file)).cells
        lists |= {column.name for column in cells if "list" in mixed.by_type(column)} - {*derived}
    lists |= {name for name, found in derived.items() if found.compiled.dtype == pl.List}
    for feature in plain:
        feature.is_list = feature.source in lists
    return changed(config, {})


def _gather_rejects(folder: str, files: list[PreparedFile]) -> None:
    rejected = {file.rejects: file.rejected for file in files if file.rejects}
    target = storage.join(folder, REJECTS)
    if rejected:
        storage.write(target, (storage.read(storage.join(folder, name)) for name in rejected))
        progress.say(f"Set {sum(rejected.values()):,} bad rows aside in {target}")
    else:
        storage.delete(target)
