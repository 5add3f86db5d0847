"""Streams a split as batches, in one global order that no number of ranks changes."""

import queue
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from clickrank.pipeline.loading.buffer import Buffer, BufferSlice
from clickrank.pipeline.loading.collator import Collator, NumpyBatch
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.targets import Targets

MOST_LANES = 64
FEWEST_LANE_ROWS = 49_152
SHUFFLED_BLOCKS = 64
"""How many blocks the buffers of all lanes hold. As many again are being prefetched."""
PREFETCHED_BATCHES = 4

Item = TypeVar("Item")
Spans = list[tuple[int, int, int]]
"""Ranges of rows, each as (block, first row, stop)."""


@dataclass
class Reader:
    """One rank's batches of a split, read straight from the prepared Parquet files.

    The split's rows are cut into lanes, which are equal, contiguous ranges. Each lane fills a fixed
    slice of every global batch. So a batch draws evenly from the whole log however it is sorted, a
    rank reads only the lanes of its own slice, and step n has the same rows on any number of ranks.
    A lane shuffles the order of its blocks (Parquet's row groups), and then the rows of a few of
    them at a time. The order follows from the seed and the epoch alone, so a checkpoint need store
    only the step.
    """

    split: Split
    collator: Collator
    batch_size: int
    rank: int = 0
    ranks: int = 1
    seed: int | None = None
    """Without a seed, each rank reads its share of the rows in order."""
    targets: Targets | None = None

    @property
    def steps(self) -> int:
        return -(-self.split.rows // self.batch_size)

    @property
    def local_size(self) -> int:
        return -(-self.batch_size // self.ranks)

    def is_padded(self, step: int) -> bool:
        """Whether any rank's batch has padding."""
        return self.batch_size % self.ranks > 0 or (step + 1) * self.batch_size > self.split.rows

    def lanes(self) -> list[tuple[range, range]]:
        """Each lane's places in a batch, and its rows in the split."""
        size, rows = self.batch_size, self.split.rows
        if self.seed is None:
            bounds = [min(rank * self.local_size, size) for rank in range(self.ranks + 1)]
        else:
            most = max(1, min(MOST_LANES, size, rows // FEWEST_LANE_ROWS))
            count = 1 << (most.bit_length() - 1)
            bounds = [size * lane // count for lane in range(count + 1)]
        return [
            (range(low, high), range(rows * low // size, rows * high // size))
            for low, high in pairwise(bounds)
        ]

    def epoch(self, epoch: int = 0, first_step: int = 0) -> Iterator[NumpyBatch]:
        mine = range(self.rank * self.local_size, (self.rank + 1) * self.local_size)
        lanes = self.lanes()
        pool = ThreadPoolExecutor(2, "clickrank-read")
        try:
            active = []
            for index, (places, rows) in enumerate(lanes):
                low, high = max(places.start, mine.start), min(places.stop, mine.stop)
                if low < high:
                    lane = _Lane(self, rows, len(lanes), (epoch, index), pool)
                    active.append((lane, len(places), low - places.start, high - places.start))
            for lane, width, low, _ in active:
                lane.prefetch(first_step * width + low)
            for step in range(first_step, self.steps):
                slices = [
                    taken
                    for lane, width, low, high in active
                    for taken in lane.take(step * width + low, step * width + high)
                ]
                yield self.collator.batch(slices, self.local_size)
        finally:
            pool.shutdown(cancel_futures=True)

    def load(self, spans: Spans, shuffle: np.random.Generator | None) -> Buffer:
        columns = self.collator.columns + (self.targets.columns if self.targets else [])
        table = pa.concat_tables(t.select(columns) for t in self.split.read(spans, columns))
        return self.collator.buffer(table, shuffle, self.targets)


class _Lane:
    """One lane's rows in one epoch, as a series of buffers. The next is loaded ahead."""

    def __init__(
        self,
        reader: Reader,
        rows: range,
        lanes: int,
        key: tuple[int, int],
        pool: ThreadPoolExecutor,
    ) -> None:
        self._reader, self._key, self._pool = reader, key, pool
        spans = reader.split.cover(rows.start, rows.stop)
        order = self._random(0)
        if order:
            spans = [spans[index] for index in order.permutation(len(spans))]
        self._buffers = _in_buffers(spans, reader.split, SHUFFLED_BLOCKS // lanes if order else 2)
        sizes = [sum(stop - first for _, first, stop in buffer) for buffer in self._buffers]
        self._starts: list[int] = np.cumsum([0, *sizes]).tolist()
        self._index = 0
        self._loading: dict[int, Future[Buffer]] = {}
        self._buffer: Buffer | None = None

    def _random(self, draw: int) -> np.random.Generator | None:
        seed = self._reader.seed
        return None if seed is None else np.random.default_rng([seed, *self._key, draw])

    def _load(self, index: int) -> None:
        if index < len(self._buffers) and index not in self._loading:
            work = (self._buffers[index], self._random(index + 1))
            self._loading[index] = self._pool.submit(self._reader.load, *work)

    def prefetch(self, row: int) -> None:
        """Moves on to the buffer that holds `row`, without reading those before it."""
        while self._index < len(self._buffers) and self._starts[self._index + 1] <= row:
            self._loading.pop(self._index, None)
            self._index, self._buffer = self._index + 1, None
        self._load(self._index)

    def take(self, first: int, stop: int) -> Iterator[BufferSlice]:
        stop = min(stop, self._starts[-1])
        while first < stop:
            if self._buffer is None or first >= self._starts[self._index + 1]:
                self.prefetch(first)
                self._load(self._index + 1)
                self._buffer = self._loading[self._index].result()
            base, end = self._starts[self._index], self._starts[self._index + 1]
            yield BufferSlice(self._buffer, first - base, min(stop, end) - base)
            first = end


def _in_buffers(spans: Spans, split: Split, blocks: int) -> list[Spans]:
    """Groups the spans so that each buffer holds about `blocks` full blocks of rows."""
    buffers: list[Spans] = []
    full = min((part.block_rows for s in split.segments for part in s.parts[:1]), default=1)
    held = target = blocks * full * 3 // 4
    for span in spans:
        if held >= target:
            buffers.append([])
            held = 0
        buffers[-1].append(span)
        held += span[2] - span[1]
    return buffers


def prefetched(
    items: Iterator[Item], depth: int = PREFETCHED_BATCHES
) -> Generator[Item, None, None]:
    """Runs an iterator ahead, in a thread that ends when the result is closed."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    closed = threading.Event()

    def fill() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if closed.is_set():
                    return
            ready.put((None, StopIteration()))
        except BaseException as error:
            ready.put((None, error))

    thread = threading.Thread(target=fill, name="clickrank-prefetch", daemon=True)
    thread.start()
    try:
        while (got := ready.get())[1] is None:
            yield got[0]
        if not isinstance(got[1], StopIteration):
            raise got[1]
    finally:
        closed.set()
        while thread.is_alive():
            while not ready.empty():
                ready.get()
            thread.join(0.001)
