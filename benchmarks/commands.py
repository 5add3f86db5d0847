"""Every command and the Python API, on small and large logs, with few features on and with many."""

import shutil
import sys
import time
from itertools import cycle, islice
from statistics import median

import polars as pl
import yaml

import clickrank
from benchmarks import counting, workload
from benchmarks.measure import CLICKRANK, Table, run
from benchmarks.peers.common import COLUMNS, report
from clickrank.pipeline.sources.files import natural_order

FOLDER = workload.WORK / "commands"
DRAFT, CONFIG, OUTPUT, BUNDLE = (FOLDER / n for n in ("draft.yaml", "run.yaml", "out", "bundle"))
ROWS_A_FRAME, DICTS, CANDIDATES, EVENTS, CALLS = 1_000_000, 100_000, 500, 100, 100


def _of_any_log(log, label, *settings):
    return {
        "init": ["init", log, "--label", label, "--to", DRAFT],
        "preprocess": ["preprocess", *settings],
        "train": ["train", *settings],
        "evaluate": ["evaluate", *settings],
        "inspect": ["inspect", OUTPUT],
        "plan": ["plan", *settings, "--nodes", 4],
        "compare": ["compare", OUTPUT, OUTPUT],
        "export": ["export", *settings, "--to", BUNDLE],
        "predict": ["predict", BUNDLE, log, "--to", FOLDER / "scores.parquet"],
        "explain": ["explain", BUNDLE, log],
    }


def _reference(rows):
    """With `init`'s draft and FM, whose training hides least of the rest."""
    log, settings = workload.log(rows), [f"output={OUTPUT}", "model.name=fm"]
    return log, _of_any_log(log, "label", DRAFT, *settings)


def _feed(rows):
    """The default model, with three labels, a side table, counters, a history and requests."""
    settings, items = yaml.safe_load(counting.config_of(rows).read_text()), FOLDER / "items.csv"
    item = pl.int_range(counting.ITEMS)
    tags = pl.format("{},{}", item % 23, item % 101)
    pl.select(item=item, author=item % 3000, tags=tags, length=item % 600).write_csv(items)
    del settings["data"]["label"]
    settings["data"] |= {
        "join": [{"table": str(items), "key": "item"}],
        "derive": {"liked": "clicked AND topic % 3 = 0", "watched": "(user + topic) % 60"},
        "labels": ["clicked", "liked", {"name": "watched", "kind": "number"}],
    }
    settings["features"]["sparse"] += ["author", {"name": "tags", "separator": ","}]
    settings["features"]["dense"] = ["length"]
    settings |= {"output": str(OUTPUT), "evaluation": {"request": ["user", "time"]}}
    CONFIG.write_text(yaml.safe_dump(settings))
    log, loop = settings["data"]["train"], [CONFIG, f"output={FOLDER / 'loop'}"]
    return log, _of_any_log(log, "clicked", CONFIG) | {
        "sweep": ["sweep", CONFIG, "sweep.models=[deepfm,dcn_v2]", "train.epochs=1"],
        "daily": ["daily", *loop, "daily.delay_minutes=0", "daily.stale_days=100000"],
        "status": ["status", *loop, "daily.stale_days=100000"],
        "rollback": ["rollback", *loop],
    }


def column(workload_of, rows):
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    log, every_command = workload_of(rows)
    for name, command in every_command.items():
        done = run(*CLICKRANK, *command)
        yield f"`{name}`", f"{done.seconds:.1f} s, {done.peak_gb:.1f} GB"
        if name == "train":
            stalled = workload.metrics(OUTPUT)["seconds"]["checkpoints"]
            yield "of which, waiting for checkpoints", f"{stalled:.2f} s"
    yield from run(sys.executable, "-m", __spec__.name, log).result.items()


def commands():
    cases = {
        "reference, 10,000 rows": (_reference, 10_000),
        "reference, 20M": (_reference, 20_000_000),
        "feed, 10,000 rows": (_feed, 10_000),
        "feed, 1M": (_feed, 1_000_000),
    }
    columns = [dict(column(*case)) for case in cases.values()]
    with Table("commands", "command", *cases) as table:
        for name in columns[-1]:
            table.add(name, *(found.get(name, "") for found in columns))


def _seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _median_ms(function, calls):
    return f"{1000 * median(_seconds(function, *call) for call in calls):.2f} ms"


def _time_api(log):
    """A feed's rows are dated after its log, as those that a live model gets would be."""
    found = {"`load`": f"{_seconds(clickrank.load, BUNDLE):.2f} s"}
    model = clickrank.load(BUNDLE)
    if model.live:
        rows = pl.scan_parquet(log).with_columns(pl.col("time") + 86_400 * counting.DAYS)
        of_context = ["user", "time"]
    else:
        of_context = (names := sorted(model.columns, key=natural_order))[::2]
        rows = workload.scan(log).rename(dict(zip(COLUMNS[1:], names, strict=True)))
    frames, first = rows.collect_batches(chunk_size=ROWS_A_FRAME), rows.head(DICTS).collect()
    seconds = sum(_seconds(model.predict, frame) for frame in frames)
    found["`predict`, all rows in frames"] = f"{seconds:.2f} s"
    seconds = _seconds(model.predict, dicts := first.to_dicts())
    found["`predict`, up to 100,000 dicts"] = f"{seconds:.2f} s"
    found["`predict`, one row"] = _median_ms(model.predict, (([row],) for row in dicts[:CALLS]))
    if model.live:
        batches = islice(first.iter_slices(EVENTS), CALLS)
        found["`observe`, 100 rows"] = _median_ms(model.observe, ((b.to_dicts(),) for b in batches))
    contexts = first.select(of_context).tail(CALLS).to_dicts()
    items = first.select(name for name in model.columns if name not in of_context)
    candidates = cycle(own.to_dicts() for own in items.iter_slices(CANDIDATES))
    found["`rank`, 500 candidates"] = _median_ms(
        model.rank, zip(contexts, candidates, strict=False)
    )
    report(**{f"Python: {name}": cell for name, cell in found.items()})


if __name__ == "__main__":
    _time_api(*sys.argv[1:])
