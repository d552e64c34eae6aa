"""A checkpoint is committed with its rows, only from the value that was read, and goes wherever they go."""

from datetime import datetime

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    AuditFailed,
    CommitConflict,
    CommitUnknown,
    ConsumerGap,
    InvalidArgument,
    Run,
    UnsafeOperation,
)
from tests.core.faults import answer_lost, just_before_commit
from tests.support import NOW, pyiceberg_catalog, pyiceberg_rows, rows, snapshots_of


@pytest.fixture
def table(catalog):
    return catalog.create_table(
        "db.t", pa.schema([("n", pa.int64())]), properties={"commit.status-check.min-wait-ms": 0}
    )


def load_page(table, branch="main", **options):
    """Page n has the one row n."""
    mark = table.checkpoint("api", branch=branch)
    page = (mark.value or {"page": 0})["page"] + 1
    return table.append([{"n": page}], consumed=mark.advanced_to({"page": page}), branch=branch, **options)


def state(table, branch="main"):
    head = table.snapshot(ref=branch)
    return table.checkpoint("api", branch=branch).value, rows(pyiceberg_rows(table, snapshot_id=head.id))


def test_one_run_commits_page_after_page(catalog, table):
    assert catalog.table("db.not_yet").checkpoint("api").value is None
    for _ in range(3):
        load_page(table, run=Run("r"))
    assert state(table) == ({"page": 3}, [1, 2, 3])
    assert table.checkpoint("another").value is None


@pytest.mark.parametrize("value", [0, "", False, [], {"a": [1, 2.5, None], "é@/": 2**63}, None])
def test_any_json_comes_back_as_it_was(table, value):
    table.append([], consumed=table.checkpoint("a/b@c").advanced_to("before"))
    table.append([], consumed=table.checkpoint("a/b@c").advanced_to(value))
    found = table.checkpoint("a/b@c").value
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize("value", [datetime(2026, 1, 1), float("nan"), {1: 2}, b"x", 2**64, {1, 2}, "x" * 20_000])
def test_what_would_come_back_otherwise_is_refused(table, value):
    with pytest.raises(InvalidArgument, match="checkpoint 'api'"):
        table.checkpoint("api").advanced_to(value)


def test_a_value_that_is_changed_in_place_still_moves_from_the_stored_one(table):
    load_page(table)
    mark = table.checkpoint("api")
    value = mark.value
    value["page"] = 2
    table.append([{"n": 2}], consumed=mark.advanced_to(value))
    assert state(table) == ({"page": 2}, [1, 2])


def test_a_twin_is_skipped_and_a_stale_writer_is_refused(table):
    mark = table.checkpoint("api")
    with just_before_commit(lambda: load_page(table)):
        assert table.append([{"n": 1}], consumed=mark.advanced_to({"page": 1})).skipped
    with pytest.raises(CommitConflict, match="checkpoint 'api' in db.t has moved"):
        table.append([{"n": 1}, {"n": 2}], consumed=mark.advanced_to({"page": 2}))
    load_page(table)
    with pytest.raises(CommitConflict):  # the same value, reached from another: these are not the same rows
        table.append([{"n": 1}, {"n": 2}], consumed=mark.advanced_to({"page": 2}))
    assert state(table) == ({"page": 2}, [1, 2])


def test_a_checkpoint_that_stays_leaves_the_write_to_its_run(table, caplog):
    load_page(table)
    count = len(snapshots_of(table))
    assert table.append([], consumed=table.checkpoint("api").advanced_to({"page": 1})).snapshot_id is None
    assert len(snapshots_of(table)) == count
    for _retry in range(2):
        table.append([{"n": 9}], consumed=table.checkpoint("api"), run=Run("r"))
    assert state(table) == ({"page": 1}, [1, 9])
    assert "did not move" in caplog.text
    stale = table.checkpoint("api")
    load_page(table)
    with pytest.raises(CommitConflict):
        table.append([{"n": 10}], consumed=stale)


def test_it_moves_only_with_a_commit(table):
    with pytest.raises(AuditFailed):
        load_page(table, audit=lambda _: False)
    assert table.checkpoint("api").value is None
    with answer_lost(CommitUnknown):
        load_page(table)
    load_page(table, audit=lambda _: True)
    assert state(table) == ({"page": 2}, [1, 2])


@pytest.mark.parametrize("by", ["us", "pyiceberg"])
def test_it_outlives_the_snapshot_that_holds_it(catalog, table, by):
    load_page(table)
    load_page(table)
    table.compact()
    if by == "us":
        table.expire_snapshots(NOW)
    else:
        old = [snapshot.id for snapshot in snapshots_of(table)[:-1]]
        pyiceberg_catalog(catalog).load_table("db.t").maintenance.expire_snapshots().by_ids(old).commit()
    assert len(snapshots_of(table)) == 1
    load_page(table)
    assert state(table) == ({"page": 3}, [1, 2, 3])


@pytest.mark.parametrize("by", ["us", "pyiceberg"])
def test_it_goes_back_with_a_rollback(catalog, table, by):
    first = load_page(table).snapshot_id
    load_page(table)
    if by == "us":
        table.rollback(first)
    else:
        pyiceberg_catalog(catalog).load_table("db.t").manage_snapshots().rollback_to_snapshot(first).commit()
    assert state(table) == ({"page": 1}, [1])
    table.append([{"n": 0}])
    table.expire_snapshots(NOW)
    load_page(table)
    assert state(table) == ({"page": 2}, [0, 1, 2])


def test_it_belongs_to_a_branch_and_is_published_with_it(table):
    load_page(table)
    load_page(table, "x")
    load_page(table, "y")
    assert (state(table), state(table, "x")) == (({"page": 1}, [1]), ({"page": 2}, [1, 2]))
    with pytest.raises(InvalidArgument, match="branch 'main'"):
        table.append([], branch="x", consumed=table.checkpoint("api").advanced_to(1))
    table.append([{"n": 0}])
    table.publish("x")
    with pytest.raises(CommitConflict, match="has also advanced"):
        table.publish("y")
    assert state(table) == ({"page": 2}, [0, 1, 2])


@pytest.mark.parametrize("made", ["before", "after"])
def test_a_branch_that_left_main_before_its_first_value_has_none_also_after_expiry(table, made):
    start = table.append([{"n": 0}]).snapshot_id
    steps = [lambda: table.create_branch("x", start), lambda: load_page(table)]
    for step in steps if made == "before" else steps[::-1]:
        step()
    for _ in range(2):
        table.append([{"n": 0}], branch="x")
    table.expire_snapshots(NOW)
    load_page(table, "x")
    assert state(table, "x") == ({"page": 1}, [0, 0, 0, 1])
    table.drop_branch("x")
    assert not [key for key in table.properties if key.endswith("@x")]


def test_a_lost_one_is_never_guessed_and_a_full_refresh_recovers(catalog, table):
    load_page(table)
    table.compact(min_input_files=1, strategy="sort", sort_by=["n"])
    start = table.snapshot().id
    table.expire_snapshots(NOW)
    lost = load_page(table).snapshot_id
    theirs = pyiceberg_catalog(catalog).load_table("db.t")
    theirs.manage_snapshots().rollback_to_snapshot(start).commit()
    theirs.maintenance.expire_snapshots().by_id(lost).commit()
    with pytest.raises(ConsumerGap, match="full_refresh=True"):
        table.checkpoint("api")
    mark = table.checkpoint("api", full_refresh=True)
    with pytest.raises(UnsafeOperation, match="Overwrite"):
        table.append([{"n": 1}], consumed=mark.advanced_to({"page": 1}))
    table.overwrite([{"n": 1}], consumed=mark.advanced_to({"page": 1}))
    assert (mark.value, state(table)) == (None, ({"page": 1}, [1]))


def test_going_back_to_none_is_warned_of(catalog, caplog):
    table = catalog.create_table("db.pages", pa.schema({"id": pa.int64()}))
    table.append([{"id": 1}], consumed=table.checkpoint("api").advanced_to("page 2"))
    assert not caplog.messages
    table.append([{"id": 2}], consumed=table.checkpoint("api").advanced_to(None))
    assert "goes back to None" in caplog.text and table.checkpoint("api").value is None
