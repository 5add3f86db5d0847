"""The layers that heads share."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from clickrank.models.head import product_dtype
from clickrank.models.settings import ModelSettings

ONEDNN_FROM = 1 << 24 if torch.backends.mkldnn.is_available() else float("inf")
"""Multiply-adds."""

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky_relu": lambda: nn.LeakyReLU(inplace=True),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}


class _OneDnnLinear(torch.autograd.Function):
    """Torch gives fp32 products to MKL, which takes twice as long on AMD processors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        d_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return _product(grad, weight.T), _product(grad.T, x.T), d_bias


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        plain = x.is_cpu and x.dim() == 2 and product_dtype(x) == torch.float32
        if (
            plain
            and not torch.compiler.is_exporting()
            and x.numel() * self.out_features > ONEDNN_FROM
        ):
            return _OneDnnLinear.apply(x, self.weight, self.bias)
        return super().forward(x)


class _WideDot(torch.autograd.Function):
    """Only the result needs full precision; the gradients do without a widened copy of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.to(weight.dtype) @ weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)[:, None]
        return grad * weight.to(x.dtype), (grad.T @ x)[0].to(weight.dtype)


class Logit(nn.Linear):
    """[batch, width] -> [batch], in full precision: bf16 would tie scores that differ."""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)
        self.weight.data *= 0.1  # so that a deep model starts out close to its linear part

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            if x.dtype == self.weight.dtype:
                return x @ self.weight[0]
            return _WideDot.apply(x, self.weight[0])


class BatchNorm(nn.BatchNorm1d):
    """Batch norm over the real rows of all ranks. Torch's SyncBatchNorm does neither on CPU."""

    sum_over_ranks: Callable[[Tensor], Tensor] | None = None
    """Differentiable. The trainer sets it when there are several ranks."""

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        if not self.training or (real is None and self.sum_over_ranks is None and len(x) > 1):
            return super().forward(x)
        total = self.sum_over_ranks or (lambda local: local)
        mask = (x.new_ones(len(x)) if real is None else real)[:, None].to(self.weight.dtype)
        sums = total(torch.cat([(x * mask).sum(0), mask.sum(0), mask.new_full([1], len(x))]))
        count, places = sums[-2].detach(), sums[-1].detach()
        centered = x - (mean := sums[:-2] / count)
        variance = total((centered.square() * mask).sum(0)) / count
        with torch.no_grad():
            # A last batch of a few rows must not undo what full ones have measured.
            momentum = ((count > 0.5 * places) & (count > 1)).to(mean.dtype) * (self.momentum or 0)
            self.running_mean.lerp_(mean, momentum)  # type: ignore[union-attr]
            self.running_var.lerp_(variance * count / (count - 1).clamp(min=1), momentum)  # type: ignore[union-attr]
            self.num_batches_tracked.add_(1)  # type: ignore[union-attr]
        scale = self.weight * torch.rsqrt(variance + self.eps)
        return torch.addcmul(self.bias, centered, scale).to(x.dtype)


class MLP(nn.Module):
    """Each hidden layer is a product, batch norm if asked for, the activation, then dropout."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        widths = [width, *(settings.mlp or [])]
        self.width = widths[-1]
        normed = bool(settings.batch_norm)
        # Batch norm cancels a bias, whose gradient would be rounding noise for Adam to amplify.
        self.linears = nn.ModuleList(Linear(a, b, bias=not normed) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(BatchNorm(b) for b in widths[1:] if normed)
        self.activation = ACTIVATIONS[settings.activation]()
        self.dropout = nn.Dropout(settings.dropout or 0)

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        for index, linear in enumerate(self.linears):
            x = self.norms[index](linear(x), real) if self.norms else linear(x)
            x = self.dropout(self.activation(x))
        return x
