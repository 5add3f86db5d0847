"""Cuts numbers into buckets, whose codes are then hashed like any other id."""

from collections.abc import Sequence

import numpy as np

from clickrank.pipeline.encoding.hashing import GOLDEN, mix
from clickrank.pipeline.jit import ONE, jit


def quantile_edges(sample: np.ndarray, buckets: int) -> list[float]:
    """Cuts the values into buckets of about equal size.

    A value that is commoner than a bucket's share counts as just that share. Otherwise the zeros
    of a number such as a capital gain would use up nearly all the buckets.
    """
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    if len(values) <= buckets:
        return values[1:].tolist()
    commonest = np.sort(counts)[::-1][:buckets]
    shares = (counts.sum() - np.cumsum(commonest) + commonest) / np.arange(buckets, 0, -1)
    reached = np.cumsum(np.minimum(counts, shares.min()))
    # Each edge is the next value above a quantile, so that a common value ends its bucket.
    last = np.searchsorted(reached, np.arange(1, buckets) * (reached[-1] / buckets) - 1e-6)
    return np.unique(values[(last + 1).clip(max=len(values) - 1)]).tolist()


def code_hashes(codes: np.ndarray) -> np.ndarray:
    """Hashes the numbers of buckets, hours or weekdays. The code -1 stands for a missing value."""
    return mix(codes.astype(np.uint64) + GOLDEN)


def padded_edges(edges: Sequence[list[float]]) -> np.ndarray:
    """[feature, edge], filled up to a power of two with edges that no number reaches."""
    longest = max(map(len, edges), default=0)
    padded = np.full((len(edges), 1 << longest.bit_length()), np.inf, np.float32)
    for row, own in zip(padded, edges, strict=True):
        row[: len(own)] = own
    return padded


def stacked_codes(numbers: np.ndarray, padded: np.ndarray) -> np.ndarray:
    """The bucket of each of [feature, row]: how many edges it has reached, or -1 if missing."""
    _find_buckets(numbers, padded, codes := np.zeros(numbers.shape, np.uint64))
    return codes.view(np.int64) - np.isnan(numbers)


def bucket_codes(numbers: np.ndarray, edges: list[float]) -> np.ndarray:
    """The same for one feature."""
    return stacked_codes(np.array([numbers]), padded_edges([edges]))[0]


@jit
def _find_buckets(numbers: np.ndarray, edges: np.ndarray, codes: np.ndarray) -> None:
    """Runs a binary search for all the rows at once, so there is no branch to mispredict."""
    for feature in range(len(numbers)):
        given, own, found = numbers[feature], edges[feature], codes[feature]
        step = np.uint64(len(own)) >> ONE
        while step:
            for row in range(len(given)):
                found[row] += step * np.uint64(own[found[row] + step - ONE] <= given[row])
            step >>= ONE
