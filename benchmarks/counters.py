"""What counters and histories gain on real logs, by the cookbook's own configs.

EBNERD names a folder with EB-NeRD's train, valid and test.parquet, and history.parquet.
"""

import os
import re
from pathlib import Path

import yaml

from benchmarks.environments import ROOT
from benchmarks.measure import Table
from benchmarks.seeds import Runs
from benchmarks.workload import SHARED

KUAIRAND = SHARED / "data/kuairand-pure"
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


def news():
    if not (folder := os.getenv("EBNERD")):
        return print("Skipped: set EBNERD.")
    plain, ranked = (located(recipe, Path(folder)) for recipe in recipes("cookbook-news.md"))
    unranked = [f"features.counters.{place}.rank=false" for place in (0, 1)]
    rows = {
        "No counters": Runs(plain, "features.counters=[]"),
        "The first recipe, refreshed daily": Runs(plain, "features.refresh=1d"),
        "The first recipe, refreshed hourly": Runs(plain, "features.refresh=1h"),
        "**The first recipe**": Runs(plain),
        "The first recipe, without the request's length": Runs(plain, "features.dense=[]"),
        "The second recipe, without ranks": Runs(ranked, *unranked),
        "**The second recipe**": Runs(ranked),
    }
    with Table("news", "features", "request AUC") as table:
        for title, runs in rows.items():
            table.add(title, runs.mean_and_range("test", "request_auc"))


def feed_recipe():
    """It is also judged within a user, which changes nothing in its training."""
    recipe = located(recipes("cookbook-feed.md")[0], KUAIRAND)
    recipe["evaluation"]["user"] = "user_id"
    return recipe


def feed():
    rows = {
        "Side tables only": Runs(feed_recipe(), "features.counters=[]", "features.histories=[]"),
        "And counters": Runs(feed_recipe(), "features.histories=[]"),
        "**And the history**": Runs(feed_recipe()),
    }
    with Table("feed", "features", "AUC", "request AUC", "AUC within a user") as table:
        for title, runs in rows.items():
            metrics = ["auc", "request_auc", "group_auc"]
            table.add(title, *(runs.mean_and_range("test", metric) for metric in metrics))


def attention():
    def compared(*given):
        pooled = (["features.histories=[]"], ["features.histories.0.pooling=mean"], [])
        return [Runs(*given, *own) for own in pooled]

    movielens = located(MOVIELENS, SHARED / "data/movielens-small")
    rows = {
        "KuaiRand, with no counters": compared(feed_recipe(), "features.counters=[]"),
        "KuaiRand, with counters": compared(feed_recipe()),
        "MovieLens, split at random": compared(movielens),
        "MovieLens, split by time": compared(movielens, "data.split.by=time"),
    }
    with Table("attention", "test AUC", "no history", "mean", "attention") as table:
        for title, row in rows.items():
            table.add(title, *(runs.mean_and_range("test", "auc") for runs in row))
