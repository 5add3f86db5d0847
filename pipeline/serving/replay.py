"""Replays a log against a bundle, so that each row has the counters and histories of its time.

The rows may come in any order, so all of them are encoded before the first is scored.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickrank.pipeline import progress
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding import shared, times
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.usable import KEPT, is_usable
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.backfill import (
    IS_EVENT,
    IS_RANKED,
    ROWS_A_BATCH,
    Answered,
    Backfill,
)
from clickrank.pipeline.features.state import CountedState
from clickrank.pipeline.preprocessing.copies import row_hashes
from clickrank.pipeline.preprocessing.scan import Encoded, Scan
from clickrank.pipeline.preprocessing.split import side_by_side
from clickrank.pipeline.sources import RawFile, Wanted, mixed
from clickrank.pipeline.sources.packs import packs_of

BYTES_A_BATCH = 64 << 20
MARKS = [IS_EVENT, IS_RANKED]


class Waiting(NamedTuple):
    """Encoded rows that wait for their counters and histories, with anything else of theirs."""

    table: pa.Table
    rest: Any = None


def with_labels(wanted: Wanted, events: Encoder) -> Wanted:
    """Adds what makes a row an event. A log need not have it, and is then only scored."""
    names = list(dict.fromkeys(wanted.names + events.wanted.names))
    return Wanted(names, wanted.optional | (set(names) - set(wanted.names)))


def as_events(events: Encoder, encoded: Encoded, problems: dict[int, str]) -> pa.Table:
    """Adds the rows' labels, and marks those that training would have counted and ranked.

    A label that cannot be read makes a bad row, since passing over it would bias every rate.
    """
    chunk, rows, table, _ = encoded
    empty = {cells.name for cells in chunk.frame if mixed.is_null(cells).all()}
    labelled = not events.lacking(empty, [events.columns[0].source])
    needed = events.outcomes if chunk.hints.records else None
    if labelled and (lacking := events.lacking(chunk.unfound, needed)):
        raise UserError(
            f"The log has labels, so it is replayed for the counters and histories. Those also "
            f"need the column {min(lacking)!r}."
        )
    frame = rows.frame if labelled else rows.frame.clear(1)
    outcomes, found = events.for_candidates.encode(frame, chunk.hints)
    counts = np.zeros(len(table), bool)
    if labelled:
        for row in sorted(found):
            problems.setdefault(int(rows.origins[row]), found[row])
        counts = is_usable(outcomes, rows.from_any(problems))
    else:
        outcomes = outcomes.take(np.zeros(len(table), int))
    outcomes = outcomes.select([name for name in outcomes.column_names if name != KEPT])
    ranked = counts if labelled else is_usable(table, rows.from_any(problems))
    return side_by_side(
        side_by_side(outcomes, table), pa.table({IS_EVENT: counts, IS_RANKED: ranked})
    )


def with_counted(table: pa.Table, counted: pa.Table) -> pa.Table:
    """Adds the counters and histories to encoded rows, except where a row has brought its own."""
    for name in set(table.column_names) & set(counted.column_names):
        place = counted.column_names.index(name)
        counted = counted.set_column(place, name, _coalesced(table[name], counted[name]))
    return side_by_side(table, counted)


def _coalesced(sent: pa.ChunkedArray, counted: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Arrow's own `coalesce` cannot merge dictionaries of lists."""
    if not (pa.types.is_dictionary(sent.type) or pa.types.is_dictionary(counted.type)):
        return pc.coalesce(sent, counted)
    is_sent = sent.is_valid().to_numpy()
    (own, places), (built, others) = shared.entries(sent.drop_null()), shared.entries(counted)
    merged = len(own) + (np.arange(len(built)) if others is None else others.astype(np.int64))
    merged[is_sent] = np.arange(len(own)) if places is None else places
    return pa.DictionaryArray.from_arrays(merged, pa.concat_arrays([own, built]))


class Replay:
    """Collects a log's encoded rows, and then gives each its features.

    On Ray the rows wait in the object store, which spills to disk. Otherwise they stay in memory.
    """

    def __init__(self, state: CountedState, cluster: Cluster) -> None:
        self._state, self._cluster = state, cluster
        self._batches: list[Any] = []
        self._held: list[Waiting] = []
        self._rows = self._events = self._early = self._held_rows = self._held_bytes = 0

    def add(self, waiting: Waiting) -> None:
        table, described = waiting.table, self._state.described
        self._early += int((table["time"].to_numpy() < described.since).sum())
        self._events += int(table[IS_EVENT].to_numpy().sum())
        self._held.append(waiting)
        self._rows, self._held_rows = self._rows + len(table), self._held_rows + len(table)
        self._held_bytes += table.nbytes
        if self._held_rows >= ROWS_A_BATCH or self._held_bytes >= BYTES_A_BATCH:
            self._flush()

    def _flush(self) -> None:
        if self._held:
            self._batches.append(self._cluster.share(self._held))
        self._held, self._held_rows, self._held_bytes = [], 0, 0

    def results(self, finish: Callable[[Waiting], Any]) -> Iterator[Any]:
        """Calls `finish` in a task with each table that was added, now with its features."""
        self._flush()
        if not self._batches:
            return
        described = self._state.described
        if self._events:
            progress.say(f"Replaying {self._events:,} labelled rows for the counters and histories")
        else:
            progress.say("The log has no labels to count, so the state is the bundle's alone")
        if self._early:
            progress.say(
                f"{self._early:,} rows are from before {times.shown(described.since)}. The "
                "bundle does not keep the state of that time, so they see only this log's earlier "
                "rows."
            )
        given = (described.tracking, self._batches, _load, self._rows, self._cluster, self._state)
        for finished in Backfill(*given, replayed=True).results(partial(_each, finish), "Scoring"):
            yield from finished


def sampled(
    state: CountedState,
    encoder: Encoder,
    events: Encoder,
    files: list[RawFile],
    written: FileFormat,
    sample: pa.Table,
) -> pa.Table:
    """Gives a sample of a log its counters and histories, by replaying all of that log."""
    encoder, events = (e.model_copy(update={"written": written}) for e in (encoder, events))
    tracking = state.described.tracking
    columns, asked = [*tracking.columns, *MARKS], _query_hashes(sample, tracking.query_columns)

    def read(chunks: Iterator[Encoded]) -> list[pa.Table]:
        return [encoded.table.select(columns) for encoded in chunks]

    wanted = with_labels(encoder.wanted, events)
    scan = Scan(
        encoder, wanted, read, sys.maxsize - 1, also=events.used, extend=partial(as_events, events)
    )
    with Cluster() as cluster:
        replay = Replay(state, cluster)
        for _, tables, _ in scan.run(list(packs_of(files)), cluster, "Reading"):
            for table in tables or ():
                replay.add(Waiting(table))
        found = pa.concat_tables(replay.results(partial(_among, tracking.query_columns, asked)))
    # Rows that agree in the columns of the query have the same features.
    hashes = _query_hashes(found, tracking.query_columns)
    if not np.isin(asked, hashes).all():
        raise UserError(f"The log needs {encoder.expansion.time!r} in every row, for the counters.")
    order = np.argsort(hashes)
    rows = order[np.searchsorted(hashes, asked, sorter=order)]
    return with_counted(sample, found.drop_columns(columns).take(rows))


def _query_hashes(table: pa.Table, columns: list[str]) -> np.ndarray:
    return row_hashes(table.select(columns).columns, len(table))


def _among(columns: list[str], hashes: np.ndarray, waiting: Waiting) -> pa.Table:
    return waiting.table.filter(np.isin(_query_hashes(waiting.table, columns), hashes))


def _load(batch: Sequence[Waiting], columns: list[str]) -> pa.Table:
    return pa.concat_tables(table.select([*columns, *MARKS]) for table, _ in batch).combine_chunks()


def _each(finish: Callable[[Waiting], Any], batch: Sequence[Waiting], found: Answered) -> list[Any]:
    first, results = 0, []
    for table, rest in batch:
        counted = found.table(first, first := first + len(table))
        results.append(finish(Waiting(with_counted(table, counted), rest)))
    return results
