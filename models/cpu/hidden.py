"""Batch norm in slices, SiLU and dropout as one kernel each way, for the layers of an `MLP`.

Plain torch passes over a layer's output about a dozen times for these, and normalizes each slice in
a call of its own. Here a thread takes a slice and is done with it while it is in the cache.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from clickrank.models.cpu import simd
from clickrank.models.cpu.silu import silu_and_slope
from clickrank.models.layers import MLP, BatchNorm, Dropout

ZERO, ONE = np.float32(0), np.float32(1)
NO_DRAWS = np.empty((0, 0, 0), np.int16)


def fuse_hidden_layers(network: nn.Module) -> None:
    """Replaces each MLP's `finish`, where it has batch norm and SiLU."""
    for module in network.modules():
        if type(module) is MLP and module.norms and isinstance(module.activation, nn.SiLU):
            module.finish = partial(_finish, module)  # type: ignore[method-assign]


def _finish(mlp: MLP, layer: int, x: Tensor, real: Tensor | None) -> Tensor:
    norm: Any = mlp.norms[layer]
    if x.dtype != torch.float32 or x.dim() != 2 or not (slices := norm.own_slices(x, real)):
        return MLP.finish(mlp, layer, x, real)
    return _Finish.apply(x, norm.weight, norm.bias, norm, mlp.dropout, slices)


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        norm: BatchNorm,
        dropout: Dropout,
        slices: int,
    ) -> Tensor:
        shape = (slices, len(x) // slices, x.shape[1])
        draws = dropout.draws(x).numpy().reshape(shape) if dropout.p else NO_DRAWS
        kept = draws, dropout.threshold, np.float32(1 / (1 - dropout.p))
        out, slopes = torch.empty(x.shape), torch.empty(x.shape)
        measured = torch.empty(2, slices, x.shape[1])
        _forward(
            *_sliced(shape, x, out, slopes),
            *map(simd.flat, (weight, bias)),
            *measured.numpy(),
            *kept,
            np.float32(norm.eps),
        )
        ctx.save_for_backward(x, slopes, weight)
        ctx.shape, ctx.measured = shape, measured.numpy()
        norm.record(*measured)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, slopes, weight), shape = ctx.saved_tensors, ctx.shape
        d_x, sums = torch.empty(grad.shape), torch.zeros(2, shape[0], shape[2])
        arrays = _sliced(shape, x, slopes, grad, d_x)
        _backward(*arrays, simd.flat(weight), *ctx.measured, *sums.numpy())
        return d_x, *sums.sum(1), None, None, None


def _sliced(shape: tuple[int, ...], *tensors: Tensor) -> list[np.ndarray]:
    return [simd.flat(tensor).reshape(shape) for tensor in tensors]


@simd.parallel
def _forward(
    x: Any,
    out: Any,
    slopes: Any,
    weight: Any,
    bias: Any,
    means: Any,
    rstds: Any,
    draws: Any,
    threshold: int,
    scale: Any,
    eps: Any,
) -> None:
    """The arrays are [slice, row, column], and the statistics [slice, column].

    `slopes` gets the derivative of SiLU and dropout, which is cheaper to keep than to recompute.
    """
    slices, rows, width = x.shape
    for part in prange(slices):
        own, mean, rstd = x[part], means[part], rstds[part]
        into, slope = out[part], slopes[part]
        for at in range(width):
            mean[at] = rstd[at] = ZERO
        for row in range(rows):
            for at in range(width):
                mean[at] += own[row, at]
        for at in range(width):
            mean[at] /= np.float32(rows)
        for row in range(rows):
            for at in range(width):
                rstd[at] += (own[row, at] - mean[at]) * (own[row, at] - mean[at])
        for at in range(width):
            rstd[at] = ONE / np.sqrt(rstd[at] / np.float32(rows) + eps)
        for row in range(rows):
            for at in range(width):
                y = (own[row, at] - mean[at]) * rstd[at] * weight[at] + bias[at]
                into[row, at], slope[row, at] = silu_and_slope(y)
            for at in range(width if len(draws) else 0):
                kept = scale if draws[part, row, at] >= threshold else ZERO
                into[row, at] *= kept
                slope[row, at] *= kept


@simd.parallel
def _backward(
    x: Any,
    slopes: Any,
    grad: Any,
    d_x: Any,
    weight: Any,
    means: Any,
    rstds: Any,
    d_weights: Any,
    d_biases: Any,
) -> None:
    slices, rows, width = x.shape
    for part in prange(slices):
        own, slope, given, into = x[part], slopes[part], grad[part], d_x[part]
        mean, rstd, d_weight, d_bias = means[part], rstds[part], d_weights[part], d_biases[part]
        for row in range(rows):
            for at in range(width):
                into[row, at] = d_normed = given[row, at] * slope[row, at]
                d_bias[at] += d_normed
                d_weight[at] += d_normed * (own[row, at] - mean[at])
        for at in range(width):
            d_weight[at] *= rstd[at]
        share = ONE / np.float32(rows)
        for row in range(rows):
            for at in range(width):
                pull = d_bias[at] + (own[row, at] - mean[at]) * rstd[at] * d_weight[at]
                into[row, at] = (into[row, at] - pull * share) * rstd[at] * weight[at]
