"""The live model, and the settings with which it goes on training after the config is edited."""

import re
from functools import cached_property

from clickrank.pipeline.checkpoints.index import Checkpoints
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.load import changed
from clickrank.pipeline.daily.releases import BUNDLE, Release, Releases
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import (
    WarmStart,
    differences,
    listed,
    settings_under,
    with_earlier_defaults,
)
from clickrank.pipeline.preprocessing.fitted import Fitted, fitted_folder, load_fitted
from clickrank.pipeline.preprocessing.side_tables import with_side_tables
from clickrank.pipeline.serving.scorer import Scorer

OWN_KEYS = ["data.prepared", "data.split.*", "train.validate_every"]
"""The loop sets these keys itself, so they may differ from those of the previous day's run."""
OPERATIONAL = [
    "output",
    *(
        f"data.{key}"
        for key in (*FileFormat.model_fields, "prepared", "max_bad_rows", "allow_copies")
    ),
    *(f"train.{key}" for key in ("workers", "device", "precision", "timeout", "restarts")),
    *(f"train.{key}" for key in ("kernels", "compile", "*checkpoint*")),
    "evaluation.calibrate",
]
"""These keys name no feature or label, so they apply to the live model whatever else is edited."""


class Published:
    """A release together with its model, seen from today's config."""

    def __init__(self, config: Config, releases: Releases, release: Release) -> None:
        self.release, self._config, self._output = release, config, releases.uri(release.folder)
        best = Checkpoints(self._output).best()
        self.trained, self.start = best.trained, WarmStart(self._output, best.name)
        self._bundle = releases.uri(release.folder, BUNDLE)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.load(self._bundle)

    @cached_property
    def fitted(self) -> Fitted:
        return load_fitted(fitted_folder(self._config), self.release.fitted)

    @cached_property
    def wanted(self) -> Config:
        """Today's config, with the defaults that this model was given."""
        try:
            return with_earlier_defaults(self._config, self.trained)
        except UserError:  # those defaults do not suit the features as they are now
            return self._config

    @cached_property
    def edits(self) -> dict[str, str]:
        return differences(self.wanted, self.trained, OWN_KEYS)

    @property
    def edited(self) -> str:
        """The edits in brief. One entry that is added to a list changes many keys."""
        lists = {key: re.sub(r"\.\d+(\..*)?", "", key) for key in self.edits}
        changed_lists = {stem for key, stem in lists.items() if stem != key}
        return listed({s: s if s in changed_lists else self.edits[k] for k, s in lists.items()})

    @cached_property
    def settings(self) -> Config:
        """The config with which it goes on training, until a challenger takes its place."""
        if not self.edits:
            return self.wanted
        limits = self._config.daily.model_dump() | {"metrics": self.trained.config.daily.metrics}
        carried = settings_under(self._config, OPERATIONAL) | {"daily": limits}
        return changed(self.trained.config, carried)

    @cached_property
    def encoder(self) -> Encoder:
        """Its encoder, with the side tables as they are now."""
        encoder = Encoder.for_training(self.settings, self.scorer.encoder)
        return with_side_tables(encoder, self.settings, None)
