"""Synthetic days on which the world or the config changes, for the daily loop to live through.

Each replay has a day with flipped labels and one with an emptied column as well.
"""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from tests.support.logs import make_log

MONDAY = datetime(2024, 5, 6, tzinfo=UTC)
LOW, HIGH, ROWS = -1.9, -0.8, 4000
"""The two biases give click rates of about 18% and 33%."""
SETTINGS = {
    "data": {"label": "clicked", "time": "time"},
    "features": {"dense": ["price"], "sparse": ["user", "item"]},
}
WITH_COUPON = {"features.sparse": ["user", "item", "coupon"]}
FLIPPED, EMPTIED = {"clicked": 1 - pl.col("clicked")}, {"item": pl.lit(None, pl.Int64)}


class Step(NamedTuple):
    """What lands before one run of `clickrank daily`."""

    partitions: dict[str, pl.DataFrame]
    markers: list[str]
    bias: float
    """The world's bias on the day that follows, when the model is served."""
    edits: dict = {}
    broken: bool = False
    coupons: bool = False

    def land(self, logs):
        for name, rows in self.partitions.items():
            (logs / name).mkdir(parents=True, exist_ok=True)
            rows.write_csv(logs / name / "part.csv")
        for name in self.markers:
            (logs / name / "_SUCCESS").touch()

    def tomorrow(self):
        """Enough fresh rows that their click rate is the true one."""
        return rows_of(99, self.bias, 40_000, self.coupons)


def name_of(day):
    return f"dt={MONDAY + timedelta(days=day):%Y-%m-%d}"


def rows_of(day, bias=LOW, rows=ROWS, coupons=False):
    """With `coupons`, a tenth of the rows has one in a new column, and is clicked far more."""
    start = int((MONDAY + timedelta(days=day)).timestamp())
    log = make_log(rows, seed=day, bias=bias, start=start)
    if not coupons:
        return log
    draw = np.random.default_rng(1000 + day)
    coupon = pl.Series("coupon", draw.random(rows) < 0.1)
    won = coupon & pl.Series(draw.random(rows) < 0.7)
    return log.with_columns(coupon, clicked=pl.col("clicked") | won.cast(int))


def one_day(day, bias=LOW, rows=ROWS, spoil=None, edits=None, coupons=False):
    log, name = rows_of(day, bias, rows, coupons).with_columns(**spoil or {}), name_of(day)
    return Step({name: log}, [name], bias, edits or {}, bool(spoil), coupons)


def by_hour(day, bias=LOW, rows=8 * ROWS, hours=range(24), spoil=None):
    """The hours from 8 to 20 have five times the rows of the others."""
    log = rows_of(day, bias, rows).with_columns(**spoil or {})
    hour = pl.col("time") // 3600 % 24
    log = log.filter(hour.is_between(8, 19) | (pl.int_range(len(log)) % 5 == 0))
    partitions = {f"{name_of(day)}/hr={h:02}": log.filter(hour == h) for h in hours}
    return Step(partitions, list(partitions), bias, broken=bool(spoil))


def _around(change):
    """Three ordinary days and a flipped one, and then four changed days with an emptied one last.

    Gives the steps, and the number of the first changed one."""
    before = [one_day(0), one_day(1), one_day(2, spoil=FLIPPED), one_day(3)]
    return [*before, *map(change, range(4, 7)), change(7, spoil=EMPTIED)], 4


def shift_up():
    return _around(lambda day, **more: one_day(day, HIGH, **more))


def shift_down():
    """The broken days fall within the change, and last as long as it takes to learn one."""
    steps = [one_day(day, HIGH) for day in range(3)]
    steps += [one_day(3), one_day(4, spoil=EMPTIED), one_day(5), one_day(6)]
    return steps + [one_day(day, spoil=FLIPPED) for day in range(7, 11)], 3


def small_first_day():
    steps = [one_day(0, HIGH, rows=150), one_day(1), one_day(2), one_day(3)]
    return [*steps, one_day(4, spoil=FLIPPED), one_day(5, spoil=EMPTIED)], 0


def hourly(hours=range(24)):
    steps = [by_hour(0, hours=hours)] + [by_hour(day, HIGH, hours=hours) for day in range(1, 4)]
    spoilt = [by_hour(4, HIGH, hours=[h], spoil=s) for h, s in ((9, FLIPPED), (12, EMPTIED))]
    return steps + spoilt, 1


def late_marker():
    """Three hours are taken by their age, and the day's marker lands only with its other hours."""

    def unmarked(day, hours, markers, edits=None):
        return by_hour(day, hours=hours)._replace(markers=markers, edits=edits or {})

    steps = [unmarked(0, [8, 9, 10], [], {"daily.delay_minutes": 0})]
    steps += [unmarked(0, [11, 12, 13], [name_of(0)]), one_day(1), one_day(2, spoil=FLIPPED)]
    return [*steps, one_day(3), one_day(4, spoil=EMPTIED)], 1


def new_column():
    return _around(lambda day, **more: one_day(day, edits=WITH_COUPON, coupons=True, **more))


def new_model():
    return _around(lambda day, **more: one_day(day, edits={"model.name": "deepfm"}, **more))


REPLAYS = {
    "a lasting rise": shift_up,
    "a lasting fall": shift_down,
    "a small first day": small_first_day,
    "hourly, with a 5:1 cycle and a rise": hourly,
    "a late marker": late_marker,
    "a new column": new_column,
    "a change of model": new_model,
}
