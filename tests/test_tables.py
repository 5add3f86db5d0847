"""Tables written by the real `deltalake` and `pyiceberg` give exactly their live rows."""

import base64
import json
import os
import re
import signal
import struct
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyroaring import BitMap

import clickrank
from clickrank.jobs import init, predict
from clickrank.jobs.train import train
from clickrank.pipeline import storage
from clickrank.pipeline.daily.loop import run_days
from clickrank.pipeline.daily.partitions import find_partitions
from clickrank.pipeline.encoding.ids import MISSING, hash_of
from clickrank.pipeline.errors import Interrupted, UserError
from clickrank.pipeline.job import for_evaluation, for_training
from clickrank.pipeline.preprocessing.manifest import prepared_folder
from clickrank.pipeline.sources import find_files
from clickrank.pipeline.training.launch import run_alone
from clickrank.pipeline.training.loop import Trainer
from clickrank.pipeline.workspace import trained_on
from tests.support.data import manifest_of
from tests.support.logs import configured, make_log, small
from tests.support.runs import cli, put, refusal, saved


def numbered(first, stop):
    row = pl.int_range(first, stop)
    rows = pl.select(row=row, y=row % 2, n=row % 7, day=pl.format("d {}/%", row % 3))
    return rows.to_arrow().cast(pa.schema({"row": "i8", "y": "i8", "n": "i8", "day": pa.string()}))


def config_of(source, output, **changes):
    features = {"dense": ["row", "n"], "sparse": ["day"]}
    return configured(
        {"data": {"train": source, "label": "y"}, "features": features}, output, **changes
    )


def rows_read(config):
    manifest, folder = manifest_of(config), prepared_folder(config)
    parts = [
        storage.read(f"{folder}/{part.name}") for file in manifest.files for part in file.parts
    ]
    frame = pl.concat([pl.read_parquet(part.to_pybytes()) for part in parts])
    return sorted(frame.select("number_row", "number_n", "id_day").rows())


def rows_of(table):
    return sorted(
        (row["row"], row["n"], hash_of(row["day"])) for row in pa.table(table).to_pylist()
    )


class Delta:
    def __init__(self, folder, partitioned=True, **configuration):
        self.uri, self._by = f"{folder}/table", ["day"] if partitioned else None
        self._options = {"AWS_ALLOW_HTTP": "true"} if folder.startswith("s3") else None
        self._configuration = configuration or None

    def open(self):
        return DeltaTable(self.uri, storage_options=self._options)

    def append(self, rows):
        options = {"storage_options": self._options, "configuration": self._configuration}
        write_deltalake(self.uri, rows, mode="append", partition_by=self._by, **options)
        self._configuration = None

    def delete(self, where):
        self.open().delete(where)

    def update(self):
        self.open().update(predicate="row >= 300", new_values={"n": 99})

    def compact(self):
        assert self.open().optimize.compact()["numFilesRemoved"]

    def live(self):
        return pa.table(self.open().scan())

    def snapshot(self):
        return f"version {self.open().version()}"


class Iceberg:
    def __init__(self, folder, scratch, partitioned=True):
        self.database = f"sqlite:///{scratch}/catalog.db"
        reach = {"s3.endpoint": os.getenv("AWS_ENDPOINT_URL"), "s3.region": "us-east-1"}
        reach = reach if folder.startswith("s3") else {}
        if folder.startswith("gs"):
            reach = {"gcs.service.host": os.environ["STORAGE_EMULATOR_HOST"]}
            reach |= {"gcs.oauth2.token": "none", "gcs.oauth2.token-expires-at": 2**41}
        warehouse = folder if storage.is_remote(folder) else f"file://{folder}"
        self._catalog = SqlCatalog("lake", uri=self.database, warehouse=warehouse, **reach)
        self._catalog.create_namespace("logs")
        self.uri, self._partitioned, self.table = f"{folder}/logs/clicks", partitioned, None

    def append(self, rows):
        if self.table is None:
            self.table = self._catalog.create_table("logs.clicks", rows.schema)
            with self.table.update_spec() as spec:
                spec.add_identity("day") if self._partitioned else None
        self.table.append(rows)

    def delete(self, where):
        self.table.delete(where)

    def update(self):
        rows = self.table.scan("row >= 300").to_arrow()
        self.table.overwrite(rows.set_column(2, "n", pa.repeat(99, len(rows))), "row >= 300")

    def compact(self):
        """pyiceberg has no call for it; this is what one commits."""
        with warnings.catch_warnings(action="ignore"):
            self.table.overwrite(self.live())

    def live(self):
        return self.table.scan().to_arrow()

    def snapshot(self):
        return f"snapshot {self.table.current_snapshot().snapshot_id}"


KINDS = {
    "delta": lambda folder, scratch, **options: Delta(folder, **options),
    "iceberg": Iceberg,
}


@pytest.fixture(params=KINDS)
def table(request, tmp_path):
    return KINDS[request.param](str(tmp_path / "lake"), tmp_path)


# deltalake speaks GCS's XML API, which the emulator does not have.
@pytest.mark.parametrize(
    ("kind", "store"),
    [(k, s) for k in KINDS for s in ("disk", "s3", "gcs") if (k, s) != ("delta", "gcs")],
    indirect=["store"],
)
def test_live_rows_after_a_delete_an_update_and_a_compaction(kind, store, tmp_path):
    table = KINDS[kind](store, tmp_path)
    config = config_of(table.uri, tmp_path / "out")
    for first in (0, 200):
        table.append(numbered(first, first + 200))
    assert rows_read(config) == rows_of(numbered(0, 400))
    for change in (lambda: table.delete("row < 50"), table.update, table.compact):
        change()
        assert rows_read(config) == rows_of(table.live()) and len(table.live()) == 350
        assert manifest_of(config).snapshots == {table.uri: table.snapshot()}
    assert sum(n == 99 for _, n, _ in rows_read(config)) == 100


def test_a_partition_a_glob_or_a_folder_above_gives_only_live_rows_too(table, tmp_path):
    table.append(numbered(0, 300))
    table.delete("row < 150")
    live = rows_of(table.live())
    one = next(
        file
        for file in find_files([table.uri], "")
        if re.match(r"day=d(%20|\+)1", file.in_table.partition)
    )
    (tmp_path / "links").mkdir()
    (tmp_path / "links/today").symlink_to(storage.parent_of(one.uri))
    Delta(str(tmp_path / "lake/_staging")).append(numbered(500, 510))
    of_day = [row for row in live if row[0] % 3 == 1]
    for source, expected in {
        storage.parent_of(one.uri): of_day,
        f"{table.uri}/{one.in_table.partition}": of_day,
        one.uri: of_day,
        tmp_path / "links/today": of_day,
        tmp_path / "links": of_day,
        f"{table.uri}/**/*.parquet": live,
        f"{table.uri}/day=*": live,
        tmp_path / "lake": live,
        tmp_path / "la*": live,
    }.items():
        assert rows_read(config_of(source, tmp_path / "out")) == expected
    live_uris = {file.uri for file in find_files([table.uri], "")}
    dead = next(p for p in Path(table.uri).rglob("*.parquet") if str(p) not in live_uris)
    with pytest.raises(UserError, match=r"lies in the table .* but has no live rows"):
        find_files([str(dead)], "log")


def test_a_delta_tables_deletion_vectors_are_applied_in_every_row_group(tmp_path):
    """deltalake reads them but does not write them, so the commit is made here."""
    table = Delta(str(tmp_path), False, **{"delta.enableDeletionVectors": "true"})
    table.append(numbered(0, 300))
    config, log = config_of(table.uri, tmp_path / "out"), tmp_path / "table/_delta_log"
    actions = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
    (add,) = (action["add"] for action in actions if "add" in action)
    assert len(rows_read(config)) == 300
    pq.write_table(numbered(0, 300), path := tmp_path / "table" / add["path"], row_group_size=70)
    deleted = [0, 69, 70, 71, 250]
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(deleted).serialize()
    z85 = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"
    inline = "".join(z85[digit - 33] for digit in a85(bitmap + bytes(-len(bitmap) % 4)))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap)}
    again = add | {"size": path.stat().st_size, "deletionVector": vector | {"cardinality": 5}}
    commit = [{"remove": {"path": add["path"], "dataChange": True}}, {"add": again}]
    (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert rows_read(config) == rows_of(table.live())
    assert [row for row, *_ in rows_read(config)] == sorted(set(range(300)) - set(deleted))


def a85(data):
    return base64.a85encode(data).replace(b"z", b"!!!!!")


def test_a_delta_table_with_mapped_nested_and_added_columns(tmp_path):
    mapped = Delta(str(tmp_path / "a"), **{"delta.columnMapping.mode": "name"})
    mapped.append(numbered(0, 30).append_column("user", pa.array([{"id": "u"}] * 30)))
    mapped.delete("row < 5")
    config = config_of(mapped.uri, tmp_path / "out", features__sparse=["day", "user.id"])
    assert rows_read(config) == rows_of(numbered(5, 30))
    assert set(column_of(config, "id_user_id")) == {hash_of("u")}
    grown = Delta(str(tmp_path / "b"), partitioned=False)
    grown.append(numbered(0, 10))
    wider = numbered(10, 15).append_column("new", pa.array(["x"] * 5))
    write_deltalake(grown.uri, wider, mode="append", schema_mode="merge")
    config = config_of(grown.uri, tmp_path / "out", features__sparse=["new"])
    assert column_of(config, "id_new") == [MISSING] * 10 + [hash_of("x")] * 5


def column_of(config, name):
    parts = (part.name for file in manifest_of(config).files for part in file.parts)
    return (
        pl.read_parquet([f"{prepared_folder(config)}/{part}" for part in parts])
        .select(f"^{name}.*$")
        .to_series()
        .to_list()
    )


def test_an_iceberg_table_with_renamed_columns_by_catalog_and_by_version(tmp_path):
    table = Iceberg(str(tmp_path / "lake"), tmp_path)
    table.append(numbered(0, 60))
    first = table.table.metadata_location
    with table.table.update_schema() as schema:
        schema.rename_column("n", "old")
    with table.table.update_schema() as schema:
        schema.rename_column("row", "n")
    with table.table.update_schema() as schema:
        schema.rename_column("old", "row")
    assert rows_read(config_of(table.uri, tmp_path / "out")) == rows_of(table.live())
    assert rows_read(config_of(first, tmp_path / "out")) == rows_of(numbered(0, 60))
    newest = Path(table.table.metadata_location.removeprefix("file://"))
    newest.with_name(f"{newest.name[:5]}-rival.metadata.json").write_bytes(newest.read_bytes())
    with pytest.raises(UserError, match="only its catalog knows which version is current"):
        find_files([table.uri], "log")
    path = saved(config_of("iceberg://lake/logs.clicks", tmp_path / "out"), tmp_path)
    done = cli("preprocess", path, env={"PYICEBERG_CATALOG__LAKE__URI": table.database})
    assert "Prepared 60 rows" in done.stderr and table.snapshot() in done.stderr


def day_rows(day):
    rows = make_log(2000, seed=day, start=1_700_000_000 + 86_400 * day)
    return rows.with_columns(day=pl.lit(day, pl.Int64)).to_arrow()


def test_init_run_on_ray_predict_and_daily_read_a_table(table, tmp_path):
    for day in range(3):
        table.append(day_rows(day))
    table.delete("age < 25")
    live = pl.DataFrame(table.live())
    init.main(table.uri, "clicked", path := str(tmp_path / "run.yaml"), [], force=False)
    assert f"from {len(live):,} rows" in Path(path).read_text()
    overrides = [f"output={tmp_path / 'out'}", "model.name=lr", "train.epochs=1"]
    done = cli("preprocess", path, *overrides, env={"RAY_ADDRESS": "local"})
    assert "Starting Ray" in done.stderr and f"Prepared {len(live):,} rows" in done.stderr
    config = small(table.uri, tmp_path / "daily", model__name="lr", data__time="time")
    assert [(v.day, v.status) for v in run_days(config, [])] == [
        (f"day={day}", "published") for day in (0, 1)
    ]
    table.append(day_rows(1)[:10])
    table.compact()
    config.daily.delay_minutes = 0
    assert [(v.day, v.status) for v in run_days(config, [])] == [("day=2", "published")]
    (last,) = tmp_path.glob("daily/days/day=2*/")
    assert trained_on(str(last)).snapshots == {table.uri: table.snapshot()}
    bundle, live = str(tmp_path / "daily/current"), pl.DataFrame(table.live()).sort("time")
    predict.main(bundle, table.uri, str(tmp_path / "p.parquet"), ["time"], 0, [])
    scores = pl.read_parquet(tmp_path / "p.parquet").sort("time")["probability"]
    np.testing.assert_allclose(scores, clickrank.load(bundle).predict(live), atol=1e-6)


def test_rows_with_no_day_or_a_wrong_one_do_not_end_today(table, tmp_path):
    table.append(pa.concat_tables([day_rows(0), day_rows(1), day_rows(99)[:2]]))
    table.append(pl.DataFrame(day_rows(2)).with_columns(day=pl.lit(None, pl.Int64)).to_arrow())
    complete = [p.name for p in find_partitions(small(table.uri, tmp_path / "out")) if p.complete]
    assert complete == ["day=0"]


def test_a_partition_is_refused_where_older_files_may_hold_its_rows(tmp_path):
    table = Iceberg(str(tmp_path / "lake"), tmp_path, partitioned=False)
    table.append(day_rows(0))
    with table.table.update_spec() as spec:
        spec.add_identity("day")
    table.append(day_rows(0))
    assert len(find_files([table.uri], "log")) == 2
    with pytest.raises(UserError, match=r"partitioning of .* has changed"):
        find_files([f"{table.uri}/day=0"], "log")


def test_all_splits_of_one_table_come_from_one_snapshot(table, tmp_path, capsys):
    table.append(pa.concat_tables([day_rows(0), day_rows(1)]))
    manifest = manifest_of(small(table.uri, tmp_path / "out", data__valid=f"{table.uri}/day=1"))
    assert [[file.rows for file in files] for files in manifest.splits.values()] == [[2000], [2000]]
    assert capsys.readouterr().err.count(table.snapshot()) == 1


def test_a_run_is_evaluated_after_its_partition_has_expired(table, tmp_path):
    table.append(pa.concat_tables([day_rows(0), day_rows(1)]))
    first = train(config := small(f"{table.uri}/day=0", tmp_path / "out", model__name="lr"))
    table.delete("day = 0")
    assert run_alone(for_evaluation(config))["test"] == first["test"]


def test_an_interrupted_run_stays_on_its_snapshot_and_a_finished_one_is_refused(table, tmp_path):
    table.append(day_rows(0))
    config = small(table.uri, tmp_path / "out", model__name="lr", train__epochs=3)
    job, first = for_training(config), table.snapshot()
    with (
        patch.object(Trainer, "_check_lease", lambda _: signal.raise_signal(signal.SIGTERM)),
        pytest.raises(Interrupted),
    ):
        run_alone(job)
    table.delete("age < 40")
    assert train(config)["train"]["rows"] == 1600
    assert trained_on(config.output).snapshots == {table.uri: first}
    with pytest.raises(UserError, match=r"other rows than data\.train now gives"):
        train(config)


@pytest.mark.parametrize("kind", KINDS)
def test_daily_refuses_a_table_without_partitions_and_a_missing_extra_is_named(kind, tmp_path):
    table = KINDS[kind](str(tmp_path / "lake"), tmp_path, partitioned=False)
    table.append(day_rows(0))
    with pytest.raises(UserError, match="partitioned by day"):
        list(run_days(small(table.uri, tmp_path / "out"), []))
    script = "import sys; sys.modules.update(deltalake=None, pyiceberg=None)"
    script += "; from clickrank.jobs.cli import main; main()"
    arguments = ["init", table.uri, "--label", "clicked"]
    assert f"`{kind}` extra" in refusal(
        *arguments, command=[sys.executable, "-c", script], cwd=tmp_path
    )


OTHERS = {
    "Hudi": ".hoodie/hoodie.properties",
    "Spark Structured Streaming": "_spark_metadata/0",
    "Paimon": "snapshot/snapshot-1",
    "Lance": "_versions/1.manifest",
    "Hive ACID": "dt=1/delta_0000001_0000001_0000/bucket_00000",
    "DuckLake": "dt=1/ducklake-0196f1d2-1111-7222-8333-444455556666.parquet",
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_table_is_refused_by_name_from_above_and_within(kind, store):
    put(f"{store}/table", {OTHERS[kind]: b"log", "dt=1/part.parquet": b"rows"})
    for source in (store, f"{store}/table", f"{store}/table/dt=1", f"{store}/*/dt=*"):
        with pytest.raises(UserError, match=f"is a {kind} table"):
            find_files([source], "log")


def test_folders_that_only_have_a_logs_name_are_plain(store):
    put(store, {"metadata/users.csv": b"a", "snapshot/1.csv": b"b", "delta_1_2/a.csv": b"c"})
    assert len(find_files([store], "log")) == 3


def test_databricks_folder_is_refused_only_while_it_holds_dead_files(tmp_path):
    first, second = (f"part-00000-tid-{number}-ab-1-c000.csv" for number in (1, 2))
    put(tmp_path, {first: b"a", "_started_1": b"", "_committed_1": b'{"removed": []}'})
    assert len(find_files([str(tmp_path)], "log")) == 1
    replaced = json.dumps({"added": [second], "removed": [first]}).encode()
    for files, dead in (
        ({second: b"b", "_started_2": b""}, second),
        ({"_committed_2": replaced}, first),
    ):
        put(tmp_path, files)
        with pytest.raises(UserError, match=f"{dead} was replaced or never committed.*Databricks"):
            find_files([str(tmp_path)], "log")
    (tmp_path / first).unlink()
    assert len(find_files([str(tmp_path)], "log")) == 1
