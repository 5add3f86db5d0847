"""Defines the pieces that each format's reader takes, and the chunks of rows that it yields."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError, excerpt, suggestion
from clickrank.pipeline.sources import mixed
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import can_be_cut
from clickrank.pipeline.sources.hints import NO_HINTS, Hints

PIECE_BYTES = 64 << 20
MAX_COLUMNS = 10_000

Item = TypeVar("Item")


class Piece(NamedTuple):
    """The part of a file that one task reads: the records that begin in a range of bytes.

    Large files are cut into pieces so that several tasks can read them at once. The cuts are made
    by size, without looking for the ends of records, so a record that crosses a cut belongs to the
    piece that it begins in. A columnar file is divided in the same way, by whole row groups.
    """

    file: RawFile
    start: int
    end: int
    exact: bool = False
    """Whether a record is known to begin at `start`. If not, the reader begins after the next line
    break, which is a wrong guess when that line break lies inside a quoted cell.
    """
    limit: int | None = None
    """When sampling, the caller stops after this many rows, so the reader need not load more."""


def cut(
    file: RawFile, written: FileFormat, piece_bytes: int = PIECE_BYTES, most: int | None = None
) -> list[Piece]:
    """Cuts a file into pieces of at most `piece_bytes`, unless it can only be read as a whole.

    With `most`, only that many of the pieces are returned, spread evenly over the file.
    """
    count = -(-file.size // piece_bytes)
    count = count if count > 1 and can_be_cut(file, written) else 1
    chosen = spread(range(count), most or count)
    return [Piece(file, file.size * i // count, file.size * (i + 1) // count) for i in chosen]


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Picks up to `most` items at even steps from the first to the last."""
    count = min(len(items), most)
    return [items[(len(items) - 1) * step // max(count - 1, 1)] for step in range(count)]


class Wanted(NamedTuple):
    """The columns that a reader is asked for. Readers skip the rest, which saves parsing them."""

    names: list[str]
    optional: frozenset[str] = frozenset()
    """The names that a file may lack without an error."""
    label: str | None = None
    """The label's column. The CSV reader takes an empty label as a cue to look for the rows of
    empty cells that spreadsheets write, and skips those rows.
    """


@dataclass
class Chunk:
    """A run of consecutive rows that a reader has parsed from a piece.

    Readers yield a piece chunk by chunk, which bounds the memory that a task needs. A malformed
    record keeps its row and is listed in `problems`, so that the caller decides whether it stops
    the run. A chunk can also trace a row back to the file, so that an error can name the line.
    """

    frame: pl.DataFrame
    """One row for each record. The row of a malformed record holds no values."""
    span: tuple[int, int]
    """The range of the file's bytes that the piece has covered, up to the end of this chunk."""
    lines: int
    """How many lines of the file the chunk took up, or how many rows in a columnar file."""
    source: Callable[[int], tuple[int, str]]
    """Maps a row's index to its line number within the chunk, counted from 1, and its text."""
    problems: dict[int, str] = field(default_factory=dict)
    """What is wrong with each malformed record, by row index."""
    absent: set[str] = field(default_factory=set)
    """The wanted JSON fields and map keys that no record of this chunk has."""
    hints: Hints = NO_HINTS
    unit: str = "line"
    """What messages call a position in the file: "line" in text, and "row" in a columnar file."""
    unfound: set[str] = field(default_factory=set)
    """The optional columns that the file, or for JSON this chunk, lacks. They are all null."""
    file_rows: Sequence[int] = ()
    """If the chunk holds a pack of files, how many of its rows each file has."""


class Partitioned(NamedTuple):
    """The Hive partition keys in a file's path, which stand in for columns that the file lacks."""

    wanted: Wanted
    """What to ask the file's reader for."""
    constants: dict[str, str | None]

    @classmethod
    def of(cls, file: RawFile, wanted: Wanted) -> "Partitioned":
        partitions = file.partitions
        keys = {name: match_column(name, list(partitions), file.uri) for name in wanted.names}
        constants = {name: partitions[key] for name, key in keys.items() if key is not None}
        return cls(wanted._replace(optional=wanted.optional | set(constants)), constants)

    def filled(self, chunk: Chunk) -> Chunk:
        """Gives the chunk every wanted column, whether as a key's value or as nulls."""
        optional, constants = self.wanted.optional, self.constants
        if filled := chunk.absent | (optional - set(chunk.frame.columns)):
            chunk.frame = chunk.frame.with_columns(
                pl.lit(constants.get(name), pl.String).alias(name) for name in filled
            )
        for name in constants.keys() - filled if chunk.hints.records else ():
            # In JSON each record has or lacks a field by itself, whatever its neighbours hold.
            of_key = pl.repeat(constants[name], len(chunk.frame), dtype=pl.String, eager=True)
            cells = mixed.coalesce(chunk.frame[name], of_key)
            chunk.frame = chunk.frame.with_columns(cells.alias(name))
        chunk.unfound = (filled & optional) - set(constants)
        chunk.absent -= optional
        return chunk


class BadLine(Exception):
    """Raised when a fault, such as a quote that is never closed, makes further reading impossible.

    `line` is counted from the end of the last chunk, because a reader does not know how many lines
    came before its piece.
    """

    def __init__(self, line: int, reason: str) -> None:
        self.line, self.reason = line, reason


def empty_frame(names: Sequence[str]) -> pl.DataFrame:
    return pl.DataFrame(list(map(pl.Series(dtype=pl.String).alias, names)))


def normalized_name(name: str) -> str:
    """Normalizes a column's name, so that case, spaces, `-` and `_` make no difference."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def match_column(name: str, columns: Sequence[str], uri: str) -> str | None:
    """Finds the column of that name or, failing that, one that differs only in case or spacing."""
    found = [column for column in columns if column == name]
    if columns and not found:
        key = normalized_name(name)
        found = [column for column in columns if normalized_name(column) == key]
    if len(found) > 1:
        raise UserError(f"{uri} has {len(found)} columns named {excerpt(name)}.")
    return found[0] if found else None


def match_columns(
    wanted: Wanted, columns: Sequence[str], uri: str, hint: str = ""
) -> dict[str, str]:
    """Maps each wanted name to the file's column, and refuses a file that lacks a required one."""
    if len(columns) > MAX_COLUMNS:
        raise UserError(f"{uri} has {len(columns):,} columns; the limit is {MAX_COLUMNS:,}.")
    matched = {}
    for name in wanted.names:
        if (column := match_column(name, columns, uri)) is not None:
            matched[name] = column
        elif name not in wanted.optional:
            listed = f" It has {excerpt(', '.join(columns), 200)}.{hint}"
            raise UserError(f"{uri} has no column {name!r}.{suggestion(name, columns) or listed}")
    return matched
