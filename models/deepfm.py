import torch
from torch import Tensor, nn

from clickrank.models.fm import FactorizationMachine
from clickrank.models.head import Inputs, Shape
from clickrank.models.layers import Logit
from clickrank.models.settings import ModelSettings
from clickrank.models.sharing import hidden_layers


class DeepFM(FactorizationMachine):
    """Linear + FM + MLP logits, the last two on shared vectors (Guo et al., 2017).

    With several labels, each one learns how much of the FM term it takes.
    """

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        labels = len(shape.labels)
        self.mlp = hidden_layers(shape.joined, settings, labels)
        self.logit = Logit(self.mlp.width, labels)
        self.fm_share = nn.Parameter(torch.ones(labels)) if labels > 1 else None

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        fm = inputs.pairwise_dots()
        if self.fm_share is not None:
            fm = torch.as_tensor(fm).unsqueeze(-1) * self.fm_share
        return inputs.plus_linear(fm + self.logit(self.mlp(inputs.joined(), inputs.real)))
