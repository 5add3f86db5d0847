from clickrank.jobs.display import print_table, show
from clickrank.pipeline.config.load import checked_uri, load_config
from clickrank.pipeline.config.metrics import Metric
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation.comparison import Comparison, compare
from clickrank.pipeline.evaluation.paired import Difference, shared_level

VERDICTS = {1: "better", -1: "worse", 0: "no clear difference"}


def main(runs: list[str], metric: str | None, split: str | None, level: float) -> None:
    if len(runs) < 2:
        raise UserError("compare takes two runs or more.")
    try:
        asked = Metric.parse(metric) if metric else None
    except ValueError as error:
        raise UserError(f"--metric: {error}") from None
    base, *others = (
        load_config(run).output if run.endswith((".yaml", ".yml")) else checked_uri(run)
        for run in runs
    )
    comparisons = [compare(base, other, split, asked) for other in others]
    for name, comparison in zip(runs[1:], comparisons, strict=True):
        _show(runs[0], name, comparison, shared_level(level, len(others)))


def _show(base: str, name: str, comparison: Comparison, level: float) -> None:
    split, label, metric, whole, slices = comparison
    show(f"{name} against {base}, for {label} on {whole.rows:,} {split} rows")
    columns = ["base", "this", "difference", f"{100 * level:.4g}% interval", ""]
    shown = {metric.name: None} | whole.differences
    print_table(["", *columns], ([key, *_cells(found, level)] for key, found in shown.items()))
    if slices:
        wider = shared_level(level, len(slices))
        show(f"\n{metric} by slice, with intervals widened for {len(slices)} slices:")
        rows = (
            [f"{column}={value}", paired.rows, *_cells(paired.differences.get(metric.name), wider)]
            for (column, value), paired in slices.items()
        )
        print_table(["", "rows", *columns[:3], "interval", ""], rows)
    winners = {key: difference.winner(level) for key, difference in whole.differences.items()}
    won = winners.get(metric.name, 0)
    verdict = f"{name if won > 0 else base} is better" if won else "no clear difference"
    # A model that ranks worse within users or requests must not pass for simply better.
    against = [k for k, w in winners.items() if w * won < 0 and Metric(k).facts.within]
    but = f", but it ranks worse, by {' and '.join(against)}" if against else ""
    show(f"\nVerdict: {verdict} in {metric}{but}.\n")


def _cells(difference: Difference | None, level: float) -> list[str]:
    if difference is None:
        return ["n/a"] * 4 + ["undefined on these rows"]
    low, high = difference.interval(level)
    figures = [f"{difference.first:.5f}", f"{difference.second:.5f}", f"{difference.change:+.5f}"]
    return [*figures, f"{low:+.5f} to {high:+.5f}", VERDICTS[difference.winner(level)]]
