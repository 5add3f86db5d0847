"""Counts missing values, unknown ids and scores, alike for the training log and for requests."""

from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from pydantic import BaseModel

from clickrank.models.links import Link
from clickrank.pipeline.encoding import ids
from clickrank.pipeline.preprocessing.fields import is_missing
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.serving.lookups import LookedUp, RowBags

MISSING_HASH = np.int64(ids.MISSING).view(np.uint64)
PROBABILITY_EDGES = [float(f"{step}e{power}") for power in (-4, -3, -2) for step in (1, 2, 5)]
PROBABILITY_EDGES += [0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
NUMBER_EDGES = [0.0, *(float(f"{step}e{power}") for power in range(-2, 8) for step in (1, 2, 5))]


def edges_of(link: Link) -> list[float]:
    """The upper bounds of a label's buckets. Every bundle has the same, as Prometheus needs."""
    return PROBABILITY_EDGES if link.kind == "binary" else NUMBER_EDGES


class ScoreCounts(BaseModel):
    """A histogram of one label's predictions."""

    edges: list[float]
    counts: list[int]
    """For each edge, the predictions up to it and above the one before. The last is the rest."""
    total: float

    @classmethod
    def of(cls, link: Link, predictions: np.ndarray) -> Self:
        edges = edges_of(link)
        counts = np.bincount(np.searchsorted(edges, predictions), minlength=len(edges) + 1)
        return cls(edges=edges, counts=counts.tolist(), total=float(predictions.sum(dtype=float)))

    def add(self, other: Self) -> None:
        self.counts = [
            mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.total += other.total


class TrainingFigures(BaseModel):
    """What a bundle's model met in training, for a server to show beside what it is sent."""

    missing: dict[str, float] = {}
    """For each feature, the share of the training log's rows in which it is missing."""
    unknown: dict[str, float] = {}
    """For each feature with an id map, the share of its ids there that have no row of their own."""
    scores: dict[str, ScoreCounts] = {}
    """For each label, the predictions for the held-out rows."""


class Tally:
    """Running counts over the rows that one bundle scores. A missing id is not also unknown."""

    def __init__(self, fitted: Fitted) -> None:
        self._fitted, fields = fitted, fitted.fields
        self.counts = np.zeros(1 + len(fields.column_names) + 2 * len(fields.ids))
        """All the counts in one array, so that they are cheap to send, add and decay."""
        self._missing = self.counts[1 : 1 + len(fields.column_names)]
        self._ids, self._unknown = self.counts[1 + len(fields.column_names) :].reshape(2, -1)

    def add_rows(self, bags: RowBags) -> None:
        """Counts the missing values, and the ids of the single fields."""
        rows, finder = bags.stacked, bags.finder
        self.counts[0] += bags.rows
        missing = dict(zip(rows.stacking.ids, (rows.ids == ids.MISSING).sum(1), strict=True))
        missing.update(zip(rows.stacking.numbers, np.isnan(rows.numbers).sum(1), strict=True))
        for name, (entries, places) in bags.columns.items():
            own = is_missing(entries)
            missing[name] = np.count_nonzero(own if places is None else own[places])
        self._missing += [missing[name] for name in self._fitted.fields.column_names.values()]
        present = bags.single_hashes != MISSING_HASH
        unknown = present & (bags.single_ids < finder.shared_rows[:, None])
        self._ids[finder.singles] += present.sum(1)
        self._unknown[finder.singles] += unknown.sum(1)

    def counting(self, field: int, pieces: Iterator[LookedUp]) -> Iterator[LookedUp]:
        """Passes on the ids of a field that is not single, and counts them on the way."""
        shared_rows = self._fitted.tables[self._fitted.fields.ids[field].table].shared_rows
        for piece in pieces:
            present = piece.bags.hashes != MISSING_HASH
            unknown = present & (piece.ids < shared_rows)
            if piece.uses is None:
                self._ids[field] += np.count_nonzero(present)
                self._unknown[field] += np.count_nonzero(unknown)
            else:
                uses = piece.uses.repeat(piece.bags.sizes())
                self._ids[field] += uses @ present
                self._unknown[field] += uses @ unknown
            yield piece

    @property
    def missing(self) -> Mapping[str, float]:
        names, rows = self._fitted.fields.column_names, self.counts[0]
        return dict(zip(names, (self._missing / rows).tolist(), strict=True)) if rows else {}

    @property
    def unknown(self) -> Mapping[str, float]:
        """A table with no id map, as `hash_size` gives, cannot tell a known id from another."""
        counts = zip(self._fitted.fields.ids, self._ids, self._unknown, strict=True)
        return {
            field.name: float(unknown / seen)
            for field, seen, unknown in counts
            if seen and self._fitted.tables[field.table].own_rows
        }
