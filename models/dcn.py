import torch
from torch import Tensor, nn

from clickrank.models.head import Head, Inputs, Needs, Shape
from clickrank.models.interactions import dots
from clickrank.models.layers import Logit
from clickrank.models.settings import ModelSettings
from clickrank.models.sharing import hidden_layers


def depth_of(settings: ModelSettings) -> int:
    """A run always sets the number of cross layers, but a head may also be built by itself."""
    return 2 if settings.cross_layers is None else settings.cross_layers


class CrossNetwork(nn.Module):
    """A stack of cross layers, [batch, width] -> [batch, width]. DCN and DCN-v2 differ in this."""

    def logit(self, x0: Tensor, logit: Logit) -> Tensor:
        """The cross network's own term of the logit, where it stands beside the MLP."""
        return logit(self(x0))


class VectorCross(CrossNetwork):
    """x_{l+1} = x_0 (x_l . w_l) + b_l + x_l, for all layers at once.

    Every x_l is a multiple of x_0 plus the sum of the biases so far. So the layers need only
    update that multiple, one number a row, and the [batch, width] input is read twice however
    deep the network is.
    """

    def __init__(self, width: int, layers: int, normalized_next: bool) -> None:
        super().__init__()
        self.normalized_next = normalized_next
        self.weight = nn.Parameter(torch.randn(layers, width) * width**-0.5)
        self.bias = nn.Parameter(torch.zeros(layers, width))

    def forward(self, x0: Tensor) -> Tensor:
        multiple, shift = self._through_layers(dots(x0, self.weight))
        return torch.addcmul(shift.to(x0.dtype), x0, multiple[:, None].to(x0.dtype))

    def logit(self, x0: Tensor, logit: Logit) -> Tensor:
        """Equals `logit(self(x0))`, without ever forming the [batch, width] output."""
        products = dots(x0, torch.cat([self.weight, logit.weight]))
        multiple, shift = self._through_layers(products)
        own = products[:, len(self.weight) :]
        return (multiple[:, None] * own + (shift * logit.weight).sum(1)).squeeze(1)

    def _through_layers(self, products: Tensor) -> tuple[Tensor, Tensor]:
        """From each layer's x_0 . w_l, the last layer as `multiple * x_0 + shift`."""
        multiple, shift = products.new_ones(products.shape[0]), self.bias.sum(0) * 0
        for dot, weight, bias in zip(products.unbind(1), self.weight, self.bias, strict=False):
            multiple = multiple * (1 + dot) + (shift * weight).sum()
            shift = shift + bias
        # Batch norm cancels the shift, so its gradient would be only noise for Adam to amplify.
        return multiple, shift.detach() if self.normalized_next else shift


class DCN(Head):
    """A cross network beside an MLP, or under it (Wang et al., 2017)."""

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        labels = len(shape.labels)
        self.cross = self.cross_network(shape.joined, settings)
        self.mlp = hidden_layers(shape.joined, settings, labels)
        self.logit = Logit(self.mlp.width, labels)
        parallel = settings.structure == "parallel"
        self.cross_logit = Logit(shape.joined, labels) if parallel else None

    @staticmethod
    def cross_network(width: int, settings: ModelSettings) -> CrossNetwork:
        normalized = settings.structure == "stacked" and bool(settings.batch_norm and settings.mlp)
        return VectorCross(width, depth_of(settings), normalized)

    @classmethod
    def needs(cls, settings: ModelSettings, fields: int) -> Needs:
        return Needs(linear=settings.first_order)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.logits_from(inputs.joined(), inputs)

    def logits_from(self, x0: Tensor, inputs: Inputs) -> dict[str, Tensor]:
        if self.cross_logit is None:
            return inputs.plus_linear(self.logit(self.mlp(self.cross(x0), inputs.real)))
        crossed = self.cross.logit(x0, self.cross_logit)
        return inputs.plus_linear(crossed + self.logit(self.mlp(x0, inputs.real)))
