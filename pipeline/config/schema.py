"""The whole config, and the checks that span its sections."""

from typing import Self

from pydantic import model_validator

from clickrank.models.settings import HEADS, ModelSettings, Settings
from clickrank.pipeline.config.data import DataSettings, Uri
from clickrank.pipeline.config.features import FeatureSettings
from clickrank.pipeline.config.train import ShardingSettings, TrainSettings
from clickrank.pipeline.errors import suggestion


class EvaluationSettings(Settings):
    slices: list[str] = []
    """Columns to break every metric down by."""
    user: str | None = None
    """The column that group AUC groups by."""
    request: str | None = None
    """The column that NDCG groups by."""
    calibrate: bool = True
    """Fit a slope and an intercept on validation rows, and keep them if they clearly help."""


class Config(Settings):
    output: Uri
    """A folder, or an s3:// or gs:// URI. Holds all that the run writes."""
    data: DataSettings
    features: FeatureSettings
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    sharding: ShardingSettings = ShardingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model, names = self.model, self.features.names
        if model.name not in HEADS and ":" not in model.name:
            hint = suggestion(model.name, HEADS) or f" Use one of {', '.join(HEADS)}."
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
        for feature in (*self.features.dense, *self.features.sparse):
            if feature.source.strip().casefold() == self.data.label.strip().casefold():
                raise ValueError(f"features: {feature.source!r} is the label")
        return self
