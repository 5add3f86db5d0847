import torch
from torch import Tensor, nn

from clickrank.models.dcn import DCN, CrossNetwork, depth_of
from clickrank.models.head import Inputs, Shape
from clickrank.models.settings import ModelSettings

DEFAULT_EXPERT_RANK = 32


class Mixture(nn.Module):
    """A mixture of low-rank experts: sum_i G_i(x) (U_i tanh(C_i tanh(V_i x)) + b).

    The experts' matrices are stored side by side, so that one product serves all of them.
    """

    def __init__(self, width: int, rank: int, experts: int, gate: str) -> None:
        super().__init__()
        self.v = nn.Linear(width, experts * rank, bias=False)
        self.c = nn.Parameter(torch.randn(experts, rank, rank) * rank**-0.5)
        self.u = nn.Linear(experts * rank, width, bias=False)
        self.bias = nn.Parameter(torch.zeros(width))
        self.gate = nn.Linear(width, experts, bias=False)
        self.softmax = gate == "softmax"

    def forward(self, x: Tensor) -> Tensor:
        gates = self.gate(x).softmax(1) if self.softmax else self.gate(x).sigmoid()
        low = self.v(x).tanh().unflatten(1, (len(self.c), -1))  # [batch, expert, rank]
        low = torch.einsum("ber,esr->bes", low, self.c).tanh()
        gates = gates.to(low.dtype)
        mixed = self.u((low * gates[:, :, None]).flatten(1))
        # Autocast on CUDA widens a sum to fp32, and every later layer would follow it.
        shares = gates.sum(1, keepdim=True, dtype=mixed.dtype)
        return torch.addcmul(mixed, shares, self.bias.to(mixed.dtype))


class MatrixCross(CrossNetwork):
    """x_{l+1} = x_0 * f_l(x_l) + x_l, where f is W x + b, U V^T x + b, or a mixture."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        rank = settings.cross_rank

        def layer() -> nn.Module:
            if settings.experts:
                return Mixture(width, rank or DEFAULT_EXPERT_RANK, settings.experts, settings.gate)
            if rank:
                return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            return nn.Linear(width, width)

        self.layers = nn.ModuleList(layer() for _ in range(depth_of(settings)))
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for layer in self.layers:
            # The backward of `addcmul` would make two more passes, to multiply by its factor of 1.
            x = (x0 * layer(x)).add_(x)
        return x


class DCNv2(DCN):
    """DCN with a matrix in each cross layer (Wang et al., 2021)."""

    def __init__(self, settings: ModelSettings, shape: Shape) -> None:
        super().__init__(settings, shape)
        gains = torch.ones(shape.joined)
        gains[: sum(shape.dims)] = gain = settings.vector_gain or 1
        self.gains: Tensor | None
        self.register_buffer("gains", None if gain == 1 else gains, persistent=False)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        x0 = inputs.joined()
        return self.logits_from(x0 if self.gains is None else x0 * self.gains.to(x0.dtype), inputs)

    @staticmethod
    def cross_network(width: int, settings: ModelSettings) -> CrossNetwork:
        return MatrixCross(width, settings)
