"""Batch scoring, `/rank`, and the time to a first score."""

import json
import sys
import time

import numpy as np

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, peer, rate, run
from benchmarks.peers.common import IDS, NUMBERS
from tests.support.bundles import serving

FIRST_ROW = """
import sys; sys.modules.update(torch=None, ray=None)
import clickrank; model = clickrank.load(sys.argv[1])
print(model.predict([dict.fromkeys(model.columns) | {"C1": "a"}]))
"""


def percentiles(seconds):
    return "p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(seconds, [50, 99]) * 1000)


def scoring():
    config, bundle = workload.config("scoring", model={"name": "deepfm"}), workload.WORK / "bundle"
    run(*CLICKRANK, "run", config)
    run(*CLICKRANK, "export", config, "--to", bundle)
    other = peer("deepctr", "libraries", "deepctr", "deepfm", "score", workload.encoded()).result
    with Table("scoring", "work", "clickrank", "DeepCTR-Torch", "ours is") as table:
        done = run(
            *CLICKRANK, "predict", bundle, workload.log(), "--to", workload.WORK / "p.parquet"
        )
        speed = workload.ROWS / done.seconds
        table.add(
            "batch scoring, rows/s",
            rate(speed),
            rate(other["rate"]),
            f"{speed / other['rate']:.2f}x",
        )
        rows, times = workload.frame(workload.held_out())[:500], []
        context = rows.select(NUMBERS[:7] + IDS[:13]).row(0, named=True)
        body = json.dumps(
            {
                "context": context,
                "candidates": rows.select(NUMBERS[7:] + IDS[13:]).to_dicts(),
                "k": 10,
            }
        )
        (log := workload.WORK / "serve.log").unlink(missing_ok=True)
        with serving(bundle, log, "--poll", 2) as client:
            for _ in range(1000):
                started = time.perf_counter()
                client.post(
                    "/rank", content=body, headers={"content-type": "application/json"}
                ).raise_for_status()
                times.append(time.perf_counter() - started)
        ratio = np.median(other["times"]) / np.median(times[20:])
        table.add(
            "500 candidates", percentiles(times[20:]), percentiles(other["times"]), f"{ratio:.2f}x"
        )
        starts = [run(sys.executable, "-c", FIRST_ROW, bundle).seconds for _ in range(3)]
        table.add("process start to first score", f"{np.median(starts):.2f} s", "", "")
