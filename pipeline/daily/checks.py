"""Checks that a new day looks like the accepted ones, before anything is trained on it."""

import math
from collections.abc import Iterator
from statistics import median
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.config.schema import DailySettings
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.evaluation.metrics import ScoreHistogram
from clickrank.pipeline.preprocessing.fields import Fields, bucket_codes
from clickrank.pipeline.preprocessing.profile import missing_share
from clickrank.pipeline.preprocessing.split import Split, read_blocks
from clickrank.pipeline.preprocessing.targets import LabelTotals
from clickrank.pipeline.serving.scorer import Scorer

SAMPLED_BLOCKS = 24
STANDARD_ERRORS = 3.0
"""A figure may be off by this many standard errors before it counts against a day."""
SKILL_KEPT = 0.25
"""The current model must keep this share of its lowest recent lead over an AUC of 0.5."""
NEARLY_ALL, HALF = 0.95, 0.5


class FeatureStatistics(BaseModel):
    """How one feature is distributed in a sample of a day's rows."""

    missing: float
    commonest: float = 0
    """The share of the feature's ids that its commonest id accounts for."""
    unknown: float | None = None
    """The share of ids that had no row of their own in the model of the day before."""
    histogram: list[float] = []
    """For a number, the share of rows that are missing, followed by the share in each bucket."""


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


class Profile(BaseModel):
    """A summary of one day, for later days to be compared with.

    Each release stores the profiles of the last accepted days, so checking a new day reads no old
    data. `rows` and the labels count the whole day, and the other figures come from a sample of it.
    """

    rows: int
    clicks: int | None
    """For one plain label. Any others have `means`."""
    means: dict[str, LabelMean] = {}
    sampled_rows: int
    features: dict[str, FeatureStatistics]
    auc: float | None = None
    """The AUC on this day of the model that was current before it. The first day has none."""
    auc_error: float = 0


def profile_day(day: Split, data: DataSettings, fields: Fields, scorer: Scorer | None) -> Profile:
    """Summarises a day. `scorer` is the current model, or None on the first day."""
    places = np.unique(np.linspace(0, len(day.blocks) - 1, SAMPLED_BLOCKS).astype(int))
    # Small files make small blocks, and then all of them fit.
    blocks = day.blocks if day.rows <= SAMPLED_BLOCKS * 8192 else [day.blocks[at] for at in places]
    targets = day.targets(data).model_copy(update={"weighted": False})
    table = pa.concat_tables(read_blocks(blocks, fields.columns + targets.columns))
    main = data.all_labels[0]
    found = Profile(
        rows=day.impressions,
        clicks=day.clicks if data.one_plain_label else None,
        means={
            label.name: LabelMean.of(label, totals, day)
            for label, totals in zip(data.all_labels, day.totals, strict=True)
            if not data.one_plain_label
        },
        sampled_rows=len(table),
        features=dict(_features(table, fields, scorer)),
    )
    if scorer and main.kind == "binary":
        histogram, (values, weights) = ScoreHistogram(), targets.read(table)[main.name]
        histogram.add(scorer.logits_by_label(table)[main.name], np.nan_to_num(values), weights)
        fewer = max(min(histogram.clicks, histogram.weight - histogram.clicks), 1)
        found.auc, found.auc_error = histogram.auc(), math.sqrt(1 / (6 * fewer))
    return found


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
        yield number.name, FeatureStatistics(missing=shares[0], histogram=shares)


def objections(day: Profile, baseline: list[Profile], limits: DailySettings) -> Iterator[str]:
    """Yields a reason for each way in which the day differs too much from the baseline days."""
    usual = median(other.rows for other in baseline)
    if not limits.min_row_ratio * usual <= day.rows or day.rows * limits.min_row_ratio > 2 * usual:
        yield f"it has {day.rows:,} rows, against a usual {usual:,.0f}"
    for name, mean in _means(day).items():
        if found := _shift(mean, [_means(other)[name] for other in baseline], limits):
            style = ".2%" if day.clicks is not None else ",.4g"
            now = "missing" if mean.mean is None else format(mean.mean, style)
            yield f"its {name} is {now}, against a recent {found.mean:{style}}"
    for name, feature in day.features.items():
        others = [other.features[name] for other in baseline]
        rows = min(day.sampled_rows, *(other.sampled_rows for other in baseline))
        if reason := _drift(feature, others, limits.max_drift, rows):
            yield f"{name} {reason}"
    skills = [other.auc - 0.5 for other in baseline if other.auc is not None]
    floor = 0.5 + SKILL_KEPT * max(min(skills, default=0), 0)
    if day.auc is not None and day.auc + STANDARD_ERRORS * day.auc_error < floor:
        recent = f", against a recent {0.5 + min(skills):.3f}" if skills else ""
        yield f"the current model's AUC on it is {day.auc:.3f}{recent}; are the labels right?"


def _means(day: Profile) -> dict[str, LabelMean]:
    if day.clicks is None:
        return {f"mean of {name}": mean for name, mean in day.means.items()}
    return {"click rate": LabelMean.of_clicks(day.clicks, day.rows)}


def _shift(day: LabelMean, others: list[LabelMean], limits: DailySettings) -> LabelMean | None:
    """Returns the nearest baseline day's mean, if this one is too far outside their range."""
    known = {other.level: other for other in others if other.level is not None}
    if day.level is None or not known:
        # A label has gone empty, or to 0, if on no baseline day could chance have made it so.
        steady = all(other.mean and STANDARD_ERRORS * other.error < 1 for other in others)
        return others[-1] if steady and not day.mean else None
    nearest = known[min(known, key=lambda level: abs(level - (day.level or 0)))]
    allowed = math.log(limits.max_click_odds_ratio)
    allowed += STANDARD_ERRORS * math.hypot(day.error, nearest.error)
    return None if min(known) - allowed <= day.level <= max(known) + allowed else nearest


def _drift(
    day: FeatureStatistics, others: list[FeatureStatistics], limit: float, rows: int
) -> str | None:
    """Describes how a feature has changed from the baseline, or returns None if it has not."""
    allowed = limit + math.sqrt(max(len(day.histogram), 2) / rows) / 2
    missing = min((other.missing for other in others), key=lambda share: abs(share - day.missing))
    emptied = day.missing == 1 and (1 - missing) * rows > STANDARD_ERRORS**2 * 10
    if abs(day.missing - missing) > allowed or emptied:
        return f"is missing in {day.missing:.0%} of rows, against a recent {missing:.0%}"
    commonest = max(other.commonest for other in others)
    if day.commonest > max(NEARLY_ALL, commonest + allowed):
        return f"has one value in {day.commonest:.0%} of rows, against a recent {commonest:.0%}"
    unknown = [other.unknown for other in others if other.unknown is not None]
    if unknown and (day.unknown or 0) > NEARLY_ALL and max(unknown) < HALF:
        return f"has {day.unknown:.0%} unknown ids, against a recent {max(unknown):.0%}"
    moved = min(np.abs(np.subtract(day.histogram, other.histogram)).sum() / 2 for other in others)
    return f"has drifted: {moved:.0%} of its rows lie in other buckets" if moved > allowed else None
