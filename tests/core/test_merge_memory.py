"""What merges remember, through everything that can happen to a table."""

from datetime import timedelta

import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, CommitConflict, MaintenancePolicy, Run, StorageError, UnsafeOperation
from iceberg_orchestrate.steps.step import Step
from iceberg_orchestrate.write.merge import memory
from tests.core.faults import intercept
from tests.core.test_merge import FEED, SCHEMA, drop, put
from tests.steps import output
from tests.support import NOW, pyiceberg_catalog, pyiceberg_rows, rows, snapshots_of


@pytest.fixture
def table(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    table.merge([put(0, 1)], **FEED)
    return table


def companion(catalog):
    (name,) = (name for name in catalog.list_tables("db") if "__state_" in name)
    return catalog.table(name)


def lets_in(table, key, lsn=1, **options):
    return table.merge([put(key, lsn)], **FEED, **options).added_rows == 1


def before_our_commit(rival):
    """The companion's commit comes first, and is not the one to race."""
    pending = [rival]

    def hook(name, argument, moment):
        if (name, moment) == ("write", "before") and "/snap-" in argument and "__state_" not in argument and pending:
            pending.pop()()

    return intercept(hook)


def test_a_delete_outlasts_maintenance_a_rename_and_a_change_of_the_key_column(catalog, table):
    assert table.merge([drop(1, 5)], **FEED).snapshot_id is None
    assert not table.changes(snapshots_of(table)[0].id)
    table.append([{"id": 9}])
    catalog.maintain("db")
    table.expire_snapshots(NOW, retain_last=1)
    table.rename_column("id", "key")
    table = catalog.rename_table("db.t", "other.renamed")
    for lsn, added in ((4, 0), (6, 1)):
        assert table.merge([{"key": 1, "lsn": lsn, "v": "x"}], "key", order_by="lsn").added_rows == added
    assert rows(pyiceberg_rows(companion(catalog)), "key", "lsn") == [(1, 5)]


def test_maintenance_and_erasure_of_the_table_reach_its_companion(catalog, table):
    for key in range(1, 7):
        table.merge([drop(key, 5)], **FEED)
    (report,) = table.maintain(MaintenancePolicy(older_than=NOW, strategy="sort", sort_by=["v"])).companions
    assert (report.before.data_files, report.after.data_files, report.after.snapshots) == (6, 1, 1)
    assert table.erase("id = 3").companions[0].erased_rows == 1
    assert table.erase("v = 'x'").companions[0].skipped
    assert [lets_in(table, key) for key in (2, 3, 4)] == [False, True, False]
    catalog.drop_table("db.t")
    assert catalog.list_tables("db") == []


def test_a_failed_merge_that_widened_the_key_leaves_it_readable(catalog):
    def fails_for_the_table(name, argument, moment):
        if name == "write" and "/snap-" in argument and "__state_" not in argument:
            raise StorageError("injected")

    table = catalog.create_table("db.t", SCHEMA.set(0, pa.field("id", pa.int32())))
    table.merge([drop(1, 5)], **FEED)
    with intercept(fails_for_the_table), pytest.raises(StorageError):
        table.merge([drop(2**40, 5)], evolve_schema=True, **FEED)
    table.merge([drop(2, 5)], **FEED)
    companion(catalog).compact()
    assert table.schema.field("id").type == pa.int32()
    assert rows(pyiceberg_rows(companion(catalog)), "id") == [1, 2, 2**40]
    assert [lets_in(table, key) for key in (1, 2, 3)] == [False, False, True]


def test_many_batches_become_few_and_none_is_lost(catalog, table):
    for key in range(1, 21):
        table.merge([drop(key, 5)], **FEED)
    assert max(len(value) for value in table.snapshot().summary.values()) < 1_200
    assert table.merge([put(key, 4) for key in range(1, 22)], **FEED).added_rows == 1


def test_it_is_forgotten_after_its_time(catalog, table, monkeypatch):
    def in_days(days):
        monkeypatch.setattr(memory, "now_ms", lambda: start + timedelta(days=days) // timedelta(milliseconds=1))

    start = memory.now_ms()
    table.merge([drop(1, 5), drop(2, 5)], **FEED)
    in_days(29)
    table.merge([drop(3, 5)], **FEED)
    assert not lets_in(table, 1)
    in_days(33)
    table.merge([drop(4, 5)], **FEED)
    assert (lets_in(table, 1), lets_in(table, 3)) == (True, False)
    assert rows(companion(catalog), "id") == [3, 4]
    table.set_properties({"orchestrate.merge.remember-ms": 86_400_000})
    assert (lets_in(table, 3), lets_in(table, 4)) == (True, False)


@pytest.mark.parametrize(
    "go_back",
    [
        lambda catalog, table, start: table.undo("r"),
        lambda catalog, table, start: table.rollback(start),
        lambda catalog, table, start: (
            pyiceberg_catalog(catalog).load_table("db.t").manage_snapshots().rollback_to_snapshot(start).commit()
        ),
    ],
    ids=["undo", "rollback", "another engine's"],
)
def test_it_goes_back_with_the_table(catalog, table, go_back):
    table.merge([drop(1, 5)], **FEED)
    start = table.snapshot().id
    table.merge([drop(2, 5)], run=Run("r"), **FEED)
    go_back(catalog, table, start)
    assert (lets_in(table, 1), lets_in(table, 2)) == (False, True)


def test_a_failed_audit_remembers_nothing(table):
    with pytest.raises(AuditFailed):
        table.merge([drop(1, 5)], audit=lambda scan: False, **FEED)
    table.merge([drop(2, 5)], audit=lambda scan: True, **FEED)
    assert (lets_in(table, 1), lets_in(table, 2)) == (True, False)


@pytest.mark.parametrize("audit", [None, lambda scan: True])
def test_a_rivals_delete_of_a_key_without_a_row_stops_our_older_insert(table, audit):
    with before_our_commit(lambda: table.merge([drop(1, 5), drop(3, 5)], **FEED)):
        table.merge([put(1, 4), drop(2, 5)], audit=audit, **FEED)
    assert table.merge([put(key, 4) for key in (1, 2, 3)], **FEED).snapshot_id is None
    assert rows(table, "id") == [0]


def test_a_rivals_delete_during_the_audit(table):
    seen = []

    def audit(scan):
        seen.append(rows(scan, "id"))
        table.merge([drop(1, 5)], **FEED)

    table.merge([put(1, 4), put(2, 4)], audit=audit, **FEED)
    assert seen == [[0, 1, 2], [0, 2]] and rows(table, "id") == [0, 2]


def test_a_rivals_other_deletes_do_not_make_us_write_again(table, calls):
    with before_our_commit(lambda: table.merge([drop(3, 5)], **FEED)):
        table.merge([put(1, 4), drop(2, 5)], **FEED)
    assert len([path for name in ("write", "open_output") for path in calls.paths(name, ".parquet")]) == 3
    assert (lets_in(table, 2), lets_in(table, 3)) == (False, False)


def test_it_belongs_to_its_branch_until_that_is_published(table):
    table.merge([drop(1, 5), drop(2, 5)], branch="staging", **FEED)
    assert not lets_in(table, 1, branch="staging")
    table.append([{"id": 9}])
    table.publish("staging")
    table.merge([drop(3, 5)], branch="other", **FEED)
    assert (lets_in(table, 2), lets_in(table, 3)) == (False, True)


@pytest.mark.parametrize(("staged", "on_main"), [(put(1, 4), drop(1, 5)), (drop(1, 5), put(1, 4))])
def test_a_staged_merge_that_main_has_overtaken_is_staged_again(table, staged, on_main):
    table.merge([staged], branch="staging", run=Run("r"), **FEED)
    table.merge([on_main], **FEED)
    with pytest.raises(CommitConflict):
        table.publish("staging")
    table.merge([staged], branch="staging", run=Run("r", generation=1), **FEED)
    table.publish("staging")
    assert not lets_in(table, 1) and rows(table, "id") == [0]


def refresh(catalog, table):
    step = Step(lambda: [output(catalog, **FEED)], full_refresh=True)
    step.consume(step.checkpoint("feed").advanced_to(1))
    count = len(snapshots_of(table))
    step.commit([(step.outputs[0], [put(7, 1), put(7, 2), drop(2, 5)])])
    assert rows(table) == [(7, 2, "x")] and len(snapshots_of(table)) == count + 1
    assert not lets_in(table, 2)


@pytest.mark.parametrize(
    "start_again", [lambda _, table: table.overwrite([{"id": 7}]), lambda _, table: table.delete("true"), refresh]
)
def test_replacing_all_rows_clears_it(catalog, table, start_again):
    table.merge([drop(1, 5)], **FEED)
    table.overwrite([], "id = 1")
    assert not lets_in(table, 1)
    start_again(catalog, table)
    assert lets_in(table, 1)


def test_a_later_attempt_takes_back_what_the_earlier_one_remembered(catalog, table):
    outputs = [output(catalog, name, run=Run("r"), **FEED) for name in ("db.t", "db.second")]
    for key, after in ((1, None), (2, "retry")):
        Step(lambda: outputs, commits_together=False).commit([(outputs[0], [drop(key, 5)])], after=after)
    assert (lets_in(table, 1), lets_in(table, 2)) == (True, False)


def test_two_merges_in_one_transaction(table):
    with table.transaction() as change:
        change.merge([drop(1, 5)], **FEED)
        change.merge([put(1, 4), drop(2, 5)], **FEED)
    assert not lets_in(table, 2) and rows(table, "id") == [0]


def test_a_dropped_companion_is_an_error_with_a_way_on(catalog, table):
    table.merge([drop(1, 5)], **FEED)
    catalog.drop_table(companion(catalog).name)
    with pytest.raises(UnsafeOperation, match=r"was dropped.*orchestrate\.merge\.remember-ms=0"):
        lets_in(table, 1)
    table.set_properties({"orchestrate.merge.remember-ms": 0})
    table.merge([drop(2, 5)], **FEED)
    assert catalog.list_tables("db") == ["db.t"]
    table.set_properties({"orchestrate.merge.remember-ms": None})
    table.merge([drop(3, 5)], **FEED)
    assert [lets_in(table, key) for key in (1, 2, 3)] == [True, True, False]


def test_on_a_catalog_that_keeps_no_history(catalog):
    table = catalog.create_table("db.t", SCHEMA, properties={"orchestrate.history": False})
    for event in (drop(1, 5), put(2, 1), drop(3, 5), put(4, 1)):
        table.merge([event], **FEED)
        table.expire_snapshots(NOW, retain_last=1)
    assert (lets_in(table, 1), lets_in(table, 3)) == (False, False)
