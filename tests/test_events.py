"""Models with counters and histories: training, the daily loop, replays, serving and Valkey."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx
import numpy as np
import polars as pl
import pytest
import torch
from fastapi.testclient import TestClient

import clickrank
from clickrank.jobs.train import train
from clickrank.models.attention import GAIN, Attention
from clickrank.models.head import IdSequence
from clickrank.models.links import sigmoid
from clickrank.pipeline.daily import loop
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.event_stores import MemoryStore
from clickrank.pipeline.serving.bundle import find_bundle
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import create_app
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.training.export import export
from tests.support import services
from tests.support.bundles import serving
from tests.support.data import job_of
from tests.support.events import FEED, START, feed, feed_config, stored_features
from tests.support.logs import MODELS
from tests.support.runs import assert_same_tensors, cli, refusal, saved, scored_rows

RANKED = FEED | {"counters": [FEED["counters"][0] | {"rank": True}, FEED["counters"][1]]}
LATER = feed(250, day=3)
DAY_3 = START + 3 * 86_400


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model of three days of a synthetic feed, and a fourth day that it has not seen."""
    folder = tmp_path_factory.mktemp("site")
    feed(4000, days=3).write_parquet(folder / "log.parquet")
    LATER.write_parquet(folder / "later.parquet")
    train(feed_config(str(folder / "log.parquet"), folder / "out", RANKED))
    export(str(folder / "out"), str(folder / "bundle"))
    return folder


@pytest.fixture
def model(site):
    return clickrank.load(site / "bundle")


@pytest.fixture
def valkey(tmp_path):
    with services.Valkey(tmp_path) as server:
        yield server


def predicted(bundle, log, folder, *options):
    done = cli("predict", bundle, log, "--to", folder / "scores.parquet", *options)
    return pl.read_parquet(folder / "scores.parquet")["probability"].to_numpy(), done.stderr


@pytest.fixture(scope="module")
def replayed(site):
    return predicted(site / "bundle", site / "later.parquet", site)[0]


def by_request(log):
    return [rows.to_dicts() for rows in log.partition_by("request", maintain_order=True)]


def clicks_on(item, seconds, count=30):
    rows = ({"user": f"x{n}", "item": item, "clicked": 1} for n in range(count))
    return [row | {"time": seconds, "request": n} for n, row in enumerate(rows)]


def score_of(model, item, seconds):
    return model.predict([{"user": "u1", "item": item, "time": seconds, "request": 0}])[0]


@pytest.mark.parametrize("name", MODELS)
def test_every_model_ranks_new_items_by_counters_and_serves_as_it_scored(name, site, tmp_path):
    config = feed_config(str(site / "log.parquet"), tmp_path / "out", model__name=name)
    assert train(config)["test"]["request_auc"] > 0.68
    export(config.output, str(tmp_path / "bundle"))
    model, logits = clickrank.load(tmp_path / "bundle"), scored_rows(config.output)[0]
    rows = pl.read_parquet(site / "log.parquet").tail(len(logits)).drop("clicked")
    np.testing.assert_allclose(model.predict(rows), sigmoid(logits), atol=1e-5)
    deep = name in ("deepfm", "dcn", "dcn_v2")
    assert model.bundle.layout.attention == ({"item:history:user:clicked": "item"} if deep else {})
    assert model.bundle.fitted.tables.keys() & {"item:history:user:clicked", "item"} == {"item"}


def test_without_counters_new_items_cannot_be_ranked(site, tmp_path):
    config = feed_config(str(site / "log.parquet"), tmp_path, {"sparse": ["user", "item"]})
    assert train(config)["test"]["request_auc"] < 0.65


def test_attention_equals_a_plain_loop_and_ignores_padding():
    torch.manual_seed(0)
    attention, lengths = Attention(3), [4, 0, 2]
    torch.nn.init.normal_(attention.weight.weight)
    torch.nn.init.normal_(attention.places)
    mask = torch.arange(4) < torch.tensor(lengths)[:, None]
    candidates, vectors = torch.randn(3, 3) / GAIN, torch.randn(3, 4, 3) / GAIN * mask[:, :, None]
    found = attention(candidates, IdSequence(vectors, mask))
    for row, length in enumerate(lengths):
        query, expected = GAIN * candidates[row], torch.zeros(3)
        for place, vector in enumerate(vectors[row, :length]):
            hidden = attention.item(torch.cat([GAIN * vector, GAIN * vector * query]))
            hidden += torch.tensor([place, length - 1.0 - place]).log1p() @ attention.places
            hidden += attention.candidate(torch.cat([query, torch.tensor([length]).log1p()]))
            expected += GAIN * attention.weight(torch.nn.functional.silu(hidden)) * vector / length
        torch.testing.assert_close(found[row], expected)


def test_attention_finds_the_one_id_of_a_given_history_that_matters(tmp_path):
    draw = np.random.default_rng(0)
    item, past = draw.integers(40, size=30_000), draw.integers(40, size=(30_000, 20))
    log = {"item": item, "past": past.tolist(), "clicked": (past[:, -1] % 2 == item % 2) * 1}
    pl.DataFrame(log).write_parquet(tmp_path / "log.parquet")
    aucs = {}
    for pooling in ("attention", "mean"):
        history = {"of": "item", "column": "past", "length": 12, "pooling": pooling}
        changes = {"data__time": None, "data__split": {}, "evaluation": {}, "train__epochs": 6}
        changes |= {"train__learning_rate": 0.01, "train__embedding_penalty": 1}
        log, features = str(tmp_path / "log.parquet"), {"histories": [history]}
        aucs[pooling] = train(feed_config(log, tmp_path / pooling, features, **changes))["test"][
            "auc"
        ]
    assert aucs["attention"] > 0.9 > 0.75 > aucs["mean"]


def test_three_ranks_learn_what_one_does(site, ranks, tmp_path):
    configs = [feed_config(str(site / "log.parquet"), tmp_path / n, train__epochs=1) for n in "ab"]
    train(configs[0])
    ranks(3).train(configs[1])
    assert_same_tensors(tmp_path / "a", tmp_path / "b", 2e-3)


def test_ray_and_an_object_store_give_the_same_features_and_scores(site, replayed, s3, tmp_path):
    config = feed_config(str(site / "log.parquet"), f"{s3}/out", RANKED)
    cli("preprocess", saved(config, tmp_path), env={"RAY_ADDRESS": "local"})
    local = job_of(feed_config(str(site / "log.parquet"), tmp_path / "local", RANKED))
    np.testing.assert_equal(stored_features(job_of(config), "test"), stored_features(local, "test"))
    train(config)
    export(config.output, f"{s3}/bundle")
    found, _ = predicted(f"{s3}/bundle", site / "later.parquet", tmp_path)
    np.testing.assert_allclose(found, replayed, atol=1e-5)


def test_predict_replays_the_training_log_to_the_scores_of_evaluation(site, tmp_path):
    found, said = predicted(site / "bundle", site / "log.parquet", tmp_path)
    logits = scored_rows(site / "out")[0]
    np.testing.assert_allclose(found[-len(logits) :], sigmoid(logits), atol=1e-5)
    assert "they see only this log's earlier rows" in said.replace("\n", " ")


def test_a_replay_does_not_depend_on_the_order_of_the_rows(site, replayed, tmp_path):
    order = np.random.default_rng(0).permutation(len(LATER))
    LATER[order].write_csv(tmp_path / "log.csv")
    found, _ = predicted(site / "bundle", tmp_path / "log.csv", tmp_path)
    np.testing.assert_allclose(found, replayed[order], atol=1e-6)


def test_a_log_with_no_labels_adds_no_events(site, model, replayed, tmp_path):
    LATER.drop("clicked").write_csv(tmp_path / "log.csv")
    found, said = predicted(site / "bundle", tmp_path / "log.csv", tmp_path)
    assert "no labels" in said
    np.testing.assert_allclose(found, model.predict(LATER), atol=1e-6)
    assert np.abs(found - replayed).max() > 0.1


def test_observe_streams_to_the_scores_of_predict(model, replayed):
    found = []
    for rows in by_request(LATER):
        context = {key: rows[0][key] for key in ("user", "time")}
        found += [p for _, p in sorted(model.rank(context, [{"item": r["item"]} for r in rows]))]
        assert model.observe(pl.DataFrame(rows)).counted == 4
    np.testing.assert_allclose(found, replayed, atol=1e-5)


def test_two_replicas_on_one_valkey_stream_to_the_scores_of_predict(
    site, replayed, valkey, tmp_path
):
    with ExitStack() as exits:
        replicas = [
            exits.enter_context(serving(site / "bundle", tmp_path / name, "--state", valkey.url))
            for name in ("a.log", "b.log")
        ]
        found = []
        for turn, rows in enumerate(by_request(LATER)):
            unlabelled = [{k: v for k, v in row.items() if k != "clicked"} for row in rows]
            answer = replicas[turn % 2].post("/predict", json={"rows": unlabelled}).json()
            assert answer["state"] == "live"
            found += answer["probabilities"]
            counts = [
                r.post("/events", json={"rows": rows}).json() for r in replicas[turn // 2 % 2 :]
            ]
            assert [count["counted"] for count in counts] == [4, 0][: len(counts)]
        np.testing.assert_allclose(found, replayed, atol=1e-5)
    restarted = clickrank.load(site / "bundle", state=valkey.url)
    np.testing.assert_allclose(restarted.predict(LATER[-4:]), replayed[-4:], atol=1e-5)


def test_threads_that_write_one_key_to_valkey_lose_nothing(site, model, valkey):
    writers = [clickrank.load(site / "bundle", state=valkey.url) for _ in range(2)]
    batches = [clicks_on(5000, DAY_3 + 120 * n, 2) for n in range(300)]
    with ThreadPoolExecutor(6) as pool:
        counts = pool.map(lambda n: writers[n % 2].observe(batches[n // 2]).counted, range(600))
        assert sum(counts) == 600
    model.observe([row for rows in batches for row in rows])
    assert score_of(writers[0], 5000, DAY_3 + 37_000) == pytest.approx(
        score_of(model, 5000, DAY_3 + 37_000), abs=1e-6
    )
    assert all(valkey.client.ttl(name) > 0 for name in valkey.client.scan_iter())


def test_ranking_200_ids_is_one_command_to_valkey(site, valkey):
    model = clickrank.load(site / "bundle", state=valkey.url)
    model.observe(LATER)
    request = ({"user": "u1", "time": DAY_3 + 86_400}, [{"item": item} for item in range(200)])
    model.rank(*request)
    valkey.client.config_resetstat()
    model.rank(*request)
    calls = {name: found["calls"] for name, found in valkey.client.info("commandstats").items()}
    assert calls == {"cmdstat_mget": 1, "cmdstat_config|resetstat": 1}


def test_while_valkey_is_down_scoring_goes_on_from_the_bundle_and_says_so(
    site, model, valkey, tmp_path
):
    events, row = (
        clicks_on(5000, DAY_3),
        {"user": "u1", "item": 5000, "time": DAY_3 + 900, "request": 0},
    )
    alone = pytest.approx(model.predict([row])[0], abs=1e-6)
    with serving(site / "bundle", tmp_path / "log", "--state", valkey.url) as client:

        def scored():
            answer = client.post("/predict", json={"rows": [row]}).json()
            return answer["state"], answer["probabilities"][0]

        client.post("/events", json={"rows": events}).raise_for_status()
        live = scored()
        assert live[0] == "live"
        assert live[1] != alone
        for fail, mend in ((valkey.pause, valkey.resume), (valkey.stop, valkey.start)):
            fail()
            assert scored() == ("bundle", alone)
            refused = client.post("/events", json={"rows": events})
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert client.get("/ready").json()["state"] == "bundle"
            assert "clickrank_state_up 0.0" in client.get("/metrics").text
            mend()
            services.wait_for(lambda: scored() == live)
        assert client.post("/events", json={"rows": events}).json()["repeated"] == len(events)
    said = (tmp_path / "log").read_text()
    assert "Scoring goes on from the bundle's state" in said
    assert valkey.password not in said


def test_a_server_starts_without_valkey_and_a_wrong_url_is_refused(site, tmp_path):
    url = f"valkey://127.0.0.1:{services.free_port()}"
    with serving(site / "bundle", tmp_path / "log", "--state", url) as client:
        assert client.get("/ready").json()["state"] == "bundle"
    said = refusal("serve", site / "bundle", "--state", "http://:secret@127.0.0.1")
    assert "valkey://host" in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("token", "public", "header", "status"),
    [
        (None, False, "", 200),
        (None, True, "Bearer ", 403),
        ("sesame", True, "", 401),
        ("sesame", False, "Bearer sesam", 401),
        ("sesame", True, "Bearer sesame", 200),
    ],
)
def test_off_loopback_events_need_the_token(token, public, header, status, site):
    client = TestClient(create_app(Follower(str(site / "bundle")), 100, 10**6, token, public))
    rows = {"rows": clicks_on(1, DAY_3)}
    assert (
        client.post("/events", json=rows, headers={"Authorization": header}).status_code == status
    )
    assert client.post("/predict", json=rows).status_code == 200


def test_a_server_takes_its_token_from_the_environment(site, tmp_path, monkeypatch):
    monkeypatch.setenv("CLICKRANK_EVENTS_TOKEN", "sesame")
    with serving(site / "bundle", tmp_path / "log") as client:
        assert client.post("/events", json={"rows": []}).status_code == 401
        headers = httpx.Headers({"Authorization": "Bearer sesame"})
        assert client.post("/events", json={"rows": []}, headers=headers).json()["counted"] == 0


def test_events_are_taken_all_or_none_and_need_a_label(model):
    before, rows = score_of(model, 5000, DAY_3 + 900), clicks_on(5000, DAY_3)
    with pytest.raises(UserError, match="Row 30: clicked: 'maybe' is not a binary label"):
        model.observe([*rows, rows[0] | {"clicked": "maybe"}])
    with pytest.raises(UserError, match="needs its label"):
        model.observe([{"user": "u1", "item": 1}])
    with pytest.raises(UserError, match="Did you mean 'time'"):
        model.observe([{"user": "u1", "item": 1, "clicked": 1, "times": DAY_3}])
    assert score_of(model, 5000, DAY_3 + 900) == before
    in_their_tick = score_of(model, 5000, DAY_3 + 599)
    assert model.observe(rows) == (30, 0, 0)
    assert score_of(model, 5000, DAY_3 + 599) == in_their_tick
    assert score_of(model, 5000, DAY_3 + 900) > before + 0.1


def test_a_row_with_no_time_is_scored_and_counted_as_of_now(model):
    row = {"user": "u1", "item": 5000, "request": None}
    before = model.predict([row])[0]
    model.observe(clicks_on(5000, time.time() - 1200))
    assert model.predict([row])[0] > before + 0.1
    undated = [row | {"item": 6000, "clicked": 1}]
    assert [model.observe(undated).counted for _ in range(2)] == [1, 1]
    later = [
        row | {"item": item, "time": datetime.fromtimestamp(time.time() + 700, UTC)}
        for item in (6000, 6001)
    ]
    assert np.subtract(*model.predict(later)) != 0


def test_a_counted_column_that_is_sent_is_used_as_sent(model):
    row = {"user": "u1", "item": 5000, "time": DAY_3, "request": None}
    history, rate = "item:history:user:clicked", "item:clicked_rate:1d"
    sent = [{}, {rate: None, history: None}, {rate: 1.5}, {history: []}, {history: [140, 141]}]
    plain, _, *others = found = model.predict([row | columns for columns in sent])
    # A row's last bit can depend on its place in the batch, so the nulls take the same place.
    unsent, *_ = model.predict([row | columns for columns in [sent[1], sent[0], *sent[2:]]])
    assert unsent == plain
    assert len({plain, *others}) == 4
    np.testing.assert_allclose(model.predict([row | sent[2]]), found[2], atol=1e-6)


def test_explain_and_inspect_show_counters_and_histories(site):
    lines = cli("explain", site / "bundle", site / "later.parquet").stdout.split("\n")
    assert lines[2].startswith("counter item ")
    assert any(line.startswith("item:history:user:clicked") for line in lines)
    kinds = {tuple(line.split()[:2]) for line in cli("inspect", site / "out").stdout.split("\n")}
    assert {("item:age", "counter"), ("item:history:user:clicked", "history")} <= kinds


def test_a_damaged_state_is_refused(site, tmp_path):
    shutil.copytree(site / "bundle", tmp_path / "bundle")
    (state,) = tmp_path.glob("bundle/*/state.bin")
    state.write_bytes(state.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"state\.bin is damaged"):
        clickrank.load(tmp_path / "bundle")


def test_counters_of_other_settings_are_cleaned_up_but_not_the_trained_ones(site, tmp_path):
    config = feed_config(str(site / "log.parquet"), tmp_path / "out", model__name="lr")
    train(config)
    for refresh in ("1h", "2h"):
        cli("preprocess", saved(config, tmp_path), f"features.refresh={refresh}")
    assert len(list(tmp_path.glob("out/prepared/_counted/*/state.bin"))) == 2
    cli("evaluate", saved(config, tmp_path), f"data.test={site / 'later.parquet'}")
    export(config.output, str(tmp_path / "bundle"))
    assert clickrank.load(tmp_path / "bundle").bundle.state.until < DAY_3 * 10**6


def test_daily_carries_the_state_on_and_a_server_keeps_its_events_across_the_swap(tmp_path):
    days = [feed(1500, day) for day in range(4)]
    features = FEED | {"counters": [{"by": "item", "half_lives": ["30m"]}], "dense": ["size"]}
    join = [{"table": str(tmp_path / "users.csv"), "key": "user"}]
    config = feed_config(str(tmp_path / "logs"), tmp_path / "out", features, data__join=join)
    config.daily.keep_releases, config.daily.tolerance = 2, 0.05
    releases = Releases(config.output)

    def take(day):
        users = {"user": [f"u{n}" for n in range(40)], "size": np.arange(40) + day / 10}
        pl.DataFrame(users).write_csv(tmp_path / "users.csv")
        (folder := tmp_path / f"logs/day={day}").mkdir(parents=True)
        days[day].write_parquet(folder / "part.parquet")
        (folder / "_SUCCESS").touch()
        assert [(v.status, v.reasons) for v in loop.run_days(config, [])] == [("published", [])]
        shutil.rmtree(folder)

    def counted_files():
        return {p: p.stat().st_mtime_ns for p in tmp_path.glob("out/prepared/**/*.parquet")}

    take(0)
    follower, first = Follower(releases.pointer), counted_files()
    for rows in (days[1], days[2][:2000]):
        follower.scorer.observe(rows)
    take(1)
    follower.refresh()
    fresh, asking = clickrank.load(releases.pointer), days[2][2000:2400]
    assert fresh.bundle.version == follower.scorer.bundle.version
    fresh.observe(days[2][:2000])
    np.testing.assert_allclose(follower.scorer.predict(asking), fresh.predict(asking), atol=1e-6)
    take(2)
    take(3)
    assert first.items() <= counted_files().items()
    states = sorted(tmp_path.glob("out/prepared/_counted/*/state.bin"))
    assert len(states) == 2
    latest = clickrank.load(releases.pointer)
    known = len(np.unique(latest.state.timelines[0][:, 0]))
    assert known < 50 < pl.concat(days)["item"].n_unique() / 4
    pl.concat(days).write_parquet(tmp_path / "all.parquet")
    whole = job_of(
        feed_config(str(tmp_path / "all.parquet"), tmp_path / "whole", features, data__join=join)
    )
    expected, _ = stored_features(whole, "test")
    whole.splits.test = releases.current().days[-1].rows
    found, _ = stored_features(whole, "test")
    for name, values in expected.items():
        np.testing.assert_equal(found[name][-len(values) :], values, name)


def test_a_derived_time_and_a_log_of_requests_are_counted_alike_everywhere(tmp_path):
    def requests(log):
        rows = log.group_by("request", maintain_order=True).agg(
            pl.col("user").first(),
            minute=pl.col("time").first() // 60,
            shown="item",
            clicks=pl.col("item").filter(pl.col("clicked") == 1),
        )
        return rows.with_columns(pl.col("shown", "clicks").cast(pl.List(pl.String)))

    requests(feed(1500, days=3)).write_ndjson(log := tmp_path / "log.jsonl")
    (later := requests(LATER[:400])).write_ndjson(tmp_path / "later.jsonl")
    derive = {"time": "minute * 60", "clicked": "array_contains(clicks, item)"}
    derive |= {"chance": "1.0 / array_length(shown)"}
    features = RANKED | {"counters": [{"by": "item", "expected": "chance", "rank": True}]}
    changes = {"data__derive": derive, "data__explode": {"item": "shown"}, "model__name": "lr"}
    train(feed_config(str(log), tmp_path / "out", features, **changes))
    export(str(tmp_path / "out"), str(tmp_path / "bundle"))
    expected, _ = predicted(tmp_path / "bundle", tmp_path / "later.jsonl", tmp_path)
    model, found = clickrank.load(tmp_path / "bundle"), []
    for row in later.to_dicts():
        found += model.predict([{k: v for k, v in row.items() if k != "clicks"}]).tolist()
        assert model.observe([row | {"unread": 1}]).counted == 4
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(UserError, match="has no 'clicks'"):
        model.observe([{"user": "u1", "shown": [1, 2]}])
    assert "counter item" in cli("explain", tmp_path / "bundle", log).stdout


def test_rows_that_the_state_cannot_know_are_warned_of_once(model, capfd):
    for seconds in (START, START, DAY_3 + 10**6, DAY_3 + 10**6):
        score_of(model, 1, seconds)
    said = " ".join(capfd.readouterr().err.split())
    assert (said.count("sees too few events"), said.count("keep them fresh")) == (1, 1)


def test_a_replay_refuses_a_label_that_it_cannot_read(site, tmp_path):
    spelt = pl.col("clicked").replace_strict({0: "0", 1: "si"})
    LATER.with_columns(spelt).write_csv(log := tmp_path / "log.csv")
    said = refusal("predict", site / "bundle", log, "--to", tmp_path / "scores.csv")
    assert "clicked: 'si' is not a binary label" in said


def test_a_model_with_ranks_refuses_a_row_with_no_request(model):
    with pytest.raises(UserError, match="has no 'request'"):
        model.predict([{"user": "u1", "item": 1}])


def test_events_need_what_is_counted_and_another_label_has_a_state_of_its_own(tmp_path):
    log = feed(600).with_columns(liked=1 - pl.col("clicked"), chance=0.25, device=pl.lit("web"))
    ahead = log[:1].with_columns(time=pl.lit(int(time.time()) + 72_000, pl.Int64))
    pl.concat([log, ahead]).write_parquet(tmp_path / "log.parquet")
    features, store = {"counters": [{"by": "item", "expected": "chance"}]}, MemoryStore()
    models = []
    for label in ("clicked", "liked"):
        changes = {"data__label": label, "data__where": "device <> 'bot'", "model__name": "lr"}
        train(feed_config(str(tmp_path / "log.parquet"), tmp_path / label, features, **changes))
        export(str(tmp_path / label), bundle := str(tmp_path / f"{label}-bundle"))
        models.append(Scorer(*find_bundle(bundle), store=store))
    event = {"time": DAY_3, "item": 5000, "clicked": 1, "chance": 0.25, "device": "web"}
    for name in ("chance", "device"):
        with pytest.raises(UserError, match=f"has no '{name}'"):
            models[0].observe([{key: value for key, value in event.items() if key != name}])
    with pytest.raises(UserError, match="is not from 0 to 1"):
        models[0].observe([event | {"chance": "inf"}])
    before = [score_of(model, 5000, DAY_3 + 900) for model in models]
    assert models[0].observe([event] * 9).counted == 9  # in spite of the row that is dated ahead
    after = [score_of(model, 5000, DAY_3 + 900) for model in models]
    assert (after[0] != before[0], after[1]) == (True, before[1])
