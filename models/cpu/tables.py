"""Pooled lookup and exact Adagrad, on the weights and state that FBGEMM's module holds."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from clickrank.models.cpu import simd
from clickrank.models.cpu.simd import add, div, fill, load, mul, prefetch, sqrt, store, sub

BAGS_A_TASK = 256
AHEAD = 8
"""How many lookups ahead a row is prefetched."""
TABLE, FIRST_VALUE, ROWS = range(3)


class FusedTables:
    """Takes over the `forward` of one `SplitTableBatchedEmbeddingBagsCodegen`."""

    def __init__(self, module: Any) -> None:
        self._module, self._anchor = module, torch.zeros((), requires_grad=True)
        self._weights, self._sums = (
            module.weights_host.detach().numpy(),
            module.momentum1_host.detach().numpy(),
        )
        specs, firsts = module.embedding_specs, module.weights_offsets.tolist()
        placed = zip(module.feature_table_map, firsts, strict=True)
        self._features = np.array([(table, first, specs[table][0]) for table, first in placed])
        self._width = specs[0][1]
        self._scratch = (np.empty((0, 0), np.int32), np.empty((0, 0), np.float32))

    @staticmethod
    def suits(module: Any) -> bool:
        one_width = len({spec[1] for spec in module.embedding_specs}) == 1
        return one_width and module.weights_host.dtype == torch.float32

    def __call__(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights = (
            np.empty(0, np.float32) if per_sample_weights is None else per_sample_weights.numpy()
        )
        return _Lookup.apply(self._anchor, self, (indices.numpy(), offsets.numpy(), weights))

    def pool(self, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> Tensor:
        pooled = torch.empty(
            (len(offsets) - 1) // len(self._features), len(self._features) * self._width
        )
        pool = _kernels(self._width)[0]
        if pool(ids, offsets, weights, self._features, self._weights, pooled.numpy().ravel()):
            raise IndexError("a row number is outside its table")
        return pooled

    def update(
        self, grad: Tensor, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray
    ) -> None:
        threads, tables = torch.get_num_threads(), self._features[:, TABLE]
        counts = np.bincount(tables, np.diff(offsets[:: len(grad)])).astype(np.int64)
        # A table with more than a thread's share of the ids is dealt to all threads, by row.
        tasks = [
            (table, part, parts, count)
            for table, count in enumerate(counts.tolist())
            for parts in [1 << (threads.bit_length() - 1) if count * threads > len(ids) else 1]
            for part in range(parts)
        ]
        most = int(counts.max()) + 1
        if self._scratch[1].shape[0] < threads or self._scratch[1].shape[1] < most * self._width:
            self._scratch = (
                torch.empty(threads, 10 * most, dtype=torch.int32).numpy(),
                torch.empty(threads, 2 * most * self._width).numpy(),
            )
        _kernels(self._width)[1](
            *(ids, offsets, weights, self._features, self._weights, self._sums),
            *(
                grad.contiguous().numpy().ravel(),
                np.array(tasks),
                *(s[:threads] for s in self._scratch),
            ),
            np.float32(self._module.get_learning_rate()),
            np.float32(self._module.optimizer_args.eps),
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tables: FusedTables, bags: Any) -> Tensor:
        ctx.tables, ctx.bags = tables, bags
        return tables.pool(*bags)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.tables.update(grad, *ctx.bags)
        return None, None, None


@cache
def _kernels(width: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Compiled for one width, so that a row is a few SIMD values."""
    lanes = max(count for count in range(4, simd.MOST_LANES + 1, 4) if width % count == 0)
    lines = min(-(-width // 16) + (width % 16 > 4), 8)  # of cache, in a row

    def pool(ids: Any, offsets: Any, weights: Any, features: Any, values: Any, pooled: Any) -> int:
        batch, columns = (len(offsets) - 1) // len(features), len(features) * width
        outside, last = 0, len(ids) - 1
        for task in prange(-(-batch // BAGS_A_TASK)):
            for feature in range(len(features)):
                first, rows = features[feature, FIRST_VALUE], np.uint64(features[feature, ROWS])
                for bag in range(task * BAGS_A_TASK, min((task + 1) * BAGS_A_TASK, batch)):
                    place = np.uint64(feature * batch + bag)
                    for lane in range(0, width, lanes):
                        summed = fill(0, lanes)
                        for at in range(offsets[place], offsets[place + np.uint64(1)]):
                            row = np.uint64(ids[np.uint64(at)])
                            if row >= rows:
                                outside += 1
                                continue
                            coming = first + ids[np.uint64(min(at + AHEAD, last))] * width + lane
                            for line in range(lines):
                                prefetch(values, coming + 16 * line)
                            looked_up = load(values, first + np.int64(row) * width + lane, lanes)
                            weight = weights[np.uint64(at)] if len(weights) else np.float32(1)
                            summed = add(summed, mul(looked_up, weight))
                        store(pooled, bag * columns + feature * width + lane, summed)
        return outside

    def update(
        ids: Any,
        offsets: Any,
        weights: Any,
        features: Any,
        values: Any,
        sums: Any,
        grad: Any,
        tasks: Any,
        indexes: Any,
        gathered: Any,
        rate: Any,
        eps: Any,
    ) -> None:
        batch, columns = (len(offsets) - 1) // len(features), len(features) * width
        for thread in prange(len(indexes)):
            index, summed = indexes[thread], gathered[thread]
            for task in range(thread, len(tasks), len(indexes)):
                table, part, parts, count = (
                    tasks[task, 0],
                    tasks[task, 1],
                    tasks[task, 2],
                    tasks[task, 3],
                )
                # Duplicates are summed first, through an open-addressing map from row to place.
                size, shift, last = 2, int(np.log2(parts)), len(ids) - 1
                while size <= max(count, 2 * count // parts):
                    size *= 2
                places, rows, found, first = index[:size], index[size:], 0, 0
                places[:] = -1
                for feature in range(len(features)):
                    if features[feature, TABLE] != table:
                        continue
                    first = features[feature, FIRST_VALUE]
                    for bag in range(batch):
                        place, source = (
                            np.uint64(feature * batch + bag),
                            bag * columns + feature * width,
                        )
                        for line in range(lines):
                            prefetch(grad, source + AHEAD * columns + 16 * line)
                        for at in range(offsets[place], offsets[place + np.uint64(1)]):
                            row = ids[np.uint64(at)]
                            prefetch(
                                places,
                                ids[np.uint64(min(at + 4 * AHEAD, last))] >> shift & size - 1,
                            )
                            if row & (parts - 1) != part:
                                continue
                            slot = np.uint64(row >> shift & size - 1)
                            while places[slot] >= 0 and rows[np.uint64(places[slot])] != row:
                                slot = (slot + np.uint64(1)) & np.uint64(size - 1)
                            if places[slot] < 0:
                                places[slot], rows[found] = found, row
                                for lane in range(0, width, lanes):
                                    store(summed, found * width + lane, fill(0, lanes))
                                found += 1
                            weight = weights[np.uint64(at)] if len(weights) else np.float32(1)
                            for lane in range(0, width, lanes):
                                into = places[slot] * width + lane
                                more = mul(load(grad, source + lane, lanes), weight)
                                store(summed, into, add(load(summed, into, lanes), more))
                for entry in range(found):
                    coming = first + np.int64(rows[min(entry + AHEAD, found - 1)]) * width
                    for line in range(lines):
                        prefetch(values, coming + 16 * line)
                        prefetch(sums, coming + 16 * line)
                    for lane in range(0, width, lanes):
                        cell = first + np.int64(rows[entry]) * width + lane
                        g = load(summed, entry * width + lane, lanes)
                        squares = add(load(sums, cell, lanes), mul(g, g))
                        store(sums, cell, squares)
                        step = div(mul(g, rate), add(sqrt(squares), eps))
                        store(values, cell, sub(load(values, cell, lanes), step))

    return simd.parallel(pool), simd.parallel(update)
