"""What counters and histories gain on real logs, by the cookbook's own configs.

EBNERD names a folder with EB-NeRD's train, valid and test.parquet, and history.parquet.
"""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import yaml

from benchmarks.accuracy import SEEDS
from benchmarks.environments import ROOT
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.workload import SHARED, WORK

MOVIELENS = """
data:
  train: ratings.csv
  join: [{table: movies.csv, key: movieId}]
  derive: {liked: rating >= 4}
  label: liked
  time: timestamp
features:
  sparse: [userId, movieId, {name: genres, separator: "|"}]
  refresh: 1s
  histories: [{of: movieId, by: userId, when: liked, length: 20}]
"""


def recipes(page):
    return re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs" / page).read_text())


def located(recipe, folder):
    """The recipe's settings, with its files in this folder."""
    settings = yaml.safe_load(recipe)
    data = settings["data"]
    data |= {key: str(folder / data[key]) for key in ("train", "valid", "test") if key in data}
    for join in data.get("join", ()):
        join["table"] = str(folder / join["table"])
    return settings


def over_seeds(recipe, folder, metrics, *overrides):
    """Each test metric's mean and range, and the mean seconds of a whole run from the raw log."""
    settings, output = located(recipe, folder), WORK / "counters"
    WORK.mkdir(parents=True, exist_ok=True)
    (config := WORK / "counters.yaml").write_text(
        yaml.safe_dump(settings | {"output": str(output)})
    )
    found, seconds = [], []
    for seed in range(SEEDS):
        shutil.rmtree(output, ignore_errors=True)
        seconds.append(run(*CLICKRANK, "run", config, f"train.seed={seed}", *overrides).seconds)
        test = json.loads((output / "metrics.json").read_text())["test"]
        found.append([test[name] for name in metrics])
    cells = [f"{np.mean(v):.4f} ({min(v):.4f} to {max(v):.4f})" for v in zip(*found, strict=True)]
    return [*cells, f"{np.mean(seconds):.0f}"]


def news():
    if not os.getenv("EBNERD"):
        return print("Skipped: set EBNERD.")
    plain, ranked = recipes("cookbook-news.md")
    unranked = [f"features.counters.{place}.rank=false" for place in (0, 1)]
    with Table("news", "features", "request AUC", "seconds") as table:
        for title, recipe, overrides in (
            ("No counters", plain, ["features.counters=[]"]),
            ("The first recipe, refreshed daily", plain, ["features.refresh=1d"]),
            ("The first recipe, refreshed hourly", plain, ["features.refresh=1h"]),
            ("**The first recipe**", plain, []),
            ("The first recipe, without the request's length", plain, ["features.dense=[]"]),
            ("The second recipe, without ranks", ranked, unranked),
            ("**The second recipe**", ranked, []),
        ):
            table.add(
                title, *over_seeds(recipe, Path(os.environ["EBNERD"]), ["request_auc"], *overrides)
            )


def feed():
    (recipe,), folder = recipes("cookbook-feed.md"), SHARED / "data/kuairand-pure"
    with Table("feed", "features", "AUC", "request AUC", "AUC within a user", "seconds") as table:
        for title, overrides in (
            ("Side tables only", ["features.counters=[]", "features.histories=[]"]),
            ("And counters", ["features.histories=[]"]),
            ("**And the history**", []),
        ):
            metrics = ["auc", "request_auc", "group_auc"]
            table.add(
                title, *over_seeds(recipe, folder, metrics, "evaluation.user=user_id", *overrides)
            )


def attention():
    (recipe,), movielens = recipes("cookbook-feed.md"), SHARED / "data/movielens-small"
    kuairand = SHARED / "data/kuairand-pure"
    with Table("attention", "test AUC", "no history", "mean", "attention") as table:
        for title, *given in (
            ("KuaiRand, with no counters", recipe, kuairand, ["auc"], "features.counters=[]"),
            ("KuaiRand, with counters", recipe, kuairand, ["auc"]),
            ("MovieLens, split at random", MOVIELENS, movielens, ["auc"]),
            ("MovieLens, split by time", MOVIELENS, movielens, ["auc"], "data.split.by=time"),
        ):
            poolings = [f"features.histories.0.pooling={how}" for how in ("mean", "attention")]
            found = (over_seeds(*given, own)[0] for own in ("features.histories=[]", *poolings))
            table.add(title, *found)
