from torch import Tensor

from clickrank.models.fm import FactorizationMachine
from clickrank.models.head import Inputs, Needs
from clickrank.models.interactions import field_aware_dots
from clickrank.models.settings import ModelSettings


class FieldAwareFactorizationMachine(FactorizationMachine):
    """LR + sum over i<j of <v_{i,field(j)}, v_{j,field(i)}> x_i x_j (Juan et al., 2016)."""

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs(vectors=fields, equal_dims=True)

    def forward(self, inputs: Inputs) -> Tensor:
        if self.fields < 2:
            return inputs.linear
        vectors = inputs.vectors.unflatten(1, (self.fields, self.fields, -1))
        return inputs.linear + field_aware_dots(vectors)
