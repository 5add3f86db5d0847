"""Reads many small files as if they were one.

Parsing and encoding a file costs some milliseconds however few rows it has, and so does each later
read of a part. A streaming job writes thousands of such files a day.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from typing import TypeVar

import polars as pl
import xxhash

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.sources import columnar, delimited, json_lines, read_piece
from clickrank.pipeline.sources.chunks import Chunk, Partitioned, Piece, Wanted
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import kind_of
from clickrank.pipeline.sources.text import Text, open_text

SMALL_BYTES, FEWEST_FILES = 512 << 10, 8
USUAL_PACK_BYTES, MOST_PACK_BYTES = 12 << 20, 24 << 20
BYTES_OF_OPENING = 8 << 10
"""Even in a pack, opening a file takes as long as this much text does."""
COMPRESSED_WORK = 4
"""A compressed byte takes about this many times as long as a plain one."""
REQUESTS_AT_ONCE = 16

Result = TypeVar("Result")


def text_bytes(file: RawFile) -> int:
    """About how much plain text would hold the same rows."""
    is_compressed = file.compression or file.uri.endswith(".parquet")
    return file.size * (COMPRESSED_WORK if is_compressed else 1)


def is_small(file: RawFile) -> bool:
    return text_bytes(file) <= SMALL_BYTES


def packs_of(files: Sequence[RawFile], alone: Collection[str] = ()) -> Iterator[list[RawFile]]:
    """Groups neighbouring small files of one folder. Any other file is a pack by itself.

    A pack ends at a file that is picked by the hash of its name. So a file that arrives or expires
    changes its own pack, and the others stay as they were. No file in `alone` is packed.
    """

    def place(file: RawFile) -> tuple[bool, str]:
        return is_small(file), storage.parent_of(file.uri)

    for (small, _), alike in groupby(files, place):
        run = list(alike)
        if not small or len(run) < FEWEST_FILES:
            yield from ([file] for file in run)
            continue
        first = size = 0
        for at, file in enumerate(run, 1):
            size += (own := text_bytes(file) + BYTES_OF_OPENING)
            draw = xxhash.xxh3_64_intdigest(storage.name_of(file.uri).encode()) / 2**64
            is_last = at == len(run) or file.uri in alone or run[at].uri in alone
            if is_last or size >= MOST_PACK_BYTES or draw < own / USUAL_PACK_BYTES:
                yield run[first:at]
                first, size = at, 0


def read_pack(files: Sequence[RawFile], written: FileFormat, wanted: Wanted) -> Chunk | None:
    """All the files' rows as one chunk.

    It gives None unless the files are written alike and are free of faults. The chunk cannot trace
    a row to its line, so the caller must read the files one by one to report a bad row.
    """
    needed, kinds = Partitioned.of(files[0], wanted), {kind_of(file, written) for file in files}
    if kinds == {"csv"}:
        # On None the caller halves the pack, which finds an odd file sooner than reading each one.
        found = delimited.read_together(
            _texts(files, written), written, needed.wanted, files[0].uri
        )
        return found and needed.filled(found)
    found = None
    if kinds == {"jsonl"}:
        found = json_lines.read_together(_texts(files, written), needed.wanted, files[0].uri)
    elif kinds == {"parquet"} and not any(file.in_table for file in files):
        contents = _for_each(lambda file: storage.read(file.uri).to_pybytes(), files)
        found = columnar.read_together(contents, needed.wanted, files[0].uri)
    return needed.filled(found) if found else _read_apart(files, written, wanted)


def _read_apart(files: Sequence[RawFile], written: FileFormat, wanted: Wanted) -> Chunk | None:
    by_file = _for_each(partial(_chunks, written=written, wanted=wanted), files)
    chunks = [chunk for own in by_file for chunk in own]
    first = chunks[0] if chunks else None
    if first is None or any(c.problems or _form(c) != _form(first) for c in chunks):
        return None
    first.absent = set.intersection(*(chunk.absent for chunk in chunks))
    first.file_rows = [sum(len(chunk.frame) for chunk in own) for own in by_file]
    first.frame = pl.concat([chunk.frame for chunk in chunks], rechunk=True)
    return first


def _form(chunk: Chunk) -> tuple[object, ...]:
    return chunk.frame.schema, chunk.hints, chunk.unfound


def _texts(files: Sequence[RawFile], written: FileFormat) -> list[Text]:
    def read(file: RawFile) -> Text:
        with storage.reporting("read", file.uri), open_text(file, written) as text:
            return text

    return _for_each(read, files)


def _chunks(file: RawFile, written: FileFormat, wanted: Wanted) -> list[Chunk]:
    return [c for c in read_piece(Piece(file, 0, file.size), written, wanted) if len(c.frame)]


def _for_each(read: Callable[[RawFile], Result], files: Sequence[RawFile]) -> list[Result]:
    """A store takes tens of milliseconds to answer, so it is asked for several files at once."""
    if not storage.is_remote(files[0].uri):
        return list(map(read, files))
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        return list(pool.map(read, files))
