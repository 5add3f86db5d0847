"""Turns a config into a job for the ranks: data prepared, defaults chosen, the id map fitted."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any

from clickrank.pipeline import defaults, progress, storage
from clickrank.pipeline.checkpoint_index import Checkpoints, Trained
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.load import changed, flatten, to_yaml
from clickrank.pipeline.data.carve import Splits, carve
from clickrank.pipeline.data.fit import fit
from clickrank.pipeline.data.fitted import Fitted, fitted_folder, load_fitted
from clickrank.pipeline.data.manifest import prepared_folder
from clickrank.pipeline.data.prepare import find_logs, prepare, with_declared_lists
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.lease import Lease

# What may differ between a run and its rerun. The rows themselves are compared by content.
MAY_CHANGE = [
    "output",
    *(f"data.{key}" for key in FileFormat.model_fields),
    *(f"data.{key}" for key in ("train", "valid", "test", "max_bad_rows")),
    *(f"train.{key}" for key in ("workers", "device", "precision", "timeout", "restarts")),
    "train.*checkpoint*",
    "sharding.tables*",
    "evaluation.*",
    "daily.*",
    "sweep.*",
]
MAY_EXTEND = ["train.epochs", "train.patience"]
RESTART = "Set another output, or add --restart to discard it."


@dataclass(frozen=True)
class Job:
    config: Config
    chosen: dict[str, Any]
    splits: Splits
    fitted: Fitted
    seconds: float = 0
    """How long it took to make."""
    lease: Lease | None = None
    """Only a job that holds the lease trains."""
    start_from: tuple[str, str] | None = None
    """The output and name of another run's checkpoint, whose weights this run starts with."""


def preprocess(config: Config, cluster: Cluster, trained: Trained | None = None) -> Job:
    """With `trained`, the job must be one that can carry on from it."""
    started, logs = time.perf_counter(), find_logs(config)
    config = with_declared_lists(config, logs["train"][0])
    if trained:
        config = as_trained(config, trained)
    folder = fitted_folder(config)
    splits = carve(
        config.data, prepare(config, logs, cluster), prepared_folder(config), folder, cluster
    )
    if trained:
        _check_same_rows(config, splits, trained)
    config, chosen = with_defaults(config, splits.train.rows, splits.train.clicks)
    fitted = fit(config.features, splits.train, folder, cluster)
    return Job(config, chosen, splits, fitted, time.perf_counter() - started)


def with_defaults(config: Config, rows: int, clicks: int) -> tuple[Config, dict[str, Any]]:
    proposed = defaults.choose(config, rows, clicks)
    if taken := defaults.left_out(config, proposed):
        progress.say(f"Chose for {rows:,} training rows: {defaults.describe(taken)}")
    config = changed(config, taken)
    final = dict(flatten(config.model_dump()))
    return config, {key: final[key] for key in proposed if key in final}


def for_training(config: Config, restart: bool = False) -> Job:
    checkpoints = Checkpoints(config.output)
    latest = None if restart else next(checkpoints.committed(quiet=True), None)
    with Cluster() as cluster:
        job = preprocess(config, cluster, latest.trained if latest else None)
    job = claimed(job)
    for name in checkpoints.names() if restart else ():
        checkpoints.delete(name)
    if restart and config.data.prepared is None:
        for key in set(storage.list_names(folder := fitted_folder(config))) - {job.fitted.key}:
            if not key.endswith(".json"):
                storage.delete_folder(storage.join(folder, key))
    return job


def claimed(job: Job) -> Job:
    lease = Lease.take(job.config.output)
    storage.write(storage.join(job.config.output, "config.yaml"), [to_yaml(job.config).encode()])
    return replace(job, lease=lease)


def for_evaluation(config: Config) -> Job:
    """The stored model, on the config's validation and test rows."""
    trained = Checkpoints(config.output).latest().trained
    free = {key: value for key, value in flatten(config.model_dump()) if _matches(key, MAY_CHANGE)}
    for key in ("data.valid", "data.test"):
        if free[key] is None:  # they may have been named on the command line
            del free[key]
    config = changed(trained.config, free)
    logs, folder = find_logs(config), fitted_folder(config)
    with Cluster() as cluster:
        manifest = prepare(config, logs, cluster)
        # Rows are carved as they were for training, whichever files are named now.
        as_carved = config.data.model_copy(
            update=trained.config.data.model_dump(include={"valid", "test"})
        )
        splits = carve(as_carved, manifest, prepared_folder(config), folder, cluster)
    carved = (splits.valid.segments and not config.data.valid) or (
        splits.test.segments and not config.data.test
    )
    if carved and splits.train.identity != trained.train_identity:
        raise UserError(
            f"data.train has changed since {config.output} was trained, so rows carved from it "
            "may have been trained on. Name files in data.valid and data.test."
        )
    return Job(config, trained.chosen, splits, load_fitted(folder, trained.fitted))


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


def _refusal(config: Config, cause: str, remedy: str = RESTART) -> UserError:
    return UserError(f"{config.output} holds a model trained with {cause}. {remedy}")


def as_trained(
    config: Config, trained: Trained, free: Sequence[str] = (), remedy: str = RESTART
) -> Config:
    """The config with the defaults that were chosen before, unless it differs in what matters."""
    config = defaults.filled(config, trained.chosen)
    old, new = (dict(flatten(c.model_dump(mode="json"))) for c in (trained.config, config))
    differences = [
        f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and not _matches(key, [*MAY_CHANGE, *MAY_EXTEND, *free])
    ]
    if differences:
        more = f"; and {len(differences) - 5} more" if len(differences) > 5 else ""
        raise _refusal(config, f"other settings ({'; '.join(differences[:5])}{more})", remedy)
    return config


def _check_same_rows(config: Config, splits: Splits, trained: Trained) -> None:
    if splits.train.identity != trained.train_identity:
        raise _refusal(config, "other rows than data.train now gives")
    if splits.valid.identity != trained.valid_identity:
        raise _refusal(config, "other validation rows")
