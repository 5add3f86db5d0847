"""Rows given as dicts, from JSON or from Python, to a frame of text."""

import json
from collections.abc import Iterator, Mapping, Sequence
from types import NoneType
from typing import Any

import polars as pl

from clickrank.pipeline.data.raw.chunks import Wanted

MAX_PATH_DEPTH = 16


def paths_in(record: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """The keys that lead to each value, through objects and lists of objects."""
    for key, value in record.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, Mapping) and len(prefix) < MAX_PATH_DEPTH:
            yield from paths_in(inner, (*prefix, str(key)))
        else:
            yield (*prefix, str(key))


def value_at(value: Any, path: Sequence[str]) -> Any:
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return [value_at(item, path[depth:]) for item in value]
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def to_frame(
    records: Sequence[Mapping[str, Any]], paths: Mapping[str, Sequence[str]], wanted: Wanted
) -> tuple[pl.DataFrame, dict[int, str]]:
    """A column for each of `paths`, with lists as JSON text; and the rows that do not fit."""
    problems: dict[int, str] = {}
    columns = [
        _column(name, _cells(records, path), name in wanted.lists, problems)
        for name, path in paths.items()
    ]
    return pl.DataFrame(columns), problems


def _cells(records: Sequence[Mapping[str, Any]], path: Sequence[str]) -> list[Any]:
    if len(path) > 1:
        return [value_at(record, path) for record in records]
    key = path[0]
    return [record.get(key) for record in records]


def _column(name: str, cells: list[Any], may_be_list: bool, problems: dict[int, str]) -> pl.Series:
    if not set(map(type, cells)) <= {str, NoneType}:
        for row, cell in enumerate(cells):
            try:
                cells[row] = str(cell) if type(cell) is int else _text(cell, may_be_list)
            except (TypeError, ValueError) as error:
                cells[row], problems[row] = None, f"{name}: {error}"
    try:
        return pl.Series(name, cells, pl.String)
    except (UnicodeError, TypeError):  # JSON can spell half of a surrogate pair
        mended = [cell and cell.encode(errors="replace").decode() for cell in cells]
        broken = (row for row, cell in enumerate(cells) if cell != mended[row])
        problems.update(dict.fromkeys(broken, f"{name}: the text is not valid Unicode"))
        return pl.Series(name, mended, pl.String)


def _text(value: Any, may_be_list: bool) -> str | None:
    if value is None or type(value) is str:
        return value
    if hasattr(value, "tolist"):  # NumPy
        value = value.tolist()
    if isinstance(value, list | tuple):
        if not may_be_list:
            raise TypeError("holds a list, but the feature is not declared with `list: true`")
        return json.dumps([_text(item, False) for item in value])
    if isinstance(value, Mapping):
        raise TypeError("holds an object; name one of its fields, as in `user.id`")
    if isinstance(value, bool):
        return str(value).lower()
    return None if value is None else value.decode() if isinstance(value, bytes) else str(value)
