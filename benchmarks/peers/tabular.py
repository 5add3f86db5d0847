"""LightGBM, CatBoost and scikit-learn's LR on a real log, from its raw text.

tabular LEARNER FOLDER OPTIONS_AS_JSON SPLIT ...

The boosters have native categories, and stop early by the validation rows. Each learner gives
a function that scores rows after each stage of its training, with the time at which that ended.
"""

import json
import os
import sys
import time
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pandas as pd

from benchmarks.peers import common as c

MOST_STAGES, TREES_A_STAGE, PATIENCE = 300, 10, 50


def staged(times, scores_of_trees):
    """Sums the trees' scores stage by stage, up to the best tree."""

    def stages(rows):
        total = 0
        for first in range(0, len(times), TREES_A_STAGE):
            end = min(first + TREES_A_STAGE, len(times))
            total = total + scores_of_trees(rows, first, end)
            yield times[end - 1], total

    return stages


def lightgbm(log, inputs, labels, stages=MOST_STAGES, **options):
    import lightgbm as lgb

    for name in (*log.ids, *log.lists):
        kind = pd.CategoricalDtype(inputs[0][name].unique())
        for rows in inputs:
            rows[name] = rows[name].where(rows[name].isin(kind.categories)).astype(kind)
    for rows in inputs:  # it refuses some characters in names
        rows.columns = [f"c{i}" for i in range(rows.shape[1])]
    train, times = lgb.Dataset(inputs[0], labels[0]), []
    model = lgb.train(
        {"objective": "binary", "metric": "auc", "verbose": -1, **options},
        train,
        stages * TREES_A_STAGE,
        [train.create_valid(inputs[1], labels[1])],
        callbacks=[lambda _: times.append(time.time()), lgb.early_stopping(PATIENCE)],
    )
    return staged(
        times[: model.best_iteration],
        lambda rows, first, end: model.predict(rows, first, end - first, raw_score=True),
    )


def catboost(log, inputs, labels, stages=MOST_STAGES, **options):
    from catboost import CatBoostClassifier, Pool

    ids, times = [*log.ids, *log.lists], []
    model = CatBoostClassifier(
        iterations=stages * TREES_A_STAGE,
        cat_features=ids,
        eval_metric="AUC",
        early_stopping_rounds=PATIENCE,
        thread_count=int(os.getenv("OMP_NUM_THREADS", "-1")),
        allow_writing_files=False,
        verbose=False,
        **options,
    )
    clock = SimpleNamespace(after_iteration=lambda _: times.append(time.time()) or True)
    model.fit(inputs[0], labels[0], eval_set=(inputs[1], labels[1]), callbacks=[clock])
    pools = {id(rows): Pool(rows, cat_features=ids) for rows in inputs[1:]}
    return staged(
        times[: model.tree_count_],
        lambda rows, first, end: model.predict(pools[id(rows)], "RawFormulaVal", first, end),
    )


def sklearn_lr(log, inputs, labels, **options):
    """One-hot ids, and numbers both as standardized logarithms and in quantile buckets."""
    from sklearn import preprocessing as p
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    logged = p.FunctionTransformer(lambda x: np.sign(x) * np.log1p(np.abs(x)))
    filled = SimpleImputer(add_indicator=True)
    columns = make_column_transformer(
        (p.OneHotEncoder(handle_unknown="ignore"), log.ids),
        (make_pipeline(logged, filled, p.StandardScaler()), log.numbers),
        (make_pipeline(SimpleImputer(), p.KBinsDiscretizer(32)), log.numbers),
        ("drop", list(log.lists)),
        remainder="passthrough",
        sparse_threshold=1,
    )
    model = make_pipeline(columns, LogisticRegression(max_iter=1000, **options))
    model.fit(inputs[0], labels[0])
    ended = time.time()
    return lambda rows: [(ended, model.decision_function(rows))]


def main(name, folder, options, *splits):
    log = c.Log.load(folder)
    frames = [log.read(split) for split in splits]
    inputs, labels = log.inputs(frames), [rows["label"] for rows in frames]
    stages = globals()[name](log, inputs, labels, **json.loads(options))
    curve = [(at, log.auc(frames[1], scores)) for at, scores in stages(inputs[1])]
    best = max(range(len(curve)), key=lambda stage: curve[stage][1])
    test = None
    if "test" in splits:
        _, scores = next(islice(stages(inputs[2]), best, None))
        test = log.auc(frames[2], scores)
    c.report(valid=curve[best][1], test=test, curve=curve)


if __name__ == "__main__":
    main(*sys.argv[1:])
