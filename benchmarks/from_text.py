"""LR and FM from the raw log to a saved model, beside Vowpal Wabbit and xLearn."""

import time

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, peer, run
from benchmarks.peers.common import IDS, NUMBERS

HASH_BUCKETS, ROUNDS = 2**20, 3
ENTRIES = {"lr": {"Vowpal Wabbit": "vw", "xLearn": "xlearn"}, "fm": {"xLearn": "xlearn"}}


def _converted(log, name):
    """Neither peer reads a TSV file, so one streaming Polars query writes its format.

    A number becomes an id by the square of its logarithm, as is usual for this layout. Vowpal
    Wabbit hashes ids itself, and xLearn needs that done.
    """
    buckets = [pl.col(n).clip(0).log1p().pow(2).cast(pl.Int32).cast(pl.String) for n in NUMBERS]
    ids = [cell.fill_null("") for cell in (*buckets, *map(pl.col, IDS))]
    if name == "vw":
        named = [pl.lit(f"{place}_") + cell for place, cell in enumerate(ids)]
        cells = [2 * pl.col("label") - 1, pl.lit("|"), *named]
    else:
        hashes = [cell.hash(seed) % HASH_BUCKETS for seed, cell in enumerate(ids)]
        cells = ["label", *(pl.format("{}:1", own) for own in hashes)]
    lines = workload.scan(log).select(pl.concat_str(cells, separator=" "))
    lines.sink_csv(path := log.with_suffix(f".{name}"), include_header=False)
    return path


def _theirs(name, model):
    """Seconds to convert, seconds to train, and the AUC, which is not timed."""
    started = time.perf_counter()
    text = _converted(workload.log(), name)
    converting, saved = time.perf_counter() - started, workload.WORK / "native.model"
    training = peer(name, "native", "train", name, model, text, saved).seconds
    held_out, scores = _converted(workload.held_out(), name), workload.WORK / "scores.txt"
    peer(name, "native", "score", name, model, held_out, saved, scores)
    auc = roc_auc_score(workload.frame(workload.held_out())["label"], np.loadtxt(scores))
    return converting + training, training, auc


def _ours(model):
    given = {"model": {"name": model}, "features": {"dense": NUMBERS}}
    config = workload.config("from_text", fresh=True, **given)
    seconds = run(*CLICKRANK, "run", config).seconds
    return seconds, workload.metrics(config)["valid"]["auc"]


def from_text():
    header = ["model", "by", "seconds", "ours is", "without converting", "AUC"]
    with Table("from_text", *header) as table:
        for model, peers in ENTRIES.items():
            rounds = [
                [_ours(model), *(_theirs(name, model) for name in peers.values())]
                for _ in range(ROUNDS)
            ]
            own, *others = (np.median(runs, axis=0) for runs in zip(*rounds, strict=True))
            table.add(model, "**clickrank**", f"{own[0]:.1f}", "", "", f"{own[1]:.4f}")
            for title, (whole, alone, auc) in zip(peers, others, strict=True):
                times = f"{whole:.1f}", f"{whole / own[0]:.2f}x", f"{alone:.1f} s"
                table.add(model, title, *times, f"{auc:.4f}")
