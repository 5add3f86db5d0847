"""Holds the rules and error reporting shared by the parsers of ids, lists, numbers and times."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Self

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.notation import PLAIN, Notation, Sign, usual_notation
from clickrank.pipeline.errors import excerpt
from clickrank.pipeline.sources import mixed
from clickrank.pipeline.sources.hints import NO_HINTS, Hints

MISSING_IDS = ["NULL", "null", "Null", "\\N", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>"]
"""The spellings of a missing id. `NA` and `None` are not among them, since they can be real ids."""
MISSING_WORDS = ["", "null", "\\n", "nan", "n/a", "#n/a", "<na>", "na", "none", "nil", "nat"]
MISSING_WORDS += ["-", "--", "?", ".", "\u2013", "\u2014"]
"""The spellings of a missing number or time, in lower case."""
NOT_SCALARS = {
    "list": "holds a list, but the feature is not declared with `list: true`",
    "object": "holds an object; name one of its fields, as in `user.id`",
    "broken": "the text is not valid Unicode",
}
"""The message for each type in a mixed column that cannot be read as a single value."""


@dataclass
class ParseContext:
    """The rules for reading one batch of cells, and the problems found in those cells so far.

    Every parser takes a context. Parsers work on whole columns, so they do not raise an error at a
    bad cell. They record the reason against its row and go on, which lets the caller decide whether
    to stop or to set the row aside.
    """

    written: FileFormat
    hints: Hints = NO_HINTS
    notations: Mapping[str, Notation] | None = None
    """The stored notation of each column that is not plain. It is None if none was settled, as in
    `init` or in a format 1 model. Each column's notation is then inferred from the cells at hand.
    """
    format_1_rules: bool = False
    """Whether to read cells by the rules of stored format 1, for a model trained with them."""
    signs: dict[str, set[Sign]] | None = None
    """If set, it collects each column's evidence of its notation, for `settle` to decide from."""
    computed: frozenset[str] = frozenset()
    """The columns that expressions have computed so far."""
    blocks: list[pl.DataFrame] | None = None
    """If set, rows may share their cells, which are kept here. See `shared`."""
    admit: Callable[[int], None] | None = None
    """If set, it is told how many rows exploding will give, and raises if that is too many."""
    problems: dict[int, str] = field(default_factory=dict)
    """The first problem found in each bad row, by row index."""

    def scratch(self, **changes: Any) -> Self:
        """Returns a copy with no problems, so that what it finds is kept apart from this one's."""
        return replace(self, problems={}, **changes)

    def report_from(self, other: Self, rows: np.ndarray) -> None:
        """Takes over the problems of a scratch context, whose row `i` came from `rows[i]` here."""
        for row, reason in other.problems.items():
            self.problems.setdefault(int(rows[row]), reason)

    def literal(self) -> Self:
        """Returns a context that ignores `data.missing`, and reports to this one.

        That key is about how a log writes features. Even if it lists 0, a label of 0 is still a
        label, and a difference of 0 is still a number.
        """
        if not self.written.missing:
            return self
        return replace(self, written=self.written.model_copy(update={"missing": []}))

    def for_column(self, name: str) -> Self:
        return self.literal() if name in self.computed else self

    def notation(self, name: str, signs: Callable[[], set[Sign]]) -> Notation:
        """Returns the notation by which to read a column.

        `signs` gathers the evidence in the cells at hand. It is a function because that takes
        passes over the column, which are not needed once the notations are settled.
        """
        if self.signs is not None:
            self.signs.setdefault(name, set()).update(signs())
        if self.notations is not None:
            return self.notations.get(name, PLAIN)
        return Notation.shown_by(signs(), usual_notation([], self.hints.semicolons))

    def report_ambiguous(self, cells: pl.Series, bad: pl.Series, reason: str) -> None:
        """Reports cells that read two ways, and tells `settle` that their column is in doubt."""
        if self.signs is not None and bad.any():
            self.signs[cells.name].add("refused")
        self.report(cells, bad, reason)

    def report(self, cells: pl.Series, bad: pl.Series | np.ndarray, reason: str) -> None:
        """Records a problem for each row where `bad` is true, unless the row already has one."""
        rows = np.flatnonzero(bad.fill_null(False) if isinstance(bad, pl.Series) else bad)
        found = _shown(cells.gather(rows)) if len(rows) else []
        for row, cell in zip(rows.tolist(), found, strict=True):
            self.problems.setdefault(
                row, f"{cells.name}: {excerpt('' if cell is None else cell)} {reason}"
            )

    def without_missing(self, cells: pl.Series) -> pl.Series:
        """Strips the text, and replaces each spelling of a missing number or time with null."""
        text = cells.str.strip_chars()
        missing = text.str.to_lowercase().is_in(MISSING_WORDS) | text.is_in(self.written.missing)
        return text.set(missing.fill_null(False), None)

    def scalars(self, cells: pl.Series, decimals_as: Any = pl.String) -> list[pl.Series]:
        """Splits cells into one full-length column for each type, to be parsed separately.

        A row has a value in at most one of the columns. Lists, objects and other cells that cannot
        be read as a single value are reported and left null.
        """
        if not cells.dtype.is_nested():
            return [self._plain(cells)]
        found = []
        for kind, typed in mixed.by_type(cells).items():
            if kind in NOT_SCALARS:
                for row in np.flatnonzero(typed.is_not_null()).tolist():
                    self.problems.setdefault(row, f"{cells.name}: {NOT_SCALARS[kind]}")
            elif kind == "decimal":
                found.append(typed.cast(decimals_as, strict=False))
            elif kind == "uuid" and not self.format_1_rules:
                digits = typed.bin.encode("hex")
                found.append(digits.str.replace("(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-"))
            else:
                found.append(self._plain(typed))
        return found or [_nulls(cells)]

    def _plain(self, cells: pl.Series) -> pl.Series:
        if cells.dtype == pl.Binary:
            return _decoded(cells)
        if cells.dtype == pl.Duration:
            self.report(cells, cells.is_not_null(), "is a duration; store it as a number")
            return _nulls(cells)
        return cells.cast(pl.String) if cells.dtype in (pl.Categorical, pl.Enum, pl.Null) else cells


def _nulls(cells: pl.Series) -> pl.Series:
    return pl.Series(cells.name, dtype=pl.String).clear(len(cells))


def _shown(cells: pl.Series) -> list[Any]:
    return (mixed.to_text(cells) if cells.dtype.is_nested() else cells).to_list()


def coalesced(columns: Sequence[pl.Series]) -> pl.Series:
    """Merges the columns from `ParseContext.scalars`, once parsed, into each row's one value."""
    return reduce(pl.Series.fill_null, columns)


def _decoded(cells: pl.Series) -> pl.Series:
    try:
        return cells.cast(pl.String)
    except pl.exceptions.PolarsError:  # The bytes are not UTF-8; they may be UUIDs, for example.
        text = [(cell and cell.decode(errors="backslashreplace")) or None for cell in cells]
        return pl.Series(cells.name, text, pl.String)


def stacked(columns: Sequence[pl.Series]) -> pl.Series:
    """Joins columns end to end, so that one Polars call can process them all.

    With only a few rows, as in serving, that costs far less than one call for each column.
    """
    return pl.concat([column.alias("") for column in columns], rechunk=False)
