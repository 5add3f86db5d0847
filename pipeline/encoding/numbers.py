"""Parses numeric features, labels and row weights."""

from collections.abc import Sequence
from functools import cache, reduce
from types import NoneType
from typing import Any

import numpy as np
import polars as pl

from clickrank.pipeline.encoding import ids
from clickrank.pipeline.encoding.context import ParseContext, stacked
from clickrank.pipeline.encoding.notation import PLAIN, Sign

LARGEST = float(np.finfo(np.float32).max)
LARGEST_LABEL = 1e15
NUMBER_TYPES = {int, float, bool, NoneType}
TRUTH = {
    **dict.fromkeys(["true", "yes", "t", "y"], "1"),
    **dict.fromkeys(["false", "no", "f", "n"], "0"),
}
GROUPED = r"^[-+]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?$"
"""A pattern for a number with grouped digits. Format it with the thousands and decimal marks."""
EITHER_WAY = r"^[-+]?[1-9]\d{{0,2}}[{0}]\d{{3}}$"
"""A pattern for a number such as `1,234`, whose one mark could be a decimal or a thousands mark."""


def parse_many(columns: Sequence[pl.Series], context: ParseContext) -> np.ndarray:
    """Parses several columns into a float32 array of shape (columns, rows).

    A missing value is NaN. All others are clipped to the finite range of float32.
    """
    values = None
    if all(column.dtype == pl.String for column in columns):
        values = _parse_by_cast(stacked(columns), [column.name for column in columns], context)
    if values is None:
        values = np.concatenate([parse(column, context) for column in columns])
    return _narrowed(values).reshape(len(columns), -1)


def parse_plain_values(values: list[Any], context: ParseContext) -> np.ndarray | None:
    """Gives what `parse_many` would for Python's own numbers and None, and else gives None."""
    if not set(map(type, values)) <= NUMBER_TYPES:
        return None
    try:
        return _narrowed(_without_missing(np.array(values, float), context))
    except OverflowError:
        return None


def _narrowed(values: np.ndarray) -> np.ndarray:
    return values.clip(-LARGEST, LARGEST).astype(np.float32)


def parse(cells: pl.Series, context: ParseContext) -> np.ndarray:
    """Returns a column as float64, with NaN for missing. A typed number is never parsed as text."""
    return reduce(np.fmax, [_parse(typed, context) for typed in context.scalars(cells, pl.Float64)])


def _parse(cells: pl.Series, context: ParseContext) -> np.ndarray:
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        values = cells.cast(pl.Float64).to_numpy()
        # Format 1 looked for `data.missing` among the numbers of JSON, but not those of Parquet.
        keep_all = context.format_1_rules and not context.hints.records
        return values if keep_all else _without_missing(values, context)
    cells = cells.cast(pl.String)
    plain = _parse_by_cast(cells, [cells.name], context)
    if plain is not None:
        return plain
    text = context.without_missing(cells).str.to_lowercase().replace(TRUTH)
    text = text.str.replace("\u2212", "-", literal=True)
    spaced = _has(text, GROUPED.format(r"\s'\u2019", ".,"))
    text = text.str.replace_all(r"[\s'\u2019]", "").zip_with(spaced, text)
    numbers = _with_decimal_point(text, context).cast(pl.Float64, strict=False)
    context.report(cells, numbers.is_null() & text.is_not_null(), "is not a number")
    values = numbers.to_numpy()
    return values if context.format_1_rules else _without_missing(values, context)


def _without_missing(values: np.ndarray, context: ParseContext) -> np.ndarray:
    """Sets the numbers listed in `data.missing`, such as -1, to NaN, however they were written."""
    if not context.written.missing:
        return values
    return np.where(np.isin(values, _numbers_among(*context.written.missing)), np.nan, values)


@cache
def _numbers_among(*texts: str) -> np.ndarray:
    return pl.Series(texts).cast(pl.Float64, strict=False).drop_nulls().to_numpy()


def _parse_by_cast(text: pl.Series, names: list[str], context: ParseContext) -> np.ndarray | None:
    """Parses text with a single cast, which is the fast path.

    Returns None unless every cell is empty or a plain number with no ambiguous mark.
    """
    if not _points_are_decimal(names, context) and text.str.contains(".", literal=True).any():
        return None
    if context.written.missing and text.is_in(context.written.missing).any():
        return None
    numbers = text.cast(pl.Float64, strict=False)
    if numbers.null_count() > text.null_count() + (text == "").sum():
        return None
    if context.signs is not None and context.written.decimal == "auto":
        _collect_points(text, names, context.signs)
    values = numbers.fill_null(np.nan).to_numpy()
    return values if context.format_1_rules else _without_missing(values, context)


def _collect_points(text: pl.Series, names: list[str], signs: dict[str, set[Sign]]) -> None:
    """Adds each column's evidence of its notation, where no cell has a mark but one point."""
    unsure = _has(text, EITHER_WAY.format("."))
    seen: dict[Sign, pl.Series] = {"decimal .": _has(text, "[.]") & ~unsure, "thousands .": unsure}
    by_column = {s: cells.to_numpy().reshape(len(names), -1) for s, cells in seen.items()}
    for place, name in enumerate(names):
        signs.setdefault(name, set()).update(s for s in by_column if by_column[s][place].any())


def _points_are_decimal(names: list[str], context: ParseContext) -> bool:
    if context.written.decimal != "auto":
        return context.written.decimal == "."
    if context.notations is None:
        return not context.hints.semicolons
    return all(context.notations.get(name, PLAIN).decimal == "." for name in names)


def _has(text: pl.Series, pattern: str) -> pl.Series:
    return text.str.contains(pattern).fill_null(False)


def _with_decimal_point(text: pl.Series, context: ParseContext) -> pl.Series:
    """Rewrites numbers with a decimal point and no thousands marks, and reports ambiguous ones.

    A cell whose marks make no sense is left in a form that the float parser will refuse.
    """
    grouped = {".": _has(text, GROUPED.format(".", ",")), ",": _has(text, GROUPED.format(",", "."))}

    def read_with(mark: str, other: str) -> pl.Series:
        ungrouped = text.str.replace_all(other, "", literal=True)
        unparsable = text.str.replace_all(other, "?", literal=True)
        return ungrouped.zip_with(grouped[other], unparsable).str.replace(mark, ".", literal=True)

    if (mark := context.written.decimal) != "auto":
        return read_with(mark, "." if mark == "," else ",")
    unsure = {mark: _has(text, EITHER_WAY.format(mark)) for mark in ".,"}
    decimal = {
        mark: (_has(text, f"[{mark}]") & ~grouped[mark]) | (grouped[other] & ~unsure[other])
        for mark, other in (".,", ",.")
    }

    def signs() -> set[Sign]:
        seen: dict[Sign, pl.Series] = {"decimal .": decimal["."], "decimal ,": decimal[","]}
        seen |= {"thousands .": grouped["."], "thousands ,": grouped[","]}
        return {sign for sign, cells in seen.items() if cells.any()}

    notation = context.notation(text.name, signs)
    for doubtful in {".", ","} - {notation.decimal, notation.thousands}:
        reason = "can be read two ways; set data.decimal to '.' or ','"
        context.report_ambiguous(text, unsure[doubtful], reason)
    commas = decimal[","] | ((unsure["."] | unsure[","]) & (notation.decimal == ","))
    return read_with(",", ".").zip_with(commas, read_with(".", ","))


def parse_labels(cells: pl.Series, context: ParseContext, optional: bool = False) -> np.ndarray:
    """Returns each label as 1, 0 or -1. The caller must check that a file has not both 0 and -1.

    An `optional` label may be missing, so it is given as float32, with NaN for that.
    """
    values = parse(cells, trial := context.literal().scratch())
    valid = (values == 1) | (values == 0) | (values == -1) | (np.isnan(values) & optional)
    valid[list(trial.problems)] = False
    reason = "is not a binary label: use 0/1, -1/1, true/false or yes/no, or data.label_values"
    context.report(cells, ~valid, f"{reason}. data.labels and data.derive take other kinds")
    return np.where(valid, values, 1).astype(np.float32 if optional else np.int8)


def match_labels(
    cells: pl.Series, values: tuple[str, str], context: ParseContext, optional: bool = False
) -> np.ndarray:
    """Returns 0 for the first of `values` and 1 for the second, comparing cells as ids."""
    context = context.literal()
    text = ids.canonical(ids.as_text(cells, context), context)
    unclicked, clicked = (text == value for value in ids.canonical(pl.Series(values), context))
    neither = (~(unclicked | clicked)).to_numpy()
    missing = neither & (text == "").to_numpy() & optional
    context.report(cells, neither & ~missing, "is neither of data.label_values")
    labels = clicked.to_numpy().astype(np.int8)
    return np.where(missing, np.float32(np.nan), labels) if optional else labels


def parse_amounts(cells: pl.Series, context: ParseContext, optional: bool) -> np.ndarray:
    """Parses a label that is a number, with NaN for missing."""
    values = parse(cells, context.literal())
    valid = (np.abs(values) < LARGEST_LABEL) | (np.isnan(values) & optional)
    context.report(cells, ~valid, f"is not a number below {LARGEST_LABEL:g}, as this label must be")
    return np.where(valid, values, 0).astype(np.float32)


def parse_counts(
    cells: pl.Series, out_of: pl.Series, context: ParseContext, optional: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Parses an aggregated label, and the impressions that it is out of."""
    counts, impressions = (parse_amounts(column, context, optional) for column in (cells, out_of))
    whole = (impressions >= 0) & (impressions == np.round(impressions))
    context.report(out_of, ~whole & ~np.isnan(counts), "is not a number of impressions")
    context.report(cells, (counts < 0) | (counts > impressions), f"is not from 0 to {out_of.name}")
    return counts, np.where(whole, impressions, 0)


def parse_weights(cells: pl.Series, context: ParseContext) -> np.ndarray:
    values = parse(cells, context.literal())
    valid = (values >= 0) & (values < LARGEST)
    context.report(cells, ~valid, "is not a weight: use a finite number, zero or more")
    return np.where(valid, values, 0).astype(np.float32)


def parse_chances(cells: pl.Series, context: ParseContext) -> np.ndarray:
    """Parses a counter's `expected`. One wild value would spoil the rates of all keys for days."""
    values = parse(cells, context.literal())
    valid = (values >= 0) & (values <= 1)
    context.report(cells, ~valid, "is not from 0 to 1, as a counter's `expected` must be")
    return np.where(valid, values, 0).astype(np.float32)
