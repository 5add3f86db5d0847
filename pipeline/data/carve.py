"""Decides which prepared rows are for training, validation and test, and counts them."""

from typing import Any

import numpy as np

from clickrank.pipeline import storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.data.manifest import Manifest, Part, SplitName, parts_of
from clickrank.pipeline.data.split import (
    HIGHEST,
    UNIT,
    Block,
    Rule,
    Segment,
    Split,
    blocks_of,
    in_tasks,
    read_blocks,
)
from clickrank.pipeline.errors import UserError

DEFAULT_SHARE = 0.1
MOST_HELD_OUT_ROWS = 1_000_000
TIME_SAMPLE_ROWS = 1_000_000
FEWEST_DRAWN_BLOCKS = 256


class Splits(storage.Stored):
    train: Split
    valid: Split
    test: Split


def carve(
    data: DataSettings, manifest: Manifest, prepared: str, cache: str, cluster: Cluster
) -> Splits:
    parts = {name: parts_of(files) for name, files in manifest.splits.items()}
    given = {name for name in ("valid", "test") if getattr(data, name)}
    key = storage.digest(prepared, parts, sorted(given), data.split, data.keep_negatives)
    uri = storage.join(cache, f"splits-{key}.json")
    if stored := storage.load(uri, Splits):
        return stored
    rows = sum(part.rows for part in parts["train"])
    cluster.expect(rows)
    default = min(DEFAULT_SHARE, MOST_HELD_OUT_ROWS / rows)
    valid = 0 if "valid" in given else default if data.split.valid is None else data.split.valid
    test = 0 if "test" in given else data.split.test
    if test is None:
        test = 0 if "valid" in given else default
    rules: dict[SplitName, Rule | None]
    if not valid + test:
        rules = {"train": Rule(), "valid": None, "test": None}
    elif data.split.by == "time":
        rules = _by_time(sample_times(prepared, parts["train"], cluster), valid, test)
    else:
        rules = _by_fraction(len(blocks_of(prepared, [Segment(parts=parts["train"])])), valid, test)
    splits: dict[str, Any] = {}
    for name, rule in rules.items():
        rule = Rule() if name in parts and name != "train" else rule
        segments = [Segment(parts=parts.get(name, parts["train"]), rule=rule)] if rule else []
        splits[name] = survey(prepared, segments, bool(data.weight), cluster)
    splits["train"] = downsampled(splits["train"], data, cluster)
    check_trainable(splits["train"], "data.train")
    storage.save(uri, stored := Splits(**splits))
    return stored


def downsampled(whole: Split, data: DataSettings, cluster: Cluster) -> Split:
    if data.keep_negatives == 1:
        return whole
    segments = [segment.model_copy(deep=True) for segment in whole.segments]
    for segment in segments:
        segment.rule.keep_negatives = data.keep_negatives
    kept = survey(whole.folder, segments, bool(data.weight), cluster)
    kept.sampled_out = whole.rows - kept.rows
    return kept


def check_trainable(train: Split, place: str) -> None:
    if not 0 < train.clicked_weight < train.weight:
        found = "only clicks" if train.clicked_weight else "no clicks"
        raise UserError(f"{place}: the {train.rows:,} training rows hold {found}.")


def _by_fraction(blocks: int, valid: float, test: float) -> dict[SplitName, Rule | None]:
    stride = max(1, min(int(2 * DEFAULT_SHARE / (valid + test)), blocks // FEWEST_DRAWN_BLOCKS))
    first, second = (int(share * stride * UNIT) for share in (test, test + valid))
    return {
        "train": Rule(by="fraction", stride=stride, low=second),
        "valid": Rule(by="fraction", stride=stride, low=first, high=second) if valid else None,
        "test": Rule(by="fraction", stride=stride, high=first) if test else None,
    }


def _by_time(times: np.ndarray, valid: float, test: float) -> dict[SplitName, Rule | None]:
    test_from = latest_from(times, test)
    valid_from = latest_from(times[times < test_from], valid / (1 - test))
    return {
        "train": Rule(by="time", high=min(valid_from, test_from)),
        "valid": Rule(by="time", low=valid_from, high=test_from) if valid else None,
        "test": Rule(by="time", low=test_from) if test else None,
    }


def latest_from(times: np.ndarray, share: float) -> int:
    """The time from which about `share` of the rows remain. Equal times stay together."""
    if not share:
        return HIGHEST
    later = times[times > times.min(initial=HIGHEST)]
    if not len(later):
        raise UserError("data.time has too few distinct times to split by; use split.by=fraction.")
    return max(int(np.quantile(times, 1 - share, method="higher")), int(later.min()))


def sample_times(prepared: str, parts: list[Part], cluster: Cluster) -> np.ndarray:
    step = -(-sum(part.rows for part in parts) // TIME_SAMPLE_ROWS)
    tasks = in_tasks(blocks_of(prepared, [Segment(parts=parts)]))
    return np.concatenate(list(cluster.map(_times, ((blocks, step) for blocks in tasks))))


def _times(blocks: list[Block], step: int) -> np.ndarray:
    times = [table["time"].to_numpy() for table in read_blocks(blocks, ["time"])]
    return np.concatenate(times)[::step].copy()


def survey(prepared: str, segments: list[Segment], weighted: bool, cluster: Cluster) -> Split:
    tasks = in_tasks(blocks_of(prepared, segments))
    found = cluster.map(_survey, ((blocks, weighted) for blocks in tasks))
    totals = np.concatenate([np.zeros((0, 4)), *found])
    _, clicks, weight, clicked_weight = totals.sum(axis=0)
    return Split(
        folder=prepared,
        segments=segments,
        counts=totals[:, 0].astype(int).tolist(),
        clicks=clicks,
        weight=weight,
        clicked_weight=clicked_weight,
    )


def _survey(blocks: list[Block], weighted: bool) -> np.ndarray:
    totals = []
    for table in read_blocks(blocks, ["label", "weight"] if weighted else ["label"]):
        clicked = table["label"].to_numpy() == 1
        weight = table["weight"].to_numpy().astype(float) if weighted else np.ones(len(table))
        totals.append((len(table), clicked.sum(), weight.sum(), weight[clicked].sum()))
    return np.array(totals, float)
