"""Stores the daily loop's releases and verdicts, and the `current` pointer that servers follow."""

from collections.abc import Iterator
from typing import Literal

from clickrank.pipeline import ownership, storage
from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily.checks import Profile
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation import scores
from clickrank.pipeline.features import counted
from clickrank.pipeline.preprocessing.fitted import delete_fitted, fitted_folder
from clickrank.pipeline.preprocessing.manifest import prepared_folder
from clickrank.pipeline.preprocessing.split import Segment, Split
from clickrank.pipeline.serving.bundle import Pointer

BUNDLE = "bundle"


class Release(storage.Stored):
    """A published day, with all that the next day needs in order to continue from it.

    It never changes once `current` has pointed at it. The loop's state is kept here, and not in a
    shared file, so moving `current` back restores more than the model: also the held-out rows, the
    days over which ids are counted, and the baseline for the checks.
    """

    folder: str
    """The day's folder, relative to the output.

    It is an ordinary run's output too, with checkpoints, metrics and a report.
    """
    day: str
    day_folder: str
    signature: str
    previous: str | None
    fitted: str
    counted: str | None = None
    """With counters or histories, the pass whose state the next day goes on from."""
    held_out: Segment
    """The day's latest rows, which were held out for the gate. The next day trains on them."""
    recent: list[Split]
    """The training rows of the last days, over which ids are counted."""
    profiles: list[Profile]
    """The profiles of the last accepted days, which the next day is checked against."""


class Verdict(storage.Stored):
    """What the loop decided about a day, stored so that a rerun does not take the day again.

    `signature` identifies the day's files, so a rejected day is tried again if they change.
    """

    day: str
    signature: str
    status: Literal["published", "rejected"]
    reasons: list[str] = []


class Releases:
    """Reads and writes the releases and verdicts under one output.

    Writing the small file `current` is the one step that publishes a release, and it comes after
    the release's own files are written. A kill at any moment therefore leaves `current` on a whole
    bundle. Each release names the one before it, which is how a rollback finds its way back.
    """

    def __init__(self, output: str) -> None:
        self.output, self.pointer = output, storage.join(output, "current")

    def uri(self, folder: str, *names: str) -> str:
        return storage.join(self.output, folder, *names)

    def current(self) -> Release | None:
        pointer = storage.load(self.pointer, Pointer)
        if pointer is None:
            return None
        folder = pointer.bundle.removesuffix(f"/{BUNDLE}")
        if (release := self._open(folder)) is None:
            raise storage.Damaged(f"{self.uri(folder, 'release.json')} is missing.")
        return release

    def _open(self, folder: str | None) -> Release | None:
        return storage.load(self.uri(folder, "release.json"), Release) if folder else None

    def lineage(self) -> Iterator[Release]:
        """Yields the current release and then the earlier ones, as far back as they are kept."""
        release = self.current()
        while release:
            yield release
            release = self._open(release.previous)

    def publish(self, release: Release) -> None:
        storage.save(self.uri(release.folder, "release.json"), release)
        storage.save(self.pointer, Pointer(bundle=f"{release.folder}/{BUNDLE}"))
        self.confirm(release)

    def confirm(self, release: Release) -> None:
        """Records the release's day as published, unless that is already recorded.

        This also repairs a run that was killed after it moved `current` but before it stored the
        verdict.
        """
        verdict = Verdict(day=release.day, signature=release.signature, status="published")
        recorded = self.verdict(release.day_folder)
        if not recorded or (recorded.status, recorded.signature) != (
            "published",
            release.signature,
        ):
            self.record(release.day_folder, verdict)

    def roll_back(self) -> tuple[Release, Release]:
        """Moves `current` back one release. Returns the release given up and the one restored.

        The day that is given up stays recorded as published, so it is not trained on again.
        """
        current = self.current()
        previous = current and self._open(current.previous)
        if current is None or previous is None:
            raise UserError(f"{self.output} has no earlier release to go back to.")
        self.confirm(current)
        storage.save(self.pointer, Pointer(bundle=f"{previous.folder}/{BUNDLE}"))
        return current, previous

    def verdict(self, day_folder: str) -> Verdict | None:
        return storage.load(self.uri("days", f"{day_folder}.json"), Verdict)

    def record(self, day_folder: str, verdict: Verdict) -> None:
        storage.save(self.uri("days", f"{day_folder}.json"), verdict)

    def discard(self, release: Release, config: Config) -> None:
        """Deletes a day's checkpoints, scores, bundle, id map and state. Its reports stay."""
        folder = release.folder
        storage.delete(self.uri(folder, "release.json"))
        checkpoints = Checkpoints(self.uri(folder))
        for name in checkpoints.names():
            checkpoints.delete(name)
        scores.delete(self.uri(folder))
        storage.delete_matching(self.uri(folder, BUNDLE), ownership.BUNDLE_FILES)
        delete_fitted(fitted_folder(config), release.fitted)
        if release.counted:
            counted.delete_state(prepared_folder(config), release.counted)
