"""Files that have a schema and groups of rows: Parquet, ORC, Arrow, Avro, and a table's files."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pkgutil import resolve_name

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import mixed, nested
from clickrank.pipeline.sources.chunks import Chunk, Piece, Wanted, empty_frame
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import FORMATS, kind_of

BATCH_BYTES = 8 << 20
BATCH_ROWS = 32_768
PEEKED_ROWS = 1000
MOST_MAP_KEYS = 100
READ_ALIKE_BY_POLARS = {
    *(pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.large_string(), pa.date32()),
    *(pa.timestamp(unit, zone) for unit in ("ms", "us") for zone in (None, "UTC")),
}
UNREADABLE = (pa.ArrowException, pl.exceptions.PolarsError, pl.exceptions.PanicException)


class Columnar:
    """An open file whose columns have types, and whose rows lie in groups.

    A format subclasses this, takes the open stream in its constructor, sets the two attributes, and
    implements `batches`. Matching column names, nested fields, sampling and sharing the groups
    among tasks are all written once, on top of that.
    """

    schema: pa.Schema
    group_rows: list[int]
    """The size of each group of rows that can be read alone. Only relative sizes matter."""

    def batches(
        self, groups: list[int], columns: list[str], limit: int | None
    ) -> Iterator[pa.RecordBatch]:
        """The named columns of those groups. A `limit` hints that no more rows are wanted."""
        raise NotImplementedError

    def frames(
        self, groups: list[int], paths: nested.Paths, limit: int | None = None
    ) -> Iterator[pl.DataFrame]:
        tops, names = {path[0] for path in paths.values()}, self.schema.names
        columns = [name for name in names if name in tops] or names[:1]
        for batch in self.batches(groups, columns, limit) if groups else ():
            batch.validate(full=True)  # Polars would crash on text that is not UTF-8
            yield nested.select(batch, paths)

    def peek(self, paths: nested.Paths) -> pl.DataFrame:
        """The first rows, from which the keys of maps and the lists among columns are learnt."""
        first = next(self.frames(list(range(len(self.group_rows))), paths, PEEKED_ROWS), None)
        return nested.select(self.schema.empty_table(), paths) if first is None else first

    def starts(self, size: int) -> list[int]:
        """Where each group would begin in a file of that size, if all rows were equally long."""
        total = max(sum(self.group_rows), 1)
        before = [0, *accumulate(self.group_rows)][:-1]
        return [size * rows // total for rows in before]


class Parquet(Columnar):
    def __init__(self, stream: pa.NativeFile) -> None:
        # Spark's INT96 times would overflow nanoseconds after the year 2262.
        self._file = pq.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        )
        metadata, self.schema = self._file.metadata, self._file.schema_arrow
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        self.group_rows = [group.num_rows for group in groups]
        stored = max(sum(group.total_byte_size for group in groups), 1)
        self._batch_rows = int(np.clip(BATCH_BYTES * metadata.num_rows // stored, 64, BATCH_ROWS))

    def batches(
        self, groups: list[int], columns: list[str], limit: int | None
    ) -> Iterator[pa.RecordBatch]:
        rows = min(self._batch_rows, limit or BATCH_ROWS)
        return self._file.iter_batches(rows, groups, columns, use_threads=False)


class WholeGroups(Columnar):
    """The base for a format whose library reads a whole group at once. Implement `group`."""

    def group(self, index: int, columns: list[str]) -> pa.RecordBatch | pa.Table:
        raise NotImplementedError

    def batches(
        self, groups: list[int], columns: list[str], limit: int | None
    ) -> Iterator[pa.RecordBatch]:
        for index in groups:
            yield from pa.table(self.group(index, columns)).to_batches(BATCH_ROWS)


class Orc(WholeGroups):
    def __init__(self, stream: pa.NativeFile) -> None:
        from pyarrow import orc

        self._file = orc.ORCFile(stream)
        self.schema, self.group_rows = self._file.schema, [1] * self._file.nstripes

    def group(self, index: int, columns: list[str]) -> pa.RecordBatch:
        return self._file.read_stripe(index, columns)


class Arrow(WholeGroups):
    def __init__(self, stream: pa.NativeFile) -> None:
        self._file = pa.ipc.open_file(stream)
        self.schema, self.group_rows = self._file.schema, [1] * self._file.num_record_batches

    def group(self, index: int, columns: list[str]) -> pa.RecordBatch:
        return self._file.get_batch(index).select(columns)


class Avro(WholeGroups):
    def __init__(self, stream: pa.NativeFile) -> None:
        self._table = pl.read_avro(io.BytesIO(stream.read())).to_arrow()
        self.schema, self.group_rows = self._table.schema, [1]

    def group(self, index: int, columns: list[str]) -> pa.Table:
        return self._table.select(columns)


@contextmanager
def open_columnar(file: RawFile, written: FileFormat) -> Iterator[Columnar]:
    known = FORMATS[kind_of(file, written)]
    try:
        if file.in_table:
            with file.in_table.open(file.uri) as opened:
                yield opened
        else:
            with storage.open_file(file.uri) as stream:
                yield resolve_name(str(known.columnar))(stream)
    except UNREADABLE as error:
        raise UserError(
            f"{file.uri} is not a whole {known.title} file, or has a type that cannot be read: "
            f"{error}"
        ) from None


def column_names(file: RawFile, written: FileFormat) -> list[str]:
    """A map column gives a name for each key in its first rows or, if it has many, two lists."""
    names = []
    with open_columnar(file, written) as opened:
        for path, kind in nested.leaves(opened.schema).items():
            if pa.types.is_map(kind):
                listed = opened.peek({"keys": (*path, "key")})["keys"]
                keys = listed.explode().drop_nulls().unique(maintain_order=True).to_list()
                chosen = keys if len(keys) <= MOST_MAP_KEYS else nested.MAP_SIDES
                names += [".".join([*path, str(key)]) for key in chosen]
            else:
                names.append(".".join(path))
    return names


def list_columns(file: RawFile, written: FileFormat, names: list[str]) -> set[str]:
    with open_columnar(file, written) as opened:
        paths, _ = nested.resolve(opened.schema, Wanted(names, frozenset(names)), file.uri)
        return {column.name for column in opened.peek(paths) if "list" in mixed.by_type(column)}


def read(piece: Piece, written: FileFormat, wanted: Wanted) -> Iterator[Chunk]:
    span = (piece.start, piece.end)
    with open_columnar(piece.file, written) as opened:
        paths, map_keys = nested.resolve(opened.schema, wanted, piece.file.uri)
        yield Chunk(empty_frame(list(paths)), span, 0, lambda _: (0, ""), unit="row")
        # Each group goes to the piece that it starts in, so that none is read twice.
        starts = enumerate(opened.starts(piece.file.size))
        groups = [index for index, start in starts if piece.start <= start < piece.end]
        for frame in opened.frames(groups, paths, piece.limit):
            yield _chunk(frame, span, {n for n in map_keys if frame[n].null_count() == len(frame)})


def read_together(contents: Sequence[bytes], wanted: Wanted, first_uri: str) -> Chunk | None:
    """Reads small Parquet files of one schema in one call, if the wanted columns are plain.

    Polars opens a file in a third of Arrow's time, and for those types it gives the same values.
    """
    with suppress(*UNREADABLE):
        schema = pq.read_schema(pa.BufferReader(contents[0]))
        paths, _ = nested.resolve(schema, wanted, first_uri)
        footers = [pq.read_metadata(pa.BufferReader(content)) for content in contents]
        are_alike = all(footer.schema.equals(footers[0].schema) for footer in footers)
        if not are_alike or not all(_is_plain(schema, path) for path in paths.values()):
            return None
        rows = pl.scan_parquet(list(contents), parallel="none", hive_partitioning=False)
        columns = (pl.nth(schema.names.index(top)).alias(name) for name, (top,) in paths.items())
        chunk = _chunk(rows.select(columns).collect().rechunk(), (0, 0), set())
        chunk.file_rows = [footer.num_rows for footer in footers]
        as_arrow_reads = nested.select(schema.empty_table(), paths).schema
        if chunk.frame.schema == as_arrow_reads and len(chunk.frame) == sum(chunk.file_rows):
            return chunk
    return None


def _is_plain(schema: pa.Schema, path: nested.Path) -> bool:
    return len(path) == 1 and nested.item_type(schema.field(path[0]).type) in READ_ALIKE_BY_POLARS


def _chunk(frame: pl.DataFrame, span: tuple[int, int], absent: set[str]) -> Chunk:
    def source(row: int) -> tuple[int, str]:
        return row + 1, str(frame.row(row, named=True))

    return Chunk(frame, span, len(frame), source, absent=absent, unit="row")
