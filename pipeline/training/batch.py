"""A batch as torch tensors, in the form that TorchRec's pipeline moves to the device."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from clickrank.pipeline.loading.collator import NumpyBatch


@dataclass
class Batch(Pipelineable):
    """This rank's share of one step, with the parts that `NumpyBatch` describes.

    Every rank's batch has the same size, because TorchRec's exchange needs that. Where the rows do
    not divide evenly it ends in padding, which has no ids and a weight of 0.
    """

    ids: KeyedJaggedTensor
    """The table rows of every field, pooled fields and the positions of sequences alike."""
    sequence_lengths: dict[str, Tensor]
    rarity: Tensor
    """[batch, field]"""
    dense: dict[str, Tensor]
    labels: dict[str, Tensor]
    weights: dict[str, Tensor]
    positions: Tensor
    real: Tensor | None
    """[batch]: 1 for a row of the log and 0 for padding. None if no rank has padding."""
    rows: int

    @classmethod
    def from_numpy(cls, arrays: NumpyBatch, keys: list[str], padded: bool) -> "Batch":
        """The tensors share the arrays' memory. `keys` are the fields' names inside TorchRec."""

        def named(parts: dict[str, np.ndarray]) -> dict[str, Tensor]:
            return {name: torch.from_numpy(part) for name, part in parts.items()}

        size = len(arrays.positions)
        ids = KeyedJaggedTensor(
            keys=keys,
            values=torch.from_numpy(arrays.ids),
            lengths=torch.from_numpy(arrays.lengths.ravel()),
            weights=None if arrays.id_weights is None else torch.from_numpy(arrays.id_weights),
            stride=size,
            # TorchRec would otherwise work this out on the device, and wait for the answer.
            length_per_key=arrays.totals,
        )
        return cls(
            ids=ids,
            sequence_lengths=named(arrays.sequence_lengths),
            rarity=torch.from_numpy(arrays.rarity.T),
            dense=named(arrays.dense),
            labels=named(arrays.labels),
            weights=named(arrays.weights),
            positions=torch.from_numpy(arrays.positions),
            real=(torch.arange(size) < arrays.rows).float() if padded else None,
            rows=arrays.rows,
        )

    def _map(self, function: Callable[[Any], Any]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: function(tensor) for name, tensor in value.items()}
            return value if isinstance(value, int | None) else function(value)

        return Batch(*(apply(getattr(self, field.name)) for field in fields(self)))

    def pin_memory(self) -> "Batch":
        return self._map(lambda tensor: tensor.pin_memory())

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self._map(lambda tensor: tensor.record_stream(stream))
