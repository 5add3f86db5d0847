from clickrank.jobs.display import print_table, show
from clickrank.pipeline import storage
from clickrank.pipeline.config import load_config
from clickrank.pipeline.sweep import sweep


def main(path: str, overrides: list[str]) -> None:
    config = load_config(path, overrides)
    trials = sweep(config)
    watched = list(map(str, config.watched))
    rows = (
        [" ".join(f"{k}={v}" for k, v in changes.items()), status, *map(found.get, watched)]
        for changes, _, status, found in trials
    )
    print_table(["trial", "", *(f"valid {name}" for name in watched)], rows, text_columns=2)
    decided = next(
        name for name in (watched[0], watched[-1]) if trials[0].metrics[name] is not None
    )
    show(f"The winner by {decided} is in {trials[0].output}")
    show(f"Its config is {storage.join(config.output, 'best.yaml')}")
