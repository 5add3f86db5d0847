"""Turns a caller's rows (dicts, or a pandas, Polars or Arrow table) into a frame to encode."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
import pyarrow as pa

from clickrank.pipeline.errors import UserError, excerpt, printable, suggestion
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


def as_frame(rows: Any, wanted: Wanted, harmless: set[str]) -> tuple[pl.DataFrame, Hints]:
    """Returns the wanted columns of the rows, and the hints that the encoder reads them with.

    `harmless` lists keys that a row need not have, and that are known not to be misspelt features,
    such as the label and the derived columns.
    """
    if isinstance(rows, Sequence) and not isinstance(rows, str):
        return _from_dicts(rows, wanted, harmless), dicts.HINTS
    if type(rows).__module__.startswith("pandas"):
        try:
            rows = pa.Table.from_pandas(rows, preserve_index=False)
        except (pa.ArrowException, OverflowError):  # a column of mixed Python objects
            match_columns(
                wanted._replace(names=[n for n in wanted.names if "." not in n]),
                list(map(str, rows.columns)),
                "The table",
            )
            return _from_dicts(rows.to_dict("records"), wanted, set(rows.columns)), dicts.HINTS
    if not isinstance(rows, pl.DataFrame | pa.Table | pa.RecordBatch):
        raise TypeError(
            f"expected a list of dicts, or a pandas, Polars or Arrow table: {type(rows)}"
        )
    paths, _ = nested.resolve(pa.schema(rows.schema), wanted, "The table")
    return nested.select(rows, paths), NO_HINTS


def with_context(
    context: Mapping[str, Any],
    candidates: Sequence[Mapping[str, Any]],
    wanted: Wanted,
    harmless: set[str],
) -> tuple[pl.DataFrame, Hints]:
    """Makes a row of each candidate, filled in from the context. A candidate's own value wins.

    A feature that only the context gives is converted once and then repeated, to save time.
    """
    own = set().union(*candidates)
    shared = [name for name in wanted.names if name in context and name not in own]
    shared = [name for name in shared if "." not in name][: len(wanted.names) - 1]
    rest = {key: value for key, value in context.items() if key not in shared}
    others = wanted._replace(names=[name for name in wanted.names if name not in shared])
    rows = [_merged(rest, candidate) for candidate in candidates] if rest else candidates
    frame = _from_dicts(rows, others, harmless)
    once = dicts.to_frame([context], {name: (name,) for name in shared})
    return frame.hstack([cells.new_from_index(0, len(frame)) for cells in once]), dicts.HINTS


def _merged(context: Mapping[str, Any], candidate: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**context, **candidate}
    if len(merged) < len(context) + len(candidate):
        for key in context.keys() & candidate.keys():
            if isinstance(context[key], Mapping) and isinstance(candidate[key], Mapping):
                merged[key] = {**context[key], **candidate[key]}
    return merged


def _from_dicts(rows: Sequence[Any], wanted: Wanted, harmless: set[str]) -> pl.DataFrame:
    """Leaves out the optional columns that no row has."""
    names, flat = set(wanted.names) - harmless, set()
    for index, row in enumerate(rows):
        if not isinstance(row, dict | Mapping):  # the first is much quicker to check
            raise BadRow(index, "it is not a mapping of features to values")
        if not names <= row.keys():
            _check_spelling(index, row, names, harmless)
            flat |= names & row.keys()
        elif len(flat) < len(names):
            flat = set(names)
    if wanted.optional:
        sent = set().union(*rows)
        unsent = {n for n in wanted.optional - sent if n.partition(".")[0] not in sent}
        wanted = wanted._replace(names=[n for n in wanted.names if n not in unsent] or wanted.names)
    whole = flat | {
        name for name in harmless if "." not in name or any(name in row for row in rows)
    }
    paths = {name: (name,) if name in whole else tuple(name.split(".")) for name in wanted.names}
    if dotted := [name for name in flat if "." in name]:  # some rows may nest what others do not
        rows = [{n: dicts.value_at(row, n.split(".")) for n in dotted} | dict(row) for row in rows]
    return dicts.to_frame(rows, paths)


def _check_spelling(
    index: int, row: Mapping[str, Any], names: set[str], harmless: set[str]
) -> None:
    """Refuses a row that lacks a feature and has an unknown key, which may be it misspelt."""
    keys = {".".join(path) for path in dicts.paths_in(row)} | (names & row.keys())
    absent = names - keys
    # A null object, or an object where a value belongs, is no misspelling.
    strays = [
        key
        for key in sorted(keys - names - harmless)
        if absent and not any(n.startswith(f"{key}.") or key.startswith(f"{n}.") for n in names)
    ]
    if strays:
        key = next((key for key in strays if suggestion(key, absent)), strays[0])
        hint = suggestion(key, absent) or f" If {min(absent)!r} is missing, send it as null."
        raise BadRow(index, f"{excerpt(key)} is no feature of this model.{hint}")


def as_dicts(rows: Any) -> Sequence[Mapping[str, Any]]:
    """Rows that `as_frame` has accepted, with all their columns."""
    if isinstance(rows, Sequence):
        return rows
    if isinstance(rows, pl.DataFrame):
        return rows.to_dicts()
    return rows.to_pylist() if hasattr(rows, "to_pylist") else rows.to_dict("records")
