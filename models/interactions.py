"""The second-order terms of FM and FFM, with gradients written out to save passes over memory."""

from typing import Any

import torch
from torch import Tensor


class _PairwiseDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        total = vectors.sum(1)
        ctx.save_for_backward(vectors, total)
        squares = torch.linalg.vector_norm(vectors.flatten(1), dim=1).square()
        return 0.5 * (total.square().sum(1) - squares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        vectors, total = ctx.saved_tensors
        return (total[:, None] - vectors).mul_(grad[:, None, None])


def pairwise_dots(vectors: Tensor) -> Tensor:
    """[batch, field, k] -> [batch]: the sum over i<j of <v_i, v_j>, in O(kn)."""
    return _PairwiseDots.apply(vectors)


class _FieldAwareDots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, vectors: Tensor) -> Tensor:
        others = 1 - torch.eye(vectors.shape[1], dtype=vectors.dtype, device=vectors.device)
        partners = vectors.transpose(1, 2).contiguous().mul_(others[:, :, None])
        ctx.save_for_backward(partners)
        return 0.5 * (vectors * partners).flatten(1).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0] * grad[:, None, None, None]


def field_aware_dots(vectors: Tensor) -> Tensor:
    """[batch, field, other field, k] -> [batch]: the sum over i<j of <v_ij, v_ji>."""
    return _FieldAwareDots.apply(vectors)
