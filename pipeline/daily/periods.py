"""Places a partition in the daily and weekly cycle, and counts partitions in whole days."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol, TypeVar

import numpy as np
from pydantic import BaseModel

HOUR = 3_600_000_000
DATE = r"(?<!\d)((?:19|20)\d\d)(?:\D{1,8}(\d\d?)\D{1,8}(\d\d?)(?!\d)|(\d\d)(\d\d))"
HOUR_AFTER_DATE = r"[T/ _-]?(\d\d)(?!\d)"
HOUR_KEY = r"(?i)(?<![a-z])(?:hour|hr|hh|h)[=_-]?(\d\d?)(?!\d)"
SHORT_HOURS, NEXT_WITHIN_HOURS = 12, 20
WEEKS_REMEMBERED = 2


class Period(BaseModel):
    """The time that a partition covers, as far as its name or its rows tell."""

    start: float | None = None
    """In hours. Only differences matter, so a name such as `day=12` gives one too."""
    hour: int | None = None
    """The hour of day at which it starts, if a day has several partitions."""
    short: bool = False
    """Whether its rows span less than half a day."""

    def is_weeks_after(self, other: "Period") -> bool:
        """Whether `other` is at the same hour of the same weekday, in one of the last weeks."""
        if self.start is None or other.start is None or self.hour != other.hour:
            return False
        weeks, days = divmod(round((self.start - other.start) / 24), 7)
        return not days and 0 < weeks <= WEEKS_REMEMBERED


def period_of(name: str, times: np.ndarray | None = None, before: Period | None = None) -> Period:
    """Reads the period from the name where it can, and otherwise from a sample of the rows' times.

    Rows that span only a few hours may be a day that was cut short. They count as one of a day's
    several partitions only if the partition `before` was like that too.
    """
    midnight, hour = _named(name)
    start, short = None if midnight is None else midnight + (hour or 0), False
    if times is not None:
        first, last = (np.quantile(times, [0.01, 0.99]) / HOUR).tolist()
        short = last - first < SHORT_HOURS
        if hour is None and short and before and before.short:
            follows = before.start is not None and abs(first - before.start) < NEXT_WITHIN_HOURS
            if follows or before.hour is not None:
                start, hour = first, int(first + 0.1) % 24
        start = first if start is None else start
    if start is None and (numbers := re.findall(r"\d{1,9}", re.sub(HOUR_KEY, "", name))):
        start = 24 * int(numbers[-1]) + (hour or 0)
    return Period(start=start, hour=hour, short=short)


def _named(name: str) -> tuple[float | None, int | None]:
    """The start of the date in the name, in hours, and the hour in the name."""
    midnight, hour = None, re.search(HOUR_KEY, name)
    if date := re.search(DATE, name):
        with suppress(ValueError):  # digits that only look like a date
            year, month, day = map(int, filter(None, date.groups()))
            midnight = datetime(year, month, day, tzinfo=UTC).timestamp() / 3600
            hour = hour or re.match(HOUR_AFTER_DATE, name[date.end() :])
    return midnight, int(hour[1]) if hour and int(hour[1]) < 24 else None


class HasPeriod(Protocol):
    period: Period


Dated = TypeVar("Dated", bound=HasPeriod)


def last_days(partitions: Sequence[Dated], days: int) -> list[Dated]:
    """The latest partitions, as many as have no hour of day more than `days` times."""
    seen: Counter[int | None] = Counter()
    for place in reversed(range(len(partitions))):
        seen[hour := partitions[place].period.hour] += 1
        if seen[hour] > days:
            return list(partitions[place + 1 :])
    return list(partitions)


def days_in(partitions: Sequence[HasPeriod]) -> int:
    """How many days the partitions reach into."""
    return max(Counter(partition.period.hour for partition in partitions).values(), default=0)
