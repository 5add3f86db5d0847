from collections.abc import Collection

from clickrank.jobs.display import show
from clickrank.pipeline.config import load_config
from clickrank.pipeline.daily.loop import run_days
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.daily.status import status_of
from clickrank.pipeline.errors import Stale


def main(
    path: str,
    overrides: list[str],
    accept: Collection[str],
    retrain: Collection[str] = (),
    accept_settings: bool = False,
) -> None:
    config, taken = load_config(path, overrides), 0
    for verdict in run_days(config, accept, retrain, accept_settings):
        show(f"{verdict.title}: {verdict.outcome}")
        taken += 1
    releases = Releases(config.output)
    status = status_of(config, releases)
    state = (
        f"{releases.pointer} is the model of {status.day}" if status.day else "None is published"
    )
    show(f"{'' if taken else 'No new day is complete. '}{state}.")
    if status.stale:
        raise Stale(status.stale)
