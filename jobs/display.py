"""Results as tables on standard output."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import DataSettings
from clickrank.pipeline.errors import printable
from clickrank.pipeline.evaluation.report import figure, titles
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.splitting import Splits

WIDTH_OFF_A_TERMINAL = 200
IN_REPORT_ONLY = {"click_rate", "mean", "ndcg", "pr_auc", "normalized_entropy", "calibration_error"}


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1
) -> None:
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(
            Text(title), justify="left" if index < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_one_line(c) if isinstance(c, str) else figure(c)) for c in row))
    Console(width=None if Console().is_terminal else WIDTH_OFF_A_TERMINAL).print(table)


def _one_line(cell: str) -> str:
    return printable(cell).replace("\n", "\\n")


def show(text: str) -> None:
    print(printable(text), flush=True)


def percent(share: float | None) -> str:
    return "n/a" if share is None else f"{share:.2%}"


def print_splits(splits: Splits, data: DataSettings) -> None:
    named = {n: s for n, s in vars(splits).items() if isinstance(s, Split) and s.rows}
    if data.one_plain_label:
        rows = ([n, s.rows, s.clicks, percent(s.clicks / s.rows)] for n, s in named.items())
        print_table(["", "rows", "clicks", "click rate"], rows)
    else:
        means = (
            [n, s.rows, *(t.mean if t.weight else None for t in s.totals)] for n, s in named.items()
        )
        print_table(["", "rows", *(f"mean {printable(name)}" for name in data.label_names)], means)


def print_metrics(metrics: dict[str, Any] | None, output: str) -> None:
    """Prints a run's summary. Any warning comes last, where it is least easily missed."""
    if metrics is None:
        return
    by_kind: dict[tuple[tuple[str, str], ...], list[list[Any]]] = {}
    labels = list(metrics["valid"]["labels"])
    for label, split in product(labels, ("valid", "test")):
        if (found := metrics[split]["labels"][label])["rows"]:
            columns = {
                key: title for key, title in titles(found).items() if key not in IN_REPORT_ONLY
            }
            name = f"{label}, {split}" if len(labels) > 1 else split
            by_kind.setdefault(tuple(columns.items()), []).append([name, *map(found.get, columns)])
    for header, rows in by_kind.items():
        print_table(["", *(title for _, title in header)], rows)
    train = metrics["train"]
    print(
        f"Trained on {train['kept_rows']:,} rows at {train['rows_per_second']:,.0f} rows/s, "
        f"waiting for data {train['data_wait']:.0%} of the time."
    )
    show(f"See metrics.json and {storage.join(output, 'report.html')}")
    for warning in metrics["warnings"]:
        show(f"Warning: {warning}")
