"""Rows of fields, packed so that slicing and joining them takes a few calls for any width."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.data.fields import Fields
from clickrank.pipeline.data.kernels import kernel

LABEL, WEIGHT, NUMBERS = 0, 1, 2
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
    for index, bags in enumerate(all_bags):
        if bags.lengths is not None:
            lengths[:, index] = shuffled = bags.lengths[order]
            sizes += shuffled
    starts = np.concatenate([[0], np.cumsum(sizes)])
    hashes = np.empty(starts[-1], np.uint64)
    weighted = any(field.weighted for field in fields.ids)
    weights = np.ones(len(hashes), np.float32) if weighted else NO_WEIGHTS
    cursors, singles = starts[:-1].copy(), np.arange(count + 1)
    for index, bags in enumerate(all_bags):
        source = bags.hashes
        if (
            shuffle
            and stand_in_rates
            and (n := shuffle.binomial(len(source), stand_in_rates[index]))
        ):
            source = source.copy()
            source[shuffle.integers(len(source), size=n)] = shuffle.integers(2**63, size=n)
        offsets = (
            singles if bags.lengths is None else np.concatenate([[0], np.cumsum(bags.lengths)])
        )
        given = NO_WEIGHTS if bags.weights is None else bags.weights
        _deal(frozen(source), frozen(given), offsets, order, cursors, hashes, weights)
    return Window(Rows(floats.take(order, axis=0), lengths, hashes, weights), starts)


def frozen(array: np.ndarray) -> np.ndarray:
    """Arrow's arrays are read-only, and numba would compile again for those that are not."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _deal(
    source: np.ndarray,
    given: np.ndarray,
    offsets: np.ndarray,
    order: np.ndarray,
    cursors: np.ndarray,
    hashes: np.ndarray,
    weights: np.ndarray,
) -> None:
    for row in range(len(order)):
        at = cursors[row]
        for item in range(offsets[order[row]], offsets[order[row] + 1]):
            hashes[at] = source[item]
            if len(given):
                weights[at] = given[item]
            at += 1
        cursors[row] = at
