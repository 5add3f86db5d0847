"""Numbers, labels and weights."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from clickrank.pipeline.data.cells.common import Context, stacked

LARGEST = float(np.finfo(np.float32).max)
TRUTH = {
    **dict.fromkeys(["true", "yes", "t", "y"], "1"),
    **dict.fromkeys(["false", "no", "f", "n"], "0"),
}
GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?$"
EITHER_WAY = r"^[-+]?[1-9]\d{{0,2}}[{0}]\d{{3}}$"


def parse_many(columns: Sequence[pl.Series], context: Context) -> np.ndarray:
    """A row of float32 for each column. Missing is NaN; all else is finite."""
    values = None
    if all(column.dtype == pl.String for column in columns):
        values = _parse_plain(stacked(columns), context)
    if values is None:
        values = np.concatenate([parse(column, context) for column in columns])
    return np.clip(values, -LARGEST, LARGEST).astype(np.float32).reshape(len(columns), -1)


def parse(cells: pl.Series, context: Context) -> np.ndarray:
    cells = context.scalars(cells)
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return cells.cast(pl.Float64).to_numpy()
    cells = cells.cast(pl.String)
    values = _parse_plain(cells, context)
    if values is not None:
        return values
    text = context.without_missing(cells).str.to_lowercase().replace(TRUTH)
    text = text.str.replace("\u2212", "-", literal=True)
    spaced = text.str.contains(GROUPED.format(r"\s'\u2019", ".,")).fill_null(False)
    text = text.str.replace_all(r"[\s'\u2019]", "").zip_with(spaced, text)
    numbers = _with_decimal_point(text, context).cast(pl.Float64, strict=False)
    context.report(cells, numbers.is_null() & text.is_not_null(), "is not a number")
    return numbers.to_numpy()


def _parse_plain(text: pl.Series, context: Context) -> np.ndarray | None:
    """None unless every cell is empty or a number that reads one way only."""
    marks_differ = context.hints.semicolons or context.written.decimal == ","
    if marks_differ and text.str.contains(".", literal=True).any():
        return None
    if context.written.missing and text.is_in(context.written.missing).any():
        return None
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count() + (text == "").sum():
        return None
    return numbers.fill_null(np.nan).to_numpy()


def _with_decimal_point(text: pl.Series, context: Context) -> pl.Series:
    def has(pattern: str) -> pl.Series:
        return text.str.contains(pattern).fill_null(False)

    mark = context.written.decimal
    if mark == "auto":
        # 1,234 and 1.234 read two ways, so the column's other cells must show which is meant.
        unsure = {mark: has(EITHER_WAY.format(mark)) for mark in ".,"}
        grouping = {".": has(GROUPED.format(".", ",")), ",": has(GROUPED.format(",", "."))}
        shown = {
            mark: ((has(f"[{mark}]") & ~grouping[mark]) | (grouping[other] & ~unsure[other])).any()
            for mark, other in (".,", ",.")
        }
        mark = "," if shown[","] or (context.hints.semicolons and not shown["."]) else "."
        reason = "can be read two ways; set data.decimal to '.' or ','"
        if shown["."] and shown[","]:
            context.report(text, has("[.,]"), "is in a column with both decimal marks")
        elif not shown["."] and not shown[","]:
            context.report(text, unsure["." if context.hints.semicolons else ","], reason)
    other = "." if mark == "," else ","
    text = text.str.replace_all(other, "", literal=True).zip_with(
        has(GROUPED.format(other, mark)), text.str.replace_all(other, "?", literal=True)
    )
    return text.str.replace(mark, ".", literal=True)


def parse_labels(cells: pl.Series, context: Context) -> np.ndarray:
    """1, 0 or -1. Whether a file mixes 0 and -1 is for the caller to see."""
    values = parse(cells, Context(context.written, context.hints))
    binary = (values == 1) | (values == 0) | (values == -1)
    context.report(cells, ~binary, "is not a binary label: use 0/1, -1/1, true/false or yes/no")
    return np.where(binary, values, 1).astype(np.int8)


def parse_weights(cells: pl.Series, context: Context) -> np.ndarray:
    values = parse(cells, context)
    sound = (values >= 0) & (values < LARGEST)
    context.report(cells, ~sound, "is not a weight: use a finite number, zero or more")
    return np.where(sound, values, 0).astype(np.float32)
