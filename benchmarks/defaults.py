"""The defaults on every real log, beside the tuned peers."""

import numpy as np

from benchmarks.measure import Table
from benchmarks.real_logs import FOLDS, ROTATED, available, real_log, settings_of
from benchmarks.seeds import POOL, SEEDS, SPLITS, Runs
from benchmarks.tuning import PEERS, trial, tuned


def _theirs(logs):
    """The options are chosen on the first fold, and kept for the others."""
    for name in PEERS:
        options = tuned(name, logs[0])["options"]
        found = (trial(name, log, options) for log in logs)
        yield [[own["valid"], own["test"]] for own in found]


def _queued(title):
    """The peers' trials on a log run in turn, since each may start from another's best."""
    logs = [real_log(title, fold) for fold in range(FOLDS if title in ROTATED else 1)]
    theirs = POOL.submit(list, _theirs(logs))
    seeded = enumerate(logs if title in ROTATED else logs * SEEDS)
    default = [Runs(settings_of(log), seeds=[seed]) for seed, log in seeded]
    lr = [Runs(settings_of(log), "model.name=lr", seeds=[0]) for log in logs]
    return title, logs[0].metric, [default, lr], theirs


def defaults():
    with Table("defaults", "validation / test AUC", "**clickrank**", "our LR", *PEERS) as table:
        for title, metric, ours, theirs in list(map(_queued, available())):
            own = [
                [[np.mean(runs.values(split, metric)) for split in SPLITS[1:]] for runs in folds]
                for folds in ours
            ]
            cells = (np.mean(found, axis=0) for found in (*own, *theirs.result()))
            table.add(title, *("{:.4f} / {:.4f}".format(*cell) for cell in cells))
