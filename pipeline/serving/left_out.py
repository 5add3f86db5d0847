"""Refuses a dict that leaves out a column which the model needs, or that may have misspelt one.

A feature that is left out would be scored as missing. If training never saw it missing, the model
has learnt nothing for that case, and the scores change with no sign of it. A null is always taken,
since it shows that the caller knows of the column.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from clickrank.pipeline.encoding.columns import Column, column_of, key_columns
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import excerpt, suggestion
from clickrank.pipeline.serving.bundle import Bundle
from clickrank.pipeline.serving.inputs import BadRow, has, keys_of
from clickrank.pipeline.sources import dicts

MOST_NAMED, MOST_COMPARED = 50, 20


class Need(NamedTuple):
    """Columns that a row must give, or give the means to compute."""

    names: list[str]
    message: str
    """What to say of a row that does not, with `{}` for the columns that it lacks."""


def never_missing(bundle: Bundle, encoder: Encoder) -> Need:
    """The encoder's columns that no training row lacked. Format 1 did not record which they are."""
    fields, seen = bundle.fitted.fields, bundle.fitted.seen_missing
    message = "it leaves out {}, which training never saw missing. Send null for an unknown value"
    if seen is None:
        return Need([], message)
    features = {column_of(feature): feature.name in seen for feature in fields.all_features}
    keys: dict[Column, bool] = {}
    if bundle.state:
        # A key that is no feature was never missing if any counter by it always had its numbers.
        tracked = bundle.state.tracking.features
        for counter in tracked.counters:
            was_missing = counter.output("shown", counter.half_lives[0]) in seen
            for column in key_columns(tracked, counter.by):
                keys[column] = keys.get(column, True) and was_missing
        named = [*tracked.keys, *(history.of for history in tracked.histories)]
        keys = dict.fromkeys(key_columns(tracked, named), False) | keys
    was = keys | features
    needed = [column for column in encoder.columns if column in was and not was[column]]
    return Need([name for column in needed for name in column.sources], message)


class KeyCheck:
    """Checks the keys of dicts against some needs.

    `known` are the further keys that a row may have without being taken for a misspelt feature.
    No key is taken for a misspelling of the `unread` columns.
    """

    def __init__(
        self,
        encoder: Encoder,
        needs: Sequence[Need],
        known: Collection[str],
        unread: Collection[str] = (),
    ) -> None:
        self._encoder, self._needs = encoder, [need for need in needs if need.names]
        self._names, self._known = set(encoder.wanted.names), {*known, *encoder.wanted.names}
        self._dotted = [name for name in self._names if "." in name]
        self._parents = {name[:at] for name in self._dotted for at in _dots(name)}
        self._inputs = set(encoder.candidate_inputs) - {encoder.expansion.time, *unread}
        self._for_candidates = encoder.with_expansion(explode={})
        # Callers send the same few shapes again and again, and tracing a need takes a while.
        self._lacking = lru_cache(maxsize=64)(self._find_lacking)

    def check(
        self,
        rows: Sequence[Any],
        context: Mapping[str, Any] | None = None,
        spare: Collection[str] = (),
    ) -> None:
        """With a `context`, the rows are its candidates. They need not give the `spare` columns."""
        keys_of(rows)
        given = {name for name in self._names if has(context or {}, name)} | set(spare)
        strays, shapes = self._strays(context or {}), set()
        for index, row in enumerate(rows):
            shape = (*row, *dicts.paths_in(row)) if self._dotted else tuple(row)
            if shape not in shapes:
                shapes.add(shape)
                absent = self._names.difference(given, row)
                absent -= {name for name in self._dotted if has(row, name)}
                unknown = self._strays(row) + strays if absent else []
                if absent and (reason := self._reason(absent, unknown, context is not None)):
                    raise BadRow(index, reason)

    @property
    def reads_nested(self) -> bool:
        """If not, rows that have the same keys pass or fail alike, so one stands for all."""
        return bool(self._dotted)

    def _reason(self, absent: set[str], strays: list[str], is_candidate: bool) -> str | None:
        expansion = self._encoder.expansion
        listed = {n for n, found in expansion.explode.items() if found.column not in absent}
        misspelt = (absent & self._inputs) - (set() if is_candidate else listed)
        for key in strays:
            # A row need have no time, so only a key that is very like it is taken for a mistake.
            timed = absent & {expansion.time}
            if hint := suggestion(key, misspelt) or suggestion(key, timed, cutoff=0.85):
                return f"{excerpt(key)} is no feature of this model.{hint}"
        if reason := self._lacking(frozenset(absent), bool(listed) and not is_candidate):
            return reason
        if strays and misspelt:
            hint = f" If {min(misspelt)!r} is missing, send it as null."
            return f"{excerpt(strays[0])} is no feature of this model.{hint}"
        return None

    def _find_lacking(self, absent: frozenset[str], has_lists: bool) -> str | None:
        encoder = self._encoder if has_lists else self._for_candidates
        for names, message in self._needs:
            if lacking := sorted(encoder.lacking(absent, names)):
                named, more = ", ".join(map(repr, lacking[:MOST_NAMED])), len(lacking) - MOST_NAMED
                return message.format(f"{named} and {more:,} more" if more > 0 else named)
        return None

    def _strays(self, row: Mapping[str, Any]) -> list[str]:
        """Some of a row's unknown keys. A null object, or one where a value belongs, is not one."""
        others = {key: value for key, value in row.items() if key not in self._known}
        keys = (".".join(path) for path in dicts.paths_in(others))
        unknown = (
            key
            for key in keys
            if key not in self._known
            and key not in self._parents
            and not any(key.startswith(f"{name}.") for name in self._dotted)
        )
        return sorted(islice(unknown, MOST_COMPARED))


def _dots(name: str) -> list[int]:
    return [at for at, character in enumerate(name) if character == "."]
