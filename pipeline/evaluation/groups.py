"""Computes the metrics that rank rows within groups, which are users or requests."""

import tempfile
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import polars as pl

from clickrank.models.links import Link
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.encoding.ids import MISSING
from clickrank.pipeline.evaluation.metrics import run_starts
from clickrank.pipeline.evaluation.totals import ScoredRows

ROWS_IN_MEMORY = 2_000_000
EXACT_RANKS = 1 << 16
MOST_TIED_PLACES = 4096
"""MRR looks this far into a run of tied rows. A first click past that would add almost nothing."""


class GroupedRows:
    """Collects scored rows on disk, and gives them back with every group whole.

    A user's or a request's rows may be anywhere in a split, and the split may not fit in memory. So
    each row is appended to one of several temporary files, chosen by its group's hash. A file then
    has all the rows of its groups, and can be loaded by itself.
    """

    def __init__(self, rows: int) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="clickrank-")
        self._shares, self._row = -(-max(rows, 1) // ROWS_IN_MEMORY), np.dtype([])

    def add(self, groups: np.ndarray, scored: ScoredRows, **others: np.ndarray) -> None:
        """Adds the rows that have a group and some weight. `others` are kept under their names."""
        columns = {"group": groups, "logit": scored.logits, **others}
        columns |= {"label": scored.labels.astype("f4"), "weight": scored.weights}
        self._row = np.dtype([(name, c.dtype, c.shape[1:]) for name, c in columns.items()])
        rows = np.empty(len(groups), self._row)
        for name, column in columns.items():
            rows[name] = column
        rows = rows[(rows["weight"] > 0) & (groups != MISSING)]
        shares = rows["group"] % self._shares
        for share in np.unique(shares):
            with Path(self._folder.name, str(share)).open("ab") as file:
                rows[shares == share].tofile(file)

    def partitions(self) -> Iterator[np.ndarray]:
        """Yields the rows one file at a time. It works only once, as it then deletes the files."""
        with self._folder as folder:
            for path in sorted(Path(folder).iterdir()):
                yield np.fromfile(path, self._row)


class GroupOrder:
    """The rows of each group in falling order of score, with rows of equal score summed into one.

    Summing them makes each metric its mean over all the orders that tied rows could come in. A row
    of weight w takes up w places. A group that spans several slices is a separate group in each.
    The groups come in the same order whatever the scores, so two models' results can be paired.
    """

    def __init__(self, rows: np.ndarray, scores: np.ndarray, slices: np.ndarray) -> None:
        self._rows, self._row_slices = rows, slices
        keys = pl.DataFrame([slices, rows["group"].copy(), -scores], orient="col")
        order = keys.select(pl.arg_sort_by(keys.columns)).to_series().to_numpy()
        groups, weights = rows["group"][order], rows["weight"][order].astype(float)
        firsts, labels = run_starts(slices[order], groups, scores[order]), rows["label"][order]
        self._weight = np.add.reduceat(weights, firsts)
        self._clicked = np.add.reduceat(weights * labels, firsts)
        self._unclicked = np.add.reduceat(weights * (1 - labels), firsts)
        self._starts = run_starts(slices[order[firsts]], groups[firsts])
        self.members = np.minimum.reduceat(order, firsts[self._starts])
        """For each group, the index of its first row."""
        sizes = np.diff(firsts[self._starts], append=len(order))
        # Rows must take a place each on average, or tiny weights would fit them all in the first.
        stretch = np.maximum(sizes / self._total(self._weight), 1)
        self._stretch = np.repeat(stretch, np.diff(self._starts, append=len(firsts)))
        self._lowest = np.minimum.reduceat(labels, firsts[self._starts])

    def measure(self, metric: Metric, link: Link) -> tuple[np.ndarray, np.ndarray]:
        """Returns each group's value, and its weight in the mean, which is 0 if it has no value."""
        clicked = self._total(self._clicked)
        if metric.name in ("group_auc", "request_auc"):
            unclicked = self._total(self._unclicked)
            above = self._before(self._clicked) + self._clicked / 2
            value, best = self._total(self._unclicked * above), clicked * unclicked
            weights = clicked + unclicked if metric.name == "group_auc" else np.ones(len(best))
        elif metric.name == "mrr":
            value, best, weights = (
                self._reciprocal_ranks(),
                1.0 * (clicked > 0),
                np.ones(len(clicked)),
            )
        else:
            value, weights = self.gains(metric.cutoff), np.full(len(clicked), 1.0 - link.signed)
            best = (
                _discounts(clicked * self._stretch[self._starts], metric.cutoff)
                if link.kind == "binary"
                else self._best(metric)
            )
        return np.divide(value, best, out=np.zeros(len(best)), where=best > 0), weights * (best > 0)

    def _total(self, values: np.ndarray) -> np.ndarray:
        """Sums the values within each group."""
        return np.add.reduceat(values, self._starts)

    def _before(self, values: np.ndarray) -> np.ndarray:
        """For each score, sums the values at the higher scores of the same group."""
        running = np.cumsum(values) - values
        sizes = np.diff(self._starts, append=len(values))
        return running - np.repeat(running[self._starts], sizes)

    @cached_property
    def _above(self) -> np.ndarray:
        return self._before(self._weight) * self._stretch

    def gains(self, cutoff: int | None) -> np.ndarray:
        """Each group's discounted cumulative gain."""
        ends = self._above + self._weight * self._stretch
        discounts = _discounts(ends, cutoff) - _discounts(self._above, cutoff)
        return self._total(discounts * self._clicked / self._weight)

    @cached_property
    def _ideal(self) -> "GroupOrder":
        return GroupOrder(self._rows, self._rows["label"], self._row_slices)

    def _best(self, metric: Metric) -> np.ndarray:
        """A number is its own gain. A group with a negative one has no NDCG."""
        return self._ideal.gains(metric.cutoff) * (self._lowest >= 0)

    def _reciprocal_ranks(self) -> np.ndarray:
        """The expected 1 / place of each group's first click, if tied rows are drawn at random."""
        has_click = self._clicked > 0
        at = np.flatnonzero(has_click & (self._before(has_click.astype(np.int64)) == 0))
        expected, no_click_yet = np.zeros(len(has_click)), np.ones(len(at))
        for place in range(MOST_TIED_PLACES):
            clicked, tied = (own[at] * self._stretch[at] for own in (self._clicked, self._weight))
            chance = clicked / np.maximum(tied - place, clicked)
            expected[at] += no_click_yet * chance / (self._above[at] + place + 1)
            going_on = (no_click_yet := no_click_yet * (1 - chance)) > 1e-9
            if not len(at := at[going_on]):
                break
            no_click_yet = no_click_yet[going_on]
        return self._total(expected)


def group_means(
    grouped: GroupedRows, metrics: Sequence[Metric], link: Link
) -> dict[tuple[int, int], dict[str, float]]:
    """Each metric that has a value, by (slicing, slice). The rows must have been given `slices`."""
    sums: dict[tuple[int, int, str], np.ndarray] = {}
    for rows in grouped.partitions():
        for slicing, numbers in enumerate(rows["slices"].T):
            ranking = GroupOrder(rows, rows["logit"], numbers)
            for metric in metrics:
                values, weights = ranking.measure(metric, link)
                found = [
                    np.bincount(numbers[ranking.members], w) for w in (values * weights, weights)
                ]
                for number in np.flatnonzero(found[1]).tolist():
                    total = sums.setdefault((slicing, number, metric.name), np.zeros(2))
                    total += found[0][number], found[1][number]
    means: dict[tuple[int, int], dict[str, float]] = {}
    for (slicing, number, name), (total, weight) in sums.items():
        means.setdefault((slicing, number), {})[name] = float(total / weight)
    return means


def _discounts(places: np.ndarray, cutoff: int | None) -> np.ndarray:
    """The sum of 1 / log2(1 + place) up to each of `places`, but not past the cutoff."""
    return np.interp(np.minimum(places, cutoff or np.inf), *_discount_table())


@cache
def _discount_table() -> tuple[np.ndarray, np.ndarray]:
    """Places beyond `EXACT_RANKS` are on a coarser grid, which `_discounts` interpolates."""
    ranks = np.concatenate([np.arange(EXACT_RANKS), np.geomspace(EXACT_RANKS, 1e40, 20_000)])
    middles = (ranks[1:] + ranks[:-1] + 1) / 2
    return ranks, np.concatenate([[0], np.cumsum(np.diff(ranks) / np.log2(1 + middles))])
