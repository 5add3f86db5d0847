"""Parses times into microseconds since 1970, in UTC. A time with no zone is taken to be in UTC."""

import time

import numpy as np
import polars as pl

from clickrank.pipeline.encoding.context import ParseContext, coalesced
from clickrank.pipeline.encoding.ids import tidied
from clickrank.pipeline.encoding.notation import Sign
from clickrank.pipeline.errors import UserError

MISSING = np.iinfo(np.int64).min
EARLIEST_EPOCH_DATE = 10**8 * 10**6
"""A time in 1973. A number that would give an earlier time is taken for a counter or for a
spreadsheet's serial date, and not for an epoch time.
"""
COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""The patterns of dates written as digits alone, such as 20240325, by their number of digits."""
ISO = [f"%Y-%m-%d{gap}%H:%M:%S%.f{zone}" for gap in " T" for zone in ("", "%#z")]
DATES = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%y", "%d.%m.%Y", "%Y%m%d"]
DATES += ["%d %B %Y", "%B %d %Y", "%d-%b-%y", "%d-%b-%Y", "%d/%b/%Y"]
DAY_FIRST = ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%y", "%d-%m-%Y"]
MONTH_FIRST = [
    pattern.replace("%d", "*").replace("%m", "%d").replace("*", "%m") for pattern in DAY_FIRST
]
PARTS = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>.+?)"
    r"(?:(?:,? +|[T:])(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:Z|UTC|GMT)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)


def parse(cells: pl.Series, context: ParseContext, calendar: bool) -> np.ndarray:
    """Returns each cell's time in microseconds, or MISSING.

    With `calendar`, for features such as the hour, a cell must be a real date or be missing.
    Without it, for `data.time`, the value only has to order the rows, so a counter will do, but it
    may not be missing.
    """
    times = coalesced([_parse(typed, context, calendar) for typed in context.scalars(cells)])
    if not calendar:
        context.report(cells, times.is_null(), "is not a time")
    return times.fill_null(MISSING).to_numpy()


def parse_row_times(cells: pl.Series, context: ParseContext, optional: bool) -> np.ndarray:
    """Parses `data.time`. If it is `optional`, as at scoring, a missing one is the present."""
    if not optional:
        return parse(cells, context, calendar=False)
    times = coalesced([_parse(typed, context, False) for typed in context.scalars(cells)])
    return times.fill_null(now()).to_numpy()


def shown(moment: int) -> str:
    """A time as a message gives it, in UTC and to the second."""
    return str(np.datetime64(int(moment), "us").astype("M8[s]"))


def now() -> int:
    return time.time_ns() // 1000


def _parse(cells: pl.Series, context: ParseContext, calendar: bool) -> pl.Series:
    if cells.dtype in (pl.Datetime, pl.Date):
        return cells.dt.epoch("us")
    if not calendar and (epochs := _plain_epochs(cells, context)) is not None:
        return epochs
    # A typed number is read by its digits, since 20240325 is a date. This is safe because the
    # column's decimal mark is not applied to times.
    cells = cells.cast(pl.Float64) if cells.dtype.is_float() else cells
    text = context.without_missing(tidied(cells.cast(pl.String)))
    times = _parse_text(text, context)
    if calendar and not context.written.time_format:
        counter = text.str.contains(r"^[\d.]+$") & (times < EARLIEST_EPOCH_DATE)
        times = times.set(counter.fill_null(False), None)
    reason = "is not a time; set data.time_format to its pattern, such as '%y%m%d%H'"
    context.report(cells, times.is_null() & text.is_not_null(), reason)
    return times


def _plain_epochs(cells: pl.Series, context: ParseContext) -> pl.Series | None:
    """Reads a column of integers that can only be epoch numbers, without making text of them."""
    written = context.written
    if cells.dtype != pl.Int64 or cells.has_nulls() or written.time_format or written.missing:
        return None
    size = np.abs((whole := cells.to_numpy()).astype(float))
    if any(_may_be_compact(size, digits).any() for digits in COMPACT):
        return None
    factor, divisor = _to_microseconds(size)
    return pl.Series(whole * factor // divisor)


def _to_microseconds(size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The factor and the divisor for epoch numbers.

    Their size tells whether they count seconds, milli-, micro- or nanoseconds.
    """
    factor = np.where(size < 1e11, 10**6, np.where(size < 1e14, 10**3, 1))
    return factor, np.where(size < 1e17, 1, 1000)


def _may_be_compact(size: np.ndarray, digits: int) -> np.ndarray:
    """Whether numbers have this many digits, and begin with a year from 1970 to 2099."""
    return (size >= 1.97 * 10 ** (digits - 1)) & (size < 2.1 * 10 ** (digits - 1))


def by_pattern(text: pl.Series, pattern: str) -> pl.Series:
    """Parses text by a strftime pattern into microseconds, with null where it does not fit."""
    if "%H" in pattern and "%M" not in pattern:  # Polars takes no hour without a minute
        text, pattern = text + " 00", pattern + " %M"
    try:
        times = text.str.to_datetime(pattern, strict=False, time_unit="us")
    except pl.exceptions.PolarsError as error:
        raise UserError(f"data.time_format: {str(error).splitlines()[0]}") from None
    return times.dt.epoch("us")


def _parse_text(text: pl.Series, context: ParseContext) -> pl.Series:
    if pattern := context.written.time_format:
        times = by_pattern(text, pattern)
        # Other columns, and other days' files, may be written the standard way.
        text = text.set(
            times.is_not_null() | ~text.str.contains(r"^\d{4}-|^\d{9}").fill_null(True), None
        )
    else:
        times = pl.Series([None], dtype=pl.Int64).new_from_index(0, len(text))
    for read in (_from_digits, _from_iso, _from_parts):
        if text.null_count() == len(text):
            break
        found = read(text, context)
        times, text = times.fill_null(found), text.set(found.is_not_null(), None)
    return times


def _from_digits(text: pl.Series, context: ParseContext) -> pl.Series:
    """Reads compact dates such as 20240325, and epoch numbers."""
    whole, number = text.cast(pl.Int64, strict=False), text.cast(pl.Float64, strict=False)
    size = np.nan_to_num(number.abs().to_numpy())
    factor, divisor = map(pl.Series, _to_microseconds(size))
    times = (whole * factor).fill_null((number * factor).round().cast(pl.Int64, strict=False))
    times = times // divisor
    for digits, pattern in COMPACT.items():
        if (compact := _may_be_compact(size, digits)).any():
            times = by_pattern(text.set(pl.Series(~compact), None), pattern).fill_null(times)
    return times


def _from_iso(text: pl.Series, context: ParseContext) -> pl.Series:
    """Reads the usual ISO 8601 forms, many times faster than `_from_parts` would."""
    iso = text.set(~text.str.contains(r"^\d{4}-").fill_null(False), None)
    times = pl.Series(dtype=pl.Int64).clear(len(text))
    for pattern in ISO:
        if iso.null_count() < len(iso):
            found = by_pattern(iso, pattern)
            times, iso = times.fill_null(found), iso.set(found.is_not_null(), None)
    return times


def _from_parts(text: pl.Series, context: ParseContext) -> pl.Series:
    """Reads any other spelling, by splitting it into a date, a time of day and a zone."""
    parts = text.str.extract_groups(PARTS).struct.unnest()
    dates = parts["date"].str.replace_all(",", "")
    midnight = _in_either_order(text, dates, context).fill_null(_first_fit(dates, DATES))

    def part(name: str) -> np.ndarray:
        digits = parts[name].str.replace(",", ".", literal=True)
        return digits.cast(pl.Float64, strict=False).fill_null(0).to_numpy()

    half = parts["half"].str.to_lowercase().fill_null("").to_numpy()
    hour = np.where(half == "", part("hour"), part("hour") % 12 + 12 * (half == "pm"))
    zone = part("zone") * 60 + np.copysign(part("zone_minutes"), part("zone"))
    seconds = (hour * 60 + part("minute") - zone) * 60 + part("second")
    impossible = (hour > 24) | (part("minute") > 59) | (part("second") >= 61)
    clock = pl.Series(np.rint(seconds * 1e6).astype(np.int64)).set(pl.Series(impossible), None)
    return midnight + clock


def _in_either_order(text: pl.Series, dates: pl.Series, context: ParseContext) -> pl.Series:
    """Reads dates such as 01/02/2024, by `data.day_first` or else by the column's notation."""
    by_day, by_month = _first_fit(dates, DAY_FIRST), _first_fit(dates, MONTH_FIRST)
    only: dict[Sign, pl.Series] = {
        "day first": by_day.is_not_null() & by_month.is_null(),
        "month first": by_month.is_not_null() & by_day.is_null(),
    }
    if (day_first := context.written.day_first) is None:
        notation = context.notation(text.name, lambda: {s for s in only if only[s].any()})
        day_first = notation.day_first
    if day_first is None:
        reason = "has day and month in an unknown order; set data.day_first to true or false"
        context.report_ambiguous(text, by_day != by_month, reason)
        return by_day.fill_null(by_month)
    reason = f"has not the {'day' if day_first else 'month'} first; see data.day_first"
    context.report(text, only["month first" if day_first else "day first"], reason)
    return by_day if day_first else by_month


def _first_fit(dates: pl.Series, patterns: list[str]) -> pl.Series:
    """Parses each date by the first of the patterns that fits it."""
    distinct = dates.unique()
    fits = [by_pattern(distinct, pattern) for pattern in patterns]
    # %Y also accepts two digits, and would read 24 as the year 24, so such early dates are dropped.
    fits = [fit.set((fit < -(2**51)).fill_null(False), None) for fit in fits]
    return dates.replace_strict(distinct, pl.select(pl.coalesce(fits)).to_series(), default=None)
