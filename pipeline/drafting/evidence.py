"""Measures, on a sample, how a column relates to the label and to others, to guess its role."""

from typing import Literal

import numpy as np
import polars as pl

from clickrank.pipeline.evaluation import leaks

Outcome = Literal["", "likely", "sure"]

SURE_ROWS = 50
"""If all the rows with some value are clicked, that counts as a leak when it is less likely to
happen by chance than a fair coin is to land heads this many times running.
"""
OUTCOME_AUC = 0.96
"""A play time tells clicks this well. A strong feature, such as age for marriage, does not."""
RARE_SHARE = 0.1
RARE_OUTCOME, COMMON_OUTCOME = (0.75, 3.0), (0.95, 10.0)
"""To count as following the click, an event needs this click rate, and this odds ratio against the
other rows. A common event needs more, since a feature could well have a high rate. Neither needs a
rate of 1, because no log is so clean that every like has its click."""
SORTED_CORRELATION = 0.9
FEWEST_PAIRS, TRIAL_ROWS = 20, 200


def outcome(cells: leaks.Cells, labels: np.ndarray) -> Outcome:
    """How strongly the labels suggest that a column was recorded after the click."""
    if leaks.can_judge(labels):
        # A column also leaks if only clicked rows have a value in it, as with a purchase or its
        # time. Its AUC may still be low, so each such set of rows is tested on its own.
        marks, alone = cells.marks(), cells.auc(labels)
        sure = any(labels[m].all() and labels.mean() ** m.sum() < 0.5**SURE_ROWS for m in marks)
        if sure or alone >= leaks.GIVEAWAY_AUC:
            return "sure"
        if cells.numbers is not None and alone >= OUTCOME_AUC:
            return "likely"
    return "likely" if _follows_click(cells, labels) else ""


def _follows_click(cells: leaks.Cells, labels: np.ndarray) -> bool:
    """Whether the rows with any value but 0 are nearly all clicked."""
    for mark in cells.marks()[: 1 if cells.numbers is None else 2]:
        counts = np.bincount(2 * mark + labels.astype(int), minlength=4) + 0.5
        ratio = counts[0] * counts[3] / (counts[1] * counts[2])
        surely = ratio * np.exp(-2 * np.sqrt((1 / counts).sum()))
        rate = counts[3] / (counts[2] + counts[3])
        least_rate, least_ratio = RARE_OUTCOME if mark.mean() <= RARE_SHARE else COMMON_OUTCOME
        if rate >= least_rate and surely >= least_ratio:
            return True
    return False


def names_clicked_item(column: pl.Series, items: list[pl.Series], labels: np.ndarray) -> bool:
    """Whether the column holds the row's own item, one of `items`, only when it was clicked."""

    def holds(item: pl.Series, rows: np.ndarray) -> float:
        own = column[rows]
        return np.mean(
            (
                own.list.contains(item[rows]) if own.dtype == pl.List else own == item[rows]
            ).to_numpy()
        )

    clicked, unclicked = (np.flatnonzero(labels == value)[:TRIAL_ROWS] for value in (1, 0))
    return leaks.can_judge(labels) and any(
        holds(item, clicked) > 0.9 and holds(item, unclicked) < 0.1 for item in items
    )


def is_sorted(values: np.ndarray) -> bool:
    """Whether the values roughly rise, or fall, with the rows' order."""
    ranks = leaks.codes_of(values)
    return (
        ranks.max() > 0
        and abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > SORTED_CORRELATION
    )


def repeats(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pairs each row with the next one that has the same code."""
    order = np.argsort(codes, kind="stable")
    same = codes[order[1:]] == codes[order[:-1]]
    return order[:-1][same], order[1:][same]


def is_attribute(codes: np.ndarray, ids: list[np.ndarray]) -> bool:
    """Whether this column is the same in all rows of each id, in one of the id columns."""
    unusual = codes != np.bincount(codes).argmax()
    for earlier, later in map(repeats, ids):
        # A rare event is absent from most pairs of rows, so those pairs say nothing.
        telling = unusual[earlier] | unusual[later]
        if (
            telling.sum() >= FEWEST_PAIRS
            and (codes[earlier] == codes[later])[telling].mean() > 0.98
        ):
            return True
    return False


def never_recurs(codes: np.ndarray, moments: np.ndarray) -> bool:
    """Whether the latest rows' ids are almost never those of earlier rows.

    In a thin sample most ids occur only once anyway, so the count is compared with what it would
    be if the rows were in random order.
    """

    def seen(order: np.ndarray) -> int:
        return int(
            np.isin(codes[order[-len(order) // 10 :]], codes[order[: len(order) * 8 // 10]]).sum()
        )

    by_chance = seen(np.random.default_rng(0).permutation(len(codes)))
    return by_chance >= FEWEST_PAIRS and seen(np.argsort(moments, kind="stable")) < 0.01 * by_chance


def excess(fine: np.ndarray, coarse: np.ndarray, labels: np.ndarray) -> float:
    """Measures how much click rates differ among the fine codes within each coarse code.

    The result is a z-score against chance, which is estimated by shuffling the labels within each
    coarse code. With exact values as the fine codes and quantile buckets as the coarse ones, a high
    score means that neighbouring values behave differently, as ids do.
    """

    def gain(shuffled: np.ndarray) -> float:
        residuals = shuffled - (np.bincount(coarse, shuffled) / np.bincount(coarse).clip(1))[coarse]
        return float((np.bincount(fine, residuals) ** 2 / np.bincount(fine).clip(1)).sum())

    draw, order = np.random.default_rng(0), np.argsort(coarse, kind="stable")
    chance = []
    for _ in range(20):
        shuffled = np.empty(len(labels))
        shuffled[order] = labels[np.argsort(coarse + draw.random(len(coarse)))]
        chance.append(gain(shuffled))
    return float((gain(labels) - np.mean(chance)) / (np.std(chance) + 1e-9))


def is_rough(integers: np.ndarray) -> bool:
    """Whether common values are far more frequent than their neighbours, as popular ids are.

    The counts of a real quantity change smoothly from one value to the next.
    """
    values, counts = np.unique(integers, return_counts=True)
    common = np.argsort(-counts)[:30]
    common = common[counts[common] >= 10]
    if len(common) < 5:
        return False
    step = np.gcd.reduce(np.diff(values).astype(np.int64))
    sides = [
        np.searchsorted(values, values[common] + shift).clip(max=len(values) - 1)
        for shift in (-step, step)
    ]
    beside = sum(counts[at] * (np.abs(values[at] - values[common]) == step) for at in sides) / 2
    return bool(np.median(beside / counts[common]) < 0.3)
