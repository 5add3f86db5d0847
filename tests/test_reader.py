"""One global row order."""

import threading
from unittest.mock import patch

import numpy as np
import polars as pl
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickrank.jobs.train import train
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.loading import reader
from clickrank.pipeline.loading.reader import Reader, prefetched
from clickrank.pipeline.preprocessing import prepare
from clickrank.pipeline.preprocessing.targets import Targets
from tests.support.data import collator_of, job_of
from tests.support.logs import configured

NUMBERED = {"sparse": ["id"], "dense": [{"name": "row", "transform": "none"}]}


def numbered_job(folder, rows, **changes):
    row = pl.int_range(rows)
    pl.select(row=row, y=row % 2, id=row % 1000).write_csv(folder / "log.csv")
    settings = {"data": {"train": folder / "log.csv", "label": "y"}, "features": NUMBERED}
    return job_of(configured(settings, folder / "out", **changes))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with patch.object(prepare, "BLOCK_ROWS", 64):
        return numbered_job(tmp_path_factory.mktemp("numbered"), 700)


def steps(job, size, ranks, seed=0, epoch=0, first=0):
    """The row numbers in each step, over all ranks in turn."""
    readers = [
        Reader(
            job.splits.train, collator_of(job), size, r, ranks, seed, Targets.of(job.config.data)
        )
        for r in range(ranks)
    ]
    with patch.multiple(reader, FEWEST_LANE_ROWS=100, SHUFFLED_BLOCKS=4):
        batches = list(zip(*(r.epoch(epoch, first) for r in readers), strict=True))
    for step, batch in enumerate(batches, first):
        assert all(
            sum(b.weights.values()).sum() == b.rows and len(b.positions) == readers[0].local_size
            for b in batch
        )
        assert readers[0].is_padded(step) == any(b.rows < len(b.positions) for b in batch)
    return [[int(n) for b in batch for n in b.dense["numbers"][: b.rows, 0]] for batch in batches]


@given(st.integers(5, 700), st.integers(2, 7), st.integers(0, 2), st.data())
def test_each_row_once_in_the_same_step_on_any_number_of_ranks(job, size, ranks, epoch, data):
    alone = steps(job, size, 1, epoch=epoch)
    rows = [row for step in alone for row in step]
    assert len(set(rows)) == len(rows) == job.splits.train.rows
    assert all(len(step) == size for step in alone[:-1])
    first = data.draw(st.integers(0, len(alone) - 1))
    assert steps(job, size, ranks, epoch=epoch, first=first) == alone[first:]


def test_the_order_follows_seed_and_epoch(job):
    orders = [steps(job, 50, 1, seed, epoch)[0] for seed, epoch in [(0, 0), (0, 0), (1, 0), (0, 1)]]
    assert orders[0] == orders[1] and len(set(map(tuple, orders))) == 3
    unshuffled = [row for step in steps(job, 50, 1, seed=None) for row in step]
    assert unshuffled == sorted(unshuffled)


def test_each_of_four_ranks_reads_under_35_percent_of_the_bytes(tmp_path):
    job = numbered_job(tmp_path, 1_000_000)
    size = sum(part.stat().st_size for part in (tmp_path / "out/prepared").glob("*.parquet"))
    size -= 8 * 1_000_000  # the row hashes, which training does not read
    next(Reader(job.splits.train, collator := collator_of(job), 8192).epoch())  # compiles the loops
    for rank in range(4):
        before = psutil.Process().io_counters().read_chars
        rows = sum(b.rows for b in Reader(job.splits.train, collator, 4096, rank, 4, 0).epoch())
        assert 0.2 < (psutil.Process().io_counters().read_chars - before) / size < 0.35
        assert rows == pytest.approx(200_000, abs=5)


def test_a_log_sorted_by_label_trains_as_well_as_a_shuffled_one(tmp_path):
    draw = np.random.default_rng(0)
    ids = draw.integers(300, size=(3, 900_000))
    logits = -1.5 + (draw.normal(0, 0.6, 300)[ids]).sum(axis=0)
    log = pl.DataFrame(
        {
            "y": draw.random(len(logits)) < 1 / (1 + np.exp(-logits)),
            **dict(zip("abc", ids, strict=True)),
        }
    )
    log[:50_000].write_parquet(tmp_path / "held.parquet")
    aucs = []
    for name, frame in (("shuffled", log[50_000:]), ("sorted", log[50_000:].sort("y"))):
        frame.write_parquet(tmp_path / f"{name}.parquet")
        data = {
            "train": tmp_path / f"{name}.parquet",
            "valid": tmp_path / "held.parquet",
            "label": "y",
        }
        settings = {"data": data, "features": {"sparse": list("abc")}, "model": {"mlp": [16]}}
        aucs.append(train(configured(settings, tmp_path / name, train__epochs=1))["valid"]["auc"])
    assert aucs[0] > 0.7 and aucs[1] == pytest.approx(aucs[0], abs=0.005)


def test_a_damaged_part_is_named(tmp_path):
    job = numbered_job(tmp_path, 5000)
    (part,) = (tmp_path / "out/prepared").glob("*.parquet")
    content = bytearray(part.read_bytes())
    content[len(content) // 4] ^= 1  # the last half is the row hashes, which training skips
    part.write_bytes(content)
    with pytest.raises(UserError, match=part.name):
        steps(job, 100, 1)


def test_prefetching_is_bounded_passes_errors_on_and_ends_its_thread():
    made = []

    def items():
        for item in range(100):
            made.append(item)
            yield 1 / (50 - item)

    before, stream = threading.active_count(), prefetched(items(), depth=3)
    next(stream)
    stream.close()
    assert len(made) <= 6 and threading.active_count() == before
    with pytest.raises(ZeroDivisionError):
        list(prefetched(items()))
