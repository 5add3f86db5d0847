"""Encodes the columns of a request's dicts that need no parsing, without making a frame of them."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, reduce
from operator import iadd, itemgetter
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.encoding import ids, numbers, times
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.joins import SideTable
from clickrank.pipeline.encoding.parsers import parse_columns
from clickrank.pipeline.serving.inputs import may_have
from clickrank.pipeline.serving.stacked import IDS_A_SLICE, ROWS_AT_ONCE, StackedRows, Stacking
from clickrank.pipeline.sources import dicts

MOST_PLANS, MOST_KEYS = 64, 256
MOST_SIDE_TABLE_BYTES = 128 << 20
"""A larger side table is not encoded in advance, since each process would hold its own copy."""

Rows = Sequence[dict[str, Any]]


class PlainRows(NamedTuple):
    rows: StackedRows
    rest: tuple[Column, ...]
    """The columns that are left for the encoder's parsers."""
    alike: bool
    """Whether all the dicts had the same keys."""


class _Cells(NamedTuple):
    """Some keys of a dict, and for each one the row of a matrix that its cells go to."""

    keys: list[str]
    places: np.ndarray

    @classmethod
    def of(cls, wanted: Sequence[tuple[str, int]]) -> "_Cells":
        return cls([key for key, _ in wanted], np.array([place for _, place in wanted], int))

    def require(self, rows: Rows) -> None:
        """Raises KeyError if a row lacks one of the keys."""
        self.append(rows, [])

    def append(self, rows: Rows, cells: list[Any]) -> list[Any]:
        """Adds each row's cells in turn. It raises KeyError if a row lacks one."""
        found = map(itemgetter(*self.keys), rows) if self.keys else ()
        # For a single key, `itemgetter` gives the value and not a tuple.
        return iadd(cells, found) if len(self.keys) == 1 else reduce(iadd, found, cells)


class _Sources(NamedTuple):
    """Where the cells of one matrix come from."""

    context: _Cells
    """These may also be absent, and are then missing."""
    rows: _Cells

    @classmethod
    def of(cls, wanted: Sequence[tuple[str, int]], row_keys: set[str]) -> "_Sources":
        common = [(key, place) for key, place in wanted if key not in row_keys]
        own = [(key, place) for key, place in wanted if key in row_keys]
        return cls(_Cells.of(common), _Cells.of(own))

    def read(self, context: Mapping[str, Any], rows: Rows) -> list[Any]:
        return self.rows.append(rows, list(map(context.get, self.context.keys)))

    def write(self, values: np.ndarray, into: np.ndarray) -> None:
        if common := len(self.context.keys):
            into[self.context.places] = values[:common, None]
        into[self.rows.places] = values[common:].reshape(into.shape[1], -1).T


class _Join(NamedTuple):
    table: SideTable
    keys: list[int]
    """The rows of the matrix of ids that hold its key."""
    columns: tuple[Column, ...]


class _Plan(NamedTuple):
    """How to encode the dicts of one shape, which is to say with one set of keys."""

    ids: _Sources
    numbers: _Sources
    other_keys: _Cells
    joins: list[_Join]
    join_keys: int
    present: list[str]
    """The prepared columns that are made from the time, if the rows are scored as of now."""
    rest: tuple[Column, ...]


class _EncodedTable(NamedTuple):
    """A side table's encoded columns. The last row stands for a key that the table lacks."""

    id_places: list[int]
    ids: np.ndarray
    number_places: list[int]
    numbers: np.ndarray
    others: dict[str, pa.Array]
    bad: np.ndarray


class PlainEncoder:
    """A shortcut for the usual request: a few dicts, whose ids are text or integers and whose
    numbers are numbers. Building a frame of those takes many times as long as scoring a row.

    It hashes all the ids in one call, and converts all the numbers in another. A side table is
    encoded once, by the encoder's own parsers, so that a join only copies. Lists, times and
    expressions are left to the encoder, and so is the whole request if any cell is not plain.
    """

    def __init__(self, encoder: Encoder, stacking: Stacking) -> None:
        self._encoder, self._stacking = encoder, stacking
        self._context = encoder.context(dicts.HINTS)
        self._columns = list(dict.fromkeys(encoder.columns + encoder.extras))
        self._most_rows = min(ROWS_AT_ONCE, IDS_A_SLICE // max(len(self._columns), 1))
        self._wanted = {name.partition(".")[0] for name in encoder.wanted.names}
        self._wanted |= {*encoder.wanted.names, *encoder.expansion.lists}
        self._plan = lru_cache(MOST_PLANS)(self._make_plan)

    def encode(
        self, context: Mapping[str, Any], rows: Sequence[Any], are_candidates: bool
    ) -> PlainRows | None:
        """Gives None if the rows are not plain. It refuses nothing, so that the encoder can."""
        if not 0 < len(rows) <= self._most_rows or set(map(type, rows)) != {dict}:
            return None
        common = frozenset(self._wanted.intersection(context))
        if set(map(len, rows)) == {len(rows[0])} and len(rows[0]) <= MOST_KEYS + len(self._wanted):
            try:
                plan = self._plan(common, tuple(rows[0]), are_candidates)
                return plan and self._encode(plan, context, rows, alike=True)
            except KeyError:
                pass
        keys = tuple(sorted(self._wanted.intersection(set().union(*rows))))
        plan, defaults = self._plan(common, keys, are_candidates), {k: context.get(k) for k in keys}
        return plan and self._encode(plan, context, [defaults | row for row in rows], alike=False)

    def _encode(
        self, plan: _Plan, context: Mapping[str, Any], rows: Rows, alike: bool
    ) -> PlainRows | None:
        plan.other_keys.require(rows)  # rows of one length are alike if they have the same keys
        cells = plan.ids.read(context, rows), plan.numbers.read(context, rows)
        hashes = ids.hash_plain_values(cells[0], self._context)
        values = numbers.parse_plain_values(cells[1], self._context)
        if hashes is None or values is None:
            return None
        stacked = StackedRows(self._stacking, len(rows))
        with_keys = np.empty((len(stacked.ids) + plan.join_keys, len(rows)), np.int64)
        stacked.ids = with_keys[: len(stacked.ids)]
        plan.ids.write(hashes, with_keys)
        plan.numbers.write(values, stacked.numbers)
        if plan.present:
            stacked.put(pa.table(dict.fromkeys(plan.present, np.full(len(rows), times.now()))))
        if all(self._join(join, with_keys, stacked) for join in plan.joins):
            return PlainRows(stacked, plan.rest, alike)
        return None

    def _join(self, join: _Join, keys: np.ndarray, into: StackedRows) -> bool:
        """Says whether all the side table's cells that the rows need are good."""
        stored = self._encoder.expansion.mapped[join.table.file]
        moments = np.full(len(into), times.now() * join.table.as_of)
        places = stored.find(ids.group_hashes([keys[at] for at in join.keys]), moments)
        encoded = self._encoded_tables[join.table.place]
        into.ids[encoded.id_places] = encoded.ids.take(places, 0).T
        into.numbers[encoded.number_places] = encoded.numbers.take(places, 0).T
        if encoded.others:
            used, rows = np.unique(places % len(encoded.bad), return_inverse=True)
            for name, column in encoded.others.items():
                shared = pa.DictionaryArray.from_arrays(rows, column.take(used), safe=False)
                into.others[name] = pa.chunked_array([shared])
        return not encoded.bad.take(places).any()

    @cached_property
    def _encoded_tables(self) -> dict[int, _EncodedTable]:
        return {join.table.place: self._encode_table(join) for join in self._joins}

    def _encode_table(self, join: _Join) -> _EncodedTable:
        cells = self._encoder.expansion.mapped[join.table.file].cells
        cells, context = pl.concat([cells, cells.clear(1)]), self._context.scratch()
        arrays = parse_columns(list(join.columns), cells, context, self._encoder.synonyms)

        def stacked(places: dict[str, int], kind: type) -> tuple[list[int], np.ndarray]:
            names = [name for name in arrays if name in places]
            matrix: np.ndarray = np.array([arrays.pop(name) for name in names], kind)
            return [places[name] for name in names], matrix.reshape(-1, len(cells)).T.copy()

        bad = np.isin(np.arange(len(cells)), list(context.problems))
        own_ids = stacked(self._stacking.ids, np.int64)
        return _EncodedTable(*own_ids, *stacked(self._stacking.numbers, np.float32), arrays, bad)

    def _is_logged(self, name: str) -> bool:
        """Whether a column can come only from the caller, and under a key of its own name."""
        encoder = self._encoder
        joined = any(name in table.columns for table in encoder.expansion.tables)
        computed = name in encoder.derivation.columns or name == encoder.expansion.time
        return not (joined or computed or "." in name)

    @cached_property
    def _joins(self) -> list[_Join]:
        """The side tables that can be encoded in advance, with the columns that each one gives."""
        found, derived = [], self._encoder.derivation.columns
        for table in self._encoder.expansion.tables:
            given = set(table.columns).difference(derived)
            columns = tuple(c for c in self._columns if given.issuperset(c.sources))
            small = table.size <= MOST_SIDE_TABLE_BYTES and not table.serial_dates
            if columns and small and all(map(self._is_logged, table.key)):
                found.append(_Join(table, [], columns))
        return found

    def _make_plan(
        self, common: frozenset[str], keys: tuple[str, ...], are_candidates: bool
    ) -> _Plan | None:
        encoder, stacking, sent = self._encoder, self._stacking, common.union(keys)
        expansion = encoder.expansion
        if encoder.format_1_rules or not (are_candidates or sent.isdisjoint(expansion.list_keys)):
            return None
        if any(may_have(sent, column.source) for column in encoder.counted):
            return None
        is_now = not (expansion.derived_time or may_have(sent, expansion.time or ""))
        joins, keys_of_joins = self._joins_for(sent, is_now)
        wanted = {"id": list(keys_of_joins), "number": []}
        joined, present, rest = {c for join in joins for c in join.columns}, [], []
        for column in (column for column in self._columns if column not in joined):
            if column.kind in wanted and self._is_logged(column.source):
                matrix = stacking.ids if column.kind == "id" else stacking.numbers
                wanted[column.kind].append((column.source, matrix[column.name]))
            elif column.kind in ("time", "id") and column.source == expansion.time and is_now:
                present.append(column.name)  # as an id, the time only tells requests apart
            else:
                rest.append(column)
        read = {key for cells in wanted.values() for key, _ in cells}
        return _Plan(
            ids=_Sources.of(wanted["id"], set(keys)),
            numbers=_Sources.of(wanted["number"], set(keys)),
            other_keys=_Cells.of([(key, 0) for key in keys if key not in read]),
            joins=joins,
            join_keys=len(keys_of_joins),
            present=present,
            rest=tuple(rest),
        )

    def _joins_for(
        self, sent: frozenset[str], is_now: bool
    ) -> tuple[list[_Join], list[tuple[str, int]]]:
        """The joins that can use their encoded tables, and a place after the ids for each key."""
        joins, keys = [], list[tuple[str, int]]()
        for join in self._joins:
            overridden = any(may_have(sent, name) for c in join.columns for name in c.sources)
            if not overridden and (is_now or not join.table.as_of):
                first = len(self._stacking.ids) + len(keys)
                joins.append(join._replace(keys=list(range(first, first + len(join.table.key)))))
                keys += zip(join.table.key, joins[-1].keys, strict=True)
        return joins, keys
