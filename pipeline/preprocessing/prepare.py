"""Encodes raw files and writes them as Parquet parts, skipping the files that have not changed."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from clickrank.pipeline import progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.usable import is_usable, usable_rows
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.copies import row_hashes
from clickrank.pipeline.preprocessing.manifest import (
    JOURNAL,
    ROW_HASH,
    Journal,
    Part,
    PreparedFile,
    load_journal,
    prepared_folder,
)
from clickrank.pipeline.preprocessing.scan import Encoded, Outcome, Scan, absent_from_all, work_in
from clickrank.pipeline.sources import RawFile

PART_BYTES = 96 << 20
BLOCK_ROWS = 8192
BLOCK_BYTES = 4 << 20
JOURNAL_EVERY_SECONDS = 30
PARQUET_OPTIONS = {"compression": "none", "write_statistics": False, "write_page_checksum": True}


class Written(NamedTuple):
    """What a task made of one piece."""

    parts: list[Part]
    labels: Counter[tuple[str, int]]
    """How often each binary label's column held -1, 0 and 1."""
    excluded: int
    unmatched: Counter[int]


def check_found(files: list[PreparedFile], place: str) -> None:
    """Raises if the files have no rows, or if a wanted field is in none of their records."""
    if not any(file.rows for file in files):
        which = " that meet data.where" if any(file.excluded for file in files) else ""
        raise UserError(f"{place}: {files[0].uri} has no rows{which}.")
    if absent := absent_from_all(file.absent for file in files if file.rows):
        raise UserError(f"{place}: no record of {files[0].uri} has {min(absent)!r}.")


def prepare_files(
    config: Config, encoder: Encoder, files: list[RawFile], cluster: Cluster
) -> dict[str, PreparedFile]:
    """Prepares the files that the journal cannot supply, and returns every file's record by URI."""
    folder, key = prepared_folder(config), storage.digest(encoder)
    journal = load_journal(folder)
    stored = {storage.name_of(entry.uri) for entry in storage.list_files(folder, recursive=False)}
    allowed, stale = config.data.max_bad_rows, []
    for file in files:
        known = journal.find(key, file.uri)
        if (
            known
            and known.is_from(file)
            and all(part.name in stored for part in known.parts)
            and known.rejected <= allowed
        ):
            allowed -= known.rejected
        else:
            stale.append(file)
    if stale:
        # A wrong bucket or credential should show before the work, not after it.
        storage.save(storage.join(folder, JOURNAL), journal)
        scan = Scan(encoder, encoder.wanted, partial(_write_parts, folder, encoder), allowed)
        _scan_into(journal, scan, stale, folder, cluster)
    prepared = {file.uri: found for file in files if (found := journal.find(key, file.uri))}
    rows = sum(file.rows for file in prepared.values())
    progress.say(f"Prepared {rows:,} rows; reused {len(files) - len(stale)} of {len(files)} files")
    if excluded := sum(file.excluded for file in prepared.values()):
        progress.say(f"data.where left out {excluded:,} more")
    return prepared


def _scan_into(
    journal: Journal, scan: Scan, files: list[RawFile], folder: str, cluster: Cluster
) -> None:
    cluster.expect(work_in(files))
    saved, results = time.monotonic(), []
    try:
        for file, result, outcome in scan.run(files, cluster, "Preparing"):
            results.append(result)
            if outcome:
                journal.add(_record(file, results, outcome, scan.encoder, folder))
                results = []
            if time.monotonic() - saved > JOURNAL_EVERY_SECONDS:
                storage.save(storage.join(folder, JOURNAL), journal)
                saved = time.monotonic()
    finally:
        storage.save(storage.join(folder, JOURNAL), journal)


def _record(
    file: RawFile, results: list[Written], outcome: Outcome, encoder: Encoder, folder: str
) -> PreparedFile:
    parts = [part for result in results for part in result.parts]
    seen = sum((result.labels for result in results), Counter())
    for column in encoder.columns:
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
        encoder=storage.digest(encoder),
        rows=sum(part.rows for part in parts),
        clicks=seen["label", 1],
        excluded=sum(result.excluded for result in results),
        unmatched=sum((result.unmatched for result in results), Counter()),
        rejected=len(outcome.bad_rows),
        rejects=rejects,
        absent=sorted(outcome.absent or ()),
        parts=parts,
    )


def _write_parts(folder: str, encoder: Encoder, chunks: Iterator[Encoded]) -> Written:
    extras = {column.name for column in encoder.extras}
    labels = [column for column in encoder.columns if column.is_label]
    parts, held, held_bytes, excluded = [], [], 0, 0
    seen: Counter[tuple[str, int]] = Counter()
    unmatched: Counter[int] = Counter()
    for _, rows, encoded, bad in chunks:
        table = usable_rows(encoded, bad)
        for place, mask in rows.unmatched.items():
            unmatched[place] += int(mask[is_usable(encoded, bad)].sum())
        excluded += len(encoded) - len(table) - len(bad)
        for name in (column.name for column in labels if column.kind == "label"):
            values, index = table[name].to_numpy(), table.schema.get_field_index(name)
            seen.update({(name, value): int((values == value).sum()) for value in (-1, 0, 1)})
            table = table.set_column(index, table.field(index), pa.array(values.clip(0)))
        trained = table.drop_columns(list(extras))
        hashes = row_hashes(trained.drop_columns([c.name for c in labels]).columns, len(table))
        held.append(table.append_column(pa.field(ROW_HASH, pa.int64(), False), pa.array(hashes)))
        held_bytes += trained.nbytes
        if held_bytes >= PART_BYTES:
            parts.append(_write_part(folder, pa.concat_tables(held), extras))
            held, held_bytes = [], 0
    if sum(map(len, held)):
        parts.append(_write_part(folder, pa.concat_tables(held), extras))
    return Written(parts, seen, excluded, unmatched)


def _write_part(folder: str, table: pa.Table, extras: set[str]) -> Part:
    content, size = xxhash.xxh3_128(), 0
    for column in table.drop_columns([*extras, ROW_HASH]).columns:
        is_list = pa.types.is_list(column.type)
        for flat in (pa.ListArray.value_lengths, pa.ListArray.flatten) if is_list else (None,):
            for chunk in column.chunks:
                values = (flat(chunk) if flat else chunk).to_numpy()
                content.update(values)
                size += values.nbytes
    block_rows = int(np.clip(BLOCK_BYTES * len(table) // size, 64, BLOCK_ROWS))
    sink = pa.BufferOutputStream()
    # Dictionaries shrink ids as much as zstd does, and are three times as fast to read.
    varied = ("number_", "vector_", "time", "date_", ROW_HASH)
    repetitive = [name for name in table.column_names if not name.startswith(varied)]
    repetitive += [f"{name}.list.element" for name in repetitive]
    pq.write_table(table, sink, block_rows, use_dictionary=repetitive, **PARQUET_OPTIONS)
    name = f"{xxhash.xxh3_128_hexdigest(stored := sink.getvalue())}.parquet"
    storage.write(storage.join(folder, name), [stored])
    return Part(
        name=name,
        rows=len(table),
        block_rows=block_rows,
        content=content.hexdigest(),
        distinct_rows=len(table[ROW_HASH][:1000].unique()),
    )
