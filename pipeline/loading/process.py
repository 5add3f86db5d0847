"""Runs readers in a process of their own, so that they never take the training loop's GIL.

The loop gives up that lock in each of a step's operations. A reader in the same process would then
take it, and the GPU would idle until the loop had it back.

Torch's `DataLoader` is not used for this. Its worker would be forked from a process with threads,
or else would import torch, and it serves one stream where training and validation need two.
"""

import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from clickrank.models.layout import Layout
from clickrank.pipeline.errors import Failure, Transient
from clickrank.pipeline.loading.collator import Collator, NumpyBatch
from clickrank.pipeline.loading.reader import Reader, prefetched
from clickrank.pipeline.memory import keep_freed_memory
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import Fitted

ALIGNMENT = 16


class ReaderProcess:
    """Starts the process, which ends when this is closed or when its parent dies."""

    def __init__(self, fitted: Fitted, layout: Layout, slots_path: str) -> None:
        """The id map's file may be deleted once this has returned."""
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # a signal to the job must let it go on until it has saved
            )
        _send(self._control, (fitted, layout, slots_path))
        _receive(self._control)

    def epoch(self, reader: Reader, epoch: int, first: int) -> Iterator[NumpyBatch]:
        """Gives what `reader.epoch` would. Several of these may be open at once."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, suppress(ConnectionError):
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            _send(ours, (replace(reader, collator=None), epoch, first))  # type: ignore[arg-type]
            while (received := _receive(ours)) is not None:
                if isinstance(received, list):
                    raise received[0] from received[1]
                yield received

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


def _send(to: socket.socket, value: Any) -> bool:
    """Says whether the other side is still there. Arrays go as they lie in memory."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(value, 5, buffer_callback=buffers.append)
    parts = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    try:
        to.sendall(struct.pack(f"{len(parts) + 1}q", len(parts), *map(len, parts)))
        for part in parts:
            to.sendall(part)
            to.sendall(bytes(-len(part) % ALIGNMENT))
    except ConnectionError:
        return False
    return True


def _receive(source: socket.socket) -> Any:
    """All arrays arrive in one call, during which the GIL is free, and are not copied again."""
    (count,) = _exactly(source, 8).view(np.int64)
    sizes = _exactly(source, 8 * count).view(np.int64)
    ends = np.cumsum(spans := sizes + -sizes % ALIGNMENT)
    whole = _exactly(source, ends[-1])
    head, *arrays = (whole[at : at + size] for at, size in zip(ends - spans, sizes, strict=True))
    return pickle.loads(head.data, buffers=arrays)


def _exactly(source: socket.socket, size: int) -> np.ndarray:
    left = whole = np.empty(size, np.uint8)
    with suppress(ConnectionError):
        while len(left) and (got := source.recv_into(left.data, 0, socket.MSG_WAITALL)):
            left = left[got:]
    if len(left):
        raise Transient("The process that reads the batches has died. Rerun to continue.")
    return whole


def _serve(control: socket.socket) -> None:
    keep_freed_memory()
    fitted, layout, slots_path = _receive(control)
    collator = Collator(fitted, layout, id_map.open_slots(slots_path, fitted.slots))
    _send(control, None)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        stream = socket.socket(fileno=descriptors[0])
        threading.Thread(target=_stream, args=(stream, collator), daemon=True).start()
    os._exit(0)  # the parent has gone, and nobody wants the requests that are under way


def _stream(stream: socket.socket, collator: Collator) -> None:
    with stream:
        try:
            reader, epoch, first = _receive(stream)
            batches = replace(reader, collator=collator).epoch(epoch, first)
            with closing(prefetched(batches)) as ahead:
                if all(_send(stream, batch) for batch in ahead):
                    _send(stream, None)
        except Failure as error:
            # Pickle would drop the cause, which tells a store's failure from a user's mistake.
            _send(stream, [error, error.__cause__])


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
