"""Scores a split with the sharded model."""

from collections.abc import Iterator
from contextlib import closing
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from clickrank.pipeline import progress
from clickrank.pipeline.config.metrics import LOSS, Metric
from clickrank.pipeline.errors import NotFinite
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.evaluation.groups import GroupedRows, group_means
from clickrank.pipeline.evaluation.totals import ScoredRows, joint_loss, totals_for
from clickrank.pipeline.loading.reader import Reader
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.training.dataloader import DataLoader
from clickrank.pipeline.training.model import ShardedModel

ROWS_BETWEEN_COPIES = 131_072
"""Scores stay on the device until there are this many, since each copy makes the host wait."""


def scored(
    model: ShardedModel, dataloader: DataLoader, reader: Reader, title: str, exact: bool
) -> Iterator[dict[str, ScoredRows]]:
    """This rank's rows for each label, many batches at a time, in order and without padding."""
    model.set_mode(training=False, exact=exact)
    labels = model.layout.labels
    with (
        closing(dataloader.batches(reader)) as batches,
        progress.bar(title, reader.steps) as update,
    ):
        waiting: list[Tensor] = []
        for step in range(1, reader.steps + 1):
            with torch.no_grad():
                output = model.step(batches)
            parts = [output.served, output.as_logged, output.batch.labels, output.batch.weights]
            stacked = torch.stack([part[name] for name in labels for part in parts])
            waiting.append(stacked[:, : output.batch.rows])
            if len(waiting) * reader.local_size >= ROWS_BETWEEN_COPIES or step == reader.steps:
                arrays = np.split(torch.cat(waiting, 1).cpu().numpy(), len(labels))
                yield {name: _rows(model, own) for name, own in zip(labels, arrays, strict=True)}
                waiting.clear()
                update(step)


def _rows(model: ShardedModel, arrays: np.ndarray) -> ScoredRows:
    if not np.isfinite(arrays[:2]).all():
        raise NotFinite("A score")
    rows = ScoredRows(*arrays)
    return rows if model.layout.positions else rows._replace(as_logged=rows.logits)


def validate(model: ShardedModel, dataloader: DataLoader, split: Split) -> dict[str, float | None]:
    """The metrics that training watches, by their paths, over the whole split and on every rank."""
    config, links, ranks = model.config, model.layout.links, model.ranks
    main, watched = model.layout.labels[0], config.watched
    ranked = next((metric for metric in watched if metric.facts.within), None)
    mine, logits = {name: totals_for(link) for name, link in links.items()}, []
    for by_label in scored(
        model, dataloader, dataloader.in_order(split), "Validating", exact=False
    ):
        for name, rows in by_label.items():
            mine[name].add(rows)
        if ranked:
            logits.append(by_label[config.label_of(ranked)].logits.copy())
    figures: dict[str, dict[str, Any]] = {
        name: reduce(lambda a, b: a.merge(b), ranks.gather(totals)).metrics()  # type: ignore[arg-type]
        for name, totals in mine.items()
    }
    weights = [label.weight for label in config.data.all_labels]
    figures[main][LOSS] = joint_loss(figures, links, weights)
    if ranked:
        everyones = ranks.gather_on_first(np.concatenate(logits))
        value = ranks.from_first(lambda: _within_groups(model, split, ranked, everyones))
        figures[config.label_of(ranked)][ranked.name] = value
    return {str(metric): figures[config.label_of(metric)][metric.name] for metric in watched}


def _within_groups(
    model: ShardedModel, split: Split, metric: Metric, logits: list[np.ndarray]
) -> float | None:
    """A group's rows may have been scored on any rank, so the first rank ranks them all."""
    config, grouped, label = model.config, GroupedRows(split.rows), model.config.label_of(metric)
    tables = scores.labelled(config, split, range(split.rows))
    for table, own in scores.in_step(tables, (pa.table({"logit": part}) for part in logits)):
        served, target = (
            own["logit"].to_numpy(),
            scores.target_in(table, model.layout.labels, label),
        )
        groups, whole = table[metric.facts.within].to_numpy(), np.zeros((len(table), 1), np.int16)
        grouped.add(groups, ScoredRows(served, served, *target), slices=whole)
    means = group_means(grouped, [metric], model.layout.links[label])
    return means.get((0, 0), {}).get(metric.name)
