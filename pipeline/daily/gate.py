"""Checks, on a day's held-out rows, that its model beats a constant and is no worse than before."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from clickrank.pipeline.config import Config
from clickrank.pipeline.config.metrics import LOSS, Metric, loss_metric, ranking_metric
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.cautions import constant_lead, worse_than_constant
from clickrank.pipeline.evaluation.paired import Difference, PairedRows, compare_rows, shared_level
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.serving.scorer import Scorer

LEVEL = 0.95
"""The main label is judged at this level, and the other labels share it among them."""
CALIBRATION = Metric("predicted_over_observed")
CALIBRATION_SLACK = 0.02
"""Predicted over observed clicks may move this much further from 1, as a log ratio."""
STANDARD_ERRORS = 2.0
"""The calibration check also allows this many standard errors of the number of clicks."""
CHANCE_LEADS = 1.92, 5.41
"""How far a constant may lead in log-likelihood, for the main label and for each other one.

That constant is fitted on the held-out rows, so it leads a model that is just as good by half a
chi-squared variable. These are the 95th and the 99.9th percentile of that.
"""


def no_better_than_constant(figures: dict[str, dict[str, Any]], held_out: Split) -> Iterator[str]:
    """`figures` has each label's metrics on the held-out rows, the main label's first."""
    for place, (label, found) in enumerate(figures.items()):
        impressions = found["rows"] * held_out.impressions / held_out.rows
        if (constant_lead(found) or 0) * impressions > CHANCE_LEADS[place > 0]:
            sentence = worse_than_constant(label, "held-out", found)
            yield sentence[0].lower() + sentence[1:]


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


def objections(config: Config, current: Scorer, held_out: Split) -> Iterator[str]:
    """Yields a reason for each metric on which the new model is clearly worse than `current`.

    The new model's scores are read from the output of `config`, where its run stored them.
    """
    index, fitted = scores.load_index(config.output), current.bundle.fitted
    columns = fitted.fields.columns + ["position"] * bool(fitted.positions)
    old = (_scored_by(current, t) for t in held_out.read(held_out.cover(0, held_out.rows), columns))
    tables = list(scores.in_step(old, scores.read(config.output, index.splits["valid"].files)))

    def paired(label: str) -> Iterator[PairedRows]:
        for before, after in tables:
            new, whole = index.rows(after, label), np.zeros((len(after), 1), np.int16)
            served, as_logged = scores.logits_in(before, index.labels)
            first = new._replace(logits=served[label], as_logged=as_logged[label])
            yield PairedRows(first, new, whole, scores.groups_in(after))

    for place, (label, metrics) in enumerate(gated(config).items()):
        links = current.bundle.layout.links[label], index.links[label]
        measured = list(dict.fromkeys([*metrics, CALIBRATION]))
        whole = compare_rows(partial(paired, label), links, measured, held_out.rows)[0, 0]
        found = whole.differences
        level = shared_level(LEVEL, len(index.labels) - 1) if place else LEVEL
        for metric in metrics:
            difference = found.get(metric.name)
            if difference and difference.winner(level, _margin(config, difference)) < 0:
                path = Metric(metric.name, label if place else None)
                yield f"held-out {path} went from {difference.first:.5f} to {difference.second:.5f}"
        if not place and links[0].kind == "binary" and (ratio := found.get(CALIBRATION.name)):
            slack = CALIBRATION_SLACK + STANDARD_ERRORS / math.sqrt(held_out.clicks)
            if abs(math.log(ratio.second)) > abs(math.log(ratio.first)) + slack:
                change = f"from {ratio.first:.3f} to {ratio.second:.3f}"
                yield f"held-out predicted over observed went {change}"


def _margin(config: Config, difference: Difference) -> float:
    """RMSE and MAE are in the label's unit, so for them the tolerance is a share."""
    in_units = difference.metric.name in ("rmse", "mae")
    return config.daily.tolerance * (difference.first if in_units else 1)


def _scored_by(scorer: Scorer, table: pa.Table) -> pa.Table:
    has_positions = scorer.bundle.layout.positions
    as_logged = scorer.logits_by_label(table, as_logged=True) if has_positions else None
    return scores.logit_table(scorer.logits_by_label(table), as_logged)
