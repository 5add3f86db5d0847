"""Runs tasks on Ray: a cluster when RAY_ADDRESS is set, or else a private one on this machine."""

import os
import secrets
import site
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from clickrank.pipeline import progress
from clickrank.pipeline.container import cores
from clickrank.pipeline.environment import environment
from clickrank.pipeline.errors import Failure, UserError
from clickrank.pipeline.memory import keep_freed_memory

Result = TypeVar("Result")

# Starting and stopping Ray takes about as long as this process needs for this much input.
WORTH_RAY_BYTES = 1 << 30
MOST_HELD_BYTES = 1 << 30
WORTH_THREADS_BYTES = 32 << 20
MOST_THREADS = 4  # more would wait for the interpreter's lock
TASKS_AHEAD_A_CORE = 8
SIZE_CHECK_SECONDS = 1
AUTOSCALER_ANSWERS_SECONDS = 12  # it looks at what is wanted every five
LONGEST_GROWTH_SECONDS = 900
OBJECT_STORE_BYTES_A_CORE = 256 << 20
# Each task has one core, so the libraries' own thread pools would only contend.
ONE_THREAD = {"POLARS_MAX_THREADS": "1", "OMP_NUM_THREADS": "1"}
# When a spilled object finds no room in the store, Ray would wait ten seconds to try again.
PROMPT_RESTORES = {"object_manager_pull_timeout_ms": 100, "object_manager_timer_freq_ms": 20}
_TOKEN = secrets.token_hex(32)  # one for the process: Ray remembers the first that it sees


def address() -> str | None:
    """The cluster to join, if any. `local` is Ray's own word for a new, private Ray."""
    target = os.getenv("RAY_ADDRESS")
    return target if target and target != "local" else None


def gpus(wanted: int = 0) -> int:
    """The cluster's GPUs, once its autoscaler has added what it can of those that are wanted.

    Ray does not say how far a cluster may grow. So this asks for the GPUs, each by itself, and
    waits for as long as nodes are on their way.
    """
    with connected() as ray, ExitStack() as requests:
        from ray.autoscaler.v2.sdk import get_cluster_status

        def present() -> int:
            return int(ray.cluster_resources().get("GPU", 0))

        _wait_for_a_worker(ray)
        if present() >= wanted:
            return present()
        progress.say(f"Asking whether the Ray cluster can grow from {present()} to {wanted} GPUs")
        for _ in range(wanted):
            requests.callback(
                ray.util.remove_placement_group, ray.util.placement_group([{"GPU": 1}])
            )
        started = busy_at = time.monotonic()
        while present() < wanted and time.monotonic() - busy_at < AUTOSCALER_ANSWERS_SECONDS:
            time.sleep(SIZE_CHECK_SECONDS)
            status = get_cluster_status(ray.get_runtime_context().gcs_address)
            if status.pending_launches or status.pending_nodes:
                busy_at = min(time.monotonic(), started + LONGEST_GROWTH_SECONDS)
        return present()


def _wait_for_a_worker(ray: Any) -> None:
    if not ray.cluster_resources().get("CPU"):
        progress.say("Waiting for the Ray cluster's first worker")
        ray.get(ray.remote(lambda: None).remote())  # a waiting task is what an autoscaler acts on


class _InThread(NamedTuple):
    future: Future[Any]
    part: int | None = None


class Cluster:
    """Runs the tasks of preprocessing and `predict`, on Ray if the work is worth starting it for.

    Ray takes seconds to start, which is more than a small log needs in all. So a stage first calls
    `expect` with the size of its work, and until some stage's is large, tasks run in this process.
    The stages use the same `submit`, `get` and `map` either way.
    """

    def __init__(self) -> None:
        self._exits, self._threads = ExitStack(), 0
        self._ray: Any = None
        self._ray_cpus, self._measured_at = 1, float("-inf")
        self.home: str | None = None

    def __enter__(self) -> Self:
        keep_freed_memory()
        if target := address():
            _check_reachable(target)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def expect(self, input_bytes: float, held_bytes: float = 0) -> None:
        """Declares the size of the work to come, and of the results that must be held at once.

        Threads keep a few cores as busy as Ray would, and copy nothing. So on such a machine Ray is
        needed only for results that may not fit in memory, which it can spill to disk.
        """
        needs_cores = input_bytes >= WORTH_RAY_BYTES and cores() > MOST_THREADS
        if os.getenv("RAY_ADDRESS") or needs_cores or held_bytes >= MOST_HELD_BYTES:
            self.start()
        elif input_bytes >= WORTH_THREADS_BYTES and not self._threads:
            self._threads = min(cores(), MOST_THREADS)
            self._pool = ThreadPoolExecutor(self._threads, "clickrank-task")
            self._exits.callback(self._pool.shutdown, cancel_futures=True)

    def start(self) -> None:
        if self._ray is not None:
            return
        if not address():
            self.home = str(Path.home())
        self._ray = self._exits.enter_context(connected())
        _wait_for_a_worker(self._ray)
        # A private Ray's workers inherit these, and a cluster's must be told.
        own = {"runtime_env": {"env_vars": ONE_THREAD}} if address() else {"num_cpus": 1}
        self._task = self._ray.remote(**own)(call_at_home)

    @property
    def on_ray(self) -> bool:
        return self._ray is not None

    def share(self, value: Any) -> Any:
        """A handle that tasks receive as `value`, sent to each node once."""
        return self._ray.put(value) if self._ray else value

    def submit(self, function: Callable[..., Any], *args: Any, results: int = 1) -> Any:
        """A handle to the result, or a list of handles for a function that returns several."""
        if self._ray:
            return self._task.options(num_returns=results).remote(self.home, function, *args)
        if not self._threads:
            return function(*args)
        future = self._pool.submit(lambda: function(*map(_resolved, args)))
        return [_InThread(future, n) for n in range(results)] if results > 1 else _InThread(future)

    def get(self, handle: Any) -> Any:
        if self._ray is None:
            return _resolved(handle)
        try:
            return self._ray.get(handle)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, Failure):
                raise error.cause from None
            raise
        except self._ray.exceptions.RayError as error:
            raise Failure(f"Ray lost a task and could not rerun it: {error}") from error

    def rounds(
        self, function: Callable[..., Any], calls: Iterable[Sequence[Any]], results: int
    ) -> Iterator[Any]:
        """Runs one round of a shuffle, and yields each task's handles once it has finished.

        Only one task for each core is submitted at a time. Ray fetches the arguments of all the
        waiting tasks, and where those have spilled to disk they would push each other out again.
        """
        handles = (self.submit(function, *args, results=results) for args in calls)
        for started in running_ahead(handles, lambda: self._cpus - 1):
            if self._ray:
                self._ray.wait([started[0] if results > 1 else started], fetch_local=False)
            yield started

    @property
    def _cpus(self) -> int:
        """The cores that there are now. A cluster grows while its tasks wait."""
        if self._ray and time.monotonic() - self._measured_at > SIZE_CHECK_SECONDS:
            self._ray_cpus = int(self._ray.cluster_resources().get("CPU", 1))
            self._measured_at = time.monotonic()
        return self._ray_cpus if self._ray else self._threads

    def map(
        self, function: Callable[..., Result], calls: Iterable[Sequence[Any]]
    ) -> Iterator[Result]:
        """The results in order. Only so many wait to be taken, which bounds their memory."""
        handles = (self.submit(function, *args) for args in calls)
        return map(self.get, running_ahead(handles, lambda: TASKS_AHEAD_A_CORE * self._cpus))


def _resolved(value: Any) -> Any:
    if not isinstance(value, _InThread):
        return value
    result = value.future.result()
    return result if value.part is None else result[value.part]


def running_ahead(started: Iterable[Result], ahead: Callable[[], int]) -> Iterator[Result]:
    """Gives each piece of work once `ahead()` later ones have been started."""
    waiting: deque[Result] = deque()
    for work in started:
        waiting.append(work)
        while waiting and len(waiting) > ahead():
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def call_at_home(home: str | None, function: Callable[..., Result], *args: Any) -> Result:
    if home:
        os.environ["HOME"] = home  # where the user's credentials are
    keep_freed_memory()
    return function(*args)


@contextmanager
def connected() -> Iterator[Any]:
    """The `ray` module, initialised. A Ray that the caller already started is left running."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if target := address():
        import ray

        # It stays connected, so that all stages of a run are one Ray job with the same workers.
        if not ray.is_initialized():
            ray.init(target, logging_level="ERROR")
        yield ray
    else:
        with _embedded() as ray:
            yield ray


def _check_reachable(target: str) -> None:
    """Ray itself retries a dead address for over a minute."""
    if target.startswith("http"):
        raise UserError(
            f"RAY_ADDRESS is {target}, a dashboard. Use `ray job submit`, or the head's host:port."
        )
    host, _, port = target.removeprefix("ray://").rpartition(":")
    if port.isdigit():
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except OSError as error:
            raise UserError(f"No Ray cluster answers at RAY_ADDRESS={target}: {error}.") from error


@contextmanager
def _embedded() -> Iterator[Any]:
    private = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # read at import: keeps every port on loopback
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }
    with (
        tempfile.TemporaryDirectory(prefix="cr", ignore_cleanup_errors=True) as home,
        environment(private),
    ):
        import ray

        if ray.is_initialized():
            yield ray
            return
        progress.say("Starting Ray on this machine")
        # Without this file in its home, Ray asks the clouds' metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        inherited = {"HOME": home, "PYTHONUSERBASE": site.getuserbase(), **ONE_THREAD}
        try:
            with environment(inherited):
                ray.init(
                    "local",
                    include_dashboard=False,
                    logging_level="ERROR",
                    log_to_driver=False,
                    object_store_memory=OBJECT_STORE_BYTES_A_CORE * min(cores(), 16),
                    _temp_dir=home,
                    _system_config=PROMPT_RESTORES,
                )
            yield ray
        finally:
            ray.shutdown()
