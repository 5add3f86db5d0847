"""Reads JSON Lines files, keeping each value's type: a number stays a number, and text stays text.

Arrow's parser is fast but strict about types, so it is used for buffers whose fields have the types
that earlier records had. Any other buffer is parsed line by line in Python, and the types found
there are added to the schema that Arrow uses for the next buffer.
"""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.json

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.sources import dicts, mixed, nested
from clickrank.pipeline.sources.chunks import Chunk, Piece, Wanted
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.json_fields import FieldPaths, Paths, may_have_other_form
from clickrank.pipeline.sources.text import NOT_UTF8, Text, open_text

SAMPLE_LINES = 200
BLANK_LINE = re.compile(rb"\n\s*\n")


def first_records(text: Text) -> list[dict[str, Any]]:
    """Parses the file's first lines, and skips those that are not JSON objects."""
    return list(_first_records(text))


def _first_records(text: Text) -> Iterator[dict[str, Any]]:
    return _records(text.head[text.start :], text.newline, SAMPLE_LINES)


def _records(
    buffer: bytes, newline: bytes, most_lines: int = sys.maxsize
) -> Iterator[dict[str, Any]]:
    lines = buffer.split(newline, most_lines)[:most_lines]
    yield from (record for record in map(_parse_line, lines) if isinstance(record, dict))


def list_columns(file: RawFile, written: FileFormat, names: list[str]) -> set[str]:
    """Returns those of `names` that hold an array in any of the file's first records."""
    with open_text(file, written) as text:
        records = first_records(text)
    return {
        name
        for name, path in FieldPaths(names, records, file.uri).paths.items()
        if any(isinstance(dicts.value_at(record, path), list) for record in records)
    }


def read(piece: Piece, written: FileFormat, wanted: Wanted) -> Iterator[Chunk]:
    with open_text(piece.file, written) as text:
        first = first_records(text)
        fields, parser = FieldPaths(wanted.names, first, piece.file.uri), None
        for buffer, span in text.buffers(piece, text.start, text.line_ends):
            fields.search(buffer, _records(buffer, text.newline))
            if parser is None or parser.paths != fields.paths:
                parser = _Parser(fields.paths, text.newline, first)
            yield parser.chunk(buffer, span)


def read_together(texts: Sequence[Text], wanted: Wanted, first_uri: str) -> Chunk | None:
    """Parses small files in one call, if they all name the wanted fields alike.

    It gives None if any line is out of the ordinary.
    """
    paths, bodies = None, []
    for text in texts:
        fields = FieldPaths(wanted.names, _first_records(text), first_uri)
        if text.head.count(b"\n") >= SAMPLE_LINES:
            fields.search(text.head, _records(text.head, b"\n"))
        paths = paths or fields.paths
        if not (text.is_whole and text.newline == b"\n" and fields.paths == paths):
            return None
        body = text.head[text.start :].strip(b"\r\n")
        bodies.append(body and body + b"\n")
    if BLANK_LINE.search(b"\n" + (buffer := b"".join(bodies))):
        return None  # a file's lines would not count its rows
    chunk = _Parser(fields.paths, b"\n", first_records(texts[0])).chunk(buffer, (0, len(buffer)))
    chunk.file_rows = [body.count(b"\n") for body in bodies]
    return None if chunk.problems or len(chunk.frame) != sum(chunk.file_rows) else chunk


class _Parser:
    """Parses the buffers of one piece into chunks, with Arrow where it can and else line by line.

    JSON Lines has no schema, so the parser keeps the one that it has learned from the records so
    far. That schema covers only the wanted fields, so that other fields cannot force the slow path.
    """

    def __init__(self, paths: Paths, newline: bytes, first: list[dict[str, Any]]) -> None:
        self.paths, self._newline = paths, newline
        self._schema = pa.schema([])
        self._wanted_keys: dict[str, Any] = {}
        for path in paths.values():
            keys = self._wanted_keys
            for key in path:
                keys = keys.setdefault(key, {})
        self._learn(first)

    def _learn(self, records: list[dict[str, Any]]) -> None:
        """Widens the schema to fit these records too, if one schema can."""
        with suppress(pa.ArrowException, OverflowError, UnicodeError, RecursionError):
            wanted = _pruned([{}, *records], self._wanted_keys)
            schemas = [self._schema, pa.schema(pa.array(wanted).type)]
            self._schema = pa.unify_schemas(schemas, promote_options="permissive")

    def chunk(self, buffer: bytes, span: tuple[int, int]) -> Chunk:
        @cache
        def lines() -> list[tuple[int, bytes]]:
            numbered = enumerate(buffer.split(self._newline), 1)
            return [(number, line) for number, line in numbered if line.strip()]

        def source(row: int) -> tuple[int, str]:
            number, line = lines()[row]
            return number, line.decode(errors="replace").strip()

        problems: dict[int, str] = {}
        frame, count = self._parse_regular(buffer), buffer.count(self._newline)
        if frame is None or (len(frame) != count and len(frame) != len(lines())):
            parsed = [_parse_line(line) for _, line in lines()]
            records = [record if isinstance(record, dict) else {} for record in parsed]
            frame = dicts.to_frame(records, self.paths)
            problems = {row: reason for row, reason in enumerate(parsed) if isinstance(reason, str)}
            self._learn(records)
        absent = {
            name
            for name, path in self.paths.items()
            if frame[name].null_count() == len(frame) and f'"{path[-1]}"'.encode() not in buffer
        }
        return Chunk(frame, span, count, source, problems, absent, dicts.HINTS)

    def _parse_regular(self, buffer: bytes) -> pl.DataFrame | None:
        """Parses a buffer with Arrow, or returns None if it must be parsed line by line.

        That is needed for a NaN, a field whose type or nesting has changed, or a malformed line.
        """
        if not self._schema.names:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(buffer),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(buffer) + 1),
                pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="ignore"),
            )
            table.validate()
        except pa.ArrowException:
            return None
        frame = nested.select(table, self.paths)
        with_gaps = (self.paths[column.name] for column in frame if column.has_nulls())
        if any(may_have_other_form(buffer, path) for path in with_gaps):
            return None
        return frame if all(map(_is_faithful, frame)) else None


def _is_faithful(column: pl.Series) -> bool:
    """Whether Arrow is sure to have read this column without losing anything.

    Arrow drops the fields of an object that its schema does not list, and it rounds a long integer
    in a column of floats.
    """
    items = column.explode() if column.dtype == pl.List else column
    if items.dtype.is_float():
        return not (items.abs() >= mixed.EXACT_FLOATS).any()
    return not items.dtype.is_nested()


def _pruned(value: Any, keys: dict[str, Any]) -> Any:
    """Keeps only the wanted fields of a value, so that the types of the others do not matter."""
    if not keys:
        return value
    if isinstance(value, list):
        return [_pruned(item, keys) for item in value]
    if isinstance(value, dict):
        return {key: _pruned(value.get(key), inner) for key, inner in keys.items()}
    return None


def _parse_line(line: bytes) -> dict[str, Any] | str:
    """Returns the line's record, or a message that says what is wrong with the line."""
    try:
        record = json.loads(line.decode())
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        return f"not one JSON object a line ({error.msg.lower()} at character {error.pos + 1})"
    except ValueError:
        return "a number has thousands of digits"
    except RecursionError:
        return "the JSON is nested about 1,000 levels deep or more"
    return record if isinstance(record, dict) else "not one JSON object a line"
