"""What the settings that save collectives, memory and traffic cost in accuracy, on real logs."""

import os
from pathlib import Path

import numpy as np

from benchmarks.accuracy import frappe_recipe, movielens_settings
from benchmarks.counters import feed_recipe, located, recipes
from benchmarks.measure import Table
from benchmarks.seeds import Runs

VARIANTS = {
    "The defaults": [],
    "Batch norm over the whole batch": ["model.batch_norm=true"],
    "Row-wise Adagrad": ["train.embedding_optimizer=rowwise_adagrad"],
    "Two ranks, bf16 exchange": ["train.workers=2", "sharding.exchange_precision=bf16"],
}


def _real_logs():
    """Each log's settings and metric. FRAPPE and EBNERD name folders, as in the other tables."""
    yield "MovieLens", movielens_settings(), "auc"
    if os.getenv("FRAPPE"):
        recipe = frappe_recipe("lr")
        features = {"sparse": recipe["features"]["sparse"]}
        yield "Frappe", {"data": recipe["data"], "features": features}, "auc"
    yield "KuaiRand", feed_recipe(), "auc"
    if folder := os.getenv("EBNERD"):
        yield "EB-NeRD", located(recipes("cookbook-news.md")[0], Path(folder)), "request_auc"


def savings():
    names, settings, metrics = zip(*_real_logs(), strict=True)
    rows = {title: [Runs(own, *changes) for own in settings] for title, changes in VARIANTS.items()}
    with Table("savings", "validation AUC", *names) as table:
        for title, row in rows.items():
            found = (runs.values("valid", key) for runs, key in zip(row, metrics, strict=True))
            table.add(title, *(f"{np.mean(own):.4f} ± {np.ptp(own) / 2:.4f}" for own in found))
