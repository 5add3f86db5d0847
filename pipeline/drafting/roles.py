"""Guesses one column's role from its name and a sample of its cells."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.drafting import evidence, names
from clickrank.pipeline.drafting.names import NUMBER_WORDS, THING_WORDS, TIME_WORDS, words
from clickrank.pipeline.encoding import ids, lists, numbers, times
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.evaluation import leaks
from clickrank.pipeline.sources import mixed
from clickrank.pipeline.sources.hints import Hints

EPOCH_RANGE = (631e12, 2209e12)  # 1990 to 2040, in microseconds
LONGEST_UNNAMED_SPAN = 2 * 365 * 86_400e6
"""Ids may lie in that range too, but seldom all within two years of it."""
ROW_ID = "a row id"
RANGE = r"^[\[(][^,]+,[^,]+[\])]$"
"""Matches a bucket's name, such as `[100,1k)`."""
FEW_VALUES = 20
TRIAL_CELLS = 200
DOUBTS = r"data\.(decimal|day_first)"
"""Matches the problem reported for a cell that is a number or a date, but can be read two ways."""
CLEAR = 4.0
"""The z-score above which a difference in click rates is not put down to chance."""
STRAY_SHARE = 0.002
"""The share of cells that may fail to parse without changing a guess. `run` names their lines."""


class Role(NamedTuple):
    """The guess about what one column is, with what the draft needs in order to use it."""

    kind: str
    """One of "number", "id", "list", "weights", "time", or "out" for a column to leave out."""
    options: dict[str, Any] = {}
    """The config keys that the column needs, such as a list's `separator`."""
    reason: str = ""
    """Why the column is left out, if it is. The draft prints this in a comment."""
    values: np.ndarray | None = None
    """Each sampled row's time in microseconds, or the length of its list."""
    cells: leaks.Cells | None = None
    text: pl.Series | None = None
    """Each sampled row's id as text, or its list of them."""
    outcome: evidence.Outcome = ""
    """Whether the column seems to be known only after the click. If not, it is of its `kind`."""
    features: list[dict[str, str]] = []
    """For a time, the parts of it that become features."""

    @property
    def codes(self) -> np.ndarray:
        assert self.cells is not None, "a list has no codes"
        return self.cells.codes

    @property
    def label_kind(self) -> str | None:
        """The kind of label that the column could be, if any."""
        if self.cells is None or self.cells.numbers is None or self.kind == "time":
            return None
        known = self.cells.numbers[~np.isnan(self.cells.numbers)]
        return "binary" if np.isin(known, (0, 1)).all() else "number"


class SampledColumn:
    """One column's sampled cells and their labels, from which `role` guesses what the column is.

    It tries the cells with the same parsers that preprocessing uses, so that a drafted role is one
    that the run can read. Integers are the hard case, since they may be ids or quantities. Those
    are decided by the column's name where it tells, and else by the statistics in `evidence`.
    """

    def __init__(
        self, cells: pl.Series, labels: np.ndarray, written: FileFormat, hints: Hints
    ) -> None:
        self._cells, self._labels, self._words = cells, labels, words(cells.name)
        self._written, self._hints = written, hints

    def _context(self, **changes: Any) -> ParseContext:
        return ParseContext(self._written.model_copy(update=changes), self._hints)

    def _parses(self, context: ParseContext) -> bool:
        return len(context.problems) <= STRAY_SHARE * self._present.sum()

    def _might_be(self, parse: Callable[[pl.Series, ParseContext], Any]) -> bool:
        """Whether at least half of a few trial cells parse.

        This is tried first because failing on every cell of a long column is very slow.
        """
        few = self._cells.filter(self._present)
        few = few.gather_every(-(-len(few) // TRIAL_CELLS))
        parse(few, trial := self._context())
        wrong = [reason for reason in trial.problems.values() if not re.search(DOUBTS, reason)]
        return len(wrong) <= len(few) / 2

    def role(self) -> Role:
        if self._cells.dtype == pl.Duration:
            return Role("out", reason="a duration; store it as a number")
        if self._cells.dtype.is_nested():
            return self._list(None)
        text = ids.as_text(self._cells, unreadable := self._context())
        self._text = text = ids.canonical(text, unreadable)
        self._present = (text != "").to_numpy()
        self._distinct = text.n_unique()
        if self._distinct == 1:
            return Role("out", reason="constant" if self._present.any() else "empty")
        values, context = np.full(len(text), np.nan), self._context()
        if self._might_be(numbers.parse):
            values = numbers.parse(self._cells, context)
        ambiguous = any("data.decimal" in reason for reason in context.problems.values())
        is_number = (ambiguous or self._parses(context)) and not np.isnan(values).all()
        codes = text.rank("dense").to_numpy().astype(int) - 1
        cells = leaks.Cells(codes, values if is_number else None, self._present)
        role = self._kind(values if is_number else None, ambiguous, bool(unreadable.problems))
        role = role._replace(cells=cells, text=text if role.text is None else role.text)
        if outcome := evidence.outcome(cells, self._labels):
            return role._replace(outcome=outcome)
        named = names.names_an_outcome(self._cells.name) and (is_number or self._distinct == 2)
        return role._replace(outcome="likely") if named else role

    def _kind(self, values: np.ndarray | None, ambiguous: bool, inexact: bool) -> Role:
        if time := self._time(values):
            return time
        if values is None:
            return self._of_text()
        if ambiguous:
            return Role("out", reason="its numbers read two ways; set data.decimal and add it")
        role = self._of_numbers(values)
        unusable = role.kind == "id" and inexact
        return Role("out", reason="its ids are floats, and inexact") if unusable else role

    def _time(self, values: np.ndarray | None) -> Role | None:
        """Numbers are a time if their name or their order says so, or if they span few years."""
        is_number, named = values is not None, bool(TIME_WORDS & set(self._words))
        if values is not None and (
            np.nanmedian(values) < 1e7 or names.names_an_id(self._cells.name)
        ):
            return None
        if not (is_number and named) and not self._might_be(partial(times.parse, calendar=True)):
            return None
        attempts: list[dict[str, Any]] = [{}, {"time_format": "%y%m%d%H"}][
            : 1 + (is_number and named)
        ]
        for options in attempts:
            moments = times.parse(self._cells, context := self._context(**options), calendar=True)
            known = moments[moments != times.MISSING]
            if any("data.day_first" in reason for reason in context.problems.values()):
                return Role("out", reason="day and month could be either way; set data.day_first")
            plausible = len(known) and EPOCH_RANGE[0] < np.median(known) < EPOCH_RANGE[1]
            if plausible and not named:
                plausible = np.ptp(known) < LONGEST_UNNAMED_SPAN or evidence.is_sorted(known)
            if len(known) and self._parses(context) and (plausible or not is_number):
                if self._text.str.contains(r"^\d\d?[/-]\d\d?[/-]").any():
                    day_first = times.parse(self._cells, self._context(day_first=True), True)
                    options = {"day_first": bool((day_first == moments).all())}
                return Role("time", options, values=moments)
        return None

    def _is_unique(self) -> bool:
        return self._distinct >= max(0.995 * self._present.sum(), FEW_VALUES)

    def _of_text(self) -> Role:
        """Guesses whether a column of text holds lists, free text, row ids or ordinary ids."""
        text = self._text.filter(self._text != "")
        half_open = text.str.contains(r"^\[[^\]]*\)$|^\([^)]*\]$").any()
        if half_open and text.filter(text.str.contains(",")).str.contains(RANGE).all():
            return Role("id")
        if lists.is_printed(text, None, self._context()).mean() > 0.9:  # type: ignore[operator]
            return self._list(None)
        for separator in "|;^\x02, ":
            if text.str.contains(separator, literal=True).mean() >= 0.05:  # type: ignore[operator]
                items = text.str.split(separator).explode().str.strip_chars()
                recurring = items.n_unique() < 0.5 * self._distinct
                coded = items.str.contains(r"\d").mean() > 0.9  # type: ignore[operator]
                wordy = items.str.contains(" ", literal=True).mean() > 0.5  # type: ignore[operator]
                if separator in "|^\x02" or (
                    coded if separator == " " else (recurring or coded) and not wordy
                ):
                    return self._list(separator)
        spaces = text.str.count_matches(" ", literal=True).mean()
        if spaces >= 1.5 and self._distinct > max(50, 0.05 * len(text)):  # type: ignore[operator]
            return Role("out", reason="free text")
        return Role("out", reason=ROW_ID) if self._is_unique() else Role("id")

    def _list(self, separator: str | None) -> Role:
        lengths, items = lists.split(self._cells, separator, context := self._context())
        if not len(items) or {"list", "object"} & set(mixed.by_type(items)):
            return Role("out", reason="lists of lists" if len(items) else "empty")
        if len(context.problems) > STRAY_SHARE * len(lengths):
            return Role("out", reason=min(context.problems.values()).partition(": ")[2])
        text = ids.as_text(items, context)
        values = text.cast(pl.Float64, strict=False)
        if values.null_count() <= text.null_count() and (values != values.round()).any():
            return Role("weights", {"separator": separator}, "a list of numbers", lengths)
        options: dict[str, Any] = {"separator": separator} if separator else {"list": True}
        if text.str.contains(r"^[^:]+:\d*\.\d+$").mean() > 0.9:  # type: ignore[operator]
            options["weight_separator"] = ":"
        cells = leaks.Cells(leaks.codes_of(lengths), None, lengths > 0)
        sure = evidence.outcome(cells, self._labels) == "sure"
        listed = mixed.as_lists(ids.canonical(text, context), lengths)
        return Role("list", options, values=lengths, text=listed, outcome="sure" if sure else "")

    def _of_numbers(self, values: np.ndarray) -> Role:
        """Guesses whether a column of numbers holds quantities, row ids or ordinary ids."""
        present = ~np.isnan(values)
        known, labels, last = values[present], self._labels[present], "".join(self._words[-1:])
        if (known != np.round(known)).any() or not np.isfinite(known).all():
            return Role("number")
        if names.names_an_id(self._cells.name):
            return Role("out", reason=ROW_ID) if self._is_unique() else Role("id")
        if NUMBER_WORDS & set(self._words) and last not in THING_WORDS:
            return Role("number")
        if self._is_unique():
            return Role("out", reason=ROW_ID)
        coded = self._text.str.contains(r"^0\d").any() or np.median(np.abs(known)) >= 1e8
        if last in THING_WORDS or coded or self._distinct <= FEW_VALUES:
            return Role("id")
        exact, buckets = leaks.codes_of(known), leaks.buckets_of(known)
        if evidence.is_rough(known) or evidence.excess(exact, buckets, labels) > CLEAR:
            return Role("id")
        low, lower, upper, high = np.quantile(known, [0.005, 0.25, 0.75, 0.995])
        # Quantities tend to have long tails, while ids are spread evenly over their range.
        has_tails = high - low > 3 * (upper - lower)
        trend = evidence.excess(buckets, np.zeros_like(buckets), labels) > CLEAR
        return Role("number" if has_tails or trend or low < -1 else "id")
