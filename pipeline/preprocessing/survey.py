"""Counts a split's rows and labels, downsamples it, and checks that it can be trained on."""

import numpy as np

from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.split import (
    Block,
    Segment,
    Split,
    blocks_of,
    in_tasks,
    read_blocks,
)
from clickrank.pipeline.preprocessing.targets import LabelTotals, Targets


def survey(prepared: str, segments: list[Segment], targets: Targets, cluster: Cluster) -> Split:
    """Makes a split of the segments, reading their labels to count and sum them."""
    tasks = in_tasks(blocks_of(prepared, segments))
    found = list(cluster.map(_survey, ((blocks, targets) for blocks in tasks)))
    counts = np.concatenate([np.zeros((0, 4)), *(counts for counts, _ in found)])
    _, clicks, weight, impressions = counts.sum(axis=0)
    sums = np.zeros((len(targets.labels), len(LabelTotals.model_fields))) + sum(s for _, s in found)
    totals = list(map(LabelTotals.from_sums, sums))
    if not targets.known_shares and (corrected := targets.with_totals(totals)).known_shares:
        return survey(prepared, segments, corrected, cluster)
    return Split(
        folder=prepared,
        segments=segments,
        counts=counts[:, 0].astype(int).tolist(),
        clicks=round(clicks),
        weight=weight,
        impressions=round(impressions),
        totals=totals,
        reweighted=targets.keep_negatives,
    )


def _survey(blocks: list[Block], targets: Targets) -> tuple[np.ndarray, np.ndarray]:
    counts, sums = [], []
    for table in read_blocks(blocks, targets.columns):
        main, shown = np.nan_to_num(table["label"].to_numpy()), targets.impressions(table)
        clicks = (main != 0).sum() if shown is None else main.sum(dtype=float)
        shown = np.ones(len(table)) if shown is None else shown.astype(float)
        weight = shown @ table["weight"].to_numpy() if targets.weighted else shown.sum()
        counts.append((len(table), clicks, weight, shown.sum()))
        sums.append(targets.totals(table))
    return np.array(counts, float), np.sum(sums, axis=0)


def downsampled(whole: Split, data: DataSettings, cluster: Cluster) -> Split:
    """Keeps every row in which a binary label happened, and `data.keep_negatives` of the others."""
    if data.keep_negatives == 1:
        return whole
    targets, segments = Targets.of(data), [s.model_copy(deep=True) for s in whole.segments]
    for segment in segments:
        segment.rule.keep_negatives, segment.rule.events = data.keep_negatives, targets.events
    if not data.one_plain_label:
        targets.keep_negatives = data.keep_negatives
    kept = survey(whole.folder, segments, targets, cluster)
    kept.sampled_out = whole.rows - kept.rows
    return kept


def check_trainable(train: Split, data: DataSettings, place: str) -> None:
    """Raises unless each label varies among the training rows that have some weight."""
    rows = f"the {train.rows:,} training rows"
    if data.weight and not train.weight and train.rows:
        raise UserError(f"{place}: data.weight is zero in all of {rows}.")
    if data.one_plain_label and not 0 < train.clicks < train.rows:
        raise UserError(f"{place}: {rows} hold {'only' if train.clicks else 'no'} clicks.")
    for label, totals in zip(data.all_labels, train.totals, strict=True):
        if not totals.weight:
            raise UserError(f"{place}: none of {rows} has the label {label.name!r}.")
        if label.kind == "binary" and 0 < totals.sum < totals.weight:
            continue
        if data.one_plain_label:
            which = "unclicked" if totals.sum else "clicked"
            raise UserError(f"{place}: data.weight is zero in every {which} one of {rows}.")
        if totals.variance <= 1e-12 * totals.mean**2:
            raise UserError(
                f"{place}: the label {label.name!r} is {totals.mean:g} in all of {rows}."
            )


def notes_on_labels(train: Split, data: DataSettings) -> list[str]:
    return [
        f"{totals.impossible:,.0f} training rows have {label.name} without {label.given}, and "
        "count as 0. To learn those too, remove its `given`."
        for label, totals in zip(data.all_labels, train.totals, strict=True)
        if totals.impossible
    ]
