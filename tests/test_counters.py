"""Counters and histories: the update rule, offline and live, against a plain loop over events."""

from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.ids import MISSING
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features import backfill, event_stores, live, requests
from clickrank.pipeline.features.backfill import Backfill
from clickrank.pipeline.features.event_stores import MemoryStore
from clickrank.pipeline.features.live import NO_ID, LiveState
from clickrank.pipeline.features.records import stable_order
from clickrank.pipeline.features.state import EARLIEST, CountedState, StateIndex
from clickrank.pipeline.features.trackers import PERIOD
from clickrank.pipeline.features.tracking import Tracking
from tests.support.data import job_of
from tests.support.events import (
    FEED,
    START,
    assert_same_features,
    by_a_loop,
    by_name,
    feed,
    feed_config,
    stored_features,
)
from tests.support.logs import make_log, small

COLUMNS = {"time": pl.Int64, "user": pl.String, "item": pl.Int64, "request": pl.Int64}
COLUMNS |= {"clicked": pl.Int64, "gain": pl.Float64, "chance": pl.Float64}
ROWS = st.lists(
    st.fixed_dictionaries(
        {
            "time": st.sampled_from([400, 30_000, 400_000])
            .flatmap(lambda span: st.integers(0, span))
            .map(START.__add__),
            "user": st.sampled_from(["a", "a", "a", "b", "c", None]),
            "item": st.sampled_from([1, 1, 2, 3, None]),
            "request": st.sampled_from([None, None, None, 1, 2, 3]),
            "clicked": st.integers(0, 1),
            "gain": st.sampled_from([-2.0, 0.0, 0.5, 7.0, None]),
            "chance": st.sampled_from([0.125, 0.5]),
        }
    ),
    min_size=1,
    max_size=60,
)
REFRESHES = st.sampled_from(["1s", "1m", "7m", "1d"])


def config_for(refresh, request="request", **more):
    features = {
        "refresh": refresh,
        "counters": [
            {"by": "item", "half_lives": ["2m", "20m"], **more},
            {"by": ["user", "item"], "half_lives": "1d", "labels": "clicked", "expected": "chance"},
        ],
        "histories": [
            {"of": "item", "by": "user", "when": "clicked", "length": 3},
            {"of": "user", "by": "item", "length": 2, "max_age": "3h"},
        ],
    }
    labels = ["clicked", {"name": "gain", "kind": "number"}]
    return feed_config("log", "out", features, data__labels=labels, evaluation__request=request)


def encoded(config, rows):
    table, problems = Encoder.for_training(config).encode(pl.DataFrame(rows, COLUMNS))
    assert not problems
    return table


def counted(config, *batches, base=None, horizon=EARLIEST, replayed=False):
    """The features of the batches' rows, and the state that they leave."""
    tracking = Tracking.of(config, Encoder.for_training(config).request)
    tables, rows = [encoded(config, rows) for rows in batches if rows], sum(map(len, batches))
    with patch.object(backfill, "ROWS_A_RANGE", 12):
        done = Backfill(tracking, tables, lambda t, _: t, rows, Cluster(), base, replayed, horizon)
    found = pa.concat_tables(done.results(lambda t, answered: answered.table(0, len(t)), ""))
    timelines = [np.concatenate(list(done.state(place))) for place in range(len(tracking.trackers))]
    until = max(row["time"] for rows in batches for row in rows) * 10**6
    records = list(map(len, timelines))
    index = StateIndex(
        tracking=tracking, records=records, horizon=horizon, until=until, checksum=""
    )
    return by_name(config, found), CountedState(index, timelines)


def state_after(config, rows):
    """As a bundle has it, with the ticks of only the last period."""
    refresh, until = Tracking.of(config, []).refresh, max(row["time"] for row in rows) * 10**6
    return counted(config, rows, horizon=(until - until % refresh) // PERIOD * PERIOD // refresh)[1]


def observe(state, config, rows, ids=None):
    return state.observe(encoded(config, rows), np.array(ids or [NO_ID] * len(rows)))


def read(state, config, rows):
    return by_name(config, state.features(encoded(config, rows)))


@given(ROWS, REFRESHES, st.integers(0, 60))
def test_any_log_in_any_order_has_the_features_of_a_plain_loop(rows, refresh, cut):
    config = config_for(refresh)
    assert_same_features(counted(config, rows[:cut], rows[cut:])[0], by_a_loop(config, rows))


@given(ROWS, ROWS, REFRESHES, st.integers(0, 59))
def test_changing_later_rows_changes_no_earlier_feature(rows, others, refresh, cut):
    config, rows = config_for(refresh), sorted(rows, key=lambda row: row["time"])
    earlier = rows[: cut % len(rows) + 1]
    later = [row | {"time": row["time"] - START + earlier[-1]["time"]} for row in others]
    before, after = counted(config, rows)[0], counted(config, earlier, later)[0]
    for name in before:
        np.testing.assert_equal(after[name][: len(earlier)], before[name][: len(earlier)])


@given(ROWS, REFRESHES, st.sampled_from([1, 2, 3]))
def test_no_row_sees_a_label_of_its_own_request(rows, refresh, request):
    config, own = config_for(refresh), [i for i, r in enumerate(rows) if r["request"] == request]
    flipped = [r | {"clicked": 1 - r["clicked"]} if i in own else r for i, r in enumerate(rows)]
    before, after = counted(config, rows)[0], counted(config, flipped)[0]
    for name in before:
        np.testing.assert_equal([after[name][i] for i in own], [before[name][i] for i in own])


@given(ROWS, REFRESHES, st.integers(1, 59))
def test_a_second_day_goes_on_from_the_state_of_the_first(rows, refresh, cut):
    config, rows = config_for(refresh, None), sorted(rows, key=lambda row: row["time"])
    first, second = rows[:cut], rows[cut:] or rows[-1:]
    found, _ = counted(config, second, base=state_after(config, first))
    assert_same_features(found, by_a_loop(config, first + second, second))


@given(ROWS, REFRESHES, st.integers(1, 20), st.randoms(use_true_random=False))
def test_live_events_in_any_order_and_across_a_swap_read_as_the_loop(rows, refresh, cut, random):
    config, store = config_for(refresh, None), MemoryStore()
    rows = sorted({row["time"]: row for row in rows}.values(), key=lambda row: row["time"])
    state = LiveState(state_after(config, rows[:cut]), store)
    swapped = LiveState(state_after(config, rows[: cut + random.randrange(40)]), store)
    late = random.sample(rows, len(rows))
    with patch.object(live, "RECORDS_BETWEEN_FOLDS", 2):
        for start in range(0, len(late), 3):
            observe(state, config, late[start : start + 3])
    asking = [
        row | {"time": rows[-1]["time"] + wait} for row in rows[:6] for wait in (0, 500, 10**5)
    ]
    for reader in (state, swapped):
        assert_same_features(read(reader, config, asking), by_a_loop(config, rows, asking))


@given(ROWS, REFRESHES, st.integers(1, 59))
def test_a_replay_counts_no_row_twice_and_shows_none_the_future(rows, refresh, cut):
    config, rows = config_for(refresh, None), sorted(rows, key=lambda row: row["time"])
    known = [row for row in rows if row["time"] <= rows[:cut][-1]["time"]]
    found, _ = counted(config, rows, base=state_after(config, known), replayed=True)
    assert_same_features(found, by_a_loop(config, rows))


@given(ROWS, st.integers(0, 60))
def test_ranks_are_taken_within_a_request_wherever_its_rows_lie(rows, cut):
    config = config_for("1m", rank=True)
    found, state = counted(config, rows[:cut], rows[cut:])
    for rank, number in config.features.counters[0].ranks.items():
        values, expected = np.nan_to_num(found[number], nan=-np.inf), np.full(len(rows), np.nan)
        for request in (1, 2, 3):
            own = [i for i, row in enumerate(rows) if row["request"] == request]
            expected[own] = (rankdata(values[own]) - 0.5) / max(len(own), 1)
        np.testing.assert_allclose(found[rank], expected, atol=1e-6)
    assert_same_features(read(LiveState(state, MemoryStore()), config, rows), found)


def test_ranks_of_many_rows_and_of_rows_with_no_request():
    draw = np.random.default_rng(0)
    groups = np.append(draw.integers(50, size=99_999), MISSING)
    values = draw.integers(-3, 4, (5, len(groups))).astype(np.float32) * 0.5
    found = requests.ranks(groups, values)
    own = groups == 7
    expected = (rankdata(values[:, own], axis=1) - 0.5) / own.sum()
    np.testing.assert_allclose(found[:, own], expected, atol=1e-6)
    assert np.isnan(found[:, -1]).all()


@pytest.mark.parametrize("bits", [3, 40, 63])
def test_the_quick_sort_is_a_stable_one(bits):
    draw = np.random.default_rng(bits)
    values = draw.integers(-(2**bits), 2**bits - 9, 900).repeat(30) + draw.integers(9, size=27_000)
    values = draw.permutation(values)
    assert (stable_order(values) == np.argsort(values, kind="stable")).all()


def event(seconds, **changes):
    row = {"user": "a", "item": 1, "request": None, "clicked": 1, "gain": 1.0, "chance": 0.5}
    return row | {"time": START + seconds} | changes


def test_a_repeat_and_an_event_that_the_bundle_has_are_not_counted_again():
    config = config_for("1m", None)
    state = LiveState(state_after(config, [event(100)]), MemoryStore())
    assert observe(state, config, [event(100), event(200), event(200)], [1, 2, 2]) == (2, 0, 1)
    assert observe(state, config, [event(200), event(150)], [2, 3]) == (1, 1, 0)
    counts = [event(100), event(150), event(200), event(200)]
    assert_same_features(read(state, config, [event(300)]), by_a_loop(config, counts, [event(300)]))


def test_an_event_from_the_future_is_not_seen_and_hides_no_other():
    config = config_for("1m", None)
    state = LiveState(state_after(config, [event(0)]), MemoryStore())
    rows = [event(10**10), *(event(60 * minute) for minute in range(1, 100))]
    with patch.object(live.times, "now", lambda: (START + 6000) * 10**6):
        for row in rows:
            observe(state, config, [row])
    asking = [event(6000)]
    assert_same_features(read(state, config, asking), by_a_loop(config, [event(0), *rows], asking))


def test_a_busy_key_takes_bounded_room_and_an_idle_one_expires():
    config, store = config_for("1m", None), MemoryStore()
    state = LiveState(state_after(config, [event(0)]), store)
    for start in range(1, 2000, 20):
        observe(state, config, [event(60 * (start + n)) for n in range(20)], [start] * 20)
    assert max(len(value) for value in store._values.values() if isinstance(value, bytes)) < 5000
    later = event_stores.time.monotonic() + 15 * 86_400
    with patch.object(event_stores.time, "monotonic", lambda: later):
        observe(state, config, [event(10**6, user=None, item=None)])
    assert len(store._values) == 1  # the count of all rows


def test_keys_that_have_decayed_away_leave_the_state():
    config = config_for("1m", None)
    old = [event(n, item=n, user=f"u{n}") for n in range(50)]
    state = state_after(config, [*old, event(200 * 86_400)])
    assert state.described.records == [1] * 5


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """A feed whose rows are dealt at random to files of three formats."""
    folder, log = tmp_path_factory.mktemp("feed"), feed(150, days=2)
    log = log.with_columns(pl.col("time") + pl.int_range(pl.len()) % 4 * 200)  # requests straddle
    log = log.sample(fraction=1, shuffle=True, seed=0)
    log[:200].write_csv(folder / "a.csv")
    log[200:400].write_ndjson(folder / "b.jsonl")
    log[400:].write_parquet(folder / "c.parquet")
    return str(folder), log.to_dicts()


@pytest.mark.parametrize(
    "changes",
    [{}, {"data__split": {"by": "fraction"}}, {"data__keep_negatives": 0.3}],
    ids=["by time", "at random", "downsampled"],
)
def test_each_split_has_the_features_of_the_whole_log(changes, shuffled, tmp_path):
    folder, rows = shuffled
    with patch("clickrank.pipeline.features.counted.ROWS_A_BATCH", 300):
        job = job_of(config := feed_config(folder, tmp_path / "out", **changes))
    expected, whole = by_a_loop(config, rows), job.splits.train.sampled_out
    for name in ("train", "valid", "test"):
        split = getattr(job.splits, name)
        kept = [
            block.key + np.flatnonzero(block.keeps(table))
            for block in split.blocks
            for table in [pl.read_parquet(block.uri).to_arrow()]
        ]
        own = {key: [values[i] for i in np.concatenate(kept)] for key, values in expected.items()}
        assert_same_features(stored_features(job, name)[0], own)
        whole += split.rows
    assert whole == len(rows)


def test_rows_that_are_filtered_out_are_no_events_and_aggregated_ones_count_in_full(tmp_path):
    rows = [(0, 10, 3, "web"), (0, 500, 0, "bot"), (600, 4, 1, "web"), (1200, 2, 0, "web")]
    schema = ["time", "shown", "clicked", "device"]
    log = pl.DataFrame(rows, schema, orient="row").with_columns(pl.col("time") + START, item=1)
    log.write_csv(tmp_path / "log.csv")
    data = {"train": str(tmp_path / "log.csv"), "time": "time", "where": "device <> 'bot'"}
    data |= {"labels": [{"name": "clicked", "out_of": "shown"}], "split": {"valid": 0, "test": 0}}
    features = {"refresh": "10m", "counters": [{"by": "item", "half_lives": "10m"}]}
    config = feed_config("log", tmp_path / "out", features, data=data, evaluation={})
    found, _ = stored_features(job_of(config), "train")
    assert (found["item:shown:10m"], found["item:clicked:10m"]) == ([0, 5, 4.5], [0, 1.5, 1.25])


def test_a_history_gives_no_id_a_row_of_its_own(tmp_path):
    """Or else a rare item would have one just if it was clicked, which gives the label away."""
    feed(300).with_columns(item=pl.int_range(pl.len())).write_parquet(tmp_path / "log.parquet")
    job = job_of(feed_config(str(tmp_path / "log.parquet"), tmp_path / "out"))
    assert job.fitted.tables["item"].own_rows == 0


def test_training_takes_ids_for_unseen_as_often_as_they_are_new(tmp_path):
    feed(3000, days=9).write_parquet(tmp_path / "log.parquet")
    features = FEED | {"counters": [{"by": "item"}, {"by": "user"}]}
    tables = job_of(
        feed_config(str(tmp_path / "log.parquet"), tmp_path / "o", features)
    ).fitted.tables
    assert tables["item"].stand_in_rate > 0.8 > 0.02 > tables["user"].stand_in_rate


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__time": None, "data__split": {}}, "need data.time"),
        ({"features__refresh": 5}, "a number and a unit"),
        ({"features__refresh": "0s"}, "from one second"),
        ({"features__counters": [{"by": "clicked"}]}, "'clicked' is the label"),
        ({"features__counters": [{"by": "item", "labels": ["clikced"]}]}, "Did you mean 'clicked'"),
        ({"features__counters": [{"by": "item"}, {"by": "item"}]}, "named twice"),
        ({"features__counters__0__rank": True, "evaluation": {}}, "needs evaluation.request"),
        ({"features__histories": [{"of": "item"}]}, "either by"),
        ({"features__sparse": [{"name": "item", "separator": "|"}]}, "one plain id"),
        ({"data__derive": {"item": "clicked * 2"}}, "derived from 'clicked'"),
    ],
)
def test_a_config_that_cannot_work_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        Encoder.for_training(feed_config("log", "out", **changes))


def test_a_time_in_a_spreadsheets_serial_dates_is_refused(tmp_path):
    make_log(600).with_columns(pl.col("time") / 86_400 + 25_569).write_parquet(
        tmp_path / "log.parquet"
    )
    counted = {"data__time": "time", "features": {"counters": [{"by": "item"}]}}
    with pytest.raises(UserError, match="serial dates"):
        job_of(small(tmp_path / "log.parquet", tmp_path / "out", **counted))
