"""Ranks on a Ray cluster, placed and restarted by Ray Train. The driver needs no GPU."""

import logging
import os
import threading
import time
from functools import partial
from typing import Any

import ray
import ray.train.torch
from fsspec.implementations.arrow import ArrowFSWrapper
from pyarrow import fs
from ray.train import FailureConfig, RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clickrank.pipeline import cluster, progress, storage
from clickrank.pipeline.devices import gpu_count
from clickrank.pipeline.errors import Failure, Interrupted, Transient
from clickrank.pipeline.job import Job
from clickrank.pipeline.training import hardware
from clickrank.pipeline.training.ranks import joined, stopping_on_signal
from clickrank.pipeline.training.rendezvous import use_interface_of

PEERS_FAIL_WITHIN_SECONDS = 10
SIGNAL_CHECK_SECONDS = 0.2
MOST_CORES_A_GPU = 8


class _Mailbox:
    """An actor through which the driver and the ranks tell each other what Ray Train cannot.

    Ray Train returns no value from a rank, and would restart the ranks even for a user's mistake,
    so they leave their metrics or their error here. They cannot handle signals either, so here they
    learn that the driver has had one.
    """

    def __init__(self) -> None:
        self._outcomes: list[Any] = []
        self._stop, self._first_rank = False, None

    def put(self, outcome: Any) -> None:
        self._outcomes.append(outcome)

    def get(self) -> list[Any]:
        return self._outcomes

    def set_first_rank(self, actor: Any) -> None:
        self._first_rank = actor

    def ask_to_stop(self) -> Any:
        """Gives the first rank's actor, so that the driver can tell if there is one to wait for."""
        self._stop = True
        return self._first_rank

    def stop_asked(self) -> bool:
        return self._stop


class _OnNodeAddresses(TorchConfig):
    """Has gloo use the address by which Ray knows each node. It is too late once a rank runs."""

    @property
    def backend_cls(self) -> type:
        class Backend(super().backend_cls):  # type: ignore[misc]
            def on_start(self, worker_group: Any, backend_config: Any) -> None:
                worker_group.execute(lambda: use_interface_of(ray.util.get_node_ip_address()))
                super().on_start(worker_group, backend_config)

        return Backend


class _WithoutFolders(ArrowFSWrapper):
    """An object store needs no folders, yet Ray creates them.

    For that Arrow calls HeadBucket, which a role that is limited to a prefix may not.
    """

    cachable = False

    def mkdir(self, path: str, create_parents: bool = True, **options: Any) -> None:
        pass


def run_storage(output: str) -> dict[str, Any]:
    """Where Ray keeps its own records of a run, which all nodes must reach."""
    system, path = storage.locate(storage.join(output, "ray"))
    if output.startswith("s3://"):
        system = fs.PyFileSystem(fs.FSSpecHandler(_WithoutFolders(system)))
    return {"storage_path": path, "storage_filesystem": system}


def run_on_cluster(job: Job) -> dict[str, Any]:
    settings = job.config.train
    with cluster.connected():
        on_a_gpu = ray.remote(num_gpus=1, num_cpus=0)(hardware.gpu_bytes_here)
        count, on_gpus = hardware.ranks_and_device(
            job, partial(gpu_count, settings), lambda: ray.get(on_a_gpu.remote())
        )
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        scaling = ScalingConfig(
            num_workers=count,
            use_gpu=on_gpus,
            resources_per_worker={"CPU": _cores_a_rank(nodes, count, on_gpus)},
        )
        signalled = threading.Event()
        with stopping_on_signal(signalled.set):
            outcome = _fit(job, scaling, signalled)
            while isinstance(outcome, Interrupted) and not signalled.is_set():
                progress.say("A node is being drained. The ranks have saved, and go on elsewhere.")
                outcome = _fit(job, scaling, signalled)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _fit(job: Job, scaling: ScalingConfig, signalled: threading.Event) -> Any:
    """Runs the ranks until they end or stop. It gives their metrics, or else the error."""
    settings, name = job.config.train, f"ranks-{time.time_ns()}"
    # On a worker, the mailbox would be lost with that node, and then no restart could succeed.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(_Mailbox).remote()
    trainer = TorchTrainer(
        partial(_run_rank, job, mailbox),
        scaling_config=scaling,
        torch_config=_OnNodeAddresses(timeout_s=int(settings.timeout)),
        run_config=RunConfig(
            name=name,
            failure_config=FailureConfig(max_failures=settings.restarts),
            **run_storage(job.config.output),
        ),
    )
    errors: list[Exception] = []

    def fit() -> None:
        try:
            trainer.fit()
        except TrainingFailedError as error:
            errors.append(Failure(f"The ranks failed too often: {error}"))
        except Exception as error:
            errors.append(error)

    # On the main thread, Ray Train would take Ctrl-C for itself, and exit with 0 and no save.
    (fitting := threading.Thread(target=fit, name="clickrank-fit", daemon=True)).start()
    while fitting.is_alive():
        fitting.join(SIGNAL_CHECK_SECONDS)
        if signalled.is_set() and not _is_alive(ray.get(mailbox.ask_to_stop.remote())):
            mailbox.put.remote(Interrupted("Stopped while no rank ran. Rerun to continue."))
            break
    storage.delete_matching(storage.join(job.config.output, "ray"), f"{name}/.*")
    return [*ray.get(mailbox.get.remote()), *errors][0]


def _is_alive(actor: Any) -> bool:
    try:
        return actor is not None and ray.get(actor.__ray_ready__.remote())
    except ray.exceptions.RayActorError:
        return False


def _cores_a_rank(nodes: list[dict[str, float]], count: int, on_gpus: bool) -> int:
    def places(cores: int) -> float:
        return sum(
            min(n.get("CPU", 0) // cores, n.get("GPU", 0) if on_gpus else count) for n in nodes
        )

    most = MOST_CORES_A_GPU if on_gpus else int(max(node.get("CPU", 1) for node in nodes))
    if places(1) < count:
        progress.say(f"Waiting for the cluster to have room for {count} ranks")
    return next((cores for cores in range(most, 1, -1) if places(cores) >= count), 1)


def _run_rank(job: Job, mailbox: Any) -> None:
    logging.getLogger().setLevel(logging.WARNING)  # Ray Train lets TorchRec's chatter through
    from clickrank.pipeline.training.worker import run

    if ray.get(mailbox.get.remote()):
        return  # an earlier attempt ended for a reason that a restart cannot mend

    def must_stop() -> bool:
        drained = ray.train.get_preemption_info() is not None
        return drained or (ranks.first and ray.get(mailbox.stop_asked.remote()))

    try:
        with joined(job.config.train, ray.train.torch.get_device().index) as ranks:
            ranks.asked_by_cluster = must_stop
            if ranks.first:
                mailbox.set_first_rank.remote(ray.get_runtime_context().current_actor)
            if metrics := run(job, ranks):
                ray.get(mailbox.put.remote(metrics))
    except Failure as error:
        if isinstance(error, Transient) or isinstance(error.__cause__, OSError):
            raise
        mailbox.put.remote(error)
        deadline = time.monotonic() + PEERS_FAIL_WITHIN_SECONDS
        while len(ray.get(mailbox.get.remote())) < int(os.environ["WORLD_SIZE"]):
            if time.monotonic() > deadline:
                raise  # the others are waiting in a collective; failing makes Ray end them
            time.sleep(0.1)
