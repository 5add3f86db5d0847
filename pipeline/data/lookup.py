"""Rows of hashes to the arrays that a model takes. The reader and the scorer both end here."""

from typing import NamedTuple

import numpy as np

from clickrank.models.layout import Layout
from clickrank.pipeline.data.fitted import Fitted
from clickrank.pipeline.data.id_map import TableMap, home_of, shared_row_of
from clickrank.pipeline.data.kernels import ONE, kernel
from clickrank.pipeline.data.pairs import Pairer
from clickrank.pipeline.data.rows import LABEL, NO_WEIGHTS, NUMBERS, WEIGHT, Rows, regroup

SMALLEST_SQUARE = np.float32(1e-12)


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
        self._shared_counts = np.array([table.shared_count for table in maps], np.float32)
        self._singles = not any(f.multi_valued or f.weights for f in self.fields.features.sparse)
        self._pairer = Pairer(layout.pairs, self._singles) if layout.pairs else None

    def __call__(self, rows: Rows, size: int | None = None) -> Arrays:
        size, pairs = size or rows.count, self._pairer
        fields = rows.lengths.shape[1]
        lengths = np.zeros((fields + bool(pairs), size), np.int32)
        lengths[:fields, : rows.count] = rows.lengths.T
        if pairs:
            pairs.count(rows, lengths[-1])
        plain = len(rows.hashes)
        ids = np.empty(plain + (lengths[-1].sum() if pairs else 0), np.int32)
        weights = np.empty(len(ids), np.float32) if self._layout.weighted else NO_WEIGHTS
        rarity = np.zeros(lengths.shape, np.float32)
        bounds = np.concatenate([[0], np.cumsum(lengths[:fields].sum(axis=1))])
        sizes = lengths[:fields, : rows.count].sum(axis=0)
        starts = np.cumsum(sizes) - sizes
        hashes, rarities = np.empty(plain, np.uint64), np.empty(plain, np.float32)
        for values, dealt in ((rows.hashes, hashes), (rows.weights, weights)):
            if len(values):
                regroup(dealt, values, rows.lengths, bounds, starts, to_rows=False)
        _search(hashes, bounds, self._slots, self._maps, self._shared_counts, ids, rarities)
        if self._singles:
            rarity[:fields, : rows.count] = rarities.reshape(fields, rows.count)
        else:
            _bag_rarities(rarities, lengths[:fields].ravel(), weights, rarity.ravel())
        if pairs:
            pairs.form(rows, lengths[-1], ids[plain:], weights[plain:])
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
    rows, rarities = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.float32)
    bounds, terms = np.array([0, len(hashes)]), np.array([_search_terms(table)], np.uint64)
    _search(
        np.require(hashes, requirements=["C", "W"]),
        bounds,
        slots,
        terms,
        np.ones(1, np.float32),
        rows,
        rarities,
    )
    return np.where(rows >= table.shared_rows, rows, np.int32(-1))


@kernel
def _search(
    hashes: np.ndarray,
    bounds: np.ndarray,
    slots: np.ndarray,
    maps: np.ndarray,
    shared_counts: np.ndarray,
    ids: np.ndarray,
    rarities: np.ndarray,
) -> None:
    for field in range(len(maps)):
        first, homes, shared_rows = maps[field, 0], maps[field, 1], maps[field, 2]
        own = slice(bounds[field], bounds[field + 1])
        keys, rows, counts = hashes[own], ids[own], rarities[own]
        # A first step with no branch lets the cache misses of many searches overlap.
        for index in range(len(keys)):
            home = home_of(keys[index], homes)
            rows[index] = home + np.uint64(slots[first + home]["key"] < keys[index])
        for index in range(len(keys)):
            key, at = keys[index], first + np.uint64(rows[index])
            while slots[at]["key"] < key:
                at += ONE
            slot = slots[at]
            found = np.int32((slot["key"] == key) & (slot["row"] >= 0))
            shared = np.int32(shared_row_of(key, shared_rows))
            rows[index] = shared + found * (slot["row"] - shared)
            counts[index] = (
                np.float32(found) * slot["count"] + np.float32(1 - found) * shared_counts[field]
            )
        for index in range(len(keys)):
            counts[index] = np.float32(1) / counts[index]


@kernel
def _bag_rarities(
    rarities: np.ndarray, lengths: np.ndarray, weights: np.ndarray, pooled: np.ndarray
) -> None:
    """Dividing by the squared weights undoes the pooling: exactly for one id, else on average."""
    at = 0
    for bag in range(len(lengths)):
        total, squares = np.float32(0), np.float32(0)
        for _ in range(lengths[bag]):
            total += rarities[at]
            squares += weights[at] * weights[at] if len(weights) else np.float32(1)
            at += 1
        pooled[bag] = total / squares if squares > SMALLEST_SQUARE else np.float32(0)
