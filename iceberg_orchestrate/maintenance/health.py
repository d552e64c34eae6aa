"""A table's health, from metadata alone, and the maintenance that it calls for."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import orjson

from ..commit.manifest_layout import scattered
from ..errors import UnsupportedFeature
from ..scan.planning import FileTask, plan_files
from ..spec.history import changes_rows, clock_problem, snapshots_after
from ..spec.leases import leases_of, parse_lease_name
from ..spec.metadata import TableMetadata, now_ms
from ..spec.row_counts import rows_changed
from ..storage.manifest_reader import read_manifest_list
from ..storage.state import TableState
from .compaction_plan import CompactionOptions, choose_groups, is_small
from .expiry import choose_expired, reclaimable
from .policy import MaintenancePolicy
from .results import Figures, human_bytes

_LARGE_METADATA_BYTES = 16 << 20


@dataclass(frozen=True)
class Finding:
    kind: str
    message: str
    action: str  # the method of Table that would help, if one would


@dataclass(frozen=True)
class ConsumerLag:
    consumer: str
    target: str
    lease: str
    snapshot_id: int
    snapshots_behind: int | None  # None if no branch leads back to the lease
    rows_behind: int
    seconds_behind: float  # since the oldest write that it has not read
    stale: bool


@dataclass(frozen=True)
class Health:
    table: str
    figures: Figures
    small_files: int
    compactable_files: int
    delete_records: int
    metadata_bytes: int
    expirable_snapshots: int
    reclaimable_files: int
    reclaimable_bytes: int
    consumers: tuple[ConsumerLag, ...]
    findings: tuple[Finding, ...]

    @property
    def healthy(self) -> bool:
        return not self.findings

    def calls_for(self, action: str) -> bool:
        return any(finding.action == action for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        consumers = [asdict(lag) | {"snapshot_id": str(lag.snapshot_id)} for lag in self.consumers]
        findings = [asdict(finding) for finding in self.findings]
        return asdict(self) | {"healthy": self.healthy, "consumers": consumers, "findings": findings}


def compaction_options(policy: MaintenancePolicy) -> CompactionOptions:
    return CompactionOptions(
        policy.strategy, policy.sort_by, policy.target_file_size_bytes, policy.min_input_files, policy.min_deleted_ratio
    )


def assess(state: TableState, given: MaintenancePolicy) -> Health:
    metadata = state.metadata
    policy, head, figures = given.for_table(metadata.properties), metadata.head(), Figures.of(state)
    options, tasks = compaction_options(policy), plan_files(state, head)
    compactable = [task for group in choose_groups(metadata, tasks, options) for task in group]
    target = options.target_bytes(metadata)
    findings = list(_file_findings(metadata, tasks, compactable, target, figures))
    if figures.manifests > policy.max_manifests and scattered(metadata, read_manifest_list(state, head)):
        message = f"{figures.manifests:,} manifests slow down planning."
        findings.append(Finding("manifests", message, "rewrite_manifests"))
    expiry = choose_expired(metadata, policy.older_than, policy.retain_last)
    freed = reclaimable(state, expiry)
    if (expiry.snapshots or expiry.refs) and metadata.flag("gc.enabled", True):
        message = (
            f"{len(expiry.snapshots):,} snapshots are past retention, and hold {human_bytes(sum(freed.values()))}."
        )
        findings.append(Finding("snapshots", message, "expire_snapshots"))
    metadata_bytes = len(orjson.dumps(metadata.document))
    if metadata_bytes > _LARGE_METADATA_BYTES:
        message = f"Every commit writes {human_bytes(metadata_bytes)} of metadata. Keep less history."
        findings.append(Finding("metadata_size", message, "set_properties"))
    if problem := clock_problem(metadata):
        findings.append(Finding("clock", problem, ""))
    consumers = consumer_lags(metadata, policy)
    findings += [
        Finding(
            "stale_lease",
            f"Consumer {lag.consumer!r} into {lag.target} has stopped, and holds back expiry.",
            "release_lease",
        )
        for lag in consumers
        if lag.stale
    ]
    return Health(
        table=state.name,
        figures=figures,
        small_files=sum(is_small(task, target) for task in tasks),
        compactable_files=len(compactable),
        delete_records=sum({d.file.key: d.file.record_count for task in tasks for d in task.deletes}.values()),
        metadata_bytes=metadata_bytes,
        expirable_snapshots=len(expiry.snapshots),
        reclaimable_files=len(freed),
        reclaimable_bytes=sum(freed.values()),
        consumers=consumers,
        findings=tuple(findings),
    )


def _file_findings(
    metadata: TableMetadata, tasks: Sequence[FileTask], compactable: Sequence[FileTask], target: int, figures: Figures
) -> Iterator[Finding]:
    with contextlib.suppress(UnsupportedFeature):  # what cannot be rewritten calls for nothing
        metadata.spec.require_known_transforms()
        burdened = sum(bool(task.deletes) for task in compactable)
        small = sum(is_small(task, target) and not task.deletes for task in compactable)
        dangling = figures.delete_files - len({delete.file.key for task in tasks for delete in task.deletes})
        if small:
            yield Finding("small_files", f"{small:,} small data files can be combined.", "compact")
        if burdened or dangling > 0:
            message = (
                f"{burdened:,} data files are read through delete files, and {dangling:,} of those apply to nothing."
            )
            yield Finding("deletes", message, "compact")
        if others := len(compactable) - small - burdened:
            yield Finding("layout", f"{others:,} data files are too large, unsorted or in an old spec.", "compact")


def consumer_lags(metadata: TableMetadata, policy: MaintenancePolicy) -> tuple[ConsumerLag, ...]:
    lags = []
    for name, lease in sorted(leases_of(metadata).items()):
        ways = (snapshots_after(metadata, lease.snapshot_id, metadata.head(branch)) for branch in metadata.branches)
        since = next((way for way in ways if way is not None), None)
        unread = [snapshot for snapshot in since or () if changes_rows(snapshot)]
        seconds = max(0, now_ms() - unread[0].timestamp_ms) / 1000 if unread else 0.0
        consumer, target, _ = parse_lease_name(name)
        rows = sum(rows_changed([snapshot]).changed for snapshot in unread)
        stale = since is None or (bool(unread) and seconds >= policy.stale_lease_after.total_seconds())
        behind = None if since is None else len(unread)
        lags.append(ConsumerLag(consumer, target, name, lease.snapshot_id, behind, rows, seconds, stale))
    return tuple(lags)
