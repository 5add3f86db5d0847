"""From pooled rows to a head's inputs in one pass, and back with the penalty in another."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor

from clickrank.models.cpu import simd
from clickrank.models.cpu.simd import add, fill, load, mul, store, sub, total


class Front(NamedTuple):
    """Fields that are all laid out alike, and what a head reads of them."""

    width: int
    dim: int
    linear: bool
    joined: bool
    dots: str | None
    fields: int

    @property
    def lanes(self) -> int:
        return max(self.dim // self.fields if self.dots == "field_aware" else self.dim, 1)


class FusedFront(torch.autograd.Function):
    """Gives the linear term, the second-order term, and the vectors joined with the numbers.

    The gradient is written over `pooled`, which saves a pass over memory.
    """

    @staticmethod
    def forward(
        ctx: Any, pooled: Tensor, numbers: Tensor, front: Front, dtype: torch.dtype, penalty: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        batch, vectors = len(pooled), front.fields * front.dim
        linear, dots = torch.empty(batch), torch.empty(batch)
        joined = torch.empty(batch, (vectors + numbers.shape[1]) * front.joined, dtype=dtype)
        _kernels(front)[0](*map(simd.flat, (pooled, linear, dots, joined)))
        if front.joined:
            joined[:, vectors:] = numbers.to(dtype)
        ctx.save_for_backward(pooled)
        ctx.front, ctx.penalty = front, penalty
        return linear, dots, joined

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None, None]:
        (pooled,), (rarity, *precisions) = ctx.saved_tensors, ctx.penalty
        pooled = pooled.detach().contiguous()
        arrays = map(simd.flat, (pooled, *grads, rarity.T))
        _kernels(ctx.front)[1](*arrays, *map(np.float32, precisions))
        return pooled, None, None, None, None


@cache
def _kernels(front: Front) -> tuple[Callable[..., Any], Callable[..., Any]]:
    width, dim, has_linear, has_joined, kind, fields = front
    lanes, pairwise, field_aware = front.lanes, kind == "pairwise", kind == "field_aware"

    def forward(pooled: Any, linear: Any, dots: Any, joined: Any) -> None:
        joined_width = len(joined) // len(linear)
        for row in prange(len(linear)):
            start, weights = row * fields * width, np.float32(0)
            summed, products = fill(0, lanes), fill(0, lanes)
            for field in range(fields):
                at = start + field * width
                if has_linear:
                    weights += pooled[np.uint64(at + dim)]
                if field_aware:
                    for other in range(field):
                        partner = load(pooled, start + other * width + field * lanes, lanes)
                        products = add(
                            products, mul(load(pooled, at + other * lanes, lanes), partner)
                        )
                elif dim:
                    vector = load(pooled, at, lanes)
                    if has_joined:
                        store(joined, row * joined_width + field * dim, vector)
                    if pairwise:
                        products, summed = add(products, mul(vector, summed)), add(summed, vector)
            linear[row], dots[row] = weights, total(products)

    def backward(
        pooled: Any,
        d_linear: Any,
        d_dots: Any,
        d_joined: Any,
        rarity: Any,
        vector_precision: Any,
        linear_precision: Any,
    ) -> None:
        batch, joined_width = len(d_linear), len(d_joined) // len(d_linear)
        for row in prange(batch):
            start, summed, pull = row * fields * width, fill(0, lanes), d_dots[row]
            for field in range(fields if pairwise else 0):
                summed = add(summed, load(pooled, start + field * width, lanes))
            for field in range(fields):
                at, rare = start + field * width, rarity[np.uint64(field * batch + row)]
                decay = rare * vector_precision
                if field_aware:
                    for other in range(field):
                        here, there = at + other * lanes, start + other * width + field * lanes
                        own, partner = load(pooled, here, lanes), load(pooled, there, lanes)
                        theirs = rarity[np.uint64(other * batch + row)] * vector_precision
                        store(pooled, here, add(mul(own, decay), mul(partner, pull)))
                        store(pooled, there, add(mul(partner, theirs), mul(own, pull)))
                if dim:
                    here = at + field * lanes * field_aware
                    vector = load(pooled, here, lanes)
                    g = mul(vector, decay)
                    if has_joined:
                        g = add(g, load(d_joined, row * joined_width + field * dim, lanes))
                    if pairwise:
                        g = add(g, mul(sub(summed, vector), pull))
                    store(pooled, here, g)
                if has_linear:
                    weight = np.uint64(at + dim)
                    pooled[weight] = d_linear[row] + linear_precision * rare * pooled[weight]
                for padding in range(dim + has_linear, width):
                    pooled[np.uint64(at + padding)] = 0

    return simd.parallel(forward), simd.parallel(backward)
