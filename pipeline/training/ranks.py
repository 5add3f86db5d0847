"""This process's place among the ranks, and the few collectives that are not TorchRec's."""

import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from clickrank.pipeline import container, progress
from clickrank.pipeline.config.train import TrainSettings
from clickrank.pipeline.devices import device_type
from clickrank.pipeline.errors import Failure, Transient, UserError
from clickrank.pipeline.memory import keep_freed_memory
from clickrank.pipeline.training.hardware import RankHardware

Value = TypeVar("Value")
LONG_WAIT = timedelta(days=7)


@dataclass
class Ranks:
    """This process's rank and device, and the ways in which the ranks tell each other small things.

    Those go over gloo groups of their own, never over the group that trains. So they need no GPU,
    cannot interleave with TorchRec's collectives, and can each have a timeout that suits them.
    """

    timeout: timedelta
    rank: int = field(default_factory=dist.get_rank)
    count: int = field(default_factory=dist.get_world_size)
    stop_asked: bool = False
    asked_by_cluster: Callable[[], bool] | None = None
    """Says whether the cluster wants the ranks to stop. All ranks must call it together."""

    def __post_init__(self) -> None:
        self._control = dist.new_group(backend="gloo", timeout=self.timeout)
        self._patient = dist.new_group(backend="gloo", timeout=LONG_WAIT)
        # Background saves would interleave with training's collectives on a shared group.
        self.saving = dist.new_group(backend="gloo", timeout=6 * self.timeout)
        self.device = torch.device("cpu")
        self.hardware = self.gather(RankHardware(socket.gethostname(), container.memory_limit()))
        host = self.hardware[self.rank].host
        self.neighbours = [rank for rank, own in enumerate(self.hardware) if own.host == host]
        """The ranks on this one's machine, itself included."""

    def destroy_groups(self) -> None:
        """Each gloo group has a thread that polls, so a process with many jobs must end them."""
        for group in (self._control, self._patient, self.saving):
            dist.destroy_process_group(group)

    def take_gpu(self, index: int) -> None:
        found, local = torch.cuda.device_count(), len(self.neighbours)
        index = index if found > 1 else 0  # a scheduler may show each rank only its own GPU
        own = torch.cuda.get_device_properties(index) if index < found else None
        taken = self.gather((str(own.uuid), index, own.total_memory) if own else None)
        if None in taken or len({gpu[0] for gpu in taken if gpu}) < self.count:
            raise UserError(f"Each rank needs a GPU. This machine has {found} for {local} ranks.")
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        self.hardware = [
            machine._replace(gpu=gpu[1], gpu_bytes=gpu[2])
            for machine, gpu in zip(self.hardware, filter(None, taken), strict=True)
        ]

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
def joined(settings: TrainSettings, gpu: int | None = None, **rendezvous: Any) -> Iterator[Ranks]:
    """Joins the process group, unless Ray Train already has.

    `gpu` is this rank's GPU, if there are any. By default the ranks of a machine take them in turn.
    """
    cuda = device_type(settings) == "cuda"
    timeout = timedelta(seconds=settings.timeout)
    keep_freed_memory()
    owned = not dist.is_initialized()
    with peer_failures():
        if owned:
            dist.init_process_group("nccl" if cuda else "gloo", timeout=timeout, **rendezvous)
        ranks = Ranks(timeout)
        if cuda:
            ranks.take_gpu(ranks.neighbours.index(ranks.rank) if gpu is None else gpu)
        progress.mute(not ranks.first)
        try:
            yield ranks
            ranks.from_first(lambda: None)
        finally:
            progress.mute(False)
            if owned and ranks.count == 1:
                dist.destroy_process_group()
        if not owned:
            ranks.destroy_groups()
        elif ranks.count > 1:
            dist.destroy_process_group()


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


@contextmanager
def peer_failures() -> Iterator[None]:
    """Turns the errors that gloo and NCCL raise for a lost peer into one plain message."""
    try:
        yield
    except RuntimeError as error:
        # After one wait has timed out, gloo fails the others with a message that does not name it.
        if isinstance(error, dist.DistError) or re.search("(?i)gloo|pair closure", str(error)):
            reason = str(error).splitlines()[0].rpartition("] ")[2].split(". ")[0]
            message = f"Another rank has died or is stuck ({reason}). Rerun to continue."
            raise Transient(message) from error
        raise
