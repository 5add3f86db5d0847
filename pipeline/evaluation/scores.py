"""The score of each validation and test row, kept for slices, the report and `compare`."""

import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, model_validator

from clickrank.models.links import Link, links_for
from clickrank.pipeline import ownership, storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.metrics import Group
from clickrank.pipeline.encoding.columns import Column, label_columns
from clickrank.pipeline.encoding.ids import group_hashes
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.evaluation.calibration import Calibration, calibrated
from clickrank.pipeline.evaluation.totals import ScoredRows
from clickrank.pipeline.preprocessing.split import Split
from clickrank.pipeline.preprocessing.targets import Target

FILE_ROWS = 1 << 20
OWN_FILE = r"clickrank-[0-9a-f]{16}\.parquet"

Logits = dict[str, np.ndarray]


class ScoredSplit(BaseModel):
    files: list[str]
    rows: int
    slices: dict[str, list[str]]
    """The values of each slice column that are reported on their own."""


class ScoreIndex(storage.Stored):
    """Lists a run's score files in order, and says which checkpoint they came from.

    The files hold raw logits, since the calibration is fitted on them. It is applied on reading.
    """

    checkpoint: str
    calibrations: dict[str, Calibration] = Field(min_length=1)
    """For each label, the main one first."""
    links: dict[str, Link] = {}
    splits: dict[str, ScoredSplit]

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, stored: Any) -> Any:
        """Format 1 had one label, and did not record its name here."""
        if isinstance(stored, dict) and "calibration" in stored:
            return {**stored, "calibrations": {"label": stored["calibration"]}}
        return stored

    @model_validator(mode="after")
    def _links_each_label(self) -> Self:
        self.links = links_for(self.calibrations, self.links)
        return self

    @property
    def labels(self) -> list[str]:
        return list(self.calibrations)

    def rows(self, table: pa.Table, label: str) -> ScoredRows:
        """One label's calibrated logits, values and weights, from a table of scores."""
        raw, raw_as_logged = logits_in(table, self.labels)
        served = as_logged = calibrated(self.links, self.calibrations, raw)[label]
        if raw_as_logged is not raw:
            as_logged = calibrated(self.links, self.calibrations, raw_as_logged)[label]
        return ScoredRows(served, as_logged, *target_in(table, self.labels, label))

    @property
    def files(self) -> set[str]:
        return {storage.name_of(file) for split in self.splits.values() for file in split.files}


def folder_of(output: str) -> str:
    return storage.join(output, "scores")


def index_uri(output: str) -> str:
    return storage.join(folder_of(output), "_index.json")


def load_index(output: str) -> ScoreIndex:
    if (index := storage.load(index_uri(output), ScoreIndex)) is None:
        raise UserError(f"{output} holds no scores. Run `clickrank run` or `evaluate` first.")
    return index


def slice_column(name: str) -> str:
    return f"slice:{name}"


def labelled(config: Config, split: Split, rows: range) -> Iterator[pa.Table]:
    """Some of a split's rows, with every column of a score file but the logits."""
    data, targets = config.data, split.targets(config.data)
    slices = {slice_column(n): Column(kind="text", source=n).name for n in config.evaluation.slices}
    groups = {
        key: [Column(kind="id", source=name).name for name in names]
        for key, names in config.evaluation.groups.items()
    }
    read = [*targets.columns, *slices.values(), *(n for names in groups.values() for n in names)]
    values, weights = (label_columns(stem, data.label_names) for stem in ("label", "weight"))
    for table in split.read(split.cover(rows.start, rows.stop), read):
        columns: dict[str, Any] = {new: table[old] for new, old in slices.items()}
        for name, target in targets.read(table).items():
            columns |= {values[name]: target.values, weights[name]: target.weights}
        for key, names in groups.items():
            columns[key] = group_hashes([table[name].to_numpy() for name in names])
        yield pa.table(columns)


def target_in(table: pa.Table, labels: list[str], name: str) -> Target:
    values, weights = (label_columns(stem, labels)[name] for stem in ("label", "weight"))
    # Format 1 stored labels as integers, and no weights where the log had none.
    given = (
        table[weights].to_numpy() if weights in table.column_names else np.ones(len(table), "f4")
    )
    return Target(table[values].to_numpy().astype(np.float32, copy=False), given)


def groups_in(table: pa.Table) -> dict[Group, np.ndarray]:
    return {key: table[key].to_numpy() for key in get_args(Group) if key in table.column_names}


def logit_table(served: Logits, as_logged: Logits | None) -> pa.Table:
    stems = {"logit": served, "logit_as_logged": as_logged or {}}
    return pa.table(
        {
            column: logits[label]
            for stem, logits in stems.items()
            for label, column in label_columns(stem, logits).items()
        }
    )


def logits_in(table: pa.Table, labels: list[str]) -> tuple[Logits, Logits]:
    """The inverse of `logit_table`. Without positions, the two results are the same."""
    found = [
        {label: table[column].to_numpy() for label, column in label_columns(stem, labels).items()}
        for stem in ("logit", "logit_as_logged")
        if stem in table.column_names
    ]
    return found[0], found[-1]


def write(
    config: Config, split: Split, rows: range, batches: Iterator[dict[str, ScoredRows]]
) -> list[str]:
    """Stores each label's logits for some of a split's rows. Gives the files' names."""
    logits = (
        logit_table(
            {name: scored.logits for name, scored in batch.items()},
            {name: s.as_logged for name, s in batch.items()} if config.data.position else None,
        )
        for batch in batches
    )
    files = []
    for table, scored in in_step(labelled(config, split, rows), logits):
        repetitive = [n for n in table.column_names if n not in get_args(Group)]
        for name in scored.column_names:
            table = table.append_column(name, scored[name])
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, use_dictionary=repetitive)
        files.append(f"clickrank-{secrets.token_hex(8)}.parquet")
        storage.write(storage.join(folder_of(config.output), files[-1]), [sink.getvalue()])
    return files


def in_step(
    left: Iterable[pa.Table], right: Iterable[pa.Table]
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Pairs up two streams of the same rows, by cutting both into tables of the same lengths."""
    return zip(_recut(left), _recut(right), strict=True)


def _recut(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, rows = [], 0
    for table in tables:
        held.append(table)
        rows += len(table)
        while rows >= FILE_ROWS:
            whole = pa.concat_tables(held)
            yield whole.slice(0, FILE_ROWS)
            held, rows = [whole.slice(FILE_ROWS)], rows - FILE_ROWS
    if rows:
        yield pa.concat_tables(held)


def read(output: str, files: list[str]) -> Iterator[pa.Table]:
    for file in files:
        stored = storage.read(storage.join(folder_of(output), file))
        yield pq.ParquetFile(pa.BufferReader(stored)).read(use_threads=False)


def save_index(output: str, index: ScoreIndex, has_lease: bool) -> None:
    """Deletes the files of the index before. The lease's holder also clears a killed job's."""
    stale = _indexed_files(output)
    storage.save(index_uri(output), index)
    if has_lease and not ownership.is_held(output, "checkpoints"):  # else `evaluate` is scoring too
        stale |= {n for n in storage.list_names(folder_of(output)) if re.fullmatch(OWN_FILE, n)}
    for name in stale - index.files:
        storage.delete(storage.join(folder_of(output), name))


def delete(output: str) -> None:
    own = [OWN_FILE, *map(re.escape, [*_indexed_files(output), storage.name_of(index_uri(output))])]
    storage.delete_matching(folder_of(output), "|".join(own))


def _indexed_files(output: str) -> set[str]:
    with suppress(storage.Damaged):
        if index := storage.load(index_uri(output), ScoreIndex):
            return index.files
    return set()
