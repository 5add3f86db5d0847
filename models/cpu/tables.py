"""Pooled lookup and exact Adagrad, on the weights and state that FBGEMM's module holds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec import KeyedJaggedTensor, KeyedTensor

from clickrank.models.cpu.adagrad import FIRST_VALUE, FREE, MASK, START, STOP, adagrad_kernel, deal
from clickrank.models.cpu.pooling import pooling_kernel

LOOKUPS_A_TASK = 8192
"""A table with several times as many is dealt into tasks, each of which fits a core's cache."""
SLOTS_A_LOOKUP = 4
NO_WEIGHTS = np.empty(0, np.float32)


def fuse(sharded: Any) -> None:
    """Puts the kernels into a `ShardedEmbeddingBagCollection`, wherever they suit."""
    kind = SplitTableBatchedEmbeddingBagsCodegen
    modules = [m for lookup in sharded._lookups for m in lookup.modules() if isinstance(m, kind)]
    suited = list(filter(FusedTables.suits, modules))
    for module in suited:
        module.forward = FusedTables(module)
    alone = sharded._env.world_size == 1 and len(sharded._lookups) == 1
    if not alone or not len(modules) == len(suited) == 1:
        return
    # One rank has nothing to exchange, and going through the motions takes as long as LR's step.
    exchanging, keys = sharded.forward, sharded._embedding_shardings[0].feature_names()

    def forward(ids: KeyedJaggedTensor) -> Any:
        if ids.keys() != keys:
            return exchanging(ids)
        pooled = modules[0].forward(ids.values(), ids.offsets(), ids.weights_or_none())
        return KeyedTensor(keys, sharded._embedding_dims, pooled)

    if keys == sharded._embedding_names:
        sharded.forward = forward


class Lookups(NamedTuple):
    ids: np.ndarray
    cells: np.ndarray
    """Which row of `pooled.view(-1, width)` each id was added to."""
    weights: np.ndarray


class FusedTables:
    """Takes over the `forward` of one `SplitTableBatchedEmbeddingBagsCodegen`."""

    def __init__(self, module: Any) -> None:
        self._module, self._anchor = module, torch.zeros((), requires_grad=True)
        self._values = module.weights_host.detach().numpy()
        self._sums = module.momentum1_host.detach().numpy()
        specs, tables = module.embedding_specs, module.feature_table_map
        rows = [specs[table][0] for table in tables]
        self._features = np.column_stack([module.weights_offsets.numpy(), rows])
        self._first_features = np.searchsorted(tables, np.arange(len(specs) + 1))
        self._firsts, self._rows = self._features[self._first_features[:-1]].T
        self._width = specs[0][1]
        self._scratch: tuple[np.ndarray, ...] = (np.empty((0, 0)),) * 3

    @staticmethod
    def suits(module: Any) -> bool:
        one_width = len({spec[1] for spec in module.embedding_specs}) == 1
        in_order = module.feature_table_map == sorted(module.feature_table_map)
        return one_width and in_order and module.weights_host.dtype == torch.float32

    def __call__(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights = NO_WEIGHTS if per_sample_weights is None else per_sample_weights.numpy()
        lookups = Lookups(indices.int().numpy(), np.empty(len(indices), np.int32), weights)
        return _Lookup.apply(self._anchor, self, lookups, offsets.int().numpy())

    def pool(self, lookups: Lookups, offsets: np.ndarray) -> Tensor:
        (ids, cells, weights), features = lookups, self._features
        pooled = torch.empty((len(offsets) - 1) // len(features), len(features) * self._width)
        pool, flat = pooling_kernel(self._width), pooled.numpy().ravel()
        if pool(ids, offsets, weights, features, self._values, flat, cells):
            raise IndexError("a row number is outside its table")
        return pooled

    def update(self, grad: Tensor, lookups: Lookups, offsets: np.ndarray) -> None:
        bounds = offsets[self._first_features * len(grad)]
        tasks = _tasks(bounds, self._firsts, self._rows)
        large = np.diff(bounds) > 4 * LOOKUPS_A_TASK
        flat = grad.contiguous().numpy().ravel()
        self._apply(flat, lookups, tasks[~large])
        for table in np.flatnonzero(large):
            own = Lookups(*(array[bounds[table] : bounds[table + 1]] for array in lookups))
            self._apply(flat, *_dealt(own, self._firsts[table], int(self._rows[table])))

    def _apply(self, grad: np.ndarray, lookups: Lookups, tasks: np.ndarray) -> None:
        threads, (maps, entries, _) = torch.get_num_threads(), self._scratch
        slots = int(tasks[:, MASK].max(initial=0)) + 1
        most = min(slots, int((tasks[:, STOP] - tasks[:, START]).max(initial=0))) + 1
        if len(maps) != threads or maps.shape[1] < slots or entries.shape[1] < most:
            slots, most = max(slots, maps.shape[1]), max(most * 5 // 4, entries.shape[1])
            self._scratch = (
                np.full((threads, slots, 2), FREE, np.int32),
                np.empty((threads, most), np.int32),
                np.zeros((threads, most * self._width), np.float32),
            )
        rate, eps = self._module.get_learning_rate(), self._module.optimizer_args.eps
        state = (self._values, self._sums, *self._scratch)
        adagrad_kernel(self._width)(
            *lookups, tasks, grad, *state, np.float32(rate), np.float32(eps)
        )


def _tasks(bounds: np.ndarray, firsts: Any, rows: Any) -> np.ndarray:
    """A map has a slot for each row if that is few enough, so that no two collide."""
    tasks = np.empty((len(bounds) - 1, 4), np.int64)
    tasks[:, START], tasks[:, STOP], tasks[:, FIRST_VALUE] = bounds[:-1], bounds[1:], firsts
    slots = np.minimum(rows, SLOTS_A_LOOKUP * (tasks[:, STOP] - tasks[:, START]) + 1)
    tasks[:, MASK] = np.exp2(np.ceil(np.log2(slots))) - 1
    return tasks


def _dealt(lookups: Lookups, first: int, rows: int) -> tuple[Lookups, np.ndarray]:
    """One table's lookups, in tasks that each have a range of its rows."""
    shift = (rows * LOOKUPS_A_TASK // len(lookups.ids) // 2).bit_length()
    cursors = np.zeros((torch.get_num_threads(), (rows >> shift) + 1), np.int64)
    dealt, weights = np.empty((2, len(lookups.ids)), np.int32), np.empty_like(lookups.weights)
    deal(*lookups, shift, cursors, dealt, weights)
    return Lookups(dealt[0], dealt[1], weights), _tasks(np.r_[0, cursors[-1]], first, 1 << shift)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, tables: FusedTables, lookups: Lookups, offsets: np.ndarray
    ) -> Tensor:
        ctx.tables, ctx.bags = tables, (lookups, offsets)
        return tables.pool(lookups, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.tables.update(grad, *ctx.bags)
        return None, None, None, None
