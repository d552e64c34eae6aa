"""A lease is a tag on a consumer's source, at the snapshot that the consumer has read up to."""

from __future__ import annotations

from urllib.parse import quote, unquote

from .metadata import MAIN, Ref, TableMetadata

PREFIX = "orchestrate-lease/"
_FOREVER_MS = 2**63 - 1  # so that the table's history.expire.max-ref-age-ms does not age a lease out


def lease_name(consumer: str, target: str, target_branch: str) -> str:
    parts = [consumer, target] + ([] if target_branch == MAIN else [target_branch])
    return PREFIX + "/".join(quote(part, safe="") for part in parts)


def parse_lease_name(name: str) -> tuple[str, str, str]:
    """The consumer, its target table and the target's branch."""
    consumer, target, branch, *_ = [*map(unquote, name.removeprefix(PREFIX).split("/")), "", ""]
    return consumer, target, branch or MAIN


def lease_at(snapshot_id: int) -> Ref:
    return Ref(snapshot_id, "tag", max_ref_age_ms=_FOREVER_MS)


def leases_of(metadata: TableMetadata) -> dict[str, Ref]:
    return {name: ref for name, ref in metadata.refs.items() if name.startswith(PREFIX)}
