"""Preprocessing, file formats and the reader."""

import gzip
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise

import polars as pl
import pyarrow as pa

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, peer, rate, run
from benchmarks.peers.common import BATCH, COLUMNS, report

FORMAT_ROWS, SMALL_FILES = 1_000_000, 20_000
WRITERS = {
    "tsv": partial(pl.DataFrame.write_csv, separator="\t"),
    "jsonl": pl.DataFrame.write_ndjson,
    "parquet": pl.DataFrame.write_parquet,
}


def preprocessing():
    def ours(rows):
        return run(
            *CLICKRANK, "preprocess", workload.config(f"log-{rows}", workload.log(rows), True)
        )

    def other(name, rows):
        with tempfile.TemporaryDirectory(dir=workload.WORK) as folder:
            return peer(name, "preprocessors", name, workload.log(rows), folder)

    def fuxictr(rows):
        headed = workload.WORK / "headed.csv"
        headed.write_bytes("\t".join(COLUMNS).encode() + b"\n" + workload.log(rows).read_bytes())
        return peer("fuxictr", "libraries", "fuxictr", "-", "prepare", headed)

    peers = [
        ("Ray Data", 20_000_000, partial(other, "ray_data")),
        ("Ray Data, with 16 MB read blocks", 20_000_000, partial(other, "ray_data_tuned")),
        ("Polars alone: no Ray, counts or checks", 20_000_000, partial(other, "polars_floor")),
        ("TorchRec's `tsv_to_npys`", 1_000_000, partial(other, "torchrec_npy")),
        ("FuxiCTR", 1_000_000, fuxictr),
    ]
    with Table("preprocessing", "by", "rows", "seconds", "rows/s", "ours is", "peak GB") as table:

        def add(title, rows, done, our_seconds=None):
            speed = rows / done.seconds
            ratio = f"{20_000_000 / our_seconds / speed:.2f}x" if our_seconds else ""
            cells = [f"{done.seconds:.1f}", rate(speed), ratio, f"{done.peak_gb:.1f}"]
            table.add(title, f"{rows // 10**6}M", *cells)

        own, theirs = [ours(20_000_000)], []
        for _, rows, measure in peers:
            theirs.append(measure(rows))
            own.append(ours(20_000_000))
        add("**clickrank**", 2_000_000, ours(2_000_000))
        add("**clickrank**", 20_000_000, sorted(own, key=lambda done: done.seconds)[len(own) // 2])
        for (title, rows, _), done, around in zip(peers, theirs, pairwise(own), strict=True):
            add(title, rows, done, sum(mine.seconds for mine in around) / 2)


def formats():
    rows, folder = workload.frame(workload.log(FORMAT_ROWS)), workload.WORK / "formats"
    folder.mkdir(exist_ok=True)
    text = rows.write_csv(separator="\t").encode()
    writers = {
        "log.tsv": lambda path: path.write_bytes(text),
        "log.csv": rows.write_csv,
        "quoted.csv": lambda path: rows.write_csv(path, quote_style="always"),
        "log.tsv.gz": lambda path: path.write_bytes(gzip.compress(text, 1)),
        "log.tsv.zst": lambda path: path.write_bytes(pa.compress(text, "zstd")),
        "log.jsonl": rows.write_ndjson,
        "log.parquet": rows.write_parquet,
    }
    with Table("formats", "file", "MB", "rows/s", "time against TSV") as table:
        times = []
        for name, write in writers.items():
            write(path := folder / name)
            config = workload.config("format", path, True, data={"columns": None, "valid": None})
            times.append(run(*CLICKRANK, "preprocess", config).seconds)
            size = f"{path.stat().st_size / 1e6:.0f}"
            table.add(name, size, rate(FORMAT_ROWS / times[-1]), f"{times[-1] / times[0]:.2f}x")
    shutil.rmtree(folder)


def in_files(rows, count, folder, ending):
    """Writes the rows as that many files, and gives a config that reads them."""
    for number, own in enumerate(rows.iter_slices(len(rows) // count)):
        WRITERS[ending](own, f"{folder}/{number}.{ending}")
    return workload.config("files", folder, True, data={"columns": None, "valid": None})


def small_files():
    """The same million rows as one file and as 20,000, by the CPU time of all processes."""
    rows = workload.frame(workload.log(FORMAT_ROWS))
    with Table("small_files", "format", "one file, s", "20,000 files, s", "ratio") as table:
        for ending in WRITERS:
            times = []
            for count in (1, SMALL_FILES):
                with tempfile.TemporaryDirectory(dir=workload.WORK) as folder:
                    config, before = in_files(rows, count, folder, ending), os.times()
                    run(*CLICKRANK, "preprocess", config)
                    times.append(sum(os.times()[2:4]) - sum(before[2:4]))
            table.add(ending, *(f"{t:.1f}" for t in times), f"{times[1] / times[0]:.1f}x")


def reader():
    config = workload.config(f"train-{workload.ROWS}")
    run(*CLICKRANK, "preprocess", config)
    with Table("reader", "reader", "cores", "rows/s") as table:
        for cores in (1, len(os.sched_getaffinity(0))):
            done = run(sys.executable, "-m", "benchmarks.data", config, cores)
            table.add(
                "**clickrank**: shuffled batches of table rows",
                str(cores),
                rate(done.result["rate"]),
            )
        done = peer("petastorm", "petastorm_reader", config.with_suffix("") / "prepared")
        table.add("Petastorm: shuffled batches of hashes", str(cores), rate(done.result["batches"]))
        table.add(
            "Petastorm: whole row groups, unshuffled", str(cores), rate(done.result["row_groups"])
        )


def _time_reader(path, cores):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(cores)])
    from clickrank.pipeline.config import load_config
    from clickrank.pipeline.loading.reader import Reader
    from clickrank.pipeline.memory import keep_freed_memory
    from tests.support.data import collator_of, job_of

    keep_freed_memory()
    job, rates = job_of(load_config(path)), []
    for epoch in range(3):
        started, batches = (
            time.perf_counter(),
            Reader(job.splits.train, collator_of(job), BATCH, seed=0),
        )
        rates.append(
            sum(batch.rows for batch in batches.epoch(epoch)) / (time.perf_counter() - started)
        )
    report(rate=sorted(rates)[1])


if __name__ == "__main__":
    _time_reader(*sys.argv[1:])
