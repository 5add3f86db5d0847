"""Finds the keys under which the records of a JSON Lines file hold each wanted column."""

import re
from collections.abc import Iterable
from typing import Any

from clickrank.pipeline.sources import dicts
from clickrank.pipeline.sources.chunks import match_column, normalized_name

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
        self._find(set(names), first)

    def search(self, buffer: bytes, records: Records) -> None:
        """Looks for the unseen names in a later buffer, whose keys may differ from them in case.

        The buffer's `records` are slow to parse, so they are read only if its bytes suggest a find.
        """
        lowered = buffer.lower() if self._unseen else b""
        if likely := {name for name in self._unseen if _may_have_key(lowered, name)}:
            self._find(likely, records)

    def _find(self, names: set[str], records: Records) -> None:
        known: Paths = {}
        for record in records:
            known |= paths_of([record])
            if names <= known.keys():
                break
        for name in sorted(names):
            key = name if name in known else match_column(name, list(known), self._uri)
            if key is not None:
                self.paths = self.paths | {name: known[key]}
                self._unseen.remove(name)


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
