"""The mean of the weights over the steps before a validation."""

import torch

from clickrank.pipeline.checkpoints.shards import LocalShards, Shard, State, is_weight

SAMPLES = 8
PREFIX = "other/"


def is_sampled(step: int, validation: int, window: int) -> bool:
    """Whether a step is one of those, spread over the `window` before a validation, that count."""
    left = validation - step
    return left < window and left % -(-window // SAMPLES) == 0


class WeightAverage:
    """A second set of this rank's weights, in host memory, that holds their running mean.

    At the full learning rate the weights jitter around a better model than any one step gives. A
    run that stops early never gets to lower its rate, but the mean of its recent weights is as
    good. So `swap` puts the mean into the model, to be validated and saved, and then swaps back.
    """

    def __init__(self, state: State) -> None:
        self._other = {
            key: {s.offsets: torch.zeros(s.values.shape) for s in local.shards}
            for key, local in state.items()
            if is_weight(key) and local.dtype.is_floating_point
        }

    def _pairs(self, state: State) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [
            (s.values, own[s.offsets]) for k, own in self._other.items() for s in state[k].shards
        ]

    def add(self, state: State, count: int) -> None:
        """Takes in the model's weights as the mean's `count`-th sample."""
        for live, mean in self._pairs(state):
            mean.copy_(live) if count == 1 else mean.lerp_(live.to(mean), 1 / count)

    def swap(self, state: State) -> None:
        """A head may tie two keys to one tensor, so all are read before any is written."""
        pairs = self._pairs(state)
        held = [live.to(other, copy=True) for live, other in pairs]
        for (live, other), was_live in zip(pairs, held, strict=True):
            live.copy_(other)
            other.copy_(was_live)

    def beside(self, state: State) -> State:
        """The second set, for a checkpoint to store or load along with the model's `state`."""
        return {
            PREFIX + key: LocalShards(
                state[key].shape, [Shard(s.offsets, own[s.offsets]) for s in state[key].shards]
            )
            for key, own in self._other.items()
        }
