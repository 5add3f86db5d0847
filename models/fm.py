from torch import Tensor

from clickrank.models.head import Head, Inputs, Needs, Shape
from clickrank.models.interactions import pairwise_dots
from clickrank.models.settings import ModelSettings


class FactorizationMachine(Head):
    """LR + sum over i<j of <v_i, v_j> x_i x_j (Rendle, 2010)."""

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        self.fields = len(shape.dims)

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs(equal_dims=True)

    def forward(self, inputs: Inputs) -> Tensor:
        if self.fields < 2:
            return inputs.linear
        return inputs.linear + pairwise_dots(inputs.vectors.unflatten(1, (self.fields, -1)))
