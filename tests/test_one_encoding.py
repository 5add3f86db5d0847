"""A row's encoding depends on that row and the stored encoder alone."""

import json
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

import clickrank
from clickrank.jobs import predict
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.ids import hash_of
from clickrank.pipeline.encoding.notation import Notation
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import create_app
from clickrank.pipeline.serving.inputs import as_frame
from clickrank.pipeline.sources import Piece, find_files, read_piece
from tests.support.data import encode, manifest_of, prepared
from tests.support.logs import configured

LIST = {"kind": "ids", "is_list": True}


def outcomes(encoder, frame, hints):
    """For each row, its encoded values or that it is refused."""
    table, problems = encoder.encode(frame, hints)
    return ["refused" if i in problems else repr(row) for i, row in enumerate(table.to_pylist())]


def from_memory(encoder, rows):
    return outcomes(encoder, *as_frame(rows, encoder.wanted))


def from_file(encoder, path):
    (file,) = find_files([str(path)], "log")
    chunks = read_piece(Piece(file, 0, file.size), encoder.written, encoder.wanted)
    return [row for c in chunks if len(c.frame) for row in outcomes(encoder, c.frame, c.hints)]


def from_json(encoder, rows, folder):
    (folder / "a.jsonl").write_text("".join(f"{json.dumps(row, default=str)}\n" for row in rows))
    return from_file(encoder, folder / "a.jsonl")


TRICKY = [
    *["1,5", "2.5", "1.234", "1,234", "1.234,5", "1,234.5", "1 234", "1e3", "-0.0", "7.00", "-1"],
    *["01/02/2024", "13/02/2024", "02/13/2024", "20240201", "20240201.0", "1711379040.5"],
    *["2024-03-25 15:04:05.123456789", "2024-03-25T15:04:05+02:00", "0001-01-01T00:00:00"],
    *["True", "true", "", " ", "NULL", "NA", "a|b", "a:0.5|b:1,5", "[1, 2]", "[1 2.5]", "[a, b]"],
    *["['a', 1, true]", '["a", 1.50, true]', "[1e5]", "{1,2}", "[", "\ud800"],
]
SCALARS = (
    st.sampled_from(TRICKY)
    | st.text("0123456789.,-/ :[]'e", max_size=11)
    | st.sampled_from([None, True, False, 0, -1, 1.234, 2.0**53, 2**53 + 1, 2**64, 20240201])
    | st.integers()
    | st.floats()
)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.just({"x": 1}) | st.just([[1]])
COLUMNS = [
    *(
        Column(kind=k, source="a")
        for k in ("label", "weight", "time", "date", "number", "id", "text")
    ),
    Column(source="a", **LIST),
    Column(source="a", separator="|", weight_separator=":", **LIST),
    Column(source="b", separator="|", weights="a", **LIST),
    Column(kind="ids", source="b", weights="a"),
]
NOTATIONS = st.sampled_from(
    [Notation(), Notation(decimal=",", thousands=".", day_first=True), Notation(decimal="")]
)
WRITTEN = st.sampled_from([FileFormat(), FileFormat(decimal=",", missing=["-1", "NA"])])


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: column.name)
@given(st.lists(VALUES, min_size=2, max_size=6), NOTATIONS, WRITTEN)
def test_any_row_encodes_the_same_alone_and_in_any_batch(
    column, tmp_path, values, notation, written
):
    encoder = Encoder(written=written, columns=[column], notations={"a": notation})
    rows = [{"a": value, "b": "x"} for value in values]
    alone = [from_memory(encoder, [row])[0] for row in rows]
    assert from_memory(encoder, rows) == alone
    assert from_json(encoder, rows, tmp_path) == alone
    assert from_json(encoder, rows[:1], tmp_path) == alone[:1]


WORDS = st.text("abT,;\"' \\\né1", max_size=6).map("x{}x".format)
MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2200, 1, 1))
WHOLE = st.integers(-(2**53) + 1, 2**53 - 1)
TYPES = {
    "text": (WORDS, pa.string(), ["id"]),
    "flag": (st.booleans(), pa.bool_(), ["id", "number"]),
    "count": (WHOLE, pa.int64(), ["id", "number"]),
    "whole": (WHOLE.map(float), pa.float64(), ["id", "number"]),
    "price": (st.floats(allow_nan=False) | st.just(1.234), pa.float64(), ["number"]),
    "exact": (st.decimals(-1e6, 1e6, places=3), pa.decimal128(12, 3), ["id", "number"]),
    "wide": (st.integers(0, 10**50).map(Decimal), pa.decimal256(60, 2), ["id"]),
    "moment": (MOMENTS, pa.timestamp("us"), ["date"]),
    "day": (MOMENTS.map(datetime.date), pa.date32(), ["id", "date"]),
    "epoch": (st.integers(10**9, 2 * 10**12), pa.int64(), ["date"]),
    "tags": (st.lists(WORDS, max_size=3), pa.list_(pa.string()), ["ids"]),
    "items": (st.lists(st.integers(0, 2**63 - 1), max_size=3), pa.list_(pa.int64()), ["ids"]),
}
EVERY_TYPE = Encoder(
    written=FileFormat(),
    notations={},
    columns=[
        Column(kind=kind, source=name, is_list=kind == "ids")
        for name, (_, _, kinds) in TYPES.items()
        for kind in kinds
    ],
)


@settings(max_examples=100)
@given(
    st.lists(
        st.fixed_dictionaries({n: values | st.none() for n, (values, _, _) in TYPES.items()}),
        min_size=1,
        max_size=4,
    ).filter(lambda rows: all(row["text"] for row in rows))
)
def test_any_row_encodes_the_same_from_every_format(tmp_path, rows):
    table = pa.Table.from_pylist(rows, pa.schema({n: kind for n, (_, kind, _) in TYPES.items()}))
    pq.write_table(table, tmp_path / "a.parquet")
    pd.DataFrame(rows, dtype=object).to_csv(tmp_path / "pandas.csv", index=False)
    narrow = table.set_column(6, "wide", table["wide"].cast(pa.string()))
    expected = [from_memory(EVERY_TYPE, [row])[0] for row in rows]
    assert "refused" not in expected
    assert from_memory(EVERY_TYPE, rows) == expected
    assert from_memory(EVERY_TYPE, table) == expected
    assert from_memory(EVERY_TYPE, pl.DataFrame(narrow)) == expected
    assert from_memory(EVERY_TYPE, pd.DataFrame(rows, dtype=object)) == expected
    assert from_file(EVERY_TYPE, tmp_path / "a.parquet") == expected
    assert from_file(EVERY_TYPE, tmp_path / "pandas.csv") == expected
    assert from_json(EVERY_TYPE, rows, tmp_path) == expected


def encoder_of(kind, **written):
    return Encoder(
        written=FileFormat(**written), columns=[Column(kind=kind, source="a")], notations={}
    )


def values_of(encoder, values):
    table, problems = encoder.encode(*as_frame([{"a": v} for v in values], encoder.wanted))
    assert problems == {}
    return table[0].to_pylist()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("true", [True, np.True_, "true", "True", "TRUE"]),
        ("false", [False, "false", "False", "FALSE"]),
        ("12", [12, 12.0, np.uint8(12), Decimal("12.00"), "12", "12.0", "12.000", b"12"]),
        ("0", [0, -0.0, "-0.0"]),
        (str(2**70), [2**70, Decimal(2**70), str(2**70)]),
        ("2024-03-01", [date(2024, 3, 1)]),
        (
            "2024-03-01 12:00:00",
            [
                datetime(2024, 3, 1, 12),
                datetime(2024, 3, 1, 14, tzinfo=timezone(timedelta(hours=2))),
                np.datetime64("2024-03-01T12:00", "ns"),
                pd.Timestamp("2024-03-01 12:00", tz=UTC),
            ],
        ),
        (str(UUID(int=5)), [UUID(int=5)]),
        ("", [None, float("nan"), pd.NA, pd.NaT]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_value_has_one_hash(text, values):
    assert values_of(encoder_of("id"), values) == [hash_of(text)] * len(values)


def test_other_text_stays_as_written_and_an_inexact_float_is_no_id_anywhere():
    texts = ["yes", "t", "1", "Yes", "1.50", "1.5", "01", "1e3"]
    encoder = encoder_of("id")
    assert values_of(encoder, texts) == list(map(hash_of, texts))
    for rows in ([{"a": 2.0**53}], pl.DataFrame({"a": [2.0**53]}), pd.DataFrame({"a": [2.0**53]})):
        assert from_memory(encoder, rows) == ["refused"]
    narrow = np.array([0.1, 2**25], np.float32)
    in_dicts = from_memory(encoder, [{"a": value} for value in narrow])
    assert (
        in_dicts == from_memory(encoder, pl.DataFrame({"a": narrow})) and in_dicts[1] == "refused"
    )


def test_a_typed_number_is_never_parsed_again(tmp_path):
    right = pytest.approx([1.234, 1.5, 1.234])
    for encoder in (encoder_of("number"), encoder_of("number", decimal=",")):
        assert values_of(encoder, [1.234, "1,5", Decimal("1.234")]) == right
    weighted = Column(kind="ids", source="b", weights="a")
    encoder = Encoder(written=FileFormat(decimal=","), columns=[weighted])
    rows = [{"a": value, "b": "x"} for value in (1.234, [1.234], "[1.234]", "1,234")]
    table, _ = encoder.encode(*as_frame(rows, encoder.wanted))
    assert [weight for (weight,) in table[1].to_pylist()] == pytest.approx([1.234] * 4)


def test_a_number_that_stands_for_missing_does_so_in_any_type_but_not_as_a_label():
    assert np.isnan(values_of(encoder_of("number", missing=["-1"]), [-1, -1.0, "-1", "-1.0"])).all()
    assert np.isnan(encode("number", [-1], missing=["-1"])[0]).all()
    assert values_of(encoder_of("label", missing=["0"]), [0, "0"]) == [0, 0]


@pytest.mark.parametrize(
    ("printed", "items"),
    [
        *((text, [0, 1, 20]) for text in ["[ 0  1 20]", "[ 0.  1. 20.]", "[0, 1, 20]", "[0,1,20]"]),
        *((text, [0, 1, 20]) for text in ["{0,1,20}", "(0, 1, 20)", "{0, 1, 20}", "[ 0  1\n 20]"]),
        ("array([ 0,  1, 20], dtype=int32)", [0, 1, 20]),
        ("[np.int64(0), np.int64(1), np.int64(20)]", [0, 1, 20]),
        ("WrappedArray(0, 1, 20)", [0, 1, 20]),
        ("[1.e+00 2.e+05]", [1, 200_000]),
        *(
            (text, ["a b", "c"])
            for text in ["['a b' 'c']", "[a b, c]", '{"a b",c}', "('a b', 'c')"]
        ),
        ("""["it's", 'a "b"', 'c\\\\d', 'e,f']""", ["it's", 'a "b"', "c\\d", "e,f"]),
        ("[np.str_('a'), None, nan]", ["a"]),
        ("[ True False]", [True, False]),
        ("(7,)", [7]),
        *(
            (f"[{', '.join(ids)}]", ids)
            for ids in (["12e4", "5678"], ["1234e567"], ["1.10", "1.1"], ["1.10", "a"])
        ),
        *((text, []) for text in ["[]", "{}", "()", "set()", "array([], dtype=int64)"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lists_as_tools_print_them_give_the_ids_of_the_typed_list(printed, items):
    expected, _ = encode("ids", [items], pl.List(pl.Series(items).dtype), column={"is_list": True})
    assert encode("ids", [printed], column={"is_list": True}) == (expected, {})


@pytest.mark.parametrize(
    "printed", [str(np.arange(2000)), "[1, 2, ...]", "[[1], [2]]", '{"a": 1}', "[(1, 2), (3, 4)]"]
)
def test_a_shortened_or_nested_list_is_refused(printed):
    assert list(encode("ids", [printed], column={"is_list": True})[1]) == [0]


def test_text_that_only_looks_like_a_list_is_one_id():
    texts = ["[100,1k)", "(none)", "a, b"]
    assert encode("ids", texts, column={"is_list": True}) == ([[hash_of(t)] for t in texts], {})


def test_brackets_belong_to_the_ids_of_a_list_with_a_separator_of_its_own():
    found, _ = encode(
        "ids", ["(1,2)|[a]", "(1,2)", "[ 1 2]"], column={"separator": "|", "is_list": True}
    )
    assert found == [list(map(hash_of, items)) for items in (["(1,2)", "[a]"], ["(1,2)"], "12")]


def european_log(folder, rows=400_000):
    """Only its first rows show the decimal mark, and only one other the order of day and month."""
    row = pl.int_range(rows)
    pl.select(
        y=row % 2,
        price=pl.when(row < 50).then(pl.lit("1,5")).otherwise(pl.lit("1,234")),
        day=pl.when(row == rows // 2 + 77)
        .then(pl.lit("13/02/2024"))
        .otherwise(pl.lit("01/02/2024")),
        id=row,
    ).write_csv(folder / "log.tsv", separator="\t")
    data = {"train": folder / "log.tsv", "label": "y", "time": "day"}
    return {"data": data, "features": {"dense": ["price"], "sparse": ["id"]}}


def test_notation_is_settled_once_for_the_whole_log(tmp_path):
    config = configured(european_log(tmp_path), tmp_path / "out")
    notations = manifest_of(config).encoder.notations
    assert (notations["price"].decimal, notations["day"].day_first) == (",", True)
    frame = prepared(config)
    assert frame["number_price"].unique().sort().to_list() == pytest.approx([1.234, 1.5])
    assert pl.from_epoch(frame["time"], "us").dt.month().unique().to_list() == [2]


def test_a_bundle_reads_booleans_and_numbers_as_its_training_log_wrote_them(tmp_path):
    draw = np.random.default_rng(0)
    member, price = draw.random(3000) < 0.5, np.round(draw.lognormal(0.3, 0.5, 3000), 3)
    clicked = draw.logistic(size=3000) < 3 * member - 1.5 + np.log(price)
    rows = pd.DataFrame({"y": clicked, "member": member, "price": price})
    rows.to_csv(log := tmp_path / "log.csv", sep=";", decimal=",", index=False)
    settings = {
        "data": {"train": log, "label": "y"},
        "model": {"name": "lr"},
        "output": tmp_path / "out",
    }
    settings["features"] = {"sparse": ["member"], "dense": ["price"]}
    clickrank.run(settings)
    clickrank.export(settings, tmp_path / "bundle")
    scorer = clickrank.load(tmp_path / "bundle")
    predict.main(str(tmp_path / "bundle"), str(log), str(tmp_path / "p.csv"), [], 0, [])
    expected = pl.read_csv(tmp_path / "p.csv")["probability"].to_numpy()
    assert expected[member].mean() > 0.7 > 0.3 > expected[~member].mean()
    client = TestClient(create_app(Follower(str(tmp_path / "bundle")), 10_000, 10**6))
    served = client.post("/predict", json={"rows": rows.to_dict("records")}).json()["probabilities"]
    for found in (served, scorer.predict(pl.read_csv(log, separator=";", decimal_comma=True))):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    typed, text = ({"member": True, "price": price} for price in (1.234, "1,234"))
    assert scorer.predict([text]) == scorer.predict([typed])
    with pytest.raises(UserError, match=r"'1\.234' can be read two ways"):
        scorer.predict([typed | {"price": "1.234"}, typed | {"price": "2.5"}])


def test_a_later_day_may_settle_what_was_open_but_changes_no_reading():
    first = Notation(decimal=",")
    assert first.extended(Notation(decimal=".", thousands=",")) == first
    later = Notation(decimal=",", thousands=".", day_first=False)
    assert first.extended(later) == later == later.extended(Notation(day_first=True))


@pytest.mark.parametrize(
    ("price", "views", "expected"),
    [
        ("1,500.25", "2,000", 2000),
        ("1.500,25", "2.000", 2000),
        ("0,5", "2,125", 2.125),
        ("0,5", "2.000", None),
    ],
)
def test_a_column_that_shows_nothing_goes_by_the_others(price, views, expected, tmp_path):
    (tmp_path / "a.tsv").write_text(f"y\tprice\tviews\n1\t{price}\t{views}\n")
    data = {"train": tmp_path / "a.tsv", "label": "y"}
    config = configured({"data": data, "features": {"dense": ["price", "views"]}}, tmp_path / "out")
    if expected:
        assert prepared(config)["number_views"].to_list() == [expected]
    else:
        with pytest.raises(UserError, match="can be read two ways"):
            prepared(config)
