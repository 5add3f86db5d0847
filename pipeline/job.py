"""Turns a config into a job for the ranks: data prepared, defaults chosen, the id map fitted."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any, NamedTuple

from clickrank.pipeline import defaults, ownership, progress, storage, workspace
from clickrank.pipeline.checkpoints.index import FORMERLY_FIXED, Checkpoints, Trained
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import DataSettings, FileFormat
from clickrank.pipeline.config.load import changed, flatten, to_yaml
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.features import counted
from clickrank.pipeline.features.tracking import Tracking
from clickrank.pipeline.preprocessing.fit import fit
from clickrank.pipeline.preprocessing.fitted import (
    KEY,
    Fitted,
    delete_fitted,
    fitted_folder,
    fitted_uri,
    load_fitted,
    slots_uri,
)
from clickrank.pipeline.preprocessing.glance import glance
from clickrank.pipeline.preprocessing.logs import EarlierRun, prepare
from clickrank.pipeline.preprocessing.manifest import (
    MANIFEST,
    SPLITS,
    Manifest,
    parts_of,
    prepared_folder,
)
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.splitting import Splits, held_out_shares, make_splits
from clickrank.pipeline.preprocessing.synonyms import with_synonyms

# What may differ between a run and its rerun. The rows themselves are compared by content.
MAY_CHANGE = [
    "output",
    *(f"data.{key}" for key in FileFormat.model_fields),
    *(f"data.{key}" for key in ("train", "valid", "test", "max_bad_rows", "allow_copies")),
    *(f"train.{key}" for key in ("workers", "device", "precision", "timeout", "restarts")),
    *(f"data.join.*.{key}" for key in ("table", "format", "columns", "separator", "encoding")),
    "train.kernels",
    "train.compile",
    "train.profile",
    "train.reader",
    "sharding.exchange_precision",
    "sharding.*_bandwidth",
    "train.*checkpoint*",
    "sharding.tables*",
    "evaluation.*",
    "serving.*",
    "daily.*",
    "sweep.*",
]
MAY_EXTEND = ["train.epochs", "train.patience"]
RESTART = "Set another output, or add --restart to discard it."
FORMAT_1_MAX_LENGTH = 256
"""Format 1 cut every list to this by default, and a model that was trained so goes on doing it."""


class WarmStart(NamedTuple):
    """Another run's checkpoint, whose weights a run starts with."""

    output: str
    checkpoint: str
    tables: list[str] | None = None
    """If the models differ, the tables whose ids still mean the same. The rest then starts anew."""
    labels: Sequence[str] = ()
    """If the models differ, the labels that still mean the same, whose linear weights are kept."""


@dataclass(frozen=True)
class Job:
    """All that the ranks need in order to train or evaluate, worked out once by the driver.

    It holds no open file and no tensor, only settings and the names of stored files. So it can be
    pickled to local processes, to torchrun's ranks and to Ray's workers alike.
    """

    config: Config
    """The user's config, with every default filled in."""
    chosen: dict[str, Any]
    """The final values of the keys that defaults may fill."""
    manifest: Manifest
    splits: Splits
    fitted: Fitted
    seconds: float = 0
    """How long it took to make."""
    lease: Lease | None = None
    """Only a job that holds the lease trains."""
    start_from: WarmStart | None = None
    whole_day: Split | None = None
    """Rows from all times of day, on which calibration sets the level of the predictions. The daily
    loop gives these, since its validation rows are all of one time of day."""


def preprocess(
    config: Config, cluster: Cluster, trained: Trained | None = None, gpus: int | None = None
) -> Job:
    """Prepares the logs, splits them, chooses the defaults and fits the id map.

    With `trained`, it refuses a job that cannot continue from that model. The caller claims
    the run's folders first, with `workspace`. `gpus` stands in for the number that would be found.
    """
    started, earlier = time.perf_counter(), None
    if trained:
        config = as_trained(config, trained)
        # A finished run on a table that has moved on is refused, lest it pass for a fresh model.
        stay = not trained.progress.finished
        earlier = EarlierRun(
            trained.encoder, workspace.trained_on(config.output), same_snapshot=stay
        )
    manifest = prepare(config, cluster, earlier)
    config, folder = manifest.config, fitted_folder(config)
    splits = make_splits(config.data, manifest, prepared_folder(config), folder, cluster)
    if (
        config.evaluation.request
        and config.data.split.by == "fraction"
        and _splits_off(config.data)
    ):
        progress.say(
            "Rows are held out at random, so the ranking metrics see only pieces of requests. "
            "Set data.split.by to time or request."
        )
    if trained:
        _check_same_rows(config, splits, trained)
    manifest, splits = with_counters(manifest, splits, prepared_folder(config), cluster)
    config, chosen = with_defaults(config, splits.train, gpus)
    fitted = storage.load(fitted_uri(folder, trained.fitted), Fitted) if trained else None
    fitted = fitted or fit(
        config.features, config.data, splits.train, folder, cluster, splits.valid
    )
    return Job(config, chosen, manifest, splits, fitted, time.perf_counter() - started)


def with_counters(
    manifest: Manifest, splits: Splits, prepared: str, cluster: Cluster
) -> tuple[Manifest, Splits]:
    """Computes any counters and histories, over all rows of all splits and before downsampling."""
    if (tracking := Tracking.of(manifest.config, manifest.encoder.request)) is None:
        return manifest, splits
    files = {storage.identity(file.uri): file for file in manifest.files}
    for file in manifest.files:
        if file.packed_in != files[storage.identity(file.uri)].packed_in:
            raise UserError(
                f"{file.uri} is in two splits, and in one of them it was prepared together with "
                "other small files, so the counters would count it twice. Name other files."
            )
    parts = parts_of(list(files.values()))
    name = manifest.counted or counted.count(
        tracking, prepared, parts, splits.train.segments, cluster
    )
    if not manifest.counted:
        manifest = manifest.model_copy(update={"counted": name})
        storage.save(storage.join(prepared, MANIFEST), manifest)
    named: dict[str, Split] = {
        split: counted.split_with_counted(getattr(splits, split), name) for split in SPLITS
    }
    return manifest, splits.model_copy(update=named)


def _splits_off(data: DataSettings) -> bool:
    return any(held_out_shares(data, rows=1).values())


def with_defaults(
    config: Config, train: Split, gpus: int | None = None
) -> tuple[Config, dict[str, Any]]:
    proposed = defaults.choose(config, train, gpus, glance(config.features, train))
    if taken := defaults.left_out(config, proposed):
        progress.say(f"Chose for {train.rows:,} training rows: {defaults.describe(taken)}")
    config = changed(config, taken)
    final = dict(flatten(config.model_dump()))
    return config, {key: final[key] for key in [*proposed, *FORMERLY_FIXED] if key in final}


def for_training(config: Config, restart: bool = False) -> Job:
    with workspace.in_use(config):
        latest = None if restart else next(Checkpoints(config.output).committed(quiet=True), None)
        with Cluster() as cluster:
            job = preprocess(config, cluster, latest.trained if latest else None)
        return claimed(job, restart)


def claimed(job: Job, restart: bool = False) -> Job:
    """Takes the lease. From here on, the recorded manifest keeps the job's prepared files."""
    config = job.config
    lease = Lease.take(config.output)
    if restart:
        _discard_earlier_models(job)
    workspace.record_trained_on(config.output, job.manifest)
    storage.write(storage.join(config.output, "config.yaml"), [to_yaml(config).encode()])
    return replace(job, lease=lease)


def _discard_earlier_models(job: Job) -> None:
    checkpoints, folder = Checkpoints(job.config.output), fitted_folder(job.config)
    for name in checkpoints.names():
        checkpoints.delete(name)
    for key in storage.list_names(folder) if job.config.data.prepared is None else ():
        if key != job.fitted.key and re.fullmatch(KEY, key):
            delete_fitted(folder, key)


@contextmanager
def evaluating(config: Config) -> Iterator[None]:
    """Keeps a job that trains meanwhile, or any other command, from deleting what is being read."""
    trained = Checkpoints(config.output).latest().trained
    with (
        workspace.in_use(_for_scoring(config, trained)),
        ownership.holding(config.output, "checkpoints"),
    ):
        yield


def _for_scoring(config: Config, trained: Trained) -> Config:
    free = settings_under(config, MAY_CHANGE)
    for key in ("data.valid", "data.test"):
        if free[key] is None:  # they may have been named on the command line
            del free[key]
    # Nothing is monitored in scoring, and the monitor may need a group that is no longer named.
    cutoff = trained.config.monitored.cutoff
    free["evaluation.cutoffs"] = [*config.evaluation.cutoffs, *filter(None, [cutoff])]
    return changed(trained.config, free | {"train.monitor": None})


def for_evaluation(config: Config) -> Job:
    """The stored model, on the config's validation and test rows. Call it while `evaluating`."""
    trained = Checkpoints(config.output).latest().trained
    config = _for_scoring(config, trained)
    folder, data = fitted_folder(config), config.data
    fitted = load_fitted(folder, trained.fitted)
    # Rows are split off as they were for training, whichever files are named now.
    as_split = data.model_copy(update=trained.config.data.model_dump(include={"valid", "test"}))
    shares = held_out_shares(as_split, rows=1)
    split_off = any(share and not getattr(data, name) for name, share in shares.items())
    requests = [c.evaluation.groups.get("request") for c in (trained.config, config)]
    if split_off and data.split.by == "request" and requests[0] != requests[1]:
        raise UserError(f"evaluation.request must stay {requests[0]}, since it split the rows.")
    earlier = EarlierRun(
        with_synonyms(trained.encoder, fitted, slots_uri(folder, fitted.key)),
        workspace.trained_on(config.output),
        same_snapshot=True,
        same_training_files=bool(data.valid or data.test),
        scores_training_files=split_off,
    )
    with Cluster() as cluster:
        manifest = prepare(config, cluster, earlier)
        splits = make_splits(as_split, manifest, prepared_folder(config), folder, cluster)
        manifest, splits = with_counters(manifest, splits, prepared_folder(config), cluster)
    if split_off and splits.train.identity != trained.train_identity:
        raise UserError(
            f"data.train has changed since {config.output} was trained, so rows split off from it "
            "may have been trained on. Name files in data.valid and data.test."
        )
    return Job(config, trained.chosen, manifest, splits, fitted)


def settings_under(config: Config, patterns: list[str]) -> dict[str, Any]:
    return {key: value for key, value in flatten(config.model_dump()) if _matches(key, patterns)}


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


def _refusal(config: Config, cause: str) -> UserError:
    return UserError(f"{config.output} holds a model trained with {cause}. {RESTART}")


def as_trained(config: Config, trained: Trained) -> Config:
    """The config with the defaults that were chosen before, unless it differs in what matters."""
    config = with_earlier_defaults(config, trained)
    if found := differences(config, trained):
        raise _refusal(config, f"other settings ({listed(found)})")
    return config


def with_earlier_defaults(config: Config, trained: Trained) -> Config:
    return with_lists_as_trained(defaults.filled(config, trained.chosen), trained)


def differences(config: Config, trained: Trained, free: Sequence[str] = ()) -> dict[str, str]:
    """Describes each change from the trained model's settings that matters, by dotted key."""
    old, new = map(_compared, (trained.config, config))
    return {
        key: f"{key}: {old.get(key)} -> {new.get(key)}"
        for key in {**old, **new}
        if old.get(key) != new.get(key) and not _matches(key, [*MAY_CHANGE, *MAY_EXTEND, *free])
    }


def listed(found: dict[str, str], most: int = 5) -> str:
    more = [f"and {len(found) - most} more"] * (len(found) > most)
    return "; ".join([*list(found.values())[:most], *more])


def _compared(config: Config) -> dict[str, Any]:
    """The settings by dotted key. The monitor is given as what it measures, however it was set."""
    metric = config.monitored
    within = (
        f" within {config.evaluation.groups[metric.facts.within]}" if metric.facts.within else ""
    )
    return dict(flatten(config.model_dump(mode="json"))) | {"train.monitor": f"{metric}{within}"}


def with_lists_as_trained(config: Config, trained: Trained) -> Config:
    """Features are lists if the training log declared them so, and it may have expired since."""
    config, before = config.model_copy(deep=True), trained.config.features
    features = config.features
    lists = {feature.source for feature in before.sparse if feature.is_list}
    for feature in features.sparse:
        feature.is_list |= feature.source in lists and not feature.multi_valued
    earlier: dict[str, Any] = {f.name: f for f in [*before.sparse, *before.crosses]}  # type: ignore[attr-defined]
    later: list[Any] = [*features.sparse, *features.crosses]
    limited = [(now, earlier[now.name]) for now in later if now.name in earlier]
    for now, then in limited if trained.encoder.format_1_rules else ():
        if now.max_length is None and then.max_length == FORMAT_1_MAX_LENGTH:
            now.max_length = FORMAT_1_MAX_LENGTH
    return config


def _check_same_rows(config: Config, splits: Splits, trained: Trained) -> None:
    if splits.train.identity != trained.train_identity:
        raise _refusal(config, "other rows than data.train now gives")
    if splits.valid.identity != trained.valid_identity:
        raise _refusal(config, "other validation rows")
