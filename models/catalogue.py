"""Every built-in model, with the facts about it that the stages need.

The stages ask this file what a model is like, and never test its name. It imports no torch, since
defaults are chosen on a driver that may have none, and `explain` runs from a bundle alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

SecondOrder = Literal["pairwise", "field_aware"]
IDS_AT_FULL_RATE = 40
CLICKS_FOR_A_GAIN, VECTOR_GAIN, CROSS_RANK = 2000, 10.0, 64
WIDEST_VECTORS = 400
"""On a small log, many fields get shorter vectors, so that together they are about this long."""


class LogSize(NamedTuple):
    """What a model may know of the training log when it chooses its defaults."""

    rows: int
    fields: int
    """How many features have ids, which includes bucketed numbers and crosses."""
    large: bool
    """Whether there are enough rows that overfitting is no longer the main worry."""
    ids: float
    """How many ids a row sums on average. A list counts by its length, unless it is averaged."""
    clicks: int
    """How many rows have the rarer outcome."""
    numbers: int


def lr_defaults(log: LogSize) -> dict[str, Any]:
    """A step moves every weight in a row the same way, so the rate falls as the ids grow."""
    return {"train.embedding_learning_rate": 0.2 * min(1, IDS_AT_FULL_RATE / log.ids)}


def poly2_defaults(log: LogSize) -> dict[str, Any]:
    """Every pair in a row moves its logit, so the rate falls sooner than LR's."""
    pairs = log.rows * log.fields * (log.fields - 1) // 2
    return {
        "train.embedding_learning_rate": min(0.2, 0.4 / log.ids),
        "model.pair_table_rows": 2 ** min(max(pairs.bit_length(), 16), 24 if log.large else 22),
    }


def vector_defaults(log: LogSize, dim: int, penalty: float, rate: float) -> dict[str, Any]:
    """A step's noise adds up over all pairs of ids, so many ids need a lower rate. A high
    rate starts to fall sooner."""
    damping = min(1, IDS_AT_FULL_RATE * min(1, 0.1 / rate) / log.ids) ** 2
    return {
        "train.embedding_learning_rate": max(rate * damping, 0.001),
        "model.embedding_dim": dim,
        "train.embedding_penalty": penalty,
    }


def deep_defaults(log: LogSize) -> dict[str, Any]:
    """For a head whose MLP reads the vectors. One that reads only their products gets little
    gradient from small vectors, and this penalty can shrink them to nothing; FM's is far lower."""
    dim = next((n for n in (16, 8) if log.large or n * log.fields <= WIDEST_VECTORS), 4)
    return vector_defaults(log, dim=dim, penalty=100.0, rate=0.1) | {
        "model.mlp": [128, 64],
        "model.batch_norm": True,
        "model.dropout": 0.0 if log.large else 0.3,
        "train.average_weights": not log.large,
    }


def dcn_v2_defaults(log: LogSize) -> dict[str, Any]:
    """With few clicks there is no gain, so that the model stays close to LR."""
    chosen = deep_defaults(log)
    width = log.fields * chosen["model.embedding_dim"] + log.numbers
    return chosen | {
        "model.cross_layers": 1,
        "model.cross_rank": CROSS_RANK if width > 2 * CROSS_RANK else 0,
        "model.vector_gain": VECTOR_GAIN if log.clicks >= CLICKS_FOR_A_GAIN else 1.0,
    }


@dataclass(frozen=True)
class ModelSpec:
    """One model's entry in the catalogue: where its head is, and how the stages should treat it.

    The default values describe a deep model, and a head that a user names as `module:Class` gets
    them all.
    """

    head: str
    """The import path of its `Head`, as `module:Class`."""
    defaults: Callable[[LogSize], dict[str, Any]] = deep_defaults
    """Gives its values, by dotted key, for settings that the user left out. It must give
    `train.embedding_learning_rate`, so start from `deep_defaults` or `vector_defaults`."""
    deep: bool = True
    """Whether its head puts the numbers through hidden layers. Such a head can learn a number's
    curve by itself, so on a large log its numbers are not bucketed. It also makes the fused kernel
    prepare `Inputs.joined()`, which costs a head that never calls that only some time. Only a deep
    head may be given several labels."""
    second_order: SecondOrder | None = None
    """Which of `Inputs.pairwise_dots()` and `Inputs.field_aware_dots()` is a term of its logit.
    `explain` lists the pairs of ids that add most to that term, and a fused kernel computes it.
    Leave it unset unless the logit has that very term, or `explain` would mislead."""

    def pair_terms(
        self, first: np.ndarray, second: np.ndarray, left: int, right: int, fields: int
    ) -> np.ndarray:
        """What each pair of ids adds to the logit, given their vectors as two [pair, dim] arrays.

        `left` and `right` are the places of the two ids' fields among the `fields` embedded ones.
        """
        if self.second_order == "field_aware":
            first, second = np.split(first, fields, 1)[right], np.split(second, fields, 1)[left]
        return (first * second).sum(axis=1)


MODELS = {
    "lr": ModelSpec("clickrank.models.lr:LogisticRegression", lr_defaults, deep=False),
    "poly2": ModelSpec("clickrank.models.poly2:Poly2", poly2_defaults, deep=False),
    "fm": ModelSpec(
        "clickrank.models.fm:FactorizationMachine",
        lambda log: vector_defaults(log, dim=16, penalty=15.0, rate=0.2),
        deep=False,
        second_order="pairwise",
    ),
    "ffm": ModelSpec(
        "clickrank.models.ffm:FieldAwareFactorizationMachine",
        lambda log: vector_defaults(log, dim=4, penalty=10.0, rate=0.2),
        deep=False,
        second_order="field_aware",
    ),
    "deepfm": ModelSpec("clickrank.models.deepfm:DeepFM", second_order="pairwise"),
    "dcn": ModelSpec("clickrank.models.dcn:DCN"),
    "dcn_v2": ModelSpec("clickrank.models.dcn_v2:DCNv2", dcn_v2_defaults),
}


def spec_of(name: str) -> ModelSpec:
    """The entry for a value of `model.name`."""
    return MODELS.get(name) or ModelSpec(head=name)
