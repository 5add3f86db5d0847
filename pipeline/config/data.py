"""Defines the `data` section: where the logs are, how they are written and how they are split."""

import codecs
import os
import re
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    ValidationError,
    field_validator,
    model_validator,
)

from clickrank.models.settings import Settings, Share
from clickrank.pipeline.config.labels import MOST_LABELS, Label, check_labels
from clickrank.pipeline.config.tracked import as_list

CATALOG_SCHEME = "iceberg://"


def absolute_uri(uri: str) -> str:
    """Checks a path or URI and makes it absolute, because Ray's workers run in another folder."""
    if not uri:
        raise ValueError("is empty")
    scheme, remote, path = uri.partition("://")
    if not remote or scheme == "file":
        return os.path.abspath(os.path.expanduser(path if remote else uri))
    if scheme not in ("s3", "gs"):
        raise ValueError(f"{scheme}:// is not supported; use a path, s3:// or gs://")
    if ":" in path.split("/")[0] or "@" in path.split("/")[0]:
        raise ValueError("put credentials and endpoints in the environment, not in the URI")
    return uri.rstrip("/")


def absolute_source(uri: str) -> str:
    """Does the same as `absolute_uri`, but also accepts a table in an Iceberg catalog."""
    if not uri.startswith(CATALOG_SCHEME):
        return absolute_uri(uri)
    if not re.fullmatch(r"[\w-]+/[^/]+\.[^/]+", uri.removeprefix(CATALOG_SCHEME)):
        raise ValueError(f"name a catalog's table as {CATALOG_SCHEME}CATALOG/NAMESPACE.TABLE")
    return uri


def _listed(value: Any) -> Any:
    # Without this check, pydantic would take a data frame's columns for the names of files.
    if hasattr(value, "columns"):
        raise ValueError(f"is a {type(value).__name__}, not a log's name; write it to Parquet")
    return [value] if isinstance(value, str | os.PathLike) else value


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Uri = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(absolute_uri)]
Source = Annotated[str, BeforeValidator(_path_as_text), AfterValidator(absolute_source)]
Sources = Annotated[list[Source], BeforeValidator(_listed), Field(min_length=1)]
Sql = Annotated[str, Field(min_length=1, max_length=10_000)]
Labels = Annotated[
    list[Label], Field(min_length=1, max_length=MOST_LABELS), AfterValidator(check_labels)
]


def moment_of(text: str) -> datetime:
    """Reads an ISO 8601 date or time. Like a log's times, it is in UTC unless it names a zone."""
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _share_or_date(value: Any) -> Any:
    with suppress(ValueError):
        if isinstance(value, int | float | str) and 0 <= float(value) < 1:
            return float(value)
    with suppress(ValueError):
        moment_of(text := value.isoformat() if isinstance(value, date) else str(value))
        return text
    raise ValueError("must be a share below 1, or a date such as 2024-05-07 or 2024-05-07T12:00")


HeldOut = Annotated[Share | str, BeforeValidator(_share_or_date)]


class FileFormat(Settings):
    """The keys of `data` that say how a log's files and cells are written.

    They are a class of their own because they are needed without the rest of a config: `init` reads
    a log before there is one, and the encoder stores them so that scoring reads cells as training
    did.
    """

    format: Literal["auto", "csv", "jsonl", "parquet", "orc", "avro", "arrow"] = "auto"
    """The format of the log's files. `auto` goes by each file's ending or, where that says nothing,
    by its first bytes.
    """
    columns: list[str] | None = None
    """The names of the columns, in order. Set this only for delimited files with no header."""
    separator: str | None = None
    """What separates the cells of a delimited file. By default it is whichever of tab, comma,
    semicolon, bar, `\\x01` and `::` splits the header.
    """
    quoted: bool = True
    """Whether a cell may be enclosed in double quotes. If false, a quote is ordinary text."""
    escape: Literal["auto", "quote", "backslash"] = Field(
        default="auto", exclude_if=lambda v: v == "auto"
    )
    """How a quote is written inside a quoted cell: `quote` doubles it, and `backslash` puts a
    backslash before it, as Spark does. `auto` takes whichever makes the record well formed.
    """
    encoding: str = "utf-8"
    """The character encoding of text files. A file that is not UTF-8 cannot be cut into pieces, so
    one task reads all of it.
    """
    decimal: Literal["auto", ".", ","] = "auto"
    """The decimal mark of numbers written as text. `auto` accepts either, and reads an ambiguous
    cell such as `1,234` in the way that the training log's other cells show.
    """
    time_format: str | None = None
    """A strftime pattern for times that are not ISO 8601, spelled-out dates or epoch numbers."""
    day_first: bool | None = None
    """Whether the day comes before the month, so that 01/02/2024 is in February. By default the
    order is inferred from the training log, and ambiguous dates are refused if it cannot be.
    """
    missing: list[str] = []
    """Further spellings of a missing cell, such as `NA` in a column of ids or `-1` in a column of
    numbers. They do not apply to labels or row weights.
    """

    @field_validator("separator")
    @classmethod
    def _usable_separator(cls, separator: str | None) -> str | None:
        if separator is None:
            return None
        separator = "\t" if separator == "tab" else separator
        if re.fullmatch(r"\\(t|x[0-9a-fA-F]{2}|[0-7]{3}|u[0-9a-fA-F]{4})", separator):
            separator = codecs.decode(separator, "unicode_escape")
        if not separator or set(separator) & set('"\r\n'):
            raise ValueError("must be one character or more, and no quote or line break")
        return separator

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError as error:
            raise ValueError(str(error)) from None


class SplitSettings(Settings):
    """How validation and test rows are split off from `data.train`.

    These keys apply only to a split that has no files of its own in `data.valid` or `data.test`.
    """

    by: Literal["fraction", "request", "time"] = "fraction"
    """How the held-out rows are chosen. `fraction` draws rows at random, and `request` draws whole
    requests, by `evaluation.request`. `time` takes the latest rows by `data.time` for test, and
    those before them for validation. It is `time` if `valid` or `test` is a date.
    """
    valid: HeldOut | None = None
    """The share of `data.train` to hold out for validation, or the date at which the validation
    rows begin. The default is 0.1, or less where that would be more than a million rows.
    """
    test: HeldOut | None = None
    """The share of `data.train` to hold out for test, or the date at which the test rows begin. The
    default is as for `valid`, but no test rows are held out if `data.valid` is given, or if `valid`
    is a date.
    """

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        dates = [moment_of(value) for value in (self.valid, self.test) if isinstance(value, str)]
        if dates and self.by != "time" and "by" in self.model_fields_set:
            raise ValueError(f"dates need by: time, not by: {self.by}")
        if len(dates) == 2 and dates[0] >= dates[1]:
            raise ValueError("valid must begin before test")
        if sum(share for share in (self.valid, self.test) if isinstance(share, float)) > 0.8:
            raise ValueError("valid and test together may not pass 0.8")
        self.by = "time" if dates else self.by
        return self


class ExplodedList(Settings):
    """A list that has an item for each of a request's candidates. A bare name is its `column`."""

    column: str
    """The column with the lists."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The text at which its cells are split, if they are neither typed nor printed lists."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str | int) else value


def _paired(value: Any) -> Any:
    """A name, or a list of names, is short for a mapping of each name to itself."""
    value = as_list(value)
    plain = isinstance(value, list) and all(isinstance(name, str | int) for name in value)
    return {name: name for name in value} if plain else value


class Join(Settings):
    """A side table, whose columns are added to each row of the log that has the same key."""

    table: Sources
    """The table: a file, glob, folder, table or URI, or a list of them, in any log format."""
    key: Annotated[dict[str, str], BeforeValidator(_paired), Field(min_length=1)]
    """The column, or list of columns, to match rows by. Where the names differ, it maps the log's
    to the table's, as in `{article: article_id}`.
    """
    as_of: str | None = None
    """The table's column with the time from which each of its rows holds. A key may then have many
    rows, and a row of the log takes the latest that is not after its `data.time`.
    """
    prefix: str = ""
    """Text to put before the names of the table's columns, to tell them from the log's."""
    format: str = "auto"
    """As `data.format`, for this table."""
    columns: list[str] | None = None
    """The names of the table's columns, if it is a delimited file with no header."""
    separator: str | None = None
    """As `data.separator`, for this table."""
    encoding: str | None = None
    """As `data.encoding`, which is the default."""

    @model_validator(mode="after")
    def _readable(self) -> Self:
        try:
            self.file_format(FileFormat())
        except ValidationError as error:
            first = error.errors()[0]
            raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None
        return self

    def file_format(self, log: FileFormat) -> FileFormat:
        """How the table is written. Its cells follow the log's conventions, but not its files."""
        own = self.model_dump(include={"format", "columns", "separator"})
        own |= {"encoding": self.encoding or log.encoding, "quoted": True, "escape": "auto"}
        return FileFormat.model_validate(log.model_dump() | own)


class DataSettings(FileFormat):
    """The `data` section: which logs to read, which columns have special roles, and how to split.

    It extends `FileFormat`, so that a user writes the format's keys directly under `data`.
    """

    train: Sources
    """The training log: a file, glob, folder, table or URI, or a list of them."""
    valid: Sources | None = None
    """The validation log: a file, glob, folder, table or URI, or a list of them. By default,
    validation rows are split off from `data.train`.
    """
    test: Sources | None = None
    """The test log: a file, glob, folder, table or URI, or a list of them. By default, test rows
    are split off from `data.train`, unless `data.valid` is given.
    """
    explode: Annotated[dict[str, ExplodedList], BeforeValidator(_paired)] = {}
    """Turns a row for each request into a row for each candidate. It maps new columns to the lists
    that they take their values from, as in `{article: articles_shown}`. Several lists go in step.
    """
    join: list[Join] = []
    """Side tables, which are joined in order after `explode` and before `derive`. Each is a mapping
    with the keys of `data.join`.
    """
    derive: dict[str, Sql] = {}
    """New columns, each computed by an SQL expression such as `rating >= 4` from the row's columns
    and the derived ones before it. Scoring computes them too.
    """
    where: Sql | None = None
    """An SQL condition. Only the rows in which it is true are trained and evaluated on."""
    label: str | None = None
    """The column that says whether the row was clicked. Either this or `labels` is required."""
    labels: Labels | None = None
    """The labels to learn, the main one first. Each is a column's name, or a mapping with the keys
    of `data.labels`. Only the deep models take more than one.
    """
    label_values: tuple[str, str] | None = None
    """The main label's two values, first for no click and then for a click. They are needed only if
    they are not 0/1, -1/1, true/false or yes/no.
    """
    weight: str | None = None
    """The column with each row's weight, which counts in both the loss and the metrics."""
    time: str | None = None
    """The column with each row's time. A split by time, counters, histories and `as_of` need it,
    and `daily` uses it to find a day's latest rows.
    """
    position: str | None = None
    """The column with the place, as a number, at which the row was shown. It explains clicks in
    training, so that the features need not. Scores are for the first position, and do not need it.
    """
    split: SplitSettings = SplitSettings()
    keep_negatives: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share to use of the training rows in which no binary label happened. The loss corrects
    for the dropped rows, so every label's predictions stay true to the whole log.
    """
    allow_copies: bool = False
    """Turns off the search for copied files and rows, so that equal rows may fall on both sides of
    a split. Set it if your rows are equal by chance but are taken for copies.
    """
    max_bad_rows: NonNegativeInt = 0
    """How many unreadable rows may be skipped before the run stops. They are listed, with the
    reasons, in `prepared/_rejects.jsonl`.
    """
    prepared: Uri | None = None
    """A folder for the prepared data, so that runs that read the same columns can share it. By
    default each run keeps its own, in `prepared` under its output.
    """

    @model_validator(mode="after")
    def _can_split(self) -> Self:
        if self.split.by == "time" and not self.time:
            raise ValueError("split.by is time, so data.time must name a column")
        if any(join.as_of for join in self.join) and (not self.time or self.time in self.derive):
            raise ValueError(
                "a join has as_of, so data.time must name a column that is not derived"
            )
        if not (self.label or self.labels):
            raise ValueError("the key data.label is required, or else data.labels")
        main = self.all_labels[0]
        if self.label and self.label != main.name:
            raise ValueError(f"label is {self.label!r}, so that must be the first of labels")
        if self.label_values and (main.kind == "number" or main.out_of):
            raise ValueError("label_values is only for a binary label with no out_of")
        if self.keep_negatives < 1 and all(label.kind == "number" for label in self.all_labels):
            raise ValueError("keep_negatives needs a binary label")
        return self

    @property
    def all_labels(self) -> list[Label]:
        """The labels to learn, the main one first, whichever keys gave them."""
        main, *others = self.labels or [Label(name=self.label or "")]
        return [main.model_copy(update={"values": main.values or self.label_values}), *others]

    @property
    def label_names(self) -> list[str]:
        return [label.name for label in self.all_labels]

    @property
    def one_plain_label(self) -> bool:
        """Whether there is just one label, which is 0 or 1 in every row."""
        main, *others = self.all_labels
        return not others and main.kind == "binary" and not main.out_of

    @property
    def file_format(self) -> FileFormat:
        return FileFormat(**{key: getattr(self, key) for key in FileFormat.model_fields})
