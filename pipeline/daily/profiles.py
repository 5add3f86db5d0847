"""Summarises a day in a few figures, with which later days are compared."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, model_validator

from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.daily.days import PreparedDay
from clickrank.pipeline.daily.periods import Period
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.evaluation.calibration import fit_level
from clickrank.pipeline.evaluation.metrics import ScoreHistogram
from clickrank.pipeline.evaluation.totals import ScoredRows, totals_for
from clickrank.pipeline.preprocessing.buckets import bucket_codes
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.profile import missing_share
from clickrank.pipeline.preprocessing.split import Split, read_blocks
from clickrank.pipeline.preprocessing.targets import LabelTotals, Targets
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.sources.chunks import spread

SAMPLED_BLOCKS = 24
VARIES_IN = 0.01
"""A number varies if at least this share of the rows differs from its median."""


class FeatureStatistics(BaseModel):
    """How one feature is distributed in a sample of a day's rows."""

    missing: float
    commonest: float = 0
    """The share of the feature's ids that its commonest id accounts for."""
    unknown: float | None = None
    """The share of ids that had no row of their own in the model of the day before."""
    histogram: list[float] = []
    """For a number, the share of rows that are missing, followed by the share in each bucket."""
    varies: bool = False
    """For a number, whether it has more than one value."""


class LabelMean(BaseModel):
    """A label's mean over a day, on a scale where a factor is a distance, with its standard error.

    That scale is the log odds for a binary label, and the logarithm for a number. A label that has
    no such mean, because it is always missing or can be negative, has no `level`.
    """

    mean: float | None
    level: float | None = None
    error: float = 0

    @classmethod
    def of_clicks(cls, clicks: float, rows: float) -> Self:
        odds, error = (
            (clicks + 0.5) / (rows - clicks + 0.5),
            1 / (clicks + 0.5) + 1 / (rows - clicks + 0.5),
        )
        return cls(mean=clicks / rows, level=math.log(odds), error=math.sqrt(error))

    @classmethod
    def of(cls, label: Label, totals: LabelTotals, day: Split) -> Self:
        if not totals.weight:
            return cls(mean=None)
        rows = day.impressions * totals.weight / day.weight
        if label.kind == "binary":
            return cls.of_clicks(totals.mean * rows, rows)
        if totals.negative or not totals.mean:
            return cls(mean=totals.mean)
        error = math.sqrt(totals.variance / rows) / totals.mean
        return cls(mean=totals.mean, level=math.log(totals.mean), error=error)


class LiveScores(BaseModel):
    """How the model that was live did on one label of a day, which it had not yet seen."""

    auc: float | None = None
    auc_error: float = 0
    predicted_over_observed: float | None = None
    correction: float = 0
    """What its logits would have needed added to them, to predict the day's mean."""


class Profile(BaseModel):
    """A summary of one day, for later days to be compared with.

    Each release stores the profiles of the last accepted days, so checking a new day reads no old
    data. `rows` and the labels count the whole day, and the other figures come from a sample of it.
    """

    day: str = ""
    period: Period = Period()
    rows: int
    clicks: int | None
    """For one plain label. Any others have `means`."""
    means: dict[str, LabelMean] = {}
    sampled_rows: int
    features: dict[str, FeatureStatistics]
    live: list[LiveScores] = []
    """For each label, the main one first. The first day has none."""
    superseded: bool = False
    """Whether the day is from before a lasting change."""
    waived: list[str] = []
    """The topics of the signs of damage in spite of which the day was published."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 had only the main label's AUC."""
        if isinstance(stored, dict) and stored.get("auc") is not None:
            return {**stored, "live": [{key: stored[key] for key in ("auc", "auc_error")}]}
        return stored

    @property
    def label_means(self) -> dict[str, LabelMean]:
        """Each label's mean, by what a message calls it."""
        if self.clicks is None:
            return {f"mean of {name}": mean for name, mean in self.means.items()}
        return {"click rate": LabelMean.of_clicks(self.clicks, self.rows)}

    @property
    def main(self) -> LiveScores:
        return self.live[0] if self.live else LiveScores()


def profile_day(
    day: PreparedDay, rows: Split, data: DataSettings, fields: Fields, scorer: Scorer | None
) -> Profile:
    """Summarises a day's rows. `scorer` is the live model, if it can score them."""
    # Small files make small blocks, and then all of them fit.
    blocks = (
        rows.blocks if rows.rows <= SAMPLED_BLOCKS * 8192 else spread(rows.blocks, SAMPLED_BLOCKS)
    )
    targets = rows.targets(data)
    columns = fields.columns + targets.columns + ["position"] * bool(data.position)
    table = pa.concat_tables(read_blocks(blocks, columns))
    return Profile(
        day=day.name,
        period=day.period,
        rows=rows.impressions,
        clicks=rows.clicks if data.one_plain_label else None,
        means={
            label.name: LabelMean.of(label, totals, rows)
            for label, totals in zip(data.all_labels, rows.totals, strict=True)
            if not data.one_plain_label
        },
        sampled_rows=len(table),
        features=dict(_features(table, fields, scorer)),
        live=list(_live_scores(table, targets, scorer)) if scorer else [],
    )


def _live_scores(table: pa.Table, targets: Targets, scorer: Scorer) -> Iterator[LiveScores]:
    """AUC leaves the rows' weights out, since its error is reckoned from their number."""
    layout, weighted = scorer.bundle.layout, targets.read(table)
    unweighted = targets.model_copy(update={"weighted": False}).read(table)
    served = scorer.logits_by_label(table)
    as_logged = scorer.logits_by_label(table, as_logged=True) if layout.positions else served
    for name, link in layout.links.items():
        rows, totals = ScoredRows(served[name], as_logged[name], *weighted[name]), totals_for(link)
        totals.add(rows.take(rows.known))
        found = LiveScores(
            predicted_over_observed=totals.metrics()["predicted_over_observed"],
            correction=fit_level(totals).intercept,
        )
        if link.kind == "binary":
            histogram, (values, weights) = ScoreHistogram(), unweighted[name]
            histogram.add(served[name], np.nan_to_num(values), weights)
            fewer = max(min(histogram.clicks, histogram.weight - histogram.clicks), 1)
            found.auc, found.auc_error = histogram.auc(), math.sqrt(1 / (6 * fewer))
        yield found


def _features(
    table: pa.Table, fields: Fields, scorer: Scorer | None
) -> Iterator[tuple[str, FeatureStatistics]]:
    """Counts and histories grow from day to day by design, so they are not compared.

    A counter's number of impressions is missing only where its key is, and that share is."""
    all_bags, built = fields.named_bags(table), {h.output for h in fields.histories if h.by}
    for vector in fields.vectors:
        missing = missing_share(table[column_of(vector.feature).name])
        yield vector.feature.name, FeatureStatistics(missing=missing)
    for index, feature in enumerate(fields.features.sparse):
        if feature.name in built:
            continue
        bags = all_bags[feature.name]
        hashes, counts = np.unique(bags.hashes, return_counts=True)
        found = FeatureStatistics(missing=missing_share(table[column_of(feature).name]))
        if len(hashes) and not feature.part:  # a day is meant to have one weekday
            found.commonest = counts.max() / counts.sum()
            if scorer and not feature.hash_size:
                table_index = scorer.bundle.layout.fields[index].table
                described = scorer.bundle.fitted.tables[fields.ids[index].table]
                shared = scorer.table_rows(table_index, hashes) < described.shared_rows
                found.unknown = counts[shared].sum() / counts.sum()
        yield feature.name, found
    for number, scaling in zip(fields.features.dense, fields.scalings, strict=True):
        column = table[column_of(number).name]
        if counter := fields.counted.get(number.name):
            if number.name.startswith(f"{counter}:shown:"):
                yield f"the key of {counter}", FeatureStatistics(missing=missing_share(column))
            continue
        counts = np.bincount(
            bucket_codes(column.to_numpy(), scaling.edges) + 1, minlength=len(scaling.edges) + 2
        )
        shares = (counts / len(table)).round(5).tolist()
        present = (values := column.to_numpy())[~np.isnan(values)]
        unusual = (present != np.median(present)).sum() if len(present) else 0
        varies = unusual >= VARIES_IN * len(table)
        yield number.name, FeatureStatistics(missing=shares[0], histogram=shares, varies=varies)
