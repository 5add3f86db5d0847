"""Computes the columns of `data.derive`, and which rows `data.where` keeps."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

from clickrank.pipeline.encoding import ids, lists, numbers, shared, times
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.sql import Compiled, compile_sql, first_line
from clickrank.pipeline.encoding.sql_types import DTYPES, BadExpression, Reading
from clickrank.pipeline.errors import UserError, excerpt
from clickrank.pipeline.sources import mixed

MOST_FAILING_ROWS = 100
"""Finding a row that an expression fails on takes a search, so only this many are looked for."""


class Expression(BaseModel):
    """One SQL expression of the config, as the encoder stores it."""

    key: str
    """Its key in the config, for messages."""
    sql: str
    used_as: Reading
    in_log: bool = False
    """Whether the training log has a column of the same name, which this one replaces."""

    numeric: list[str] = []
    """The columns that it tests with IS NULL and that hold numbers or times. `NA` is missing in
    those, while in any other it may be an id."""

    @property
    def compiled(self) -> Compiled:
        try:
            return compile_sql(self.sql, self.used_as)
        except BadExpression as error:
            raise UserError(f"{self.key}: {excerpt(self.sql)} {error}.") from None

    @property
    def reads(self) -> dict[str, Reading]:
        """For each column that it reads, the type in which a derived one should be handed over."""
        undecided = ("ordered", "epoch", "any")
        return {n: "text" if how in undecided else how for n, how in self.compiled.inputs.values()}

    def compute(self, frame: pl.DataFrame, context: ParseContext) -> pl.Series:
        """Gives a value for each row. One that cannot be computed is reported, and is null."""
        expression, inputs, _ = self.compiled
        if expression.meta.is_column():
            cells = frame[next(iter(self.reads))]
            return shared.computed([cells], context, lambda rows, _: rows.to_series())
        typed = [
            shared.computed([frame[name]], context, partial(self._typed, how)).alias(alias)
            for alias, (name, how) in inputs.items()
        ]
        if not typed:
            return self._evaluate(pl.DataFrame(height=len(frame)), context)
        return shared.computed(typed, context, self._evaluate)

    def _typed(self, how: Reading, frame: pl.DataFrame, context: ParseContext) -> pl.Series:
        cells = frame.to_series()
        typed = _read(cells, how, context.for_column(cells.name))
        numeric = how == "any" and cells.name in self.numeric
        return context.without_missing(typed) if numeric else typed

    def _evaluate(self, typed: pl.DataFrame, context: ParseContext) -> pl.Series:
        expression, _, dtype = self.compiled
        pending, done, failed = [typed], [], 0
        while pending:
            rows = pending.pop()
            try:
                done.append(rows.with_columns(result=expression)["result"])
            except pl.exceptions.PolarsError as error:
                if len(rows) > 1:
                    pending += [rows[len(rows) // 2 :], rows[: len(rows) // 2]]
                    continue
                reason = f"{self.key} cannot be computed: {first_line(error)}"
                if (failed := failed + 1) > MOST_FAILING_ROWS:
                    raise UserError(f"{reason}. That is so in over {failed - 1} rows.") from None
                context.problems.setdefault(sum(map(len, done)), reason)
                done.append(pl.Series("result", dtype=dtype).clear(len(rows)))
        values = pl.concat(done)
        if values.dtype.is_float():
            return values.set(~values.is_finite().fill_null(True), None)
        return values.dt.total_seconds(fractional=True) if values.dtype == pl.Duration else values


class Derivation(BaseModel):
    """The derived columns, in the config's order, so that each may use those before it.

    It is part of the encoder, which is how training and scoring come to compute the same columns.
    Only those that something reads are computed, so scoring needs no input of a derived label.
    """

    columns: dict[str, Expression] = {}
    where: Expression | None = None
    as_sent: bool = False
    """Whether a row may bring a derived column itself, as it may at scoring."""
    done: frozenset[str] = Field(default=frozenset(), exclude=True)
    """Derived columns that the rows already have, and that are no longer among `columns`."""

    @classmethod
    def of(cls, derive: Mapping[str, str], where: str | None, uses: Mapping[str, Reading]) -> Self:
        """Checks the expressions. `uses` says how the labels and features read their columns."""
        test = Expression(key="data.where", sql=where, used_as="truth") if where else None
        if test and test.compiled.dtype != pl.Boolean:
            raise UserError(f"data.where: {excerpt(where)} must be true or false in each row.")
        every = list(uses.items())
        uses, columns = {**(test.reads if test else {}), **uses}, {}
        for name, sql in reversed(list(derive.items())):
            found = Expression(key=f"data.derive.{name}", sql=sql, used_as=uses.get(name, "text"))
            if later := next((other for other in found.reads if other in columns), None):
                raise UserError(f"data.derive.{name} uses {later!r}, so it must come after that.")
            found.in_log, uses, columns[name] = name in found.reads, found.reads | uses, found
        expressions = [*columns.values(), *filter(None, [test])]
        every += [use for found in expressions for use in found.compiled.inputs.values()]
        numeric = {name for name, how in every if how not in ("text", "texts", "numbers", "any")}
        for found in expressions:
            tested = (name for name, how in found.compiled.inputs.values() if how == "any")
            found.numeric = sorted(numeric.intersection(tested))
        return cls(columns=dict(reversed(columns.items())), where=test)

    def needed(self, names: Iterable[str]) -> tuple[list[str], list[str]]:
        """Returns the derived columns that `names` depend on, in order, and the raw ones."""
        raw = dict.fromkeys(names)
        derived: list[str] = []
        for name, expression in reversed(self.columns.items()):
            if name in raw:
                del raw[name]
                raw |= dict.fromkeys(expression.reads)
                derived.insert(0, name)
        return derived, list(raw)

    @property
    def computed(self) -> frozenset[str]:
        """The derived columns that are more than another name for a column."""
        return self.done.union(
            n for n, e in self.columns.items() if not e.compiled.expression.meta.is_column()
        )

    def of_whole_lists(self, made: Collection[str]) -> list[str]:
        """The derived columns that read a list, and nothing that is derived or among `made`."""
        return [
            name
            for name, found in self.columns.items()
            if {"texts", "numbers"} & {*found.reads.values()}
            and found.reads.keys().isdisjoint([*made, *self.columns])
            and not found.in_log
        ]

    def after(self, done: Collection[str]) -> Self:
        """What is left to compute for rows that already have these derived columns."""
        rest = {name: found for name, found in self.columns.items() if name not in done}
        return self.model_copy(update={"columns": rest, "done": frozenset(done)})

    def may_be_sent(self, name: str) -> bool:
        """A column that replaces one of the log's cannot be told from it, so is always computed."""
        return self.as_sent and not self.columns[name].in_log

    def lacking(self, names: Iterable[str], absent: Collection[str]) -> set[str]:
        """Those of the `absent` columns without which `names` cannot be had."""
        needed = set(names)
        for name, expression in reversed(self.columns.items()):
            if name in needed and (name in absent or not self.may_be_sent(name)):
                needed = (needed - {name}) | set(expression.reads)
        return needed & set(absent)

    def apply(
        self, frame: pl.DataFrame, names: Iterable[str], context: ParseContext
    ) -> pl.DataFrame:
        """Adds the derived columns that `names` need."""
        derived, computed = self.needed(names)[0], self.computed
        for place, name in enumerate(derived):
            context = replace(context, computed=computed & {*self.done, *derived[:place]})
            sent = frame.get_column(name, default=None) if self.may_be_sent(name) else None
            if sent is None or (unsent := shared.is_null(sent, context)).all():
                frame = frame.with_columns(self.columns[name].compute(frame, context).alias(name))
            elif unsent.any():
                values = self.columns[name].compute(
                    frame[rows := np.flatnonzero(unsent)], own := context.scratch()
                )
                context.report_from(own, rows)
                spread = values.gather((np.cumsum(unsent) - 1).clip(0))
                frame = frame.with_columns(shared.coalesce(sent, spread, context))
        return frame

    def keeps(self, frame: pl.DataFrame, context: ParseContext) -> np.ndarray:
        """Marks the rows where `where` is true, and those where it could not be computed."""
        assert self.where
        own = context.scratch()
        frame = self.apply(frame, self.where.reads, own)
        own = replace(own, computed=self.computed)
        kept = shared.parsed([self.where.compute(frame, own)], own.literal(), _is_true)
        kept[list(own.problems)] = True
        context.problems |= own.problems
        return kept


def _is_true(frame: pl.DataFrame, context: ParseContext) -> np.ndarray:
    return _read(frame.to_series(), "truth", context).fill_null(False).to_numpy()


def _read(cells: pl.Series, how: Reading, context: ParseContext) -> pl.Series:
    """Reads cells with the parsers that features use, so that a missing one is always null."""
    if how in ("texts", "numbers"):
        lengths, items = lists.split(cells, None, context)
        values = _read(items, "text" if how == "texts" else "number", own := context.scratch())
        ends = np.cumsum(lengths)
        for item, reason in own.problems.items():
            context.problems.setdefault(int(np.searchsorted(ends, item, "right")), reason)
        return mixed.as_lists(values, lengths)
    if how in ("text", "any"):
        if cells.dtype.is_integer() and not context.written.missing:  # there is nothing to tidy
            return cells.cast(pl.String)
        if "list" in mixed.by_type(cells):  # only IS NULL has a use for a list as text
            return mixed.to_text(cells)
        return ids.canonical(ids.as_text(cells, context), context).replace("", None)
    if how in ("time", "epoch"):
        strict = how == "time"
        moments = pl.Series(times.parse(cells, context if strict else context.scratch(), strict))
        return moments.replace(times.MISSING, None).cast(DTYPES[how])
    if how == "ordered":
        values = _read(cells, "number", own := context.scratch())
        if own.problems:  # the cells that are not numbers must be times
            unread = pl.int_range(len(cells), eager=True).set(values.is_not_null(), None)
            _read(cells.gather(unread), "time", context)
        return values
    parsed = (numbers.parse(_widened(part), context) for part in context.scalars(cells, pl.Float64))
    values = pl.Series(reduce(np.fmax, parsed), nan_to_null=True)
    large = (values.abs() >= mixed.EXACT_FLOATS).fill_null(False)
    if how == "truth":
        return values != 0
    if how == "integer":
        whole = values.cast(pl.Int64, strict=False)
        if large.any():
            exact = _read(cells, "text", context).cast(pl.Int64, strict=False)
            context.report(cells, large & exact.is_null(), "does not fit in a BIGINT")
            whole = exact.zip_with(large, whole)
        return whole
    reason = "is too large to compute with exactly; write CAST(... AS BIGINT) around the column"
    context.report(cells, large & values.is_finite(), reason)
    return values


def _widened(cells: pl.Series) -> pl.Series:
    """A float32 0.7 must equal an expression's 0.7, but a plain cast would leave it just below."""
    return cells.cast(pl.String).cast(pl.Float64) if cells.dtype == pl.Float32 else cells
