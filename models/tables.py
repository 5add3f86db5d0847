"""A layout's tables as a TorchRec `EmbeddingBagCollection`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor

from clickrank.models.layout import WIDEST, Layout


class Strip(NamedTuple):
    """Up to `WIDEST` columns of a table, which TorchRec holds as a table of its own.

    Most tables are a single strip. FFM's can be wider than FBGEMM allows, and have several.
    """

    name: str
    table: int
    column: int
    width: int


def strips_of(layout: Layout) -> list[Strip]:
    return [
        Strip(f"t{index}_{column}", index, column, min(WIDEST, table.width - column))
        for index, table in enumerate(layout.tables)
        for column in range(0, table.width, WIDEST)
    ]


def field_keys(layout: Layout) -> list[str]:
    """The fields' names inside TorchRec. It gives `.` and `@` a meaning, so users' would not do."""
    return [f"f{index}" for index in range(len(layout.fields))]


def build_tables(layout: Layout, ranks: int = 1, half: bool = False) -> EmbeddingBagCollection:
    """The tables on the meta device, where they take no memory until they have been sharded.

    Rows are rounded up to a multiple of `ranks`, since TorchRec crashes on an empty row-wise shard.
    """
    keys: list[list[str]] = [[] for _ in layout.tables]
    for key, field in zip(field_keys(layout), layout.fields, strict=True):
        keys[field.table].append(key)
    configs = [
        EmbeddingBagConfig(
            name=strip.name,
            num_embeddings=-(-layout.tables[strip.table].rows // ranks) * ranks,
            embedding_dim=strip.width,
            feature_names=keys[strip.table],
            data_type=DataType.FP16 if half else DataType.FP32,
            init_fn=lambda weight: weight,
        )
        for strip in strips_of(layout)
    ]
    return EmbeddingBagCollection(configs, layout.weighted, torch.device("meta"))


class InFieldOrder:
    """Puts the tables' output into the order of the layout's fields.

    TorchRec orders it by the sharding plan, so without this a model's inputs would be permuted
    whenever the number of ranks changed.
    """

    def __init__(self, layout: Layout) -> None:
        strips: list[list[str]] = [[] for _ in layout.tables]
        for strip in strips_of(layout):
            strips[strip.table].append(strip.name)
        self._keys = [
            f"{key}@{name}" if len(strips[field.table]) > 1 else key
            for key, field in zip(field_keys(layout), layout.fields, strict=True)
            for name in strips[field.table]
        ]

    def __call__(self, pooled: KeyedTensor) -> Tensor:
        if pooled.keys() == self._keys:
            return pooled.values()
        parts = pooled.values().split(pooled.length_per_key(), dim=1)
        by_key = dict(zip(pooled.keys(), parts, strict=True))
        return torch.cat([by_key[key] for key in self._keys], dim=1)
