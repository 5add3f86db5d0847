"""Each row's pull on a metric: its first-order contribution, per unit of the row's weight.

The variance of a difference between two models is estimated from the differences of their pulls,
so the noise that both share cancels out. For AUC this is DeLong's method.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from clickrank.models.links import sigmoid
from clickrank.pipeline.evaluation.metrics import ScoreHistogram, losses
from clickrank.pipeline.evaluation.totals import BinaryTotals, NumberTotals, ScoredRows, Totals

Influence = Callable[[ScoredRows], np.ndarray]


def influence(totals: Totals, found: dict[str, Any], name: str) -> Influence:
    """`found` is `totals.metrics()`, in which the named metric must be defined.

    For predicted over observed, the pull is on its distance from 1.
    """
    if isinstance(totals, BinaryTotals):
        return _binary(totals, found, name)
    return _number(totals, found, name)


def _binary(totals: BinaryTotals, found: dict[str, Any], name: str) -> Influence:
    logged, served = totals.as_logged, totals.served
    value, weight = found[name], logged.weight
    if name in ("auc", "pr_auc"):
        # An aggregated row is partly a click, so it takes a mixture of the two pulls at its score.
        unclicked, clicked = _auc(served, value) if name == "auc" else _pr_auc(served, value)

        def by_score(rows: ScoredRows) -> np.ndarray:
            bins = served.bins_of(rows.logits)
            return rows.labels * clicked[bins] + (1 - rows.labels) * unclicked[bins]

        return by_score
    if name == "logloss":
        return lambda rows: (losses(rows.as_logged, rows.labels) - value) / weight
    if name == "normalized_entropy":
        base = np.log([found["click_rate"] / (1 - found["click_rate"])])
        scale = value / (found["logloss"] * weight)
        return lambda r: scale * (losses(r.as_logged, r.labels) - value * losses(base, r.labels))
    if name == "predicted_over_observed":
        scale = np.sign(value - 1) / logged.clicks
        return lambda rows: scale * (sigmoid(rows.as_logged) - value * rows.labels)
    ranges, (_, predicted, observed) = logged.ranges(), logged.reliability().T
    signs = np.sign(predicted - observed)[np.unique(ranges, return_inverse=True)[1]]
    return lambda r: (
        (signs[logged.bins_of(r.as_logged)] * (sigmoid(r.as_logged) - r.labels) - value) / weight
    )


def _auc(histogram: ScoreHistogram, auc: float) -> tuple[np.ndarray, np.ndarray]:
    """The pull of an unclicked row and of a clicked one, in each bin."""
    _, clicked, unclicked = histogram.bins
    below = (np.cumsum(unclicked) - unclicked / 2) / unclicked.sum()
    above = 1 - (np.cumsum(clicked) - clicked / 2) / clicked.sum()
    return (above - auc) / unclicked.sum(), (below - auc) / clicked.sum()


def _pr_auc(histogram: ScoreHistogram, mean_precision: float) -> tuple[np.ndarray, np.ndarray]:
    """A row changes the precision at each click that scores no higher, and a click adds its own."""
    hits, misses = (total[::-1] for total in histogram.roc())
    precision, share = hits / (hits + misses), histogram.bins.clicked / (hits + misses)
    clicked = precision - mean_precision + np.cumsum(share * (1 - precision))
    return -np.cumsum(share * precision) / histogram.clicks, clicked / histogram.clicks


def _number(totals: NumberTotals, found: dict[str, Any], name: str) -> Influence:
    value, mean, squared = found[name], found["mean"], max(found["rmse"] ** 2, 1e-300)

    def pulls(rows: ScoredRows) -> np.ndarray:
        errors = totals.link.predictions(rows.as_logged) - rows.labels
        if name == "rmse":
            return (errors**2 - squared) / (2 * squared**0.5)
        if name == "mae":
            return np.abs(errors) - value
        if name == "r2":
            return ((1 - value) * (rows.labels - mean) ** 2 - errors**2) * (1 - value) / squared
        return np.sign(value - 1) * (errors + (1 - value) * rows.labels) / mean

    return lambda rows: pulls(rows) / totals.weight
