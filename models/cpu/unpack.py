"""`Unpack`, a head's shared terms and the penalty's gradient, in one pass over memory each way."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from clickrank.models.catalogue import ModelSpec, SecondOrder
from clickrank.models.cpu import simd
from clickrank.models.cpu.simd import add, fill, load, mul, store, sub, total
from clickrank.models.head import Inputs, product_dtype
from clickrank.models.layout import NUMBERS, Layout
from clickrank.models.network import Network, Penalty, Unpack


class _Variant(NamedTuple):
    """What a pair of kernels is compiled for: how the fields lie, and what the head reads."""

    width: int
    dim: int
    linear: bool
    labels: int
    joined: bool
    second_order: SecondOrder | None
    fields: int

    @property
    def simd_size(self) -> int:
        """The length of one vector. In FFM, an id has one such vector for each field."""
        return max(self.dim // self.fields if self.second_order == "field_aware" else self.dim, 1)


def fuse_unpack(network: Network, layout: Layout, spec: ModelSpec) -> None:
    """Replaces the network's `Unpack`, if the kernels can handle its layout."""
    if (fused := FusedUnpack(layout, spec)).applies:
        network.unpack = fused


class FusedUnpack(nn.Module):
    """Stands in for `Unpack` in training, where all fields are laid out alike.

    Plain torch reads and writes the pooled rows once for each operation, and for the shallow
    models that is most of a step. This computes the terms that the catalogue says the head reads.
    Nothing reads the penalty's value, so it gives a 0 that has the penalty's gradient.
    """

    def __init__(self, layout: Layout, spec: ModelSpec) -> None:
        super().__init__()
        self.plain = Unpack(layout)
        _, count, width, dim, linear_at, _ = layout.groups[0]
        linear, labels = linear_at is not None, len(layout.labels)
        self.variant = _Variant(width, dim, linear, labels, spec.deep, spec.second_order, count)

    @property
    def applies(self) -> bool:
        """Whether the kernels can handle this layout. They write every column of the gradient."""
        (group, *others), variant = self.plain.groups, self.variant
        padding = variant.width - variant.dim - variant.linear * variant.labels
        return (
            not others
            and list(self.plain.shape.dense) == [NUMBERS]
            and group.linear_at in (None, group.dim)
            and padding < 4
            and variant.simd_size <= simd.MAX_SIMD_SIZE
            and not (variant.joined and variant.second_order == "field_aware")
        )

    def forward(
        self,
        pooled: Tensor,
        dense: dict[str, Tensor],
        lengths: dict[str, Tensor],
        real: Tensor | None,
        penalty: Penalty | None,
    ) -> tuple[Inputs, Tensor]:
        if penalty is None:
            return self.plain(pooled, dense, lengths, real, penalty)
        arguments = (pooled, dense[NUMBERS], self.variant, product_dtype(pooled), penalty)
        cost, linear, dots, joined = _Terms.apply(*arguments)
        return _FusedInputs(self, pooled, dense, real, linear, dots, joined), cost


class _FusedInputs(Inputs):
    """Inputs whose terms are computed already. Any other is left to the plain formula."""

    def __init__(
        self,
        unpack: FusedUnpack,
        pooled: Tensor,
        dense: dict[str, Tensor],
        real: Tensor | None,
        linear: Tensor,
        dots: Tensor,
        joined: Tensor,
    ) -> None:
        # `vectors` is overridden, so the base class is given none.
        super().__init__(unpack.plain.shape, linear, pooled[:, :0], dense, {}, real)
        self._variant, self._pooled, self._dots, self._joined = unpack.variant, pooled, dots, joined

    @property
    def vectors(self) -> Tensor:
        # This must be a copy, because the backward kernel writes its gradient over `pooled`.
        rows = self._pooled.unflatten(1, (self._variant.fields, -1))
        return rows[:, :, : self._variant.dim].clone().flatten(1)

    def joined(self) -> Tensor:
        return self._joined if self._variant.joined else super().joined()

    def pairwise_dots(self) -> Tensor | float:
        return self._dots if self._variant.second_order == "pairwise" else super().pairwise_dots()

    def field_aware_dots(self) -> Tensor | float:
        ready = self._variant.second_order == "field_aware"
        return self._dots if ready else super().field_aware_dots()


class _Terms(torch.autograd.Function):
    """Gives the penalty, the linear and second-order terms, and the joined vectors and numbers.

    The gradient is written over `pooled`, which saves a pass over memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        pooled: Tensor,
        numbers: Tensor,
        variant: _Variant,
        dtype: torch.dtype,
        penalty: Penalty,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, vectors = len(pooled), variant.fields * variant.dim
        linear, dots = torch.empty(batch, variant.labels), torch.empty(batch)
        joined = torch.empty(batch, (vectors + numbers.shape[1]) * variant.joined, dtype=dtype)
        _kernels(variant)[0](*map(simd.flat, (pooled, linear, dots, joined)))
        if variant.joined:
            joined[:, vectors:] = numbers.to(dtype)
        ctx.save_for_backward(pooled)
        ctx.variant, ctx.penalty = variant, penalty
        return torch.zeros(()), linear, dots, joined

    @staticmethod
    def backward(ctx: Any, d_cost: Tensor, *grads: Tensor) -> tuple[Tensor, None, None, None, None]:
        (pooled,), (rarity, *strengths) = ctx.saved_tensors, ctx.penalty
        pooled = pooled.detach().contiguous()
        arrays = map(simd.flat, (pooled, *grads, rarity.T))
        _kernels(ctx.variant)[1](*arrays, *(np.float32(s * d_cost.item()) for s in strengths))
        return pooled, None, None, None, None


@cache
def _kernels(variant: _Variant) -> tuple[Callable[..., Any], Callable[..., Any]]:
    width, dim, has_linear, labels, has_joined, kind, fields = variant
    size, pairwise, field_aware = variant.simd_size, kind == "pairwise", kind == "field_aware"

    def forward(pooled: Any, linear: Any, dots: Any, joined: Any) -> None:
        joined_width = len(joined) // len(dots)
        for row in prange(len(dots)):
            start = row * fields * width
            for label in range(labels):
                weights = np.float32(0)
                for field in range(fields if has_linear else 0):
                    weights += pooled[np.uint64(start + field * width + dim + label)]
                linear[np.uint64(row * labels + label)] = weights
            summed, products = fill(0, size), fill(0, size)
            for field in range(fields):
                at = start + field * width
                if field_aware:
                    for other in range(field):
                        partner = load(pooled, start + other * width + field * size, size)
                        products = add(
                            products, mul(load(pooled, at + other * size, size), partner)
                        )
                elif dim:
                    vector = load(pooled, at, size)
                    if has_joined:
                        store(joined, row * joined_width + field * dim, vector)
                    if pairwise:
                        products, summed = add(products, mul(vector, summed)), add(summed, vector)
            dots[row] = total(products)

    def backward(
        pooled: Any,
        d_linear: Any,
        d_dots: Any,
        d_joined: Any,
        rarity: Any,
        vector_strength: Any,
        linear_strength: Any,
    ) -> None:
        batch, joined_width = len(d_dots), len(d_joined) // len(d_dots)
        for row in prange(batch):
            start, summed, pull = row * fields * width, fill(0, size), d_dots[row]
            for field in range(fields if pairwise else 0):
                summed = add(summed, load(pooled, start + field * width, size))
            for field in range(fields):
                at, rare = start + field * width, rarity[np.uint64(field * batch + row)]
                decay = rare * vector_strength
                if field_aware:
                    for other in range(field):
                        here, there = at + other * size, start + other * width + field * size
                        own, partner = load(pooled, here, size), load(pooled, there, size)
                        theirs = rarity[np.uint64(other * batch + row)] * vector_strength
                        store(pooled, here, add(mul(own, decay), mul(partner, pull)))
                        store(pooled, there, add(mul(partner, theirs), mul(own, pull)))
                if dim:
                    here = at + field * size * field_aware
                    vector = load(pooled, here, size)
                    g = mul(vector, decay)
                    if has_joined:
                        g = add(g, load(d_joined, row * joined_width + field * dim, size))
                    if pairwise:
                        g = add(g, mul(sub(summed, vector), pull))
                    store(pooled, here, g)
                for label in range(labels * has_linear):
                    weight, own_grad = np.uint64(at + dim + label), d_linear[row * labels + label]
                    pooled[weight] = own_grad + linear_strength * rare * pooled[weight]
                for padding in range(dim + labels * has_linear, width):
                    pooled[np.uint64(at + padding)] = 0

    return simd.parallel(forward), simd.parallel(backward)
