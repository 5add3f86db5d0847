"""The reader and a bundle against a slow object store, and the reader beside a busy loop."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from statistics import median
from urllib.parse import urlsplit

import httpx
import psutil

from benchmarks import workload
from benchmarks.measure import CLICKRANK, Table, rate, run
from benchmarks.peers.common import BATCH, report
from clickrank.pipeline import storage
from clickrank.pipeline.config import load_config
from clickrank.pipeline.environment import environment
from tests.support import services
from tests.support.relay import relay

FILES, DELAY, ROUNDS = 500, 0.025, 5
BUNDLE_GB, STALL_SECONDS = 9, 20


@contextmanager
def slow_store(delay):
    """Gives an S3 server, a relay in front of it, and the environment of a client of the relay."""
    with tempfile.TemporaryDirectory(dir=workload.WORK) as folder, services.SeaweedFS(folder) as s3:
        listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with relay(listener, urlsplit(s3.environment["AWS_ENDPOINT_URL"]).port, delay) as process:
            yield s3, process, s3.environment | {"AWS_ENDPOINT_URL": address}


@contextmanager
def on_cores(cores):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    yield
    os.sched_setaffinity(0, before)


def in_files(rows):
    if not (folder := workload.WORK / f"files-{rows}").exists():
        log = workload.log(rows)
        folder.mkdir()
        subprocess.run(["split", f"--lines={rows // FILES}", log, folder / "part-"], check=True)
    return folder


def remote_reader():
    """The reader has one core, and the store with its relay the others, as if far away."""
    own, *others = sorted(os.sched_getaffinity(0))
    header = ["rows a file", "from the disk", f"from S3, +{DELAY * 1000:.0f} ms", "share"]
    with Table("remote_reader", *header) as table:
        for rows in (2_000_000, 10_000_000):
            path = workload.config(f"files-{rows}-out", in_files(rows), data={"format": "csv"})
            run(*CLICKRANK, "preprocess", path)
            with on_cores(others), slow_store(DELAY) as (s3, _, client):
                prepared, prefix = path.with_suffix("") / "prepared", s3.new_prefix()
                this = [sys.executable, "-m", __name__]
                run(*this, "upload", prepared, prefix, env=s3.environment)
                with on_cores([own]):
                    rates = [
                        [
                            run(*this, "read", path, at, env=client).result["rate"]
                            for at in (prepared, prefix)
                        ]
                        for _ in range(ROUNDS)
                    ]
            local, remote = map(median, zip(*rates, strict=True))
            table.add(f"{rows // FILES:,}", rate(local), rate(remote), f"{remote / local:.0%}")


def upload(folder, prefix):
    for file in Path(folder).glob("*.parquet"):
        storage.write(f"{prefix}/{file.name}", [file.read_bytes()])


def reader_of(path, folder=None):
    from clickrank.pipeline.loading.reader import Reader
    from clickrank.pipeline.memory import keep_freed_memory
    from tests.support.data import collator_of, job_of

    keep_freed_memory()
    job = job_of(load_config(path))
    split, collator = job.splits.train, collator_of(job)
    next(Reader(job.splits.valid, collator, BATCH, seed=0).epoch())  # loads the compiled loops
    split = type(split).model_validate(split.model_dump() | {"folder": folder or split.folder})
    return job, Reader(
        split, collator, BATCH, seed=0, targets=split.targets(job.config.data), slices=8
    )


def read(path, folder):
    """Times a first epoch, in which every file must still be opened."""
    _, reader = reader_of(path, folder)
    storage.find(folder)  # a run has made its client long before it reads
    started = time.perf_counter()
    report(rate=sum(batch.rows for batch in reader.epoch()) / (time.perf_counter() - started))


def busy_loop():
    """A loop of tiny torch operations stands in for a host that launches a GPU's kernels."""
    path = workload.config(f"files-{10**7}-out", in_files(10**7), data={"format": "csv"})
    run(*CLICKRANK, "preprocess", path)
    places = ["none", "thread", "process"]
    found = [
        [run(sys.executable, "-m", __name__, "loop", path, where).result["ms"] for where in places]
        for _ in range(ROUNDS)
    ]
    with Table("busy_loop", "no reader", "`thread`", "`process`") as table:
        table.add(*(f"{median(times):.1f} ms" for times in zip(*found, strict=True)))


def loop(path, where):
    import torch

    from clickrank.pipeline.loading.process import ReaderProcess
    from clickrank.pipeline.loading.reader import prefetched
    from clickrank.pipeline.preprocessing.fitted import fitted_folder, slots_uri
    from clickrank.pipeline.training.builder import build_layout

    job, reader = reader_of(path)
    layout = build_layout(job.config, job.fitted, job.splits.train.rows)
    slots = slots_uri(fitted_folder(job.config), job.fitted.key)
    with closing(ReaderProcess(job.fitted, layout, slots)) as process:
        sources = {"thread": reader.epoch(), "process": process.epoch(reader, 0, 0)}
        times, x = [], torch.ones(8)
        for _ in islice(prefetched(sources[where]) if where in sources else count(), 600):
            for _ in range(12_000):
                x.neg_()
            times.append(time.perf_counter())
    report(ms=1000 * (times[-1] - times[100]) / (len(times) - 101))


def large_bundle():
    """Exports tables of several volumes to S3, and serves them. The store stalls during both."""
    rows = int(BUNDLE_GB * 1e9 / (64 * 4))
    path = workload.config(
        "large",
        workload.held_out(),
        True,
        features={"sparse": ["C1", {"name": "C3", "hash_size": rows}], "dense": []},
        model={"name": "fm", "embedding_dim": 63},
        sharding={"table_precision": "fp16"},
    )
    lean = ["train.embedding_optimizer=rowwise_adagrad", "train.checkpoint_mode=in_place"]
    run(*CLICKRANK, "run", path, *lean)
    header = ["command", "GB as the store stalls", f"GB {STALL_SECONDS} s later", "peak GB"]
    with slow_store(0) as (s3, stallable, client), Table("large_bundle", *header) as table:
        bundle, port, log = s3.new_prefix(), services.free_port(), workload.WORK / "large.log"
        for command, ended in (
            (["export", path, "--to", bundle], lambda process: process.poll() is not None),
            (["serve", bundle, "--port", port], lambda _: "Serving" in log.read_text()),
        ):
            process = services.start([*CLICKRANK, *command], log, env=os.environ | client)
            try:
                used = _through_a_stall(process, stallable, ended)
                if command[0] == "serve":
                    row = {"rows": [{"C1": "a", "C3": "b"}]}
                    httpx.post(f"http://127.0.0.1:{port}/predict", json=row).raise_for_status()
                assert not process.poll(), log.read_text()
            finally:
                services.kill_tree(process)
            table.add(f"`{command[0]}`", *(f"{size / 1e9:.2f}" for size in used))
        with environment(s3.environment):
            print([(storage.name_of(e.uri), e.size) for e in storage.list_files(bundle)])
    shutil.rmtree(path.with_suffix(""))
    log.unlink()


def _through_a_stall(process, stallable, ended):
    """The memory, without mapped files, at the start and the end of a stall, and at most."""

    def memory():
        sizes = []
        with suppress(psutil.Error):
            for member in [own := psutil.Process(process.pid), *own.children(True)]:
                sizes.append((found := member.memory_info()).rss - found.shared)
        seen.append(sum(sizes))
        return seen[-1]

    def sent():
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    seen, before = [], sent()
    services.wait_for(lambda: memory() and sent() - before > 4e9, 900, 0.2)
    stallable.send_signal(signal.SIGSTOP)
    first = memory()
    time.sleep(STALL_SECONDS)
    last = memory()
    stallable.send_signal(signal.SIGCONT)
    services.wait_for(lambda: (memory(), ended(process))[1], 900, 0.2)
    return first, last, max(seen)


if __name__ == "__main__":
    {"upload": upload, "read": read, "loop": loop}[sys.argv[1]](*sys.argv[2:])
