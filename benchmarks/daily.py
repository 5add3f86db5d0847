"""The daily loop over many days: each day's model on the next day, against the first day's."""

import shutil
import time

import numpy as np
import polars as pl
import psutil
from sklearn.metrics import roc_auc_score

import clickrank
from benchmarks.accuracy import MOVIELENS, movielens_folder
from benchmarks.measure import Table
from benchmarks.workload import WORK
from clickrank.pipeline.config import parse_config
from clickrank.pipeline.daily.loop import run_days
from tests.support.logs import FEATURES, make_log


def _replay(table, title, days, data, features):
    shutil.rmtree(folder := WORK / "daily", ignore_errors=True)
    settings = {
        "output": folder / "out",
        "data": {"train": folder / "logs", **data},
        "features": features,
    }
    config, frozen, aucs, seconds, resident, published = parse_config(settings), None, [], [], [], 0
    for number, day in enumerate(days):
        if frozen:
            models = (frozen, clickrank.load(folder / "out/current"))
            aucs.append([roc_auc_score(day[data["label"]], model.predict(day)) for model in models])
        (partition := folder / f"logs/day={number}").mkdir(parents=True)
        day.write_parquet(partition / "part.parquet")
        (partition / "_SUCCESS").touch()
        started = time.perf_counter()
        (verdict,) = run_days(config, [])
        seconds.append(time.perf_counter() - started)
        resident.append(psutil.Process().memory_info().rss / 1e9)
        published += verdict.status == "published"
        print(verdict.day, verdict.status, *verdict.reasons)
        frozen = frozen or clickrank.load(folder / "out/current")
    table.add(
        title,
        f"{published} of {len(days)}",
        *(f"{auc:.4f}" for auc in np.mean(aucs, axis=0)),
        f"{np.median(seconds[1:6]):.1f}, {np.median(seconds[-5:]):.1f}",
        f"{resident[5]:.2f}, {resident[-1]:.2f}",
    )


def replay():
    header = [
        "log",
        "published",
        "frozen AUC",
        "daily AUC",
        "seconds a day: early, late",
        "GB: early, late",
    ]
    with Table("replay", *header) as table:
        ratings = pl.read_csv(movielens_folder() / "*.csv").sort("timestamp")
        periods = list(ratings.iter_slices(-(-len(ratings) // 20)))
        _replay(
            table,
            "MovieLens in 20 periods",
            periods,
            {"label": "liked", "time": "timestamp"},
            MOVIELENS,
        )
        days = [
            make_log(10_000, n, start=1_700_000_000 + 86_400 * n, first_user=15 * n)
            for n in range(30)
        ]
        _replay(table, "30 synthetic days", days, {"label": "clicked", "time": "time"}, FEATURES)
