"""Turns encoded rows into the network's inputs, pooling a bag that rows share only once."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from clickrank.models.layout import Layout, Pairs
from clickrank.pipeline.encoding.shared import runs
from clickrank.pipeline.features.records import spans
from clickrank.pipeline.loading.collator import NO_WEIGHTS
from clickrank.pipeline.loading.pairs import Pairer
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.serving.bundle import onnx_inputs
from clickrank.pipeline.serving.lookups import IDS_AT_ONCE, IdFinder, LookedUp, RowBags
from clickrank.pipeline.serving.skew import Tally
from clickrank.pipeline.serving.stacked import StackedRows, Stacking, unshared
from clickrank.pipeline.serving.tables import BundleTables, add_rows

POOLED_BYTES_AT_ONCE = 2 << 20
DENSE_BYTES_AT_ONCE = 8 << 20


class _Field(NamedTuple):
    """A field's bag for each row, ready to be pooled a batch at a time."""

    ids: np.ndarray
    lengths: np.ndarray | None = None
    """None if each row has one id."""
    weights: np.ndarray = NO_WEIGHTS
    pooled: np.ndarray | None = None
    """If set, the bags are pooled already, and each row's id is its place here."""


class _Sequence(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray


class Pooler:
    """Does for a bundle what the collator and the sharded tables do in training.

    The collator gives every row its own copy of its ids, which for a long list in a request's
    context would take memory and time by the product of the list and the candidates.
    """

    def __init__(
        self,
        fitted: Fitted,
        layout: Layout,
        slots: np.ndarray,
        tables: BundleTables,
        stacking: Stacking,
    ) -> None:
        self._fitted, self._layout, self._tables = fitted, layout, tables
        self._finder = IdFinder(fitted, slots, stacking)
        self._valued = stacking.places_of_numbers(fitted.fields.valued_columns)
        self._names = [field.name for field in fitted.fields.ids]
        self._widths = [layout.tables[field.table].width for field in layout.fields]
        self._columns = [0, *accumulate(self._widths)]
        singles = self._finder.singles.tolist()
        self._copy_singles = tables.copier(
            [layout.fields[at].table for at in singles], [self._columns[at] for at in singles]
        )
        self._sequences = {group.sequence: group for group in layout.groups if group.sequence}
        self._singles = not any(f.multi_valued or f.weights for f in fitted.fields.features.sparse)
        dense = max(sum(layout.dense.values()), 1)
        self._batch = int(np.clip(POOLED_BYTES_AT_ONCE // (4 * max(layout.width, dense)), 64, 4096))
        self._dense_rows = max(DENSE_BYTES_AT_ONCE // (4 * dense * self._batch), 1) * self._batch

    def batches(self, table: StackedRows, tally: Tally | None) -> Iterator[dict[str, np.ndarray]]:
        """The network's inputs for the rows, a batch at a time. `tally` counts what they hold."""
        bags, layout = RowBags(self._finder, table), self._layout
        if tally:
            tally.add_rows(bags)
        fields, sequences = {}, {}
        for index in self._finder.others:
            name, (pieces, places) = self._names[index], bags.look_up(index)
            pieces = tally.counting(index, pieces) if tally else pieces
            if name in self._sequences:
                (whole,) = pieces
                pieces, sizes = iter([whole]), whole.bags.sizes()
                at = slice(None) if places is None else places
                sequences[name] = _Sequence(whole.ids, (np.cumsum(sizes) - sizes)[at], sizes[at])
            fields[index] = self._field(index, pieces, places, len(table))
        if layout.pairs:
            fields[len(layout.fields) - 1] = self._pairs(layout.pairs, bags)
        positions = np.zeros(len(table), np.int64)
        if self._fitted.positions and "position" in table.others:
            positions[:] = self._fitted.positions.codes(table.others)
        starts = dict.fromkeys(fields, 0)
        for rows, dense in self._dense(table):
            pooled = np.zeros((rows.stop - rows.start, self._columns[-1]), np.float32)
            self._copy_singles(np.ascontiguousarray(bags.single_ids[:, rows]), pooled)
            ones = np.ones(len(pooled) * bool(fields), np.int64)
            for index, (ids, lengths, weights, ready) in fields.items():
                own, sizes, column = rows, ones, self._columns[index]
                if lengths is not None:
                    sizes = lengths[rows]
                    own = slice(starts[index], starts[index] + int(sizes.sum()))
                    starts[index] = own.stop
                if ready is None:
                    place = layout.fields[index].table
                    self._tables.pool(place, ids[own], sizes, weights[own], pooled, column)
                else:
                    add_rows(ids[own], sizes, weights, ready, pooled, column)
            for name, sequence in sequences.items():
                self._spread(name, sequence, rows, pooled)
            lengths_of = {name: sequence.lengths[rows] for name, sequence in sequences.items()}
            yield onnx_inputs(pooled, dense, lengths_of, positions[rows])

    def _field(
        self, index: int, pieces: Iterator[LookedUp], places: np.ndarray | None, rows: int
    ) -> _Field:
        table, width, pooled = self._layout.fields[index].table, self._widths[index], []
        for bags, ids, _ in pieces:
            weights = NO_WEIGHTS if bags.weights is None else bags.weights.copy()
            if places is None and len(ids if bags.lengths is None else bags.lengths) == rows:
                return _Field(ids, bags.lengths, weights)
            if places is not None and bags.lengths is None and bags.weights is None:
                return _Field(ids.take(places))  # to pool one id is only to copy its row
            pooled.append(np.zeros((len(sizes := bags.sizes()), width), np.float32))
            self._tables.pool(table, ids, sizes, weights, pooled[-1])
        return _pooled(np.concatenate(pooled), np.arange(rows) if places is None else places)

    def _dense(self, table: StackedRows) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Each batch's rows and dense groups. A shared vector is copied for a few at a time."""
        fields, widths = self._fitted.fields, self._layout.dense.items()
        names = [fields.column_names[vector.feature.name] for vector in fields.vectors]
        for first in range(0, len(table), self._dense_rows):
            count = min(self._dense_rows, len(table) - first)
            dense = {name: np.empty((width, count), np.float32) for name, width in widths}
            fields.fill_numbers(
                table.numbers[:, first : first + count].take(self._valued, 0), dense
            )
            vectors = {name: unshared(table.others[name].slice(first, count)) for name in names}
            fields.fill_vectors(vectors, np.arange(count), dense)
            for at in range(0, count, self._batch):
                stop = min(at + self._batch, count)
                batch = {name: values[:, at:stop].T.copy() for name, values in dense.items()}
                yield slice(first + at, first + stop), batch

    def _spread(self, name: str, sequence: _Sequence, rows: slice, pooled: np.ndarray) -> None:
        """Gives each position of a sequence the table row of the id there, if there is one."""
        group, lengths = self._sequences[name], sequence.lengths[rows]
        ids = sequence.ids.take(spans(sequence.starts[rows], lengths))
        present = (np.arange(group.size) < lengths[:, None]).ravel().astype(np.int64)
        found = np.zeros((len(present), group.width), np.float32)
        table = self._layout.fields[group.fields.start].table
        self._tables.pool(table, ids, present, NO_WEIGHTS, found)
        first, stop = self._columns[group.fields.start], self._columns[group.fields.stop]
        pooled[:, first:stop] = found.reshape(len(pooled), -1)

    def _pairs(self, pairs: Pairs, bags: RowBags) -> _Field:
        """POLY2's pooled pairs. Those within the context are pooled once, unless a row has so many
        pairs that it is cut, since which of them it keeps then depends on the row."""
        sizes = np.array(list(map(bags.sizes, self._names))).clip(max=pairs.most).astype(np.int32)
        rows, every = np.arange(bags.rows), tuple(pairs.fields)
        constant = frozenset(i for i, name in enumerate(self._names) if bags.is_constant(name))
        counts = np.empty(bags.rows, np.int32)
        _pairer(every, pairs.rows, pairs.most, self._singles).count(sizes, counts)
        once, each = _divided(every, constant) if counts.max() < pairs.most else ((), every)
        pooled = np.zeros((bags.rows, self._widths[-1]), np.float32)
        if once:
            self._add_pairs(
                _pairer(once, pairs.rows, pairs.most, self._singles),
                bags,
                rows[:1],
                pooled[:1],
                pairs.most,
            )
            pooled[1:] = pooled[0]
        pairer = _pairer(each, pairs.rows, pairs.most, self._singles)
        for run in runs(counts + sizes.sum(axis=0), IDS_AT_ONCE):
            self._add_pairs(pairer, bags, rows[run], pooled[run], pairs.most)
        return _pooled(pooled, rows)

    def _add_pairs(
        self, pairer: Pairer, bags: RowBags, rows: np.ndarray, into: np.ndarray, most: int
    ) -> None:
        taken = [bags.take(name, rows, most) for name in self._names]
        lengths = np.array([*(own.sizes() for own in taken), rows], np.int32)
        count = pairer.count(lengths[:-1], lengths[-1])
        bounds = np.cumsum([0, *(len(own.hashes) for own in taken)])
        ids, weights = np.empty(bounds[-1] + count, np.int32), NO_WEIGHTS
        if self._layout.weighted:
            weights = np.ones(len(ids), np.float32)
            for own, start in zip(taken, bounds, strict=False):
                if own.weights is not None:
                    weights[start : start + len(own.weights)] = own.weights
        pairer.form(np.concatenate([own.hashes for own in taken]), lengths, bounds, ids, weights)
        table, made = self._layout.fields[-1].table, slice(bounds[-1], None)
        self._tables.pool(table, ids[made], lengths[-1].astype(np.int64), weights[made], into)


def _pooled(pooled: np.ndarray, places: np.ndarray) -> _Field:
    pooled.flags.writeable = False  # like a mapped table, so that one kernel serves both
    return _Field(places.astype(np.int32), pooled=pooled)


_FieldPairs = tuple[tuple[int, int], ...]


@lru_cache(maxsize=16)
def _pairer(fields: _FieldPairs, rows: int, most: int, singles: bool) -> Pairer:
    return Pairer(Pairs(fields=list(fields), rows=rows, most=most), singles)


@lru_cache(maxsize=16)
def _divided(pairs: _FieldPairs, constant: frozenset[int]) -> tuple[_FieldPairs, _FieldPairs]:
    """The pairs of two constant fields, and the others."""
    once = tuple(pair for pair in pairs if constant.issuperset(pair))
    return once, tuple(pair for pair in pairs if not constant.issuperset(pair))
