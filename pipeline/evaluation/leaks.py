"""Measures how well one column alone predicts a label, to find those recorded after the click."""

from typing import NamedTuple

import numpy as np

from clickrank.pipeline.evaluation.metrics import ScoreHistogram

FEWEST_ROWS, FEWEST_OF_A_CLASS = 200, 10
BUCKETS = 20
GIVEAWAY_AUC = 0.98
"""A column that reaches this AUC on its own is taken to leak the label."""


class Cells(NamedTuple):
    """One column over a sample of rows."""

    codes: np.ndarray
    """The distinct values, numbered from 0."""
    numbers: np.ndarray | None
    present: np.ndarray

    def marks(self) -> list[np.ndarray]:
        """The sets of rows in which the column could be saying that something happened."""
        if self.numbers is not None:
            return [self.present, np.nan_to_num(self.numbers) != 0]
        return [self.present, *([self.codes == 0, self.codes == 1] * int(self.codes.max() == 1))]

    def auc(self, labels: np.ndarray) -> float:
        """How well the column alone predicts the label, by its values or by their order."""
        aucs = [auc(*held_out_log_odds(self.codes, labels))]
        if self.numbers is not None:
            ordered = np.nan_to_num(self.numbers, nan=-np.inf)
            aucs += [auc(ordered * sign, labels) for sign in (1, -1)]
        return max(aucs)


def can_judge(labels: np.ndarray) -> bool:
    return len(labels) >= FEWEST_ROWS and min(labels.sum(), (1 - labels).sum()) >= FEWEST_OF_A_CLASS


def codes_of(values: np.ndarray) -> np.ndarray:
    """Numbers the distinct values from 0, in rising order, and returns each value's number."""
    return np.unique(values, return_inverse=True)[1]


def buckets_of(numbers: np.ndarray) -> np.ndarray:
    """Returns each number's quantile bucket. Missing numbers get a bucket of their own."""
    present = np.append(numbers[~np.isnan(numbers)], np.inf)
    edges = np.unique(np.quantile(present, np.linspace(0, 1, BUCKETS + 1)[:-1], method="lower"))
    return np.searchsorted(np.append(edges, np.inf), numbers)


def held_out_log_odds(codes: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fits each code's click rate on a random half of the rows. Gives the other half's, and labels.

    Without holding rows out, a column of unique values would seem to predict perfectly.
    """
    fitted, size = np.random.default_rng(0).random(len(codes)) < 0.5, codes.max() + 1
    clicks = np.bincount(codes[fitted], labels[fitted], size)
    others = np.bincount(codes[fitted], None, size) - clicks
    odds = (clicks + labels.mean()) / (others + 1 - labels.mean())
    return np.log(odds)[codes[~fitted]], labels[~fitted]


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    histogram = ScoreHistogram()
    histogram.add(codes_of(scores).astype(np.float32), labels, np.ones(len(labels)))
    found = histogram.auc()
    return 0.5 if found is None else found
