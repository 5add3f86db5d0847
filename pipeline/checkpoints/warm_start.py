"""Starts a model from another run's checkpoint, under an id map that has moved on since."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from clickrank.models.layout import WIDEST, Table
from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.checkpointer import Checkpointer
from clickrank.pipeline.checkpoints.index import Checkpoint, Checkpoints
from clickrank.pipeline.checkpoints.shards import Shard, adagrad_key, split_by_rows, weight_key
from clickrank.pipeline.preprocessing.fitted import fitted_folder, promotions_uri

if TYPE_CHECKING:
    from clickrank.pipeline.job import Job, WarmStart
    from clickrank.pipeline.training.model import ShardedModel

VALUES_AT_ONCE = 16 << 20


def warm_start(
    job: "Job", start: "WarmStart", model: "ShardedModel", checkpointer: Checkpointer
) -> None:
    """Loads another run's checkpoint, or what fits of it, as the daily loop does with yesterday's.

    An id that has just got a row of its own starts from the shared row that it has used so far, so
    that its score does not jump.
    """
    stored = Checkpoints(start.output)
    checkpoint = model.ranks.from_first(lambda: stored.open(start.checkpoint))
    if start.tables is None:
        checkpointer.load(checkpoint, stored)
    state, before = model.state(), checkpoint.trained
    old_tables = {table.name: table for table in before.layout.tables}
    # Adagrad's sums are of a loss that is divided by the batch size.
    sum_scale = ((before.config.train.batch_size or 1) / (job.config.train.batch_size or 1)) ** 2
    for index, (name, described) in enumerate(job.fitted.tables.items()):
        table, weights, sums = model.layout.tables[index], weight_key(name), adagrad_key(name)
        if not state[weights].shards or (start.tables is not None and name not in start.tables):
            continue
        sources = np.arange(table.width)
        if start.tables is not None:
            labels = [label if label in start.labels else None for label in model.layout.labels]
            sources = _sources(table, labels, old_tables[name], before.layout.labels)
            for shard in state[weights].shards:
                _copy_rows(stored, checkpoint, weights, shard, sources)
            of_sums = _sum_sources(sources, before.config.train.rowwise, job.config.train.rowwise)
            for shard in state[sums].shards:
                _copy_rows(stored, checkpoint, sums, shard, of_sums, sum_scale)
        uri = promotions_uri(fitted_folder(job.config), job.fitted.key, index)
        rows, shared_rows = np.frombuffer(storage.read(uri), "<i4").reshape(-1, 2).T
        if len(rows):
            shared = stored.read_rows(checkpoint, weights, 0, described.shared_rows)
            for shard in state[weights].shards:
                places, local = _within(shard, rows)
                _assign(shard, local, shared[shared_rows[places]], sources)
            for shard in state[sums].shards:
                shard.values[_within(shard, rows)[1]] = model.optimizers.initial_sum
    model.loaded()


def _sources(new: Table, labels: list[str | None], old: Table, old_labels: list[str]) -> np.ndarray:
    """For each column of the new table, the old column that it starts from, or -1.

    Vectors are kept if their length is the same, and a linear weight if its label is.
    """
    sources = np.full(new.width, -1)
    if new.dim == old.dim:
        sources[: new.dim] = np.arange(new.dim)
    for place, label in enumerate(labels[: new.linear]):
        if label in old_labels[: old.linear]:
            sources[new.dim + place] = old.dim + old_labels.index(label)
    return sources


def _sum_sources(sources: np.ndarray, was_rowwise: bool, is_rowwise: bool) -> np.ndarray:
    """The same for Adagrad's sums. Row-wise Adagrad has one column of them for each strip.

    Where one sum must stand for a strip's many, it is that of the first weight that was kept.
    """
    sources = sources // WIDEST if was_rowwise else sources
    if not is_rowwise:
        return sources
    strips = np.split(sources, range(WIDEST, len(sources), WIDEST))
    return np.array([strip[np.argmax(strip >= 0)] for strip in strips])


def _copy_rows(
    stored: Checkpoints,
    checkpoint: Checkpoint,
    key: str,
    shard: Shard,
    sources: np.ndarray,
    scale: float = 1,
) -> None:
    """Fills a shard from a stored table, a piece at a time. The stored one may have fewer rows."""
    for piece in split_by_rows(shard, VALUES_AT_ONCE):
        first = piece.offsets[0]
        stop = min(first + len(piece.values), checkpoint.tensors[key].shape[0])
        if first < stop:
            values = stored.read_rows(checkpoint, key, first, stop) * scale
            _assign(piece, torch.arange(stop - first), values, sources)


def _assign(shard: Shard, rows: torch.Tensor, values: np.ndarray, sources: np.ndarray) -> None:
    """Sets some of a shard's rows from whole rows of the old table."""
    own = sources[shard.offsets[1] : shard.offsets[1] + shard.values.shape[1]]
    columns = torch.from_numpy(np.flatnonzero(own >= 0))
    shard.values[rows[:, None], columns] = torch.from_numpy(values[:, own[own >= 0]]).to(
        shard.values
    )


def _within(shard: Shard, rows: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    """Which of `rows` lie in the shard, and their row numbers there."""
    local = rows.astype(np.int64) - shard.offsets[0]
    places = np.flatnonzero((local >= 0) & (local < len(shard.values)))
    return places, torch.from_numpy(local[places])
