"""Decides what a challenger keeps of a published model: number statistics, id maps and tables."""

from collections.abc import Collection
from typing import Any

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.features import DenseFeature, SparseFeature
from clickrank.pipeline.encoding.derive import Derivation
from clickrank.pipeline.preprocessing.fields import Fields
from clickrank.pipeline.preprocessing.fit import table_options


def _recipe(config: Config, source: str) -> Any:
    """How a column is made: by its expression and those before it, or not at all if it is raw."""
    derivation = Derivation.of(config.data.derive, None, {})
    return [derivation.columns[name].sql for name in derivation.needed([source])[0]]


def with_kept_edges(
    new: Fields, config: Config, old: Fields, before: Config, stale: Collection[str]
) -> Fields:
    """Gives each unchanged number its old bucket edges, so that its table still fits.

    Counters are always fitted again, since a challenger counts them again.
    """
    known = dict(zip((f.name for f in old.features.dense), old.scalings, strict=True))
    cuts = [_cut(feature, before) for feature in old.features.dense]
    scalings = [
        scaling.model_copy(update={"edges": known[feature.name].edges})
        if feature.name not in {*stale, *new.counted} and _cut(feature, config) in cuts
        else scaling
        for feature, scaling in zip(new.features.dense, new.scalings, strict=True)
    ]
    return Fields.model_validate(new.model_dump() | {"scalings": scalings})


def _cut(feature: DenseFeature, config: Config) -> Any:
    return (
        feature.name,
        feature.source,
        feature.buckets,
        feature.edges,
        _recipe(config, feature.source),
    )


def fitting_tables(new: Fields, config: Config, old: Fields, before: Config) -> list[str]:
    """The tables that have the same name in both models, and a field that gives the same ids."""
    now, then = _meanings(new, config), _meanings(old, before)
    return [table for table, meanings in now.items() if meanings & then.get(table, set())]


def _meanings(fields: Fields, config: Config) -> dict[str, set[str]]:
    """For each table, a digest of how each of its fields makes its ids."""
    features, options = fields.features, table_options(fields.features)

    def made_from(feature: SparseFeature | DenseFeature, detail: Any) -> Any:
        return feature.source, _recipe(config, feature.source), detail

    made = {f.name: made_from(f, f.part) for f in features.sparse}
    made |= {
        f.name: made_from(f, s.edges) for f, s in zip(features.dense, fields.scalings, strict=True)
    }
    made |= {cross.name: [made[name] for name in cross.of] for cross in features.crosses}
    tables: dict[str, set[str]] = {}
    for field in fields.ids:
        meaning = storage.digest(made[field.name], options[field.table].hash_size)
        tables.setdefault(field.table, set()).add(meaning)
    return tables


def same_labels(config: Config, before: Config) -> list[str]:
    """The labels that both models have, and that are made in the same way."""

    def meanings(of: Config) -> dict[str, Any]:
        return {
            label.name: (label.model_dump(exclude={"weight"}), _recipe(of, label.name))
            for label in of.data.all_labels
        }

    then = meanings(before)
    return [name for name, meaning in meanings(config).items() if then.get(name) == meaning]
