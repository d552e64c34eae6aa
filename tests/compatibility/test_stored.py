"""Every version carries on from what each earlier format stored."""

import pytest

from iceberg_orchestrate import AlreadyWritten, CommitConflict, HistoryExpired, Run
from tests.compatibility.stored import (
    COUNTS,
    FEED,
    FORMATS,
    WAREHOUSE,
    dagster_tick,
    land,
    landed_files,
    restored,
    row,
    run_of,
    tied_rows,
)
from tests.steps import write
from tests.support import NOW, rows


@pytest.fixture(params=FORMATS)
def stored(request, tmp_path):
    with restored(request.param, tmp_path) as found:
        yield found


def test_run_tags_still_stop_a_retry(stored):
    source = stored[0].load_table("db.source")
    assert source.append(row(2, 2), run=run_of(2)).skipped
    assert not source.append(row(4, 4), run=run_of(4)).skipped
    assert rows(source, "n") == [1, 2, 3, 4]
    assert source.inspect.runs()["job"].to_pylist() == ["nightly/eu"] * 4


@pytest.mark.parametrize("name", ["db.in_summary", "db.in_mirror"])
def test_leases_hold_and_consumers_go_on_from_their_watermarks(stored, name):
    source, target = map(stored[0].load_table, ("db.source", name))
    source.append(row(4, 4))
    assert source.expire_snapshots(NOW).after.snapshots == 3
    batch = source.consumer("copy", into=target).poll()
    target.append(batch, consumed=batch)
    assert (rows(batch, "n"), rows(target, "n")) == ([3, 4], [1, 2, 3, 4])
    assert sorted(lag.snapshots_behind for lag in source.health().consumers) == [0, 2]


@pytest.mark.parametrize("archive", FORMATS[1:])
def test_branches_are_published_by_what_was_stored(archive, tmp_path):
    with restored(archive, tmp_path) as (catalog, _):
        table = catalog.load_table("db.branches")
        with pytest.raises(HistoryExpired):
            table.append(row(1, 1), run=run_of(1))
        assert table.overwrite(row(5, 666), "day = '2026-03-05'", branch="staged", run=Run("fix")).skipped
        table.publish("has-bad")
        table.append(row(5, 0), run=Run("same day"))
        with pytest.raises(CommitConflict):
            table.publish("staged")
        table.undo("same day")
        table.publish("staged")
        assert rows(table, "n") == [1, 2, 4, 5]


@pytest.mark.parametrize("archive", FORMATS[2:])
def test_checkpoints_and_drafts_mean_what_they_did(archive, tmp_path):
    with restored(archive, tmp_path) as (catalog, _):
        for table in map(catalog.load_table, ("db.pages", "db.expired_pages")):
            assert [table.checkpoint(name).value for name in ("api", "old")] == [{"page": 3}, None]
        for name in ("db.draft", "db.pages"):
            table = write(catalog, {"table": name, "evolve_schema": True}, [{"score": 0.5}]).table
            assert rows(table.scan("score > 0"), "score") == [0.5]


@pytest.mark.parametrize("archive", FORMATS[3:])
def test_written_keys_still_stop_a_retry(archive, tmp_path):
    with restored(archive, tmp_path) as (catalog, _):
        table = catalog.load_table("db.no_history")
        assert table.inspect.snapshots().num_rows == 1
        assert table.append(row(1, 1), run=run_of(1)).skipped


@pytest.mark.parametrize("archive", FORMATS[4:])
def test_merges_remember_and_a_consumer_goes_on_past_an_erasure(archive, tmp_path):
    with restored(archive, tmp_path) as (catalog, _):
        table, copy = map(catalog.load_table, ("db.merged", "db.merged_copy"))
        with pytest.raises(HistoryExpired):
            table.merge([], run=Run("feed"), **FEED)
        late = [(1, 4), (2, 4), (3, 2), (4, 4)]  # left out since, deleted since, older than the extract, and new
        table.merge([{"id": key, "lsn": lsn, "v": "late", "op": "u"} for key, lsn in late], **FEED)
        assert rows(table) == [(1, 6, "late"), (4, 4, "late")]
        batch = table.consumer("copy", into=copy, reads="changelog").poll()
        assert rows(batch, "id", "_change_type") == [(1, "DELETE"), (1, "INSERT"), (4, "INSERT")]


def test_sensors_go_on_from_their_cursors(stored, tmp_path):
    """Airflow's triggers are in tests/airflow_tests/inside/check_stored.py."""
    catalog, cursors = stored
    event = catalog.table("db.source").watcher().poll(cursors["watcher"]).event
    assert (event.reset, event.changes.partitions()) == (None, [{"day": "2026-03-03"}])
    assert [request.partition_key for request in dagster_tick(tmp_path, cursors["dagster"]).run_requests] == [
        "2026-03-03"
    ]


@pytest.mark.parametrize("archive", FORMATS[5:])
def test_loads_and_refreshes_go_on_from_what_they_had(archive, tmp_path):
    with restored(archive, tmp_path) as (catalog, _):
        land("a.csv", "id\n1\nbad\n"), land("b.csv", "id\n2\nworse\n")
        assert catalog.table("db.landed").append(landed_files()).added_rows == 1
        assert rows(catalog.table("db.landed__quarantine"), "text") == ["bad", "worse"]
        for count in (3, 100):
            assert catalog.table(f"db.queried_{count}").append(tied_rows(count)).snapshot_id is None
        with pytest.raises(AlreadyWritten):
            catalog.table("db.added").add_files([f"{WAREHOUSE}/old.parquet"])
        assert catalog.refresh("db.refreshed", COUNTS).strategy == "incremental"
        assert rows(catalog.table("db.refreshed")) == [(1, 1), (2, 1)]
