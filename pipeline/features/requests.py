"""What a row takes from the other rows of its request: when it began, and its rank among them.

A request is ranked once, but a log may give each of its rows the time at which it scrolled into
view. Those times can fall in different ticks, and a later row would see an earlier one's label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.encoding import ids
from clickrank.pipeline.features.records import FIRST, KEY, LAST, sorted_by, stable_order

VALUES_AT_ONCE = 1 << 18


class Beginnings(NamedTuple):
    """The requests whose rows lie in several ticks, sorted by hash, and when each one began."""

    requests: np.ndarray
    times: np.ndarray

    def asked_at(self, table: pa.Table, columns: Sequence[str]) -> np.ndarray | None:
        """The time as of which each row is scored, or None if that is each row's own."""
        if not len(self.requests):
            return None
        hashes, times = hashes_of(table, columns), table["time"].to_numpy()
        places = np.searchsorted(self.requests, hashes).clip(max=len(self.requests) - 1)
        return np.where(self.requests[places] == hashes, self.times[places], times)


NONE_SPLIT = Beginnings(np.empty(0, np.int64), np.empty(0, np.int64))


def hashes_of(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    return ids.group_hashes([table[name].to_numpy() for name in columns])


def extents(table: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """A record for each request among the rows, with the times of its first and last."""
    hashes, times = hashes_of(table, columns), table["time"].to_numpy()
    return merged(np.column_stack([hashes, times, times])[hashes != ids.MISSING])


def merged(records: np.ndarray) -> np.ndarray:
    if not len(records):
        return records
    keys, first, last = sorted_by(records, KEY).T
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    earliest, latest = np.minimum.reduceat(first, starts), np.maximum.reduceat(last, starts)
    return np.column_stack([keys[starts], earliest, latest])


def beginnings(records: np.ndarray, refresh: int) -> Beginnings:
    """`records` must be merged, so that each is the whole of its request."""
    split = records[records[:, FIRST] // refresh != records[:, LAST] // refresh]
    return Beginnings(split[:, KEY].copy(), split[:, FIRST].copy())


def ranks(requests: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For [number, row] of float32, the share of the row's request that has a lower value.

    An equal value counts as half, so a row on its own has 0.5. A missing value is the lowest,
    as the age of a new key is. A row with no request has no rank.
    """
    places = np.unique(requests, return_inverse=True)[1]
    found = np.empty(values.shape, np.float32)
    sizes = np.bincount(places)
    firsts, step = np.cumsum(sizes) - sizes, max(VALUES_AT_ONCE // max(len(requests), 1), 1)
    for top in range(0, len(values) if len(requests) else 0, step):
        bits = np.nan_to_num(values[top : top + step] + np.float32(0), nan=-np.inf).view(np.int32)
        rising = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64)  # ordered as the floats are
        numbers = np.arange(len(bits))[:, None]
        packed = (((numbers * len(sizes) + places) << 32) + rising).ravel()
        order = stable_order(packed)
        ordered, middles = packed.take(order), np.empty(len(order))
        starts = np.flatnonzero(np.append(True, ordered[1:] != ordered[:-1]))
        ties = np.diff(starts, append=len(order))
        middles[order] = np.repeat(starts + ties / 2, ties)
        lower = middles.reshape(bits.shape) - numbers * len(requests) - firsts[places]
        found[top : top + step] = lower / sizes[places]
    found[:, requests == ids.MISSING] = np.nan
    return found
