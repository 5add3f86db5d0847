"""A request's context is read once, and gives the scores of the same rows sent one by one."""

import tracemalloc
from functools import cache
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clickrank
from clickrank.jobs.train import train
from clickrank.pipeline.encoding import ids, shared
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.loading.buffer import BufferSlice
from clickrank.pipeline.loading.collator import Collator
from clickrank.pipeline.serving import lookups, pooling
from clickrank.pipeline.serving.inputs import as_frame
from clickrank.pipeline.serving.replay import with_counted
from clickrank.pipeline.serving.skew import Tally
from clickrank.pipeline.training.export import export
from tests.support.events import START, feed, feed_config

HISTORY = "item:history:user:clicked"
FEATURES = {
    "dense": ["seen", "reach", "size", {"name": "taste", "size": 3}],
    "sparse": [
        "user",
        "item",
        "query",
        "tagged",
        {"name": "past", "list": True, "pooling": "mean"},
        {"name": "recent", "column": "past", "list": True, "max_length": 3, "keep": "last"},
        {"name": "tags", "separator": "|", "weights": "strengths"},
        {"name": "likes", "list": True},
        {"name": "day", "column": "time", "part": "weekday"},
        {"name": "moment", "column": "time"},
    ],
    "crosses": [
        {"of": ["past", "item"], "max_length": 5},
        ["recent", "user"],
        ["size", "tags", "recent"],
        ["user", "item"],
    ],
    "counters": [{"by": "item", "half_lives": ["1d"]}],
    "histories": [{"of": "item", "by": "user", "when": "clicked", "length": 4}],
}
DERIVE = {
    "seen": "array_contains(past, item)",
    "length": "array_length(past)",
    "reach": "length * coalesce(size, 1)",
    "same": "query",
    "tagged": "CASE WHEN size > 1 THEN same ELSE 'none' END",
}
MODELS = {
    "dcn": {"model__name": "dcn"},
    "poly2": {"model__name": "poly2", "model__max_pairs": 200},
}
ID = st.none() | st.integers(0, 30)
LIST = st.none() | st.lists(st.integers(0, 30), max_size=6)
VALUES = {
    "user": st.none() | st.sampled_from(["u1", "u2", "new"]),
    "item": ID,
    "query": st.none() | st.sampled_from(["shoes", "hats", 7]),
    "past": LIST | st.just("[3, 4]"),
    "tags": st.none() | st.sampled_from(["a|b", "b|c", ""]),
    "strengths": st.none() | st.just("2|0.5"),
    "taste": st.none() | st.lists(st.floats(-2, 2), min_size=3, max_size=3),
    "time": st.sampled_from([START + 86_400, START + 90_000]),
    "size": ID,
    "likes": LIST,
    "length": ID,
    "tagged": ID,
    HISTORY: LIST,
}
SENDABLE = ("size", "likes", "length", "tagged", HISTORY)
CONTEXTS = st.fixed_dictionaries(
    {name: values for name, values in VALUES.items() if name not in SENDABLE},
    optional={name: VALUES[name] for name in SENDABLE},
)
CANDIDATES = st.lists(
    st.sets(st.sampled_from(list(VALUES)), max_size=3).flatmap(
        lambda names: st.fixed_dictionaries({name: VALUES[name] for name in {"item", *names}})
    ),
    min_size=1,
    max_size=6,
)
CONTEXT = dict.fromkeys(VALUES.keys() - {"item", *SENDABLE}) | {
    "user": "u1",
    "time": START + 86_400,
}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Models of a synthetic feed that has every kind of feature that a context can give."""
    folder, draw, log = tmp_path_factory.mktemp("shared"), np.random.default_rng(0), feed(400)
    log.with_columns(
        query=draw.choice(["shoes", "hats"], len(log)),
        past=pl.Series([draw.integers(30, size=n % 5).tolist() for n in range(len(log))]),
        tags=draw.choice(["a|b", "b|c"], len(log)),
        strengths=pl.lit("1|2"),
        taste=pl.Series(draw.normal(size=(len(log), 3)).tolist()),
    ).write_parquet(folder / "log.parquet")
    users = {"user": [f"u{n}" for n in range(40)], "size": np.arange(40) % 4}
    likes = [[n % 7, n % 3] for n in range(40)]
    pl.DataFrame(users | {"likes": likes}).write_parquet(folder / "users.parquet")
    changes = {"data__join": [{"table": str(folder / "users.parquet"), "key": "user"}]}
    changes |= {"data__derive": DERIVE, "train__epochs": 1}

    @cache
    def model(name):
        log = str(folder / "log.parquet")
        train(feed_config(log, folder / name, FEATURES, **changes, **MODELS[name]))
        export(str(folder / name), str(folder / f"{name}-bundle"))
        return clickrank.load(folder / f"{name}-bundle")

    return model


def as_in_training(model, rows):
    """The pooled rows that the log's encoder and training's collator give, with nothing shared."""
    frame, hints = as_frame(rows, model.encoder.wanted)
    frame = frame.with_columns(
        pl.lit(None, pl.String).alias(n) for n in model.encoder.wanted.names if n not in frame
    )
    ((_, table),) = model.encoder.encode_logged(frame, model.encoder.context(hints))
    table = with_counted(table, model.live.features(table))
    for place, column in enumerate(table.columns):
        if hasattr(whole := column.combine_chunks(), "dictionary_decode"):
            table = table.set_column(place, table.column_names[place], whole.dictionary_decode())
    layout = model.bundle.layout
    collator = Collator(model.bundle.fitted, layout, model._slots)
    batch = collator.batch([BufferSlice(collator.buffer(table), 0, len(table))], len(table))
    pooled, at = [], 0
    for field, lengths in zip(layout.fields, batch.lengths, strict=True):
        pooled.append(np.zeros((len(table), layout.tables[field.table].width)))
        for row in np.arange(len(table)).repeat(lengths):
            values = model.tables.rows(field.table, batch.ids[at : at + 1])[0]
            pooled[-1][row, : len(values)] += batch.id_weights[at] * values
            at += 1
    return table, np.hstack(pooled)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=40)
@given(CONTEXTS, CANDIDATES, st.booleans())
def test_rank_scores_and_counts_what_training_would(name, model_of, context, candidates, tiny):
    model, rows = model_of(name), [context | candidate for candidate in candidates]
    table, pooled = as_in_training(model, rows)
    (batch,) = model._pooler.batches(model._stacking.of(table), plain := Tally(model.bundle.fitted))
    np.testing.assert_allclose(batch["pooled"], pooled, atol=1e-5)
    expected, tally = model.predictions(table)["clicked"], Tally(model.bundle.fitted)
    with (
        patch.object(shared, "PIECE_BYTES", 40 if tiny else shared.PIECE_BYTES),
        patch.object(lookups, "IDS_AT_ONCE", 9 if tiny else lookups.IDS_AT_ONCE),
        patch.object(pooling, "IDS_AT_ONCE", 9 if tiny else pooling.IDS_AT_ONCE),
    ):
        best = model.ranked(context, candidates, tally=tally)
        np.testing.assert_allclose(best.scores, expected[best.indexes], atol=1e-6)
        np.testing.assert_allclose(model.predict(rows), expected, atol=1e-6)
    np.testing.assert_array_equal(tally.counts, plain.counts)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("own", [{}, {"past": [1], "user": "u2", "likes": [2], HISTORY: [3]}])
def test_a_large_context_is_hashed_once_and_never_copied(name, own, model_of):
    model, long = model_of(name), list(range(10_000))
    context = CONTEXT | {"past": long, "likes": long, HISTORY: long, "query": "q" * 100_000}
    candidates = [{"item": item} for item in range(5000)]
    candidates[1] |= own
    expected = model.predict([context | candidate for candidate in candidates[:3]])
    tracemalloc.start()
    with patch.object(ids, "hash_text", wraps=ids.hash_text) as hashed:
        ranking = dict(model.rank(context, candidates))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose([ranking[index] for index in range(3)], expected, atol=1e-5)
    texts = [call.args[0] for call in hashed.call_args_list]
    assert sum(map(len, texts)) < 80_000 and sum(t.estimated_size() for t in texts) < 1e6
    assert peak < 50e6  # one copy of one list for each candidate would take 400 MB


def test_a_large_value_that_an_expression_copies_to_every_candidate_is_refused(model_of):
    context = CONTEXT | {"query": "q" * 100_000}
    candidates = [{"item": 1, "size": 2 + n} for n in range(5000)]
    with pytest.raises(shared.TooLarge, match="fewer candidates"):
        model_of("dcn").rank(context, candidates)


def test_a_bad_value_is_named_at_the_first_candidate_that_takes_it(model_of):
    candidates = [{"item": 1, "taste": None}, {"item": 2}, {"item": 3}]
    with pytest.raises(UserError, match="Row 1: taste: the vector has 2 numbers"):
        model_of("dcn").rank(CONTEXT | {"taste": [1, 2]}, candidates)


def test_an_event_may_not_leave_out_a_key(model_of):
    model, event = model_of("dcn"), {"user": "u1", "item": 1, "clicked": 1, "time": START + 10**5}
    for key in ("user", "item"):
        with pytest.raises(UserError, match=f"leaves out '{key}'"):
            model.observe([{name: value for name, value in event.items() if name != key}])
    assert model.observe([event | {"item": None, "time": START}]).too_old == 1


@pytest.mark.parametrize("name", MODELS)
def test_warming_up_takes_any_config(name, model_of):
    """`time` is an id and a weekday here, and no made-up value would suit every such column."""
    with patch.object(model := model_of(name), "_head", wraps=model._head) as head:
        model.warm_up()
    assert head.run.called


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 40))
def test_runs_cover_the_items_and_keep_near_their_limit(sizes, most):
    runs = [sizes[run] for run in shared.runs(np.array(sizes, int), most)]
    assert [size for run in runs for size in run] == sizes
    assert all(sum(run[1:]) <= most for run in runs)
