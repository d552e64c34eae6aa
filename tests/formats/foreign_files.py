"""Putting files that this library would not write into a table."""

from iceberg_orchestrate.commit.change import Change
from iceberg_orchestrate.commit.loop import commit
from iceberg_orchestrate.commit.snapshots import new_snapshot_id, stage_snapshot
from iceberg_orchestrate.spec.manifests import DataFile


def add_file(table, path, record_count, partition=(), **details):
    file_format = path.suffix.removeprefix(".").upper()
    file = DataFile(str(path), file_format, 0, partition, record_count, path.stat().st_size, **details)
    commit(table._handle, lambda attempt: stage_snapshot(attempt, "main", Change(added=(file,)), new_snapshot_id(), {}))
