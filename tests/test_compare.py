"""`compare`, `sweep` and the report."""

import json
import os
import re
import subprocess

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clickrank.jobs import compare
from clickrank.jobs.train import train
from clickrank.models.links import Link
from clickrank.pipeline.config import load_config
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation.paired import PairedRows, compare_rows
from clickrank.pipeline.evaluation.totals import ScoredRows
from tests.support.logs import MODELS, make_log, small
from tests.support.runs import cli, metrics_of, saved
from tests.support.services import program

HOSTILE = "<script>document.title='hacked'</script><img src=http://127.0.0.1:9/x>"
SLICED = {"evaluation": {"slices": ["country"], "user": "user", "request": "request"}}


def simulated(seed, names, clustered=False, worse=0.0, rows=2000, number=False):
    """Two models with errors of one size; where clustered, a user's rows share an error."""
    draw, link = np.random.default_rng(seed), Link(function="log" if number else "logit", mean=1)
    users = draw.integers(150, size=rows)
    truth = draw.normal(-1, 1, rows) + draw.normal(size=150)[users] * clustered
    errors = (
        draw.normal(0, 0.5, (2, 150))[:, users] if clustered else draw.normal(0, 0.5, (2, rows))
    )
    both = (truth + errors * [[1], [1 + worse]]).astype(np.float32) / (1 + 2 * number)
    p = link.predictions(truth / (1 + 2 * number))
    labels = draw.exponential(p) if number else 1.0 * (draw.random(rows) < p)
    weights = draw.random(rows) + 0.5
    # Both are too high, since a distance from the truth that is near 0 is not smooth.
    sides = (ScoredRows(z + 0.3, z + 0.3, labels, weights) for z in both)
    groups = {"user": users} if clustered else {}
    groups |= (
        {"request": np.arange(rows) // 10} if any(Metric(n).facts.within for n in names) else {}
    )
    paired = PairedRows(*sides, np.zeros((rows, 1), np.int16), groups)
    found = compare_rows(lambda: iter([paired]), (link, link), list(map(Metric, names)), rows)
    return found[0, 0].differences


BY_ROW = ["auc", "pr_auc", "logloss", "normalized_entropy", "predicted_over_observed"]


@pytest.mark.parametrize(
    ("names", "options"),
    [
        ([*BY_ROW, "calibration_error"], {}),
        (BY_ROW, {"clustered": True}),
        (["request_auc", "ndcg@3", "mrr"], {}),
        (["rmse", "mae", "r2", "predicted_over_observed", "ndcg"], {"number": True}),
    ],
)
def test_equal_models_get_a_winner_one_time_in_twenty(names, options):
    results = [simulated(seed, names, **options) for seed in range(1000)]
    for name in names:
        rate = np.mean([result[name].winner(0.95) != 0 for result in results])
        print(f"{name}, {options}: {rate:.1%}")
        # Absolute values make the calibration error's interval too wide, which is the safe side.
        assert (0 if name == "calibration_error" else 0.03) < rate < 0.07


def test_a_worse_model_loses():
    for names, number in ((["auc", "logloss", "mrr"], False), (["rmse", "r2", "ndcg"], True)):
        found = simulated(0, names, worse=2, number=number)
        assert [found[name].winner(0.95) for name in names] == [-1] * 3


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    log = make_log(24_000)
    log.with_columns(log["country"].replace("fr", HOSTILE)).write_csv(folder / "log.csv")
    train(small(folder / "log.csv", folder / "good", train__epochs=3, **SLICED))
    train(small(folder / "log.csv", folder / "weak", features={"sparse": ["item"]}))
    train(small(folder / "log.csv", folder / "other", data__split={"valid": 0.1, "test": 0.2}))
    return folder


def test_compare_gives_a_verdict_overall_and_by_slice(runs, capsys):
    compare.main([str(runs / name) for name in ("weak", "good", "weak")], "auc", None, 0.95)
    shown = capsys.readouterr().out
    assert re.findall("Verdict: (.*)", shown) == [
        f"{runs / 'good'} is better in auc.",
        "no clear difference in auc.",
    ]
    assert f"{metrics_of(runs / 'good')['test']['auc']:.5f}" in shown
    assert re.search(r"country=de .* better", shown) and "97.5% interval" in shown


@pytest.mark.parametrize(("split", "how"), [("test", "against"), ("valid", "differ|against")])
def test_compare_refuses_different_rows(runs, split, how):
    with pytest.raises(UserError, match=f"different {split} rows.*({how})"):
        compare.main([str(runs / "good"), str(runs / "other")], "auc", split, 0.95)


def test_the_report_draws_offline_in_chromium_and_text_stays_text(runs, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += [f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom"]
    command = [program("chromium"), *flags, (runs / "good/report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>good" in page and "&lt;script&gt;" in page
    assert not re.search("<(script|img|link|iframe)", page)
    assert page.count("<svg") == 5 and not re.search(r'points="[^"]*nan', page)
    for words in (
        "By country",
        "Group AUC",
        "NDCG",
        "table_wise on 0",
        "Where the time went",
        "embedding_dim",
    ):
        assert words in page
    assert f"{metrics_of(runs / 'good')['test']['auc']:.4f}" in page


def test_tensorboard_reads_the_scalars(runs):
    events = EventAccumulator(str(runs / "good/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("valid/auc")] == [77, 154, 231]
    assert 0.3 < events.Scalars("train/loss")[-1].value < 0.7


def test_one_command_compares_all_seven_models(log, tmp_path):
    shown = cli("sweep", saved(small(log, tmp_path / "out"), tmp_path))
    board = json.loads((tmp_path / "out/leaderboard.json").read_text())
    assert sorted(trial["changes"]["model.name"] for trial in board) == sorted(MODELS)
    losses = [metrics_of(trial["output"])["valid"]["logloss"] for trial in board]
    assert losses == sorted(losses) == [trial["logloss"] for trial in board]
    assert len(list(tmp_path.rglob("prepared/*.parquet"))) == 1 and shown.stdout.count("done") == 7
    best = load_config(str(tmp_path / "out/best.yaml"))
    assert best.output == board[0]["output"] and train(best)["valid"]["logloss"] == pytest.approx(
        losses[0]
    )


def test_a_sweep_stops_bad_trials_early(log, tmp_path):
    space = {"train.embedding_learning_rate": [0.2, 0.1, 1e-5, 1e-6]}
    cli(
        "sweep",
        saved(
            small(log, tmp_path / "out", train__epochs=6, sweep={"models": ["lr"], "space": space}),
            tmp_path,
        ),
    )
    board = json.loads((tmp_path / "out/leaderboard.json").read_text())
    assert board[0]["changes"]["train.embedding_learning_rate"] >= 0.1
    assert board[-1]["status"] == "stopped early"
