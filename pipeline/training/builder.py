"""Builds a model's layout and network from a config and from what was fitted on the log."""

import sys
from collections.abc import Sequence
from itertools import combinations
from pkgutil import resolve_name

import torch

from clickrank.models.catalogue import spec_of
from clickrank.models.head import Head, Needs
from clickrank.models.layout import PAIRS, Field, Layout, Pairs, Table
from clickrank.models.network import Network
from clickrank.models.settings import ModelSettings
from clickrank.pipeline import progress
from clickrank.pipeline.config import Config
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.fields import IdField
from clickrank.pipeline.preprocessing.fit import table_options
from clickrank.pipeline.preprocessing.fitted import Fitted


def head_class(name: str) -> type[Head]:
    """Imports the head that `model.name` stands for."""
    path = sys.path
    sys.path = [*path, ""]  # as under `python -m`, a user's module may lie in the working folder
    try:
        head = resolve_name(spec_of(name).head)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"model.name: cannot import {name!r}: {error}.") from None
    finally:
        sys.path = path
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise UserError(f"model.name: {name!r} is not a subclass of clickrank.models.head.Head.")
    return head


def build_layout(config: Config, fitted: Fitted, rows: int) -> Layout:
    """Gives the head what it needs. `rows` is how many impressions the ids were counted over."""
    settings, ids, numbers = config.model, fitted.fields.ids, fitted.fields.number_names
    embedded = {field.name for field in ids if _listed(field.name, settings.embedded_features)}
    head, names, labels = head_class(settings.name), list(fitted.tables), config.data.label_names
    # A sequence is not pooled, so it is not among the fields that a head like FFM's counts.
    embedded -= set(head.needs(settings, len(embedded)).sequences)
    needs = head.needs(settings, len(embedded))
    histories = fitted.fields.history_names
    attention = {
        history.output: history.of
        for history in fitted.fields.histories
        if history.pooling == "attention" and {history.output, history.of} <= embedded
    }
    attention = attention if spec_of(settings.name).deep and needs.vectors == 1 else {}
    fields = [
        Field(
            name=field.name,
            table=names.index(field.table),
            embedded=field.name in embedded and needs.vectors > 0,
            # An id's linear weight says how good a candidate it is. A history shares it only in
            # a model that would otherwise not see the history at all.
            linear=needs.linear
            and _listed(field.name, settings.linear_features)
            and not (field.name in histories and needs.vectors),
            mean_length=_mean_length(field, fitted, rows),
            penalized=field.name not in histories,
        )
        for field in ids
    ]
    pairs = _pairs(settings, fields) if needs.pairs else None
    fields += _sequence_fields(
        needs._replace(sequences=(*needs.sequences, *attention)), fitted, fields
    )
    tables = _tables(settings, needs, fitted, fields, len(labels))
    if pairs:
        fields.append(_pair_field(pairs, fields, table=len(tables)))
        tables.append(Table(name=PAIRS, rows=pairs.rows, dim=0, linear=len(labels)))
    if not fields:
        raise UserError("features: a model needs at least one id, or one number with buckets.")

    def picked(wanted: bool, listed: list[str] | None) -> list[int]:
        return [index for index, name in enumerate(numbers) if wanted and _listed(name, listed)]

    return Layout(
        tables=tables,
        fields=fields,
        labels=labels,
        links=fitted.links,
        positions=fitted.positions.count if fitted.positions else 0,
        dense=fitted.fields.dense_widths,
        linear_numbers=picked(needs.linear, settings.linear_features),
        deep_numbers=picked(needs.vectors > 0, settings.embedded_features),
        weighted=any(field.weighted for field in ids),
        pairs=pairs,
        attention=attention,
    )


def _mean_length(field: IdField, fitted: Fitted, rows: int) -> float:
    """A history's ids are not counted, so it is taken to be full."""
    for history in fitted.fields.histories:
        if history.output == field.name:
            return history.length
    sharing = sum(other.table == field.table for other in fitted.fields.tallied)
    return fitted.tables[field.table].lookups / (rows * sharing)


def _tables(
    settings: ModelSettings, needs: Needs, fitted: Fitted, fields: list[Field], labels: int
) -> list[Table]:
    """A table has vectors, or linear weights, only if some field that uses it reads them."""
    options, tables = table_options(fitted.fields.features), []
    for index, (name, id_map) in enumerate(fitted.tables.items()):
        users = [field for field in fields if field.table == index]
        dim = options[name].dim or settings.embedding_dim or 0
        if needs.equal_dims and dim != settings.embedding_dim:
            raise UserError(f"{name}: {settings.name} needs one vector length; remove its `dim`.")
        dim *= needs.vectors * any(field.embedded or field.sequence for field in users)
        linear = labels * any(field.linear for field in users)
        tables.append(Table(name=name, rows=id_map.rows, dim=dim, linear=linear))
    return tables


def _sequence_fields(needs: Needs, fitted: Fitted, fields: list[Field]) -> list[Field]:
    """A field for each position of each list that the head wants as a sequence."""
    lengths = {f.name: f.max_length for f in fitted.fields.features.sparse if f.multi_valued}
    positions = []
    if needs.sequences and not needs.vectors:
        raise UserError("The head asks for sequences of vectors, but for tables with no vectors.")
    for name in dict.fromkeys(needs.sequences):
        if not (max_length := lengths.get(name)):
            raise UserError(
                f"The head reads {name!r} as a sequence, so features.sparse must have a list of "
                "that name, with a max_length."
            )
        whole = next(field for field in fields if field.name == name)
        positions += [
            Field(
                name=f"{name}[{position}]",
                table=whole.table,
                embedded=False,
                linear=False,
                mean_length=min(whole.mean_length / max_length, 1),
                sequence=name,
                penalized=whole.penalized,
            )
            for position in range(max_length)
        ]
    return positions


def _pair_field(pairs: Pairs, fields: list[Field], table: int) -> Field:
    length = sum(fields[i].mean_length * fields[j].mean_length for i, j in pairs.fields)
    if length > pairs.most:
        progress.say(
            f"A row has about {length:,.0f} pairs of ids, and POLY2 uses only the first "
            f"{pairs.most:,}. Raise model.max_pairs, or list fewer in model.pairs."
        )
    return Field(name=PAIRS, table=table, embedded=False, linear=True, mean_length=length)


def _listed(name: str, names: list[str] | None) -> bool:
    return names is None or name in names


def _pairs(settings: ModelSettings, fields: list[Field]) -> Pairs:
    index = {field.name: place for place, field in enumerate(fields)}
    named = list(combinations(index, 2)) if settings.pairs is None else settings.pairs
    for pair in named:
        if pair[0] == pair[1] or not set(pair) <= set(index):
            raise UserError(f"model.pairs: {list(pair)} must be two ids or bucketed numbers.")
    chosen = dict.fromkeys((min(index[a], index[b]), max(index[a], index[b])) for a, b in named)
    if len(chosen) > settings.max_pairs:
        raise UserError(
            f"POLY2 would form {len(chosen):,} pairs of fields, more than model.max_pairs. "
            "Raise it, or list some in model.pairs."
        )
    return Pairs(fields=list(chosen), rows=settings.pair_table_rows or 1, most=settings.max_pairs)


def build_network(
    settings: ModelSettings, layout: Layout, seed: int = 0, base_logits: Sequence[float] = ()
) -> Network:
    """Builds it on the CPU, so that its initial weights are the same for every rank and device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        head = head_class(settings.name)(settings, layout.shape)
        return Network(layout, head, base_logits)
