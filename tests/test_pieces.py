"""Cutting a file across tasks loses, repeats and misreads nothing."""

import csv
import gzip
import io
import json
import re
from unittest.mock import patch

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickrank.pipeline import cluster as cluster_module
from clickrank.pipeline.cluster import WORTH_THREADS_BYTES, Cluster
from clickrank.pipeline.config.data import FileFormat
from clickrank.pipeline.encoding.columns import Column
from clickrank.pipeline.encoding.encoder import Encoder
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import preprocess
from clickrank.pipeline.preprocessing import counts
from clickrank.pipeline.preprocessing.scan import Scan
from clickrank.pipeline.sources import find_files, records, text
from tests.support.data import job_of
from tests.support.logs import small

ENCODER = Encoder(
    written=FileFormat(),
    columns=[Column(kind="label", source="y"), Column(kind="text", source="x")],
)
CELLS = st.lists(
    st.text('a1,"\n\ré', max_size=9) | st.just("\n1,b\n0,c\n"), min_size=1, max_size=25
)


def cells_of(chunks):
    return [
        cell
        for chunk, _, _, bad in chunks
        for row, cell in enumerate(chunk.frame["x"])
        if row not in bad
    ]


def scan(path, piece_bytes, tolerance=0, **written):
    """The cells, and the lines of the bad rows. Tiny buffers put their edges everywhere too."""
    encoder = ENCODER.model_copy(update={"written": FileFormat(**written)})
    job = Scan(encoder, encoder.wanted, cells_of, tolerance, piece_bytes=piece_bytes)
    with (
        patch.multiple(text, BUFFER_BYTES=23, TAIL_BYTES=5, HEAD_BYTES=32),
        Cluster() as cluster,
    ):
        cluster.expect(WORTH_THREADS_BYTES * (piece_bytes % 2))
        results = list(job.run([find_files([str(path)], "log")], cluster, ""))
    return [cell for _, cells, _ in results for cell in cells], [
        b.line for b in results[-1][2].bad_rows
    ]


@settings(max_examples=150)
@given(
    CELLS,
    st.integers(3, 200),
    st.sampled_from(["\n", "\r\n", "\r\n\r\n"]),
    st.booleans(),
    st.data(),
)
def test_csv_with_quoted_line_breaks(tmp_path, cells, piece_bytes, newline, ends_open, data):
    bad = data.draw(st.sets(st.integers(0, len(cells) - 1), max_size=2))
    content, lines = "y,x" + newline, []
    for index, cell in enumerate(cells):
        lines += [content.count("\n") + 1] * (index in bad)
        quoted = '"' + cell.replace('"', '""') + '"' if set(cell) & set('",\r\n') else cell
        content += f"{7 if index in bad else 1},{quoted}{newline}"
    (tmp_path / "a.csv").write_bytes(content.removesuffix(newline * ends_open).encode())
    good = [cell for index, cell in enumerate(cells) if index not in bad]
    assert scan(tmp_path / "a.csv", piece_bytes, 2) == (good, lines)


@given(CELLS, st.integers(3, 400))
def test_json_lines_and_parquet(tmp_path, cells, piece_bytes):
    rows = [{"y": 1, "x": cell} for cell in cells]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=3)
    assert scan(tmp_path / "a.jsonl", piece_bytes)[0] == cells
    assert scan(tmp_path / "a.parquet", 10 * piece_bytes)[0] == cells


@settings(max_examples=400)
@given(st.text('a,"\n ', max_size=40))
def test_the_record_scanner_agrees_with_the_csv_module(content):
    content += '\n"\n'  # whether this opens a quote or closes one, all before it is whole
    expected = [len(row) for row in csv.reader(io.StringIO(content)) if row]
    found = records.scan(content.encode(), ",", True)[:, 2].tolist()
    assert len(expected) - len(found) in (0, 1)
    assert all(
        ours in (theirs, records.RUNAWAY) for ours, theirs in zip(found, expected, strict=False)
    )


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([b"1", b"a", b",", b'"', b"\n", b"\r", b" ", b"\xff", b"\0", b"\n1,"])
    ),
    st.integers(3, 60),
)
def test_any_bytes_give_the_same_rows_or_refusal_however_they_are_cut(
    tmp_path, tokens, piece_bytes
):
    (tmp_path / "a.csv").write_bytes(b"y,x\n" + b"1,good\n" * 9 + b"".join(tokens))

    def outcome(size):
        try:
            return scan(tmp_path / "a.csv", size, 1000)
        except UserError as error:
            return str(error)

    assert outcome(piece_bytes) == outcome(10**6)


def test_the_first_bad_line_is_named_whichever_piece_holds_it(tmp_path):
    (tmp_path / "a.csv").write_text("y,x\n" + "1,a\n" * 500 + "1\n" + "1,a\n" * 100 + "2,a\n")
    with pytest.raises(UserError, match="line 502: expected 2 cells"):
        scan(tmp_path / "a.csv", 300)


def test_a_long_file_names_its_line_that_is_not_utf8(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"y,x\n" + b"1,abc\n" * 9000 + b"1,\xe9\n" + b"0,d\n" * 9000)
    job = Scan(ENCODER, ENCODER.wanted, cells_of, 0)
    with pytest.raises(UserError, match=r"line 9002: .*not UTF-8"), Cluster() as cluster:
        list(job.run([find_files([str(tmp_path / "a.csv")], "log")], cluster, ""))


@settings(max_examples=100)
@given(CELLS, st.integers(3, 200), st.sampled_from([",", "::"]))
def test_sparks_escapes_and_long_separators_however_they_are_cut(
    tmp_path, cells, piece_bytes, separator
):
    cells = [f"a{cell}".replace(",", separator) for cell in cells]
    quoted = (cell.replace('"', '\\"') for cell in cells)
    content = "".join(f'1{separator}"{cell}"\n' for cell in quoted)
    (tmp_path / "a.csv").write_bytes(f"y{separator}x\n{content}".encode())
    assert scan(tmp_path / "a.csv", piece_bytes, escape="backslash") == (cells, [])
    # A line that ends in an escaped quote is also a whole standard record, so that needs the key.
    if not any(re.search(r'"[^"]*[\r\n]', cell) for cell in cells):
        assert scan(tmp_path / "a.csv", piece_bytes) == (cells, [])


def test_a_compressed_file_with_no_ending_is_not_cut(tmp_path):
    cells = [f"{row:x}" for row in range(500)]
    (tmp_path / "a").write_bytes(gzip.compress("\n1,".join(["y,x", *cells]).encode()))
    assert scan(tmp_path / "a", 100) == (cells, [])


def test_counting_moves_to_ray_if_its_first_task_shows_that_the_counts_are_large(log, tmp_path):
    expected = job_of(small(log, tmp_path / "here")).fitted
    with (
        patch.object(cluster_module, "MOST_HELD_BYTES", 1),
        patch.object(counts, "MOST_HELD_BYTES", 1),
        Cluster() as cluster,
    ):
        found = preprocess(small(log, tmp_path / "on-ray"), cluster).fitted
        assert cluster.on_ray
    assert found.checksum == expected.checksum
