"""Everything after the tables: from pooled rows and dense values to each label's logits."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from clickrank.models.attention import Attention
from clickrank.models.head import Head, IdSequence, Inputs
from clickrank.models.interactions import dots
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
        self.unpenalized = [
            group
            for group in self.groups
            if not any(field.penalized for field in layout.fields[group.fields])
        ]
        # For each column of each group's rows, whether it is in a vector or is a linear weight.
        kinds = [torch.zeros(2, group.width) for group in self.groups]
        for group, kind in zip(self.groups, kinds, strict=True):
            kind[0, : group.dim] = 1
            if group.linear_at is not None:
                kind[1, group.linear_at : group.linear_at + len(layout.labels)] = 1
        self.kinds: Tensor
        self.register_buffer("kinds", torch.cat(kinds, 1), persistent=False)

    def forward(
        self,
        pooled: Tensor,
        dense: dict[str, Tensor],
        lengths: dict[str, Tensor],
        real: Tensor | None,
        penalty: Penalty | None,
    ) -> tuple[Inputs, Tensor]:
        """The second result has the penalty's gradient. Its value is twice the penalty."""
        labels, linears, costs = len(self.shape.labels), [], []
        vectors, sequences = [], {}
        widths = [group.size * group.width for group in self.groups]
        # A split has one gradient buffer for all its parts, where each slice would have its own.
        parts = pooled.split(widths, dim=1) if len(widths) > 1 else [pooled]
        kinds = self.kinds.split([group.width for group in self.groups], dim=1)
        for group, part, kind in zip(self.groups, parts, kinds, strict=True):
            rows = part.unflatten(1, (group.size, group.width))
            vector, rest = rows.split([group.dim, group.width - group.dim], dim=2)
            if group.sequence:
                positions = torch.arange(group.size, device=pooled.device)
                mask = positions < lengths[group.sequence][:, None]
                sequences[group.sequence] = IdSequence(vector, mask)
            elif group.dim:
                vectors.append(vector.flatten(1))
            if group.linear_at is not None:
                linears.append(rest.narrow(2, group.linear_at - group.dim, labels).sum(1))
            if penalty and group not in self.unpenalized:
                # With its gradient written out, the penalty takes a quarter of the operations.
                strengths = torch.add(kind[0] * penalty.vectors, kind[1], alpha=penalty.linear)
                pull = (rows.detach() * strengths).mul_(penalty.rarity[:, group.fields, None])
                costs.append((rows * pull).sum())
        vectors = vectors or [pooled[:, :0]]
        side_by_side = torch.cat(vectors, dim=1) if len(vectors) > 1 else vectors[0]
        linear = _total(linears) if linears else pooled.new_zeros(pooled.shape[0], labels)
        cost = _total(costs) if costs else pooled.new_zeros(())
        return Inputs(self.shape, linear, side_by_side, dense, sequences, real), cost


def _total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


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
        self.linear_numbers = _Columns(layout.linear_numbers)
        self.deep_numbers = _Columns(layout.deep_numbers)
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
        dense = {**dense, NUMBERS: self.deep_numbers(numbers)}
        inputs, cost = self.unpack(pooled, dense, lengths, real, penalty)
        inputs.linears = inputs.linears + self.bias
        if self.number_weights is not None:
            weights = self.number_weights.view(len(self.labels), -1)
            inputs.linears = inputs.linears + dots(
                self.linear_numbers(numbers), NUMBER_GAIN * weights
            )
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


class _Columns(nn.Module):
    """Picks some of the numbers. The indices live on the device, so no step has to copy them."""

    def __init__(self, picked: list[int]) -> None:
        super().__init__()
        self.leading = picked == list(range(len(picked)))
        self.picked: Tensor
        self.register_buffer("picked", torch.tensor(picked, dtype=torch.int64), persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        return numbers[:, : len(self.picked)] if self.leading else numbers[:, self.picked]
