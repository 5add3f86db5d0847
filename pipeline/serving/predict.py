"""Scores whole logs with a bundle, and writes the scores in input order to Parquet or CSV."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from clickrank.pipeline import progress, storage, stores
from clickrank.pipeline.cluster import WORTH_RAY_BYTES, Cluster, running_ahead
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.container import cores
from clickrank.pipeline.encoding.usable import KEPT
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.preprocessing.scan import Encoded, Scan, absent_from_all, work_in
from clickrank.pipeline.serving import replay
from clickrank.pipeline.serving.bundle import PROBABILITY, Bundle, encoder_of, state_of
from clickrank.pipeline.serving.replay import Replay, Waiting
from clickrank.pipeline.serving.scorer import Scorer
from clickrank.pipeline.sources import RawFile, Wanted, mixed
from clickrank.pipeline.sources.chunks import PIECE_BYTES
from clickrank.pipeline.sources.hints import Hints
from clickrank.pipeline.sources.packs import packs_of

OURS = {b"clickrank": b"scores"}
"""The metadata that marks a Parquet file of scores, so that a later `predict` may replace it."""
OUR_HEADER = rb'((?:"[^"\n]*",)*)"probability"(?:,"predicted_[^\n]*")?\n'
ROW_GROUP_ROWS = 1 << 18
BAD_ROWS_SHOWN = 20
FORMULA = r"(?s)^(\s*(?:[=@]|[-+].*[^\w.,+\-\s]))"
"""Matches text that a spreadsheet would run as a formula.

Signed numbers and ids such as `-Ab_3` do not match, because they call nothing.
"""


class _Sink:
    """Collects scored rows in a local temporary file, a row group at a time.

    `predict` copies the file to the target only at the end, so the target appears whole or not at
    all.
    """

    def __init__(self, path: str, csv: bool) -> None:
        self.path, self.rows, self._csv = path, 0, csv
        self._held: list[pa.Table] = []
        self._schema: pa.Schema | None = None
        self._writer: pq.ParquetWriter | pyarrow.csv.CSVWriter | None = None

    def add(self, table: pa.Table) -> None:
        self._held.append(_without_formulas(table) if self._csv else table)
        self.rows += len(table)
        if sum(map(len, self._held)) >= ROW_GROUP_ROWS:
            self._flush()

    def _flush(self) -> None:
        try:
            if self._writer is None:
                self._schema = self._held[0].schema.with_metadata(OURS)
                kind = pyarrow.csv.CSVWriter if self._csv else pq.ParquetWriter
                self._writer = kind(self.path, self._schema)
            if self._held:
                self._writer.write_table(pa.concat_tables(map(self._conformed, self._held)))
        except pa.ArrowException as error:
            reason = "they differ in type between files, or are lists and the target is CSV"
            raise UserError(f"Cannot write the --keep columns: {reason}. {error}") from None
        self._held = []

    def _conformed(self, table: pa.Table) -> pa.Table:
        """Casts to the first rows' types, unless that changes a value, as from "007" to 7."""
        cast = table.cast(self._schema)
        for name, old, new in zip(table.column_names, table.columns, cast.columns, strict=True):
            if old.type != new.type and old.null_count < len(old):
                back = pl.Series(new.cast(old.type))
                if not back.equals(pl.Series(old)):
                    raise pa.ArrowInvalid(f"{name!r} has values that {new.type} would change.")
        return cast

    def close(self, keep: list[str], outputs: list[str]) -> None:
        if not self.rows and not self._held:
            empty = dict.fromkeys(keep, pa.string()) | dict.fromkeys(outputs, pa.float64())
            self._held = [pa.schema(empty).empty_table()]
        self._flush()
        if self._writer:
            self._writer.close()


def _without_formulas(table: pa.Table) -> pa.Table:
    text = pl.col(pl.String, pl.Categorical, pl.Enum).cast(pl.String)
    return pl.DataFrame(table).with_columns(text.str.replace(FORMULA, "'$1")).to_arrow()


def predict(
    folder: str,
    bundle: Bundle,
    files: list[RawFile],
    written: FileFormat,
    target: str,
    keep: list[str],
    max_bad_rows: int,
    force: bool = False,
    where: bool = False,
) -> int:
    """Scores the files into `target`, and returns the number of rows written.

    Up to `max_bad_rows` bad rows keep their place in the output, with no probability. With
    `where`, the rows that training's `data.where` would exclude are left out.
    """
    if not target.lower().endswith((".parquet", ".csv")):
        raise UserError(f"--to must end in .parquet or .csv, not {storage.name_of(target)!r}.")
    keep, outputs = list(dict.fromkeys(keep)), list(bundle.outputs)
    clash = next((name for name in outputs if name in keep), PROBABILITY)
    if clash in keep or storage.identity(target) in {storage.identity(f.uri) for f in files}:
        raise UserError(f"The scores would overwrite the input, or its column {clash!r}.")
    if (
        not force
        and (found := storage.find(target))
        and found.size
        and not _holds_scores(target, keep, bundle)
    ):
        raise UserError(f"{target} exists, and holds no scores. Name another, or add --force.")
    encoder = encoder_of(folder, bundle).model_copy(update={"written": written})
    encoder = encoder.filtering(bundle.origin.where if where else None)
    events = bundle.events and bundle.events.model_copy(update={"written": written})
    made, logged = encoder.expansion.needed(keep)
    names, optional, _ = encoder.wanted
    wanted = Wanted(
        list(dict.fromkeys(names + logged + made)),
        (optional | {*made, *logged} - {*names}) - ({*keep} - {*made}),
    )
    wanted = replay.with_labels(wanted, events) if events else wanted
    packs = list(packs_of(files))
    with Cluster() as cluster, tempfile.TemporaryDirectory(prefix="clickrank-") as scratch:
        sink = _Sink(os.path.join(scratch, "scores"), target.lower().endswith(".csv"))
        state = state_of(folder, bundle, verify=True)
        replayed = state and Replay(state, cluster)
        hold = partial(_waiting, keep)
        if work_in(packs) >= WORTH_RAY_BYTES and find_spec("ray"):
            cluster.start()
            score, piece_bytes = (
                partial(_score_in_task, folder, bundle.model_dump_json()),
                PIECE_BYTES,
            )
            job = partial(_each_chunk, hold, None if replayed else score)
        else:
            score = partial(_scored, Scorer(folder, bundle, threads=None if replayed else 1))
            job, piece_bytes = partial(_score_here, hold, score, sink), 1 << 62
            job = partial(_each_chunk, hold, None) if replayed else job
        also = made + (events.used if events else [])
        scan = Scan(encoder, wanted, job, max_bad_rows, "--max-bad-rows", piece_bytes, also)
        scan.extend = partial(replay.as_events, events) if events else None
        bad, absent = 0, None
        for file, results, outcome in scan.run(
            packs, cluster, "Reading" if replayed else "Scoring"
        ):
            for result in results or ():
                (replayed or sink).add(result)
            if outcome is None:
                continue
            for row in outcome.bad_rows[: max(BAD_ROWS_SHOWN - bad, 0)]:
                progress.say(f"Not scored: {file.uri}, {outcome.unit} {row.line}: {row.reason}")
            bad += len(outcome.bad_rows)
            absent = absent_from_all([absent, outcome.absent])
        if absent:
            raise UserError(f"No record of {files[0].uri} has {min(absent)!r}.")
        if bad:
            progress.say(f"{bad:,} bad rows have no probability")
        for table in replayed.results(score) if replayed else ():
            sink.add(table)
        sink.close(keep, outputs)
        if target.startswith("s3://") and os.path.getsize(sink.path) > stores.MOST_UPLOAD_BYTES:
            raise UserError("The scores pass 97 GiB, the most for one file in S3. Split the log.")
        storage.write(target, storage.stream(sink.path))
    return sink.rows


def _holds_scores(target: str, keep: list[str], bundle: Bundle) -> bool:
    """Says whether `predict` wrote the file.

    CSV files and format 1 Parquet files carry no mark, so they are judged by their columns.
    """
    if target.lower().endswith(".csv"):
        header = re.match(OUR_HEADER, storage.read(target, size=1 << 20).to_pybytes())
        kept = re.findall('"([^"]*)",', header[1].decode(errors="replace")) if header else []
        like_a_log = bundle.layout.labels[0] in kept or {*bundle.encoder.inputs} <= {*kept}
        return bool(header) and (kept == keep or not like_a_log)
    with (
        storage.reporting("read", target),
        suppress(pa.ArrowInvalid),
        storage.open_file(target) as file,
    ):
        schema = pq.read_schema(file)
        return schema.metadata == OURS or schema.names == [*keep, PROBABILITY]
    return False


def _kept(cells: pl.Series, hints: Hints) -> pl.Series:
    """Returns a `--keep` column. Values that may differ in type by row, as in JSON, become text."""
    first, *others = mixed.by_type(cells).values() if mixed.is_mixed(cells.dtype) else [cells]
    return mixed.to_text(cells).alias(cells.name) if hints.records or others else first


def _waiting(keep: list[str], encoded: Encoded) -> Waiting:
    """All that is needed to score some rows and write them, without the rest of their chunk."""
    chunk, rows, table, bad = encoded
    kept = [_kept(rows.frame[name], chunk.hints) for name in keep]
    if chunk.problems:  # a malformed record has no cells to keep
        malformed = pl.Series(np.isin(rows.origins, list(chunk.problems)))
        kept = [
            cells.gather(pl.int_range(len(table), eager=True).set(malformed, None))
            for cells in kept
        ]
    return Waiting(table, (kept, bad))


def _scored(scorer: Scorer, waiting: Waiting) -> pa.Table:
    table, (kept, bad) = waiting
    with np.errstate(invalid="ignore"):
        predictions = scorer.predictions(table)
    for values in predictions.values():
        values[bad] = np.nan
    columns = [
        pl.Series(name, predictions[label], nan_to_null=True)
        for name, label in scorer.bundle.outputs.items()
    ]
    scored = pl.DataFrame([*kept, *columns])
    if KEPT in table.column_names:
        scored = scored.filter(pl.Series(table[KEPT]).scatter(bad, True))
    return scored.to_arrow()


def _score_here(
    hold: Callable[[Encoded], Waiting],
    score: Callable[[Waiting], pa.Table],
    sink: _Sink,
    chunks: Iterator[Encoded],
) -> list[pa.Table]:
    """Scores in this process: the calling thread reads and encodes while a thread pool scores."""
    with ThreadPoolExecutor(cores()) as pool:
        started = (pool.submit(score, hold(encoded)) for encoded in chunks)
        for scored in running_ahead(started, cores):
            sink.add(scored.result())
    return []


def _each_chunk(
    hold: Callable[[Encoded], Waiting],
    score: Callable[[Waiting], pa.Table] | None,
    chunks: Iterator[Encoded],
) -> list[Any]:
    """Without `score` the rows go back unscored, since they must wait for a replay."""
    return [score(waiting) if score else waiting for waiting in map(hold, chunks)]


@lru_cache(maxsize=1)
def _worker_scorer(folder: str, manifest: str) -> Scorer:
    return Scorer(folder, Bundle.model_validate_json(manifest), threads=1)


def _score_in_task(folder: str, manifest: str, waiting: Waiting) -> pa.Table:
    return _scored(_worker_scorer(folder, manifest), waiting)
