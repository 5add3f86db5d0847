"""Starts the ranks: under torchrun, on a Ray cluster, or on this machine."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from clickrank.pipeline import cluster, container
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.devices import device_type, gpu_count, under_torchrun
from clickrank.pipeline.environment import environment
from clickrank.pipeline.errors import Failure, Transient
from clickrank.pipeline.job import Job

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def launch(settings: TrainSettings, make_job: Callable[[], Job]) -> dict[str, Any] | None:
    """Runs a job, and gives its metrics. Under torchrun, all ranks but the first get None.

    It takes a function that makes the job, because under torchrun every rank comes here, and only
    the first may prepare the data.
    """
    if under_torchrun():
        return _join_torchrun(settings, make_job)
    job = make_job()
    if cluster.address():
        from clickrank.pipeline.training.ray_train import run_on_cluster

        return run_on_cluster(job)
    from clickrank.pipeline.training.hardware import ranks_and_device

    gpus = gpu_count(settings) if device_type(settings) == "cuda" else 0
    count = ranks_and_device(job, lambda _: gpus)[0]
    if count == 1:
        return run_alone(job)
    with _meeting_place() as meeting:
        return _spawn(job, count, meeting)


def run_alone(job: Job, on_validation: Any = None) -> dict[str, Any]:
    """Runs the job on one rank, in this process."""
    with _meeting_place() as meeting:
        return _run_local(0, job, 1, meeting, on_validation) or {}


@contextmanager
def _meeting_place() -> Iterator[str]:
    """A file through which local ranks find each other. Torch's TCP store would open a port."""
    with environment(LOOPBACK), tempfile.TemporaryDirectory() as folder:
        yield os.path.join(folder, "ranks")


def _join_torchrun(settings: TrainSettings, make_job: Callable[[], Job]) -> dict[str, Any] | None:
    from clickrank.pipeline.training.ranks import joined
    from clickrank.pipeline.training.rendezvous import torchrun_rendezvous
    from clickrank.pipeline.training.worker import run

    if os.getenv("LOCAL_WORLD_SIZE", "1") == os.environ["WORLD_SIZE"]:
        os.environ.update(LOOPBACK | os.environ)
    gpu = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    with joined(settings, gpu, **torchrun_rendezvous(settings)) as ranks:
        return run(ranks.from_first(make_job), ranks)


def _run_local(
    rank: int, job: Job, count: int, meeting: str, on_validation: Any = None
) -> dict[str, Any] | None:
    import torch

    from clickrank.pipeline.training.ranks import joined
    from clickrank.pipeline.training.worker import run

    if count > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, container.cores() // count))
    address = f"file://{meeting}"
    with joined(job.config.train, init_method=address, rank=rank, world_size=count) as ranks:
        return run(job, ranks, on_validation)


def _child(rank: int, job: Job, count: int, meeting: str, outcomes: Any) -> None:
    try:
        metrics = _run_local(rank, job, count, meeting)
    except Failure as error:
        outcomes.put(error)
        os._exit(error.exit_status)  # torch's teardown would wait for the other ranks
    if rank == 0:
        outcomes.put(metrics)


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """A spawned process imports its parent's `__main__`, which would rerun the caller's script."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _spawn(job: Job, count: int, meeting: str) -> dict[str, Any]:
    import torch.multiprocessing as mp

    from clickrank.pipeline.training.ranks import stopping_on_signal

    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    outcomes, received = mp.get_context("spawn").SimpleQueue(), []
    with _main_module_hidden():
        children = mp.start_processes(_child, (job, count, meeting, outcomes), count, join=False)

    def forward_signal() -> None:
        for process in children.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGTERM)

    ended, died = False, None
    with stopping_on_signal(forward_signal):
        while not ended:
            try:
                ended = children.join(timeout=0.2, grace_period=2)
            except mp.ProcessExitedException as error:
                ended, died = True, error
            while not outcomes.empty():
                received.append(outcomes.get())
    if died is None:
        return received[0]
    causes = [e for e in received if isinstance(e, Failure) and not isinstance(e, Transient)]
    raise (
        causes[0]
        if causes
        else Failure(f"A rank has died or is stuck ({died}). Rerun to continue.")
    )
