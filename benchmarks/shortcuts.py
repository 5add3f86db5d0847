"""What each shortcut gains: the time of a whole `clickrank run` with that one switched off.

A shortcut is code of our own that stands in for a library's. It stays only while it gains a tenth.
"""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, run

ROUNDS = 3
INTERNALS = "clickrank.pipeline.training.torchrec_internals"
TABLES, UNPACK, ONEDNN = "table kernels", "fused unpacking", "oneDNN products"
BYPASS, THREADS, STOCK = "one-rank bypass", "thread pool", "`train.kernels=stock`"
HIDDEN, ATTENTION, POLARS = "fused hidden layers", "fused attention", "Polars' CSV parser"
SWITCHES = {
    TABLES: {f"{INTERNALS}.replace_lookups": lambda *_: None},
    UNPACK: {"clickrank.models.cpu.unpack.fuse_unpack": lambda *_: None},
    HIDDEN: {"clickrank.models.cpu.hidden.fuse_hidden_layers": lambda *_: None},
    ATTENTION: {"clickrank.models.cpu.attention.fuse_attention": lambda *_: None},
    POLARS: {"clickrank.pipeline.sources.delimited.FEWEST_PLAIN_BYTES": float("inf")},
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
    synthetic, census = workload.config("shortcuts"), workload.WORK / "census.yaml"
    census.unlink(missing_ok=True)
    log = workload.SHARED / "data/census-income/train.csv.gz"
    run(*CLICKRANK, "init", log, "--label", "income", "--to", census)
    layers = ["model.mlp=null", "model.batch_norm=null", "model.activation=silu"]
    deepfm = [synthetic, "model.name=deepfm", "train.precision=fp32", *layers]
    usual = [TABLES, UNPACK, BYPASS, STOCK]
    # Only a CPU with AVX-512 takes oneDNN's products.
    onednn = [ONEDNN] * ("avx512f" in Path("/proc/cpuinfo").read_text())
    return {
        "LR, Census": ([census, "model.name=lr"], usual),
        "FM": ([synthetic, "model.name=fm"], [*usual, THREADS, POLARS]),
        "DeepFM": (deepfm, [*usual, THREADS, HIDDEN, *onednn]),
        "DCN-v2, Census": ([census, "train.precision=fp32"], [HIDDEN, STOCK, *onednn]),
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
