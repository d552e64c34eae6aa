"""Erasure: what it finds in storage, what it refuses, and what it never shows."""

import json
import logging
import os
import shutil
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import (
    AuditFailed,
    HistoryExpired,
    InvalidFilter,
    MissingFile,
    NoSuchSnapshot,
    Run,
    StorageError,
    UnknownColumn,
    UnsafeOperation,
    UnsupportedFeature,
    col,
    load_catalog,
)
from iceberg_orchestrate.commit.change import Change
from iceberg_orchestrate.commit.loop import commit
from iceberg_orchestrate.commit.snapshots import new_snapshot_id, stage_snapshot
from iceberg_orchestrate.spec.manifests import EQUALITY_DELETES, POSITION_DELETES
from iceberg_orchestrate.spec.updates import set_statistics
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.write.companions import COLUMNS, OWNER, companion_name
from tests.core.faults import intercept, just_before_commit
from tests.core.warehouse_search import every_byte, holding, kinds
from tests.formats.foreign_files import add_file
from tests.support import (
    FOREIGN_TABLES,
    NOW,
    duckdb_query,
    files_on_disk,
    metadata_of,
    pyiceberg_rows,
    rows,
    snapshots_of,
    unreferenced_files,
)

SCHEMA = pa.schema([("id", pa.string()), ("email", pa.string())])
EMAIL, KEY = "zoe@x.test", "zz-key-7"  # each sorts last, and so is a bound of its file
ZOE, WHERE = {"id": KEY, "email": EMAIL}, f"email = '{EMAIL}'"


def people(*names):
    return [{"id": name, "email": f"{name}@x.test"} for name in names]


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def traces(isolated_home):
    return lambda: holding(isolated_home, EMAIL, KEY)


@pytest.fixture
def table(catalog):
    made = catalog.create_table("db.t", SCHEMA)
    made.append([*people("ann"), ZOE], run=Run("load"))
    return made


def ids(table, ref=None):
    return rows(table.scan(ref=ref), "id")


def commit_summary(table, summary):
    return commit(table._handle, lambda a: stage_snapshot(a, "main", Change(), new_snapshot_id(), summary)).result


def write_deletes(table, name, columns):
    """`columns` has the values for each (name, field id)."""
    arrays = {key: pa.array(values) if isinstance(values, list) else values for key, values in columns.items()}
    fields = [pa.field(n, array.type, metadata={"PARQUET:field_id": str(i)}) for (n, i), array in arrays.items()]
    path = Path(local_path(table.location), "data", name)
    pq.write_table(pa.Table.from_arrays(list(arrays.values()), schema=pa.schema(fields)), path)
    return path


@pytest.mark.parametrize(
    ("version", "partition_by", "properties", "expected"),
    [
        (1, [], {}, {"parquet", "avro", "json"}),
        (2, ["email"], {"write.metadata.compression-codec": "gzip"}, {"parquet", "avro", "json", "list", "folder"}),
        (3, ["email"], {"write.delete.mode": "merge-on-read"}, {"parquet", "avro", "json", "list", "folder", "puffin"}),
        (3, ["bucket(2, id)"], {"write.delete.mode": "merge-on-read"}, {"parquet", "avro", "json"}),
    ],
)
def test_no_file_of_the_warehouse_has_the_value(catalog, traces, caplog, version, partition_by, properties, expected):
    caplog.set_level(logging.DEBUG)
    short_log = {"write.metadata.delete-after-commit.enabled": False, "write.metadata.previous-versions-max": 3}
    table = catalog.create_table("db.t", SCHEMA, partition_by, None, properties | short_log, version)
    before_her = table.append(people("ann")).snapshot_id
    table.append([*people("bob", "cat"), {"id": "bob2", "email": "bob@x.test"}, ZOE, {"id": "old", "email": EMAIL}])
    table.create_branch("dev")
    table.delete("id in ('old', 'bob2')")
    table.upsert([ZOE | {"id": "new"}], on=["id"], branch="dev")
    table.delete(f"{WHERE} and id = 'new'", branch="dev")
    kept = table.append(people("dan")).snapshot_id
    table.append([ZOE | {"id": "undone"}])
    table.rollback(kept)
    with pytest.raises(AuditFailed):
        table.append([ZOE | {"id": "rejected"}], audit=lambda _: False)
    assert kinds(traces()) == expected

    result = table.erase(WHERE, run=Run("request-1", labels={"subject": f"mail {EMAIL}"}))

    assert traces() == []
    assert result.complete and result.erased_rows == 2 and result.deleted_files > 5
    assert EMAIL not in f"{result} {result!r} {json.dumps(result.to_json())} {caplog.text}"
    assert rows(duckdb_query(table), "id") == ids(table) == ["ann", "bob", "cat", "dan"]
    assert ids(table, "dev") == ["ann", "bob", "bob2", "cat"]
    assert rows(table.scan(snapshot_id=before_her), "id") == ["ann"]
    assert table.snapshot().operation in ("delete", "overwrite")
    assert table.snapshot().summary["orchestrate.run-id"] == "request-1"
    assert all(name.endswith(".json") for name in unreferenced_files(table))
    assert not table.erase(WHERE).changed


def test_rows_that_were_deleted_before_cost_only_their_own_snapshots(table, traces):
    table.delete(f"id = '{KEY}'")
    later = table.append(people("bob")).snapshot_id
    assert traces()
    result = table.erase(WHERE)
    assert (result.erased_rows, result.expired_snapshots, result.snapshot_ids, traces()) == (0, 2, (), [])
    assert [s.id for s in snapshots_of(table)] == [later] and rows(pyiceberg_rows(table), "id") == ["ann", "bob"]


def test_a_bound_outlives_its_file_and_is_found_by_another_column(catalog, traces):
    table = catalog.create_table("db.t", SCHEMA)
    table.append([*people("ann"), {"id": "m", "email": EMAIL}, {"id": "x", "email": "b@x.test"}])
    table.delete("id = 'm'")
    table.expire_snapshots(NOW)
    assert kinds(traces()) == {"avro"}
    table.erase("id = 'm'")
    assert traces() == [] and table.snapshot().operation == "replace"
    assert rows(pyiceberg_rows(table), "id") == ["ann", "x"]


def test_her_key_leaves_the_stored_filter_of_a_snapshot_that_expired_long_ago(table, traces):
    table.create_branch("dev")
    table.delete(f"id = '{KEY}'")
    table.drop_branch("dev")
    table.rewrite_manifests()
    table.expire_snapshots(NOW)
    assert kinds(traces()) == {"json"}
    assert table.erase(WHERE).complete and traces() == []


def test_row_ids_stay(catalog):
    table = catalog.create_table("db.t", SCHEMA, format_version=3)
    table.append([*people("ann"), ZOE, *people("bob")])
    lineage = ["id", "_row_id", "_last_updated_sequence_number"]
    table.erase(WHERE)
    assert rows(table.scan(columns=lineage)) == [("ann", 0, 1), ("bob", 2, 1)]


@pytest.mark.parametrize("deleted", [{("id", 1): [KEY, "bob"]}, {("email", 2): [EMAIL, "bob@x.test"]}])
def test_an_equality_delete_with_her_key_or_value_goes_and_its_other_rows_stay_deleted(table, traces, deleted):
    table.append(people("bob", "cat"))
    untouched = table.append(people("dan")).snapshot_id
    path = write_deletes(table, "equality.parquet", deleted)
    add_file(table, path, 2, content=EQUALITY_DELETES, equality_ids=[number for _, number in deleted])
    assert path in traces() and ids(table) == ["ann", "cat", "dan"]
    result = table.erase(WHERE)
    assert traces() == [] and (result.erased_rows, result.rewritten_files) == (0, 3)
    assert rows(pyiceberg_rows(table), "id") == ["ann", "cat", "dan"] and untouched not in metadata_of(table).snapshots


def test_a_position_delete_that_outlived_her_file_and_has_her_row(catalog, traces):
    table = catalog.create_table("db.t", SCHEMA)
    table.append(people("bob", "cat"))
    row = pa.struct([pa.field("email", pa.string(), metadata={"PARQUET:field_id": "2"})])
    columns = {
        ("file_path", 2147483546): ["/gone.parquet", table.scan().plan_files()[0].path],
        ("pos", 2147483545): [0, 0],
        ("row", 2147483544): pa.array([{"email": EMAIL}, {"email": "bob@x.test"}], row),
    }
    add_file(table, path := write_deletes(table, "positions.parquet", columns), 2, content=POSITION_DELETES)
    assert traces() == [path]
    table.erase(WHERE)
    assert traces() == [] and rows(pyiceberg_rows(table), "id") == ["cat"]


def test_javas_summaries_statistics_and_empty_folders(catalog, traces):
    table = catalog.create_table("db.t", SCHEMA, ["email"])
    table.append([*people("ann"), ZOE])
    table.delete(WHERE)
    table.append(people("bob"))
    table.rewrite_manifests()
    table.expire_snapshots(NOW)
    snapshot = commit_summary(table, {"partitions.email=zoe%40x.test": "deleted-records=1"})
    sketch = Path(local_path(table.location), "metadata", "sketch.stats")
    sketch.write_bytes(b"PFA1" + EMAIL.encode())
    file = {"snapshot-id": snapshot.id, "statistics-path": str(sketch), "file-size-in-bytes": 14, "blob-metadata": []}
    commit(table._handle, lambda attempt: attempt.apply([set_statistics(file)]))
    assert kinds(traces()) == {"json", "stats", "folder"}
    assert table.erase(WHERE).complete and traces() == [] and ids(table) == ["ann", "bob"]


@pytest.mark.skipif(not FOREIGN_TABLES.is_dir(), reason="the folder of foreign tables is absent")
def test_sparks_tables_with_equality_deletes(catalog, tmp_path, monkeypatch):
    cases = [c for c in json.loads((FOREIGN_TABLES / "expected.json").read_text()) if "equality_del" in c["metadata"]]
    assert cases
    for number, case in enumerate(cases):
        folder = "data/persistent/equality_deletes"
        shutil.copytree(FOREIGN_TABLES / folder, tmp_path / str(number) / folder, copy_function=shutil.copyfile)
        for inner, _, _ in os.walk(tmp_path / str(number)):
            os.chmod(inner, 0o755)
        monkeypatch.chdir(tmp_path / str(number))
        table = load_catalog("own", uri=f"sqlite:///{os.getcwd()}/c.db", warehouse=os.getcwd()).register_table(
            "db.t", case["metadata"]
        )

        def on_disk(table=table):
            files = [pq.ParquetFile(path).read() for path in files_on_disk(table, ".parquet")]
            return sum(file["name"].to_pylist().count("b") for file in files if "name" in file.column_names)

        expected = [row for row in rows(table, "id", "name") if row[1] != "b"]
        assert on_disk()
        assert table.erase("name = 'b'").complete
        assert not on_disk() and rows(table, "id", "name") == rows(duckdb_query(table), "id", "name") == expected


def test_an_orphan_goes_once_no_write_can_need_it(table, traces):
    (original,) = files_on_disk(table, ".parquet")
    young, old, half = (Path(original).with_name(f"{name}.parquet") for name in ("young", "old", "half"))
    shutil.copy(original, young), shutil.copy(original, old), half.write_bytes(b"PAR1 cut")
    harmless = write_deletes(table, "harmless.parquet", {("email", 2): ["bob@x.test"]})
    os.utime(old, (0, 0)), os.utime(harmless, (0, 0))
    result = table.erase(WHERE)
    assert traces() == [young] and not result.complete and "Not complete" in str(result)
    assert [text.split("/")[-1].split(",")[0] for text in result.remaining] == [
        "half.parquet cannot be checked",
        "young.parquet holds the values",
    ]
    os.utime(young, (0, 0)), os.utime(half, (0, 0))
    assert table.erase(WHERE).complete and traces() == [] and harmless.exists()


def test_a_file_that_cannot_be_deleted_is_reported_without_its_partition(catalog, traces, caplog):
    table = catalog.create_table("db.t", SCHEMA, ["email"])
    table.append([*people("ann"), ZOE])

    def refuse(name, path, _):
        if name == "delete" and path.endswith(".parquet"):
            raise StorageError(f"Could not delete {path}.")

    with intercept(refuse):
        result = table.erase(f"id = '{KEY}'")
    assert not result.complete and "email=***" in result.remaining[0] and "email=***" in caplog.text
    assert "zoe" not in f"{result} {result!r} {caplog.text}"
    assert table.erase(f"id = '{KEY}'").complete and traces() == []


def test_an_error_of_storage_hides_the_partition(catalog):
    table = catalog.create_table("db.t", SCHEMA, ["email"])
    table.append([ZOE, ZOE | {"id": "a"}])
    os.unlink(*files_on_disk(table, ".parquet"))
    with pytest.raises(MissingFile, match=r"email=\*\*\*") as caught:
        table.erase(col("id") == KEY)
    assert "zoe" not in repr(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("where", "error"),
    [
        (f"mail = '{EMAIL}'", UnknownColumn),
        (f"email = {EMAIL}", InvalidFilter),
        (f"email like '%{EMAIL}'", InvalidFilter),
        ("email = 4711", InvalidFilter),
        ({"email": EMAIL}, InvalidFilter),
        ("true", InvalidFilter),
        (None, InvalidFilter),
    ],
    ids=range(7),
)
def test_a_bad_filter_is_not_shown_and_writes_nothing(catalog, table, isolated_home, where, error):
    before = every_byte(isolated_home)
    for erase in (table.erase, lambda where: catalog.erase("db", where)):
        with pytest.raises(error) as caught:
            erase(where)
        shown = "".join(traceback.format_exception(caught.value))
        assert EMAIL not in shown and "4711" not in shown and caught.value.__context__ is None
    assert every_byte(isolated_home) == before


def test_a_tag_or_a_flink_job_is_named_and_force_goes_past_it(table, traces, isolated_home):
    table.create_tag("q1")
    commit_summary(table, {"flink.job-id": "a" * 32, "flink.max-committed-checkpoint-id": "3"})
    before = every_byte(isolated_home)
    with pytest.raises(UnsafeOperation, match=r"the tag 'q1'; the Flink job a{32}.*force=True"):
        table.erase(WHERE)
    plan = table.erase(WHERE, dry_run=True)
    assert every_byte(isolated_home) == before and "Held by the tag 'q1'" in str(plan)
    done = table.erase(WHERE, force=True)
    assert (plan.erased_rows, plan.expired_snapshots, plan.held_by) == (1, 2, done.held_by)
    assert (done.erased_rows, done.expired_snapshots, list(metadata_of(table).refs), traces()) == (1, 2, ["main"], [])


def test_a_table_without_the_rows_is_left_as_it_is(table, isolated_home):
    table.create_tag("q1")
    table.delete("id = 'ann'")
    before = every_byte(isolated_home)
    assert str(table.erase("email = 'mia@x.test'")) == "db.t: erase: nothing found."
    assert every_byte(isolated_home) == before


@pytest.mark.parametrize(
    ("setting", "error"), [("gc.enabled", UnsafeOperation), ("orchestrate.history", UnsupportedFeature)]
)
def test_files_that_may_be_shared_are_refused_even_by_force(table, setting, error):
    table.set_properties({setting: "false"})
    with pytest.raises(error, match="erasure"):
        table.erase(WHERE, force=True)
    assert KEY in ids(table)


def test_a_rival_that_commits_first_loses_no_row_and_keeps_none_of_hers(table, traces):
    def rival():
        table.append([*people("bob"), ZOE])
        table.compact()

    with just_before_commit(rival):
        result = table.erase(WHERE)
    assert (result.erased_rows, result.complete, ids(table), traces()) == (2, True, ["ann", "bob"], [])
    assert not unreferenced_files(table)


@pytest.mark.parametrize("write", [lambda t: t.delete("id = 'bob'"), lambda t: t.compact()], ids=["delete", "compact"])
def test_a_prepared_rewrite_does_not_bring_her_back(table, traces, write):
    table.append([*people("bob", "cat"), ZOE])
    results = []
    with just_before_commit(lambda: results.append(table.erase(WHERE))):
        write(table)
    assert not results[0].complete  # the rival's files were there, and had to be left
    assert [name for name in ids(table) if name != "bob"] == ["ann", "cat"]
    assert table.erase(WHERE).complete and traces() == []


def test_an_append_under_way_is_not_broken(table):
    results = []
    with just_before_commit(lambda: results.append(table.erase(WHERE))):
        table.append([*people("bob"), ZOE])
    assert "under way" in results[0].remaining[0] and ids(table) == ["ann", "bob", KEY]


def test_rows_that_arrive_during_the_sweep_are_reported(table):
    pending = [ZOE]

    def rival(name, _, moment):
        if name == "list_files" and pending:
            table.append([pending.pop()])

    with intercept(rival):
        assert "Another writer" in table.erase(WHERE).remaining[0]


def test_an_audit_under_way_publishes_nothing(table, traces):
    with pytest.raises(NoSuchSnapshot, match="moved during the audit"):
        table.append([*people("bob"), ZOE], audit=lambda _: table.erase(WHERE).complete)
    assert ids(table) == ["ann"] and traces() == []


def test_branches_publish_or_fail_clearly(table):
    table.create_branch("idle")
    table.append(people("bob"), branch="staged")
    table.erase(WHERE)
    with pytest.raises(HistoryExpired, match="Stage the work again"):
        table.publish("staged")
    table.append(people("cat"), branch="idle")
    table.publish("idle")
    assert ids(table) == ["ann", "cat"] and ids(table, "staged") == ["ann", "bob"]


def test_write_keys_and_checkpoints_outlive_their_snapshots(table):
    table.append(people("bob"), consumed=table.checkpoint("api").advanced_to({"page": 7}))
    table.erase(WHERE)
    with pytest.raises(HistoryExpired, match="before an erasure"):
        table.append([*people("ann"), ZOE], run=Run("load"))
    assert table.checkpoint("api").value == {"page": 7} and ids(table) == ["ann", "bob"]


def companion_of(catalog, table):
    schema = pa.schema([("id", pa.string()), ("_batch", pa.string()), ("_extract", pa.bool_())])
    name = companion_name(table._handle.load(), "")
    companion = catalog.create_table(name, schema, properties={OWNER: str(table.uuid), COLUMNS: "[1]"})
    companion.append([{"id": KEY, "_batch": "b"}, {"id": "bob", "_batch": "b"}])
    return companion


def test_a_companion_is_erased_where_the_filter_binds(catalog, table, traces):
    companion = companion_of(catalog, table)
    (skipped,) = table.erase(WHERE).companions
    assert (skipped.table, skipped.skipped) == (companion.name, "It has no column 'email'.") and traces()
    table.rename_column("id", "person")
    (erased,) = table.erase(f"person = '{KEY}'").companions
    assert erased.erased_rows == 1 and rows(companion, "person") == ["bob"] and traces() == []


@pytest.mark.parametrize("purge", [False, True])
def test_a_companion_is_dropped_with_its_owner(catalog, table, traces, purge):
    companion_of(catalog, table)
    catalog.drop_table("db.t", purge=purge)
    assert catalog.list_tables() == [] and bool(traces()) is not purge


def test_a_namespace_is_checked_whole_before_any_table_changes(catalog, table, traces, isolated_home):
    companion, nested = companion_of(catalog, table), catalog.create_table("db.inner.u", SCHEMA)
    catalog.create_table("db.prices", pa.schema([("price", pa.int64())]))
    nested.append([ZOE])
    nested.create_tag("q1")
    before = every_byte(isolated_home)
    with pytest.raises(UnsafeOperation, match=r"db\.inner\.u .* the tag 'q1'"):
        catalog.erase("db", f"id = '{KEY}'")
    assert every_byte(isolated_home) == before
    nested.drop_tag("q1")
    results = catalog.erase("db", f"id = '{KEY}'")
    assert [(r.table, r.erased_rows, r.skipped) for r in results] == [
        ("db.prices", 0, "It has no column 'id'."),
        ("db.t", 1, None),
        ("db.inner.u", 1, None),
    ]
    assert results[1].companions[0].table == companion.name and traces() == [] and ids(nested) == []


def test_a_hadoop_table_goes_on_without_its_older_versions(tmp_path):
    table = load_catalog("folders", type="hadoop", warehouse=str(tmp_path / "lake")).create_table("db.t", SCHEMA)
    table.append([*people("ann"), ZOE])
    assert table.erase(WHERE).complete and holding(tmp_path / "lake", EMAIL, KEY) == []
    table.append(people("bob"))
    assert rows(duckdb_query(table), "id") == ["ann", "bob"] and not table.remove_orphan_files().changed
