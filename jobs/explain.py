from clickrank.jobs.display import print_table, show
from clickrank.pipeline.config.load import checked_source
from clickrank.pipeline.serving.bundle import format_of_logs
from clickrank.pipeline.serving.explain import Explainer, Weight
from clickrank.pipeline.serving.importance import LabelledSample
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.sources import find_files


def main(
    path: str, log: str, top: int, rows: int, overrides: list[str], only: str | None = None
) -> None:
    scorer, files = Scorer.load(path), find_files([checked_source(log)], "LOG")
    written = format_of_logs(scorer.bundle, files[0], overrides)
    sample = LabelledSample(scorer, files, written, rows, only)
    explainer = Explainer(sample)
    for place, (label, importances) in enumerate(sample.importances().items()):
        loss, skill = sample.measures(label)
        gap, shuffled = "\n" * bool(place), f"shuffled among {len(sample.table):,} rows"
        show(f"{gap}For {label}, when a feature is {shuffled}:")
        print_table(["feature", f"{loss} rises by", f"{skill.title} falls by"], importances)
        _print_weights("id", explainer.weights(label, top))
    _print_weights("pair", explainer.pairs(top))


def _print_weights(title: str, weights: list[Weight]) -> None:
    if weights:
        print()
        print_table([title, "weight", "rows"], weights)
