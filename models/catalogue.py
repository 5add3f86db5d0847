"""Every built-in model, with the facts about it that the stages need.

The stages ask this file what a model is like, and never test its name. It imports no torch, since
defaults are chosen on a driver that may have none, and `explain` runs from a bundle alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

SecondOrder = Literal["pairwise", "field_aware"]
FIELDS_AT_FULL_RATE = 40


class LogSize(NamedTuple):
    """What a model may know of the training log when it chooses its defaults."""

    rows: int
    fields: int
    """How many features have ids, which includes bucketed numbers and crosses."""
    large: bool
    """Whether there are enough rows that overfitting is no longer the main worry."""


def lr_defaults(log: LogSize) -> dict[str, Any]:
    return {"train.embedding_learning_rate": 0.2}


def poly2_defaults(log: LogSize) -> dict[str, Any]:
    """Every pair in a row moves its logit, so the rate falls as the fields grow."""
    pairs = log.rows * log.fields * (log.fields - 1) // 2
    return {
        "train.embedding_learning_rate": min(0.2, 0.4 / max(log.fields, 1)),
        "model.pair_table_rows": 2 ** min(max(pairs.bit_length(), 16), 24 if log.large else 22),
    }


def vector_defaults(log: LogSize, dim: int, penalty: float, rate: float) -> dict[str, Any]:
    """A step's noise adds up over all pairs of fields, so many fields need a lower rate."""
    damping = min(1, FIELDS_AT_FULL_RATE / max(log.fields, 1)) ** 2
    return {
        "train.embedding_learning_rate": max(rate * damping, 0.001),
        "model.embedding_dim": dim,
        "train.embedding_penalty": penalty,
    }


def deep_defaults(log: LogSize) -> dict[str, Any]:
    """For a head whose MLP reads the vectors. One that reads only their products gets little
    gradient from small vectors, and this penalty can shrink them to nothing; FM's is far lower."""
    return vector_defaults(log, dim=16, penalty=100.0, rate=0.1) | {
        "model.mlp": [128, 64],
        "model.batch_norm": True,
        "model.dropout": 0.0 if log.large else 0.3,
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
    "dcn_v2": ModelSpec("clickrank.models.dcn_v2:DCNv2"),
}


def spec_of(name: str) -> ModelSpec:
    """The entry for a value of `model.name`."""
    return MODELS.get(name) or ModelSpec(head=name)
