"""Petastorm on our prepared files, unshuffled and with no id map: petastorm_reader FOLDER"""

import sys
import time

from petastorm import make_batch_reader

from benchmarks.peers.common import report

if __name__ == "__main__":
    rates = []
    for pool in ("thread", "dummy"):
        with make_batch_reader(
            f"file://{sys.argv[1]}", reader_pool_type=pool, workers_count=2
        ) as reader:
            started = time.perf_counter()
            rows = sum(len(batch.label) for batch in reader)
            rates.append(rows / (time.perf_counter() - started))
    report(rate=max(rates))
