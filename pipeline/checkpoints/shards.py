"""A model's state as shards of whole, named tensors, which hides the sharding plan."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from clickrank.models.layout import Table


class Shard(NamedTuple):
    """A rectangular part of a tensor, and where in the whole tensor it begins."""

    offsets: tuple[int, ...]
    values: Tensor


class LocalShards(NamedTuple):
    """This rank's shards of one tensor, of which there may be none, and the whole tensor's shape.

    Saving, loading and initialization all work on these. None of them needs to know how a table
    was placed, and so a checkpoint loads on any number of ranks.
    """

    shape: tuple[int, ...]
    shards: list[Shard]
    dtype: torch.dtype = torch.float32

    @classmethod
    def whole(cls, tensor: Tensor) -> "LocalShards":
        values = torch.atleast_1d(tensor.detach())
        return cls(tuple(values.shape), [Shard((0,) * values.dim(), values)], values.dtype)


State = dict[str, LocalShards]


def weight_key(table: str) -> str:
    return f"tables/{table}/weight"


def adagrad_key(table: str) -> str:
    return f"tables/{table}/adagrad"


def is_weight(key: str) -> bool:
    """Whether a tensor is part of the model itself, and not of an optimizer."""
    return key.startswith("network/") or (key.startswith("tables/") and key.endswith("/weight"))


def shards_of(tensor: Any, table: Table, column: int, with_replicas: bool) -> list[Shard]:
    """This rank's shards of a strip that begins at `column`, without the rows of padding.

    A tensor with one value for each row counts as one column.
    """
    if hasattr(tensor, "local_shards"):
        shards = [(s.metadata.shard_offsets, s.tensor) for s in tensor.local_shards()]
    else:
        shards = [((0, 0), tensor)] * with_replicas
    return [
        Shard((top, column + sum(left)), values.detach().view(len(values), -1)[: table.rows - top])
        for (top, *left), values in shards
        if top < table.rows
    ]


def split_by_rows(shard: Shard, most_values: int) -> Iterator[Shard]:
    """Cuts a shard by rows, so that working on each part takes little memory."""
    step = max(1, most_values // max(1, shard.values[0].numel())) if len(shard.values) else 1
    for top in range(0, len(shard.values), step):
        yield Shard((shard.offsets[0] + top, *shard.offsets[1:]), shard.values[top : top + step])
