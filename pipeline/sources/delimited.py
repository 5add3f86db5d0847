"""Reads CSV and TSV, with every cell as text, so that only the encoder decides what a cell means.

Polars parses a large buffer of plain, whole records, and Arrow any other. Arrow fails on a whole
buffer for one malformed record, so such a buffer is taken apart here, and parsed again without the
records that are to blame.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources.chunks import Chunk, Piece, Wanted, empty_frame, match_columns
from clickrank.pipeline.sources.header import Header, find_header, one_byte, refuse_unless_delimited
from clickrank.pipeline.sources.hints import Hints
from clickrank.pipeline.sources.records import scan
from clickrank.pipeline.sources.text import NOT_UTF8, Text, open_text

ARROW_BLOCK_BYTES = 1 << 20


def read(piece: Piece, written: FileFormat, wanted: Wanted) -> Iterator[Chunk]:
    with open_text(piece.file, written) as text:
        header = (parser := _parser_for(text, written, wanted, piece.file.uri)).header
        if piece.start == 0:
            names = list(parser.positions)
            yield Chunk(empty_frame(names), (0, 0), header.lines, lambda _: (0, ""))
        for buffer, span in text.buffers(piece, header.body, parser.ends):
            yield _Records(parser, buffer).chunk(span)


def read_together(
    texts: Sequence[Text], written: FileFormat, wanted: Wanted, first_uri: str
) -> Chunk | None:
    """Parses small files in one call, if they begin with the same bytes up to their first record.

    It gives None if any record is out of the ordinary.
    """
    parser, bodies, rows = _parser_for(texts[0], written, wanted, first_uri), [], []
    if len(start := texts[0].head[: parser.header.body]) < parser.header.body:
        return None  # the first file ends within its header's line
    for text in texts:
        alike = text.head.startswith(start) and text.start == texts[0].start
        if not (alike and text.is_whole and text.newline == b"\n"):
            return None
        body = text.head[len(start) :].rstrip(b"\r\n")
        bodies.append(body := body and body + b"\n")
        if not parser.has_quotes(body):
            rows.append(body.count(b"\n"))
        elif parser.ends(body)[1] == len(body):  # an open quote would run into the next file
            rows.append(len(parser.scan(parser.with_delimiter(body))))
        else:
            return None
    chunk = _Records(parser, buffer := b"".join(bodies)).chunk((0, len(buffer)))
    chunk.file_rows = rows
    return (
        None
        if chunk.problems or _has_lone_returns(buffer) or len(chunk.frame) != sum(rows)
        else chunk
    )


def _parser_for(text: Text, written: FileFormat, wanted: Wanted, uri: str) -> "_Parser":
    header = find_header(text, written, wanted.names, uri)
    hint = "" if written.columns else " If it has no header, set data.columns."
    if "\ufffd" in "".join(header.names):
        hint = f" Also, {NOT_UTF8}."
    try:
        matched = match_columns(wanted, header.names, uri, hint)
    except UserError:
        refuse_unless_delimited(text, uri)
        raise
    positions = {name: header.names.index(column) for name, column in matched.items()}
    return _Parser(header, written.quoted, written.escape, text, positions, wanted.label)


class _Parser(NamedTuple):
    """How one file is written, and the position in its header of each wanted column."""

    header: Header
    quoted: bool
    escape: str
    text: Text
    positions: dict[str, int]
    label: str | None

    @property
    def delimiter(self) -> str:
        return one_byte(self.header.separator)

    def with_delimiter(self, buffer: bytes, same_length: bool = False) -> bytes:
        separator, delimiter = self.header.separator.encode(), self.delimiter.encode()
        replacement = delimiter * (len(separator) if same_length else 1)
        return buffer if separator == delimiter else buffer.replace(separator, replacement)

    def may_have_escapes(self, buffer: bytes) -> bool:
        sign = b"\\" if self.escape == "backslash" else b'\\"'
        return self.escape != "quote" and self.has_quotes(buffer) and sign in buffer

    def has_quotes(self, buffer: bytes) -> bool:
        return self.quoted and b'"' in buffer

    def scan(self, buffer: bytes) -> np.ndarray:
        return scan(buffer, self.delimiter, self.quoted, self.escape)

    def ends(self, buffer: bytes) -> tuple[int, int]:
        if not self.has_quotes(buffer):
            return self.text.line_ends(buffer)
        newline = self.text.newline
        if not buffer[: (blank := buffer.find(newline) + 1)].strip(b"\r\n") and blank:
            return blank, max(blank, self._last_end(buffer)[1])
        return self._last_end(buffer)

    def _last_end(self, buffer: bytes) -> tuple[int, int]:
        # Pieces meet just past a newline, so the CR of a CRLF is not yet an end.
        ends = self.scan(self.with_delimiter(buffer, same_length=True))[:, 1]
        data, newline = np.frombuffer(buffer + b" ", np.uint8), ord(self.text.newline)
        ends = ends + (data[ends] != newline)
        ends = ends[data[ends] == newline] + 1
        return (int(ends[0]), int(ends[-1])) if len(ends) else (0, 0)

    def parse(self, buffer: bytes, block_bytes: int) -> pl.DataFrame:
        if not buffer or (buffer.isspace() and not buffer.strip(b"\r\n")):
            return empty_frame(list(self.positions))
        used = sorted({str(position) for position in self.positions.values()}) or ["0"]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(buffer),
            pyarrow.csv.ReadOptions(
                column_names=list(map(str, range(len(self.header.names)))),
                use_threads=False,
                block_size=block_bytes,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char='"' if self.quoted else False,
                newlines_in_values=self.has_quotes(buffer),
            ),
            pyarrow.csv.ConvertOptions(
                include_columns=used, column_types=dict.fromkeys(used, pa.string())
            ),
        )
        frame = pl.DataFrame(pl.from_arrow(table, rechunk=False))
        if self.delimiter != self.header.separator and self.has_quotes(buffer):
            restored = pl.all().str.replace_all(self.delimiter, self.header.separator, literal=True)
            frame = frame.select(restored)
        named = [frame[str(position)].alias(name) for name, position in self.positions.items()]
        return pl.DataFrame(named or frame)


class _Records:
    """One buffer of text. Locating its records is slow, so that waits until one is suspect."""

    def __init__(self, parser: _Parser, buffer: bytes) -> None:
        self._parser, self._buffer = parser, parser.with_delimiter(buffer)
        self._skipped: list[int] = []

    def chunk(self, span: tuple[int, int]) -> Chunk:
        parser, buffer = self._parser, self._buffer
        lines = int(np.count_nonzero(np.frombuffer(buffer, np.uint8) == ord(parser.text.newline)))
        problems: dict[int, str] = {}
        try:
            frame = parser.parse(buffer, ARROW_BLOCK_BYTES)
            suspect = (
                len(frame) < lines and parser.has_quotes(buffer) and self._spans[:, 2].min() < 0
            )
        except pa.ArrowInvalid:
            suspect = True
        suspect = suspect or (parser.may_have_escapes(buffer) and self._spans[:, 3].any())
        if suspect or self._may_hold_filler(frame):
            frame, problems = self._salvage()
        hints = Hints(semicolons=parser.header.separator == ";")
        return Chunk(frame, span, lines, self._source, problems, hints=hints)

    def _may_hold_filler(self, frame: pl.DataFrame) -> bool:
        """Whether there may be rows of empty cells, or the header again."""
        parser = self._parser
        name = (
            parser.label if parser.label in parser.positions else next(iter(parser.positions), "")
        )
        if not name:
            return False
        title = parser.header.names[parser.positions[name]]
        fillers = [title, "\ufeff" + title, *(["", " "] if name == parser.label else [])]
        return any((frame[name] == filler).any() for filler in fillers)

    @cached_property
    def _spans(self) -> np.ndarray:
        return self._parser.scan(self._buffer)

    def _salvage(self) -> tuple[pl.DataFrame, dict[int, str]]:
        """Drops blank rows and repeated headers, and puts empty cells for malformed records."""
        parser, header = self._parser, self._parser.header
        separator = parser.delimiter.encode()
        blank = b" " + (separator + b'"' if parser.label else b"")
        title = separator.join(name.encode() for name in header.names)
        placeholder = separator * (len(header.names) - 1) or b" "
        kept: list[bytes] = []
        problems = {}
        for index, (start, end, cells, escaped) in enumerate(self._spans.tolist()):
            record = _unescaped(self._buffer[start:end]) if escaped else self._buffer[start:end]
            bare = record.removeprefix(b"\xef\xbb\xbf").replace(b'"', b"")
            if not record.strip(blank) or bare == title:
                self._skipped.append(index)
                continue
            if cells < 0:
                problems[len(kept)] = (
                    "a stray quote joins lines; set data.quoted=false if it is text"
                )
            elif cells != len(header.names):
                problems[len(kept)] = f"expected {len(header.names)} cells, found {cells}"
            elif not record.isascii() and record.decode(errors="ignore").encode() != record:
                problems[len(kept)] = NOT_UTF8
            kept.append(placeholder if len(kept) in problems else record)
        buffer = b"\n".join([*kept, b""])
        return parser.parse(buffer, len(buffer) + 1), problems

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        spans = np.delete(self._spans, self._skipped, axis=0)
        breaks = np.frombuffer(self._buffer, np.uint8) == ord(self._parser.text.newline)
        return spans, np.searchsorted(np.flatnonzero(breaks), spans[:, 0]) + 1

    def _source(self, row: int) -> tuple[int, str]:
        spans, lines = self._places
        text = self._buffer[slice(*spans[row, :2])].decode(errors="replace")
        return int(lines[row]), text.replace(self._parser.delimiter, self._parser.header.separator)


def _has_lone_returns(buffer: bytes) -> bool:
    """A carriage return by itself also ends a record, so lines would not count the records."""
    return b"\r" in buffer and buffer.count(b"\r") > buffer.count(b"\r\n")


def _unescaped(record: bytes) -> bytes:
    """A record with backslash escapes in its quoted cells, as the standard would write it."""

    def standard(cell: re.Match[bytes]) -> bytes:
        return b"\\".join(run.replace(b'\\"', b'""') for run in cell[0].split(b"\\\\"))

    return re.sub(rb'(?s)"(?:[^"\\]|\\.)*+"', standard, record)
