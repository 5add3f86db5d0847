"""Corrects a label's predictions with a line on its logit, which is Platt scaling."""

import numpy as np
from pydantic import BaseModel

from clickrank.models.links import Link, sigmoid
from clickrank.pipeline.evaluation.metrics import ScoreHistogram
from clickrank.pipeline.evaluation.totals import BinaryTotals, NumberTotals, Totals

NEWTON_STEPS = 30
CLEAR_GAIN = 9.21
"""A fit is kept only if its likelihood-ratio statistic is above this.

It is the 99th percentile of chi-squared with two degrees of freedom.
"""
FEWEST_OF_A_CLASS = 30
CLEAR_BIAS = 2.58
"""A number is corrected only if its mean error is this many standard errors, which is 99%."""


class Calibration(BaseModel):
    """A slope and an intercept that are applied to a model's logits. The default changes nothing.

    It corrects probabilities that are too high, too low or too confident. A fitted slope is always
    positive, so the order of the rows stays the same.
    """

    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return (self.slope * logits.astype(float) + self.intercept).astype(np.float32)


def calibrated(
    links: dict[str, Link], calibrations: dict[str, Calibration], logits: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Applies each label's calibration, but keeps a label no likelier than one that it is given."""
    found: dict[str, np.ndarray] = {}
    for name, link in links.items():
        found[name] = calibrations[name](logits[name])
        if link.given and link.kind == "binary":
            found[name] = np.minimum(found[name], found[link.given])
    return found


def fit_calibration(totals: Totals, draws: int | None = None) -> Calibration:
    """Returns the identity unless a fit beats it by more than chance would on these rows.

    `draws` is how many impressions the rows stand for, if they are aggregated.
    """
    if not isinstance(totals, BinaryTotals):
        return _fit_intercept(totals)
    return _fit_line(totals.as_logged, draws or totals.as_logged.rows)


def fit_level(totals: Totals, draws: int | None = None) -> Calibration:
    """Finds the intercept with which the mean prediction equals the rows' mean.

    It is shrunk by the share of it that chance explains, so that a few clicks move it little.
    """
    if not isinstance(totals, BinaryTotals):
        return _fit_intercept(totals)
    if (histogram := totals.as_logged).undefined_because():
        return Calibration()
    rate = histogram.clicks / histogram.weight
    variance = 1 / ((draws or histogram.rows) * rate * (1 - rate))
    shift = _newton(histogram, with_slope=False).intercept
    return Calibration(intercept=shift - shift * variance / max(shift**2, variance))


def _fit_intercept(totals: NumberTotals) -> Calibration:
    """Makes a number's mean prediction equal its mean."""
    found, link = totals.metrics(), totals.link
    if not (ratio := found["predicted_over_observed"]):
        return Calibration()
    error = (ratio - 1) * found["mean"]
    if abs(error) * totals.rows**0.5 < CLEAR_BIAS * found["rmse"]:
        return Calibration()
    if link.function == "log":
        return Calibration(intercept=-np.log(ratio)) if ratio > 0 else Calibration()
    return Calibration(intercept=-error / link.deviation)


def _fit_line(histogram: ScoreHistogram, draws: int) -> Calibration:
    rows_a_weight = draws / (histogram.weight or 1)
    rarer_class = min(histogram.clicks, histogram.weight - histogram.clicks) * rows_a_weight
    if rarer_class < FEWEST_OF_A_CLASS:
        return Calibration()
    line = _newton(histogram, with_slope=True)
    gain = _loss(histogram, np.array([1, 0])) - _loss(
        histogram, np.array([line.slope, line.intercept])
    )
    # A slope far from 1 would reverse or flatten the ranking, or comes of separable rows.
    sound = 0.1 < line.slope < 10 and 2 * gain * rows_a_weight > CLEAR_GAIN
    return line if sound else Calibration()


def _loss(histogram: ScoreHistogram, terms: np.ndarray) -> float:
    logits, (_, clicked, unclicked) = terms[0] * histogram.logits + terms[1], histogram.bins
    return (clicked * np.logaddexp(0, -logits) + unclicked * np.logaddexp(0, logits)).sum()


def _newton(histogram: ScoreHistogram, with_slope: bool) -> Calibration:
    """Minimizes the logloss over the intercept, and over the slope too if asked."""
    _, clicked, unclicked = histogram.bins
    logits, weight = histogram.logits, clicked + unclicked
    free = np.stack([logits * with_slope, np.ones(len(logits))])
    terms = np.array([1.0, 0.0])
    now = _loss(histogram, terms)
    for _ in range(NEWTON_STEPS):
        p = sigmoid(terms[0] * logits + terms[1])
        hessian = (free * (weight * p * (1 - p))) @ free.T
        step = np.linalg.lstsq(hessian, free @ (weight * p - clicked))[0] * [with_slope, 1]
        while (after := _loss(histogram, terms - step)) > now and np.abs(step).max() > 1e-9:
            step /= 2
        terms, now = terms - step, after
        if np.abs(step).max() < 1e-6:
            break
    return Calibration(slope=terms[0], intercept=terms[1])
