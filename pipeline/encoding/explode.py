"""Turns each request's row into a row for each of its candidates, as `data.explode` asks."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import polars as pl

from clickrank.pipeline.config.data import ExplodedList
from clickrank.pipeline.encoding import lists
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.sources import mixed

SEPARATORS = r"\S[|,;^\x02 ]\s*\S"


class Candidates(NamedTuple):
    """The candidates of some requests, before the requests' other columns are repeated for them."""

    origins: np.ndarray
    """For each candidate, the row of its request."""
    columns: list[pl.Series]


def candidates_of(
    frame: pl.DataFrame,
    explode: Mapping[str, ExplodedList],
    context: ParseContext,
    as_sent: bool,
    listless: np.ndarray | bool = False,
) -> Candidates:
    """A request with an empty list has no candidates. A bad one has one, so as to keep its place.

    With `as_sent`, a row that already names its candidate stays one row. So do the `listless`
    rows, which have not even a column for a list.
    """
    split = {name: _items(frame[found.column], found, context) for name, found in explode.items()}
    sent = {n: frame[n] for n, found in explode.items() if as_sent and n != found.column}
    longest = np.max([found.lengths for found in split.values()], 0)
    single = np.zeros(len(frame), bool) | listless
    for name, cells in sent.items():
        # A value whose own list is absent is the same for all candidates, and names none of them.
        single |= ~mixed.is_null(cells) & ((split[name].lengths > 0) | (longest == 0))
    for name, (lengths, _) in split.items():
        unequal = (lengths != longest) & (lengths > 0) & ~single
        reason = "is shorter than another list of data.explode"
        context.report(frame[explode[name].column], unequal, reason)
    single[list(context.problems)] = True
    counts = np.where(single, 1, longest)
    if context.admit:
        context.admit(int(counts.sum()))
    origins = np.repeat(np.arange(len(frame)), counts)
    within = np.arange(len(origins)) - (np.cumsum(counts) - counts)[origins]
    columns = []
    for name, (lengths, items) in split.items():
        places = pl.Series((np.cumsum(lengths) - lengths)[origins] + within)
        cells = items.gather(places.set(pl.Series((lengths != counts)[origins]), None)).alias(name)
        columns.append(mixed.coalesce(sent[name].gather(origins), cells) if name in sent else cells)
    return Candidates(origins, columns)


def _items(cells: pl.Series, found: ExplodedList, context: ParseContext) -> lists.Lists:
    text = mixed.by_type(cells).get("text")
    if text is not None and found.separator is None:
        # Such a cell would otherwise pass for a request with one candidate.
        unsplit = text.str.contains(SEPARATORS) & ~lists.is_printed(text, None, context)
        context.report(cells, unsplit, "is not a list; give its separator in data.explode")
    return lists.split(cells, found.separator, context)
