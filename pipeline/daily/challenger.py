"""Builds a model to take the live one's place, by replaying the recent days."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from clickrank.pipeline import progress
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily import kept
from clickrank.pipeline.daily.candidates import Builder, Candidate, Rejected, rejecting_bad_data
from clickrank.pipeline.daily.days import PreparedDay, arrange, dispensable, prepare_day
from clickrank.pipeline.daily.gate import Rival
from clickrank.pipeline.daily.live import Published
from clickrank.pipeline.daily.partitions import Partition
from clickrank.pipeline.daily.periods import last_days
from clickrank.pipeline.daily.profiles import profile_day
from clickrank.pipeline.daily.releases import Release, Releases
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.job import WarmStart, with_lists_as_trained
from clickrank.pipeline.preprocessing.fit import fit_fields, refit
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_folder
from clickrank.pipeline.preprocessing.logs import first_encoder
from clickrank.pipeline.preprocessing.manifest import prepared_folder
from clickrank.pipeline.preprocessing.outcomes import fit_links, fit_positions
from clickrank.pipeline.preprocessing.split import Segment, Split
from clickrank.pipeline.preprocessing.survey import survey
from clickrank.pipeline.preprocessing.targets import Targets

OUTGROWN_AT = 10
"""A model's defaults are chosen again once a replay would have this many times its first rows."""
UNPAIRED = (
    "the live model reads other rows of the log, so the two cannot be compared. "
    "To publish it all the same, add --accept-settings"
)


def reason_for(live: Published, config: Config) -> str | None:
    """Says why a challenger is due, if one is."""
    if live.edits:
        return f"the config has been edited ({live.edited})"
    if _is_outgrown(live.release, config):
        return f"the log has outgrown the {live.release.sized_for:,} rows of the first model"
    if stale := _stale_numbers(live):
        return f"the values of {', '.join(stale)} are no longer those that were fitted"
    return None


def _is_outgrown(release: Release, config: Config) -> bool:
    replayed = release.days[-_days_to_replay(release, release.days, config) :]
    rows = sum(day.rows.rows for day in replayed)
    return bool(release.sized_for and rows >= OUTGROWN_AT * release.sized_for)


def _stale_numbers(live: Published) -> list[str]:
    """The numbers that have drifted for good, or that were constant or absent when first fitted."""
    fields, latest = live.fitted.fields, live.release.profiles[-1].features
    return [
        number.name
        for number, scaling in zip(fields.features.dense, fields.scalings, strict=True)
        if number.name in live.release.drifted
        or (not scaling.edges and number.name in latest and latest[number.name].varies)
    ]


def _days_to_replay(release: Release, days: Sequence[PreparedDay], config: Config) -> int:
    """Days from before a lasting change would teach the new model what is no longer so."""
    outdated = {profile.day for profile in release.profiles if profile.superseded}
    return max(sum(d.name not in outdated for d in last_days(days, config.daily.replay_days)), 1)


class Challenger:
    """Replays the live model's recent days under today's config, or with a day corrected.

    If only the training settings or the rows differ, it goes on from all the weights of an earlier
    release. Otherwise it has a new network, and those of the live model's tables that still fit.
    """

    def __init__(
        self,
        config: Config,
        releases: Releases,
        live: Published,
        partitions: list[Partition],
        builder: Builder,
    ) -> None:
        self._config, self._releases, self._live, self._builder = config, releases, live, builder
        self._partitions = {partition.name: partition for partition in partitions}
        self._cluster = builder.cluster

    def _alike(self) -> Iterator[Release]:
        """The kept releases with the live model's network and tables, the newest first."""
        generation = self._live.release.generation
        return takewhile(lambda other: other.generation == generation, self._releases.lineage())

    def after_edit(self, extra: list[Partition], paired: bool) -> Candidate:
        """`extra` are days to add that the live model has not been trained on."""
        live, replayed = (
            self._live,
            last_days(self._live.release.days, self._config.daily.replay_days),
        )
        change_sums = ("train.batch_size", "train.embedding_optimizer")
        only_rates = all(key.startswith("train.") and key not in change_sums for key in live.edits)
        if live.edits and only_rates and not extra:
            for base in reversed(list(self._alike())):
                if 0 < len(later := self._days_after(base)) <= len(replayed):
                    return self._continued(live.wanted, base, later)
        return self._anew(self._config, list(live.release.days), extra, paired)

    def after_correction(self, day: PreparedDay) -> Candidate:
        """Trains again from before the day, so that its earlier version leaves no trace."""

        def corrected(days: Sequence[PreparedDay]) -> list[PreparedDay]:
            return [day if other.name == day.name else other for other in days]

        for base in self._alike():
            if day.name in [other.name for other in self._days_after(base)]:
                return self._continued(self._live.settings, base, corrected(self._days_after(base)))
        return self._anew(self._live.settings, corrected(self._live.release.days), [], True)

    def _days_after(self, base: Release) -> list[PreparedDay]:
        """The days that the live model has had since that release, if all are still known."""
        names = [day.name for day in self._live.release.days]
        return (
            list(self._live.release.days[names.index(base.day) + 1 :]) if base.day in names else []
        )

    def _continued(self, config: Config, base: Release, days: list[PreparedDay]) -> Candidate:
        live, start = self._live, Published(self._config, self._releases, base)
        days = self._prepared(config, live.encoder, days, [], reuse=True)
        rows = arrange(config, live.encoder, days, base.counted, self._cluster)
        candidate = self._builder.continued(config, live.encoder, rows, start)
        candidate.release.profiles = live.release.profiles
        candidate.release.drifted = live.release.drifted
        return candidate._replace(rival=Rival(live.scorer))

    def _anew(
        self, config: Config, days: list[PreparedDay], extra: list[Partition], paired: bool
    ) -> Candidate:
        live, cluster = self._live, self._cluster
        config = with_lists_as_trained(config, live.trained)
        if reuse := _reads_alike(config, live):
            encoder = live.encoder
        else:
            config, encoder = self._new_encoder(config, extra[-1:] or [self._latest_partition()])
        days = self._prepared(config, encoder, days, extra, reuse)
        rows = arrange(config, encoder, days, None, cluster)
        replayed = _days_to_replay(live.release, days, config)
        candidate = self._builder.anew(config, encoder, rows, replayed, self._fit)
        job, before = candidate.job, {profile.day: profile for profile in live.release.profiles}
        same_labels = kept.same_labels(job.config, live.trained.config) == live.scorer.labels
        for day, whole in zip(days, rows.wholes, strict=True):
            profile = profile_day(day, whole, config.data, job.fitted.fields, None)
            if old := before.get(day.name):
                profile.superseded, profile.waived = old.superseded, old.waived
                profile.live = old.live[:1] if same_labels else []
            candidate.release.profiles.append(profile)
        return candidate._replace(
            rival=self._rival(config, days[-1], rows.wholes[-1]) if paired else None
        )

    def _latest_partition(self) -> Partition:
        release = self._live.release
        found = self._partitions.get(release.day)
        if found is None or found.signature != release.signature:
            raise Rejected([f"the files of {release.day} have changed or gone since it was taken"])
        return found

    def _new_encoder(self, config: Config, latest: list[Partition]) -> tuple[Config, Encoder]:
        """It hashes ids and reads numbers by the live model's rules, so that tables still fit."""
        files, rules = latest[0].files, ("hash", "notations", "synonyms")
        with rejecting_bad_data():
            config, encoder = first_encoder(config, files)
            own = {name: getattr(self._live.scorer.encoder, name) for name in rules}
            own["notations"] = (encoder.notations or {}) | (own["notations"] or {})
            return config, encoder.model_copy(update=own)

    def _prepared(
        self,
        config: Config,
        encoder: Encoder,
        days: list[PreparedDay],
        extra: list[Partition],
        reuse: bool,
    ) -> list[PreparedDay]:
        """Prepares each day again unless its files can be reused, and leaves out any that fails.

        Only the last day must have every column.
        """
        new_columns = dispensable(encoder) - set(self._live.trained.encoder.inputs)
        names = list(dict.fromkeys([*(day.name for day in days), *(day.name for day in extra)]))
        known, found = {day.name: day for day in days}, list[PreparedDay]()
        for name in names:
            try:
                if reuse and name in known and known[name].files:
                    found.append(known[name])
                    continue
                if name not in self._partitions:
                    raise Rejected([f"the raw files of {name} are gone"])
                before = found[-1].period if found else None
                with rejecting_bad_data():
                    day = prepare_day(
                        config,
                        encoder,
                        self._partitions[name],
                        before,
                        self._cluster,
                        None if name == names[-1] else new_columns,
                    )
                found.append(day)
            except Rejected as rejection:
                if name == names[-1]:
                    raise
                progress.say(f"The replay leaves out {name}: {rejection.reasons[0]}")
        return found

    def _fit(self, config: Config, train: Split, counted: list[Split]) -> tuple[Fitted, WarmStart]:
        live = self._live
        before, old, tables = live.trained.config, live.fitted, []
        fields = fit_fields(config.features, train, self._cluster)
        # A model that the log has outgrown has too few buckets and shared rows to be worth keeping.
        if not _is_outgrown(live.release, config):
            fields = kept.with_kept_edges(fields, config, old.fields, before, _stale_numbers(live))
            tables = kept.fitting_tables(fields, config, old.fields, before)
        progress.say(f"Keeping {len(tables)} of {len(old.tables)} tables")
        adapted = {
            "fields": fields,
            "links": fit_links(config.data, train),
            "positions": fit_positions(config.data, train),
            "tables": {name: old.tables[name] for name in tables},
        }
        fitted = refit(
            old.model_copy(update=adapted), counted, fitted_folder(config), self._cluster
        )
        return fitted, live.start._replace(tables=tables, labels=kept.same_labels(config, before))

    def _rival(self, config: Config, day: PreparedDay, rows: Split) -> Rival:
        """The live model, with its own encoding of the day that the challenger is judged on."""
        live, before = self._live, self._live.trained.config.data
        if day.signature != live.release.signature:  # it is corrected, so the encoding is the same
            return Rival(live.scorer)
        segments, targets = [Segment(parts=live.release.held_out.parts)], Targets.of(before)
        own = survey(prepared_folder(config), segments, targets, self._cluster)
        if (own.rows, before.where) != (rows.rows, config.data.where):
            raise Rejected([UNPAIRED])
        return Rival(live.scorer, rows=own)


def _reads_alike(config: Config, live: Published) -> bool:
    """Whether the live model's prepared files are just what this config would make of the log."""
    new, old = (Encoder.for_training(c, live.scorer.encoder) for c in (config, live.settings))
    tracks = bool(config.features.keys) == bool(live.settings.features.keys)
    return tracks and new == old and config.data.join == live.settings.data.join
