"""Claims a run's folders, records what its model was trained on, and deletes unneeded parts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq

from clickrank.pipeline import ownership, storage
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.checkpoints.lease import LEASE
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.joins import SIDE_TABLE_FILE
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features import counted
from clickrank.pipeline.preprocessing.fitted import SHARED_FITS
from clickrank.pipeline.preprocessing.manifest import (
    JOURNAL,
    MANIFEST,
    ROW_HASH,
    Journal,
    Manifest,
    load_journal,
    prepared_folder,
)

TRAINED_ON = "_trained_on.json"
"""The file with the manifest of the job that has the lease, and so of the kept checkpoints."""
FOR_PEOPLE = ("config.yaml", "metrics.json", "report.html")
PREPARED_FILE = r"[0-9a-f]{32}\.parquet|_rejects/[0-9a-f]{16}\.jsonl"


def claim(config: Config) -> None:
    """Marks the run's folders as clickrank's, or raises if one holds somebody else's files."""
    output, shared = config.output, config.data.prepared
    ownership.check(output, "output")
    if shared:
        ownership.check(shared, "data.prepared")
    trained_here = storage.find(storage.join(output, LEASE)) or Checkpoints(output).names()
    for name in () if trained_here else FOR_PEOPLE:
        if found := storage.find(storage.join(output, name)):
            raise ownership.foreign(found.uri, "output")
    data = config.data
    for source in [*data.train, *(data.valid or ()), *(data.test or ())]:
        if source == output or f"{source}/".startswith(f"{prepared_folder(config)}/"):
            raise UserError(f"{source} is where this run writes, so it cannot be its log too.")
    for folder in [output, *([shared, storage.join(shared, SHARED_FITS)] if shared else [])]:
        ownership.mark(folder)
    if trained_here and not storage.find(storage.join(output, TRAINED_ON)):
        with suppress(storage.Damaged):  # without that manifest, a rerun reads the raw logs
            _adopt_manifest(config)


def _adopt_manifest(config: Config) -> None:
    """Records what a format 1 run was trained on, before a newer manifest replaces its only one."""
    manifest = storage.load(storage.join(prepared_folder(config), MANIFEST), Manifest)
    latest = next(Checkpoints(config.output).committed(quiet=True), None)
    if manifest and latest and manifest.config.data.train == latest.trained.config.data.train:
        record_trained_on(config.output, manifest)


def record_trained_on(output: str, manifest: Manifest) -> None:
    storage.save(storage.join(output, TRAINED_ON), manifest)


def trained_on(output: str) -> Manifest | None:
    return storage.load(storage.join(output, TRAINED_ON), Manifest)


@contextmanager
def in_use(config: Config) -> Iterator[None]:
    """Protects the prepared data while a command without the lease prepares or reads it.

    It claims the run's folders first. If the block succeeds, it then deletes the prepared files
    that nothing needs any more.
    """
    claim(config)
    with ownership.holding(config.output, "prepared"):
        yield
    _clean_prepared(config)


def _clean_prepared(config: Config) -> None:
    """Deletes the parts of raw files that have changed, of other encoders, and of failed tasks."""
    folder, output = prepared_folder(config), config.output
    # We cannot know all that the other users of a shared folder need.
    if storage.is_folder(storage.join(folder, SHARED_FITS)):
        return
    stored = stored_files(folder)
    latest = storage.load(storage.join(folder, MANIFEST), Manifest)
    if latest is None or ownership.is_held(output, "prepared"):
        return
    manifests = [manifest for manifest in (latest, trained_on(output)) if manifest]
    encoders = {file.encoder for manifest in manifests for file in manifest.files}
    reusable = [file for file in load_journal(folder).files.values() if file.encoder in encoders]
    needed = {name for file in reusable for name in file.stored_names}
    delete_unneeded(output, folder, stored, needed.union(*map(needed_by, manifests)))


def stored_files(folder: str) -> set[str]:
    return {entry.uri[len(folder) + 1 :] for entry in storage.list_files(folder)}


def needed_by(manifest: Manifest) -> set[str]:
    """The names of the manifest's parts, side tables and counting pass in the prepared folder."""
    needed = {name for file in manifest.files for name in file.stored_names}
    needed |= {table.file for table in manifest.encoder.expansion.tables}
    return needed | ({manifest.counted} if manifest.counted else set())


def delete_unneeded(output: str, folder: str, stored: set[str], needed: set[str]) -> None:
    """Deletes those of the `stored` files that clickrank wrote and that `needed` does not name."""
    journal = load_journal(folder)
    kept = {key: f for key, f in journal.files.items() if needed.issuperset(f.stored_names)}
    if len(kept) < len(journal.files):
        # The journal is saved first, so that a command that starts now does not count on parts
        # that are about to be deleted.
        storage.save(storage.join(folder, JOURNAL), Journal(files=kept))
    passes = {None, *needed}
    unneeded = [
        name
        for name in stored - needed
        if re.fullmatch(PREPARED_FILE, name)
        or counted.folder_of(name) not in passes
        or (re.fullmatch(SIDE_TABLE_FILE, name) and name[: name.index(".arrow") + 6] not in needed)
    ]
    for name in unneeded if unneeded and not ownership.is_held(output, "prepared") else ():
        if "/" in name or _is_a_part(storage.join(folder, name)):
            storage.delete(storage.join(folder, name))


def _is_a_part(uri: str) -> bool:
    """Says whether clickrank wrote this Parquet file, judging by its columns.

    The name is not enough, because other programs also name Parquet files with 32 hex digits.
    """
    with suppress(OSError, pa.ArrowException), storage.open_file(uri) as file:
        fields = list(pq.read_schema(file))
        # Format 1 had no row hashes, but its label was always of this type.
        ours = [pa.field(ROW_HASH, pa.int64(), False), pa.field("label", pa.int8(), False)]
        return any(field in fields for field in ours)
    return False
