"""The counters and the history of `benchmarks.counting`, as Polars' window queries.

It reads our prepared rows, so that neither side parses or hashes, and writes the same columns.
"""

import sys
import time

import polars as pl

from benchmarks.peers.common import report

REFRESH, SMOOTHING, LENGTH = 300 * 10**6, 2.0, 50
TICKS = {"30m": 6, "3h": 36, "1d": 288, "7d": 2016}
COUNTERS = [
    (["item"], ["30m", "3h", "1d"]),
    (["user"], ["3h", "7d"]),
    (["user", "item"], ["1d"]),
    (["user", "topic"], ["7d"]),
]


def decayed(rows, keys, half_lives):
    """For each key and tick, the sums over earlier ticks: the running sum, less the tick's own."""
    ticks = rows.group_by(*keys, "tick").agg(shown=pl.len(), clicked=pl.col("label").sum())
    ticks = ticks.with_columns(pl.col("shown", "clicked").cast(pl.Float64)).sort(*keys, "tick")
    # One window for all columns, over a number for each run of the sorted keys, is the quickest.
    run = pl.any_horizontal(pl.col(key).ne_missing(pl.col(key).shift()) for key in keys or ["tick"])
    ticks = ticks.with_columns(run=run.cum_sum().set_sorted() if keys else 0)
    sums = {
        f"{name}:{life}": pl.col(name).ewm_sum_by("tick", half_life=f"{TICKS[life]}i").over("run")
        - pl.col(name)
        for life in half_lives
        for name in ("shown", "clicked")
    }
    age = (pl.col("tick") - pl.col("tick").first().over("run")) * (REFRESH / 6e7)
    return ticks.select(*keys, "tick", **sums, age=pl.when(age > 0).then(age))


def features(rows):
    overall = (
        decayed(rows, [], TICKS).drop("age").select("tick", pl.exclude("tick").name.prefix("all:"))
    )
    for keys, half_lives in COUNTERS:
        found, stem, columns = (
            decayed(rows, keys, half_lives).join(overall, "tick"),
            "+".join(keys),
            {},
        )
        for life in half_lives:
            shown, clicked = pl.col(f"shown:{life}"), pl.col(f"clicked:{life}")
            usual = pl.col(f"all:clicked:{life}") / pl.col(f"all:shown:{life}").clip(1e-20)
            columns[f"{stem}:shown:{life}"], columns[f"{stem}:clicked:{life}"] = shown, clicked
            columns[f"{stem}:shown_share:{life}"] = (
                (shown + 1) / (pl.col(f"all:shown:{life}") + 1)
            ).log()
            rate = ((clicked + SMOOTHING) / (shown * usual + SMOOTHING)).log()
            columns[f"{stem}:clicked_rate:{life}"] = rate
        columns[f"{stem}:age"] = pl.col("age")
        narrow = {name: column.cast(pl.Float32) for name, column in columns.items()}
        yield found.select(*keys, "tick", **narrow), [*keys, "tick"]
    clicks = rows.filter(pl.col("label") > 0).sort("user", "time", "item").with_row_index("at")
    listed = clicks.rolling("at", period=f"{LENGTH}i", group_by="user").agg(history="item")
    listed = listed.join(clicks.select("at", "tick"), "at").sort("tick", "at").drop("at")
    asked = rows.select("user", "tick").unique().sort("tick")
    options = {"by": "user", "allow_exact_matches": False, "check_sortedness": False}
    yield asked.join_asof(listed, on="tick", **options), ["user", "tick"]


def main(prepared, target, engine):
    started, paths = time.perf_counter(), prepared.split(",")
    names = {f"id_{name}": name for name in ("user", "item", "topic")}
    rows = pl.read_parquet(paths, columns=[*names, "time", "label"]).rename(names)
    rows = whole = rows.with_columns(tick=pl.col("time") // REFRESH).lazy()
    for found, keys in features(rows):
        whole = whole.join(found.collect(engine=engine).lazy(), keys, "left", maintain_order="left")
    whole = whole.drop(*names.values(), "time", "label", "tick")
    whole.sink_parquet(target, compression="uncompressed", statistics=False)
    report(seconds=time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
