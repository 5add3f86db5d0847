"""Reads the cells of raw columns, each with the parser that its kind calls for."""

from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.encoding import ids, lists, numbers, shared, times, vectors
from clickrank.pipeline.encoding.columns import Column, numbered, weights_name
from clickrank.pipeline.encoding.context import ParseContext

Synonyms = dict[str, dict[str, str]]
"""By prepared column: spellings to read as others."""


def parse_columns(
    columns: list[Column], frame: pl.DataFrame, context: ParseContext, synonyms: Synonyms
) -> dict[str, pa.Array]:
    """Parses the single values of each block together, and each list or vector by itself."""
    if context.blocks is None:
        return _parse_cells(columns, synonyms, frame, context)
    cells, arrays = frame.to_dict(), dict[str, pa.Array]()
    groups: dict[Column | int | None, list[Column]] = {}
    for column in columns:
        alone = column.kind in ("ids", "vector") or column.out_of
        key = column if alone else shared.block_of(cells[column.source], context)
        groups.setdefault(key, []).append(column)
    for key, group in groups.items():
        read = [cells[name] for name in {name for c in group for name in c.sources}]
        parse = partial(_parse_cells, group, synonyms)
        arrays |= parse(frame, context) if key is None else shared.encoded(read, context, parse)
    return arrays


def _parse_cells(
    columns: list[Column], synonyms: Synonyms, frame: pl.DataFrame, context: ParseContext
) -> dict[str, pa.Array]:
    arrays: dict[str, pa.Array] = {}
    for kind, parse in (("id", ids.hash_ids), ("number", numbers.parse_many)):
        if alike := [column for column in columns if column.kind == kind]:
            parsed = parse([frame[column.source] for column in alike], context)
            arrays.update(zip((c.name for c in alike), map(pa.array, parsed), strict=True))
    for column in columns:
        if column.kind == "ids":
            arrays.update(_parse_list(column, frame, context))
        elif column.out_of:
            cells = frame[column.source], frame[column.out_of]
            names = column.name, numbered("out_of", column.place)
            counts = numbers.parse_counts(*cells, context, column.optional)
            arrays.update(zip(names, map(pa.array, counts), strict=True))
        elif column.kind not in ("id", "number"):
            arrays[column.name] = pa.array(_parse_column(column, frame[column.source], context))
    for name in synonyms.keys() & arrays.keys():
        arrays[name] = _respelt(arrays[name], synonyms[name])
    return arrays


def _parse_column(column: Column, cells: pl.Series, context: ParseContext) -> np.ndarray | pa.Array:
    if column.kind == "label" and column.values:
        return numbers.match_labels(cells, column.values, context, column.optional)
    if column.kind == "label":
        return numbers.parse_labels(cells, context, column.optional)
    if column.kind == "amount":
        return numbers.parse_amounts(cells, context, column.optional)
    if column.kind == "position":  # logs write -1 for unknown, which must not pass for the first
        (positions,) = numbers.parse_many([cells], context)
        return np.where(positions < 0, np.nan, positions)
    if column.kind == "chance":
        return numbers.parse_chances(cells, context)
    if column.kind == "weight":
        return numbers.parse_weights(cells, context)
    if column.kind == "text":
        return ids.canonical(ids.as_text(cells, context), context).to_arrow().cast(pa.string())
    if column.kind == "time":
        return times.parse_row_times(cells, context, column.optional)
    if column.kind == "date":
        return times.parse(cells, context, calendar=True)
    if column.size:
        return vectors.parse(cells, column.size, context)
    raise NotImplementedError(f"No parser for a column of kind {column.kind}")


def _parse_list(column: Column, frame: pl.DataFrame, context: ParseContext) -> dict[str, pa.Array]:
    cells = frame[column.source]
    lengths, items = lists.split(cells, column.separator, context)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    item_context = context.scratch()
    text = ids.as_text(items, item_context)
    weights = None
    if column.weight_separator:
        text, weights = lists.split_weights(text, column.weight_separator)
    elif column.weights is not None:
        weights = _aligned(frame[column.weights], column, lengths, rows, context)
    hashes = ids.hash_text(text, context)
    flat = {column.name: hashes}
    if weights is not None:
        values = numbers.parse(weights, item_context)
        item_context.report(weights, np.abs(values) > numbers.LARGEST, "is not a finite weight")
        finite = np.nan_to_num(values, nan=1).clip(-numbers.LARGEST, numbers.LARGEST)
        flat[weights_name(column)] = finite.astype(np.float32)
    context.report_from(item_context, rows)
    present = hashes != ids.MISSING
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(np.bincount(rows[present], minlength=len(lengths)), out=offsets[1:])
    return {
        name: pa.ListArray.from_arrays(offsets, values[present]) for name, values in flat.items()
    }


def _aligned(
    cells: pl.Series, column: Column, lengths: np.ndarray, rows: np.ndarray, context: ParseContext
) -> pl.Series:
    """A weight for each id. A row with no weights has nulls, which count as 1."""
    given, items = lists.split(cells, column.separator, context)
    unequal = (given != lengths) & (given > 0) & (lengths > 0)
    context.report(cells, unequal, f"has not one weight for each id of {column.source}")
    shift = (np.cumsum(given) - given) - (np.cumsum(lengths) - lengths)
    places = pl.Series(np.arange(len(rows)) + shift[rows])
    return items.gather(places.set(pl.Series((given != lengths)[rows]), None))


def _respelt(hashes: pa.Array, synonyms: dict[str, str]) -> pa.Array:
    if pa.types.is_list(hashes.type):
        return pa.ListArray.from_arrays(hashes.offsets, _respelt(hashes.values, synonyms))
    return pa.array(ids.respelt(hashes.to_numpy(), synonyms))
