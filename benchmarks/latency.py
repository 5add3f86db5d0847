"""One request through `Scorer`, against the time of the network alone and of DeepCTR-Torch."""

import time

import numpy as np
import polars as pl

import clickrank
from benchmarks import workload
from benchmarks.measure import Table, peer
from benchmarks.peers.common import IDS, NUMBERS
from clickrank.pipeline.jit import always_compile

ROWS, CANDIDATES, REQUESTS, ROUNDS = 100_000, 500, 100, 5
OF_THE_USER, OF_THE_ITEM = NUMBERS[:7] + IDS[:13], NUMBERS[7:] + IDS[13:]


def _loaded(name, log, **data):
    given = {"columns": None, "valid": None, **data}
    config = workload.config(name, log, True, data=given, model={"name": "deepfm"})
    clickrank.run(config)
    clickrank.export(config, workload.WORK / f"{name}-bundle")
    return clickrank.load(workload.WORK / f"{name}-bundle")


def _models():
    """The reference DeepFM twice: on whole rows, and on two keys that join the same columns."""
    rows, joins = workload.frame(workload.log(ROWS)), []
    rows.write_parquet(whole := workload.WORK / "whole.parquet")
    keys = {"user": pl.int_range(ROWS), "item": pl.int_range(ROWS)}
    for key, columns in (("user", OF_THE_USER), ("item", OF_THE_ITEM)):
        rows.select(*columns, **{key: keys[key]}).write_parquet(workload.WORK / f"{key}.parquet")
        joins.append({"table": str(workload.WORK / f"{key}.parquet"), "key": key})
    rows.select("label", **keys).write_parquet(keyed := workload.WORK / "keyed.parquet")
    return _loaded("whole", whole), _loaded("keyed", keyed, join=joins)


def _network(model, rows):
    """Gives a function that runs the ONNX graph alone on these rows."""
    encoded = model._stacking.of(model.encoder.encode(rows)[0])
    (batch,) = model._pooler.batches(encoded, None)
    inputs = {name: batch[name] for name in model._inputs}
    return lambda _: model._head.run(None, inputs)


def _milliseconds(call):
    times = []
    for request in range(REQUESTS):
        started = time.perf_counter()
        call(request)
        times.append(time.perf_counter() - started)
    return 1000 * np.median(times)


def latency():
    always_compile()
    (whole, keyed), rows = _models(), workload.frame(workload.held_out()).drop("label")
    singles, users = rows[:REQUESTS].to_dicts(), rows[:REQUESTS].select(OF_THE_USER).to_dicts()
    items = [own.to_dicts() for own in rows.select(OF_THE_ITEM).iter_slices(CANDIDATES)][:REQUESTS]
    drawn = np.random.default_rng(0).integers(ROWS, size=(REQUESTS, CANDIDATES)).tolist()
    by_id = [[{"item": item} for item in own] for own in drawn]
    calls = {
        "the network alone, 500 rows": _network(whole, rows[:CANDIDATES]),
        "`predict`, one row": lambda n: whole.predict(singles[n : n + 1]),
        "`rank`, 500 raw candidates": lambda n: whole.rank(users[n], items[n], 10),
        "`rank`, 500 ids with side tables": lambda n: keyed.rank({"user": n}, by_id[n], 10),
    }
    times = [list(map(_milliseconds, calls.values())) for _ in range(ROUNDS)]
    other = peer("deepctr", "libraries", "deepctr", "deepfm", "score", workload.encoded()).result
    titles, medians = list(calls), np.median(times, axis=0).tolist()
    titles.append("DeepCTR-Torch's bare forward pass, 500 rows")
    medians.append(1000 * np.median(other["times"]))
    with Table("latency", "work", "ms", "against the network alone") as table:
        for title, found in zip(titles, medians, strict=True):
            table.add(title, f"{found:.2f}", f"{found / medians[0]:.2f}x")
