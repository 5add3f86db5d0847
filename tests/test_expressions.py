"""`data.derive`, `data.where` and splits by date."""

import re
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickrank
from clickrank.jobs import explain, predict
from clickrank.jobs.train import train
from clickrank.models.links import sigmoid
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.derive import Expression
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import dicts, mixed
from clickrank.pipeline.training.export import export
from tests.support.data import job_of, prepared
from tests.support.logs import configured, make_log, small
from tests.support.runs import cli, metrics_of, scored_rows

BIG = 2**60 + 1
TYPED = pl.DataFrame(
    {
        "rating": [4.5, 10.0, None],
        "n": [7, 0, 2],
        "big": [BIG, BIG + 1, 3],
        "device": ["bot", "web", None],
        "zip": ["01234", "1234", "x"],
        "flag": [True, False, None],
        "at": [datetime(2024, 5, 1, 23), datetime(2024, 5, 3, 6), datetime(2024, 4, 1)],
        "until": [datetime(2024, 5, 2), datetime(2024, 5, 3), None],
        "shown": [[7, 8], [1], []],
        "user.age": [20, 30, 40],
        "share": pl.Series([0.7, 0.1, 0.9], dtype=pl.Float32),
        "epoch": [1714604500, 1714604500, None],
    }
)
AS_TEXT = pl.DataFrame([mixed.to_text(column).alias(column.name) for column in TYPED])
EXPECTED = {
    "rating >= 4": [True, True, None],
    "rating > n": [False, True, None],
    "rating + n": [11.5, 10, None],
    "n / 2": [3.5, 0, 1],
    "n / n > 0.5": [True, None, True],
    "ln(n)": [np.log(7), None, np.log(2)],
    "ln(n - 2) > 1 OR sqrt(n - 1) > 9 OR 1 % n > 9": [True, None, False],
    "share >= 0.7": [True, False, True],
    "at > epoch": [False, True, None],
    "n % 2 = 1 AND flag": [True, False, False],
    "NOT flag": [False, True, None],
    "n & 2": [2, 0, 2],
    "n IN (0, 2)": [False, True, True],
    "n BETWEEN 1 AND 2.5": [False, False, True],
    "n || '_' || device": ["7_bot", "0_web", None],
    "device <> 'bot'": [False, True, None],
    "device = ' bot'": [True, False, None],
    "device IS DISTINCT FROM 'bot'": [False, True, True],
    "device NOT IN ('bot', 'select')": [False, True, None],
    "device IS NULL": [False, False, True],
    "upper(left(device, 1)) LIKE 'W%'": [False, True, None],
    "coalesce(device, zip)": ["bot", "web", "x"],
    "coalesce(rating, 0)": [4.5, 10, 0],
    "CASE WHEN flag THEN n * 2 ELSE rating END": [14, 10, None],
    "zip = '01234'": [True, False, False],
    "TRY_CAST(zip AS INT)": [1234, 1234, None],
    f"big = {BIG}": [True, False, False],
    "CAST(big AS BIGINT) % 2": [1, 0, 1],
    "at >= '2024-05-02'": [False, True, False],
    "at < DATE '2024-05-01'": [False, False, True],
    "at < until": [True, False, None],
    "EXTRACT(hour FROM at)": [23, 6, 0],
    "date(at)": [date(2024, 5, 1), date(2024, 5, 3), date(2024, 4, 1)],
    "until::timestamp - at::timestamp": [3600, -6 * 3600, None],
    "array_contains(shown, n)": [True, False, False],
    "array_contains(shown, 1)": [False, True, False],
    "array_length(shown)": [2, 1, 0],
    "array_sum(shown)": [15, 1, 0],
    "shown[1] > 3": [True, False, None],
    'user.age + "user.age"': [40, 60, 80],
    "1": [1, 1, 1],
}


def computed(sql, frame, **written):
    context = ParseContext(FileFormat(**written), notations={})
    values = Expression(key="k", sql=sql, used_as="text").compute(frame, context)
    return values.to_list(), context.problems


@pytest.mark.parametrize("sql", EXPECTED)
def test_typed_cells_text_and_dicts_give_one_result_in_any_batch(sql):
    rows = [row | {"share": np.float32(row["share"])} for row in TYPED.to_dicts()]
    from_dicts = dicts.to_frame(rows, {name: (name,) for name in TYPED.columns})
    for frame in (TYPED, AS_TEXT, from_dicts):
        assert computed(sql, frame) == (EXPECTED[sql], {})
        assert [computed(sql, frame[row])[0][0] for row in range(3)] == EXPECTED[sql]


@given(st.lists(st.tuples(*[st.none() | st.floats(-1e6, 1e6)] * 2), min_size=1, max_size=9))
def test_numbers_compare_as_numbers_however_they_are_written(pairs):
    frame = pl.DataFrame(pairs, {"a": float, "b": float}, orient="row")
    expected = [None if None in (a, b) else a < b for a, b in pairs]
    commas = frame.select(pl.all().cast(str).str.replace(".", ",", literal=True))
    assert computed("a < b", frame)[0] == computed("a < b", frame.cast(pl.String))[0] == expected
    assert computed("a < b", commas, decimal=",")[0] == expected


@pytest.mark.parametrize(
    ("sql", "row", "words"),
    [
        ("zip > 1", 2, "zip: 'x' is not a number"),
        ("big + 1", 0, "too large to compute with exactly"),
        ("CAST(trim(zip) AS INT)", 2, "k cannot be computed"),
    ],
)
def test_a_cell_that_does_not_suit_its_use_is_a_bad_row(sql, row, words):
    assert words in computed(sql, TYPED)[1][row]


@pytest.mark.parametrize(
    "sql",
    [
        "n IN (SELECT n FROM read_csv('{}'))",
        "EXISTS(sElEcT * FROM read_csv('{}'))",
        "n IN (FROM read_csv('{}'))",
        "n IN ((WITH t AS (FROM read_csv('{}')) TABLE t))",
        "n /* ' */ IN (SELECT n FROM read_csv('{}')) /* ' */",
        "E'\\'' IN (SELECT n FROM read_csv('{}')) OR '' = '",
        "$$'$$ IN (SELECT n FROM read_csv('{}')) OR '' = $$'$$",
    ],
)
def test_no_expression_that_could_read_a_file_reaches_polars(sql, log, monkeypatch):
    monkeypatch.delattr(pl, "sql_expr")
    with pytest.raises(UserError, match=r"subquery|has a comment"):
        computed(sql.format(log), TYPED)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"data__derive": {"x": "price - avg(price)"}}, "data.derive.x: .* uses other rows"),
        ({"data__derive": {"x": "lag(age) OVER (ORDER BY time)"}}, "uses other rows"),
        ({"data__derive": {"x": "corr(age, price)"}}, "uses other rows"),
        ({"data__derive": {"x": "unnest(tags)"}}, "uses other rows"),
        ({"data__where": "random() < 0.5"}, "the clock or chance"),
        ({"data__where": "time > now()"}, "the clock or chance"),
        ({"data__where": "age + 1"}, "must be true or false"),
        ({"data__where": "age >"}, "data.where: 'age >' cannot be computed"),
        ({"data__where": "agee > 1"}, "no column 'agee'. Did you mean 'age'"),
        ({"data__where": "age > 100"}, "no rows that meet data.where"),
        ({"data__derive": {"x": "y + 1", "y": "age"}}, "uses 'y', so it must come after"),
        ({"data__derive": {"price": "price * clicked"}}, "'price' is derived from 'clicked'"),
        ({"data__split": {"valid": "May 5"}}, "a date such as"),
        ({"data__split": {"valid": "2024-05-05"}}, "data.time must name"),
        ({"data__split": {"valid": "2024-05-05", "test": "2024-05-01"}}, "before test"),
        ({"data__time": "time", "data__split": {"test": "2030-01-01"}}, "run from 2023-11-14T22"),
    ],
)
def test_mistakes_are_named(changes, words, log, tmp_path):
    with pytest.raises(UserError, match=words):
        job_of(small(log, tmp_path, **changes))


def test_where_leaves_rows_out_before_their_cells_are_judged(tmp_path, capsys):
    log = make_log(600)
    junk = pl.when(pl.col("country") == "de").then(pl.lit("junk")).otherwise("price")
    log.with_columns(price=junk).write_csv(tmp_path / "log.csv")
    derive = {"old": "age >= 30", "price": "CAST(trim(price) AS DOUBLE)"}
    settings = {"data__derive": derive, "data__where": "country <> 'de' AND old"}
    rows = prepared(small(tmp_path / "log.csv", tmp_path / "out", **settings))
    kept = log.filter(pl.col("country") != "de", pl.col("age") >= 30)
    assert rows["number_age"].to_list() == kept["age"].to_list() and "kept" not in rows.columns
    assert f"data.where left out {600 - len(kept)} more" in capsys.readouterr().err


def test_is_null_knows_na_in_a_column_of_numbers_but_not_in_one_of_ids(tmp_path):
    columns = {"clicked": [0, 1, 1], "price": ["1", "NA", "2"], "country": ["NA", "de", None]}
    pl.DataFrame(columns).write_csv(tmp_path / "log.csv")
    settings = {
        "data__where": "price IS NOT NULL AND country IS NOT NULL",
        "features": {"dense": ["price"]},
    }
    assert prepared(small(tmp_path / "log.csv", tmp_path / "out", **settings))[
        "number_price"
    ].to_list() == [1]


def test_data_missing_applies_to_cells_and_not_to_what_is_computed_from_them(tmp_path):
    pl.DataFrame({"clicked": [0, 1], "a": [3, -1], "b": 4}).write_csv(tmp_path / "log.csv")
    settings = {"data__derive": {"gap": "a - b", "twice": "2 * gap", "same": "a"}}
    settings |= {"data__missing": ["-1"], "features": {"dense": ["gap", "twice", "same"]}}
    rows = prepared(small(tmp_path / "log.csv", tmp_path / "out", **settings)).fill_nan(None)
    assert rows.select("number_gap", "number_twice", "number_same").rows() == [
        (-1, -2, 3),
        (None,) * 3,
    ]


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        ({"valid": "2023-11-15T12:00", "test": "2023-11-15T18:00+01:00"}, [1723, 625, 652]),
        ({"valid": date(2023, 11, 15)}, [223, 2777, 0]),
        ({"valid": 0.1, "test": "2023-11-15 17:00"}, [2048, 300, 652]),
    ],
)
def test_a_split_takes_dates(split, rows, log, tmp_path):
    splits = job_of(small(log, tmp_path, data__time="time", data__split=split)).splits
    assert [splits.train.rows, splits.valid.rows, splits.test.rows] == pytest.approx(rows, abs=1)


@pytest.fixture(scope="module")
def derived(tmp_path_factory):
    """A model whose label and features are all derived, one in place of the log's own column."""
    folder = tmp_path_factory.mktemp("derived")
    for name, seed in (("log", 0), ("test", 1)):
        rows = make_log(2000, seed=seed).with_columns(stars=1 + 4 * pl.col("clicked"), band=0)
        rows.drop("clicked").write_csv(folder / f"{name}.csv")
    data = {"train": folder / "log.csv", "test": folder / "test.csv", "label": "liked"}
    data["where"] = "country <> 'de'"
    data["derive"] = {
        "liked": "stars >= 4",
        "price": "price / 100",
        "band": "floor(age / 10)",
        "pair": "user || '/' || band",
        "seen": "string_to_array(history, '|')",
    }
    features = {"dense": ["price"], "sparse": ["item", "band", "pair", "seen"], "min_count": 1}
    train(configured({"data": data, "features": features}, folder / "out", train__epochs=2))
    export(str(folder / "out"), str(folder / "bundle"))
    return folder, rows.drop("clicked", "stars"), clickrank.load(folder / "bundle")


def test_scoring_computes_what_training_did_and_needs_no_input_of_the_label(derived):
    folder, rows, model = derived
    assert sorted(model.columns) == ["age", "history", "item", "price", "user"]
    scores, kept = model.predict(rows), (rows["country"] != "de").to_numpy()
    np.testing.assert_allclose(scores[kept], sigmoid(scored_rows(folder / "out")[0]), atol=1e-6)
    np.testing.assert_array_equal(model.predict(rows.to_dicts()), scores)
    for where, expected in ((False, scores), (True, scores[kept])):
        to = str(folder / "scores.parquet")
        predict.main(str(folder / "bundle"), str(folder / "test.csv"), to, [], 0, [], where=where)
        np.testing.assert_allclose(pl.read_parquet(to)["probability"], expected, atol=1e-7)


def test_a_derived_column_that_a_caller_sends_is_used_as_sent(derived):
    *_, model = derived
    row = {"item": 1, "age": 25, "price": 3.0, "history": "1|2"}
    first, second = model.predict([row | {"user": "u0"}, row | {"user": "u1"}])
    mixed_rows = [
        row | {"user": "u0", "pair": "u1/2"},
        row | {"pair": "u1/2"},
        row | {"user": "u0"},
    ]
    assert model.predict(mixed_rows).tolist() == [second, second, first] and first != second
    assert model.predict(pl.DataFrame([row | {"pair": "u1/2"}])) == second
    assert model.rank({"pair": "u1/2"}, [row]) == [(0, second)]
    with pytest.raises(UserError, match="no column 'user'"):
        model.predict(pl.DataFrame([row]))


def test_predict_refuses_a_log_with_neither_a_derived_column_nor_its_inputs(derived, tmp_path):
    folder, rows, _ = derived
    rows.drop("user").write_csv(log := tmp_path / "log.csv")
    with pytest.raises(UserError, match="no column 'user'"):
        predict.main(str(folder / "bundle"), str(log), str(tmp_path / "out.csv"), [], 0, [])


def test_predict_where_refuses_a_log_that_lacks_a_column_of_the_condition(derived, tmp_path):
    folder, rows, _ = derived
    rows.drop("country").write_csv(log := tmp_path / "log.csv")
    with pytest.raises(UserError, match="no column 'country'"):
        predict.main(
            str(folder / "bundle"), str(log), str(tmp_path / "out.csv"), [], 0, [], where=True
        )


def test_explain_derives_the_label_and_names_derived_ids(derived, capsys):
    folder, rows, _ = derived
    explain.main(str(folder / "bundle"), str(folder / "test.csv"), 50, 5000, [])
    shown = capsys.readouterr().out
    assert f"among {(rows['country'] != 'de').sum():,} rows" in shown
    assert re.search(r"pair=u\d+/\d ", shown)


def test_movielens_trains_as_it_comes(shared, tmp_path):
    (tmp_path / "run.yaml").write_text(f"""
        output: out
        data:
          train: {shared}/data/movielens-small/ratings.csv
          derive: {{liked: rating >= 4}}
          label: liked
        features: {{sparse: [userId, movieId]}}
        model: {{name: lr}}
    """)
    cli("run", "run.yaml", cwd=tmp_path)
    found = metrics_of(tmp_path / "out")["test"]
    assert found["auc"] > 0.77 and found["click_rate"] == pytest.approx(0.48, abs=0.01)
