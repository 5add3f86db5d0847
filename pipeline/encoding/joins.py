"""Adds the columns of a side table to rows, in training and in scoring alike."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel, Field

from clickrank.pipeline import large_files, storage
from clickrank.pipeline.encoding import ids
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.jit import jit

SIDE_TABLES = "_tables"
"""The subfolder for side tables, in prepared data and in a bundle."""
SIDE_TABLE_FILE = rf"{SIDE_TABLES}/[0-9a-f]{{32}}\.arrow{large_files.VOLUME_ENDING}"


class SideTable(BaseModel):
    """A side table as it was when a log was prepared: which columns it gives, and where it is.

    Its file is Arrow, sorted by the hash of the key and then by time, and named by its content. It
    holds the cells as they were read, so that expressions and features treat them as the log's own.
    """

    place: int
    """Its place in `data.join`."""
    key: list[str]
    """The log's columns that are matched."""
    as_of: bool
    serial_dates: bool = False
    """Whether its times all look like a spreadsheet's day numbers, which are read as seconds."""
    columns: list[str]
    file: str = Field(pattern=f"^{SIDE_TABLE_FILE}$")
    rows: int
    size: int
    """The file's size in bytes."""


class OpenSideTable(NamedTuple):
    """A side table's memory-mapped file."""

    keys: np.ndarray
    times: np.ndarray
    """The time from which each row holds, which without `as_of` is the earliest possible."""
    cells: pl.DataFrame

    def find(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """The row that holds for each key at each time, or -1 if there is none."""
        _find(places := np.empty(len(keys), np.int64), keys, times, self.keys, self.times)
        return places


def key_hashes(columns: Sequence[pl.Series], context: ParseContext) -> np.ndarray:
    """Keys are matched as ids are hashed, so 7, 7.0 and "7" are one key whatever the format."""
    return ids.group_hashes(list(ids.hash_ids(columns, context)))


def serialize(keys: np.ndarray, times: np.ndarray, cells: pl.DataFrame) -> pa.Buffer:
    """The file's first two columns are the keys and the times."""
    own = cells.rechunk().to_arrow()
    table = pa.Table.from_arrays([keys, times, *own.columns], ["", "", *own.column_names])
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue()


def opened(stored: pa.Buffer) -> OpenSideTable:
    table = pa.ipc.open_file(stored).read_all()
    cells = pl.DataFrame(table.select(range(2, table.num_columns)))
    return OpenSideTable(table.column(0).to_numpy(), table.column(1).to_numpy(), cells)


@lru_cache(maxsize=16)
def fetch(uri: str) -> OpenSideTable:
    """Opens a table once in each process. Caching is safe because its name is its hash."""
    with large_files.on_disk(uri) as path, storage.reporting("read", uri):
        try:
            return opened(pa.memory_map(path).read_buffer())
        except pa.ArrowInvalid as error:
            raise storage.Damaged(f"{uri} is damaged; delete it and rerun. {error}") from None


@jit
def _find(
    places: np.ndarray, keys: np.ndarray, times: np.ndarray, known: np.ndarray, since: np.ndarray
) -> None:
    for row in range(len(places)):
        key, low, high = keys[row], 0, len(known)
        while low < high:
            middle = (low + high) >> 1
            if known[middle] < key or (known[middle] == key and since[middle] <= times[row]):
                low = middle + 1
            else:
                high = middle
        places[row] = low - 1 if low and known[low - 1] == key else -1
