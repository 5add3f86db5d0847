"""Starts a model from another run's checkpoint, under an id map that has moved on since."""

import numpy as np
import torch

from clickrank.pipeline import storage
from clickrank.pipeline.checkpoint_index import Checkpoints
from clickrank.pipeline.data.fitted import fitted_folder, promotions_uri
from clickrank.pipeline.job import Job
from clickrank.pipeline.training.checkpointer import Checkpointer
from clickrank.pipeline.training.model import Model
from clickrank.pipeline.training.state import Box, adagrad_key, weight_key


def carry_on(job: Job, output: str, name: str, model: Model, checkpointer: Checkpointer) -> None:
    """An id that has just got its own row starts from the shared row that it has had so far."""
    stored = Checkpoints(output)
    checkpoint = model.ranks.from_first(lambda: stored.open(name))
    checkpointer.load(checkpoint, stored)
    state = model.state()
    for index, (table, described) in enumerate(job.fitted.tables.items()):
        boxes = state[weight_key(table)].boxes
        uri = promotions_uri(fitted_folder(job.config), job.fitted.key, index)
        rows, sources = np.frombuffer(storage.read(uri) if boxes else b"", "<i4").reshape(-1, 2).T
        if len(rows):
            shared = stored.read_rows(checkpoint, weight_key(table), 0, described.shared_rows)
            for box in boxes:
                places, local = _within(box, rows)
                columns = slice(box.offsets[1], box.offsets[1] + box.values.shape[1])
                box.values[local] = torch.from_numpy(shared[sources[places], columns]).to(
                    box.values
                )
            for box in state[adagrad_key(table)].boxes:
                box.values[_within(box, rows)[1]] = model.optimizers.initial_sum
    model.loaded()


def _within(box: Box, rows: np.ndarray) -> tuple[np.ndarray, torch.Tensor]:
    local = rows.astype(np.int64) - box.offsets[0]
    places = np.flatnonzero((local >= 0) & (local < len(box.values)))
    return places, torch.from_numpy(local[places]).to(box.values.device)
