"""The daily loop left alone through changes, run day by day as a user's scheduler would run it."""

import json
import shutil
import subprocess
import threading
import time

import httpx
import polars as pl
import yaml
from sklearn.metrics import roc_auc_score

import clickrank
from benchmarks.counters import recipes
from benchmarks.measure import CLICKRANK, Table
from benchmarks.workload import SHARED, WORK
from tests.support import replays
from tests.support.services import free_port

FOLDER = WORK / "unattended"
STALE, SIDE_TABLES_FROM = 3, 8


def daily(settings, edits=None):
    """Runs the command, and gives its exit status and what became of each partition."""
    (path := FOLDER / "run.yaml").write_text(yaml.safe_dump(settings))
    overrides = [f"{key}={json.dumps(value)}" for key, value in (edits or {}).items()]
    done = subprocess.run([*CLICKRANK, "daily", path, *overrides], capture_output=True, text=True)
    if done.returncode not in (0, STALE):
        raise subprocess.SubprocessError(done.stderr[-3000:])
    print(done.stdout, end="", flush=True)
    lines = (line.split(": ", 1) for line in done.stdout.splitlines() if ": " in line)
    return done.returncode, {name: outcome == "published" for name, outcome in lines}


def placed(settings):
    shutil.rmtree(FOLDER, ignore_errors=True)
    data = settings["data"] | {"train": str(FOLDER / "logs")}
    return settings | {"output": str(FOLDER / "out"), "data": data}


def changes():
    header = ["days until within 10%", "predicted over true, at the end", "good partitions learnt"]
    with Table("changes", "replay", *header, "broken ones published", "stale exits") as table:
        for title, make in replays.REPLAYS.items():
            (steps, changed_at), settings = make(), placed(replays.SETTINGS)
            ratios, published, stale = [], {}, 0
            for step in steps:
                step.land(FOLDER / "logs")
                status, outcomes = daily(settings, step.edits)
                published, stale, rows = published | outcomes, stale + bool(status), step.tomorrow()
                served = clickrank.load(FOLDER / "out/current").predict(rows)
                ratios.append(served.mean() / rows["clicked"].mean())
            off = [day for day, ratio in enumerate(ratios) if abs(ratio - 1) > 0.1]
            good, broken = (
                [
                    published[name]
                    for step in steps
                    if step.broken == kind
                    for name in step.partitions
                ]
                for kind in (False, True)
            )
            table.add(
                title,
                str(max([changed_at - 1, *off]) + 2 - changed_at),
                f"{ratios[-1]:.3f}",
                f"{sum(good)} of {len(good)}",
                f"{sum(broken)} of {len(broken)}",
                str(stale),
            )


class Caller(threading.Thread):
    """Asks a server for scores without a pause, sending only the log's own columns."""

    def __init__(self, url, rows):
        super().__init__(daemon=True)
        self.url, self.rows, self.done = url, rows, threading.Event()
        self.answered, self.failed, self.versions = 0, 0, set()

    def __str__(self):
        return (
            f"{self.failed} of {self.answered + self.failed:,}, over {len(self.versions)} bundles"
        )

    def run(self):
        with httpx.Client(base_url=self.url, trust_env=False, timeout=30) as client:
            while not self.done.wait(0.05):
                try:
                    answer = client.post("/predict", json={"rows": self.rows}).raise_for_status()
                    self.versions.add(answer.json()["version"])
                    self.answered += 1
                except httpx.HTTPError:
                    self.failed += bool(self.answered)  # before that, the server is starting


def _kuairand(before, after, serve):
    """Gives each day's AUC and calibration under the model of the day before, and the caller."""
    log, found, server, caller = (
        pl.read_parquet(SHARED / "data/kuairand-pure/log.parquet"),
        [],
        None,
        None,
    )
    before, after = placed(before), placed(after)
    try:
        for number, rows in enumerate(log.sort("time_ms").partition_by("date"), 1):
            if number > 1:
                scores = clickrank.load(FOLDER / "out/current").predict(rows)
                clicked = rows["is_click"]
                found.append((roc_auc_score(clicked, scores), scores.mean() / clicked.mean()))
            (folder := FOLDER / f"logs/dt={rows['date'][0]}").mkdir(parents=True)
            rows.write_parquet(folder / "part.parquet")
            (folder / "_SUCCESS").touch()
            started = time.perf_counter()
            daily(after if number >= SIDE_TABLES_FROM else before)
            print(f"day {number}: {time.perf_counter() - started:.0f} s")
            if serve and server is None:
                port, current = free_port(), FOLDER / "out/current"
                server = subprocess.Popen([*CLICKRANK, "serve", current, f"--port={port}"])
                sent = rows.select("user_id", "video_id", "tab", "duration_ms")[:50].to_dicts()
                (caller := Caller(f"http://127.0.0.1:{port}", sent)).start()
    finally:
        if server:
            caller.done.set()
            caller.join()
            server.terminate()
            server.wait()
    return found, caller


def side_tables():
    (recipe,), folder = (
        map(yaml.safe_load, recipes("cookbook-feed.md")),
        SHARED / "data/kuairand-pure",
    )
    data = {key: recipe["data"][key] for key in ("label", "time")}
    joins = [join | {"table": str(folder / join["table"])} for join in recipe["data"]["join"]]
    plain = {
        "data": data,
        "features": {"dense": ["duration_ms"], "sparse": ["user_id", "video_id", "tab"]},
    }
    joined = {
        "data": data | {"join": joins},
        "features": {k: recipe["features"][k] for k in ("dense", "sparse")},
    }
    header = [
        "AUC, days 2 to 8",
        "AUC, days 9 to 14",
        "worst predicted over observed",
        "requests failed",
    ]
    with Table("side_tables", "side tables", *header) as table:
        for title, before, after in (
            ("never", plain, plain),
            ("from day 8", plain, joined),
            ("from day 1", joined, joined),
        ):
            found, caller = _kuairand(before, after, serve=before is not after)
            aucs, ratios = zip(*found, strict=True)
            table.add(
                title,
                *(f"{sum(part) / len(part):.4f}" for part in (aucs[:7], aucs[7:])),
                f"{max(ratios, key=lambda ratio: abs(ratio - 1)):.3f}",
                str(caller or ""),
            )
