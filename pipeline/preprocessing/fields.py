"""Turns prepared columns into a model's fields: bags of id hashes, and scaled numbers."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property, partial, reduce
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from clickrank.models.layout import NUMBERS
from clickrank.pipeline.config.features import (
    MAX_LIST_LENGTH,
    Cross,
    DenseFeature,
    FeatureSettings,
    SparseFeature,
    TableOptions,
)
from clickrank.pipeline.config.tracked import HistorySettings
from clickrank.pipeline.encoding import ids, times
from clickrank.pipeline.encoding.columns import column_of, feature_columns, weights_name
from clickrank.pipeline.encoding.hashing import combine
from clickrank.pipeline.encoding.numbers import LARGEST
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.jit import jit, take
from clickrank.pipeline.preprocessing.buckets import code_hashes, padded_edges, stacked_codes
from clickrank.pipeline.preprocessing.scaling import (
    MOST_DEVIATIONS,
    Scaling,
    VectorScaling,
    raw_numbers,
    signed_log,
)

HOUR = 3_600_000_000
THURSDAY = 3  # 1970-01-01, counting from Monday

Columns: TypeAlias = pa.Table | Mapping[str, pa.ChunkedArray]


class Bags(NamedTuple):
    """The ids of one field for a run of rows, where each row has a bag of any number of ids.

    `hashes` holds the bags end to end, and `lengths` says how many ids each row has. `lengths` is
    None when every row has exactly one id, which lets that common case skip the index arithmetic.
    `weights`, if present, has one weight for each hash.
    """

    hashes: np.ndarray
    lengths: np.ndarray | None = None
    weights: np.ndarray | None = None

    def sizes(self) -> np.ndarray:
        return np.ones(len(self.hashes), np.int64) if self.lengths is None else self.lengths

    def permuted(self, order: np.ndarray) -> "Bags":
        """Returns the bags with their rows rearranged. `order` must name every row once."""
        lengths, places = None, order
        if self.lengths is not None:
            lengths = self.lengths[order]
            shifts = np.cumsum(self.lengths)[order] - np.cumsum(lengths)
            places = np.arange(len(self.hashes)) + np.repeat(shifts, lengths)
        weights = None if self.weights is None else self.weights.take(places)
        take(self.hashes, places, hashes := np.empty_like(self.hashes))
        return Bags(hashes, lengths, weights)


class IdField(NamedTuple):
    """An input that is looked up in a table: a sparse feature, a bucketed number or a cross."""

    name: str
    table: str
    options: TableOptions
    weighted: bool


def is_missing(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Marks the rows of a prepared column that have no value, or an empty list."""
    if pa.types.is_list(column.type):
        return np.asarray(pc.list_value_length(column)) == 0
    values = column.to_numpy()
    if values.dtype.kind == "f":
        return np.isnan(values)
    return (values == ids.MISSING) | (values == times.MISSING)


class Fields(BaseModel):
    """Makes a model's inputs from prepared rows, using the features and their fitted statistics.

    Buckets, crosses, list limits and scaling are applied here, when rows are read, so changing them
    does not need the log to be prepared again. This object is stored with the id map and in the
    bundle, so that counting, training and scoring all make their inputs with the same code.
    """

    features: FeatureSettings
    """The flat features, in which counters are numbers and histories are lists."""
    scalings: list[Scaling]
    vectors: list[VectorScaling] = []
    counted: dict[str, str] = {}
    """Maps each number that comes from a counter to that counter's name."""
    histories: list[HistorySettings] = []
    ages: dict[str, str] = {}
    """Maps each table whose ids have a counter of their own to the name of their age."""

    @cached_property
    def history_names(self) -> set[str]:
        return {history.output for history in self.histories}

    @cached_property
    def tallied(self) -> list[IdField]:
        """The fields whose ids are counted for the id map.

        Histories are not. A clicked item is in many of them, so it would get a row of its own for
        having been clicked, and the shared rows would come to stand for the label.
        """
        return [field for field in self.ids if field.name not in self.history_names]

    @cached_property
    def all_features(self) -> list[SparseFeature | DenseFeature]:
        """The features that have a prepared column, which crosses do not."""
        return [*self.features.sparse, *self.features.dense, *(v.feature for v in self.vectors)]

    @cached_property
    def ids(self) -> list[IdField]:
        return id_fields(self.features)

    @cached_property
    def columns(self) -> list[str]:
        """The prepared columns that the fields are made from."""
        columns = feature_columns(self.features) + [column_of(v.feature) for v in self.vectors]
        return [c.name for c in columns] + [weights_name(c) for c in columns if c.weighted]

    @cached_property
    def id_columns(self) -> list[str]:
        """The subset of `columns` that `bags` needs, so that counting ids reads no others."""
        sparse = [f for f in self.features.sparse if f.name not in self.history_names]
        columns = list(dict.fromkeys(map(column_of, [*self.bucketed, *sparse])))
        return [c.name for c in columns] + [weights_name(c) for c in columns if c.weighted]

    @cached_property
    def bucketed(self) -> list[DenseFeature]:
        """The numbers that become ids, whether for themselves or only for a cross."""
        factors = {name for cross in self.features.crosses for name in cross.of}
        return [f for f in self.features.dense if f.bucketed or f.name in factors]

    @cached_property
    def bucketed_columns(self) -> list[str]:
        return [self.column_names[feature.name] for feature in self.bucketed]

    @cached_property
    def number_names(self) -> list[str]:
        """The feature behind each column of the group `NUMBERS`: values, missing flags, vectors."""
        valued = [(feature.name, scaling) for feature, scaling in self._valued]
        names = [name for name, _ in valued] + [name for name, s in valued if s.has_missing]
        return names + [v.feature.name for v in self.vectors for _ in v.mean]

    @cached_property
    def _valued(self) -> list[tuple[DenseFeature, Scaling]]:
        pairs = zip(self.features.dense, self.scalings, strict=True)
        return [(feature, scaling) for feature, scaling in pairs if feature.transform != "bucket"]

    @cached_property
    def column_names(self) -> dict[str, str]:
        """Maps each of `all_features` to its prepared column."""
        return {f.name: column_of(f).name for f in self.all_features}

    @property
    def dense_widths(self) -> dict[str, int]:
        """The name and width of each dense group. `fill_dense` must fill every one of them."""
        return {NUMBERS: len(self.number_names)}

    @cached_property
    def valued_columns(self) -> list[str]:
        """The prepared columns that `fill_numbers` takes."""
        return [self.column_names[feature.name] for feature, _ in self._valued]

    def fill_dense(self, table: pa.Table, order: np.ndarray, into: dict[str, np.ndarray]) -> None:
        """Fills each dense group's [width, row] array, taking the table's rows in `order`."""
        self.fill_numbers(raw_numbers(table, self.valued_columns, order), into)
        self.fill_vectors(table, order, into)

    def fill_numbers(self, raw: np.ndarray, into: dict[str, np.ndarray]) -> None:
        features = [feature for feature, _ in self._valued]
        _standardize(signed_log(raw, features), self._scales, into[NUMBERS])

    def fill_vectors(self, table: Columns, order: np.ndarray, into: dict[str, np.ndarray]) -> None:
        at = len(self.number_names)
        for vector in reversed(self.vectors):
            at, column = at - len(vector.mean), table[self.column_names[vector.feature.name]]
            into[NUMBERS][at : at + len(vector.mean)] = vector.scaled(column)[order].T

    @cached_property
    def _scales(self) -> np.ndarray:
        scales = [
            (s.mean, s.std, LARGEST if f.transform == "none" else MOST_DEVIATIONS, s.has_missing)
            for f, s in self._valued
        ]
        return np.array(scales, np.float32).reshape(-1, 4)

    def bags(self, table: pa.Table) -> list[Bags]:
        """Returns the bags of each field in `tallied`, in that order."""
        made = self.named_bags(table, without=self.history_names)
        return [made[field.name] for field in self.tallied]

    def named_bags(self, table: pa.Table, without: Collection[str] = ()) -> dict[str, Bags]:
        """Returns the bags by name, including those of numbers bucketed only for a cross."""
        made = self.sparse_bags(table, (f for f in self.features.sparse if f.name not in without))
        hashes = self.bucket_hashes(raw_numbers(table, self.bucketed_columns))
        made |= {f.name: Bags(own) for f, own in zip(self.bucketed, hashes, strict=True)}
        for cross in self.features.crosses:
            made[cross.name] = cross_bags(cross, [made[name] for name in cross.of])
        return made

    def sparse_bags(self, table: Columns, features: Iterable[SparseFeature]) -> dict[str, Bags]:
        """Each feature reads its own columns, so those may be of any length."""
        return {f.name: _sparse(f, table, self.column_names[f.name]) for f in features}

    def bucket_hashes(self, raw: np.ndarray) -> np.ndarray:
        """From the numbers of `bucketed_columns` to their ids, both as [feature, row]."""
        return code_hashes(stacked_codes(raw, self._edges))

    @cached_property
    def _edges(self) -> np.ndarray:
        edges = {f.name: s.edges for f, s in zip(self.features.dense, self.scalings, strict=True)}
        return padded_edges([edges[feature.name] for feature in self.bucketed])


def cross_bags(cross: Cross, factors: list[Bags]) -> Bags:
    if cross.max_length is None and any(bags.lengths is not None for bags in factors):
        most = np.prod([bags.sizes() for bags in factors], axis=0, dtype=float).max(initial=0)
        if most > MAX_LIST_LENGTH:
            raise UserError(
                f"The cross {cross.name} has {most:,.0f} combinations in one row; the limit is "
                f"{MAX_LIST_LENGTH:,}. Set max_length on the cross or on its lists."
            )
    return reduce(partial(crossed, most=cross.max_length), factors)


@jit
def _standardize(values: np.ndarray, scales: np.ndarray, into: np.ndarray) -> None:
    """Scales and clips each number. A missing value becomes 0, the mean, and sets its flag."""
    flags = len(values)
    for number in range(len(values)):
        given, scaled = values[number], into[number]
        mean, std, limit = scales[number, 0], scales[number, 1], scales[number, 2]
        for row in range(len(given)):
            value = min(max((given[row] - mean) / std, -limit), limit)
            scaled[row] = value if given[row] == given[row] else np.float32(0)
        if scales[number, 3]:
            for row in range(len(given)):
                into[flags, row] = given[row] != given[row]
            flags += 1


def id_fields(features: FeatureSettings) -> list[IdField]:
    def weighted(feature: SparseFeature) -> bool:
        return column_of(feature).weighted or (feature.multi_valued and feature.pooling == "mean")

    fields = [IdField(f.name, f.table or f.name, f, weighted(f)) for f in features.sparse]
    with_weights = {field.name for field in fields if field.weighted}
    fields += [IdField(f.name, f.name, TableOptions(), False) for f in features.dense if f.bucketed]
    fields += [IdField(c.name, c.name, c, bool(with_weights & set(c.of))) for c in features.crosses]
    return fields


def _sparse(feature: SparseFeature, table: Columns, name: str) -> Bags:
    column = table[name]
    if feature.part:
        hours = (moments := column.to_numpy()) // HOUR
        codes = hours % 24 if feature.part == "hour" else (hours // 24 + THURSDAY) % 7
        return Bags(code_hashes(np.where(moments == times.MISSING, -1, codes)))
    if not pa.types.is_list(column.type):
        return Bags(column.to_numpy().view(np.uint64))
    lists = column.combine_chunks()
    lengths = np.diff(lists.offsets.to_numpy()).astype(np.int64)
    hashes, weights = lists.flatten().to_numpy().view(np.uint64), None
    if (spec := column_of(feature)).weighted:
        weights = table[weights_name(spec)].combine_chunks().flatten().to_numpy()
    if feature.max_length and lengths.max(initial=0) > feature.max_length:
        places = _places(lengths)
        from_end = np.repeat(lengths, lengths) - 1 - places
        kept = (places if feature.keep == "first" else from_end) < feature.max_length
        hashes, weights = hashes[kept], None if weights is None else weights[kept]
        lengths = lengths.clip(max=feature.max_length)
    if feature.pooling == "mean" and feature.multi_valued:
        # TorchRec's own mean pooling is wrong with weights; a weighted sum is right everywhere.
        shares = np.repeat(1 / lengths.clip(1), lengths).astype(np.float32)
        weights = shares if weights is None else weights * shares
    return Bags(hashes, lengths, weights)


def _places(lengths: np.ndarray) -> np.ndarray:
    """Returns each item's index within its own bag."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def pairing(left: Bags, right: Bags, most: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs every left id of a row with every right id of that row, up to `most` pairs a row.

    Returns the pairs' indexes into `left`, their indexes into `right`, and each row's number of
    pairs.
    """
    left_sizes, right_sizes = left.sizes(), right.sizes()
    lengths = (left_sizes * right_sizes).clip(max=most or MAX_LIST_LENGTH)
    i, j = np.divmod(_places(lengths), np.repeat(right_sizes, lengths))
    i += np.repeat(np.cumsum(left_sizes) - left_sizes, lengths)
    j += np.repeat(np.cumsum(right_sizes) - right_sizes, lengths)
    return i, j, lengths


def crossed(left: Bags, right: Bags, most: int | None) -> Bags:
    """Returns the cross of two fields: an id for each pair, weighted by the product of weights."""
    if left.lengths is None and right.lengths is None:
        return Bags(combine(left.hashes, right.hashes))
    many, one = (right, left) if left.lengths is None else (left, right)
    if one.lengths is None and one.weights is None and not most:  # there is no need to pair
        hashes = (many.hashes, one.hashes.repeat(many.sizes()))
        return many._replace(hashes=combine(*(hashes if many is left else hashes[::-1])))
    i, j, lengths = pairing(left, right, most)
    given = [b.weights[at] for b, at in ((left, i), (right, j)) if b.weights is not None]
    weights = reduce(np.multiply, given) if given else None
    return Bags(combine(left.hashes[i], right.hashes[j]), lengths, weights)
