"""The daily loop."""

import re
import shutil
from functools import partial
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import clickrank
from clickrank.jobs import rollback
from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.daily import loop
from clickrank.pipeline.daily.partitions import find_partitions
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.errors import Failure, UserError
from clickrank.pipeline.serving.follower import Follower
from tests.support import days
from tests.support.days import (
    ROWS,
    config_in,
    current,
    day_log,
    land,
    run,
    without_training,
)
from tests.support.runs import assert_same_tensors, cli, metrics_of, saved, tensors_of


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Four days, caught up in one go."""
    folder = tmp_path_factory.mktemp("daily")
    for day in range(4):
        land(folder, day)
    assert list(run(folder).items()) == [(f"day={day}", "published") for day in range(4)]
    return folder


def model_of(history, day):
    return next(history.glob(f"out/days/day={day}-*/"))


def test_the_daily_model_beats_a_frozen_one_and_trains_on_yesterdays_tail(history):
    tomorrow = day_log(4)
    frozen, daily = (
        roc_auc_score(tomorrow["clicked"], clickrank.load(bundle).predict(tomorrow))
        for bundle in (model_of(history, 0) / "bundle", history / "out/current")
    )
    assert daily > frozen + 0.03
    rows = [metrics_of(model_of(history, day))["train"]["rows"] for day in range(4)]
    assert rows == pytest.approx([0.9 * ROWS, ROWS, ROWS, ROWS], abs=2)


def test_a_rerun_changes_nothing(history, tmp_path):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in history.rglob("*") if path.is_file()}

    before = stamps()
    assert "No new day" in cli("daily", saved(config_in(history), tmp_path)).stdout
    assert stamps() == before


def test_ids_come_and_go_while_the_others_keep_their_state(tmp_path):
    for day in range(3):
        land(tmp_path, day)
    budget = {"features__sparse__0__max_ids": 100}
    run(tmp_path, **budget)
    before, old = clickrank.load(tmp_path / "out/current"), tensors_of(current(tmp_path))
    land(tmp_path, 3)
    with without_training():
        assert run(tmp_path, ["day=3"], **budget) == {"day=3": "published"}
    after, new = clickrank.load(tmp_path / "out/current"), tensors_of(current(tmp_path))
    assert before.bundle.fitted.fields == after.bundle.fitted.fields  # frozen statistics
    shared = before.embedding("user", "never seen").tolist()
    for user in ("u45", "u65", "u100"):  # kept, kept and promoted
        assert after.embedding("user", user).tolist() == before.embedding("user", user).tolist()
    assert (
        before.embedding("user", "u22").tolist()
        != shared
        == after.embedding("user", "u22").tolist()
    )
    described = after.bundle.fitted.tables["user"]
    assert described.rows <= 101 and before.embedding("user", "u100").tolist() == shared
    rows = min(len(old["tables/user/adagrad"]), described.rows)
    changed = (new["tables/user/adagrad"][:rows] != old["tables/user/adagrad"][:rows]).any(axis=1)
    assert 5 < changed.sum() <= 25 and np.ptp(new["tables/user/adagrad"][:rows][changed]) == 0


SPOILT = {
    "flipped": (
        lambda log: log.with_columns(clicked=1 - pl.col("clicked")),
        "AUC on it is 0.[0-4]",
    ),
    "emptied": (lambda log: log.with_columns(item=None), "item is missing in 100% of rows"),
    "halved": (lambda log: log[::2], "1,500 rows, against a usual 3,000"),
    "in cents": (lambda log: log.with_columns(pl.col("price") * 100), "price has drifted"),
    "no clicks": (lambda log: log.with_columns(clicked=0), "click rate is 0.00%"),
    "malformed": (lambda log: log.with_columns(age=pl.lit("old")), "line 2: age"),
}


def test_bad_days_are_stopped_with_the_reason_and_taint_nothing(history, tmp_path):
    for day in (0, 1, 2):
        land(tmp_path, day)
    for index, (spoil, _) in enumerate(SPOILT.values()):
        land(tmp_path, f"2_{index}", spoil(day_log(3)))
    land(tmp_path, 3)
    verdicts = run(tmp_path)
    for index, (_, reason) in enumerate(SPOILT.values()):
        assert re.search(reason, "; ".join(verdicts[f"day=2_{index}"]))
    assert verdicts["day=3"] == "published" and run(tmp_path) == {}
    assert_same_tensors(current(history), current(tmp_path))


def test_a_worse_model_is_not_published_and_a_mended_day_is_taken_again(history, tmp_path):
    land(tmp_path, 0)
    day = day_log(1)
    # The first rows' labels say the opposite for a third of the items; the day's totals look usual.
    poisoned = (pl.int_range(ROWS) < 0.9 * ROWS) & (pl.col("item") % 3 == 0)
    land(
        tmp_path,
        1,
        day.with_columns(
            clicked=pl.when(poisoned).then(1 - pl.col("clicked")).otherwise("clicked")
        ),
    )
    assert "held-out" in run(tmp_path, daily__epochs=5)["day=1"][0]
    assert "day=0" in current(tmp_path) and not list(tmp_path.glob("out/days/day=1*/checkpoints/*"))
    land(tmp_path, 1)
    assert run(tmp_path) == {"day=1": "published"}
    assert_same_tensors(model_of(history, 1), current(tmp_path))


def test_rollback_moves_weights_back_and_serve_follows(history, tmp_path):
    for day in range(3):
        land(tmp_path, day, day_log(6) if day == 2 else None)
    run(tmp_path, ["day=2"], daily__keep_releases=2)
    follower, path = (
        Follower(str(tmp_path / "out/current")),
        str(saved(config_in(tmp_path), tmp_path)),
    )
    rollback.main(path, [])
    assert follower.refresh() and "day=1" in follower.scorer.bundle.origin.output
    with pytest.raises(UserError, match="no earlier release"):
        rollback.main(path, [])
    land(tmp_path, 3, day_log(2))
    assert run(tmp_path) == {"day=3": "published"}
    assert_same_tensors(model_of(history, 2), current(tmp_path))


def test_a_corrected_day_is_trained_again_as_if_it_had_been_right(history, tmp_path, capsys):
    faulty = day_log(2).with_columns(pl.col("age").shuffle(0))
    for day in range(3):
        land(tmp_path, day, faulty if day == 2 else None)
    run(tmp_path)
    land(tmp_path, 2)
    assert run(tmp_path) == {} and "--retrain" in capsys.readouterr().err
    assert run(tmp_path, retrain=["day=2"]) == {"day=2": "published"}
    assert_same_tensors(model_of(history, 2), current(tmp_path))


def test_a_correction_is_checked_and_replays_the_days_since(tmp_path):
    run = partial(days.run, daily__id_days=3)
    for day in range(3):
        land(tmp_path, day)
    run(tmp_path)
    # A correction is checked as any day is, and one that fails leaves the day as it was.
    land(tmp_path, 1, day_log(1).with_columns(item=None))
    assert "item is missing" in run(tmp_path, retrain=["day=1"])["day=1"][0]
    assert run(tmp_path) == {}
    for day in (1, 0):  # the first has a release before it, and the second has none
        land(tmp_path, day)
        assert run(tmp_path, retrain=[f"day={day}"]) == {f"day={day}": "published"}
        assert metrics_of(current(tmp_path))["train"]["rows"] == pytest.approx(
            (2.9 - 0.9 * day) * ROWS, abs=2
        )


def test_a_day_that_was_rolled_back_is_taken_again_once_it_is_corrected(history, tmp_path):
    land(tmp_path, 0)
    land(tmp_path, 1, day_log(1).with_columns(pl.col("age").shuffle(0)))
    run(tmp_path)
    rollback.main(str(saved(config_in(tmp_path), tmp_path)), [])
    assert run(tmp_path) == {}
    land(tmp_path, 1)
    assert run(tmp_path) == {"day=1": "published"}
    assert_same_tensors(model_of(history, 1), current(tmp_path))
    assert len(list(tmp_path.glob("out/days/day=1*/bundle/bundle.json"))) == 1


def test_a_time_that_holds_only_dates_holds_out_the_last_rows(tmp_path):
    for day in (0, 1):
        # A few rows are dated the day before, as they are where a log's days are not UTC's.
        dates = [f"2024-05-0{day + 1 + (row >= 20 * day)}" for row in range(ROWS)]
        land(tmp_path, day, day_log(day).with_columns(time=pl.Series(dates)))
    assert list(run(tmp_path).values()) == ["published"] * 2
    assert metrics_of(current(tmp_path))["valid"]["rows"] == ROWS // 10


def test_old_prepared_days_are_deleted_but_not_what_a_rollback_needs(tmp_path):
    def parts():
        return {path.name for path in tmp_path.glob("out/prepared/*.parquet")}

    settings = {"daily__keep_releases": 2, "model__name": "lr"}
    land(tmp_path, 0)
    run(tmp_path, **settings)
    (first,), mine = parts(), f"{'a' * 32}.parquet"
    day_log(0).write_parquet(tmp_path / "out/prepared" / mine)
    for day in range(1, 5):
        land(tmp_path, day, day_log(day).with_columns(item=None) if day == 2 else None)
    run(tmp_path, **settings)
    assert len(parts()) == 4 and mine in parts() and first not in parts()
    assert len(list(tmp_path.glob("out/prepared/_fitted/*/ids.bin"))) == 2
    shutil.rmtree(tmp_path / "logs")
    rollback.main(str(saved(config_in(tmp_path, **settings), tmp_path)), [])
    land(tmp_path, 5, day_log(4))
    assert run(tmp_path, **settings) == {"day=5": "published"}


def test_a_shared_prepared_folder_is_left_alone(tmp_path):
    for day in range(3):
        land(tmp_path, day)
    shared = {"data__prepared": str(tmp_path / "shared"), "model__name": "lr"}
    run(tmp_path, daily__id_days=1, daily__keep_releases=1, **shared)
    assert len(list(tmp_path.glob("shared/*.parquet"))) == 3


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_leaves_a_whole_bundle_and_a_rerun_finishes(history, tmp_path):
    land(tmp_path, 0)
    run(tmp_path)
    land(tmp_path, 1)
    real, seen, kills = storage.write, set(), 0

    def dying(uri, chunks):
        """Dies the first time that each kind of file is about to be written."""
        kind = re.sub(r"[0-9a-f]{4,}", "", uri)
        if kind not in seen:
            seen.add(kind)
            raise Killed
        real(uri, chunks)

    with patch.object(storage, "write", dying):
        while True:
            try:
                run(tmp_path)
                break
            except Killed:
                kills += 1
                assert 0 < clickrank.load(tmp_path / "out/current").predict(day_log(2)[:1])[0] < 1
    assert kills > 20 and run(tmp_path) == {}
    assert_same_tensors(model_of(history, 1), current(tmp_path))


def test_two_ranks_carry_on_alike(history, ranks, tmp_path):
    for day in (0, 1):
        land(tmp_path, day)
    with patch.object(loop, "launch", lambda _, make_job: ranks(2)._run(make_job())):
        run(tmp_path, sharding__tables={"*": "row_wise", "user": "column_wise"})
    assert_same_tensors(model_of(history, 1), current(tmp_path), 2e-4)
    assert Checkpoints(current(tmp_path)).latest().trained.placements["items"] == "row_wise on 0,1"


def test_partitions_are_complete_by_marker_or_delay(tmp_path):
    land(tmp_path, 2)
    land(tmp_path, 10, complete=False)
    shutil.copytree(tmp_path / "logs/day=10", tmp_path / "logs/day=2/hour=1")
    shutil.copy(tmp_path / "logs/day=10/part-0.csv", tmp_path / "logs/loose.csv")

    def found(**changes):
        return [
            (p.name, len(p.files), p.complete)
            for p in find_partitions(config_in(tmp_path, **changes))
        ]

    waiting = [("day=2", 2, True), ("day=10", 1, False), ("loose.csv", 1, False)]
    assert found() == found(daily__delay_minutes=60) == waiting
    assert found(data__train=str(tmp_path / "logs/day=*/**")) == waiting[:2]
    assert all(complete for *_, complete in found(daily__delay_minutes=0))


def test_a_job_does_not_train_on_top_of_a_release_that_was_just_rolled_back(tmp_path):
    for day in range(3):
        land(tmp_path, day, complete=day < 2)
    run(tmp_path, model__name="lr")
    land(tmp_path, 2)
    started = loop.DailyLoop(config := config_in(tmp_path, model__name="lr"))
    Releases(config.output).roll_back()
    with pytest.raises(Failure, match="has just moved"):
        list(started.take_days())
