"""Rows of fields, packed so that slicing and joining them takes a few calls for any width."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.data.fields import Fields
from clickrank.pipeline.data.kernels import ONE, kernel

LABEL, WEIGHT, NUMBERS = 0, 1, 2
ROWS_IN_CACHE = 64
NO_WEIGHTS = np.empty(0, np.float32)


class Rows(NamedTuple):
    floats: np.ndarray
    """[row, (label, weight, *numbers)]"""
    lengths: np.ndarray
    """[row, field]"""
    hashes: np.ndarray
    """Row after row, and in each row field after field."""
    weights: np.ndarray
    """One for each hash, or none at all."""

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.floats)


class Window:
    """Rows in memory, from which runs are cut."""

    def __init__(self, rows: Rows, starts: np.ndarray) -> None:
        self.rows, self._starts = rows, starts

    def cut(self, first: int, stop: int) -> Rows:
        floats, lengths, hashes, weights = self.rows
        low, high = self._starts[first], self._starts[stop]
        return Rows(floats[first:stop], lengths[first:stop], hashes[low:high], weights[low:high])


def join(many: Sequence[Rows]) -> Rows:
    return many[0] if len(many) == 1 else Rows(*map(np.concatenate, zip(*many, strict=True)))


def pack(
    fields: Fields,
    table: pa.Table,
    shuffle: np.random.Generator | None = None,
    stand_in_rates: Sequence[float] = (),
) -> Window:
    """With `shuffle`, rows are permuted, and a few ids swapped for unseen ones at those rates."""
    count, all_bags = len(table), fields.bags(table)
    order = shuffle.permutation(count) if shuffle else np.arange(count)
    numbers = fields.numbers(table)
    floats = np.ones((count, NUMBERS + len(numbers)), np.float32)
    floats[:, NUMBERS:] = numbers.T
    for place, name in ((LABEL, "label"), (WEIGHT, "weight")):
        if name in table.schema.names:
            floats[:, place] = table[name].to_numpy()
    lengths = np.ones((count, len(all_bags)), np.int16)
    sizes = np.full(count, sum(bags.lengths is None for bags in all_bags))
    firsts = np.cumsum([0, *(len(bags.hashes) for bags in all_bags)])
    hashes = np.empty(firsts[-1], np.uint64)
    weighted = any(field.weighted for field in fields.ids)
    weights = np.ones(len(hashes), np.float32) if weighted else NO_WEIGHTS
    for index, bags in enumerate(all_bags):
        own = slice(firsts[index], firsts[index + 1])
        hashes[own] = bags.hashes
        if bags.weights is not None:
            weights[own] = bags.weights
        if bags.lengths is not None:
            lengths[:, index] = bags.lengths
            sizes += bags.lengths
        if shuffle and stand_in_rates and stand_in_rates[index]:
            swapped = shuffle.binomial(len(bags.hashes), stand_in_rates[index])
            places = shuffle.integers(max(len(bags.hashes), 1), size=swapped)
            hashes[own][places] = shuffle.integers(2**63, size=swapped)
    starts = np.concatenate([[0], np.cumsum(sizes[order])])
    targets = np.empty(count, np.uint64)
    targets[order] = starts[:-1]
    dealt = [np.empty(starts[-1] if len(v) else 0, v.dtype) for v in (hashes, weights)]
    for values, into in zip((hashes, weights), dealt, strict=True):
        if len(into):
            regroup(values, into, lengths, firsts, targets, to_rows=True)
    return Window(Rows(floats.take(order, axis=0), lengths.take(order, axis=0), *dealt), starts)


def regroup(
    by_field: np.ndarray,
    by_row: np.ndarray,
    lengths: np.ndarray,
    field_starts: np.ndarray,
    row_starts: np.ndarray,
    to_rows: bool,
) -> None:
    """Copies values between the order by field and the order by row."""
    cursors = (field_starts.astype(np.uint64), row_starts.astype(np.uint64))
    _regroup(by_row, by_field, lengths, *cursors, to_rows)


@kernel
def _regroup(
    by_row: np.ndarray,
    by_field: np.ndarray,
    lengths: np.ndarray,
    field_cursors: np.ndarray,
    row_cursors: np.ndarray,
    to_rows: bool,
) -> None:
    for top in range(0, len(lengths), ROWS_IN_CACHE):
        tile, cursors = lengths[top : top + ROWS_IN_CACHE], row_cursors[top : top + ROWS_IN_CACHE]
        for field in range(lengths.shape[1]):
            at = field_cursors[field]
            for row in range(len(tile)):
                there = cursors[row]
                cursors[row] = stop = there + np.uint64(tile[row, field])
                while there < stop:
                    if to_rows:
                        by_row[there] = by_field[at]
                    else:
                        by_field[at] = by_row[there]
                    at, there = at + ONE, there + ONE
            field_cursors[field] = at
