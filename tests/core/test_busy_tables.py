"""A retry reads only what arrived since the last attempt, and redoes only what that touches."""

import pyarrow as pa
import pytest

from iceberg_orchestrate.commit import manifest_layout
from tests.core.faults import just_before_commit
from tests.support import NOW, duckdb_query, metadata_of, rows, unreferenced_files

SCHEMA = pa.schema([("id", pa.int64()), ("v", pa.int64())])


@pytest.fixture(params=["copy-on-write", "merge-on-read"])
def table(catalog, request):
    properties = dict.fromkeys(["write.delete.mode", "write.merge.mode"], request.param)
    table = catalog.create_table(
        "db.t", SCHEMA, properties=properties | {"commit.retry.max-wait-ms": 0}, format_version=3
    )
    for start in (0, 10):
        table.append({"id": range(start, start + 10), "v": [0] * 10})
    return table


WRITES = {
    "upsert": lambda table, **options: table.upsert({"id": [5, 15], "v": [1, 1]}, on=["id"], **options),
    "delete": lambda table, **options: table.delete("id in (5, 15)", **options),
    "overwrite": lambda table, **options: table.overwrite({"id": [5], "v": [1]}, "id in (5, 15)", **options),
}


def append_around(table):
    """Its statistics span every key, and it holds none of them."""
    table.append({"id": [-1, 99], "v": [0, 0]})


@pytest.mark.parametrize("write", WRITES)
def test_appends_of_other_rows_are_read_once_and_cause_no_rewrite(table, calls, write):
    marks = []

    def rival():
        marks.append(len(calls))
        append_around(table)
        del calls[marks[-1] :]

    with just_before_commit(rival, 3):
        WRITES[write](table)
    retries = type(calls)(calls[marks[0] :])
    assert len(retries.paths("open_input")) == len(set(retries.paths("open_input"))) == 3
    assert not retries.paths("open_output") and not retries.paths("write", "-m")
    changed = {"upsert": [(5, 1), (15, 1)], "delete": [], "overwrite": [(5, 1)]}[write]
    assert [row for row in rows(duckdb_query(table)) if row[0] in (5, 15)] == changed
    assert not unreferenced_files(table)


def test_more_lost_races_than_the_limit_on_recomputing(table, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    with just_before_commit(lambda: append_around(table), 105):
        assert WRITES["upsert"](table).updated_rows == 2


@pytest.mark.parametrize("write", WRITES)
def test_nor_do_they_cause_another_audit(table, write):
    audits = []
    WRITES[write](table, audit=lambda _: audits.append(append_around(table)))
    assert len(audits) == 1


@pytest.mark.parametrize("write", WRITES)
def test_only_the_file_that_a_rival_touched_is_read_again(table, calls, write):
    (untouched,) = table.scan("id = 5").plan_files()

    def rival():
        table.delete("id = 16")
        calls.clear()

    with just_before_commit(rival):
        WRITES[write](table)
    assert calls.paths("open_input") and untouched.path not in calls.paths("open_input")
    expected = {n: 0 for n in range(20) if n not in (5, 15, 16)}
    expected |= {"upsert": {5: 1, 15: 1}, "delete": {}, "overwrite": {5: 1}}[write]
    assert rows(duckdb_query(table)) == sorted(expected.items())
    table.expire_snapshots(NOW)
    assert not unreferenced_files(table)


def test_an_appended_row_with_the_key_is_updated_and_not_inserted_again(table):
    with just_before_commit(lambda: table.append({"id": [50], "v": [0]})):
        result = table.upsert({"id": [5, 50], "v": [1, 1]}, on=["id"])
    assert (result.added_rows, result.updated_rows) == (0, 2)
    assert rows(duckdb_query(table, "SELECT * FROM t WHERE id IN (5, 50)")) == [(5, 1), (50, 1)]


@pytest.mark.parametrize("action", ["compact", "rewrite_manifests", "publish"])
def test_maintenance_and_publishing_lay_out_their_manifests_once(table, monkeypatch, action):
    table.append({"id": [50], "v": [0]}, branch="dev")
    append_around(table)
    drafts, real = [], manifest_layout.Draft
    monkeypatch.setattr(manifest_layout, "Draft", lambda entries: (drafts.append(entries), real(entries))[1])
    counts = []

    def rival():
        counts.append(len(drafts))
        append_around(table)
        drafts.pop()

    with just_before_commit(rival, 3):
        getattr(table, action)(*["dev"] * (action == "publish"))
    assert counts == [len(drafts)] * 3 and drafts
    assert duckdb_query(table).num_rows == 28 + (action == "publish")


def test_a_transactions_new_spec_is_not_confused_with_a_rivals(catalog):
    table = catalog.create_table("db.plain", SCHEMA)
    table.append({"id": [1, 2], "v": [7, 8]})
    with just_before_commit(lambda: table.set_partitioning(["v"])), table.transaction() as changes:
        changes.set_partitioning(["id"])
        changes.delete("id = 1")
    assert [task.file.spec_id for task in table.scan()._tasks()] == [metadata_of(table).spec.id]
    assert rows(duckdb_query(table, "SELECT * FROM t WHERE v = 8")) == [(2, 8)]
