"""The update rule of counters: sums that decay exponentially, and so merge by addition."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from clickrank.pipeline.features.records import (
    FIRST,
    KEY,
    LAST,
    PAYLOAD,
    TICK,
    Grouped,
    before,
    sorted_by,
)
from clickrank.pipeline.features.trackers import PERIOD, Tracker
from clickrank.pipeline.jit import jit

PERIODS_APART = 120
"""Periods that are further back than this are summed together."""
HALF_LIVES_REMEMBERED = 16
"""A key is forgotten once it has had no event for this many of its counter's longest half-life."""
ONE_A_ROW = ""
"""Among the columns that a counter sums, this name stands for a column of ones."""


@dataclass(frozen=True)
class CounterTracker(Tracker):
    """Exponentially decayed sums. A record has a float64 for each half-life and summed column.

    In a timeline, `FIRST` is when the key was first seen since it was last forgotten.
    """

    half_lives: tuple[int, ...]
    summed: tuple[str, ...]
    binary: tuple[str, ...]
    """The columns of the binary labels."""

    @property
    def depth(self) -> int:
        return 1

    @property
    def lifetime(self) -> int:
        return -(-HALF_LIVES_REMEMBERED * max(self.half_lives) // self.refresh)

    @property
    def width(self) -> int:
        return PAYLOAD + len(self.half_lives) * len(self.summed)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in self.summed if name != ONE_A_ROW)

    @cached_property
    def _rates(self) -> np.ndarray:
        """For each half-life, the number of halvings in a tick."""
        return self.refresh / np.array(self.half_lives, float)

    def events(
        self, table: pa.Table, times: np.ndarray, cells: Grouped, counts: np.ndarray
    ) -> np.ndarray:
        values = np.ones((len(self.summed), len(table)), np.float32)
        for row, name in zip(values, self.summed, strict=True):
            if name != ONE_A_ROW:
                row[:] = table[name].to_numpy()
            if name in self.binary:  # rows that were never prepared may have -1 for no
                row.clip(0, out=row)
            if name.startswith("chance_"):  # an aggregated row has it for each of its impressions
                row *= values[0]
        records = np.zeros((len(cells.pairs), PAYLOAD + len(self.summed)), np.int64)
        count = _sum(cells.places, cells.pairs, counts, times, values, records, records.view(float))
        return records[:count]

    def widened(self, events: np.ndarray) -> np.ndarray:
        return np.hstack([events[:, :PAYLOAD], np.tile(events[:, PAYLOAD:], len(self.half_lives))])

    def timeline(self, events: np.ndarray) -> np.ndarray:
        events, states = sorted_by(events, KEY, LAST), np.empty((len(events), self.width), np.int64)
        given = (events, events.view(float), self._rates, self.refresh, self.lifetime)
        return states[: _accumulate(*given, states, states.view(float))]

    def as_events(self, timeline: np.ndarray) -> np.ndarray:
        events = timeline.copy()
        later = 1 + np.flatnonzero((timeline[1:, :LAST] == timeline[:-1, :LAST]).all(axis=1))
        gaps = timeline[later, LAST] // self.refresh - timeline[later - 1, LAST] // self.refresh
        decay = np.exp2(-gaps[:, None] * self._rates).repeat(len(self.summed), axis=1)
        events.view(float)[later, PAYLOAD:] -= timeline.view(float)[later - 1, PAYLOAD:] * decay
        events[later, FIRST] = timeline[later, LAST]
        return events

    def read(self, timeline: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """[query, value]: the sums as they stand in the query's tick, and then the key's age.

        The age is in minutes, and is NaN for a key that is new or forgotten.
        """
        seen = np.empty((len(queries), self.width - PAYLOAD + 1), np.float32)
        given = (timeline, timeline.view(float), self._rates, self.refresh, self.lifetime)
        _decay(before(timeline, queries, self.refresh), queries, *given, seen)
        return seen

    def folded(self, events: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """Sums old events by period, so that a period can go once a bundle has counted it."""
        ticks = events[:, LAST] // self.refresh
        oldest = horizons * self.refresh // PERIOD - PERIODS_APART
        periods = np.maximum(ticks * self.refresh // PERIOD, oldest)
        groups, places = np.unique(
            np.column_stack([events[:, KEY], periods, np.maximum(ticks, horizons - 1)]),
            return_inverse=True,
            axis=0,
        )
        states = self.timeline(np.column_stack([places, events[:, FIRST:]]))
        states = states[np.append(states[1:, KEY] != states[:-1, KEY], True)[: len(states)]]
        states[:, KEY] = groups[:, KEY]
        return states


@jit
def _sum(
    places: np.ndarray,
    pairs: np.ndarray,
    counts: np.ndarray,
    times: np.ndarray,
    values: np.ndarray,
    records: np.ndarray,
    sums: np.ndarray,
) -> int:
    """Until the last loop, a record's `KEY` says only whether it has an event."""
    for row in range(len(places)):
        if counts[row]:
            at, time = places[row], times[row]
            records[at, FIRST] = min(records[at, FIRST], time) if records[at, KEY] else time
            records[at, LAST] = max(records[at, LAST], time) if records[at, KEY] else time
            records[at, KEY] = 1
            for column in range(len(values)):
                if values[column, row] == values[column, row]:
                    sums[at, PAYLOAD + column] += values[column, row]
    count = 0
    for at in range(len(records)):
        if records[at, KEY]:
            records[count, KEY] = pairs[at, KEY]
            for column in range(FIRST, records.shape[1] if count < at else 0):
                records[count, column] = records[at, column]
            count += 1
    return count


@jit
def _accumulate(
    events: np.ndarray,
    added: np.ndarray,
    rates: np.ndarray,
    refresh: int,
    lifetime: int,
    states: np.ndarray,
    sums: np.ndarray,
) -> int:
    columns = (states.shape[1] - PAYLOAD) // len(rates)
    step = columns if events.shape[1] == states.shape[1] else 0
    count = last_tick = 0
    for at in range(len(events)):
        key, first, tick = events[at, KEY], events[at, FIRST], events[at, LAST] // refresh
        known = count > 0 and states[count - 1, KEY] == key
        if known and tick - last_tick > lifetime:
            known = first // refresh - last_tick <= lifetime
        earlier = count - 1
        count += not (known and tick == last_tick)
        now = count - 1
        states[now, FIRST] = min(states[earlier, FIRST], first) if known else first
        states[now, KEY], states[now, LAST] = key, events[at, LAST]
        for life in range(len(rates)):
            decay = np.exp2((last_tick - tick) * rates[life]) if known else 0.0
            for column in range(PAYLOAD, PAYLOAD + columns):
                kept = sums[earlier, column + life * columns] * decay if known else 0.0
                sums[now, column + life * columns] = kept + added[at, column + life * step]
        last_tick = tick
    return count


@jit
def _decay(
    stops: np.ndarray,
    queries: np.ndarray,
    states: np.ndarray,
    sums: np.ndarray,
    rates: np.ndarray,
    refresh: int,
    lifetime: int,
    seen: np.ndarray,
) -> None:
    columns = (states.shape[1] - PAYLOAD) // len(rates)
    for query in range(len(stops)):
        at, tick = stops[query] - 1, queries[query, TICK]
        known = at >= 0 and states[at, KEY] == queries[query, KEY]
        gap = tick - states[at, LAST] // refresh if known else 0
        known = known and gap <= lifetime
        for life in range(len(rates)):
            decay = np.exp2(-gap * rates[life]) if known else 0.0
            for column in range(life * columns, (life + 1) * columns):
                seen[query, column] = sums[at, PAYLOAD + column] * decay if known else 0.0
        seen[query, -1] = (tick - states[at, FIRST] // refresh) * refresh / 6e7 if known else np.nan
