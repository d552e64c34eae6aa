"""The metadata tables that need only the metadata file: snapshots, history, refs and runs."""

from __future__ import annotations

from collections.abc import Callable

import pyarrow as pa

from .. import run
from ..spec.history import ancestry
from ..spec.metadata import Ref, Snapshot, TableMetadata, from_ms
from ..spec.types import Json
from .columns import INT, LONG, MOMENT, TEXT, Columns, tabulate

_DAGSTER_RUN_ID = "dagster-run-id"  # written by dagster-iceberg

_IDENTITY: Columns[Snapshot] = {
    "committed_at": (MOMENT, lambda s: s.committed_at),
    "snapshot_id": (LONG, lambda s: s.id),
}
_OPERATION: Columns[Snapshot] = {"operation": (TEXT, lambda s: s.summary.get("operation"))}


def snapshots(metadata: TableMetadata) -> pa.Table:
    columns: Columns[Snapshot] = {
        **_IDENTITY,
        "parent_id": (LONG, lambda s: s.parent_id),
        **_OPERATION,
        "manifest_list": (TEXT, lambda s: s.manifest_list),
        "summary": (
            pa.map_(TEXT, TEXT),
            lambda s: [(k, str(v)) for k, v in s.summary.items() if k != "operation"] if s.summary else None,
        ),
    }
    return tabulate(_oldest_first(metadata), columns)


def history(metadata: TableMetadata) -> pa.Table:
    ancestors = {snapshot.id for snapshot in ancestry(metadata, metadata.head())}
    parents = {snapshot.id: snapshot.parent_id for snapshot in metadata.snapshots.values()}
    columns: Columns[Json] = {
        "made_current_at": (MOMENT, lambda entry: from_ms(entry["timestamp-ms"])),
        "snapshot_id": (LONG, lambda entry: entry["snapshot-id"]),
        "parent_id": (LONG, lambda entry: parents.get(entry["snapshot-id"])),
        "is_current_ancestor": (pa.bool_(), lambda entry: entry["snapshot-id"] in ancestors),
    }
    return tabulate(metadata.entries("snapshot-log"), columns)


def refs(metadata: TableMetadata) -> pa.Table:
    columns: Columns[tuple[str, Ref]] = {
        "name": (TEXT, lambda named: named[0]),
        "type": (TEXT, lambda named: named[1].type.upper()),
        "snapshot_id": (LONG, lambda named: named[1].snapshot_id),
        "max_reference_age_in_ms": (LONG, lambda named: named[1].max_ref_age_ms),
        "min_snapshots_to_keep": (INT, lambda named: named[1].min_snapshots_to_keep),
        "max_snapshot_age_in_ms": (LONG, lambda named: named[1].max_snapshot_age_ms),
    }
    return tabulate(sorted(metadata.refs.items()), columns)


def runs(metadata: TableMetadata) -> pa.Table:
    def first_of(*keys: str) -> Callable[[Snapshot], str | None]:
        return lambda s: next((str(s.summary[key]) for key in keys if key in s.summary), None)

    def orchestrator(snapshot: Snapshot) -> str | None:
        return snapshot.summary.get(run.ORCHESTRATOR, "dagster" if _DAGSTER_RUN_ID in snapshot.summary else None)

    columns: Columns[Snapshot] = {
        **_IDENTITY,
        **_OPERATION,
        "engine": (TEXT, first_of("engine-name")),
        "orchestrator": (TEXT, orchestrator),
        "job": (TEXT, first_of(run.JOB)),
        "run_id": (TEXT, first_of(run.RUN_ID, _DAGSTER_RUN_ID, "app-id", "spark.app.id")),
        "step": (TEXT, first_of(run.STEP)),
        "partition": (TEXT, first_of(run.PARTITION, "dagster-partition-key")),
        "generation": (TEXT, first_of(run.GENERATION)),
        "write_key": (TEXT, first_of(run.WRITE_KEY)),
        "url": (TEXT, first_of(run.RUN_URL)),
        "added_records": (LONG, lambda s: s.count("added-records") if s.summary else None),
        "deleted_records": (LONG, lambda s: s.count("deleted-records") if s.summary else None),
    }
    return tabulate(_oldest_first(metadata), columns)


def _oldest_first(metadata: TableMetadata) -> list[Snapshot]:
    # A REST catalog may list snapshots in any order.
    return sorted(metadata.snapshots.values(), key=lambda snapshot: snapshot.position)
