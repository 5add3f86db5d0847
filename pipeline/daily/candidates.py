"""Makes the training job for some days: from nothing, from a release, or from its tables."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from clickrank.pipeline import progress, storage
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.daily.days import Arranged, PreparedDay, TrainedDay
from clickrank.pipeline.daily.gate import Rival
from clickrank.pipeline.daily.live import Published
from clickrank.pipeline.daily.partitions import folder_name
from clickrank.pipeline.daily.periods import last_days
from clickrank.pipeline.daily.releases import Release
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import Job, WarmStart, with_defaults
from clickrank.pipeline.preprocessing import copies, splitting
from clickrank.pipeline.preprocessing.fit import refit
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_folder
from clickrank.pipeline.preprocessing.manifest import Manifest, prepared_folder
from clickrank.pipeline.preprocessing.outcomes import check_links
from clickrank.pipeline.preprocessing.split import UNIT, Rule, Segment, Split
from clickrank.pipeline.preprocessing.survey import check_trainable, downsampled, survey
from clickrank.pipeline.preprocessing.targets import Targets

Fitter = Callable[[Config, Split, list[Split]], tuple[Fitted, WarmStart | None]]
"""Given the final config, the training rows and the rows to count ids over, it fits the id map and
says which weights training starts with."""


class Rejected(Exception):
    """Ends the work on a day that failed a check or the gate. The loop goes on to the next day."""

    def __init__(self, reasons: list[str]) -> None:
        self.reasons = reasons


class TooSmall(UserError):
    """The rows have no click, or some other label does not vary in them."""


@contextmanager
def rejecting_bad_data(unless: bool = False) -> Iterator[None]:
    """Turns an error in the day's data into a rejection of that day.

    An I/O error is never the day's fault, so it still ends the command.
    """
    try:
        yield
    except UserError as error:
        if unless or isinstance(error.__cause__, OSError):
            raise
        raise Rejected([str(error)]) from error


class Candidate(NamedTuple):
    """A training job, the release to publish if it passes the gate, and the model to beat."""

    job: Job
    release: Release
    rival: Rival | None = None
    must_beat_constant: bool = False
    """Whether a tie with a constant is not enough, since the day's labels are in doubt."""


class Builder:
    """Builds one candidate. The caller then gives its release the profiles and the verdicts."""

    def __init__(self, live: Release | None, settings: str, forced: bool, cluster: Cluster) -> None:
        """`settings` is the config's digest. If `forced`, the rows are not checked for copies."""
        self._live, self._settings, self._forced, self.cluster = live, settings, forced, cluster
        self._started = time.perf_counter()

    def check_files(self, config: Config, day: PreparedDay) -> None:
        if not self._forced and not config.data.allow_copies:
            copies.refuse_copied_files(day.files)

    def continued(
        self, config: Config, encoder: Encoder, rows: Arranged, base: Published
    ) -> Candidate:
        """Goes on from all of a release's weights, over its held-out rows and the later days."""

        def fit(config: Config, train: Split, counted: list[Split]) -> tuple[Fitted, WarmStart]:
            with rejecting_bad_data():
                check_links(base.trained.layout.links, train, rows.days[-1].name)
            return refit(base.fitted, counted, fitted_folder(config), self.cluster), base.start

        config = changed(
            config, {"train.epochs": config.daily.epochs, "train.validate_every": None}
        )
        segments = [base.release.held_out, *rows.training_segments(len(rows.days))]
        candidate = self._build(config, encoder, rows, segments, base.release.days, fit)
        for name in ("generation", "sized_for", "drifted"):
            setattr(candidate.release, name, getattr(base.release, name))
        return candidate

    def anew(
        self, config: Config, encoder: Encoder, rows: Arranged, days: int, fit: Fitter
    ) -> Candidate:
        """Trains a new network on the last so many of the days."""
        candidate = self._build(config, encoder, rows, rows.training_segments(days), [], fit)
        candidate.release.generation = candidate.release.folder
        candidate.release.sized_for = sum(day.rows.rows for day in candidate.release.days[-days:])
        return candidate

    def _build(
        self,
        config: Config,
        encoder: Encoder,
        rows: Arranged,
        segments: list[Segment],
        before: list[TrainedDay],
        fit: Fitter,
    ) -> Candidate:
        last, previous = rows.days[-1], self._live.folder if self._live else None
        # The folder is named after the rows and what training starts from, so a rerun continues
        # from a checkpoint there only if both are the same.
        origin = storage.digest(
            [day.signature for day in rows.days], previous, self._settings, len(before)
        )
        folder, prepared = f"days/{folder_name(last.name)}-{origin[:8]}", prepared_folder(config)
        own = {"data.train": [file.uri for file in last.files], "data.prepared": prepared}
        config = changed(config, own | {"output": storage.join(config.output, folder)})
        data, cluster, targets = config.data, self.cluster, Targets.of(config.data)
        train, earlier, valid, none = (
            survey(prepared, chosen, targets, cluster)
            for chosen in (segments, [rows.earlier], [rows.latest], [])
        )
        if not self._forced and not data.allow_copies:
            with rejecting_bad_data(unless=self._live is None):
                valid, notes = splitting.without_copies(
                    valid, segments, targets, last.name, cluster
                )
            for note in notes:
                progress.say(note)
        train = downsampled(train, data, cluster)
        try:
            check_trainable(train, data, last.name)
        except UserError as error:
            raise TooSmall(*error.args) from None
        new = [
            TrainedDay.model_validate(dict(day) | {"rows": downsampled(whole, data, cluster)})
            for day, whole in zip(rows.days, rows.wholes, strict=True)
        ]
        days = last_days([*before, *new], config.daily.id_days)
        # The output may have moved since those splits were recorded, so their folder is set again.
        counted = [day.rows.model_copy(update={"folder": prepared}) for day in days[:-1]]
        config, chosen = with_defaults(config, train)
        fitted, start = fit(config, train, [*counted, downsampled(earlier, data, cluster)])
        job = Job(
            config,
            chosen,
            Manifest(
                config=config,
                encoder=encoder,
                splits={"train": last.files},
                snapshots=last.snapshots,
                counted=rows.counted,
            ),
            splitting.Splits(train=train, valid=valid, test=none),
            fitted,
            seconds=time.perf_counter() - self._started,
            start_from=start,
            whole_day=self._whole_day(config, days) if config.evaluation.calibrate else None,
        )
        release = Release(
            folder=folder,
            day=last.name,
            signature=last.signature,
            previous=previous,
            fitted=fitted.key,
            counted=rows.counted,
            held_out=rows.latest,
            days=days,
            profiles=[],
        )
        return Candidate(job, release)

    def _whole_day(self, config: Config, days: list[TrainedDay]) -> Split:
        """An even sample of the last 24 hours' rows, without downsampling."""
        parts = [part for day in last_days(days, 1) for part in day.rows.segments[-1].parts]
        share = min(splitting.MOST_HELD_OUT_ROWS / sum(part.rows for part in parts), 1)
        blocks = sum(-(-part.rows // part.block_rows) for part in parts)
        stride = max(1, min(int(0.5 / share), blocks // splitting.FEWEST_DRAWN_BLOCKS))
        rule = Rule(by="fraction", high=int(share * stride * UNIT), stride=stride)
        sample = [Segment(parts=parts, rule=rule)]
        return survey(prepared_folder(config), sample, Targets.of(config.data), self.cluster)
