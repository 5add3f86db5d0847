"""Reads the side tables of `data.join`, checks their keys, and stores them for joining."""

from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np
import polars as pl
import xxhash

from clickrank.pipeline import large_files, progress, storage
from clickrank.pipeline.config import Config
from clickrank.pipeline.config.data import FileFormat, Join
from clickrank.pipeline.encoding import ids, joins, times, vectors
from clickrank.pipeline.encoding.context import ParseContext
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.joins import SIDE_TABLES, SideTable
from clickrank.pipeline.errors import UserError, excerpt
from clickrank.pipeline.preprocessing.manifest import PreparedFile, prepared_folder
from clickrank.pipeline.sources import Chunk, RawFile, Wanted, find_files, mixed, read_piece
from clickrank.pipeline.sources.chunks import BadLine, cut

WHOLE = 1 << 62
SERIAL_DATES = (20_000 * 10**6, 80_000 * 10**6)


def with_side_tables(encoder: Encoder, config: Config, log: RawFile | None) -> Encoder:
    """Returns the encoder with the tables as they are now. `log` is a file of the log itself.

    A table gives only the columns that something reads, which may be the key of a later table.
    """
    data, folder = config.data, prepared_folder(config)
    if not data.join:
        return encoder
    wanted = list(dict.fromkeys([*encoder.underived, *(n for j in data.join for n in j.key)]))
    owners = dict.fromkeys(found_in(log, data.file_format, wanted) if log else (), "the log")
    owners |= dict.fromkeys(data.explode, "data.explode")
    tables = []
    for place, join in enumerate(data.join):
        key = f"data.join.{place}"
        own = {*join.key, *([data.time] if data.time == join.as_of else [])}
        names = {
            name.removeprefix(join.prefix): name
            for name in wanted
            if name.startswith(join.prefix) and name not in own
        }
        keys, since, cells = _read(join, key, names, encoder)
        for name in cells.columns:
            if owners.setdefault(name, key) != key:
                raise UserError(
                    f"{key}: both this table and {owners[name]} have the column {name!r}. "
                    "Give the table a prefix, to tell them apart."
                )
        if not cells.columns:
            progress.say(f"{key}: nothing reads a column of {join.table[0]}, so it is not joined")
            continue
        stored = joins.serialize(keys, since, cells)
        file = f"{SIDE_TABLES}/{xxhash.xxh3_128_hexdigest(stored)}.arrow"
        large_files.write(storage.join(folder, file), [stored])
        tables.append(
            SideTable(
                place=place,
                key=list(join.key),
                as_of=bool(join.as_of),
                serial_dates=bool(SERIAL_DATES[0] < since.min() and since.max() < SERIAL_DATES[1]),
                columns=cells.columns,
                file=file,
                rows=len(keys),
                size=stored.size,
            )
        )
    return encoder.with_expansion(tables=tables, folder=folder)


def found_in(log: RawFile, written: FileFormat, names: list[str]) -> list[str]:
    """Those of the names that the log's first rows have."""
    piece = cut(log, written, WHOLE)[0]._replace(limit=1000)
    chunks = read_piece(piece, written, Wanted(names, frozenset(names)))
    with suppress(BadLine), closing(chunks):  # Preprocessing will meet that fault, and name it.
        if chunk := next((chunk for chunk in chunks if len(chunk.frame)), None):
            return [name for name in names if name not in chunk.unfound]
    return []


def _chunks(join: Join, key: str, wanted: Wanted, written: FileFormat) -> Iterator[Chunk]:
    """Yields the table's chunks, and raises at the first problem that the caller adds to one."""
    for file in find_files(join.table, f"{key}.table"):
        lines = 0
        try:
            for chunk in read_piece(cut(file, written, WHOLE)[0], written, wanted):
                if len(chunk.frame):
                    yield chunk
                for row in sorted(chunk.problems):
                    place = f"{chunk.unit} {lines + chunk.source(row)[0]}"
                    raise UserError(f"{key}: {file.uri}, {place}: {chunk.problems[row]}.")
                lines += chunk.lines
        except BadLine as error:
            place = f"line {lines + error.line}"
            raise UserError(f"{key}: {file.uri}, {place}: {error.reason}.") from None


def _read(
    join: Join, key: str, names: dict[str, str], encoder: Encoder
) -> tuple[np.ndarray, np.ndarray, pl.DataFrame]:
    """Returns the table's keys, times and cells, sorted. `names` maps its columns to the log's."""
    written, matched = join.file_format(encoder.written), list(join.key.values())
    required = matched + ([join.as_of] if join.as_of else [])
    wanted = Wanted(list({**dict.fromkeys(required), **names}), frozenset(names) - set(required))
    sizes = {column.source: column.size for column in encoder.columns if column.size}
    frames, hashes, moments, unfound = [], [], [], set(names)
    for chunk in _chunks(join, key, wanted._replace(label=matched[0]), written):
        frame, context = chunk.frame, ParseContext(written, chunk.hints)
        keys = joins.key_hashes([frame[name] for name in matched], context)
        since = np.full(len(frame), times.MISSING)
        if join.as_of:
            since = times.parse(frame[join.as_of], context, calendar=False)
        # A vector is parsed once here, and not again for each row of the log that it is joined to.
        frame = frame.with_columns(
            vectors.as_cells(vectors.parse(frame[own], sizes[name], context), own)
            for own, name in names.items()
            if name in sizes and own not in chunk.unfound
        )
        chunk.problems = context.problems | chunk.problems
        unfound &= chunk.unfound
        keyed = keys != ids.MISSING
        frames.append(frame.filter(pl.Series(keyed)))
        hashes.append(keys[keyed])
        moments.append(since[keyed])
    if not sum(map(len, frames)):
        raise UserError(
            f"{key}: {join.table[0]} has no row with a value in {' and '.join(matched)}."
        )
    keys, since = np.concatenate(hashes), np.concatenate(moments)
    order = np.lexsort((since, keys))
    keys, since = keys[order], since[order]
    table = pl.DataFrame([mixed.concat([f[name] for f in frames]) for name in wanted.names])[order]
    twice = np.flatnonzero((keys[1:] == keys[:-1]) & (since[1:] == since[:-1]))
    if len(twice):
        row = table[required][int(twice[0])]
        shown = " and ".join(f"{c.name} {excerpt(mixed.to_text(c)[0])}" for c in row)
        remedy = "" if join.as_of else " If they are versions of one row, set as_of."
        raise UserError(f"{key}: {join.table[0]} has more than one row with {shown}.{remedy}")
    found = [table[own].alias(name) for own, name in names.items() if own not in unfound]
    return keys, since, pl.DataFrame(found)


def unmatched_shares(encoder: Encoder, files: list[PreparedFile]) -> dict[int, float]:
    """For each side table, by its place in `data.join`, the share of rows that it lacks."""
    rows = max(sum(file.rows for file in files), 1)
    return {
        table.place: sum(file.unmatched.get(table.place, 0) for file in files) / rows
        for table in encoder.expansion.tables
    }


def report_unmatched(config: Config, encoder: Encoder, files: list[PreparedFile], of: str) -> None:
    for place, share in unmatched_shares(encoder, files).items():
        name = storage.name_of(config.data.join[place].table[0])
        progress.say(f"Joined {name}: {share:.2%} of the rows of {of} are unmatched")


def check_matched(config: Config, encoder: Encoder, files: list[PreparedFile]) -> None:
    """Raises if a side table matches none of the rows, which points to a wrong key."""
    for place, share in unmatched_shares(encoder, files).items():
        if share == 1:
            join = config.data.join[place]
            other = f"each {join.as_of} is after the log" if join.as_of else "it is the wrong key"
            raise UserError(
                f"data.join.{place}: {join.table[0]} matches none of the training rows. Either "
                f"{' and '.join(join.key)} is not written alike in both, or {other}."
            )
