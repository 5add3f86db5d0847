"""Takes each new, complete day through the checks, training and the gate, and publishes it."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any

from clickrank.pipeline import progress, storage, workspace
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.daily import gate
from clickrank.pipeline.daily.candidates import Builder, Candidate, Rejected
from clickrank.pipeline.daily.challenger import Challenger, reason_for
from clickrank.pipeline.daily.cleanup import clean_up
from clickrank.pipeline.daily.intake import Intake, first_day
from clickrank.pipeline.daily.live import Published
from clickrank.pipeline.daily.page import write_page
from clickrank.pipeline.daily.partitions import Partition, find_partitions
from clickrank.pipeline.daily.periods import WEEKS_REMEMBERED, last_days, period_of
from clickrank.pipeline.daily.releases import BUNDLE, Releases
from clickrank.pipeline.daily.verdicts import Verdict
from clickrank.pipeline.errors import Failure, NotFinite, UserError, suggestion
from clickrank.pipeline.job import claimed
from clickrank.pipeline.preprocessing.manifest import prepared_folder
from clickrank.pipeline.sources.files import natural_order
from clickrank.pipeline.training.launch import launch

FIGURES = ("auc", "request_auc", "logloss", "normalized_entropy", "rmse")


def run_days(
    config: Config,
    accept: Collection[str] = (),
    retrain: Collection[str] = (),
    accept_settings: bool = False,
) -> Iterator[Verdict]:
    """Takes each new, complete day, then tries any challenger that is due, and yields the verdicts.

    The days in `accept` skip the checks and the gate, as the challenger does with
    `accept_settings`. Those in `retrain` have been corrected since they were published.
    """
    loop = DailyLoop(config)
    names = [partition.name for partition in loop.partitions]
    for option, given in (("--accept", accept), ("--retrain", retrain)):
        for name in set(given) - set(names):
            raise UserError(f"{option}: there is no partition {name!r}.{suggestion(name, names)}")
    if accept_settings:  # it comes first, since the live model may be unable to read the new days
        yield from loop.challenge(forced=True, accept=accept)
    yield from loop.take_days(accept, retrain)
    for verdict in loop.challenge():
        yield verdict
        if verdict.status == "published":
            yield from loop.take_days(quiet=True)


class DailyLoop:
    """One pass of `clickrank daily` over an output. With nothing to do, it writes nothing."""

    def __init__(self, config: Config) -> None:
        self._config = changed(config, {"data.prepared": prepared_folder(config)})
        self._releases = Releases(config.output)
        self._verdicts, self._current = self._releases.verdicts, self._releases.current()
        if self._current:
            self._releases.confirm(self._current)
        self._live: Published | None = None
        taken = [
            verdict.day for verdict in self._verdicts.of_days() if verdict.status != "rejected"
        ]
        self.partitions = find_partitions(config, taken)

    @property
    def live(self) -> Published | None:
        if self._current and not (self._live and self._live.release is self._current):
            self._live = Published(self._config, self._releases, self._current)
        return self._live

    @cached_property
    def _lease(self) -> Lease:
        workspace.claim(self._config)
        lease = Lease.take(self._config.output)
        if self._releases.current_folder() != (self._current.folder if self._current else None):
            raise Failure(
                f"Another job has just moved {self._releases.pointer}. Rerun to continue."
            )
        return lease

    @property
    def _settings(self) -> str:
        """A digest of all, apart from a day's own files, that its verdict depends on."""
        unplaced: Any = {"output": True, "data": {"train", "prepared"}, "sweep": True}
        generation = self._current.generation if self._current else None
        # Without the defaults, a release that adds a key leaves every verdict standing.
        given = self._config.model_dump(mode="json", exclude=unplaced, exclude_defaults=True)
        return storage.digest(given, generation)

    def take_days(
        self, accept: Collection[str] = (), retrain: Collection[str] = (), quiet: bool = False
    ) -> Iterator[Verdict]:
        say, trained = (lambda _: None) if quiet else progress.say, self._verdicts.trained_files()
        for day in self.partitions:
            own = [f for f in day.files if trained.get(storage.digest(f.uri), day.name) == day.name]
            if not own:
                continue
            day, forced = day._replace(files=own), day.name in accept
            earlier = self._verdicts.of_day(day.name)
            edited = earlier is None or earlier.signature != day.signature
            if earlier and self._is_learnt(earlier):
                if day.name in retrain or (edited and forced):
                    yield from self._take(day, forced, corrected=True)
                elif edited:
                    say(f"{day.name} has changed since it was trained on; --retrain takes it again")
            elif not day.complete:
                sign = "a later partition" if day.files[0].in_table else "its _SUCCESS file"
                say(f"{day.name} waits for {sign}, or for daily.delay_minutes")
            elif (
                edited or forced or day.name in retrain or (earlier and self._may_pass_now(earlier))
            ):
                yield from self._take(day, forced)

    def _is_learnt(self, verdict: Verdict) -> bool:
        """Format 1 left a day as published when it was rolled back."""
        if verdict.status == "published" and verdict.settings is None and self._current:
            return natural_order(verdict.day) <= natural_order(self._current.latest_day)
        return verdict.status == "published"

    def _may_pass_now(self, verdict: Verdict) -> bool:
        """A day that was rejected under other settings is tried again, unless it is overtaken."""
        latest = self._current.latest_day if self._current else ""
        overtaken = natural_order(verdict.day) < natural_order(latest)
        return verdict.status == "rejected" and verdict.settings != self._settings and not overtaken

    def _earlier_verdicts(self) -> list[Verdict]:
        """The days' verdicts, without any held-back day that can no longer be trained on."""
        trained, settings = self._verdicts.trained_files(), self._settings
        days = self._verdicts.of_days()
        recent = {
            v.day for v in last_days(days, max(self._config.daily.id_days, 7 * WEEKS_REMEMBERED))
        }
        return [
            verdict
            if verdict.settings == settings
            and verdict.day in recent
            and trained.keys().isdisjoint(verdict.files)
            else verdict.model_copy(update={"held": None})
            for verdict in days
        ]

    def _verdict_for(self, day: Partition) -> Verdict:
        return Verdict(
            day=day.name,
            signature=day.signature,
            status="published",
            settings=self._settings,
            period=period_of(day.name),
            files=[storage.digest(file.uri) for file in day.files],
        )

    def _take(self, day: Partition, forced: bool, corrected: bool = False) -> Iterator[Verdict]:
        progress.say(f"Taking {day.name}")
        verdict, live = self._verdict_for(day), self.live

        def build(builder: Builder) -> Candidate:
            if live is None:
                return first_day(self._config, day, verdict, builder)
            intake = Intake(self._config, live, day, verdict, builder)
            if not corrected:
                return intake.next_day(self._earlier_verdicts(), forced)
            challenger = Challenger(self._config, self._releases, live, self.partitions, builder)
            return intake.corrected_day(challenger, forced)

        # If a correction fails, the day's earlier version is still in the model, as recorded.
        yield from self._decide(build, verdict, forced, record_rejection=not corrected)

    def challenge(self, forced: bool = False, accept: Collection[str] = ()) -> Iterator[Verdict]:
        """Tries a challenger if one is due. One that has lost is tried again a day later."""
        if (live := self.live) is None or (reason := reason_for(live, self._config)) is None:
            return
        release, settings = live.release, self._settings
        tried = [v for v in self._verdicts.in_order() if v.challenger and v.settings == settings]
        if tried and not forced:
            last, names = tried[-1], [day.name for day in last_days(release.days, 1)]
            if last.status == "rolled back" or last.day in names:
                return
        progress.say(f"Building a challenger, because {reason}")
        known = {day.name for day in release.days}
        extra = [day for day in self.partitions if day.name in set(accept) - known]
        judged_on = extra[-1] if extra else release.days[-1]
        verdict = Verdict(
            day=judged_on.name,
            signature=judged_on.signature,
            status="published",
            settings=settings,
            challenger=reason,
            period=release.days[-1].period,
        )

        def build(builder: Builder) -> Candidate:
            challenger = Challenger(self._config, self._releases, live, self.partitions, builder)
            candidate = challenger.after_edit(extra, paired=not forced)
            candidate.release.verdicts = [*map(self._verdict_for, extra), verdict]
            return candidate

        yield from self._decide(build, verdict, forced)

    def _decide(
        self,
        build: Callable[[Builder], Candidate],
        verdict: Verdict,
        forced: bool,
        record_rejection: bool = True,
    ) -> list[Verdict]:
        """Builds, trains and gates a candidate, and publishes it or records why not."""
        from clickrank.pipeline.training.export import export

        lease, decided = self._lease, [verdict]
        try:
            with Cluster() as cluster:
                candidate = build(Builder(self._current, self._settings, forced, cluster))
            self._train_and_gate(candidate, verdict, forced)
        except Rejected as rejection:
            verdict.status, verdict.reasons = "rejected", rejection.reasons
            lease.check()
            if record_rejection:
                self._verdicts.record(verdict)
        else:
            config, release = candidate.job.config, candidate.release
            export(
                config.output, storage.join(config.output, BUNDLE), weights=config.serving.weights
            )
            for own in (decided := release.verdicts):
                own.status, own.reasons, own.held = "published", [], None
                own.folder = release.folder
            lease.check()
            self._releases.publish(release)
            self._current = release
        held = [earlier.held for earlier in self._earlier_verdicts() if earlier.held]
        write_page(self._config, self._releases)
        clean_up(self._config, self._releases, held, lease)
        return decided

    def _train_and_gate(self, candidate: Candidate, verdict: Verdict, forced: bool) -> None:
        job, valid = candidate.job, candidate.job.splits.valid
        try:
            metrics = launch(job.config.train, partial(claimed, job)) or {}
        except NotFinite as error:
            raise Rejected([str(error)]) from None
        for warning in metrics["warnings"]:
            progress.say(f"Warning: {warning}")
        verdict.folder, labels = candidate.release.folder, metrics["valid"]["labels"]
        ratios = {name: found["predicted_over_observed"] for name, found in labels.items()}
        candidate.release.held_out_ratios = ratios
        verdict.figures |= {
            key: metrics["valid"][key] for key in FIGURES if key in metrics["valid"]
        }
        if forced:
            return
        a_day = 1 if verdict.challenger else len(last_days(candidate.release.profiles, 1))
        clearly = candidate.must_beat_constant
        reasons = list(gate.no_better_than_constant(labels, valid, a_day, clearly))
        if candidate.rival:
            reasons += gate.objections(job.config, candidate.rival, valid, a_day)
        if reasons:
            raise Rejected(reasons)
