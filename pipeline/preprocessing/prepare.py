"""Prepares the raw files that have changed, and keeps a journal of all that are prepared."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from clickrank.pipeline import progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.manifest import (
    JOURNAL,
    Journal,
    PreparedFile,
    load_journal,
    parts_of,
    prepared_folder,
)
from clickrank.pipeline.preprocessing.part_writer import (
    EXCLUDED,
    ROWS,
    UNMATCHED,
    Written,
    write_parts,
)
from clickrank.pipeline.preprocessing.scan import Outcome, Scan, absent_from_all, work_in
from clickrank.pipeline.sources import RawFile
from clickrank.pipeline.sources.packs import is_small

JOURNAL_EVERY_SECONDS = 30


def check_found(files: list[PreparedFile], place: str) -> None:
    """Raises if the files have no rows, or if a wanted field is in none of their records."""
    if not any(file.rows for file in files):
        which = " that meet data.where" if any(file.excluded for file in files) else ""
        raise UserError(f"{place}: {files[0].uri} has no rows{which}.")
    if absent := absent_from_all(file.absent for file in files if file.rows):
        raise UserError(f"{place}: no record of {files[0].uri} has {min(absent)!r}.")


def prepare_files(
    config: Config, encoder: Encoder, packs: Sequence[list[RawFile]], cluster: Cluster
) -> dict[str, PreparedFile]:
    """Prepares the files that the journal cannot supply, and returns every file's record by URI.

    The files of a pack may share their parts, so the caller must use all of their records or none.
    """
    folder, key = prepared_folder(config), storage.digest(encoder)
    journal = load_journal(folder)
    stored = {storage.name_of(entry.uri) for entry in storage.list_files(folder, recursive=False)}
    allowed, stale = config.data.max_bad_rows, []
    for pack in packs:
        known = [k for file in pack if (k := journal.find(key, file.uri)) and k.is_from(file)]
        rejected = sum(file.rejected for file in known)
        if (
            len(known) == len(pack)
            and {file.pack for file in known} in ({None}, {_digest(pack)})
            and all(part.name in stored for part in parts_of(known))
            and rejected <= allowed
        ):
            allowed -= rejected
        else:
            stale.append(pack)
    if stale:
        # A wrong bucket or credential should show before the work, not after it.
        storage.save(storage.join(folder, JOURNAL), journal)
        scan = Scan(encoder, encoder.wanted, partial(write_parts, folder, encoder), allowed)
        _scan_into(journal, scan, stale, folder, cluster)
    uris = [file.uri for pack in packs for file in pack]
    prepared = {uri: found for uri in uris if (found := journal.find(key, uri))}
    reused = len(uris) - sum(map(len, stale))
    rows = sum(file.rows for file in prepared.values())
    progress.say(f"Prepared {rows:,} rows; reused {reused} of {len(uris)} files")
    if excluded := sum(file.excluded for file in prepared.values()):
        progress.say(f"data.where left out {excluded:,} more")
    return prepared


def _digest(pack: list[RawFile]) -> str:
    """A table never changes a file that it has written, so the time of such a file is left out."""
    members = [(file.uri, file.size, file.revision or file.modified_ns) for file in pack]
    return storage.digest(members) if len(pack) > 1 else ""


def _scan_into(
    journal: Journal, scan: Scan, packs: list[list[RawFile]], folder: str, cluster: Cluster
) -> None:
    cluster.expect(work_in(packs))
    saved, key = time.monotonic(), storage.digest(scan.encoder)
    pack_digests = (digest for pack in packs for digest in [_digest(pack)] * len(pack))
    results: list[Written] = []
    try:
        for file, result, outcome in scan.run(packs, cluster, "Preparing"):
            if result is not None:
                results.append(result)
            if outcome:
                if not outcome.member:  # the others in a pack share the result of its first file
                    written, results = results, []
                digests = key, next(pack_digests)
                journal.add(_record(file, written, outcome, scan.encoder, folder, *digests))
            if time.monotonic() - saved > JOURNAL_EVERY_SECONDS:
                storage.save(storage.join(folder, JOURNAL), journal)
                saved = time.monotonic()
    finally:
        storage.save(storage.join(folder, JOURNAL), journal)


def _record(
    file: RawFile,
    results: list[Written],
    outcome: Outcome,
    encoder: Encoder,
    folder: str,
    encoder_digest: str,
    pack_digest: str,
) -> PreparedFile:
    parts, member = [part for result in results for part in result.parts], outcome.member
    seen: Counter[Any] = Counter()
    for result in results:
        seen.update({key: numbers[member] for key, numbers in result.counts.items()})
    for column in (column for column in encoder.columns if column.kind == "label"):
        if seen[column.name, -1] and seen[column.name, 0]:
            raise UserError(f"{file.uri}: the label {column.source!r} holds -1, 0 and 1.")
    rejects = None
    if outcome.bad_rows:
        rejects = f"_rejects/{storage.digest(file.uri, file.revision, encoder)}.jsonl"
        records = (
            {"file": file.uri, outcome.unit: bad.line, "reason": bad.reason, "text": bad.text}
            for bad in outcome.bad_rows
        )
        storage.write(
            storage.join(folder, rejects), (f"{json.dumps(r)}\n".encode() for r in records)
        )
    return PreparedFile(
        uri=file.uri,
        size=file.size,
        modified_ns=file.modified_ns,
        revision=file.revision,
        rows=seen[ROWS],
        clicks=seen["label", 1],
        excluded=seen[EXCLUDED],
        unmatched={t.place: n for t in encoder.expansion.tables if (n := seen[UNMATCHED, t.place])},
        rejected=len(outcome.bad_rows),
        rejects=rejects,
        absent=sorted(outcome.absent or ()),
        parts=[] if member else parts,
        packed_in=[part.name for part in parts if len(results[0].fingerprints) > 1],
        fingerprint=results[0].fingerprints[member] if is_small(file) else None,
        encoder=encoder_digest,
        pack=pack_digest,
    )
