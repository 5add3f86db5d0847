"""Click-through-rate ranking: raw logs to a trained, evaluated and served model."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Literal

from clickrank.pipeline.errors import Failure, UserError

if TYPE_CHECKING:
    from clickrank.pipeline.config import Config
    from clickrank.pipeline.serving.scorer import Scorer

__all__ = ["Failure", "UserError", "export", "load", "run"]

Path = str | PathLike[str]


def _config(config: Path | Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Config:
    from clickrank.pipeline.config.load import parse_config, read_settings

    if isinstance(config, Mapping):
        return parse_config(config, overrides)
    return parse_config(read_settings(fspath(config)), overrides, fspath(config))


def run(
    config: Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    restart: bool = False,
) -> dict[str, Any]:
    """Preprocesses, trains and evaluates, as `clickrank run` does. Gives the metrics.

    `config` is a YAML file or its contents; `overrides` maps dotted keys to values.
    """
    from clickrank.jobs.train import train
    from clickrank.pipeline import progress

    metrics = train(_config(config, overrides), restart) or {}
    for warning in metrics.get("warnings", ()):
        progress.say(f"Warning: {warning}")
    return metrics


def export(
    config: Path | Mapping[str, Any],
    to: Path,
    overrides: Mapping[str, Any] | None = None,
    *,
    tables: Literal["fp32", "fp16", "int8"] = "fp32",
) -> None:
    """Writes the run's best model as a bundle."""
    from clickrank.pipeline.config.load import checked_uri
    from clickrank.pipeline.training.export import export

    checked = _config(config, overrides)
    export(checked.output, checked_uri(fspath(to)), tables, checked.serving.weights)


def load(
    bundle: Path, *, threads: int | None = None, verify: bool = True, state: str | None = None
) -> Scorer:
    """Opens a bundle for scoring. `verify=False` skips reading all of it to check its checksums.

    `state` is the URL of a Valkey server in which to keep the events that `observe` is given.
    """
    from clickrank.pipeline.serving.scorer import Scorer

    return Scorer.load(fspath(bundle), threads, verify, state)
