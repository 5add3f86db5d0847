"""Finds the keys under which the records of a JSON Lines file hold each wanted column."""

import re
from collections.abc import Iterable
from typing import Any

from clickrank.pipeline.sources import dicts
from clickrank.pipeline.sources.chunks import Wanted, match_columns, normalized_name

Paths = dict[str, tuple[str, ...]]
Records = Iterable[dict[str, Any]]


def paths_of(records: Records) -> Paths:
    """Maps the dotted name of each field in the records to its path of keys."""
    return {".".join(path): path for record in records for path in dicts.paths_in(record)}


class FieldPaths:
    """The path of keys to each wanted name, as far as the records have shown it.

    A field may be absent from the first records and appear later, so an unseen name is not an
    error. Until it is seen, its path is taken to be the name split at its dots.
    """

    def __init__(self, names: list[str], first: Records, uri: str) -> None:
        self.paths: Paths = {name: tuple(name.split(".")) for name in names}
        self._unseen, self._uri = set(names), uri
        self._adopt(set(names), _paths_until(set(names), first))

    def search(self, buffer: bytes, records: Records) -> None:
        """Looks for the unseen names in a later buffer, whose keys may differ from them in case.

        The buffer's `records` are slow to parse, so they are read only if its bytes suggest a find.
        """
        lowered = buffer.lower() if self._unseen else b""
        if likely := {name for name in self._unseen if _may_have_key(lowered, name)}:
            # A whole buffer may have more keys than the limit on columns, so only these are kept.
            alike, known = set(map(normalized_name, likely)), _paths_until(likely, records)
            self._adopt(
                likely, {n: path for n, path in known.items() if normalized_name(n) in alike}
            )

    def _adopt(self, names: set[str], known: Paths) -> None:
        matched = {name: name for name in names}
        if not names <= known.keys():
            matched = match_columns(Wanted(sorted(names), frozenset(names)), list(known), self._uri)
        self.paths = self.paths | {name: known[key] for name, key in matched.items()}
        self._unseen -= matched.keys()


def _paths_until(names: set[str], records: Records) -> Paths:
    """The paths of the records' fields. It reads no further once it has seen all of `names`."""
    known: Paths = {}
    for record in records:
        known |= paths_of([record])
        if names <= known.keys():
            break
    return known


def _may_have_key(lowered: bytes, name: str) -> bool:
    """Whether this lower-case text has each part of a dotted name as a key, however spaced."""
    if not name.isascii():  # JSON may write such letters as escapes
        return True
    for part in normalized_name(name).split("."):
        first, *others = map(re.escape, part.strip("_").split("_"))
        # A pattern that begins with plain text is found far sooner than one that begins with `\b`.
        words = r"[\s_-]+".join([rf"{first}(?<![a-z0-9][_-]{first})(?<![a-z0-9]{first})", *others])
        if not re.search(rf'{words}[\s_-]*(?:\.|"\s*:)'.encode(), lowered):
            return False
    return True


def may_have_other_form(buffer: bytes, path: tuple[str, ...]) -> bool:
    """Whether some records may write `{"a": {"b": 1}}` as `{"a.b": 1}`, or the other way round."""
    other = ".".join(path) if len(path) > 1 else path[0].partition(".")[0]
    return other != path[0] and f'"{other}"'.encode() in buffer
