"""JSON Lines, parsed by Polars with every value as text."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.data.raw import dicts
from clickrank.pipeline.data.raw.chunks import Chunk, Piece, Wanted, match_columns
from clickrank.pipeline.data.raw.files import RawFile
from clickrank.pipeline.data.raw.text import NOT_UTF8, Text, open_text

SAMPLE_LINES = 200

Paths = dict[str, tuple[str, ...]]


def sample(text: Text) -> list[dict[str, Any]]:
    lines = text.head[text.start :].split(text.newline, SAMPLE_LINES)[:SAMPLE_LINES]
    return [record for record in map(_parse_line, lines) if isinstance(record, dict)]


def paths_of(records: list[dict[str, Any]]) -> Paths:
    return {".".join(path): path for record in records for path in dicts.paths_in(record)}


def _resolve(records: list[dict[str, Any]], names: list[str], uri: str) -> Paths:
    """Any field may be absent from the first records."""
    known = paths_of(records)
    matched = match_columns(Wanted(names, optional=frozenset(names)), list(known), uri)
    return {n: known[matched[n]] if n in matched else tuple(n.split(".")) for n in names}


def list_columns(file: RawFile, written: FileFormat, names: list[str]) -> set[str]:
    with open_text(file, written) as text:
        records = sample(text)
    return {
        name
        for name, path in _resolve(records, names, file.uri).items()
        if any(isinstance(dicts.value_at(record, path), list) for record in records)
    }


def read(piece: Piece, written: FileFormat, wanted: Wanted) -> Iterator[Chunk]:
    with open_text(piece.file, written) as text:
        paths = _resolve(sample(text), wanted.names, piece.file.uri)
        for buffer, span in text.buffers(piece, text.start, text.line_ends):
            yield _chunk(buffer, span, text.newline, paths, wanted)


def _chunk(
    buffer: bytes, span: tuple[int, int], newline: bytes, paths: Paths, wanted: Wanted
) -> Chunk:
    @cache
    def lines() -> list[tuple[int, bytes]]:
        return [(n, line) for n, line in enumerate(buffer.split(newline), 1) if line.strip()]

    def source(row: int) -> tuple[int, str]:
        number, line = lines()[row]
        return number, line.decode(errors="replace").strip()

    problems: dict[int, str] = {}
    frame = _parse_regular(buffer, paths, wanted)
    if frame is None:
        parsed = [_parse_line(line) for _, line in lines()]
        records = [record if isinstance(record, dict) else {} for record in parsed]
        frame, problems = dicts.to_frame(records, paths, wanted)
        problems |= {row: reason for row, reason in enumerate(parsed) if isinstance(reason, str)}
    absent = {
        name
        for name, path in paths.items()
        if frame[name].null_count() == len(frame) and f'"{path[-1]}"'.encode() not in buffer
    }
    return Chunk(frame, span, buffer.count(newline), source, problems, absent)


def _parse_regular(buffer: bytes, paths: Paths, wanted: Wanted) -> pl.DataFrame | None:
    """None where records must be taken one by one: NaN, lists of objects, or a bad line."""
    try:
        frame = pl.read_ndjson(buffer, schema=_schema(list(paths.values())))
        frame = frame.select(_field(path).alias(name) for name, path in paths.items())
    except pl.exceptions.PolarsError:
        return None
    scalars = pl.col([name for name in paths if name not in wanted.lists])
    nested = frame.select((scalars.str.starts_with("[") | scalars.str.starts_with("{")).any())
    return None if nested.width and any(nested.row(0)) else frame


def _schema(paths: list[tuple[str, ...]]) -> dict[str, Any]:
    inner: dict[str, list[tuple[str, ...]]] = {}
    for key, *rest in paths:
        inner.setdefault(key, []).extend([tuple(rest)] if rest else [])
    return {key: pl.Struct(_schema(rest)) if rest else pl.String for key, rest in inner.items()}


def _field(path: tuple[str, ...]) -> pl.Expr:
    field = pl.col(path[0])
    for key in path[1:]:
        field = field.struct.field(key)
    return field


def _parse_line(line: bytes) -> dict[str, Any] | str:
    """The record, or what is wrong with the line."""
    try:
        record = json.loads(line.decode(), parse_int=str)
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        return f"not one JSON object a line ({error.msg.lower()} at character {error.pos + 1})"
    except RecursionError:
        return "the JSON is nested about 1,000 levels deep or more"
    return record if isinstance(record, dict) else "not one JSON object a line"
