"""Ids and lists of ids to their hashes."""

import json
from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl
import polars_hash
import xxhash

from clickrank.pipeline.config.features import MAX_LIST_LENGTH
from clickrank.pipeline.data.cells.common import MISSING_IDS, Context, stacked

MISSING = int(np.uint64(xxhash.xxh3_64_intdigest(b"")).view(np.int64))
LOOKS_LIKE_ARRAY = r"""(?s)^\s*\[\s*(["'\d\-\]]|null|true|false)(.*\])?\s*$"""


def as_text(cells: pl.Series, context: Context) -> pl.Series:
    cells = context.scalars(cells)
    if cells.dtype.is_float():
        exact = 2.0 ** (53 if cells.dtype == pl.Float64 else 24)
        cells = cells.fill_nan(None)
        reason = "is a float too large to hold an id exactly; store ids as integers or text"
        context.report(cells, cells.abs() >= exact, reason)
        whole = cells.cast(pl.Int64, strict=False)
        is_whole = (whole == cells).fill_null(False)
        return whole.cast(pl.String).zip_with(is_whole, cells.cast(pl.String))
    return cells.cast(pl.String)


def tidied(text: pl.Series) -> pl.Series:
    """The rare mending is skipped where no cell needs it."""
    if (text.str.starts_with(" ") | text.str.ends_with(" ")).any():
        text = text.str.strip_chars(" ")
    if text.str.ends_with(".0").any():  # pandas writes integers so once one is missing
        text = text.str.replace(r"^(-?[0-9]+)\.0$", "$1")
    return text


def canonical(text: pl.Series, context: Context) -> pl.Series:
    """The text that is hashed."""
    text = tidied(text).fill_null("")
    return text.set(text.is_in(MISSING_IDS + context.written.missing), "")


@cache
def _hash() -> pl.Expr:
    return polars_hash.col("id").nchash.xxh3_64().fill_null(pl.lit(MISSING % 2**64, pl.UInt64))


def hash_text(text: pl.Series, context: Context, tidy: bool = False) -> np.ndarray:
    """As of `canonical(text)`, but missing ids are quicker to find by their hashes."""
    hashes = (text if tidy else tidied(text)).to_frame("id").select(_hash())
    values = hashes.to_series().to_numpy().view(np.int64)
    spellings = MISSING_IDS + context.written.missing
    known = pl.Series([xxhash.xxh3_64_intdigest(s.encode()) for s in spellings], dtype=pl.UInt64)
    missing = hashes.to_series().is_in(known.implode())
    return np.where(missing.to_numpy(), MISSING, values) if missing.any() else values


def hash_ids(columns: Sequence[pl.Series], context: Context) -> np.ndarray:
    """A row of hashes for each column."""
    text = stacked([as_text(column, context) for column in columns])
    tidy = all(column.name in context.hints.tidy for column in columns)
    return hash_text(text, context, tidy).reshape(len(columns), -1)


def split(
    cells: pl.Series, separator: str | None, context: Context
) -> tuple[np.ndarray, pl.Series]:
    """The length of each cell's list, and all their items."""
    if isinstance(cells.dtype, pl.Array):
        cells = cells.arr.to_list()
    if not isinstance(cells.dtype, pl.List):
        cells = _split_text(as_text(cells, context), separator, context)
    lengths = cells.list.len().fill_null(0).to_numpy().astype(np.int64)
    if lengths.max(initial=0) > MAX_LIST_LENGTH:
        for row in np.flatnonzero(lengths > MAX_LIST_LENGTH).tolist():
            reason = f"{cells.name}: a list of {lengths[row]:,} passes the limit"
            context.problems.setdefault(row, f"{reason} of {MAX_LIST_LENGTH:,}")
    return lengths, cells.explode(empty_as_null=False, keep_nulls=False)


def split_weights(text: pl.Series, separator: str) -> tuple[pl.Series, pl.Series]:
    """`id:weight` at its last separator. An id with none has a null weight."""
    parts = text.str.reverse().str.splitn(separator[::-1], 2).struct.unnest()
    last, rest = (part.str.reverse().alias(text.name) for part in parts)
    return rest.fill_null(last), last.set(rest.is_null(), None)


def _split_text(text: pl.Series, separator: str | None, context: Context) -> pl.Series:
    text = text.replace("", None)
    if separator:
        plain = text.str.split(separator)
    else:
        plain = text.to_frame().select(pl.concat_list(pl.first()).list.drop_nulls()).to_series()
    is_array = text.str.contains(LOOKS_LIKE_ARRAY).fill_null(False)
    if not is_array.any():
        return plain
    arrays = text.set(~is_array, None)
    try:
        decoded = arrays.str.json_decode(pl.List(pl.String))
    except pl.exceptions.PolarsError:
        decoded = pl.Series([_decode(cell) for cell in arrays], dtype=pl.List(pl.String))
        context.report(text, is_array & decoded.is_null(), "is not a JSON array of ids")
    return decoded.alias(text.name).zip_with(is_array, plain)


def _decode(cell: str | None) -> list[str | None] | None:
    if cell is None:
        return None
    try:
        # pandas writes a list of text with single quotes.
        items = json.loads(cell if '"' in cell else cell.replace("'", '"'), parse_int=str)
    except (ValueError, RecursionError):
        return None
    return [None if item is None else str(item) for item in items]
