"""The real logs as three plain CSV files each, so that every tool starts from the same text.

FRAPPE and EBNERD name the folders of the two logs that are not in `../shared/data`.
"""

import os
from pathlib import Path

import polars as pl

from benchmarks.accuracy import movielens_folder
from benchmarks.counters import located, recipes
from benchmarks.labels import (
    CENSUS_LEFT_OUT,
    CENSUS_NUMBERS,
    census_splits,
    kuairand_with_side_tables,
)
from benchmarks.peers.common import COLUMNS, IDS, NUMBERS, Log
from benchmarks.seeds import SPLITS
from benchmarks.workload import SHARED, WORK

FOLDS = 5
"""The two smallest logs have too few clicks for one test set, so each fifth takes a turn at it."""


def _text(path, **options):
    return pl.read_csv(path, infer_schema=False, **options)


def census(_):
    label = (pl.col("income") == "50000+.").cast(int)
    splits = (rows.select(pl.all().str.strip_chars()) for rows in census_splits())
    frames = [rows.with_columns(label=label).drop(CENSUS_LEFT_OUT) for rows in splits]
    return frames, {"numbers": CENSUS_NUMBERS}


def kuairand(_):
    log = kuairand_with_side_tables()
    numbers = ["duration_ms", "follow_user_num", "fans_user_num", "friend_user_num"]
    numbers += ["register_days"]
    ids = ["user_id", "video_id", "tab", "author_id", "user_active_degree", "upload_type"]
    day = log["date"].cast(pl.String).str.replace_all("-", "").cast(int)
    rows = log.select(*numbers, *ids, "music_type", "tag", label="is_click")
    parts = [day < 20220505, day.is_between(20220505, 20220506), day > 20220506]
    return [rows.filter(part) for part in parts], {"numbers": numbers, "lists": {"tag": ","}}


def movielens(_):
    folder = movielens_folder()
    frames = [_text(folder / f"{split}.csv") for split in SPLITS]
    frames = [rows.select("user", "movie", "year", "genres", label="liked") for rows in frames]
    return frames, {"lists": {"genres": "|"}}


def frappe(_):
    return [_text(Path(os.environ["FRAPPE"], f"{split}.csv")) for split in SPLITS], {}


def ebnerd(_):
    """Tomorrow's ids say nothing in news, so all tools get the cookbook's counters as columns."""
    from clickrank.pipeline.config.load import parse_config
    from clickrank.pipeline.job import for_training
    from clickrank.pipeline.preprocessing.split import read_blocks

    recipe = located(recipes("cookbook-news.md")[0], Path(os.environ["EBNERD"]))
    job = for_training(parse_config(recipe, {"output": str(WORK / "real/counting")}), restart=True)
    fields, frames = job.fitted.fields, []
    names = {column: name for name, column in fields.column_names.items()}
    names |= {"label": "label", "id_impression_id": "request"}
    for split in SPLITS:
        tables = read_blocks(getattr(job.splits, split).blocks, list(names))
        rows = pl.concat(map(pl.from_arrow, tables)).select(list(names)).rename(names)
        rows = rows.rename(lambda name: name.replace(".", "_")).fill_nan(None)
        frames.append(rows.with_columns(pl.col("label").cast(int)))
    numbers = [feature.name.replace(".", "_") for feature in fields.features.dense]
    return frames, {"numbers": numbers, "request": "request"}


def _rotated(rows, fold):
    place = (pl.int_range(pl.len()) + fold) % FOLDS
    return [rows.filter(place > 1), rows.filter(place == 1), rows.filter(place == 0)]


def criteo(fold):
    path = SHARED / "data/criteo-terabyte/day_0_head.tsv"
    rows = _text(path, separator="\t", has_header=False, new_columns=COLUMNS)
    return _rotated(rows.select("label", *NUMBERS, *IDS), fold), {"numbers": NUMBERS}


def open_bandit(fold):
    rows = pl.concat(map(_text, sorted(SHARED.glob("data/open-bandit/*.csv.gz"))))
    rows = rows.select("item_id", "position", "^user.*$", label="click")
    rows = rows.rename(lambda name: name.replace("-", "_"))
    return _rotated(rows, fold), {"numbers": [name for name in rows.columns if "affinity" in name]}


MAKERS = {
    "Census": census,
    "KuaiRand": kuairand,
    "MovieLens": movielens,
    "Frappe": frappe,
    "EB-NeRD": ebnerd,
    "Criteo": criteo,
    "Open Bandit": open_bandit,
}
ROTATED = ("Criteo", "Open Bandit")


def available():
    missing = {"Frappe": not os.getenv("FRAPPE"), "EB-NeRD": not os.getenv("EBNERD")}
    return [name for name in MAKERS if not missing.get(name)]


def real_log(name, fold=0):
    """Writes the files if they are not there yet. Only the logs in `ROTATED` have several folds."""
    fold *= name in ROTATED
    folder = WORK / "real" / f"{MAKERS[name].__name__}-{fold}"
    if not (folder / Log.FILE).exists():
        frames, roles = MAKERS[name](fold)
        folder.mkdir(parents=True, exist_ok=True)
        for split, rows in zip(SPLITS, frames, strict=True):
            rows.write_csv(folder / f"{split}.csv")
        taken = {"label", *roles.get("numbers", ()), *roles.get("lists", ()), roles.get("request")}
        Log(str(folder), [name for name in frames[0].columns if name not in taken], **roles).save()
    return Log.load(folder)


def settings_of(log, splits=SPLITS):
    """Only the required keys, and the request if the log has one."""
    lists = [{"name": name, "separator": separator} for name, separator in log.lists.items()]
    return {
        "data": {split: log.path(split) for split in splits} | {"label": "label"},
        "features": {"dense": log.numbers, "sparse": log.ids + lists},
        "evaluation": {"request": log.request},
    }
