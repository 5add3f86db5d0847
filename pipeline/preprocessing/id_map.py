"""Lays out the id map, which gives frequent ids a table row of their own and others a shared row.

A table's part of the map is an open-addressing hash table whose keys stay in rising order.
The order lets the map be written one hash range at a time, and lets a search stop at the first
larger key.
"""

import os
from collections.abc import Iterator

import numpy as np
from pydantic import BaseModel

from clickrank.pipeline import large_files, storage
from clickrank.pipeline.jit import jit_inline

SLOT = np.dtype([("key", "<u8"), ("row", "<i4"), ("count", "<f4")])
"""One entry of the map: an id's hash, its table row, and how often training looks it up."""
EMPTY = np.array((2**64 - 1, -1, 0), SLOT)
LOW_BITS = np.uint64(2**32 - 1)


class TableMap(BaseModel):
    """Describes one embedding table's part of the id map, and the counts that it was built from.

    The slots of all tables lie end to end in one memory-mapped file. This small record says where
    the table's slots begin, and holds all else that a search needs, so the file itself needs no
    header or parsing.
    """

    rows: int
    """The number of rows in the embedding table. The shared rows come first."""
    shared_rows: int
    """The number of rows that rare and unseen ids are hashed into."""
    own_rows: int
    shared_count: float
    """How often training looks up one shared row, on average."""
    stand_in_rate: float
    """The share of lookups that training treats as unseen ids, so that the shared rows are trained.

    It is zero unless too few ids are rare to train them, or the ids come and go.
    """
    first_slot: int
    homes: int
    """The number of slots at which a search may start. Collisions may spill into later ones."""
    distinct: int
    lookups: int
    coverage: float
    """The share of training lookups that reach a row of their own."""


@jit_inline
def home_of(hashes: np.ndarray, homes: np.uint64) -> np.ndarray:
    """Returns the slot at which each search starts. A larger hash never has an earlier home."""
    return ((hashes >> np.uint64(32)) * homes) >> np.uint64(32)


@jit_inline
def shared_row_of(hashes: np.ndarray, shared_rows: np.uint64) -> np.ndarray:
    return ((hashes & LOW_BITS) * shared_rows) >> np.uint64(32)


def homes_for(ids: int) -> int:
    """Returns the number of home slots for a table with this many ids.

    A small table is kept sparse, because fewer collisions mean fewer mispredicted branches. A large
    one is kept dense to save memory.
    """
    return max(ids * 4 // 3, min(ids * 4, 1 << 18), 1)


def slots_of(entries: Iterator[np.ndarray], homes: int) -> Iterator[np.ndarray]:
    """Places entries in slots, each at its home or at the next free slot after it.

    The keys must rise within and across the arrays of `entries`. The table always ends with an
    empty slot, whose key is the largest possible, so that every search stops.
    """
    written = 0
    for run in entries:
        if len(run):
            rank = np.arange(len(run))
            wanted = home_of(run["key"], np.uint64(homes)).view(np.int64) - written
            places = np.maximum.accumulate((wanted - rank).clip(0)) + rank
            slots = np.full(places[-1] + 1, EMPTY)
            slots[places] = run
            written += len(slots)
            yield slots
    yield np.full(max(homes - written, 0) + 1, EMPTY)


def open_slots(path: str, count: int) -> np.ndarray:
    """Memory-maps the slots in a local file, after checking its size."""
    with storage.reporting("read", path):
        if os.path.getsize(path) != count * SLOT.itemsize:
            raise storage.Damaged(f"The id map {path} is damaged: it has the wrong size.")
        return large_files.mapped(path).view(SLOT)


def fetch_slots(uri: str, count: int) -> np.ndarray:
    """Memory-maps the slots at any URI, first copying them to disk if they are in a store."""
    with large_files.on_disk(uri) as path:
        return open_slots(path, count)
