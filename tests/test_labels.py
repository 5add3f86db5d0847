"""Several labels in one model, from the config to the server."""

import re

import numpy as np
import polars as pl
import pytest
from sklearn import metrics as sk

import clickrank
from clickrank.jobs import compare, explain, inspect, predict
from clickrank.jobs.train import train
from clickrank.models.links import sigmoid
from clickrank.pipeline.daily.loop import run_days
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.training.export import export
from tests.support.bundles import serving
from tests.support.data import job_of
from tests.support.labels import (
    GROUPS,
    LABELS,
    NAMES,
    expected,
    expected_by_user,
    labelled_log,
    within_requests,
)
from tests.support.logs import configured, small
from tests.support.runs import assert_same_tensors, metrics_of, scored_rows

WEIGHTS = {"clicked": 1, "bought": 20}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    labelled_log(6000).write_csv(folder / "log.csv")
    labelled_log(900, seed=1).write_csv(folder / "test.csv")
    return folder


def several(logs, output, **changes):
    settings = {"data__labels": LABELS, "data__test": str(logs / "test.csv"), "evaluation": GROUPS}
    settings |= {"data__weight": "weight", "train__epochs": 2, "train__learning_rate": 0.005}
    return small(logs / "log.csv", output, **settings | changes)


@pytest.fixture(scope="module")
def trained(logs):
    train(config := several(logs, logs / "out", model__sharing="ple"))
    clickrank.export(config.model_dump(), logs / "bundle", {"serving.weights": WEIGHTS})
    return clickrank.load(logs / "bundle")


def truth(name):
    """The test rows that have the label."""
    rows = labelled_log(900, seed=1).with_columns(pl.col("bought").fill_null(0))
    request = pl.format("{} {}", "request", "country")
    return rows.with_columns(y=name, w="weight", request=request)


@pytest.mark.parametrize("count", [1, 3])
def test_each_labels_metrics_equal_scikit_learns(count, logs, trained, ranks, tmp_path):
    output = logs / "out"
    if count > 1:
        ranks(count).train(several(logs, output := tmp_path, model__sharing="ple"))
        assert_same_tensors(logs / "out", output, 2e-3)
    found = metrics_of(output)["test"]
    assert list(found["labels"]) == NAMES and found["auc"] == found["labels"]["clicked"]["auc"]
    for name, link in trained.bundle.layout.links.items():
        p = link.predictions(scored_rows(output, label=name)[0])
        rows = truth(name).with_columns(p=p).drop_nulls("y")
        y, p, w = (rows[column].to_numpy() for column in "ypw")
        wanted = within_requests(rows, 2, link.kind == "binary")
        own = found["labels"][name]
        if name == "mood":  # a gain cannot be negative
            assert [own.pop(key) for key in wanted] == [None, None]
            wanted = {}
        if link.kind == "binary":
            wanted |= expected(rows) | expected_by_user(rows)
        else:
            wanted |= {"rows": len(y), "mean": np.average(y, weights=w)}
            wanted["rmse"] = sk.root_mean_squared_error(y, p, sample_weight=w)
            wanted["mae"] = sk.mean_absolute_error(y, p, sample_weight=w)
            wanted["r2"] = sk.r2_score(y, p, sample_weight=w)
            wanted["predicted_over_observed"] = (p @ w) / (y @ w)
        assert len(own.pop("slices")["country"]) == 3
        assert own == pytest.approx(wanted, rel=1e-5, abs=1e-6)
        assert own.get("auc", 1) > 0.65 and own.get("r2", 1) > 0.03


@pytest.mark.parametrize(
    ("name", "sharing", "placement"),
    [
        ("deepfm", "mmoe", "row_wise"),
        ("dcn", "shared", "column_wise"),
        ("dcn_v2", "ple", "replicated"),
    ],
)
def test_a_run_resumed_on_three_ranks_with_fused_kernels_is_the_plain_one(
    name, sharing, placement, logs, ranks, tmp_path
):
    settings = {"model__name": name, "model__sharing": sharing, "model__levels": 2}
    settings |= {"train__decay": "none", "train__learning_rate": 0.001, "data__position": "weight"}
    settings |= {"train__monitor": "labels.bought.ndcg@3", "data__keep_negatives": 0.5}
    whole = train(several(logs, tmp_path / "whole", **settings))
    train(several(logs, tmp_path / "resumed", train__epochs=1, **settings))
    settings |= {"train__kernels": "fused", "sharding__tables": {"*": placement}}
    resumed = ranks(3).train(several(logs, tmp_path / "resumed", **settings))
    assert_same_tensors(tmp_path / "whole", tmp_path / "resumed", 2e-3)
    assert resumed["train"]["best_step"] == whole["train"]["best_step"]
    assert resumed["test"]["loss"] == pytest.approx(whole["test"]["loss"], abs=1e-4)


def test_the_bundle_gives_every_label_as_it_was_evaluated(logs, trained, tmp_path):
    found = trained.predict_labels(labelled_log(900, seed=1).drop(NAMES))
    for name, link in trained.bundle.layout.links.items():
        evaluated = link.predictions(scored_rows(logs / "out", label=name)[0])
        np.testing.assert_allclose(found[name], evaluated, rtol=1e-4)
    assert (found["bought"] <= found["clicked"]).all() and (found["watched"] > 0).all()
    for to in [tmp_path / "scores.csv"] * 2:  # the second time, it knows the file for its own
        predict.main(str(logs / "bundle"), str(logs / "test.csv"), str(to), ["item"], 0, [])
    written = pl.read_csv(to)
    assert written.columns == ["item", "probability", *(f"predicted_{name}" for name in NAMES)]
    np.testing.assert_allclose(written[:, 1:], np.transpose([found["clicked"], *found.values()]))


def test_int8_tables_keep_each_labels_linear_weight(logs, trained, tmp_path):
    export(str(logs / "out"), str(tmp_path), "int8")
    rows = labelled_log(50)
    for name, values in clickrank.load(tmp_path).predict_labels(rows).items():
        np.testing.assert_allclose(values, trained.predict_labels(rows)[name], rtol=0.03)


def test_rank_sorts_by_the_requests_weights_or_else_the_bundles(logs, trained, tmp_path):
    context = dict.fromkeys(trained.columns) | {"user": "u1"}
    request = {"context": context, "candidates": [{"item": item} for item in range(20)]}
    rows = [request["context"] | candidate for candidate in request["candidates"]]
    with serving(logs / "bundle", tmp_path / "log") as client:
        found = client.post("/predict", json={"rows": rows}).json()
        assert found["probabilities"] == found["predicted_clicked"]
        orders = set()
        for weights in (None, {"clicked": 1}, {"watched": 0.001, "mood": -2}):
            ranking = client.post("/rank", json=request | {"weights": weights}).json()["ranking"]
            scores = sum(
                w * np.array(found[f"predicted_{n}"]) for n, w in (weights or WEIGHTS).items()
            )
            orders.add(order := tuple(np.argsort(-scores)))
            assert tuple(entry["index"] for entry in ranking) == order
            assert ranking[0]["score"] == pytest.approx(scores.max())
            assert ranking[0]["predicted_mood"] == pytest.approx(found["predicted_mood"][order[0]])
            assert tuple(i for i, _ in trained.rank(**request, weights=weights)) == order
        assert len(orders) == 3 and client.get("/ready").json()["labels"] == NAMES
        for weights, words in (
            ({"bougt": 1}, "Did you mean 'bought'"),
            ({"mood": 1e300}, "within"),
        ):
            refused = client.post("/rank", json=request | {"weights": weights})
            assert refused.status_code == 422 and words in refused.text


def test_explain_inspect_compare_and_the_report_show_each_label(logs, trained, tmp_path, capsys):
    explain.main(str(logs / "bundle"), str(logs / "log.csv"), 3, 3000, [])
    leaders = dict(re.findall(r"For (\w+), .*\n.*\n(\w+)", capsys.readouterr().out))
    assert list(leaders) == NAMES and leaders["shared"] == leaders["mood"] == "item"
    explain.main(str(logs / "bundle"), str(logs / "log.csv"), 3, 3000, [], "watched")
    assert re.findall(r"For (\w+)|(rmse) rises", capsys.readouterr().out) == [
        ("watched", ""),
        ("", "rmse"),
    ]
    inspect.main(str(logs / "out"), None, [])
    assert "mean watched" in capsys.readouterr().out
    alone = {"data__labels": [LABELS[-1]], "data__label": None, "model__name": "lr"}
    train(several(logs, tmp_path, features={"sparse": ["user"]}, **alone))
    compare.main([str(tmp_path), str(logs / "out")], None, None, 0.95)
    assert f"{logs / 'out'} is better in rmse" in capsys.readouterr().out
    page = (logs / "out/report.html").read_text()
    assert all(f"<h2>{name}</h2>" in page for name in NAMES) and "NDCG@2" in page and "RMSE" in page


@pytest.mark.parametrize("keep", [1, 0.2])
def test_every_label_stays_true_under_downsampling_and_with_unknown_conversions(keep, tmp_path):
    log = labelled_log(120_000, bias=-2.5)
    unknown = pl.int_range(len(log)) % 5 < 2
    log.with_columns(bought=pl.when(~unknown).then("bought")).write_parquet(
        tmp_path / "log.parquet"
    )
    data = {"train": tmp_path / "log.parquet", "labels": LABELS, "keep_negatives": keep}
    settings = {"data": data, "features": {"sparse": ["user", "item"]}, "train": {"epochs": 3}}
    found = train(configured(settings, tmp_path / "out", evaluation__calibrate=False))
    assert found["train"]["kept_rows"] <= (0.2 + 2 * keep) * found["train"]["rows"]
    export(str(tmp_path / "out"), str(tmp_path / "bundle"))
    predicted = clickrank.load(tmp_path / "bundle").predict_labels(log)
    for name in NAMES:
        observed = log[name].fill_null(0) if name == "bought" else log[name]
        assert predicted[name].mean() == pytest.approx(observed.mean(), rel=0.06), name
        assert found["test"]["labels"][name]["predicted_over_observed"] == pytest.approx(
            1, abs=0.12
        )


def test_a_missing_label_leaves_the_row_out_of_that_loss_alone(logs, tmp_path):
    rows = labelled_log(3000)
    missing = pl.col("shared").is_null()
    rows.write_csv(tmp_path / "missing.csv")
    # An aggregated row of no impressions has no weight, which is another way to say the same.
    rows.with_columns(shared=pl.col("shared").fill_null(0), n=1 - missing).write_csv(
        tmp_path / "none.csv"
    )
    for name, second in (("missing", "shared"), ("none", {"name": "shared", "out_of": "n"})):
        found = train(
            small(tmp_path / f"{name}.csv", tmp_path / name, data__labels=["clicked", second])
        )
        assert found["test"]["rows"] == 299
    assert_same_tensors(tmp_path / "missing", tmp_path / "none", 1e-5)
    assert 170 < metrics_of(tmp_path / "missing")["test"]["labels"]["shared"]["rows"] < 230


@pytest.fixture(scope="module")
def impressions(tmp_path_factory):
    """A log of 60,000 impressions in 500 distinct rows, both expanded and aggregated."""
    folder, draw = tmp_path_factory.mktemp("aggregated"), np.random.default_rng(0)
    effects = draw.normal(0, 0.6, (2, 25))
    for name in ("log", "valid"):
        ad, site = ((25 * draw.random(60_000) ** 2).astype(int) for _ in range(2))
        p = sigmoid(effects[0, ad] + effects[1, site] - 1.5 - np.log1p(ad % 4) / 2)
        rows = pl.DataFrame({"ad": ad, "site": site, "price": ad % 4, "y": draw.random(60_000) < p})
        rows = rows.with_columns(request=pl.col("site"))
        rows.write_csv(folder / f"{name}.csv")
        together = rows.group_by(pl.exclude("y"), maintain_order=True).agg(pl.sum("y"), n=pl.len())
        together.write_csv(folder / f"{name}-aggregated.csv")
    return folder, together


@pytest.mark.parametrize("name", ["lr", "fm", "dcn_v2"])
def test_an_aggregated_log_gives_the_model_of_its_expanded_rows(name, impressions, tmp_path):
    (folder, rows), found = impressions, {}
    for ending, label in (("", "y"), ("-aggregated", {"name": "y", "out_of": "n"})):
        data = {"train": folder / f"log{ending}.csv", "valid": folder / f"valid{ending}.csv"}
        settings = {"data": data | {"labels": [label]}, "evaluation": {"request": "request"}}
        settings["features"] = {"sparse": ["ad", "site"], "dense": ["price"]}
        config = configured(
            settings, tmp_path / f"run{ending}", model__name=name, train__patience=0
        )
        found[ending] = (
            train(config)["valid"],
            job_of(config).fitted,
            scored_rows(config.output, "valid"),
        )
    (plain, fit, scores), (aggregated, aggregated_fit, aggregated_scores) = found.values()
    assert fit.tables == aggregated_fit.tables
    assert fit.fields.scalings[0].std == pytest.approx(aggregated_fit.fields.scalings[0].std)
    for metric in ("auc", "logloss", "request_auc", "click_rate"):
        assert aggregated[metric] == pytest.approx(plain[metric], abs=0.002)
    expanded = pl.read_csv(folder / "valid.csv").with_columns(p=sigmoid(scores[0]))
    both = expanded.join(rows.with_columns(q=sigmoid(aggregated_scores[0])), on=["ad", "site"])
    assert (both["p"] - both["q"]).abs().mean() < (0.002 if name == "lr" else 0.015)
    own = both.with_columns(p="q", w=1)
    assert aggregated["pr_auc"] == pytest.approx(expected(own)["pr_auc"], abs=1e-6)
    assert aggregated["logloss"] == pytest.approx(expected(own)["logloss"], abs=1e-6)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model__name": "fm"}, "fm takes one label; for several use deepfm, dcn, dcn_v2"),
        ({"data__labels": ["clicked", "clicked"]}, "named twice"),
        ({"data__labels": ["shared", "clicked"]}, "must be the first of labels"),
        ({"data__label": None, "data__labels": None}, "data.label is required"),
        ({"data__labels__1__given": "mood"}, "must be a binary label before it"),
        ({"data__labels": ["clicked", "price"]}, "'price' is a label"),
        ({"data__labels": ["clicked", "mood"]}, "line 2: mood: .* is not a binary label"),
        ({"data__labels__4__name": "country"}, "line 2: country: .* is not a number"),
        ({"data__labels__2": {"name": "weight", "out_of": "clicked"}}, "is not from 0 to clicked"),
        ({"data__labels": ["clicked", "no"], "data__derive": {"no": "1 = 0"}}, "'no' is 0 in all"),
        ({"data__labels": ["shared"], "data__label": None}, "'' is not a binary label"),
        ({"data__position": "price"}, "'price' is data.position"),
        ({"serving__weights": {"buy": 1}}, "'buy' is no label"),
        ({"train__monitor": "labels.mood.auc"}, "a number label has no auc"),
        ({"train__monitor": "ndgc@5"}, "Did you mean 'ndcg@10'"),
        ({"train__monitor": "mrr", "evaluation": {}}, "mrr needs evaluation.request"),
    ],
)
def test_mistakes_are_named(changes, words, logs, tmp_path):
    with pytest.raises(UserError, match=words):
        job_of(several(logs, tmp_path, **changes))


def test_a_label_without_its_condition_counts_as_zero_and_is_said(logs, tmp_path, capsys):
    labels = ["clicked", {"name": "shared", "given": "clicked"}]
    job = job_of(several(logs, tmp_path, data__labels=labels, data__split={"valid": 0}))
    impossible = labelled_log(6000).filter(clicked=0, shared=1)
    assert f"{len(impossible)} training rows have shared without clicked" in capsys.readouterr().err
    assert job.splits.train.totals[1].mean < job.splits.train.totals[0].mean / 2


def test_the_daily_loop_publishes_several_labels_and_rejects_a_day_that_breaks_one(tmp_path):
    days = [labelled_log(3000, seed=day, start=1_700_000_000 + 86_400 * day) for day in range(6)]
    days[2] = days[2].with_columns(pl.col("watched") / 1000)
    days[3] = days[3].with_columns(shared=pl.col("shared").shuffle(0))
    days[4:] = days[4].with_columns(watched=0), days[5].with_columns(shared=None)
    for day, rows in enumerate(days):
        (folder := tmp_path / f"logs/day={day}").mkdir(parents=True)
        rows.write_csv(folder / "part.csv")
        (folder / "_SUCCESS").touch()
    settings = {"data__labels": LABELS, "data__time": "time", "data__position": "weight"}
    settings |= {"evaluation": GROUPS, "serving__weights": WEIGHTS, "train__epochs": 6}
    config = small(tmp_path / "logs", tmp_path / "out", **settings)
    reasons = [" ".join(verdict.reasons) for verdict in run_days(config, [])]
    assert reasons[:2] == ["", ""] and "its mean of watched is" in reasons[2]
    assert "worse than a constant for shared" in reasons[3]
    assert "mean of watched is 0," in reasons[4] and "mean of shared is missing" in reasons[5]
    assert clickrank.load(tmp_path / "out/current").bundle.weights == WEIGHTS
