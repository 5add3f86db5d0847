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
from clickrank.pipeline.preprocessing.id_search import search

IDS_AT_ONCE = 1 << 18
"""Crosses and pairs multiply a row's ids, so only about this many are formed at a time."""


class LookedUp(NamedTuple):
    """Some of a field's distinct bags, with the table row of each id."""

    bags: Bags
    ids: np.ndarray
    uses: np.ndarray | None
    """How many rows have each bag, if that is not 1 for all."""


class RowBags:
    """The bags of each field for some encoded rows, in which rows may share a bag.

    The bags are made by the functions that training uses. But a shared list is cut and weighted
    once, and the cross of a list is formed only for distinct rows, and a few rows at a time.
    """

    def __init__(self, fitted: Fitted, slots: np.ndarray, table: pa.Table) -> None:
        self._fitted, self._slots, self.rows = fitted, slots, len(table)
        fields = fitted.fields
        self.columns = {name: shared.entries(table[name]) for name in fields.columns}
        """Each prepared column's entries and, if rows share them, the place of each row's."""
        distinct = {name: pa.chunked_array([found]) for name, (found, _) in self.columns.items()}
        self._bags = fields.feature_bags(distinct)
        self._places = {name: self.columns[fields.column_names[name]][1] for name in self._bags}
        self._crosses = {cross.name: cross for cross in fields.features.crosses}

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
        places = (self._places[factor] for factor in self._factors(name))
        return all(found is not None and (found == found[0]).all() for found in places)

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
