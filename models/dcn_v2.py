from typing import Any

import torch
from torch import Tensor, nn

from clickrank.models.dcn import DCN
from clickrank.models.layers import Linear, Logit
from clickrank.models.settings import ModelSettings

DEFAULT_EXPERT_RANK = 32


class Mixture(nn.Module):
    """sum_i G_i(x) (U_i tanh(C_i tanh(V_i x)) + b), with all experts in each product."""

    def __init__(self, width: int, rank: int, experts: int, gate: str) -> None:
        super().__init__()
        self.v = Linear(width, experts * rank, bias=False)
        self.c = nn.Parameter(torch.randn(experts, rank, rank) * rank**-0.5)
        self.u = Linear(experts * rank, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))
        self.gate = Linear(width, experts, bias=False)
        self.softmax = gate == "softmax"

    def forward(self, x: Tensor) -> Tensor:
        gates = self.gate(x).softmax(1) if self.softmax else self.gate(x).sigmoid()
        low = self.v(x).tanh().unflatten(1, (len(self.c), -1))  # [batch, expert, rank]
        low = torch.einsum("ber,esr->bes", low, self.c).tanh()
        gates = gates.to(low.dtype)
        mixed = self.u((low * gates[:, :, None]).flatten(1))
        return torch.addcmul(mixed, gates.sum(1, keepdim=True), self.bias.to(mixed.dtype))


class _Cross(torch.autograd.Function):
    """x + x0 * y. It hands x0 on, so that the layers add to its gradient in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, x0: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x0, y)
        ctx.set_materialize_grads(False)
        return torch.addcmul(x, x0, y), x0.view_as(x0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, d_x0: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        x0, y = ctx.saved_tensors
        return grad, grad * y if d_x0 is None else d_x0.addcmul_(grad, y), grad * x0


class MatrixCross(nn.Module):
    """x_{l+1} = x_0 * f_l(x_l) + x_l, where f is W x + b, U V^T x + b, or a mixture."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        rank = settings.cross_rank

        def layer() -> nn.Module:
            if settings.experts:
                return Mixture(width, rank or DEFAULT_EXPERT_RANK, settings.experts, settings.gate)
            if rank:
                return nn.Sequential(Linear(width, rank, bias=False), Linear(rank, width))
            return Linear(width, width)

        self.layers = nn.ModuleList(layer() for _ in range(settings.cross_layers))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self.layers:
            x, x0 = _Cross.apply(x, x0, layer(x))
        return x

    def logit(self, x0: Tensor, logit: Logit) -> Tensor:
        return logit(self(x0))


class DCNv2(DCN):
    """DCN with a matrix in each cross layer (Wang et al., 2021)."""

    @staticmethod
    def cross_network(width: int, settings: ModelSettings) -> nn.Module:
        return MatrixCross(width, settings)
