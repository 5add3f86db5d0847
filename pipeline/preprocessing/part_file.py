"""Opens the Parquet files of prepared rows, and fetches their bytes ahead from an object store.

A request to a store takes tens of milliseconds however little it asks for. So neighbouring row
groups come in one request, many requests are under way at once, and all are made well before their
rows are needed. The bytes wait as they were stored, which takes less memory than the rows would.
"""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickrank.pipeline import storage

MOST_GROUPS_A_REQUEST = 4
WIDEST_GAP_BYTES = 256 << 10
"""Unwanted columns up to this size are fetched too, since that is quicker than another request."""
_REQUESTS = ThreadPoolExecutor(24, "clickrank-fetch")  # Arrow's S3 client has 25 connections


class RowGroup(NamedTuple):
    uri: str
    number: int
    of: int
    """How many the file has."""


class Fetched(NamedTuple):
    """A file's bytes, of which only some may be filled in. The footer is then given apart."""

    content: pa.Buffer
    footer: pq.FileMetaData | None = None


class PartFile:
    """An open file, or the bytes that were fetched of it. Its errors name it."""

    def __init__(self, group: RowGroup, fetched: Fetched | None = None) -> None:
        self._uri = uri = group.uri
        with _reporting(uri):
            if fetched:
                source, footer = pa.BufferReader(fetched.content), fetched.footer
            else:
                source, footer = storage.open_file(uri), _footer(uri) if group.of > 1 else None
            # Buffering would hand each small read to another thread, and wait for it.
            self._file = pq.ParquetFile(
                source, metadata=footer, pre_buffer=False, page_checksum_verification=True
            )

    def __enter__(self) -> "PartFile":
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close(force=True)

    @cached_property
    def names(self) -> set[str]:
        return set(self._file.schema_arrow.names)

    def read(self, index: int, names: list[str]) -> pa.Table:
        with _reporting(self._uri):
            return self._file.read_row_group(index, names, use_threads=False)


@contextmanager
def _reporting(uri: str) -> Iterator[None]:
    try:
        with storage.reporting("read", uri):
            yield
    except pa.ArrowException as error:
        raise storage.Damaged(f"{uri} is damaged; delete it and rerun. {error}") from None


@lru_cache(maxsize=4096)
def _opened(uri: str) -> pa.NativeFile:
    """Opening an object is a request for its size, and holds no connection. A part's name fixes its
    content, which makes it safe to cache both this and the footer."""
    return storage.open_file(uri)


@lru_cache(maxsize=256)
def _footer(uri: str) -> pq.FileMetaData:
    if storage.is_remote(uri):
        return pq.read_metadata(_opened(uri))
    with storage.open_file(uri) as stream:
        return pq.read_metadata(stream)


def fetched_ahead(
    groups: Iterable[RowGroup], columns: Sequence[str], requests: int
) -> Iterator[Future[Fetched]]:
    """For each row group, the bytes to open a `PartFile` on.

    Up to so many requests are made ahead. At first there are none, so that they do not hold up the
    first requests of other readers.
    """
    waiting: deque[list[Future[Fetched]]] = deque()
    ahead = 0
    try:
        for run in _runs(groups):
            waiting.append([_REQUESTS.submit(_fetch, run, set(columns))] * len(run))
            if len(waiting) > ahead:
                yield from waiting.popleft()
                ahead = min(2 * ahead + 1, requests)
        while waiting:
            yield from waiting.popleft()
    finally:
        for unwanted in waiting:
            unwanted[0].cancel()


def _runs(groups: Iterable[RowGroup]) -> Iterator[list[RowGroup]]:
    run: list[RowGroup] = []
    for group in groups:
        if run and (
            len(run) == MOST_GROUPS_A_REQUEST or group[:2] != (run[0].uri, run[-1].number + 1)
        ):
            yield run
            run = []
        run.append(group)
    if run:
        yield run


def _fetch(run: list[RowGroup], columns: set[str]) -> Fetched:
    with _reporting(uri := run[0].uri):
        file = _opened(uri)
        if len(run) == run[0].of:
            return Fetched(pa.py_buffer(file.read_at(file.size(), 0)))
        # This has the file's size, but takes memory only where it is filled.
        image = np.frombuffer(mmap.mmap(-1, file.size(), mmap.MAP_PRIVATE), np.uint8)
        for start, stop in _byte_ranges(footer := _footer(uri), run, columns):
            image[start:stop] = np.frombuffer(file.read_at(stop - start, start), np.uint8)
        return Fetched(pa.py_buffer(image), footer)


def _byte_ranges(
    footer: pq.FileMetaData, run: list[RowGroup], columns: set[str]
) -> list[list[int]]:
    # A list's path goes on past its name, as in `tags.list.element`.
    paths = (footer.schema.column(place).path.split(".") for place in range(footer.num_columns))
    starts = (accumulate(path, lambda start, part: f"{start}.{part}") for path in paths)
    wanted = [place for place, names in enumerate(starts) if not columns.isdisjoint(names)]
    ranges: list[list[int]] = []
    for group in run:
        for chunk in map(footer.row_group(group.number).column, wanted):
            start = chunk.dictionary_page_offset or chunk.data_page_offset
            if not ranges or start > ranges[-1][1] + WIDEST_GAP_BYTES:
                ranges.append([start, start])
            ranges[-1][1] = start + chunk.total_compressed_size
    return ranges
