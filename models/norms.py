"""Batch norm whose result does not depend on the number of ranks."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

ROWS_WORTH_A_CALL = 128
"""On a CPU, a slice of this many rows is quicker to normalize where it lies than to copy."""


class RankShare(NamedTuple):
    """Which part of the global batch this rank holds. Training sets it on every `BatchNorm`."""

    batch_size: int
    rank: int = 0
    ranks: int = 1
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None
    """A differentiable all-reduce, if there are several ranks."""


class BatchNorm(nn.BatchNorm1d):
    """Batch norm over each of `slices` equal parts of the global batch, leaving out padding.

    The slices are the same rows on any number of ranks, and so the results are the same too. A rank
    that holds whole slices normalizes them by itself. Otherwise the ranks must add up their sums,
    in two all-reduces forward and two backward. Torch's SyncBatchNorm will not do for that, since
    it runs only on GPUs and knows nothing of padding. Pass `Inputs.real` as `real`.
    """

    def __init__(self, width: int, *args: float, slices: int = 1, **options: float) -> None:
        super().__init__(width, *args, **options)  # type: ignore[arg-type]
        self.slices = slices
        self.share: RankShare | None = None
        self._measured: list[tuple[Tensor, Tensor]] = []

    @property
    def is_local(self) -> bool:
        """Whether this rank holds whole slices of a batch that has no padding."""
        return self.share is not None and self.slices > 1 and self.slices % self.share.ranks == 0

    def own_slices(self, x: Tensor, real: Tensor | None) -> int:
        """How many slices of these training rows this rank can normalize by itself, or 0."""
        if not (self.training and real is None and self.share and self.is_local):
            return 0
        slices = self.slices // self.share.ranks
        return slices if len(x) % slices == 0 and len(x) > slices else 0

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        if not self.training:
            return super().forward(x)
        share = self.share or RankShare(len(x))
        if slices := self.own_slices(x, real):
            return self._within_rank(x, slices)
        if real is None and self.slices == share.ranks == 1 and len(x) > 1:
            return super().forward(x)
        # Its sums are matrix products, which a GPU would round to 10 bits if they were fp32.
        exact = x.double() if x.is_cuda else x.to(self.weight.dtype)
        with torch.autocast(x.device.type, enabled=False):
            return self._across_ranks(exact, real, share).to(x.dtype)

    def _within_rank(self, x: Tensor, slices: int) -> Tensor:
        """Normalizes each slice with torch's own kernel, which also gives its statistics."""

        def normalize(part: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return torch.native_batch_norm(part, weight, bias, None, None, True, 0.0, self.eps)

        rows, width = len(x) // slices, x.shape[1]
        if slices == 1:
            normed, mean, rstd = normalize(x, self.weight, self.bias)
        elif x.is_cpu and rows >= ROWS_WORTH_A_CALL:
            parts = [normalize(part, self.weight, self.bias) for part in x.chunk(slices)]
            normed, mean, rstd = map(torch.cat, zip(*parts, strict=True))
        else:  # side by side, the slices are one batch with more columns
            wide = x.unflatten(0, (slices, rows)).transpose(0, 1).flatten(1)
            wide, mean, rstd = normalize(wide, self.weight.repeat(slices), self.bias.repeat(slices))
            normed = wide.unflatten(1, (slices, width)).transpose(0, 1).flatten(0, 1)
        self.record(mean.detach().view(slices, width), rstd.detach().view(slices, width))
        return normed

    def record(self, means: Tensor, rstds: Tensor) -> None:
        """Notes some slices' statistics for `take_measured`."""
        self._measured.append((means, rstds))

    def take_measured(self) -> tuple[Tensor, Tensor] | None:
        """The means, and one over the standard deviations, of the slices that this rank has
        normalized by itself in this step, each as [slice, width]."""
        calls, self._measured = self._measured, []
        if len(calls) < 2:
            return calls[0] if calls else None
        means, rstds = map(torch.stack, zip(*calls, strict=True))  # as where towers share a layer
        return means.mean(0), rstds.pow(-2).mean(0).rsqrt()

    def _across_ranks(self, x: Tensor, real: Tensor | None, share: RankShare) -> Tensor:
        total, size = share.sum_over_ranks or (lambda local: local), share.batch_size
        if len(x) != -(-size // share.ranks):  # a head may normalize other rows than the batch's
            size = len(x) * share.ranks
        places = share.rank * len(x) + torch.arange(len(x), device=x.device)
        same = torch.eye(self.slices, dtype=x.dtype, device=x.device)
        members = same[(places * self.slices // size).clamp(max=self.slices - 1)].T  # [slice, row]
        members = members if real is None else members * real
        sums = total(torch.cat([members @ x, members.sum(1, keepdim=True)], 1))
        rows = sums[:, -1].sum().detach()
        # The rows of an epoch's last batch are not in their usual places, so it is one slice.
        pooling = torch.where(rows < size, 1, same)
        sums = pooling @ sums
        mean = sums[:, :-1] / (count := sums[:, -1:].detach())
        centered = x - members.T @ mean
        variance = pooling @ total(members @ centered.square()) / count
        with torch.no_grad():
            # A last batch of a few rows must not undo what full ones have measured.
            kind = self.weight.dtype
            momentum = ((rows > 0.5 * size) & (rows > 1)).to(kind) * (self.momentum or 0)
            unbiased = variance * count / (count - 1).clamp(min=1)
            self.running_mean.lerp_(mean.mean(0).to(kind), momentum)  # type: ignore[union-attr]
            self.running_var.lerp_(unbiased.mean(0).to(kind), momentum)  # type: ignore[union-attr]
            self.num_batches_tracked.add_(int(self.slices == 1))  # type: ignore[union-attr]
        scale = members.T @ (self.weight * torch.rsqrt(variance + self.eps))
        return torch.addcmul(self.bias, centered, scale)


class SharedStatistics(nn.Module):
    """Updates the running statistics of the batch norms whose slices each rank measures by itself.

    The statistics of all ranks must be averaged, and a step should wait for no collective but the
    gradients'. So they travel as the gradient of a parameter that stays zero: adding its product
    with them to the loss changes nothing else, and DDP averages that gradient with all the others.
    """

    def __init__(self, norms: list[BatchNorm], batch_size: int) -> None:
        super().__init__()
        self._norms, self._ran = norms, [False] * len(norms)
        powers, scales, shifts = [], [], []
        for norm in norms:
            rows, ones = batch_size // norm.slices, torch.ones_like(norm.weight)
            unbiasing = rows / max(rows - 1, 1)
            powers += [ones, ones * -2]
            scales += [ones, ones * unbiasing]
            shifts += [ones * 0, ones * -norm.eps * unbiasing]
        # These turn what is measured into means and unbiased variances, for all norms at once.
        self._power, self._scale, self._shift = map(torch.cat, (powers, scales, shifts))
        self.carrier = nn.Parameter(torch.zeros_like(self._scale))

    def forward(self, loss: Tensor) -> Tensor:
        """Call after the network, with the loss that is about to be differentiated."""
        measured = [norm.take_measured() for norm in self._norms]
        self._ran = [pair is not None for pair in measured]
        if (some := next(filter(None, measured), None)) is None:
            return loss + 0 * self.carrier.sum()  # DDP still expects a gradient
        parts = [
            part
            for norm, pair in zip(self._norms, measured, strict=True)
            for part in pair or [some[0].new_ones(len(some[0]), norm.num_features)] * 2
        ]
        return loss + self.carrier.dot(torch.cat(parts, 1).pow(self._power).mean(0))

    @torch.no_grad()
    def step(self) -> None:
        """Call once the gradients have been averaged."""
        averaged, self.carrier.grad = self.carrier.grad, None
        if averaged is None or not any(self._ran):
            return
        found = torch.addcmul(self._shift, self._scale, averaged)
        running: list[Any] = []
        latest: list[Tensor] = []
        pairs = found.split([2 * norm.num_features for norm in self._norms])
        for norm, pair in compress(zip(self._norms, pairs, strict=True), self._ran):
            running += [norm.running_mean, norm.running_var]
            latest += pair.chunk(2)
        torch._foreach_lerp_(running, latest, self._norms[0].momentum or 0)


def share_batch(network: nn.Module, share: RankShare) -> SharedStatistics | None:
    """Tells a network's batch norms which rows they get. Move it to its device first."""
    norms = [module for module in network.modules() if isinstance(module, BatchNorm)]
    for norm in norms:
        norm.share = share
    local = [norm for norm in norms if norm.is_local]
    return SharedStatistics(local, share.batch_size) if local else None
