"""Recognises a log that has a row for each request, and turns its sample into candidates' rows."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import ExplodedList
from clickrank.pipeline.encoding import ids, lists, numbers
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.explode import candidates_of
from clickrank.pipeline.sources import mixed

NEARLY_ALL = 0.95
MOST_CANDIDATES = 100_000


class ExplodedSample(NamedTuple):
    frame: pl.DataFrame
    label: str
    keys: dict[str, Any]
    """The keys of `data` that make such rows."""
    item: str


def exploded(frame: pl.DataFrame, label: str, context: ParseContext) -> ExplodedSample | None:
    """Gives None unless the label is a list: of the clicked items, or of each candidate's label."""
    split = {c.name: lists.split(c, None, context.scratch()) for c in frame if _is_list(c, context)}
    if (clicks := split.pop(label, None)) is None or not split:
        return None
    item, clicked = (_free_name(name, frame) for name in ("item", "clicked"))
    numbers.parse_labels(clicks.items, trial := context.scratch())
    in_step = [name for name, found in split.items() if _as_long(found, clicks)]
    keys: dict[str, Any] = {}
    if in_step and not trial.problems:
        shown = max(in_step, key=lambda name: split[name].items.n_unique())
        explode = {item: shown, clicked: label}
    else:
        shares = {name: _contained(clicks, found, context).mean() for name, found in split.items()}
        if (
            not len(clicks.items)
            or shares[shown := max(shares, key=shares.__getitem__)] < NEARLY_ALL
        ):
            return None
        explode = {item: shown}
        keys["derive"] = {clicked: f"array_contains({_quoted(label)}, {item})"}
    explode |= {
        name: name for name in split if name != shown and _as_long(split[name], split[shown])
    }
    rows = frame.gather_every(-(-len(split[shown].items) // MOST_CANDIDATES))
    listed = {name: ExplodedList(column=column) for name, column in explode.items()}
    origins, columns = candidates_of(rows, listed, context.scratch(), as_sent=False)
    found = rows.drop(shown, label)[origins].with_columns(columns)
    if "derive" in keys:
        candidates = lists.Lists(np.bincount(origins, minlength=len(rows)), found[item])
        hits = _contained(candidates, lists.split(rows[label], None, context.scratch()), context)
        found = found.with_columns(pl.Series(clicked, hits))
    length = _free_name("candidates", frame)
    keys["derive"] = keys.get("derive", {}) | {length: f"array_length({_quoted(shown)})"}
    found = found.with_columns(pl.Series(length, np.bincount(origins)[origins]))
    return ExplodedSample(found, clicked, {"explode": explode, **keys}, item)


def _is_list(cells: pl.Series, context: ParseContext) -> bool:
    if cells.dtype != pl.String:
        return "list" in mixed.by_type(cells)
    text = cells.filter(cells.str.strip_chars() != "")
    return len(text) > 0 and lists.is_printed(text, None, context).to_numpy().mean() > NEARLY_ALL


def _as_long(first: lists.Lists, second: lists.Lists) -> bool:
    """Lists that always have the same length say nothing, unless that length is a candidate's."""
    return bool((first.lengths == second.lengths).mean() > NEARLY_ALL and first.lengths.max() > 1)


def _contained(items: lists.Lists, within: lists.Lists, context: ParseContext) -> np.ndarray:
    """For each of the items, whether the other list of its row has it."""

    def hashed(found: lists.Lists) -> np.ndarray:
        rows = np.arange(len(found.lengths)).repeat(found.lengths)
        return ids.group_hashes([rows, *ids.hash_ids([found.items], context.scratch())])

    return np.isin(hashed(items), hashed(within)) if len(items.items) else np.zeros(1, bool)


def _free_name(name: str, frame: pl.DataFrame) -> str:
    taken = {column.strip().casefold() for column in frame.columns}
    return next(name + "_" * n for n in range(len(taken) + 1) if name + "_" * n not in taken)


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
