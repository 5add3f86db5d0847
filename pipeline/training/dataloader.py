"""A job's splits as batches for this rank."""

import os
from collections.abc import Generator
from contextlib import ExitStack

import numpy as np
import torch

from clickrank.models.layout import Layout
from clickrank.models.tables import field_keys
from clickrank.pipeline import large_files
from clickrank.pipeline.job import Job
from clickrank.pipeline.loading.collator import Collator
from clickrank.pipeline.loading.reader import Reader, prefetched
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import fitted_folder, slots_uri
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.batch import Batch
from clickrank.pipeline.training.ranks import Ranks

FEWEST_SCORED_AT_ONCE = 2048


class DataLoader:
    """Gives this rank its batches as tensors, for training and for scoring.

    It stands where torch's `DataLoader` would. That one's worker processes would each need their
    own buffers and would make the order depend on their number, so this uses threads, in which
    Arrow and the compiled loops run without the interpreter's lock.
    """

    def __init__(self, job: Job, layout: Layout, ranks: Ranks) -> None:
        self._config, self._ranks, self._keys = job.config, ranks, field_keys(layout)
        self._collator = Collator(job.fitted, layout, _shared_slots(job, ranks))
        settings = job.config.train
        self.train = self._reader(job.splits.train, settings.batch_size or 1, settings.seed)

    def in_order(self, split: Split) -> Reader:
        """A reader for scoring: unshuffled, and with large batches, which change no score."""
        count = self._ranks.count
        local = min(max(self.train.local_size, FEWEST_SCORED_AT_ONCE), -(-split.rows // count))
        return self._reader(split, max(local, 1) * count, None)

    def _reader(self, split: Split, size: int, seed: int | None) -> Reader:
        ranks, targets = self._ranks, split.targets(self._config.data)
        return Reader(split, self._collator, size, ranks.rank, ranks.count, seed, targets)

    def batches(
        self, reader: Reader, epoch: int = 0, first_step: int = 0
    ) -> Generator[Batch, None, None]:
        pin = self._ranks.device.type == "cuda"

        def made() -> Generator[Batch, None, None]:
            if pin:
                torch.cuda.set_device(self._ranks.device)  # a new thread starts on GPU 0
            for step, arrays in enumerate(reader.epoch(epoch, first_step), first_step):
                batch = Batch.from_numpy(arrays, self._keys, reader.is_padded(step))
                yield batch.pin_memory() if pin else batch

        return prefetched(made())


def _shared_slots(job: Job, ranks: Ranks) -> np.ndarray:
    """The id map. One rank on each node fetches and checks it, and all share its memory."""
    uri, leader = slots_uri(fitted_folder(job.config), job.fitted.key), ranks.node_leader()
    with ExitStack() as exits:
        own = exits.enter_context(large_files.on_disk(uri)) if ranks.rank == leader else ""
        path = ranks.gather(own)[leader]
        if not os.path.exists(path):  # containers may share a host name and nothing else
            path = own = exits.enter_context(large_files.on_disk(uri))
        slots = id_map.open_slots(path, job.fitted.slots)
        if own:
            job.fitted.verify(slots, uri)
        ranks.gather(None)
    return slots
