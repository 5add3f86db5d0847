"""Batch norm in slices, SiLU and dropout as one kernel each way, for the layers of an `MLP`.

Plain torch passes over a layer's output about a dozen times for these, and normalizes each slice in
a call of its own. Here a thread takes a slice and is done with it while it is in the cache.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from clickrank.models.cpu import simd
from clickrank.models.layers import MLP, BatchNorm, Dropout

ZERO, ONE, EIGHTH, SATURATED = map(np.float32, (0, 1, 1 / 8, 20))
PADE = tuple(map(np.float32, (1 / 2, 3 / 28, 1 / 84, 1 / 1680)))
"""The terms of P, after its 1, for which P(t) / P(-t) is Padé's approximation of exp(t)."""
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
        out, measured = torch.empty(x.shape), torch.empty(2, slices, x.shape[1])
        ctx.save_for_backward(x, weight, bias)
        ctx.rest = (*measured.numpy(), draws, dropout.threshold, np.float32(1 / (1 - dropout.p)))
        ctx.shape, eps = shape, np.float32(norm.eps)
        _forward(*_arrays(shape, x, weight, bias), *ctx.rest, eps, out.numpy().reshape(shape))
        norm.record(*measured)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        shape = ctx.shape
        d_x, sums = torch.empty(grad.shape), torch.zeros(2, shape[0], shape[2])
        grads = simd.flat(grad).reshape(shape), d_x.numpy().reshape(shape), *sums.numpy()
        _backward(*_arrays(shape, *ctx.saved_tensors), *ctx.rest, *grads)
        return d_x, *sums.sum(1), None, None, None


def _arrays(shape: tuple[int, ...], x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Any, ...]:
    return simd.flat(x).reshape(shape), simd.flat(weight), simd.flat(bias)


@numba.njit(inline="always", fastmath={"contract"}, error_model="numpy")
def _sigmoid(y: Any) -> Any:
    """Numba cannot vectorize a loop that calls `exp`, so this takes exp(y) as exp(y / 8) ** 8.

    It is within 3e-7 of the true value.
    """
    t = min(max(y, -SATURATED), SATURATED) * EIGHTH
    square = t * t
    even, odd = ONE + square * (PADE[1] + square * PADE[3]), t * (PADE[0] + square * PADE[2])
    above, below = even + odd, even - odd
    for _ in range(3):
        above, below = above * above, below * below
    return above / (above + below)


@simd.parallel
def _forward(
    x: Any,
    weight: Any,
    bias: Any,
    means: Any,
    rstds: Any,
    draws: Any,
    threshold: int,
    scale: Any,
    eps: Any,
    out: Any,
) -> None:
    """The arrays are [slice, row, column], and the statistics [slice, column]."""
    slices, rows, width = x.shape
    for part in prange(slices):
        own, mean, rstd, into = x[part], means[part], rstds[part], out[part]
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
                into[row, at] = y * _sigmoid(y)
            for at in range(width if len(draws) else 0):
                into[row, at] *= scale if draws[part, row, at] >= threshold else ZERO


@simd.parallel
def _backward(
    x: Any,
    weight: Any,
    bias: Any,
    means: Any,
    rstds: Any,
    draws: Any,
    threshold: int,
    scale: Any,
    grad: Any,
    d_x: Any,
    d_weights: Any,
    d_biases: Any,
) -> None:
    slices, rows, width = x.shape
    for part in prange(slices):
        own, mean, rstd, into = x[part], means[part], rstds[part], d_x[part]
        given, d_weight, d_bias = grad[part], d_weights[part], d_biases[part]
        for row in range(rows):
            for at in range(width):
                y = (own[row, at] - mean[at]) * rstd[at] * weight[at] + bias[at]
                gate = _sigmoid(y)
                into[row, at] = given[row, at] * gate * (ONE + y * (ONE - gate))
            for at in range(width if len(draws) else 0):
                into[row, at] *= scale if draws[part, row, at] >= threshold else ZERO
            for at in range(width):
                d_bias[at] += into[row, at]
                d_weight[at] += into[row, at] * (own[row, at] - mean[at]) * rstd[at]
        share = ONE / np.float32(rows)
        for row in range(rows):
            for at in range(width):
                pull = d_bias[at] + (own[row, at] - mean[at]) * rstd[at] * d_weight[at]
                into[row, at] = (into[row, at] - pull * share) * rstd[at] * weight[at]
