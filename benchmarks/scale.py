"""Many ids and large tables."""

import re
import shutil
import tempfile

import numpy as np
import polars as pl

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, run
from tests.support.services import SeaweedFS

TABLE_GB = 12


def distinct_ids(name, millions):
    """Ten columns in which no id occurs twice, each with a row of its own."""
    rows, columns = millions * 100_000, [f"id{n}" for n in range(10)]
    log, row = workload.WORK / f"{name}.csv", pl.int_range(rows)
    pl.select(label=row % 2, **dict.fromkeys(columns, row)).write_csv(log)
    data = {"columns": None, "valid": None, "split": {"valid": 0.0, "test": 0.0}}
    return workload.config(
        name, log, True, data=data, features={"dense": [], "sparse": columns, "min_count": 1}
    )


def many_ids():
    done = run(*CLICKRANK, "preprocess", distinct_ids("ids", 100))
    assert "100,000,000 of 100,000,000" in done.output
    with Table("many_ids", "distinct ids", "peak GB, all processes") as table:
        table.add("100M", f"{done.peak_gb:.1f}")
    shutil.rmtree(workload.WORK / "ids")


def huge_tables():
    """Trains on 2 ranks, saves to S3 in place, and continues on 3."""
    rows = int(np.ceil(TABLE_GB * 1e9 / (2 * 64 * 8)))
    features = {"sparse": [{"name": name, "hash_size": rows} for name in ("C3", "C4")]}
    path = workload.config(
        "huge",
        workload.held_out(),
        True,
        features=features,
        model={"name": "fm", "embedding_dim": 63},
    )
    header = ["ranks", "a rank's share, GB", "largest rank's peak, GB"]
    with (
        tempfile.TemporaryDirectory(dir=workload.WORK) as folder,
        SeaweedFS(folder) as s3,
        Table("huge_tables", *header) as table,
    ):
        output = s3.new_prefix()
        fixed = [
            f"output={output}",
            "train.checkpoint_mode=in_place",
            "sharding.tables={'*': row_wise}",
        ]
        for ranks, epochs in ((2, 1), (3, 2)):
            overrides = [*fixed, f"train.workers={ranks}", f"train.epochs={epochs}"]
            done = run(*CLICKRANK, "run", path, *overrides, env=s3.environment)
            assert bool(re.search("Continuing from step", done.output)) == (ranks == 3)
            table.add(
                str(ranks),
                f"{TABLE_GB / ranks:.1f}",
                f"{done.largest_gb:.1f}",
            )
