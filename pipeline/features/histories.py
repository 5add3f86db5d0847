"""The update rule of histories: the latest values of each key."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.encoding import ids
from clickrank.pipeline.features.records import (
    KEY,
    LAST,
    PAYLOAD,
    Grouped,
    before,
    sorted_by,
    spans,
)
from clickrank.pipeline.features.trackers import Tracker
from clickrank.pipeline.jit import jit


class Listed(NamedTuple):
    """The histories of some queries, as ranges of one array, since most of them overlap."""

    values: np.ndarray
    ranges: np.ndarray
    """[query, 2]: where its values begin, oldest first, and how many they are."""

    def lists(self, queries: np.ndarray, shared: bool = False) -> pa.Array:
        """The history of each of these queries. The query -1 has an empty one.

        With `shared`, it is a dictionary, which has each history once however often it is asked.
        """
        if shared:
            distinct, places = np.unique(queries, return_inverse=True)
            return pa.DictionaryArray.from_arrays(places, self.lists(distinct))
        starts, lengths = self.ranges.take(queries, axis=0).T * (queries >= 0)
        offsets = np.zeros(len(queries) + 1, np.int32)
        np.cumsum(lengths, out=offsets[1:])
        values = np.empty(offsets[-1], np.int64)
        _copy_ranges(values, offsets, starts.copy(), self.values)
        return pa.ListArray.from_arrays(offsets, values)


@dataclass(frozen=True)
class HistoryTracker(Tracker):
    """A key's latest values. A record is one event and its value's hash.

    Events with the same time are ordered by that hash, so that the order of the log's rows has no
    effect.
    """

    value: str
    when: str | None
    length: int
    max_age: int

    @property
    def depth(self) -> int:
        return self.length

    @property
    def lifetime(self) -> int:
        return -(-self.max_age // self.refresh)

    @property
    def width(self) -> int:
        return PAYLOAD + 1

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.value, self.when) if self.when else (self.value,)

    def events(
        self, table: pa.Table, times: np.ndarray, cells: Grouped, counts: np.ndarray
    ) -> np.ndarray:
        values = table[self.value].to_numpy()
        counts = counts & (values != ids.MISSING)
        rows = np.flatnonzero(counts & (table[self.when].to_numpy() > 0) if self.when else counts)
        keys = cells.pairs[cells.places[rows], KEY]
        return self.timeline(np.column_stack([keys, times[rows], times[rows], values[rows]]))

    def timeline(self, events: np.ndarray) -> np.ndarray:
        """Keeps no more than `length` events of a tick, which bounds those of a very busy key."""
        events, length = sorted_by(events, KEY, LAST, PAYLOAD), self.length
        keys, ticks = events[:, KEY], events[:, LAST] // self.refresh
        hidden = (keys[length:] == keys[:-length]) & (ticks[length:] == ticks[:-length])
        return np.delete(events, np.flatnonzero(hidden), axis=0) if hidden.any() else events

    def read(self, timeline: np.ndarray, queries: np.ndarray) -> Listed:
        """The queries must be sorted, so that their ranges rise."""
        stops = before(timeline, queries, self.refresh)
        oldest = before(timeline, queries - np.array([0, self.lifetime]), self.refresh)
        starts = np.maximum(oldest, stops - self.length)
        lengths = stops - starts
        new = stops - np.maximum(starts, np.append(0, stops[:-1]))
        values = timeline[spans(stops - new, new), PAYLOAD]
        return Listed(values, np.column_stack([np.cumsum(new) - lengths, lengths]))

    def folded(self, events: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        timeline = self.timeline(np.column_stack([events, horizons]))
        return self.pruned(timeline[:, :-1], timeline[:, -1])


@jit
def _copy_ranges(
    into: np.ndarray, offsets: np.ndarray, starts: np.ndarray, values: np.ndarray
) -> None:
    for row in range(len(starts)):
        target, source = into[offsets[row] : offsets[row + 1]], values[starts[row] :]
        for index in range(len(target)):
            target[index] = source[index]
