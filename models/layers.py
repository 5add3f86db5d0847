"""The layers that heads share."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from clickrank.models.interactions import dots
from clickrank.models.norms import BatchNorm
from clickrank.models.settings import ModelSettings

__all__ = ["MLP", "BatchNorm", "Dropout", "Logit"]

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(inplace=True),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class Logit(nn.Linear):
    """The last layer of a head: [batch, width] -> [batch].

    For several labels it gives [batch, label], from either [batch, width] or [batch, label, width].
    It has no bias, since `Inputs.linear` has one, and it starts small, so that a deep model begins
    close to its linear part.
    """

    def __init__(self, width: int, labels: int = 1) -> None:
        super().__init__(width, labels, bias=False)
        self.weight.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).sum(2) if x.dim() > 2 else dots(x, self.weight).squeeze(1)


class Dropout(nn.Dropout):
    """Dropout that draws four 16-bit numbers from each random integer, when it is on a CPU.

    Torch's own draws one number at a time there, which took a third of a training step.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and x.is_cpu):
            return super().forward(x)
        kept = self.draws(x) >= self.threshold
        return x * torch.mul(kept, 1 / (1 - self.p), out=x.new_empty(x.shape))

    def draws(self, x: Tensor) -> Tensor:
        """A random int16 for each value. Those below `threshold` are dropped."""
        words = torch.randint(-(2**63), 2**63 - 1, [-(-x.numel() // 4)])
        return words.view(torch.int16)[: x.numel()].view(x.shape)

    @property
    def threshold(self) -> int:
        return round(self.p * 2**16) - 2**15


class MLP(nn.Module):
    """Each hidden layer is a product, batch norm if asked for, the activation, then dropout."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        widths = [width, *(settings.mlp or [])]
        self.width = widths[-1]
        normed = bool(settings.batch_norm)
        # Batch norm cancels a bias, whose gradient would be rounding noise for Adam to amplify.
        self.linears = nn.ModuleList(nn.Linear(a, b, bias=not normed) for a, b in pairwise(widths))
        slices = settings.norm_slices or 1
        self.norms = nn.ModuleList(BatchNorm(b, slices=slices) for b in widths[1:] if normed)
        self.activation = ACTIVATIONS[settings.activation]()
        self.dropout = Dropout(settings.dropout or 0)

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        for index, linear in enumerate(self.linears):
            x = self.finish(index, linear(x), real)
        return x

    def finish(self, layer: int, x: Tensor, real: Tensor | None) -> Tensor:
        """All of a hidden layer that follows its product."""
        return self.dropout(self.activation(self.norms[layer](x, real) if self.norms else x))
