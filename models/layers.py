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
    """Torch adds the bias in a pass of its own, and gives fp32 to MKL, which is slow on AMD."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _product(x, weight, bias, "relu" if relu else "none")
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, weight, rectified = ctx.saved_tensors
        if rectified is not None:
            grad = torch.ops.aten.threshold_backward(grad, rectified, 0)
        d_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if grad.dtype == torch.float32:
            return _product(grad, weight.T), _product(grad.T, x.T), d_bias, None
        return grad @ weight, grad.T @ x, d_bias, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None, then: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, then, [], "")


class Linear(nn.Linear):
    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        if not torch.compiler.is_exporting() and self._suits_onednn(x):
            dtype = product_dtype(x)
            bias = None if self.bias is None else self.bias.to(dtype)
            return _OneDnnLinear.apply(x.to(dtype), self.weight.to(dtype), bias, relu)
        return super().forward(x).relu_() if relu else super().forward(x)

    def _suits_onednn(self, x: Tensor) -> bool:
        if not x.is_cpu or x.dim() != 2 or x.numel() * self.out_features <= ONEDNN_FROM:
            return False
        if product_dtype(x) == torch.bfloat16:
            return torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return product_dtype(x) == torch.float32


class _WideDots(torch.autograd.Function):
    """Only the result needs full precision; the gradients do without a widened copy of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.to(weight.dtype) @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight.to(x.dtype), (grad.T @ x).to(weight.dtype)


class Dots(nn.Module):
    """[batch, width] and a few vectors -> [batch, vector], in full precision.

    In bf16, scores that differ would tie.
    """

    function: Any = _WideDots

    def forward(self, x: Tensor, vectors: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return x @ vectors.T if x.dtype == vectors.dtype else self.function.apply(x, vectors)


class Logit(nn.Linear):
    """[batch, width] -> [batch]"""

    def __init__(self, width: int) -> None:
        super().__init__(width, 1, bias=False)
        self.weight.data *= 0.1  # so that a deep model starts out close to its linear part
        self.dots = Dots()

    def forward(self, x: Tensor) -> Tensor:
        return self.dots(x, self.weight).squeeze(1)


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
            if self.norms:
                x = self.activation(self.norms[index](linear(x), real))
            elif isinstance(self.activation, nn.ReLU):
                x = linear(x, relu=True)
            else:
                x = self.activation(linear(x))
            x = self.dropout(x)
        return x
