"""Logs unlike the reference."""

import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, rate, run
from clickrank.pipeline import storage
from tests.support.services import SeaweedFS


def _shapes(folder):
    """(title, rows, log, features, more overrides)"""
    draw = np.random.default_rng(0)

    def ids(rows):
        return pl.Series(draw.zipf(1.2, rows) % 10**6)

    def written(name, rows, **columns):
        pl.DataFrame({"label": draw.integers(2, size=rows), **columns}).write_csv(folder / name)
        return rows, folder / name

    wide = {f"c{n}": ids(250_000) for n in range(200)}
    yield "200 features", *written("wide.csv", 250_000, **wide), list(wide), []
    lists = ids(25_000_000).cast(pl.String).reshape((-1, 100)).arr.join("|")
    yield (
        "a list of 100 ids",
        *written("lists.csv", 250_000, seen=lists),
        [{"name": "seen", "separator": "|"}],
        [],
    )
    urls = {
        f"url{n}": "https://example.com/" + "path/" * 36 + ids(500_000).cast(pl.String)
        for n in range(4)
    }
    yield "4 ids of 200 characters", *written("long.csv", 500_000, **urls), list(urls), []
    rows = 5_000_000
    distinct = {f"id{n}": np.arange(rows) for n in range(10)}
    fewer_values = ["features.min_count=1", "model.embedding_dim=3", "train.keep_checkpoints=1"]
    yield "50M distinct ids", *written("ids.csv", rows, **distinct), list(distinct), fewer_values
    yield "one file", 1_000_000, workload.log(1_000_000), None, []
    yield "one file, 2 ranks", 1_000_000, workload.log(1_000_000), None, ["train.workers=2"]
    (folder / "s3").mkdir()
    with SeaweedFS(folder / "s3") as s3, patch.dict("os.environ", s3.environment):
        storage.write(
            log := f"{s3.new_prefix()}/log.tsv", storage.stream(str(workload.log(1_000_000)))
        )
        yield "one file, on S3", 1_000_000, log, None, [f"output={s3.new_prefix()}"]


def shapes():
    header = ["log", "rows", "`preprocess`, s", "`train`, s", "rows/s in training", "peak GB"]
    with (
        tempfile.TemporaryDirectory(dir=workload.WORK) as folder,
        Table("shapes", *header) as table,
    ):
        for title, rows, log, sparse, overrides in _shapes(Path(folder)):
            data = {"valid": None} | ({"columns": None} if sparse else {})
            features = {"dense": [], "sparse": sparse} if sparse else {}
            path = workload.config(
                "shape", log, True, data=data, features=features, model={"name": "deepfm"}
            )
            first, second = (
                run(*CLICKRANK, step, path, *overrides) for step in ("preprocess", "train")
            )
            speed = float(re.search(r"rows at ([\d,]+) rows/s", second.output)[1].replace(",", ""))
            seconds = (f"{done.seconds:.1f}" for done in (first, second))
            table.add(
                title,
                rate(rows),
                *seconds,
                rate(speed),
                f"{max(first.peak_gb, second.peak_gb):.1f}",
            )
