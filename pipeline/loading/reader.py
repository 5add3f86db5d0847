"""Streams a split as batches, in one global order that no number of ranks changes."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate, chain, groupby, islice, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from clickrank.pipeline.loading.buffer import Buffer, BufferSlice
from clickrank.pipeline.loading.collator import Collator, NumpyBatch
from clickrank.pipeline.preprocessing.part_file import MOST_GROUPS_A_REQUEST
from clickrank.pipeline.preprocessing.split import Block, Split, fetch_blocks, read_blocks
from clickrank.pipeline.preprocessing.targets import Targets

MOST_LANES = 64
LANES_A_SLICE = 8
FEWEST_LANE_ROWS = 49_152
SHUFFLED_BLOCKS = 64
"""How many blocks the buffers of all lanes hold. As many again are being prefetched."""
REQUESTS_AHEAD = 48
FEWEST_RUNS_A_LANE = 4
PREFETCHED_BATCHES = 4

Item = TypeVar("Item")
Spans = list[tuple[int, int, int]]
"""Ranges of rows, each as (block, first row, stop)."""


class Cell(NamedTuple):
    """Some neighbouring places of every batch, and the lane that fills them."""

    places: range
    lane: int


@dataclass
class Reader:
    """One rank's batches of a split, read straight from the prepared Parquet files.

    The split's rows are cut into lanes, which are equal, contiguous ranges. Each lane fills fixed
    places of every global batch. So a batch draws evenly from the whole log however it is sorted, a
    rank reads only the lanes of its own places, and step n has the same rows on any number of
    ranks. A lane shuffles the order of its blocks (Parquet's row groups), and then the rows of a
    few of them at a time. The order follows from the seed and the epoch alone, so a checkpoint need
    store only the step.
    """

    split: Split
    collator: Collator
    batch_size: int
    rank: int = 0
    ranks: int = 1
    seed: int | None = None
    """Without a seed, each rank reads its share of the rows in order."""
    targets: Targets | None = None
    slices: int = 1
    """`model.norm_slices`. Each slice of a batch must draw from the whole log, as a batch does."""
    adjacent_blocks: int = MOST_GROUPS_A_REQUEST
    """A long lane shuffles runs of this many blocks, since a run is one request to a store."""
    threads: int = 2
    """How many threads decode the blocks and look up their ids."""

    @property
    def steps(self) -> int:
        return -(-self.split.rows // self.batch_size)

    @property
    def local_size(self) -> int:
        return -(-self.batch_size // self.ranks)

    def is_padded(self, step: int) -> bool:
        """Whether any rank's batch has padding."""
        return self.batch_size % self.ranks > 0 or (step + 1) * self.batch_size > self.split.rows

    def cells(self) -> list[Cell]:
        """All places of a global batch, in order."""
        size, slices = self.batch_size, self.slices
        if self.seed is None:
            bounds = [min(rank * self.local_size, size) for rank in range(self.ranks + 1)]
            return [Cell(range(*ends), rank) for rank, ends in enumerate(pairwise(bounds))]
        wanted = max(MOST_LANES, LANES_A_SLICE * slices)
        most = max(1, min(wanted, size, self.split.rows // FEWEST_LANE_ROWS))
        lanes = 1 << (most.bit_length() - 1)
        if lanes == 1:
            return [Cell(range(size), 0)]
        a_slice = max(min(lanes, LANES_A_SLICE), -(-lanes // slices))
        count = slices * a_slice
        # A slice takes lanes that are spread over the log. With 64 lanes and 8 slices, the first
        # takes lanes 0, 8, 16 and so on, and the second 1, 9, 17. Fewer lanes fill several cells.
        return [
            Cell(
                range(size * cell // count, size * (cell + 1) // count),
                (cell % a_slice * slices + cell // a_slice) * lanes // count,
            )
            for cell in range(count)
        ]

    def lanes(self) -> list[tuple[int, range]]:
        """How many places of a batch each lane fills, and its rows in the split."""
        cells, rows, size = self.cells(), self.split.rows, self.batch_size
        widths = [0] * (1 + max(cell.lane for cell in cells))
        for cell in cells:
            widths[cell.lane] += len(cell.places)
        return [
            (high - low, range(rows * low // size, rows * high // size))
            for low, high in pairwise([0, *accumulate(widths)])
        ]

    def _own_cells(self) -> list[tuple[int, int, int]]:
        """This rank's places, as (lane, first, stop) among the rows that a lane gives a batch."""
        mine = range(self.rank * self.local_size, (self.rank + 1) * self.local_size)
        own, given = [], [0] * len(self.lanes())
        for places, lane in self.cells():
            low, high = max(places.start, mine.start), min(places.stop, mine.stop)
            if low < high:
                shift = given[lane] - places.start
                own.append((lane, low + shift, high + shift))
            given[lane] += len(places)
        return own

    @property
    def columns(self) -> list[str]:
        return self.collator.columns + (self.targets.columns if self.targets else [])

    def epoch(self, epoch: int = 0, first_step: int = 0) -> Iterator[NumpyBatch]:
        all_lanes, cells = self.lanes(), self._own_cells()
        lanes: dict[int, _Lane] = {}
        ahead = max(REQUESTS_AHEAD // max(len({index for index, _, _ in cells}), 1), 1)
        pool = ThreadPoolExecutor(self.threads, "clickrank-read")
        try:
            for index, first, _ in cells:
                if index not in lanes:
                    width, rows = all_lanes[index]
                    lanes[index] = _Lane(self, rows, len(all_lanes), (epoch, index), pool)
                    lanes[index].start(first_step * width + first, ahead)
            takes = [(lanes[n], all_lanes[n][0], first, stop) for n, first, stop in cells]
            for step in range(first_step, self.steps):
                slices = [
                    taken
                    for lane, width, first, stop in takes
                    for taken in lane.take(step * width + first, step * width + stop)
                ]
                yield self.collator.batch(slices, self.local_size)
        finally:
            pool.shutdown(cancel_futures=True)


class _Lane:
    """One lane's rows in one epoch, as a series of buffers. The next are loaded ahead."""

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
        if order := self._random(0):
            length = max(min(reader.adjacent_blocks, len(spans) // FEWEST_RUNS_A_LANE), 1)
            # A run is known by its first block, and never goes on into another file.
            firsts = groupby(spans, lambda s: s[0] - reader.split.blocks[s[0]].group % length)
            runs = [list(run) for _, run in firsts]
            spans = [span for index in order.permutation(len(runs)) for span in runs[index]]
        blocks = max(SHUFFLED_BLOCKS // lanes, 1) if order else 2
        self._buffers = _in_buffers(spans, reader.split, blocks)
        sizes = [sum(stop - first for _, first, stop in buffer) for buffer in self._buffers]
        self._starts: list[int] = np.cumsum([0, *sizes]).tolist()
        # In order, a rank has one lane, which alone must keep all the threads busy.
        self._depth = 1 if order else max(reader.threads - 1, 1)
        self._index = 0
        self._loading: dict[int, Future[Buffer]] = {}
        self._buffer: Buffer | None = None

    def _random(self, draw: int) -> np.random.Generator | None:
        seed = self._reader.seed
        return None if seed is None else np.random.default_rng([seed, *self._key, draw])

    def start(self, row: int, requests: int) -> None:
        """Begins to load the buffer that holds `row`, without reading those before it."""
        self._move_to(row)
        left = self._blocks(chain.from_iterable(self._buffers[self._index :]))
        self._fetches = iter(fetch_blocks(left, self._reader.columns, requests))
        self._next = self._index
        self._load(self._index)

    def _blocks(self, spans: Iterable[tuple[int, int, int]]) -> list[Block]:
        return [self._reader.split.blocks[block] for block, _, _ in spans]

    def _move_to(self, row: int) -> None:
        while self._index < len(self._buffers) and self._starts[self._index + 1] <= row:
            self._loading.pop(self._index, None)
            self._index, self._buffer = self._index + 1, None

    def _load(self, index: int) -> None:
        """Loads the buffers up to this one, except any that hold only other ranks' rows."""
        while self._next <= min(index, len(self._buffers) - 1):
            blocks = self._blocks(self._buffers[self._next])
            fetches = list(islice(self._fetches, len(blocks)))
            if self._next >= self._index:
                tables = read_blocks(blocks, self._reader.columns, fetches)
                self._loading[self._next] = self._pool.submit(self._decode, self._next, tables)
            self._next += 1

    def _decode(self, index: int, tables: Iterator[pa.Table]) -> Buffer:
        reader, columns = self._reader, self._reader.columns
        table = pa.concat_tables(
            whole.select(columns).slice(first, stop - first)
            for whole, (_, first, stop) in zip(tables, self._buffers[index], strict=True)
        )
        return reader.collator.buffer(table, self._random(index + 1), reader.targets)

    def take(self, first: int, stop: int) -> Iterator[BufferSlice]:
        stop = min(stop, self._starts[-1])
        while first < stop:
            if self._buffer is None or first >= self._starts[self._index + 1]:
                self._move_to(first)
                self._load(self._index + self._depth)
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
