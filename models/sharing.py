"""The hidden layers of a deep model with several labels: shared bottom, MMoE and PLE."""

from typing import Any

import torch
from torch import Tensor, nn

from clickrank.models.layers import MLP
from clickrank.models.settings import ModelSettings

DEFAULT_SHARED_EXPERTS = {"mmoe": 3, "ple": 1}


class Gate(nn.Linear):
    """Mixes experts' outputs by a softmax of the input that they were given."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__(width, experts, bias=False)

    def mix(self, x: Tensor, outputs: list[Tensor]) -> Tensor:
        shares = self(x).softmax(1).to(outputs[0].dtype)
        return (torch.stack(outputs, 1) * shares[:, :, None]).sum(1)


class Experts(nn.Module):
    """One level of experts, each of which is a small MLP, and each label's gate over them.

    A label's gate mixes the shared experts and its own. With none of its own, this is MMoE (Ma et
    al., 2018); with some, it is one of PLE's extraction layers (Tang et al., 2020). A level that
    another follows has one more gate, over all experts, to feed the next level's shared ones.
    """

    def __init__(self, width: int, settings: ModelSettings, labels: int, last: bool) -> None:
        super().__init__()
        shared = settings.shared_experts or DEFAULT_SHARED_EXPERTS[settings.sharing]
        own = settings.label_experts if settings.sharing == "ple" else 0

        def experts(count: int) -> nn.ModuleList:
            return nn.ModuleList(MLP(width, settings) for _ in range(count))

        self.shared = experts(shared)
        self.own: Any = nn.ModuleList(experts(own) for _ in range(labels))
        self.gates: Any = nn.ModuleList(Gate(width, shared + own) for _ in range(labels))
        self.shared_gate = None if last else Gate(width, shared + labels * own)

    def forward(self, inputs: list[Tensor], real: Tensor | None) -> list[Tensor]:
        """Takes and gives a tensor for each label, followed by one for the shared experts."""
        *by_label, common = inputs
        shared = [expert(common, real) for expert in self.shared]
        own = [[e(x, real) for e in mine] for x, mine in zip(by_label, self.own, strict=True)]
        mixed = [
            gate.mix(x, shared + outputs)
            for gate, x, outputs in zip(self.gates, by_label, own, strict=True)
        ]
        if self.shared_gate is not None:
            mixed.append(self.shared_gate.mix(common, shared + [y for ys in own for y in ys]))
        return mixed


class MultiLabelMLP(nn.Module):
    """Stands in for an `MLP` with several labels: [batch, width] -> [batch, label, width].

    The last width of `model.mlp` is each label's own tower, and those before it are what the labels
    share, in the way that `model.sharing` says. So a label's path has the depth that it would have
    in a model of its own. If there is only one width, both parts have it.
    """

    def __init__(self, width: int, settings: ModelSettings, labels: int) -> None:
        super().__init__()
        widths = settings.mlp or [width]
        bottom = settings.model_copy(update={"mlp": widths[:-1] or widths})
        top = settings.model_copy(update={"mlp": widths[-1:]})
        between, self.width = (widths[:-1] or widths)[-1], widths[-1]
        levels = {"shared": 0, "mmoe": 1, "ple": settings.levels}[settings.sharing]
        self.bottom = None if levels else MLP(width, bottom)
        self.levels = nn.ModuleList(
            Experts(between if level else width, bottom, labels, last=level == levels - 1)
            for level in range(levels)
        )
        self.towers = nn.ModuleList(MLP(between, top) for _ in range(labels))

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        inputs = [x if self.bottom is None else self.bottom(x, real)] * (len(self.towers) + 1)
        for level in self.levels:
            inputs = level(inputs, real)
        return torch.stack(
            [tower(x, real) for tower, x in zip(self.towers, inputs, strict=False)], 1
        )


def hidden_layers(width: int, settings: ModelSettings, labels: int) -> MLP | MultiLabelMLP:
    """A deep model's hidden layers. A `Logit` for as many labels takes the output of either."""
    return MLP(width, settings) if labels == 1 else MultiLabelMLP(width, settings, labels)
