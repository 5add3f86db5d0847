"""Reads and encodes raw files piece by piece in tasks, and puts the results back in order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from clickrank.pipeline import progress
from clickrank.pipeline.cluster import Cluster
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.encoding.expansion import Expanded
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import Chunk, Piece, RawFile, Wanted, read_piece
from clickrank.pipeline.sources.chunks import PIECE_BYTES, BadLine, cut
from clickrank.pipeline.sources.packs import BYTES_OF_OPENING, read_pack, text_bytes

REJECT_TEXT_CHARS = 1000
SMALL_FILES_A_TASK = 64
HELD_PACK_BYTES = 192 << 20
FILE_WORK = 512 << 10  # opening a file and writing its part takes as long as this much text


class RejectedRow(NamedTuple):
    line: int
    reason: str
    text: str


class Encoded(NamedTuple):
    """Some rows of a chunk, exploded and joined, the same rows encoded, and those that are bad."""

    chunk: Chunk
    rows: Expanded
    table: pa.Table
    bad: list[int]
    """Indexes into `table`. If one of a request's candidates is bad, all of them are."""


ChunkConsumer = Callable[[Iterator[Encoded]], Any]


@dataclass
class Outcome:
    """What reading a piece, or a whole file, produced: the consumer's result and any problems.

    A task does not know how many lines come before its piece, so it counts lines from the piece's
    start. They become the file's line numbers when the pieces' outcomes are joined in order.
    """

    result: Any = None
    span: tuple[int, int] | None = None
    lines: int = 0
    unit: str = "line"
    bad_rows: list[RejectedRow] = field(default_factory=list)
    fatal: RejectedRow | None = None
    absent: set[str] | None = None
    member: int = 0
    """The file's place in its pack. Only the first has a result, which is that of them all."""


@dataclass
class Scan:
    """One pass over raw files, which hands each piece's encoded chunks to `consumer` in a task.

    Preprocessing and `predict` differ in what they do with encoded rows, but both need the same
    cutting of files into pieces, the same limit on bad rows and true line numbers in messages. This
    class does that shared work. `option` names the setting behind `max_bad_rows`, for messages.
    """

    encoder: Encoder
    wanted: Wanted
    consumer: ChunkConsumer
    max_bad_rows: int
    option: str = "data.max_bad_rows"
    piece_bytes: int = PIECE_BYTES
    also: Sequence[str] = ()
    """Joined columns that the consumer reads, beside those that the encoder does."""
    extend: Callable[[Encoded, dict[int, str]], pa.Table] | None = None
    """Adds columns to encoded rows. It may enter further problems, by logged row."""

    def run(
        self, packs: Sequence[list[RawFile]], cluster: Cluster, title: str
    ) -> Iterator[tuple[RawFile, Any, Outcome | None]]:
        """Yields each piece's file and result in order. A file's last piece also has its outcome.

        It raises at the first bad row beyond `max_bad_rows`.
        """
        units = [unit for pack in packs for unit in self._units(pack)]
        pieces = [piece for unit in units for piece in unit]
        task_results = cluster.map(_run_all, ((self, group) for group in _grouped(units)))
        outcomes = (outcome for results in task_results for outcome in results)
        whole, bad_before = Outcome(), 0
        with progress.bar(title, len(pieces)) as update:
            for done, (piece, outcome) in enumerate(zip(pieces, outcomes, strict=True), 1):
                if whole.span and (outcome.span is None or outcome.span[0] != whole.span[1]):
                    # The line break that this piece began at may have been inside a quoted cell.
                    again = piece._replace(start=whole.span[1], exact=True)
                    outcome = cluster.get(cluster.submit(_run_all, self, [[again]]))[0]
                _append(whole, outcome)
                self._check(piece.file, whole, self.max_bad_rows - bad_before)
                update(done)
                last = piece.end == piece.file.size
                yield piece.file, outcome.result, whole if last else None
                if last:
                    whole, bad_before = Outcome(), bad_before + len(whole.bad_rows)

    def _units(self, pack: list[RawFile]) -> list[list[Piece]]:
        """The pieces of a lone file one by one, or those of several files all together."""
        if len(pack) > 1:
            return [[Piece(member, 0, member.size) for member in pack]]
        return [[piece] for piece in cut(pack[0], self.encoder.written, self.piece_bytes)]

    def _check(self, file: RawFile, whole: Outcome, allowed: int) -> None:
        if len(whole.bad_rows) > allowed:
            bad, limit = whole.bad_rows[allowed], f"{self.option}={self.max_bad_rows}"
            hint = f"That is one bad row more than {limit}." if self.max_bad_rows else ""
            hint = hint or f"To set bad rows aside, raise {self.option}."
            raise UserError(f"{file.uri}, {whole.unit} {bad.line}: {bad.reason}. {hint}")
        if whole.fatal:
            raise UserError(f"{file.uri}, {whole.unit} {whole.fatal.line}: {whole.fatal.reason}.")


def work_in(packs: Sequence[list[RawFile]]) -> int:
    """Estimates the work that tasks could share, in bytes of plain text.

    A single compressed file counts as no work, because only one task can read it.
    """
    if len(packs) == 1 and packs[0][0].compression:
        return 0
    return sum(FILE_WORK + sum(text_bytes(f) + BYTES_OF_OPENING for f in pack) for pack in packs)


def _grouped(units: list[list[Piece]]) -> Iterator[list[list[Piece]]]:
    group, size = [], 0
    for unit in units:
        group.append(unit)
        size += sum(piece.end - piece.start for piece in unit)
        if sum(map(len, group)) >= SMALL_FILES_A_TASK or size > 16 << 20:
            yield group
            group, size = [], 0
    if group:
        yield group


def _append(whole: Outcome, piece: Outcome) -> None:
    whole.bad_rows += [bad._replace(line=bad.line + whole.lines) for bad in piece.bad_rows]
    whole.fatal = piece.fatal and piece.fatal._replace(line=piece.fatal.line + whole.lines)
    whole.span, whole.lines, whole.unit = piece.span, whole.lines + piece.lines, piece.unit
    whole.absent, whole.member = absent_from_all([whole.absent, piece.absent]), piece.member


def absent_from_all(found: Iterable[Iterable[str] | None]) -> set[str] | None:
    """Returns the fields that are absent from every source. None stands for one with no records."""
    sets = [set(absent) for absent in found if absent is not None]
    return set.intersection(*sets) if sets else None


def _run_all(scan: Scan, units: list[list[Piece]]) -> list[Outcome]:
    return [outcome for unit in units for outcome in _run(scan, unit)]


def _run(scan: Scan, pieces: list[Piece]) -> list[Outcome]:
    """A pack with any fault is halved until the file to blame is read by itself."""
    if len(pieces) == 1:
        outcome = Outcome()
        outcome.result = scan.consumer(_encoded(scan, pieces[0], outcome))
        return [outcome]
    if not (encoded := _encoded_pack(scan, [piece.file for piece in pieces])):
        half = len(pieces) // 2
        return _run(scan, pieces[:half]) + _run(scan, pieces[half:])
    result, absent = scan.consumer(iter(encoded)), encoded[0].chunk.absent
    others = (Outcome(absent=absent, member=member) for member in range(1, len(pieces)))
    return [Outcome(result, absent=absent), *others]


def _encoded_pack(scan: Scan, files: list[RawFile]) -> list[Encoded]:
    """Gives nothing unless all the rows are good, and fit in memory once exploded and joined."""
    with suppress(UserError, BadLine):
        chunk = read_pack(files, scan.encoder.written, scan.wanted)
        if chunk and not scan.encoder.lacking(chunk.unfound):
            outcome, held, size = Outcome(), [], 0.0
            for encoded in _encoded_chunk(scan, chunk, outcome):
                size += encoded.rows.frame.estimated_size() + encoded.table.nbytes
                if outcome.bad_rows or size > HELD_PACK_BYTES:
                    return []
                held.append(encoded)
            return held
    return []


def _encoded(scan: Scan, piece: Piece, outcome: Outcome) -> Iterator[Encoded]:
    try:
        for chunk in read_piece(piece, scan.encoder.written, scan.wanted):
            outcome.span, outcome.unit = chunk.span, chunk.unit
            if len(chunk.frame):
                lacking = scan.encoder.lacking(chunk.unfound)
                if lacking and not chunk.hints.records:
                    raise UserError(f"{piece.file.uri} has no column {min(lacking)!r}.")
                outcome.absent = absent_from_all([outcome.absent, chunk.absent | lacking])
                for encoded in _encoded_chunk(scan, chunk, outcome):
                    if len(outcome.bad_rows) > scan.max_bad_rows:
                        return
                    yield encoded
            outcome.lines += chunk.lines
    except BadLine as error:
        outcome.fatal = RejectedRow(outcome.lines + error.line, error.reason, "")


def _encoded_chunk(scan: Scan, chunk: Chunk, outcome: Outcome) -> Iterator[Encoded]:
    """Bad rows are counted and named as the log has them, so a bad request counts once."""
    context = scan.encoder.context(chunk.hints)
    context.problems |= chunk.problems
    listless = scan.encoder.expansion.lists <= chunk.unfound and not chunk.hints.records
    for rows, table in scan.encoder.encode_logged(chunk.frame, context, scan.also, listless):
        if scan.extend:
            table = scan.extend(Encoded(chunk, rows, table, []), context.problems)
        bad = rows.from_any(context.problems)
        for row in np.unique(rows.origins[bad])[: scan.max_bad_rows + 1].tolist():
            line, text = chunk.source(row)
            outcome.bad_rows.append(
                RejectedRow(outcome.lines + line, context.problems[row], text[:REJECT_TEXT_CHARS])
            )
        yield Encoded(chunk, rows, table, bad)
