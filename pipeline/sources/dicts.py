"""Turns rows given as dicts, from JSON or Python, into a frame where each value keeps its type."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from clickrank.pipeline.sources import mixed
from clickrank.pipeline.sources.hints import Hints

MAX_PATH_DEPTH = 16
HINTS = Hints(records=True)


def paths_in(record: Mapping[str, Any], prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the path of keys to each value, going through objects and lists of objects."""
    for key, value in record.items():
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, Mapping) and len(prefix) < MAX_PATH_DEPTH:
            yield from paths_in(inner, (*prefix, str(key)))
        else:
            yield (*prefix, str(key))


def value_at(value: Any, path: Sequence[str]) -> Any:
    """Follows a path of keys. A list on the way gives a list of results, and a missing key None."""
    for depth, key in enumerate(path):
        if isinstance(value, list):
            return [value_at(item, path[depth:]) for item in value]
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def to_frame(
    records: Sequence[Mapping[str, Any]], paths: Mapping[str, Sequence[str]]
) -> pl.DataFrame:
    """Builds a frame with one column for each entry of `paths`, which maps names to key paths."""
    return pl.DataFrame([column(records, name, path) for name, path in paths.items()])


def column(records: Sequence[Mapping[str, Any]], name: str, path: Sequence[str] = ()) -> pl.Series:
    """Each record's value at `path`, if given, or at `name`. Some may nest what others do not."""
    key = ".".join(path) or name
    if "." not in key:
        return mixed.from_values(name, [record.get(key) for record in records])
    steps = path if len(path) > 1 else key.split(".")
    values = [record[key] if key in record else value_at(record, steps) for record in records]
    return mixed.from_values(name, values)
