"""Stores the daily loop's releases, and the `current` pointer that servers follow."""

from collections.abc import Iterator
from functools import cached_property

from clickrank.pipeline import storage
from clickrank.pipeline.daily.days import TrainedDay
from clickrank.pipeline.daily.periods import period_of
from clickrank.pipeline.daily.profiles import Profile
from clickrank.pipeline.daily.verdicts import Verdict, Verdicts
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.split import Segment, Split
from clickrank.pipeline.serving.bundle import Pointer
from clickrank.pipeline.sources.files import natural_order

BUNDLE, RELEASE = "bundle", "release.json"


class Release(storage.Stored):
    """A published model, with all that the next day needs in order to continue from it.

    It never changes once `current` has pointed at it. The loop's state is kept here, and not in a
    shared file, so moving `current` back restores more than the model: also the held-out rows, the
    days over which ids are counted, and the baseline for the checks.
    """

    folder: str
    """Its folder, relative to the output.

    It is an ordinary run's output too, with checkpoints, metrics and a report.
    """
    day: str
    """The day whose latest rows were held out for the gate."""
    signature: str
    previous: str | None
    fitted: str
    counted: str | None = None
    """With counters or histories, the pass whose state the next day goes on from."""
    held_out: Segment
    """The rows that were held out. The next day trains on them."""
    days: list[TrainedDay] = []
    """The last `daily.id_days` days that it was trained on, in that order."""
    profiles: list[Profile]
    """The profiles of the last accepted days, which the next day is checked against."""
    verdicts: list[Verdict] = []
    """Those that publishing it settles: of its new days, or of itself as a challenger."""
    generation: str = ""
    """The folder of the release that first had this network and these number statistics."""
    sized_for: int | None = None
    """How many rows that release was trained on, for which its defaults were chosen."""
    drifted: list[str] = []
    """The numbers whose distribution has changed for good since their statistics were fitted."""
    held_out_ratios: dict[str, float | None] = {}
    """Each label's predicted over observed on the held-out rows."""
    recent: list[Split] = []
    """What format 1 had in place of `days`."""

    @property
    def latest_day(self) -> str:
        """This is not `day` if that one landed late."""
        return max((day.name for day in self.days), key=natural_order)


class Releases:
    """Reads and writes the releases under one output.

    Writing the small file `current` is the one step that publishes a release, and it comes after
    the release's own files are written. A kill at any moment therefore leaves `current` on a whole
    bundle. Each release names the one before it, which is how a rollback finds its way back.
    """

    def __init__(self, output: str) -> None:
        self.output, self.pointer = output, storage.join(output, "current")

    @cached_property
    def verdicts(self) -> Verdicts:
        return Verdicts(self.output)

    def uri(self, folder: str, *names: str) -> str:
        return storage.join(self.output, folder, *names)

    def current_folder(self) -> str | None:
        pointer = storage.load(self.pointer, Pointer)
        return pointer.bundle.removesuffix(f"/{BUNDLE}") if pointer else None

    def current(self) -> Release | None:
        if (folder := self.current_folder()) is None:
            return None
        if (release := self.open(folder)) is None:
            raise storage.Damaged(f"{self.uri(folder, RELEASE)} is missing.")
        return release

    def open(self, folder: str | None) -> Release | None:
        release = storage.load(self.uri(folder, RELEASE), Release) if folder else None
        return self._from_format_1(release) if release and not release.days else release

    def _from_format_1(self, release: Release) -> Release:
        """Format 1 had one day in each release, and did not name the days before it."""
        own = Verdict(day=release.day, signature=release.signature, status="published")
        earlier = [
            verdict
            for verdict in self.verdicts.of_days()
            if verdict.status == "published" and natural_order(verdict.day) < natural_order(own.day)
        ]
        named = [*earlier, own][::-1]
        for verdict, rows in zip(named, reversed(release.recent), strict=False):
            name, signature = verdict.day, verdict.signature
            day = TrainedDay(name=name, signature=signature, period=period_of(name), rows=rows)
            release.days.insert(0, day)
        for verdict, profile in zip(named, reversed(release.profiles), strict=False):
            profile.day, profile.period = verdict.day, period_of(verdict.day)
        release.verdicts = [own]
        return release

    def lineage(self) -> Iterator[Release]:
        """Yields the current release and then the earlier ones, as far back as they are kept."""
        release = self.current()
        while release:
            yield release
            release = self.open(release.previous)

    def publish(self, release: Release) -> None:
        storage.save(self.uri(release.folder, RELEASE), release)
        storage.save(self.pointer, Pointer(bundle=f"{release.folder}/{BUNDLE}"))
        self.confirm(release)

    def confirm(self, release: Release) -> None:
        """Records the release's verdicts, unless they are already recorded.

        This also repairs a run that was killed after it moved `current` but before it stored them.
        """
        for verdict in release.verdicts:
            self.verdicts.record(verdict)

    def roll_back(self) -> tuple[Release, Release]:
        """Moves `current` back one release. Returns the release given up and the one restored.

        Its days are recorded as rolled back, so they are not trained on again unless they change.
        """
        current = self.current()
        previous = current and self.open(current.previous)
        if current is None or previous is None:
            raise UserError(f"{self.output} has no earlier release to go back to.")
        for verdict in current.verdicts:
            self.verdicts.record(verdict.model_copy(update={"status": "rolled back"}))
        storage.save(self.pointer, Pointer(bundle=f"{previous.folder}/{BUNDLE}"))
        self.confirm(previous)
        return current, previous
