"""Tries models and settings on Ray Tune, and ranks them on validation rows alone."""

import json
import logging
import os
import random
import re
import tempfile
from contextlib import ExitStack, redirect_stdout
from math import prod
from typing import Any, NamedTuple

from clickrank.models.catalogue import MODELS
from clickrank.pipeline import progress, storage, workspace
from clickrank.pipeline.checkpoints.index import Checkpoints, Validation
from clickrank.pipeline.cluster import Cluster, address, call_at_home
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed, to_yaml
from clickrank.pipeline.config.metrics import LOSS, loss_metric
from clickrank.pipeline.devices import gpu_count
from clickrank.pipeline.errors import Failure, UserError
from clickrank.pipeline.job import Job, claimed, preprocess
from clickrank.pipeline.preprocessing.manifest import prepared_folder

MOST_TRIALS = 1000
PRUNE_FROM_PERCENT = 50
"""A trial runs at least this percentage of its planned training before it may be stopped.

Models rank badly against each other while their learning rates have not yet decayed.
"""
FIXED = ("output", "data", "evaluation", "sweep", "train.monitor")
MAY_VARY = r"data\.(keep_negatives|labels\.\d+\.weight)"

Figures = dict[str, float | None]


class Trial(NamedTuple):
    """One row of the leaderboard: the settings tried, the run's folder and how it validated."""

    changes: dict[str, Any]
    output: str
    status: str
    metrics: Figures
    """The validation metrics that training watches, among them the one that decides."""


def combinations(config: Config) -> list[dict[str, Any]]:
    """Returns each trial's changes to the config: the whole grid, or a random sample of it."""
    for key in config.sweep.space:
        if not re.fullmatch(MAY_VARY, key) and (key.split(".")[0] in FIXED or key in FIXED):
            raise UserError(f"sweep.space: {key} cannot vary, since all trials are judged alike.")
    suitable = [
        name for name, spec in MODELS.items() if spec.deep or not config.data.label_names[1:]
    ]
    models = suitable if config.sweep.models is None else config.sweep.models
    if config.deciding.name == LOSS and any("labels" in key for key in config.sweep.space):
        raise UserError(
            "sweep.space varies the weights in `loss`, so set train.monitor to another."
        )
    space = {"model.name": models, **config.sweep.space}
    total = prod(map(len, space.values()))
    count = min(config.sweep.trials or total, total)
    if not 0 < count <= MOST_TRIALS:
        raise UserError(f"sweep: {count:,} trials are not between 1 and {MOST_TRIALS:,}.")
    found: list[dict[str, Any]] = []
    for number in sorted(random.Random(config.train.seed).sample(range(total), count)):
        found.append({})
        for key, values in space.items():
            number, place = divmod(number, len(values))
            found[-1][key] = values[place]
    return found


def sweep(config: Config) -> list[Trial]:
    """Runs the trials and returns them, best first.

    It writes `leaderboard.json` and `best.yaml`. A rerun continues each trial from its checkpoint.
    """
    all_changes, shared = combinations(config), {"data.prepared": prepared_folder(config)}
    outputs = [storage.join(config.output, "trials", _name(changes)) for changes in all_changes]
    configs = [
        changed(config, c | shared | {"output": o})
        for c, o in zip(all_changes, outputs, strict=True)
    ]
    workspace.claim(changed(config, shared))
    with Cluster() as cluster:
        jobs = _jobs(configs, cluster)
        cluster.start()
        results = _tune(jobs, config, cluster)
    trials = [Trial(c, o, *r) for c, o, r in zip(all_changes, outputs, results, strict=True)]
    trials.sort(key=lambda t: (t.status != "done", _cost(config, t.metrics)))
    if trials[0].status != "done":
        raise UserError(f"No trial finished. The first was {trials[0].status}")
    entries = [{"changes": c, "output": o, "status": s, **found} for c, o, s, found in trials]
    board = json.dumps(entries, indent=2)
    storage.write(storage.join(config.output, "leaderboard.json"), [board.encode()])
    best = jobs[outputs.index(trials[0].output)].config
    storage.write(storage.join(config.output, "best.yaml"), [to_yaml(best).encode()])
    return trials


def _name(changes: dict[str, Any]) -> str:
    model = changes["model.name"].rpartition(":")[2]
    return f"{model}-{storage.digest(changes)[:6]}" if len(changes) > 1 else model


def _cost(config: Config, figures: Figures) -> float:
    """If the deciding metric is undefined on the validation rows, the main label's loss decides."""
    for metric in (config.deciding, loss_metric(config.data.all_labels[0].kind)):
        if (value := figures.get(str(metric))) is not None:
            return metric.cost(value)
    return float("inf")


def _jobs(configs: list[Config], cluster: Cluster) -> list[Job]:
    jobs, gpus = [], min(gpu_count(configs[0].train), 1)  # a trial has one rank
    try:
        for config in configs:
            latest = next(Checkpoints(config.output).committed(quiet=True), None)
            jobs.append(preprocess(config, cluster, latest.trained if latest else None, gpus))
            progress.mute()  # the other trials would only repeat the first one's messages
    finally:
        progress.mute(False)
    if not jobs[0].splits.valid.rows:
        raise UserError("A sweep needs validation rows; set data.valid or data.split.valid.")
    return jobs


def _tune(jobs: list[Job], config: Config, cluster: Cluster) -> list[tuple[Any, ...]]:
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler

    from clickrank.pipeline.training.ray_train import run_storage

    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    on_gpus = gpu_count(config.train, wanted=1) > 0
    handles = [cluster.share(job) for job in jobs]
    # Without a search space each model has one trial, and all of them should run to the end.
    pruning = config.sweep.space and ASHAScheduler(
        time_attr="percent", max_t=101, grace_period=PRUNE_FROM_PERCENT, reduction_factor=2
    )
    progress.say(f"Running {len(jobs)} trials")
    with ExitStack() as exits:
        where = (
            run_storage(config.output)
            if address()
            else {"storage_path": exits.enter_context(tempfile.TemporaryDirectory())}
        )
        exits.enter_context(redirect_stdout(exits.enter_context(open(os.devnull, "w"))))
        grid = tune.Tuner(
            tune.with_resources(
                tune.with_parameters(_trial, handles=handles, home=cluster.home),
                {"cpu": 1, "gpu": int(on_gpus)},
            ),
            param_space={"index": tune.grid_search(list(range(len(jobs))))},
            tune_config=tune.TuneConfig(
                metric="cost", mode="min", scheduler=pruning or None, reuse_actors=True
            ),
            run_config=tune.RunConfig(verbose=0, **where),
        ).fit()
        by_index = {result.config["index"]: result for result in grid}
    found = []
    for _, result in sorted(by_index.items()):
        last = result.metrics or {}
        status = "failed: its process died" if result.error else last.get("status", "failed")
        found.append(
            (
                status,
                dict.fromkeys(map(str, config.watched)) | json.loads(last.get("figures", "{}")),
            )
        )
    return found


def _trial(choice: dict[str, int], handles: list[Any], home: str | None) -> None:
    import ray
    from ray import tune

    from clickrank.pipeline.training.launch import run_alone

    job: Job = ray.get(handles[choice["index"]])

    config = job.config

    def report(percent: float, status: str, figures: Figures) -> None:
        cost = _cost(config, figures)
        # Tune would take the dots and slashes in a label's name for nesting, so this is text.
        tune.report(
            {"percent": percent, "status": status, "cost": cost, "figures": json.dumps(figures)}
        )

    def on_validation(done: float, best: Validation) -> None:
        if done < 1:  # a trial that has come this far may as well be scored
            report(100 * done, "stopped early", best.metrics)

    try:
        valid = call_at_home(home, lambda: run_alone(claimed(job), on_validation))["valid"]
        found = {m: valid["labels"][m.label] if m.label else valid for m in config.watched}
        report(100, "done", {str(metric): own[metric.name] for metric, own in found.items()})
    except Failure as error:
        report(100, f"failed: {error}", {})
