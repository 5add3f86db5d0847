"""Finds the table rows of encoded rows' ids, once for each bag however many rows share it."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.config.features import MAX_LIST_LENGTH
from clickrank.pipeline.encoding import shared
from clickrank.pipeline.features.records import spans
from clickrank.pipeline.preprocessing.fields import Bags, cross_bags
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.preprocessing.id_search import Searcher, search
from clickrank.pipeline.serving.stacked import StackedRows, Stacking

IDS_AT_ONCE = 1 << 18
"""Crosses and pairs multiply a row's ids, so only about this many are formed at a time."""


class LookedUp(NamedTuple):
    """Some of a field's distinct bags, with the table row of each id."""

    bags: Bags
    ids: np.ndarray
    uses: np.ndarray | None
    """How many rows have each bag, if that is not 1 for all."""


class IdFinder:
    """What a model needs in order to find the table rows of any rows' ids.

    A *single* field has exactly one id in each row, with no weight: a plain id or a bucketed
    number. Most fields are single, and they are all looked up together, as one matrix.
    """

    def __init__(self, fitted: Fitted, slots: np.ndarray, stacking: Stacking) -> None:
        self.fitted, self.slots, fields = fitted, slots, fitted.fields
        columns, stacked = fields.column_names, stacking.ids
        self.sources = {
            f.name: stacked[columns[f.name]]
            for f in fields.features.sparse
            if columns[f.name] in stacked
        }
        """For each feature with one id a row, its place among the stacked ids and then buckets."""
        self.unstacked = [f for f in fields.features.sparse if f.name not in self.sources]
        self.sources |= {f.name: len(stacked) + at for at, f in enumerate(fields.bucketed)}
        self.bucketed = stacking.places_of_numbers(fields.bucketed_columns)
        self.singles = np.flatnonzero([field.name in self.sources for field in fields.ids])
        self.others = [at for at, field in enumerate(fields.ids) if field.name not in self.sources]
        singles = [fields.ids[at] for at in self.singles]
        self.single_sources = np.array([self.sources[field.name] for field in singles], int)
        tables = [fitted.tables[field.table] for field in singles]
        self.shared_rows = np.array([table.shared_rows for table in tables], np.int32)
        self.search = Searcher(tables, slots)
        self.crosses = {cross.name: cross for cross in fields.features.crosses}


class RowBags:
    """The bags of each field for some encoded rows, in which rows may share a bag.

    The bags are made by the functions that training uses. But a shared list is cut and weighted
    once, and the cross of a list is formed only for distinct rows, and a few rows at a time.
    """

    def __init__(self, finder: IdFinder, rows: StackedRows) -> None:
        self.finder, self.stacked, self.rows = finder, rows, len(rows)
        self._fitted, self._slots, self._crosses = finder.fitted, finder.slots, finder.crosses
        self._hashes = rows.ids.view(np.uint64)
        if len(finder.bucketed):
            buckets = finder.fitted.fields.bucket_hashes(rows.numbers.take(finder.bucketed, 0))
            self._hashes = np.concatenate([self._hashes, buckets])
        self.single_hashes = self._hashes.take(finder.single_sources, 0)
        self.single_ids = np.empty(self.single_hashes.shape, np.int32)
        """[single field, row]: the table rows."""
        rarities = np.empty(self.single_ids.shape, np.float32)
        finder.search(self.single_hashes, self.single_ids, rarities)

    @cached_property
    def columns(self) -> dict[str, tuple[pa.Array, np.ndarray | None]]:
        """Each unstacked column's entries and, if rows share them, the place of each row's."""
        others, names = self.stacked.others, self._fitted.fields.columns
        return {name: shared.entries(others[name]) for name in names if name in others}

    @cached_property
    def _bags(self) -> dict[str, Bags]:
        distinct = {name: pa.chunked_array([found]) for name, (found, _) in self.columns.items()}
        singles = {name: Bags(self._hashes[at]) for name, at in self.finder.sources.items()}
        return singles | self._fitted.fields.sparse_bags(distinct, self.finder.unstacked)

    @cached_property
    def _places(self) -> dict[str, np.ndarray | None]:
        names = self._fitted.fields.column_names
        places = {f.name: self.columns[names[f.name]][1] for f in self.finder.unstacked}
        return dict.fromkeys(self.finder.sources) | places

    @cached_property
    def _starts(self) -> dict[str, np.ndarray]:
        lists = {name: b.lengths for name, b in self._bags.items() if b.lengths is not None}
        return {name: np.cumsum(lengths) - lengths for name, lengths in lists.items()}

    def _factors(self, name: str) -> list[str]:
        return self._crosses[name].of if name in self._crosses else [name]

    def sizes(self, name: str) -> np.ndarray:
        """How many ids each row has in a field."""
        if cross := self._crosses.get(name):
            sizes = np.prod(list(map(self.sizes, cross.of)), axis=0, dtype=float)
            return sizes.clip(max=cross.max_length or MAX_LIST_LENGTH).astype(np.int64)
        sizes, places = self._bags[name].sizes(), self._places[name]
        return sizes if places is None else sizes[places]

    def is_constant(self, name: str) -> bool:
        """Whether all the rows are known to have one bag, as they do for a request's context."""
        return all((key == key[0]).all() for key in map(self._key, self._factors(name)))

    def take(self, name: str, rows: np.ndarray, most: int | None = None) -> Bags:
        """A field's bags for some rows. Past the first `most`, a list's ids may be left out."""
        if cross := self._crosses.get(name):
            return cross_bags(cross, [self.take(f, rows, cross.max_length) for f in cross.of])
        bags, places, lengths = self._bags[name], self._places[name], None
        at = rows if places is None else places[rows]
        if bags.lengths is not None:
            lengths = bags.lengths[at].clip(max=most) if most else bags.lengths[at]
            at = spans(self._starts[name][at], lengths)
        weights = None if bags.weights is None else bags.weights.take(at)
        return Bags(bags.hashes.take(at), lengths, weights)

    def look_up(self, field: int) -> tuple[Iterator[LookedUp], np.ndarray | None]:
        """A field's distinct bags, in one piece or several, and the place of each row's."""
        name, table, *_ = self._fitted.fields.ids[field]
        pieces, places = self._distinct(name)

        def looked_up() -> Iterator[LookedUp]:
            first, uses = 0, None
            for bags in pieces:
                if places is not None:
                    count = len(bags.sizes())
                    uses = np.bincount(places, minlength=first + count)[first : first + count]
                    first += count
                # Numba would compile the search a second time for Arrow's read-only arrays.
                hashes = bags.hashes if bags.hashes.flags.writeable else bags.hashes.copy()
                ids, rarities = np.empty(len(hashes), np.int32), np.empty(len(hashes), np.float32)
                search(hashes, self._fitted.tables[table], self._slots, ids, rarities)
                yield LookedUp(bags, ids, uses)

        return looked_up(), places

    def _distinct(self, name: str) -> tuple[Iterator[Bags], np.ndarray | None]:
        if (cross := self._crosses.get(name)) is None:
            return iter([self._bags[name]]), self._places[name]
        rows, places = np.arange(self.rows), None
        lists = any(self._bags[factor].lengths is not None for factor in cross.of)
        if self.is_constant(name) or (lists and any(self._places[f] is not None for f in cross.of)):
            rows, places = shared.distinct_rows(list(map(self._key, cross.of)))
        if not lists:
            return iter([self.take(name, rows)]), places
        most = cross.max_length or MAX_LIST_LENGTH
        sizes = self.sizes(name) + sum(self.sizes(factor).clip(max=most) for factor in cross.of)
        return (self.take(name, rows[run]) for run in shared.runs(sizes[rows], IDS_AT_ONCE)), places

    def _key(self, name: str) -> np.ndarray:
        """A number for each row, such that rows with equal numbers have equal bags."""
        if (places := self._places[name]) is not None:
            return places
        hashes, lengths, weights = self._bags[name]
        return hashes if lengths is None and weights is None else np.arange(self.rows)
