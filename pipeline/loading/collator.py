"""Turns prepared rows into the batches that a model takes, in training and in serving alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.models.layout import Layout
from clickrank.pipeline.jit import jit
from clickrank.pipeline.loading.buffer import (
    Buffer,
    BufferSlice,
    join_floats,
    join_items,
    join_lengths,
)
from clickrank.pipeline.loading.pairs import Pairer
from clickrank.pipeline.preprocessing.fields import Bags
from clickrank.pipeline.preprocessing.fit import MOST_STAND_INS
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.preprocessing.id_map import TableMap
from clickrank.pipeline.preprocessing.id_search import search
from clickrank.pipeline.preprocessing.targets import Targets

SMALLEST_SQUARE = np.float32(1e-12)
NO_WEIGHTS = np.empty(0, np.float32)


class NumpyBatch(NamedTuple):
    """A batch without torch, which serving uses as it is and training wraps in tensors.

    Its ids lie field after field, in the order of `Layout.fields`, as TorchRec has them. Past
    `rows` it is padded with rows that have no ids and a weight of 0.
    """

    ids: np.ndarray
    """The table row of each id."""
    id_weights: np.ndarray | None
    lengths: np.ndarray
    """[field, row]: how many ids each bag has."""
    totals: list[int]
    """How many ids each field has."""
    sequence_lengths: dict[str, np.ndarray]
    """[row] for each sequence."""
    rarity: np.ndarray
    """[field, row]: one over how often training sees the bag's ids, which scales their penalty."""
    dense: dict[str, np.ndarray]
    """[row, width] for each dense group."""
    labels: dict[str, np.ndarray]
    """[row] for each label."""
    weights: dict[str, np.ndarray]
    """[row] for each label. It is 0 where the row lacks that label."""
    positions: np.ndarray
    """[row]: the number of the position at which the row was shown, or 0 for the first."""
    rows: int


class Collator:
    """Applies what was fitted on the training rows: it scales numbers, and finds ids' table rows.

    Prepared files hold raw numbers and hashes, so that a new id map need not rewrite them. This
    last step is the same code for the reader and the scorer, which rules out skew between them.
    `buffer` does the work for many rows at once, and `batch` then copies slices of buffers.
    """

    def __init__(self, fitted: Fitted, layout: Layout, slots: np.ndarray) -> None:
        self.fields, self._slots = fitted.fields, slots
        self._positions = fitted.positions
        self._sequences = {g.sequence: g.fields for g in layout.groups if g.sequence}
        looked_up = layout.fields[: len(layout.fields) - bool(layout.pairs)]
        self._unpenalized = [i for i, field in enumerate(looked_up) if not field.penalized]
        self._maps = [fitted.tables[layout.tables[field.table].name] for field in looked_up]
        self._singles = not any(f.multi_valued or f.weights for f in self.fields.features.sparse)
        self._pairer = Pairer(layout.pairs, self._singles) if layout.pairs else None
        # All floats share one matrix, so that a batch takes one copy however many parts it has.
        # Each label has two rows of it, for its values and its weights.
        self._labels = {name: 2 * place for place, name in enumerate(layout.labels)}
        self._position, self._dense, at = 2 * len(self._labels), {}, 2 * len(self._labels) + 1
        for name, width in layout.dense.items():
            self._dense[name] = slice(at, at := at + width)
        self._rarities = at
        self._item_types: dict[str, type] = {"ids": np.int32}
        if layout.weighted:
            self._item_types["weights"] = np.float32
        if layout.pairs:
            self._item_types["hashes"] = np.uint64

    def _empty_items(self, count: int) -> dict[str, np.ndarray]:
        return {name: np.empty(count, kind) for name, kind in self._item_types.items()}

    @property
    def columns(self) -> list[str]:
        """The prepared columns that a logged row is read from, apart from its labels."""
        return self.fields.columns + ["position"] * bool(self._positions)

    def buffer(
        self,
        table: pa.Table,
        shuffle: np.random.Generator | None = None,
        targets: Targets | None = None,
    ) -> Buffer:
        """Scales a table's numbers and looks up its ids, ready for `batch` to copy.

        With `shuffle`, the rows are permuted, and a few ids are swapped for unseen ones. A table
        that is only to be scored needs no `targets`, and no position.
        """
        count, all_bags = len(table), self.fields.named_bags(table)
        order = shuffle.permutation(count) if shuffle else np.arange(count)
        floats = np.empty((self._rarities + len(self._maps), count), np.float32)
        floats[: self._position + 1] = 0
        for name, (values, weights) in targets.read(table).items() if targets else ():
            floats[self._labels[name]] = np.nan_to_num(values.take(order), copy=False)
            floats[self._labels[name] + 1] = weights.take(order)
        if self._positions and "position" in table.schema.names:
            floats[self._position] = self._positions.codes(table).take(order)
        self.fields.fill_dense(table, order, {name: floats[at] for name, at in self._dense.items()})
        names = [*(field.name for field in self.fields.ids), *self._sequences]
        items = self._empty_items(sum(len(all_bags[name].hashes) for name in names))
        offsets = None if self._singles else np.empty((len(self._maps), count + 1), np.int64)
        start = field = 0
        for place, name in enumerate(names):
            bags, table_map, fields = all_bags[name], self._maps[field], 1
            if place >= len(self.fields.ids):
                fields = self._sequences[name].stop - field
                bags = _by_position(bags, fields)
            elif shuffle:
                bags = _with_stand_ins(bags, table_map.stand_in_rate, shuffle).permuted(order)
                all_bags[name] = bags  # a sequence must have the same ids as its pooled field
            own = slice(start, start + len(bags.hashes))
            rarity = floats[self._rarities + field :][:fields].reshape(-1)
            self._look_up(bags, table_map, {kind: items[kind][own] for kind in items}, rarity)
            if offsets is not None:
                ends = start + np.cumsum(bags.sizes()).reshape(fields, count)
                offsets[field : field + fields, 1:] = ends
                offsets[field : field + fields, 0] = (
                    [start, *ends[:-1, -1:].ravel()] if count else 0
                )
            start, field = own.stop, field + fields
        floats[self._rarities :][self._unpenalized] = 0
        if targets and (impressions := targets.impressions(table)) is not None:
            # Ids were counted by impression, so a row pays the penalty for each of its own.
            floats[self._rarities :] *= impressions.take(order)
        return Buffer(floats, offsets, items)

    def _look_up(
        self, bags: Bags, table_map: TableMap, items: dict[str, np.ndarray], rarity: np.ndarray
    ) -> None:
        if bags.lengths is None and bags.weights is None:
            search(_writable(bags.hashes), table_map, self._slots, items["ids"], rarity)
        else:
            of_each_id = np.empty(len(bags.hashes), np.float32)
            search(_writable(bags.hashes), table_map, self._slots, items["ids"], of_each_id)
            weights = NO_WEIGHTS if bags.weights is None else _writable(bags.weights)
            _bag_rarities(of_each_id, bags.sizes(), weights, rarity)
        if "weights" in items:
            items["weights"][:] = 1 if bags.weights is None else bags.weights
        if "hashes" in items:
            items["hashes"][:] = bags.hashes

    def batch(self, slices: Sequence[BufferSlice], size: int) -> NumpyBatch:
        """The slices' rows one after another, padded to `size`.

        POLY2's pairs are formed only here, since a whole buffer's would take too much memory.
        """
        count, fields, pairer = sum(s.stop - s.first for s in slices), len(self._maps), self._pairer
        floats = np.empty((self._rarities + fields + bool(pairer), size), np.float32)
        lengths = np.empty((fields + bool(pairer), size), np.int32)
        floats[:, count:] = floats[self._rarities + fields :] = lengths[:, count:] = 0
        plain = lengths[:fields, :count]
        if self._singles:
            plain[:], totals = 1, [count] * fields
        else:
            join_lengths(slices, plain)
            totals = plain.sum(axis=1).tolist()
        bounds = np.cumsum([0, *totals])
        if pairer:
            totals.append(pairer.count(plain, lengths[-1, :count]))
        items = self._empty_items(sum(totals))
        if slices:
            join_floats(slices, floats[: self._rarities + fields, :count])
            for name, into in items.items():
                join_items(slices, name, bounds, into)
        if pairer:
            weights = items.get("weights", NO_WEIGHTS)
            pairer.form(items["hashes"], lengths, bounds, items["ids"], weights)
        return NumpyBatch(
            ids=items["ids"],
            id_weights=items.get("weights"),
            lengths=lengths,
            totals=totals,
            sequence_lengths={name: lengths[at].sum(0) for name, at in self._sequences.items()},
            rarity=floats[self._rarities :],
            dense={name: floats[at].T for name, at in self._dense.items()},
            labels={name: floats[at] for name, at in self._labels.items()},
            weights={name: floats[at + 1] for name, at in self._labels.items()},
            positions=floats[self._position].astype(np.int64),
            rows=count,
        )


def _writable(values: np.ndarray) -> np.ndarray:
    """Arrow's arrays are read-only, and numba would compile each loop a second time for those."""
    return values if values.flags.writeable else values.copy()


def _by_position(bags: Bags, max_length: int) -> Bags:
    """A bag for each position and row, with the id that the row's list has there, if any.

    The positions lie one after another, as their fields do. Weights are left out.
    """
    sizes, positions = bags.sizes(), np.arange(max_length)[:, None]
    present = sizes > positions
    places = (np.cumsum(sizes) - sizes + positions)[present]
    return Bags(bags.hashes.take(places), present.ravel().astype(np.int64))


def _with_stand_ins(bags: Bags, rate: float, draw: np.random.Generator) -> Bags:
    """Swaps a share of the ids for random ones, so that the rows of unseen ids get trained."""
    if rate > MOST_STAND_INS:  # drawing so many places would hit some of them twice
        unseen = draw.integers(2**63, size=len(bags.hashes), dtype=np.uint64)
        return bags._replace(hashes=np.where(draw.random(len(unseen)) < rate, unseen, bags.hashes))
    swapped = draw.binomial(len(bags.hashes), rate) if rate else 0
    if not swapped:
        return bags
    hashes, places = bags.hashes.copy(), draw.integers(len(bags.hashes), size=swapped)
    hashes[places] = draw.integers(2**63, size=swapped)
    return bags._replace(hashes=hashes)


@jit
def _bag_rarities(
    rarities: np.ndarray, lengths: np.ndarray, weights: np.ndarray, pooled: np.ndarray
) -> None:
    """Each bag's rarity, which multiplies the square of its pooled vector in the penalty.

    Dividing by the squared weights makes that equal the penalty on the ids' own vectors: exactly
    for one id, and on average for several.
    """
    at = 0
    for bag in range(len(lengths)):
        total, squares = np.float32(0), np.float32(0)
        for _ in range(lengths[bag]):
            total += rarities[at]
            squares += weights[at] * weights[at] if len(weights) else np.float32(1)
            at += 1
        pooled[bag] = total / squares if squares > SMALLEST_SQUARE else np.float32(0)
