"""Settings chosen from the log, for the keys that the user left out."""

import re
from collections.abc import Mapping
from typing import Any

from clickrank.models.settings import SHALLOW
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed, flatten


def choose(config: Config, rows: int, clicks: int) -> dict[str, Any]:
    """A value for every key that has no fixed default."""
    name = config.model.name
    batch = config.train.batch_size or min(4096, max(64, 1 << (rows // 200).bit_length()))
    steps = -(-rows // batch)
    chosen: dict[str, Any] = {
        "features.min_count": 2,
        "model.embedding_dim": 16,
        "model.init_std": 0.01,
        "model.mlp": [256, 128],
        "model.batch_norm": False,
        "model.dropout": 0.0,
        "model.first_order": True,
        "train.batch_size": batch,
        "train.epochs": 1 if rows > 1e6 else 8,
        "train.learning_rate": 1e-3,
        "train.embedding_learning_rate": 0.05,
        "train.initial_accumulator": 0.1,
        "train.weight_decay": 0.0,
        "train.embedding_penalty": 30.0,
        "train.linear_penalty": 2.0,
        "train.warmup_steps": 0,
        "train.decay": "linear",
        "train.decay_from": 0.5,
        "train.plateau_factor": 0.3,
        "train.patience": 2,
        "train.validate_every": steps,
    }
    if name == "poly2":
        chosen["model.pair_table_rows"] = 1 << 20
    for index in range(len(config.features.dense)):
        chosen[f"features.dense.{index}.transform"] = "log+bucket" if name in SHALLOW else "log"
    return chosen


def left_out(config: Config, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` whose keys the config leaves open."""
    given = dict(flatten(config.model_dump()))
    return {key: value for key, value in values.items() if given.get(key, True) is None}


def filled(config: Config, values: Mapping[str, Any]) -> Config:
    return changed(config, left_out(config, values))


def describe(values: Mapping[str, Any]) -> str:
    """As overrides that could be typed, with all numbers' transforms as one."""
    merged = {re.sub(r"\.\d+\.", ".*.", key): value for key, value in values.items()}
    return " ".join(f"{key}={str(value).replace(' ', '')}" for key, value in merged.items())
