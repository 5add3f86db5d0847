"""What the defaults need to know of the features' values, from a sample of the training rows."""

import math
from typing import NamedTuple

import numpy as np

from clickrank.pipeline.config.features import FeatureSettings
from clickrank.pipeline.encoding.columns import column_of
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.scaling import FEW_VALUES
from clickrank.pipeline.preprocessing.split import Split

ROWS_FOR_LISTS, ROWS_FOR_NUMBERS = 2000, 10_000


class Glance(NamedTuple):
    lengths: dict[str, float]
    """For each list and cross, the mean sum of a row's weights. A plain id's weight is 1."""
    continuous: set[str]
    """The numbers that have many distinct values."""


NOTHING_SEEN = Glance({}, set())


def glance(features: FeatureSettings, train: Split) -> Glance:
    return Glance(_lengths(features, train), _continuous(features, train))


def _lengths(features: FeatureSettings, train: Split) -> dict[str, float]:
    if not (lists := [f for f in features.sparse if f.multi_valued or f.weights]):
        return {}
    fields, lengths = Fields(features=FeatureSettings(sparse=lists), scalings=[]), {}
    sample = train.sample(ROWS_FOR_LISTS, fields.columns)
    for name, (hashes, _, weights) in fields.sparse_bags(sample, lists).items():
        lengths[name] = float(len(hashes) if weights is None else abs(weights).sum()) / len(sample)
    for cross in features.crosses:
        product = math.prod(lengths.get(name, 1) for name in cross.of)
        lengths[cross.name] = min(product, cross.max_length or math.inf)
    return lengths


def _continuous(features: FeatureSettings, train: Split) -> set[str]:
    columns = {f.name: column_of(f).name for f in features.dense if not (f.size or f.transform)}
    sample = train.sample(ROWS_FOR_NUMBERS, sorted({*columns.values()})) if columns else {}
    return {name for name, own in columns.items() if len(np.unique(sample[own])) > FEW_VALUES}
