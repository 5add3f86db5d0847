"""The state that a log leaves its counters and histories in, as a bundle or a later day gets it."""

from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from clickrank.pipeline import large_files, storage
from clickrank.pipeline.features.tracking import Tracking

STATE = "state.bin"
EARLIEST = -(2**62)


class StateIndex(BaseModel):
    """Describes `state.bin`, which holds each tracker's timeline after the one before.

    From the tick `horizon` on, the timelines have every tick's state, so a held-out row is scored
    with just what it had in evaluation. Of the time before, they have only the last state.
    """

    tracking: Tracking
    records: list[int]
    """How many records each timeline has."""
    horizon: int
    until: int
    """The time of the latest event, in microseconds. No event up to it needs counting again."""
    checksum: str

    @property
    def since(self) -> int:
        """The time at which the horizon begins."""
        return self.horizon * self.tracking.refresh


class CountedState(NamedTuple):
    """A stored state, opened."""

    described: StateIndex
    timelines: list[np.ndarray]

    @classmethod
    def of(cls, index: StateIndex, stored: np.ndarray) -> Self:
        """`stored` is the file's bytes."""
        widths = [tracker.width for tracker in index.tracking.trackers]
        ends = np.cumsum(np.multiply(index.records, widths))
        if len(stored) != 8 * ends[-1]:
            raise storage.Damaged(f"{STATE} is damaged: it has the wrong size.")
        parts = np.split(stored.view("<i8"), ends[:-1])
        return cls(index, [p.reshape(-1, width) for p, width in zip(parts, widths, strict=True)])

    @classmethod
    def fetch(cls, index: StateIndex, uri: str) -> Self:
        with large_files.on_disk(uri) as path, storage.reporting("read", uri):
            return cls.of(index, large_files.mapped(path))
