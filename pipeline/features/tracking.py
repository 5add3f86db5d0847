"""A model's counters and histories as a whole: from rows to queries and events, and to features."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from clickrank.pipeline.config import Config
from clickrank.pipeline.config.features import FeatureSettings, SparseFeature
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.config.tracked import CounterSettings, HistorySettings, microseconds
from clickrank.pipeline.encoding import ids
from clickrank.pipeline.encoding.columns import (
    Column,
    columns_of_labels,
    counted_columns,
    key_columns,
    outcome_column,
)
from clickrank.pipeline.encoding.hashing import GOLDEN
from clickrank.pipeline.features.counters import ONE_A_ROW, CounterTracker
from clickrank.pipeline.features.histories import HistoryTracker
from clickrank.pipeline.features.records import Grouped, grouped, stable_order
from clickrank.pipeline.features.trackers import Tracker
from clickrank.pipeline.jit import jit
from clickrank.pipeline.preprocessing.split import side_by_side

TINY = np.float32(1e-20)


class Rows:
    """Some encoded rows, grouped by key and tick for each tracker as it is needed.

    A row is both a query, which is asked in the tick of `asked_at`, and an event at its own time.
    Rows that are marked `apart` are given other keys, so that they see only each other.
    """

    def __init__(
        self,
        table: pa.Table,
        refresh: int,
        asked_at: np.ndarray | None = None,
        apart: np.ndarray | None = None,
    ) -> None:
        self.table, self.times, self._apart = table, table["time"].to_numpy(), apart
        self._ticks = {False: self.times // refresh}
        if asked_at is not None and ((asked := asked_at // refresh) != self._ticks[False]).any():
            self._ticks[True] = asked
        self._orders = {late: stable_order(ticks) for late, ticks in self._ticks.items()}
        self._groups: dict[tuple[tuple[str, ...], bool], Grouped] = {}
        self._keys: dict[tuple[str, ...], np.ndarray] = {}

    def keys(self, tracker: Tracker) -> np.ndarray:
        if tracker.keys not in self._keys:
            columns = [self.table[name].to_numpy() for name in tracker.keys]
            keys = ids.group_hashes(columns) if columns else np.zeros(len(self.table), np.int64)
            if self._apart is not None:
                moved = self._apart & (keys != ids.MISSING)
                keys = np.where(moved, keys ^ GOLDEN.view(np.int64), keys)
            self._keys[tracker.keys] = keys
        return self._keys[tracker.keys]

    def _grouped(self, tracker: Tracker, asking: bool) -> Grouped:
        if (which := (tracker.keys, asking and True in self._ticks)) not in self._groups:
            ticks, order = self._ticks[which[1]], self._orders[which[1]]
            self._groups[which] = grouped(self.keys(tracker), ticks, order)
        return self._groups[which]

    def queries(self, tracker: Tracker) -> Grouped:
        return self._grouped(tracker, asking=True)

    def asked(self, tracker: Tracker) -> np.ndarray:
        """Each row's place among the queries, or -1 if it has no key."""
        return np.where(self.keys(tracker) == ids.MISSING, -1, self.queries(tracker).places)

    def events(self, tracker: Tracker, counts: np.ndarray) -> np.ndarray:
        """The records of the rows that `counts` marks, unless they have no key."""
        counts = counts & (self.keys(tracker) != ids.MISSING)
        return tracker.events(self.table, self.times, self._grouped(tracker, False), counts)


class Tracking(BaseModel):
    """All that decides a row's counters and histories, beside the events themselves.

    It is stored with their state, so a bundle counts live events just as the log's were counted.
    """

    features: FeatureSettings
    labels: list[Label]
    request: list[str]
    """The columns that identify a request. All its rows ask in the tick of its earliest one."""

    @classmethod
    def of(cls, config: Config, request: list[str]) -> Self | None:
        """Keeps only the settings that bear on the state, so that runs can share one."""
        features = config.features
        if not features.keys:
            return None
        histories = [h.model_copy(update={"pooling": "mean"}) for h in features.histories if h.by]
        named = {*features.keys, *(history.of for history in histories)}
        own = FeatureSettings(
            sparse=[
                SparseFeature.model_validate(f.model_dump(include={"name", "column"}))
                for f in features.sparse
                if f.name in named
            ],
            refresh=features.refresh,
            counters=[c.model_copy(update={"transform": None}) for c in features.counters],
            histories=histories,
        )
        labels = [label.model_copy(update={"weight": 1.0}) for label in config.data.all_labels]
        return cls(features=own, labels=labels, request=request)

    @cached_property
    def refresh(self) -> int:
        return microseconds(self.features.refresh)

    @cached_property
    def trackers(self) -> list[Tracker]:
        """One for each counter, then one for each history, and then one that counts all rows."""
        counters = list(map(self._counter, self.features.counters))
        trackers: list[Tracker] = [*counters, *map(self._history, self.features.histories)]
        if counters:
            half_lives = tuple(sorted({life for c in counters for life in c.half_lives}))
            summed = tuple(dict.fromkeys(name for c in counters for name in c.summed))
            trackers.append(CounterTracker((), self.refresh, half_lives, summed, self._binary))
        return trackers

    @property
    def _binary(self) -> tuple[str, ...]:
        return tuple(c.name for c in columns_of_labels(self.labels) if c.kind == "label")

    def _keys(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(column.name for column in key_columns(self.features, names))

    def _counter(self, counter: CounterSettings) -> CounterTracker:
        """It sums the impressions, then each label, and last any expected clicks."""
        summed = ["out_of" if self.labels[0].out_of else ONE_A_ROW]
        summed += [outcome_column(name, self.labels).name for name in counter.labels or ()]
        summed += [Column(kind="chance", source=counter.expected).name] if counter.expected else []
        half_lives = tuple(map(microseconds, counter.half_lives))
        return CounterTracker(
            self._keys(counter.by), self.refresh, half_lives, tuple(summed), self._binary
        )

    def _history(self, history: HistorySettings) -> HistoryTracker:
        return HistoryTracker(
            keys=self._keys(history.by or ()),
            refresh=self.refresh,
            value=self._keys([history.of])[0],
            when=outcome_column(history.when, self.labels).name if history.when else None,
            length=history.length,
            max_age=microseconds(history.max_age),
        )

    @cached_property
    def request_columns(self) -> list[str]:
        return [Column(kind="id", source=name).name for name in self.request]

    @cached_property
    def query_columns(self) -> list[str]:
        """The prepared columns that decide what a row sees."""
        keys = [name for tracker in self.trackers for name in tracker.keys]
        return list(dict.fromkeys(["time", *self.request_columns, *keys]))

    @cached_property
    def columns(self) -> list[str]:
        """The prepared columns that are read of a row that is both a query and an event."""
        names = [name for t in self.trackers for name in t.columns]
        return list(dict.fromkeys(self.query_columns + names))

    @cached_property
    def _names(self) -> dict[str, str]:
        """The prepared column of each feature that it gives."""
        return {column.source: column.name for column in counted_columns(self.features)}

    def table(
        self, answers: Sequence[Any], asked: Sequence[np.ndarray], shared: bool = False
    ) -> pa.Table:
        """The features of some rows, from what each tracker read and each row's place in that."""
        columns: dict[str, Any] = {}
        counters, histories = self.features.counters, self.features.histories
        overall = _by_value(answers[-1], asked[-1]) if counters else np.empty(0)
        for place, counter in enumerate(counters):
            seen = _by_value(answers[place], asked[place])
            for name, values in self._numbers(counter, self.trackers[place], seen, overall):
                columns.setdefault(self._names[name], values)
        for place, history in enumerate(histories, len(counters)):
            columns[self._names[history.output]] = answers[place].lists(asked[place], shared)
        return pa.table(columns)

    @cached_property
    def ranked(self) -> dict[str, str]:
        """Maps the prepared column of each rank within a request to that of what is ranked."""
        pairs = (pair for counter in self.features.counters for pair in counter.ranks.items())
        return {self._names[rank]: self._names[number] for rank, number in pairs}

    def to_rank(self, table: pa.Table) -> np.ndarray:
        """[number, row]: the values to rank, from what `table` gave."""
        return np.array([table[name].to_numpy() for name in self.ranked.values()])

    def with_ranks(self, table: pa.Table, ranks: np.ndarray) -> pa.Table:
        return side_by_side(table, pa.table(dict(zip(self.ranked, ranks, strict=True))))

    def _numbers(
        self, counter: CounterSettings, tracker: Any, seen: np.ndarray, overall: np.ndarray
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Shares and rates are relative to all rows of the same time. A usual or unknown rate is 0.

        That takes out the time of day, and any lasting change in traffic or in the click rate.
        """
        everyone: Any = self.trackers[-1]
        kinds, prior = {x.name: x.kind for x in self.labels}, np.float32(counter.smoothing)
        by_life = seen[:-1].reshape(len(tracker.half_lives), len(tracker.summed), -1)
        for life, micros, sums in zip(counter.half_lives, tracker.half_lives, by_life, strict=True):
            first = everyone.half_lives.index(micros) * len(everyone.summed)
            totals = [overall[first + everyone.summed.index(name)] for name in tracker.summed]
            chances = -1 if counter.expected else 0
            share = sums[chances].clip(0) / totals[chances].clip(TINY)
            yield counter.output("shown", life), sums[0]
            yield counter.output("shown_share", life), np.log((sums[0] + 1) / (totals[0] + 1))
            for place, label in enumerate(counter.labels or (), 1):
                expected = share * totals[place]
                if kinds[label] == "binary":
                    rate = np.log((sums[place] + prior) / (expected + prior))
                else:
                    rate = (sums[place] - expected) / (sums[0] + prior)
                yield counter.output(label, life), sums[place]
                yield counter.output(f"{label}_rate", life), rate
        yield counter.age, seen[-1]


def _by_value(seen: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """From [query, value] to [value, row]. A row with no key has every value missing."""
    _spread(asked, seen, values := np.empty((seen.shape[1], len(asked)), np.float32))
    return values


@jit
def _spread(asked: np.ndarray, seen: np.ndarray, values: np.ndarray) -> None:
    for row in range(len(asked)):
        for value in range(len(values)):
            values[value, row] = seen[asked[row], value] if asked[row] >= 0 else np.nan
