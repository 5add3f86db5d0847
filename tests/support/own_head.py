import time
from pathlib import Path

import torch
from torch import nn

from clickrank.models.dcn_v2 import DCNv2
from clickrank.models.head import Head, Needs
from clickrank.models.layers import Logit


class Gated(Head):
    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        hidden = settings.options["hidden"]
        self.both = nn.Linear(shape.joined, 2 * hidden)
        self.logit = Logit(hidden)

    def forward(self, inputs):
        return inputs.linear + self.logit(nn.functional.glu(self.both(inputs.joined())))


class Attending(Head):
    """The item attends to the history, with a bias for each position, so that order matters."""

    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        length, dim = shape.sequences["history"]
        self.position_bias = nn.Parameter(torch.linspace(-1, 1, length))
        self.logit = Logit(shape.pooled["user"] + dim + shape.dense["numbers"])

    @classmethod
    def needs(cls, settings, fields):
        return Needs(sequences=("history",))

    def forward(self, inputs):
        vectors, mask = inputs.sequences["history"]
        scores = (vectors * inputs.pooled["item"][:, None]).sum(2) + self.position_bias
        interest = (vectors * (scores.sigmoid() * mask)[:, :, None]).sum(1)
        joined = torch.cat([inputs.pooled["user"], interest, inputs.dense["numbers"]], 1)
        return inputs.linear + self.logit(joined)


class Towers(Head):
    """A small MLP for each label. It gives the labels in reverse, since only their names count."""

    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        self.labels = shape.labels[::-1]
        self.towers = nn.ModuleList(
            nn.Sequential(nn.Linear(shape.joined, 16), nn.SiLU(), nn.Linear(16, 1))
            for _ in self.labels
        )

    @classmethod
    def needs(cls, settings, fields):
        return Needs(linear=False)

    def forward(self, inputs):
        towers = zip(self.labels, self.towers, strict=True)
        return {label: inputs.linear + tower(inputs.joined()).squeeze(1) for label, tower in towers}


class Misshapen(Head):
    def forward(self, inputs):
        return inputs.linear[:, None]


class Paced(DCNv2):
    """Trains slowly while its home has a file named `slow`, so that a test can act in mid-run."""

    def forward(self, inputs):
        if self.training and Path.home().joinpath("slow").exists():
            time.sleep(0.1)
        return super().forward(inputs)
