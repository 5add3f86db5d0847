"""Fits what a model must know of its labels and positions before it starts to learn."""

import math

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from clickrank.models.links import Link
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.buckets import bucket_codes, quantile_edges
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.targets import LabelTotals

MOST_POSITIONS, SAMPLE_ROWS = 256, 1_000_000
LONG_TAILED = 1.0
"""A number counts as long-tailed if its deviation is at least this many times its mean."""


class Positions(BaseModel):
    """Numbers the positions from 0, for the first. Rare neighbours share a number."""

    edges: list[float]

    @property
    def count(self) -> int:
        return len(self.edges) + 2

    def codes(self, table: pa.Table) -> np.ndarray:
        """A missing position takes the last number."""
        return bucket_codes(table["position"].to_numpy(), self.edges) % self.count


def fit_positions(data: DataSettings, train: Split) -> Positions | None:
    if not data.position:
        return None
    sample = train.sample(SAMPLE_ROWS, ["position"])["position"].to_numpy()
    if not (edges := quantile_edges(sample, MOST_POSITIONS)):
        raise UserError(f"data.position: {data.position!r} does not vary in the training rows.")
    return Positions(edges=edges)


def fit_links(data: DataSettings, train: Split) -> dict[str, Link]:
    """One plain label needs none."""
    pairs = () if data.one_plain_label else zip(data.all_labels, train.totals, strict=True)
    return {label.name: _link(label, totals) for label, totals in pairs}


def _link(label: Label, totals: LabelTotals) -> Link:
    if label.kind == "binary":
        return Link(given=label.given)
    mean, deviation = totals.mean, math.sqrt(totals.variance)
    if not totals.negative and (label.given or deviation >= LONG_TAILED * mean):
        return Link(function="log", mean=mean, deviation=deviation, given=label.given)
    # A prediction must fall to 0 with the probability of its condition, so it is not centred then.
    centre = 0 if label.given else mean
    signed = totals.negative > 0
    return Link(
        function="identity", mean=centre, deviation=deviation, signed=signed, given=label.given
    )


def check_links(links: dict[str, Link], train: Split, place: str) -> None:
    """Raises if rows that a model is to go on training with do not suit its links."""
    for (name, link), totals in zip(links.items(), train.totals, strict=False):
        if link.function == "log" and totals.negative:
            raise UserError(f"{place}: {name!r} has negative values, which it never had before.")


def base_logits(links: dict[str, Link], train: Split, keep_negatives: float) -> list[float]:
    """For each label, the head's logit that predicts the label's mean in the whole log."""
    totals, logits = dict(zip(links, train.totals, strict=True)), []
    for name, link in links.items():
        own, condition = totals[name], totals[link.given].mean if link.given else 1
        if link.function == "logit":
            odds = own.sum / max(own.weight * condition - own.sum, 1e-3 * own.sum)
            logits.append(math.log(max(odds, 1e-12) * (keep_negatives / train.reweighted)))
        elif link.function == "log":
            logits.append(-math.log(condition))
        else:
            logits.append((own.mean / condition - link.mean) / link.deviation)
    return logits
