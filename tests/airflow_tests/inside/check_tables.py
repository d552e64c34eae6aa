"""Creating, altering, renaming and dropping tables, deleting rows and exporting them: each with a retry."""

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from iceberg_orchestrate import AlreadyExists, AuditFailed, NoSuchTable, UnknownColumn, UnsafeOperation
from iceberg_orchestrate.airflow import (
    IcebergAlterTableOperator,
    IcebergCreateTableOperator,
    IcebergDeleteOperator,
    IcebergDropTableOperator,
    IcebergExportOperator,
    IcebergRenameTableOperator,
    iceberg_asset,
)
from iceberg_orchestrate.airflow.compat import AIRFLOW_3
from iceberg_orchestrate.airflow.notes import Note
from tests.airflow_tests.inside.harness import HAS_STATE_STORES, dies_on_try, judged, new_dag, run
from tests.support import metadata_of, rows, snapshots_of

if AIRFLOW_3:
    from airflow.sdk import ObjectStoragePath
    from airflow.sdk.io import attach
else:
    from airflow.io.path import ObjectStoragePath
    from airflow.io.store import attach


def table_of(catalog, name, *ids):
    table = catalog.create_table(name, pa.schema({"id": pa.int64()}))
    table.append([{"id": number} for number in ids])
    return table


def retried(then=lambda: None):
    return {"retries": 1, "post_execute": dies_on_try(1, then=then)}


def test_create_alter_and_rename_happen_once(catalog):
    """The swap would be undone by a second try, and the old name is taken by another table."""
    columns = [{"name": "a", "type": "int", "key": True}, {"name": "b", "type": "string", "doc": "Bee"}]
    with new_dag() as dag:
        create = IcebergCreateTableOperator(
            task_id="create",
            table="db.t",
            schema=columns,
            sort_by="a",
            **retried(lambda: catalog.table("db.t").append([{"a": 1, "b": "x"}])),
        )
        alter = IcebergAlterTableOperator(
            task_id="alter",
            table="db.t",
            rename_columns={"a": "swap", "b": "a", "swap": "b"},
            add_columns=[{"name": "c", "type": "date"}],
            set_properties={"try": "{{ ti.try_number }}"},
            **retried(),
        )
        rename = IcebergRenameTableOperator(
            task_id="rename",
            table="db.t",
            new_name="old.t",
            outlets=[iceberg_asset("old.t", watch=False)],
            **retried(lambda: table_of(catalog, "db.t", 9)),
        )
        create >> alter >> rename
    done = run(dag)
    assert [done.xcom(task)["skipped"] for task in ("create", "alter", "rename")] == [True] * 3
    table = catalog.load_table("old.t")
    assert (judged(table, "b, a, c"), judged(catalog.load_table("db.t"))) == ([(1, "x", None)], [9])
    schema = metadata_of(table).schema
    keys = [field.name for field in schema.fields if field.id in schema.identifier_ids]
    assert (keys, table.properties["try"]) == (["b"], "1")
    assert [event["old_name"] for event in done.events()] == ["db.t"]
    assert "already has 'old.t'" in done.clear("rename").error("rename", AlreadyExists)


def test_a_retry_does_not_turn_a_mistake_into_a_success(catalog, tmp_path):
    table = table_of(catalog, "db.t", 1)
    (tmp_path / "a.csv").write_text("precious")
    with new_dag() as dag:
        IcebergCreateTableOperator(task_id="create", table="db.t", schema=table.schema, retries=1)
        IcebergAlterTableOperator(task_id="alter", table="db.t", drop_columns="typo", retries=1)
        IcebergRenameTableOperator(task_id="rename", table="db.typo", new_name="db.t", retries=1)
        IcebergDropTableOperator(task_id="drop", table="db.typo", retries=int(HAS_STATE_STORES))
        IcebergExportOperator(task_id="export", table="db.t", path=str(tmp_path / "a.csv"), retries=1)
    done = run(dag)
    assert "if_not_exists=True" in done.error("create", AlreadyExists)
    assert "'typo'" in done.error("alter", UnknownColumn)
    assert "'db.typo'" in done.error("rename", NoSuchTable)
    assert "if_exists=True" in done.error("drop", NoSuchTable)
    assert "overwrite=True" in done.error("export", AlreadyExists)
    assert (judged(table), (tmp_path / "a.csv").read_text()) == ([1], "precious")


@pytest.mark.parametrize("has_store", [True, False] if HAS_STATE_STORES else [False])
def test_a_retried_drop_or_export_spares_what_came_since(catalog, tmp_path, monkeypatch, has_store):
    if not has_store:  # as on an older Airflow
        monkeypatch.setattr(Note, "is_kept", False)
    kept, _ = table_of(catalog, "db.kept", 1, 2), table_of(catalog, "db.t", 1)
    kept.create_branch("dev")
    head = kept.snapshot().id
    with new_dag() as dag:
        IcebergDropTableOperator(task_id="branch", table="db.kept", branch="dev", **retried())
        IcebergDropTableOperator(
            task_id="table", table="db.t", purge=True, **retried(lambda: table_of(catalog, "db.t", 9))
        )
        IcebergExportOperator(
            task_id="export",
            table="db.kept",
            path=tmp_path / "a.parquet",
            **retried(lambda: has_store and kept.append([{"id": 3}])),
        )
    done = run(dag)
    assert (set(metadata_of(kept).refs), done.xcom("branch")["skipped"]) == ({"main"}, True)
    assert judged(catalog.load_table("db.t")) == [9]
    assert done.xcom("table")["skipped"] if has_store else "re-created" in done.error("table", UnsafeOperation)
    assert (rows(pq.read_table(tmp_path / "a.parquet")), done.xcom("export")["snapshot_id"]) == ([1, 2], str(head))
    assert (done.clear("table").states("table"), catalog.list_tables()) == (["success"], ["db.kept"])


def test_a_delete_happens_once_and_waits_for_its_audit(catalog):
    table, audited = table_of(catalog, "db.t", 1, 2, 3), table_of(catalog, "db.audited", 1)
    with new_dag() as dag:
        IcebergDeleteOperator(
            task_id="delete",
            table="db.t",
            where="id >= :least",
            parameters={"least": "{{ 1 + 1 }}"},
            outlets=[iceberg_asset("db.t", watch=False)],
            **retried(lambda: table.append([{"id": 4}])),
        )
        IcebergDeleteOperator(task_id="all", table="db.audited", where="true", audit=lambda scan: scan.count() > 0)
    done = run(dag)
    snapshot, (event,) = snapshots_of(table)[1], done.events()
    assert (judged(table), snapshot.summary["orchestrate.run-id"]) == ([1, 4], done.run_id)
    assert (event["snapshot_id"], event["deleted_rows"], event["skipped"]) == (str(snapshot.id), 2, True)
    assert '["delete", -1]' in snapshot.summary["airflow.announced-by"]
    done.error("all", AuditFailed)
    assert judged(audited) == [1]
    done.clear("delete")
    assert judged(table) == [1]


def test_an_export_to_an_object_storage_path_has_its_credentials(catalog):
    class Locked(MemoryFileSystem):
        protocol = ("locked",)

        def __init__(self, key=None, **options):
            super().__init__(**options)
            self.key = key

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("locked://"))

        def _open(self, *arguments, **options):
            assert self.key == "sesame"
            return super()._open(*arguments, **options)

    fsspec.register_implementation("locked", Locked, clobber=True)
    attach("locked", conn_id="out", fs=(store := Locked(key="sesame")))
    table = table_of(catalog, "db.t", 1, 2)
    first = table.snapshot()
    table.append([{"id": 3}])
    with new_dag() as dag:
        path = ObjectStoragePath("locked://bucket/{{ 'out' }}.csv", conn_id="out")
        IcebergExportOperator(task_id="export", table="db.t", path=path, where="id > 1", snapshot_id=str(first.id))
    assert run(dag).xcom("export")["snapshot_id"] == str(first.id)
    assert store.cat_file("/bucket/out.csv") == b"id\n2\n"
