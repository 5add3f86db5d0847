"""Each metric against scikit-learn, or a plain formula."""

from functools import reduce
from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression

from clickrank.jobs.train import train
from clickrank.models.links import Link, sigmoid
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.evaluation import groups
from clickrank.pipeline.evaluation.breakdown import break_down
from clickrank.pipeline.evaluation.calibration import Calibration, fit_calibration
from clickrank.pipeline.evaluation.metrics import ScoreHistogram
from clickrank.pipeline.evaluation.totals import BinaryTotals, NumberTotals, ScoredRows
from tests.support.labels import expected, expected_by_user, within_requests
from tests.support.logs import configured, make_log, small
from tests.support.runs import scored_rows


def histogram_of(logits, labels, weights=None, shares=1, **options):
    weights = np.ones(len(labels)) if weights is None else weights
    histograms = [ScoreHistogram(**options) for _ in range(shares)]
    for index, at in enumerate(np.array_split(np.arange(len(labels)), 7)):
        histograms[index % shares].add(logits[at], labels[at], weights[at])
    return reduce(ScoreHistogram.merge, histograms)


def expected_in_groups(frame):
    return expected_by_user(frame) | within_requests(frame, 10)


@given(st.integers(0, 2**32), st.integers(20, 300), st.integers(0, 6), st.integers(1, 3))
def test_weighted_metrics_with_ties_over_any_number_of_shares(seed, rows, decimals, shares):
    draw = np.random.default_rng(seed)
    logits = draw.normal(size=rows).round(decimals).astype(np.float32)
    labels = np.append([0, 1], draw.random(rows - 2) < sigmoid(logits[2:]))
    weights = draw.random(rows) + 0.1
    frame = pl.DataFrame({"y": labels, "p": sigmoid(logits), "w": weights})
    assert histogram_of(logits, labels, weights, shares).metrics() == pytest.approx(
        expected(frame), abs=1e-7
    )


@pytest.mark.parametrize("spread", [1.0, 1e-3])
def test_auc_stays_within_1e5_when_bins_run_out_on_rare_clicks(spread):
    draw = np.random.default_rng(0)
    signal = draw.normal(size=3_000_000)
    labels, logits = (
        draw.random(len(signal)) < sigmoid(signal - 7.4),
        (spread * signal - 7).astype(np.float32),
    )
    histogram = histogram_of(logits, labels.astype(np.int8), shares=3)
    assert len(histogram.bins.keys) <= 2**20
    assert histogram.auc() == pytest.approx(sk.roc_auc_score(labels, logits), abs=1e-5)


def test_one_class_gives_null_and_the_reason():
    found = histogram_of(np.zeros(9, np.float32), np.zeros(9)).metrics()
    assert (found["auc"], found["undefined_because"]) == (None, "no clicks")
    assert found["logloss"] == pytest.approx(np.log(2))


def test_a_row_of_weight_two_is_that_row_twice_even_when_groups_spill():
    draw = np.random.default_rng(0)
    columns = {
        "logit": draw.normal(size=400).round(1).astype(np.float32),
        "label": draw.integers(2, size=400, dtype=np.int8),
        "user": draw.integers(30, size=400),
        "request": draw.integers(90, size=400),
    }
    weights = draw.integers(3, size=400)
    twice = pa.table(
        {name: np.repeat(values, weights) for name, values in columns.items()}
        | {"weight": np.ones(weights.sum(), np.float32)}
    )
    once = pa.table(columns | {"weight": weights.astype(np.float32)})
    found, ranked = [], list(map(Metric, ["group_auc", "request_auc", "ndcg", "ndcg@3", "mrr"]))

    def scored_in(table):
        return ScoredRows(
            *(table[name].to_numpy() for name in ("logit", "logit", "label", "weight"))
        )

    for table, in_memory in ((once, 50), (twice, 10**6)):
        with patch.object(groups, "ROWS_IN_MEMORY", in_memory):
            found.append(
                break_down([table], len(table), scored_in, Link(), {}, ranked).metrics | {"rows": 0}
            )
    assert found[0] == pytest.approx(found[1]) and {"ndcg", "group_auc"} < set(found[0])


@pytest.mark.parametrize("count", [1, 3])
def test_a_run_reports_every_metric_overall_and_by_slice(count, log, ranks, tmp_path):
    held = make_log(700, seed=1)
    held.write_csv(tmp_path / "test.csv")
    evaluation = {"slices": ["country"], "user": "user", "request": "request"}
    config = small(
        log,
        tmp_path / "out",
        data__test=str(tmp_path / "test.csv"),
        data__weight="weight",
        evaluation=evaluation,
    )
    found = (train if count == 1 else ranks(count).train)(config)["test"]
    frame = held.with_columns(y="clicked", w="weight", p=sigmoid(scored_rows(config.output)[0]))
    by_label = found.pop("labels")
    assert by_label == {"clicked": found}
    slices = found.pop("slices")["country"]
    assert found == pytest.approx(expected(frame) | expected_in_groups(frame), abs=1e-5)
    assert len(slices) == 3
    for (country,), part in frame.group_by("country"):
        assert slices[country] == pytest.approx(expected(part) | expected_in_groups(part), abs=1e-5)


def totals_of(logits, labels, totals=None):
    totals = totals or BinaryTotals()
    totals.add(ScoredRows(logits, logits, labels, np.ones(len(labels))))
    return totals


@pytest.mark.parametrize("function", ["log", "identity"])
def test_a_numbers_calibration_makes_its_mean_true_where_it_clearly_is_not(function):
    draw, link = np.random.default_rng(0), Link(function=function, mean=50, deviation=10)
    logits = draw.normal(0, 0.5, 5000).astype(np.float32)
    values = link.predictions(logits) + draw.normal(0, 10, 5000)
    assert fit_calibration(totals_of(logits, values, NumberTotals(link))) == Calibration()
    found = fit_calibration(totals_of(logits, values + 5, NumberTotals(link)))
    assert link.predictions(found(logits)).mean() == pytest.approx(values.mean() + 5)


def test_calibration_is_platts_and_is_kept_only_where_it_helps():
    draw = np.random.default_rng(0)
    logits = draw.normal(-1, 1, 50_000).astype(np.float32)
    assert (
        fit_calibration(totals_of(logits, 1.0 * (draw.random(50_000) < sigmoid(logits))))
        == Calibration()
    )
    labels = 1.0 * (draw.random(50_000) < sigmoid(0.6 * logits - 0.5))
    found, platt = (
        fit_calibration(totals_of(logits, labels)),
        LogisticRegression(C=1e9, tol=1e-9).fit(logits[:, None].astype(float), labels),
    )
    assert (found.slope, found.intercept) == pytest.approx(
        (platt.coef_[0, 0], platt.intercept_[0]), abs=1e-4
    )


@pytest.mark.parametrize("calibrate", [False, True])
def test_downsampling_leaves_probabilities_true_to_the_whole_log(calibrate, tmp_path):
    draw = np.random.default_rng(0)
    ids = draw.integers(100, size=(2, 1_000_000))
    chance, truth = draw.random(1_000_000), sigmoid(-5 + draw.normal(0, 0.6, 100)[ids].sum(axis=0))
    clicked = chance < truth
    pl.DataFrame({"y": clicked, "a": ids[0], "b": ids[1]}).write_parquet(tmp_path / "log.parquet")
    data = {
        "train": tmp_path / "log.parquet",
        "label": "y",
        "keep_negatives": 0.1,
        "split": {"valid": 0.3, "test": 0.4},
    }
    settings = {
        "data": data,
        "features": {"sparse": ["a", "b"]},
        "evaluation": {"calibrate": calibrate},
    }
    found = train(configured(settings, tmp_path / "out"))
    assert 0.007 < found["test"]["click_rate"] < 0.013
    assert found["train"]["kept_rows"] < 0.12 * found["train"]["rows"]
    # By chance, the test rows have 4% fewer clicks than the true rate gives, so it is compared.
    predicted = found["test"]["predicted_over_observed"] * found["test"]["click_rate"]
    assert 0.95 < predicted / truth.mean() < 1.05
