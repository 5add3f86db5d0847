"""A bundle: all that scoring needs, as JSON, safetensors and ONNX."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import IO, Any, Literal, Self, TypeVar

import numpy as np
import xxhash
from pydantic import BaseModel, Field, model_validator

from clickrank.models.layout import Layout
from clickrank.pipeline import large_files, storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.config.labels import Label
from clickrank.pipeline.config.load import with_overrides
from clickrank.pipeline.encoding.derive import Expression
from clickrank.pipeline.encoding.encoder import FORMAT_1_HASH, HASH, Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation.calibration import Calibration
from clickrank.pipeline.features.state import STATE, CountedState, StateIndex
from clickrank.pipeline.preprocessing.fitted import Fitted
from clickrank.pipeline.preprocessing.synonyms import with_synonyms
from clickrank.pipeline.serving.skew import TrainingFigures
from clickrank.pipeline.sources.chunks import normalized_name
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import kind_of
from clickrank.pipeline.sources.header import find_header
from clickrank.pipeline.sources.text import open_text

MANIFEST = "bundle.json"
PROBABILITY = "probability"
IDS, TABLES, HEAD = "ids.bin", "tables.safetensors", "head.onnx"

Precision = Literal["fp32", "fp16", "int8"]
Value = TypeVar("Value")


class File(BaseModel):
    size: int
    checksum: str


class Origin(BaseModel):
    """Where a bundle came from, for people and for `explain`."""

    output: str
    checkpoint: str
    model: str
    labels: list[Label] = Field(min_length=1)
    position: str | None = None
    where: Expression | None = None
    """Which rows it was trained on. Scoring keeps every row unless it is asked to apply this."""
    other_columns: list[str]
    """Columns that training read and scoring does not."""
    exported: str
    trained: str | None = None
    """When its checkpoint was saved. Format 1 did not record that."""
    clickrank: str

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        if not isinstance(stored, dict) or "labels" in stored:
            return stored
        other_columns = [stored["label"], *stored["other_columns"]]
        label = {"name": stored["label"], "values": stored.get("label_values")}
        return {**stored, "labels": [label], "other_columns": other_columns}


class Bundle(storage.Stored):
    """The contents of `bundle.json`: all that scoring needs beside the large files.

    Those lie in a folder named `version`, and this is written after them. So an export overwrites
    nothing that a server is reading, and a reader sees either the old model or the new one, whole.
    """

    version: str
    origin: Origin
    encoder: Encoder
    fitted: Fitted
    layout: Layout
    calibrations: dict[str, Calibration]
    """For each of the layout's labels."""
    weights: dict[str, float] = {}
    """The labels' weights in a ranking, unless a request gives its own."""
    state: StateIndex | None = None
    """With counters or histories that are built from the log, their state at its end."""
    events: Encoder | None = None
    """The encoder for logged rows that are to update that state."""
    training: TrainingFigures = TrainingFigures()
    precision: Precision
    files: dict[str, File]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 had one label, and named it only in `origin`."""
        if not isinstance(stored, dict) or "calibration" not in stored:
            return stored
        label = Origin.model_validate(stored.get("origin")).labels[0].name
        layout = {"labels": [label], **stored.get("layout", {})}
        return {**stored, "layout": layout, "calibrations": {label: stored["calibration"]}}

    @model_validator(mode="after")
    def _calibrates_each_label(self) -> Self:
        if list(self.calibrations) != self.layout.labels:
            raise ValueError("the calibrations are not those of the labels")
        return self

    @property
    def named_outputs(self) -> dict[str, str]:
        """The outputs beside `probability`, and the label of each. One binary label needs none."""
        links = self.layout.links
        plain = len(links) == 1 and links[self.layout.labels[0]].kind == "binary"
        return {} if plain else {f"predicted_{label}": label for label in links}

    @property
    def outputs(self) -> dict[str, str]:
        """All the outputs, and the label of each."""
        return {PROBABILITY: self.layout.labels[0], **self.named_outputs}


class Pointer(storage.Stored):
    """A file that stands for a bundle, such as the daily loop's `current`."""

    bundle: str
    """Relative to the pointer's folder."""


def onnx_inputs(
    pooled: Value, dense: dict[str, Value], lengths: dict[str, Value], positions: Value
) -> dict[str, Value]:
    """The network's inputs, by their names in `head.onnx`."""
    named = {f"lengths/{name}": length for name, length in lengths.items()}
    return {"pooled": pooled, **dense, **named, "positions": positions}


def find_bundle(uri: str) -> tuple[str, Bundle]:
    """The folder that holds the bundle's files, and its manifest."""
    if storage.find(uri):
        parent = uri.rpartition("/")[0]
        pointer = None if storage.name_of(uri) == MANIFEST else storage.load(uri, Pointer)
        uri = storage.join(parent, pointer.bundle) if pointer else parent
    bundle = storage.load(storage.join(uri, MANIFEST), Bundle)
    if bundle is None:
        raise UserError(
            f"{uri} is not a bundle: it has no {MANIFEST}. `clickrank export` makes one."
        )
    if bundle.encoder.hash not in (FORMAT_1_HASH, HASH) or not bundle.version.isalnum():
        raise storage.Damaged(f"{storage.join(uri, MANIFEST)} is damaged.")
    return storage.join(uri, bundle.version), bundle


def encoder_of(folder: str, bundle: Bundle) -> Encoder:
    encoder = with_synonyms(bundle.encoder, bundle.fitted, storage.join(folder, IDS))
    return encoder.with_expansion(folder=folder) if encoder.expansion.tables else encoder


def state_of(folder: str, bundle: Bundle, verify: bool) -> CountedState | None:
    if bundle.state is None:
        return None
    return CountedState.of(bundle.state, map_file(folder, bundle, STATE, verify))


def format_of_logs(bundle: Bundle, file: RawFile, overrides: list[str]) -> FileFormat:
    """How to read a log to be scored: as the training logs, except that it may have a header."""
    written = bundle.encoder.written
    if written.columns and kind_of(file, written) == "csv":
        headed, names = written.model_copy(update={"columns": None}), bundle.encoder.inputs
        with storage.reporting("read", file.uri), open_text(file, written) as text:
            found = set(map(normalized_name, find_header(text, headed, names, file.uri).names))
        written = headed if found >= set(map(normalized_name, names)) else written
    return with_overrides(written, overrides)


def write_file(uri: str, chunks: Iterable[Any]) -> File:
    return _measured(chunks, partial(large_files.write, uri))


def _measured(chunks: Iterable[Any], consume: Callable[[Iterator[Any]], object]) -> File:
    size, checksum = 0, xxhash.xxh3_128()

    def counted() -> Iterator[Any]:
        nonlocal size
        for chunk in chunks:
            size += memoryview(chunk).nbytes
            checksum.update(chunk)
            yield chunk

    consume(counted())
    return File(size=size, checksum=checksum.hexdigest())


def _check(uri: str, found: File, expected: File) -> None:
    if found.size != expected.size:
        raise storage.Damaged(f"{uri} is damaged: it has the wrong size.")
    if found.checksum != expected.checksum:
        raise storage.Damaged(f"{uri} is damaged: its checksum is wrong.")


def map_file(folder: str, bundle: Bundle, name: str, verify: bool) -> np.ndarray:
    """A file's bytes, memory-mapped. A remote one is first copied to a temporary file."""
    uri, expected = storage.join(folder, name), bundle.files[name]
    with large_files.on_disk(uri) as path, storage.reporting("read", uri):
        found = File(size=os.path.getsize(path), checksum=expected.checksum)
        if verify and found == expected:
            # Read, not mapped, so that checking a table does not make it resident.
            found = _measured(storage.stream(path), partial(deque, maxlen=0))
        _check(uri, found, expected)
        return large_files.mapped(path)


def private_copies(folder: str, bundle: Bundle) -> dict[str, IO[bytes]]:
    """Copies a bundle's files to temporary ones, and checks the copies. The caller closes them.

    A mapped file shows whatever is written over it, and kills its process if it is cut short. These
    have no names, so nobody can write to them, and they go when the last process has let them go.
    """
    with ExitStack() as exits:
        copies: dict[str, IO[bytes]] = {}
        for name, expected in bundle.files.items():
            uri = storage.join(folder, name)
            with storage.reporting(f"copy to {tempfile.gettempdir()} the file", uri):
                copies[name] = copy = exits.enter_context(tempfile.TemporaryFile())
                _check(uri, _measured(large_files.stream(uri), copy.writelines), expected)
                copy.flush()
        exits.pop_all()
        return copies
