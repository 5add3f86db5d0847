"""What a model has learned: its largest weights and pairs, with the names of their ids."""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl

from clickrank.models.catalogue import spec_of
from clickrank.pipeline.encoding import ids, lists
from clickrank.pipeline.encoding.columns import Column, column_of
from clickrank.pipeline.loading.pairs import pair_row
from clickrank.pipeline.preprocessing.buckets import code_hashes
from clickrank.pipeline.preprocessing.fields import Bags, crossed, pairing
from clickrank.pipeline.serving.importance import LabelledSample

WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
MISSING, NOT_SAMPLED = "(missing)", "(not in the sample)"
MOST_PAIRS_A_ROW = 256

Names = dict[int, str]


class Weight(NamedTuple):
    what: str
    weight: float
    rows: int
    """How many rows of the sample have this id or pair."""


class Explainer:
    """Says what a bundle has learned, from a sample of a labelled log.

    A bundle holds only hashes, so the sample is also what gives the ids their names back. Which
    pairs of ids a model has a term for is a fact in the catalogue.
    """

    def __init__(self, sample: LabelledSample) -> None:
        self._scorer, self._frames, self._context = sample.scorer, sample.frames, sample.context
        bundle, self._synonyms = self._scorer.bundle, self._scorer.encoder.synonyms
        self._fields, self._spec = bundle.fitted.fields, spec_of(bundle.origin.model)
        self._bags = self._fields.named_bags(sample.table)

    def weights(self, label: str, top: int) -> list[Weight]:
        """The label's largest linear weights, of ids with a row of their own."""
        found, column = [], self._scorer.labels.index(label) - len(self._scorer.labels)
        for index, field in enumerate(self._scorer.bundle.layout.fields[: len(self._fields.ids)]):
            if field.linear:
                hashes, counts = np.unique(self._bags[field.name].hashes, return_counts=True)
                rows, own = self._rows(index, hashes)
                found += [
                    (float(rows[i, column]), int(counts[i]), [(field.name, int(hashes[i]))])
                    for i in _largest(rows[:, column] * own, top)
                ]
        return self._named(found, top)

    def pairs(self, top: int) -> list[Weight]:
        """The largest second-order terms among the pairs of ids that occur together."""
        found = []
        fields = self._scorer.bundle.layout.fields
        for left, right in self._field_pairs():
            sides = [self._bags[fields[index].name] for index in (left, right)]
            i, j, _ = pairing(*sides, MOST_PAIRS_A_ROW)  # type: ignore[call-arg,arg-type]
            keys = crossed(*sides, MOST_PAIRS_A_ROW).hashes  # type: ignore[call-arg,arg-type]
            _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
            first, second = sides[0].hashes[i[firsts]], sides[1].hashes[j[firsts]]
            terms = self._terms(left, right, first, second)
            for at in _largest(terms, top):
                named = [(fields[left].name, int(first[at])), (fields[right].name, int(second[at]))]
                found.append((float(terms[at]), int(counts[at]), named))
        return self._named(found, top)

    def _field_pairs(self) -> list[tuple[int, int]]:
        layout = self._scorer.bundle.layout
        if layout.pairs:
            return layout.pairs.fields
        return list(combinations(self._embedded(), 2)) if self._spec.second_order else []

    def _embedded(self) -> list[int]:
        return [i for i, field in enumerate(self._scorer.bundle.layout.fields) if field.embedded]

    def _terms(self, left: int, right: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        layout = self._scorer.bundle.layout
        if layout.pairs:
            rows = pair_row(left, right, first, second, layout.pairs.rows)
            return self._scorer.tables.rows(len(layout.tables) - 1, rows)[:, 0]
        (a, a_own), (b, b_own) = self._rows(left, first), self._rows(right, second)
        embedded, dim = self._embedded(), layout.tables[layout.fields[left].table].dim
        places = embedded.index(left), embedded.index(right), len(embedded)
        return self._spec.pair_terms(a[:, :dim], b[:, :dim], *places) * a_own * b_own

    def _rows(self, field: int, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids' rows, and whether each is the id's own."""
        bundle = self._scorer.bundle
        table = bundle.layout.fields[field].table
        rows = self._scorer.table_rows(table, hashes)
        described = bundle.fitted.tables[bundle.layout.tables[table].name]
        own = (rows >= described.shared_rows) | (described.own_rows == 0)
        return self._scorer.tables.rows(table, rows), own

    def _named(
        self, found: list[tuple[float, int, list[tuple[str, int]]]], top: int
    ) -> list[Weight]:
        largest = heapq.nlargest(top, found, key=lambda item: abs(item[0]))
        names = {name: self._names(name) for name in {n for item in largest for n, _ in item[2]}}
        return [
            Weight(" & ".join(f"{name}={names[name][key]}" for name, key in parts), weight, rows)
            for weight, rows, parts in largest
        ]

    def _names(self, name: str) -> Names:
        """The original value behind each of a field's hashes."""
        features = self._fields.features
        for feature, scaling in zip(features.dense, self._fields.scalings, strict=True):
            if feature.name == name:
                bounds = pairwise([-np.inf, *scaling.edges, np.inf])
                return _coded([f"[{low:g}, {high:g})" for low, high in bounds])
        for history in self._fields.histories:
            if history.output == name:  # its ids are named where they are candidates
                return defaultdict(lambda: NOT_SAMPLED, self._names(history.of))
        for sparse in features.sparse:
            if sparse.name == name and sparse.part:
                return _coded(WEEKDAYS if sparse.part == "weekday" else list(map(str, range(24))))
            if sparse.name == name:
                return dict(self._values(column_of(sparse)))
        cross = next(cross for cross in features.crosses if cross.name == name)
        bags, names = self._bags[cross.of[0]], self._names(cross.of[0])
        for factor in cross.of[1:]:
            bags, names = self._joined(bags, names, factor, cross.max_length)
        return names

    def _joined(
        self, left: Bags, names: Names, factor: str, most: int | None
    ) -> tuple[Bags, Names]:
        right, others = self._bags[factor], self._names(factor)
        (i, j, _), both = pairing(left, right, most), crossed(left, right, most)
        keys = zip(
            both.hashes.tolist(), left.hashes[i].tolist(), right.hashes[j].tolist(), strict=True
        )
        return both, {key: f"{names[first]}*{others[second]}" for key, first, second in keys}

    def _values(self, column: Column) -> Iterator[tuple[int, str]]:
        for frame in self._frames:
            cells: pl.Series = frame[column.source]
            if column.kind == "ids":
                cells = lists.split(cells, column.separator, self._context)[1]
            text = ids.as_text(cells, self._context)
            if column.weight_separator:
                text = lists.split_weights(text, column.weight_separator)[0]
            text = ids.canonical(text.unique(), self._context)
            text = text.replace(self._synonyms.get(column.name, {}))
            hashes = ids.hash_text(text, self._context).view(np.uint64).tolist()
            yield from zip(hashes, (value or MISSING for value in text), strict=True)


def _coded(names: list[str]) -> Names:
    hashes = code_hashes(np.arange(-1, len(names))).tolist()
    return dict(zip(hashes, [MISSING, *names], strict=True))


def _largest(values: np.ndarray, top: int) -> list[int]:
    return [at for at in np.argsort(-np.abs(values))[:top].tolist() if values[at]]
