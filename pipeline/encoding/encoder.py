"""The encoder, which turns raw rows into hashed ids and numbers for both training and scoring."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa
from pydantic import BaseModel, Field

from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.features import FeatureSettings
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.encoding import shared
from clickrank.pipeline.encoding.columns import (
    Column,
    columns_of_labels,
    counted_columns,
    event_columns,
    feature_columns,
)
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.derive import Derivation, Expression
from clickrank.pipeline.encoding.expansion import Expanded, Expansion, dated
from clickrank.pipeline.encoding.notation import Notation
from clickrank.pipeline.encoding.parsers import parse_columns
from clickrank.pipeline.encoding.sql_types import Reading
from clickrank.pipeline.encoding.usable import KEPT
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import Wanted
from clickrank.pipeline.sources.hints import NO_HINTS, Hints

FORMAT_1_HASH, HASH = "xxh3_64/1", "xxh3_64/2"
"""The versions of the hash and of the rules for an id's text. A model keeps those it began with.

docs/formats.md lists how the two differ.
"""
READINGS: dict[str, Reading] = dict.fromkeys(["id", "ids"], "text")
READINGS |= {"time": "time", "date": "time", "vector": "numbers"}
"""How an expression should read a column that it passes on as this kind, if not as a number."""


class Encoder(BaseModel):
    """All that decides how a raw row is encoded, beside the row itself.

    It is stored with prepared data, checkpoints and bundles, and its digest keys the prepared
    files. The fields that format 1 lacked are left out while unset, so that its keys still hold.
    """

    hash: str = HASH
    written: FileFormat
    columns: list[Column]
    extras: list[Column] = []
    """Columns that only evaluation reads."""
    notations: dict[str, Notation] | None = Field(
        default=None, exclude_if=lambda value: value is None
    )
    """How each raw column writes its numbers and dates, where that is not the plain way.

    It is None until `settle` has run, and in an encoder of format 1.
    """
    synonyms: dict[str, dict[str, str]] = Field(default={}, exclude_if=lambda value: not value)
    """By prepared column: spellings that a format 1 model never saw, and the ones that it did."""
    derivation: Derivation = Field(default=Derivation(), exclude_if=lambda v: v == Derivation())
    expansion: Expansion = Field(default=Expansion(), exclude_if=lambda v: v == Expansion())
    counted: list[Column] = Field(default=[], exclude_if=lambda value: not value)
    """At scoring, the counters and histories that a caller may send in place of ours."""
    request: list[str] = Field(default=[], exclude_if=lambda value: not value)
    """With counters or histories, the columns that identify a request, whose rows see the same
    events. A model keeps those that it began with, whatever it is evaluated by later."""
    optional: list[str] = Field(default=[], exclude_if=lambda value: not value)
    """Raw columns that a file may lack, and that are then missing in all of its rows. The daily
    loop sets these to replay days from before a column was logged. No model's encoder has any."""

    @classmethod
    def for_training(cls, config: Config, like: "Encoder | None" = None) -> Self:
        """The encoder for a config. With `like`, it reads cells by that earlier encoder's rules.

        It has no side tables yet, since those must be read first: see `with_side_tables`.
        """
        data, evaluation = config.data, config.evaluation
        features = feature_columns(config.features)
        roles = {"weight": data.weight, "time": data.time, "position": data.position}
        columns = columns_of_labels(data.all_labels)
        columns += [Column(kind=kind, source=name) for kind, name in roles.items() if name]  # type: ignore[arg-type]
        tracks, request = bool(config.features.keys), []
        if tracks:
            request = like.request if like else evaluation.groups.get("request", [])
            events = event_columns(config.features, data.all_labels)
            events += [Column(kind="id", source=name) for name in request]
            columns += [c for c in dict.fromkeys(events) if c not in columns + features]
        timed = tracks or any(join.as_of for join in data.join)
        extras = [Column(kind="text", source=name) for name in evaluation.slices]
        extras += [
            Column(kind="id", source=n) for names in evaluation.groups.values() for n in names
        ]
        extras = [column for column in dict.fromkeys(extras) if column not in columns + features]
        uses = {
            column.source: "text" if column.values else READINGS.get(column.kind, "number")
            for column in columns + features
        }
        derivation = Derivation.of(data.derive, data.where, uses)
        for name, earlier in like.derivation.columns.items() if like else ():
            if name in derivation.columns:
                derivation.columns[name].in_log = earlier.in_log
        # A label's list gives the label away as surely as the label itself.
        outcomes = [found.column for n, found in data.explode.items() if n in data.label_names]
        for name in set(outcomes) & {name for column in features for name in column.sources}:
            raise UserError(f"features: {name!r} is the list of a label, which scoring lacks.")
        _refuse_leaks(derivation, features, data.label_names + outcomes, data.position)
        rules = like.model_dump(include={"hash", "notations", "synonyms"}) if like else {}
        return cls(
            written=data.file_format,
            columns=columns + features,
            extras=extras,
            derivation=derivation,
            expansion=Expansion(
                explode=data.explode,
                time=data.time if timed else None,
                derived_time=timed and data.time in data.derive,
            ),
            request=request,
            **rules,
        )

    def filtering(self, where: Expression | None) -> Self:
        derivation = self.derivation.model_copy(update={"where": where})
        return self.model_copy(update={"derivation": derivation})

    def with_expansion(self, **changes: Any) -> Self:
        return self.model_copy(update={"expansion": self.expansion.model_copy(update=changes)})

    def only(self, columns: Collection[Column]) -> Self:
        """Returns an encoder for some of this one's columns, which reads no more than they need."""
        kept = {
            key: [c for c in getattr(self, key) if c in columns] for key in ("columns", "extras")
        }
        return self.model_copy(update=kept | {"counted": []})

    def for_scoring(self, features: FeatureSettings) -> Self:
        """Returns an encoder that needs only what the features need, and keeps every row."""
        columns = feature_columns(features)
        request = [Column(kind="id", source=name) for name in self.request]
        extras = [column for column in request if column not in columns]
        if features.has_ranks:  # then a row does need its request
            columns, extras = columns + extras, []
        scoring = self._for_callers(columns, timed=bool(features.keys)).filtering(None)
        return scoring.model_copy(update={"extras": extras, "counted": counted_columns(features)})

    def for_events(self, features: FeatureSettings, labels: list[Label]) -> Self:
        """Returns an encoder for logged rows that are to update the counters and histories."""
        return self._for_callers(event_columns(features, labels), timed=True)

    def _for_callers(self, columns: list[Column], timed: bool) -> Self:
        """A caller may send any column that would be computed, and may leave out the time."""
        if timed and self.expansion.time:
            columns = [*columns, Column(kind="time", source=self.expansion.time, optional=True)]
        derivation = self.derivation.model_copy(update={"as_sent": bool(self.derivation.columns)})
        changed = self.model_copy(
            update={"columns": columns, "extras": [], "derivation": derivation}
        )
        return changed if self.expansion == Expansion() else changed.with_expansion(as_sent=True)

    @property
    def format_1_rules(self) -> bool:
        return self.hash == FORMAT_1_HASH

    def context(self, hints: Hints = NO_HINTS) -> ParseContext:
        return ParseContext(self.written, hints, self.notations, self.format_1_rules)

    @property
    def sources(self) -> list[str]:
        """The columns, raw or derived, that the prepared ones are made from."""
        return list(dict.fromkeys(name for c in self.columns + self.extras for name in c.sources))

    @property
    def used(self) -> list[str]:
        """The sources, and the columns that `where` reads."""
        where = self.derivation.where
        return self.sources + list(where.reads if where else ())

    @property
    def underived(self) -> list[str]:
        """The logged, exploded and joined columns from which all of those can be had."""
        return self.derivation.needed(self.used)[1]

    @property
    def inputs(self) -> list[str]:
        """The log's own columns from which all of those can be had."""
        return self.expansion.needed(self.underived)[1]

    @property
    def candidate_inputs(self) -> list[str]:
        """The inputs of a row that is one candidate, without its request's id and lists."""
        own = self.model_copy(update={"extras": []}).with_expansion(explode={})
        lists = self.expansion.lists
        return [name for name in own.inputs if name not in lists - set(self.expansion.explode)]

    @property
    def wanted(self) -> Wanted:
        """The raw columns to read. Ask `lacking` whether enough of the optional ones were found."""
        derived, underived = self.derivation.needed(self.used)
        made, raw = self.expansion.needed(underived)
        sendable = [name for name in derived if self.derivation.may_be_sent(name)]
        sendable += [column.source for column in self.counted]
        names = list(dict.fromkeys(raw + sendable + made * self.expansion.as_sent))
        labels = (column.source for column in self.columns if column.is_label)
        label = next((name for name in self.derivation.needed(labels)[1] if name in raw), None)
        return Wanted(names, frozenset(names) - self.lacking(raw), label)

    @property
    def outcomes(self) -> list[str]:
        """The columns without which an event would be counted wrongly, and not just passed over."""
        keys = ("id", "time")
        needed = [c.source for c in self.columns if c.kind not in keys and not c.place]
        return needed + list(self.derivation.where.reads if self.derivation.where else ())

    @property
    def meaning(self) -> list[Any]:
        """What the encoded columns stand for, without how the log happens to be written."""
        derivation, derived = self.derivation, self.derivation.needed(self.used)[0]
        expressions = {name: derivation.columns[name].sql for name in derived}
        return [self.columns, expressions, derivation.where and derivation.where.sql]

    def lacking(self, absent: Iterable[str], names: Iterable[str] | None = None) -> set[str]:
        """Those of a log's absent columns without which its rows, or `names`, cannot be encoded."""
        expansion, absent = self.expansion, set(absent) - set(self.optional)
        if names is None:
            names = self.used
            if expansion.as_sent:  # a row that is scored needs no time and no request
                spare = [c for c in self.columns if c.kind == "time"] + self.extras
                names = list(self.derivation.where.reads if self.derivation.where else ())
                names += [n for c in self.columns if c not in spare for n in c.sources]
        unlogged = absent | set(() if expansion.as_sent else expansion.made)
        return expansion.lacking(self.derivation.lacking(names, unlogged), absent)

    @property
    def for_candidates(self) -> Self:
        """The encoder for the rows that `encode_logged` gives.

        What is derived from a request's lists alone is computed before exploding. Doing that for
        each candidate would take time and memory by the square of a list's length.
        """
        if not self.expansion.explode:
            return self
        early = self.derivation.of_whole_lists(self.expansion.made)
        return self.model_copy(update={"derivation": self.derivation.after(early)})

    def encode_logged(
        self,
        frame: pl.DataFrame,
        context: ParseContext,
        also: Iterable[str] = (),
        listless: np.ndarray | bool = False,
    ) -> Iterator[tuple[Expanded, pa.Table]]:
        """Explodes, joins and encodes logged rows, some at a time, and gives both forms of them.

        Problems go into `context` by logged row. `also` names further columns to derive or join.
        """
        names, later = [*self.used, *also], self.for_candidates
        early = set(self.derivation.needed(names)[0]) & later.derivation.done
        lists = (frame[name] for name in self.expansion.lists)
        unlisted = np.all([shared.is_null(cells, context) for cells in lists] if early else [], 0)
        for name in early:
            sent = frame.get_column(name, default=None) if self.derivation.as_sent else None
            cells = self.derivation.apply(frame, [name], context)[name]
            # A candidate that comes without its request's list has no such value, rather than 0.
            if self.derivation.columns[name].reads.keys() & self.expansion.lists:
                unknown = pl.Series(unlisted)
                cells = cells.gather(pl.int_range(len(frame), eager=True).set(unknown, None))
            frame = frame.with_columns(shared.coalesce(sent, cells, context))
        for rows in self.expansion.apply(
            frame, later.derivation.needed(names)[1], context, listless
        ):
            if len(rows.frame):
                table, problems = later.encode(rows.frame, context.hints, context.blocks)
                for row in sorted(problems):
                    reason = self.expansion.with_origin(problems[row])
                    context.problems.setdefault(int(rows.origins[row]), reason)
                yield rows, table

    def encode(
        self, frame: pl.DataFrame, hints: Hints = NO_HINTS, blocks: list[pl.DataFrame] | None = None
    ) -> tuple[pa.Table, dict[int, str]]:
        """Gives an encoded row for each expanded row, and for each bad row the reason why."""
        context = self.context(hints)
        context.blocks = blocks
        arrays = self.arrays(frame, context) | self._sent(frame, context.literal())
        schema = pa.schema(pa.field(n, a.type, a.null_count > 0) for n, a in arrays.items())
        return pa.Table.from_arrays(list(arrays.values()), schema=schema), context.problems

    def _sent(self, frame: pl.DataFrame, context: ParseContext) -> dict[str, pa.Array]:
        names, sent = set(frame.columns), {}
        for column in (column for column in self.counted if column.source in names):
            if not (unsent := shared.is_null(frame[column.source], context)).all():
                (values,) = parse_columns([column], frame, context, self.synonyms).values()
                sent[column.name] = values.take(pa.array(np.arange(len(frame)), mask=unsent))
        return sent

    def arrays(self, frame: pl.DataFrame, context: ParseContext) -> dict[str, pa.Array]:
        if not self.derivation.where:
            return self._arrays(frame, context)
        # An excluded row is not read any further, so what else is wrong with it does not count. It
        # keeps its place, with a copy of another row's values.
        kept = self.derivation.keeps(frame, context)
        rows, own = np.flatnonzero(kept), context.scratch()
        arrays = self._arrays(frame[rows] if len(rows) else frame.clear(1), own)
        if len(rows):
            context.report_from(own, rows)
        places = (np.cumsum(kept) - 1).clip(0)
        return {name: array.take(places) for name, array in arrays.items()} | {KEPT: pa.array(kept)}

    def _arrays(self, frame: pl.DataFrame, context: ParseContext) -> dict[str, pa.Array]:
        columns = self.columns + self.extras
        if not self.derivation.columns:
            return parse_columns(columns, frame, context, self.synonyms)
        frame, computed = (
            self.derivation.apply(frame, self.sources, context),
            self.derivation.computed,
        )
        time = self.expansion.time
        if time and self.expansion.as_sent and self.expansion.derived_time and time in frame:
            frame = dated(frame, time, context)
        raw = [column for column in columns if column.source not in computed]
        rest = [column for column in columns if column.source in computed]
        logged = parse_columns(raw, frame, context, self.synonyms)
        return logged | parse_columns(rest, frame, context.literal(), self.synonyms)


def _refuse_leaks(
    derivation: Derivation, features: list[Column], labels: list[str], position: str | None
) -> None:
    """A feature that is derived from a label, or from the position, is not known at scoring."""
    for name in (name for column in features for name in column.sources):
        derived, raw = derivation.needed([name])
        if used := next((n for n in (*labels, position) if n in derived + raw and n != name), None):
            raise UserError(f"features: {name!r} is derived from {used!r}, which scoring lacks.")
