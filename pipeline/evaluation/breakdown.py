"""Computes every metric of a scored split, overall and by slice.

A slicing is one way to divide the rows, such as by country, and a slice is one of its values.
Results are keyed by the numbers (slicing, slice). Slicing 0 has a single slice with all the rows.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from clickrank.models.links import Link
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.metrics import METRICS, Metric
from clickrank.pipeline.encoding import numbers, times
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.groups import GroupedRows, group_means
from clickrank.pipeline.evaluation.totals import ScoredRows, Totals, totals_for

MOST_SLICES = 100
MOST_VALUES_COUNTED = 100_000
SLICE_BINS = 1 << 17
OTHER = "(all others)"

Key = tuple[int, int]


class Breakdown(NamedTuple):
    """One label's results on one split: its metrics, and the totals that the report draws."""

    metrics: dict[str, Any]
    totals: Totals


def choose_slices(tables: Iterable[pa.Table], name: str, written: FileFormat) -> list[str]:
    """Returns the commonest values of a slice column, each of which gets a slice of its own.

    Numbers and dates come in their own order, and any other values come commonest first.
    """
    counts: Counter[str] = Counter()
    for table in tables:
        found = table[scores.slice_column(name)].value_counts()
        counts.update(dict(zip(*(column.to_pylist() for column in found.flatten()), strict=True)))
        counts = Counter(dict(counts.most_common(MOST_VALUES_COUNTED)))
    values = sorted(counts, key=lambda value: (-counts[value], value))[:MOST_SLICES]
    for parse in (numbers.parse, partial(times.parse, calendar=True)) if values else ():
        keys = parse(pl.Series(name, values), context := ParseContext(written))
        if not context.problems:
            return [values[index] for index in np.argsort(keys, kind="stable")]
    return values


def slice_numbers(table: pa.Table, slices: dict[str, list[str]]) -> np.ndarray:
    """Returns each row's slice number in each slicing, as an array of shape [row, slicing].

    A value with no slice of its own gets the number after the last, which stands for all others.
    """
    numbers = np.zeros((len(table), 1 + len(slices)), np.int16)
    for index, (name, values) in enumerate(slices.items(), 1):
        found = pc.index_in(table[scores.slice_column(name)], pa.array(values, pa.string()))
        numbers[:, index] = found.fill_null(len(values)).to_numpy()
    return numbers


def each_slice(numbers: np.ndarray, among: np.ndarray) -> Iterator[tuple[Key, np.ndarray]]:
    """Yields the key and the row indexes of each slice that has rows `among` those marked."""
    marked = np.flatnonzero(among)
    for slicing, column in enumerate(numbers.T if len(marked) else ()):
        order = marked[np.argsort(column[marked], kind="stable")]
        found, firsts = np.unique(column[order], return_index=True)
        for number, rows in zip(found.tolist(), np.split(order, firsts[1:]), strict=False):
            yield (slicing, number), rows


def slice_name(slices: dict[str, list[str]], key: Key) -> tuple[str, str]:
    name = list(slices)[key[0] - 1]
    return name, [*slices[name], OTHER][key[1]]


def new_totals(link: Link, key: Key) -> Totals:
    return totals_for(link, SLICE_BINS) if key[0] else totals_for(link)


def group_metrics(config: Config, kind: str) -> list[Metric]:
    """The metrics within groups that a run reports for a label of this kind."""
    return [
        Metric(f"{name}{cutoff}")
        for name, facts in METRICS.items()
        if facts.within in config.evaluation.groups and kind in facts.kinds
        for cutoff in (config.cutoffs if name.endswith("@") else [""])
    ]


def break_down(
    tables: Iterable[pa.Table],
    rows: int,
    scored_in: Callable[[pa.Table], ScoredRows],
    link: Link,
    slices: dict[str, list[str]],
    ranked: list[Metric],
) -> Breakdown:
    """`rows` is how many the tables have, and `ranked` lists the metrics within groups to add."""
    totals = {(0, 0): new_totals(link, (0, 0))}
    groups = {metric.facts.within: GroupedRows(rows) for metric in ranked}
    for table in tables:
        scored, numbers = scored_in(table), slice_numbers(table, slices)
        for key, within in each_slice(numbers, scored.known):
            totals.setdefault(key, new_totals(link, key)).add(scored.take(within))
        for role, grouped in groups.items():
            grouped.add(table[role].to_numpy(), scored, slices=numbers)
    unranked = dict.fromkeys(metric.name for metric in ranked)
    found: dict[Key, dict[str, Any]] = {
        key: total.metrics() | unranked for key, total in sorted(totals.items())
    }
    for role, grouped in groups.items():
        own = [metric for metric in ranked if metric.facts.within == role]
        for key, means in group_means(grouped, own, link).items():
            found[key] |= means
    metrics = found.pop((0, 0))
    for key, sliced in found.items():
        name, value = slice_name(slices, key)
        metrics.setdefault("slices", {}).setdefault(name, {})[value] = sliced
    return Breakdown(metrics, totals[0, 0])
