"""Computes the metrics of any number of scored rows, from a histogram that can be merged."""

from typing import Any, NamedTuple, Self

import numpy as np

from clickrank.models.links import sigmoid

MOST_BINS = 1 << 20
RELIABILITY_BINS = 10
SIGN = np.uint32(1 << 31)


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns each row's cross-entropy. An aggregated row's label is its click rate."""
    logits = logits.astype(float)
    return np.logaddexp(0, -np.abs(logits)) + logits * ((logits > 0) - labels.astype(float))


class Bins(NamedTuple):
    """The clicked and the unclicked weight at each score. Compacting sorts them by rising score."""

    keys: np.ndarray
    clicked: np.ndarray
    unclicked: np.ndarray


class ScoreHistogram:
    """The clicked and unclicked weight at each score, from which the metrics are computed.

    AUC needs the order of all the scores, but the rows may be spread over ranks and too many to
    keep. A histogram has a bounded size, and the histograms of several ranks can be merged.

    There is a bin for each distinct float32 logit, so AUC and PR-AUC are exact. Past `most_bins`
    of them, the logits' lowest bits are dropped until they fit. The bins then follow the scores'
    own spread, and depend on neither the order of the rows nor the number of ranks.
    """

    def __init__(self, most_bins: int = MOST_BINS) -> None:
        self.rows, self._loss, self._predicted = 0, 0.0, 0.0
        self._most_bins, self._dropped_bits, self._pending = most_bins, 0, 0
        self._parts = [Bins(np.empty(0, np.uint32), np.empty(0), np.empty(0))]

    def add(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        weights = weights.astype(float)
        self.rows += len(logits)
        self._loss += float((losses(logits, labels) * weights).sum())
        self._predicted += float((sigmoid(logits) * weights).sum())
        self._parts.append(Bins(self.keys_of(logits), weights * labels, weights * (1 - labels)))
        self._pending += len(logits)
        if self._pending > self._most_bins:
            self.compacted()

    def keys_of(self, logits: np.ndarray) -> np.ndarray:
        """Returns each logit's bin key, an unsigned integer that sorts as the logits do."""
        bits = (logits.astype(np.float32) + np.float32(0)).view(np.uint32)  # -0.0 is 0.0
        return self._coarse(np.where(bits & SIGN, ~bits, bits | SIGN))

    def bins_of(self, logits: np.ndarray) -> np.ndarray:
        keys = self.bins.keys
        return np.searchsorted(keys, self.keys_of(logits)).clip(max=len(keys) - 1)

    def _coarse(self, keys: np.ndarray) -> np.ndarray:
        return keys >> self._dropped_bits << self._dropped_bits

    def merge(self, other: "ScoreHistogram") -> "ScoreHistogram":
        merged = ScoreHistogram(self._most_bins)
        merged.rows, merged._loss = self.rows + other.rows, self._loss + other._loss
        merged._predicted = self._predicted + other._predicted
        merged._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        merged._parts = self._parts + other._parts
        return merged.compacted()

    def compacted(self) -> Self:
        """Sorts and joins all that was added into at most `most_bins` bins, in place."""
        keys, clicked, unclicked = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.argsort(keys)
        order = order[(clicked + unclicked)[order] > 0]
        keys = keys[order]
        while len(firsts := run_starts(self._coarse(keys))) > self._most_bins:
            self._dropped_bits += 1
        sums = (np.add.reduceat(weights[order], firsts) for weights in (clicked, unclicked))
        self._parts, self._pending = [Bins(self._coarse(keys)[firsts], *sums)], 0
        return self

    @property
    def bins(self) -> Bins:
        return (self.compacted() if len(self._parts) > 1 else self)._parts[0]

    @property
    def logits(self) -> np.ndarray:
        """The logit at the middle of each bin."""
        keys = self.bins.keys + np.uint32((1 << self._dropped_bits) >> 1)
        return np.where(keys & SIGN, keys & ~SIGN, ~keys).view(np.float32).astype(float)

    @property
    def clicks(self) -> float:
        return float(self.bins.clicked.sum())

    @property
    def weight(self) -> float:
        return self.clicks + float(self.bins.unclicked.sum())

    def undefined_because(self) -> str | None:
        """Says why the metrics that need both classes are undefined, or returns None."""
        if not self.weight:
            return "no rows"
        if not self.clicks:
            return "no clicks"
        return None if self.bins.unclicked.any() else "only clicks"

    def logloss(self) -> float | None:
        return self._loss / self.weight if self.weight else None

    def auc(self) -> float | None:
        if self.undefined_because():
            return None
        _, clicked, unclicked = self.bins
        below = np.cumsum(unclicked) - unclicked / 2
        return float((clicked * below).sum() / (clicked.sum() * unclicked.sum()))

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the clicked and the unclicked weight at or above each score, highest first."""
        return np.cumsum(self.bins.clicked[::-1]), np.cumsum(self.bins.unclicked[::-1])

    def ranges(self) -> np.ndarray:
        """Cuts the scores into ranges of equal weight, and returns the one that each bin is in."""
        weight = self.bins.clicked + self.bins.unclicked
        return ((np.cumsum(weight) - weight / 2) * RELIABILITY_BINS // self.weight).astype(int)

    def reliability(self) -> np.ndarray:
        """Returns (weight, predicted clicks, observed clicks) for each range that has any rows."""
        _, clicked, unclicked = self.bins
        weight, place = clicked + unclicked, self.ranges()
        columns = (weight, weight * sigmoid(self.logits), clicked)
        totals = np.column_stack([np.bincount(place, column) for column in columns])
        return totals[totals[:, 0] > 0]

    def metrics(self) -> dict[str, Any]:
        found: dict[str, Any] = {"rows": self.rows, "auc": self.auc(), "logloss": self.logloss()}
        found |= dict.fromkeys(["pr_auc", "normalized_entropy", "predicted_over_observed"])
        found |= dict.fromkeys(["calibration_error", "click_rate"])
        if self.weight:
            _, predicted, observed = self.reliability().T
            found["calibration_error"] = float(np.abs(predicted - observed).sum() / self.weight)
            found["click_rate"] = self.clicks / self.weight
        if reason := self.undefined_because():
            return found | {"undefined_because": reason}
        rate, (hits, misses) = found["click_rate"], self.roc()
        precision = hits / (hits + misses)
        entropy = -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate))
        return found | {
            "pr_auc": float((self.bins.clicked[::-1] * precision).sum() / self.clicks),
            "normalized_entropy": float(found["logloss"] / entropy),
            "predicted_over_observed": self._predicted / self.clicks,
        }


def run_starts(*columns: np.ndarray) -> np.ndarray:
    """Returns the index at which each run of rows that are equal in all the columns begins."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return np.flatnonzero(changed)
