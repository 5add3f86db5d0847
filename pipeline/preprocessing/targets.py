"""Turns prepared label columns into the values and weights that losses and metrics take."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.encoding.columns import label_columns


class Target(NamedTuple):
    """One label over some rows. Where it is missing, the value is NaN and the weight is 0."""

    values: np.ndarray
    """0 or 1, an aggregated row's rate, or a number."""
    weights: np.ndarray


class LabelTotals(BaseModel):
    """Weighted sums of one label over a split."""

    weight: float = 0
    sum: float = 0
    squares: float = 0
    negative: float = 0
    """The weight of the rows in which a number is below 0."""
    known: float = 0
    """For a label that is `given` another: the weight of the rows that meet that condition and have
    the label. `unknown` is that of the rows that meet it and lack the label."""
    unknown: float = 0
    impossible: float = 0
    """How many rows have this label without its condition."""

    @classmethod
    def from_sums(cls, sums: np.ndarray) -> Self:
        return cls(**dict(zip(cls.model_fields, sums, strict=True)))

    @property
    def mean(self) -> float:
        return self.sum / self.weight

    @property
    def variance(self) -> float:
        return max(self.squares / self.weight - self.mean**2, 0)


class Targets(BaseModel):
    """Says what each row counts as, for each label. Training, metrics and `explain` all ask it.

    Missing labels, aggregated rows and downsampling each come down to a weight, so no later stage
    needs to know of them.
    """

    labels: list[Label]
    weighted: bool
    keep_negatives: float = 1.0
    """Below 1, the rows that downsampling could have dropped are weighted up to stand for those."""
    known_shares: dict[str, float] = {}
    """For a label that is `given` another, the share of rows that have it, among those that meet
    the condition. Rows that do not meet it always count, so these must be weighted up to match."""

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(labels=data.all_labels, weighted=bool(data.weight))

    def with_totals(self, totals: list[LabelTotals]) -> Self:
        shares = {
            label.name: total.known / (total.known + total.unknown)
            for label, total in zip(self.labels, totals, strict=True)
            if total.known and total.unknown
        }
        return self.model_copy(update={"known_shares": shares})

    def _stored(self, stem: str) -> dict[str, str]:
        return label_columns(stem, (label.name for label in self.labels))

    @property
    def columns(self) -> list[str]:
        out_of = [self._stored("out_of")[label.name] for label in self.labels if label.out_of]
        return [*self._stored("label").values(), *out_of, *["weight"] * self.weighted]

    @property
    def events(self) -> list[str]:
        """The prepared columns of the binary labels. Downsampling keeps any row that has one."""
        return [self._stored("label")[x.name] for x in self.labels if x.kind == "binary"]

    def impressions(self, table: pa.Table) -> np.ndarray | None:
        """How many impressions each row stands for, if the main label is aggregated."""
        return table["out_of"].to_numpy() if self.labels[0].out_of else None

    def read(self, table: pa.Table) -> dict[str, Target]:
        return {name: target for name, (target, _) in self._read(table).items()}

    def totals(self, table: pa.Table) -> np.ndarray:
        """[label, total], with the totals in the order of `LabelTotals`."""
        found = []
        for target, of_condition in self._read(table).values():
            values, weights = (np.nan_to_num(column.astype(float)) for column in target)
            sums = [weights.sum(), weights @ values, weights @ values**2, weights[values < 0].sum()]
            found.append([*sums, *of_condition])
        return np.array(found)

    def _read(self, table: pa.Table) -> dict[str, tuple[Target, tuple[float, ...]]]:
        base = table["weight"].to_numpy() if self.weighted else np.ones(len(table), np.float32)
        if self.keep_negatives < 1:
            base = np.where(has_event(table, self.events), base, base / self.keep_negatives)
        found: dict[str, tuple[Target, tuple[float, ...]]] = {}
        for label in self.labels:
            values = table[self._stored("label")[label.name]].to_numpy().astype(np.float32)
            weights, of_condition = base, (0.0, 0.0, 0.0)
            if label.out_of:
                impressions = table[self._stored("out_of")[label.name]].to_numpy()
                values, weights = values / np.maximum(impressions, 1), base * impressions
            elif label.kind == "binary":
                values = values.clip(0)  # rows that were never prepared may still have -1
            if label.given:
                condition, weights = found[label.given][0]
                met, known = condition > 0, ~np.isnan(values)
                possible = np.minimum(values, condition) if label.kind == "binary" else values
                impossible = (np.where(met, possible, 0) != values) & known & (weights > 0)
                of_condition = (
                    weights[met & known].sum(),
                    weights[met & ~known].sum(),
                    impossible.sum(),
                )
                values = np.where(met, possible, condition)  # 0, or missing with the condition
                weights = np.where(met, weights / self.known_shares.get(label.name, 1), weights)
            weights = np.where(np.isnan(values), 0, weights)
            found[label.name] = Target(values, weights), of_condition
        return found


def has_event(table: pa.Table, columns: list[str]) -> np.ndarray:
    return np.any([table[name].to_numpy() > 0 for name in columns], axis=0)
