"""What must not happen silently: keys that were expired, second names, split transactions, clocks and counts."""

import shutil
import time
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from iceberg_orchestrate import AlreadyExists, HistoryExpired, Run
from iceberg_orchestrate.storage.locations import local_path
from tests.support import NOW, pyiceberg_catalog, pyiceberg_rows, rows

SCHEMA = pa.schema([("n", pa.int64())])


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA)


@pytest.mark.parametrize("generation", [0, 1, "cleared"])
def test_an_append_whose_key_we_expired_is_not_made_again(table, generation):
    for n in range(3):
        table.append({"n": [n]}, run=Run(f"day {n}"))
        table.create_tag("kept", replace=True) if n == 0 else table.expire_snapshots(NOW)
    for n in range(2):
        with pytest.raises(HistoryExpired, match="was appended to db.t before"):
            table.append({"n": [n]}, run=Run(f"day {n}", generation=generation))
    table.append({"n": [3]}, run=Run("day 3", generation=generation))
    table.append({"n": [0]}, run=Run("day 0", generation=2), on_rerun="append")
    assert rows(pyiceberg_rows(table)) == [0, 0, 1, 2, 3]


def test_a_key_that_was_rolled_back_is_not_remembered(table):
    table.append({"n": [0]})
    table.append({"n": [1]}, run=Run("r"))
    table.undo("r")
    table.append({"n": [2]})
    table.expire_snapshots(NOW)
    assert table.append({"n": [1]}, run=Run("r")).added_rows == 1


def test_a_re_run_after_another_engines_expiry_warns_or_refuses(catalog, table, caplog):
    first = table.append({"n": [0]}, run=Run("r")).snapshot_id
    table.append({"n": [1]})
    pyiceberg_catalog(catalog).load_table("db.t").maintenance.expire_snapshots().by_id(first).commit()
    with pytest.raises(HistoryExpired, match="not known whether"):
        table.append({"n": [0]}, run=Run("r", generation=1), on_rerun="error")
    table.append({"n": [2]}, run=Run("s", generation=1))
    assert "not known whether '//s//' was appended" in caplog.text


def test_a_live_table_cannot_be_registered_again_from_any_of_its_files(catalog, table, tmp_path):
    earlier = table.metadata_location
    table.append({"n": [1]})
    copy = shutil.copy(local_path(table.metadata_location), tmp_path / "copy.metadata.json")
    for location in (earlier, local_path(table.metadata_location), copy):
        with pytest.raises(AlreadyExists, match="as 'db.t'"):
            catalog.register_table("other.deep.t", location)
    assert catalog.list_tables() == ["db.t"]
    latest = table.metadata_location
    catalog.drop_table("db.t")
    assert rows(catalog.register_table("other.t", latest)) == [1]


@pytest.mark.parametrize("writer", ["transaction", "publish", "pyiceberg"])
@pytest.mark.parametrize("branch", ["main", "dev"])
def test_a_batch_never_ends_inside_a_commit(catalog, table, writer, branch):
    if (writer, branch) == ("publish", "dev"):
        writer = "transaction"  # only main has a log that shows a publish
    target = catalog.create_table("db.copy", SCHEMA)
    table.append({"n": [1]}, branch=branch)
    consumer = table.consumer("c", into=target, reads="partitions", max_rows=1, branch=branch)
    target.overwrite(batch := consumer.poll(), consumed=batch)
    table.append({"n": [2]}, branch=branch)
    if writer == "transaction":
        with table.transaction(branch=branch) as changes:
            changes.delete("n = 1")
            changes.append({"n": [10]})
    elif writer == "publish":
        table.delete("n = 1", branch="staging")
        table.append({"n": [10]}, branch="staging")
        table.publish("staging")
    else:
        theirs = pyiceberg_catalog(catalog).load_table("db.t")
        theirs.overwrite(pa.table({"n": [10]}), "n = 1", branch=branch)
    table.append({"n": [3]}, branch=branch)
    seen = []
    while batch := consumer.poll():
        seen.append(rows(batch))
        target.overwrite(batch, consumed=batch)
    assert seen == [[1, 2], [2, 10], [2, 3, 10]]


def test_a_clock_far_ahead_is_reported(table, monkeypatch, caplog):
    table.append({"n": [0]})
    assert table.health().healthy
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda real=time.time_ns: real() + 30 * 86_400 * 10**9)
        table.append({"n": [1]})
    for act in (lambda: table.append({"n": [2]}), lambda: table.scan(as_of=datetime.now(UTC))):
        caplog.clear()
        act()
        assert "in the future" in caplog.text
    assert [finding.kind for finding in table.health().findings] == ["clock"]


def test_lag_and_events_count_the_rows_that_changed(catalog, table):
    table.add_column("v", "long")
    table.append({"n": range(1000)})
    target = catalog.create_table("db.copy", table.schema)
    consumer = table.consumer("c", into=target, reads="partitions", max_rows=10)
    target.overwrite(batch := consumer.poll(), consumed=batch)
    cursor = table.watcher().cursor_now()
    table.overwrite({"n": [1]}, "n = 1")
    table.upsert({"n": [2, 3], "v": [1, 1]}, on=["n"])
    table.delete("n >= 996")
    assert table.health().consumers[0].rows_behind == 1 + 2 + 4
    event = table.watcher().poll(cursor).event.to_json()
    assert [event[f"{kind}_rows"] for kind in ("added", "updated", "deleted")] == [1, 2, 5]
    assert table.watcher(min_rows=4).poll(cursor).event is None
    assert consumer.poll().snapshot_id == table.snapshot().id


def test_a_published_compaction_adds_no_rows(table):
    for n in range(2):
        table.append({"n": [n]}, branch="dev")
    table.compact(branch="dev")
    result = table.publish("dev")
    assert (result.added_rows, result.deleted_rows) == (2, 0)


def test_replacing_rows_with_nothing_warns(table, caplog):
    table.append({"n": [1, 2]})
    table.overwrite([], "n = 9")
    table.delete("n = 1")
    assert not caplog.records
    table.overwrite([])
    assert "replaced 1 row(s) with nothing" in caplog.text
