"""The defaults on every real log, beside gradient boosting and scikit-learn's LR."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import yaml

from benchmarks.accuracy import SEEDS
from benchmarks.measure import CLICKRANK, Table, peer, run
from benchmarks.real_logs import FOLDS, ROTATED, available, config_of, real_log
from clickrank.pipeline.container import cores

ONE_THREAD = {"OMP_NUM_THREADS": "1", "POLARS_MAX_THREADS": "1"}
PEERS = {
    "LightGBM": ("lightgbm", [{"learning_rate": 0.05}]),
    "CatBoost": ("catboost", [{"thread_count": 1}]),
    "scikit-learn's LR": ("sklearn_lr", [{"C": strength} for strength in (0.02, 0.2, 2)]),
}
"""Of each peer's settings, the one with the best validation AUC counts."""


def ours(log, model, seed):
    config = config_of(log) | {"output": (output := f"{log.folder}/{model}-{seed}")}
    shutil.rmtree(output, ignore_errors=True)
    with open(path := f"{output}.yaml", "w") as file:
        yaml.safe_dump(config | {"train": {"seed": seed}}, file)
    run(*CLICKRANK, "run", path, *["model.name=lr"] * (model == "lr"), env=ONE_THREAD)
    with open(f"{output}/metrics.json") as file:
        found = json.load(file)
    return [found[split]["request_auc" if log.request else "auc"] for split in ("valid", "test")]


def theirs(log, name, options):
    found = peer("tabular", "tabular", name, log.folder, json.dumps(options), env=ONE_THREAD).result
    return [found["valid"], found["test"]]


def defaults():
    """Nothing is timed, so the runs share the cores."""
    with (
        ThreadPoolExecutor(cores()) as pool,
        Table("defaults", "validation / test AUC", "**clickrank**", "our LR", *PEERS) as table,
    ):
        rows = {}
        for title in available():
            logs = [real_log(title, fold) for fold in range(FOLDS if title in ROTATED else 1)]
            seeded = list(enumerate(logs if title in ROTATED else logs * SEEDS))
            rows[title] = [
                [[pool.submit(ours, log, "default", seed) for seed, log in seeded]],
                [[pool.submit(ours, log, "lr", 0) for log in logs]],
                *(
                    [[pool.submit(theirs, log, name, options) for log in logs] for options in tried]
                    for name, tried in PEERS.values()
                ),
            ]
        for title, cells in rows.items():
            means = ([np.mean([r.result() for r in runs], 0).tolist() for runs in c] for c in cells)
            table.add(title, *("{:.4f} / {:.4f}".format(*max(tried)) for tried in means))
