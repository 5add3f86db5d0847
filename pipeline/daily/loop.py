"""Takes each new, complete day through the checks, training and the gate, and publishes it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from clickrank.pipeline import progress, storage, workspace
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.daily import checks, gate
from clickrank.pipeline.daily.partitions import Partition, find_partitions
from clickrank.pipeline.daily.releases import BUNDLE, Release, Releases, Verdict
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.settle import settle
from clickrank.pipeline.errors import NotFinite, UserError, suggestion
from clickrank.pipeline.features import counted
from clickrank.pipeline.features.tracking import Tracking
from clickrank.pipeline.job import Job, as_trained, claimed, with_defaults
from clickrank.pipeline.preprocessing import copies, splitting
from clickrank.pipeline.preprocessing.fit import fit, refit
from clickrank.pipeline.preprocessing.fitted import fitted_folder
from clickrank.pipeline.preprocessing.logs import first_encoder, snapshots_of
from clickrank.pipeline.preprocessing.manifest import Manifest, Part, parts_of, prepared_folder
from clickrank.pipeline.preprocessing.outcomes import check_links
from clickrank.pipeline.preprocessing.prepare import check_found, prepare_files
from clickrank.pipeline.preprocessing.side_tables import (
    check_matched,
    report_unmatched,
    with_side_tables,
)
from clickrank.pipeline.preprocessing.split import Rule, Segment
from clickrank.pipeline.preprocessing.survey import check_trainable, downsampled, survey
from clickrank.pipeline.preprocessing.targets import Targets
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.training.launch import launch

# The loop sets these keys itself, so they may differ from those of the previous day's run.
OWN_KEYS = ["data.prepared", "data.split.*", "train.validate_every"]
REMEDY = "Set another output, which will train on all days again."


class Rejected(Exception):
    """Ends the work on a day that failed a check or the gate. The loop goes on to the next day."""

    def __init__(self, reasons: list[str]) -> None:
        self.reasons = reasons


class Candidate(NamedTuple):
    """A day that has passed the checks and is ready to train.

    It holds the training job, the release to publish if the new model passes the gate, and the
    current model to compare it with, which is None on the first day.
    """

    job: Job
    release: Release
    current: Scorer | None


def run_days(config: Config, accept: list[str]) -> Iterator[Verdict]:
    """Takes each new, complete day and yields its verdict.

    The days named in `accept` skip the checks and the gate.
    """
    releases, partitions = Releases(config.output), find_partitions(config)
    names = [partition.name for partition in partitions]
    for name in set(accept) - set(names):
        raise UserError(f"--accept: there is no partition {name!r}.{suggestion(name, names)}")
    if current := releases.current():
        releases.confirm(current)
    lease = None
    for day in partitions:
        earlier = releases.verdict(day.folder_name)
        if earlier and earlier.status == "published":
            if earlier.signature != day.signature:
                progress.say(f"{day.name} has changed since it was trained on; that is ignored")
        elif not day.complete:
            sign = "a later partition" if day.files[0].in_table else "its _SUCCESS file"
            progress.say(f"{day.name} waits for {sign}, or for daily.delay_minutes")
        elif not earlier or earlier.signature != day.signature or day.name in accept:
            if lease is None:
                workspace.claim(changed(config, {"data.prepared": prepared_folder(config)}))
                lease = Lease.take(config.output)
            yield _take(config, day, releases, lease, day.name in accept)


def _take(
    config: Config, day: Partition, releases: Releases, lease: Lease, forced: bool
) -> Verdict:
    from clickrank.pipeline.training.export import export

    progress.say(f"Taking {day.name}")
    verdict = Verdict(day=day.name, signature=day.signature, status="published")
    try:
        with Cluster() as cluster:
            job, release, current = _candidate(config, day, releases, cluster, forced)
        output = job.config.output
        try:
            metrics = launch(job.config.train, lambda: claimed(job)) or {}
            for warning in metrics["warnings"]:
                progress.say(f"Warning: {warning}")
            reasons: list[str] = []
            if not forced:
                figures = metrics["valid"]["labels"]
                reasons += gate.no_better_than_constant(figures, job.splits.valid)
            if current and not forced:
                reasons += gate.objections(job.config, current, job.splits.valid)
        except NotFinite as error:
            reasons = [str(error)]
        if reasons:
            releases.discard(release, job.config)
            raise Rejected(reasons)
    except Rejected as rejection:
        verdict.status, verdict.reasons = "rejected", rejection.reasons
        releases.record(day.folder_name, verdict)
        return verdict
    export(output, storage.join(output, BUNDLE), weights=config.serving.weights)
    lease.check()
    releases.publish(release)
    for old in reversed(list(islice(releases.lineage(), config.daily.keep_releases, None))):
        releases.discard(old, job.config)
    return verdict


def _candidate(
    config: Config, day: Partition, releases: Releases, cluster: Cluster, forced: bool
) -> Candidate:
    """Prepares and checks the day, and fits its id map. Raises `Rejected` if a check fails."""
    started, previous, limits = time.perf_counter(), releases.current(), config.daily
    # The folder is named after the day's files and what training starts from, so a rerun
    # continues from a checkpoint there only if both are the same.
    origin = previous.folder if previous else [config.features, config.model, config.train.seed]
    folder = f"days/{day.folder_name}-{storage.digest(day.signature, origin)[:8]}"
    config, start_from = _settings(config, day, releases, previous, folder)
    prepared, targets = prepared_folder(config), Targets.of(config.data)
    current = Scorer.load(releases.uri(previous.folder, BUNDLE)) if previous else None
    if current:
        # A side table that cannot be read is not the day's fault, so it ends the command.
        encoder = with_side_tables(Encoder.for_training(config, current.encoder), config, None)
    else:
        config, encoder = first_encoder(config, day.files)
    with _rejecting_bad_data(unless_first=previous is None):
        encoder = settle(encoder, day.files) if current else encoder
        files = list(prepare_files(config, encoder, day.files, cluster).values())
        check_found(files, day.name)
        report_unmatched(config, encoder, files, day.name)
        check_matched(config, encoder, files)
        earlier, latest = _hold_out(config, parts_of(files), cluster)
        state = None
        if tracking := Tracking.of(config, encoder.request):
            base = previous.counted if previous else None
            state = counted.count(tracking, prepared, earlier.parts, [earlier], cluster, base)
            earlier, latest = (counted.with_counted(rows, state) for rows in (earlier, latest))
        segments = [previous.held_out, earlier] if previous else [earlier]
        valid, none = (survey(prepared, held, targets, cluster) for held in ([latest], []))
        if not forced and not config.data.allow_copies:
            copies.refuse_copied_files(files)
            valid, notes = splitting.without_copies(valid, segments, targets, day.name, cluster)
            for note in notes:
                progress.say(note)
    whole = survey(prepared, [Segment(parts=earlier.parts)], targets, cluster)
    if previous and current:
        profile = checks.profile_day(whole, config.data, current.bundle.fitted.fields, current)
        if not forced and (reasons := list(checks.objections(profile, previous.profiles, limits))):
            raise Rejected(reasons)
    train = downsampled(survey(prepared, segments, targets, cluster), config.data, cluster)
    with _rejecting_bad_data(unless_first=previous is None):
        check_trainable(train, config.data, day.name)
        check_links(current.bundle.layout.links if current else {}, train, day.name)
    config, chosen = with_defaults(config, train)
    earlier_days = previous.recent if previous else []
    # The output may have moved since those splits were recorded, so their folder is set again.
    recent = [split.model_copy(update={"folder": prepared}) for split in earlier_days]
    recent = [*recent, train][-limits.id_days :]
    if previous and current:
        fitted = refit(current.bundle.fitted, recent, fitted_folder(config), cluster)
        profiles = [*previous.profiles, profile][-limits.baseline_days :]
    else:
        fitted = fit(config.features, config.data, train, fitted_folder(config), cluster)
        profiles = [checks.profile_day(whole, config.data, fitted.fields, None)]
    manifest = Manifest(
        config=config,
        encoder=encoder,
        splits={"train": files},
        snapshots=snapshots_of(day.files),
        counted=state,
    )
    job = Job(
        config, chosen, manifest, splitting.Splits(train=train, valid=valid, test=none), fitted
    )
    release = Release(
        folder=folder,
        day=day.name,
        day_folder=day.folder_name,
        signature=day.signature,
        previous=previous.folder if previous else None,
        fitted=fitted.key,
        counted=state,
        held_out=latest,
        recent=recent,
        profiles=profiles,
    )
    job = replace(job, seconds=time.perf_counter() - started, start_from=start_from)
    return Candidate(job, release, current)


@contextmanager
def _rejecting_bad_data(unless_first: bool) -> Iterator[None]:
    """Turns an error in the day's data into a rejection of that day.

    Two kinds of error still end the command: any error on the first day, which is more likely the
    config's fault, and an I/O error, which is never the day's fault.
    """
    try:
        yield
    except UserError as error:
        if unless_first or isinstance(error.__cause__, OSError):
            raise
        raise Rejected([str(error)]) from error


def _settings(
    config: Config, day: Partition, releases: Releases, previous: Release | None, folder: str
) -> tuple[Config, tuple[str, str] | None]:
    """Returns the config of the day's run, and the output and name of its starting checkpoint."""
    own = {
        "output": releases.uri(folder),
        "data.train": [file.uri for file in day.files],
        "data.prepared": prepared_folder(config),
        # The latest rows are all of one time of day, so a calibration on them would mislead.
        "evaluation.calibrate": False,
    }
    if previous is None:
        return changed(config, own), None
    yesterday = releases.uri(previous.folder)
    best = Checkpoints(yesterday).best()
    config = as_trained(config, best.trained, OWN_KEYS, REMEDY)
    own |= {"train.epochs": config.daily.epochs, "train.validate_every": None}
    return changed(config, own), (yesterday, best.name)


def _hold_out(config: Config, parts: list[Part], cluster: Cluster) -> tuple[Segment, Segment]:
    """Splits a day into its earlier and its latest rows, by `data.time` or else by row order."""
    rows = sum(part.rows for part in parts)
    share = min(config.daily.holdout, splitting.MOST_HELD_OUT_ROWS / rows)
    if config.data.time:
        cut = splitting.latest_from(
            splitting.sample_times(prepared_folder(config), parts, cluster), share
        )
    else:
        cut = rows - max(int(rows * share), 1)
    rule = Rule(by="time" if config.data.time else "order")
    return (
        Segment(parts=parts, rule=rule.model_copy(update={"high": cut})),
        Segment(parts=parts, rule=rule.model_copy(update={"low": cut})),
    )
