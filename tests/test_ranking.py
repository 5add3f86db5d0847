"""Ranking metrics decide; position is learnt apart; and a bad or suspect result is said plainly."""

import json
import re
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickrank
from clickrank.jobs import compare
from clickrank.jobs import train as run
from clickrank.jobs.train import train
from clickrank.models.links import Link, sigmoid
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.daily import gate
from clickrank.pipeline.daily.loop import run_days
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation.groups import GroupedRows, group_means
from clickrank.pipeline.evaluation.totals import ScoredRows
from clickrank.pipeline.job import for_evaluation
from clickrank.pipeline.training.export import export
from tests.support.data import job_of
from tests.support.labels import within_requests
from tests.support.logs import configured, make_log, small
from tests.support.runs import cli, metrics_of, saved


@given(
    st.lists(st.tuples(*(st.integers(0, n) for n in (4, 3, 2, 2))), min_size=1, max_size=12),
    st.integers(1, 4),
    st.booleans(),
)
def test_ranking_metrics_with_ties_and_weights_equal_plain_loops(rows, cutoff, binary):
    frame = pl.DataFrame(rows, ["request", "p", "y", "w"], orient="row")
    frame = frame.with_columns(pl.col("y") % (2 if binary else 3))
    frame = frame.filter(pl.col("w").cum_sum().over("request", "p") <= 6)
    expected = within_requests(frame, cutoff, binary)
    grouped, (p, y, w) = GroupedRows(len(frame)), (frame[c].to_numpy().astype("f4") for c in "pyw")
    whole = np.zeros((len(frame), 1), np.int16)
    grouped.add(frame["request"].to_numpy(), ScoredRows(p, p, y, w), slices=whole)
    found = group_means(
        grouped, list(map(Metric, expected)), Link(function="logit" if binary else "log")
    )
    assert dict.fromkeys(expected) | found.get((0, 0), {}) == pytest.approx(expected)


def test_tiny_weights_rank_as_no_weights_do():
    draw, found = np.random.default_rng(0), []
    scores, labels = draw.normal(size=600).round(1), 1.0 * (draw.random(600) < 0.2)
    for weight in (1, 1 / 128):
        rows = ScoredRows(scores, scores, labels, np.full(600, weight))
        (grouped := GroupedRows(600)).add(
            np.arange(600) // 20, rows, slices=np.zeros((600, 1), "i2")
        )
        found.append(group_means(grouped, [Metric("ndcg@10"), Metric("mrr")], Link())[0, 0])
    assert found[0] == pytest.approx(found[1])


def requests(count, seed=0):
    """A request's mood moves all of its clicks, and so helps AUC but cannot help a ranking."""
    draw = np.random.default_rng(seed)
    mood, item = draw.integers(4, size=count).repeat(8), draw.integers(12, size=8 * count)
    clicked = draw.random(8 * count) < sigmoid(mood - 3 + item / 6)
    columns = {"clicked": clicked, "mood": mood, "item": item, "request": np.arange(8 * count) // 8}
    return pl.DataFrame(columns)


@pytest.fixture(scope="module")
def moods(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moods")
    requests(6000).write_csv(folder / "log.csv")

    def config(output, sparse, **changes):
        data = {"train": folder / "log.csv", "label": "clicked", "split": {"by": "request"}}
        settings = {"data": data, "features": {"sparse": sparse}, "model": {"name": "lr"}}
        settings["evaluation"] = {"request": "request"}
        return configured(settings, folder / output, **{"train__epochs": 3} | changes)

    for sparse in (["item"], ["mood"], ["item", "mood"]):
        train(config("+".join(sparse), sparse))
    return folder, config


def verdict(capsys, folder, first, second, metric=None):
    compare.main([str(folder / first), str(folder / second)], metric, None, 0.95)
    shown = capsys.readouterr().out.replace(f"{folder}/", "")
    return re.search("Verdict: (.*)", shown)[1], shown


def test_a_feature_that_is_constant_within_a_request_wins_in_auc_but_not_in_compare(moods, capsys):
    folder, _ = moods
    without, with_mood = (metrics_of(folder / name)["test"] for name in ("item", "item+mood"))
    assert with_mood["auc"] > without["auc"] + 0.1 and with_mood["rows"] % 8 == 0
    found, shown = verdict(capsys, folder, "item", "item+mood")
    assert found == "no clear difference in request_auc."
    assert shown.splitlines()[2].split()[:2] == ["request_auc", f"{without['request_auc']:.5f}"]
    assert verdict(capsys, folder, "item", "mood")[0] == "item is better in request_auc."
    assert (
        "mood is better in auc, but it ranks worse"
        in verdict(capsys, folder, "item", "mood", "auc")[0]
    )


@pytest.mark.parametrize("metric", ["ndcg@3", "ndcg", "mrr", "pr_auc", "normalized_entropy"])
def test_any_metric_can_decide_a_comparison(metric, moods, capsys):
    assert (
        verdict(capsys, moods[0], "mood", "item+mood", metric)[0]
        == f"item+mood is better in {metric}."
    )


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("group_auc", "needs evaluation.user"),
        ("rmse", "has no rmse"),
        ("labels.x.auc", "no label 'x'"),
    ],
)
def test_a_metric_that_the_runs_lack_is_named(metric, words, moods, capsys):
    with pytest.raises(UserError, match=words):
        verdict(capsys, moods[0], "mood", "item", metric)


def test_a_sweep_is_won_by_the_ranking_metric(moods, tmp_path):
    folder, config = moods
    sweep = {"models": ["lr"], "space": {"model.linear_features": [["item"], ["mood"]]}}
    shown = cli("sweep", saved(config("sweep", ["item", "mood"], sweep=sweep), tmp_path)).stdout
    best, other = json.loads((folder / "sweep/leaderboard.json").read_text())
    assert best["changes"]["model.linear_features"] == ["item"] and "by request_auc" in shown
    assert best["request_auc"] > other["request_auc"] and best["logloss"] > other["logloss"]


@pytest.mark.parametrize("count", [1, 3])
def test_any_metric_can_stop_training(count, log, ranks, tmp_path):
    settings = {"train__monitor": "mrr", "evaluation__request": "request", "train__epochs": 30}
    config = small(log, tmp_path, data__split={"by": "request"}, train__patience=2, **settings)
    metrics = (train if count == 1 else ranks(count).train)(config)
    at = Checkpoints(str(tmp_path)).latest().trained.progress
    assert at.since_best == 2 and metrics["train"]["best_step"] == at.best.step
    assert metrics["valid"]["mrr"] == pytest.approx(max(v.metrics["mrr"] for v in at.validations))
    config.evaluation.request = "user"
    with pytest.raises(UserError, match=r"evaluation\.request must stay"):
        for_evaluation(config)
    with pytest.raises(UserError, match=r"mrr within \['request'\] -> mrr within \['user'\]"):
        train(config)


def test_the_gate_rejects_a_better_auc_that_ranks_worse(moods):
    folder, config = moods
    export(str(folder / "item"), str(folder / "bundle"))
    current = gate.Rival(clickrank.load(folder / "bundle"))
    train(new := config("gated", ["item", "mood"], model__linear_features=["mood"]))
    held_out = job_of(new).splits.valid
    assert [r.split()[1] for r in gate.objections(new, current, held_out)] == ["request_auc"]
    new.daily.metrics = ["ndcg@2", "auc"]
    assert [r.split()[1] for r in gate.objections(new, current, held_out)] == ["ndcg@2"]


def test_the_summary_leads_with_the_ranking_metric_and_says_when_requests_are_cut(
    moods, tmp_path, capsys
):
    run.main(str(saved(moods[1]("cut", ["item"], data__split={}), tmp_path)), [])
    shown = capsys.readouterr()
    assert re.match(r" +Rows +Request AUC +NDCG@10 +MRR +AUC", shown.out)
    assert "only pieces of requests" in shown.err


def positioned(kind):
    """An old ranker, which knew half of what makes an item good, put the better ones first."""
    draw = np.random.default_rng(0)
    quality = draw.normal(-0.5, 0.7, 40)
    guessed = quality + draw.normal(0, 0.7, 40)
    items = np.argsort(draw.random((20_000, 40)))[:, :8]
    order = np.argsort(-guessed[items] + draw.normal(0, 0.5, items.shape))
    items, slots = np.take_along_axis(items, order, 1).ravel(), np.tile(np.arange(8), 20_000)
    p = (
        sigmoid(quality[items]) / (1 + slots)
        if kind == "seen"
        else sigmoid(quality[items] - 0.4 * slots)
    )
    return pl.DataFrame({"item": items, "slot": slots + 1, "y": draw.random(len(p)) < p}), quality


@pytest.mark.parametrize(
    ("kind", "name"), [("seen", "lr"), ("seen", "dcn_v2"), ("shifted", "lr"), ("shifted", "dcn_v2")]
)
def test_position_recovers_the_items_order_and_gaps(kind, name, tmp_path):
    log, quality = positioned(kind)
    unknown = pl.int_range(len(log)) % 101 == 0
    log.with_columns(slot=pl.when(unknown).then(-1).otherwise("slot")).write_parquet(
        tmp_path / "log.parquet"
    )
    errors, orders = {}, {}
    for position in ("slot", None):
        data = {"train": tmp_path / "log.parquet", "label": "y", "position": position}
        settings = {"data": data, "features": {"sparse": ["item"]}, "model": {"name": name}}
        metrics = train(config := configured(settings, tmp_path / str(position)))
        assert metrics["test"]["predicted_over_observed"] == pytest.approx(1, abs=0.05)
        export(config.output, str(tmp_path / "bundle"))
        model = clickrank.load(tmp_path / "bundle")
        p = model.predict([{"item": item} for item in range(40)])
        logits = np.log(p / (1 - p))
        errors[position] = np.std(logits - quality)
        orders[position] = np.corrcoef(logits.argsort().argsort(), quality.argsort().argsort())[
            0, 1
        ]
        if position:  # the probabilities are for the first position, whichever a caller sends
            assert abs(np.mean(logits - quality)) < 0.15
            assert model.predict([{"item": 0, "slot": 5}]) == pytest.approx(p[0])
    print(kind, name, errors, orders)
    assert errors["slot"] < 0.15 < 0.4 < errors[None] and orders["slot"] > 0.96 > 0.8 > orders[None]


def shown_by_run(rows, tmp_path, capsys, **changes):
    rows.write_csv(tmp_path / "log.csv")
    run.main(str(saved(small(tmp_path / "log.csv", tmp_path / "out", **changes), tmp_path)), [])
    page = (tmp_path / "out/report.html").read_text()
    return capsys.readouterr().out.splitlines()[-1], page[: page.index("<table")]


def test_a_model_worse_than_a_constant_is_said_and_never_published(tmp_path, capsys):
    late = pl.int_range(3000) >= 2400
    rows = make_log(3000).with_columns(clicked=pl.col("clicked").cast(bool).xor(late))
    settings = {"data__time": "time", "data__split": {"by": "time"}}
    for place in shown_by_run(rows, tmp_path, capsys, **settings):
        assert "The model is worse than a constant for clicked" in place
    (tmp_path / "days/1").mkdir(parents=True)
    rows.write_csv(tmp_path / "days/1/log.csv")
    (tmp_path / "days/1/_SUCCESS").touch()
    (first,) = run_days(small(tmp_path / "days", tmp_path / "daily", **settings), [])
    assert "worse than a constant" in first.reasons[0] and not (tmp_path / "daily/current").exists()


@pytest.mark.parametrize("leak", ["dwell", "long_view", "bought_items", None])
def test_a_model_that_one_column_makes_too_good_is_said(leak, tmp_path, capsys):
    rows, draw = make_log(8000), np.random.default_rng(0)
    clicked = rows["clicked"].to_numpy()
    rows = rows.with_columns(
        dwell=draw.normal(4 * clicked),
        long_view=1 * (draw.random(8000) < np.where(clicked, 0.7, 0.002)),
        bought_items=np.where(clicked * (draw.random(8000) < 0.8), "a|b", ""),
    )
    features = {"sparse": ["user", "item"], "dense": ["price", *["dwell"] * (leak == "dwell")]}
    if leak not in (None, "dwell"):
        features["sparse"].append({"name": leak, "separator": "|" if "items" in leak else None})
    for place in shown_by_run(rows, tmp_path, capsys, features=features, train__epochs=4):
        assert f"suspiciously good: {leak} alone" in place if leak else "Warning" not in place


def test_a_leaked_number_and_a_label_that_was_never_evaluated_are_said(tmp_path):
    rows = make_log(6000).with_columns(
        paid=pl.col("age") * 3, old=pl.when(pl.int_range(6000) < 3000).then("clicked")
    )
    rows.write_csv(tmp_path / "log.csv")
    settings = {"data__labels": ["clicked", {"name": "paid", "kind": "number"}, "old"]}
    settings |= {"data__time": "time", "data__split": {"by": "time"}, "train__epochs": 4}
    unevaluated, leaked = train(small(tmp_path / "log.csv", tmp_path / "out", **settings))[
        "warnings"
    ]
    assert "has the label old" in unevaluated and "paid is suspiciously good: age alone" in leaked


def test_an_aggregated_day_is_judged_by_its_impressions():
    figures = {"y": {"rows": 100, "logloss": 0.1, "normalized_entropy": 1.05}}
    for impressions, reasons in ((100, 0), (10**6, 1)):
        held_out = SimpleNamespace(rows=100, impressions=impressions)
        assert len(list(gate.no_better_than_constant(figures, held_out))) == reasons


def test_slices_of_dates_and_numbers_come_in_their_own_order(tmp_path):
    days = ["30/04/2024", "01/05/2024", "02/05/2024", "10/05/2024"]
    rows = make_log(2000).with_columns(
        day=pl.Series(days).gather([3, 3, 3, 1, 0, 2, 2, 1] * 250), slot=pl.col("item") % 12
    )
    rows.write_csv(tmp_path / "log.csv")
    found = train(small(tmp_path / "log.csv", tmp_path / "out", evaluation__slices=["day", "slot"]))
    assert list(found["test"]["slices"]["day"]) == days
    assert list(found["test"]["slices"]["slot"]) == list(map(str, range(12)))
    assert re.findall(r">(\d\d/\d\d/2024)<", (tmp_path / "out/report.html").read_text()) == days
