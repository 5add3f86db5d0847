from torch import Tensor

from clickrank.models.head import Head, Inputs, Needs
from clickrank.models.settings import ModelSettings


class FactorizationMachine(Head):
    """LR + sum over i<j of <v_i, v_j> x_i x_j (Rendle, 2010)."""

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs(equal_dims=True)

    def forward(self, inputs: Inputs) -> Tensor | dict[str, Tensor]:
        return inputs.linear + inputs.pairwise_dots()
