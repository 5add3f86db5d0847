"""Rows from all over a log, without reading all of it."""

from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.data.raw import Chunk, RawFile, Wanted, read_piece
from clickrank.pipeline.data.raw.chunks import BadLine, cut
from clickrank.pipeline.errors import UserError

PIECE_BYTES = 256 << 10
MOST_PIECES = 64


def sample(files: list[RawFile], written: FileFormat, wanted: Wanted, rows: int) -> Iterator[Chunk]:
    """About `rows` well-formed rows, in the log's order."""
    size = max(PIECE_BYTES, sum(file.size for file in files) // 4096)
    pieces = [piece for file in _spread(files) for piece in cut(file, written, size)]
    chosen, first_problem, found = _spread(pieces), None, 0
    for left, piece in zip(range(len(chosen), 0, -1), chosen, strict=True):
        share = -(-(rows - found) // left)
        # A piece may begin inside a quoted cell; `run` finds the lines that are really bad.
        with suppress(BadLine), closing(read_piece(piece, written, wanted)) as chunks:
            for chunk in chunks:
                first_problem = first_problem or next(iter(chunk.problems.values()), None)
                whole = np.delete(np.arange(len(chunk.frame)), list(chunk.problems))
                if len(whole) and share > 0:
                    kept = whole[np.unique(np.linspace(0, len(whole) - 1, share).astype(int))]
                    chunk.frame = chunk.frame.select(pl.all().gather(kept))
                    share, found = share - len(kept), found + len(kept)
                    yield chunk
                if share <= 0:
                    break
    if not found:
        raise UserError(
            f"{files[0].uri} has no rows that can be read: {first_problem or 'it is empty'}."
        )


def _spread(items: list) -> list:
    places = np.linspace(0, len(items) - 1, min(len(items), MOST_PIECES)).astype(int)
    return [items[place] for place in places]
