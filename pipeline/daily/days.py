"""Prepares a day's files, and arranges prepared days into rows to train on and to hold out."""

from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily.partitions import Partition
from clickrank.pipeline.daily.periods import Period, period_of
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.features import counted
from clickrank.pipeline.features.tracking import Tracking
from clickrank.pipeline.preprocessing import splitting
from clickrank.pipeline.preprocessing.logs import snapshots_of
from clickrank.pipeline.preprocessing.manifest import Part, PreparedFile, parts_of, prepared_folder
from clickrank.pipeline.preprocessing.prepare import check_found, prepare_files
from clickrank.pipeline.preprocessing.side_tables import check_matched, report_unmatched
from clickrank.pipeline.preprocessing.split import Rule, Segment, Split
from clickrank.pipeline.preprocessing.survey import survey
from clickrank.pipeline.preprocessing.targets import Targets
from clickrank.pipeline.sources.packs import packs_of

LEAST_OF_SHARE, MOST_HELD_OUT = 0.25, 0.5


class PreparedDay(BaseModel):
    """A day's prepared files. They can be trained on again after its raw files have expired."""

    name: str
    signature: str
    period: Period = Period()
    files: list[PreparedFile] = []
    """A release of format 1 did not record these."""
    snapshots: dict[str, str] = {}


class TrainedDay(PreparedDay):
    rows: Split
    """All of its rows that downsampling keeps, with their counters. Ids are counted over these."""


def prepare_day(
    config: Config,
    encoder: Encoder,
    day: Partition,
    before: Period | None,
    cluster: Cluster,
    optional: set[str] | None = None,
) -> PreparedDay:
    """`before` is the latest accepted day's period. The day may lack the `optional` columns."""
    lenient = encoder.model_copy(update={"optional": sorted(optional or ())})
    files = list(prepare_files(config, lenient, list(packs_of(day.files)), cluster).values())
    check_found(files, day.name)
    report_unmatched(config, encoder, files, day.name)
    if not optional:
        check_matched(config, encoder, files)
    return PreparedDay(
        name=day.name,
        signature=day.signature,
        period=period_of(day.name, _times(config, parts_of(files), cluster), before),
        files=files,
        snapshots=snapshots_of(day.files),
    )


def dispensable(encoder: Encoder) -> set[str]:
    """The log's columns without which a row would only have missing values, and not wrong ones.

    A label that is derived from an absent column might come out as 0, so it needs its columns.
    """
    derivation = encoder.derivation
    needed = list(derivation.where.reads if derivation.where else ())
    for column in encoder.columns:
        may_lack = column.place and column.source not in derivation.columns
        if column.kind in ("time", "weight") or (column.is_label and not may_lack):
            needed += column.sources
    return set(encoder.inputs) - set(encoder.expansion.needed(derivation.needed(needed)[1])[1])


class Arranged(NamedTuple):
    """Some days' rows, with their counters. The last day's latest rows are held out."""

    days: list[PreparedDay]
    wholes: list[Split]
    """All the rows of each day."""
    earlier: Segment
    latest: Segment
    counted: str | None

    def training_segments(self, days: int) -> list[Segment]:
        """The rows of the last so many days, without those that are held out."""
        return [*(whole.segments[0] for whole in self.wholes[-days:-1]), self.earlier]


def arrange(
    config: Config, encoder: Encoder, days: list[PreparedDay], base: str | None, cluster: Cluster
) -> Arranged:
    """Any counters and histories go on from the state of the pass `base`."""
    prepared, targets, state = prepared_folder(config), Targets.of(config.data), None
    wholes = [Segment(parts=parts_of(day.files)) for day in days]
    earlier, latest = _hold_out(config, wholes[-1].parts, cluster)
    if tracking := Tracking.of(config, encoder.request):
        parts = [part for whole in wholes for part in whole.parts]
        state = counted.count(tracking, prepared, parts, [*wholes[:-1], earlier], cluster, base)
        earlier, latest, *wholes = (
            counted.with_counted(s, state) for s in (earlier, latest, *wholes)
        )
    splits = [survey(prepared, [whole], targets, cluster) for whole in wholes]
    return Arranged(days, splits, earlier, latest, state)


def _times(config: Config, parts: list[Part], cluster: Cluster) -> np.ndarray | None:
    if not config.data.time:
        return None
    return splitting.sample_times(prepared_folder(config), parts, cluster)


def _hold_out(config: Config, parts: list[Part], cluster: Cluster) -> tuple[Segment, Segment]:
    """Splits a day into its earlier and its latest rows, by `data.time` or else by row order.

    Row order also decides if the times are too coarse to cut near the wanted share, as dates are.
    """
    rows = sum(part.rows for part in parts)
    share = min(config.daily.holdout, splitting.MOST_HELD_OUT_ROWS / rows)
    rule, cut = Rule(by="order"), rows - max(int(rows * share), 1)
    if (times := _times(config, parts, cluster)) is not None and times.min() < times.max():
        moment = splitting.latest_from(times, share)
        if LEAST_OF_SHARE * share <= np.mean(times >= moment) <= max(MOST_HELD_OUT, 1.5 * share):
            rule, cut = Rule(by="time"), moment
    return (
        Segment(parts=parts, rule=rule.model_copy(update={"high": cut})),
        Segment(parts=parts, rule=rule.model_copy(update={"low": cut})),
    )
