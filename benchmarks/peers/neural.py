"""A neural peer on a real log, from its raw text: neural LEARNER FOLDER OPTIONS_AS_JSON SPLIT ...

It validates after each epoch. As FuxiCTR does by default, it cuts its rate to a tenth after an
epoch with no gain, and stops after two in a row. The option `stages` sets its epochs instead.
"""

import json
import math
import sys
import time

import numpy as np
import pandas as pd
import torch

from benchmarks.peers import common as c
from benchmarks.peers import learners

MOST_EPOCHS, PATIENCE, SCORING_BATCH = 40, 2, 8192
MIN_COUNT, FEW_VALUES = 2, 256


def encoded(log, frames, buckets):
    """Ids become table rows, and numbers standardized logarithms.

    With `buckets`, a number that has few values is an id as well.
    """
    inputs = log.inputs(frames)
    ids = [*log.ids, *log.lists]
    numbers = [name for name in inputs[0] if name not in ids]
    ids += [name for name in log.numbers if buckets and inputs[0][name].nunique() <= FEW_VALUES]
    columns, sizes = [{"label": rows["label"].astype("float32")} for rows in frames], {}
    for place, name in enumerate(ids):
        counts = inputs[0][name].value_counts()
        kept = counts.index[counts >= MIN_COUNT]
        sizes[f"id{place}"] = len(kept) + 1
        for own, rows in zip(columns, inputs, strict=True):
            own[f"id{place}"] = kept.get_indexer(rows[name]) + 1
    for place, name in enumerate(numbers):
        values = [rows[name].astype("float32") for rows in inputs]
        logs = [np.sign(value) * np.log1p(value.abs()) for value in values]
        mean, spread = (logs[0].mean(), logs[0].std() or 1) if name in log.numbers else (0, 1)
        for own, value in zip(columns, logs, strict=True):
            own[f"number{place}"] = ((value - mean) / spread).fillna(0).astype("float32")
    return list(map(pd.DataFrame, columns)), sizes, [f"number{i}" for i in range(len(numbers))]


def main(name, folder, options, *splits):
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # the penalty drives unused weights there, which is slow
    log, options = c.Log.load(folder), json.loads(options)
    batch, frames = options.pop("batch"), [log.read(split) for split in splits]
    patience = math.inf if "stages" in options else PATIENCE
    most_epochs = options.pop("stages", MOST_EPOCHS)
    (train, *held_out), sizes, numbers = encoded(log, frames, options.pop("buckets"))
    learner = getattr(learners, name)(learners.Recipe(**options), sizes, numbers)
    valid, *test = (learners.batches_of(rows, SCORING_BATCH) for rows in held_out)
    curve, best, test_auc, idle = [], 0, None, 0
    while len(curve) < most_epochs and idle < patience:
        shuffled = train.sample(frac=1, random_state=len(curve))
        learner.train(learners.batches_of(shuffled, batch))
        auc = log.auc(frames[1], learner.predict(valid))
        curve.append((time.time(), auc))
        if auc > best:
            best, idle = auc, 0
            test_auc = log.auc(frames[2], learner.predict(*test)) if test else None
        else:
            idle += 1
            for group in learner.optimizer.param_groups:
                group["lr"] /= 10
    c.report(valid=best, test=test_auc, curve=curve)


if __name__ == "__main__":
    main(*sys.argv[1:])
