"""Computes the counters and histories of all a log's rows, in tasks that Ray spreads out by key.

It takes three rounds. Each batch of rows is first reduced to its distinct queries and events, cut
into ranges of the key's hash. A task for each range then builds those keys' timelines, and answers
every batch's queries. Last, each batch turns its answers into features. A key sends at most one
record for each batch and tick, so a key that has half the rows makes its range no larger than that.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline import progress
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.features import requests
from clickrank.pipeline.features.records import key_bounds
from clickrank.pipeline.features.requests import NONE_SPLIT, Beginnings
from clickrank.pipeline.features.state import CountedState
from clickrank.pipeline.features.trackers import Listed
from clickrank.pipeline.features.tracking import Rows, Tracking

ROWS_A_BATCH = 500_000
ROWS_A_RANGE, MOST_RANGES = 500_000, 512
BYTES_A_ROW = 64
"""About what each tracker shuffles for a row whose key is in no other row of its tick."""
IS_EVENT = "is_event"
"""If a batch has this column, only the rows that it marks are counted."""

Load = Callable[[Any, list[str]], pa.Table]
"""Reads the named columns of a batch."""


class Answered(NamedTuple):
    """All that a batch's rows have seen, from which their features are made some rows at a time."""

    tracking: Tracking
    answers: list[Any]
    asked: list[np.ndarray]

    def table(self, first: int, stop: int) -> pa.Table:
        return self.tracking.table(self.answers, [asked[first:stop] for asked in self.asked])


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
        stored = max(base.described.records) if base else 0
        count = int(np.clip(-(-(rows + stored) // ROWS_A_RANGE), 2, MOST_RANGES))
        cuts = np.array([2**64 * index // count - 2**63 for index in range(1, count)])
        covered = (base.described.horizon, base.described.until) if base and replayed else None
        self._plan = plan = cluster.share(_Plan(tracking, load, cuts, covered))
        began = cluster.share(self._beginnings(count) if tracking.request else NONE_SPLIT)
        mapped = [cluster.submit(_map, plan, batch, began, results=count + 1) for batch in batches]
        self._asked = [results[-1] for results in mapped]
        earlier = zip(*(_cut(t, cuts) for t in base.timelines), strict=True) if base else None
        self._reduced = [
            cluster.submit(
                _reduce,
                plan,
                next(earlier) if earlier else None,
                horizon,
                *(results[index] for results in mapped),
                results=len(batches) + self._trackers,
            )
            for index in range(count)
        ]

    def _beginnings(self, count: int) -> Beginnings:
        submit, plan = self._cluster.submit, self._plan
        pieces = [submit(_extents, plan, batch, results=count) for batch in self._batches]
        found = self._cluster.map(_split_requests, ((plan, *p) for p in zip(*pieces, strict=True)))
        return Beginnings(*map(np.concatenate, zip(*found, strict=True)))

    def results(self, finish: Callable[[Any, Answered], Any], title: str) -> Iterator[Any]:
        """Calls `finish` in a task with each batch and its answers, and yields what it returns."""

        def calls() -> Iterator[tuple[Any, ...]]:
            for index, batch in enumerate(self._batches):
                answers = [results[index] for results in self._reduced]
                yield self._plan, finish, batch, self._asked[index], *answers
                for results in (*self._reduced, self._asked):
                    results[index] = None  # lets the memory go

        with progress.bar(title, len(self._batches)) as update:
            for done, result in enumerate(self._cluster.map(_finish, calls()), 1):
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


def _finish(
    plan: _Plan,
    finish: Callable[[Any, Answered], Any],
    batch: Any,
    asked: dict[tuple[str, ...], np.ndarray],
    *ranges: list[Any],
) -> Any:
    answers = [_joined(pieces) for pieces in zip(*ranges, strict=True)]
    places = [asked[tracker.keys] for tracker in plan.tracking.trackers]
    return finish(batch, Answered(plan.tracking, answers, places))


def _joined(pieces: Sequence[Any]) -> Any:
    if not isinstance(pieces[0], Listed):
        return np.concatenate(pieces)
    bounds = pairwise(np.cumsum([0, *(len(piece.values) for piece in pieces)]))
    ranges = [p.ranges + np.array([first, 0]) for p, (first, _) in zip(pieces, bounds, strict=True)]
    return Listed(np.concatenate([piece.values for piece in pieces]), np.concatenate(ranges))
