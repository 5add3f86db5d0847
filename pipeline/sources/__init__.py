"""Finding users' logs and reading them, piece by piece, as frames of the wanted columns."""

from collections.abc import Generator

import polars as pl

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.sources import columnar, delimited, json_lines
from clickrank.pipeline.sources.chunks import Chunk, Piece, Wanted, match_column
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import kind_of
from clickrank.pipeline.sources.listing import find_files

__all__ = ["Chunk", "Piece", "RawFile", "Wanted", "find_files", "list_columns", "read_piece"]

_TEXT_READERS = {"csv": delimited.read, "jsonl": json_lines.read}


def read_piece(piece: Piece, written: FileFormat, wanted: Wanted) -> Generator[Chunk, None, None]:
    """Gives at least one chunk. Hive partition keys stand in for columns that the file lacks."""
    partitions = piece.file.partitions
    keys = {name: match_column(name, list(partitions), piece.file.uri) for name in wanted.names}
    constants = {name: partitions[key] for name, key in keys.items() if key is not None}
    wanted = wanted._replace(optional=wanted.optional | set(constants))
    with storage.reporting("read", piece.file.uri):
        read = _TEXT_READERS.get(kind_of(piece.file, written), columnar.read)
        for chunk in read(piece, written, wanted):
            if filled := chunk.absent | (wanted.optional - set(chunk.frame.columns)):
                chunk.frame = chunk.frame.with_columns(
                    pl.lit(constants.get(name), pl.String).alias(name) for name in filled
                )
            chunk.unfound = (filled & wanted.optional) - set(constants)
            chunk.absent -= wanted.optional
            yield chunk


def list_columns(file: RawFile, written: FileFormat, names: list[str]) -> set[str]:
    """Those of `names` that the file itself declares to be lists."""
    with storage.reporting("read", file.uri):
        match kind_of(file, written):
            case "csv":
                return set()
            case "jsonl":
                return json_lines.list_columns(file, written, names)
        return columnar.list_columns(file, written, names)
