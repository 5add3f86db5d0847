"""Stores the counters and histories of prepared rows, beside those rows and in the same order.

A row's values depend on the whole log, so they are not in its prepared part. Each pass has a folder
of its own, named by all that it depends on, with a file for each part and the state that it leaves.
"""

import io
import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from clickrank.pipeline import large_files, progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.encoding import times
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.backfill import ROWS_A_BATCH, WORK_A_ROW, Answered, Backfill
from clickrank.pipeline.features.state import EARLIEST, STATE, CountedState, StateIndex
from clickrank.pipeline.features.trackers import PERIOD
from clickrank.pipeline.features.tracking import Tracking
from clickrank.pipeline.preprocessing.manifest import Part
from clickrank.pipeline.preprocessing.part_writer import PARQUET_OPTIONS
from clickrank.pipeline.preprocessing.side_tables import SERIAL_DATES
from clickrank.pipeline.preprocessing.split import (
    Block,
    Segment,
    Split,
    blocks_of,
    in_tasks,
    read_blocks,
)

COUNTED = "_counted"
INDEX = "_index.json"
STATE_FILES = rf"{INDEX}|{STATE}{large_files.VOLUME_ENDING}"
COUNTED_FILE = rf"({COUNTED}/[0-9a-f]{{16}})/([0-9a-f]{{32}}\.parquet|{STATE_FILES})"
ROWS_REMEMBERED = 2_000_000
"""A state keeps the ticks of the held-out rows one by one, but of no more rows than this."""
TIME_STEP = 64
SERIAL_SPAN = 3650 * 10**6
"""Ten years of serial dates, which as seconds are about an hour."""
BLOCKS_AT_ONCE = 4


class CountedIndex(storage.Stored):
    """The record of a finished pass. It is written last."""

    state: StateIndex


def load_index(prepared: str, counted: str) -> StateIndex:
    uri = storage.join(prepared, counted, INDEX)
    if (stored := storage.load(uri, CountedIndex)) is None:
        raise storage.Damaged(f"{uri} is missing. `clickrank run` computes it again.")
    return stored.state


def state_uri(prepared: str, counted: str) -> str:
    return storage.join(prepared, counted, STATE)


def delete_state(prepared: str, counted: str) -> None:
    """The rows' own files stay, since later days count their ids."""
    storage.delete(storage.join(prepared, counted, INDEX))
    storage.delete_matching(storage.join(prepared, counted), STATE_FILES)


def folder_of(file: str) -> str | None:
    """The pass that a file of the prepared folder belongs to, if any."""
    found = re.fullmatch(COUNTED_FILE, file)
    return found[1] if found else None


def with_counted(segment: Segment, counted: str) -> Segment:
    parts = [p.model_copy(update={"counted": f"{counted}/{p.name}"}) for p in segment.parts]
    return segment.model_copy(update={"parts": parts})


def split_with_counted(split: Split, counted: str) -> Split:
    segments = [with_counted(segment, counted) for segment in split.segments]
    return Split.model_validate(split.model_dump() | {"segments": segments})


def count(
    tracking: Tracking,
    prepared: str,
    parts: list[Part],
    settled: Sequence[Segment],
    cluster: Cluster,
    base: str | None = None,
) -> str:
    """Counts the parts' rows, unless that is already done, and returns the pass's subfolder.

    It goes on from the state of the pass `base`, if there is one. `settled` are the rows whose
    ticks the new state need not keep apart, which are those that are trained on.
    """
    rules = [segment.rule.model_dump(include={"by", "low", "high"}) for segment in settled]
    inputs = [[part.name for part in s.parts] for s in (Segment(parts=parts), *settled)]
    counted = f"{COUNTED}/{storage.digest(tracking, inputs, rules, base)}"
    folder = storage.join(prepared, counted)
    if {INDEX, STATE, *(part.name for part in parts)} <= set(storage.list_names(folder)):
        return counted
    started, rows = time.perf_counter(), sum(part.rows for part in parts)
    cluster.expect(work := rows * len(tracking.trackers) * WORK_A_ROW, held_bytes=work)
    earlier = (
        CountedState.fetch(load_index(prepared, base), state_uri(prepared, base)) if base else None
    )
    batches = list(_batches(prepared, parts))
    since, until = _extent(prepared, batches, settled, cluster)
    until = max(until, earlier.described.until if earlier else EARLIEST)
    since = (since - since % tracking.refresh) // PERIOD * PERIOD
    horizon = max(since // tracking.refresh, earlier.described.horizon if earlier else EARLIEST)
    backfill = Backfill(tracking, batches, _load, rows, cluster, earlier, horizon=horizon)
    list(backfill.results(partial(_write, folder), "Counting events"))
    records, checksum = [0] * len(tracking.trackers), xxhash.xxh3_128()

    def timelines() -> Iterator[np.ndarray]:
        for place in range(len(records)):
            for piece in backfill.state(place):
                records[place] += len(piece)
                checksum.update(stored := piece.reshape(-1).view(np.uint8).data)
                yield np.asarray(stored)

    large_files.write(storage.join(folder, STATE), timelines())
    index = StateIndex(
        tracking=tracking,
        records=records,
        horizon=horizon,
        until=until,
        checksum=checksum.hexdigest(),
    )
    storage.save(storage.join(folder, INDEX), CountedIndex(state=index))
    seconds = time.perf_counter() - started
    progress.say(f"Computed the counters and histories of {rows:,} rows in {seconds:.1f} s")
    return counted


def _batches(prepared: str, parts: list[Part]) -> Iterator[list[Block]]:
    batch: list[Block] = []
    rows = 0
    for part in parts:
        batch += blocks_of(prepared, [Segment(parts=[part])])
        if (rows := rows + part.rows) >= ROWS_A_BATCH:
            yield batch
            batch, rows = [], 0
    if batch:
        yield batch


def _load(blocks: list[Block], columns: list[str]) -> pa.Table:
    return pa.concat_tables(read_blocks(blocks, columns)).combine_chunks()


def _extent(
    prepared: str, batches: list[list[Block]], settled: Sequence[Segment], cluster: Cluster
) -> tuple[int, int]:
    """Returns the time from which the state keeps every tick, and that of the latest event.

    A few rows with a time in the future are passed over. They would otherwise make every event
    from now until then look like one that is already counted.
    """
    limit = times.now()

    def latest(tasks: Sequence[list[Block]]) -> tuple[int, np.ndarray]:
        found = list(cluster.map(_times, ((blocks, limit) for blocks in tasks)))
        sample = np.concatenate([np.empty(0, np.int64), *(sample for sample, _ in found)])
        past, any_time = np.max([(EARLIEST, EARLIEST), *(ends for _, ends in found)], axis=0)
        return int(past if 2 * (sample <= limit).sum() > len(sample) else any_time), sample

    until, sample = latest(batches)
    if SERIAL_DATES[0] < sample.min() and until < min(SERIAL_DATES[1], sample.min() + SERIAL_SPAN):
        raise UserError(
            "data.time seems to hold a spreadsheet's serial dates. Read as seconds, they would "
            "leave the counters empty. Save the column as dates, or derive epoch seconds from it."
        )
    blocks = blocks_of(prepared, settled)
    since = latest(in_tasks(blocks))[0]
    if (surplus := len(sample) - ROWS_REMEMBERED // TIME_STEP) > 0:
        since = max(since, int(np.partition(sample, surplus)[surplus]))
    return min(since if blocks else max(since, int(sample.min())), until), until


def _times(blocks: list[Block], limit: int) -> tuple[np.ndarray, tuple[int, int]]:
    found = _load(blocks, ["time"])["time"].to_numpy()
    ends = found.max(initial=EARLIEST, where=found <= limit), found.max(initial=EARLIEST)
    return found[::TIME_STEP].copy(), ends


def _write(folder: str, blocks: list[Block], answered: Answered) -> None:
    starts = np.cumsum([0, *(block.rows for block in blocks)]).tolist()
    firsts = [index for index, block in enumerate(blocks) if not block.group]
    for first, stop in pairwise([*firsts, len(blocks)]):
        chunks = _parquet(answered, starts[first], starts[stop], blocks[first].rows)
        storage.write(storage.join(folder, storage.name_of(blocks[first].uri)), chunks)


class _Chunks(io.RawIOBase):
    """Takes what a Parquet writer writes, so that it can be stored before the file is finished."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self.written.append(data)
        return len(data)

    def taken(self) -> list[bytes]:
        taken, self.written = self.written, []
        return taken


def _parquet(answered: Answered, first: int, stop: int, block_rows: int) -> Iterator[bytes]:
    sink, step = _Chunks(), block_rows * BLOCKS_AT_ONCE
    schema = answered.table(0, 0).schema
    lists = [f"{field.name}.list.element" for field in schema if pa.types.is_list(field.type)]
    with pq.ParquetWriter(sink, schema, use_dictionary=lists, **PARQUET_OPTIONS) as writer:
        for start in range(first, stop, step):
            writer.write_table(answered.table(start, min(start + step, stop)), block_rows)
            yield from sink.taken()
    yield from sink.taken()
