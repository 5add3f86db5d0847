"""The candidate's attention to a history, as in the Deep Interest Network (Zhou et al., 2018)."""

import torch
from torch import Tensor, nn

from clickrank.models.head import IdSequence

HIDDEN = 16
GAIN = 10.0
"""Multiplies the vectors that the weights are computed from. They start small and stay so, and
their products would otherwise be too faint for a few epochs of Adam to find."""


class Attention(nn.Module):
    """Weighs each id of a history by how it bears on the candidate, and by its place in the list.

    It gives a correction to the history's mean, which starts at zero. So training begins from mean
    pooling, and the weights need not sum to 1: as in DIN, their size says how strong
    the interest is.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.candidate = nn.Linear(dim + 1, HIDDEN)
        self.item = nn.Linear(2 * dim, HIDDEN, bias=False)
        self.places = nn.Parameter(torch.zeros(2, HIDDEN))
        self.weight = nn.Linear(HIDDEN, 1)
        nn.init.zeros_(self.weight.weight)
        nn.init.zeros_(self.weight.bias)

    def forward(self, candidate: Tensor, history: IdSequence) -> Tensor:
        """[batch, dim] and [batch, length, dim] -> [batch, dim]."""
        vectors, mask = history
        query, lengths = GAIN * candidate, mask.sum(1, keepdim=True).to(vectors.dtype)
        of_row = self.candidate(torch.cat([query, lengths.log1p()], 1))
        # `item` is a layer on [key, key * query]. Folding each row's query into its weights gives
        # the same result, and saves making that input, which is twice the size of the history.
        alone, with_query = (GAIN * self.item.weight.T).chunk(2)
        folded = alone + with_query * query[:, :, None]
        return self.weighted_sum(vectors, lengths, of_row, folded) / lengths.clamp(min=1)

    def weighted_sum(
        self, vectors: Tensor, lengths: Tensor, of_row: Tensor, folded: Tensor
    ) -> Tensor:
        """All the work for each id. `of_row` and `folded` are a row's hidden bias and weights.

        Padding needs no mask, because its vectors are zero and add nothing to the sum.
        """
        from_start = torch.arange(vectors.shape[1], device=vectors.device).to(vectors.dtype)
        # Either end of a list may be the latest, so the distances from both are given.
        from_end = (lengths - 1 - from_start).clamp(min=0)
        distances = torch.stack([from_start.expand_as(from_end), from_end], 2).log1p()
        hidden = torch.baddbmm(distances @ self.places + of_row[:, None], vectors, folded)
        weights = GAIN * self.weight(nn.functional.silu(hidden))
        return (weights.transpose(1, 2) @ vectors)[:, 0].to(vectors.dtype)
