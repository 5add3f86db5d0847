"""The interface that a model implements, and the named inputs that it is given."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from clickrank.models.interactions import field_aware_dots, pairwise_dots
from clickrank.models.layout import NUMBERS, Shape
from clickrank.models.settings import ModelSettings

__all__ = ["Head", "IdSequence", "Inputs", "Needs", "Shape", "product_dtype"]


class Needs(NamedTuple):
    """What a head asks the embedding tables to hold, and how it wants the ids looked up."""

    linear: bool = True
    """Whether each id and each number has a linear weight, as in logistic regression."""
    vectors: int = 1
    """How many vectors of `model.embedding_dim` each id has. FFM has one for each field."""
    equal_dims: bool = False
    """Whether all fields' vectors must have one length, as they must for dot products."""
    pairs: bool = False
    """Whether each pair of ids in a row has a hashed weight, which is added to `Inputs.linear`."""
    sequences: tuple[str, ...] = ()
    """The list features that the head wants id by id, in `Inputs.sequences`, and not pooled."""


class IdSequence(NamedTuple):
    """A list feature's vectors in the list's own order, padded to the feature's `max_length`."""

    vectors: Tensor
    """[batch, max_length, dim], with zeros past the end of each row's list."""
    mask: Tensor
    """[batch, max_length], true where the list has an id."""


def product_dtype(like: Tensor) -> torch.dtype:
    """The type that matrix products take on this tensor's device: bf16 under autocast."""
    device = like.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else like.dtype


class Inputs:
    """One batch as a head sees it, after the ids have been looked up.

    Each feature can be read by its name, from `pooled`, `dense` or `sequences`. The methods give
    the terms that most models share, and a head should prefer them to its own copies of those
    formulas, because `train.kernels: fused` can then compute them in one pass over memory.
    """

    def __init__(
        self,
        shape: Shape,
        linears: Tensor,
        vectors: Tensor,
        dense: dict[str, Tensor],
        sequences: dict[str, IdSequence],
        real: Tensor | None,
    ) -> None:
        self._shape, self._vectors = shape, vectors
        self.linears = linears
        """[batch, label]: the bias, plus the sum of w_i x_i if the head needs linear weights."""
        self.dense = dense
        """[batch, width] for each group of dense values."""
        self.sequences = sequences
        """One for each feature in `Needs.sequences`, and for each history that is attended to."""
        self.real = real
        """[batch]: 1 for a row of the log and 0 for padding. None if no rank has padding."""

    @property
    def linear(self) -> Tensor:
        """[batch]: the main label's column of `linears`."""
        return self.linears[:, 0]

    def plus_linear(self, logits: Tensor) -> dict[str, Tensor]:
        """Adds each label's linear term to [batch, label], or to [batch] if there is one label."""
        total = self.linears + (logits if logits.dim() > 1 else logits[:, None])
        return dict(zip(self._shape.labels, total.unbind(1), strict=True))

    @property
    def vectors(self) -> Tensor:
        """[batch, sum of dims]: the pooled vectors of all fields, side by side."""
        return self._vectors

    @property
    def pooled(self) -> dict[str, Tensor]:
        """[batch, dim] for each field: the weighted sum of the vectors of the row's ids."""
        parts = self.vectors.split(self._shape.dims, dim=1) if self._shape.pooled else ()
        return dict(zip(self._shape.pooled, parts, strict=True))

    def add_to_pooled(self, corrections: dict[str, Tensor]) -> None:
        """Adds to some fields' pooled vectors. The network does so before the head reads them."""
        parts = [v + corrections[n] if n in corrections else v for n, v in self.pooled.items()]
        self._vectors = torch.cat(parts, dim=1)

    @property
    def numbers(self) -> Tensor:
        """[batch, numbers]: the scaled numbers, their missing flags, and then any vectors."""
        return self.dense[NUMBERS]

    def joined(self) -> Tensor:
        """[batch, Shape.joined]: the pooled vectors and the dense values, as an MLP's input."""
        dtype = product_dtype(self.linears)
        return torch.cat([part.to(dtype) for part in (self.vectors, *self.dense.values())], dim=1)

    def pairwise_dots(self) -> Tensor | float:
        """[batch]: FM's term, the sum over i<j of <v_i, v_j>."""
        fields = len(self._shape.pooled)
        return pairwise_dots(self.vectors.unflatten(1, (fields, -1))) if fields > 1 else 0.0

    def field_aware_dots(self) -> Tensor | float:
        """[batch]: FFM's term, the sum over i<j of <v_{i,field(j)}, v_{j,field(i)}>."""
        fields = len(self._shape.pooled)
        if fields < 2:
            return 0.0
        return field_aware_dots(self.vectors.unflatten(1, (fields, fields, -1)))


class Head(nn.Module):
    """The part of a model that follows the embedding tables: a formula from inputs to logits.

    A head is all that differs between two models. It owns no table, loss, optimizer, device or
    loop, so each head gets sharding, checkpoints and export without any code of its own.
    """

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__()

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        """Asked before the tables are built. `fields` counts the features that may have vectors."""
        return Needs()

    def forward(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        """Logits, [batch], for each of `Shape.labels`. For one label, the bare tensor will do."""
        raise NotImplementedError
