"""Finding users' logs and reading them, piece by piece, as frames of the wanted columns."""

from collections.abc import Generator

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.sources import columnar, delimited, json_lines
from clickrank.pipeline.sources.chunks import Chunk, Partitioned, Piece, Wanted
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import kind_of
from clickrank.pipeline.sources.listing import find_files

__all__ = ["Chunk", "Piece", "RawFile", "Wanted", "find_files", "list_columns", "read_piece"]

_TEXT_READERS = {"csv": delimited.read, "jsonl": json_lines.read}


def read_piece(piece: Piece, written: FileFormat, wanted: Wanted) -> Generator[Chunk, None, None]:
    """Gives at least one chunk."""
    partitioned = Partitioned.of(piece.file, wanted)
    with storage.reporting("read", piece.file.uri):
        read = _TEXT_READERS.get(kind_of(piece.file, written), columnar.read)
        yield from map(partitioned.filled, read(piece, written, partitioned.wanted))


def list_columns(file: RawFile, written: FileFormat, names: list[str]) -> set[str]:
    """Those of `names` that the file itself declares to be lists."""
    with storage.reporting("read", file.uri):
        match kind_of(file, written):
            case "csv":
                return set()
            case "jsonl":
                return json_lines.list_columns(file, written, names)
        return columnar.list_columns(file, written, names)
