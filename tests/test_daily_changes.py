"""The daily loop tells a broken day from a changed world, and says when it needs a person."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickrank
from clickrank.models.links import sigmoid
from clickrank.pipeline.config import parse_config
from clickrank.pipeline.config.schema import DailySettings
from clickrank.pipeline.daily import baseline
from clickrank.pipeline.daily.days import PreparedDay
from clickrank.pipeline.daily.loop import run_days
from clickrank.pipeline.daily.periods import HOUR, Period, last_days, period_of
from clickrank.pipeline.daily.profiles import FeatureStatistics, LiveScores, Profile
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.daily.verdicts import HeldBack, Verdict
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.evaluation.calibration import fit_level
from clickrank.pipeline.evaluation.totals import BinaryTotals, ScoredRows
from clickrank.pipeline.preprocessing.split import Segment, blocks_of, read_blocks
from tests.support import replays
from tests.support.data import job_of
from tests.support.days import config_in, current, day_log, land, run
from tests.support.runs import cli, metrics_of, saved

LIMITS = DailySettings()


def config_for(folder, edits=None):
    own = {"output": str(folder / "out"), "data.train": str(folder / "logs"), "model.name": "fm"}
    return parse_config(replays.SETTINGS, own | {"train.epochs": 3} | (edits or {}))


@pytest.mark.parametrize("title", replays.REPLAYS)
def test_the_served_model_follows_a_change_and_no_broken_day_is_published(title, tmp_path):
    make = replays.REPLAYS[title]
    steps, changed_at = make([2, 12]) if make is replays.hourly else make()
    statuses = {}
    for number, step in enumerate(steps):
        step.land(tmp_path / "logs")
        config = config_for(tmp_path, step.edits)
        statuses |= {verdict.title: verdict.status for verdict in run_days(config)}
        if number >= changed_at + 3:
            rows, served = step.tomorrow(), clickrank.load(tmp_path / "out/current")
            assert served.predict(rows).mean() == pytest.approx(rows["clicked"].mean(), rel=0.1)
    for step in steps:
        wanted = "rejected" if step.broken else "published"
        assert {statuses[name] for name in step.partitions} == {wanted}
    assert served.bundle.origin.model == config.model.name
    assert set(served.columns) >= {feature.source for feature in config.features.sparse}
    # Each good row is trained on once, apart from challengers' replays and the last held-out rows.
    verdicts = Releases(config.output).verdicts.of_days()
    runs = [metrics_of(tmp_path / "out" / f) for f in {v.folder for v in verdicts if v.folder}]
    good = sum(len(rows) for step in steps if not step.broken for rows in step.partitions.values())
    unused = metrics_of(current(tmp_path))["valid"]["rows"]
    assert sum(found["train"]["rows"] for found in runs) == good - unused


def profile(day, hour=None, rows=100_000, rate=0.18, missing=0.0, auc=0.75):
    name = replays.name_of(day) + ("" if hour is None else f"/hr={hour}")
    return Profile(
        day=name,
        period=period_of(name),
        rows=rows,
        clicks=int(rate * rows),
        sampled_rows=rows,
        features={"item": FeatureStatistics(missing=missing)},
        live=[LiveScores(auc=auc, auc_error=0.01)],
    )


def learnt(profiles):
    """Maps each partition that is learnt to the one on whose arrival it was, with no training."""
    accepted, verdicts, when = profiles[:1], [], {profiles[0].day: profiles[0].day}
    for day in profiles[1:]:
        verdict = Verdict(day=day.day, signature="", status="rejected", period=day.period)
        found = baseline.objections(day, accepted, [v.held for v in verdicts if v.held], LIMITS)
        joining = None if found else []
        if found and not any(objection.broken for objection in found):
            prepared, topics = PreparedDay(name=day.day, signature=""), [o.topic for o in found]
            verdict.held = HeldBack(day=prepared, profile=day, topics=topics)
            if (joining := baseline.lasting(day, found, verdicts, LIMITS)) is not None:
                accepted = baseline.superseded(accepted, joining[0].day.name)
        verdicts.append(verdict)
        if joining is not None:
            new = [*(held.profile for held in joining), day]
            accepted = baseline.extended(accepted, new, LIMITS)
            when |= {one.day: day.day for one in new}
            for done in (v for v in verdicts if v.day in when):
                done.status, done.held = "published", None
    return when


CHANGES = [{"rate": 0.28}, {"rate": 0.11}, {"rows": 40_000}, {"rows": 500_000}, {"missing": 0.5}]
DAMAGE = [{"rate": 0.82, "auc": 0.25}, {"rate": 0.82, "auc": 0.5}, {"missing": 0.99}, {"rate": 0}]


@given(st.sampled_from(CHANGES), st.sampled_from(DAMAGE), st.integers(2, 20), st.integers(0, 6))
def test_a_change_is_learnt_on_its_third_day_and_damage_never(change, damage, start, broken_days):
    broken = range(start + 1, start + 1 + broken_days)
    days = [
        profile(day, **(change if day >= start else {}) | (damage if day in broken else {}))
        for day in range(start + 20)
    ]
    when, third = learnt(days), days[start + broken_days + 2].day
    assert [day for day, one in enumerate(days) if one.day not in when] == list(broken)
    assert when[days[start].day] <= third
    assert all(when[one.day] == one.day for one in days[start + broken_days + 2 :])


@given(st.permutations(CHANGES), st.integers(2, 20), st.integers(1, 2))
def test_one_offs_are_not_learnt_even_in_a_row(changes, start, length):
    odd = [change for change in changes[:3] for _ in range(length)]
    days = [profile(n, **c) for n, c in enumerate([{}] * start + odd + [{}] * 10)]
    assert set(learnt(days)) == {one.day for one in days[:start] + days[start + len(odd) :]}


def test_only_the_first_weekend_is_held_back_and_a_weekday_like_it_is_rejected():
    weekend = {"rows": 30_000, "rate": 0.3}
    days = [profile(n, **weekend if n % 7 > 4 or n == 23 else {}) for n in range(35)]
    when = learnt(days)
    assert [n for n, one in enumerate(days) if one.day not in when] == [5, 6, 23]


def test_no_night_is_rejected_but_a_noon_like_one_is_and_a_rise_is_learnt():
    def hour_of(day, hour):
        quiet = not 8 <= hour < 20 or (day, hour) == (2, 12)
        return profile(day, hour, 20_000 if quiet else 100_000, 0.3 if day >= 4 else 0.18)

    hours = [hour_of(day, hour) for day in range(9) for hour in range(24)]
    when = learnt(hours)
    assert [one.day for one in hours if one.day not in when] == [f"{replays.name_of(2)}/hr=12"]
    late = [one for one in hours if when.get(one.day, one.day) != one.day]
    assert late == hours[4 * 24 : 6 * 24] and len(last_days(hours, 2)) == 48


@pytest.mark.parametrize(
    "name, hour, days_later",
    [
        ("dt=2024-05-06", None, "dt=2024-05-13"),
        ("20240506.csv", None, "20240520.csv"),
        ("dt=2024-05-28/hr=3", 3, "dt=2024-06-04/hr=03"),
        ("year=2024/month=5/day=6/hour=23", 23, "year=2024/month=5/day=13/hour=23"),
        ("2024/05/06/07", 7, "2024/05/13/07"),
        ("2024050607", 7, "2024051307"),
        ("ts=2024-05-06T07:00", 7, "ts=2024-05-13T07:00"),
        ("dt=01/hr=0", 0, "dt=08/hr=0"),
        ("day_2", None, "day_9"),
        ("month=5/batch=3", None, "month=5/batch=10"),
    ],
)
def test_a_name_gives_the_hour_and_the_weekday(name, hour, days_later):
    assert period_of(name).hour == hour and period_of(days_later).is_weeks_after(period_of(name))


def test_times_give_the_hour_only_if_the_partition_before_was_short_too():
    times = np.linspace(29 * HOUR, 30 * HOUR, 100)
    assert period_of("a", times, Period(start=28, short=True)).hour == 5
    assert period_of("a", times, Period(start=0)).hour is None  # a day that was cut short


def test_the_level_is_exact_but_for_chance():
    def totals(rows, shift):
        draw, found = np.random.default_rng(rows), BinaryTotals()
        logits = draw.normal(-1, 1, rows).astype("f4")
        labels = (draw.random(rows) < sigmoid(logits + shift)).astype("f4")
        found.add(ScoredRows(logits, logits, labels, np.ones(rows, "f4")))
        return found

    assert fit_level(totals(200_000, 0.6)).intercept == pytest.approx(0.6, abs=0.02)
    assert fit_level(totals(60, 0)).intercept == pytest.approx(0, abs=0.1)


def test_daily_models_are_calibrated_on_the_whole_day_and_not_on_its_last_hours(tmp_path):
    """The rate rises, so the first model happens to suit the second evening better than its own."""
    for day in range(2):
        rows = replays.rows_of(day, replays.LOW + 0.3 * day, 20_000)
        evening = replays.rows_of(day, replays.LOW + 0.3 * day - 0.5, 20_000)
        replays.Step({f"{day}": pl.concat([rows[:17_000], evening[17_000:]])}, [f"{day}"], 0).land(
            tmp_path / "logs"
        )
    assert [verdict.status for verdict in run_days(config_for(tmp_path))] == ["published"] * 2
    day = pl.read_csv(tmp_path / "logs/1/part.csv")
    served = clickrank.load(tmp_path / "out/current").predict(day)
    assert served.mean() == pytest.approx(day["clicked"].mean(), rel=0.015)


def test_labels_that_stay_random_are_never_learnt(tmp_path):
    for day in range(6):
        spoil = {"clicked": pl.col("clicked").shuffle(0)} if day > 1 else None
        replays.one_day(day, spoil=spoil).land(tmp_path / "logs")
    assert [v.status for v in run_days(config_for(tmp_path))] == ["published"] * 2 + [
        "rejected"
    ] * 4


@pytest.mark.parametrize(
    "early, late",
    [(pl.lit(None), pl.col("price")), (pl.col("price"), pl.col("price") * 1000)],
    ids=["newly logged", "new unit"],
)
def test_a_number_is_fitted_again_when_its_values_change(early, late, tmp_path):
    for day in range(5):
        replays.one_day(day, spoil={"price": early if day < 2 else late}).land(tmp_path / "logs")
    statuses = {verdict.title: verdict.status for verdict in run_days(config_for(tmp_path))}
    assert list(statuses.values()) == ["published"] * 6
    (scaling,) = clickrank.load(tmp_path / "out/current").bundle.fitted.fields.scalings
    median = replays.rows_of(4).select(late.median()).item()
    assert np.median(scaling.edges) == pytest.approx(median, rel=0.1)
    assert list(run_days(config_for(tmp_path))) == []


def test_an_hour_without_a_click_joins_the_next(tmp_path):
    hours = replays.by_hour(0, hours=[8, 9, 10, 11])
    for name in list(hours.partitions)[1:3]:
        hours.partitions[name] = hours.partitions[name].filter(clicked=0)[:10]
    hours.land(tmp_path / "logs")
    statuses = [(v.day[-2:], v.status) for v in run_days(config_for(tmp_path))]
    assert statuses[2:] == [("10", "rejected"), ("10", "published"), ("11", "published")]


def test_no_file_is_trained_on_again_under_another_name(tmp_path):
    land(tmp_path, 0)
    run(tmp_path, model__name="lr")
    land(tmp_path / "more", 1)
    sources = [str(tmp_path / "logs"), str(tmp_path / "more/logs")]
    assert run(tmp_path, model__name="lr", data__train=sources) == {"logs/day=1": "published"}


def test_a_stale_model_has_its_own_exit_status_and_the_page_shows_why(tmp_path):
    land(tmp_path, 0)
    land(tmp_path, 1, day_log(1).with_columns(item=None))
    path = saved(config_in(tmp_path, model__name="lr"), tmp_path)
    assert "day=1: rejected" in cli("daily", path).stdout  # one bad day needs nobody
    land(tmp_path, "2<script>", day_log(2)[::3])
    for command in ("daily", "status"):
        done = cli(command, path, status=3)
        assert "The live model, of day=0, is stale" in done.stderr and "held back" in done.stdout
    shown = json.loads(cli("status", path, "--json", status=3).stdout)
    assert (shown["day"], shown["days_behind"]) == ("day=0", 2)
    page = (tmp_path / "out/days/index.html").read_text()
    assert "day=2&lt;script&gt;" in page and "<script>" not in page and "item is missing" in page
    assert (
        f'href="./{current(tmp_path).rpartition("/")[2].replace("=", "%3D")}/report.html"' in page
    )
    land(tmp_path, 3, day_log(1))
    run(tmp_path, model__name="lr")
    assert "model.name: lr -> fm" in cli("status", path, "model.name=fm").stdout
    # If days stop arriving, nothing is rejected, and only the model's age can tell.
    manifest = next(tmp_path.glob("out/days/day=3*/bundle/bundle.json"))
    bundle = json.loads(manifest.read_text())
    bundle["origin"]["exported"] = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    manifest.write_text(json.dumps(bundle))
    assert "published 3.0 days ago" in cli("daily", path, status=3).stderr


def test_a_first_day_without_a_click_does_not_stop_the_loop(tmp_path):
    land(tmp_path, 0, day_log(0).filter(clicked=0)[:20])
    land(tmp_path, 1)
    verdicts = run(tmp_path, model__name="lr")
    assert "no clicks" in verdicts["day=0"][0] and verdicts["day=1"] == "published"


def test_the_counters_of_a_lasting_change_take_in_the_days_that_were_held_back(tmp_path):
    counters = {"features.counters": [{"by": "item", "half_lives": ["7d"]}]}
    days = [replays.one_day(day, replays.HIGH if day > 1 else replays.LOW) for day in range(5)]
    for day in days:
        day.land(tmp_path / "logs")
    statuses = [verdict.status for verdict in run_days(config_for(tmp_path, counters))]
    assert statuses[:7] == ["published"] * 2 + ["rejected"] * 2 + ["published"] * 3
    whole = {"data.train": str(tmp_path / "logs"), "output": str(tmp_path / "whole")}
    job = job_of(parse_config(replays.SETTINGS, counters | whole))
    last = Releases(str(tmp_path / "out")).current().days[-1].rows
    name = Column(kind="number", source="item:shown:7d").name
    parts = job.splits.train.segments[0].parts[-1:]
    expected = pa.concat_tables(
        read_blocks(blocks_of(job.splits.train.folder, [Segment(parts=parts)]), [name])
    )
    np.testing.assert_allclose(last.sample(last.rows, [name])[name], expected[name], rtol=1e-5)
