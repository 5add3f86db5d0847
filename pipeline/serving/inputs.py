"""Turns a caller's rows (dicts, or a pandas, Polars or Arrow table) into a frame to encode."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from clickrank.pipeline.encoding import shared
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.errors import UserError, printable
from clickrank.pipeline.sources import Wanted, dicts, nested
from clickrank.pipeline.sources.chunks import match_columns
from clickrank.pipeline.sources.hints import NO_HINTS, Hints


class BadRow(UserError):
    """A row that cannot be scored. `row` is its index among the rows that the caller sent."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(row, reason)
        self.row, self.reason = row, reason

    def __str__(self) -> str:
        return printable(f"Row {self.row}: {self.reason}{'' if self.reason[-1] in '.?' else '.'}")


def as_frame(rows: Any, wanted: Wanted) -> tuple[pl.DataFrame, Hints]:
    """Returns the wanted columns of the rows, and the hints that the encoder reads them with."""
    if is_dicts(rows):
        return _from_dicts(rows, wanted), dicts.HINTS
    if type(rows).__module__.startswith("pandas"):
        try:
            rows = pa.Table.from_pandas(rows, preserve_index=False)
        except (pa.ArrowException, OverflowError):  # a column of mixed Python objects
            match_columns(
                wanted._replace(names=[n for n in wanted.names if "." not in n]),
                list(map(str, rows.columns)),
                "The table",
            )
            return _from_dicts(rows.to_dict("records"), wanted), dicts.HINTS
    if not isinstance(rows, pl.DataFrame | pa.Table | pa.RecordBatch):
        raise TypeError(
            f"expected a list of dicts, or a pandas, Polars or Arrow table: {type(rows)}"
        )
    paths, _ = nested.resolve(pa.schema(rows.schema), wanted, "The table")
    return nested.select(rows, paths), NO_HINTS


def is_dicts(rows: Any) -> bool:
    return isinstance(rows, Sequence) and not isinstance(rows, str)


def keys_of(rows: Sequence[Any]) -> set[str]:
    """The keys that any of the rows has. It refuses a row that is not a mapping."""
    for index, row in enumerate(rows):
        if not isinstance(row, dict | Mapping):  # the first is much quicker to check
            raise BadRow(index, "it is not a mapping of features to values")
    return set().union(*rows)


def has(row: Mapping[str, Any], name: str) -> bool:
    """Whether a row gives a column, flat or nested. A null object gives all its fields as null."""
    if name in row or "." not in name:
        return name in row
    value: Any = row
    for key in name.split("."):
        if not isinstance(value, Mapping):
            break
        if key not in value:
            return False
        value = value[key]
    return True


def with_context(
    context: Mapping[str, Any],
    candidates: Sequence[Mapping[str, Any]],
    wanted: Wanted,
    parsing: ParseContext,
) -> pl.DataFrame:
    """Makes a row of each candidate, filled in from the context. A candidate's own value wins.

    No value of the context is copied: the rows that take it share one cell.
    """
    sent, columns, common = keys_of(candidates), [], []
    for name in wanted.names:
        in_context, in_candidates = has(context, name), may_have(sent, name)
        if in_context and in_candidates:
            owned = np.array([has(candidate, name) for candidate in candidates])
            own = [candidates[row] for row in np.flatnonzero(owned).tolist()]
            cells = dicts.column([context, *own], name).to_frame()
            columns += shared.share(cells, np.cumsum(owned) * owned, parsing)
        elif in_context:
            common.append(dicts.column([context], name))
        elif in_candidates or name not in wanted.optional:
            columns.append(
                dicts.column(candidates if in_candidates else [{}] * len(candidates), name)
            )
    columns += shared.share(pl.DataFrame(common), np.zeros(len(candidates), int), parsing)
    return pl.DataFrame(columns or None, height=len(candidates))


def may_have(keys: Collection[str], name: str) -> bool:
    return name in keys or name.partition(".")[0] in keys


def _from_dicts(rows: Sequence[Any], wanted: Wanted) -> pl.DataFrame:
    """Leaves out the optional columns that no row has."""
    sent = keys_of(rows) if wanted.optional else set()
    names = [name for name in wanted.names if name not in wanted.optional or may_have(sent, name)]
    return pl.DataFrame([dicts.column(rows, name) for name in names] or None, height=len(rows))


def as_dicts(rows: Any) -> Sequence[Mapping[str, Any]]:
    """Rows that `as_frame` has accepted, with all their columns."""
    if isinstance(rows, Sequence):
        return rows
    if isinstance(rows, pl.DataFrame):
        return rows.to_dicts()
    return rows.to_pylist() if hasattr(rows, "to_pylist") else rows.to_dict("records")
