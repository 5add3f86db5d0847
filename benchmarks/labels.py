"""Several labels in one model, on two real logs, through the command that a user types."""

import json
import shutil

import numpy as np
import polars as pl
import yaml

from benchmarks.accuracy import SEEDS
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.workload import SHARED, WORK

CENSUS_NUMBERS = ["age", "wage_per_hour", "capital_gains", "capital_losses", "stock_dividends"]
CENSUS_NUMBERS += ["num_emp", "weeks_worked"]
KUAIRAND_LABELS = ["is_click", "long_view", "is_like", {"name": "play_time_ms", "kind": "number"}]
KUAIRAND_FEATURES = {
    "dense": [
        "duration_ms",
        "follow_user_num",
        "fans_user_num",
        "friend_user_num",
        "register_days",
    ],
    "sparse": [
        *("user_id", "video_id", "tab", "author_id", "user_active_degree", "upload_type"),
        *("music_type", {"name": "tag", "separator": ","}),
    ],
}


def timed(settings, seed, *overrides):
    """A whole run from the raw log: its seconds, and each label's test AUC, or R² for a number."""
    output = WORK / "labels"
    shutil.rmtree(output, ignore_errors=True)
    (config := WORK / "labels.yaml").write_text(yaml.safe_dump(settings | {"output": str(output)}))
    seconds = run(*CLICKRANK, "run", config, f"train.seed={seed}", *overrides).seconds
    found = json.loads((output / "metrics.json").read_text())["test"]["labels"].values()
    return [seconds, *(figures.get("auc") or figures["r2"] for figures in found)]


def add_means(table, title, results):
    seconds, *figures = np.mean(results, axis=0)
    table.add(title, *(f"{figure:.4f}" for figure in figures), f"{seconds:.0f}")


def census():
    folder = SHARED / "data/census-income"
    WORK.mkdir(parents=True, exist_ok=True)
    held_out = pl.read_csv(folder / "test.csv.gz", infer_schema=False)
    data = {"train": str(folder / "train.csv.gz"), "labels": ["rich", "never_married"]}
    data["derive"] = {
        "rich": "income = '50000+.'",
        "never_married": "marital_stat = 'Never married'",
    }
    for first, split in enumerate(("valid", "test")):
        data[split] = str(WORK / f"census-{split}.csv")
        held_out[first::2].write_csv(data[split])
    ids = held_out.drop(*CENSUS_NUMBERS, "income", "marital_stat", "instance_weight").columns
    settings = {"data": data, "features": {"dense": CENSUS_NUMBERS, "sparse": ids}}
    with Table("census", "sharing", "income", "never married", "seconds") as table:
        for sharing in ("shared", "mmoe", "ple"):
            results = [timed(settings, seed, f"model.sharing={sharing}") for seed in range(SEEDS)]
            add_means(table, sharing, results)


def kuairand_with_side_tables():
    folder = SHARED / "data/kuairand-pure"
    log = pl.read_parquet(folder / "log.parquet")
    for name, key in (("user_features", "user_id"), ("video_features_basic", "video_id")):
        side = pl.read_csv(folder / f"{name}_pure.csv.gz", infer_schema_length=None)
        log = log.join(side, key, how="left", maintain_order="left")
    return log


def kuairand():
    WORK.mkdir(parents=True, exist_ok=True)
    kuairand_with_side_tables().write_parquet(path := WORK / "kuairand.parquet")

    def with_labels(labels):
        split = {"valid": "2022-05-05", "test": "2022-05-07"}
        data = {"train": str(path), "time": "date", "split": split, "labels": labels}
        return {"data": data, "features": KUAIRAND_FEATURES}

    results = {}
    for seed in range(SEEDS):  # the models take turns, so that a drift in speed falls on all
        seconds, figures = zip(
            *(timed(with_labels([x]), seed) for x in KUAIRAND_LABELS), strict=True
        )
        results.setdefault("four single models", []).append([sum(seconds), *figures])
        for sharing in ("shared", "mmoe", "ple"):
            found = timed(with_labels(KUAIRAND_LABELS), seed, f"model.sharing={sharing}")
            results.setdefault(f"one model, {sharing}", []).append(found)
    with Table("kuairand", "", "click", "long view", "like", "play time R²", "seconds") as table:
        for title, found in results.items():
            add_means(table, title, found)
