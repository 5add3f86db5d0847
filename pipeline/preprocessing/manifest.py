"""Defines the records of prepared data: which parts each raw file and each split consists of."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, Field

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.sources import RawFile

SplitName = Literal["train", "valid", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "valid", "test")

# Petastorm and Arrow skip files whose names start with an underscore.
MANIFEST, JOURNAL, REJECTS = "_manifest.json", "_journal.json", "_rejects.jsonl"
ROW_HASH = "row_hash"
"""The prepared column with a hash of all that training reads of a row, except for its labels."""


class Part(BaseModel):
    """One Parquet file of prepared rows.

    It is named by the hash of its bytes, so a name always means the same content. Tasks can
    therefore be retried safely, and readers can cache what they know about a part.
    """

    name: str
    rows: int
    block_rows: int
    """The number of rows in each row group. The last one may have fewer."""
    content: str
    """A hash of the columns that training reads."""
    distinct_rows: int | None = None
    """The number of distinct rows among the first thousand.

    It is None for a part of format 1, which has no row hashes.
    """
    counted: str | None = Field(default=None, exclude_if=lambda value: value is None)
    """In a split, the file with these rows' counters and histories, in the same row groups."""


class PreparedFile(BaseModel):
    """The result of preparing one raw file. Each of its rows is in a part, excluded or rejected.

    It records the raw file's size, time and revision and the encoder's digest, so that a later run
    can tell whether the parts are still good without reading the raw file again.
    """

    uri: str
    size: int
    modified_ns: int
    revision: str | None = None
    """For a file of a Delta or Iceberg table, identifies the deletes and schema it was read with.
    """
    encoder: str
    rows: int
    clicks: int
    excluded: int = 0
    """How many rows `data.where` left out."""
    unmatched: dict[int, int] = {}
    """For each side table, by its place in `data.join`, how many rows found nothing in it."""
    rejected: int
    rejects: str | None = None
    absent: list[str] = []
    parts: list[Part]
    """Small files share their parts, which are then listed under the first of those files alone."""
    pack: str | None = None
    """A digest of the files that were prepared together, which is empty for a file by itself. It
    is None in a record of a release that packed none."""
    packed_in: list[str] = []
    """The names of the parts that hold its rows, if it shares them with other files."""
    fingerprint: str | None = None
    """For a small file that is varied enough, a hash of its rows, by which a copy is found."""

    def is_from(self, file: RawFile) -> bool:
        """Says whether this was prepared from the raw file as it is now.

        A table never changes a file that it has written, so the time of a table's file is ignored.
        """
        same_time = file.in_table or self.modified_ns == file.modified_ns
        return bool(same_time) and (self.size, self.revision) == (file.size, file.revision)

    @property
    def stored_names(self) -> list[str]:
        names = self.packed_in or [part.name for part in self.parts]
        return names + ([self.rejects] if self.rejects else [])


class Journal(storage.Stored):
    """The raw files that have been prepared into a folder, by encoder and URI.

    It lets a rerun or a later day skip those files. Unlike the manifest, it is saved while the work
    is under way, so an interrupted run loses little. It is only a cache: without it, the files are
    prepared again.
    """

    files: dict[str, PreparedFile] = {}

    def find(self, encoder: str, uri: str) -> PreparedFile | None:
        return self.files.get(f"{encoder} {uri}")

    def add(self, file: PreparedFile) -> None:
        self.files[f"{file.encoder} {file.uri}"] = file


def load_journal(folder: str) -> Journal:
    journal = Journal()
    with suppress(storage.Damaged):  # a damaged journal only costs repeated work
        stored = storage.load(storage.join(folder, JOURNAL), Journal)
        # The entries are added afresh because format 1 keyed them by the URI alone.
        for file in stored.files.values() if stored else ():
            journal.add(file)
    return journal


class Manifest(storage.Stored):
    """The prepared files of each split, with the config and encoder that they were prepared with.

    A prepared folder may also hold parts from failed tasks, older files and other runs. So readers
    take only the parts that a manifest lists, and it is saved only after all of them are written.
    """

    config: Config
    encoder: Encoder
    splits: dict[SplitName, list[PreparedFile]]
    snapshots: dict[str, str] = {}
    """The version at which each Delta or Iceberg table was read."""
    counted: str | None = None
    """The subfolder with the rows' counters and histories, once they have been computed."""

    @property
    def files(self) -> list[PreparedFile]:
        return [file for files in self.splits.values() for file in files]


def prepared_folder(config: Config) -> str:
    return config.data.prepared or storage.join(config.output, "prepared")


def parts_of(files: list[PreparedFile]) -> list[Part]:
    return [part for file in files for part in file.parts]
