"""Computes the counters and histories of all a log's rows, in tasks that Ray spreads out by key.

It takes three rounds. Each batch of rows is first reduced to its distinct queries and events, cut
into ranges of the key's hash. A task for each range then builds those keys' timelines, and answers
every batch's queries. Last, each batch turns its answers into features. A key sends at most one
record for each batch and tick, so a key that has half the rows makes its range no larger than that.
Where requests matter, two more rounds before and after these are spread out by request.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline import progress
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.encoding import ids
from clickrank.pipeline.features import requests
from clickrank.pipeline.features.histories import Listed
from clickrank.pipeline.features.records import key_bounds, stable_order
from clickrank.pipeline.features.requests import NONE_SPLIT, Beginnings
from clickrank.pipeline.features.state import CountedState
from clickrank.pipeline.features.tracking import Rows, Tracking

ROWS_A_BATCH = 500_000
ROWS_A_RANGE, MOST_RANGES = 500_000, 512
WORK_A_ROW = 24
"""One tracker's work on a row takes about as long as preparing this many bytes of text."""
IS_EVENT, IS_RANKED = "is_event", "is_ranked"
"""If a batch has these columns, only the rows that they mark are counted, and are ranked."""

Load = Callable[[Any, list[str]], pa.Table]
"""Reads the named columns of a batch."""


class Answered(NamedTuple):
    """All that a batch's rows have seen, from which their features are made some rows at a time."""

    tracking: Tracking
    answers: list[Any]
    asked: list[np.ndarray]
    ranks: np.ndarray | None = None

    def table(self, first: int, stop: int) -> pa.Table:
        table = self.tracking.table(self.answers, [asked[first:stop] for asked in self.asked])
        if self.ranks is None:
            return table
        return self.tracking.with_ranks(table, self.ranks[:, first:stop])


class _Plan(NamedTuple):
    tracking: Tracking
    load: Load
    cuts: np.ndarray
    """The first key of each range but the first."""
    covered: tuple[int, int] | None
    """The horizon and the latest time of a state that may already have counted the same rows."""


class Backfill:
    """One pass over a log. `batches` are anything that `load` can read and a task can be sent.

    Counting goes on from `base`, if there is one. With `replayed`, the log may be the very one that
    `base` came from, so its rows up to the end of `base` are not counted again. Those from before
    the horizon, of which `base` no longer knows the past, are counted among themselves. With
    `horizon`, a tick, the pass also leaves a `state`.
    """

    def __init__(
        self,
        tracking: Tracking,
        batches: Sequence[Any],
        load: Load,
        rows: int,
        cluster: Cluster,
        base: CountedState | None = None,
        replayed: bool = False,
        horizon: int | None = None,
    ) -> None:
        self._batches, self._cluster, self._trackers = batches, cluster, len(tracking.trackers)
        self._ranked = bool(tracking.ranked)
        stored = max(base.described.records) if base else 0
        count = int(np.clip(-(-(rows + stored) // ROWS_A_RANGE), 2, MOST_RANGES))
        cuts = np.array([2**64 * index // count - 2**63 for index in range(1, count)])
        covered = (base.described.horizon, base.described.until) if base and replayed else None
        self._plan = plan = cluster.share(_Plan(tracking, load, cuts, covered))
        began = cluster.share(self._beginnings(count) if tracking.request else NONE_SPLIT)
        mapped = [cluster.submit(_map, plan, batch, began, results=count + 1) for batch in batches]
        self._asked = [results.pop() for results in mapped]
        earlier = zip(*(_cut(t, cuts) for t in base.timelines), strict=True) if base else None
        calls = (
            (plan, next(earlier) if earlier else None, horizon, *(m.pop(0) for m in mapped))
            for _ in range(count)
        )
        self._reduced = list(cluster.rounds(_reduce, calls, len(batches) + self._trackers))

    def _beginnings(self, count: int) -> Beginnings:
        submit, plan = self._cluster.submit, self._plan
        pieces = [submit(_extents, plan, batch, results=count) for batch in self._batches]
        found = self._cluster.map(_split_requests, ((plan, *p) for p in zip(*pieces, strict=True)))
        return Beginnings(*map(np.concatenate, zip(*found, strict=True)))

    def _answers(self, index: int) -> tuple[Any, ...]:
        """The arguments from which a task makes a batch's `Answered`."""
        answers = (results[index] for results in self._reduced)
        return self._plan, self._batches[index], self._asked[index], *answers

    def _ranks(self) -> list[list[Any]]:
        """For each range of requests, each batch's ranks."""
        rounds, count = self._cluster.rounds, len(self._batches)
        pieces = rounds(_to_rank, map(self._answers, range(count)), len(self._reduced))
        return list(rounds(_rank, zip(*pieces, strict=True), count + 1))

    def results(self, finish: Callable[[Any, Answered], Any], title: str) -> Iterator[Any]:
        """Calls `finish` in a task with each batch and its answers, and yields what it returns."""

        ranks = self._ranks() if self._ranked else []

        def calls() -> Iterator[tuple[Any, ...]]:
            for index in range(len(self._batches)):
                yield finish, *self._answers(index), *(results[index] for results in ranks)
                for results in (*self._reduced, *ranks, self._asked):
                    results[index] = None  # lets the memory go

        with progress.bar(title, len(self._batches)) as update:
            for done, result in enumerate(
                map(self._cluster.get, self._cluster.rounds(_finish, calls(), 1)), 1
            ):
                update(done)
                yield result

    def state(self, tracker: int) -> Iterator[np.ndarray]:
        """Yields a tracker's timeline from the horizon on, one range of keys at a time."""
        return (self._cluster.get(r[len(self._batches) + tracker]) for r in self._reduced)


def _cut(records: np.ndarray, cuts: np.ndarray) -> list[np.ndarray]:
    return np.split(records, key_bounds(records, cuts))


def _extents(plan: _Plan, batch: Any) -> list[np.ndarray]:
    columns = plan.tracking.request_columns
    return _cut(requests.extents(plan.load(batch, ["time", *columns]), columns), plan.cuts)


def _split_requests(plan: _Plan, *pieces: np.ndarray) -> Beginnings:
    return requests.beginnings(requests.merged(np.concatenate(pieces)), plan.tracking.refresh)


def _map(plan: _Plan, batch: Any, began: Beginnings) -> list[Any]:
    """Returns each range's queries and events by tracker, and last each row's query."""
    tracking = plan.tracking
    table = plan.load(batch, tracking.columns)
    times, asked_at = table["time"].to_numpy(), began.asked_at(table, tracking.request_columns)
    marked = IS_EVENT in table.column_names
    counts, apart = table[IS_EVENT].to_numpy() if marked else np.ones(len(table), bool), None
    if plan.covered:
        horizon, until = plan.covered
        apart = (times if asked_at is None else asked_at) // tracking.refresh < horizon
        counts = counts & (apart | (times > until))
    rows = Rows(table, tracking.refresh, asked_at, apart)
    queries = {t.keys: _cut(rows.queries(t).pairs, plan.cuts) for t in tracking.trackers}
    events = [_cut(rows.events(tracker, counts), plan.cuts) for tracker in tracking.trackers]
    by_range = [
        ({keys: cut[index] for keys, cut in queries.items()}, [cut[index] for cut in events])
        for index in range(len(plan.cuts) + 1)
    ]
    return [*by_range, {tracker.keys: rows.asked(tracker) for tracker in tracking.trackers}]


def _reduce(
    plan: _Plan, base: Sequence[np.ndarray] | None, horizon: int | None, *batches: Any
) -> list[Any]:
    """Returns each batch's answers by tracker, and then each tracker's state."""
    answers: list[list[Any]] = [[] for _ in batches]
    states = []
    for place, tracker in enumerate(plan.tracking.trackers):
        events = np.concatenate([events[place] for _, events in batches])
        if base is not None:
            events = np.concatenate([tracker.as_events(base[place]), tracker.widened(events)])
        timeline = tracker.timeline(events)
        for found, (queries, _) in zip(answers, batches, strict=True):
            found.append(tracker.read(timeline, queries[tracker.keys]))
        states.append(None if horizon is None else tracker.pruned(timeline, horizon))
    return [*answers, *states]


def _answered(
    plan: _Plan, asked: dict[tuple[str, ...], np.ndarray], ranges: Sequence[Any]
) -> Answered:
    answers = [_joined(pieces) for pieces in zip(*ranges, strict=True)]
    return Answered(plan.tracking, answers, [asked[t.keys] for t in plan.tracking.trackers])


def _to_rank(plan: _Plan, batch: Any, asked: Any, *ranges: Any) -> list[tuple[np.ndarray, ...]]:
    """Returns for each range of requests: its rows' places in the batch, requests and values."""
    columns = plan.tracking.request_columns
    hashes = requests.hashes_of(table := plan.load(batch, columns), columns)
    if IS_RANKED in table.column_names:
        hashes = np.where(table[IS_RANKED].to_numpy(), hashes, ids.MISSING)
    values = plan.tracking.to_rank(_answered(plan, asked, ranges).table(0, len(hashes)))
    order = stable_order(hashes)
    cut = np.split(order, np.searchsorted(hashes[order], plan.cuts))
    return [(rows, hashes[rows], values[:, rows]) for rows in cut]


def _rank(*batches: tuple[np.ndarray, ...]) -> list[Any]:
    """Returns each batch's places and ranks. A last, spare result keeps even one of them a list."""
    places, hashes, values = zip(*batches, strict=True)
    ranks = requests.ranks(np.concatenate(hashes), np.concatenate(values, axis=1))
    cut = np.split(ranks, np.cumsum(list(map(len, places)))[:-1], axis=1)
    return [*zip(places, cut, strict=True), None]


def _finish(
    finish: Callable[[Any, Answered], Any], plan: _Plan, batch: Any, asked: Any, *pieces: Any
) -> Any:
    """`pieces` are the answers by range of keys, and then any ranks by range of requests."""
    count = len(plan.cuts) + 1
    answered = _answered(plan, asked, pieces[:count])
    if pieces[count:]:
        ranks = np.empty((len(plan.tracking.ranked), len(answered.asked[0])), np.float32)
        for rows, values in pieces[count:]:
            ranks[:, rows] = values
        answered = answered._replace(ranks=ranks)
    return finish(batch, answered)


def _joined(pieces: Sequence[Any]) -> Any:
    if not isinstance(pieces[0], Listed):
        return np.concatenate(pieces)
    bounds = pairwise(np.cumsum([0, *(len(piece.values) for piece in pieces)]))
    ranges = [p.ranges + np.array([first, 0]) for p, (first, _) in zip(pieces, bounds, strict=True)]
    return Listed(np.concatenate([piece.values for piece in pieces]), np.concatenate(ranges))
