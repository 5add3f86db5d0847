"""The steps that counters and histories both take, in training and in serving alike.

`events` reduces some rows to records. `timeline` merges
records from any number of sources, in any order, into each key's state after each tick. `read`
looks up the state that a key had before a tick.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from clickrank.pipeline.features.records import (
    KEY,
    LAST,
    Grouped,
    before,
    key_bounds,
)

DAY = 86_400 * 10**6
PERIOD = DAY // 4
"""A busy key's live events are summed over periods of this length. A state's horizon is at the
start of one, so that a bundle can be read up to where any such sum begins."""


@dataclass(frozen=True)
class Tracker(ABC):
    """What counters and histories have in common. Columns are named as they are when prepared."""

    keys: tuple[str, ...]
    """The columns that make up the key. With none, all rows have one key."""
    refresh: int
    """The length of a tick, in microseconds."""

    @property
    @abstractmethod
    def depth(self) -> int:
        """How many of a key's latest records in a timeline make up its state."""

    @property
    @abstractmethod
    def lifetime(self) -> int:
        """The number of ticks after which a record can no longer be seen."""

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns in a timeline's records."""

    @property
    @abstractmethod
    def columns(self) -> tuple[str, ...]:
        """The columns that it reads of an event, beside the key and the time."""

    @abstractmethod
    def events(
        self, table: pa.Table, times: np.ndarray, cells: Grouped, counts: np.ndarray
    ) -> np.ndarray:
        """Records of the rows that `counts` marks, sorted. `cells` groups rows by key and tick."""

    def widened(self, events: np.ndarray) -> np.ndarray:
        """Gives records from `events` the full `width`. A narrow one is quicker to shuffle."""
        return events

    @abstractmethod
    def timeline(self, events: np.ndarray) -> np.ndarray:
        """Each key's states, sorted by key and time. The records need not have been widened."""

    def as_events(self, timeline: np.ndarray) -> np.ndarray:
        """The inverse of `timeline`, so that a stored one can be merged with further events."""
        return timeline

    @abstractmethod
    def read(self, timeline: np.ndarray, queries: np.ndarray) -> Any:
        """What each query's key had seen before the query's tick."""

    @abstractmethod
    def folded(self, events: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """Fewer widened records that read the same from each record's horizon, a tick, on."""

    def latest(self, timeline: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where the records of each query's state begin, and how many they are, however old."""
        stops = before(timeline, queries, self.refresh)
        starts = np.maximum(key_bounds(timeline, queries[:, KEY].copy()), stops - self.depth)
        return starts, stops - starts

    def pruned(self, timeline: np.ndarray, horizon: int | np.ndarray) -> np.ndarray:
        """Drops the records that no query can see from the tick `horizon` on."""
        keys, ticks, depth = timeline[:, KEY], timeline[:, LAST] // self.refresh, self.depth
        kept, replaced = ticks >= horizon - self.lifetime, ticks < horizon
        kept[:-depth] &= ~(replaced[depth:] & (keys[depth:] == keys[:-depth]))
        return timeline[kept]
