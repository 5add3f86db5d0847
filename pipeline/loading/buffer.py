"""The shuffle buffer, and the copying of slices of several buffers into one batch."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from clickrank.pipeline.jit import jit


class Buffer(NamedTuple):
    """Some thousands of rows that have been shuffled, scaled and looked up in the id map.

    Doing that work for many batches at once spreads Python's overhead thinly, and leaves only
    copying to be done for each batch. Values lie field after field, as in Parquet and TorchRec.
    """

    floats: np.ndarray
    """[value, row]: the labels and their weights, the position, dense groups and rarities."""
    offsets: np.ndarray | None
    """[field, row + 1]: where each bag begins among the items. None if every bag has one id."""
    items: dict[str, np.ndarray]
    """Each id's table row and, if the model needs them, its weight and its hash."""


class BufferSlice(NamedTuple):
    buffer: Buffer
    first: int
    stop: int


def join_floats(slices: Sequence[BufferSlice], into: np.ndarray) -> None:
    np.concatenate([buffer.floats[:, first:stop] for buffer, first, stop in slices], 1, into)


def join_lengths(slices: Sequence[BufferSlice], into: np.ndarray) -> None:
    at = 0
    for buffer, first, stop in slices:
        lengths = np.diff(cast(np.ndarray, buffer.offsets)[:, first : stop + 1])
        into[:, at : (at := at + stop - first)] = lengths


def join_items(
    slices: Sequence[BufferSlice], name: str, bounds: np.ndarray, into: np.ndarray
) -> None:
    """`bounds` are where each field begins in `into`, and where the last ends."""
    fields, cursors = len(bounds) - 1, bounds.copy()
    if slices[0].buffer.offsets is None:
        parts = [b.items[name].reshape(fields, -1)[:, first:stop] for b, first, stop in slices]
        np.concatenate(parts, 1, into[: bounds[-1]].reshape(fields, -1))
    else:
        for buffer, first, stop in slices:
            offsets = cast(np.ndarray, buffer.offsets)
            _append_bags(buffer.items[name], offsets, first, stop, into, cursors)


@jit
def _append_bags(
    items: np.ndarray,
    offsets: np.ndarray,
    first: int,
    stop: int,
    into: np.ndarray,
    cursors: np.ndarray,
) -> None:
    for field in range(len(offsets)):
        bags, target = items[offsets[field, first] : offsets[field, stop]], into[cursors[field] :]
        for index in range(len(bags)):
            target[index] = bags[index]
        cursors[field] += len(bags)
