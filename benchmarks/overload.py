"""`clickrank serve` with small requests, and at ten times its capacity with the largest ones."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, _kilobytes, run
from benchmarks.peers.common import IDS, NUMBERS
from benchmarks.scoring import percentiles
from tests.support.bundles import serving

LOG_ROWS, MOST_ROWS, MOST_BYTES = 100_000, 10_000, 16_000_000
SMALL_SECONDS, CAPACITY_SECONDS, OVERLOAD_SECONDS, CLIENTS, TIMES_CAPACITY = 3, 5, 15, 8, 10
# The probe has a process of its own, so that the load's clients do not delay it.
PROBE = """
import http.client, sys, time
while True:
    started, connection = time.perf_counter(), http.client.HTTPConnection("127.0.0.1", sys.argv[1])
    connection.request("GET", "/health")
    assert connection.getresponse().status == 200
    print(time.perf_counter() - started, flush=True)
    connection.close()
    time.sleep(0.05)
"""


def bundle_of_reference():
    """The reference DeepFM on synthetic rows, but with its last id read as a list."""
    sparse = [*IDS[:-1], {"name": IDS[-1], "separator": "|"}]
    sections = {"model": {"name": "deepfm"}, "features": {"sparse": sparse}}
    config = workload.config("overload", workload.log(LOG_ROWS), **sections)
    run(*CLICKRANK, "run", config)
    run(*CLICKRANK, "export", config, "--to", bundle := workload.WORK / "overload-bundle")
    return bundle


def message(path, body):
    text = json.dumps(body, separators=(",", ":")).encode()
    assert len(text) <= MOST_BYTES
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(text)}\r\n\r\n".encode() + text


def messages():
    rows = workload.frame(workload.log(LOG_ROWS))[:MOST_ROWS].drop("label")
    context = rows.select(NUMBERS[:7] + IDS[13:]).row(0, named=True)
    candidates, dicts = rows.select(NUMBERS[7:] + IDS[:13]).to_dicts(), rows.to_dicts()
    room = (MOST_BYTES - len(message("/predict", {"rows": dicts}))) // MOST_ROWS
    filled = [row | {IDS[-1]: list(range(100, 100 + room // 4))} for row in dicts]
    history = context | {IDS[-1]: list(range(10_000))}
    return {
        "one": message("/predict", {"rows": dicts[:1]}),
        "rank": message("/rank", {"context": context, "candidates": candidates[:500], "k": 10}),
        "long": message("/rank", {"context": history, "candidates": candidates, "k": 10}),
        "largest": message("/predict", {"rows": filled}),
    }


async def ask(connection, sent):
    """Sends all of a request before it reads, as most clients do. Gives the reply's status."""
    loop, reply = asyncio.get_running_loop(), b""

    async def more():
        if not (chunk := await loop.sock_recv(connection, 1 << 20)):
            raise ConnectionResetError
        return chunk

    await loop.sock_sendall(connection, sent)
    while b"\r\n\r\n" not in reply:
        reply += await more()
    head, _, body = reply.partition(b"\r\n\r\n")
    headers = dict(line.split(b": ", 1) for line in head.lower().split(b"\r\n")[1:])
    while len(body) < int(headers[b"content-length"]):
        body += await more()
    status = int(head.split()[1])
    assert status != 503 or b"retry-after" in headers
    return status


def connected(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setblocking(False)
    return connection


async def in_turn(port, sent, clients, seconds):
    """Each client sends again when it has its reply. Gives replies a second, and their times."""
    began, times = time.perf_counter(), []

    async def client():
        with connected(port) as connection:
            while (started := time.perf_counter()) < began + seconds:
                assert await ask(connection, sent) == 200
                times.append(time.perf_counter() - started)

    await asyncio.gather(*(client() for _ in range(clients)))
    return len(times) / (time.perf_counter() - began), times


async def at_rate(port, sent, rate, seconds):
    """A new client comes at a fixed rate, whatever became of the others. Counts their outcomes."""

    async def client(delay):
        await asyncio.sleep(delay)
        try:
            with connected(port) as connection:
                return await ask(connection, sent)
        except OSError as error:
            return type(error).__name__

    return Counter(await asyncio.gather(*map(client, np.arange(0, seconds, 1 / rate))))


def peak_gb(pid):
    """The sum of each process's own peak, which is more than they ever took together."""
    members = [psutil.Process(pid), *psutil.Process(pid).children(True)]
    return sum(_kilobytes(member, "status", "VmHWM") for member in members) * 1024 / 1e9


@contextmanager
def server(bundle, *options):
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(bundle, Path(folder, "log"), "--poll", 2, *options) as client,
    ):
        yield client.process, client.base_url.port


def small_requests(port, sent):
    for name in ("one", "rank"):
        asyncio.run(in_turn(port, sent[name], CLIENTS, 1))
        yield percentiles(asyncio.run(in_turn(port, sent[name], 1, SMALL_SECONDS))[1])
        yield f"{asyncio.run(in_turn(port, sent[name], CLIENTS, SMALL_SECONDS))[0]:,.0f}"


def overloaded(process, port, sent):
    started = time.perf_counter()
    with connected(port) as connection:
        assert asyncio.run(ask(connection, sent["long"])) == 200
    seconds = time.perf_counter() - started
    yield "`/rank` of 10,000, with 10,000 ids in its context", f"{seconds:.2f} s"
    yield "peak memory until then", f"{peak_gb(process.pid):.2f} GB"
    largest, cores = sent["largest"], len(os.sched_getaffinity(0))
    capacity = asyncio.run(in_turn(port, largest, cores + 1, CAPACITY_SECONDS))[0]
    yield f"capacity for 10,000 rows in {len(largest) / 1e6:.1f} MB", f"{capacity:.1f} a second"
    with subprocess.Popen(
        [sys.executable, "-c", PROBE, str(port)], stdout=subprocess.PIPE
    ) as probe:
        try:
            found = asyncio.run(at_rate(port, largest, TIMES_CAPACITY * capacity, OVERLOAD_SECONDS))
            assert probe.poll() is None, "/health failed"
        finally:
            probe.kill()
        health = np.array(probe.stdout.read().split(), float)
    yield f"sent at {TIMES_CAPACITY} times that, for {OVERLOAD_SECONDS} s", f"{found.total():,}"
    outcomes = (found.pop(200, 0), found.pop(503, 0), found.total())
    yield "answered, refused with 503, or neither", "{:,}, {:,} and {:,}".format(*outcomes)
    yield "`/health` meanwhile", f"{percentiles(health)}, longest {health.max() * 1000:.0f} ms"
    yield "peak memory, all processes", f"{peak_gb(process.pid):.2f} GB"
    with socket.create_connection(("127.0.0.1", port)) as stalled:
        stalled.sendall(largest[: largest.index(b"{") + 1])
        time.sleep(0.2)
        started = time.perf_counter()
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    yield "SIGTERM to exit, with a stalled client", f"{time.perf_counter() - started:.1f} s"


def overload():
    bundle, sent = bundle_of_reference(), messages()
    columns = ("one row", f"a second, {CLIENTS} clients", "500 candidates", "a second")
    with Table("workers", "scoring in", *columns) as table:
        for name, options in {"threads": ["--workers", 0], "processes": []}.items():
            with server(bundle, *options) as (_, port):
                table.add(name, *small_requests(port, sent))
    with Table("overload", "measure", "result") as table, server(bundle) as (process, port):
        for row in overloaded(process, port, sent):
            table.add(*row)
