"""The checkpoints of a run: what each holds, and which are committed. Needs no torch."""

import math
import re
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import xxhash
from pydantic import BaseModel, model_validator

from clickrank.models.layout import Layout
from clickrank.pipeline import progress, storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.encoder import FORMAT_1_HASH, Encoder
from clickrank.pipeline.errors import UserError

MARKER = "checkpoint.json"
NAME = r"\d{10}-[0-9a-f]{8}"
FILES = r"checkpoint\.json|rank\d+-\d+\.bin"


FORMERLY_FIXED = {
    "model.cross_layers": 2,
    "model.cross_rank": 0,
    "model.vector_gain": 1.0,
    "train.average_weights": False,
}
"""The keys that earlier releases did not choose from the log, and what leaving them out meant."""


class Validation(BaseModel):
    step: int
    metrics: dict[str, float | None]
    """The metrics that training watches, by their paths in `metrics.json`."""
    checkpoint: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 watched only AUC and logloss."""
        if isinstance(stored, dict) and "metrics" not in stored:
            return {**stored, "metrics": {name: stored[name] for name in ("auc", "logloss")}}
        return stored


class Progress(BaseModel):
    """Where training stands. The step alone fixes the position in the data."""

    step: int = 0
    finished: bool = False
    rate_scale: float = 1.0
    ramp_steps: int = 0
    """Over how many first steps the tables' rate rises. See `optimizers.ramp_steps`."""
    best: Validation | None = None
    since_best: int = 0
    validations: list[Validation] = []
    losses: list[tuple[int, float]] = []
    timed_rows: int = 0
    timed_seconds: float = 0
    waited_seconds: float = 0
    """The part of `timed_seconds` in which the slowest rank had no batch to train on."""
    seconds: dict[str, float] = {}
    averaged: int = 0
    """How many samples the mean of the weights has. If any, a checkpoint holds both sets."""
    swapped: bool = False
    """Whether the model's weights are that mean, and the other set is the one that training has."""


class Trained(BaseModel):
    """All that a checkpoint records beside its tensors.

    It is enough to rebuild the model without the raw logs, and to refuse a rerun whose settings or
    rows differ from those that it was trained on.
    """

    config: Config
    chosen: dict[str, Any]
    """The final values of the keys that defaults may fill."""
    encoder: Encoder
    fitted: str
    """The key of the id map and the number statistics."""
    train_identity: str
    valid_identity: str
    layout: Layout
    placements: dict[str, str]
    kernels: str | None = None
    """`stock` or `fused`, as the job that wrote this ran. Format 1 did not record it."""
    adjacent_blocks: int = 1
    """The reader's setting, which a run must keep so that it resumes at the right rows."""
    progress: Progress

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 named no labels, and the config alone decided how its cells were read."""
        if not isinstance(stored, dict) or "encoder" in stored:
            return stored
        config = Config.model_validate(stored["config"])
        encoder = Encoder.for_training(config).model_copy(update={"hash": FORMAT_1_HASH})
        layout = stored["layout"] | {"labels": config.data.label_names}
        return {**stored, "encoder": encoder, "layout": layout}

    @model_validator(mode="after")
    def _with_later_keys(self) -> Self:
        """A model goes on as it was trained, whatever the defaults have come to be since."""
        is_earlier = "model.cross_layers" not in self.chosen
        for key, formerly in FORMERLY_FIXED.items() if is_earlier else ():
            section, name = getattr(self.config, key.split(".")[0]), key.split(".")[1]
            self.chosen[key] = formerly if (given := getattr(section, name)) is None else given
            setattr(section, name, self.chosen[key])
        return self


class StoredShard(BaseModel):
    """A rectangular part of a tensor, stored as little-endian bytes in row-major order."""

    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    checksum: str


class StoredTensor(BaseModel):
    shape: list[int]
    dtype: str
    chunks: list[StoredShard]


class Checkpoint(storage.Stored):
    """The contents of `checkpoint.json`. It is written last, so it commits the checkpoint."""

    name: str
    trained: Trained
    tensors: dict[str, StoredTensor]
    checksum: str = ""

    def sealed(self) -> str:
        """A hash of the marker's numbers, which damage could change and leave valid JSON."""
        return storage.digest(self.name, self.trained.progress.step, self.tensors)


class Checkpoints:
    """A run's folder of checkpoints, for listing them and for reading tensors out of them.

    It needs neither torch nor ranks, and reads a bounded piece at a time. So `export` can stream a
    table that is larger than its machine's memory.
    """

    def __init__(self, output: str) -> None:
        self.folder = storage.join(output, "checkpoints")

    def uri(self, name: str, file: str = MARKER) -> str:
        return storage.join(self.folder, name, file)

    def names(self) -> dict[str, bool]:
        """Each checkpoint, newest first, and whether it is committed."""
        paths = [e.uri[len(self.folder) + 1 :].split("/") for e in storage.list_files(self.folder)]
        committed = {path[0] for path in paths if path[1:] == [MARKER]}
        names = {path[0] for path in paths if len(path) == 2 and re.fullmatch(NAME, path[0])}
        return {name: name in committed for name in sorted(names, reverse=True)}

    def open(self, name: str) -> Checkpoint:
        checkpoint = storage.load(self.uri(name), Checkpoint)
        if checkpoint is None or checkpoint.checksum != checkpoint.sealed():
            raise storage.Damaged(f"{self.uri(name)} is missing or damaged.")
        return checkpoint

    def committed(self, quiet: bool = False) -> Iterator[Checkpoint]:
        """Newest first. A damaged marker is named and passed over."""
        for name in (name for name, committed in self.names().items() if committed):
            try:
                yield self.open(name)
            except storage.Damaged as error:
                if not quiet:
                    progress.say(str(error))

    def latest(self) -> Checkpoint:
        checkpoint = next(self.committed(), None)
        if checkpoint is None:
            raise UserError(f"There is no checkpoint in {self.folder}. Train first.")
        return checkpoint

    def best(self) -> Checkpoint:
        """The best by validation, or the latest where there was none."""
        best = (latest := self.latest()).trained.progress.best
        return self.open(best.checkpoint) if best and best.checkpoint else latest

    def delete(self, name: str) -> None:
        storage.delete(self.uri(name))  # first, so that no reader trusts what is left
        storage.delete_matching(storage.join(self.folder, name), FILES)

    def read_shard(self, name: str, tensor: StoredTensor, shard: StoredShard) -> np.ndarray:
        uri, dtype = self.uri(name, shard.file), np.dtype(tensor.dtype)
        try:
            stored = storage.read(uri, shard.start, math.prod(shard.sizes) * dtype.itemsize)
        except UserError as error:
            if isinstance(error.__cause__, FileNotFoundError):
                raise storage.Damaged(f"{uri} is missing.") from error
            raise
        if xxhash.xxh3_64_hexdigest(stored) != shard.checksum:
            raise storage.Damaged(f"{uri} is damaged: its checksum is wrong.")
        return np.frombuffer(stored, dtype).reshape(shard.sizes)

    def read_rows(self, checkpoint: Checkpoint, key: str, first: int, stop: int) -> np.ndarray:
        """Rows of one tensor, however it was sharded."""
        tensor = checkpoint.tensors[key]
        rows = np.empty((stop - first, *tensor.shape[1:]), tensor.dtype)
        for shard in tensor.chunks:
            top = shard.offsets[0]
            low, high = max(first, top), min(stop, top + shard.sizes[0])
            if low < high:
                rest = [slice(o, o + n) for o, n in zip(shard.offsets, shard.sizes, strict=True)][
                    1:
                ]
                values = self.read_shard(checkpoint.name, tensor, shard)
                rows[slice(low - first, high - first), *rest] = values[low - top : high - top]
        return rows
