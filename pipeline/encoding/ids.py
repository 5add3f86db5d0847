"""Turns ids into a canonical text, and hashes that text.

Hashing the text gives an id the same hash whether it comes as an integer, a float or a string.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from types import NoneType
from typing import Any

import numpy as np
import polars as pl
import polars_hash
import xxhash

from clickrank.pipeline.encoding.context import MISSING_IDS, ParseContext, coalesced, stacked
from clickrank.pipeline.encoding.hashing import combine

BOOLEANS = [("true", "True", "TRUE"), ("false", "False", "FALSE")]
"""The spellings of each boolean. The first is canonical, and is how a typed boolean is spelled."""
FEW_CELLS, FEW_TEXTS = 500, 2000
"""Python hashes this many faster than Polars, starting from a column and from a list."""
ID_TYPES = {str, int, bool, NoneType}
UNTIDY = re.compile(rb"\0(?: |(?<= \0)|-?[0-9]+\.0+\0)")
"""Finds, among texts with a NUL before and after each, any that `tidied` would change."""


def hash_of(text: str) -> int:
    return int(np.uint64(xxhash.xxh3_64_intdigest(text.encode())).view(np.int64))


MISSING = hash_of("")


def as_text(cells: pl.Series, context: ParseContext) -> pl.Series:
    """Spells each id as text, whatever its type. A whole float is spelled like the integer."""
    return coalesced([_typed_as_text(typed, context) for typed in context.scalars(cells)])


def _typed_as_text(cells: pl.Series, context: ParseContext) -> pl.Series:
    if cells.dtype.is_float():
        exact = 2.0 ** (53 if cells.dtype == pl.Float64 else 24)
        cells = cells.fill_nan(None)
        reason = "is a float too large to hold an id exactly; store ids as integers or text"
        context.report(cells, cells.abs() >= exact, reason)
        whole = cells.cast(pl.Int64, strict=False)
        is_whole = (whole == cells).fill_null(False)
        return whole.cast(pl.String).zip_with(is_whole, cells.cast(pl.String))
    if cells.dtype == pl.Datetime and not context.format_1_rules:
        in_utc = cells.dt.epoch("us").cast(pl.Datetime("us"))
        return in_utc.dt.to_string("%Y-%m-%d %H:%M:%S%.f")
    return cells.cast(pl.String)


def tidied(text: pl.Series, format_1_rules: bool = False) -> pl.Series:
    """Strips surrounding spaces and rewrites 7.0 as 7. Each step is skipped if no cell needs it."""
    joined = text.str.join("").item()  # one long search is much quicker than many short ones
    if " " in joined and (text.str.starts_with(" ") | text.str.ends_with(" ")).any():
        text = text.str.strip_chars(" ")
    if "." not in joined or not text.str.contains(".0", literal=True).any():
        return text
    # pandas writes integers as 7.0 once one is missing, and a warehouse its decimals as 7.00.
    if format_1_rules:
        return text.str.replace(r"^(-?[0-9]+)\.0$", "$1")
    return text.str.replace(r"^(?:-(0)|(-?[0-9]+))\.0+$", "$1$2")


def _synonyms(context: ParseContext) -> dict[str, str]:
    """Maps the other spellings of a missing id, and of each boolean, to the canonical one."""
    booleans = [] if context.format_1_rules else BOOLEANS
    synonyms = {other: usual for usual, *others in booleans for other in others}
    return synonyms | dict.fromkeys(MISSING_IDS + context.written.missing, "")


def canonical(text: pl.Series, context: ParseContext) -> pl.Series:
    """Returns the text that an id's hash stands for: tidied, and with synonyms replaced."""
    return tidied(text, context.format_1_rules).fill_null("").replace(_synonyms(context))


@cache
def _hash() -> pl.Expr:
    return polars_hash.col("id").nchash.xxh3_64().fill_null(pl.lit(MISSING % 2**64, pl.UInt64))


def hash_text(text: pl.Series, context: ParseContext) -> np.ndarray:
    """Returns the hashes of `canonical(text)`.

    Synonyms are replaced after hashing, because comparing hashes is faster than comparing text.
    """
    if len(text) <= FEW_CELLS and (few := hash_plain_values(text.to_list(), context)) is not None:
        return few
    text = tidied(text, context.format_1_rules)
    hashes = text.to_frame("id").select(_hash()).to_series().to_numpy().view(np.int64)
    return respelt(hashes, _synonyms(context))


def hash_plain_values(values: list[Any], context: ParseContext) -> np.ndarray | None:
    """Gives what `hash_ids` would for Python's own text, integers, booleans and None.

    It gives None if there is any other value. A call to Polars takes tens of microseconds however
    few its cells, so for a few this leaves Polars out, unless some text must be tidied.
    """
    types, texts = set(map(type, values)), values
    # Python writes `True` where Polars writes `true`, and `data.missing` may list only one of them.
    if not types <= ID_TYPES or (bool in types and context.written.missing):
        return None
    try:
        if not types <= {str, NoneType}:
            texts = ["" if value is None else str(value) for value in values]
        if len(texts) > FEW_TEXTS:
            return hash_text(pl.Series(texts, dtype=pl.String), context)
        texts = [text or "" for text in texts] if NoneType in types else texts
        joined = "\0".join(["", *texts, ""]).encode()
    except ValueError:  # an integer of thousands of digits, or text that is not Unicode
        return None
    if (b" " in joined or (b"." in joined and b".0" in joined)) and UNTIDY.search(joined):
        spelled = [text.encode() for text in tidied(pl.Series(texts), context.format_1_rules)]
    elif len(spelled := joined.split(b"\0")[1:-1]) != len(texts):
        return None
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, spelled), np.uint64, len(spelled))
    return respelt(hashes.view(np.int64), _synonyms(context))


def respelt(hashes: np.ndarray, synonyms: Mapping[str, str]) -> np.ndarray:
    """Replaces the hash of each key of `synonyms` with the hash of that key's value."""
    old, new, endings = _synonym_hashes(tuple(synonyms.items()))
    # Very few hashes share their low 16 bits with a synonym's. Looking those bits up in a mask is
    # faster than a binary search, so only the hashes that pass it are searched for.
    places = np.flatnonzero(endings.take(hashes.astype(np.uint16)))
    if len(places):
        nearest = np.searchsorted(old, hashes[places]).clip(max=len(old) - 1)
        found, hashes = old[nearest] == hashes[places], hashes.copy()
        hashes[places[found]] = new[nearest[found]]
    return hashes


@cache
def _synonym_hashes(synonyms: tuple[tuple[str, str], ...]) -> tuple[np.ndarray, ...]:
    """Returns the synonyms' sorted hashes, their replacements, and a mask by low 16 bits."""
    old, new = np.array(sorted((hash_of(old), hash_of(new)) for old, new in synonyms)).T
    endings = np.zeros(1 << 16, bool)
    endings[old.astype(np.uint16)] = True
    return old.copy(), new.copy(), endings


def group_hashes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One hash for each row of several id columns. It is MISSING where any of them is."""
    hashes = reduce(combine, (column.view(np.uint64) for column in columns)).view(np.int64)
    return np.where(np.any([column == MISSING for column in columns], axis=0), MISSING, hashes)


def hash_ids(columns: Sequence[pl.Series], context: ParseContext) -> np.ndarray:
    """Hashes several id columns at once, and returns an array of shape (columns, rows)."""
    text = stacked([as_text(column, context) for column in columns])
    return hash_text(text, context).reshape(len(columns), -1)
