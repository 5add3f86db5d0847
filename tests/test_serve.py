"""The HTTP service, as a real process."""

import re
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from clickrank.jobs.train import train
from clickrank.pipeline.training.export import export
from tests.support.bundles import family_of, serving
from tests.support.logs import make_log, small
from tests.support.runs import cli, refusal
from tests.support.services import wait_for

ROWS = make_log(20, seed=5).to_dicts()
NULLS = '"user": null, "item": null, "age": null, "time": null'
"""The columns that the training log never lacks."""


@pytest.fixture(scope="module")
def bundles(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for model in ("fm", "deepfm"):
        train(small(log, folder / f"{model}-run", model__name=model))
        export(str(folder / f"{model}-run"), str(folder / model))
    return folder / "fm", folder / "deepfm"


@pytest.fixture(scope="module")
def client(bundles, tmp_path_factory):
    with serving(
        bundles[1], tmp_path_factory.mktemp("serve") / "log", "--max-rows", 50, "--max-body-mb", 0.1
    ) as client:
        yield client


def test_rank_is_predict_sorted(client):
    context, candidates = (
        {"user": "u1", "age": 30, "time": None},
        [{"item": item, "price": 2.5} for item in range(9)],
    )
    scores = client.post("/predict", json={"rows": [context | c for c in candidates]}).json()[
        "probabilities"
    ]
    ranking = client.post(
        "/rank", json={"context": context, "candidates": candidates, "k": 3}
    ).json()["ranking"]
    assert [(r["probability"], r["index"]) for r in ranking] == sorted(
        zip(scores, range(9), strict=True), reverse=True
    )[:3]
    assert client.post("/predict", json={"rows": []}).json()["probabilities"] == []


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/predict", '{"rows": [{}, {"usr": "u1"}]}', 422, "Row 1: 'usr' is no feature"),
        (
            "/predict",
            '{"rows": [{"price": "cheap"}]}',
            422,
            "Row 0: price: 'cheap' is not a number",
        ),
        ("/predict", '{"rows": [{"user": ["a"]}]}', 422, "Row 0: user: holds a list"),
        ("/predict", '{"rows": [{"user": {"a": 1}}]}', 422, "Row 0: user: holds an object"),
        ("/predict", '{"rows": [{"user": "\\ud800"}]}', 422, "Row 0: user: the text is not valid"),
        ("/predict", '{"rows": [{"tags": "a", "tag_weights": "1|2"}]}', 422, "Row 0: tag_weights"),
        ("/predict", '{"rows": [{}, 3]}', 422, "rows.1"),
        ("/predict", '{"rows": NaN}', 422, "rows"),
        ("/predict", '{"rows": [', 422, "JSON"),
        ("/predict", "[" * 5000, 400, "body"),
        ("/predict", "[" * 50_000, 413, "lists and objects"),
        ("/predict", '{"rows": [' + "{}," * 50 + "{}]}", 413, "51 rows"),
        ("/predict", '{"rows": [{"user": "' + "a" * 200_000 + '"}]}', 413, "100,000 bytes"),
        ("/rank", '{"context": {"pricee": 3}, "candidates": [{}]}', 422, "candidate 0: 'pricee'"),
        ("/rank", '{"candidates": [{}], "k": 0}', 422, "k"),
        (
            "/rank",
            '{"candidates": [{}, {"item": 1}]}',
            422,
            "1: it leaves out 'age', 'time', 'user'",
        ),
        (
            "/predict",
            '{"rows": [{}, {"user": 1, "age": 2, "time": null}]}',
            422,
            "out 'item', which",
        ),
        ("/predict", '{"rows": [], "row": []}', 422, "'row' is not one of"),
        ("/predict", '{"rows": [{"tags": [' + "[]," * 9000 + "[]]}]}", 413, "lists and objects"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_names_its_row_and_field(client, path, body, status, words):
    body = re.sub(r'(?<=\[)\{(?=["}])', "{" + NULLS + ",", body, count=1).replace(",}", "}")
    reply = client.post(path, content=body, headers={"content-type": "application/json"})
    assert reply.status_code == status and words in reply.json()["detail"]


def test_health_readiness_metrics_and_loopback(client, bundles):
    assert client.get("/health").json() == {"status": "ok"}
    assert client.get("/ready").json()["model"] == "deepfm"
    client.post("/predict", json={"rows": ROWS})
    assert 'clickrank_requests_total{path="/predict",status="200"}' in client.get("/metrics").text
    ports = psutil.Process(client.process.pid).net_connections()
    assert {port.laddr.ip for port in ports} == {"127.0.0.1"}
    assert "Cannot listen" in refusal("serve", bundles[0], "--port", client.base_url.port)


def test_schemathesis_finds_no_server_error(client, tmp_path):
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{client.base_url}/openapi.json",
    ]
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    cli(
        "--checks",
        checks,
        "--max-examples",
        60,
        "--seed",
        1,
        command=command,
        cwd=tmp_path,
        env={"NO_PROXY": "127.0.0.1"},
    )


def put(source, target):
    """As an export does: the files, then the manifest."""
    shutil.copytree(
        source,
        target,
        dirs_exist_ok=True,
        ignore=lambda folder, names: [
            n for n in names if n == "bundle.json" or (target / n).is_dir()
        ],
    )
    shutil.copy(source / "bundle.json", target / "next")
    (target / "next").replace(target / "bundle.json")
    return next(path.name for path in source.iterdir() if path.is_dir())


def test_swaps_under_load_drop_no_request_and_leak_nothing(bundles, tmp_path):
    put(bundles[0], live := tmp_path / "live")
    done, answers, resident = threading.Event(), {}, []

    def ask():
        for count in range(20_000):
            reply = client.post("/predict", json={"rows": ROWS})
            assert reply.status_code == 200
            answer = reply.json()
            assert answers.setdefault(answer["version"], answer) == answer
            if done.is_set():
                return count

    with serving(live, tmp_path / "log", "--workers", 2) as client, ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(ask) for _ in range(3)]
        try:
            for swap in range(1, 31):
                version = put(bundles[swap % 2], live)
                wait_for(lambda version=version: client.get("/ready").json()["version"] == version)
                resident.append([member.memory_info().rss for member in family_of(client)])
            next(live.glob(f"{put(bundles[1], tmp_path / 'x')}/head.onnx")).write_bytes(b"broken")
            put(bundles[1], live)
            wait_for(lambda: client.get("/ready").json()["newer_bundle_refused"])
        finally:
            done.set()
        assert all(asker.result() > 10 for asker in askers) and len(answers) == 2
        assert client.get("/ready").json()["model"] == "fm"
        assert max(member.num_fds() for member in family_of(client)) < 40
    for own in zip(*resident, strict=True):
        assert max(own[20:]) - max(own[:10]) < 25e6
    assert "head.onnx is damaged" in (tmp_path / "log").read_text()
