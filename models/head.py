"""What a model implements. It owns no loss, optimizer, device or loop."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from clickrank.models.settings import ModelSettings


class Needs(NamedTuple):
    """What a head wants in its tables."""

    linear: bool = True
    """A weight for each id and number."""
    vectors: int = 1
    """Vectors for each id."""
    equal_dims: bool = False
    """Whether all fields must have vectors of one length."""
    pairs: bool = False
    """A weight for each hashed pair of ids, added to `Inputs.linear`."""


class Shape(NamedTuple):
    dims: list[int]
    """Each field's share of `Inputs.vectors`."""
    numbers: int

    @property
    def joined(self) -> int:
        return sum(self.dims) + self.numbers


class Inputs(NamedTuple):
    linear: Tensor
    """[batch]: the bias, plus the sum of w_i x_i if the head needs linear weights."""
    vectors: Tensor
    """[batch, sum of dims]: each field's pooled vectors, times their weights."""
    numbers: Tensor
    """[batch, numbers]"""
    real: Tensor | None
    """[batch]: 1 for a row and 0 for padding. None if no rank has padding."""

    def joined(self) -> Tensor:
        """[batch, Shape.joined], in the precision of the matrix products."""
        device = self.vectors.device.type
        mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else self.vectors.dtype
        return torch.cat([self.vectors.to(dtype), self.numbers.to(dtype)], dim=1)


class Head(nn.Module):
    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__()

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs()

    def forward(self, inputs: Inputs) -> Tensor:
        """Logits, [batch]."""
        raise NotImplementedError
