"""Defines the whole config, its smaller sections, and the checks that span several sections."""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from clickrank.models.catalogue import MODELS, spec_of
from clickrank.models.layout import Table
from clickrank.models.settings import ModelSettings, Settings, Share
from clickrank.pipeline.config.data import DataSettings, Uri
from clickrank.pipeline.config.features import FeatureSettings
from clickrank.pipeline.config.metrics import (
    LOSS,
    Group,
    Metric,
    MetricName,
    loss_metric,
    ranking_metric,
)
from clickrank.pipeline.config.train import ShardingSettings, TrainSettings
from clickrank.pipeline.errors import suggestion

Columns = str | Annotated[list[str], Field(min_length=1)]


class EvaluationSettings(Settings):
    """The `evaluation` section: how metrics are grouped, and whether scores are calibrated.

    They may change between reruns of one model, unless the split or `train.monitor` uses them.
    """

    slices: list[str] = []
    """Columns to break the metrics down by, such as a country or a device."""
    user: Columns | None = None
    """The column, or list of columns, that identifies a user. Group AUC is computed within each
    user's rows.
    """
    request: Columns | None = None
    """The column, or list of columns, that identifies a request. Request AUC, NDCG and MRR are
    computed within each request's rows, and request AUC then decides between models.
    """
    cutoffs: list[Annotated[int, Field(gt=0, lt=10**6)]] = [10]
    """The values of k for which NDCG@k is reported."""
    calibrate: bool = True
    """Whether to fit a slope and an intercept for the logit on the validation rows. They are kept
    only if they help by more than chance would.
    """

    @property
    def groups(self) -> dict[Group, list[str]]:
        """The columns of each kind of group that is set."""
        named: dict[Group, Columns | None] = {"user": self.user, "request": self.request}
        return {key: [n] if isinstance(n, str) else n for key, n in named.items() if n}


class ServingSettings(Settings):
    """The `serving` section: what `export` adds to a bundle. It has no effect on training."""

    weights: dict[str, float] = {}
    """Maps labels to their weights in a ranking, which sorts by the weighted sum of the
    predictions. A request may give its own. With none, a ranking sorts by the main label.
    """


class DailySettings(Settings):
    """The `daily` section: how `clickrank daily` checks, trains on and publishes each new day.

    The loop runs unattended, so most keys are limits that keep a broken day of logs, or a worse
    model, from being published. The "baseline" is the latest accepted days. With hourly partitions,
    a key that counts days still counts whole days.
    """

    delay_minutes: NonNegativeFloat | None = None
    """A day with no `_SUCCESS` file counts as complete once its newest file is this many minutes
    old.
    """
    holdout: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """The share of each day's rows, the latest ones and at most a million, that is held out to
    compare the new model with the current one. They are trained on with the next day.
    """
    epochs: PositiveInt = 1
    """How many passes to make over each new day. The first day uses `train.epochs` instead."""
    id_days: PositiveInt = 14
    """Ids are counted over this many of the latest accepted days. An id that is not seen in them
    gives up its embedding row. Older days' prepared files are deleted.
    """
    baseline_days: PositiveInt = 7
    """How many of the latest accepted days form the baseline that a new day is checked against."""
    min_row_ratio: Share = 0.6
    """A day is rejected if it has fewer rows than this share of the baseline days' median. It is
    also rejected if it has more than 2 / `min_row_ratio` times that median.
    """
    max_click_odds_ratio: Annotated[float, Field(gt=1)] = 1.5
    """A day is rejected if a label's odds, or a number's mean, lie outside the baseline days' range
    by more than this factor, after allowing for chance.
    """
    max_drift: Annotated[float, Field(gt=0, le=1)] = 0.3
    """A day is rejected if, for any feature, more than this share of its rows have become missing
    or present, or have moved to other buckets. It is compared with the most similar baseline day,
    after allowing for chance.
    """
    metrics: Annotated[list[MetricName], Field(min_length=1)] | None = None
    """The held-out metrics in which a new model must be no worse than the current one. By default
    they are `train.monitor`, request AUC if `evaluation.request` is set, AUC, and each label's
    logloss or RMSE.
    """
    tolerance: NonNegativeFloat = 0.0
    """How much worse than the current model a new one may be, in each of those metrics and after
    allowing for chance, and still be published. For RMSE and MAE it is a share of the value.
    """
    lasting_days: PositiveInt = 3
    """A change in the number of rows, in a label's mean or in a feature is learnt once it has held
    for this many days in a row, together with the days that were held back for it.
    """
    replay_days: PositiveInt = 7
    """After an edit to the config, the new model trains on this many of the latest accepted days,
    but on no more than `id_days`.
    """
    stale_days: PositiveFloat = 2
    """The live model is stale once this many later days are not in it, or it is this many days old.
    `daily` and `status` then exit with status 3.
    """
    keep_releases: PositiveInt = 7
    """How many published days keep their weights for `rollback`, including the current one."""


class SweepSettings(Settings):
    """The `sweep` section: the models and settings whose combinations `clickrank sweep` trains."""

    models: list[str] | None = None
    """The names of the models to try. By default all are tried, or with several labels, all the
    deep ones.
    """
    space: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}
    """The settings to vary. It maps a dotted key, such as `model.embedding_dim`, to the list of
    values to try.
    """
    trials: PositiveInt | None = None
    """How many of the combinations to try, drawn at random. By default all are tried."""


class Config(Settings):
    """All the settings of a run, checked as a whole before any work begins.

    One config serves every command and every way of launching it. Unknown keys are refused, so that
    a misspelling cannot pass unnoticed. Keys whose best value depends on the log stay None here,
    and `pipeline.defaults` fills them in once the rows have been counted.
    """

    output: Uri
    """The folder, or s3:// or gs:// URI, in which the run writes its prepared data, checkpoints and
    results.
    """
    data: DataSettings
    features: FeatureSettings
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    sharding: ShardingSettings = ShardingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    serving: ServingSettings = ServingSettings()
    daily: DailySettings = DailySettings()
    sweep: SweepSettings = SweepSettings()

    def table_bytes(self, table: Table) -> int:
        """The size of a table's weights together with Adagrad's sums, which are always fp32."""
        sums = table.strips if self.train.rowwise else table.width
        return table.rows * (table.width * self.sharding.weight_bytes + 4 * sums)

    @model_validator(mode="after")
    def _can_count(self) -> Self:
        features, labels = self.features, self.data.label_names
        if not (features.dense or features.sparse or features.counters):
            raise ValueError("features: name at least one dense or sparse feature")
        if features.keys and not self.data.time:
            raise ValueError("features: counters and histories need data.time to name a column")
        if features.has_ranks and not self.evaluation.request:
            raise ValueError("features.counters: rank needs evaluation.request to name a column")
        for counter in features.counters:
            counter.labels = counter.labels or labels
            for name in set(counter.labels) - set(labels):
                hint = suggestion(name, labels)
                raise ValueError(f"features.counters: {name!r} is no label.{hint}")
        features.check_names()
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model, names = self.model, self.features.names
        if model.name not in MODELS and ":" not in model.name:
            hint = suggestion(model.name, MODELS) or f" Use one of {', '.join(MODELS)}."
            raise ValueError(f"model.name: there is no model {model.name!r}.{hint}")
        chosen = {
            "linear_features": model.linear_features or [],
            "embedded_features": model.embedded_features or [],
            "pairs": [name for pair in model.pairs or [] for name in pair],
        }
        for key, listed in chosen.items():
            for name in listed:
                if name not in names:
                    hint = suggestion(name, names)
                    raise ValueError(f"model.{key}: {name!r} is no feature.{hint}")
        return self

    @model_validator(mode="after")
    def _roles_are_apart(self) -> Self:
        data, labels = self.data, self.data.label_names
        roles = dict.fromkeys(labels, "the label" if len(labels) == 1 else "a label")
        if data.position:
            roles[data.position] = "data.position, which scoring does not know"
        roles = {name.strip().casefold(): role for name, role in roles.items()}
        features = self.features
        read = [feature.source for feature in (*features.dense, *features.flat.sparse)]
        for source in read + features.keys:
            if role := roles.get(source.strip().casefold()):
                raise ValueError(f"features: {source!r} is {role}")
        if len(labels) > 1 and not spec_of(self.model.name).deep:
            deep = ", ".join(name for name, spec in MODELS.items() if spec.deep)
            raise ValueError(
                f"model.name: {self.model.name} takes one label; for several use {deep}"
            )
        for name in self.serving.weights.keys() - set(labels):
            raise ValueError(f"serving.weights: {name!r} is no label.{suggestion(name, labels)}")
        if data.split.by == "request" and not self.evaluation.request:
            raise ValueError("data.split.by is request, so evaluation.request must name a column")
        return self

    @model_validator(mode="after")
    def _metrics_exist(self) -> Self:
        named = [("train.monitor", self.train.monitor)] if self.train.monitor else []
        kinds = {label.name: label.kind for label in self.data.all_labels}
        for key, text in named + [("daily.metrics", text) for text in self.daily.metrics or ()]:
            metric = Metric.parse(text)
            if metric.name == LOSS and len(kinds) == 1:
                raise ValueError(f"{key}: loss is the sum over several labels, and there is one")
            if (label := self.label_of(metric)) not in kinds:
                raise ValueError(f"{key}: {label!r} is no label.{suggestion(label, kinds)}")
            if kinds[label] not in metric.facts.kinds:
                raise ValueError(f"{key}: a {kinds[label]} label has no {metric.name}")
            if (within := metric.facts.within) and within not in self.evaluation.groups:
                raise ValueError(f"{key}: {metric.name} needs evaluation.{within}")
        return self

    def label_of(self, metric: Metric) -> str:
        return metric.label or self.data.label_names[0]

    @property
    def monitored(self) -> Metric:
        """The metric that picks a run's best checkpoint."""
        if self.train.monitor:
            return Metric.parse(self.train.monitor)
        main, *others = self.data.all_labels
        return Metric(LOSS) if others else loss_metric(main.kind)

    @property
    def deciding(self) -> Metric:
        """The metric that picks the best of several runs.

        A ranking metric is too noisy to choose among one run's checkpoints by default. Among
        models it must decide. A feature that is the same for all of a request's candidates improves
        logloss, but cannot improve their order.
        """
        if self.evaluation.request and not self.train.monitor:
            return ranking_metric(self.data.all_labels[0].kind)
        return self.monitored

    @property
    def watched(self) -> list[Metric]:
        """The metrics that each validation computes."""
        kind = self.data.all_labels[0].kind
        usual = [*[Metric("auc")] * (kind == "binary"), loss_metric(kind)]
        return list(dict.fromkeys([self.deciding, self.monitored, *usual]))

    @property
    def cutoffs(self) -> list[int]:
        """Each k for which NDCG@k is reported, which includes any that another key names."""
        named = [self.deciding, *map(Metric.parse, self.daily.metrics or ())]
        return sorted({*self.evaluation.cutoffs, *(m.cutoff for m in named if m.cutoff)})
