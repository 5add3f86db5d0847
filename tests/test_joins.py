"""Logs as they are logged: a row for each request, side tables, and vectors."""

import json
from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clickrank
from clickrank.jobs.train import train
from clickrank.pipeline import job as jobs
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding import expansion, joins, lists, vectors
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.ids import hash_of
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import mixed
from clickrank.pipeline.training.export import export
from tests.support.data import job_of
from tests.support.logs import configured
from tests.support.runs import cli, saved, scored_rows

WHOLE = {"valid": 0, "test": 0}
LOG = "time,item,clicked\n100,1,0\n200,2,1\n300,1,1\n400,9,0\n"


def prepared(folder, files, features, columns, **data):
    for name, content in files.items():
        (folder / name).write_text(content)
    for join in data.get("join", ()):
        join["table"] = str(folder / join["table"])
    data = {"train": str(folder / next(iter(files))), "label": "clicked", "split": WHOLE} | data
    split = job_of(configured({"data": data, "features": features}, folder / "out")).splits.train
    table = pa.concat_tables(split.read(split.cover(0, split.rows), columns))
    return [table[name].to_pylist() for name in columns]


def prices(folder, table, log=LOG, name="items.csv", **join):
    join = [{"table": name, "key": "item"} | join]
    files, features = {"log.csv": log, name: table}, {"dense": ["price"]}
    (found,) = prepared(folder, files, features, ["number_price"], join=join, time="time")
    return [None if value != value else value for value in found]


@pytest.mark.parametrize(
    ("name", "text", "separator"),
    [
        ("log.csv", 'user,shown,flags\na,"[1, 2]","[0, 1]"\nb,[],[]\nc,[3],[1]\n', None),
        ("log.csv", "user,shown,flags\na,[1 2],[False  True]\nb,,\nc,3,1\n", None),
        ("log.csv", "user,shown,flags\na,1|2,0|1\nb,,\nc,3,1\n", "|"),
        (
            "log.jsonl",
            '{"user":"a","shown":[1,"2"],"flags":[0,1]}\n{"user":"b"}\n'
            '{"user":"c","shown":[3.0],"flags":[true]}\n',
            None,
        ),
    ],
)
def test_lists_in_any_form_go_in_step_into_rows(name, text, separator, tmp_path):
    explode = {"item": "shown", "clicked": "flags"}
    explode = {new: {"column": old, "separator": separator} for new, old in explode.items()}
    features, columns = {"sparse": ["user", "item"]}, ["id_user", "id_item", "label"]
    users, items, labels = prepared(tmp_path, {name: text}, features, columns, explode=explode)
    assert (users, items) == (list(map(hash_of, "aac")), list(map(hash_of, "123")))
    assert labels == [0, 1, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"[1,2,3]","[0,1]"', "line 3: flags: .* is shorter than another list"),
        ("1|2,0|1", "line 3: shown: '1|2' is not a list; give its separator"),
        ('"[1,2,3]","[0,7,7]"', "line 3: clicked: '7' is not a binary label"),
    ],
)
def test_a_bad_request_is_named_by_its_line_and_set_aside_whole(line, message, tmp_path):
    files = {"log.csv": f'shown,flags\n"[4,5]","[0,1]"\n{line}\n'}
    arguments = (tmp_path, files, {"sparse": ["item"]}, ["label"])
    explode = {"item": "shown", "clicked": "flags"}
    with pytest.raises(UserError, match=message):
        prepared(*arguments, explode=explode)
    assert prepared(*arguments, explode=explode, max_bad_rows=1) == [[0, 1]]


def test_long_requests_are_expanded_some_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "EXPANDED_BYTES", 200)
    rows = [{"shown": list(range(n, 2 * n)), "clicks": [n + 1]} for n in range(1, 30)]
    files = {"log.jsonl": "".join(f"{json.dumps(row)}\n" for row in rows)}
    data = {"explode": {"item": "shown"}, "derive": {"clicked": "array_contains(clicks, item)"}}
    items, labels = prepared(tmp_path, files, {"dense": ["item"]}, ["number_item", "label"], **data)
    assert items == [item for row in rows for item in row["shown"]]
    assert labels == [item in row["clicks"] for row in rows for item in row["shown"]]


@pytest.mark.parametrize(
    ("name", "table", "join"),
    [
        ("items.csv", "item,price\n2,20\n1,10\n\n,5\n", {}),
        ("items.csv", "\ufeffItem;Price\r\n1.0;10,0\r\n 2;20\r\n", {}),
        ("items.jsonl", '{"item": 1, "price": 10}\n{"item": "2", "price": "20"}\n', {}),
        ("items.csv", "id,price\n1,10\n2,20\n", {"key": {"item": "id"}}),
        ("items.tsv", "1\t10\n2\t20\n", {"columns": ["item", "price"]}),
        ("items.csv", "item,ce\n1,10\n2,20\n", {"prefix": "pri"}),
    ],
)
def test_a_side_table_in_any_form_joins_and_the_unmatched_are_reported(
    name, table, join, tmp_path, capfd
):
    assert prices(tmp_path, table, name=name, **join) == [10, 20, 10, None]
    assert "25.00% of the rows of data.train are unmatched" in capfd.readouterr().err


def test_as_of_takes_the_latest_row_that_is_not_after_the_time(tmp_path):
    table = "item,since,price\n1,300,12\n1,50,10\n1,301,99\n2,201,20\n"
    assert prices(tmp_path, table, as_of="since") == [10, None, 12, None]


@given(st.sets(st.tuples(st.integers(-2, 2), st.integers(0, 9)), min_size=1))
def test_as_of_equals_a_plain_loop(versions):
    keys, since = np.array(versions := sorted(versions)).T.copy()
    asked = np.array([(key, time) for key in range(-3, 4) for time in range(-1, 11)])
    found = joins.OpenSideTable(keys, since, pl.DataFrame()).find(*asked.T.copy())
    assert found.tolist() == [
        max((i for i, (k, t) in enumerate(versions) if k == key and t <= time), default=-1)
        for key, time in asked
    ]


@pytest.mark.parametrize(
    ("table", "join", "message"),
    [
        ("item,price\n1,10\n2,20\n1.0,10\n", {}, "more than one row with item '1'.*as_of"),
        ("item,t,price\n1,5,1\n1,5,2\n", {"as_of": "t"}, "more than one row with item '1' and t"),
        ("item,price\n01,10\n02,20\n", {}, "matches none of the training rows"),
        ("id,price\n1,10\n", {}, "items.csv has no column 'item'"),
        ("item,price\n", {}, "has no row with a value in item"),
        ("item,price\n1,10\n2,20,3\n", {}, "items.csv, line 3"),
        ("item,t,price\n1,soon,1\n", {"as_of": "t"}, "items.csv, line 2: t: 'soon' is not a time"),
        ("item,price,clicked\n1,10,1\n", {}, "both this table and the log have .*'clicked'"),
        ("item,cost\n1,10\n", {}, "has no column 'price'"),
    ],
)
def test_a_side_table_that_would_mislead_is_refused(table, join, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prices(tmp_path, table, **join)


def test_joins_chain_and_expressions_read_them(tmp_path):
    files = {"log.csv": LOG, "items.csv": "item,shop\n1,x\n2,y\n9,z\n"}
    files["shops.csv"] = "shop,stars,open\nx,3,yes\ny,5,yes\nz,1,no\n"
    join = [{"table": "items.csv", "key": "item"}, {"table": "shops.csv", "key": "shop"}]
    data = {"join": join, "derive": {"twice": "2 * stars"}, "where": "open = 'yes'"}
    assert prepared(tmp_path, files, {"dense": ["twice"]}, ["number_twice"], **data) == [[6, 10, 6]]


def test_a_changed_table_is_joined_afresh_and_its_old_copy_goes(tmp_path):
    prices(tmp_path, "item,price\n1,10\n")
    assert prices(tmp_path, "item,price\n1,11\n") == [11, None, 11, None]
    config = jobs.storage.load(str(tmp_path / "out/prepared/_manifest.json"), jobs.Manifest).config
    cli("preprocess", saved(config, tmp_path))
    assert len(list((tmp_path / "out/prepared/_tables").iterdir())) == 1


def parsed(cells, size=3):
    context = ParseContext(FileFormat(decimal=",", missing=["0"]))
    return vectors.parse(mixed.from_values("v", cells), size, context).to_pylist(), context.problems


@pytest.mark.parametrize(
    "cell",
    [
        [0.5, -1.25, 0],
        np.array([0.5, -1.25, 0], np.float32),
        "[0.5, -1.25, 0.0]",
        "[ 5.0e-01 -1.25e+00\n  0.0e+00]",
        "{0.5,-1.25,0}",
        "array([ 0.5 , -1.25,  0.  ], dtype=float32)",
        "[np.float32(0.5), np.float32(-1.25), np.float32(0.0)]",
        "0.5 -1.250 0",
        "0.5|-1.25|0",
    ],
    ids=str,
)
def test_a_vector_is_the_same_however_it_is_written(cell):
    assert parsed([cell, None]) == ([[0.5, -1.25, 0], []], {})
    assert parsed([cell, [1, 2, 3], ""]) == ([[0.5, -1.25, 0], [1, 2, 3], []], {})


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ([1, 2], "has 2 numbers, but its size is 3"),
        ([1, float("nan"), 2], "not a finite number"),
        ([1, 1e39, 2], "not a finite number"),
        ("[0.1 ... 0.3]", "is not a number"),
        ("1,5 2,5 3,5", "has 6 numbers"),
    ],
)
def test_a_wrong_vector_is_a_bad_row(cell, message):
    found, problems = parsed([[1, 2, 3], cell])
    assert found == [[1, 2, 3], []]
    assert list(problems) == [1]
    assert message in problems[1]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Synthetic requests in which a click follows the item's vector, and no item comes twice."""
    folder, draw = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    items = np.arange(6000)
    embedding = draw.normal(size=(len(items), 24)).astype(np.float32) * 0.05 + 3
    good = (embedding[:, :4] - 3).sum(1) / 0.1 + draw.logistic(size=len(items)) * 0.5 > 0.5
    tags = [[f"t{item % 3}", "all"] for item in items]
    side = {"id": items, "text": embedding, "tags": tags, "price": items % 7 * 1.5}
    pl.DataFrame(side).write_parquet(folder / "items.parquet")
    shown = items.reshape(-1, 4)
    log = {"request": np.arange(len(shown)), "user": draw.integers(9, size=len(shown))}
    log |= {"shown": shown.tolist(), "clicks": [row[good[row]].tolist() for row in shown]}
    pl.DataFrame(log).write_parquet(folder / "log.parquet")
    return folder


def shop_config(shop, output, **changes):
    data = {"train": str(shop / "log.parquet"), "label": "clicked", "explode": {"item": "shown"}}
    data["join"] = [{"table": str(shop / "items.parquet"), "key": {"item": "id"}}]
    data["derive"] = {"clicked": "array_contains(clicks, item)", "length": "array_length(shown)"}
    dense = ["price", "length", {"name": "text", "size": 24}]
    settings = {"data": data, "features": {"dense": dense, "sparse": ["user", "tags"]}}
    return configured(settings, output, train__precision="fp32", **changes)


@pytest.mark.parametrize("model", ["lr", "ffm"])
def test_a_shallow_model_learns_from_a_vector_too(model, shop, tmp_path):
    assert train(shop_config(shop, tmp_path, model__name=model))["test"]["auc"] > 0.8


@pytest.fixture(scope="module")
def trained(shop):
    metrics = train(config := shop_config(shop, shop / "out"))
    export(config.output, str(shop / "bundle"))
    return metrics, clickrank.load(shop / "bundle")


def test_the_bundle_explodes_and_joins_as_training_did(trained, shop, tmp_path):
    (metrics, model), log = trained, pl.read_parquet(shop / "log.parquet")
    assert metrics["test"]["auc"] > 0.8
    assert metrics["unmatched"] == {str(shop / "items.parquet"): 0}
    expected = model.predict(log.drop("clicks"))
    logits = np.log(expected / (1 - expected))
    assert np.abs(scored_rows(shop / "out")[0][:, None] - logits).min(axis=1).max() < 1e-4
    keep = ["--keep", "request", "--keep", "item", "--keep", "price"]
    cli("predict", shop / "bundle", shop / "log.parquet", "--to", tmp_path / "p.parquet", *keep)
    found = pl.read_parquet(tmp_path / "p.parquet")
    np.testing.assert_allclose(found["probability"], expected, atol=1e-6)
    assert found.row(9)[:3] == (2, 9, 3.0)
    request = log.row(2, named=True)
    np.testing.assert_allclose(model.predict([request]), expected[8:12], atol=1e-6)
    ranking = model.rank({"user": request["user"]}, [{"item": item} for item in request["shown"]])
    np.testing.assert_allclose([p for _, p in sorted(ranking)], expected[8:12], atol=1e-6)
    assert model.columns == ["user", "item"]


def test_a_joined_column_that_is_sent_is_used_as_sent(trained, shop):
    _, model = trained
    side = pl.read_parquet(shop / "items.parquet").drop("id").to_dicts()
    first, second = model.predict([{"user": 1, "item": n, "length": 4} for n in (0, 1)])
    rows = [{"item": 0} | side[1], {"item": "new"} | side[0], {"item": 1, "price": None}, side[1]]
    found = model.predict([{"user": 1, "length": 4} | row for row in rows])
    np.testing.assert_allclose(found, [second, first, second, second], atol=1e-6)
    assert abs(first - second) > 0.01
    with pytest.raises(UserError, match=r"'iten' is no feature.*Did you mean 'item'"):
        model.predict([{"user": 1, "iten": 0}])
    with pytest.raises(UserError, match="leaves out 'shown'"):  # its length is a feature
        model.predict([{"user": 1, "item": 0}])
    with pytest.raises(UserError, match="Row 1: it leaves out 'item'"):
        model.rank({"user": 1}, [{"item": 0}, {}])
    with pytest.raises(UserError, match="no column 'shown'"):
        model.predict(pl.DataFrame({"user": [1]}))


def test_explain_and_inspect_show_a_vector_and_a_join(trained, shop):
    assert cli("explain", shop / "bundle", shop / "log.parquet").stdout.split("\n")[2][:4] == "text"
    shown = cli("inspect", shop / "out").stdout
    assert "items.parquet: 0.00% of rows" in shown
    assert "vector" in shown


def test_a_run_goes_on_after_its_side_table_has_expired_but_not_after_it_changed(shop, tmp_path):
    (table := tmp_path / "items.parquet").write_bytes((shop / "items.parquet").read_bytes())
    changes = {"data__join__0__table": str(table), "model__name": "lr", "train__epochs": 1}
    first = train(config := shop_config(shop, tmp_path / "out", **changes))
    pl.read_parquet(table).with_columns(pl.col("price") + 1).write_parquet(table)
    with pytest.raises(UserError, match="other rows"):
        train(config)
    cli("evaluate", saved(config, tmp_path))
    table.unlink()
    assert train(config)["test"]["auc"] == pytest.approx(first["test"]["auc"])
    export(config.output, str(tmp_path / "bundle"))
    assert len(clickrank.load(tmp_path / "bundle").predict([{"user": 1, "shown": [0]}])) == 1


def test_a_list_of_thousands_is_not_copied_for_each_of_its_candidates(trained):
    _, model = trained
    request = {"user": 1, "shown": list(range(6000))}
    with patch.object(lists, "split", wraps=lists.split) as split:
        scores = model.predict([request])
        ranking = model.rank({"user": 1}, [{"item": item} for item in request["shown"]])
    np.testing.assert_allclose([p for _, p in sorted(ranking)], scores, atol=1e-6)
    shown = [call.args[0] for call in split.call_args_list if call.args[0].name == "shown"]
    assert max(map(len, shown)) == 1


def test_a_bad_cell_of_a_side_table_is_said_to_be_one(tmp_path):
    with pytest.raises(UserError, match=r"'ten' is not a number .*joined by data\.join\.0"):
        prices(tmp_path, "item,price\n1,ten\n")


@pytest.mark.parametrize(
    ("explode", "sparse", "message"),
    [
        ({"item": "shown", "clicked": "flags"}, ["item"], "already has a column 'item'"),
        ({"one": "shown", "clicked": "flags"}, ["one", "flags"], "is the list of a label"),
    ],
)
def test_an_explosion_that_would_mislead_is_refused(explode, sparse, message, tmp_path):
    files = {"log.csv": 'item,shown,flags\n7,"[4,5]","[0,1]"\n'}
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, files, {"sparse": sparse}, ["label"], explode=explode)


def test_a_null_list_has_no_candidates_at_scoring_either(trained):
    _, model = trained
    rows = [{"user": 1, "shown": None}, {"user": 1, "shown": [1, 2]}]
    assert [len(model.predict(given)) for given in (rows, pl.DataFrame(rows))] == [2, 2]
    ranking = model.rank({"user": 1, "shown": np.array([1, 2])}, [{"item": 1}, {"item": 2}])
    np.testing.assert_allclose([p for _, p in sorted(ranking)], model.predict(rows), atol=1e-6)


def test_a_spreadsheets_day_numbers_do_not_pass_for_the_times_of_versions(tmp_path):
    log = "time,item,clicked\n2024-03-15,1,0\n2024-03-21,1,1\n"
    with pytest.raises(UserError, match="as_of holds a spreadsheet's serials"):
        prices(tmp_path, "item,since,price\n1,45365,10\n1,45371,12\n", log, as_of="since")
