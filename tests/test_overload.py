"""A real server under overload, with slow clients, lost workers, and an overwritten bundle."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

import numpy as np
import polars as pl
import psutil
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import clickrank
from clickrank.jobs.train import train
from clickrank.pipeline import container
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.event_stores import Additions, MemoryStore
from clickrank.pipeline.serving.follower import Follower
from clickrank.pipeline.serving.http import create_app
from clickrank.pipeline.training.export import export
from tests.support.bundles import family_of, serving
from tests.support.events import START, feed, feed_config
from tests.support.services import TOOLS, wait_for

ODD = 'a "b"\\\nc'
FEATURES = {
    "dense": ["price"],
    "sparse": [
        "user",
        {"name": ODD, "column": "shop"},
        {"name": "moment", "column": "time"},
        {"name": "day", "column": "time", "part": "weekday"},
    ],
    "counters": [{"by": "item", "half_lives": ["1d"]}],
    "min_count": 2,
}
LOG = feed(600).with_columns(
    price=pl.when(pl.col("request") % 4 > 0).then(pl.col("item") / 7), shop=pl.col("item") % 5
)
ROW = {"user": "u1", "item": 5000, "shop": 1, "time": START + 90_000}
BODY = json.dumps({"rows": [ROW]}).encode()
LARGE = json.dumps({"rows": [ROW | {"user": "u" * 900_000}]}).encode()
LIMITS = ["--workers", 2, "--queue", 3, "--max-body-mb", 1, "--max-connections", 60]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model of a synthetic feed, exported twice. Its time is both an id and a weekday."""
    folder = tmp_path_factory.mktemp("overload")
    LOG.write_parquet(folder / "log.parquet")
    train(feed_config(str(folder / "log.parquet"), folder / "out", FEATURES, model__name="fm"))
    for marker in folder.glob("out/checkpoints/*/checkpoint.json"):
        os.utime(marker, (time.time() - 86_400,) * 2)
    export(str(folder / "out"), str(folder / "bundle"))
    export(str(folder / "out"), str(folder / "int8"), "int8")
    return folder


@pytest.fixture(scope="module")
def client(site):
    shutil.copytree(site / "bundle", site / "live")
    with serving(site / "live", site / "log", *LIMITS) as client:
        yield client
    assert "Traceback" not in (site / "log").read_text()


def metrics_of(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def gauge(client, name):
    return metrics_of(client)[f"clickrank_{name}",]


def connect(client):
    return socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60)


def begin(client, body, sent=None, headers="", path="/predict"):
    """A connection that has sent a request, or only the first bytes of its body."""
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n{headers}"
    connection = connect(client)
    connection.sendall(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body[:sent])
    return connection


def reply_on(connection):
    with connection:
        (reply := HTTPResponse(connection)).begin()
        assert reply.status != 503 or reply.headers["Retry-After"] == "1"
        return reply.status, json.loads(reply.read())


@contextmanager
def stopped(workers):
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            if worker.is_running():
                worker.resume()


def test_past_the_queue_requests_are_refused_and_health_still_answers(client):
    with stopped(family_of(client)[1:]):
        waiting = [begin(client, BODY) for _ in range(5)]
        wait_for(lambda: gauge(client, "admitted_requests") == 5)
        for path in ("/predict", "/rank", "/events"):  # each is refused before it sends a body
            assert reply_on(begin(client, LARGE, sent=0, path=path))[0] == 503
        # Such a client reads nothing until it has sent it all, and must still get the refusal.
        assert reply_on(begin(client, LARGE * 10, headers="connection: close\r\n"))[0] == 413
        assert client.get("/health").status_code == client.get("/ready").status_code == 200
        rows = gauge(client, "rows_total")
        waiting.pop().close()
        client.get("/health")
    assert [reply_on(connection)[0] for connection in waiting] == [200] * 4
    wait_for(lambda: gauge(client, "admitted_requests") == 0)
    assert gauge(client, "rows_total") == rows + 4  # not that of the client that gave up


def test_large_bodies_have_bounded_room_and_leave_some_for_small_ones(client):
    with ExitStack() as exits:
        for _ in range(20):
            exits.enter_context(begin(client, LARGE, sent=1))
        assert reply_on(begin(client, LARGE))[0] == 200  # a byte each has taken no room
        for _ in range(20):
            exits.enter_context(begin(client, LARGE, sent=200_000))
        wait_for(lambda: gauge(client, "admitted_bytes") == 7 * len(LARGE))
        assert reply_on(begin(client, LARGE))[0] == 503
        assert reply_on(begin(client, BODY + b" " * 100_000))[0] == 200
    wait_for(lambda: gauge(client, "admitted_bytes") == 0)


def test_the_largest_requests_leave_a_worker_free_for_the_others(client):
    with stopped(family_of(client)[2:]):
        waiting = [begin(client, LARGE) for _ in range(2)]
        wait_for(lambda: gauge(client, "admitted_requests") == 2)
        assert reply_on(begin(client, BODY))[0] == 200 and gauge(client, "admitted_requests") == 2
    assert [reply_on(connection)[0] for connection in waiting] == [200, 200]


def test_a_crowd_of_the_largest_requests_is_answered_or_refused(client):
    with ThreadPoolExecutor(30) as pool:
        statuses = Counter(pool.map(lambda _: reply_on(begin(client, LARGE))[0], range(120)))
    assert statuses[200] and statuses[200] + statuses[503] == 120


def test_chunked_and_compressed_bodies_keep_to_the_limits(client):
    def post(chunks, **headers):
        headers["content-type"] = "application/json"
        return client.post("/predict", content=iter(chunks), headers=headers).status_code

    assert post([BODY[:5], BODY[5:]]) == post([LARGE]) == 200
    assert post([b" " * 300_000] * 4 + [BODY]) == 413
    assert post([BODY], **{"content-encoding": "gzip"}) == 415
    assert client.post("/events", content=b'{"rows": []}').status_code == 422  # as a page can send


def test_idle_connections_make_way_for_new_ones(client):
    with ExitStack() as exits:
        idle = [exits.enter_context(connect(client)) for _ in range(150)]
        (probe := HTTPConnection("127.0.0.1", client.base_url.port)).request("GET", "/health")
        assert probe.getresponse().status == 200
        assert reply_on(idle[0])[0] == 503
        assert len(family_of(client)[0].net_connections()) <= 61


def test_all_workers_see_the_events_and_map_one_copy_of_the_bundle(client, site):
    model, row = clickrank.load(site / "bundle"), ROW | {"item": 6000}
    events = [row | {"user": f"x{n}", "clicked": 1, "time": START + 87_000} for n in range(30)]
    before = model.predict([row])[0]
    assert client.post("/events", json={"rows": events}).json()["counted"] == 30
    model.observe(events)
    assert abs((expected := model.predict([row])[0]) - before) > 1e-3
    with stopped(workers := family_of(client)[1:]):  # so that each gets one of the requests
        waiting = [begin(client, json.dumps({"rows": [row]}).encode()) for _ in workers]
        wait_for(lambda: gauge(client, "admitted_requests") == 2)
    for connection in waiting:
        assert reply_on(connection)[1]["probabilities"] == pytest.approx([expected], abs=1e-6)
    lines = (Path(f"/proc/{worker.pid}/maps").read_text().splitlines() for worker in workers)
    maps = [{line.split()[4] for line in own if line.endswith("(deleted)")} for own in lines]
    assert len(maps) == 2 and maps[0] == maps[1] and len(maps[0]) >= 3
    assert {key[1] for key in metrics_of(client) if key[0] == "process_cpu_seconds_total"} == {
        "server",
        "worker1",
        "worker2",
    }


def test_a_worker_that_dies_costs_one_request_and_is_replaced(client):
    with stopped(workers := family_of(client)[1:]):
        waiting = [begin(client, BODY) for _ in workers]
        wait_for(lambda: gauge(client, "admitted_requests") == 2)
        workers[0].kill()
    assert sorted(reply_on(connection)[0] for connection in waiting) == [200, 503]
    assert reply_on(begin(client, BODY))[0] == 200
    wait_for(lambda: gauge(client, "workers") == 2)


def test_writing_over_the_served_bundle_neither_kills_it_nor_changes_a_score(client, site):
    def scored():
        return client.post("/predict", json={"rows": LOG[:50].to_dicts()}).json()

    before = scored()
    for content in (lambda size: b"", lambda size: b"\x3f" * size):
        for path in (site / "live").glob("*/*"):
            path.write_bytes(
                content((site / "bundle" / path.relative_to(site / "live")).stat().st_size)
            )
        assert scored() == before
    subprocess.run(["cp", "-r", f"{site / 'int8'}/.", site / "live"], check=True)
    wait_for(lambda: scored()["version"] != before["version"])
    np.testing.assert_allclose(scored()["probabilities"], before["probabilities"], atol=0.01)


def test_clients_that_stall_are_timed_out(site, tmp_path):
    many = json.dumps({"candidates": [{}] * 200_000, "context": ROW}).encode()
    options = ["--workers", 1, "--timeout", 3, "--max-rows", 200_000]
    with serving(site / "bundle", tmp_path / "log", *options) as client:
        silent, half = connect(client), connect(client)
        half.sendall(b"POST /predict HTTP/1.1\r\nhost")
        assert reply_on(begin(client, BODY, sent=1))[0] == 408
        with begin(client, many, path="/rank"):  # it never reads its 10 MB reply
            wait_for(lambda: gauge(client, "admitted_bytes") > 2 * len(many))
            wait_for(lambda: gauge(client, "admitted_bytes") == 0)
        assert silent.recv(1) == half.recv(1) == b""
        with stopped(family_of(client)[1:]):  # one is never scored, and one never gets its turn
            replies = [reply_on(found) for found in [begin(client, BODY), begin(client, BODY)]]
        assert [status for status, _ in replies] == [503, 503]
        wait_for(lambda: reply_on(begin(client, BODY))[0] == 200)


def test_sigterm_finishes_the_requests_under_way_and_waits_for_no_stalled_client(site, tmp_path):
    with serving(site / "bundle", tmp_path / "log", "--workers", 1, "--timeout", 600) as client:
        with stopped(workers := family_of(client)[1:]):
            stalled, idle, under_way = begin(client, BODY, 1), connect(client), begin(client, BODY)
            wait_for(lambda: gauge(client, "admitted_requests") == 1)
            for member in family_of(client):  # as a terminal or systemd signals them
                member.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
        assert (reply_on(under_way)[0], reply_on(stalled)[0]) == (200, 503)
        assert client.process.wait(30) == 0
    assert not any(psutil.pid_exists(worker.pid) for worker in workers)
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_metrics_show_skew_beside_training(site):
    client = TestClient(create_app(Follower(str(site / "bundle")), 10_000, 10**7))
    scores = client.post("/predict", json={"rows": LOG.to_dicts()}).json()["probabilities"]
    found = metrics_of(client)

    def share(kind, feature):
        return [
            found[f"clickrank_feature_{kind}_share", feature, s] for s in ("served", "training")
        ]

    assert share("missing", "price") == [0.25, 0.25] and share("missing", ODD) == [0, 0]
    served, training = share("unknown", "moment")  # the held-out rows have later times
    assert served == pytest.approx(training) and 0.15 < training < 0.25
    assert found["clickrank_score_mean", "clicked", "served"] == pytest.approx(np.mean(scores))
    for edge in (0.2, 0.5):
        counted = found["clickrank_score_bucket", "clicked", str(edge), "served"]
        assert counted == (np.array(scores) <= edge).sum()
    held_out = int(found["clickrank_score_count", "clicked", "training"])
    assert found["clickrank_score_mean", "clicked", "training"] == pytest.approx(
        np.mean(scores[-held_out:]), abs=1e-5
    )
    assert 86_400 <= found["clickrank_bundle_age_seconds",] < 90_000  # the export is newer
    skewed = {"context": {"user": None, "shop": "new"}, "candidates": [{"item": 1}] * len(LOG)}
    client.post("/rank", json=skewed).raise_for_status()
    found = metrics_of(client)
    assert share("missing", "user") == share("unknown", ODD) == pytest.approx([0.5, 0], abs=0.03)


def test_a_bundle_of_format_1_is_served_and_may_leave_anything_out():
    stored = TOOLS.parent / "tests/stored/format-1"
    client = TestClient(create_app(Follower(str(stored / "bundle")), 100, 10**6))
    rows = [*pl.read_csv(stored / "log.csv")[:20].to_dicts(), {}]
    found = client.post("/predict", json={"rows": rows}).json()["probabilities"]
    np.testing.assert_allclose(
        found[:20], json.loads((stored / "expected.json").read_text()), atol=1e-6
    )
    sources = {key[-1] for key in metrics_of(client) if key[0] == "clickrank_feature_missing_share"}
    assert sources == {"served"} and ("clickrank_bundle_age_seconds",) in metrics_of(client)


def test_only_what_training_saw_missing_may_be_left_out(tmp_path):
    log = LOG.with_columns(
        once=pl.when(pl.int_range(pl.len()) != 7).then(pl.lit("x")), by=pl.struct("user", "shop")
    )
    log.write_parquet(tmp_path / "log.parquet")
    hour = {"name": "hour", "column": "time", "part": "hour"}
    features = {"dense": ["price", "double"], "sparse": ["once", "by.user", "by.shop", hour]}
    changes = {
        "data__derive": {"double": "item * 2"},
        "model__name": "lr",
    }
    train(feed_config(str(tmp_path / "log.parquet"), tmp_path / "out", features, **changes))
    shutil.rmtree(tmp_path / "out/prepared")  # the rule needs none of it
    export(str(tmp_path / "out"), str(tmp_path / "bundle"))
    model = Follower(str(tmp_path / "bundle")).scorer
    taken = [{"item": 1, "by": None}, {"double": 2, "by": {"user": None}, "by.shop": None}]
    first, second = (model.predict([row])[0] for row in taken)
    assert first == second == model.predict([taken[0] | {"time": time.time()}])[0]
    with pytest.raises(UserError, match=r"Row 2: it leaves out 'by\.shop', 'item', which"):
        model.predict([*taken, {"by": {"user": "u1"}}])
    with pytest.raises(UserError, match="Row 1: it leaves out 'item'"):
        model.rank({"by": {"user": "u1"}}, [{"item": 1, "by": {"shop": 1}}, {"by": None}])


def test_events_in_memory_drop_the_least_recent_keys_at_their_limit():
    store, names = MemoryStore(most_bytes=10_000), [b"%d" % n for n in range(100)]
    for name in names:
        store.append([Additions([b"busy", name], [b"x", b"y" * 100], 60, 10**6)], {})
    kept = [name for name, value in zip(names, store.read(names), strict=True) if value]
    assert 9000 < store.bytes <= 10_000 and store.read([b"busy"]) == [b"x" * 100]
    assert kept == names[store.evicted :] and kept


@pytest.mark.parametrize(
    ("own", "files", "quota"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": "5000"}, 1.5),
        (
            "0::/a/b",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "5000 10000", "a/memory.max": "5000"},
            0.5,
        ),
        (
            "4:cpu,cpuacct:/hidden\n3:memory:/hidden",
            {
                "cpu/cpu.cfs_quota_us": "100",
                "cpu/cpu.cfs_period_us": "100",
                "memory/memory.limit_in_bytes": "5000",
            },
            1,
        ),
    ],
)
def test_cores_and_memory_are_the_containers(own, files, quota, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(container, "CGROUPS", tmp_path)
    monkeypatch.setattr(container, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (container.cpu_quota(), container.memory_limit()) == (quota, 5000)
    assert container.cores() == np.ceil(quota)
