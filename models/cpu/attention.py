"""`Attention.weighted_sum` as one kernel each way.

Plain torch writes a dozen tensors that are each as large as all the batch's histories, padding
included. Here a thread takes one row's history, skips the padding, and keeps the rest in its cache.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from clickrank.models.attention import GAIN, HIDDEN, Attention
from clickrank.models.cpu import simd
from clickrank.models.cpu.silu import silu_and_slope
from clickrank.models.cpu.simd import add, fill, load, mul, store, total

FROM_START, FROM_END, OUTPUT, BIAS = (place * HIDDEN for place in range(4))
"""Where each of the parameters that all rows share begins, in one flat array of them."""


def fuse_attention(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is Attention:
            module.weighted_sum = partial(_weighted_sum, module)  # type: ignore[method-assign]


def _weighted_sum(
    module: Attention, vectors: Tensor, lengths: Tensor, of_row: Tensor, folded: Tensor
) -> Tensor:
    output = module.weight
    shared = torch.cat([module.places.flatten(), GAIN * output.weight[0], GAIN * output.bias])
    return _WeightedSum.apply(lengths.flatten().long(), vectors, of_row.float(), folded, shared)


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lengths: Tensor, vectors: Tensor, *parameters: Tensor) -> Tensor:
        logs = np.log1p(np.arange(vectors.shape[1], dtype=np.float32))
        # `vectors` is a view into the tables' output, and is read where it lies.
        arrays = [vectors.detach(), *(own.detach().contiguous() for own in parameters)]
        ctx.given = lengths.numpy(), logs, *(array.numpy() for array in arrays)
        summed = torch.zeros(len(vectors), vectors.shape[2])
        _forward(*ctx.given, summed.numpy())
        return summed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, *by_row, shared = ctx.given
        grads = [torch.zeros(array.shape) for array in by_row]
        d_shared = torch.zeros(len(grad), len(shared))
        _backward(*ctx.given, *(own.numpy() for own in (grad.contiguous(), *grads, d_shared)))
        return None, *grads, d_shared.sum(0)


@numba.njit(error_model="numpy", fastmath={"contract"})
def _hidden(length: int, logs: Any, vectors: Any, of_row: Any, folded: Any, shared: Any) -> Any:
    """For each id of one row: its weight, and its hidden values and their slopes, end to end."""
    values, slopes = np.empty(length * HIDDEN, np.float32), np.empty(length * HIDDEN, np.float32)
    for at in range(length):
        y = add(load(of_row, 0, HIDDEN), mul(load(shared, FROM_START, HIDDEN), logs[at]))
        y = add(y, mul(load(shared, FROM_END, HIDDEN), logs[length - 1 - at]))
        for column in range(len(folded)):
            y = add(y, mul(load(folded, column * HIDDEN, HIDDEN), vectors[at, column]))
        store(values, at * HIDDEN, y)
    for at in range(len(values)):
        values[at], slopes[at] = silu_and_slope(values[at])
    weights, output = np.empty(length, np.float32), load(shared, OUTPUT, HIDDEN)
    for at in range(length):
        weights[at] = total(mul(load(values, at * HIDDEN, HIDDEN), output)) + shared[BIAS]
    return weights, values, slopes


@simd.parallel
def _forward(
    lengths: Any, logs: Any, vectors: Any, of_row: Any, folded: Any, shared: Any, summed: Any
) -> None:
    for row in prange(len(lengths)):
        weights, _, _ = _hidden(lengths[row], logs, vectors[row], of_row[row], folded[row], shared)
        for at in range(len(weights)):
            for column in range(summed.shape[1]):
                summed[row, column] += weights[at] * vectors[row, at, column]


@simd.parallel
def _backward(
    lengths: Any,
    logs: Any,
    vectors: Any,
    of_row: Any,
    folded: Any,
    shared: Any,
    grad: Any,
    d_vectors: Any,
    d_of_row: Any,
    d_folded: Any,
    d_shared: Any,
) -> None:
    """It computes the hidden values again, which is quicker than to read them back from memory."""
    for row in prange(len(lengths)):
        length, own, matrix, d_matrix = lengths[row], vectors[row], folded[row], d_folded[row]
        weights, values, slopes = _hidden(length, logs, own, of_row[row], matrix, shared)
        d_row = d_start = d_end = d_output = fill(0, HIDDEN)
        for at in range(length):
            d_weight = np.float32(0)
            for column in range(len(matrix)):
                d_weight += grad[row, column] * own[at, column]
            d_y = mul(
                load(slopes, at * HIDDEN, HIDDEN), mul(load(shared, OUTPUT, HIDDEN), d_weight)
            )
            for column in range(len(matrix)):
                first = column * HIDDEN
                through = total(mul(load(matrix, first, HIDDEN), d_y))
                d_vectors[row, at, column] = weights[at] * grad[row, column] + through
                store(
                    d_matrix, first, add(load(d_matrix, first, HIDDEN), mul(d_y, own[at, column]))
                )
            d_row, d_start = add(d_row, d_y), add(d_start, mul(d_y, logs[at]))
            d_end = add(d_end, mul(d_y, logs[length - 1 - at]))
            d_output = add(d_output, mul(load(values, at * HIDDEN, HIDDEN), d_weight))
            d_shared[row, BIAS] += d_weight
        store(d_of_row[row], 0, d_row)
        store(d_shared[row], FROM_START, d_start)
        store(d_shared[row], FROM_END, d_end)
        store(d_shared[row], OUTPUT, d_output)
