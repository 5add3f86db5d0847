from torch import nn

from clickrank.models.head import Head
from clickrank.models.layers import Logit


class Gated(Head):
    def __init__(self, settings, shape):
        super().__init__(settings, shape)
        hidden = settings.options["hidden"]
        self.both = nn.Linear(shape.joined, 2 * hidden)
        self.logit = Logit(hidden)

    def forward(self, inputs):
        return inputs.linear + self.logit(nn.functional.glu(self.both(inputs.joined())))
