"""Compares two runs on the rows that both have scored."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline.config.metrics import LOSS, Metric, ranking_metric
from clickrank.pipeline.errors import UserError, suggestion
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.breakdown import slice_name, slice_numbers
from clickrank.pipeline.evaluation.paired import Paired, PairedRows, compare_rows

SHOWN = ("request_auc", "ndcg@10", "mrr", "group_auc", "auc", "logloss", "rmse", "mae")
"""The metrics that a comparison gives wherever they apply, with those that should decide first."""


class Comparison(NamedTuple):
    """Two runs on the same rows, by one label: over the whole split, and in each slice."""

    split: str
    label: str
    deciding: Metric
    whole: Paired
    slices: dict[tuple[str, str], Paired]


def compare(
    first: str, second: str, split: str | None = None, asked: Metric | None = None
) -> Comparison:
    """With no metric `asked` for, a ranking metric decides if either run knows the requests."""
    runs = first, second
    indexes = [scores.load_index(run) for run in runs]
    split = split or ("test" if any(index.splits["test"].rows for index in indexes) else "valid")
    one, other = (index.splits[split] for index in indexes)

    def refusal(how: str) -> UserError:
        return UserError(
            f"{first} and {second} were scored on different {split} rows ({how}). "
            f"Run `clickrank evaluate` on each with the same data.{split}."
        )

    if one.rows != other.rows:
        raise refusal(f"{one.rows:,} against {other.rows:,}")
    if not one.rows:
        raise UserError(f"{first} has no {split} rows.")
    named = asked.label if asked else None
    labels = [_label(run, i, named, indexes[0]) for run, i in zip(runs, indexes, strict=True)]
    slices = other.slices | one.slices

    def paired() -> Iterator[PairedRows]:
        for tables in scores.in_step(
            scores.read(first, one.files), scores.read(second, other.files)
        ):
            old, new = (i.rows(t, n) for i, t, n in zip(indexes, tables, labels, strict=True))
            if not all(
                np.array_equal(a, b, equal_nan=True) for a, b in zip(old[2:], new[2:], strict=True)
            ):
                raise refusal("their labels, weights or order differ")
            # A slice, user or request column that only one run carried serves both.
            both = pa.table({name: t[name] for t in tables[::-1] for name in t.column_names})
            yield PairedRows(old, new, slice_numbers(both, slices), scores.groups_in(both))

    links = indexes[0].links[labels[0]], indexes[1].links[labels[1]]
    kind, groups = links[0].kind, next(paired()).groups
    if links[1].kind != kind:
        raise refusal(f"one label is a {kind}, and the other is not")
    wanted = [Metric(name) for name in dict.fromkeys([*([asked.name] if asked else []), *SHOWN])]
    metrics = [m for m in wanted if kind in m.facts.kinds and m.facts.within in (None, *groups)]
    if asked and (asked.name == LOSS or metrics[0].name != asked.name):
        raise UserError(f"--metric: {_why_not(asked, kind)}.")
    found = compare_rows(paired, links, metrics, one.rows)
    whole, ranking = found.pop((0, 0)), ranking_metric(kind)
    overall = next(metric for metric in metrics if not metric.facts.within)
    deciding = metrics[0] if asked else ranking if ranking.name in whole.differences else overall
    in_order = {m.name: whole.differences[m.name] for m in metrics if m.name in whole.differences}
    by_slice = {slice_name(slices, key): paired for key, paired in found.items()}
    return Comparison(split, labels[0], deciding, Paired(whole.rows, in_order), by_slice)


def _label(run: str, index: scores.ScoreIndex, named: str | None, base: scores.ScoreIndex) -> str:
    """The run's name for the label to compare, which by default is the base run's main one."""
    if (name := named or base.labels[0]) in index.labels:
        return name
    if named:
        raise UserError(f"--metric: {run} has no label {named!r}.{suggestion(named, index.labels)}")
    return index.labels[0]


def _why_not(metric: Metric, kind: str) -> str:
    if metric.name == LOSS:
        return "runs may weigh their labels differently, so name one, as in labels.NAME.logloss"
    if kind not in metric.facts.kinds:
        return f"a {kind} label has no {metric.name}"
    return f"{metric.name} needs evaluation.{metric.facts.within}; set it, and run `evaluate` again"
