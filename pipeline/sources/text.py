"""Reads a piece of a text file as buffers of whole records, for the CSV and JSON Lines readers."""

import codecs
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources.chunks import BadLine, Piece
from clickrank.pipeline.sources.files import RawFile
from clickrank.pipeline.sources.formats import compression_of, open_decompressed, refuse_binary

BUFFER_BYTES = 4 << 20
HEAD_BYTES = 1 << 20
TAIL_BYTES = 64 << 10
MAX_LINE_BYTES = 8 << 20
NOT_UTF8 = "the text is not UTF-8; set data.encoding, to cp1252 or utf-16 for example"
TOO_LONG = f"the record is longer than {MAX_LINE_BYTES >> 20} MiB, or a quote is never closed"

Ends = Callable[[bytes], tuple[int, int]]
"""A function that gives the offsets just past a buffer's first and last whole record. It gives
zeros if the buffer has no whole record.
"""


class Text:
    """An open text file, decompressed and converted to UTF-8.

    The file's first bytes are read at once and kept in `head`, because the header, the line ending
    and the JSON fields are found from them, and a compressed stream cannot be rewound. `start` is
    the offset just past a byte-order mark. Each format says for itself where a record ends, so this
    one class serves both CSV and JSON Lines.
    """

    def __init__(self, stream: pa.NativeFile, seekable: bool) -> None:
        self._stream, self._seekable = stream, seekable
        self.head: bytes = stream.read(HEAD_BYTES)
        self.start = len(codecs.BOM_UTF8) if self.head.startswith(codecs.BOM_UTF8) else 0
        self.newline = b"\r" if b"\n" not in self.head and b"\r" in self.head else b"\n"

    @property
    def is_whole(self) -> bool:
        """Whether `head` holds all of the file."""
        return len(self.head) < HEAD_BYTES

    @property
    def first_line(self) -> bytes:
        return self.head[self.start :].lstrip().partition(self.newline)[0]

    def line_ends(self, buffer: bytes) -> tuple[int, int]:
        """The `Ends` function for text in which every line is one record."""
        return buffer.find(self.newline) + 1, buffer.rfind(self.newline) + 1

    def buffers(
        self, piece: Piece, body: int, ends: Ends
    ) -> Iterator[tuple[bytes, tuple[int, int]]]:
        """Yields the piece as buffers of whole records, each with the range of bytes read so far.

        `body` is the byte at which the file's records begin, after any header. A piece with no
        records yields one empty buffer, so that the caller still learns its range.
        """
        end = piece.end if self._seekable else 1 << 62
        if piece.start <= body:
            first, pending = body, self.head[body:]
        else:
            first, pending = self._seek(piece)
        at, exhausted = first, False
        while at < end and (pending or not exhausted):
            left = end - at
            if not exhausted:
                size = max(min(BUFFER_BYTES, left - len(pending)), TAIL_BYTES)
                more = self._stream.read(size)
                pending, exhausted = pending + more, not more
            if exhausted and not pending.endswith(self.newline):
                pending += self.newline if pending else b""
            whole = ends(pending[:left])[1] or ends(pending)[0]
            if (pending.find(self.newline) if whole else len(pending)) > MAX_LINE_BYTES:
                raise BadLine(1, TOO_LONG)
            if whole:
                at += whole
                yield pending[:whole], (first, at)
                pending = pending[whole:]
            elif exhausted and pending.strip():
                raise BadLine(1, "a quote is never closed; set data.quoted=false if it is text")
            elif exhausted:
                break
        if at == first:
            yield b"", (first, first)

    def _seek(self, piece: Piece) -> tuple[int, bytes]:
        """Returns the offset of the piece's first record, and any bytes already read from there."""
        at = piece.start if piece.exact else piece.start - 1
        self._stream.seek(min(at, piece.file.size))
        while not piece.exact and at < piece.end and (more := self._stream.read(TAIL_BYTES)):
            if found := more.find(self.newline) + 1:
                return at + found, more[found:]
            at += len(more)
        return at, b""


@contextmanager
def open_text(file: RawFile, written: FileFormat) -> Iterator[Text]:
    compression = compression_of(file)
    with open_decompressed(file, compression) as stream:
        try:
            stream = pa.transcoding_input_stream(stream, written.encoding, "utf-8")
            text = Text(stream, seekable=not compression and written.encoding == "utf-8")
            refuse_binary(text.head, file.uri)
            yield text
        except UnicodeError as error:
            raise UserError(f"{file.uri} is not {written.encoding} text: {error}.") from None
