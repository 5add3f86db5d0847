"""Everything after the tables: from pooled rows and dense values to each label's logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clickrank.models.attention import Attention
from clickrank.models.head import Head, IdSequence, Inputs
from clickrank.models.layout import NUMBERS, Layout
from clickrank.models.losses import conditioned
from clickrank.models.position import PositionBias

NUMBER_GAIN = 10.0
"""Multiplies the numbers' linear weights. Adam moves a weight by about its rate a step, which on
a small log would be too slow for these."""


class Penalty(NamedTuple):
    """The L2 penalty on the table rows that a batch looks up.

    Each pooled vector or linear weight p adds 0.5 * strength * rarity * |p|^2 to the loss. An id's
    rarity is one over its count in the training rows, so an epoch penalizes each table row once,
    and no step has to touch a row that its batch does not.
    """

    rarity: Tensor
    """[batch, field]"""
    vectors: float
    """The strength for vectors."""
    linear: float
    """The strength for linear weights."""


class Unpack(nn.Module):
    """Cuts the tables' output into a head's named inputs, and works out the penalty on it.

    The tables give one wide tensor in which each field has its vector, its linear weight and some
    padding. A head need not know that arrangement.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.groups, self.shape = layout.groups, layout.shape

    def forward(
        self,
        pooled: Tensor,
        dense: dict[str, Tensor],
        lengths: dict[str, Tensor],
        real: Tensor | None,
        penalty: Penalty | None,
    ) -> tuple[Inputs, Tensor]:
        labels = len(self.shape.labels)
        linear, cost = pooled.new_zeros(pooled.shape[0], labels), pooled.new_zeros(())
        vectors, sequences = [], {}
        widths = [group.size * group.width for group in self.groups]
        # A split has one gradient buffer for all its parts, where each slice would have its own.
        parts = pooled.split(widths, dim=1) if len(widths) > 1 else [pooled]
        for group, part in zip(self.groups, parts, strict=True):
            rows = part.unflatten(1, (group.size, group.width))
            vector, rest = rows.split([group.dim, group.width - group.dim], dim=2)
            if group.sequence:
                positions = torch.arange(group.size, device=pooled.device)
                mask = positions < lengths[group.sequence][:, None]
                sequences[group.sequence] = IdSequence(vector, mask)
            elif group.dim:
                vectors.append(vector.flatten(1))
            if group.dim and penalty:
                squares = (vector * vector).sum(2)
                cost = cost + penalty.vectors * (penalty.rarity[:, group.fields] * squares).sum()
            if group.linear_at is not None:
                weights = rest.narrow(2, group.linear_at - group.dim, labels)
                linear = linear + weights.sum(1)
                if penalty:
                    squares = (weights * weights).sum(2)
                    cost = cost + penalty.linear * (penalty.rarity[:, group.fields] * squares).sum()
        vectors = vectors or [pooled[:, :0]]
        side_by_side = torch.cat(vectors, dim=1) if len(vectors) > 1 else vectors[0]
        return Inputs(self.shape, linear, side_by_side, dense, sequences, real), 0.5 * cost


class Network(nn.Module):
    """A head, with the bias and the linear term that every model shares.

    These are all the dense parameters of a model. Each rank holds a copy of them, and they are
    what `export` writes to ONNX; the tables stay outside, since they may not fit on one machine.
    """

    def __init__(self, layout: Layout, head: Head, base_logits: Sequence[float] = ()) -> None:
        super().__init__()
        self.unpack: nn.Module = Unpack(layout)
        self.head, self.labels, self.links = head, layout.labels, layout.links
        self.bias = nn.Parameter(torch.tensor(base_logits or [0.0] * len(self.labels)))
        self.position = PositionBias(layout) if layout.positions else None
        self._attended = layout.attention
        self.attention = nn.ModuleList(Attention(layout.shape.pooled[n]) for n in layout.attention)
        self._linear_numbers, self._deep_numbers = layout.linear_numbers, layout.deep_numbers
        count = len(self.labels) * len(layout.linear_numbers)
        self.number_weights = nn.Parameter(torch.zeros(count)) if count else None

    def forward(
        self,
        pooled: Tensor,
        dense: dict[str, Tensor],
        lengths: dict[str, Tensor],
        real: Tensor | None = None,
        penalty: Penalty | None = None,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Gives the head's logits, [batch] for each label, and the penalty to add to the loss.

        `pooled` is [batch, Layout.width], `dense` has the groups of `Layout.dense`, and `lengths`
        says how many ids each row has in each sequence.
        """
        numbers = dense[NUMBERS]
        dense = {**dense, NUMBERS: _columns(numbers, self._deep_numbers)}
        inputs, cost = self.unpack(pooled, dense, lengths, real, penalty)
        inputs.linears = inputs.linears + self.bias
        if self.number_weights is not None:
            weights = self.number_weights.view(len(self.labels), -1)
            weighted = _columns(numbers, self._linear_numbers)[:, None] * weights
            inputs.linears = inputs.linears + NUMBER_GAIN * weighted.sum(2)
        if self._attended:
            vectors, pairs = inputs.pooled, zip(self._attended.items(), self.attention, strict=True)
            inputs.add_to_pooled(
                {
                    history: attend(vectors[candidate], inputs.sequences[history])
                    for (history, candidate), attend in pairs
                }
            )
        logits = self.head(inputs)
        return logits if isinstance(logits, dict) else {self.labels[0]: logits}, cost

    def outcomes(self, logits: dict[str, Tensor], positions: Tensor) -> dict[str, Tensor]:
        """From the head's logits, those of what happens when the rows are shown at `positions`.

        Position 0 is the first. Only a model that was trained with `data.position` reads them.
        """
        logits = {name: logits[name].to(self.bias.dtype) for name in self.labels}
        placed = logits if self.position is None else self.position(logits, positions)
        return conditioned(self.links, placed)


def _columns(numbers: Tensor, picked: list[int]) -> Tensor:
    """Indexing by a list makes a copy, so it is avoided where all columns or none are picked."""
    return numbers[:, : len(picked)] if len(picked) in (0, numbers.shape[1]) else numbers[:, picked]
