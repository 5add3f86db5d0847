"""Makes the rows that are encoded from the rows that were logged: it explodes, and then joins."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import ExplodedList
from clickrank.pipeline.encoding import ids, joins, shared, times
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.explode import Candidates, candidates_of
from clickrank.pipeline.encoding.joins import OpenSideTable, SideTable
from clickrank.pipeline.sources import mixed

EXPANDED_BYTES = 16 << 20
"""Rows are expanded about this much at a time, since a long list is copied for each candidate."""


class Expanded(NamedTuple):
    """Some rows after exploding and joining."""

    frame: pl.DataFrame
    origins: np.ndarray
    """For each row, the logged row that it came from."""
    unmatched: dict[int, np.ndarray]
    """For each side table, by its place, a mask of the rows that found nothing in it."""

    def from_any(self, logged: Collection[int]) -> list[int]:
        """The rows that came from any of these logged rows."""
        return np.flatnonzero(np.isin(self.origins, list(logged))).tolist() if logged else []


class Expansion(BaseModel):
    """The first step of encoding: `data.explode` and `data.join`.

    Joining comes before the prepared files, and not after them, because labels, `data.where` and
    derived columns may all read a side table. A prepared day therefore keeps the values that the
    table had on that day, and a later change to the table touches no old day.
    """

    explode: dict[str, ExplodedList] = {}
    tables: list[SideTable] = []
    time: str | None = None
    """The column with the row's time, if a join, a counter or a history depends on it."""
    derived_time: bool = False
    as_sent: bool = False
    """Whether a row may bring a joined or exploded column itself, and may lack its time."""
    folder: str = Field(default="", exclude=True)
    """Where the side tables are. It is not stored, because prepared data and bundles may move."""
    mapped: dict[str, OpenSideTable] = Field(default={}, exclude=True)
    """Side tables that are already open, by their files."""

    model_config = {"arbitrary_types_allowed": True}

    @property
    def made(self) -> dict[str, list[str]]:
        """The columns that this step makes, in order, and those that each is made from."""
        made = {name: [found.column] for name, found in self.explode.items()}
        for table in self.tables:
            timed = [self.time] if table.as_of and self.time else []
            made |= dict.fromkeys(table.columns, table.key + timed)
        return made

    @property
    def lists(self) -> set[str]:
        """The columns that are exploded."""
        return {found.column for found in self.explode.values()}

    @property
    def list_keys(self) -> set[str]:
        """The keys under which a dict may give one of those, whether flat or nested."""
        return {key for name in self.lists for key in (name, name.partition(".")[0])}

    def needed(self, names: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the columns of this step that `names` depend on, and the log's own."""
        raw = dict.fromkeys([*names, *self.explode])
        made: list[str] = []
        for name, sources in reversed(self.made.items()):
            if name in raw:
                del raw[name]
                raw |= dict.fromkeys(sources)
                made.insert(0, name)
        return made, list(raw)

    def lacking(self, names: Iterable[str], absent: Collection[str]) -> set[str]:
        """Those of the `absent` columns without which `names` cannot be had."""
        needed = {*names, *([] if self.as_sent else self.explode)}
        for name, sources in reversed(self.made.items()):
            if name in needed and (name in absent or not self.as_sent):
                needed = (needed - {name}) | set(sources)
        return (needed & set(absent)) - {self.time if self.as_sent else None}

    def apply(
        self,
        frame: pl.DataFrame,
        names: Iterable[str],
        context: ParseContext,
        listless: np.ndarray | bool = False,
    ) -> Iterator[Expanded]:
        """Yields the rows in runs of whole requests. `context` gets problems by logged row.

        The rows that `listless` marks are known to be candidates already, and are only joined.
        """
        made = self.needed(names := list(names))[0]
        tables = [table for table in self.tables if not set(made).isdisjoint(table.columns)]
        if self.as_sent and self.time in frame.columns and not self.derived_time:
            frame = dated(frame, self.time or "", context)
        found = Candidates(np.arange(len(frame)), [])
        if explode := bool(self.explode) and not np.all(listless):
            found = candidates_of(frame, self.explode, context, self.as_sent, listless)
        frame = frame.drop(self.lists - {*names, *self.explode}, strict=False)
        # Rows that share their cells copy nothing, and so need not be cut.
        cuts = self._cuts(frame, found.origins, tables, copied=context.blocks is None)
        for first, stop in pairwise(cuts):
            origins, own = found.origins[first:stop], context.scratch()
            rows = pl.DataFrame(shared.share(frame, origins, own)) if explode else frame[first:stop]
            rows = rows if rows.width else pl.DataFrame(height=len(origins))
            rows, unmatched = rows.with_columns(cells[first:stop] for cells in found.columns), {}
            for table in tables:
                rows, places = self._joined(rows, table, made, own)
                unmatched[table.place] = places < 0
            context.report_from(own, origins)
            yield Expanded(rows, origins, unmatched)

    def with_origin(self, problem: str) -> str:
        """Says so if a bad cell is a side table's, since the message names only the log's line."""
        for table in self.tables:
            if problem.startswith(tuple(f"{name}: " for name in table.columns)):
                return f"{problem} (that column is joined by data.join.{table.place})"
        return problem

    def _cuts(
        self, frame: pl.DataFrame, origins: np.ndarray, tables: list[SideTable], copied: bool
    ) -> list[int]:
        if not (copied and (self.explode or tables) and len(origins)):
            return [0, len(origins)]
        a_row = (
            64 + frame.estimated_size() / max(len(frame), 1) + sum(t.size / t.rows for t in tables)
        )
        starts = origins[:: max(int(EXPANDED_BYTES / a_row), 1)]
        return [*np.unique(np.searchsorted(origins, starts)).tolist(), len(origins)]

    def _joined(
        self, rows: pl.DataFrame, table: SideTable, made: list[str], context: ParseContext
    ) -> tuple[pl.DataFrame, np.ndarray]:
        stored = self.mapped.get(table.file) or joins.fetch(storage.join(self.folder, table.file))
        moments = np.zeros(len(rows), np.int64)
        if table.as_of and self.time:
            moments = shared.parsed([rows[self.time]], context, partial(self._moments, table))
        keys = [shared.parsed([rows[name]], context, _hashes) for name in table.key]
        places = stored.find(ids.group_hashes(keys), moments)
        used, rows_of = places, np.arange(len(rows))
        if context.blocks is not None:
            used, rows_of = np.unique(places, return_inverse=True)
        used, repeated = (used, True) if len(used) < len(rows) else (places, False)
        index = pl.Series(used).set(pl.Series(used < 0), None)
        columns = [stored.cells[name].gather(index) for name in table.columns if name in made]
        columns = shared.share(pl.DataFrame(columns), rows_of, context) if repeated else columns
        if self.as_sent:
            sent = [rows.get_column(cells.name, default=None) for cells in columns]
            columns = list(map(partial(shared.coalesce, context=context), sent, columns))
        return rows.with_columns(columns), places

    def _moments(self, table: SideTable, frame: pl.DataFrame, context: ParseContext) -> np.ndarray:
        moments = times.parse_row_times(cells := frame.to_series(), context, optional=self.as_sent)
        # Such a table would seem to be from 1970, so every row would get its latest version.
        real = table.serial_dates & (moments > times.EARLIEST_EPOCH_DATE)
        reason = f"is a date, but data.join.{table.place}.as_of holds a spreadsheet's serials"
        context.report(cells, real, reason)
        return moments


def _hashes(frame: pl.DataFrame, context: ParseContext) -> np.ndarray:
    return joins.key_hashes(frame.get_columns(), context)


def dated(frame: pl.DataFrame, time: str, context: ParseContext) -> pl.DataFrame:
    """Gives the present time to rows that have none, so that its hour is a feature too."""
    if not shared.is_null(frame[time], context).any():
        return frame
    now = mixed.from_values(time, [np.datetime64(times.now(), "us")]).new_from_index(0, len(frame))
    return frame.with_columns(shared.coalesce(frame[time], now, context))
