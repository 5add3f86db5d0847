"""Dicts of plain values skip the frame, and must get exactly what the parsers would give them."""

import enum
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clickrank
from clickrank.jobs.train import train
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding import ids, numbers
from clickrank.pipeline.encoding.context import MISSING_IDS, ParseContext
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.serving.plain import PlainEncoder
from clickrank.pipeline.serving.skew import Tally
from clickrank.pipeline.sources import dicts, mixed
from clickrank.pipeline.training.export import export
from tests.support.events import START, feed, feed_config


class Colour(str, enum.Enum):  # noqa: UP042
    RED = "red"


TRICKY = [*MISSING_IDS, "", " ", "7.0", "-0.00", "v1.0", "10.0.0.1", "True", "None", "a\0b", "é "]
PLAIN_IDS = st.none() | st.booleans() | st.integers() | st.sampled_from(TRICKY)
PLAIN_IDS |= st.text(" .0-7a\0", max_size=5)
PLAIN_NUMBERS = st.none() | st.booleans() | st.integers() | st.floats()
MISSING = st.sampled_from([[], ["-1", "7", "true"]])


def context_of(missing):
    return ParseContext(FileFormat(missing=missing), dicts.HINTS)


@settings(max_examples=300)
@given(st.lists(PLAIN_IDS, min_size=1, max_size=6), MISSING, st.sampled_from([1, 1, 2001]))
def test_plain_ids_are_hashed_as_the_parser_hashes_them(values, missing, repeats):
    values *= repeats
    found = ids.hash_plain_values(values, context := context_of(missing))
    with patch.object(ids, "FEW_CELLS", 0):
        (expected,) = ids.hash_ids([mixed.from_values("id", values)], context)
    if found is None:
        assert any("\0" in str(v) or (missing and isinstance(v, bool)) for v in values)
    else:
        assert found.tolist() == expected.tolist()


@settings(max_examples=300)
@given(st.lists(PLAIN_NUMBERS, min_size=1, max_size=6), MISSING)
def test_plain_numbers_are_read_as_the_parser_reads_them(values, missing):
    (expected,) = numbers.parse_many([mixed.from_values("x", values)], context_of(missing))
    np.testing.assert_array_equal(numbers.parse_plain_values(values, context_of(missing)), expected)


@pytest.mark.parametrize(
    "value", [7.0, b"a", [1], {}, Colour.RED, "\ud800", np.int64(1)], ids=ascii
)
def test_any_other_id_is_left_to_the_parser(value):
    assert ids.hash_plain_values(["a", value], context_of([])) is None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A synthetic feed with two side tables, in one of which a cell is bad."""
    folder, log = tmp_path_factory.mktemp("plain"), feed(400)
    log.with_columns(price=pl.col("item") % 5, shop=pl.col("item") % 3).write_parquet(
        folder / "log.parquet"
    )
    users = {"user": [f"u{n}" for n in range(40)] + ["bad"], "size": [*"0123" * 10, "large"]}
    pl.DataFrame(users | {"likes": [f"{n % 7}|{n % 3}" for n in range(41)]}).write_csv(
        folder / "users.csv"
    )
    versions = {"item": [*range(20)] * 2, "since": [0] * 20 + [START + 9000] * 20}
    pl.DataFrame(versions | {"brand": [*"abcde" * 8][::-1]}).write_parquet(folder / "items.parquet")
    features = {
        "dense": ["size", {"name": "price", "transform": "log+bucket"}],
        "sparse": ["user", "item", "brand", "shop", {"name": "likes", "separator": "|"}],
        "crosses": [["user", "price"], ["likes", "item"]],
        "counters": [{"by": "item", "half_lives": ["1d"]}],
    }
    joins = [
        {"table": str(folder / "users.csv"), "key": "user"},
        {"table": str(folder / "items.parquet"), "key": "item", "as_of": "since"},
    ]
    given = {"data__join": joins, "train__epochs": 1}
    train(feed_config(str(folder / "log.parquet"), folder / "out", features, **given))
    export(str(folder / "out"), str(folder / "bundle"))
    return clickrank.load(folder / "bundle")


VALUES = {
    "user": st.sampled_from(["u1", "u2", " u3", "new", None, "bad"]),
    "item": st.none() | st.integers(0, 30) | st.just("7.0"),
    "price": st.none() | st.integers(0, 5) | st.floats(0, 5),
    "shop": st.integers(0, 3),
    "size": st.none() | st.integers(0, 3),
    "brand": st.just("a"),
    "time": st.sampled_from([START + 100, START + 90_000]),
    "unknown": st.just(1),
}
USUAL = {"user", "item", "price", "shop"}
KEYS = st.sets(st.sampled_from(list(VALUES)), max_size=2)


@st.composite
def requests(draw):
    """Most have all that they need, and candidates of one shape."""

    def some(names):
        return draw(st.fixed_dictionaries({name: VALUES[name] for name in sorted(names)}))

    own = draw(st.sets(st.sampled_from(sorted(USUAL)))) | draw(KEYS)
    shapes = [own] * draw(st.integers(1, 4)) + draw(st.lists(KEYS.map(own.__xor__), max_size=1))
    return some((USUAL - own) | draw(KEYS)), list(map(some, shapes))


def outcome(model, context, candidates):
    """The scores and the counts for /metrics, or the refusal, from `rank` and from `predict`."""
    found, rows = [], [context | candidate for candidate in candidates]
    for call in (
        lambda tally: model.ranked(context, candidates, tally=tally).scores,
        lambda tally: model.predict_labels(rows, tally=tally)["clicked"],
    ):
        try:
            found.append([*call(tally := Tally(model.bundle.fitted)), *tally.counts])
        except UserError as error:
            found.append(str(error))
    return found


@settings(max_examples=120)
@given(requests())
def test_a_request_gets_the_same_scores_counts_and_refusals_either_way(model, sent):
    with patch("time.time_ns", lambda: (START + 86_400) * 10**9):
        quick = outcome(model, *sent)
        with patch.object(PlainEncoder, "encode", lambda *_: None):
            assert quick == outcome(model, *sent)


def test_a_request_by_id_makes_no_frame(model):
    context, candidates = {"user": "u1", "shop": 1}, [{"item": n, "price": 1.5} for n in range(30)]
    expected = model.rank(context | {"time": None}, candidates)
    with patch.object(pl, "DataFrame", None), patch.object(pl, "Series", None):
        found = model.rank(context, candidates)
    assert dict(found) == pytest.approx(dict(expected))
