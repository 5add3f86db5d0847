"""Says which model is live, and whether it has fallen behind the log."""

from datetime import UTC, datetime

from pydantic import BaseModel

from clickrank.pipeline.config import Config
from clickrank.pipeline.daily.periods import days_in
from clickrank.pipeline.daily.releases import BUNDLE, Releases
from clickrank.pipeline.serving.bundle import find_bundle
from clickrank.pipeline.sources.files import natural_order


class Status(BaseModel):
    """What `clickrank status --json` prints."""

    day: str | None = None
    """The latest day that the live model has been trained on, or None if there is no model."""
    published: datetime | None = None
    age_days: float | None = None
    days_behind: int
    """How many later days have been rejected or rolled back."""
    stale: str | None = None
    """Why the live model is stale, or None if it is not."""


def status_of(config: Config, releases: Releases) -> Status:
    current, limit = releases.current(), config.daily.stale_days
    latest, trained = current.latest_day if current else "", releases.verdicts.trained_files()
    missed = [
        verdict
        for verdict in releases.verdicts.of_days()
        if natural_order(verdict.day) > natural_order(latest)
        # An hour that was rejected alone may since have been published as part of its day.
        and not any(trained.get(file, verdict.day) != verdict.day for file in verdict.files)
    ]
    status = Status(day=latest or None, days_behind=days_in(missed))
    if current:
        _, bundle = find_bundle(releases.uri(current.folder, BUNDLE))
        status.published = datetime.fromisoformat(bundle.origin.exported)
        status.age_days = (datetime.now(UTC) - status.published).total_seconds() / 86_400
    subject = f"The live model, of {latest}, is stale" if current else "No model is published"
    if status.days_behind >= limit:
        last = missed[-1]
        since = (
            f"{len(missed)} later partitions are not in it" if current else "every day has failed"
        )
        status.stale = f"{subject}: {since}. {last.day} was {last.outcome}."
    elif status.age_days is not None and status.age_days >= limit:
        status.stale = f"{subject}: it was published {status.age_days:.1f} days ago."
    return status
