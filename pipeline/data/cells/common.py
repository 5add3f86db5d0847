"""What the readers of each kind of cell share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import excerpt

# `NA` and `None` can be real ids, so they are missing only among numbers and times.
MISSING_IDS = ["NULL", "null", "Null", "\\N", "NaN", "nan", "N/A", "n/a", "#N/A", "<NA>"]
MISSING_WORDS = ["", "null", "\\n", "nan", "n/a", "#n/a", "<na>", "na", "none", "nil", "nat"]
MISSING_WORDS += ["-", "--", "?", ".", "\u2013", "\u2014"]


class Hints(NamedTuple):
    """What a reader knows about the cells that it gives."""

    semicolons: bool = False
    """They were separated by semicolons, as is usual beside decimal commas."""
    tidy: frozenset[str] = frozenset()
    """Columns that `ids.tidied` would leave as they are."""


NO_HINTS = Hints()


@dataclass
class Context:
    """How the cells are written, and what has been found wrong with them so far."""

    written: FileFormat
    hints: Hints = NO_HINTS
    problems: dict[int, str] = field(default_factory=dict)

    def report(self, cells: pl.Series, bad: pl.Series | np.ndarray, reason: str) -> None:
        rows = np.flatnonzero(bad.fill_null(False) if isinstance(bad, pl.Series) else bad)
        found = cells.gather(rows).to_list() if len(rows) else []
        for row, cell in zip(rows.tolist(), found, strict=True):
            self.problems.setdefault(row, f"{cells.name}: {excerpt(cell or '')} {reason}")

    def without_missing(self, cells: pl.Series) -> pl.Series:
        """Stripped text, with null for each way of writing that there is no number or time."""
        text = cells.str.strip_chars()
        missing = text.str.to_lowercase().is_in(MISSING_WORDS) | text.is_in(self.written.missing)
        return text.set(missing.fill_null(False), None)

    def scalars(self, cells: pl.Series) -> pl.Series:
        """Text or numbers, whatever the column's encoding."""
        if cells.dtype.is_nested():
            reason = "is a list or an object; a list of ids needs `list: true`"
            self.report(cells, cells.is_not_null(), reason)
            return cells.clear(len(cells)).is_null().cast(pl.String).clear(len(cells))
        if cells.dtype == pl.Binary:
            return _decoded(cells)
        return cells.cast(pl.String) if cells.dtype in (pl.Categorical, pl.Enum, pl.Null) else cells


def _decoded(cells: pl.Series) -> pl.Series:
    try:
        return cells.cast(pl.String)
    except pl.exceptions.PolarsError:  # raw bytes, such as UUIDs
        text = [(cell and cell.decode(errors="backslashreplace")) or None for cell in cells]
        return pl.Series(cells.name, text, pl.String)


def stacked(columns: Sequence[pl.Series]) -> pl.Series:
    """One call on all the columns costs far less than one call each, on a few rows."""
    return pl.concat([column.alias("") for column in columns], rechunk=False)
