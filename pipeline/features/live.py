"""Counters and histories at serving time: a bundle's state, and the events that have come since.

The two are kept apart and merged on reading. A new bundle therefore takes over the time that its
log covers, while later events stay, and no event counts twice.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline import progress, storage
from clickrank.pipeline.encoding import times
from clickrank.pipeline.features import requests
from clickrank.pipeline.features.event_stores import Additions, EventStore, MemoryStore, StoreDown
from clickrank.pipeline.features.records import FIRST, KEY, LAST, TICK, spans
from clickrank.pipeline.features.state import CountedState
from clickrank.pipeline.features.trackers import DAY, Tracker
from clickrank.pipeline.features.tracking import Rows

MINUTE = 60 * 10**6
RECENT_TICKS = 8
"""A key's latest ticks are never folded, nor its last minute, so a row may lag by that much."""
RECORDS_BETWEEN_FOLDS = 32
KEPT_FOR_ROLLBACK = 2 * DAY
"""Events stay in the store for this long after a bundle has counted them."""
KEPT_DAYS = (1, 14)
"""A key leaves the store once it is forgotten, but within these days of its last event."""
STALE = 2 * DAY
NO_ID = 0
NEVER = 2**62


class Observed(NamedTuple):
    """What became of some logged rows. With `data.explode`, each candidate is a row."""

    counted: int
    repeated: int
    """The rows that an earlier call had brought."""
    too_old: int
    """The rows from before the end of the bundle's log, which the bundle has counted."""


class LiveState:
    """Reads and updates one bundle's counters and histories. Any number of threads may use it."""

    def __init__(self, base: CountedState, store: EventStore, meaning: Any = None) -> None:
        """`meaning` is whatever else says what is counted, such as the labels' definitions."""
        self._base, self.store, self._warned = base, store, set[str]()
        self._tracking, self._until = base.described.tracking, base.described.until
        # Models that count alike share their keys, and that is how a new bundle finds them.
        digest = storage.digest([asdict(tracker) for tracker in self._tracking.trackers], meaning)
        self._prefix = f"clickrank:{digest}:".encode()

    @property
    def query_columns(self) -> list[str]:
        """The prepared columns that `features` reads."""
        return self._tracking.query_columns

    def _names(self, place: int, keys: np.ndarray) -> list[bytes]:
        prefix = self._prefix + b"%d:" % place
        return [prefix + key for key in keys.astype("<i8").view("V8").tolist()]

    def features(self, table: pa.Table, one_request: bool = False) -> pa.Table:
        """The counters and histories of encoded rows. It asks the store once."""
        tracking, asked_at = self._tracking, None
        if (columns := tracking.request_columns) and not one_request:
            began = requests.beginnings(requests.extents(table, columns), tracking.refresh)
            asked_at = began.asked_at(table, columns)
        rows = Rows(table, tracking.refresh, asked_at)
        queries = [rows.queries(tracker).pairs for tracker in tracking.trackers]
        keys = [np.unique(asked[:, KEY], return_inverse=True) for asked in queries]
        names = [n for place, (own, _) in enumerate(keys) for n in self._names(place, own)]
        try:
            stored = self.store.read(names)
        except StoreDown:
            stored = [None] * len(names)
        self._warn(rows.times, any(stored))
        answers, ends = [], np.cumsum([0, *(len(own) for own, _ in keys)])
        for place, (first, stop) in enumerate(pairwise(ends.tolist())):
            answers.append(self._read(place, queries[place], keys[place][1], stored[first:stop]))
        counted = tracking.table(answers, list(map(rows.asked, tracking.trackers)), shared=True)
        if not tracking.ranked:
            return counted
        hashes = np.zeros(len(table), int) if one_request else requests.hashes_of(table, columns)
        return tracking.with_ranks(counted, requests.ranks(hashes, tracking.to_rank(counted)))

    def _warn(self, moments: np.ndarray, has_events: bool) -> None:
        """Says, once each, if rows are too early or too late for the state to know their time."""
        since = self._base.described.since
        if moments.min() < since and "early" not in self._warned:
            self._warned.add("early")
            progress.say(
                f"Warning: a row is from before {times.shown(since)}. The bundle does not keep the "
                "state of that time, so the row sees too few events. `clickrank predict` can "
                "replay such a log."
            )
        if moments.max() > self._until + STALE and not has_events and "late" not in self._warned:
            self._warned.add("late")
            progress.say(
                f"Warning: the counters and histories end at {times.shown(self._until)}, and decay "
                "from there. Send later rows to /events or `observe` to keep them fresh."
            )

    def _read(
        self, place: int, queries: np.ndarray, key_of: np.ndarray, stored: list[bytes | None]
    ) -> Any:
        """`stored` has each distinct key's live records, and `key_of` each query's key."""
        tracker, base = self._tracking.trackers[place], self._base.timelines[place]
        if not any(stored):
            return tracker.read(base, queries)
        live, owners = _parsed(tracker, stored)
        # A record that spans the end of the bundle's log cannot be cut there. It is used whole, and
        # the bundle is read only up to the tick in which that record begins.
        handover, later = np.full(len(stored), NEVER), live[:, LAST] > self._until
        spanning = later & (live[:, FIRST] <= self._until)
        np.minimum.at(handover, owners[spanning], live[spanning, FIRST] // tracker.refresh)
        used = later | (live[:, LAST] // tracker.refresh >= handover[owners])
        counts = np.bincount(owners[used], minlength=len(stored))
        limited = np.column_stack([queries[:, KEY], np.minimum(queries[:, TICK], handover[key_of])])
        # Each query gets its own copy of what it may see, with its number in place of the key.
        sources = [
            (base, *tracker.latest(base, limited)),
            (live[used], (np.cumsum(counts) - counts)[key_of], counts[key_of]),
        ]
        numbers = np.arange(len(queries))
        events = np.concatenate([records[spans(at, lengths)] for records, at, lengths in sources])
        events[:, KEY] = np.concatenate([numbers.repeat(lengths) for _, _, lengths in sources])
        return tracker.read(tracker.timeline(events), np.column_stack([numbers, queries[:, TICK]]))

    def observe(self, table: pa.Table, ids: np.ndarray) -> Observed:
        """Counts encoded rows. An id from an earlier call marks a repeat, unless it is `NO_ID`."""
        rows = Rows(table, self._tracking.refresh)
        counts = new = rows.times > self._until
        while counts.any():
            additions = [
                self._additions(p, rows, counts) for p in range(len(self._tracking.trackers))
            ]
            known = counts & (ids != NO_ID)
            repeats, grown = self.store.append(
                additions, self._by_minute(ids[known], rows.times[known])
            )
            if not repeats:
                with suppress(StoreDown):  # the events are stored, and a later call will fold them
                    self._fold(grown)
                break
            counts = counts & ~np.isin(ids, np.frombuffer(b"".join(repeats), "<i8"))
        return Observed(int(counts.sum()), int((new & ~counts).sum()), int((~new).sum()))

    def _additions(self, place: int, rows: Rows, counts: np.ndarray) -> Additions:
        tracker = self._tracking.trackers[place]
        keys, values = _by_key(tracker.widened(rows.events(tracker, counts)))
        days = np.clip(tracker.lifetime * tracker.refresh / DAY, *KEPT_DAYS)
        step = max(RECORDS_BETWEEN_FOLDS, tracker.depth) * tracker.width * 8
        return Additions(self._names(place, keys), values, int(days * 86_400), step)

    def _by_minute(self, ids: np.ndarray, moments: np.ndarray) -> dict[bytes, list[bytes]]:
        """Ids are kept in a set for each minute, so that they expire together."""
        found = defaultdict(list)
        listed = ids.astype("<i8").view("V8").tolist()
        for minute, own in zip((moments // MINUTE).tolist(), listed, strict=True):
            found[minute].append(own)
        return {self._prefix + b"seen:%d" % minute: own for minute, own in found.items()}

    def _fold(self, grown: dict[bytes, bytes]) -> None:
        """Shortens the strings of busy keys, which bounds the bytes that a request reads."""
        changes: dict[bytes, tuple[bytes, bytes]] = {}
        for place, tracker in enumerate(self._tracking.trackers):
            if not (names := [n for n in grown if n.startswith(self._prefix + b"%d:" % place)]):
                continue
            records, owners = _parsed(tracker, [grown[name] for name in names])
            latest = np.full(len(names), -NEVER)
            np.maximum.at(latest, owners, records[:, LAST])
            recent = max(RECENT_TICKS, MINUTE // tracker.refresh)
            # An event that is dated in the future must not make the present look old.
            horizons = np.minimum(latest, times.now()) // tracker.refresh - recent
            kept = records[:, LAST] > self._until - KEPT_FOR_ROLLBACK
            keys, values = _by_key(tracker.folded(records[kept], horizons[owners[kept]]))
            folded = dict(zip(self._names(place, keys), values, strict=True))
            changes |= {name: (grown[name], folded.get(name, b"")) for name in names}
        if changes:
            self.store.replace(changes)


def rehearse(base: CountedState) -> pa.Table:
    """Counts and reads made-up events in a store of its own, to compile the loops beforehand.

    It gives the features that it read, which are of several rows.
    """
    tracking, live = base.described.tracking, LiveState(base, MemoryStore())
    numbers = np.arange(1, 2 * RECORDS_BETWEEN_FOLDS)
    moments = base.described.until + numbers * tracking.refresh
    table = pa.table(dict.fromkeys(tracking.columns, numbers % 2) | {"time": moments})
    live.observe(table, numbers)
    return live.features(table)


def _parsed(tracker: Tracker, stored: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The records in some keys' strings, and for each record the place of its string."""
    records = np.frombuffer(b"".join(filter(None, stored)), "<i8").reshape(-1, tracker.width)
    sizes = np.array([len(value) if value else 0 for value in stored])
    return records, np.arange(len(stored)).repeat(sizes // (8 * tracker.width))


def _by_key(records: np.ndarray) -> tuple[np.ndarray, list[bytes]]:
    """The distinct keys of sorted records, and each one's records as a string."""
    keys, firsts = np.unique(records[:, KEY], return_index=True)
    whole, size = records.astype("<i8").tobytes(), 8 * records.shape[1]
    return keys, [whole[a:b] for a, b in pairwise([*(firsts * size).tolist(), len(whole)])]
