"""What is read from a JSON record does not depend on the other records of its file."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.sources import Piece, Wanted, find_files, mixed, read_piece
from clickrank.pipeline.sources.json_lines import SAMPLE_LINES
from clickrank.pipeline.sources.packs import read_pack


def column(folder, records, name):
    """The column as text, which must be the same whether or not the file is part of a pack."""
    folder.mkdir(exist_ok=True)
    for file, own in (("a", [{name: "first"}]), ("b", records)):
        lines = (json.dumps({"y": 1} | record) + "\n" for record in own)
        (folder / f"{file}.jsonl").write_text("".join(lines))
    files, wanted = find_files([str(folder)], "data.train"), Wanted(["y", name])
    chunks = read_piece(Piece(files[1], 0, files[1].size), FileFormat(), wanted)
    found = [cell for chunk in chunks for cell in mixed.to_text(chunk.frame[name])]
    pack = read_pack(files, FileFormat(), wanted)
    assert pack is None or mixed.to_text(pack.frame[name]).to_list() == ["first", *found]
    return found


@pytest.mark.parametrize(
    ("name", "record"),
    [
        ("coupon", {"coupon": "a"}),
        ("coupon", {"Coupon": "a"}),
        ("coupon_code", {" Coupon-Code": "a"}),
        ("ad.coupon", {"ad.coupon": "a"}),
        ("ad.coupon", {"Ad": {"COUPON": "a"}}),
        ("café", {"Café": "a"}),
    ],
)
@pytest.mark.parametrize("before", [0, SAMPLE_LINES - 1, SAMPLE_LINES])
def test_a_field_is_found_however_late_it_first_appears(name, record, before, tmp_path):
    assert column(tmp_path, [{}] * before + [record], name) == [None] * before + ["a"]


FORMS = [({"a": {"b": "nested"}}, "nested"), ({"a.b": "flat"}, "flat"), ({"a": {}}, None)]


@given(st.lists(st.sampled_from(FORMS), min_size=1))
def test_some_records_may_nest_what_others_write_with_dots(tmp_path, rows):
    records, expected = zip(*rows, strict=True)
    assert column(tmp_path, records, "a.b") == list(expected)


IN_THE_US = [{}, {"sort": "country"}, {"geo": {"country": "FR"}}, {"country": None}]


@given(st.lists(st.sampled_from([*IN_THE_US, {"country": "DE"}, {"country": 49}]), min_size=1))
def test_a_folders_key_stands_in_for_each_record_that_has_no_value(tmp_path, records):
    expected = [str(record.get("country") or "US") for record in records]
    assert column(tmp_path / "country=US", records, "country") == expected
