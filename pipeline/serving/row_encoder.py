"""Encodes the rows that a caller sends, whether to be scored or to be counted as events."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import xxhash

from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.usable import is_usable
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features.live import NO_ID
from clickrank.pipeline.serving.inputs import BadRow, as_dicts, as_frame, is_dicts, with_context
from clickrank.pipeline.serving.left_out import KeyCheck, Need
from clickrank.pipeline.serving.plain import MOST_PLANS, PlainEncoder, PlainRows
from clickrank.pipeline.serving.stacked import StackedRows, Stacking
from clickrank.pipeline.sources import dicts, mixed

_canonical = json.JSONEncoder(
    sort_keys=True, default=repr, skipkeys=True, check_circular=False
).encode


Admit = Callable[[int], None]
"""Is told how many rows a call has come to after exploding, and raises if that is too many."""


class EncodedRows(NamedTuple):
    table: pa.Table | StackedRows
    """A column whose cells the rows share may be an Arrow dictionary."""
    origins: np.ndarray
    """For each row, the index of the caller's row that it came from."""
    one_request: bool = False
    """Whether the rows are known to be one request, whatever their columns say."""


class RowEncoder:
    """An encoder, with what it needs to take a caller's dicts or table and to refuse a bad row.

    `known` are further columns that a row may have, without being taken for a misspelt feature.
    A dict must give what `need` names, and a table must have every column.
    With a `stacking`, dicts of plain values take the quicker way that `PlainEncoder` describes.
    """

    def __init__(
        self, encoder: Encoder, known: set[str], need: Need, stacking: Stacking | None = None
    ) -> None:
        self._encoder, self._wanted, self._lists = encoder, encoder.wanted, encoder.expansion.lists
        self._filled = self._wanted.optional - {column.source for column in encoder.counted}
        self._read_lists = self._lists.intersection(encoder.underived)
        ranks = any(column.source.endswith(":rank") for column in encoder.counted)
        request = Need(
            encoder.request * ranks, "the model ranks a row within its request, but it has no {}"
        )
        # An expression would read a column that was left out as "no", and the rate would sink.
        outcomes = Need(
            encoder.outcomes, "an event needs its label and what is counted, but it has no {}"
        )
        self._of_rows = KeyCheck(encoder, [request, need], known)
        self._of_candidates = KeyCheck(encoder, [need], known, unread=encoder.request)
        self._of_events = KeyCheck(encoder, [outcomes, need], known)
        self._plain = stacking and PlainEncoder(encoder, stacking)
        self._for_rest = lru_cache(MOST_PLANS)(self._only)

    def _only(self, columns: tuple[Column, ...]) -> "RowEncoder":
        return RowEncoder(self._encoder.only(columns), set(), Need([], ""))

    def rows(self, rows: Any, admit: Admit | None) -> EncodedRows | None:
        """Gives None if there are no rows."""
        if is_dicts(rows) and (plain := self._plain and self._plain.encode({}, rows, False)):
            self._of_rows.check(self._to_check(rows, plain))
            if plain.rest:
                rest = self._for_rest(plain.rest).parse_rows(rows, admit)
                plain.rows.put(rest.table)  # type: ignore[union-attr]
            return EncodedRows(plain.rows, np.arange(len(rows)))
        if is_dicts(rows):
            self._of_rows.check(rows)
        return self.parse_rows(rows, admit)

    def _to_check(self, rows: Sequence[Any], plain: PlainRows) -> Sequence[Any]:
        return rows[:1] if plain.alike and not self._of_rows.reads_nested else rows

    def parse_rows(self, rows: Any, admit: Admit | None) -> EncodedRows | None:
        """Encodes rows with the encoder's parsers, once their keys have been checked."""
        frame, context = self._framed(rows, admit)
        return self._encoded(frame, context, self._listless(rows, frame))

    def _framed(self, rows: Any, admit: Admit | None) -> tuple[pl.DataFrame, ParseContext]:
        frame, hints = as_frame(rows, self._wanted)
        return frame, replace(self._encoder.context(hints), blocks=[], admit=admit)

    def _listless(self, rows: Any, frame: pl.DataFrame) -> np.ndarray | bool:
        """The rows with no column for a list are candidates, even if they do not say which."""
        if isinstance(rows, Sequence) and self._lists:
            keys = self._encoder.expansion.list_keys
            return np.array([keys.isdisjoint(row) for row in rows], bool)
        return self._lists.isdisjoint(frame.columns)

    def candidates(
        self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]
    ) -> EncodedRows | None:
        """Gives one row for each candidate. They stand for the request, and for its lists."""
        if not len(candidates):
            return None
        plain = self._plain and self._plain.encode(context, candidates, True)
        checked = self._to_check(candidates, plain) if plain else candidates
        self._of_candidates.check(
            checked, context, self._lists - {*self._encoder.expansion.explode}
        )
        if not plain:
            return self.parse_candidates(context, candidates)
        if plain.rest:
            rest = self._for_rest(plain.rest).parse_candidates(context, candidates)
            plain.rows.put(rest.table)  # type: ignore[union-attr]
        return EncodedRows(plain.rows, np.arange(len(candidates)), one_request=True)

    def parse_candidates(
        self, context: Mapping[str, Any], candidates: Sequence[Mapping[str, Any]]
    ) -> EncodedRows | None:
        """The same for a request's candidates."""
        encoder = self._encoder
        lists = {
            found.column: [row.get(name) for row in candidates]
            for name, found in encoder.expansion.explode.items()
            if found.column in self._read_lists - {name} and context.get(found.column) is None
        }
        parsing = replace(encoder.context(dicts.HINTS), blocks=[])
        frame = with_context({**context, **lists}, candidates, self._wanted, parsing)
        encoded = self._encoded(frame, parsing, listless=True)
        return encoded and encoded._replace(one_request=True)

    def events(self, rows: Any, admit: Admit | None) -> tuple[pa.Table, np.ndarray] | None:
        """The rows that `data.where` keeps, each with an id that its repeats will share."""
        if is_dicts(rows):
            self._of_events.check(rows)
        frame, context = self._framed(rows, admit)
        if (encoded := self._encoded(frame, context, self._listless(rows, frame))) is None:
            return None
        sent = as_dicts(rows)
        hashes = [xxhash.xxh3_64_intdigest(_canonical(dict(row)).encode()) for row in sent]
        ids = np.array(hashes, np.uint64).view(np.int64)
        # Without a time, equal rows are as likely to be separate events as repeats.
        timed = self._encoder.derivation.needed([self._encoder.expansion.time or ""])[1]
        dated = [~mixed.is_null(frame[name]) for name in timed if name in frame.columns]
        ids = np.where(np.any(dated, axis=0), ids, NO_ID)
        table: pa.Table = encoded.table
        usable = is_usable(table, ())
        return table.filter(usable), ids[encoded.origins[usable]]

    def _encoded(
        self, frame: pl.DataFrame, context: ParseContext, listless: np.ndarray | bool
    ) -> EncodedRows | None:
        if not len(frame):
            return None
        if absent := self._filled - set(frame.columns):
            if context.hints != dicts.HINTS and (lacking := self._encoder.lacking(absent)):
                raise UserError(f"The table has no column {min(lacking)!r}.")
            empty = pl.Series(dtype=pl.String).clear(len(frame))
            frame = frame.with_columns(map(empty.alias, absent))
        # Rows that share their cells come in one piece, or in none if every list is empty.
        pieces = list(self._encoder.encode_logged(frame, context, listless=listless))
        if context.problems:
            raise BadRow(min(context.problems), context.problems[min(context.problems)])
        return next((EncodedRows(table, rows.origins) for rows, table in pieces), None)
