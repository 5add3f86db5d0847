"""Builds and takes apart columns of Python or JSON values, in which each cell keeps its own type.

A Polars column has one type, but in JSON one row's price may be the number 1.234 and the next row's
the text "1,5". Turning all of them into text would have the number parsed a second time, by rules
that are meant for text. So such a "mixed" column is a struct with a field for each type that
occurs, and each row fills one field at most.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import chain
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa

PREFIX = "mixed:"
"""The fields of a mixed column start with this, which tells it from a struct in a user's data."""
EXACT_FLOATS = 2**53
"""From this size on, a float64 cannot hold every integer exactly."""
DTYPES: dict[str, Any] = {
    "text": pl.String,
    "boolean": pl.Boolean,
    "integer": pl.Int64,
    "float": pl.Float64,
    "float32": pl.Float32,
    "datetime": pl.Datetime("us"),
    "date": pl.Date,
    "decimal": pl.String,  # the digits of a number that neither Int64 nor Float64 holds exactly
    "uuid": pl.Binary,
    "object": pl.String,  # as JSON
    "broken": pl.String,  # text that was not valid Unicode
}


def is_mixed(dtype: Any) -> bool:
    return isinstance(dtype, pl.Struct) and any(f.name.startswith(PREFIX) for f in dtype.fields)


def by_type(cells: pl.Series) -> dict[str, pl.Series]:
    """Splits a column into one full-length column for each type, with nulls in the other rows."""
    if is_mixed(cells.dtype):
        fields = cells.struct.unnest()
        return {field.name.removeprefix(PREFIX): field.alias(cells.name) for field in fields}
    if isinstance(cells.dtype, pl.List | pl.Array):
        return {"list": cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells}
    if cells.dtype.is_nested():
        return {"object": cells}
    plain = (
        kind for kind in ("text", "boolean", "integer", "float") if DTYPES[kind] == cells.dtype
    )
    return {next(plain, "other"): cells}


def joined(name: str, typed: Mapping[str, pl.Series]) -> pl.Series:
    """Builds a mixed column from one column for each type. It is the inverse of `by_type`."""
    return pl.DataFrame({PREFIX + kind: cells for kind, cells in typed.items()}).to_struct(name)


def concat(columns: Sequence[pl.Series]) -> pl.Series:
    """Joins columns end to end. If their types differ, the result is a mixed column."""
    if len({column.dtype for column in columns}) == 1:
        return pl.concat(columns)
    split = list(map(by_type, columns))
    types = {(kind, cells.dtype) for typed in split for kind, cells in typed.items()}
    if len(types) > len(dict(types)) or "other" in dict(types):
        # Such columns cannot share a field as they are, so each cell is given its type afresh.
        return from_values(columns[0].name, [v for column in columns for v in to_values(column)])
    frames = pl.concat(map(pl.DataFrame, split), how="diagonal")
    return joined(columns[0].name, frames.to_dict())


def coalesce(first: pl.Series | None, second: pl.Series) -> pl.Series:
    """Takes each row's cell from `first` or, where that has none, from `second`."""
    if first is None or (absent := is_null(first)).all():
        return second
    if not absent.any():
        return first
    return concat([first, second]).gather(np.arange(len(first)) + len(first) * absent)


def without(cells: pl.Series, kind: str) -> pl.Series:
    """The column with nulls in place of its cells of one type."""
    typed = by_type(cells)
    typed[kind] = typed[kind].clear(len(cells))
    return joined(cells.name, typed) if is_mixed(cells.dtype) else typed[kind]


def is_null(cells: pl.Series) -> np.ndarray:
    """Marks the empty cells. In a mixed column those have a null in every field."""
    return np.all([typed.is_null().to_numpy() for typed in by_type(cells).values()], axis=0)


def from_values(name: str, values: Sequence[Any], lists: bool = True) -> pl.Series:
    """Builds an ordinary column if the values share a plain type, and else a mixed column.

    With `lists=False`, a list is stored as an object. That is how a list inside a list is kept.
    """
    types = set(map(type, values)) - {NoneType}
    try:
        if types <= {str} or types in ({int}, {bool}):
            dtype = pl.Int64 if int in types else pl.Boolean if bool in types else pl.String
            return pl.Series(name, values, dtype)
        if types <= {int, float}:
            floats = np.array(values, float)
            if int not in types or not (np.abs(floats) >= EXACT_FLOATS).any():
                return pl.Series(name, floats, nan_to_null=True)
    except (OverflowError, UnicodeError, TypeError):
        pass  # A huge integer or invalid Unicode gets a field of its own below.
    values_by_kind: dict[str, list[Any]] = defaultdict(lambda: [None] * len(values))
    for row, value in enumerate(values):
        kind, plain = _classified(value, lists)
        if plain is not None:
            values_by_kind[kind][row] = plain
    typed = {
        kind: _lists(cells) if kind == "list" else pl.Series(cells, dtype=DTYPES[kind])
        for kind, cells in values_by_kind.items()
    }
    if list(typed) == ["list"]:
        return typed["list"].alias(name)
    return joined(name, typed) if typed else pl.Series(name, [None] * len(values), pl.String)


def _classified(value: Any, lists: bool) -> tuple[str, Any]:
    """Returns the name of a value's type, and the value in the form that is stored for it."""
    if isinstance(value, np.datetime64):
        # `tolist` below would turn a time in nanoseconds into an integer.
        value = value.astype("datetime64[us]")
    if isinstance(value, np.float32):
        return "float32", float(value)
    if hasattr(value, "tolist"):  # NumPy
        narrow = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype == np.float32
        value = list(value) if narrow else value.tolist()
    match value:
        case None:
            return "text", None
        case bool():
            return "boolean", value
        case int() if -(2**63) <= value < 2**63:
            return "integer", value
        case int() | Decimal():
            return "decimal", format(Decimal(value), "f")
        case float():
            return "float", value
        case datetime():
            in_utc = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
            return "datetime", None if value != value else in_utc  # pandas' NaT is a datetime
        case date():
            return "date", value
        case UUID():
            return "uuid", value.bytes
        case bytes():
            return "text", value.decode(errors="backslashreplace")
        case list() | tuple() | set() | frozenset() if lists:
            return "list", value
        case list() | tuple() | set() | frozenset() | Mapping():
            return "object", json.dumps(value, default=str, skipkeys=True)
    text = str(value)
    mended = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
    return "text" if mended == text else "broken", mended


def _lists(cells: list[Any]) -> pl.Series:
    items = from_values("", list(chain.from_iterable(filter(None, cells))), lists=False)
    absent = pa.array([cell is None for cell in cells])
    return as_lists(items, [len(cell or ()) for cell in cells], absent)


def as_lists(items: pl.Series, lengths: Any, absent: pa.Array | None = None) -> pl.Series:
    """Cuts the items into lists of the given lengths. Those that are `absent` are null."""
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pl.Series(pa.LargeListArray.from_arrays(offsets, items.to_arrow(), mask=absent))


def to_values(cells: pl.Series) -> list[Any]:
    """The inverse of `from_values`."""
    return list(map(_unwrapped, cells.to_list()))


def to_text(cells: pl.Series) -> pl.Series:
    """Formats cells as text, with lists and objects as JSON.

    `predict --keep` writes this text, so it must lose nothing, and a cell's text must not depend on
    the other cells. The encoder must never parse it in place of the typed value.
    """
    if cells.dtype.is_float():
        return cells.cast(pl.String).str.strip_suffix(".0")
    if not cells.dtype.is_nested() and cells.dtype != pl.Duration:
        return cells.cast(pl.String, strict=False)
    if is_mixed(cells.dtype):
        typed = (c.bin.encode("hex") if kind == "uuid" else c for kind, c in by_type(cells).items())
        return pl.select(pl.coalesce(list(map(to_text, typed)))).to_series()
    values = (None if v is None else _as_json(v) for v in cells.to_list())
    return pl.Series(cells.name, list(values), pl.String)


def _as_json(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, dict):
        written = value.get(PREFIX + "decimal") or value.get(PREFIX + "object")
        if written:
            return written
    value = _unwrapped(value)
    # One fraction anywhere in a column turns its integers into floats.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < EXACT_FLOATS
    return json.dumps(int(value) if is_whole else value, default=str)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    if isinstance(value, dict) and any(str(key).startswith(PREFIX) for key in value):
        return next((item for item in value.values() if item is not None), None)
    return value
