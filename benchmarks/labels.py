"""Several labels in one model, on two real logs, through the command that a user types."""

import numpy as np
import polars as pl

from benchmarks.counters import KUAIRAND
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.seeds import SEEDS, Runs, files_in, fresh_config
from benchmarks.workload import SHARED, WORK, metrics

SHARINGS = ("shared", "mmoe", "ple")
CENSUS_LEFT_OUT = ("income", "marital_stat", "instance_weight")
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
    config = fresh_config(settings, WORK / "labels")
    seconds = run(*CLICKRANK, "run", config, f"train.seed={seed}", *overrides).seconds
    found = metrics(config)["test"]["labels"].values()
    return [seconds, *(figures.get("auc") or figures["r2"] for figures in found)]


def census_splits():
    """The test file's even rows validate, and its odd rows test."""
    train, held_out = (
        pl.read_csv(SHARED / f"data/census-income/{name}.csv.gz", infer_schema=False)
        for name in ("train", "test")
    )
    return train, held_out[::2], held_out[1::2]


def census():
    (folder := WORK / "census").mkdir(parents=True, exist_ok=True)
    data, splits = files_in(folder), census_splits()
    for path, rows in zip(data.values(), splits, strict=True):
        rows.write_csv(path)
    derived = {"rich": "income = '50000+.'", "never_married": "marital_stat = 'Never married'"}
    data |= {"derive": derived, "labels": list(derived)}
    ids = splits[0].drop(*CENSUS_NUMBERS, *CENSUS_LEFT_OUT).columns
    settings = {"data": data, "features": {"dense": CENSUS_NUMBERS, "sparse": ids}}
    with Table("census", "sharing", "income", "never married") as table:
        for sharing, runs in [(own, Runs(settings, f"model.sharing={own}")) for own in SHARINGS]:
            table.add(sharing, *(runs.mean("test", "labels", label, "auc") for label in derived))


def kuairand_with_side_tables():
    log = pl.read_parquet(KUAIRAND / "log.parquet")
    for name, key in (("user_features", "user_id"), ("video_features_basic", "video_id")):
        side = pl.read_csv(KUAIRAND / f"{name}_pure.csv.gz", infer_schema_length=None)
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
        for sharing in SHARINGS:
            found = timed(with_labels(KUAIRAND_LABELS), seed, f"model.sharing={sharing}")
            results.setdefault(f"one model, {sharing}", []).append(found)
    with Table("kuairand", "", "click", "long view", "like", "play time R²", "seconds") as table:
        for title, found in results.items():
            seconds, *figures = np.mean(found, axis=0)
            table.add(title, *(f"{figure:.4f}" for figure in figures), f"{seconds:.0f}")
