"""`report.html`: one file, with no script and nothing to fetch."""

from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np

from clickrank.pipeline import storage
from clickrank.pipeline.checkpoints.index import Trained
from clickrank.pipeline.config.load import to_yaml
from clickrank.pipeline.config.metrics import LOSS, METRICS, Metric
from clickrank.pipeline.evaluation.breakdown import Breakdown
from clickrank.pipeline.evaluation.charts import Line, chart
from clickrank.pipeline.evaluation.totals import BinaryTotals

if TYPE_CHECKING:
    from clickrank.pipeline.job import Job

ROC_POINTS = 200
COUNTS = {"rows": "Rows", "click_rate": "Rate", "mean": "Mean"}


def titles(figures: dict[str, Any]) -> dict[str, str]:
    """The titles of the figures that a label has, by key, with the ranking metrics leading."""
    metrics = [metric for key in figures if (metric := Metric(key)).family in METRICS]
    metrics.sort(key=lambda metric: list(METRICS).index(metric.family))
    return {k: t for k, t in COUNTS.items() if k in figures} | {m.name: m.title for m in metrics}


def figure(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.4f}"


def render(template: str, **values: Any) -> str:
    """Fills in a template, named by its path in this package's parent. All values are escaped."""
    import jinja2
    from rich.filesize import decimal

    loader = jinja2.FunctionLoader(
        lambda path: (files("clickrank.pipeline") / path).read_text("utf-8")
    )
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"figure": figure, "size": decimal}
    return environment.get_template(template).render(values)


def write_report(
    job: "Job", trained: Trained, metrics: dict[str, Any], results: dict[str, dict[str, Breakdown]]
) -> None:
    """`results` has each label's breakdown, for each split that has rows."""
    labels = {
        label: {split: found[label] for split, found in results.items()}
        for label in trained.layout.labels
    }
    page = render(
        "evaluation/report.html",
        name=storage.name_of(job.config.output),
        metrics=metrics,
        shown=next(reversed(results), None),
        labels=labels,
        titles=titles,
        position=job.config.data.position,
        learning_curves=_learning_curves(trained),
        score_charts={label: _score_charts(found) for label, found in labels.items()},
        tables=trained.layout.tables,
        maps=job.fitted.tables,
        placements=trained.placements,
        table_bytes=job.config.table_bytes,
        config=to_yaml(job.config),
    )
    storage.write(storage.join(job.config.output, "report.html"), [page.encode()])


def _learning_curves(trained: Trained) -> list[dict[str, Any]]:
    at, config = trained.progress, trained.config

    def valid(metric: Metric) -> Line:
        points = [(v.step, v.metrics.get(str(metric))) for v in at.validations]
        return Line("valid", *np.array(points, float).reshape(-1, 2).T)

    loss = Metric("logloss" if len(config.data.label_names) == 1 else LOSS)
    train = Line("train", *np.array(at.losses).reshape(-1, 2).T)
    watched = (Metric.parse(key) for v in at.validations[-1:] for key in v.metrics)
    return [chart("Loss while training", "step", "loss", [train, valid(loss)])] + [
        chart(f"{metric.title} while training", "step", str(metric), [valid(metric)])
        for metric in watched
        if metric.name not in ("logloss", LOSS)
    ]


def _score_charts(results: dict[str, Breakdown]) -> list[dict[str, Any]]:
    roc, reliability = [], []
    for name, (_, totals) in results.items():
        if isinstance(totals, BinaryTotals) and not totals.served.undefined_because():
            hits, misses = (np.concatenate([[0], t / t[-1]]) for t in totals.served.roc())
            kept = np.unique(np.searchsorted(hits + misses, np.linspace(0, 2, ROC_POINTS)))
            kept = kept.clip(max=len(hits) - 1)
            roc.append(Line(name, misses[kept], hits[kept]))
            weight, predicted, observed = totals.as_logged.reliability().T
            reliability.append(Line(name, predicted / weight, observed / weight))
    return [
        chart("ROC", "false positive rate", "true positive rate", roc, diagonal=True),
        chart("Reliability", "predicted", "observed", reliability, diagonal=True),
    ]
