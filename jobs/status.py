from clickrank.jobs.display import print_table, show
from clickrank.pipeline.config import load_config
from clickrank.pipeline.daily.live import Published
from clickrank.pipeline.daily.page import page_uri, titles_for
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.daily.status import status_of
from clickrank.pipeline.errors import Stale, UserError


def main(path: str, overrides: list[str], last: int, as_json: bool) -> None:
    config = load_config(path, overrides)
    releases = Releases(config.output)
    verdicts, current = releases.verdicts.in_order(), releases.current()
    if not (verdicts or current):
        raise UserError(f"`clickrank daily` has taken no day into {config.output} yet.")
    status = status_of(config, releases)
    if as_json:
        print(status.model_dump_json())
    else:
        shown = verdicts[len(verdicts) - min(last, len(verdicts)) :]
        titles = titles_for(shown)
        rows = ([v.title, v.status, *map(v.figures.get, titles)] for v in shown)
        print_table(["Partition", "Verdict", *titles.values()], rows, text_columns=2)
        for verdict in (verdict for verdict in shown if verdict.reasons):
            show(f"{verdict.title} was {verdict.outcome}.")
        if current:
            show(
                f"The live model is that of {status.day}, published {status.age_days:.1f} days ago."
            )
            if edited := Published(config, releases, current).edited:
                show(f"These edits to the config are not live: {edited}.")
        show(f"All verdicts are in {page_uri(config.output)}.")
    if status.stale:
        raise Stale(status.stale)
