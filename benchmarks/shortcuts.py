"""What each shortcut gains: the time of a whole `clickrank run` with that one switched off.

A shortcut is code of our own that stands in for a library's. It stays only while it gains a tenth.
"""

import shutil
import sys
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

from benchmarks import workload
from benchmarks.counters import feed_recipe
from benchmarks.data import in_files
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.seeds import fresh_config

ROUNDS = 3
INTERNALS = "clickrank.pipeline.training.torchrec_internals"
TABLES, UNPACK, ONEDNN = "table kernels", "fused unpacking", "oneDNN products"
BYPASS, THREADS, STOCK = "one-rank bypass", "thread pool", "`train.kernels=stock`"
HIDDEN, ATTENTION, PACKS = "fused hidden layers", "fused attention", "Polars' Parquet reader"
SWITCHES = {
    TABLES: {f"{INTERNALS}.replace_lookups": lambda *_: None},
    UNPACK: {"clickrank.models.cpu.unpack.fuse_unpack": lambda *_: None},
    HIDDEN: {"clickrank.models.cpu.hidden.fuse_hidden_layers": lambda *_: None},
    ATTENTION: {"clickrank.models.cpu.attention.fuse_attention": lambda *_: None},
    PACKS: {"clickrank.pipeline.sources.columnar.read_together": lambda *_: None},
    ONEDNN: {"clickrank.models.cpu.linear.use_onednn": lambda *_: None},
    BYPASS: {
        f"{INTERNALS}.skip_exchange": lambda *_: None,
        "clickrank.pipeline.training.model.is_pipelined": lambda _: True,
    },
    THREADS: {"clickrank.pipeline.cluster.WORTH_THREADS_BYTES": float("inf")},
    STOCK: {},
}
OUTPUT = workload.WORK / "shortcuts"


def _cases():
    """For each column: the command's arguments, and the shortcuts that have a part in it."""
    from clickrank.models.cpu.linear import onednn_gains

    synthetic, census = workload.config("shortcuts"), workload.WORK / "census.yaml"
    census.unlink(missing_ok=True)
    log = workload.SHARED / "data/census-income/train.csv.gz"
    run(*CLICKRANK, "init", log, "--label", "income", "--to", census)
    layers = ["model.mlp=null", "model.batch_norm=null", "model.activation=silu"]
    deepfm = [synthetic, "model.name=deepfm", "train.precision=fp32", *layers]
    (folder := workload.WORK / "small").mkdir(exist_ok=True)
    small = in_files(workload.frame(workload.log(500_000)), 10_000, folder, "parquet")
    feed = [fresh_config(feed_recipe(), workload.WORK / "cookbook"), "train.precision=fp32"]
    return {
        "LR, Census": ([census, "model.name=lr"], [TABLES, BYPASS, STOCK]),
        "FM": ([synthetic, "model.name=fm"], [TABLES, UNPACK, BYPASS, THREADS, STOCK]),
        "DeepFM": (deepfm, [UNPACK, HIDDEN, STOCK, *[ONEDNN] * onednn_gains()]),
        "DCN-v2, KuaiRand": (feed, [HIDDEN, ATTENTION, STOCK]),
        "LR, 10,000 files": ([small, "model.name=lr"], [PACKS]),
    }


def _seconds(arguments, off):
    shutil.rmtree(OUTPUT, ignore_errors=True)
    settings = [f"output={OUTPUT}", f"train.kernels={'stock' if off == STOCK else 'fused'}"]
    return run(sys.executable, "-m", __name__, off, "run", *arguments, *settings).seconds


def shortcuts():
    columns = {}
    for title, (arguments, used) in _cases().items():
        _seconds(arguments, "none")  # compiles the kernels
        rounds = [{off: _seconds(arguments, off) for off in ["none", *used]} for _ in range(ROUNDS)]
        print(title, rounds, flush=True)
        columns[title] = {"none": f"{median(times['none'] for times in rounds):.1f} s"}
        for off in used:
            columns[title][off] = f"{median(t[off] / t['none'] - 1 for t in rounds):+.0%}"
    with Table("shortcuts", "switched off", *columns) as table:
        for off in ["none", *SWITCHES]:
            table.add(off, *(column.get(off, "") for column in columns.values()))


if __name__ == "__main__":
    import clickrank.pipeline.training  # noqa: F401  # it must set up OpenMP before torch is imported
    from clickrank.jobs.cli import main

    with ExitStack() as patches:
        for target, value in SWITCHES.get(sys.argv.pop(1), {}).items():
            patches.enter_context(patch(target, value))
        main()
