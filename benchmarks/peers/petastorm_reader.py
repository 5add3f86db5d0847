"""Petastorm on our prepared files, with the faster of its pools: petastorm_reader FOLDER"""

import sys
import time

from petastorm import make_batch_reader
from petastorm.pytorch import BatchedDataLoader

from benchmarks.peers.common import BATCH, report

SHUFFLED_ROWS = 500_000  # as many as ours holds


def rate(pool, count):
    url = f"file://{sys.argv[1]}"
    with make_batch_reader(url, reader_pool_type=pool, workers_count=2) as reader:
        started = time.perf_counter()
        return count(reader) / (time.perf_counter() - started)


def row_groups(reader):
    return sum(len(group.label) for group in reader)


def batches(reader):
    loader = BatchedDataLoader(reader, BATCH, shuffling_queue_capacity=SHUFFLED_ROWS)
    return sum(len(batch["label"]) for batch in loader)


if __name__ == "__main__":
    ways = (row_groups, batches)
    report(**{way.__name__: max(rate(pool, way) for pool in ("thread", "dummy")) for way in ways})
