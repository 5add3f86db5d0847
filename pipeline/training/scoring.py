"""Scores a split with the sharded model."""

from collections.abc import Iterator
from contextlib import closing
from functools import reduce

import numpy as np
import torch

from clickrank.pipeline import progress
from clickrank.pipeline.data.reader import Reader
from clickrank.pipeline.data.split import Split
from clickrank.pipeline.errors import NotFinite
from clickrank.pipeline.evaluation.tally import Tally
from clickrank.pipeline.training.feed import Feed
from clickrank.pipeline.training.model import Model


def scored(
    model: Model, feed: Feed, reader: Reader, title: str, exact: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Logits, labels and weights of this rank's rows, in order and without padding."""
    model.set_mode(training=False, exact=exact)
    with closing(feed.batches(reader)) as batches, progress.bar(title, reader.steps) as update:
        for step in range(reader.steps):
            with torch.no_grad():
                output = model.step(batches)
            batch = output.batch
            tensors = torch.stack([output.logits.float(), batch.labels, batch.weights])
            logits, labels, weights = tensors[:, : batch.rows].cpu().numpy()
            if not np.isfinite(logits).all():
                raise NotFinite("A score")
            yield logits, labels, weights
            update(step + 1)


def validate(model: Model, feed: Feed, split: Split) -> Tally:
    tally = Tally()
    for rows in scored(model, feed, feed.in_order(split), "Validating", exact=False):
        tally.add(*rows)
    return reduce(Tally.merge, model.ranks.gather(tally.compacted()))
