"""DeepCTR-Torch, torch-rechub and FuxiCTR, each through its own training loop.

libraries LIBRARY MODEL steps ENCODED.npz
libraries deepctr deepfm score ENCODED.npz
libraries fuxictr - prepare TRAIN.tsv
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.peers import common as c
from benchmarks.peers import learners


def deepctr_model(name, sizes):
    with patch("threading.Thread.start"):  # importing it would ask PyPI for its latest version
        from deepctr_torch import models
        from deepctr_torch.inputs import DenseFeat, SparseFeat

    columns = [SparseFeat(n, int(size), c.DIM) for n, size in zip(c.IDS, sizes, strict=True)]
    columns += [DenseFeat(n, 1) for n in c.NUMBERS]
    crossed = {"cross_num": c.CROSS_LAYERS}
    kind, options = {
        "deepfm": (models.DeepFM, {}),
        "dcn": (models.DCN, crossed),
        "dcn_v2": (models.DCN, crossed | {"cross_parameterization": "matrix"}),
        "mixture": (models.DCNMix, crossed | {"low_rank": c.RANK, "num_experts": c.EXPERTS}),
    }[name]
    model = kind(columns, columns, dnn_hidden_units=c.MLP, **options)
    model.compile("adam", "binary_crossentropy")
    return model


def inputs_of(frame):
    return {name: frame[name] for name in c.IDS + c.NUMBERS}


def deepctr(name, train, test, sizes):
    """Gives a function that trains for an epoch, and one that scores the test rows."""
    model = deepctr_model(name, sizes)
    return (
        lambda: model.fit(inputs_of(train), train[["label"]].values, c.BATCH, verbose=0),
        lambda: model.predict(inputs_of(test), c.BATCH).ravel(),
    )


def other(library, name, train, test, sizes):
    sizes = dict(zip(c.IDS, sizes.tolist(), strict=True))
    learner = getattr(learners, library)(learners.Recipe(name), sizes, c.NUMBERS)
    train, test = (learners.batches_of(rows, c.BATCH) for rows in (train, test))
    return lambda: learner.train(train), lambda: learner.predict(test)


def fuxictr_prepare(path):
    from fuxictr.preprocess import FeatureProcessor, build_dataset

    columns = [
        {"name": c.NUMBERS, "active": True, "dtype": "float", "type": "numeric", "fill_na": 0}
    ]
    columns += [
        {"name": c.IDS, "active": True, "dtype": "str", "type": "categorical", "fill_na": ""}
    ]
    processor = FeatureProcessor(columns, {"name": "label", "dtype": "float"}, "log", ".")
    build_dataset(processor, path, data_format="csv", min_categr_count=c.MIN_COUNT, sep="\t")


def from_arrays(path):
    arrays = np.load(path)
    frames = [
        pd.DataFrame(
            {"label": arrays[f"{split}_labels"]}
            | dict(zip(c.NUMBERS, arrays[f"{split}_numbers"].T, strict=True))
            | dict(zip(c.IDS, arrays[f"{split}_ids"].T, strict=True))
        )
        for split in ("train", "test")
    ]
    return *frames, arrays["sizes"]


def score(path):
    train, _, sizes = from_arrays(path)
    model, rows, times = deepctr_model("deepfm", sizes).eval(), 1_000_000, []
    started = time.perf_counter()
    model.predict(inputs_of(train[:rows]), c.BATCH)
    rate = rows / (time.perf_counter() - started)
    candidates = torch.tensor(train[:500][list(model.feature_index)].values).float()
    for _ in range(300):
        started = time.perf_counter()
        with torch.no_grad():
            model(candidates)
        times.append(time.perf_counter() - started)
    c.report(rate=rate, times=times[20:])


def main(library, name, mode, *arguments):
    if mode in ("score", "prepare"):
        return {"score": score, "prepare": fuxictr_prepare}[mode](*arguments)
    train, test, sizes = from_arrays(*arguments)
    build = deepctr if library == "deepctr" else partial(other, library)
    (fit, predict), clock = build(name, train, test, sizes), c.Clock(len(train))
    register_optimizer_step_post_hook(clock)
    with suppress(c.Done):
        fit()
    clock.report(roc_auc_score(test["label"], predict()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(*sys.argv[1:])
