"""Decides which prepared rows are for training, validation and test."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np

from clickrank.pipeline import progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config.data import DataSettings, moment_of
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.times import shown
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing import copies
from clickrank.pipeline.preprocessing.manifest import SPLITS, Manifest, Part, SplitName, parts_of
from clickrank.pipeline.preprocessing.split import (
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
from clickrank.pipeline.preprocessing.survey import (
    check_trainable,
    downsampled,
    notes_on_labels,
    survey,
)
from clickrank.pipeline.preprocessing.targets import Targets

EPOCH, MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
DEFAULT_SHARE = 0.1
MOST_HELD_OUT_ROWS = 1_000_000
TIME_SAMPLE_ROWS = 1_000_000
FEWEST_DRAWN_BLOCKS = 256
MOST_COPIED = 0.5
"""A held-out split is refused if more than this share of it is copies of rows already seen.

Such a split was evidently drawn from the training rows.
"""


class Splits(storage.Stored):
    """The three splits of a run.

    Making them takes passes over the prepared rows, to count them and to look for copies, so the
    result is stored and reruns load it. A split that the run does not use has no rows.
    """

    train: Split
    valid: Split
    test: Split
    notes: list[str] = []
    """Messages about copies and labels. They are stored so that every rerun can print them."""


def make_splits(
    data: DataSettings, manifest: Manifest, prepared: str, cache: str, cluster: Cluster
) -> Splits:
    """Returns the splits, from the `cache` folder if they were computed before.

    `data` says which held-out splits are split off from the training files. If the manifest has
    files for a held-out split, that split takes those files instead.
    """
    given = [name for name in ("valid", "test") if getattr(data, name)]
    files = {name: [(f.uri, f.parts) for f in listed] for name, listed in manifest.splits.items()}
    how = [data.split, data.keep_negatives, data.allow_copies, manifest.encoder.hash]
    # These are added only where set, so that the splits that format 1 stored are still found.
    how += [data.labels] if data.labels else []
    how += [manifest.config.evaluation.request] if data.split.by == "request" else []
    uri = storage.join(cache, f"splits-{storage.digest(prepared, files, given, how)}.json")
    splits = storage.load(uri, Splits)
    if splits is None or not _is_whole(splits, prepared):
        storage.save(uri, splits := _compute_splits(data, manifest, prepared, cluster))
    for note in splits.notes:
        progress.say(note)
    return splits


def _is_whole(splits: Splits, prepared: str) -> bool:
    """Says whether the lists of rows to leave out still exist. They go with the prepared folder."""
    rules = (segment.rule for split in (splits.valid, splits.test) for segment in split.segments)
    return all(storage.find(storage.join(prepared, rule.without)) for rule in rules if rule.without)


def held_out_shares(data: DataSettings, rows: int) -> dict[SplitName, float | str]:
    """For validation and test, the share of `data.train` to hold out, or its first date."""
    default, split = min(DEFAULT_SHARE, MOST_HELD_OUT_ROWS / rows), data.split
    valid = default if split.valid is None else split.valid
    test = (
        (0 if data.valid or isinstance(valid, str) else default)
        if split.test is None
        else split.test
    )
    return {"valid": 0 if data.valid else valid, "test": 0 if data.test else test}


def _compute_splits(
    data: DataSettings, manifest: Manifest, prepared: str, cluster: Cluster
) -> Splits:
    parts = parts_of(manifest.splits["train"])
    cluster.expect(sum(part.rows for part in parts))
    # A run that began under format 1 must go on with the splits that it had.
    guarded = not manifest.encoder.format_1_rules and not data.allow_copies
    if guarded:
        copies.refuse_copied_files(manifest.files)
    request = manifest.config.evaluation.groups.get("request", [])
    rules, notes = _rules(data, request, parts, prepared, guarded, cluster)
    targets = Targets.of(data)
    found: dict[SplitName, Split] = {}
    for name, rule in rules.items():
        named = name != "train" and name in manifest.splits
        rule, own = (Rule(), parts_of(manifest.splits[name])) if named else (rule, parts)
        segments = [Segment(parts=own, rule=rule)] if rule else []
        found[name] = survey(prepared, segments, targets, cluster)
        if named:
            others, shared = _earlier_splits(manifest, name)
            found[name], dropped = without_copies(
                found[name], others if guarded else [], targets, f"data.{name}", cluster
            )
            notes += shared + dropped
    train = downsampled(found["train"], data, cluster)
    check_trainable(train, data, "data.train")
    notes += notes_on_labels(train, data)
    return Splits(train=train, valid=found["valid"], test=found["test"], notes=notes)


def _rules(
    data: DataSettings,
    request: list[str],
    parts: list[Part],
    prepared: str,
    guarded: bool,
    cluster: Cluster,
) -> tuple[dict[SplitName, Rule | None], list[str]]:
    """Returns the rule for each split's rows of `data.train`, and any message about copies."""
    valid, test = held_out_shares(data, sum(part.rows for part in parts)).values()
    if not (valid or test):
        return {"train": Rule(), "valid": None, "test": None}, []
    if isinstance(valid, str) or isinstance(test, str) or data.split.by == "time":
        # Copies have equal times, and equal times stay together.
        return _by_time(sample_times(prepared, parts, cluster), valid, test), []
    blocks = len(blocks_of(prepared, [whole := Segment(parts=parts)]))
    together = [Column(kind="id", source=name).name for name in request]
    if data.split.by == "request":  # a row's copies have its request, so they stay together
        return _by_fraction(0, valid, test, together=together), []
    if not guarded or (copied := copies.within(prepared, whole, cluster)) is None:
        return _by_fraction(blocks, valid, test), []
    note = (
        f"{copied.share:.0%} of the rows of data.train have exact copies, more than chance "
        "explains. Each row's copies stay on one side of the split."
    )
    return _by_fraction(blocks, valid, test, common=copied.common), [note]


def _earlier_splits(manifest: Manifest, name: SplitName) -> tuple[list[Segment], list[str]]:
    """Returns the rows of the splits before this one, which the model has already met, and notes.

    An earlier split that names one of this split's own files is left out, and gets a note instead.
    """
    own, segments, notes = {storage.identity(f.uri) for f in manifest.splits[name]}, [], []
    for other in SPLITS[: SPLITS.index(name)]:
        files = manifest.splits.get(other, [])
        if twice := next((f.uri for f in files if storage.identity(f.uri) in own), None):
            notes.append(
                f"{twice} is in both data.{other} and data.{name}, so {name} scores too well."
            )
        elif files:
            segments.append(Segment(parts=parts_of(files)))
    return segments, notes


def without_copies(
    held_out: Split, others: list[Segment], targets: Targets, place: str, cluster: Cluster
) -> tuple[Split, list[str]]:
    """Returns the held-out split without its copies of rows in `others`, and a note if it had any.

    Raises if most of its rows are copies.
    """
    (segment,) = held_out.segments
    if (
        rest := copies.segment_without_copies(held_out.folder, segment, others, cluster)
    ) is segment:
        return held_out, []
    kept = survey(held_out.folder, [rest], targets, cluster)
    found = f"{place}: {held_out.rows - kept.rows:,} of {held_out.rows:,} held-out rows are"
    found += " exact copies of rows that the model was fitted on"
    if kept.rows < (1 - MOST_COPIED) * held_out.rows:
        raise UserError(
            f"{found}, so they cannot judge it. "
            "If they are equal by chance, set data.allow_copies=true."
        )
    return kept, [f"{found}, and are left out of its metrics."]


def _by_fraction(
    blocks: int, valid: float, test: float, **placing: Any
) -> dict[SplitName, Rule | None]:
    """Makes the rules of a split by fraction.

    `placing` has the keys of a `Rule` that keep equal rows, or a request's rows, together. Any
    block may then have held-out rows, so the stride is 1.
    """
    stride = max(1, min(int(2 * DEFAULT_SHARE / (valid + test)), blocks // FEWEST_DRAWN_BLOCKS))
    stride = 1 if placing else stride
    first, second = (int(share * stride * UNIT) for share in (test, test + valid))
    rule = partial(Rule, by="fraction", stride=stride, **placing)
    return {
        "train": rule(low=second),
        "valid": rule(low=first, high=second) if valid else None,
        "test": rule(high=first) if test else None,
    }


def _by_time(
    times: np.ndarray, valid: float | str, test: float | str
) -> dict[SplitName, Rule | None]:
    test_from = _start(times, test, "test")
    before_test = times[times < test_from]
    if not isinstance(valid, str):
        valid /= len(before_test) / len(times) if isinstance(test, str) else 1 - test
    valid_from = _start(before_test, valid, "valid")
    return {
        "train": Rule(by="time", high=min(valid_from, test_from)),
        "valid": Rule(by="time", low=valid_from, high=test_from) if valid else None,
        "test": Rule(by="time", low=test_from) if test else None,
    }


def _start(times: np.ndarray, held_out: float | str, name: SplitName) -> int:
    """Returns the time at which a held-out split begins, given its share or its date."""
    if not isinstance(held_out, str):
        return latest_from(times, min(held_out, 1))
    start = (moment_of(held_out) - EPOCH) // MICROSECOND
    if not times.min() < start <= times.max():
        first, last = shown(times.min()), shown(times.max())
        raise UserError(
            f"data.split.{name}: {held_out} leaves no rows on one side. The rows to split run from "
            f"{first} to {last}, in UTC."
        )
    return start


def latest_from(times: np.ndarray, share: float) -> int:
    """Returns the time from which about `share` of the rows remain. Equal times stay together."""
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
