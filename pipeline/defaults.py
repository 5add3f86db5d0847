"""Settings chosen from the log, for the keys that the user left out."""

import math
import re
from collections.abc import Mapping
from typing import Any

from clickrank.models.catalogue import LogSize, spec_of
from clickrank.pipeline import devices
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed, flatten
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.fields import id_fields
from clickrank.pipeline.preprocessing.glance import NOTHING_SEEN, Glance
from clickrank.pipeline.preprocessing.split import Split

LARGE_LOG_ROWS = 500_000
ROWS_TO_TRAIN_ON = 3_000_000
"""A smaller log is repeated until about this many rows have been seen."""
MOST_EPOCHS = 12
EPOCHS_WITH_A_GAIN = 6
"""With `model.vector_gain`, a model learns all that it can in about half the epochs."""
FEWEST_STEPS = 900
"""A tiny log gets more epochs than that, since six would be too few steps to learn anything."""
MIN_COUNT = 3
MOST_ROWS_ON_CPUS, MOST_ROWS_A_GPU, LARGEST_BATCH = 4096, 16_384, 131_072
"""Limits on the default batch. Past the first, a CPU gets no faster."""
FEWEST_SLICES, MOST_SLICES, FEWEST_ROWS_A_SLICE, ROWS_A_SLICE = 8, 64, 32, 2048
STEPS_ON_AGGREGATED_ROWS = 3000
"""An aggregated log gets as many steps as its impressions would have, up to this many."""
CLICKS_FOR_BUCKETS = 2000
VALIDATIONS_IN_ONE_EPOCH = 4
ROWS_BETWEEN_VALIDATIONS = 5_000_000
MOST_TABLE_RATE_ON_A_LARGE_LOG = 0.05


def choose(
    config: Config,
    train: Split,
    gpus: int | None = None,
    seen: Glance = NOTHING_SEEN,
) -> dict[str, Any]:
    """A value for every key that has no fixed default. docs/training.md gives the reasons."""
    spec, features, given = spec_of(config.model.name), config.features, config.train
    # The model follows the impressions, and only the schedule follows the rows that hold them.
    rows, shown, clicks = train.rows, train.impressions, train.clicks
    large, binary = shown > LARGE_LOG_ROWS, config.data.all_labels[0].kind == "binary"
    rarer_class = max(min(clicks, shown - clicks if binary else shown // 2), 1)
    # Buckets cost a lookup each. A deep model can learn their curves from a large log anyway.
    buckets = rarer_class >= CLICKS_FOR_BUCKETS and not (spec.deep and large)
    transform = "log+bucket" if buckets or not features.sparse else "log"
    numbers = {i: feature for i, feature in enumerate(features.dense) if not feature.size}
    # Among ids, a deep model gains from buckets only where each exact value has a meaning.
    continuous = seen.continuous if spec.deep and features.sparse else set()
    transforms = {
        f"features.dense.{i}.transform": "log" if feature.name in continuous else transform
        for i, feature in numbers.items()
    }
    # A counter has many numbers, and a deep model overfits their buckets. It needs one id, though.
    unbucketed = spec.deep and (features.sparse or numbers)
    for place in range(len(features.counters)):
        transforms[f"features.counters.{place}.transform"] = "log" if unbucketed else transform
    fields = len(id_fields(filled(config, transforms).features.flat))
    ids = max(fields + sum(length - 1 for length in seen.lengths.values()), 1)
    width = sum(feature.size or 1 for feature in features.dense) + len(features.counted)
    of_model = spec.defaults(LogSize(shown, fields, large, ids, rarer_class, width))
    has_gain = (config.model.vector_gain or of_model.get("model.vector_gain", 1)) > 1
    batch = given.batch_size or _batch_size(rows)
    if not given.batch_size and _batch_size(rows, LARGEST_BATCH) > batch:
        gpus = devices.gpu_count(given) if gpus is None else gpus  # this takes seconds
        batch = _batch_size(rows, _within(gpus * MOST_ROWS_A_GPU, batch, LARGEST_BATCH))
    epochs, steps = given.epochs or _epochs(rows, batch, has_gain), -(-rows // batch)
    validations = _within(rows // ROWS_BETWEEN_VALIDATIONS, 1, VALIDATIONS_IN_ONE_EPOCH)
    validate_every = -(-steps // validations)
    # The fewer the clicks, the more of a gradient is noise, so Adagrad starts with smaller steps.
    accumulator = round(max(3, 20_000 / rarer_class), 1)
    if train.aggregated:
        passes = _epochs(shown, expanded_batch := _batch_size(shown), has_gain)
        wanted = min(passes * shown // expanded_batch, STEPS_ON_AGGREGATED_ROWS)
        epochs = given.epochs or max(epochs, wanted // steps)
        validate_every = max(validate_every, epochs * steps // MOST_EPOCHS)
        # The loss is divided by a row's mean impressions, and Adagrad sums squares of it.
        accumulator = float(f"{accumulator * (rows / shown) ** 2:.2g}")
    chosen: dict[str, Any] = {
        "features.min_count": MIN_COUNT if not large else 5 if shown < 10**8 else 10,
        **transforms,
        "train.batch_size": batch,
        "train.epochs": epochs,
        "train.learning_rate": 3e-3 if large else 1e-3,
        "train.initial_accumulator": accumulator,
        "train.linear_penalty": round(ids / 2, 1),
        "train.validate_every": validate_every,
        # A run of one epoch gains most as its rates decay, and cannot overfit by repetition.
        "train.patience": 3 if epochs > 1 else 0,
    }
    chosen |= {"model.cross_layers": 2} | of_model
    if config.model.experts:
        chosen["model.cross_rank"] = 0
    if "model.batch_norm" in chosen:
        sliced = config.model.batch_norm is None
        chosen["model.norm_slices"] = _norm_slices(batch) if sliced else None
    if batch % (slices := config.model.norm_slices or 1):
        raise UserError(f"model.norm_slices: {slices} does not divide the batch of {batch} rows.")
    rate, most = chosen["train.embedding_learning_rate"], MOST_TABLE_RATE_ON_A_LARGE_LOG
    chosen["train.embedding_learning_rate"] = round(
        max(min(rate, most) if rows > LARGE_LOG_ROWS else rate, 0.0001), 4
    )
    return chosen


def _batch_size(rows: int, most: int = MOST_ROWS_ON_CPUS) -> int:
    return _within(2 ** round(math.log2(2 * rows**0.5)), 256, most)


def _norm_slices(batch: int) -> int:
    """A power of two, and enough for one slice on each rank that the batch is worth."""
    wanted = _within(batch // ROWS_A_SLICE, FEWEST_SLICES, MOST_SLICES)
    wanted = _within(batch // FEWEST_ROWS_A_SLICE, 1, wanted)
    return math.gcd(batch, 1 << (wanted.bit_length() - 1))


def _epochs(rows: int, batch: int, has_gain: bool) -> int:
    enough = max(EPOCHS_WITH_A_GAIN, FEWEST_STEPS // -(-rows // batch)) if has_gain else MOST_EPOCHS
    return _within(round(ROWS_TO_TRAIN_ON / rows), 1, min(enough, MOST_EPOCHS))


def _within(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def left_out(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose keys the config leaves open."""
    given = dict(flatten(config.model_dump()))
    wanted = {key: value for key, value in values.items() if value is not None}
    return {key: value for key, value in wanted.items() if given.get(key, True) is None}


def filled(config: Config, values: Mapping[str, Any]) -> Config:
    return changed(config, left_out(config, values))


def describe(values: Mapping[str, Any]) -> str:
    """The values as overrides. The transforms of all numbers are given as one key."""
    found: dict[str, dict[str, None]] = {}
    for key, value in values.items():
        found.setdefault(re.sub(r"\.\d+\.", ".*.", key), {})[str(value)] = None
    merged = {key: "|".join(distinct) for key, distinct in found.items()}
    return " ".join(f"{key}={value.replace(' ', '')}" for key, value in merged.items())
