"""A bundle's tables: streamed into one safetensors file, and pooled from a memory map of it."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from clickrank.models.layout import Layout, Table
from clickrank.pipeline.encoding.shared import runs
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.jit import jit
from clickrank.pipeline.serving.bundle import Precision

WIDENED_VALUES = 4 << 20
"""Rows in fp16 or int8 are turned into fp32 about this many values at a time."""
DTYPES: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "I8": np.dtype("i1")}

Copier = Callable[[np.ndarray, np.ndarray], None]


class _Tensor(NamedTuple):
    table: Table
    name: str
    dtype: str
    width: int
    made_from: Callable[[np.ndarray], np.ndarray]


def _tensors(table: Table, precision: Precision) -> list[_Tensor]:
    """In int8, each vector has a scale of its own, and the linear weights stay fp32."""
    dim, used = table.dim, table.dim + table.linear
    if precision != "int8" or not dim:
        dtype = "F16" if precision == "fp16" else "F32"
        return [_Tensor(table, f"{table.name}/rows", dtype, used, lambda rows: rows[:, :used])]

    def scales(rows: np.ndarray) -> np.ndarray:
        return np.abs(rows[:, :dim]).max(axis=1, keepdims=True).clip(1e-30) / 127

    def side(rows: np.ndarray) -> np.ndarray:
        return np.hstack([scales(rows), rows[:, dim:used]])

    def quantized(rows: np.ndarray) -> np.ndarray:
        return np.rint(rows[:, :dim] / scales(rows))

    return [
        _Tensor(table, f"{table.name}/rows", "I8", dim, quantized),
        _Tensor(table, f"{table.name}/scale_and_linear", "F32", 1 + table.linear, side),
    ]


def serialize(
    layout: Layout, precision: Precision, rows_of: Callable[[Table], Iterator[np.ndarray]]
) -> Iterator[Any]:
    """The safetensors library needs whole tensors in memory, so the header is written here."""
    tensors = [tensor for table in layout.tables for tensor in _tensors(table, precision)]
    tensors.sort(key=lambda tensor: -DTYPES[tensor.dtype].itemsize)  # keeps each one aligned
    header, offset = {}, 0
    for tensor in tensors:
        shape = [tensor.table.rows, tensor.width]
        end = offset + math.prod(shape) * DTYPES[tensor.dtype].itemsize
        header[tensor.name] = {"dtype": tensor.dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors:
        for rows in rows_of(tensor.table):
            with np.errstate(over="ignore"):
                values = tensor.made_from(rows.astype(np.float32, copy=False))
                values = np.ascontiguousarray(values, DTYPES[tensor.dtype])
            if not np.isfinite(values).all():
                raise UserError(f"The table {tensor.table.name} has values too large for fp16.")
            yield values.reshape(-1).view(np.uint8)


class BundleTables:
    """The embedding tables at serving time, as views of a memory-mapped safetensors file.

    Only the rows that requests touch become resident, and processes on one machine share them.
    """

    def __init__(self, stored: np.ndarray, layout: Layout) -> None:
        start = 8 + int.from_bytes(stored[:8].tobytes(), "little")
        tensors = {
            name: stored[start:][slice(*entry["data_offsets"])]
            .view(DTYPES[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in json.loads(stored[8:start].tobytes()).items()
        }
        self._words = stored[start:][: (len(stored) - start) // 4 * 4].view(np.float32)
        self._rows = [tensors[f"{table.name}/rows"] for table in layout.tables]
        self._sides = [tensors.get(f"{table.name}/scale_and_linear") for table in layout.tables]

    def rows(self, table: int, rows: np.ndarray) -> np.ndarray:
        """The rows in fp32, however they are stored. Each is a vector, then its linear weights."""
        values, side = self._rows[table][rows].astype(np.float32), self._sides[table]
        return values if side is None else np.hstack([values * side[rows, :1], side[rows, 1:]])

    def copier(self, tables: list[int], columns: list[int]) -> Copier:
        """Gives a function that copies, for some fields, each row's one table row into a matrix.

        It takes the ids as [field, row], and puts each field's values from its column on.
        """
        stored = [self._rows[table] for table in tables]

        def widen_each(ids: np.ndarray, into: np.ndarray) -> None:
            for table, own, column in zip(tables, ids, columns, strict=True):
                values = self.rows(table, own)
                into[:, column : column + values.shape[1]] = values

        if any(rows.dtype != np.float32 for rows in stored):
            return widen_each
        starts = [(rows.ctypes.data - self._words.ctypes.data) // 4 for rows in stored]
        widths = [rows.shape[1] for rows in stored]
        places = np.array([starts, widths, columns], np.uint64).T.copy()
        return lambda ids, into: _copy_rows(ids, places, self._words, into)

    def pool(
        self,
        table: int,
        ids: np.ndarray,
        lengths: np.ndarray,
        weights: np.ndarray,
        into: np.ndarray,
        column: int = 0,
    ) -> None:
        """Adds each bag's table rows to its row of `into`, from `column` on."""
        stored, start = self._rows[table], 0
        if stored.dtype == np.float32:
            return add_rows(ids, lengths, weights, stored, into, column)
        for run in runs(lengths, WIDENED_VALUES // max(stored.shape[1], 1)):
            own = slice(start, start := start + int(lengths[run].sum()))
            widened = self.rows(table, ids[own])
            widened.flags.writeable = False  # like the map, so that one kernel serves both
            places = np.arange(len(widened), dtype=np.int32)
            add_rows(places, lengths[run], weights[own], widened, into[run], column)


@jit
def _copy_rows(ids: np.ndarray, places: np.ndarray, words: np.ndarray, pooled: np.ndarray) -> None:
    for row in range(len(pooled)):
        into = pooled[row]
        for field in range(len(ids)):
            width, column = places[field, 1], places[field, 2]
            first = places[field, 0] + np.uint64(ids[field, row]) * width
            for index in range(width):
                into[column + np.uint64(index)] = words[first + np.uint64(index)]


@jit
def add_rows(
    ids: np.ndarray,
    lengths: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    pooled: np.ndarray,
    column: int,
) -> None:
    at = 0
    for row in range(len(lengths)):
        into = pooled[row, column:]
        for _ in range(lengths[row]):
            weight, values = weights[at] if len(weights) else np.float32(1), table[ids[at]]
            for index in range(len(values)):
                into[index] += weight * values[index]
            at += 1
