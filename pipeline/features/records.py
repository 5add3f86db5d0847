"""Records of events, and how they are sorted and searched.

Records are the rows of an int64 matrix: a key's hash, the times of the first and the last event
that the record stands for, and then what a counter or a history keeps of them. Being one flat array
lets the same records be shuffled by Ray, mapped from a bundle and stored in Valkey as they are.
"""

from typing import NamedTuple

import numpy as np

from clickrank.pipeline.jit import jit, jit_callable

KEY, FIRST, LAST, PAYLOAD = 0, 1, 2, 3
"""The columns of a record. Times are in microseconds."""
TICK = 1
"""A query has two columns: `KEY`, and this one, which is the tick that it asks in."""
FEW = 512


class Grouped(NamedTuple):
    """The distinct pairs of key and tick among some rows."""

    pairs: np.ndarray
    """[pair, 2], sorted by key and then by tick."""
    places: np.ndarray
    """Each row's pair."""


def stable_order(values: np.ndarray) -> np.ndarray:
    """Does what a stable `np.argsort` does for int64, several times as fast.

    NumPy's plain sort is vectorized, so each value's leading bits are packed with its index and
    sorted by that. The few values that differ only in the bits left out are then put in order.
    """
    if len(values) <= FEW:
        return np.argsort(values, kind="stable")
    indexes = np.arange(len(values))
    if (values[1:] >= values[:-1]).all():
        return indexes
    lowest, bits = values.min(), len(values).bit_length()
    dropped = max((int(values.max()) - int(lowest)).bit_length() + bits - 64, 0)
    packed = (values - lowest).view(np.uint64)
    packed >>= np.uint64(dropped)
    packed <<= np.uint64(bits)
    packed |= indexes.view(np.uint64)
    packed.sort()
    order = np.bitwise_and(packed, np.uint64((1 << bits) - 1), out=packed).view(np.int64)
    if dropped:
        _finish_sorting(order, values.take(order))
    return order


def sorted_by(records: np.ndarray, *columns: int) -> np.ndarray:
    """Sorts by the first of the columns, then by the second, and so on."""
    order = np.arange(len(records))
    for column in reversed(columns):
        order = order.take(stable_order(records[:, column].take(order)))
    return records.take(order, axis=0)


def grouped(keys: np.ndarray, ticks: np.ndarray, by_tick: np.ndarray) -> Grouped:
    """`by_tick` is `stable_order(ticks)`, which callers work out once for all their keys."""
    order = by_tick.take(stable_order(keys.take(by_tick)))
    pairs, places = np.empty((len(keys), 2), np.int64), np.empty(len(keys), np.int32)
    count = _group(order, keys.take(order), ticks.take(order), pairs, places)
    return Grouped(pairs[:count].copy(), places)


def before(records: np.ndarray, queries: np.ndarray, refresh: int) -> np.ndarray:
    """For each query, how many records have a lower key, or its key and an earlier tick.

    The records must be sorted by key and time. It is quickest if the queries are too.
    """
    _search(stops := np.empty(len(queries), np.int64), queries, records, refresh)
    return stops


def key_bounds(records: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Where each of `keys` would begin among records, or queries, that are sorted by key."""
    _search_keys(bounds := np.empty(len(keys), np.int64), keys, records)
    return bounds


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges that begin at `starts`, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


@jit
def _finish_sorting(order: np.ndarray, values: np.ndarray) -> None:
    """An insertion sort, which takes one pass when nearly all is in order."""
    for at in range(1, len(order)):
        while at and values[at - 1] > values[at]:
            values[at - 1], values[at] = values[at], values[at - 1]
            order[at - 1], order[at] = order[at], order[at - 1]
            at -= 1


@jit
def _group(
    order: np.ndarray, keys: np.ndarray, ticks: np.ndarray, pairs: np.ndarray, places: np.ndarray
) -> int:
    count = 0
    for at in range(len(order)):
        count += at == 0 or keys[at] != keys[at - 1] or ticks[at] != ticks[at - 1]
        pairs[count - 1, KEY], pairs[count - 1, TICK] = keys[at], ticks[at]
        places[order[at]] = count - 1
    return count


@jit_callable
def _precedes(records: np.ndarray, at: int, key: int, time: int) -> bool:
    return records[at, KEY] < key or (records[at, KEY] == key and records[at, LAST] < time)


@jit
def _search(stops: np.ndarray, queries: np.ndarray, records: np.ndarray, refresh: int) -> None:
    """Each search gallops on from the one before, so sorted queries walk through memory once."""
    low = 0
    for query in range(len(stops)):
        key, time, step = queries[query, KEY], queries[query, TICK] * refresh, 1
        if low and not _precedes(records, low - 1, key, time):
            low = 0
        while low + step <= len(records) and _precedes(records, low + step - 1, key, time):
            low += step
            step *= 2
        high = min(low + step - 1, len(records))
        while low < high:
            middle = (low + high) >> 1
            if _precedes(records, middle, key, time):
                low = middle + 1
            else:
                high = middle
        stops[query] = low


@jit
def _search_keys(bounds: np.ndarray, keys: np.ndarray, records: np.ndarray) -> None:
    for index in range(len(bounds)):
        low, high = 0, len(records)
        while low < high:
            middle = (low + high) >> 1
            if records[middle, KEY] < keys[index]:
                low = middle + 1
            else:
                high = middle
        bounds[index] = low
