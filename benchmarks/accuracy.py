"""Each model on real logs. FRAPPE names a folder with Frappe_x1's train, valid and test.csv."""

import os
import subprocess
import sys
from functools import cache

import polars as pl
import yaml
from sklearn.metrics import roc_auc_score

import clickrank
from benchmarks.environments import ROOT
from benchmarks.measure import Table
from benchmarks.seeds import Runs, files_in
from benchmarks.workload import SHARED, WORK
from clickrank.models.catalogue import MODELS

LEADERBOARD = {
    "lr": 0.9356,
    "fm": 0.9671,
    "ffm": 0.9786,
    "deepfm": 0.9842,
    "dcn": 0.9839,
    "dcn_v2": 0.9845,
}
MOVIELENS = {"sparse": ["user", "movie", "year", {"name": "genres", "separator": "|"}]}
HEADER = ["test AUC", "logloss", "AUC lost to int8"]


def _cells(runs):
    """The cost of int8 is that of the first seed's run."""
    config, aucs = runs.configs[0].with_suffix("") / "config.yaml", []
    rows = pl.read_csv(yaml.safe_load(config.read_text())["data"]["test"])
    for tables in ("fp32", "int8"):
        clickrank.export(config, WORK / tables, tables=tables)
        aucs.append(roc_auc_score(rows[:, 0], clickrank.load(WORK / tables).predict(rows)))
    lost = f"{aucs[0] - aucs[1]:+.6f}"
    return runs.mean_and_range("test", "auc"), runs.mean("test", "logloss"), lost


def frappe_recipe(model):
    recipe = yaml.safe_load((ROOT / f"jobs/configs/frappe_{model}.yaml").read_text())
    return recipe | {"data": recipe["data"] | files_in(os.environ["FRAPPE"])}


def frappe():
    if not os.getenv("FRAPPE"):
        return print("Skipped: FRAPPE is not set.")
    with Table("frappe", "recipe", *HEADER, "leaderboard") as table:
        for model, runs in [(model, Runs(frappe_recipe(model))) for model in MODELS]:
            table.add(model, *_cells(runs), str(LEADERBOARD.get(model, "")))


@cache
def movielens_folder():
    subprocess.run([sys.executable, SHARED / "tools/movielens.py", WORK / "movielens"], check=True)
    return WORK / "movielens"


def movielens_settings():
    return {"data": files_in(movielens_folder()) | {"label": "liked"}, "features": MOVIELENS}


def movielens():
    every = {model: Runs(movielens_settings(), f"model.name={model}") for model in MODELS}
    with Table("movielens", "model", *HEADER) as table:
        for model, runs in every.items():
            table.add(model, *_cells(runs))
