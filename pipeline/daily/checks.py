"""Says how a day differs from some others, and whether that is damage or might be real."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

import numpy as np

from clickrank.pipeline.config.schema import DailySettings
from clickrank.pipeline.daily.profiles import FeatureStatistics, LabelMean, LiveScores, Profile

STANDARD_ERRORS = 3.0
"""A figure may be off by this many standard errors before it counts against a day."""
SKILL_KEPT = 0.25
"""The live model must keep this share of its lowest recent lead over an AUC of 0.5."""
NEARLY_ALL, HALF = 0.95, 0.5
FEWER_ROWS, MORE_ROWS, LOST_SKILL = "fewer rows", "more rows", "lost skill"
DRIFTED = "drifted"


class Objection(NamedTuple):
    """One way in which a day differs too much from the others."""

    topic: str
    """What has changed, and in which direction. Days with the same topic may show one change."""
    reason: str
    broken: bool = False
    """Whether only a fault in the log can explain it, so that it is never learnt, however long it
    lasts. Flipped labels and an emptied column are of this kind."""
    feature: str | None = None


def objections(day: Profile, baseline: list[Profile], limits: DailySettings) -> Iterator[Objection]:
    usual = median(other.rows for other in baseline)
    counts = f"it has {day.rows:,} rows, against a usual {usual:,.0f}"
    if day.rows + STANDARD_ERRORS * math.sqrt(day.rows) < limits.min_row_ratio * usual:
        yield Objection(FEWER_ROWS, counts)
    elif day.rows * limits.min_row_ratio > 2 * usual:
        yield Objection(MORE_ROWS, counts)
    for place, (name, mean) in enumerate(day.label_means.items()):
        live = day.live[place] if day.live else LiveScores()
        means = [other.label_means[name] for other in baseline if name in other.label_means]
        if means and (found := _shift(mean, means, limits)):
            style = ".2%" if day.clicks is not None else ",.4g"
            now = "missing" if mean.mean is None else format(mean.mean, style)
            reason = f"its {name} is {now}, against a recent {found.mean:{style}}"
            direction = "higher" if (mean.mean or 0) > (found.mean or 0) else "lower"
            broken = not mean.mean or _is_mirrored(mean, found, live, limits)
            yield Objection(f"{direction} {name}", reason, broken)
        if place and live.auc is not None and live.auc + STANDARD_ERRORS * live.auc_error < 0.5:
            label = list(day.means)[place]
            reason = f"the current model's AUC for {label} is {live.auc:.3f}; is that label right?"
            yield Objection(f"flipped {label}", reason, broken=True)
    for name, feature in day.features.items():
        if known := [other for other in baseline if name in other.features]:
            rows = min(day.sampled_rows, *(other.sampled_rows for other in known))
            others = [other.features[name] for other in known]
            if drift := _drift(feature, others, limits.max_drift, rows):
                topic, reason, broken, _ = drift
                yield Objection(f"{topic} {name}", f"{name} {reason}", broken, name)
    yield from _lost_skill(day.main, [other.main for other in baseline])


def _lost_skill(day: LiveScores, baseline: list[LiveScores]) -> Iterator[Objection]:
    """New ids or tastes can take a model's AUC down to 0.5, but only wrong labels take it below."""
    skills = [other.auc - 0.5 for other in baseline if other.auc is not None]
    floor = 0.5 + SKILL_KEPT * max(min(skills, default=0), 0)
    if day.auc is not None and day.auc + STANDARD_ERRORS * day.auc_error < floor:
        recent = f", against a recent {0.5 + min(skills):.3f}" if skills else ""
        reason = f"the current model's AUC on it is {day.auc:.3f}{recent}; are the labels right?"
        yield Objection(LOST_SKILL, reason, broken=day.auc + day.auc_error < 0.5)


def skill_is_in_doubt(day: Profile, baseline: list[Profile]) -> bool:
    """Whether the live model's AUC is below that floor at all, if only by what chance allows."""
    least = min((other.main.auc - 0.5 for other in baseline if other.main.auc), default=0)
    telling = least > STANDARD_ERRORS * day.main.auc_error
    return telling and day.main.auc is not None and day.main.auc < 0.5 + SKILL_KEPT * least


def _is_mirrored(day: LabelMean, usual: LabelMean, live: LiveScores, limits: DailySettings) -> bool:
    """Whether a binary label's rate has become one minus the usual, as it does when it is flipped.

    That catches a flip under a model that is too weak for its AUC to show it.
    """
    if live.auc is None or live.auc - STANDARD_ERRORS * live.auc_error > 0.5:
        return False
    return abs((day.level or 0) + (usual.level or 0)) < _allowed(day, usual, limits)


def _allowed(day: LabelMean, other: LabelMean, limits: DailySettings) -> float:
    chance = STANDARD_ERRORS * math.hypot(day.error, other.error)
    return math.log(limits.max_click_odds_ratio) + chance


def _shift(day: LabelMean, others: list[LabelMean], limits: DailySettings) -> LabelMean | None:
    """Returns the nearest baseline day's mean, if this one is too far outside their range."""
    known = {other.level: other for other in others if other.level is not None}
    if day.level is None or not known:
        # A label has gone empty, or to 0, if on no baseline day could chance have made it so.
        steady = all(other.mean and STANDARD_ERRORS * other.error < 1 for other in others)
        return others[-1] if steady and not day.mean else None
    nearest = known[min(known, key=lambda level: abs(level - (day.level or 0)))]
    allowed = _allowed(day, nearest, limits)
    return None if min(known) - allowed <= day.level <= max(known) + allowed else nearest


def _drift(
    day: FeatureStatistics, others: list[FeatureStatistics], limit: float, rows: int
) -> Objection | None:
    """Describes how a feature has changed from the baseline, or returns None if it has not."""
    allowed = limit + math.sqrt(max(len(day.histogram), 2) / rows) / 2

    def missing_against(recent: float) -> str:
        return f"is missing in {day.missing:.0%} of rows, against a recent {recent:.0%}"

    present, before = 1 - day.missing, 1 - others[-1].missing
    beyond_chance = before * rows > STANDARD_ERRORS**2 * 10 or before - present > allowed
    if present <= (1 - NEARLY_ALL) * before and beyond_chance:
        return Objection("emptied", missing_against(others[-1].missing), broken=True)
    if any(other.missing == 1 for other in others):
        return None  # a column that is newly logged has no usual values yet
    missing = min((other.missing for other in others), key=lambda share: abs(share - day.missing))
    if abs(day.missing - missing) > allowed:
        return Objection("fewer" if day.missing > missing else "more", missing_against(missing))
    commonest = max(other.commonest for other in others)
    if day.commonest > max(NEARLY_ALL, commonest + allowed):
        reason = f"has one value in {day.commonest:.0%} of rows, against a recent {commonest:.0%}"
        return Objection("collapsed", reason, broken=True)
    unknown = [other.unknown for other in others if other.unknown is not None]
    if unknown and (day.unknown or 0) > NEARLY_ALL and max(unknown) < HALF:
        reason = f"has {day.unknown:.0%} unknown ids, against a recent {max(unknown):.0%}"
        return Objection("unknown", reason)
    moved = min(np.abs(np.subtract(day.histogram, other.histogram)).sum() / 2 for other in others)
    if moved <= allowed:
        return None
    # A number that has one value everywhere is as surely broken as an id that has.
    collapsed = (
        others[-1].varies and not day.varies and max(day.histogram[1:]) > NEARLY_ALL * present
    )
    reason = f"has drifted: {moved:.0%} of its rows lie in other buckets"
    return Objection(DRIFTED, reason, broken=collapsed)
