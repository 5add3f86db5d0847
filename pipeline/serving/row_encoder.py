"""Encodes the rows that a caller sends, whether to be scored or to be counted as events."""

import json
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from clickrank.pipeline.encoding.encoder import Encoder, is_usable
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.live import NO_ID
from clickrank.pipeline.serving.inputs import BadRow, as_dicts, as_frame, with_context
from clickrank.pipeline.sources import dicts, mixed
from clickrank.pipeline.sources.hints import Hints

_canonical = json.JSONEncoder(
    sort_keys=True, default=repr, skipkeys=True, check_circular=False
).encode


MOST_WITH_THEIR_LIST = 1000
Admit = Callable[[int], None]
"""Is told how many rows a call has come to after exploding, and raises if that is too many."""


class EncodedRows(NamedTuple):
    table: pa.Table
    origins: np.ndarray
    """For each row, the index of the caller's row that it came from."""
    one_request: bool = False
    """Whether the rows are known to be one request, whatever their columns say."""


class RowEncoder:
    """An encoder, with what it needs to take a caller's dicts or table and to refuse a bad row.

    `known` are further columns that a row may have, without being taken for a misspelt feature.
    """

    def __init__(self, encoder: Encoder, known: set[str]) -> None:
        self._encoder, self._wanted = encoder, encoder.wanted
        self._known = {*known, *self._wanted.names}
        self._needed = {*encoder.candidate_inputs} - {encoder.expansion.time}
        self._lists = lists = encoder.expansion.lists
        later, expressions = encoder.for_candidates, encoder.derivation.columns
        used = later.derivation.done.intersection(encoder.derivation.needed(encoder.used)[0])
        self._once = [name for name in used if expressions[name].reads.keys() <= lists]
        self._lists_in_each_row = lists.intersection(later.underived)
        self._ranks = any(column.source.endswith(":rank") for column in encoder.counted)
        self._filled = self._wanted.optional - {column.source for column in encoder.counted}

    def _harmless(self, rows: Any, explode: bool = True) -> set[str]:
        """The keys that dicts may have or lack. The first shows whether they are requests."""
        expansion, needed = self._encoder.expansion, self._needed
        if isinstance(rows, Sequence) and rows and isinstance(first := rows[0], Mapping):
            lists = expansion.explode.items() if explode else ()
            needed = needed - {name for name, found in lists if found.column in first}
            # A row need have no time, so only a key that is very like it is taken for a mistake.
            unknown = [str(key) for key in first.keys() - self._known]
            if expansion.time and get_close_matches(expansion.time, unknown, cutoff=0.85):
                needed = needed | {expansion.time}
        return self._known - needed

    def rows(self, rows: Any, admit: Admit | None) -> EncodedRows | None:
        """Gives None if there are no rows."""
        frame, hints = as_frame(rows, self._wanted, self._harmless(rows))
        if self._ranks:
            self._require(rows, self._encoder.request, "the model ranks a row within its request")
        return self._encoded(frame, hints, admit, self._listless(rows, frame))

    def _listless(self, rows: Any, frame: pl.DataFrame) -> np.ndarray | bool:
        """The rows with no column for a list are candidates, even if they do not say which."""
        if isinstance(rows, Sequence) and self._lists:
            keys = {*self._lists, *(name.partition(".")[0] for name in self._lists)}
            return np.array([keys.isdisjoint(row) for row in rows], bool)
        return self._lists.isdisjoint(frame.columns)

    def _require(self, rows: Any, names: list[str], reason: str) -> None:
        """Refuses a dict that leaves out what `names` need. Tables are checked by their columns."""
        shapes = {tuple(row): i for i, row in enumerate(rows)} if isinstance(rows, Sequence) else {}
        for keys, index in shapes.items():
            absent = {n for n in self._wanted.names if {n, n.partition(".")[0]}.isdisjoint(keys)}
            if lacking := self._encoder.lacking(absent, names):
                raise BadRow(index, f"{reason}, but it has no {min(lacking)!r}")

    def candidates(
        self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]
    ) -> EncodedRows | None:
        """Gives one row for each candidate."""
        context = self._from_lists(context, candidates)
        harmless = self._harmless([context], explode=False) | set(self._encoder.request)
        frame, hints = with_context(context, candidates, self._wanted, harmless)
        encoded = self._encoded(frame, hints, None, listless=True)
        return encoded and encoded._replace(one_request=True)

    def _from_lists(
        self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]
    ) -> Mapping[str, Any]:
        """Adds what is derived from the request's lists, which the candidates stand for."""
        if not (self._once or self._lists_in_each_row):
            return context
        lists = {
            found.column: [row.get(name) for row in candidates]
            if context.get(found.column) is None
            else context[found.column]
            for name, found in self._encoder.expansion.explode.items()
            if found.column != name
        }
        if self._lists_in_each_row and len(candidates) > MOST_WITH_THEIR_LIST:
            raise UserError(
                f"This model reads the list of all candidates for each of them, so it ranks no "
                f"more than {MOST_WITH_THEIR_LIST:,} at once."
            )
        frame = dicts.to_frame([lists], {name: (name,) for name in self._lists})
        frame = self._encoder.derivation.apply(frame, self._once, own := self._encoder.context())
        for reason in own.problems.values():
            raise UserError(f"The candidates: {reason}.")
        found = {name: mixed.to_values(frame[name])[0] for name in self._once}
        found |= {name: lists[name] for name in self._lists_in_each_row & lists.keys()}
        return found | {key: value for key, value in context.items() if key not in lists}

    def events(self, rows: Any, admit: Admit | None) -> tuple[pa.Table, np.ndarray] | None:
        """The rows that `data.where` keeps, each with an id that its repeats will share."""
        frame, hints = as_frame(rows, self._wanted, self._harmless(rows))
        sent = as_dicts(rows)
        # An expression would read a column that was left out as "no", and the rate would sink.
        self._require(sent, self._encoder.outcomes, "an event needs its label and what is counted")
        if (encoded := self._encoded(frame, hints, admit, self._listless(rows, frame))) is None:
            return None
        hashes = [xxhash.xxh3_64_intdigest(_canonical(dict(row)).encode()) for row in sent]
        ids = np.array(hashes, np.uint64).view(np.int64)
        # Without a time, equal rows are as likely to be separate events as repeats.
        timed = self._encoder.derivation.needed([self._encoder.expansion.time or ""])[1]
        dated = [~mixed.is_null(frame[name]) for name in timed if name in frame.columns]
        ids = np.where(np.any(dated, axis=0), ids, NO_ID)
        usable = is_usable(encoded.table, ())
        return encoded.table.filter(usable), ids[encoded.origins[usable]]

    def _encoded(
        self, frame: pl.DataFrame, hints: Hints, admit: Admit | None, listless: np.ndarray | bool
    ) -> EncodedRows | None:
        encoder, context = self._encoder, self._encoder.context(hints)
        if not len(frame):
            return None
        if absent := self._filled - set(frame.columns):
            if hints != dicts.HINTS and (lacking := encoder.lacking(absent)):
                raise UserError(f"The table has no column {min(lacking)!r}.")
            empty = pl.Series(dtype=pl.String).clear(len(frame))
            frame = frame.hstack(list(map(empty.alias, absent)))
        tables, origins, count = [], [], 0
        for rows, table in encoder.encode_logged(frame, context, listless=listless):
            if admit:
                admit(count := count + len(table))
            tables.append(table)
            origins.append(rows.origins)
        if context.problems:
            raise BadRow(min(context.problems), context.problems[min(context.problems)])
        if len(tables) <= 1:
            return EncodedRows(tables[0], origins[0]) if tables else None
        return EncodedRows(
            pa.concat_tables(tables, promote_options="default"), np.concatenate(origins)
        )
