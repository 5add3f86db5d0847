"""The defaults on every real log, beside the tuned peers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.accuracy import SEEDS
from benchmarks.measure import Table
from benchmarks.real_logs import FOLDS, ROTATED, available, real_log, run_on
from benchmarks.tuning import ONE_THREAD, PEERS, trial, tuned
from clickrank.pipeline.container import cores


def _ours(log, model, seed):
    settings = [f"train.seed={seed}", *["model.name=lr"] * (model == "lr")]
    _, metrics = run_on(log, Path(log.folder, f"{model}-{seed}"), *settings, env=ONE_THREAD)
    return [metrics[split][log.metric] for split in ("valid", "test")]


def _theirs(name, logs):
    """The options are chosen on the first fold, and kept for the others."""
    options = tuned(name, logs[0])["options"]
    found = (trial(name, log, options) for log in logs)
    return [[own["valid"], own["test"]] for own in found]


def _row(title):
    logs = [real_log(title, fold) for fold in range(FOLDS if title in ROTATED else 1)]
    seeded = enumerate(logs if title in ROTATED else logs * SEEDS)
    cells = [
        [_ours(log, "default", seed) for seed, log in seeded],
        [_ours(log, "lr", 0) for log in logs],
        *(_theirs(name, logs) for name in PEERS),
    ]
    return title, *("{:.4f} / {:.4f}".format(*np.mean(runs, axis=0)) for runs in cells)


def defaults():
    """Nothing is timed, so the logs share the cores."""
    with (
        ThreadPoolExecutor(cores()) as pool,
        Table("defaults", "validation / test AUC", "**clickrank**", "our LR", *PEERS) as table,
    ):
        for row in pool.map(_row, available()):
            table.add(*row)
