"""Sums scored rows into totals that can be merged, from which a label's metrics are computed."""

from typing import Any, NamedTuple, Self

import numpy as np

from clickrank.models.links import Link
from clickrank.pipeline.evaluation.metrics import MOST_BINS, ScoreHistogram

ORDER_METRICS = ("auc", "pr_auc")
"""The metrics of a histogram that depend only on the order of the scores."""


class ScoredRows(NamedTuple):
    """One label's logits for some rows, with the true values and the rows' weights.

    With `data.position` a row has two logits. Metrics of order use the one that is served, since
    position would flatter them. The others use the one at the row's logged position, since that is
    what its label came from. Without a position, the two are the same array.
    """

    logits: np.ndarray
    as_logged: np.ndarray
    labels: np.ndarray
    """NaN where the row lacks the label."""
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> "ScoredRows":
        logits = self.logits[rows]
        as_logged = logits if self.as_logged is self.logits else self.as_logged[rows]
        return ScoredRows(logits, as_logged, self.labels[rows], self.weights[rows])

    @property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.labels)


class BinaryTotals:
    """A binary label's histograms, of the served logits and of the logits as logged."""

    def __init__(self, most_bins: int = MOST_BINS) -> None:
        self.as_logged, self._served = ScoreHistogram(most_bins), ScoreHistogram(most_bins)

    @property
    def served(self) -> ScoreHistogram:
        return self._served if self._served.rows else self.as_logged

    def add(self, rows: ScoredRows) -> None:
        self.as_logged.add(rows.as_logged, rows.labels, rows.weights)
        if rows.logits is not rows.as_logged:
            self._served.add(rows.logits, rows.labels, rows.weights)

    def merge(self, other: Self) -> Self:
        self.as_logged = self.as_logged.merge(other.as_logged)
        self._served = self._served.merge(other._served)
        return self

    def metrics(self) -> dict[str, Any]:
        found = self.as_logged.metrics()
        served = found if self.served is self.as_logged else self.served.metrics()
        return found | {name: served[name] for name in ORDER_METRICS}


class NumberTotals:
    """The weighted sums from which the errors of a number's predictions follow."""

    def __init__(self, link: Link) -> None:
        self.link, self.rows, self._sums = link, 0, np.zeros(6)

    def add(self, rows: ScoredRows) -> None:
        # Centring keeps the variance exact where it is small beside the mean.
        centred = rows.labels.astype(float) - self.link.mean
        errors = self.link.predictions(rows.as_logged) - rows.labels
        terms = [np.ones(len(errors)), centred, centred**2, errors, errors**2, np.abs(errors)]
        self._sums += np.array(terms) @ rows.weights.astype(float)
        self.rows += len(errors)

    def merge(self, other: Self) -> Self:
        self._sums, self.rows = self._sums + other._sums, self.rows + other.rows
        return self

    @property
    def weight(self) -> float:
        return float(self._sums[0])

    def metrics(self) -> dict[str, Any]:
        found: dict[str, Any] = {"rows": self.rows}
        found |= dict.fromkeys(["rmse", "mae", "r2", "predicted_over_observed", "mean"])
        if not self.weight:
            return found | {"undefined_because": "no rows"}
        centred, squares, error, squared_error, mae = (self._sums[1:] / self.weight).tolist()
        mean, variance = centred + self.link.mean, squares - centred**2
        found |= {"rmse": squared_error**0.5, "mae": mae, "mean": mean}
        if variance <= 1e-12 * squares:
            return found | {"undefined_because": "one value only"}
        ratio = 1 + error / mean if mean else None
        return found | {"r2": 1 - squared_error / variance, "predicted_over_observed": ratio}


Totals = BinaryTotals | NumberTotals


def totals_for(link: Link, most_bins: int = MOST_BINS) -> Totals:
    return BinaryTotals(most_bins) if link.kind == "binary" else NumberTotals(link)


def joint_loss(
    figures: dict[str, dict[str, Any]], links: dict[str, Link], weights: list[float]
) -> float:
    """Sums each label's logloss, or half a number's standardized squared error, by its weight."""
    return sum(
        weight * (figures[name]["logloss"] or 0)
        if link.kind == "binary"
        else weight * 0.5 * ((figures[name]["rmse"] or 0) / link.deviation) ** 2
        for (name, link), weight in zip(links.items(), weights, strict=True)
    )
