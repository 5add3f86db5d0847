"""This process's place among the ranks, and the few collectives that are not TorchRec's."""

import re
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from clickrank.pipeline import progress
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.errors import Failure, UserError
from clickrank.pipeline.memory import keep_freed_memory

Value = TypeVar("Value")
LONG_WAIT = timedelta(days=7)


def device_type(settings: TrainSettings) -> str:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise UserError("train.device is cuda, but torch sees no GPU.")
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"


@dataclass
class Ranks:
    """This process's rank and device, and the ways in which the ranks tell each other small things.

    Those go over gloo groups of their own, never over the group that trains. So they need no GPU,
    cannot interleave with TorchRec's collectives, and can each have a timeout that suits them.
    """

    device: torch.device
    local_count: int
    timeout: timedelta
    rank: int = field(default_factory=dist.get_rank)
    count: int = field(default_factory=dist.get_world_size)
    stop_asked: bool = False

    def __post_init__(self) -> None:
        self._control = dist.new_group(backend="gloo", timeout=self.timeout)
        self._patient = dist.new_group(backend="gloo", timeout=LONG_WAIT)
        # Background saves would interleave with training's collectives on a shared group.
        self.saving = dist.new_group(backend="gloo", timeout=6 * self.timeout)

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum(self, values: Any) -> np.ndarray:
        total = torch.tensor(values, dtype=torch.float64)
        if self.count > 1:
            dist.all_reduce(total, group=self._control)
        return total.numpy()

    def gather(self, value: Value) -> list[Value]:
        gathered: list[Any] = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(gathered, value, group=self._control)
        return gathered

    def gather_on_first(self, value: Value) -> list[Value]:
        """For values too large to copy to every rank. The other ranks get an empty list."""
        gathered: list[Any] = [value] * self.count * self.first
        if self.count > 1:
            dist.gather_object(value, gathered or None, dst=0, group=self._control)
        return gathered

    def from_first(self, compute: Callable[[], Value]) -> Value:
        """Computes on the first rank, for as long as it takes. All get its result or failure."""
        outcome: list[Any] = [None]
        if self.first:
            try:
                outcome = [compute()]
            except Failure as error:
                outcome = [error]
        if self.count > 1:
            dist.broadcast_object_list(outcome, src=0, group=self._patient)
        if isinstance(outcome[0], Failure):
            raise outcome[0]
        return outcome[0]

    def node_leader(self) -> int:
        """The lowest rank on this one's machine."""
        return self.gather(socket.gethostname()).index(socket.gethostname())


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce that gradients pass through, for batch norm's global statistics."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := local.clone())
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.forward(ctx, grad)


@torch.compiler.disable  # so that no CUDA graph captures a collective
def sum_over_ranks(local: torch.Tensor) -> torch.Tensor:
    return _SumOverRanks.apply(local)


@contextmanager
def joined(
    settings: TrainSettings, local_rank: int, local_count: int, **rendezvous: Any
) -> Iterator[Ranks]:
    """Joins the process group, unless Ray Train already has."""
    device, timeout = torch.device(device_type(settings)), timedelta(seconds=settings.timeout)
    if device.type == "cuda":
        if local_rank >= torch.cuda.device_count():
            found = torch.cuda.device_count()
            raise UserError(f"This machine has {found} GPUs for {local_count} ranks.")
        torch.cuda.set_device(device := torch.device("cuda", local_rank))
    keep_freed_memory()
    owned = not dist.is_initialized()
    with _peer_failures():
        if owned:
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, timeout=timeout, **rendezvous)
        ranks = Ranks(device, local_count, timeout)
        progress.mute(not ranks.first)
        try:
            yield ranks
            ranks.from_first(lambda: None)
        finally:
            progress.mute(False)
            if owned and ranks.count == 1:
                dist.destroy_process_group()
        if owned and ranks.count > 1:
            dist.destroy_process_group()


def torchrun_rendezvous(settings: TrainSettings) -> dict[str, Any]:
    """Agrees on a prefix in torchrun's store that no earlier attempt has used.

    The store outlives a restart, so ranks would dial the addresses of their dead predecessors.
    The restart count will not do for a name, since it differs between nodes.
    """
    deadline, name = time.monotonic() + settings.timeout, secrets.token_hex(8)
    with _peer_failures():
        timeout = timedelta(seconds=settings.timeout)
        store, rank, count = next(dist.rendezvous("env://", timeout=timeout))
        if rank:
            store.set(f"asks/{rank}", name)
            name = store.get(f"answer/{name}").decode()
        store.add(f"arrived/{name}", 1)
        while rank == 0 and store.add(f"arrived/{name}", 0) < count:
            if time.monotonic() > deadline:
                raise LostRank("Not all ranks have started. Rerun to continue.")
            for asker in store.multi_get([f"asks/{other}" for other in range(1, count)]):
                store.set(f"answer/{asker.decode()}", name)
            time.sleep(0.05)
    return {"store": dist.PrefixStore(name, store), "rank": rank, "world_size": count}


@contextmanager
def stopping_on_signal(on_signal: Callable[[], None]) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C asks for a save and an exit. Only a main thread gets signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGINT)}
    for number in previous:
        signal.signal(number, lambda *_: on_signal())
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class LostRank(Failure):
    """Another rank has died or is stuck. A restart may mend this, unlike a user's mistake."""


@contextmanager
def _peer_failures() -> Iterator[None]:
    """Turns the errors that gloo and NCCL raise for a lost peer into one plain message."""
    try:
        yield
    except RuntimeError as error:
        # After one wait has timed out, gloo fails the others with a message that does not name it.
        if isinstance(error, dist.DistError) or re.search("(?i)gloo|pair closure", str(error)):
            reason = str(error).splitlines()[0].rpartition("] ")[2].split(". ")[0]
            message = f"Another rank has died or is stuck ({reason}). Rerun to continue."
            raise LostRank(message) from error
        raise
