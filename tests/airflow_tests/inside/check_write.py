"""IcebergWriteOperator and @task.iceberg: sources, modes and what they report."""

import sqlite3
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import fsspec
import pendulum
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from iceberg_orchestrate import (
    AuditFailed,
    InvalidArgument,
    InvalidFilter,
    InvalidRows,
    NoMatchingFiles,
    SchemaMismatch,
    UnknownColumn,
    col,
)
from iceberg_orchestrate.airflow import IcebergWriteOperator, iceberg_asset
from iceberg_orchestrate.airflow.compat import AIRFLOW_3, AIRFLOW_VERSION, task
from tests.airflow_tests.inside.harness import judged, new_dag, run
from tests.support import snapshots_of

if AIRFLOW_VERSION >= (3, 2):
    from airflow.sdk import CronDataIntervalTimetable
else:
    from airflow.timetables.interval import CronDataIntervalTimetable
if AIRFLOW_3:
    from airflow.sdk import ObjectStoragePath
    from airflow.sdk.io import attach
else:
    from airflow.io.path import ObjectStoragePath
    from airflow.io.store import attach

NEW_YORK = "America/New_York"


def test_a_templated_glob_becomes_one_tagged_snapshot_and_one_event(catalog, tmp_path):
    (tmp_path / "2026-03-01").mkdir()
    (tmp_path / "2026-03-01/a.csv").write_text("id;region\n1;eu\n")
    (tmp_path / "2026-03-01/b.csv").write_text("id;region\n2;us\n")
    (tmp_path / "other.csv").write_text("id;region\n3;us\n")
    with new_dag() as dag:
        IcebergWriteOperator(
            task_id="load",
            table="db.t",
            source=f"{tmp_path}/{{{{ ds }}}}/*.csv",
            read_options={"delimiter": ";"},
            partition_by="region",
            outlets=[iceberg_asset("db.t", watch=AIRFLOW_3)],
        )
    done = run(dag, pendulum.datetime(2026, 3, 1))

    table = catalog.load_table("db.t")
    (snapshot,) = snapshots_of(table)
    assert judged(table) == [(1, "eu"), (2, "us")]
    tags = {key: snapshot.summary[f"orchestrate.{key}"] for key in ("orchestrator", "job", "run-id", "step")}
    assert tags == {"orchestrator": "airflow", "job": dag.dag_id, "run-id": done.run_id, "step": "load"}
    assert snapshot.summary["orchestrate.write-key"] == f"airflow/{dag.dag_id}/{done.run_id}/load/"
    assert dag.dag_id in snapshot.summary["orchestrate.run-url"]
    xcom = done.xcom("load")
    assert (xcom["table"], xcom["snapshot_id"], xcom["added_rows"]) == ("db.t", str(snapshot.id), 2)
    assert xcom["partitions"] == [{"region": "eu"}, {"region": "us"}]
    assert done.events() == [xcom]


def test_a_glob_that_matches_nothing_fails_or_skips(catalog, tmp_path):
    with new_dag() as dag:
        IcebergWriteOperator(task_id="strict", table="db.t", source=f"{tmp_path}/*.csv")
        IcebergWriteOperator(task_id="lenient", table="db.t", source=f"{tmp_path}/*.csv", if_no_files="skip")
    done = run(dag)
    assert "if_no_files='skip'" in done.error("strict", NoMatchingFiles)
    assert done.states("lenient") == ["skipped"]
    assert not catalog.table_exists("db.t")


class GuardedFileSystem(MemoryFileSystem):
    protocol = "guarded"

    def __init__(self, key=None, **options):
        super().__init__(**options)
        self.key = key

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("guarded://"))

    def _open(self, *arguments, **options):
        if self.key != "sesame":
            raise PermissionError("no key")
        return super()._open(*arguments, **options)


def test_an_object_storage_path_brings_its_connections_credentials(catalog, tmp_path):
    fsspec.register_implementation("guarded", GuardedFileSystem, clobber=True)
    store = GuardedFileSystem(key="sesame")
    store.pipe_file("/bucket/in/a.csv", b"id\n1\n")
    attach("guarded", conn_id="landing", fs=store)
    (tmp_path / "b.csv").write_text("id\n2\n")
    with new_dag() as dag:
        remote = ObjectStoragePath("guarded://bucket/{{ 'in' }}/*.csv", conn_id="landing")
        IcebergWriteOperator(
            task_id="load", table="db.t", source=[remote, ObjectStoragePath(f"file://{tmp_path}/b.csv")]
        )
    assert run(dag).state == "success"
    assert judged(catalog.load_table("db.t")) == [1, 2]


def test_a_query_is_read_in_chunks_into_one_snapshot(catalog, tmp_path, connection):
    records = [(n, None if n < 5 else f"note {n}", "O'Hare" if n else "other") for n in range(8)]
    with sqlite3.connect(tmp_path / "shop.db") as database:
        database.execute("CREATE TABLE orders (id INTEGER, note TEXT, place TEXT)")
        database.executemany("INSERT INTO orders VALUES (?, ?, ?)", records)
    connection("shop", "sqlite", host=str(tmp_path / "shop.db"))
    with new_dag() as dag:
        query = {"table": "db.t", "sql_conn_id": "shop", "chunk_rows": 2}
        load = IcebergWriteOperator(
            task_id="load",
            sql="SELECT * FROM orders WHERE place = :place",
            sql_parameters={"place": "{{ dag_run.conf.place }}"},
            **query,
        )
        load >> IcebergWriteOperator(task_id="empty", sql="SELECT * FROM orders WHERE id < 0", **query)
        load >> IcebergWriteOperator(task_id="twice", sql="SELECT id, note AS id FROM orders", **query)
    done = run(dag, place="O'Hare")

    table = catalog.load_table("db.t")
    assert judged(table) == records[1:]
    assert len(snapshots_of(table)) == 1
    assert done.xcom("empty")["changed"] is False
    assert "'id' twice" in done.error("twice", SchemaMismatch)


def test_a_query_with_a_cursor_loads_each_row_once(catalog, tmp_path, connection):
    def load(*records, sql="SELECT * FROM orders", **options):
        with sqlite3.connect(tmp_path / "shop.db") as database:
            database.execute("CREATE TABLE IF NOT EXISTS orders (id INTEGER, at INTEGER)")
            database.executemany("INSERT INTO orders VALUES (?, ?)", records)
        with new_dag() as dag:
            IcebergWriteOperator(task_id="load", table="db.t", sql=sql, sql_conn_id="shop", cursor="at", **options)
        return run(dag)

    connection("shop", "sqlite", host=str(tmp_path / "shop.db"))
    assert load((1, 10), lookback=5).xcom("load")["added_rows"] == 1
    assert load((2, 10), (3, 6), lookback=5).xcom("load")["added_rows"] == 2
    assert load().states("load") == ["skipped"]
    assert "load_name" in load(sql="SELECT 4 AS id, 1 AS at").error("load", InvalidArgument)
    load(sql="SELECT 4 AS id, 1 AS at", load_name="second")
    assert judged(catalog.load_table("db.t")) == [(1, 10), (2, 10), (3, 6), (4, 1)]


def test_a_querys_values_are_converted_to_the_tables_types(catalog, tmp_path, connection):
    with sqlite3.connect(tmp_path / "shop.db") as database:
        database.execute("CREATE TABLE prices (id, price)")
        database.executemany("INSERT INTO prices VALUES (?, ?)", [(1, 3), (2, 0.1), (3, 2**60 + 1)])
    connection("shop", "sqlite", host=str(tmp_path / "shop.db"))
    catalog.create_table("db.exact", pa.schema({"id": pa.int64(), "price": pa.decimal128(30, 2)}))
    with new_dag() as dag:
        for name, last, chunk_rows in (("exact", 3, 9), ("new", 2, 1), ("refused", 3, 1)):
            sql = f"SELECT * FROM prices WHERE id <= {last}"
            IcebergWriteOperator(task_id=name, table=f"db.{name}", sql=sql, sql_conn_id="shop", chunk_rows=chunk_rows)
    done = run(dag)
    assert judged(catalog.load_table("db.exact")) == [(1, 3), (2, Decimal("0.1")), (3, 2**60 + 1)]
    assert judged(catalog.load_table("db.new")) == [(1, 3.0), (2, 0.1)]
    assert "'price'" in done.error("refused", SchemaMismatch)
    assert not catalog.table_exists("db.refused")


def test_files_bring_their_folders_and_an_upsert_keeps_what_they_lack(catalog, tmp_path):
    (tmp_path / "in/region=eu").mkdir(parents=True)
    (tmp_path / "in/region=eu/a.csv").write_text("id,x,y\n1,1,1\n2,2,2\n")
    (tmp_path / "in/region=eu/b.json").write_text('{"id": 1, "x": 5}\n{"id": 2, "y": null}\n')
    with new_dag() as dag:
        first = {"source": f"{tmp_path}/in/*/a.csv", "read_options": {"folder_columns": True}}
        second = {"source": f"{tmp_path}/in/*/b.json", "on": "id", "where": "region = 'eu'"}
        IcebergWriteOperator(task_id="a", table="db.t", **first) >> IcebergWriteOperator(
            task_id="b", table="db.t", **second
        )
    assert run(dag).state == "success"
    assert judged(catalog.load_table("db.t")) == [(1, 5, 1, "eu"), (2, 2, None, "eu")]


def test_every_mode_with_evolution_and_a_branch(catalog):
    def step(name, records, **options):
        return IcebergWriteOperator(task_id=name, table="db.t", python_callable=lambda: records, **options)

    with new_dag() as dag:
        (
            step("append", [{"id": n, "p": p} for n, p in enumerate("aabc")], partition_by=["p"])
            >> step("partitions", [{"id": 7, "p": "a"}], mode="overwrite_partitions")
            >> step("filter", [{"id": 8, "p": "b"}], mode="overwrite", where=col("p") == "b")
            >> step("upsert", [{"id": 8, "p": "b", "z": "x"}, {"id": 9, "p": "c"}], on="id", evolve_schema=True)
            >> step("branch", [{"id": 0, "p": "d"}], mode="overwrite", branch="{{ 'side' }}")
        )
    done = run(dag)
    table = catalog.load_table("db.t")
    assert judged(table) == [(3, "c", None), (7, "a", None), (8, "b", "x"), (9, "c", None)]
    assert table.scan(ref="side").to_arrow()["id"].to_pylist() == [0]
    assert [done.xcom("upsert")[f"{kind}_rows"] for kind in ("added", "updated", "deleted")] == [1, 1, 0]


def test_run_configuration_stays_a_value(catalog):
    hostile = "x' OR region != '{{ 1 / 0 }}"
    table = catalog.create_table("db.t", pa.schema([("id", pa.int64()), ("region", pa.string())]))
    table.append([{"id": 1, "region": "eu"}, {"id": 2, "region": hostile}])
    with new_dag() as dag:

        @task.iceberg(
            table="db.t", mode="overwrite", where="region = :r", parameters={"r": "{{ dag_run.conf.region }}"}
        )
        def load(number, dag_run=None) -> dict:
            return {"id": [number], "region": [dag_run.conf["region"]]}

        load(3)
    assert run(dag, region=hostile).xcom("load")["deleted_rows"] == 1
    assert judged(table) == [(1, "eu"), (3, hostile)]


def test_a_time_column_replaces_the_23_hours_of_the_day_the_clocks_change(catalog):
    start = datetime(2013, 3, 9, 5, tzinfo=UTC)
    hours = [{"ts": start + timedelta(hours=n), "version": 1} for n in range(71)]
    catalog.create_table("db.hours", pa.Table.from_pylist(hours).schema, ["day(ts)"]).append(hours)
    days = [{"day": date(2013, 3, n), "version": 1} for n in (9, 10, 11)]
    catalog.create_table("db.days", pa.Table.from_pylist(days).schema).append(days)
    first = pendulum.datetime(2013, 1, 1, tz=NEW_YORK)
    with new_dag(schedule=CronDataIntervalTimetable("0 22 * * *", timezone=NEW_YORK), start_date=first) as dag:

        @task.iceberg(table="db.hours", time_column="ts")
        def load(data_interval_start=None):
            return [{"ts": data_interval_start, "version": 2}]

        # At 22:00 in New York it is the next day in UTC.
        @task.iceberg(table="db.days", time_column="day")
        def clear_day():
            return []

        @task.iceberg(table="db.hours", time_column="ts")
        def stray(data_interval_end=None):
            return [{"ts": data_interval_end, "version": 3}]

        load() >> clear_day() >> stray()
    done = run(dag, pendulum.datetime(2013, 3, 10, 23, tz=NEW_YORK))

    assert (done.xcom("load")["deleted_rows"], done.xcom("load")["added_rows"]) == (23, 1)
    assert judged(catalog.load_table("db.hours"), "version") == [1] * 48 + [2]
    assert judged(catalog.load_table("db.days"), "day") == [date(2013, 3, 10), date(2013, 3, 11)]
    done.error("stray", InvalidRows)


def test_bad_input_fails_with_a_typed_error_and_leaves_the_table(catalog):
    table = catalog.create_table("db.t", pa.schema([("id", pa.int64())]))
    table.append([{"id": 1}])
    good = [{"id": 2}]
    cases = {
        "syntax": (good, {"mode": "overwrite", "where": "id = = 2"}, InvalidFilter, "id = = 2"),
        "column": (good, {"mode": "overwrite", "where": "idd = 2"}, UnknownColumn, "Did you mean 'id'"),
        "misfit": ([{"id": "two"}], {}, SchemaMismatch, "'id'"),
        "forgot_to_return": (None, {"mode": "overwrite"}, InvalidArgument, "returned None"),
        "no_interval": (good, {"time_column": "id"}, InvalidArgument, "CronDataIntervalTimetable"),
        "audited": (good, {"audit": lambda scan: scan.count() == 1}, AuditFailed, "untouched"),
    }
    with new_dag() as dag:
        for name, (records, options, _, _) in cases.items():
            IcebergWriteOperator(task_id=name, table="db.t", python_callable=lambda r=records: r, **options)
    done = run(dag)
    for name, (_, _, kind, words) in cases.items():
        assert words in done.error(name, kind)
    assert judged(table) == [1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "exactly one of"),
        ({"source": "a", "sql": "b"}, "exactly one of"),
        ({"sql": "SELECT 1"}, "sql_conn_id"),
        ({"source": "a.csv", "cursor": "id"}, "Give sql"),
        ({"source": "a", "mode": "overwite"}, "Did you mean 'overwrite'"),
        ({"source": "a", "mode": "append", "time_column": "ts"}, "an append cannot"),
        ({"source": "a", "if_no_files": "ignore"}, "if_no_files"),
        ({"consumes": "db.s"}, "consumer="),
        ({"consumes": "db.s", "consumer": "c", "source": "a"}, "exactly one of"),
    ],
)
def test_a_mistake_in_the_arguments_shows_when_the_dag_is_parsed(options, words):
    with pytest.raises(InvalidArgument, match=words):
        IcebergWriteOperator(task_id="load", table="db.t", **options)


def test_openlineage_gets_the_dataset_its_schema_version_and_statistics(catalog):
    from airflow.providers.openlineage.extractors import ExtractorManager
    from openlineage.client.serde import Serde

    source = catalog.create_table("db.s", pa.schema([("id", pa.int64()), ("at", pa.struct([("x", pa.float64())]))]))
    source.append([{"id": 1, "at": {"x": 0.5}}, {"id": 2}])
    found = []

    def extract(context, result=None):
        extractor = ExtractorManager().get_extractor_class(context["ti"].task)(context["ti"].task)
        found.append(extractor.extract_on_complete(context["ti"]))

    with new_dag() as dag:
        IcebergWriteOperator(task_id="copy", table="db.t", consumes="db.s", consumer="c", post_execute=extract)
    run(dag)

    table = catalog.load_table("db.t")
    (output,), (read,) = (map(Serde.to_dict, side) for side in (found[0].outputs, found[0].inputs))
    assert (output["namespace"], "file://" + output["name"]) == ("file", table.location)
    assert output["facets"]["symlinks"]["identifiers"][0]["name"] == "db.t"
    assert output["facets"]["version"]["datasetVersion"] == str(table.snapshot().id)
    columns = output["facets"]["schema"]["fields"]
    assert [(f["name"], f["type"]) for f in columns + columns[1]["fields"]] == [
        ("id", "long"),
        ("at", "struct"),
        ("x", "double"),
    ]
    statistics = output["outputFacets"]["outputStatistics"]
    assert (statistics["rowCount"], statistics["fileCount"]) == (2, 1)
    assert statistics["size"] == table.scan().plan_files()[0].size_bytes
    assert read["facets"]["version"]["datasetVersion"] == str(source.snapshot().id)
