"""The module that TorchRec shards and pipelines: the tables, the network and the loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, KeyedTensor

from clickrank.models.layout import Layout
from clickrank.models.network import Network
from clickrank.models.norms import RankShare
from clickrank.models.objective import Losses, LossTerms, NetworkLoss, WrongLogits, compiled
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
    """Applies a run's settings to the network and its loss, in training and in scoring.

    It is a module apart from the tables because TorchRec's pipeline traces every module that holds
    one. Left untraced, this code and a user's head are free to branch.
    """

    def __init__(
        self, network: Network, layout: Layout, config: Config, train: Split, share: RankShare
    ) -> None:
        super().__init__()
        self.settings, self.in_field_order = config.train, InFieldOrder(layout)
        self.loss = NetworkLoss(network, _loss_terms(config, train, share.ranks), share)
        self._always_padded = share.batch_size % share.ranks > 0
        self._compiled: Callable[[Tensor, Batch], Losses] | None = None

    def compile_loss(self, cuda_graphs: bool) -> None:
        self._compiled = compiled(self.loss, cuda_graphs)

    def forward(self, looked_up: KeyedTensor, batch: Batch) -> tuple[Tensor, StepOutput]:
        pooled = self.in_field_order(looked_up)
        try:
            return (self._train if self.training else self._score)(pooled, batch)
        except WrongLogits as error:
            raise UserError(f"model.name: {error}.") from None

    def _train(self, pooled: Tensor, batch: Batch) -> tuple[Tensor, StepOutput]:
        if self.settings.clip_norm and pooled.requires_grad:
            limit = self.settings.clip_norm * self.loss.terms.scale
            pooled.register_hook(lambda grad: grad.renorm(2, 0, limit))
        # Unless every batch has padding, only an epoch's last does, which is not worth compiling.
        usual = batch.real is None or self._always_padded
        losses = (self._compiled if self._compiled and usual else self.loss)(pooled, batch)
        return losses.minimized, StepOutput({}, {}, losses.summed, batch)

    def _score(self, pooled: Tensor, batch: Batch) -> tuple[Tensor, StepOutput]:
        logits, network = self.loss.logits(pooled, batch)[0], self.loss.network
        as_logged = network.outcomes(logits, batch.positions)
        served = network.outcomes(logits, torch.zeros_like(batch.positions))
        loss = self.loss.summed(as_logged, batch)
        return loss, StepOutput(served, as_logged, loss, batch)


def _loss_terms(config: Config, train: Split, ranks: int) -> LossTerms:
    settings = config.train
    # DDP and TorchRec both average gradients over the ranks; this makes that a global mean.
    scale = ranks / (settings.batch_size or 1)
    # An aggregated row pays both its loss and its penalty once for each impression. The loss is
    # divided by a row's mean impressions, so the penalty must be too, to keep their balance.
    penalty_scale = scale * (train.rows / train.impressions)
    return LossTerms(
        label_weights={label.name: label.weight for label in config.data.all_labels},
        scale=scale,
        mean_weight=train.weight / train.rows,
        # Only the loss sees downsampled odds, so the network's own logits are true to the log. This
        # is 0 where the rows' weights make up for downsampling.
        offset=-math.log(config.data.keep_negatives / train.reweighted),
        vector_penalty=(settings.embedding_penalty or 0) * penalty_scale,
        linear_penalty=(settings.linear_penalty or 0) * penalty_scale,
    )


class Ranker(nn.Module):
    """The whole model before it is sharded. `DistributedModelParallel` replaces its `tables`."""

    def __init__(self, tables: EmbeddingBagCollection, objective: Objective) -> None:
        super().__init__()
        self.tables, self.objective = tables, objective
        self.replicas = nn.ParameterList()
        """The replicated tables' weights, so that DDP averages their gradients with the rest."""

    def forward(self, batch: Batch) -> tuple[Tensor, StepOutput]:
        return self.objective(self.tables(batch.ids), batch)
