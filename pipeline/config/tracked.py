"""Defines the features that are built from the log's earlier rows: counters and histories."""

import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, model_validator

from clickrank.models.settings import Settings

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
LONGEST_SECONDS = 100 * 365 * 86_400
MOST_HALF_LIVES, LONGEST_HISTORY = 8, 1000

Transform = Literal["log", "standard", "none", "bucket", "log+bucket"]


def microseconds(duration: str) -> int:
    return int(Decimal(duration[:-1]) * SECONDS[duration[-1]] * 10**6)


def _checked_duration(text: str) -> str:
    if not re.fullmatch(r"[0-9]{1,10}(\.[0-9]{1,6})?[smhdw]", text):
        raise ValueError(f"{text!r} must be a number and a unit, such as 30s, 5m, 3h, 1d or 2w")
    if not 10**6 <= microseconds(text) <= LONGEST_SECONDS * 10**6:
        raise ValueError(f"{text!r} must be from one second to 100 years")
    return text


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


Duration = Annotated[str, AfterValidator(_checked_duration)]
Names = Annotated[list[str], BeforeValidator(as_list), Field(min_length=1)]


class CounterSettings(Settings):
    """A counter: how often a key was shown lately, and what followed.

    It gives the model several numbers, which say something even of an id that training never saw.
    """

    by: Names
    """The column, or list of columns, whose values make up the key."""
    half_lives: Annotated[
        list[Duration], BeforeValidator(as_list), Field(min_length=1, max_length=MOST_HALF_LIVES)
    ] = ["1h", "1d", "7d"]
    """The times in which an event loses half its weight. Each gives its own numbers."""
    labels: Names | None = None
    """The labels to count. By default all are counted."""
    expected: str | None = None
    """A column that says, from 0 to 1, how likely each row was to be clicked whatever its key, such
    as one over the length of its request. Rates are then measured against its sum.
    """
    smoothing: PositiveFloat = 2.0
    """How strongly a rate is pulled towards the overall one: as many clicks as this are added to
    both those observed and those expected.
    """
    rank: bool = False
    """Whether to add each number's rank among the rows of its request, by `evaluation.request`. Use
    it only if the candidates that you will rank together are like those that the log has together.
    """
    transform: Transform | None = None
    """How the counter's numbers are given to the model, as for a dense feature."""
    name: str | None = None
    """What the names of its numbers begin with. The default is its key's columns, joined by `+`."""

    @property
    def stem(self) -> str:
        return self.name or "+".join(self.by)

    @property
    def age(self) -> str:
        return f"{self.stem}:age"

    def output(self, quantity: str, half_life: str) -> str:
        return f"{self.stem}:{quantity}:{half_life}"

    @property
    def decayed(self) -> list[str]:
        """The names of all its numbers but the age."""
        quantities = [
            "shown",
            "shown_share",
            *(q for x in self.labels or () for q in (x, f"{x}_rate")),
        ]
        return [self.output(q, life) for life in self.half_lives for q in quantities]

    @property
    def ranks(self) -> dict[str, str]:
        """Maps the name of each rank, if it has any, to that of the number that is ranked."""
        return {f"{name}:rank": name for name in (*self.decayed, self.age) if self.rank}

    @property
    def outputs(self) -> list[str]:
        return [*self.decayed, self.age, *self.ranks]


class HistorySettings(Settings):
    """A history: the latest values of an id feature, such as the items that a user last clicked.

    Its ids are looked up in that feature's table, so the model can compare them with the row's own.
    """

    of: str
    """The id feature whose values are listed, which is called the candidate. It is added to
    `features.sparse` if it is not there.
    """
    by: Names | None = None
    """The column, or list of columns, that says whose history it is. Give this or `column`."""
    when: str | None = None
    """A label or a column. Only the rows in which it is true, or above 0, enter the history. By
    default all do.
    """
    column: str | None = None
    """A column that already holds each row's history as a list, in the log or in a side table."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The text at which the cells of `column` are split, if they are not lists."""
    keep: Literal["first", "last"] = "last"
    """Which end of the lists in `column` has the latest values."""
    length: Annotated[int, Field(gt=0, le=LONGEST_HISTORY)] = 50
    """How many of the latest values the model sees."""
    max_age: Duration = "90d"
    """A value leaves a history that is built from the log once it is older than this."""
    pooling: Literal["attention", "mean"] = "attention"
    """With `attention`, a deep model weighs each value by how it bears on the candidate. The
    shallow models always take the mean.
    """
    name: str | None = None
    """The feature's name. The default is `column`, or else one such as `item:history:user`."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.by) == bool(self.column):
            raise ValueError("give either by, to build the history from the log, or column")
        if self.column and self.when:
            raise ValueError("a history that is given as a column takes no when")
        if self.by and (self.separator or self.keep == "first"):
            raise ValueError("separator and keep are only for a history that is given as a column")
        return self

    @property
    def output(self) -> str:
        parts = [self.of, "history", "+".join(self.by or ()), self.when]
        return self.name or self.column or ":".join(filter(None, parts))
