"""The speed and memory of counters and histories, on a synthetic feed: offline, and with Valkey."""

import json
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import yaml

from benchmarks.measure import CLICKRANK, Table, peer, rate, run
from benchmarks.peers.windows import COUNTERS, LENGTH
from benchmarks.workload import WORK
from clickrank.pipeline.encoding.columns import Column
from tests.support.bundles import serving
from tests.support.services import Valkey

START, DAYS, ROWS_A_REQUEST, ROWS_A_USER, ITEMS = 1_700_006_400, 14, 5, 100, 50_000
FEATURES = {
    "sparse": ["user", "item", "topic"],
    "counters": [{"by": keys, "half_lives": half_lives} for keys, half_lives in COUNTERS],
    "histories": [{"of": "item", "by": "user", "when": "clicked", "length": LENGTH}],
}


def day_of(day, rows, users, hot=False):
    """Users and items have long tails, and about a tenth of the rows are clicked."""
    draw, requests = np.random.default_rng(day), rows // ROWS_A_REQUEST
    user = (users * draw.random(requests) ** 2).astype(int)
    user = np.where(draw.random(requests) < 0.5, 0, user) if hot else user
    seconds = np.sort(draw.integers(86_400, size=requests)) + START + 86_400 * day
    item = (ITEMS * draw.random(requests * ROWS_A_REQUEST) ** 4).astype(int)
    columns = {"time": seconds.repeat(ROWS_A_REQUEST), "user": user.repeat(ROWS_A_REQUEST)}
    clicked = draw.random(len(item)) < 0.02 + item % 17 / 100
    return pl.DataFrame(columns | {"item": item, "topic": item % 40, "clicked": clicked})


def config_of(rows, hot=False):
    """With `hot`, one user has half the rows, and the files' rows are in no order of time."""
    folder = WORK / f"feed-{rows}{'-hot' * hot}"
    if not (folder / f"{DAYS - 1:02}.parquet").exists():
        folder.mkdir(parents=True, exist_ok=True)
        days = [day_of(day, rows // DAYS, rows // ROWS_A_USER, hot) for day in range(DAYS)]
        if hot:
            whole = pl.concat(days).sample(fraction=1, shuffle=True, seed=0)
            days = list(whole.iter_slices(len(days[0])))
        for day, frame in enumerate(days):
            frame.write_parquet(folder / f"{day:02}.parquet")
    shutil.rmtree(output := WORK / "feed", ignore_errors=True)
    data = {"train": str(folder), "label": "clicked", "time": "time", "split": {"by": "time"}}
    settings = {"output": str(output), "data": data, "features": FEATURES}
    (path := WORK / "feed.yaml").write_text(yaml.safe_dump(settings))
    return path


def _preprocessed(rows, hot=False):
    done = run(*CLICKRANK, "preprocess", config_of(rows, hot))
    return done, float(re.search(r"rows in ([\d.]+) s", done.output)[1])


def _by_polars():
    """Runs on the rows that were prepared last, and checks that its features are ours."""
    prepared, target = WORK / "feed/prepared", WORK / "windows.parquet"
    manifest = json.loads((prepared / "_manifest.json").read_text())
    parts = [part["name"] for file in manifest["splits"]["train"] for part in file["parts"]]
    paths = ",".join(str(prepared / name) for name in parts)
    runs = [peer("polars", "windows", paths, target, e) for e in ("in-memory", "streaming")]
    ours = pl.read_parquet(prepared / manifest["counted"] / parts[-1]).tail(100_000)
    theirs = pl.scan_parquet(target).tail(len(ours)).collect()
    assert ours[:, -1].to_list() == theirs["history"].fill_null([]).to_list()
    for cells in theirs.drop("history"):
        own = ours[Column(kind="number", source=cells.name).name]
        np.testing.assert_allclose(own, cells, atol=1e-3, rtol=1e-4)
    target.unlink()
    return min(runs, key=lambda done: done.result["seconds"])


def counting():
    _preprocessed(200_000)  # compiles the loops
    header = ["by", "rows", "whole command, s", "this stage, s", "ours is", "peak GB"]
    with Table("counting", *header) as table:

        def add(title, rows, done, stage):
            cells = [f"{done.seconds:.1f}", f"{stage:.1f}", "", f"{done.peak_gb:.1f}"]
            table.add(title, f"{rows // 10**6}M", *cells)

        for rows in (2_000_000, 20_000_000):
            own = [_preprocessed(rows)]
            theirs = _by_polars()
            own += [_preprocessed(rows) for _ in range(2)]
            done, stage = sorted(own, key=lambda pair: pair[0].seconds)[1]
            add("**clickrank**", rows, done, stage)
            seconds = theirs.result["seconds"]
            cells = [f"{seconds:.1f}", f"{seconds / stage:.2f}x", f"{theirs.peak_gb:.1f}"]
            table.add("Polars' window queries", f"{rows // 10**6}M", "", *cells)
        add(
            "**clickrank**, unsorted, one user with half the rows", rows, *_preprocessed(rows, True)
        )
    shutil.rmtree(WORK / "feed")


def events():
    rows, config = 2_000_000, config_of(2_000_000)
    run(*CLICKRANK, "run", config, "train.epochs=1")
    run(*CLICKRANK, "export", config, "--to", bundle := WORK / "feed/bundle")
    later = day_of(DAYS, 300_000, rows // ROWS_A_USER)
    with (
        tempfile.TemporaryDirectory() as folder,
        Valkey(folder) as valkey,
        Table(
            "events",
            "state",
            *(f"`/events` of {n:,}, rows/s" for n in (10, 100, 1000, 10_000)),
            "`/rank` of 200 ids, ms",
            "commands",
        ) as table,
    ):
        for title, options in (("In the process", []), ("Valkey", ["--state", valkey.url])):
            with serving(bundle, Path(folder, f"{len(options)}.log"), *options) as client:
                speeds = [
                    _post_events(client, later[first:stop], size)
                    for size, first, stop in (
                        (10, 0, 5000),
                        (100, 5000, 40_000),
                        (1000, 40_000, 160_000),
                        (10_000, 160_000, 300_000),
                    )
                ]
                valkey.client.config_resetstat()
                times = [_rank(client, user) for user in range(200)]
                calls = sum(found["calls"] for found in valkey.client.info("commandstats").values())
            milliseconds = f"{1000 * statistics.median(times):.1f}"
            table.add(title, *map(rate, speeds), milliseconds, f"{(calls - 1) / len(times):g}")


def _post(client, path, body):
    started = time.perf_counter()
    answer = client.post(path, content=body, headers={"Content-Type": "application/json"})
    return time.perf_counter() - started, answer.raise_for_status().json()


def _post_events(client, rows, size):
    bodies = [json.dumps({"rows": part.to_dicts()}) for part in rows.iter_slices(size)]
    seconds, answers = zip(*(_post(client, "/events", body) for body in bodies), strict=True)
    assert sum(answer["counted"] for answer in answers) > 0.999 * len(rows)
    return len(rows) / sum(seconds)


def _rank(client, user):
    """The candidates are the most popular items, whose keys hold the most."""
    candidates = [{"item": item, "topic": item % 40} for item in range(200)]
    request = {"context": {"user": user, "time": START + 86_400 * (DAYS + 1)}, "k": 10}
    seconds, answer = _post(client, "/rank", json.dumps(request | {"candidates": candidates}))
    assert answer["state"] == "live"
    return seconds
