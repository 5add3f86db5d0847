"""Writes the encoded rows of a piece, or of a pack of small files, as Parquet parts."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from clickrank.pipeline import storage
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.usable import is_usable, usable_rows
from clickrank.pipeline.preprocessing.copies import fingerprint, row_hashes
from clickrank.pipeline.preprocessing.manifest import ROW_HASH, Part
from clickrank.pipeline.preprocessing.scan import Encoded

PART_BYTES = 96 << 20
MOST_FINGERPRINTED_ROWS = 100_000
BLOCK_ROWS = 8192
BLOCK_BYTES = 4 << 20
PARQUET_OPTIONS = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
ROWS, EXCLUDED, UNMATCHED = "rows", "excluded", "unmatched"


class Written(NamedTuple):
    """What a task made of one piece or pack."""

    parts: list[Part]
    counts: dict[Any, list[int]]
    """A number for each file under each of these keys: `ROWS`, `EXCLUDED`, `UNMATCHED` with a side
    table's place, and a binary label's column with one of the values -1, 0 and 1."""
    fingerprints: list[str | None]


def write_parts(folder: str, encoder: Encoder, chunks: Iterator[Encoded]) -> Written:
    extras = {column.name for column in encoder.extras}
    labels = [column for column in encoder.columns if column.is_label]
    parts, held, held_bytes = [], [], 0
    counts: dict[Any, Any] = defaultdict(int)
    hashed: list[np.ndarray] = []
    keeps_hashes = False
    for chunk, rows, encoded, bad in chunks:
        table, usable = usable_rows(encoded, bad), is_usable(encoded, bad)
        files = np.searchsorted(np.cumsum(chunk.file_rows), rows.origins, "right")
        excluded, kept = ~usable, files[usable]
        excluded[bad] = False
        counted: dict[Any, np.ndarray] = {ROWS: kept, EXCLUDED: files[excluded]}
        counted |= {(UNMATCHED, at): files[mask & usable] for at, mask in rows.unmatched.items()}
        for name in (column.name for column in labels if column.kind == "label"):
            values, index = table[name].to_numpy(), table.schema.get_field_index(name)
            counted |= {(name, value): kept[values == value] for value in (-1, 0, 1)}
            table = table.set_column(index, table.field(index), pa.array(values.clip(0)))
        for key, own in counted.items():
            counts[key] += np.bincount(own, minlength=len(chunk.file_rows) or 1)
        trained = table.drop_columns(list(extras))
        hashes = row_hashes(trained.drop_columns([c.name for c in labels]).columns, len(table))
        if keeps_hashes := bool(chunk.file_rows) or counts[ROWS][0] <= MOST_FINGERPRINTED_ROWS:
            hashed.append(
                np.array([hashes, row_hashes((table[c.name] for c in labels), len(table))])
            )
        held.append(table.append_column(pa.field(ROW_HASH, pa.int64(), False), pa.array(hashes)))
        held_bytes += trained.nbytes
        if held_bytes >= PART_BYTES:
            parts.append(_write_part(folder, pa.concat_tables(held), extras))
            held, held_bytes = [], 0
    if sum(map(len, held)):
        parts.append(_write_part(folder, pa.concat_tables(held), extras))
    listed = {key: numbers.tolist() for key, numbers in counts.items()}
    return Written(parts, listed, _fingerprints(hashed, listed) if keeps_hashes else [None])


def _fingerprints(hashed: list[np.ndarray], counts: dict[Any, list[int]]) -> list[str | None]:
    (rows, labels), sizes = np.hstack(hashed), counts[ROWS]
    spans, clicks = pairwise(np.cumsum([0, *sizes])), counts.get(("label", 1), [0] * len(sizes))
    return [fingerprint(rows[a:b], labels[a:b], n) for (a, b), n in zip(spans, clicks, strict=True)]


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
    repetitive = list(filter(_is_repetitive, table.column_names))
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


def _is_repetitive(name: str) -> bool:
    """A dictionary shrinks such a column as much as zstd would, and reads three times as fast."""
    return not name.startswith(("number_", "vector_", "time", "date_", ROW_HASH))
