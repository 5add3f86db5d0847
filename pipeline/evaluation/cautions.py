"""Finds the results that must not pass in silence: worse than a constant, or too good."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.encoding import ids
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.evaluation import leaks
from clickrank.pipeline.evaluation.leaks import Cells
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.split import Split

SAMPLE_ROWS, SAMPLE_CELLS = 20_000, 1_000_000
GOOD_AUC, GOOD_R2 = 0.8, 0.5
"""Below these, no model is too good, and no column explains one that is."""
DOMINANT_AUC, DOMINANT_ERROR_RATIO = 0.9, 3.0
"""A column is suspect at this AUC alone, if all the others together misorder this many times as
many pairs. A column that is only strong, as age is for marriage, has others that agree."""
SURE_RATE = 0.98
"""A column is also suspect if the label holds in this share of the rows that it marks."""


def constant_lead(figures: dict[str, Any]) -> float | None:
    """The best constant's lead over the model, in mean log-likelihood. It may be negative."""
    if (entropy := figures.get("normalized_entropy")) is not None:
        return figures["logloss"] * (1 - 1 / entropy) if entropy else -np.inf
    return None if figures.get("r2") is None else -figures["r2"] / 2


def worse_than_constant(label: str, split: str, figures: dict[str, Any]) -> str:
    if "r2" in figures:
        shown = f"R² is {figures['r2']:.3f}, where a constant gives 0"
    else:
        entropy = figures["normalized_entropy"]
        shown = f"normalized entropy is {entropy:.3f}, where a constant gives 1"
    return f"The model is worse than a constant for {label}: on the {split} rows its {shown}"


def cautions(
    data: DataSettings, fields: Fields, name: str, split: Split, figures: dict[str, dict[str, Any]]
) -> Iterator[str]:
    """Yields a sentence for each finding. `figures` has each label's metrics on the split."""
    for label, found in figures.items():
        if split.rows and not found["rows"]:
            yield f"None of the {name} rows has the label {label}, so it has not been evaluated."
        if (constant_lead(found) or 0) > 0:
            yield (
                f"{worse_than_constant(label, name, found)}. Look for ids that never recur, "
                "extreme row weights, or a change in the log; `clickrank inspect` shows unseen ids."
            )
    good = {
        label: f"{title} of {found[key]:.3f}"
        for label, found in figures.items()
        for key, title, least in (("auc", "AUC", GOOD_AUC), ("r2", "R²", GOOD_R2))
        if (found.get(key) or 0) >= least
    }
    if not good or split.aggregated:
        return
    targets = split.targets(data)
    table = split.sample(
        min(SAMPLE_ROWS, SAMPLE_CELLS // len(fields.features.names)),
        fields.columns + targets.columns,
    )
    for label, result in good.items():
        values = targets.read(table)[label].values
        rows, values = table.filter(~np.isnan(values)), values[~np.isnan(values)]
        if "r2" in figures[label] and len(values):
            values = 1.0 * (values > np.median(values))
        suspects = _suspects(dict(_cells(fields, rows)), values) if leaks.can_judge(values) else ()
        for feature, alone in suspects:
            yield (
                f"The {result} for {label} is suspiciously good: {feature} alone gives an AUC of "
                f"{alone:.3f}. If that column is known only after the item is shown, it leaks the "
                "label, and serving will not have it: remove it from the features."
            )


def _cells(fields: Fields, table: pa.Table) -> Iterator[tuple[str, Cells]]:
    all_bags = fields.named_bags(table)
    for feature in fields.features.sparse:
        sizes, hashes = (bags := all_bags[feature.name]).sizes(), bags.hashes
        if bags.lengths is None:
            yield (
                feature.name,
                Cells(leaks.codes_of(hashes), None, hashes.view("i8") != ids.MISSING),
            )
        else:  # a list that only clicked rows have gives the label away by its length
            yield feature.name, Cells(leaks.codes_of(sizes), None, sizes > 0)
    for number in fields.features.dense:
        values = table[column_of(number).name].to_numpy()
        yield number.name, Cells(leaks.buckets_of(values), values, ~np.isnan(values))


def _suspects(columns: dict[str, Cells], labels: np.ndarray) -> Iterator[tuple[str, float]]:
    odds = {name: leaks.held_out_log_odds(cells.codes, labels) for name, cells in columns.items()}
    summed = sum(scores for scores, _ in odds.values())
    for name, cells in columns.items():
        if (alone := cells.auc(labels)) < GOOD_AUC:
            continue
        # Adding up the other columns' log odds is naive Bayes, which needs no training.
        others = leaks.auc(np.round(summed - odds[name][0], 6), odds[name][1])
        dominant = alone >= DOMINANT_AUC and 1 - others >= DOMINANT_ERROR_RATIO * (1 - alone)
        marks = [mark for mark in cells.marks() if labels[mark].sum() > labels.sum() / 2]
        sure = any(labels[mark].mean() >= SURE_RATE > labels.mean() for mark in marks)
        if alone >= leaks.GIVEAWAY_AUC or dominant or sure:
            yield name, alone
