"""Sources (files, globs, folders and URIs) to the files that they name."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from glob import has_magic
from itertools import takewhile
from typing import NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError

COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd", "bz2": "bz2"}
KINDS = {
    **dict.fromkeys(["csv", "tsv", "txt"], "csv"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class RawFile(NamedTuple):
    uri: str
    size: int
    modified_ns: int

    @property
    def compression(self) -> str | None:
        return COMPRESSIONS.get(self.uri.lower().rpartition(".")[2])

    @property
    def partitions(self) -> dict[str, str | None]:
        folders = (folder.split("=", 1) for folder in self.uri.split("/")[:-1] if "=" in folder)
        return {unquote(k): None if v == HIVE_NULL else unquote(v) for k, v in folders}


def kind_of(file: RawFile, written: FileFormat) -> str:
    if written.format != "auto":
        return written.format
    endings = storage.name_of(file.uri).lower().split(".")[1:]
    ending = next((ending for ending in reversed(endings) if ending not in COMPRESSIONS), "")
    if ending in KINDS:
        return KINDS[ending]
    # Hive names its Parquet files 000000_0.
    return "parquet" if storage.read(file.uri, size=4).to_pybytes() == b"PAR1" else "csv"


def find_files(sources: Iterable[str], key: str, skip: str | None = None) -> list[RawFile]:
    """Each file once, in the order of the sources and then of the names. Empty files are left out.

    `skip` is a folder that a search must not enter: the run's own output.
    """
    files: dict[str, RawFile] = {}
    for source in sources:
        entries = [entry] if (entry := storage.find(source)) else search(source, skip)
        if not entries:
            raise UserError(f"{key}: no file at {source}.")
        if not any(entry.size for entry in entries):
            raise UserError(f"{key}: {source} is empty.")
        files.update({entry.uri: RawFile(*entry) for entry in entries if entry.size})
    return list(files.values())


def search(source: str, skip: str | None = None) -> list[storage.Entry]:
    """The files under a folder, or under whatever a glob matches, without marker files."""
    root = fixed_root(source)
    found = storage.list_files(source) if root != source and _is_plain(source) else []
    if found:
        root = source  # a folder with brackets in its name
    else:
        pattern = re.compile(glob_translate(source).removesuffix(r"\Z") + "(/|$)")
        found = [e for e in _candidates(root, source) if root == source or pattern.match(e.uri)]
    inside = skip + "/" if skip and not root.startswith(skip + "/") else None
    return sorted(
        (
            entry
            for entry in found
            if not _is_marker(entry.uri[len(root) :])
            and not (inside and entry.uri.startswith(inside))
        ),
        key=lambda entry: natural_order(entry.uri),
    )


def _candidates(root: str, source: str) -> list[storage.Entry]:
    """Enters only the folders that the first wildcard matches: the rest may be a whole lake."""
    step = source[len(root) + 1 :].partition("/")[0]
    if step in ("", "**"):
        return storage.list_files(root)
    entries = storage.list_files(root or "/", recursive=False)
    folders = set(storage.list_names(root or "/")) - {storage.name_of(e.uri) for e in entries}
    matched = (name for name in folders if fnmatchcase(name, step))
    return entries + [e for name in matched for e in storage.list_files(storage.join(root, name))]


def fixed_root(source: str) -> str:
    """The part of a source before the first step with a wildcard."""
    return "/".join(takewhile(lambda step: not has_magic(step), source.split("/")))


def _is_plain(source: str) -> bool:
    return "*" not in source and "?" not in source


def _is_marker(relative: str) -> bool:
    """`_SUCCESS`, `.crc` files, `_temporary/` and the like."""
    hidden = (step[:1] in ("_", ".") and "=" not in step for step in relative.split("/"))
    return any(hidden) or relative.endswith("_$folder$")


def natural_order(text: str) -> list[str | int]:
    """Sorts day_2 before day_10."""
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]+)", text))]
