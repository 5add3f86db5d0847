"""A synthetic log with a label of every kind, and each metric by scikit-learn or plain loops."""

from itertools import permutations

import numpy as np
import polars as pl
from sklearn import metrics as sk

from clickrank.models.links import sigmoid
from tests.support.logs import make_log

LABELS = [
    "clicked",
    {"name": "bought", "given": "clicked"},
    {"name": "shared", "weight": 0.5},
    {"name": "watched", "kind": "number", "given": "clicked"},
    {"name": "mood", "kind": "number"},
]
NAMES = ["clicked", "bought", "shared", "watched", "mood"]
GROUPS = {"user": "user", "request": ["request", "country"], "slices": ["country"], "cutoffs": [2]}


def labelled_log(rows, seed=0, **options):
    """`bought` is missing where there was no click, and `shared` in a third of the rows."""
    log, draw = make_log(rows, seed=seed, **options), np.random.default_rng([seed, 1])
    buys, shares, minutes = np.random.default_rng(3).normal(size=(3, 40))[:, log["item"]]
    clicked, unknown = log["clicked"].to_numpy(), draw.random(rows) < 1 / 3
    return log.with_columns(
        bought=np.where(clicked, draw.random(rows) < sigmoid(1.5 * buys), np.nan),
        shared=np.where(unknown, np.nan, draw.random(rows) < sigmoid(1.5 * shares - 1)),
        watched=clicked * draw.exponential(20_000 * np.exp(0.7 * minutes)).round(),
        mood=(shares - buys - 3 + draw.normal(size=rows)).round(2),
    ).with_columns(pl.col("bought", "shared").fill_nan(None).cast(pl.Int64))


def reciprocal_rank(labels, scores):
    """The mean over every order that the best click and the rows tied with it could come in."""
    best = scores[labels == 1].max()
    tied, above = labels[scores == best].tolist(), (scores > best).sum()
    orders = set(permutations(tied)) if len(set(tied)) > 1 else [tied]
    return np.mean([1 / (above + order.index(1) + 1) for order in orders])


def within_requests(frame, cutoff, binary=True):
    """The frame has `request`, `y`, `p` and a whole `w`, which repeats a row."""
    repeated = frame[np.repeat(np.arange(len(frame)), frame["w"].cast(int))]
    groups = [(g["y"].to_numpy(), g["p"].to_numpy()) for g in repeated.partition_by("request")]
    gainful = [(y, p) for y, p in groups if y.sum() > 0 and y.min() >= 0]

    def mean(values):
        return np.mean(values) if values else None

    found = {
        name: mean([sk.ndcg_score([y], [p], k=k) if len(y) > 1 else 1 for y, p in gainful])
        for name, k in (("ndcg", None), (f"ndcg@{cutoff}", cutoff))
    }
    if binary:
        found["request_auc"] = mean([sk.roc_auc_score(y, p) for y, p in gainful if not y.all()])
        found["mrr"] = mean([reciprocal_rank(y, p) for y, p in gainful])
    return found


def expected(frame):
    y, p, w = (frame[name].to_numpy() for name in ("y", "p", "w"))
    rate, loss = np.average(y, weights=w), sk.log_loss(y, p, sample_weight=w)
    ties = (
        frame.group_by("p")
        .agg(pl.sum("w"), gap=(pl.col("w") * (pl.col("p") - pl.col("y"))).sum())
        .sort("p")
    )
    tenth = pl.Series((ties["w"].cum_sum() - ties["w"] / 2).to_numpy() * 10 // w.sum())
    return {
        "rows": len(y),
        "auc": sk.roc_auc_score(y, p, sample_weight=w),
        "pr_auc": sk.average_precision_score(y, p, sample_weight=w),
        "logloss": loss,
        "normalized_entropy": loss / sk.log_loss(y, np.full(len(y), rate), sample_weight=w),
        "predicted_over_observed": (p * w).sum() / (y * w).sum(),
        "calibration_error": ties.group_by(tenth).agg(pl.sum("gap"))["gap"].abs().sum() / w.sum(),
        "click_rate": rate,
    }


def expected_by_user(frame):
    users = [g for g in frame.partition_by("user") if g["y"].n_unique() == 2]
    aucs = [sk.roc_auc_score(g["y"], g["p"], sample_weight=g["w"]) for g in users]
    return {"group_auc": np.average(aucs, weights=[g["w"].sum() for g in users])}
