"""Prepares and checks an arriving day, and decides which days are trained on with it."""

from clickrank.pipeline import progress
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily import baseline, checks
from clickrank.pipeline.daily.candidates import (
    Builder,
    Candidate,
    Rejected,
    TooSmall,
    rejecting_bad_data,
)
from clickrank.pipeline.daily.challenger import Challenger
from clickrank.pipeline.daily.checks import DRIFTED, LOST_SKILL, Objection
from clickrank.pipeline.daily.days import PreparedDay, arrange, dispensable, prepare_day
from clickrank.pipeline.daily.gate import LevelChange, Rival
from clickrank.pipeline.daily.live import Published
from clickrank.pipeline.daily.partitions import Partition
from clickrank.pipeline.daily.profiles import Profile, profile_day
from clickrank.pipeline.daily.verdicts import HeldBack, Verdict
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.settle import settle
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.fit import fit
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_folder
from clickrank.pipeline.preprocessing.logs import first_encoder
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.sources.files import natural_order


def first_day(
    config: Config, partition: Partition, verdict: Verdict, builder: Builder
) -> Candidate:
    """An error in the data ends the command here, since it is more likely the config's fault."""

    def fit_first(config: Config, train: Split, _: list[Split]) -> tuple[Fitted, None]:
        return fit(config.features, config.data, train, fitted_folder(config), cluster), None

    cluster = builder.cluster
    config, encoder = first_encoder(config, partition.files)
    day = prepare_day(config, encoder, partition, None, cluster)
    builder.check_files(config, day)
    rows = arrange(config, encoder, [day], None, cluster)
    try:
        candidate = builder.anew(config, encoder, rows, 1, fit_first)
    except TooSmall as error:  # the next day can be the first
        raise Rejected([str(error)]) from None
    profile = profile_day(day, rows.wholes[0], config.data, candidate.job.fitted.fields, None)
    candidate.release.profiles, candidate.release.verdicts = [profile], [verdict]
    _note(verdict, profile)
    return candidate


def _note(verdict: Verdict, profile: Profile) -> None:
    verdict.period = profile.period
    verdict.figures |= {
        "rows": profile.rows,
        "mean": next(iter(profile.label_means.values())).mean,
        "live_auc": profile.main.auc,
        "live_predicted_over_observed": profile.main.predicted_over_observed,
    }


class Intake:
    """A day as the live model sees it: prepared by its encoder, and scored by it.

    If the config has dropped a feature that the live model still has, the day may lack that column
    or be broken in it. Otherwise the challenger would have no day on which to take over.
    """

    def __init__(
        self,
        wanted: Config,
        live: Published,
        partition: Partition,
        verdict: Verdict,
        builder: Builder,
    ) -> None:
        self._live, self._verdict, self._builder = live, verdict, builder
        self._config = config = live.settings
        self._dropped = set(config.features.names) - set(wanted.features.names)
        # A side table that cannot be read is not the day's fault, so it ends the command.
        encoder, cluster, optional = live.encoder, builder.cluster, None
        if self._dropped:
            optional = dispensable(encoder) - set(Encoder.for_training(wanted).inputs)
        with rejecting_bad_data():
            self._encoder = encoder = settle(encoder, partition.files)
            before = live.release.days[-1].period
            self._day = prepare_day(config, encoder, partition, before, cluster, optional)
            builder.check_files(config, self._day)
            self._rows = arrange(config, encoder, [self._day], live.release.counted, cluster)
        fields = live.fitted.fields
        self._profile = profile_day(
            self._day, self._rows.wholes[0], config.data, fields, live.scorer
        )
        _note(verdict, self._profile)

    def _objections(self, accepted: list[Profile], held: list[HeldBack]) -> list[Objection]:
        found = baseline.objections(self._profile, accepted, held, self._config.daily)
        return [objection for objection in found if objection.feature not in self._dropped]

    def next_day(self, verdicts: list[Verdict], forced: bool) -> Candidate:
        """Raises `Rejected` unless the day is as usual, or confirms a change that has lasted."""
        verdict, profile, limits = self._verdict, self._profile, self._config.daily
        earlier = [
            other
            for other in verdicts
            if natural_order(other.day) < natural_order(verdict.day)
            and set(other.files).isdisjoint(verdict.files)
        ]
        held, accepted = [o.held for o in earlier if o.held], self._live.release.profiles
        found, lasted = self._objections(accepted, held), []
        doubted = checks.skill_is_in_doubt(profile, baseline.recent(profile, accepted, limits))
        doubted |= any(objection.topic == LOST_SKILL for objection in found)
        if changes := [] if forced else found:
            lasted = self._held_for(changes, earlier)
            accepted = baseline.superseded(accepted, lasted[0].day.name if lasted else verdict.day)
        joining = [one for one in held if not one.topics or one in lasted]
        try:
            candidate = self._continued([one.day for one in joining])
        except TooSmall as error:
            if not found:
                verdict.held = HeldBack(day=self._day, profile=profile, topics=[])
            raise Rejected([str(error)]) from None
        release, names = candidate.release, {one.day.name for one in joining}
        profiles = [*(one.profile for one in joining), profile]
        release.profiles = baseline.extended(accepted, profiles, limits)
        release.verdicts = [*(o.model_copy() for o in earlier if o.day in names), verdict]
        drifted = (one.feature for one in changes if one.feature and one.topic.startswith(DRIFTED))
        release.drifted = sorted({*release.drifted, *drifted})
        return candidate._replace(rival=self._rival(), must_beat_constant=doubted)

    def _held_for(self, found: list[Objection], earlier: list[Verdict]) -> list[HeldBack]:
        """The days held back for the same change. Raises `Rejected` unless that has lasted."""
        reasons, topics = [one.reason for one in found], [one.topic for one in found]
        if any(objection.broken for objection in found):
            raise Rejected(reasons)
        # It stays held back if the gate rejects it too, so that the next day can try again.
        self._verdict.held = HeldBack(day=self._day, profile=self._profile, topics=topics)
        if (lasted := baseline.lasting(self._profile, found, earlier, self._config.daily)) is None:
            raise Rejected(reasons)
        progress.say(f"A change has lasted, and is learnt: {'; '.join(reasons)}")
        return lasted

    def _continued(self, joining: list[PreparedDay]) -> Candidate:
        config, encoder, rows = self._config, self._encoder, self._rows
        if joining:  # the day's counters must then see those days' events
            days, state = [*joining, self._day], self._live.release.counted
            rows = arrange(config, encoder, days, state, self._builder.cluster)
        return self._builder.continued(config, encoder, rows, self._live)

    def _rival(self) -> Rival:
        scorer, usual, changes = self._live.scorer, self._live.release.held_out_ratios, {}
        for label, scores in zip(scorer.labels, self._profile.live, strict=True):
            ratios = scores.predicted_over_observed or 0, usual.get(label) or 1
            if min(ratios) > 0:
                changes[label] = LevelChange(scores.correction, *ratios)
        return Rival(scorer, changes)

    def corrected_day(self, challenger: Challenger, forced: bool) -> Candidate:
        """Checks a published day's new files against the other days, and trains on them again."""
        name, release = self._day.name, self._live.release
        if all(day.name != name for day in release.days):
            raise UserError(
                f"{name} is older than daily.id_days, so it cannot be trained on again."
            )
        # The live model has seen the day's earlier version, which may have been the faulty one.
        self._profile.live = []
        self._profile.superseded = any(p.superseded for p in release.profiles if p.day == name)
        others = [profile for profile in release.profiles if profile.day != name]
        comparable = any(not other.superseded for other in others)
        if not forced and comparable and (found := self._objections(others, [])):
            raise Rejected([objection.reason for objection in found])
        with rejecting_bad_data():
            candidate = challenger.after_correction(self._day)
        if candidate.release.generation == release.generation:
            own = candidate.release.profiles
            candidate.release.profiles = [self._profile if p.day == name else p for p in own]
        candidate.release.verdicts = [self._verdict]
        return candidate
