"""Small files share prepared parts, and must give what they would give one by one."""

import gzip
import io
import json
import shutil
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import clickrank
from clickrank.jobs import predict
from clickrank.jobs.train import train
from clickrank.pipeline import storage
from clickrank.pipeline.errors import UserError
from clickrank.pipeline.job import for_evaluation
from clickrank.pipeline.preprocessing import scan
from clickrank.pipeline.preprocessing.manifest import REJECTS, parts_of, prepared_folder
from clickrank.pipeline.sources import RawFile, packs
from tests.support.data import job_of, manifest_of, prepared
from tests.support.logs import configured, make_log, small

HEADER = b"clicked,user,price"
BODIES = [
    b"1,a,1.5\n0,b,2\n",
    b"0,c,\n1,d,7",
    b"1,e,1\r\n0,f,2\r\n\r\n",
    b'1,"g,\nh",3\n0,"i""",4\n',
    b"",
    b"1,j,1\n\n0,k,2\n",
    b"1,l,1\n" + HEADER + b"\n0,m,2\n",
    b"-1,n,1\n1,o,1\n",
    b"1,p,cheap\n0,q,1\n",
    b"1,r\n0,s,1\n",
    b"1,t,1\r0,u,2\n\n1,v,1\n",
    b'1,w"x,"open\n',
    b'1",y,1\n',
    b"0,\xff,1\n",
]
STARTS = [HEADER + b"\n", b"\xef\xbb\xbf" + HEADER + b"\n", b"Report\n" + HEADER + b"\r\n"]
FILES = st.tuples(
    st.sampled_from([STARTS[0]] * 9 + STARTS), st.sampled_from(BODIES[:4] * 6 + BODIES)
).map(b"".join)


def one_by_one():
    return patch.object(packs, "FEWEST_FILES", 10**9)


def all_that_is_prepared(config):
    try:
        rows, files = prepared(config).fill_nan(None).rows(), manifest_of(config).files
    except UserError as error:
        return str(error)
    rejects = Path(prepared_folder(config), REJECTS)
    counts = [(f.uri, f.rows, f.clicks, f.excluded, f.rejected, f.fingerprint) for f in files]
    return rows, counts, rejects.exists() and rejects.read_text()


@settings(max_examples=40)
@given(st.lists(FILES, min_size=8, max_size=10), st.sampled_from([0, 100]))
def test_a_pack_gives_the_rows_counts_and_faults_of_its_files(tmp_path_factory, files, allowed):
    folder = tmp_path_factory.mktemp("packs")
    (logs := folder / "logs").mkdir()
    for number, content in enumerate(files):
        (logs / f"{number}.csv").write_bytes(content)
    data = {"train": str(logs), "label": "clicked", "where": "user <> 'b'", "max_bad_rows": allowed}
    given = {"data": data, "features": {"sparse": ["user"], "dense": ["price"]}}
    packed = all_that_is_prepared(configured(given, folder / "packed"))
    with one_by_one():
        assert packed == all_that_is_prepared(configured(given, folder / "apart"))


WRITERS = {
    "csv": lambda rows, path: rows.write_csv(path),
    "csv.gz": lambda rows, path: path.write_bytes(gzip.compress(rows.write_csv().encode())),
    "jsonl": lambda rows, path: rows.write_ndjson(path),
    "parquet": lambda rows, path: rows.write_parquet(path),
}


def write_files(folder, ending="csv", count=20, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(make_log(40 * count, seed).iter_slices(40)):
        WRITERS[ending](rows, folder / f"{number}.{ending}")
    return folder


@pytest.mark.parametrize("ending", WRITERS)
def test_small_files_of_any_format_share_a_part(tmp_path, ending):
    logs = write_files(tmp_path / "logs/country=de", ending).parent
    config = small(logs, tmp_path / "packed")
    assert len(parts_of(manifest_of(config).files)) == 1
    with one_by_one():
        apart = all_that_is_prepared(small(logs, tmp_path / "apart"))
    assert all_that_is_prepared(config) == apart


JSON_FILES = [
    b'{"clicked":1,"user":"a","price":1.5}\n{"clicked":0,"user":"b","price":2}\n',
    b'{"clicked":0,"user":7}\r\n{"price":"3","clicked":1,"user":"c"}',
    b'\xef\xbb\xbf{"clicked":1,"user":"d","price":null,"day":"x"}\n\n',
    b"",
    b'{"clicked":1,"User":"e","price":1}\n',
    b'{"clicked":1,"user":"f","price":1}\n\n{"clicked":0,"user":"g","price":NaN}\n',
    b'{"clicked":1,"user":"h","price":"cheap"}\n',
    b'{"clicked":1,"user":"i",\n',
    b'"price":1}\n',
    b'{"clicked":1,"user":"j","price":1}\n{"clicked":1,"user":"k"}{"clicked":0,"user":"l"}\n',
]
ROWS = pl.DataFrame({"clicked": [1, 0], "user": ["a", None], "price": [1.5, None]})
FRAMES = [
    *(ROWS, ROWS.reverse(), ROWS[:1], ROWS[:0]),
    ROWS.select("price", "clicked", "user"),
    ROWS.rename({"user": "User"}),
    ROWS.with_columns(user=pl.lit(7)),
    ROWS.with_columns(pl.col("user").cast(pl.Categorical), day=pl.lit("x")),
    ROWS.with_columns(price=pl.lit("cheap")),
    ROWS.drop("price"),
]


def as_parquet(rows):
    rows.write_parquet(content := io.BytesIO())
    return content.getvalue()


@pytest.mark.parametrize("ending", ["jsonl", "parquet"])
@settings(max_examples=20)
@given(st.data())
def test_typed_files_that_differ_give_in_a_pack_what_they_give_apart(
    tmp_path_factory, ending, data
):
    kinds = JSON_FILES if ending == "jsonl" else [*map(as_parquet, FRAMES), b"PAR1 cut short"]
    files = data.draw(st.lists(st.sampled_from(kinds[:4] * 8 + kinds), min_size=8, max_size=9))
    folder = tmp_path_factory.mktemp("packs")
    (logs := folder / "logs/day=1").mkdir(parents=True)
    for number, content in enumerate(files):
        (logs / f"{number}.{ending}").write_bytes(content)
    log = {"train": str(logs.parent), "label": "clicked", "max_bad_rows": 100}
    given = {"data": log, "features": {"sparse": ["user", "day"], "dense": ["price"]}}
    packed = all_that_is_prepared(configured(given, folder / "packed"))
    with one_by_one():
        assert packed == all_that_is_prepared(configured(given, folder / "apart"))


def packed_and_apart(folder, files, ending):
    (logs := folder / "logs").mkdir()
    for number, content in enumerate(files):
        (logs / f"{number}.{ending}").write_bytes(content)
    given = {"data": {"train": str(logs), "label": "clicked"}, "features": {"sparse": ["user"]}}
    packed = all_that_is_prepared(configured(given, folder / "packed"))
    with one_by_one():
        return packed, all_that_is_prepared(configured(given, folder / "apart"))


def test_a_blank_line_does_not_hide_a_line_of_two_records(tmp_path):
    files = [JSON_FILES[-1], JSON_FILES[0].replace(b"\n", b"\n\n", 1), *JSON_FILES[:1] * 6]
    packed, apart = packed_and_apart(tmp_path, files, "jsonl")
    assert packed == apart and "line 2" in packed


@pytest.mark.parametrize(
    "users",
    [
        *(pa.array([86_400_000, None], kind) for kind in (pa.date64(), pa.duration("ms"))),
        *(pa.array([7, None], pa.timestamp("us", zone)) for zone in (None, "UTC", "Asia/Tokyo")),
        *(pa.array([7, None], kind) for kind in (pa.date32(), pa.uint64(), pa.float32())),
        pa.array(["a", None]).dictionary_encode(),
        pa.array([["a"], None], pa.list_(pa.string(), 1)),
        pa.array([b"\xff", None]).view(pa.string()),
    ],
    ids=lambda users: str(users.type),
)
def test_each_arrow_type_is_read_in_a_pack_as_it_is_alone(tmp_path, users):
    pq.write_table(pa.table({"clicked": [0, 1], "user": users}), content := io.BytesIO())
    packed, apart = packed_and_apart(tmp_path, [content.getvalue()] * 8, "parquet")
    assert packed == apart


def test_predict_scores_a_pack_as_it_would_its_files(tmp_path):
    logs = write_files(tmp_path / "logs", "jsonl")
    with (logs / "7.jsonl").open("a") as file:
        file.write("not JSON\n")
    train(small(logs, tmp_path / "out", data__max_bad_rows=1))
    clickrank.export(tmp_path / "out/config.yaml", bundle := str(tmp_path / "bundle"))

    def scores(name):
        predict.main(bundle, str(logs), str(tmp_path / name), ["user"], 1, [])
        return pl.read_parquet(tmp_path / name)

    packed = scores("packed.parquet")
    with one_by_one():
        assert_frame_equal(packed, scores("apart.parquet"))
    assert (len(packed), packed["probability"].null_count()) == (801, 1)


def test_a_file_that_arrives_or_expires_changes_only_its_own_pack():
    files = [RawFile(f"/logs/{number}.csv", 20_000, 0) for number in range(5000)]
    before, after = ({*map(tuple, packs.packs_of(own))} for own in (files[:-3], files[3:]))
    assert len(before) > 5
    assert len(before - after) == len(after - before) == 2


def test_a_copy_of_a_packed_file_is_refused(tmp_path):
    logs = write_files(tmp_path / "logs")
    shutil.copy(logs / "3.csv", valid := tmp_path / "valid.csv")
    with pytest.raises(UserError, match=r"valid\.csv is a copy of .*/3\.csv.* same 40 rows"):
        job_of(small(logs, tmp_path / "out", data__valid=str(valid)))


def test_a_pack_never_mixes_splits_and_is_redone_if_one_file_changes(tmp_path, capsys):
    logs = write_files(tmp_path / "logs", count=30)
    config = small(logs, tmp_path / "out", data__valid=str(logs / "2?.csv"))
    splits = job_of(config).splits
    assert (splits.train.rows, splits.valid.rows) == (800, 400)
    make_log(7, seed=1).write_csv(logs / "4.csv")
    assert job_of(config).splits.train.rows == 767
    assert "reused 10 of 30 files" in capsys.readouterr().err
    (logs / "0.csv").unlink()
    assert job_of(config).splits.train.rows == 727


def test_a_run_on_a_store_goes_on_after_some_of_a_pack_has_expired(tmp_path, s3):
    for path in write_files(tmp_path / "logs").iterdir():
        storage.write(f"{s3}/logs/{path.name}", [path.read_bytes()])
    first = train(small(f"{s3}/logs", tmp_path / "out"))
    storage.delete(f"{s3}/logs/0.csv")
    second = train(small(f"{s3}/logs", tmp_path / "out", train__epochs=2))
    assert second["train"]["steps"] == 2 * first["train"]["steps"]


def test_a_pack_that_is_too_large_once_encoded_is_halved(tmp_path):
    logs = write_files(tmp_path / "logs")
    whole = all_that_is_prepared(small(logs, tmp_path / "whole"))
    with patch.object(scan, "HELD_PACK_BYTES", 50_000):
        assert all_that_is_prepared(config := small(logs, tmp_path / "halved")) == whole
    assert 1 < len(parts_of(manifest_of(config).files)) < 20


def test_counters_refuse_a_file_that_is_both_packed_and_named_alone(tmp_path):
    logs = write_files(tmp_path / "logs")
    counted = {"data__time": "time", "features": {"sparse": ["user"], "counters": [{"by": "item"}]}}
    train(small(logs, tmp_path / "out", **counted))
    with pytest.raises(UserError, match=r"3\.csv is in two splits"):
        for_evaluation(small(logs, tmp_path / "out", data__test=str(logs / "3.csv"), **counted))


def test_a_run_that_began_with_no_packs_is_prepared_again_without_them(tmp_path):
    logs, output = write_files(tmp_path / "logs"), tmp_path / "out"
    with one_by_one():
        first = train(small(logs, output))
    recorded = json.loads((path := output / "_trained_on.json").read_text())
    for file in recorded["splits"]["train"]:
        del file["pack"], file["packed_in"], file["fingerprint"]
    path.write_text(json.dumps(recorded))
    for epochs in (2, 3):
        shutil.rmtree(output / "prepared")
        later = train(small(logs, output, train__epochs=epochs, train__patience=9))
        assert later["train"]["steps"] == epochs * first["train"]["steps"]
