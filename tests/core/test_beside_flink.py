"""What maintenance leaves for Flink. The snapshots and manifests are made as its sinks make them; tests/wide/flink
runs the real thing."""

import os
import shutil
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate import ConfigurationError, MaintenancePolicy
from iceberg_orchestrate.commit.change import Change
from iceberg_orchestrate.commit.loop import commit
from iceberg_orchestrate.commit.snapshots import new_snapshot_id, stage_snapshot
from iceberg_orchestrate.maintenance import expiry
from iceberg_orchestrate.spec.metadata import now_ms
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.storage.manifest_reader import live_entries, read_manifest_list
from tests.core.faults import intercept
from tests.support import NOW, files_on_disk, metadata_of, rows, snapshots_of

SCHEMA = pa.schema([("n", pa.int64())])
JOB, OTHER_JOB, OPERATOR = "a" * 32, "b" * 32, "c" * 32
MAX_IDLE = "orchestrate.flink.max-idle-ms"
DELETES = {"added-delete-files": "1"}


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA)


@pytest.fixture
def days_later(monkeypatch):
    return lambda days: monkeypatch.setattr(expiry, "now_ms", lambda: now_ms() + int(days * 86_400_000))


def flink_commits(table, checkpoint, job=JOB, operator=OPERATOR, branch="main", files=(), summary=()):
    tags = {"flink.job-id": job, "flink.operator-id": operator, "flink.max-committed-checkpoint-id": str(checkpoint)}
    change = Change(added=tuple(files), summary=dict(summary))
    return commit(table._handle, lambda a: stage_snapshot(a, branch, change, new_snapshot_id(), tags)).result.id


def append(table, **options):
    return table.append([{"n": 0}], **options).snapshot_id


def flink_prepares(catalog, table, checkpoint, days_ago=0, folder=None):
    """A data file that no snapshot has, and the temporary manifest that lists it."""
    properties = {"write.data.path": f"{table.location}/data"}
    writer = catalog.create_table(f"writers.w{checkpoint}", SCHEMA, properties=properties)
    writer.append([{"n": checkpoint}])
    state = writer._handle.load()
    [manifest] = read_manifest_list(state, state.metadata.head())
    [entry] = live_entries(state, [manifest])
    path = Path(folder or f"{local_path(table.location)}/metadata", f"{JOB}-{OPERATOR}-00000-0-{checkpoint}-00001.avro")
    path.parent.mkdir(exist_ok=True)
    shutil.copy(local_path(manifest.path), path)
    for written in (path, local_path(entry.file.path)):
        os.utime(written, (now_ms() / 1000 - days_ago * 86_400,) * 2)
    return path, entry.file


def kept(table):
    return [snapshot.id for snapshot in snapshots_of(table)]


def test_history_is_kept_from_the_newest_snapshot_of_each_sink(table):
    flink_commits(table, 1)
    needed = [flink_commits(table, 2), flink_commits(table, 2, operator="d" * 32), append(table)]
    needed += [flink_commits(table, 9, OTHER_JOB), append(table)]
    result = table.expire_snapshots(NOW)
    assert kept(table) == needed and result.expired_snapshots == 1
    assert f"Kept 4 snapshots of 'main' for Flink job {JOB}" in str(result)
    assert "7 days" in result.held_back[0] and MAX_IDLE in result.to_json()["held_back"][0]

    flink_commits(table, 3)
    table.expire_snapshots(NOW)
    assert kept(table)[:-1] == needed[1:]


def test_a_job_within_retention_is_not_mentioned(table):
    flink_commits(table, 1)
    append(table)
    assert table.expire_snapshots().held_back == () and table.maintain().actions == ()


def test_maintain_says_why_it_expired_nothing(table):
    table.append([{"n": 1}])
    table.append([{"n": 2}])
    flink_commits(table, 1)
    assert table.expire_snapshots(NOW).held_back == ()
    report = table.maintain(MaintenancePolicy(older_than=NOW, min_input_files=2))
    assert [(action.action, action.changed) for action in report.actions] == [
        ("compact", True),
        ("expire_snapshots", False),
    ]
    assert f"held back. Kept 1 snapshot of 'main' for Flink job {JOB}" in str(report)


@pytest.mark.parametrize(
    ("limit", "days", "left"), [(None, 6.9, 2), (None, 7.1, 1), (10**9, 11, 2), (10**9, 12, 1), (0, 0, 1)]
)
def test_an_idle_job_is_let_go(table, days_later, limit, days, left):
    table.set_properties({} if limit is None else {MAX_IDLE: limit})
    flink_commits(table, 1)
    head = table.snapshot(append(table))
    days_later(days)
    table.expire_snapshots(head.committed_at)
    assert len(kept(table)) == left


@pytest.mark.parametrize("limit", [-1, "a week"])
def test_a_limit_that_is_no_age_is_refused(table, limit):
    flink_commits(table, 1)
    table.set_properties({MAX_IDLE: limit})
    with pytest.raises(ConfigurationError, match=MAX_IDLE):
        table.expire_snapshots(NOW)


def test_a_branch_that_a_job_writes_to_outlives_its_maximum_age(table, days_later):
    first = append(table)
    table.create_branch("stream", max_age=timedelta(days=1))
    needed = [flink_commits(table, 1, branch="stream"), append(table, branch="stream")]
    days_later(2)
    assert "2 snapshots of 'stream'" in str(table.expire_snapshots(NOW))
    assert kept(table) == [first, *needed]
    days_later(8)
    assert table.expire_snapshots(NOW).dropped_refs == 1


@pytest.mark.parametrize(
    ("version", "summary", "properties", "left"),
    [(3, DELETES, {}, 3), (3, {}, {"write.upsert.enabled": True}, 3), (3, {}, {}, 1), (2, DELETES, {}, 1)],
)
def test_a_job_that_may_write_deletion_vectors_keeps_all_history(catalog, version, summary, properties, left):
    table = catalog.create_table("db.t", SCHEMA, format_version=version, properties=properties)
    append(table)
    flink_commits(table, 1, summary=summary)
    flink_commits(table, 2)
    result = table.expire_snapshots(NOW)
    assert len(kept(table)) == left and ("format version 3" in str(result)) == (left == 3)


def test_history_that_is_cut_already_is_not_kept_whole(catalog):
    table = catalog.create_table("db.t", SCHEMA, format_version=3)
    append(table)
    append(table)
    table.expire_snapshots(NOW)
    newest = flink_commits(table, 1, summary=DELETES)
    table.expire_snapshots(NOW)
    assert kept(table) == [newest]


def test_a_job_that_is_let_go_cannot_commit_a_checkpoint_twice(catalog, table, days_later):
    committed, file = flink_prepares(catalog, table, 5)
    pending, _ = flink_prepares(catalog, table, 6)
    flink_commits(table, 4)
    flink_commits(table, 5, files=[file])
    append(table)
    assert table.expire_snapshots(NOW).expired_snapshots == 1 and committed.exists()
    days_later(8)
    assert table.expire_snapshots(NOW, dry_run=True).paths == table.expire_snapshots(NOW).paths
    assert not committed.exists() and pending.exists() and rows(table) == [0, 5]


@pytest.mark.parametrize("elsewhere", [False, True])
def test_orphan_removal_leaves_what_a_checkpoint_has_yet_to_commit(catalog, table, tmp_path, elsewhere):
    folder = tmp_path / "flink" if elsewhere else None
    table.set_properties({"flink.manifests.location": f"{folder}/"} if elsewhere else {})
    manifest, file = flink_prepares(catalog, table, 1, days_ago=6, folder=folder)
    old_manifest, old_file = flink_prepares(catalog, table, 2, days_ago=8, folder=folder)
    manifest.with_name(manifest.name.replace("-1-", "-3-")).write_bytes(b"Obj\x01")  # of a job that was killed
    deleted = {local_path(path) for path in table.remove_orphan_files().paths}
    assert deleted == {local_path(old_file.path)} | (set() if elsewhere else {str(old_manifest)})
    flink_commits(table, 1, files=[file])
    assert rows(table) == [1]


def test_a_job_that_resumes_during_orphan_removal_keeps_its_rows(catalog, table):
    manifest, file = flink_prepares(catalog, table, 1, days_ago=6)

    def resume(name, location, moment):
        if (name, moment) == ("read", "before") and location.endswith(manifest.name):
            flink_commits(table, 1, files=[file])
            manifest.unlink()

    with intercept(resume):
        assert not table.remove_orphan_files().changed
    assert metadata_of(table).head() and local_path(file.path) in files_on_disk(table)
