"""From the tables' output to the number that training minimizes. It needs only torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from clickrank.models.losses import summed_loss
from clickrank.models.network import Network, Penalty
from clickrank.models.norms import RankShare, share_batch


class DenseBatch(Protocol):
    """The parts of a batch that are read once its ids have been looked up."""

    sequence_lengths: dict[str, Tensor]
    rarity: Tensor
    dense: dict[str, Tensor]
    labels: dict[str, Tensor]
    weights: dict[str, Tensor]
    positions: Tensor
    real: Tensor | None


class LossTerms(NamedTuple):
    """The constants of a run's loss."""

    label_weights: dict[str, float]
    scale: float
    """Turns this rank's sum over rows into its share of the mean over all ranks' rows."""
    mean_weight: float = 1.0
    """The mean weight of a training row, by which each row's weight is divided."""
    offset: float = 0.0
    """Added to every logit, in the loss alone."""
    vector_penalty: float = 0.0
    linear_penalty: float = 0.0


class Losses(NamedTuple):
    minimized: Tensor
    """Has the gradient of the scaled loss plus the penalty. Nothing reads its value."""
    summed: Tensor
    """The labels' losses, without the penalty, summed over the rows. It carries no gradient."""


class WrongLogits(ValueError):
    """A head gave something other than one logit a row for each label."""


class NetworkLoss(nn.Module):
    """The network, its loss and the penalty, as one function that `torch.compile` can take whole.

    Compiled together, the penalty's and the network's passes over the pooled rows become one, and
    the many small operations of the loss cost no launches of their own.
    """

    def __init__(self, network: Network, terms: LossTerms, share: RankShare) -> None:
        super().__init__()
        self.network, self.terms, self.bf16 = network, terms, False
        self.statistics = share_batch(network, share)

    def logits(self, pooled: Tensor, batch: DenseBatch) -> tuple[dict[str, Tensor], Tensor]:
        """The head's logits, and the penalty, which is 0 outside training."""
        terms = self.terms
        penalty = Penalty(batch.rarity, terms.vector_penalty, terms.linear_penalty)
        with torch.autocast(pooled.device.type, torch.bfloat16, enabled=self.bf16):
            logits, cost = self.network(
                pooled,
                batch.dense,
                batch.sequence_lengths,
                batch.real,
                penalty if self.training else None,
            )
        wanted = {name: list(tensor.shape) for name, tensor in batch.labels.items()}
        given = {n: list(t.shape) if isinstance(t, Tensor) else type(t) for n, t in logits.items()}
        if given != wanted:
            raise WrongLogits(f"the head must give logits of {wanted}, but gave {given}")
        return logits, cost

    def summed(self, as_logged: dict[str, Tensor], batch: DenseBatch) -> Tensor:
        terms, losses = self.terms, []
        for name, link in self.network.links.items():
            logits = as_logged[name] + terms.offset if terms.offset else as_logged[name]
            loss = summed_loss(link, logits, batch.labels[name], batch.weights[name])
            weight = terms.label_weights[name] / terms.mean_weight
            losses.append(loss if weight == 1 else loss * weight)
        return sum(losses[1:], losses[0])

    def forward(self, pooled: Tensor, batch: DenseBatch) -> Losses:
        logits, cost = self.logits(pooled, batch)
        loss = self.summed(self.network.outcomes(logits, batch.positions), batch)
        minimized = torch.add(cost, loss, alpha=self.terms.scale)
        return Losses(self.statistics(minimized) if self.statistics else minimized, loss.detach())


def compiled(loss: nn.Module, cuda_graphs: bool) -> Callable[..., Losses]:
    """The module's `forward`, compiled for one shape of batch. A CUDA graph launches all of its
    kernels in one call."""
    return torch.compile(
        loss.forward, mode="reduce-overhead" if cuda_graphs else None, dynamic=False
    )
