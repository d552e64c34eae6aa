"""Flink's two sinks beside this library's jobs. Flink reads the rows back."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from iceberg_orchestrate import MaintenancePolicy
from tests.support import NOW, files_on_disk, rows
from tests.wide.jobs import SCHEMA, data, run_main_jobs

SINKS = ("FlinkSink", "IcebergSink")
NO_RETENTION = MaintenancePolicy(older_than=NOW, min_input_files=2, max_manifests=1, remove_orphans=True)
UNPROTECTED = {"orchestrate.flink.max-idle-ms": 0}


def agreed(flink, table):
    found = flink.read(table)
    assert found == rows(table)
    return found


def age_files(table, days):
    for path in files_on_disk(table):
        os.utime(path, (time.time() - days * 86_400,) * 2)


def temporary_manifests(table, job):
    return [path for path in files_on_disk(table, ".avro") if Path(path).name.startswith(job)]


@pytest.mark.parametrize(("version", "sink"), [(2, "FlinkSink"), (3, "IcebergSink")])
def test_the_main_jobs(lake, flink, name, version, sink):
    def insert(name, values):
        flink.start(lake.table(name), sink, resume=checkpoints[-1])
        checkpoints.append(flink.commit(lake.table(name), values))
        flink("cancel", lake.table(name))

    checkpoints = [None]
    vectors = {"write.delete.mode": "merge-on-read", "write.merge.mode": "merge-on-read"} if version == 3 else {}
    run_main_jobs(
        lake, name, lambda name: flink.read(lake.table(name)), insert, format_version=version, properties=vectors
    )


def stopped_and_maintained(lake, flink, name, sink, upsert=False, **options):
    """A table, and the job's last checkpoint that carried data. An empty one came after that."""
    table = lake.create_table(name, SCHEMA, **options)
    table.set_properties({"flink.max-continuous-empty-commits": 1})
    flink.start(table, sink, upsert)
    flink.commit(table, [(1, 1, "a")])
    checkpoint = flink.commit(table, [(2, 1, "b")])
    flink.commit(table, [])
    flink("cancel", table)
    table.append(data((3, 1, "ours")))
    return table, checkpoint, table.maintain(NO_RETENTION)


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.parametrize(("version", "upsert"), [(2, False), (2, True), (3, False), (3, True)])
def test_a_job_resumes_after_maintenance(lake, flink, name, sink, version, upsert):
    table, checkpoint, report = stopped_and_maintained(lake, flink, name, sink, upsert, format_version=version)
    assert report.after.data_files == 1 and "for Flink job" in str(report)
    assert any(action.expired_snapshots for action in report.actions) != (version == 3 and upsert)
    flink.start(table, sink, upsert, resume=checkpoint)
    flink("checkpoint", table)  # it has the number of the empty one
    flink.commit(table, [(2, 1, "x"), (2, 1, "B")] if upsert else [(4, 1, "d")])
    flink("cancel", table)
    last = [(2, 1, "B"), (3, 1, "ours")] if upsert else [(2, 1, "b"), (3, 1, "ours"), (4, 1, "d")]
    assert agreed(flink, table) == [(1, 1, "a"), *last]


@pytest.mark.parametrize("sink", SINKS)
def test_without_the_hold_it_cannot_resume(lake, flink, name, sink):
    table, checkpoint, report = stopped_and_maintained(lake, flink, name, sink, properties=UNPROTECTED)
    assert report.after.snapshots == 1
    with pytest.raises(RuntimeError, match="NotFoundException.*avro"):
        flink.start(table, sink, resume=checkpoint)


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.parametrize("protected", [True, False])
def test_a_savepoint_keeps_its_uncommitted_files(lake, flink, name, sink, protected):
    table = lake.create_table(name, SCHEMA, properties={} if protected else UNPROTECTED)
    flink.start(table, sink, upsert=True)
    flink.commit(table, [(1, 1, "a"), (2, 1, "b")])
    flink("send", table, rows=[(1, 1, "A"), (3, 1, "x"), (3, 1, "c")])
    savepoint = flink("savepoint", table)
    flink("cancel", table)
    assert rows(table, "note") == ["a", "b"]
    table.append(data((4, 1, "ours")))
    age_files(table, days=6)
    table.maintain(NO_RETENTION)
    if not protected:
        with pytest.raises(RuntimeError, match="NotFoundException.*avro"):
            flink.start(table, sink, upsert=True, resume=savepoint)
        return
    flink.start(table, sink, upsert=True, resume=savepoint)
    flink.commit(table, [(5, 1, "e")])
    flink("cancel", table)
    assert [note for _, _, note in agreed(flink, table)] == ["A", "b", "c", "ours", "e"]


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.parametrize("protected", [True, False])
def test_a_job_that_died_before_it_deleted_a_manifest_doubles_no_row(lake, flink, name, tmp_path, sink, protected):
    table = lake.create_table(name, SCHEMA, properties={} if protected else UNPROTECTED)
    job = flink.start(table, sink)
    flink("send", table, rows=[(1, 1, "a")])
    savepoint = flink("savepoint", table)
    [manifest] = temporary_manifests(table, job)
    shutil.copy(manifest, tmp_path / "manifest")
    flink.commit(table, [(2, 1, "b")])
    flink("cancel", table)
    shutil.copy(tmp_path / "manifest", manifest)
    table.delete("id = 2")  # the feed will send it again, since the savepoint is older
    table.maintain(NO_RETENTION)
    if protected:
        flink.start(table, sink, resume=savepoint)
        flink("checkpoint", table)
        flink.commit(table, [(3, 1, "c")])
        flink("cancel", table)
    else:
        with pytest.raises(RuntimeError, match="NotFoundException.*avro"):
            flink.start(table, sink, resume=savepoint)
    assert [number for number, _, _ in agreed(flink, table)] == ([1, 2, 3] if protected else [1])


@pytest.mark.parametrize("sink", SINKS)
@pytest.mark.parametrize("version", [2, 3])
def test_maintenance_beside_a_job_that_upserts(lake, flink, name, sink, version):
    table, stop = lake.create_table(name, SCHEMA, format_version=version), threading.Event()

    def maintain():
        actions = []
        while not stop.wait(0.05):
            actions += table.maintain(NO_RETENTION).actions
        return actions

    expected = {}
    flink.start(table, sink, upsert=True)
    with ThreadPoolExecutor() as pool:
        maintenance = pool.submit(maintain)
        try:
            for turn in range(15):
                # A key that comes twice in one checkpoint gives a position delete, or a deletion vector.
                changes = [(turn, 1, "first"), (turn, 1, "new"), (turn // 2, 1, f"changed in {turn}")]
                expected |= {row[0]: row for row in changes}
                flink.commit(table, changes)
        finally:
            stop.set()
    flink("cancel", table)
    done = {action.action for action in maintenance.result() if action.changed}
    assert "compact" in done and ("expire_snapshots" in done) == (version == 2)
    assert agreed(flink, table) == sorted(expected.values())


@pytest.mark.parametrize("version", [2, 3])
def test_upserts_between_the_rewrite_and_its_commit_still_apply(lake, flink, name, version):
    table = lake.create_table(name, SCHEMA, format_version=version)
    flink.start(table, upsert=True)
    flink.commit(table, [(1, 1, "a"), (2, 1, "x"), (2, 1, "b")])
    flink.commit(table, [(3, 1, "c")])
    results = [table.run_compaction(unit) for unit in table.plan_compaction(NO_RETENTION)]
    flink.commit(table, [(1, 1, "A")])
    result = table.commit_compaction(results)
    assert (result.added_files, result.skipped_files) == (1, 0)
    assert table.rewrite_manifests().changed
    flink.commit(table, [(3, 1, "C")])  # here Java drops the delete files that it takes to be older than all data
    flink("cancel", table)
    assert agreed(flink, table) == [(1, 1, "A"), (2, 1, "b"), (3, 1, "C")]


def test_without_the_hold_a_running_job_cannot_write_a_deletion_vector(lake, flink, name):
    table = lake.create_table(name, SCHEMA, format_version=3, properties=UNPROTECTED)
    flink.start(table, upsert=True)
    flink.commit(table, [(1, 1, "a")])
    flink.commit(table, [(2, 1, "b")])
    table.expire_snapshots(NOW)  # it keeps the job's newest snapshot
    with pytest.raises(RuntimeError, match="Cannot determine history"):
        flink.commit(table, [(3, 1, "x"), (3, 1, "c")])
