"""The branches beside main: what each is for, and whether it has been left behind."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from ..commit.staged import AUDIT_BRANCH_PREFIX, SPARK_BRANCH_PREFIX
from ..spec.history import ancestry
from ..spec.metadata import MAIN, TableMetadata, now_ms
from .policy import MaintenancePolicy

BranchKind = Literal["audit", "spark", "other"]

_STAGING_PREFIXES: dict[str, BranchKind] = {AUDIT_BRANCH_PREFIX: "audit", SPARK_BRANCH_PREFIX: "spark"}
_STAGING_STALE_AFTER = timedelta(days=1)  # until then its write may be under way, or someone may be looking at it


@dataclass(frozen=True)
class BranchStatus:
    """A branch other than main, as `Table.health` lists it.

    Attributes:
        name: The branch's name.
        kind: "audit" or "spark" for the staging branch of a write that failed or is under way. Otherwise "other".
        snapshot_id: The snapshot that it points to.
        seconds_idle: The time since its newest snapshot or, if that is on main, since main moved on from it.
        stale: Whether it has been idle for too long, which is a day for a staging branch and `stale_branch_after` for
            another. One of your own with a retention setting is never stale.
    """

    name: str
    kind: BranchKind
    snapshot_id: int
    seconds_idle: float
    stale: bool


def stale_after(kind: str, policy: MaintenancePolicy) -> timedelta:
    """How long a branch of this kind may be idle."""
    return policy.stale_branch_after if kind == "other" else min(policy.stale_branch_after, _STAGING_STALE_AFTER)


def branch_statuses(metadata: TableMetadata, policy: MaintenancePolicy) -> tuple[BranchStatus, ...]:
    """By name."""
    now, found = now_ms(), []
    # Iceberg does not record when a branch was made. One at a snapshot of main is idle since main moved on from there.
    moved_on = {snapshot.parent_id: snapshot.timestamp_ms for snapshot in ancestry(metadata, metadata.head())}
    moved_on |= {head.id: now} if (head := metadata.head()) else {}
    for name, ref in sorted(metadata.refs.items()):
        if ref.type != "branch" or name == MAIN:
            continue
        kind: BranchKind = next(
            (kind for prefix, kind in _STAGING_PREFIXES.items() if name.startswith(prefix)), "other"
        )
        idle = max(0, now - moved_on.get(ref.snapshot_id, metadata.snapshots[ref.snapshot_id].timestamp_ms)) / 1000
        is_wanted = kind == "other" and any((ref.max_ref_age_ms, ref.max_snapshot_age_ms, ref.min_snapshots_to_keep))
        stale = not is_wanted and idle >= stale_after(kind, policy).total_seconds()
        found.append(BranchStatus(name, kind, ref.snapshot_id, idle, stale))
    return tuple(found)
