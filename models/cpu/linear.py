"""Sends a network's fp32 matrix products to oneDNN.

Torch gives them to MKL, which is much slower on AMD's CPUs with AVX-512. On Intel's CPUs and on any
with only AVX2, MKL is the faster. Those are left to torch, as are bf16 products, which go to oneDNN
already.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from clickrank.models.head import product_dtype

FEWEST_MULTIPLY_ADDS = 1 << 24
"""Below this, setting oneDNN up takes longer than it saves."""


def onednn_gains() -> bool:
    is_intel = "Intel" in torch.cpu.get_capabilities()["cpu_name"]
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not is_intel


def use_onednn(network: nn.Module) -> None:
    """Replaces the `forward` of each linear layer. Its parameters and their names stay the same."""
    for module in network.modules() if onednn_gains() else ():
        if type(module) is nn.Linear:  # a subclass may have a formula of its own
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    large = x.dim() == 2 and x.numel() * layer.out_features > FEWEST_MULTIPLY_ADDS
    product = (
        _OneDnnLinear.apply if large and product_dtype(x) == torch.float32 else nn.functional.linear
    )
    return product(x, layer.weight, layer.bias)


class _OneDnnLinear(torch.autograd.Function):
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
    """x @ weight.T + bias"""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001
