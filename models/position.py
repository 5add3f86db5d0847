"""The part of a model that explains clicks by where an item was shown."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from clickrank.models.layout import Layout

EFFECT_GAIN, MIX_GAIN = 30.0, 100.0
"""These multiply the parameters, which Adam would otherwise move too slowly. The ids' weights would
then learn the position's effect first, wherever good items were shown high. On synthetic logs, half
the first gain left the gaps between items too wide, and twice that gain left them too narrow."""
AVERAGED_STEPS = 100


class PositionBias(nn.Module):
    """Gives each label's logit at a position, from the logit that a head gave without knowing it.

    A position may shift the logit, as YouTube's shallow tower has it (Zhao et al., 2019), or scale
    the probability by the chance of being seen, as in PAL (Guo et al., 2019). On synthetic logs of
    each kind, assuming the other distorted the gaps between items by 30%. So each position has one
    effect, and each label learns what share of the effects acts in the second way. Neither depends
    on the row's features, so items keep their order at every position.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._labels = layout.labels
        self._binary = [name for name, link in layout.links.items() if link.kind == "binary"]
        # It is stored flat so that weight decay, which applies to every matrix, leaves it alone.
        self.effects = nn.Parameter(torch.zeros(len(self._labels) * layout.positions))
        self.mixes = nn.Parameter(torch.zeros(len(self._binary))) if self._binary else None
        self.averaged: Tensor
        self.steps: Tensor
        self.register_buffer("averaged", torch.zeros_like(self.effects))
        self.register_buffer("steps", torch.zeros(1))

    def _effects(self) -> Tensor:
        """Scoring takes a running average, as batch norm does, since the gain makes them noisy.

        Noise in the first position's effect would shift every served probability.
        """
        if not self.training:
            return self.averaged
        with torch.no_grad():
            share = (4 / (4 + self.steps)).clamp(min=1 / AVERAGED_STEPS)
            self.averaged.lerp_(self.effects, share)
            self.steps.add_(1)
        return self.effects

    def forward(self, logits: dict[str, Tensor], positions: Tensor) -> dict[str, Tensor]:
        placed, by_label = {}, EFFECT_GAIN * self._effects().view(len(self._labels), -1)
        for name, effects in zip(self._labels, by_label.unbind(), strict=True):
            placed[name] = logits[name] + (effect := effects.index_select(0, positions))
            if self.mixes is not None and name in self._binary:
                mix = torch.sigmoid(MIX_GAIN * self.mixes[self._binary.index(name)])
                # The first position is always seen, and no other is seen more.
                log_seen = mix * (effect - effects[0]).clamp(max=0)
                placed[name] = _scaled(placed[name] - log_seen, log_seen)
        return placed


def _scaled(logits: Tensor, log_factor: Tensor) -> Tensor:
    """The logit of sigmoid(logits) * exp(log_factor), for a factor of at most 1."""
    factor = log_factor.exp()
    rest = (1 - factor) + factor * logsigmoid(-logits).exp()
    return logsigmoid(logits) + log_factor - rest.clamp(min=1e-12).log()
