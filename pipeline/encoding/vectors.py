"""Parses dense vectors, such as text embeddings."""

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.encoding import lists, numbers
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.sources import mixed

WRAPPING = r"[\w.]*\(|,\s*dtype=.*|[\[\]{})]"
"""Matches brackets, and what NumPy and torch print around an array or a number."""
GAPS = r"\s*[,;|]\s*|\s+"


def parse(cells: pl.Series, size: int, context: ParseContext) -> pa.ListArray:
    """Returns a list of `size` float32 values for each cell, or an empty one if it is missing.

    Text may be a printed list, or numbers with commas, bars, semicolons or spaces between them.
    """
    if (text := mixed.by_type(cells).get("text")) is not None:
        bare = context.without_missing(text).str.replace_all(WRAPPING, "")
        split = bare.str.replace_all(GAPS, " ").str.strip_chars().replace("", None).str.split(" ")
        lengths, items = lists.split(
            mixed.coalesce(split, mixed.without(cells, "text")), None, context
        )
    else:
        lengths, items = lists.split(cells, None, context)
    rows = np.repeat(np.arange(len(cells)), lengths)
    # An item is a number as a program wrote it, so the log's conventions for cells do not apply.
    written = context.written.model_copy(update={"decimal": ".", "missing": []})
    values = numbers.parse(items, own := context.scratch(written=written, signs=None))
    context.report_from(own, rows)
    wrong = (lengths != size) & (lengths > 0)
    for row in np.flatnonzero(wrong).tolist():
        reason = f"{cells.name}: the vector has {lengths[row]:,} numbers, but its size is {size:,}"
        context.problems.setdefault(row, reason)
    unusable = np.bincount(rows[~(np.abs(values) <= numbers.LARGEST)], minlength=len(cells))
    # pandas fills a missing vector with NaN throughout, but a single NaN is a fault.
    empty = np.bincount(rows[np.isnan(values)], minlength=len(cells)) == lengths
    context.report(cells, (unusable > 0) & ~empty, "has an item that is not a finite number")
    present = ~wrong & ~empty & (unusable == 0)
    offsets = np.concatenate([[0], np.cumsum(present * size)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values[present[rows]].astype(np.float32))


def as_matrix(column: pa.ChunkedArray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vectors that are present as [vector, size], and the mask of their rows."""
    whole = column.combine_chunks()
    return whole.flatten().to_numpy().reshape(-1, size), np.diff(whole.offsets.to_numpy()) > 0


def as_cells(vectors: pa.ListArray, name: str) -> pl.Series:
    """Parsed vectors as a column that `parse` reads again at little cost."""
    return mixed.as_lists(pl.Series(vectors.values), np.diff(vectors.offsets)).alias(name)
