"""Scores requests in worker processes, so that a server uses all its cores and stays responsive.

Most of a request's time goes to Python, which holds the interpreter's lock. Threads would neither
run side by side, nor let the server answer `/health` while one of them parses a large body.
"""

import asyncio
import math
import os
import pickle
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle

from clickrank.pipeline import container, progress
from clickrank.pipeline.cluster import ONE_THREAD
from clickrank.pipeline.container import cores
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.event_stores import EventStore
from clickrank.pipeline.serving import worker
from clickrank.pipeline.serving.admission import is_heavy
from clickrank.pipeline.serving.answers import Answer, refusal
from clickrank.pipeline.serving.bundle import Bundle
from clickrank.pipeline.serving.follower import Files, Follower
from clickrank.pipeline.serving.worker import LENGTH_BYTES, Assignment, StoreCall, framed

BYTES_A_WORKER = 600e6
"""About the most that a worker takes, with a request of the default largest size."""
MOST_THREADS = 4
"""For one request's head. Every worker has so many, and they help only while others are idle."""
LOOK_EVERY_SECONDS, PAUSE_AFTER_FAILURE_SECONDS = 0.1, 5


def default_workers() -> int:
    """One for each core, unless the memory would not hold them beside the server itself."""
    return max(min(cores(), int(container.memory_limit() / BYTES_A_WORKER) - 1), 1)


class _Worker:
    """The server's end of one worker process."""

    def __init__(self, threads: int, state: str | None) -> None:
        (self._requests, requests), (self._control, control) = socket.socketpair(), Pipe()
        with requests, control:
            given = [requests.fileno(), control.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, *map(str, given)],
                stdin=subprocess.DEVNULL,
                pass_fds=given,
                env=ONE_THREAD | dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)),
            )
        self._requests.setblocking(False)
        self._control.send((threads, state))  # not on the command line, as it may hold a password
        self.busy = False

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def offer(self, bundle: Bundle, files: Files) -> None:
        with suppress(OSError):  # `verdict` will find that it has died
            self._control.send({"manifest": bundle.model_dump_json(), "files": list(files)})
            for file in files.values():
                send_handle(self._control, file.fileno(), self.process.pid)

    def verdict(self) -> str | None:
        """Waits until the offered bundle is loaded, or gives the reason why it was not."""
        try:
            return self._control.recv()
        except (EOFError, OSError):
            return f"A worker ended with status {self.process.wait()} as it loaded the bundle."

    def keep_only(self, version: str) -> None:
        with suppress(OSError):
            self._control.send(version)

    async def answer(self, assignment: Assignment, body: list[bytes], store: EventStore) -> Answer:
        loop = asyncio.get_running_loop()
        for chunk in [framed(assignment) + b"".join(body[:1]), *body[1:]]:
            await loop.sock_sendall(self._requests, chunk)
        body.clear()
        while True:
            size = int.from_bytes(await self._read(LENGTH_BYTES), "little")
            if not isinstance(message := pickle.loads(await self._read(size)), StoreCall):
                return message
            found = getattr(store, message.method)(*message.arguments)
            await loop.sock_sendall(self._requests, framed(found))

    async def _read(self, size: int) -> bytearray:
        rest = memoryview(found := bytearray(size))
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._requests, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return found

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class WorkerPool(Follower):
    """A follower whose scorers are in worker processes, which all map the same copy of a bundle.

    A swap has two steps, so that no request sees an older bundle than the one before it did: every
    worker loads the new bundle, and only then do requests name it. A worker that dies is replaced.
    """

    def __init__(
        self,
        uri: str,
        workers: int,
        threads: int | None = None,
        state: str | None = None,
        max_state_bytes: float = math.inf,
    ) -> None:
        self._count, self._given = workers, (threads or min(cores(), MOST_THREADS), state)
        self._workers: list[_Worker] = []
        self._lock, self._closed = threading.RLock(), False
        """The lock is held while workers are started or given a bundle."""
        try:
            self._workers += (_Worker(*self._given) for _ in range(workers))
            super().__init__(uri, threads, state, max_state_bytes)
        except BaseException:
            self.close()
            raise
        threading.Thread(target=self._replace_the_dead, daemon=True).start()

    @property
    def capacity(self) -> int:
        return self._count

    @property
    def processes(self) -> list[int | None]:
        return [one.process.pid if one.alive else None for one in self._workers]

    def _load(self, bundle: Bundle, files: Files) -> None:
        with self._lock:
            workers = [one for one in self._workers if one.alive] or self._workers
            for one in workers:
                one.offer(bundle, files)
            problems = [problem for one in workers if (problem := one.verdict())]
            if not problems:
                self.bundle, self._current = bundle, files  # for a worker that starts later
            for one in workers if hasattr(self, "bundle") else ():
                one.keep_only(self.bundle.version)
        if problems:
            raise UserError(problems[0])

    def _replace_the_dead(self) -> None:
        while not self._closed:
            time.sleep(LOOK_EVERY_SECONDS)
            for place, old in enumerate(self._workers):
                if not old.alive and not self._closed and not self._replace(place):
                    time.sleep(PAUSE_AFTER_FAILURE_SECONDS)

    def _replace(self, place: int) -> bool:
        status = self._workers[place].process.returncode
        progress.say(f"A worker ended with status {status}, so another is starting")
        with self._lock:
            try:
                (new := _Worker(*self._given)).offer(self.bundle, self._current)
            except OSError as error:
                progress.say(f"No worker could be started: {error}")
                return False
            if problem := new.verdict():
                progress.say(f"The new worker cannot score: {problem}")
                new.end()
                return False
            self._workers[place] = new
        return True

    async def answer(self, path: str, body: list[bytes], max_rows: int, max_bytes: int) -> Answer:
        """The caller keeps to `capacity`, so a request waits here only while a worker is down."""
        # The first idle worker is taken, so that under a light load one keeps its caches warm.
        # Heavy requests start from the other end, so that the same few workers grow for them.
        order = slice(None, None, -1 if is_heavy(body, max_bytes) else 1)
        while not (one := next((w for w in self._workers[order] if not w.busy and w.alive), None)):
            await asyncio.sleep(LOOK_EVERY_SECONDS / 10)
        assignment = Assignment(self.bundle.version, path, sum(map(len, body)), max_rows, max_bytes)
        one.busy = True
        try:
            reply = await one.answer(assignment, body, self.store)
            one.busy = False
            return reply
        except OSError:
            return refusal(503, "The worker that had this request has ended.")
        finally:
            if one.busy:  # it is in the middle of a request that nobody waits for any more
                one.process.kill()

    def close(self) -> None:
        self._closed = True
        for one in self._workers:
            one.end()
