"""Fits the statistics of dense features on the training rows, and takes signed logarithms."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.features import DenseFeature
from clickrank.pipeline.encoding import vectors
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.encoding.numbers import LARGEST
from clickrank.pipeline.jit import jit, take
from clickrank.pipeline.preprocessing.buckets import quantile_edges
from clickrank.pipeline.preprocessing.split import Block, Split, read_blocks

QUANTILE_SAMPLE_ROWS = 200_000
DEFAULT_BUCKETS, FEW_VALUES = 32, 256
ROWS_A_VALUE = 100
VECTOR_SAMPLE_VALUES, VECTOR_VARIANCE = 8_000_000, 16
MOST_DEVIATIONS = 10.0
"""A standardized number is clipped to this many standard deviations from the mean."""


class Scaling(BaseModel):
    """The statistics of one dense feature.

    They are fitted on training rows only, so that nothing leaks from held-out rows, and are stored
    so that serving scales a number as training did. `mean` and `std` describe the values after any
    logarithm, while the bucket `edges` are raw values. A feature with `has_missing` gets a second
    input that flags its missing values.
    """

    mean: float
    std: float
    has_missing: bool
    edges: list[float]


class VectorScaling(BaseModel):
    """The statistics of one vector: each number's mean, and one scale for all of them.

    A single scale keeps the angles between vectors. It is chosen so that a long vector weighs no
    more than `VECTOR_VARIANCE` standardized numbers, and so does not drown the other features.
    """

    feature: DenseFeature
    mean: list[float]
    scale: float

    @cached_property
    def _mean(self) -> np.ndarray:
        return np.array(self.mean, np.float32)

    def scaled(self, column: pa.ChunkedArray) -> np.ndarray:
        """[row, size]. A missing vector is all zeros, which is the mean."""
        present, rows = vectors.as_matrix(column, len(self.mean))
        scaled = np.zeros((len(rows), len(self.mean)), np.float32)
        with np.errstate(over="ignore"):
            scaled[rows] = (present - self._mean) / np.float32(self.scale)
        return scaled.clip(-MOST_DEVIATIONS, MOST_DEVIATIONS, out=scaled)


def fit_vector(feature: DenseFeature, train: Split) -> VectorScaling:
    name, size = column_of(feature).name, feature.size or 1
    sample = train.sample(max(VECTOR_SAMPLE_VALUES // size, 1000), [name])[name]
    present = vectors.as_matrix(sample, size)[0].astype(float)
    present = present if len(present) else np.zeros((1, size))
    scale = np.sqrt(present.var(axis=0).sum() / min(size, VECTOR_VARIANCE))
    return VectorScaling(
        feature=feature, mean=present.mean(axis=0).tolist(), scale=scale if scale > 1e-30 else 1
    )


def raw_numbers(
    table: pa.Table, columns: Sequence[str], order: np.ndarray | None = None
) -> np.ndarray:
    """Returns the columns as a float32 array of shape [column, row], with the rows in `order`."""
    numbers = np.empty((len(columns), len(table)), np.float32)
    for row, name in zip(numbers, columns, strict=True):
        if order is None:
            row[:] = table[name].to_numpy()
        else:
            take(table[name].to_numpy(), order, row)
    return numbers


def signed_log(numbers: np.ndarray, features: Sequence[DenseFeature]) -> np.ndarray:
    """Applies sign(x) * log(1 + |x|) to the features that ask for it, and copies the others."""
    logged = np.array(["log" in (feature.transform or "") for feature in features], bool)
    values = np.abs(numbers)
    # Without AVX-512, NumPy vectorizes `log` but not `log1p`. NaNs would slow either.
    np.fmax(values, 0, out=values)
    np.log(np.add(values, 1, out=values), out=values)
    _finish_logs(numbers, logged, values)
    return values


@jit
def _finish_logs(numbers: np.ndarray, logged: np.ndarray, values: np.ndarray) -> None:
    """Adds back what rounding 1 + |x| has lost, which is all of a tiny x, and restores the sign."""
    one = np.float32(1)
    for feature in range(len(numbers)):
        given, made, wanted = numbers[feature], values[feature], logged[feature]
        for row in range(len(given)):
            size = abs(given[row])
            exact = made[row] + (size - ((one + size) - one)) / (one + size)
            signed = -exact if given[row] < 0 else exact
            made[row] = signed if wanted and given[row] == given[row] else given[row]


def fit_scalings(features: list[DenseFeature], train: Split, cluster: Cluster) -> list[Scaling]:
    if not features:
        return []
    step = -(-train.impressions // QUANTILE_SAMPLE_ROWS)
    tasks = ((blocks, features, step, train.aggregated) for blocks in train.tasks())
    results = list(cluster.map(_measure, tasks))
    counts, means, squares = np.concatenate([moments for moments, _ in results]).transpose(1, 0, 2)
    sample = np.concatenate([sample for _, sample in results], axis=1)
    count = counts.sum(axis=0)
    mean = (counts * means).sum(axis=0) / count.clip(1)
    std = np.sqrt((squares + counts * (means - mean) ** 2).sum(axis=0) / count.clip(1))
    return [
        Scaling(
            mean=0 if feature.transform == "none" else mean[i],
            std=1 if feature.transform == "none" or std[i] < 1e-30 else std[i],
            has_missing=count[i] < train.impressions,
            edges=feature.edges
            or quantile_edges(sample[i], feature.buckets or _buckets_for(sample[i])),
        )
        for i, feature in enumerate(features)
    ]


def _buckets_for(sample: np.ndarray) -> int:
    """A number with few values, such as a price, often means something by each exact one."""
    values = len(np.unique(sample))
    return FEW_VALUES if values <= min(FEW_VALUES, len(sample) // ROWS_A_VALUE) else DEFAULT_BUCKETS


def _measure(
    blocks: list[Block], features: list[DenseFeature], step: int, aggregated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each block's count, mean and sum of squared deviations, and a raw sample.

    An aggregated row counts once for each of its impressions.
    """
    columns = [column_of(feature).name for feature in features]
    moments, sample = [], []
    for block, table in zip(
        blocks, read_blocks(blocks, columns + ["out_of"] * aggregated), strict=True
    ):
        numbers = raw_numbers(table, columns)
        weights, sampled = ~np.isnan(numbers), np.arange(block.key % step, len(table), step)
        if aggregated:
            shown = table["out_of"].to_numpy().astype(np.int64)
            drawn = np.arange(block.key % step, shown.sum(), step)
            weights, sampled = weights * shown, np.searchsorted(np.cumsum(shown), drawn, "right")
        sample.append(numbers[:, sampled])
        values, count = np.fmax(signed_log(numbers, features), -LARGEST), weights.sum(axis=1)
        mean = (values * weights).sum(axis=1, dtype=float) / count.clip(1)
        deviations = values - mean[:, None]
        moments.append((count, mean, np.einsum("ij,ij->i", deviations * weights, deviations)))
    return np.array(moments), np.concatenate(sample, axis=1)
