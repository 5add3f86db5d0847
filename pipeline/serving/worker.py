"""A process that scores requests for a server, one at a time. `WorkerPool` starts it.

It has two sockets to the server. On one come requests, and on the other bundles, which a thread
loads while the old one goes on scoring. It ends when the server closes them or dies.
"""

import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import TYPE_CHECKING, Any, NamedTuple

from clickrank.pipeline import jit
from clickrank.pipeline.features.event_stores import Additions, Appended, EventStore, open_store
from clickrank.pipeline.serving.answers import answer, refusal
from clickrank.pipeline.serving.bundle import Bundle
from clickrank.pipeline.serving.follower import warmed

if TYPE_CHECKING:
    from clickrank.pipeline.serving.scorer import Scorer

LENGTH_BYTES = 8


class Assignment(NamedTuple):
    """A request for a worker. Its body follows it on the socket."""

    version: str
    path: str
    size: int
    max_rows: int
    max_bytes: int


class StoreCall(NamedTuple):
    """A worker's call to the events in the server's memory, which all workers must see alike."""

    method: str
    arguments: tuple[Any, ...]


def framed(message: Any) -> bytes:
    """Only a server and its own workers hold these sockets, so the messages may be pickles."""
    pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(pickled).to_bytes(LENGTH_BYTES, "little") + pickled


class _Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")

    def send(self, message: Any) -> None:
        self._socket.sendall(framed(message))

    def read(self, size: int) -> bytes:
        if len(found := self._reader.read(size)) < size:
            raise EOFError
        return found

    def receive(self) -> Any:
        return pickle.loads(self.read(int.from_bytes(self.read(LENGTH_BYTES), "little")))


class _ServersStore(EventStore):
    def __init__(self, channel: _Channel) -> None:
        self._channel = channel

    def _call(self, method: str, *arguments: Any) -> Any:
        self._channel.send(StoreCall(method, arguments))
        return self._channel.receive()

    def read(self, names: Sequence[bytes]) -> list[bytes | None]:
        return self._call("read", names)

    def append(self, additions: Sequence[Additions], ids: Mapping[bytes, list[bytes]]) -> Appended:
        return self._call("append", additions, ids)

    def replace(self, changes: Mapping[bytes, tuple[bytes, bytes]]) -> None:
        self._call("replace", changes)


def _load_bundles(control: Connection, channel: _Channel, scorers: dict[str, "Scorer"]) -> None:
    """Takes a bundle and replies with why it cannot be used, or takes the one version to keep."""
    try:
        threads, state = control.recv()
        store = open_store(state) if state else _ServersStore(channel)
        while True:
            if isinstance(bundle := control.recv(), str):
                for version in scorers.keys() - {bundle}:
                    del scorers[version]
                continue
            with ExitStack() as exits:
                handles = {name: recv_handle(control) for name in bundle["files"]}
                files = {n: exits.enter_context(open(h, "rb")) for n, h in handles.items()}
                try:
                    loaded = Bundle.model_validate_json(bundle["manifest"])
                    scorers[loaded.version], problem = warmed(loaded, files, threads, store), None
                except Exception as error:
                    problem = str(error) or repr(error)
            control.send(problem)
    except (EOFError, OSError):
        os._exit(0)  # the server is gone, and the main thread may be in the middle of a request
    except BaseException:  # a panic in a library is not an Exception
        traceback.print_exc()
        os._exit(1)


def _answer_one(channel: _Channel, scorers: dict[str, "Scorer"]) -> None:
    version, path, size, max_rows, max_bytes = channel.receive()
    # A swap may have ended while the request was on its way.
    scorer = scorers.get(version) or next(reversed(scorers.copy().values()))
    body = channel.read(size)
    try:
        reply = answer(scorer, path, body, max_rows, max_bytes)
    except Exception:
        traceback.print_exc()
        reply = refusal(500, "The request could not be scored. The server's log says why.")
    channel.send(reply)


def main(requests: int, bundles: int) -> None:
    # A signal may go to the whole group, but the server wants its last requests answered.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    jit.always_compile()
    channel, scorers = _Channel(requests), dict[str, "Scorer"]()
    given = Connection(bundles), channel, scorers
    threading.Thread(target=_load_bundles, args=given, daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            _answer_one(channel, scorers)
    os._exit(0)


if __name__ == "__main__":
    # The pickles must name this module's classes as the server imports them.
    from clickrank.pipeline.serving import worker

    worker.main(*map(int, sys.argv[1:]))
