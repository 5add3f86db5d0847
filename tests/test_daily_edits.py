"""After an edit to the config, the daily loop builds a challenger and gates it."""

import re
import shutil
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import clickrank
from clickrank.jobs import rollback
from clickrank.pipeline import storage
from clickrank.pipeline.daily import loop
from tests.support import days
from tests.support.days import (
    ROWS,
    config_in,
    current,
    day_log,
    land,
    without_training,
)
from tests.support.logs import FEATURES
from tests.support.runs import assert_same_tensors, metrics_of, saved, tensors_of

CHALLENGER = "challenger on day=2"
WON = {CHALLENGER: "published"}
LIKED = {"liked": "clicked = 1 and age > 30"}


def run(folder, *arguments, **changes):
    return days.run(folder, *arguments, **{"daily__id_days": 5} | changes)


@pytest.fixture(scope="module")
def three_days(tmp_path_factory):
    folder = tmp_path_factory.mktemp("edits")
    for day in range(3):
        land(folder / "work", day)
    run(folder / "work")
    shutil.copytree(folder / "work", folder / "saved")
    return folder


@pytest.fixture
def folder(three_days):
    """A loop that has published three days. It is restored in place, since URIs name its files."""
    shutil.rmtree(three_days / "work")
    return shutil.copytree(three_days / "saved", three_days / "work")


def served(folder):
    return clickrank.load(folder / "out/current")


def sparse_with(*more):
    return {"features__sparse": [*more, *FEATURES["sparse"]]}


@pytest.mark.parametrize("count", [1, 2])
def test_tables_that_still_fit_are_kept_with_their_ids_and_the_rest_start_anew(
    count, folder, ranks
):
    before, old = served(folder), tensors_of(current(folder))
    edits = sparse_with("country") | {"model__name": "deepfm", "train__batch_size": 500}
    edits |= {"features__dense__1__buckets": 7, "data__derive": LIKED, "data__label": None}
    edits |= {
        "data__labels": ["liked", "clicked"],
        "sharding__tables": {"user": "column_wise", "items": "row_wise"},
    }
    edits |= {
        "train__learning_rate": 1e-12,
        "train__embedding_learning_rate": 1e-12,
        "train__epochs": 1,
    }
    if count == 2:
        with patch.object(loop, "launch", lambda _, make_job: ranks(2)._run(make_job())):
            assert run(folder, (), (), True, **edits) == WON
    else:
        assert run(folder, (), (), True, **edits) == WON
    after, new = served(folder), tensors_of(current(folder))
    for feature, value in (("user", "u2"), ("user", "u50"), ("user", "unseen"), ("item", 3)):
        np.testing.assert_allclose(
            after.embedding(feature, value), before.embedding(feature, value), atol=1e-7
        )
    kept, was = (tensors["tables/items/weight"] for tensors in (new, old))
    np.testing.assert_allclose(
        kept[: len(was), 7], was[:, 6], atol=1e-7
    )  # the second label's weight
    assert np.abs(was[:, 6]).max() > 0.1 and np.abs(kept[:, 6]).max() < 1e-7
    for table in ("age", "user*age", "country"):  # other buckets make other ids
        assert np.abs(new[f"tables/{table}/weight"][:, 6:]).max() < 1e-7


def test_a_challenger_that_loses_changes_nothing_and_is_tried_again_a_day_later(folder):
    poorer = {"features": {"dense": ["price"], "sparse": ["country"]}}
    live = current(folder)
    assert re.search("held-out auc went", " ".join(run(folder, **poorer)[CHALLENGER]))
    assert current(folder) == live and run(folder, **poorer) == {}
    land(folder, 3)
    verdicts = run(folder, **poorer)
    assert verdicts["day=3"] == "published" != verdicts["challenger on day=3"]
    assert "user" in served(folder).columns
    assert run(folder, (), (), True, **poorer) == {"challenger on day=3": "published"}
    assert served(folder).columns == ["price", "country"]
    # A person has undone it, so the loop must not publish it again by itself.
    rollback.main(str(saved(config_in(folder), folder)), [])
    land(folder, 4)
    assert run(folder, **poorer) == {"day=4": "published"}


def test_new_rates_go_on_from_all_the_weights_even_after_the_raw_days_expire(folder):
    first = tensors_of(next(folder.glob("out/days/day=0-*/")))
    shutil.rmtree(folder / "logs")
    land(folder, 3, complete=False)
    with without_training():
        assert run(folder, (), (), True, train__embedding_learning_rate=0.1) == WON
    assert tensors_of(current(folder))["network/bias"] == first["network/bias"]
    assert metrics_of(current(folder))["train"]["rows"] == pytest.approx(2 * ROWS, abs=2)
    assert run(folder, model__name="deepfm", train__epochs=6) == WON


def test_a_loop_changes_to_rowwise_adagrad_and_back_with_its_tables(folder):
    for optimizer, columns in (("rowwise_adagrad", 1), ("adagrad", 8)):
        before = tensors_of(current(folder))
        with without_training():
            assert run(folder, (), (), True, train__embedding_optimizer=optimizer) == WON
        after = tensors_of(current(folder))
        np.testing.assert_array_equal(after["tables/user/weight"], before["tables/user/weight"])
        sums, old_sums = after["tables/user/adagrad"], before["tables/user/adagrad"]
        assert sums.shape[1] == columns and sums[:, 0] == pytest.approx(old_sums[:, 0])


def test_a_new_label_that_old_days_lack_is_missing_there(folder):
    land(folder, 3, day_log(3).with_columns(shared=(pl.col("item") < 5).cast(int)))
    edits = {"data__label": None, "data__labels": ["clicked", "shared"], "model__name": "deepfm"}
    assert set(run(folder, train__epochs=12, daily__tolerance=0.02, **edits).values()) == {
        "published"
    }
    found = metrics_of(current(folder))
    assert found["train"]["rows"] > 3.8 * ROWS and found["valid"]["labels"]["shared"]["auc"] > 0.9


def test_a_label_derived_from_a_new_column_is_not_made_up_for_old_days(folder, capsys):
    land(folder, 3, day_log(3).with_columns(order=pl.when(pl.col("item") < 5).then(1)))
    edits = {"data__label": "bought", "data__derive": {"bought": '"order" IS NOT NULL'}}
    assert run(folder, train__epochs=10, **edits)["challenger on day=3"] == "published"
    assert metrics_of(current(folder))["train"]["rows"] == pytest.approx(0.9 * ROWS, abs=2)
    assert "The replay leaves out day=0" in capsys.readouterr().err


def test_a_misspelt_column_is_named_and_the_live_model_goes_on(folder):
    land(folder, 3)
    verdicts = run(folder, **sparse_with("contry"))
    assert verdicts["day=3"] == "published"
    assert "Did you mean 'country'" in verdicts["challenger on day=3"][0]


def test_dropping_a_feature_whose_column_has_gone_takes_the_days_that_were_rejected(folder):
    for day in (3, 4):
        land(folder, day, day_log(day).drop("history"))
    assert all("no column 'history'" in reasons[0] for reasons in run(folder).values())
    sparse = [f for f in FEATURES["sparse"] if f != FEATURES["sparse"][2]]
    verdicts = run(folder, features__sparse=sparse)
    assert verdicts == dict.fromkeys(["day=3", "day=4", "challenger on day=4"], "published")


def test_a_renamed_label_needs_a_person_to_accept_the_day_and_the_settings(folder):
    for day in (3, 4):
        land(folder, day, day_log(day).rename({"clicked": "click"}))
    verdicts = run(folder, ["day=3"], (), True, data__label="click")
    assert list(verdicts) == ["day=3", "challenger on day=3", "day=4"]
    assert set(verdicts.values()) == {"published"} and served(folder).labels == ["click"]


def test_models_of_different_rows_are_not_compared(folder):
    assert "--accept-settings" in run(folder, data__where="age > 20")[CHALLENGER][0]


def test_counters_can_be_added_and_their_state_goes_on(folder):
    counters = {
        "features__counters": [{"by": "item", "half_lives": ["1d"]}],
        "daily__tolerance": 0.02,
    }
    assert run(folder, **counters) == WON
    land(folder, 3)
    assert run(folder, **counters) == {"day=3": "published"}
    assert served(folder).bundle.state.until == day_log(3)["time"].max() * 10**6


class Killed(BaseException):
    pass


def test_a_kill_at_any_write_of_a_challenger_leaves_a_model_and_a_rerun_finishes(folder, tmp_path):
    edits, real, seen = sparse_with("country") | {"daily__tolerance": 0.02}, storage.write, set()
    assert run(folder, **edits) == WON
    shutil.copytree(current(folder), tmp_path / "unbroken")
    shutil.rmtree(folder)
    shutil.copytree(folder.parent / "saved", folder)

    def dying(uri, chunks):
        if (kind := re.sub(r"[0-9a-f]{4,}", "", uri)) not in seen:
            seen.add(kind)
            raise Killed
        real(uri, chunks)

    with patch.object(storage, "write", dying):
        for _ in range(100):
            try:
                run(folder, **edits)
                break
            except Killed:
                assert len(served(folder).predict(day_log(3)[:5])) == 5
    assert len(seen) > 20 and run(folder, **edits) == {}
    assert_same_tensors(tmp_path / "unbroken", current(folder))
