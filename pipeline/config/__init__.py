"""A run's settings: their schema, and reading them from YAML."""

from clickrank.pipeline.config.load import load_config, parse_config
from clickrank.pipeline.config.schema import Config

__all__ = ["Config", "load_config", "parse_config"]
