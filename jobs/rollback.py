from clickrank.jobs.display import show
from clickrank.pipeline.checkpoints.lease import Lease
from clickrank.pipeline.config import load_config
from clickrank.pipeline.daily.page import write_page
from clickrank.pipeline.daily.releases import Releases


def main(path: str, overrides: list[str]) -> None:
    config = load_config(path, overrides)
    releases = Releases(config.output)
    if releases.current():
        Lease.take(releases.output)  # so that a day in training cannot publish over this
    given_up, restored = releases.roll_back()
    write_page(config, releases)
    before, now = (release.verdicts[-1].title for release in (given_up, restored))
    show(f"{releases.pointer} has moved from {before} back to {now}.")
