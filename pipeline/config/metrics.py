"""Names the metrics, and says what each needs and which way is better."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from clickrank.pipeline.errors import suggestion

Group = Literal["user", "request"]
LOSS = "loss"
"""The labels' losses, summed by their weights. It is the one metric that is not a label's own."""


class Facts(NamedTuple):
    title: str
    higher_is_better: bool
    kinds: tuple[str, ...] = ("binary",)
    """The kinds of label that have this metric."""
    within: Group | None = None
    """The key of `evaluation` that names the groups whose rows it ranks."""


METRICS = {
    "request_auc": Facts("Request AUC", True, within="request"),
    "ndcg@": Facts("NDCG@", True, ("binary", "number"), "request"),
    "ndcg": Facts("NDCG", True, ("binary", "number"), "request"),
    "mrr": Facts("MRR", True, within="request"),
    "group_auc": Facts("Group AUC", True, within="user"),
    "auc": Facts("AUC", True),
    "pr_auc": Facts("PR-AUC", True),
    "logloss": Facts("Logloss", False),
    "normalized_entropy": Facts("Normalized entropy", False),
    "rmse": Facts("RMSE", False, ("number",)),
    "mae": Facts("MAE", False, ("number",)),
    "r2": Facts("R²", True, ("number",)),
    "predicted_over_observed": Facts("Predicted / observed", False, ("binary", "number")),
    "calibration_error": Facts("Calibration error", False),
    LOSS: Facts("Loss", False, ("binary", "number")),
}
"""In the order in which tables show them."""


class Metric(NamedTuple):
    """A metric of one label, written as its path in `metrics.json`: `auc` or `labels.liked.auc`."""

    name: str
    label: str | None = None
    """None stands for the main label."""

    @classmethod
    def parse(cls, text: str) -> "Metric":
        path = re.fullmatch(r"(?s)labels\.(.+)\.([^.]+)", text)
        metric = cls(path[2], path[1]) if path else cls(text)
        if metric.name == LOSS and metric.label:
            raise ValueError("loss covers all labels, so it takes no label's name")
        if metric.name == "ndcg@" or metric.family not in METRICS:
            known = [name.replace("@", "@10") for name in METRICS]
            hint = suggestion(metric.name, known) or f" Use one of {', '.join(known)}."
            raise ValueError(f"there is no metric {metric.name!r}.{hint}")
        return metric

    def __str__(self) -> str:
        return f"labels.{self.label}.{self.name}" if self.label else self.name

    @property
    def family(self) -> str:
        return re.sub(r"(?<=@)[1-9][0-9]{0,5}$", "", self.name)

    @property
    def cutoff(self) -> int | None:
        return int(self.name.removeprefix(self.family) or 0) or None

    @property
    def facts(self) -> Facts:
        return METRICS[self.family]

    @property
    def title(self) -> str:
        return f"{self.facts.title}{self.cutoff or ''}"

    def cost(self, value: float) -> float:
        """Turns a value of this metric into one of which less is better."""
        if self.name == "predicted_over_observed":
            return abs(value - 1)
        return -value if self.facts.higher_is_better else value


def loss_metric(kind: str) -> Metric:
    """The metric that is nearest to what training minimizes, for a label of this kind."""
    return Metric("logloss" if kind == "binary" else "rmse")


def ranking_metric(kind: str) -> Metric:
    """The metric that leads where requests are known, for a label of this kind."""
    return Metric("request_auc" if kind == "binary" else "ndcg@10")


MetricName = Annotated[str, AfterValidator(lambda text: str(Metric.parse(text)))]
