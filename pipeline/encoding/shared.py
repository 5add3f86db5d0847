"""Lets many rows share a cell, so that it is read once and never copied for each of them.

At scoring, the candidates of a request share its context, the rows of one key share a side table's
cells, and the rows that are exploded from one share the rest of it. A *shared* column holds only
each row's place in a *block*, a small frame of cells that `ParseContext.blocks` keeps. Such a
column can be sliced and filtered like any other. Whatever reads cells does so through `computed` or
`encoded`, which hand the ordinary parsers each distinct cell once. Where `blocks` is None, as for a
log, nothing is shared, and those two simply call the parser.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import mixed

PREFIX = "shared:"
"""A shared column is a struct of one field, which is named by this and the number of its block."""
PIECE_BYTES = 2 << 20
"""Cells are parsed this many bytes at a time, since parsing a list takes many times its size."""
MOST_READ_A_ROW, MOST_MADE_A_ROW, FEWEST_ROWS = 400_000, 10_000, 10_000
"""What reads both a shared cell and a row's own cannot be done once. It may read and make this many
bytes for each row, where a smaller request counts as `FEWEST_ROWS`."""
COMBINED = (
    "A value that many rows share is too large to be combined with each row's own. "
    "Send fewer candidates, or a shorter context."
)

Result = TypeVar("Result")


class TooLarge(UserError):
    """A request that is well formed, but would take more work or memory than one is given."""


def share(block: pl.DataFrame, places: np.ndarray, context: ParseContext) -> list[pl.Series]:
    """The columns of `block[places]`, which are shared if the context allows it."""
    if not block.width:
        return []
    if context.blocks is None:
        return block[places].get_columns()
    context.blocks.append(block)
    marked = pl.DataFrame({f"{PREFIX}{len(context.blocks) - 1}": places.astype(np.int32)})
    column = marked.to_struct()
    return [column.alias(name) for name in block.columns]


def block_of(cells: pl.Series, context: ParseContext) -> int | None:
    """The number of a shared column's block, or None for an ordinary column."""
    if context.blocks and isinstance(dtype := cells.dtype, pl.Struct) and dtype.fields:
        number = dtype.fields[0].name.removeprefix(PREFIX)
        return int(number) if number.isdigit() and number != dtype.fields[0].name else None
    return None


def _opened(columns: Sequence[pl.Series], context: ParseContext) -> tuple[pl.DataFrame, np.ndarray]:
    """The cells behind some columns of one block, or of none, and each row's place among them."""
    if (number := block_of(columns[0], context)) is None:
        return pl.DataFrame(columns), np.arange(len(columns[0]))
    block, places = (context.blocks or [])[number], columns[0].struct.unnest().to_series()
    # A block of one column is found whatever its rows call it, so such a column may be renamed.
    cells = pl.DataFrame(
        [block[c.name] if block.width > 1 else block.to_series().alias(c.name) for c in columns]
    )
    if places.null_count():
        cells, places = pl.concat([cells, cells.clear(1)]), places.fill_null(len(cells))
    return cells, places.to_numpy()


def is_null(cells: pl.Series, context: ParseContext) -> np.ndarray:
    if block_of(cells, context) is None:
        return mixed.is_null(cells)
    block, places = _opened([cells], context)
    return mixed.is_null(block.to_series())[places]


def coalesce(first: pl.Series | None, second: pl.Series, context: ParseContext) -> pl.Series:
    """Does what `mixed.coalesce` does, for columns of which either may be shared."""
    if first is None or (block_of(first, context), block_of(second, context)) == (None, None):
        return mixed.coalesce(first, second)
    if (absent := is_null(first, context)).all():
        return second
    if not absent.any():
        return first
    (own, places), (other, others) = _opened([first], context), _opened([second], context)
    block = mixed.concat([own.to_series(), other.to_series()]).to_frame()
    return share(block, np.where(absent, len(own) + others, places), context)[0]


def computed(
    columns: Sequence[pl.Series],
    context: ParseContext,
    compute: Callable[[pl.DataFrame, ParseContext], pl.Series],
) -> pl.Series:
    """Makes a column from some others. `compute` must look at nothing but each row's own cells."""
    pieces, places = _in_pieces(columns, context, compute, pl.Series.estimated_size)
    values = mixed.concat(pieces) if len(pieces) > 1 else pieces[0]
    return values if places is None else share(values.to_frame(), places, context)[0]


def parsed(
    columns: Sequence[pl.Series],
    context: ParseContext,
    parse: Callable[[pl.DataFrame, ParseContext], np.ndarray],
) -> np.ndarray:
    """Like `computed`, for a parser that gives a number for each row."""
    pieces, places = _in_pieces(columns, context, parse, lambda numbers: numbers.nbytes)
    return np.concatenate(pieces)[slice(None) if places is None else places]


def encoded(
    columns: Sequence[pl.Series],
    context: ParseContext,
    parse: Callable[[pl.DataFrame, ParseContext], dict[str, pa.Array]],
) -> dict[str, pa.Array]:
    """Like `computed`, for prepared columns. Those that rows share are Arrow dictionaries."""
    pieces, places = _in_pieces(
        columns, context, parse, lambda arrays: sum(array.nbytes for array in arrays.values())
    )
    arrays = pieces[0]
    if len(pieces) > 1:
        arrays = {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in arrays}
    if places is None:
        return arrays
    indices = pa.array(places, pa.int32())
    return {
        name: array.take(indices)  # a number is no larger than its place would be
        if pa.types.is_floating(array.type)
        else pa.DictionaryArray.from_arrays(indices, array, safe=False)
        for name, array in arrays.items()
    }


def entries(column: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray | None]:
    """A prepared column's entries and, if rows share them, the place of each row's."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if not isinstance(column, pa.DictionaryArray):
        return column, None
    values, places = column.dictionary, column.indices.to_numpy(zero_copy_only=False)
    if len(values) > len(places):  # as in a slice, most of them are no row's
        used, places = np.unique(places, return_inverse=True)
        values = values.take(used)
    return values, places


def distinct_rows(keys: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each distinct combination of keys, and each row's place among those."""
    varying = [key for key in keys if (key != key[0]).any()]
    firsts, places = np.zeros(1, np.int64), np.zeros(len(keys[0]), np.int64)
    for key in varying:
        if len(firsts) > 1:
            key = places * len(key) + np.unique(key, return_inverse=True)[1]
        _, firsts, places = np.unique(key, return_index=True, return_inverse=True)
    return firsts, places


def runs(sizes: np.ndarray, most: int) -> Iterator[slice]:
    """Cuts items into runs whose sizes add up to about `most`, or to one item's if that is more."""
    ends = np.cumsum(sizes)
    if not len(ends) or ends[-1] <= most:
        return iter([slice(0, len(ends))])
    cuts = np.unique(np.searchsorted(ends, np.arange(most, ends[-1], most), "right"))
    bounds = [0, *cuts[cuts > 0].tolist(), len(ends)]
    return (slice(first, stop) for first, stop in pairwise(bounds))


def _in_pieces(
    columns: Sequence[pl.Series],
    context: ParseContext,
    function: Callable[[pl.DataFrame, ParseContext], Result],
    size_of: Callable[[Result], float],
) -> tuple[list[Result], np.ndarray | None]:
    """Calls `function` with the distinct rows, some at a time, and gives each row's place in those.

    A bad cell is reported at the first row that has it.
    """
    if context.blocks is None or not len(columns[0]):
        return [function(pl.DataFrame(columns), context)], None
    by_block: dict[int | None, list[pl.Series]] = {}
    for cells in columns:
        by_block.setdefault(block_of(cells, context), []).append(cells)
    groups = [_opened(alike, context) for alike in by_block.values()]
    rows, places = np.arange(count := len(columns[0])), None
    if by_block.keys() != {None}:
        # Rows that send nothing of their own are alike in the ordinary columns too.
        keys = [
            at if number is not None else np.where(np.all(list(map(mixed.is_null, own)), 0), -1, at)
            for (number, own), (_, at) in zip(by_block.items(), groups, strict=True)
        ]
        firsts, found = distinct_rows(keys)
        rows, places = (firsts, found) if len(firsts) < count else (rows, None)
    copies = len(rows) if len(groups) > 1 else 1
    pieces, allowed = [slice(0, len(rows))], max(count, FEWEST_ROWS)
    if sum(cells.estimated_size() for cells, _ in groups) * copies > PIECE_BYTES:
        sizes = np.sum([sum(map(_sizes, cells))[at[rows]] for cells, at in groups], axis=0)  # type: ignore[index]
        if copies > 1 and sizes.sum() > allowed * MOST_READ_A_ROW:
            raise TooLarge(COMBINED)
        pieces = list(runs(sizes, PIECE_BYTES))
    results, made = [], 0.0
    for piece in pieces:
        own = context.scratch()
        results.append(function(_gathered(groups, rows[piece]), own))
        context.report_from(own, rows[piece])
        if copies > 1 and (made := made + size_of(results[-1])) > allowed * MOST_MADE_A_ROW:
            raise TooLarge(COMBINED)
    return results, places


def _gathered(groups: list[tuple[pl.DataFrame, np.ndarray]], rows: np.ndarray) -> pl.DataFrame:
    if len(groups) == 1:
        cells, at = groups[0][0], groups[0][1][rows]
        return cells if np.array_equal(at, np.arange(len(cells))) else cells[at]
    frame = pl.DataFrame(height=len(rows))
    for cells, places in groups:
        at = places[rows]
        if (at == at[0]).all():  # Polars then reads a list in place, which is ten times quicker
            frame = frame.with_columns(pl.lit(one).first() for one in cells[at[:1]])
        else:
            frame = frame.with_columns(cells[at].get_columns())
    return frame


def _sizes(cells: pl.Series) -> np.ndarray:
    """About how many bytes each cell takes."""
    sizes = np.full(len(cells), 8, np.int64)
    for kind, typed in mixed.by_type(cells).items():
        if typed.dtype == pl.String:
            sizes += typed.str.len_bytes().fill_null(0).to_numpy()
        elif kind == "list":
            ends = np.cumsum(typed.list.len().fill_null(0).to_numpy(), dtype=np.int64)
            items = _sizes(typed.explode(empty_as_null=False, keep_nulls=False))
            sizes += np.diff(np.append(0, np.cumsum(items, out=items))[ends], prepend=0)
    return sizes
