"""One global row order."""

import json
import threading
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import polars as pl
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickrank.jobs.train import train
from clickrank.pipeline.errors import Transient, UserError
from clickrank.pipeline.loading import reader
from clickrank.pipeline.loading.collator import Collator
from clickrank.pipeline.loading.process import ReaderProcess
from clickrank.pipeline.loading.reader import Reader, prefetched
from clickrank.pipeline.preprocessing import part_file, part_writer
from clickrank.pipeline.preprocessing.fitted import fitted_folder, slots_uri
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.targets import Targets
from clickrank.pipeline.training.builder import build_layout
from tests.support.data import collator_of, job_of
from tests.support.logs import configured, small, write_log
from tests.support.runs import assert_same_tensors, contents, put

NUMBERED = {"sparse": ["id"], "dense": [{"name": "row", "transform": "none"}]}


def numbered_job(folder, rows, **changes):
    row = pl.int_range(rows)
    pl.select(row=row, y=row % 2, id=row % 1000).write_csv(folder / "log.csv")
    settings = {"data": {"train": folder / "log.csv", "label": "y"}, "features": NUMBERED}
    return job_of(configured(settings, folder / "out", **changes))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with patch.object(part_writer, "BLOCK_ROWS", 64):
        return numbered_job(tmp_path_factory.mktemp("numbered"), 700)


def steps(job, size, ranks, seed=0, epoch=0, first=0, slices=1):
    """The row numbers in each step, over all ranks in turn."""
    readers = [
        Reader(
            job.splits.train,
            collator_of(job),
            size,
            r,
            ranks,
            seed,
            Targets.of(job.config.data),
            slices,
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


@given(st.integers(5, 700), st.integers(2, 7), st.integers(0, 2), st.integers(1, 8), st.data())
def test_each_row_once_in_the_same_step_on_any_number_of_ranks(
    job, size, ranks, epoch, slices, data
):
    alone = steps(job, size, 1, epoch=epoch, slices=slices)
    rows = [row for step in alone for row in step]
    assert len(set(rows)) == len(rows) == job.splits.train.rows
    assert all(len(step) == size for step in alone[:-1])
    first = data.draw(st.integers(0, len(alone) - 1))
    assert steps(job, size, ranks, epoch=epoch, first=first, slices=slices) == alone[first:]


def test_each_slice_of_a_batch_draws_from_the_whole_log(job):
    for step in steps(job, 64, 1, slices=8)[:-1]:
        assert all(min(rows) < 200 and max(rows) > 500 for rows in np.split(np.array(step), 8))


@pytest.fixture(scope="module")
def remote_job(s3_server, tmp_path_factory):
    """Files of one block and of forty, with lists, and counters in files beside them."""
    folder = tmp_path_factory.mktemp("remote")
    for number, rows in enumerate([50, 2560, 64, 2560]):
        write_log(folder / f"{number}.csv", rows, seed=number)
    counters = {"data__time": "time", "features__counters": [{"by": "item", "half_lives": ["1h"]}]}
    with patch.object(part_writer, "BLOCK_ROWS", 64):
        local = job_of(small(folder, folder.with_suffix(".out"), **counters))
    put(prefix := s3_server.new_prefix(), contents(local.splits.train.folder))
    return local, Split.model_validate(local.splits.train.model_dump() | {"folder": prefix})


def assert_same_batches(first, second):
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_equal(ours._asdict(), theirs._asdict())


@pytest.mark.parametrize("seed", [0, None])
def test_a_store_gives_the_disks_batches_in_few_requests(remote_job, seed):
    job, split = remote_job
    on_disk, in_store = (
        Reader(s, collator_of(job), 256, seed=seed) for s in (job.splits.train, split)
    )
    with patch.object(part_file, "_fetch", wraps=part_file._fetch) as fetch:
        assert_same_batches(on_disk.epoch(), in_store.epoch())
    assert 0 < fetch.call_count < 0.4 * 2 * len(split.blocks)
    assert_same_batches(on_disk.epoch(1, 7), in_store.epoch(1, 7))


def test_a_readers_process_gives_the_same_batches_and_errors_and_its_death_is_named(remote_job):
    job, split = remote_job
    layout = build_layout(job.config, job.fitted, split.rows)
    reading = Reader(split, collator_of(job), 256, seed=0, targets=split.targets(job.config.data))
    path = slots_uri(fitted_folder(job.config), job.fitted.key)
    with closing(ReaderProcess(job.fitted, layout, path)) as process:
        left_open = process.epoch(reading, 0, 0)
        assert_same_batches([next(left_open)], [next(reading.epoch())])
        assert_same_batches(process.epoch(reading, 1, 2), reading.epoch(1, 2))
        gone = Split.model_validate(split.model_dump() | {"folder": f"{split.folder}/gone"})
        with pytest.raises(UserError, match=r"gone.*no such file") as raised:
            next(process.epoch(replace(reading, split=gone), 0, 0))
        assert isinstance(raised.value.__cause__, OSError)
        process._process.kill()
        with pytest.raises(Transient, match="has died"):
            list(left_open)


def test_a_run_reports_its_wait_writes_a_trace_and_is_the_same_with_a_process(log, tmp_path):
    settings = {"train__epochs": 4, "train__patience": 0}
    apart = train(
        small(log, tmp_path / "a", train__reader="process", train__profile=True, **settings)
    )
    batch = Collator.batch
    with patch.object(Collator, "batch", lambda *given: time.sleep(0.2) or batch(*given)):
        starved = train(small(log, tmp_path / "b", **settings))
    assert_same_tensors(tmp_path / "a", tmp_path / "b")
    assert 0 < apart["train"]["data_wait"] < starved["train"]["data_wait"] < 1
    events = json.loads((tmp_path / "a/profile/rank0.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::_fused_adamw_" for event in events) == 10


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
