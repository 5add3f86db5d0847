"""Records what the loop decided about each day, so that a rerun does not take the day again."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from pydantic import BaseModel

from clickrank.pipeline import storage
from clickrank.pipeline.daily.days import PreparedDay
from clickrank.pipeline.daily.partitions import folder_name
from clickrank.pipeline.daily.periods import Period
from clickrank.pipeline.daily.profiles import Profile
from clickrank.pipeline.sources.files import natural_order

READS_AT_ONCE = 16


class HeldBack(BaseModel):
    """A rejected day that may yet be trained on, because nothing shows that it is broken."""

    day: PreparedDay
    profile: Profile
    topics: list[str]
    """How it differs from the baseline. With none, it was only too small to train on alone."""


class Verdict(storage.Stored):
    """What became of a day, or of a challenger that was judged on that day's held-out rows."""

    day: str
    signature: str
    """Identifies the day's files, so that a rejected day is tried again if they change."""
    status: Literal["published", "rejected", "rolled back"]
    reasons: list[str] = []
    settings: str | None = None
    """A digest of the config, so that a rejected day is tried again if that changes. Format 1 has
    none."""
    challenger: str | None = None
    """For a challenger, why it was built."""
    period: Period = Period()
    files: list[str] = []
    """A digest of each file's URI, so that no file is trained on again under another day's name."""
    held: HeldBack | None = None
    figures: dict[str, int | float | None] = {}
    folder: str | None = None
    """If it was trained on, the folder of that run, relative to the output."""

    @property
    def title(self) -> str:
        return f"challenger on {self.day}" if self.challenger else self.day

    @property
    def file_name(self) -> str:
        return f"{folder_name(self.day)}{f'-{self.settings}' if self.challenger else ''}.json"

    @property
    def outcome(self) -> str:
        """The status and its reasons, as a person is told them."""
        text = self.status + (f", because {'; '.join(self.reasons)}" if self.reasons else "")
        if self.held and self.held.topics:
            return f"{text}. It is held back, and is learnt if that change lasts"
        return f"{text}. It is held back for the next day" if self.held else text


class Verdicts:
    """All the verdicts under one output. They are read once, and kept in step with the store."""

    def __init__(self, output: str) -> None:
        self._folder = storage.join(output, "days")
        uris = [e.uri for e in storage.list_files(self._folder, False) if e.uri.endswith(".json")]
        with ThreadPoolExecutor(READS_AT_ONCE) as pool:
            found = pool.map(_load, uris)
        self._by_file = {verdict.file_name: verdict for verdict in found if verdict}

    def in_order(self) -> list[Verdict]:
        """By day, with each challenger after the day that it was judged on."""
        found = self._by_file.values()
        return sorted(found, key=lambda v: (natural_order(v.day), v.challenger is not None))

    def of_days(self) -> list[Verdict]:
        return [verdict for verdict in self.in_order() if not verdict.challenger]

    def of_day(self, name: str) -> Verdict | None:
        return self._by_file.get(f"{folder_name(name)}.json")

    def trained_files(self) -> dict[str, str]:
        """Maps the digest of each file that has been trained on to its day."""
        taken = (v for v in self._by_file.values() if v.status != "rejected" and not v.challenger)
        return {file: verdict.day for verdict in taken for file in verdict.files}

    def record(self, verdict: Verdict) -> None:
        if self._by_file.get(verdict.file_name) != verdict:
            storage.save(storage.join(self._folder, verdict.file_name), verdict)
            self._by_file[verdict.file_name] = verdict.model_copy(deep=True)


def _load(uri: str) -> Verdict | None:
    """Passes over a file that a user has put there. Ours end in a digest."""
    return (
        storage.load(uri, Verdict)
        if re.search(r"-[0-9a-f]{6}(-[0-9a-f]{16})?\.json$", uri)
        else None
    )
