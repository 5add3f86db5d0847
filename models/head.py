"""What a model implements. It owns no loss, optimizer, device or loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from clickrank.models.interactions import field_aware_dots, pairwise_dots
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


def product_dtype(like: Tensor) -> torch.dtype:
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


@dataclass
class Inputs:
    linear: Tensor
    """[batch]: the bias, plus the sum of w_i x_i if the head needs linear weights."""
    numbers: Tensor
    """[batch, numbers]"""
    real: Tensor | None
    """[batch]: 1 for a row and 0 for padding. None if no rank has padding."""
    fields: int
    get_vectors: Callable[[], Tensor]
    ready: dict[str | None, Tensor]
    """What a fused kernel has already computed."""

    @property
    def vectors(self) -> Tensor:
        """[batch, sum of dims]: each field's pooled vectors, times their weights."""
        return self.get_vectors()

    def joined(self) -> Tensor:
        """[batch, Shape.joined]: the vectors and numbers, in the precision of the products."""
        if "joined" in self.ready:
            return self.ready["joined"]
        dtype = product_dtype(self.numbers)
        return torch.cat([self.vectors.to(dtype), self.numbers.to(dtype)], dim=1)

    def pairwise_dots(self) -> Tensor | float:
        """[batch]: the sum over i<j of <v_i, v_j>."""
        if "pairwise" in self.ready or self.fields < 2:
            return self.ready.get("pairwise", 0.0)
        return pairwise_dots(self.vectors.unflatten(1, (self.fields, -1)))

    def field_aware_dots(self) -> Tensor | float:
        """[batch]: the sum over i<j of <v_{i,field(j)}, v_{j,field(i)}>."""
        if "field_aware" in self.ready or self.fields < 2:
            return self.ready.get("field_aware", 0.0)
        return field_aware_dots(self.vectors.unflatten(1, (self.fields, self.fields, -1)))


class Head(nn.Module):
    reads_joined: ClassVar[bool] = True
    reads_dots: ClassVar[Literal["pairwise", "field_aware"] | None] = None
    """Hints that let a kernel compute these ahead. They change no result."""

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__()

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs()

    def forward(self, inputs: Inputs) -> Tensor:
        """Logits, [batch]."""
        raise NotImplementedError
