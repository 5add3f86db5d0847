"""The module that TorchRec shards and pipelines: the tables, the network and the loss."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedTensor

from clickrank.models.layout import Layout
from clickrank.models.losses import summed_loss
from clickrank.models.network import Network, Penalty
from clickrank.models.tables import InFieldOrder
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.batch import Batch


@dataclass
class StepOutput:
    """What one step gives back. It holds its batch, since the pipeline reads batches ahead."""

    served: dict[str, Tensor]
    """[batch] for each label: the logits that a bundle would give. Only scoring fills it."""
    as_logged: dict[str, Tensor]
    """The same, at the positions where the rows were shown."""
    loss: Tensor
    """The labels' losses, without the penalty, summed over this rank's rows. Weights average 1."""
    batch: Batch


class Objective(nn.Module):
    """The network and its loss: from the tables' output to the number that training minimizes.

    It is a module apart from the tables because TorchRec's pipeline traces every module that holds
    one. Left untraced, this code and a user's head are free to branch.
    """

    def __init__(
        self, network: Network, layout: Layout, config: Config, train: Split, ranks: int
    ) -> None:
        super().__init__()
        self.network, self.in_field_order = network, InFieldOrder(layout)
        self.settings, self.mean_weight, self.bf16 = config.train, train.weight / train.rows, False
        # DDP and TorchRec both average gradients over the ranks; this makes that a global mean.
        self.scale = ranks / (config.train.batch_size or 1)
        # An aggregated row pays both its loss and its penalty once for each impression. The loss is
        # divided by a row's mean impressions, so the penalty must be too, to keep their balance.
        self.penalty_scale = self.scale * (train.rows / train.impressions)
        # Only the loss sees downsampled odds, so the network's own logits are true to the log. This
        # is 0 where the rows' weights make up for downsampling.
        self.offset = -math.log(config.data.keep_negatives / train.reweighted)
        self.label_weights = {label.name: label.weight for label in config.data.all_labels}

    def forward(self, looked_up: KeyedTensor, batch: Batch) -> tuple[Tensor, StepOutput]:
        settings, pooled, penalty = self.settings, self.in_field_order(looked_up), None
        if self.training:
            strengths = (settings.embedding_penalty or 0, settings.linear_penalty or 0)
            penalty = Penalty(batch.rarity, *(s * self.penalty_scale for s in strengths))
        if settings.clip_norm and pooled.requires_grad:
            limit = settings.clip_norm * self.scale
            pooled.register_hook(lambda grad: grad.renorm(2, 0, limit))
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=self.bf16):
            logits, cost = self.network(
                pooled, batch.dense, batch.sequence_lengths, batch.real, penalty
            )
        _check_logits(logits, batch.labels)
        as_logged = self.network.outcomes(logits, batch.positions)
        losses = [
            self.label_weights[name]
            * summed_loss(
                link, as_logged[name] + self.offset, batch.labels[name], batch.weights[name]
            )
            for name, link in self.network.links.items()
        ]
        loss = sum(losses[1:], losses[0]) / self.mean_weight
        if self.training:
            return loss * self.scale + cost, StepOutput({}, {}, loss.detach(), batch)
        served = self.network.outcomes(logits, torch.zeros_like(batch.positions))
        return loss, StepOutput(served, as_logged, loss, batch)


def _check_logits(logits: dict[str, Tensor], labels: dict[str, Tensor]) -> None:
    wanted = {name: list(tensor.shape) for name, tensor in labels.items()}
    given = {n: list(t.shape) if isinstance(t, Tensor) else type(t) for n, t in logits.items()}
    if given != wanted:
        raise UserError(f"model.name: the head must give logits of {wanted}, but gave {given}.")


class Ranker(nn.Module):
    """The whole model before it is sharded. `DistributedModelParallel` replaces its `tables`."""

    def __init__(self, tables: EmbeddingBagCollection, objective: Objective) -> None:
        super().__init__()
        self.tables, self.objective = tables, objective

    def forward(self, batch: Batch) -> tuple[Tensor, StepOutput]:
        return self.objective(self.tables(batch.ids), batch)
