"""What a released version stored still opens, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import clickrank
from clickrank.jobs import daily, evaluate, inspect, predict, rollback, train
from tests.support.runs import metrics_of, put


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("stored/format-?")), ids=lambda path: path.name
)
def test_a_stored_run_and_bundle_give_their_scores_and_train_on(
    stored, tmp_path, monkeypatch, capsys
):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    rows, expected = pl.read_csv("log.csv"), json.loads(Path("expected.json").read_text())
    inspect.main("out", None, [])
    clickrank.export("run.yaml", "again")
    for bundle in ("bundle", "again"):
        np.testing.assert_allclose(clickrank.load(bundle).predict(rows[:20]), expected, atol=1e-6)
    assert clickrank.run("run.yaml", {"train.epochs": 3})["train"]["steps"] == 9
    assert "Continuing from step 6" in capsys.readouterr().err


@pytest.fixture
def conventions(tmp_path, monkeypatch):
    """A run, a bundle, a daily output and their scores, as format 1 wrote them.

    Their synthetic log has all that is read differently today: `True` beside `true`, `12.00` beside
    `12`, `[a, b]` as one id, lists of 300, decimal commas, and dates with the day first.
    """
    shutil.copytree(Path(__file__).parent / "stored/format-1-conventions", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    days = sorted(Path("logs").glob("*/part.csv"))
    return pl.concat(pl.read_csv(day, separator=";", infer_schema=False) for day in days)


def scores_in(path):
    return (pl.read_csv if path.endswith(".csv") else pl.read_parquet)(path)["probability"]


def test_format_1_scores_its_own_text_as_before_and_now_knows_a_typed_boolean(conventions):
    clickrank.export("run.yaml", "again")
    typed = conventions.with_columns(member=pl.col("member") == "True").to_dicts()
    for bundle, stored in [
        ("bundle", "expected.csv"),
        ("again", "expected.csv"),
        ("daily/current", "expected-daily.parquet"),
    ]:
        expected, scorer = scores_in(stored), clickrank.load(bundle)
        predict.main(bundle, "logs", stored, [], 0, [])  # it may replace what it wrote then
        for found in (scores_in(stored), scorer.predict(conventions), scorer.predict(typed)):
            np.testing.assert_allclose(found, expected, atol=1e-6)
    assert scorer.embedding("member", True).tolist() == scorer.embedding("member", "True").tolist()
    assert scorer.embedding("both", "true").tolist() != scorer.embedding("both", "True").tolist()


@pytest.mark.parametrize("expired", [False, True])
def test_a_format_1_run_is_evaluated_and_trains_on(expired, conventions, capsys):
    before, config = metrics_of("out"), "run.yaml"
    if expired:
        shutil.rmtree("logs")
        config = "out/config.yaml"  # it names the logs where they were when the run began
    moved = [f"output={Path('out').absolute()}"]
    evaluate.main(config, moved)
    after = metrics_of("out")["test"]
    assert list(after.pop("labels").values()) == [after]
    assert after == pytest.approx(before["test"], abs=1e-6)
    evaluate.main(config, [*moved, "data.test=next.csv"])
    assert metrics_of("out")["test"]["rows"] == 240
    for epochs in (3, 4):
        train.main(config, [*moved, f"train.epochs={epochs}"])
        assert f"Continuing from step {8 * (epochs - 1)}" in capsys.readouterr().err


def test_a_format_1_daily_output_takes_a_day_of_typed_json_and_rolls_back(conventions, capsys):
    day = pl.read_csv("next.csv", separator=";", infer_schema=False)
    day = day.with_columns(member=pl.col("member") == "True")
    put("logs/day=3", {"part.jsonl": day.write_ndjson().encode(), "_SUCCESS": b""})
    before = clickrank.load("daily/current").predict(conventions)
    daily.main("run.yaml", ["output=daily"], [])
    assert "day=3: published" in capsys.readouterr().out
    scorer = clickrank.load("daily/current")
    assert scorer.bundle.fitted.tables["member"].distinct == 2
    assert np.corrcoef(scorer.predict(conventions), before)[0, 1] > 0.9
    alone = [conventions.row(0, named=True) | {"price": price} for price in ("1,234", 1.234)]
    assert scorer.predict(alone[:1]) == scorer.predict(alone[1:])
    rollback.main("run.yaml", ["output=daily"])
    np.testing.assert_array_equal(clickrank.load("daily/current").predict(conventions), before)


def test_a_format_1_daily_output_takes_a_new_model_and_keeps_its_tables(conventions, capsys):
    daily.main("run.yaml", ["output=daily", "model.name=dcn"], [], accept_settings=True)
    shown = capsys.readouterr()
    assert "challenger on day=2: published" in shown.out and "Keeping 6 of 6 tables" in shown.err
    assert clickrank.load("daily/current").bundle.origin.model == "dcn"
