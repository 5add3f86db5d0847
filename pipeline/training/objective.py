"""The module that TorchRec shards and pipelines: tables, network and loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedTensor

from clickrank.models.layout import Layout
from clickrank.models.network import Network, Penalty
from clickrank.models.tables import InFieldOrder
from clickrank.pipeline.config import Config
from clickrank.pipeline.training.batch import Batch


@dataclass
class Output:
    logits: Tensor
    loss: Tensor
    """Summed over the rank's rows, with weights that average 1."""
    batch: Batch


class Objective(nn.Module):
    """Holds no table, so the pipeline's tracer leaves it alone, and it may branch."""

    def __init__(
        self, network: Network, layout: Layout, config: Config, mean_weight: float, ranks: int
    ) -> None:
        super().__init__()
        self.network, self.in_field_order = network, InFieldOrder(layout)
        self.settings, self.mean_weight, self.bf16 = config.train, mean_weight, False
        # DDP and TorchRec both average gradients over the ranks; this makes that a global mean.
        self.scale = ranks / (config.train.batch_size or 1)
        # Only the loss sees downsampled odds, so the network's own logits are true to the log.
        self.offset = -math.log(config.data.keep_negatives)

    def forward(self, looked_up: KeyedTensor, batch: Batch) -> tuple[Tensor, Output]:
        settings, pooled = self.settings, self.in_field_order(looked_up)
        precisions = [
            (p or 0) * self.scale for p in (settings.embedding_penalty, settings.linear_penalty)
        ]
        if settings.clip_norm and pooled.requires_grad:
            limit = settings.clip_norm * self.scale
            pooled.register_hook(lambda grad: grad.renorm(2, 0, limit))
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=self.bf16):
            logits = self.network(
                pooled, batch.numbers, batch.real, Penalty(batch.rarity, *precisions)
            )
        loss = (
            nn.functional.binary_cross_entropy_with_logits(
                logits.float() + self.offset, batch.labels, batch.weights, reduction="sum"
            )
            / self.mean_weight
        )
        return loss * self.scale, Output(logits.detach(), loss.detach(), batch)


class Ranker(nn.Module):
    def __init__(self, tables: EmbeddingBagCollection, objective: Objective) -> None:
        super().__init__()
        self.tables, self.objective = tables, objective

    def forward(self, batch: Batch) -> tuple[Tensor, Output]:
        return self.objective(self.tables(batch.ids), batch)
