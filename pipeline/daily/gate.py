"""Checks, on a day's held-out rows, that its model beats a constant and is no worse than before."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.models.links import Link
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.metrics import LOSS, Metric, loss_metric, ranking_metric
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.calibration import FEWEST_OF_A_CLASS
from clickrank.pipeline.evaluation.cautions import constant_lead, worse_than_constant
from clickrank.pipeline.evaluation.paired import Difference, PairedRows, compare_rows, shared_level
from clickrank.pipeline.preprocessing.split import Rule, Split, read_blocks
from clickrank.pipeline.serving.scorer import Scorer

LEVEL = 0.95
"""The main label is judged at this level, and the other labels share it among them."""
CALIBRATION = Metric("predicted_over_observed")
CALIBRATION_SLACK = 0.02
"""Predicted over observed clicks may move this much further from 1, as a log ratio."""
STANDARD_ERRORS = 2.0
"""The calibration check also allows this many standard errors of the number of clicks."""
CONSTANT_LEVELS = 0.95, 0.999
"""How sure it must be that a constant leads, for the main label and for each other one."""


class LevelChange(NamedTuple):
    """How far the live model's level is off on a whole new day, for one label."""

    correction: float
    """What would calibrate its logits on that day, as the new model has been."""
    ratio: float
    """Its predicted over observed on that day."""
    usual: float
    """The same on its own held-out rows, which shows how their time of day differs."""

    def is_borne_out(self, held_out_ratio: float, clicks: int) -> bool:
        """Whether the held-out rows have moved too. If only the others have, those are suspect."""
        moved = math.log(held_out_ratio / self.usual)
        beyond_chance = abs(moved) * math.sqrt(clicks) > STANDARD_ERRORS
        return beyond_chance and abs(moved - math.log(self.ratio)) < abs(moved)


class Rival(NamedTuple):
    """The live model, as the gate compares a new one with it."""

    scorer: Scorer
    changes: Mapping[str, LevelChange] = {}
    rows: Split | None = None
    """The whole of the held-out rows' day as it reads it, if it reads the log in another way."""


def no_better_than_constant(
    figures: dict[str, dict[str, Any]], held_out: Split, a_day: int = 1, clearly: bool = False
) -> Iterator[str]:
    """`figures` has each label's metrics on the held-out rows, the main label's first.

    The constant is fitted on those rows, so it leads a model that is just as good by half a
    chi-squared variable, which is allowed for. The `a_day` partitions of one day share that chance.
    With `clearly`, the model must also lead by as much in the main label.

    That allowance does not hold for a handful of clicks, as a night's hour may have. Such an hour
    is judged only against the live model, which has passed this check.
    """
    if a_day > 1 and not clearly and "auc" in next(iter(figures.values())):
        rarer_class = min(held_out.clicks, held_out.impressions - held_out.clicks)
        if rarer_class < FEWEST_OF_A_CLASS:
            return
    for place, (label, found) in enumerate(figures.items()):
        impressions = found["rows"] * held_out.impressions / held_out.rows
        level = shared_level(CONSTANT_LEVELS[place > 0], a_day)
        chance = NormalDist().inv_cdf((1 + level) / 2) ** 2 / 2
        if (lead := (constant_lead(found) or 0) * impressions) > chance:
            sentence = worse_than_constant(label, "held-out", found)
            yield sentence[0].lower() + sentence[1:]
        elif clearly and not place and lead > -chance:
            yield f"no model of {label} is clearly better than a constant; are the labels right?"


def gated(config: Config) -> dict[str, list[Metric]]:
    """The metrics to compare the models by, for each label."""
    main, *others = labels = config.data.all_labels
    usual = [ranking_metric(main.kind)] * bool(config.evaluation.request)
    usual += [config.monitored, *[Metric("auc")] * (main.kind == "binary"), Metric(LOSS)]
    found: dict[str, dict[Metric, None]] = {label.name: {} for label in labels}
    for metric in map(Metric.parse, config.daily.metrics) if config.daily.metrics else usual:
        if metric.name != LOSS:
            found[config.label_of(metric)][Metric(metric.name)] = None
        for label in (main, *others) if metric.name == LOSS else ():
            found[label.name][loss_metric(label.kind)] = None
    return {name: list(metrics) for name, metrics in found.items()}


def objections(config: Config, rival: Rival, held_out: Split, a_day: int = 1) -> list[str]:
    """Gives a reason for each metric on which the new model is clearly worse than the live one.

    The new model's scores are read from the output of `config`, where its run stored them.

    The held-out rows are of one time of day, so a live model whose level is wrong for the whole day
    may happen to suit them. If the day's level has really moved, a reason therefore stands only if
    it also holds with the live model's level corrected.
    """
    index, live = scores.load_index(config.output), rival.scorer
    old = (_scored_by(live, table) for table in _read(held_out, rival))
    tables = list(scores.in_step(old, scores.read(config.output, index.splits["valid"].files)))

    def paired(label: str, own: str, correction: float) -> Iterator[PairedRows]:
        for before, after in tables:
            new, whole = index.rows(after, label), np.zeros((len(after), 1), np.int16)
            served, as_logged = (z[own] + correction for z in scores.logits_in(before, live.labels))
            first = new._replace(logits=served, as_logged=as_logged)
            yield PairedRows(first, new, whole, scores.groups_in(after))

    reasons: list[str] = []
    for place, (label, metrics) in enumerate(gated(config).items()):
        # A new main label is compared with the old one, which is what has been served in its place.
        own = label if label in live.labels or place else live.labels[0]
        if own not in live.labels or live.bundle.layout.links[own].kind != index.links[label].kind:
            continue
        level = shared_level(LEVEL, a_day * (len(index.labels) - 1 if place else 1))
        links = live.bundle.layout.links[own], index.links[label]
        worse = partial(_worse, config, held_out, links, metrics, label if place else None, level)
        found, ratio = worse(partial(paired, label, own, 0))
        change = rival.changes.get(own)
        if found and ratio and change and change.is_borne_out(ratio, held_out.clicks):
            still, _ = worse(partial(paired, label, own, change.correction))
            found = {name: reason for name, reason in found.items() if name in still}
        reasons += found.values()
    return reasons


def _worse(
    config: Config,
    held_out: Split,
    links: tuple[Link, Link],
    metrics: list[Metric],
    label: str | None,
    level: float,
    rows: Callable[[], Iterator[PairedRows]],
) -> tuple[dict[str, str], float | None]:
    """The reasons against one label, by metric, and the live model's predicted over observed if
    that is positive. `label` is None for the main one."""
    measured, reasons = list(dict.fromkeys([*metrics, CALIBRATION])), {}
    found = compare_rows(rows, links, measured, held_out.rows)[0, 0].differences
    for metric in metrics:
        difference = found.get(metric.name)
        if difference and difference.winner(level, _margin(config, difference)) < 0:
            change = f"from {difference.first:.5f} to {difference.second:.5f}"
            reasons[metric.name] = f"held-out {Metric(metric.name, label)} went {change}"
    ratio = found.get(CALIBRATION.name)
    if not label and links[0].kind == "binary" and ratio:
        slack = CALIBRATION_SLACK + STANDARD_ERRORS / math.sqrt(held_out.clicks)
        if abs(math.log(ratio.second)) > abs(math.log(ratio.first)) + slack:
            change = f"from {ratio.first:.3f} to {ratio.second:.3f}"
            reasons[CALIBRATION.name] = f"held-out predicted over observed went {change}"
    return reasons, ratio.first if ratio and ratio.first > 0 else None


def _read(held_out: Split, rival: Rival) -> Iterator[pa.Table]:
    """The held-out rows as the live model reads them. Both encodings keep the log's order."""
    fitted = rival.scorer.bundle.fitted
    columns = fitted.fields.columns + ["position"] * bool(fitted.positions)
    if rival.rows is None:
        yield from held_out.read(held_out.cover(0, held_out.rows), columns)
        return
    for block in (b for b, count in zip(held_out.blocks, held_out.counts, strict=True) if count):
        (whole,) = read_blocks([block._replace(rule=Rule())], block.needs)
        same = rival.rows.read(rival.rows.cover(block.key, block.key + block.rows), columns)
        yield pa.concat_tables(same).filter(block.keeps(whole))


def _margin(config: Config, difference: Difference) -> float:
    """RMSE and MAE are in the label's unit, so for them the tolerance is a share."""
    in_units = difference.metric.name in ("rmse", "mae")
    return config.daily.tolerance * (difference.first if in_units else 1)


def _scored_by(scorer: Scorer, table: pa.Table) -> pa.Table:
    has_positions = scorer.bundle.layout.positions
    as_logged = scorer.logits_by_label(table, as_logged=True) if has_positions else None
    return scores.logit_table(scorer.logits_by_label(table), as_logged)
