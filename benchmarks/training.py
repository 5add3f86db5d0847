"""Training speed, beside each peer."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, peer, rate, run
from benchmarks.peers.common import BATCH, EXPERTS, FFM_DIM, IDS, NUMBERS, RANK

HEADER = ["model", "by", "rows/s", "spread", "ours is", "peak GB", "AUC"]
LIBRARIES = {"deepctr": "DeepCTR-Torch", "rechub": "torch-rechub", "fuxictr": "FuxiCTR"}
DEEP = ("deepfm", "dcn", "dcn_v2")
LIGHTEST_AND_HEAVIEST = ("deepfm", "dcn_v2")
VARIANTS = ("low_rank", "mixture")
OVERRIDES = {
    "ffm": ["model.name=ffm", f"model.embedding_dim={FFM_DIM}"],
    "low_rank": ["model.name=dcn_v2", f"model.cross_rank={RANK}"],
    "mixture": ["model.name=dcn_v2", f"model.cross_rank={RANK}", f"model.experts={EXPERTS}"],
}
DEFAULTS = ["model.batch_norm=null", "model.activation=silu"]
SEEDS = 2
DEEP_ROWS = 100 * BATCH


class Epoch(NamedTuple):
    rate: float
    windows: list[float]
    auc: float | None
    peak_gb: float | None


def has_bf16():
    import torch

    from clickrank.pipeline.training.model import uses_bf16

    return uses_bf16("auto", torch.device("cpu"))


def ours(model, *overrides, rows=workload.ROWS):
    path = workload.config(f"train-{rows}", workload.log(rows))
    for old in path.with_suffix("").glob("tensorboard/*"):
        old.unlink()
    chosen = OVERRIDES.get(model, [f"model.name={model}"])
    done = run(*CLICKRANK, "run", path, "--restart", *chosen, *overrides)
    found = workload.metrics(path)
    events = EventAccumulator(str(path.with_suffix("") / "tensorboard")).Reload()
    windows = [event.value for event in events.Scalars("train/rows_per_second")[1:]]
    return Epoch(found["train"]["rows_per_second"], windows, found["valid"]["auc"], done.peak_gb)


def stock(model, precision):
    done = peer("torchrec", "stock_torchrec", model, precision, workload.encoded(DEEP_ROWS))
    return Epoch(**done.result, peak_gb=done.peak_gb)


def library(name, model):
    done = peer(name, "libraries", name, model, "steps", workload.encoded(DEEP_ROWS))
    return Epoch(**done.result, peak_gb=done.peak_gb)


def add(table, model, by, epochs, ratio=None):
    low, high = np.percentile([window for epoch in epochs for window in epoch.windows], [10, 90])
    table.add(
        model,
        by,
        rate(np.median([epoch.rate for epoch in epochs])),
        f"{rate(low)} to {rate(high)}",
        f"{ratio:.2f}x" if ratio else "",
        f"{max(epoch.peak_gb for epoch in epochs):.1f}" if epochs[0].peak_gb else "",
        f"{np.mean([epoch.auc for epoch in epochs]):.4f}" if epochs[0].auc else "",
    )


def side_by_side(table, model, mine, peers, rounds=1):
    """Ours runs before and after each peer and is set against it so, since machines drift."""
    own, theirs, ratios = [mine()], defaultdict(list), defaultdict(list)
    for title, measure in [*peers.items()] * rounds:
        theirs[title].append(measure())
        own.append(mine())
        ratios[title].append((own[-2].rate + own[-1].rate) / 2 / theirs[title][-1].rate)
    add(table, model, "**clickrank**", own)
    for title, epochs in theirs.items():
        add(table, model, title, epochs, np.median(ratios[title]))


def products(model, precision):
    return Epoch(**peer("torch", "products", model, precision).result, peak_gb=None)


def deep():
    """Each ratio is of equal precision. The libraries have only fp32."""
    with Table("deep", *HEADER) as table:
        for precision in ["fp32", "bf16"] if has_bf16() else ["fp32"]:
            for model in (*DEEP, *VARIANTS):
                peers = {"TorchRec": partial(stock, model, precision)}
                if model in DEEP:
                    peers["the matrix products alone"] = partial(products, model, precision)
                if model in DEEP and precision == "fp32":
                    peers |= {title: partial(library, n, model) for n, title in LIBRARIES.items()}
                mine = partial(
                    ours, model, *DEFAULTS, f"train.precision={precision}", rows=DEEP_ROWS
                )
                side_by_side(table, f"{model}, {precision}", mine, peers)


def precision():
    """What bf16 costs in AUC, with the default layers."""
    if not has_bf16():
        return print("Skipped: this CPU has no bf16.")
    header = ["model", "AUC in fp32", "lost to bf16", "by seed"]
    with Table("precision", *header) as table:
        for model in LIGHTEST_AND_HEAVIEST:
            low, full = (
                [
                    ours(model, *DEFAULTS, f"train.precision={precision}", f"train.seed={seed}")
                    for seed in range(SEEDS)
                ]
                for precision in ("bf16", "fp32")
            )
            lost = [b.auc - a.auc for a, b in zip(low, full, strict=True)]
            table.add(
                model,
                f"{np.mean([epoch.auc for epoch in full]):.4f}",
                f"{np.mean(lost):+.4f}",
                ", ".join(f"{value:+.4f}" for value in lost),
            )


def text_for(model, split):
    """In the peer's own format. xLearn gets the ids alone, since it would cross numbers too."""
    path = workload.WORK / f"{split}-{workload.ROWS}.{'vw' if model in ('lr', 'poly2') else model}"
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


def native(name, model):
    scores, saved = workload.WORK / "scores.txt", workload.WORK / "native.model"
    done = peer(name, "native", "epoch", name, model, text_for(model, "train"), saved)
    peer(name, "native", "score", name, model, text_for(model, "test"), saved, scores)
    speed = workload.ROWS / done.result["seconds"]
    auc = roc_auc_score(np.load(workload.encoded())["test_labels"], np.loadtxt(scores))
    return Epoch(speed, [speed], auc, done.peak_gb)


def shallow():
    with Table("shallow", *HEADER) as table:
        for model, name in {"lr": "vw", "poly2": "vw", "fm": "xlearn", "ffm": "xlearn"}.items():
            peers = {"Vowpal Wabbit" if name == "vw" else "xLearn": partial(native, name, model)}
            side_by_side(table, model, partial(ours, model), peers, rounds=3)
