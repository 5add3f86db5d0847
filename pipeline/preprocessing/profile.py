"""Measures each feature of the prepared rows: missing values, distinct ids and their coverage."""

import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.features import MAX_TABLE_ROWS
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fields import is_missing
from clickrank.pipeline.preprocessing.fit import fit
from clickrank.pipeline.preprocessing.fitted import Fitted, slots_uri
from clickrank.pipeline.preprocessing.id_search import own_rows
from clickrank.pipeline.preprocessing.split import Block, read_blocks
from clickrank.pipeline.preprocessing.splitting import Splits


class FeatureProfile(NamedTuple):
    """The figures for one feature. Those about ids are None for a number."""

    name: str
    kind: str
    missing: float
    """The share of training rows in which the feature is missing."""
    distinct: int | None = None
    coverage: float | None = None
    """The share of training lookups whose id is frequent enough for a row of its own."""
    unseen: float | None = None
    """The share of validation lookups whose id is in no training row."""


def missing_share(column: pa.ChunkedArray) -> float:
    return float(is_missing(column).mean())


def profile(config: Config, splits: Splits, cluster: Cluster) -> Iterator[FeatureProfile]:
    """Yields each feature's profile.

    It fits a temporary id map in which every id has a row, so that a rare id can be told from one
    that training never saw.
    """
    features = config.features
    every_id = features.model_copy(
        deep=True, update={"min_count": 1, "max_ids": MAX_TABLE_ROWS // 2}
    )
    for options in (*every_id.sparse, *every_id.crosses):
        options.min_count = options.max_ids = options.hash_size = None
    with tempfile.TemporaryDirectory(prefix="clickrank-") as folder:
        fitted = fit(every_id, config.data, splits.train, folder, cluster)
        slots = id_map.open_slots(slots_uri(folder, fitted.key), fitted.slots)
    fields, features = fitted.fields, features.flat
    columns = fields.columns
    empty = sum(cluster.map(_missing, ((blocks, columns) for blocks in splits.train.tasks())))
    missing = dict(zip(columns, np.atleast_1d(empty / splits.train.rows).tolist(), strict=True))
    unseen = _unseen(fitted, slots, splits)
    for feature in features.sparse:
        if feature.name in fields.history_names:
            yield FeatureProfile(feature.name, "history", missing[column_of(feature).name])
            continue
        table = fitted.tables[feature.table or feature.name]
        counts = slots["count"][table.first_slot :][: _extent(fitted, table)]
        counts = np.sort(counts[counts >= (feature.min_count or features.min_count or 1)])
        covered = counts[-(feature.max_ids or features.max_ids) :].sum(dtype=float) * (
            not feature.hash_size
        )
        yield FeatureProfile(
            feature.name,
            feature.part or ("list" if feature.multi_valued else "id"),
            missing[column_of(feature).name],
            table.distinct,
            covered / max(table.lookups, 1),
            unseen.get(feature.name),
        )
    for number in (*features.dense, *config.features.vectors):
        kind = "counter" if number.name in fields.counted else "vector" if number.size else "number"
        yield FeatureProfile(number.name, kind, missing[column_of(number).name])


def _extent(fitted: Fitted, table: id_map.TableMap) -> int:
    later = [t.first_slot for t in fitted.tables.values() if t.first_slot > table.first_slot]
    return min(later, default=fitted.slots) - table.first_slot


def _missing(blocks: list[Block], columns: list[str]) -> np.ndarray:
    tables = read_blocks(blocks, columns)
    return np.sum([[missing_share(t[name]) * len(t) for name in columns] for t in tables], axis=0)


def _unseen(fitted: Fitted, slots: np.ndarray, splits: Splits) -> dict[str, float]:
    fields, valid = fitted.fields, splits.valid
    totals = np.zeros((len(fields.tallied), 2))
    for table in valid.read(valid.cover(0, valid.rows), fields.id_columns):
        for total, field, bags in zip(totals, fields.tallied, fields.bags(table), strict=True):
            rows = own_rows(bags.hashes, fitted.tables[field.table], slots)
            total += (rows < 0).sum(), len(rows)
    return {
        f.name: float(new / all_)
        for f, (new, all_) in zip(fields.tallied, totals, strict=True)
        if all_
    }
