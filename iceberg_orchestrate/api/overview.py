"""Tables as people ask about them: what is there, who wrote it, and who reads it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ..commit.bookkeeping import shown_properties
from ..errors import NoSuchNamespace, NoSuchTable, did_you_mean
from ..inspect.timeline import runs
from ..maintenance.health import ConsumerLag, consumer_lags
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import Figures
from ..spec.history import ancestry
from ..spec.leases import leases_of
from ..spec.manifests import DATA, EQUALITY_DELETES, POSITION_DELETES
from ..spec.metadata import TableMetadata
from ..spec.partitioning import describe_sort_order, describe_spec
from ..spec.row_counts import rows_changed
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.redaction import redact, secrets_in
from ..storage.state import TableState
from .catalog import Catalog
from .table import Table

_CONTENTS = {DATA: "data", POSITION_DELETES: "position_deletes", EQUALITY_DELETES: "equality_deletes"}


@dataclass(frozen=True)
class Commit:
    """One snapshot and its writer. Rows that a rewrite only carried over count as neither added nor deleted."""

    snapshot_id: str
    parent_id: str | None
    committed_at: datetime
    operation: str
    added_rows: int
    updated_rows: int
    deleted_rows: int
    run_id: str | None
    orchestrator: str | None
    job: str | None
    step: str | None
    partition: str | None
    engine: str | None
    url: str | None
    on_main: bool
    refs: tuple[str, ...]

    @property
    def writer(self) -> str:
        """What the runs of one recurring job have in common."""
        return "/".join(filter(None, (self.orchestrator, self.job, self.step))) or self.engine or "unknown"


@dataclass(frozen=True)
class LiveFile:
    path: str
    content: str
    format: str
    partition: dict[str, str]
    rows: int
    size_bytes: int
    added_snapshot_id: str


@dataclass(frozen=True)
class NamedRef:
    name: str
    type: str
    snapshot_id: str
    committed_at: datetime
    max_age_ms: int | None


def tables_in(catalog: Catalog, name: str | None) -> list[Table]:
    """The table of that name, or else those in and below the namespace; with no name, all of them."""
    if name and "." in name and catalog.table_exists(name):
        return [catalog.table(name)]
    try:
        return [catalog.table(found) for found in catalog.list_tables(name, recursive=True)]
    except NoSuchNamespace:
        known = [*catalog.list_namespaces(), *catalog.list_tables()]
        raise NoSuchTable(
            f"Catalog {catalog.name!r} has no table or namespace {name!r}. {did_you_mean(str(name), known)}"
        ) from None


def describe(table: Table) -> dict[str, Any]:
    """Plain values, with snapshot ids as text and with no secret."""
    return table._handle.read(_describe)


def _describe(state: TableState) -> dict[str, Any]:
    metadata, figures = state.metadata, Figures.of(state)
    head, schema = metadata.head(), metadata.schema
    return {
        "table": state.name,
        "uuid": metadata.uuid,
        "location": redact(metadata.location, {}),
        "metadata_location": redact(state.metadata_location, {}),
        "format_version": metadata.format_version,
        "snapshot_id": head and str(head.id),
        "updated_at": head and head.committed_at,
        **vars(figures),
        "partition_by": describe_spec(metadata.spec, schema),
        "sort_by": describe_sort_order(metadata.sort_order, schema),
        "columns": [
            {
                "name": f.name,
                "type": str(f.type),
                "required": f.required,
                "key": f.id in schema.identifier_ids,
                "doc": f.extras.get("doc"),
            }
            for f in schema.fields
        ],
        "refs": [vars(ref) for ref in _refs(metadata)],
        "properties": {key: _without_secret(key, value) for key, value in sorted(shown_properties(metadata).items())},
    }


def _without_secret(key: str, value: str) -> str:
    return "***" if secrets_in({key: "any value"}) else redact(value, {})


def refs(table: Table) -> list[NamedRef]:
    """Branches and tags, without the tags that are consumers' leases."""
    return _refs(table._handle.load().metadata)


def _refs(metadata: TableMetadata) -> list[NamedRef]:
    leases, snapshots = leases_of(metadata), metadata.snapshots
    return [
        NamedRef(name, ref.type, str(ref.snapshot_id), snapshots[ref.snapshot_id].committed_at, ref.max_ref_age_ms)
        for name, ref in sorted(metadata.refs.items())
        if name not in leases
    ]


def history(table: Table, ref: str | None = None) -> list[Commit]:
    """Newest first: every snapshot that is kept, or the ancestry of a branch or tag."""
    metadata = table._handle.load().metadata
    commits = commits_of(metadata)
    if ref is None:
        return list(reversed(commits.values()))
    return [commits[snapshot.id] for snapshot in ancestry(metadata, metadata.existing_head(ref))]


def commits_of(metadata: TableMetadata) -> dict[int, Commit]:
    """By snapshot id, oldest first."""
    on_main = {snapshot.id for snapshot in ancestry(metadata, metadata.head())}
    names = defaultdict(list)
    for ref in _refs(metadata):
        names[int(ref.snapshot_id)].append(ref.name)
    writer = ["run_id", "orchestrator", "job", "step", "partition", "engine", "url"]
    commits = {}
    for run in runs(metadata).select(["snapshot_id", *writer]).to_pylist():
        snapshot = metadata.snapshots[run.pop("snapshot_id")]
        counts = rows_changed([snapshot])
        commits[snapshot.id] = Commit(
            snapshot_id=str(snapshot.id),
            parent_id=None if snapshot.parent_id is None else str(snapshot.parent_id),
            committed_at=snapshot.committed_at,
            operation=snapshot.operation,
            added_rows=counts.added,
            updated_rows=counts.updated,
            deleted_rows=counts.deleted,
            on_main=snapshot.id in on_main,
            refs=tuple(names.get(snapshot.id, ())),
            **run,
        )
    return commits


def live_files(table: Table, snapshot_id: int | None) -> list[LiveFile]:
    """The data and delete files of a snapshot, by path. A table that was never written has no snapshot."""
    state = table._handle.load()
    snapshot = None if snapshot_id is None else state.metadata.snapshot(snapshot_id)
    found = (
        LiveFile(
            entry.file.path,
            _CONTENTS[entry.file.content],
            entry.file.format.lower(),
            state.metadata.describe_partition(entry.file.spec_id, entry.file.partition),
            entry.file.record_count,
            entry.file.content_size or entry.file.size_bytes,
            str(entry.snapshot_id),
        )
        for entry in live_entries(state, read_manifest_list(state, snapshot))
    )
    return sorted(found, key=lambda file: file.path)


def consumers(table: Table) -> tuple[ConsumerLag, ...]:
    """As in `table.health()`, but without reading a manifest."""
    metadata = table._handle.load().metadata
    return consumer_lags(metadata, MaintenancePolicy().for_table(metadata.properties))
