"""Training speed, beside each peer."""

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, peer, rate, run
from benchmarks.peers.common import EXPERTS, IDS, NUMBERS, RANK

HEADER = ["model", "by", "rows/s", "spread", "ours is", "peak GB", "AUC", "after rows"]
LIBRARIES = {"deepctr": "DeepCTR-Torch", "rechub": "torch-rechub", "fuxictr": "FuxiCTR"}
VARIANTS = {
    "low_rank": ["model.name=dcn_v2", f"model.cross_rank={RANK}"],
    "mixture": ["model.name=dcn_v2", f"model.cross_rank={RANK}", f"model.experts={EXPERTS}"],
}
NO_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX2"}
DEFAULTS = ["model.batch_norm=null", "model.activation=silu"]
TARGET_AUC = 0.735


def ours(model, *overrides, env=None, rows=workload.ROWS):
    path = workload.config(f"train-{rows}", workload.log(rows))
    for old in path.with_suffix("").glob("tensorboard/*"):
        old.unlink()
    chosen = VARIANTS.get(model, [f"model.name={model}"])
    done, found = (
        run(*CLICKRANK, "run", path, "--restart", *chosen, *overrides, env=env),
        workload.metrics(path),
    )
    events = EventAccumulator(str(path.with_suffix("") / "tensorboard")).Reload()
    windows = [event.value for event in events.Scalars("train/rows_per_second")[1:]]
    result = {"rate": found["train"]["rows_per_second"], "auc": found["valid"]["auc"]}
    return result | {"windows": windows, "rows": rows}, done.peak_gb


def stock(model, precision, env=None):
    done = peer("torchrec", "stock_torchrec", model, precision, workload.encoded(), env=env)
    return done.result, done.peak_gb


def library(name, model):
    done = peer(name, "libraries", name, model, "steps", workload.encoded())
    return done.result, done.peak_gb


def add(table, model, by, measured, our_rate=None):
    result, peak = measured
    low, high = np.percentile(result["windows"], [10, 90])
    table.add(
        model,
        by,
        rate(result["rate"]),
        f"{rate(low)} to {rate(high)}" if low < high else "",
        f"{our_rate / result['rate']:.2f}x" if our_rate else "",
        f"{peak:.1f}",
        f"{result['auc']:.4f}",
        rate(result["rows"]),
    )
    return result["rate"]


def deep():
    with Table("deep", *HEADER) as table:
        for model in ("deepfm", "dcn", "dcn_v2", *VARIANTS):
            mine = add(table, model, "**clickrank**", ours(model))
            add(table, model, "TorchRec", stock(model, "fp32"), mine)
            if model not in VARIANTS:
                add(table, model, "TorchRec, bf16", stock(model, "bf16"), mine)
                for name, title in LIBRARIES.items():
                    add(table, model, title, library(name, model), mine)


def precision():
    """What bf16 costs in AUC, and the speed of a CPU without it."""
    rows = 1_000_000
    with Table("precision", *HEADER) as table:
        for model in ("deepfm", "dcn_v2"):
            mine = add(table, model, "clickrank", ours(model, *DEFAULTS, rows=rows))
            add(
                table,
                model,
                "clickrank, fp32",
                ours(model, *DEFAULTS, "train.precision=fp32", rows=rows),
                mine,
            )
            mine = add(table, model, "clickrank, AVX2", ours(model, env=NO_BF16, rows=rows))
            add(table, model, "TorchRec, AVX2", stock(model, "fp32", NO_BF16), mine)


def text_for(model, split):
    """In the peer's own format. xLearn gets the ids alone, since it would cross numbers too."""
    path = workload.WORK / f"{split}.{'vw' if model in ('lr', 'poly2') else model}"
    if not path.exists():
        arrays = np.load(workload.encoded())
        ids = arrays[f"{split}_ids"] + np.cumsum([0, *arrays["sizes"][:-1]])
        rows = pl.DataFrame(ids, IDS).with_columns(label=arrays[f"{split}_labels"].astype(int))
        if path.suffix == ".vw":
            rows = rows.hstack(pl.DataFrame(arrays[f"{split}_numbers"].round(3), NUMBERS))
            numbers = [pl.format(f"{name}:{{}}", name) for name in NUMBERS]
            cells = [2 * pl.col("label") - 1, pl.lit("|n"), *numbers, pl.lit("|c"), *IDS]
        else:
            forms = [f"{field}:{{}}:1" if model == "ffm" else "{}:1" for field in range(len(IDS))]
            cells = [
                "label",
                *(pl.format(form, name) for form, name in zip(forms, IDS, strict=True)),
            ]
        rows.select(pl.concat_str(cells, separator=" ")).write_csv(path, include_header=False)
    return path


def shallow():
    labels, scores = np.load(workload.encoded())["test_labels"], workload.WORK / "scores.txt"
    with Table("shallow", *HEADER) as table:
        for model, name in {"lr": "vw", "poly2": "vw", "fm": "xlearn", "ffm": "xlearn"}.items():
            mine = add(table, model, "**clickrank**", ours(model))
            done = peer(
                name, "native", model, text_for(model, "train"), text_for(model, "test"), scores
            )
            rates = workload.ROWS / np.array(done.result["seconds"])
            result = {"rate": np.median(rates), "windows": rates, "rows": workload.ROWS}
            result["auc"] = roc_auc_score(labels, np.loadtxt(scores))
            add(
                table,
                model,
                "Vowpal Wabbit" if name == "vw" else "xLearn",
                (result, done.peak_gb),
                mine,
            )


def race():
    """From the raw log to a fixed validation AUC with DeepFM, as one command."""
    path = workload.config("race", fresh=True, model={"name": "deepfm"})
    done = run(*CLICKRANK, "run", path)
    auc = workload.metrics(path)["valid"]["auc"]
    assert auc >= TARGET_AUC, auc
    with Table("race", "by", "seconds", "ours is", "peak GB", "AUC reached") as table:
        table.add("**clickrank**", f"{done.seconds:.0f}", "", f"{done.peak_gb:.1f}", f"{auc:.4f}")
        logs, deadline = (workload.log(), workload.held_out()), 5 * done.seconds
        for name, title in LIBRARIES.items():
            other = peer(name, "libraries", name, "deepfm", "race", *logs, TARGET_AUC, deadline)
            seconds, reached = other.seconds - other.result["excused"], other.result["auc"]
            over = "" if reached >= TARGET_AUC else "over "
            cells = [f"{over}{seconds:.0f}", f"{over}{seconds / done.seconds:.1f}x"]
            table.add(title, *cells, f"{other.peak_gb:.1f}", f"{reached:.4f}")
            deadline = min(deadline, seconds)  # only the fastest matters
