"""Adam for the network and Adagrad for the tables, on one schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from clickrank.models.layout import Layout
from clickrank.models.norms import SharedStatistics
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.training.sharding import ADAGRAD_EPS

IDS_WITHOUT_A_RAMP, LONGEST_RAMP = 16, 64


def schedule(settings: TrainSettings, step: int, planned_steps: int) -> float:
    """The factor on both rates at a step, counted from 0."""
    warmup = settings.warmup_steps
    if step < warmup:
        return (step + 1) / (warmup + 1)
    start = max(warmup, settings.decay_from * planned_steps)
    done = max(step - start, 0) / max(planned_steps - start, 1)
    decays = {"linear": 1 - done, "cosine": 0.5 * (1 + math.cos(math.pi * done))}
    return decays.get(settings.decay, 1.0)


def ramp_steps(layout: Layout, epoch_steps: int) -> int:
    """Over how many steps the rate of new tables should rise to its full value.

    Adagrad's first steps move every weight by the whole rate, however small its gradient. With
    many ids in a row those moves add up, and FM's loss on 45 fields started at 25.
    """
    ids = round(sum(field.mean_length for field in layout.fields if field.penalized))
    return min(ids, LONGEST_RAMP, epoch_steps) if ids > IDS_WITHOUT_A_RAMP else 0


class Optimizers:
    """The three optimizers of a model, behind the two methods that TorchRec's pipeline calls.

    FBGEMM updates the sharded tables inside their backward pass, so that no gradient the size of a
    table ever exists; here they are only given their rate. `step` updates the network with Adam,
    and the replicated tables with one call of torch's Adagrad kernel.
    """

    def __init__(
        self,
        network: nn.Module,
        in_backward: Any,
        replicas: list[nn.Parameter],
        statistics: SharedStatistics | None,
        settings: TrainSettings,
    ) -> None:
        self._settings, self._in_backward, self._statistics = settings, in_backward, statistics
        self.initial_sum = (settings.initial_accumulator or 0) / (settings.batch_size or 1) ** 2
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        by_decay: dict[float, list[nn.Parameter]] = {}
        for p in self._parameters.values():
            by_decay.setdefault(settings.weight_decay if p.dim() > 1 else 0, []).append(p)
        groups: list[Any] = [{"params": own, "weight_decay": d} for d, own in by_decay.items()]
        self._adam = torch.optim.AdamW(groups, fused=True)
        for parameter in self._parameters.values():
            # Made now, not at the first step, so that a checkpoint has somewhere to load into.
            self._adam.state[parameter] = {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self._replicas, self._table_rate = replicas, 0.0
        self._sums = [torch.zeros_like(flat) for flat in replicas]
        self._steps = [flat.new_ones(()) for flat in replicas]  # only a decaying rate reads them

    def scale_rates(self, factor: float, of_tables: float = 1.0) -> None:
        for group in self._adam.param_groups:
            group["lr"] = (self._settings.learning_rate or 0) * factor
        self._table_rate = (self._settings.embedding_learning_rate or 0) * factor * of_tables
        for group in self._in_backward.param_groups:
            group["lr"] = self._table_rate

    def zero_grad(self) -> None:
        self._adam.zero_grad()
        for flat in self._replicas:
            flat.grad = None
        self._in_backward.zero_grad()  # this is what hands the rate to FBGEMM

    def step(self) -> None:
        if self._settings.clip_norm:
            nn.utils.clip_grad_norm_(self._parameters.values(), self._settings.clip_norm)
        self._adam.step()
        if self._replicas:
            self._step_replicas()
        if self._statistics:
            self._statistics.step()

    @torch.no_grad()
    def _step_replicas(self) -> None:
        """The same rule as FBGEMM's, so that a table learns alike wherever it is placed."""
        gradients: list[Any] = [flat.grad for flat in self._replicas]
        torch._fused_adagrad_(
            list(self._replicas), gradients, self._sums, self._steps,
            lr=self._table_rate, lr_decay=0, weight_decay=0, eps=ADAGRAD_EPS, maximize=False,
        )  # fmt: skip

    def replica_sums(self, table: Tensor) -> Tensor:
        """Adagrad's sums for a replicated table, which is a view of one of the `replicas`."""
        memory = table.untyped_storage().data_ptr()
        sums = self._sums[
            [flat.untyped_storage().data_ptr() for flat in self._replicas].index(memory)
        ]
        return sums.as_strided(table.shape, table.stride(), table.storage_offset())

    def adam_state(self) -> dict[str, Tensor]:
        return {
            f"adam/{name}/{key}": tensor
            for name, parameter in self._parameters.items()
            for key, tensor in self._adam.state[parameter].items()
        }
