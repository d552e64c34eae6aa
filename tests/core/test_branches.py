"""Branches, tags, rollback, undo, and write-audit-publish."""

from datetime import timedelta

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    AlreadyExists,
    AuditFailed,
    CommitConflict,
    HistoryExpired,
    InvalidArgument,
    NoSuchSnapshot,
    Run,
    UnsafeOperation,
)
from tests.support import NOW, duckdb_query, metadata_of, pyiceberg_rows, pyiceberg_table, rows, unreferenced_files

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])


def day(number, *values):
    return pa.table({"day": [number] * len(values), "n": list(values)}, SCHEMA)


@pytest.fixture(params=[2, 3])
def table(catalog, request):
    table = catalog.create_table("db.t", SCHEMA, ["day"], format_version=request.param)
    table.append(day(1, 1), run=Run("first"))
    return table


def test_branches_and_tags_are_what_pyiceberg_sees(table):
    first = table.create_tag("v1", max_age=timedelta(days=1))
    table.create_branch("dev", retain_last=3)
    table.append(day(1, 2), branch="dev")
    table.append(day(1, 3), branch="made by the write")
    table.append(day(1, 4))
    theirs = pyiceberg_table(table)
    found = {name: rows(theirs.scan(snapshot_id=ref.snapshot_id), "n") for name, ref in theirs.refs().items()}
    assert found == {"v1": [1], "dev": [1, 2], "made by the write": [1, 3], "main": [1, 4]}
    assert found == {name: rows(table.scan(ref=name), "n") for name in found}
    assert (theirs.refs()["dev"].min_snapshots_to_keep, theirs.refs()["v1"].max_ref_age_ms) == (3, 86_400_000)
    assert table.create_tag("v1", first, max_age=timedelta(days=1)) == first


def test_mistakes_with_refs(table):
    table.create_tag("v1")
    table.append(day(1, 2))
    with pytest.raises(AlreadyExists, match="replace=True"):
        table.create_tag("v1")
    with pytest.raises(InvalidArgument, match="is a tag"):
        table.append(day(1, 3), branch="v1")
    with pytest.raises(InvalidArgument, match="drop_tag"):
        table.drop_branch("v1")
    with pytest.raises(NoSuchSnapshot, match="Did you mean 'v1'"):
        table.scan(ref="v11")
    with pytest.raises(InvalidArgument, match="not an ancestor"):
        table.rollback(table.append(day(1, 3), branch="dev").snapshot_id)
    assert table.create_tag("v1", replace=True) == table.snapshot().id
    assert not unreferenced_files(table)


def test_a_branch_of_an_empty_table_can_be_published(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    table.create_branch("dev")
    table.append(day(1, 1), branch="dev")
    assert rows(table) == []
    table.publish("dev")
    assert rows(pyiceberg_rows(table)) == [(1, 1)]


def test_a_rollback_takes_the_key_away_with_the_rows(table):
    first = table.snapshot().id
    table.append(day(1, 2), run=Run("r"))
    table.rollback(str(first))
    assert rows(pyiceberg_rows(table), "n") == [1]
    assert not table.append(day(1, 3), run=Run("r")).skipped
    assert rows(table, "n") == [1, 3]


def test_undo_passes_over_maintenance_and_refuses_to_lose_later_writes(table):
    table.append(day(1, 2), run=Run("bad", step="a"))
    table.overwrite(day(2, 3), "day = 2", run=Run("bad", step="b"))
    table.compact()
    table.append(day(1, 4), run=Run("later"))
    with pytest.raises(UnsafeOperation, match="1 later write.*'later'"):
        table.undo("bad")
    table.undo(Run("later"))
    with pytest.raises(UnsafeOperation):
        table.undo(Run("bad", step="a"))
    table.undo("bad")
    assert rows(pyiceberg_rows(table)) == [(1, 1)]
    with pytest.raises(NoSuchSnapshot):
        table.undo("bad")
    assert table.undo("first") is None
    assert rows(pyiceberg_rows(table)) == []


def test_undo_needs_the_snapshot_before(table):
    table.append(day(1, 2), run=Run("r"))
    table.expire_snapshots(NOW)
    with pytest.raises(HistoryExpired):
        table.undo("r")


def test_an_audit_sees_exactly_the_staged_snapshot_and_main_does_not(table):
    seen = []
    result = table.append(
        day(1, 2), run=Run("r"), audit=lambda s: seen.append((s.snapshot_id, rows(s, "n"), rows(table, "n")))
    )
    assert seen == [(result.snapshot_id, [1, 2], [1])]
    assert (table.snapshot().id, list(metadata_of(table).refs)) == (result.snapshot_id, ["main"])
    assert table.append(day(1, 2), run=Run("r"), audit=lambda _: False).skipped
    assert list(metadata_of(table).refs) == ["main"]


def test_a_failed_audit_leaves_main_untouched_and_the_rows_to_look_at(table):
    def no_twos(scan):
        assert 2 not in rows(scan, "n"), "found a two"

    head = table.snapshot().id
    with pytest.raises(
        AuditFailed, match="(?s)no_twos raised AssertionError: found a two.*<lambda> returned False"
    ) as failure:
        table.overwrite(day(1, 2), run=Run("r"), audit=[no_twos, lambda _: False, lambda _: True])
    assert table.snapshot().id == head
    assert rows(table.scan(ref=failure.value.branch), "n") == [2]
    assert not table.overwrite(day(1, 3), run=Run("r"), audit=no_twos).skipped


def test_an_audited_transaction_cannot_change_the_definition(table):
    with pytest.raises(InvalidArgument, match="cannot wait for an audit"), table.transaction(audit=bool) as changes:
        changes.drop_column("n")
    assert table.schema == SCHEMA


def test_history_is_whole_after_a_failed_first_audit_is_expired(catalog):
    table = catalog.create_table("db.new", SCHEMA)
    with pytest.raises(AuditFailed) as failure:
        table.append(day(1, 1), audit=lambda _: False)
    table.append(day(1, 2))
    table.drop_branch(failure.value.branch)
    table.expire_snapshots(NOW)
    assert rows(table.changes().appended(), "n") == [2]


def test_a_write_elsewhere_during_the_audit_is_kept(table):
    audits = []

    def check(scan):
        audits.append(rows(scan))
        table.append(day(2, 9))
        table.expire_snapshots(NOW)

    table.overwrite(day(1, 2), "day = 1", audit=check)
    table.expire_snapshots(NOW)
    assert audits == [[(1, 2)]]
    assert rows(duckdb_query(table)) == [(1, 2), (2, 9)]
    assert not unreferenced_files(table)


def test_a_write_to_the_same_rows_during_the_audit_means_a_second_audit(table):
    audits = []

    def check(scan):
        audits.append(rows(scan, "n"))
        if len(audits) == 1:
            table.append(day(1, 5, 6))

    table.overwrite(day(1, 2), "n < 6", audit=check)
    table.expire_snapshots(NOW)
    assert audits == [[2], [2, 6]]
    assert rows(duckdb_query(table), "n") == [2, 6]
    assert not unreferenced_files(table)


def test_a_twin_that_finishes_during_the_audit_wins(table):
    result = table.append(day(1, 2), run=Run("r"), audit=lambda _: table.append(day(1, 2), run=Run("r")))
    assert result.skipped
    assert rows(table, "n") == [1, 2]


def test_publishing_replays_onto_a_main_that_moved_and_carries_the_keys(table):
    table.append(day(1, 2), run=Run("a"), branch="dev")
    table.delete("n = 1", run=Run("b"), branch="dev")
    table.append(day(2, 3))
    assert table.publish("dev").added_rows == 1
    assert table.publish("dev").skipped
    assert table.append(day(1, 2), run=Run("a")).skipped
    assert rows(duckdb_query(table)) == [(1, 2), (2, 3)]
    assert table.snapshot().summary["total-records"] == "2"


def test_publishing_looks_for_the_key_on_the_target(table):
    table.append(day(1, 2), run=Run("r"), branch="dev")
    table.append(day(1, 2), run=Run("r"))
    assert table.publish("dev").skipped
    assert rows(table, "n") == [1, 2]


def test_publishing_refuses_when_main_changed_the_same_partition_or_the_branch_moved(table):
    table.append(day(3, 3), branch="dev")
    checked = table.overwrite(day(1, 2), "day = 1", branch="dev").snapshot_id
    table.append(day(1, 5))
    with pytest.raises(CommitConflict, match="Nothing was published"):
        table.publish("dev")
    table.append(day(4, 4), branch="dev")
    with pytest.raises(CommitConflict, match="moved on"):
        table.publish("dev", snapshot_id=checked)
    assert rows(table, "n") == [1, 5]
    assert not unreferenced_files(table)
