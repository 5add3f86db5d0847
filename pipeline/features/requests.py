"""Finds when each request began, so that none of its rows sees the labels of the others.

A request is ranked once, but a log may give each of its rows the time at which it scrolled into
view. Those times can fall in different ticks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.encoding import ids
from clickrank.pipeline.features.records import FIRST, KEY, LAST, stable_order


class Beginnings(NamedTuple):
    """The requests whose rows lie in several ticks, sorted by hash, and when each one began."""

    requests: np.ndarray
    times: np.ndarray

    def asked_at(self, table: pa.Table, columns: Sequence[str]) -> np.ndarray | None:
        """The time as of which each row is scored, or None if that is each row's own."""
        if not len(self.requests):
            return None
        hashes, times = _hashes(table, columns), table["time"].to_numpy()
        places = np.searchsorted(self.requests, hashes).clip(max=len(self.requests) - 1)
        return np.where(self.requests[places] == hashes, self.times[places], times)


NONE_SPLIT = Beginnings(np.empty(0, np.int64), np.empty(0, np.int64))


def _hashes(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    return ids.group_hashes([table[name].to_numpy() for name in columns])


def extents(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """A record for each request among the rows, with the times of its first and last."""
    hashes, times = _hashes(table, columns), table["time"].to_numpy()
    return merged(np.column_stack([hashes, times, times])[hashes != ids.MISSING])


def merged(records: np.ndarray) -> np.ndarray:
    if not len(records):
        return records
    keys, first, last = records.take(stable_order(records[:, KEY].copy()), axis=0).T
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    earliest, latest = np.minimum.reduceat(first, starts), np.maximum.reduceat(last, starts)
    return np.column_stack([keys[starts], earliest, latest])


def beginnings(records: np.ndarray, refresh: int) -> Beginnings:
    """`records` must be merged, so that each is the whole of its request."""
    split = records[records[:, FIRST] // refresh != records[:, LAST] // refresh]
    return Beginnings(split[:, KEY].copy(), split[:, FIRST].copy())
