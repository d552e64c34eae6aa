"""A lease is a tag on a consumer's source, at the snapshot that the consumer has read up to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

from .metadata import MAIN, Ref, Snapshot, TableMetadata

PREFIX = "orchestrate-lease/"
_FOREVER_MS = 2**63 - 1  # so that the table's history.expire.max-ref-age-ms does not age a lease out


class Position(NamedTuple):
    """How far a lease's consumer has read."""

    snapshot_id: int
    branch: str | None = None  # of the source. A lease alone does not tell
    is_committed: bool = True  # or else its first batch, up to that snapshot, is still on its way


def lease_name(consumer: str, target: str, target_branch: str) -> str:
    parts = [consumer, target] + ([] if target_branch == MAIN else [target_branch])
    return PREFIX + "/".join(quote(part, safe="") for part in parts)


def parse_lease_name(name: str) -> tuple[str, str, str]:
    """The consumer, its target table and the target's branch."""
    consumer, target, branch, *_ = [*map(unquote, name.removeprefix(PREFIX).split("/")), "", ""]
    return consumer, target, branch or MAIN


def lease_at(snapshot_id: int) -> Ref:
    return Ref(snapshot_id, "tag", max_ref_age_ms=_FOREVER_MS)


def holding_point(metadata: TableMetadata, read: int, unread: Sequence[Snapshot]) -> int:
    """Where a lease belongs. It keeps its descendants, so a snapshot that is cut off from the unread ones cannot do."""
    is_joined = read in metadata.snapshots and (not unread or unread[0].parent_id == read)
    return read if is_joined else unread[0].id


def leases_of(metadata: TableMetadata) -> dict[str, Ref]:
    return {name: ref for name, ref in metadata.refs.items() if name.startswith(PREFIX)}
