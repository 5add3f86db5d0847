"""Measures the differences between two models on the same rows, with standard errors.

Rows that share a user or a request are not independent of each other. So all of a user's rows count
as one draw, or without users all of a request's, and only otherwise is each row a draw.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from clickrank.models.links import Link
from clickrank.pipeline.config.metrics import Group, Metric
from clickrank.pipeline.encoding.ids import MISSING
from clickrank.pipeline.evaluation.breakdown import Key, each_slice, new_totals
from clickrank.pipeline.evaluation.groups import GroupedRows, GroupOrder
from clickrank.pipeline.evaluation.influence import influence
from clickrank.pipeline.evaluation.totals import ScoredRows, Totals

DRAW_BUCKETS = 4096
"""Draws are hashed into this many buckets, which bounds memory and keeps them independent."""
FEWEST_DRAWS = 10
"""With fewer draws than this, the standard error is infinite, so neither model can win."""
ROUNDING = 1e-7
"""A difference this small comes of float32 scores, however steady it is."""


class PairedRows(NamedTuple):
    """A batch of rows as each of the two models scored them."""

    first: ScoredRows
    second: ScoredRows
    slices: np.ndarray
    groups: dict[Group, np.ndarray]

    @property
    def draws(self) -> np.ndarray:
        """Each row's user, or else its request, or else MISSING."""
        users, requests = (self.groups.get(key, MISSING) for key in ("user", "request"))
        return np.broadcast_to(np.where(users == MISSING, requests, users), len(self.slices))


class Difference(NamedTuple):
    """One metric of the two models, and the standard error of the change between them."""

    metric: Metric
    first: float
    second: float
    error: float

    @property
    def change(self) -> float:
        """For predicted over observed, this is the change in its distance from 1."""
        if self.metric.facts.higher_is_better:
            return self.second - self.first
        return self.metric.cost(self.second) - self.metric.cost(self.first)

    def interval(self, level: float) -> tuple[float, float]:
        margin = NormalDist().inv_cdf((1 + level) / 2) * self.error
        return self.change - margin, self.change + margin

    def winner(self, level: float, margin: float = 0) -> int:
        """1 if the second model is clearly better, -1 if the first is, and else 0."""
        (low, high), margin = self.interval(level), max(margin, ROUNDING)
        return ((low > margin) - (high < -margin)) * (
            1 if self.metric.facts.higher_is_better else -1
        )


class Paired(NamedTuple):
    """The comparison of two models on one slice. A metric that is undefined there is left out."""

    rows: int
    differences: dict[str, Difference]


def shared_level(level: float, tests: int) -> float:
    """Bonferroni's correction: each test's level, so that all of them together keep `level`."""
    return 1 - (1 - level) / max(tests, 1)


def compare_rows(
    stream: Callable[[], Iterator[PairedRows]],
    links: tuple[Link, Link],
    metrics: Sequence[Metric],
    rows: int,
) -> dict[Key, Paired]:
    """Compares the models on each slice, keyed by (slicing, slice). The key (0, 0) is all rows.

    `stream` is called twice, because a row's pull on a metric depends on all the rows.
    """
    totals: dict[Key, list[Totals]] = {(0, 0): [new_totals(link, (0, 0)) for link in links]}
    grouped = {metric.facts.within: GroupedRows(rows) for metric in metrics if metric.facts.within}
    for batch in stream():
        for key, at in each_slice(batch.slices, batch.first.known):
            pair = totals.setdefault(key, [new_totals(link, key) for link in links])
            for total, scored in zip(pair, batch[:2], strict=True):
                total.add(scored.take(at))
        for within, spilled in grouped.items():
            others = {"second": batch.second.logits, "slices": batch.slices, "draw": batch.draws}
            spilled.add(batch.groups[within], batch.first, **others)
    found = _by_row(stream, totals, [metric for metric in metrics if not metric.facts.within])
    for within, spilled in grouped.items():
        own = [metric for metric in metrics if metric.facts.within == within]
        for key, difference in _by_group(spilled, own, links[0]):
            found[key].differences[difference.metric.name] = difference
    return found


def _error(squares: float, draws: float) -> float:
    return float(np.sqrt(squares * draws / (draws - 1))) if draws >= FEWEST_DRAWS else np.inf


def _by_row(
    stream: Callable[[], Iterator[PairedRows]],
    totals: dict[Key, list[Totals]],
    metrics: list[Metric],
) -> dict[Key, Paired]:
    figures = {key: [total.metrics() for total in pair] for key, pair in sorted(totals.items())}
    pulls = {
        key: {
            metric: [
                influence(total, found, metric.name)
                for total, found in zip(totals[key], figures[key], strict=True)
            ]
            for metric in metrics
            if all(found[metric.name] is not None for found in figures[key])
        }
        for key in figures
    }
    # Each slice has a sum for each metric, and then the number of rows. For rows that are draws by
    # themselves it sums the squared pulls, and for the others the pulls in each bucket of draws.
    alone = {key: np.zeros(len(pulls[key]) + 1) for key in figures}
    together = {key: np.zeros((len(pulls[key]) + 1, DRAW_BUCKETS)) for key in figures}
    for batch in stream():
        for key, at in each_slice(batch.slices, batch.first.known):
            first, second, draws = batch.first.take(at), batch.second.take(at), batch.draws[at]
            changes = [
                (new(second) - old(first)) * first.weights for old, new in pulls[key].values()
            ]
            terms, known = np.vstack([*changes, np.ones(len(at))]), draws != MISSING
            alone[key] += np.square(terms[:, ~known]).sum(axis=1)
            buckets = draws[known] % DRAW_BUCKETS
            together[key] += [np.bincount(buckets, term[known], DRAW_BUCKETS) for term in terms]
    found = {}
    for key, (old, new) in figures.items():
        count = alone[key][-1] + np.count_nonzero(together[key][-1])
        squares = alone[key] + np.square(together[key]).sum(axis=1)
        differences = {
            metric.name: Difference(metric, old[metric.name], new[metric.name], _error(own, count))
            for metric, own in zip(pulls[key], squares, strict=False)
        }
        found[key] = Paired(old["rows"], differences)
    return found


def _by_group(
    grouped: GroupedRows, metrics: list[Metric], link: Link
) -> Iterator[tuple[Key, Difference]]:
    """Pairs the two models' values in each group, such as their AUCs within one request."""
    sums: dict[tuple[Key, Metric], np.ndarray] = defaultdict(lambda: np.zeros((3, DRAW_BUCKETS)))
    for rows in grouped.partitions():
        for slicing, numbers in enumerate(rows["slices"].T):
            first, second = (GroupOrder(rows, rows[name], numbers) for name in ("logit", "second"))
            buckets = rows["draw"][first.members] % DRAW_BUCKETS
            for metric in metrics:
                (old, weights), (new, _) = (side.measure(metric, link) for side in (first, second))
                terms = np.array([weights, old * weights, new * weights])
                for (_, number), at in each_slice(numbers[first.members, None], weights > 0):
                    by_bucket = [np.bincount(buckets[at], term[at], DRAW_BUCKETS) for term in terms]
                    sums[(slicing, number), metric] += by_bucket
    for (key, metric), (weights, old, new) in sums.items():
        before, after = old.sum() / weights.sum(), new.sum() / weights.sum()
        squares = np.square((new - old - (after - before) * weights) / weights.sum()).sum()
        error = _error(squares, int(np.count_nonzero(weights)))
        yield key, Difference(metric, float(before), float(after), error)
