"""The record of prepared data. Readers trust only the parts that it lists."""

from typing import Literal

from pydantic import BaseModel

from clickrank.pipeline import storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.data.encoder import Encoder

SplitName = Literal["train", "valid", "test"]
SPLITS: tuple[SplitName, ...] = ("train", "valid", "test")

# Petastorm and Arrow skip files whose names start with an underscore.
MANIFEST, JOURNAL, REJECTS = "_manifest.json", "_journal.json", "_rejects.jsonl"


class Part(BaseModel):
    """One Parquet file, named by the hash of its bytes."""

    name: str
    rows: int
    block_rows: int
    """Rows in each row group but the last."""
    content: str
    """A hash of the columns that training reads."""


class PreparedFile(BaseModel):
    """What became of one raw file: each of its rows is in a part or among the rejects."""

    uri: str
    size: int
    modified_ns: int
    encoder: str
    rows: int
    clicks: int
    rejected: int
    rejects: str | None = None
    absent: list[str] = []
    parts: list[Part]


class Journal(storage.Stored):
    """Every raw file prepared here so far, so that a rerun or a later day can reuse it."""

    files: dict[str, PreparedFile] = {}


class Manifest(storage.Stored):
    config: Config
    encoder: Encoder
    splits: dict[SplitName, list[PreparedFile]]


def prepared_folder(config: Config) -> str:
    return config.data.prepared or storage.join(config.output, "prepared")


def parts_of(files: list[PreparedFile]) -> list[Part]:
    return [part for file in files for part in file.parts]
