"""Describes the prepared columns: how each is made from a raw one, and what it is named."""

import re
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from clickrank.pipeline import storage
from clickrank.pipeline.config.features import DenseFeature, Feature, FeatureSettings, SparseFeature
from clickrank.pipeline.config.labels import Label


class Column(BaseModel):
    """How one prepared column is made from a raw one.

    Features that read a raw column in the same way have equal `Column`s, and so share one prepared
    column. What may differ between runs, such as a transform or a pooling, is applied on loading.
    """

    model_config = ConfigDict(frozen=True)
    kind: Literal[
        "label",
        "amount",
        "chance",
        "weight",
        "time",
        "position",
        "date",
        "number",
        "vector",
        "id",
        "ids",
        "text",
    ]
    source: str
    is_list: bool = False
    separator: str | None = None
    weights: str | None = None
    weight_separator: str | None = None
    values: tuple[str, str] | None = Field(default=None, exclude_if=lambda value: value is None)
    """For a label, the two values that stand for no click and for a click."""
    place: int = Field(default=0, exclude_if=lambda value: not value)
    """For a label, its place among the labels. The main one has 0."""
    optional: bool = Field(default=False, exclude_if=lambda value: not value)
    """For a label or the time, whether a row may lack it."""
    out_of: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """For an aggregated label, the raw column with its impressions."""
    size: int | None = Field(default=None, exclude_if=lambda value: value is None)
    """For a vector, how many numbers it has."""

    @property
    def is_label(self) -> bool:
        """A binary label has the kind `label`. A number or a count of clicks is an `amount`."""
        return self.kind in ("label", "amount")

    @property
    def sources(self) -> list[str]:
        return [name for name in (self.source, self.weights, self.out_of) if name is not None]

    @property
    def name(self) -> str:
        """Its name in the prepared files: an identifier, which Petastorm needs it to be."""
        if self.is_label:
            return numbered("label", self.place)
        if self.kind in ("weight", "time", "position"):
            return self.kind
        plain = re.sub(r"\W", "_", self.source, flags=re.ASCII)
        unusual = plain != self.source or self.weighted or self.separator not in (None, "|")
        return f"{self.kind}_{plain}" + (f"_{storage.digest(self)[:6]}" if unusual else "")

    @property
    def weighted(self) -> bool:
        return bool(self.weights or self.weight_separator)


def numbered(stem: str, place: int) -> str:
    return f"{stem}_{place}" if place else stem


def label_columns(stem: str, labels: Iterable[str]) -> dict[str, str]:
    """For each label, the name of its column in a stored file: `label`, `label_1` and so on."""
    return {label: numbered(stem, place) for place, label in enumerate(labels)}


def columns_of_labels(labels: list[Label]) -> list[Column]:
    """A row may lack a label only where there are several. Otherwise it would teach nothing."""
    return [
        Column(
            kind="amount" if label.kind == "number" or label.out_of else "label",
            source=label.name,
            values=label.values,
            place=place,
            optional=len(labels) > 1,
            out_of=label.out_of,
        )
        for place, label in enumerate(labels)
    ]


def column_of(feature: Feature) -> Column:
    if isinstance(feature, DenseFeature) and feature.size:
        return Column(kind="vector", source=feature.source, size=feature.size)
    if not isinstance(feature, SparseFeature):
        return Column(kind="number", source=feature.source)
    if feature.part:
        return Column(kind="date", source=feature.source)
    if not feature.multi_valued and not feature.weights:
        return Column(kind="id", source=feature.source)
    return Column(
        kind="ids",
        source=feature.source,
        is_list=feature.multi_valued,
        separator=feature.separator,
        weights=feature.weights,
        weight_separator=feature.weight_separator,
    )


def feature_columns(features: FeatureSettings) -> list[Column]:
    """The columns that the features need from the row itself, which includes their keys."""
    given = [features.as_list(history) for history in features.histories if history.column]
    columns = list(map(column_of, [*features.dense, *features.sparse, *given]))
    return list(dict.fromkeys(columns + key_columns(features, features.keys)))


def counted_columns(features: FeatureSettings) -> list[Column]:
    """The columns that the counters give, and the histories that are built from the log."""
    built = [features.as_list(history) for history in features.histories if history.by]
    return list(map(column_of, [*features.counted, *built]))


def key_columns(features: FeatureSettings, names: Iterable[str]) -> list[Column]:
    return [Column(kind="id", source=features.source_of(name)) for name in names]


def outcome_column(name: str, labels: list[Label]) -> Column:
    """The column for a name that a counter sums or a history tests, which may be a label's."""
    found = (column for column in columns_of_labels(labels) if column.source == name)
    return next(found, Column(kind="number", source=name))


def event_columns(features: FeatureSettings, labels: list[Label]) -> list[Column]:
    """The columns that make a row an event for the counters and histories, apart from its time."""
    built = [history for history in features.histories if history.by]
    names = [labels[0].name, *(history.when for history in built)]
    names += [name for counter in features.counters for name in counter.labels or ()]
    columns = [outcome_column(name, labels) for name in names if name]
    columns += [Column(kind="chance", source=c.expected) for c in features.counters if c.expected]
    columns += key_columns(features, [*features.keys, *(history.of for history in built)])
    return list(dict.fromkeys(columns))


def weights_name(column: Column) -> str:
    return f"{column.name}_weights"
