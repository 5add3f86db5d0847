"""From raw rows to a model's inputs: ids, lists, crosses, numbers, splits and the id map."""

from collections import Counter
from itertools import combinations
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickrank.pipeline import jit
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.loading.pairs import pair_row
from clickrank.pipeline.loading.reader import Reader
from clickrank.pipeline.preprocessing import counts, id_map
from clickrank.pipeline.preprocessing.buckets import quantile_edges
from clickrank.pipeline.preprocessing.id_search import own_rows
from clickrank.pipeline.training.builder import build_layout
from tests.support.data import collator_of, job_of
from tests.support.logs import configured, make_log, small


def fitted_on(tmp_path, train, probe, features, **changes):
    """The job, and the probe rows as one batch."""
    for name, columns in (("train", train), ("probe", probe)):
        frame = pl.DataFrame(columns, strict=False)
        frame.with_columns(y=pl.int_range(len(frame)) % 2).write_csv(tmp_path / f"{name}.csv")
    data = {"train": tmp_path / "train.csv", "valid": tmp_path / "probe.csv", "label": "y"}
    job = job_of(configured({"data": data, "features": features}, tmp_path / "out", **changes))
    collator = collator_of(job, build_layout(job.config, job.fitted, job.splits.train.rows))
    return job, next(Reader(job.splits.valid, collator, job.splits.valid.rows).epoch())


def bags(arrays):
    """[field][row] -> [(table row, weight)]"""
    weights = np.ones(len(arrays.ids)) if arrays.id_weights is None else arrays.id_weights
    items = iter(zip(arrays.ids.tolist(), weights.tolist(), strict=True))
    return [[[next(items) for _ in range(n)] for n in field] for field in arrays.lengths]


def test_frequent_ids_get_their_own_row_and_the_rest_share_a_trained_one(tmp_path):
    train = {"id": ["a"] * 5 + ["b"] * 3 + ["rare", "rarer"]}
    probe = {"id": ["a", "b", "rare", "never", "never", "never"]}
    job, arrays = fitted_on(tmp_path, train, probe, {"sparse": ["id"], "min_count": 2})
    a, b, rare, *never = arrays.ids.tolist()
    assert len({a, b, rare}) == 3 and set(never) == {rare}
    assert arrays.rarity[0, :2].tolist() == pytest.approx([1 / 5, 1 / 3])
    assert job.fitted.tables["id"].coverage == 0.8


def test_the_shared_row_is_trained_even_when_no_id_is_rare(tmp_path):
    job, arrays = fitted_on(tmp_path, {"id": ["a", "b"] * 1000}, {"id": ["c"]}, {"sparse": ["id"]})
    seen = next(Reader(job.splits.train, collator_of(job), 2000, seed=0).epoch()).ids
    assert 5 < (seen == arrays.ids[0]).sum() < 50


def test_the_cap_keeps_the_most_frequent_and_hashing_needs_no_map(tmp_path):
    ids = [f"i{n}" for n in range(1, 31) for _ in range(min(n, 25))]
    features = {
        "sparse": [{"name": "id", "max_ids": 8}, {"name": "h", "column": "id", "hash_size": 5}]
    }
    job, arrays = fitted_on(
        tmp_path, {"id": ids}, {"id": [f"i{n}" for n in range(1, 31)]}, features
    )
    capped, hashed = arrays.ids.reshape(2, -1)
    assert (capped > 0).tolist() == [False] * 22 + [True] * 8
    assert set(hashed) == set(range(5)) and job.fitted.tables["h"].rows == 5


@given(
    st.sets(st.integers(0, 2**64 - 1) | st.integers(2**64 - 9, 2**64 - 1) | st.integers(0, 9)),
    st.data(),
)
def test_the_map_finds_exactly_its_keys(keys, data):
    keys = np.array(sorted(keys), np.uint64)
    entries = np.zeros(len(keys[::2]), id_map.SLOT)
    entries["key"], entries["row"] = keys[::2], 1 + np.arange(len(entries))
    entries["count"] = 1
    homes, runs = data.draw(st.integers(1, 50)), data.draw(st.integers(1, 4))
    slots = np.concatenate(list(id_map.slots_of(iter(np.array_split(entries, runs)), homes)))
    table = id_map.TableMap.model_construct(
        first_slot=0, homes=homes, shared_rows=1, shared_count=1
    )
    assert own_rows(keys, table, slots).tolist() == [
        -1 if i % 2 else 1 + i // 2 for i in range(len(keys))
    ]


def test_counts_are_exact_over_many_tasks_and_ranges(tmp_path):
    log = make_log(3000)
    for index, part in enumerate(log.iter_slices(20)):
        part.write_csv(tmp_path / f"{index}.csv")
    with patch.multiple(counts, IDS_A_RANGE=100_000, HELD_IDS=500):
        job = job_of(
            small(
                tmp_path / "*.csv",
                tmp_path / "out",
                data__split={"valid": 0.0, "test": 0.0},
                features__min_count=1,
            )
        )
    expected = Counter(log["item"].cast(str)) + Counter(
        log["history"].str.split("|").explode().drop_nulls()
    )
    table = job.fitted.tables["items"]
    assert (table.distinct, table.lookups) == (len(expected), expected.total())
    slots = collator_of(job)._slots[table.first_slot :][: table.homes]
    assert sorted(slots["count"][slots["row"] >= 0]) == sorted(expected.values())


def test_pooling_weights_caps_and_shared_tables(tmp_path):
    rows = {
        "one": ["a", "b"],
        "many": ["a|b|c", None],
        "w": ["2|4|9", None],
        "kv": ["a:0.5|b", "c:3"],
    }
    many = {"column": "many", "separator": "|", "table": "t"}
    sparse = [
        {"name": "one", "table": "t"},
        {"name": "sum", "pooling": "sum", **many},
        {"name": "mean", "pooling": "mean", "weights": "w", "max_length": 2, **many},
        {"name": "kv", "separator": "|", "weight_separator": ":", "pooling": "sum", "table": "t"},
    ]
    _, arrays = fitted_on(tmp_path, rows, rows, {"sparse": sparse, "min_count": 1})
    one, summed, mean, inline = bags(arrays)
    (a, _), (b, _), (c, _) = summed[0]
    assert one == [[(a, 1)], [(b, 1)]]
    assert summed == [[(a, 1), (b, 1), (c, 1)], []]
    assert mean == [[(a, 1), (b, 2)], []]
    assert inline == [[(a, 0.5), (b, 1)], [(c, 3)]]
    with pytest.raises(UserError, match="line 2: w: '1' has not one weight for each id of many"):
        fitted_on(tmp_path, rows | {"w": ["1", None]}, rows, {"sparse": sparse})


def test_crosses_buckets_and_times(tmp_path):
    rows = {
        "a": ["x", "x", "y", "x"],
        "b": ["p|q", "q", "q", None],
        "n": [1, 10, 9.9, None],
        "t": ["2024-01-01 10:00", "2024-01-08 10:59", "2024-01-02 10:00", "2024-01-01 11:00"],
    }
    features = {
        "sparse": [
            "a",
            {"name": "b", "separator": "|"},
            *({"name": p, "column": "t", "part": p} for p in ("hour", "weekday")),
        ],
        "dense": [{"name": "n", "edges": [10]}],
        "crosses": [["a", "b"], ["a", "n"]],
        "min_count": 1,
    }
    _, _, hour, weekday, bucket, ab, an = bags(fitted_on(tmp_path, rows, rows, features)[1])
    assert hour[0] == hour[1] == hour[2] != hour[3]
    assert weekday[0] == weekday[1] == weekday[3] != weekday[2]
    assert bucket[0] == bucket[2] and len({bag[0] for bag in bucket}) == 3
    assert ab[0][1][0] == ab[1][0][0] != ab[2][0][0] and ab[3] == []
    assert len({bag[0] for bag in an}) == 4


def test_poly2_pairs_follow_the_formula_and_the_cap(tmp_path, capsys):
    rows = {"a": ["x", "y"], "b": ["x|q|r", None], "w": ["2|3|4", None], "c": ["x", "z"]}
    sparse = ["a", {"name": "b", "separator": "|", "weights": "w", "pooling": "sum"}, "c"]
    settings = {"model__name": "poly2", "model__pair_table_rows": 1000}
    job, arrays = fitted_on(tmp_path, rows, rows, {"sparse": sparse}, **settings)
    fields, split = job.fitted.fields, job.splits.valid
    a, b, c = fields.bags(next(split.read(split.cover(0, 2), fields.columns)))
    by_row = [
        [[(a.hashes[0], 1)], list(zip(b.hashes, [2, 3, 4], strict=True)), [(c.hashes[0], 1)]],
        [[(a.hashes[1], 1)], [], [(c.hashes[1], 1)]],
    ]
    with np.errstate(over="ignore"):
        expected = [
            [
                (pair_row(i, j, first, second, 1000), x * y)
                for i, j in combinations(range(3), 2)
                for first, x in row[i]
                for second, y in row[j]
            ]
            for row in by_row
        ]
    assert bags(arrays)[-1] == expected
    assert len({row for row, _ in expected[0]}) == 7  # x*x differs from field pair to field pair
    chosen = settings | {"model__pairs": [["b", "a"]], "model__max_pairs": 2}
    assert bags(fitted_on(tmp_path, rows, rows, {"sparse": sparse}, **chosen)[1])[-1] == [
        expected[0][:2],
        [],
    ]
    fitted_on(tmp_path, rows, rows, {"sparse": sparse}, **settings, model__max_pairs=3)
    assert "about 4 pairs of ids, and POLY2 uses only the first 3" in capsys.readouterr().err


def test_numbers_are_finite_fitted_on_training_rows_and_missing_is_not_zero(tmp_path):
    train = {"id": ["a"] * 5, "n": [0, 1, 3, 7, None]}
    probe = {"id": ["a"] * 7, "n": ["3", "0", "", "-3", "inf", "1e308", "NaN"]}
    dense = [{"name": t, "column": "n", "transform": t} for t in ("log", "standard")]
    numbers = fitted_on(tmp_path, train, probe, {"sparse": ["id"], "dense": dense})[1].dense[
        "numbers"
    ]
    logs, plain = np.log1p([0, 1, 3, 7]), np.array([0, 1, 3, 7])
    assert numbers[0] == pytest.approx(
        [(logs[2] - logs.mean()) / logs.std(), (3 - plain.mean()) / plain.std(), 0, 0]
    )
    assert np.isfinite(numbers).all()
    assert numbers[2].tolist() == numbers[6].tolist() == [0, 0, 1, 1] != numbers[1].tolist()


def test_quantile_buckets_are_even_and_keep_a_common_value_apart(tmp_path):
    rows = {"even": list(range(1000)), "zeros": [0] * 900 + list(range(1, 101))}
    dense = [{"name": name, "buckets": 4} for name in rows]
    probe = {
        name: [value + 0.25 * (value > 0) for value in column] for name, column in rows.items()
    }
    even, zeros = fitted_on(tmp_path, rows, probe, {"dense": dense})[1].ids.reshape(2, -1)
    assert sorted(Counter(even).values()) == [250] * 4
    assert sorted(Counter(zeros).values()) == [33, 33, 34, 900]


def times_in(split):
    tables = split.read(split.cover(0, split.rows), ["time"])
    return [moment for table in tables for moment in table["time"].to_pylist()]


@pytest.mark.parametrize("by", ["fraction", "time"])
def test_held_out_splits_share_no_row_and_nothing_is_fitted_on_them(by, log, tmp_path):
    split = {"by": by, "valid": 0.2, "test": 0.05}
    features = {"sparse": [{"name": "moment", "column": "time"}], "min_count": 1}
    job = job_of(small(log, tmp_path, data__time="time", data__split=split, features=features))
    train, valid, test = map(times_in, (job.splits.train, job.splits.valid, job.splits.test))
    assert len({*train, *valid, *test}) == len(train + valid + test) == 3000
    assert (len(valid), len(test)) == pytest.approx((600, 150), abs=3)
    assert (max(train) < min(valid) and max(valid) < min(test)) == (by == "time")
    assert job.fitted.tables["moment"].distinct == len(train)


def test_held_out_files_that_the_training_glob_matches_are_not_trained_on(tmp_path):
    for day in range(3):
        make_log(100, seed=day).write_csv(tmp_path / f"{day}.csv")
    config = small(tmp_path / "*.csv", tmp_path / "out", data__valid=tmp_path / "2.csv")
    assert job_of(config).splits.train.rows == 200


def test_downsampling_keeps_every_click_and_only_touches_training_rows(log, tmp_path):
    whole = job_of(small(log, tmp_path)).splits
    sampled = job_of(small(log, tmp_path, data__keep_negatives=0.25)).splits
    assert sampled.train.clicks == whole.train.clicks
    assert sampled.model_dump(include={"valid", "test"}) == whole.model_dump(
        include={"valid", "test"}
    )
    assert sampled.train.rows + sampled.train.sampled_out == whole.train.rows
    share = (sampled.train.rows - whole.train.clicks) / (whole.train.rows - whole.train.clicks)
    assert share == pytest.approx(0.25, abs=0.04)


def test_jitted_loops_give_the_same_interpreted_and_compiled(log, tmp_path):
    job = job_of(small(log, tmp_path, model__name="poly2"))
    collator, batches = collator_of(job, build_layout(job.config, job.fitted, 2400)), []
    for items in (10**18, 0):
        with patch.object(jit, "INTERPRETED_ITEMS", items):
            batches.append(next(Reader(job.splits.valid, collator, 400, seed=1).epoch()))
    for interpreted, compiled in zip(*batches, strict=True):
        if isinstance(compiled, dict):
            interpreted, compiled = list(interpreted.values()), list(compiled.values())
        np.testing.assert_allclose(interpreted, compiled, rtol=1e-6)


def test_no_list_is_cut_by_default_and_max_length_keeps_either_end(tmp_path):
    rows = {"one": ["a", "b"], "seen": ["|".join(map(str, range(300))), "298|299"]}
    seen = {"column": "seen", "separator": "|", "table": "t"}
    sparse = ["one", {"name": "all", **seen}]
    sparse += [{"name": end, "max_length": 2, "keep": end, **seen} for end in ("first", "last")]
    features = {"sparse": sparse, "crosses": [["one", "all"]], "min_count": 1}
    _, whole, first, last, crossed = bags(fitted_on(tmp_path, rows, rows, features)[1])
    assert len(set(whole[0])) == len(set(crossed[0])) == 300
    assert first[0] == whole[0][:2] and last[0] == whole[0][-2:] == last[1]
    features["sparse"].append({"name": "again", **seen})
    with pytest.raises(UserError, match=r"all\*again has 90,000 combinations in one row"):
        fitted_on(tmp_path, rows, rows, features | {"crosses": [["all", "again"]]})


@given(st.integers(2, 40), st.floats(0, 0.97), st.integers(0, 2**32))
def test_a_common_value_takes_one_bucket_and_leaves_the_rest_to_the_others(buckets, zeros, seed):
    draw = np.random.default_rng(seed)
    values = np.where(draw.random(20_000) < zeros, 0, draw.lognormal(size=20_000))
    edges = quantile_edges(values, buckets)
    sizes = np.bincount(np.searchsorted(edges, values, "right"))
    assert len(sizes) == buckets and np.ptp(sizes[1:]) <= 2
