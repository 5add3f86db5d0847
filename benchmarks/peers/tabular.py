"""LightGBM, CatBoost and scikit-learn's LR on a real log: tabular NAME FOLDER OPTIONS_AS_JSON

The boosters have native categories, and stop early by the validation rows.
"""

import json
import sys

import numpy as np
import pandas as pd

from benchmarks.peers import common as c

SPLITS = ("train", "valid", "test")
MOST_TREES, PATIENCE = 3000, 50


def with_list_items(log, frames):
    """A column of zeros and ones for each item of each list. The whole list stays as a category."""
    for name, separator in log.lists.items():
        items = [rows[name].str.get_dummies(separator).add_prefix(f"{name} ") for rows in frames]
        items = [own.reindex(columns=items[0].columns, fill_value=0) for own in items]
        frames = [pd.concat(pair, axis=1) for pair in zip(frames, items, strict=True)]
    return [rows.drop(columns=["label", *filter(None, [log.request])]) for rows in frames]


def lightgbm(log, inputs, labels, **options):
    import lightgbm as lgb

    for name in (*log.ids, *log.lists):
        kind = pd.CategoricalDtype(inputs[0][name].unique())
        for rows in inputs:
            rows[name] = rows[name].where(rows[name].isin(kind.categories)).astype(kind)
    inputs = [rows.set_axis([f"c{i}" for i in range(rows.shape[1])], axis=1) for rows in inputs]
    train = lgb.Dataset(inputs[0], labels[0])
    model = lgb.train(
        {"objective": "binary", "metric": "auc", "verbose": -1, **options},
        train,
        MOST_TREES,
        [train.create_valid(inputs[1], labels[1])],
        callbacks=[lgb.early_stopping(PATIENCE, verbose=False)],
    )
    return [model.predict(rows) for rows in inputs[1:]]


def catboost(log, inputs, labels, **options):
    from catboost import CatBoostClassifier

    model = CatBoostClassifier(
        cat_features=[*log.ids, *log.lists],
        eval_metric="AUC",
        early_stopping_rounds=PATIENCE,
        allow_writing_files=False,
        verbose=False,
        **options,
    )
    model.fit(inputs[0], labels[0], eval_set=(inputs[1], labels[1]))
    return [model.predict_proba(rows)[:, 1] for rows in inputs[1:]]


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
    return [model.decision_function(rows) for rows in inputs[1:]]


def main(name, folder, options="{}"):
    log = c.Log.load(folder)
    frames = [log.read(split) for split in SPLITS]
    labels = [rows["label"] for rows in frames]
    scores = globals()[name](log, with_list_items(log, frames), labels, **json.loads(options))
    c.report(valid=log.auc(frames[1], scores[0]), test=log.auc(frames[2], scores[1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
