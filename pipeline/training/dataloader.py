"""A job's splits as batches for this rank."""

import os
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch

from clickrank.models.layout import Layout
from clickrank.models.tables import field_keys
from clickrank.pipeline import container, large_files
from clickrank.pipeline.job import Job
from clickrank.pipeline.loading.collator import Collator
from clickrank.pipeline.loading.process import ReaderProcess
from clickrank.pipeline.loading.reader import Reader, prefetched
from clickrank.pipeline.preprocessing import id_map
from clickrank.pipeline.preprocessing.fitted import fitted_folder, slots_uri
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.batch import Batch
from clickrank.pipeline.training.ranks import Ranks

FEWEST_SCORED_AT_ONCE = {"cpu": 2048, "cuda": 8192}
FEWEST_THREADS, MOST_THREADS = 2, 16


class DataLoader:
    """Gives this rank its batches as tensors, for training and for scoring. Close it after use.

    It stands where torch's `DataLoader` would. That one's worker processes would each need their
    own buffers and would make the order depend on their number. So a rank has one reader, whose
    threads run Arrow and the compiled loops without the interpreter's lock.
    """

    def __init__(self, job: Job, layout: Layout, ranks: Ranks) -> None:
        self._config, self._ranks, self._keys = job.config, ranks, field_keys(layout)
        settings, cuda, self._process = job.config.train, ranks.device.type == "cuda", None
        with _shared_slots(job, ranks) as (path, slots):
            self._collator = Collator(job.fitted, layout, slots)
            if settings.reader == "process" or (settings.reader == "auto" and cuda):
                self._process = ReaderProcess(job.fitted, layout, path)
        # On a GPU the loop needs one core. On a CPU its matrix products need most of them.
        cores = container.cores() // len(ranks.neighbours)
        self._threads = min(max(cores - 1 if cuda else cores // 4, FEWEST_THREADS), MOST_THREADS)
        self.train = self._reader(job.splits.train, settings.batch_size or 1, settings.seed)
        self.waited_seconds = 0.0
        """How long training has waited for its batches."""

    def close(self) -> None:
        if self._process:
            self._process.close()

    def in_order(self, split: Split) -> Reader:
        """A reader for scoring: unshuffled, and with large batches, which change no score."""
        count, fewest = self._ranks.count, FEWEST_SCORED_AT_ONCE[self._ranks.device.type]
        local = min(max(self.train.local_size, fewest), -(-split.rows // count))
        return self._reader(split, max(local, 1) * count, None)

    def _reader(self, split: Split, size: int, seed: int | None) -> Reader:
        ranks, targets = self._ranks, split.targets(self._config.data)
        place, slices = (ranks.rank, ranks.count), self._config.model.norm_slices or 1
        return Reader(
            split, self._collator, size, *place, seed, targets, slices, threads=self._threads
        )

    def batches(
        self, reader: Reader, epoch: int = 0, first_step: int = 0
    ) -> Generator[Batch, None, None]:
        pin = self._ranks.device.type == "cuda"

        def made() -> Generator[Batch, None, None]:
            if pin:
                torch.cuda.set_device(self._ranks.device)  # a new thread starts on GPU 0
            epoch_of = self._process.epoch if self._process else Reader.epoch
            for step, arrays in enumerate(epoch_of(reader, epoch, first_step), first_step):
                batch = Batch.from_numpy(arrays, self._keys, reader.is_padded(step))
                yield batch.pin_memory() if pin else batch

        with closing(prefetched(made())) as ready:
            asked = time.perf_counter()
            for batch in ready:
                self.waited_seconds += (time.perf_counter() - asked) * (reader is self.train)
                yield batch
                asked = time.perf_counter()


@contextmanager
def _shared_slots(job: Job, ranks: Ranks) -> Iterator[tuple[str, np.ndarray]]:
    """The id map and its file. One rank on each node fetches it, and all share its memory."""
    uri, leader = slots_uri(fitted_folder(job.config), job.fitted.key), ranks.neighbours[0]
    with ExitStack() as exits:
        own = exits.enter_context(large_files.on_disk(uri)) if ranks.rank == leader else ""
        path = ranks.gather(own)[leader]
        if not os.path.exists(path):  # containers may share a host name and nothing else
            path = own = exits.enter_context(large_files.on_disk(uri))
        slots = id_map.open_slots(path, job.fitted.slots)
        if own:
            job.fitted.verify(slots, uri)
        yield path, slots
        ranks.gather(None)
