"""Cells to hashes, numbers, labels and times."""

import math
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
import xxhash
from hypothesis import assume, example, given
from hypothesis import strategies as st

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.context import MISSING_IDS, ParseContext
from clickrank.pipeline.encoding.numbers import parse_many
from tests.support.data import encode


def standard(text):
    return int(np.uint64(xxhash.xxh3_64_intdigest(text.encode())).view(np.int64))


def clean(kind, cells, *args, **options):
    values, problems = encode(kind, cells, *args, **options)
    assert problems == {}
    return values


@given(st.lists(st.text(max_size=300), min_size=1))
def test_an_id_is_the_xxh3_of_its_text_whatever_its_neighbours(cells):
    respelt = [*MISSING_IDS, "True", "TRUE", "False", "FALSE"]
    assume(not any(c != c.strip(" ") or re.search(r"\.0+$", c) or c in respelt for c in cells))
    assert clean("id", cells) == [standard(cell) for cell in cells]
    assert clean("id", [*cells, " padded ", "7.0", None])[:-3] == [standard(c) for c in cells]


@given(st.integers(-(2**63), 2**63 - 1))
def test_an_integer_has_one_hash_in_every_encoding(value):
    forms = [(value, pl.Int64), (str(value), pl.String), (str(value), pl.Categorical)]
    forms += [(str(value).encode(), pl.Binary), (Decimal(value), pl.Decimal(38, 0))]
    forms += [(f"{value}.0", pl.String), (f" {value}", pl.String)]
    forms += [(float(value), pl.Float64)] * (abs(value) < 2**53)
    for cell, dtype in forms:
        assert clean("id", [cell, None], dtype) == [standard(str(value)), standard("")]


def test_ids_that_a_float_would_merge_stay_apart():
    cells = ["16777216", "16777217", "9007199254740993", "9007199254740992", "00001e10", "1e10"]
    cells += ["10000000000", "007", "7", "NA", "None", ""]
    assert len(set(clean("id", cells))) == len(cells)
    assert "too large" in encode("id", [2.0**53], pl.Float64)[1][0]
    assert "too large" in encode("id", [2.0**24], pl.Float32)[1][0]


def test_missing_ids_are_one_id():
    assert set(clean("id", [None, "", " ", "NULL", "\\N", "nan", "NA"], missing=["NA"])) == {
        standard("")
    }


@given(st.lists(st.lists(st.text("abc123", min_size=1, max_size=4), max_size=5), min_size=1))
def test_lists_are_the_same_however_they_are_written(lists):
    expected = [[standard(item) for item in items] for items in lists]
    column = {"is_list": True, "separator": "|"}
    assert clean("ids", lists, pl.List(pl.String), column=column) == expected
    assert clean("ids", ["|".join(items) for items in lists], column=column) == expected
    assert clean("ids", [" | ".join(items) + "|" for items in lists], column=column) == expected
    assert clean("ids", [str(items) for items in lists], column=column) == expected
    assert (
        clean("ids", [str(items).replace("'", '"') for items in lists], column=column) == expected
    )


def test_a_list_is_no_single_id_and_has_a_limit():
    assert "list: true" in encode("id", [["a"]])[1][0]
    column = {"is_list": True, "separator": "|"}
    assert "limit of 10,000" in encode("ids", ["a", "a|" * 10_001], column=column)[1][1]


def test_every_number_is_finite_or_missing():
    values = clean("number", ["-3", "0", "", "NaN", "inf", "-inf", "1e308", "1E+05", "N/A", " 2 "])
    assert [i for i, value in enumerate(values) if math.isnan(value)] == [2, 3, 8]
    assert not np.isinf(values).any()
    assert values[:2] + values[7:8] + values[9:] == [-3, 0, 1e5, 2]


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_numbers_survive_text(values):
    assert clean("number", list(map(repr, values))) == values == clean("number", values, pl.Float64)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,5", "1,250", "1.234,5"], {"semicolons": True}, [1.5, 1.25, 1234.5]),
        (["1,250"], {"semicolons": True}, [1.25]),
        (["1.5", "1.250"], {"semicolons": True}, [1.5, 1.25]),
        (["1,234.5", "2,000"], {}, [1234.5, 2000]),
        (["1,234,567", "2,000"], {}, [1234567, 2000]),
        (["0,5", "2,125"], {}, [0.5, 2.125]),
        (["1 234,5", "\u22123"], {}, [1234.5, -3]),
        (["1,234"], {"decimal": "."}, [1234]),
        (["1.234"], {"decimal": ","}, [1234]),
        (["true", "No"], {}, [1, 0]),
    ],
)
def test_numbers_as_people_write_them(cells, options, expected):
    assert clean("number", cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "options", "words"),
    [
        (["1,234"], {}, "data.decimal"),
        (["1.234"], {"semicolons": True}, "data.decimal"),
        (["1.234", "1,5", "2.5"], {}, "data.decimal"),
        (["1,5"], {"decimal": "."}, "not a number"),
        (["12 kg"], {}, "not a number"),
    ],
)
def test_doubtful_numbers_are_refused(cells, options, words):
    assert words in encode("number", cells, **options)[1][0]


def test_labels():
    assert clean("label", ["1", "1.0", "TRUE", " yes", "0", "false", "No", "-1"]) == [1] * 4 + [
        0
    ] * 3 + [-1]
    assert clean("label", [True, False]) == [1, 0]
    assert list(encode("label", ["1", "2", "", "0.5", "maybe", None])[1]) == [1, 2, 3, 4, 5]


MOMENT = datetime(2024, 3, 25, 15, 4, tzinfo=UTC)


@pytest.mark.parametrize(
    "cell",
    [
        *["2024-03-25 15:04:00", "2024-03-25T15:04:00Z", "2024-03-25T17:04:00.000+02:00"],
        *["2024-03-25 15:04", "2024/03/25 15:04:00", "2024-03-25 09:34:00 -0530"],
        *["2024-03-25 15:04:00 UTC", "25.03.2024 15:04", "25/03/2024 15:04", "3/25/24 3:04 PM"],
        *["Mon, 25 Mar 2024 15:04:00 GMT", "March 25, 2024 3:04 pm", "25/Mar/2024:15:04:00 +0000"],
        *["1711379040", "1711379040.0", "1711379040000", "1711379040000000000", "20240325150400"],
        *[1711379040, 1711379040000.0, MOMENT, MOMENT.replace(tzinfo=None)],
    ],
    ids=str,
)
def test_times_as_people_write_them(cell):
    assert clean("time", [cell]) == [MOMENT.timestamp() * 1e6]


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 21 * 10**12), min_size=1))
@example([20240201, 1_700_000_000])
@example([1_700_000_000 * 10**power for power in (0, 3, 6, 9)])
def test_an_integer_is_the_same_time_as_its_digits(numbers):
    assert encode("time", numbers, pl.Int64) == encode("time", list(map(str, numbers)))


POINTED = st.from_regex(r"[-+]?[0-9]{0,4}(\.[0-9]{0,4})?(e1)?", fullmatch=True) | st.just("1.234")


@given(st.lists(st.tuples(POINTED, POINTED), min_size=1, max_size=4))
def test_plain_numbers_show_their_notation_as_they_do_beside_a_word(rows):
    """A word such as `NA` sends a column down the slow path, and shows nothing itself."""
    found = []
    for own in (rows, [*rows, ("NA", "NA")]):
        context = ParseContext(FileFormat(), notations={}, signs={})
        values = parse_many(pl.DataFrame(own, orient="row").get_columns(), context)
        found.append((context.signs, context.problems, values[:, : len(rows)].tobytes()))
    assert found[0] == found[1]


def test_dates_and_patterns():
    midnight = [datetime(2024, 2, 1, tzinfo=UTC).timestamp() * 1e6]
    assert clean("date", [date(2024, 2, 1)]) == clean("date", ["20240201"]) == midnight
    assert clean("date", ["24020100"], time_format="%y%m%d%H") == midnight
    assert clean("date", ["01/02/2024"], day_first=True) == midnight
    assert clean("date", ["01/02/2024", "13/02/2024"])[:1] == midnight
    assert "data.day_first" in encode("date", ["01/02/2024"])[1][0]
    assert "data.time_format" in encode("date", ["24020100"])[1][0]
    assert list(encode("time", ["2024-02-30", "", "soon", "2024-02-01 25:00"])[1]) == [0, 2, 3, 1]


@given(
    st.lists(st.text(max_size=30) | st.text("0123456789-/.:, T+eE[]\"'|", max_size=25), min_size=1)
)
def test_no_cell_crashes_any_reader(cells):
    for kind in ("label", "weight", "time", "date", "number", "id", "text"):
        assert len(encode(kind, cells)[0]) == len(cells)
    column = {"is_list": True, "separator": "|", "weight_separator": ":"}
    assert len(encode("ids", cells, column=column)[0]) == len(cells)
