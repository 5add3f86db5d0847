"""Writes the reference workload's **synthetic** log: python -m benchmarks.synthetic FILE ROWS

It has Criteo's raw layout, and about as many distinct ids in each column as Criteo's Kaggle set.
It is for timing. Its labels follow a made-up model, so that training has something to learn, and
its AUCs say nothing about real logs.
"""

import sys

import numpy as np
import polars as pl

from benchmarks.peers.common import IDS, NUMBERS
from clickrank.pipeline.encoding.hashing import combine

DISTINCT_IDS = [1500, 600, 10**7, 2 * 10**6, 300, 24, 12_000, 600, 3, 90_000, 5700, 8 * 10**6, 3200]
DISTINCT_IDS += [27, 15_000, 5 * 10**6, 10, 5700, 2200, 4, 7 * 10**6, 18, 15, 300_000, 100, 140_000]
ZIPF_EXPONENT = 1.1
ROWS_AT_ONCE = 200_000
BASE_LOGIT, OF_AN_ID, OF_A_PAIR, OF_A_NUMBER = -1.3, 0.25, 0.7, 0.1


def _hashed(values, salt):
    return combine(np.full(1, salt + 1, np.uint64), values.astype(np.uint64))


def _effect(hashes):
    """A value from -1 to 1 that each id keeps, whichever file it is in."""
    return hashes.view(np.int64) / 2.0**63


def _zipf(draw, distinct, rows):
    """Ranks from 1 to `distinct`, by inverting the power law's cumulative distribution."""
    power = 1 - ZIPF_EXPONENT
    return (1 + draw.random(rows) * ((distinct + 1) ** power - 1)) ** (1 / power) // 1


def _some_rows(draw, rows):
    logits, columns, factors = np.full(rows, BASE_LOGIT), {}, []
    for place, name in enumerate(NUMBERS):
        noise = draw.standard_normal(rows)
        counts = np.exp(1 + place % 5 + 1.5 * noise).astype(np.int64)
        logits += OF_A_NUMBER * noise * (-1) ** place
        columns[name] = pl.Series(counts).set(pl.Series(draw.random(rows) < place % 4 / 8), None)
    for place, (name, distinct) in enumerate(zip(IDS, DISTINCT_IDS, strict=True)):
        hashes = _hashed(_zipf(draw, distinct, rows), place)
        logits += OF_AN_ID * _effect(hashes)
        factors.append(_effect(_hashed(hashes, place)))
        digits = hashes.astype(np.uint32).tobytes().hex().encode()
        text = pl.Series(np.frombuffer(digits, "S8")).cast(pl.String)
        columns[name] = text.set(pl.Series(draw.random(rows) < (place % 5 == 3) * 0.4), None)
    logits += OF_A_PAIR * sum(a * b for a, b in zip(factors[:13], factors[13:], strict=True))
    return pl.DataFrame({"label": (draw.logistic(size=rows) < logits).astype(np.int8), **columns})


def write(path, rows, seed=0):
    draw = np.random.default_rng(seed)
    with open(path, "wb") as file:
        for first in range(0, rows, ROWS_AT_ONCE):
            some = _some_rows(draw, min(ROWS_AT_ONCE, rows - first))
            some.write_csv(file, include_header=False, separator="\t")


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]))
