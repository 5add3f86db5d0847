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
    is_only: bool
    """Whether the file has no other."""


class PartFile:
    """An open file, or the bytes that were fetched of it. Its errors name it."""

    def __init__(self, group: RowGroup, fetched: pa.Buffer | None = None) -> None:
        self._uri = uri = group.uri
        with _reporting(uri):
            self._file = pq.ParquetFile(
                storage.open_file(uri) if fetched is None else pa.BufferReader(fetched),
                metadata=None if group.is_only else _footer(uri),
                page_checksum_verification=True,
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
) -> Iterator[Future[pa.Buffer]]:
    """For each row group, the bytes to open a `PartFile` on. So many requests are made ahead."""
    waiting: deque[list[Future[pa.Buffer]]] = deque()
    try:
        for run in _runs(groups):
            waiting.append([_REQUESTS.submit(_fetch, run, set(columns))] * len(run))
            if len(waiting) > requests:
                yield from waiting.popleft()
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


def _fetch(run: list[RowGroup], columns: set[str]) -> pa.Buffer:
    """Gives a buffer of the file's size, which takes memory only where it has been filled."""
    with _reporting(uri := run[0].uri):
        file = _opened(uri)
        if run[0].is_only:
            return pa.py_buffer(file.read_at(file.size(), 0))
        image = np.frombuffer(mmap.mmap(-1, file.size(), mmap.MAP_PRIVATE), np.uint8)
        for start, stop in _byte_ranges(_footer(uri), run, columns):
            image[start:stop] = np.frombuffer(file.read_at(stop - start, start), np.uint8)
        return pa.py_buffer(image)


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
