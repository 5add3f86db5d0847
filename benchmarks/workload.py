"""The reference workload: logs in Criteo's raw layout, and the config that trains on them."""

import json
import os
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from benchmarks import synthetic
from benchmarks.environments import ROOT
from benchmarks.peers.common import BATCH, COLUMNS, CROSS_LAYERS, DIM, IDS, MIN_COUNT, MLP, NUMBERS

WORK = ROOT / "runs/benchmarks"
SHARED = ROOT.parent / "shared"
ROWS, HELD_OUT_ROWS = int(os.getenv("BENCHMARK_ROWS", "1000000")), 100_000


def log(rows=ROWS, held_out=False):
    """Synthetic, unless CRITEO_LOG names a file to take the rows from."""
    path = WORK / f"{'held' if held_out else 'log'}-{rows}.tsv"
    if not path.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if source := os.getenv("CRITEO_LOG"):
            first = 0 if held_out else HELD_OUT_ROWS
            with open(source, "rb") as lines, partial.open("wb") as file:
                file.writelines(islice(lines, first, first + rows))
        else:
            synthetic.write(partial, rows, seed=int(held_out))
        partial.rename(path)
    return path


def held_out():
    return log(HELD_OUT_ROWS, held_out=True)


def scan(path):
    types = dict.fromkeys(["label", *NUMBERS], pl.Int64) | dict.fromkeys(IDS, pl.String)
    return pl.scan_csv(path, has_header=False, separator="\t", schema=types)


def frame(path):
    return scan(path).collect()


def config(name, train=None, fresh=False, **sections):
    """Gives the path of a config whose output is beside it.

    It fixes every size that the peers have, since our defaults would choose others by the log.
    """
    settings = {
        "output": str(WORK / name),
        "data": {
            "train": str(train or log()),
            "valid": str(held_out()),
            "label": "label",
            "columns": COLUMNS,
        },
        "features": {
            "dense": [{"name": n, "transform": "log"} for n in NUMBERS],
            "sparse": IDS,
            "min_count": MIN_COUNT,
        },
        "model": {
            "embedding_dim": DIM,
            "mlp": MLP,
            "cross_layers": CROSS_LAYERS,
            "cross_rank": 0,
            "vector_gain": 1,
            "structure": "parallel",
            "activation": "relu",
        },
        "train": {"batch_size": BATCH, "epochs": 1},
    }
    settings["model"] |= {"batch_norm": False, "dropout": 0}
    for section, values in sections.items():
        settings[section] = settings.get(section, {}) | values
    if fresh:
        shutil.rmtree(WORK / name, ignore_errors=True)
    (path := WORK / f"{name}.yaml").write_text(yaml.safe_dump(settings))
    return path


def metrics(config_path):
    return json.loads((Path(config_path).with_suffix("") / "metrics.json").read_text())


def encoded(count=ROWS):
    """The rows as the peers' models take them, with the same id threshold as ours."""
    if not (path := WORK / f"encoded-{count}.npz").exists():
        frames = {"train": frame(log(count)), "test": frame(held_out())}
        frames = {name: f.with_columns(pl.col(IDS).fill_null("")) for name, f in frames.items()}
        counts = [frames["train"][name].value_counts() for name in IDS]
        kept = [c.filter(pl.col("count") >= MIN_COUNT).to_series().sort() for c in counts]
        arrays = {"sizes": np.array([len(ids) + 1 for ids in kept])}
        for name, rows in frames.items():
            codes = [rows[i.name].replace_strict(i, range(1, len(i) + 1), default=0) for i in kept]
            numbers = np.log1p(rows.select(NUMBERS).fill_null(0).to_numpy().clip(0))
            arrays |= {
                f"{name}_ids": np.column_stack(codes).astype(np.int32),
                f"{name}_numbers": ((numbers - 2.5) / 2.5).astype(np.float32),
                f"{name}_labels": rows["label"].to_numpy().astype(np.float32),
            }
        np.savez(path, **arrays)
    return path
