"""`init` drafts a config that runs as written, and `inspect` profiles what it reads."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickrank.jobs import init, inspect
from clickrank.jobs.train import train
from clickrank.pipeline.config import load_config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import Wanted, find_files
from clickrank.pipeline.sources.sample import sample
from tests.support import events
from tests.support.data import job_of, prepared
from tests.support.logs import make_log, small
from tests.support.runs import cli, metrics_of, saved


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def drafted(log, label, *overrides):
    init.main(str(log), label, "run.yaml", list(overrides), force=True)
    with open("run.yaml") as file:
        return load_config("run.yaml"), file.read()


def wide_log(rows=6000):
    draw, log = np.random.default_rng(0), make_log(rows)
    words = np.array(["the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog", "today"])
    return log.drop("weight", "request").with_columns(
        row=pl.int_range(rows),
        uuid=pl.Series([f"{value:016x}" for value in draw.integers(2**62, size=rows)]),
        c14=pl.Series(draw.permutation(5000)[draw.zipf(1.3, rows) % 5000]),
        c15=pl.Series(draw.integers(400, size=rows)),
        i1=pl.Series(draw.lognormal(3, 1.5, rows).astype(int)),
        ad_id=pl.Series(draw.lognormal(3, 1.5, rows).astype(int)),
        review=pl.Series([" ".join(draw.choice(words, 7)) for _ in range(rows)]),
        version=pl.lit("v1"),
        nothing=pl.lit(None, pl.String),
        dwell=pl.col("clicked") * (1 + pl.Series(draw.random(rows))),
        bought=pl.col("clicked") * pl.Series(draw.random(rows) < 0.2),
        **{'odd: "name" #\t{x}': pl.Series(draw.choice(["a", "b"], rows))},
    )


WRITERS = {
    "log.csv": lambda frame, path: frame.write_csv(path),
    "excel.csv": lambda frame, path: frame.with_columns(
        pl.from_epoch("time").dt.strftime("%d/%m/%Y %H:%M")
    ).write_csv(path, separator=";", decimal_comma=True, include_bom=True),
    "log.jsonl": lambda frame, path: frame.with_columns(
        pl.col("tags", "tag_weights").str.split("|")
    ).write_ndjson(path),
    "log.parquet": lambda frame, path: frame.with_columns(
        pl.col("history").str.split("|"), pl.from_epoch("time")
    ).write_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_roles_are_guessed_in_every_format(name, tmp_path):
    WRITERS[name](wide_log(), tmp_path / name)
    config, text = drafted(name, "Clicked")
    sparse = {feature.name: feature for feature in config.features.sparse}
    assert [feature.name for feature in config.features.dense] == ["price", "age", "i1"]
    assert set(sparse) == {
        "user",
        "item",
        "history",
        "tags",
        "country",
        "c14",
        "c15",
        "ad_id",
        'odd: "name" #\t{x}',
        "time_hour",
    }
    assert sparse["history"].multi_valued and sparse["tags"].weights == "tag_weights"
    assert (config.data.time, config.data.split.by) == ("time", "time")
    for note in (
        "a row id: 'row', 'uuid'",
        "free text: 'review'",
        "constant: 'version'",
        "empty: 'nothing'",
        "after the click: 'dwell', 'bought'",
    ):
        assert note in text
    assert [counter.by for counter in config.features.counters] == [
        ["ad_id"],
        ["user"],
        ["user", "ad_id"],
    ]
    assert [history.output for history in config.features.histories] == [
        f"ad_id:history:user:{config.data.label}"
    ]
    assert len(text.splitlines()) < 45
    assert job_of(config).splits.train.rows == pytest.approx(4800, abs=10)


def test_an_existing_config_and_a_wrong_label_are_refused(log):
    drafted(log, "clicked")
    with pytest.raises(UserError, match=r"run\.yaml exists"):
        init.main(str(log), "clicked", "run.yaml", [], force=False)
    with pytest.raises(UserError, match="Did you mean 'clicked'"):
        drafted(log, "click")
    with pytest.raises(UserError, match="is not a binary label"):
        drafted(log, "age")


@pytest.mark.parametrize("label", ["label", "0", "1"])
def test_criteo_has_no_header(label, shared):
    config, _ = drafted(shared / "data/criteo-terabyte/day_0_head.tsv", label)
    assert config.data.columns[0] == config.data.label == "label"
    assert len(config.features.dense) >= 9 and {f"c{n}" for n in range(15, 41)} <= {
        f.name for f in config.features.sparse
    }
    if label == "label":
        assert train(config)["valid"]["auc"] > 0.7


@pytest.mark.parametrize("name", ["bts_men", "random_men"])
def test_open_bandit_runs_as_drafted(name, shared):
    config, text = drafted(shared / f"data/open-bandit/{name}.csv.gz", "click")
    assert (
        "item_id" in [feature.name for feature in config.features.sparse] and "with no name" in text
    )
    assert train(config)["test"]["logloss"] < 0.06


def test_the_movielens_draft_finds_the_hand_written_features(movielens):
    config, text = drafted(movielens["data"]["train"], "liked")
    assert [f.name for f in config.features.sparse][:4] == ["user", "movie", "genres", "year"]
    assert config.features.sparse[2].separator == "|" and not config.features.dense
    assert "free text: 'title'" in text and config.data.time == "timestamp"


def test_inspect_profiles_a_config_prepared_data_and_a_log(tmp_path, capsys):
    rows = pl.DataFrame(
        {
            "clicked": [1, 0, 0, 0] * 25,
            "user": ["a"] * 90 + [None] * 6 + list("bcde"),
            "price": [1.5, None] * 50,
        }
    )
    rows.write_csv("train.csv")
    pl.DataFrame({"clicked": [1, 0], "user": ["b", "new"], "price": 1}).write_csv("valid.csv")
    features = {"sparse": ["user"], "dense": ["price"]}
    path = saved(small("train.csv", "out", data__valid="valid.csv", features=features), tmp_path)
    for target in (path, "out", "out/prepared"):
        inspect.main(str(target), None, [])
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert ["train", "100", "25", "25.00%"] in lines
        assert ["user", "id", "6.00%", "6", "96.00%", "50.00%"] in lines
        assert ["price", "number", "50.00%", "n/a", "n/a", "n/a"] in lines
    inspect.main("train.csv", "clicked", [])
    assert "user" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["one_group.parquet", "many_groups.parquet", "log.csv.gz"])
def test_the_sample_spans_the_file(name):
    row = pl.int_range(rows := 400_000)
    late = pl.when(row < 0.9 * rows).then(pl.lit("a")).otherwise(pl.lit("b"))
    log = pl.select(y=row % 2, late=late, row=row, text=(row.hash() % 1000).cast(str) + "padding")
    if name.endswith(".gz"):
        log.write_csv(name, compression="gzip")
    else:
        log.write_parquet(name, row_group_size=rows if "one" in name else 4000)
    config, text = drafted(name, "y")
    assert "late" in config.features.names and "from 50,000 rows" in text
    parts = sample(find_files(config.data.train, ""), FileFormat(), Wanted(["row"]), 20_000)
    drawn = pl.concat([part.frame["row"].cast(int) for part in parts])
    assert len(drawn) == 20_000 and drawn.is_sorted()
    assert np.histogram(drawn, 4, (0, rows))[0] == pytest.approx([5000] * 4, rel=0.1)


def test_numpys_lists_and_the_keys_of_a_map_become_features():
    log = make_log(2000).with_columns(pl.col("history").str.split("|").cast(pl.List(int)))
    log.to_pandas().to_csv("log.csv")
    sparse = {feature.name: feature for feature in drafted("log.csv", "clicked")[0].features.sparse}
    assert sparse["history"].is_list
    maps = pa.array([[("user", user)] for user in log["user"]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"y": log["clicked"], "attributes": maps}), "log.parquet")
    assert drafted("log.parquet", "y")[0].features.names == ["attributes.user"]


@pytest.mark.parametrize("separator", ["\x01", "::"])
def test_a_file_with_no_header_and_a_warehouses_separator(separator, tmp_path):
    text = make_log(2000).select("user", "clicked", "item").write_csv(include_header=False)
    (tmp_path / "000000_0").write_text(text.replace(",", separator))
    config, _ = drafted("000000_0", "2")
    assert config.features.names == ["c1", "c3"] and job_of(config).splits.train.rows == 1600


def test_a_format_without_columns_is_named(tmp_path):
    (tmp_path / "train.txt").write_text("1 0:3:1 1:7:1\n0 0:2:1 1:5:1\n" * 100)
    with pytest.raises(UserError, match="libffm's format"):
        drafted("train.txt", "1")


def test_a_label_of_any_two_values_is_drafted_and_a_third_is_a_bad_row():
    log = make_log(1000)
    log.with_columns(pl.col("clicked").replace_strict({0: " view", 1: " tap"})).write_csv("log.csv")
    config, text = drafted("log.csv", "clicked")
    assert config.data.label_values == ("view", "tap") and "the rarer value" in text
    assert prepared(config)["label"].to_list() == log["clicked"].to_list()
    config.data.label_values = ("view", "click")
    with pytest.raises(UserError, match=r"' tap' is neither of data\.label_values"):
        prepared(config)


@pytest.mark.parametrize(
    ("log", "label", "rows", "low", "high"),
    [
        ("kuairand-pure/log.parquet", "is_click", 228_329, 0.73, 0.76),
        ("census-income/train.csv.gz", "income", 199_523, 0.93, 0.96),
    ],
)
def test_the_real_logs_run_as_drafted(log, label, rows, low, high, shared):
    cli("init", shared / "data" / log, "--label", label)
    cli("run", "run.yaml", "output=out", "model.name=lr", "train.epochs=1")
    metrics = metrics_of("out")
    assert sum(metrics[split]["rows"] for split in ("train", "valid", "test")) == rows
    assert low < metrics["test"]["auc"] < high and not metrics["warnings"]


@pytest.mark.parametrize("named", [True, False])
def test_kuairands_outcomes_are_offered_as_labels_and_its_time_is_found(named, shared):
    log = pl.read_parquet(shared / "data/kuairand-pure/log.parquet")
    # Hating a video has nothing to do with clicking it, so only a name can give that away.
    rare = [] if named else ["is_hate", "profile_stay_time", "is_follow", "is_forward", "is_like"]
    new = {old: old if named else f"x{place}" for place, old in enumerate(log.columns)}
    log.drop(rare).rename(new, strict=False).write_parquet("log.parquet")
    config, text = drafted("log.parquet", new["is_click"])
    known = ["user_id", "video_id", "tab", "duration_ms", "hourmin", "time_ms"]
    sources = {feature.source for feature in (*config.features.dense, *config.features.sparse)}
    assert sources == {new[name] for name in known}
    assert (config.data.time, config.data.split.by) == (new["time_ms"], "time")
    Path("run.yaml").write_text(re.sub(r"(?m)^  # (labels:|  - )", r"  \1", text))
    kinds = {label.name: label.kind for label in load_config("run.yaml").data.all_labels}
    assert (kinds[new["long_view"]], kinds[new["play_time_ms"]]) == ("binary", "number")
    assert len(kinds) == 11 - len(rare) and config.evaluation.user == ("user_id" if named else None)


def feed(rows=12_600):
    """Requests of six rows, in sessions of three requests, over a week."""
    draw, row = np.random.default_rng(0), np.arange(rows)
    shown = 1_700_000_000_000 + row // 6 * 300_000
    return make_log(rows).select(
        "clicked",
        "item",
        user_id=draw.integers(300, size=rows // 18).repeat(18),
        impression_id=draw.permutation(rows // 6).repeat(6),
        session_id=row // 18,
        shown=shown,
        left_at=pl.col("clicked") * pl.Series(draw.integers(9000, size=rows)) + pl.Series(shown),
        picked=pl.concat_list(pl.col("item") + 1 - pl.col("clicked"))
        .cast(pl.List(str))
        .list.join("|")
        + "|99",
        rank=40 - pl.col("item"),
        position=row % 6,
        uploaded_at=1_600_000_000 + pl.col("item") * 1_000_003,
        play_time=1.5 * pl.col("item"),
        like_count_7d=draw.poisson(30, rows),
        is_hated=1 * (draw.random(rows) < 0.01),
        fans=draw.choice(["0", "[1,10)", "[10,100)", "(100,1k]", "1k+"], rows),
        big_id=draw.choice(draw.integers(10**9, 2 * 10**9, 50), rows),
    )


@pytest.mark.parametrize("order", ["by time", "shuffled", "no time", "no names"])
def test_the_time_user_request_and_position_are_found(order):
    log = feed().sample(fraction=1, shuffle=order == "shuffled", seed=0)
    log = log.drop("shown", "left_at") if order == "no time" else log
    request = "g1" if order == "no names" else "impression_id"
    log.rename({"impression_id": request}).write_csv("log.csv")
    config, text = drafted("log.csv", "clicked")
    assert (config.evaluation.user, config.evaluation.request) == ("user_id", request)
    expected = (None, "request") if order == "no time" else ("shown", "time")
    assert (config.data.time, config.data.split.by, config.data.position) == (*expected, "position")
    sparse = {f.name: f for f in config.features.sparse if not f.part}
    assert (
        set(sparse) == {"item", "user_id", "fans", "big_id"} | ({"rank"} & set(sparse))
        and not sparse["fans"].multi_valued
    )
    assert {"play_time", "like_count_7d", "rank"} < set(
        config.features.names
    ) and "left_at_hour" not in text
    assert "never recur later: 'session_id'" in text and "#   - is_hated" in text
    assert "the item that was clicked: 'picked'" in text
    assert job_of(config).splits.test.rows % 6 == 0


@pytest.mark.parametrize("flags", [False, True], ids=["clicked items", "a label for each"])
@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_a_log_of_requests_is_exploded_and_gets_counters(name, flags):
    rows = events.feed(1500, days=3).rename({"user": "user_id"})
    clicks = pl.col("clicked") if flags else pl.col("item").filter(pl.col("clicked") == 1)
    log = rows.group_by("request", maintain_order=True).agg(
        pl.col("time", "user_id").first(), shown="item", clicks=clicks
    )
    if name == "log.csv":
        printed = {n: [str(cell) for cell in log[n].to_list()] for n in ("shown", "clicks")}
        log.with_columns(pl.DataFrame(printed)).write_csv(name)
    else:
        log.write_parquet(name)
    config, text = drafted(name, "clicks")
    assert config.data.explode["item"].column == "shown"
    assert config.evaluation.request == "request"
    assert [counter.stem for counter in config.features.counters][:2] == ["item", "user_id"]
    assert "POST /events" in text
    cli("run", "run.yaml", "output=out", "model.name=lr", "train.epochs=2")
    assert metrics_of("out")["test"]["request_auc"] > 0.65
