"""`days/index.html`: each day's verdict, and its metrics over time."""

from typing import Any

import numpy as np

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.daily.releases import Releases
from clickrank.pipeline.daily.status import status_of
from clickrank.pipeline.daily.verdicts import Verdict
from clickrank.pipeline.evaluation.charts import Line, chart
from clickrank.pipeline.evaluation.report import render

MOST_SHOWN = 1000
TITLES = {
    "rows": "Rows",
    "mean": "Label's mean",
    "live_predicted_over_observed": "Live model: predicted over observed",
    "live_auc": "Live model: AUC",
    "request_auc": "New model: request AUC",
    "auc": "New model: AUC",
    "normalized_entropy": "New model: normalized entropy",
    "rmse": "New model: RMSE",
}


def page_uri(output: str) -> str:
    return storage.join(output, "days", "index.html")


def titles_for(verdicts: list[Verdict]) -> dict[str, str]:
    """The titles of the figures that any of the verdicts has."""
    known = {key for v in verdicts for key, value in v.figures.items() if value is not None}
    return {key: title for key, title in TITLES.items() if key in known}


def write_page(config: Config, releases: Releases) -> None:
    verdicts = releases.verdicts.in_order()[-MOST_SHOWN:]
    days, titles = [v for v in verdicts if not v.challenger], titles_for(verdicts)
    numbers = {verdict.day: number for number, verdict in enumerate(days, 1)}

    def over_time(key: str) -> dict[str, Any]:
        values = np.array([verdict.figures.get(key) for verdict in days], float)
        places, failed = np.arange(1, len(days) + 1), [v.status != "published" for v in days]
        lines = [Line("all", places, values), Line("unpublished", places[failed], values[failed])]
        return chart(titles[key], "partition, as numbered below", "", lines)

    page = render(
        "daily/page.html",
        name=storage.name_of(config.output),
        status=status_of(config, releases),
        verdicts=verdicts[::-1],
        numbers=numbers,
        titles=titles,
        charts=[over_time(key) for key in titles],
    )
    storage.write(page_uri(config.output), [page.encode()])
