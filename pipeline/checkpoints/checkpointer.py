"""When and how a model is saved and restored."""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from clickrank.pipeline import ownership, progress, storage
from clickrank.pipeline.checkpoints import dcp
from clickrank.pipeline.checkpoints.index import Checkpoint, Checkpoints, StoredTensor, Trained
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.checkpoints.shards import Shard, State
from clickrank.pipeline.container import free_memory
from clickrank.pipeline.errors import UserError

if TYPE_CHECKING:
    from clickrank.pipeline.training.model import ShardedModel

COPY_SHARE_OF_FREE_MEMORY = 0.5


class Checkpointer:
    """Saves and restores a sharded model, and deletes the checkpoints that are no longer kept.

    Every rank has one, and all call it together. Each rank writes its own shards, and the first
    then commits them by writing `checkpoint.json`, so a job that is killed at any moment leaves
    its earlier checkpoints whole. If memory allows, a copy is written while training goes on.
    """

    def __init__(self, model: "ShardedModel", output: str) -> None:
        self._model, self._ranks, self._settings = model, model.ranks, model.config.train
        self.stored = Checkpoints(output)
        self._background = ThreadPoolExecutor(1, "clickrank-save")
        self._pending: Future[None] | None = None
        self.holds: str | None = None
        """The name of the checkpoint whose weights the model has, or had when it last trained."""
        self._nonce = self._ranks.from_first(lambda: secrets.token_hex(4))

    def _state(self, with_average: bool, saving: bool = False) -> State:
        state = self._model.state(saving)
        return state | self._model.average.beside(state) if with_average else state

    def load(
        self, checkpoint: Checkpoint, stored: Checkpoints | None = None, resuming: bool = False
    ) -> None:
        self.wait()
        state = self._state(resuming and checkpoint.trained.progress.averaged > 0)
        dcp.load(state, stored or self.stored, checkpoint, self._ranks.saving)
        self._model.loaded()
        self.holds = checkpoint.name

    def resume(self) -> Checkpoint | None:
        """Loads the latest checkpoint that is whole, and whose best model is."""
        found = self._ranks.from_first(lambda: list(self.stored.committed()))
        for index, checkpoint in enumerate(found):
            best = checkpoint.trained.progress.best
            try:
                if best and best.checkpoint and best.checkpoint != checkpoint.name:
                    self.load(self._ranks.from_first(partial(self.stored.open, best.checkpoint)))
                self.load(checkpoint, resuming=True)
            except storage.Damaged as error:
                progress.say(f"Passing over the checkpoint {checkpoint.name}: {error}")
                continue
            self._ranks.from_first(partial(self._retire, found[:index]))
            return checkpoint
        if any(self._ranks.from_first(self.stored.names).values()):
            raise UserError(f"No checkpoint in {self.stored.folder} is whole. Add --restart.")
        return None

    def _retire(self, damaged: list[Checkpoint]) -> None:
        """Uncommits damaged checkpoints, which would pass for the latest until overtaken."""
        for checkpoint in damaged:
            storage.delete(self.stored.uri(checkpoint.name))

    def next_name(self, step: int) -> str:
        """No name is used twice, by this job or another, so no save overwrites a committed one."""
        return f"{step:010d}-{self._nonce}"

    def save(self, name: str, trained: Trained, lease: Lease, wait: bool = False) -> None:
        self.wait()
        state, self.holds = self._state(trained.progress.averaged > 0, saving=True), name
        commit = partial(self._commit, name, trained.model_copy(deep=True), lease)
        if wait or not self._copy_fits(state):
            dcp.save(state, self.stored, name, commit, self._ranks.saving)
            return
        copy = {
            key: local._replace(
                shards=[
                    Shard(shard.offsets, shard.values.to("cpu", copy=True))
                    for shard in local.shards
                ]
            )
            for key, local in state.items()
        }
        work = (copy, self.stored, name, commit, self._ranks.saving)
        self._pending = self._background.submit(dcp.save, *work)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def _copy_fits(self, state: State) -> bool:
        if self._settings.checkpoint_mode != "auto":
            return self._settings.checkpoint_mode == "background"
        size = sum(shard.values.nbytes for local in state.values() for shard in local.shards)
        room = free_memory() * COPY_SHARE_OF_FREE_MEMORY / len(self._ranks.neighbours)
        return all(self._ranks.gather(size <= room))

    def _commit(
        self, name: str, trained: Trained, lease: Lease, tensors: dict[str, StoredTensor]
    ) -> None:
        lease.check()
        checkpoint = Checkpoint(name=name, trained=trained, tensors=tensors)
        checkpoint.checksum = checkpoint.sealed()
        storage.save(self.stored.uri(name), checkpoint)
        self._prune(name)

    def _prune(self, newest: str) -> None:
        """Keeps the latest few, and the best model that each of them names."""
        if ownership.is_held(storage.parent_of(self.stored.folder), "checkpoints"):
            return  # `evaluate` or `export` is reading one; the next save will catch up
        kept = {newest}
        for checkpoint in islice(
            self.stored.committed(quiet=True), self._settings.keep_checkpoints
        ):
            best = checkpoint.trained.progress.best
            kept |= {checkpoint.name, *([best.checkpoint] if best and best.checkpoint else [])}
        for name in self.stored.names():
            # One that is further on may be a later job's, still being written.
            if name not in kept and name[:10] <= newest[:10]:
                self.stored.delete(name)
