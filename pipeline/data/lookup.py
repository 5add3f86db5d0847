"""Rows of hashes to the arrays that a model takes. The reader and the scorer both end here."""

from typing import Any, NamedTuple

import numpy as np

from clickrank.models.layout import Layout
from clickrank.pipeline.data.fields import combine
from clickrank.pipeline.data.fitted import Fitted
from clickrank.pipeline.data.id_map import TableMap, home_of, shared_row_of
from clickrank.pipeline.data.kernels import helper, kernel
from clickrank.pipeline.data.rows import LABEL, NO_WEIGHTS, NUMBERS, WEIGHT, Rows


class Arrays(NamedTuple):
    """A batch, padded with empty rows of weight 0. Ids go field after field, as TorchRec has it."""

    ids: np.ndarray
    lengths: np.ndarray
    """[field, row]"""
    id_weights: np.ndarray | None
    rarity: np.ndarray
    """[field, row]: what the squared norm of the pooled vector is multiplied by, in the penalty."""
    numbers: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: int


class Lookup:
    def __init__(self, fitted: Fitted, layout: Layout, slots: np.ndarray) -> None:
        self.fields, self._layout, self._slots = fitted.fields, layout, slots
        maps = [fitted.tables[field.table] for field in self.fields.ids]
        self.stand_in_rates = [table.stand_in_rate for table in maps]
        self._maps = np.array([_search_terms(table) for table in maps], np.uint64).reshape(-1, 3)
        self._shared_rarity = np.array([1 / table.shared_count for table in maps], np.float32)
        self._pairs = np.array(layout.pairs.fields if layout.pairs else [], np.int64).reshape(-1, 2)

    def __call__(self, rows: Rows, size: int | None = None) -> Arrays:
        size, pairs = size or rows.count, self._layout.pairs
        fields = rows.lengths.shape[1]
        lengths = np.zeros((fields + bool(pairs), size), np.int32)
        lengths[:fields, : rows.count] = rows.lengths.T
        if pairs:
            _count_pairs(rows.lengths, self._pairs, pairs.most, lengths[-1])
        plain = len(rows.hashes)
        ids = np.empty(plain + (lengths[-1].sum() if pairs else 0), np.int32)
        weights = np.empty(len(ids), np.float32) if self._layout.weighted else NO_WEIGHTS
        rarity = np.zeros(lengths.shape, np.float32)
        if fields:
            terms = (self._slots, self._maps, self._shared_rarity)
            _look_up(rows.hashes, rows.lengths, rows.weights, *terms, ids, weights, rarity)
        if pairs:
            made = (lengths[-1], ids[plain:], weights[plain:])
            _pair_up(rows.hashes, rows.lengths, rows.weights, self._pairs, pairs.rows, *made)
        floats = rows.floats
        if size > rows.count:
            floats = np.pad(floats, ((0, size - rows.count), (0, 0)))
        return Arrays(
            ids,
            lengths,
            weights if self._layout.weighted else None,
            rarity,
            numbers=floats[:, NUMBERS:].copy(),
            labels=floats[:, LABEL].copy(),
            weights=floats[:, WEIGHT].copy(),
            rows=rows.count,
        )


def _search_terms(table: TableMap) -> tuple[int, int, int]:
    return table.first_slot, table.homes, table.shared_rows


def own_rows(hashes: np.ndarray, table: TableMap, slots: np.ndarray) -> np.ndarray:
    """Each hash's own row, or -1."""
    return _own_rows(hashes, slots, np.uint64(table.first_slot), np.uint64(table.homes))


@helper
def _find(slots: np.ndarray, first: np.uint64, homes: np.uint64, key: np.uint64) -> tuple[Any, Any]:
    at = first + home_of(key, homes)  # type: ignore[arg-type]
    while slots[at]["key"] < key:
        at += np.uint64(1)
    slot = slots[at]
    return (slot["row"] if slot["key"] == key else np.int32(-1)), slot["count"]


@kernel
def _own_rows(
    hashes: np.ndarray, slots: np.ndarray, first: np.uint64, homes: np.uint64
) -> np.ndarray:
    rows = np.empty(len(hashes), np.int32)
    for index in range(len(hashes)):
        rows[index] = _find(slots, first, homes, hashes[index])[0]
    return rows


@kernel
def _look_up(
    hashes: np.ndarray,
    lengths: np.ndarray,
    given: np.ndarray,
    slots: np.ndarray,
    maps: np.ndarray,
    shared_rarity: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    rarity: np.ndarray,
) -> None:
    count, fields = lengths.shape
    cursors = np.empty(count, np.int64)
    out = 0
    for row in range(count):
        cursors[row] = out
        for field in range(fields):
            out += int(lengths[row, field])
    out = 0
    for field in range(fields):
        first, homes, shared_rows = maps[field, 0], maps[field, 1], maps[field, 2]
        for row in range(count):
            rarities, squares = np.float32(0), np.float32(0)
            for at in range(cursors[row], cursors[row] + lengths[row, field]):
                own, seen = _find(slots, first, homes, hashes[at])
                ids[out] = own if own >= 0 else np.int32(shared_row_of(hashes[at], shared_rows))
                rarities += np.float32(1) / seen if own >= 0 else shared_rarity[field]
                if len(weights):
                    weights[out] = given[at]
                squares += given[at] * given[at] if len(weights) else np.float32(1)
                out += 1
            cursors[row] += lengths[row, field]
            # Dividing by the squared weights undoes the pooling: exactly for one id, and on
            # average for a list.
            rarity[field, row] = rarities / squares if squares > 1e-12 else 0


@helper
def pair_row(left: int, right: int, first: Any, second: Any, table_rows: int) -> Any:
    """Salted with the fields, so that equal values in different fields make different pairs."""
    salt = np.uint64(left << 48 | right << 32)
    return shared_row_of(combine(first ^ salt, second), np.uint64(table_rows))


@kernel
def _count_pairs(lengths: np.ndarray, pairs: np.ndarray, most: int, counts: np.ndarray) -> None:
    for row in range(len(lengths)):
        count = 0
        for pair in range(len(pairs)):
            count += np.int64(lengths[row, pairs[pair, 0]]) * lengths[row, pairs[pair, 1]]
        counts[row] = min(count, most)


@kernel
def _pair_up(
    hashes: np.ndarray,
    lengths: np.ndarray,
    given: np.ndarray,
    pairs: np.ndarray,
    table_rows: int,
    counts: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
) -> None:
    bounds = np.zeros(lengths.shape[1] + 1, np.int64)
    out = 0
    for row in range(len(lengths)):
        bounds[0] = bounds[-1]
        for field in range(lengths.shape[1]):
            bounds[field + 1] = bounds[field] + lengths[row, field]
        stop = out + counts[row]
        for pair in range(len(pairs)):
            left, right = pairs[pair, 0], pairs[pair, 1]
            for i in range(bounds[left], bounds[left + 1]):
                for j in range(bounds[right], min(bounds[right + 1], bounds[right] + stop - out)):
                    ids[out] = pair_row(left, right, hashes[i], hashes[j], table_rows)
                    if len(weights):
                        weights[out] = given[i] * given[j]
                    out += 1
