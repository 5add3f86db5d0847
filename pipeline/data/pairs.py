"""POLY2's derived field: each row's pairs of ids, hashed into one table."""

from typing import Any

import numpy as np

from clickrank.models.layout import Pairs
from clickrank.pipeline.data.fields import combine
from clickrank.pipeline.data.id_map import shared_row_of
from clickrank.pipeline.data.kernels import helper, kernel
from clickrank.pipeline.data.rows import Rows


class Pairer:
    def __init__(self, pairs: Pairs, singles: bool) -> None:
        """`singles` says that every field has one id of weight 1."""
        self._table_rows, self._most, self._singles = pairs.rows, pairs.most, singles
        self._fields = np.array(pairs.fields, np.int64).reshape(-1, 2)

    def count(self, rows: Rows, counts: np.ndarray) -> None:
        if self._singles:
            counts[: rows.count] = min(len(self._fields), self._most)
        else:
            _count_pairs(rows.lengths, self._fields, self._most, counts)

    def form(self, rows: Rows, counts: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> None:
        given = (rows.hashes, rows.lengths, rows.weights, self._fields, self._table_rows)
        bounds = np.zeros(rows.lengths.shape[1] + 1, np.int64)
        _pair_up(*given, self._singles, bounds, counts, ids, weights)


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
    singles: bool,
    bounds: np.ndarray,
    counts: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
) -> None:
    out = 0
    for row in range(len(lengths)):
        bounds[0] = bounds[-1]
        for field in range(lengths.shape[1]):
            bounds[field + 1] = bounds[field] + lengths[row, field]
        stop = out + counts[row]
        if singles:
            own, made = hashes[bounds[0] :], ids[out:stop]
            for pair in range(len(made)):
                left, right = pairs[pair, 0], pairs[pair, 1]
                first, second = own[np.uint64(left)], own[np.uint64(right)]
                made[pair] = pair_row(left, right, first, second, table_rows)
            out = stop
            continue
        for pair in range(len(pairs)):
            left, right = pairs[pair, 0], pairs[pair, 1]
            for i in range(bounds[left], bounds[left + 1]):
                for j in range(bounds[right], min(bounds[right + 1], bounds[right] + stop - out)):
                    ids[out] = pair_row(left, right, hashes[i], hashes[j], table_rows)
                    if len(weights):
                        weights[out] = given[i] * given[j]
                    out += 1
