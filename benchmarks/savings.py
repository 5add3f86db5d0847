"""What the settings that save collectives, memory and traffic cost in accuracy, on real logs."""

import os
from pathlib import Path

import numpy as np
import yaml

import clickrank
from benchmarks.accuracy import MOVIELENS, SEEDS, files_in, movielens_folder
from benchmarks.counters import located, recipes
from benchmarks.environments import ROOT
from benchmarks.measure import Table
from benchmarks.workload import SHARED, WORK

VARIANTS = {
    "The defaults": {},
    "Batch norm over the whole batch": {"model.batch_norm": True},
    "Row-wise Adagrad": {"train.embedding_optimizer": "rowwise_adagrad"},
    "Two ranks, bf16 exchange": {"train.workers": 2, "sharding.exchange_precision": "bf16"},
}


def real_logs():
    """Each log's config and metric. FRAPPE and EBNERD name folders, as in the other benchmarks."""

    def in_folder(folder, label, features):
        files = {key.removeprefix("data."): str(path) for key, path in files_in(folder).items()}
        return {"data": files | {"label": label}, "features": features}

    logs = {"MovieLens": (in_folder(movielens_folder(), "liked", MOVIELENS), "auc")}
    if folder := os.getenv("FRAPPE"):
        ids = yaml.safe_load((ROOT / "jobs/configs/frappe_lr.yaml").read_text())["features"][
            "sparse"
        ]
        logs["Frappe"] = in_folder(folder, "label", {"sparse": ids}), "auc"
    logs["KuaiRand"] = located(recipes("cookbook-feed.md")[0], SHARED / "data/kuairand-pure"), "auc"
    if folder := os.getenv("EBNERD"):
        logs["EB-NeRD"] = located(recipes("cookbook-news.md")[0], Path(folder)), "request_auc"
    return logs


def savings():
    logs = real_logs()
    with Table("savings", "validation AUC", *logs) as table:
        for title, changes in VARIANTS.items():
            cells = []
            for name, (config, metric) in logs.items():
                given = changes | {"output": WORK / f"savings-{name}"}
                found = [
                    clickrank.run(config, given | {"train.seed": seed}, restart=True)["valid"][
                        metric
                    ]
                    for seed in range(SEEDS)
                ]
                cells.append(f"{np.mean(found):.4f} ± {np.ptp(found) / 2:.4f}")
            table.add(title, *cells)
