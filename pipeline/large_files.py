"""Stores files that may be too large for one upload, such as the id map and a bundle's tables.

In an object store, such a file is cut into volumes of a few GB, named `NAME`, `NAME.1`, `NAME.2`
and so on. They are joined again when the file is fetched to be memory-mapped.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count, groupby, takewhile
from typing import IO, Any

import numpy as np
import pyarrow as pa

from clickrank.pipeline import storage

VOLUME_BYTES = 4 << 30
VOLUME_ENDING = r"(\.\d+)?"


def write(uri: str, chunks: Iterable[Any]) -> None:
    """Writes the chunks as one local file, or as volumes in an object store.

    The volumes appear one by one, so write any document that names the file only after this
    returns.
    """
    if not storage.is_remote(uri):
        storage.write(uri, chunks)
        return
    for index, numbered in groupby(_numbered(chunks), key=lambda pair: pair[0]):
        storage.write(f"{uri}.{index}" if index else uri, (chunk for _, chunk in numbered))


def _numbered(chunks: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """Cuts the chunks where a volume ends, and yields each with its volume's number."""
    yield 0, b""  # an empty file has a volume too
    written = 0
    for rest in map(pa.py_buffer, chunks):
        while rest.size:
            index, used = divmod(written, VOLUME_BYTES)
            size = min(rest.size, VOLUME_BYTES - used)
            yield index, rest[:size]
            rest, written = rest[size:], written + size


def stream(uri: str) -> Iterator[pa.Buffer]:
    for volume in [uri, *takewhile(storage.find, (f"{uri}.{index}" for index in count(1)))]:
        yield from storage.stream(volume)


@contextmanager
def on_disk(uri: str) -> Iterator[str]:
    """Gives a local path for the whole file, copying it to a temporary folder if necessary.

    A memory map of that path stays valid after the `with` block ends.
    """
    if not storage.is_remote(uri) and not storage.find(f"{uri}.1"):
        yield uri
        return
    with tempfile.TemporaryDirectory(prefix="clickrank-") as folder:
        path = os.path.join(folder, storage.name_of(uri))
        storage.write(path, stream(uri))
        yield path


def mapped(file: str | IO[bytes]) -> np.ndarray:
    """A local file's bytes, memory-mapped. An empty file cannot be mapped, so it is not."""
    size = os.stat(file if isinstance(file, str) else file.fileno()).st_size
    return np.asarray(np.memmap(file, np.uint8, "r")) if size else np.empty(0, "u1")
