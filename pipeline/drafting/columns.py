"""Finds out what columns a log has, and which is the label."""

import csv
import re
from collections import Counter

from clickrank.pipeline import storage
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.numbers import TRUTH
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.sources import RawFile, Wanted, columnar, json_fields, json_lines
from clickrank.pipeline.sources.chunks import match_column, match_columns
from clickrank.pipeline.sources.formats import TEXT_KINDS, kind_of
from clickrank.pipeline.sources.header import (
    find_header,
    one_byte,
    refuse_unless_delimited,
    separators,
)
from clickrank.pipeline.sources.text import Text, open_text

SNIFFED_LINES = 200
BINARY = {"0", "1", "-1", "0.0", "1.0", "-1.0", *TRUTH}


def discover(file: RawFile, written: FileFormat, label: str) -> tuple[FileFormat, list[str], str]:
    """Returns the file's format, its column names, and the label's name among them.

    A delimited file with no header gets the names `c1`, `c2` and so on, which the returned format
    records.
    """
    with storage.reporting("read", file.uri):
        if (kind := kind_of(file, written)) not in TEXT_KINDS:
            names = columnar.column_names(file, written)
        else:
            with open_text(file, written) as text:
                if kind == "jsonl":
                    names = list(json_fields.paths_of(json_lines.first_records(text)))
                else:
                    written, names, label = _delimited(text, written, label, file.uri)
    if not names:
        raise UserError(f"{file.uri}, line 1: not one JSON object a line.")
    names += [key for key in file.partitions if key not in names]
    return written, names, match_columns(Wanted([label]), names, file.uri)[label]


def _delimited(
    text: Text, written: FileFormat, label: str, uri: str
) -> tuple[FileFormat, list[str], str]:
    header = find_header(text, written, [label], uri)
    named = not label.isdigit() and match_column(label, header.names, uri) is not None
    if not written.columns and not written.separator and not named:
        refuse_unless_delimited(text, uri)
    if not written.columns and not named and (rows := _data_rows(text, written)):
        position = _label_position(rows, label, uri)
        label = "label" if label.isdigit() else label
        columns = [f"c{index + 1}" for index in range(len(rows[0]))]
        columns = [f"{name}_" if name == label else name for name in columns]
        columns[position] = label
        written = written.model_copy(update={"columns": columns})
        header = find_header(text, written, [label], uri)
    return written, [name.strip() for name in header.names], label


def _data_rows(text: Text, written: FileFormat) -> list[list[str]] | None:
    """Returns the first rows if the file has no header, and otherwise None.

    The first line is taken for data if some column holds a binary label in every row, including
    that one. A header would have the column's name there.
    """
    lines = text.head[text.start :].split(text.newline, SNIFFED_LINES)[:SNIFFED_LINES]
    whole_lines = lines[: -1 if len(text.head) >> 20 else None]
    sniffed = "\n".join(
        line.decode(errors="replace").strip("\r") for line in whole_lines if line.strip()
    )
    candidates = separators(written)
    for separator in candidates:
        sniffed = sniffed.replace(separator, one_byte(separator))
    delimiters = "".join(map(one_byte, candidates))
    try:
        delimiter = (
            delimiters if written.separator else csv.Sniffer().sniff(sniffed, delimiters).delimiter
        )
        rows = list(csv.reader(sniffed.split("\n"), delimiter=delimiter))
    except csv.Error:
        return None
    width = Counter(map(len, rows)).most_common(1)[0][0]
    whole = [row for row in rows if len(row) == width]
    # pandas writes 0, 1, 2 and so on as the header of unnamed columns.
    numbered = rows[0] == list(map(str, range(width)))
    return whole if len(rows[0]) == width and not numbered and _binary_columns(whole) else None


def _binary_columns(rows: list[list[str]]) -> list[int]:
    columns = ({cell.strip().lower() for cell in column} for column in zip(*rows, strict=True))
    return [index for index, values in enumerate(columns) if values <= BINARY]


def _label_position(rows: list[list[str]], label: str, uri: str) -> int:
    """Finds the label's column in a file with no header, from the number in `label` if any."""
    binary = _binary_columns(rows)
    if number := re.search(r"\d+$", label):
        # The number may count from 1 or from 0. Both are tried, since the label must be binary.
        wanted = [int(number[0]) - 1, int(number[0])]
    else:
        wanted = binary if len(binary) == 1 else [0]
    for position in wanted:
        if position in binary:
            return position
    choices = ", ".join(str(position + 1) for position in binary)
    raise UserError(f"{uri} has no header. Give --label the number of a binary column: {choices}.")
