"""Which of the parent's manifests a new snapshot keeps, and which it writes anew."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..errors import CommitConflict
from ..scan.planning import holds_any_of
from ..spec.manifests import ADDED, DATA, DELETED, EXISTING, Entry, FileKey, Manifest
from ..spec.metadata import TableMetadata
from ..storage.manifest_reader import live_entries, read_all_entries, read_entries
from ..storage.state import TableState
from .change import Change, Scrub

# We count an entry as this much of commit.manifest.target-size-bytes, about ten times its real size. Python decodes
# entries far more slowly than Java, and removing one file means rewriting its whole manifest.
_BYTES_PER_ENTRY = 4096


@dataclass(frozen=True, eq=False)
class Draft:
    """A manifest that is yet to be written."""

    entries: Sequence[Entry]

    @cached_property
    def content(self) -> frozenset[object]:
        """Equal for drafts that give the same file. A frozenset, since that keeps its hash."""
        return frozenset((index, *e[:4], e.file.key, e.file.first_row_id) for index, e in enumerate(self.entries))


def entries_per_manifest(metadata: TableMetadata) -> int:
    return max(1, metadata.number("commit.manifest.target-size-bytes", 8 << 20) // _BYTES_PER_ENTRY)


def lay_out(
    state: TableState, manifests: Sequence[Manifest], change: Change, snapshot_id: int
) -> tuple[list[Draft], list[Manifest]]:
    """The manifests to write, and those to keep. An append reads none of the old ones, unless it merges them."""
    metadata, limit = state.metadata, entries_per_manifest(state.metadata)
    kept = [_with_counts(state, m) for m in manifests if m.may_have_live_files]
    added = (Entry(ADDED, snapshot_id, change.sequence_numbers.get(f.path), None, f) for f in change.added)
    drafts = list(change.once(("added", snapshot_id, limit), lambda: _clustered(added, limit)))
    if change.removed:
        rewritten = _without(state, kept, change, snapshot_id)
        drafts += rewritten.values()
        kept = [m for m in kept if m.path not in rewritten]
    if change.scrub:
        stale = read_all_entries(state, [m for m in kept if m.path in change.scrub.manifests])
        drafts += (Draft([e._replace(status=EXISTING) for e in held if e.status != DELETED]) for _, held in stale)
        drafts = [draft for draft in drafts if draft.entries]
        kept = [m for m in kept if m.path not in change.scrub.manifests]
    chosen = (m for m in kept if m.path in change.recluster)
    if merged := untidy(metadata, chosen) if change.recluster else _crowded(metadata, kept):
        carried = (e._replace(status=EXISTING) for e in live_entries(state, reversed(merged)))
        drafts += change.once(("merged", limit, *merged), lambda: _clustered(carried, limit))
        paths = {m.path for m in merged}
        kept = [m for m in kept if m.path not in paths]
    return drafts, kept


def scattered(metadata: TableMetadata, manifests: Iterable[Manifest]) -> list[Manifest]:
    """The manifests that rewriting would make fewer."""
    limit = entries_per_manifest(metadata)
    groups = _mergeable(metadata, (m for m in manifests if m.may_have_live_files))
    return [
        m for group in groups if len(group) > math.ceil(sum(m.live_files or 1 for m in group) / limit) for m in group
    ]


def untidy(metadata: TableMetadata, manifests: Iterable[Manifest]) -> list[Manifest]:
    """The scattered manifests, and those that still list removed files, whose bounds are values of deleted rows."""
    given = list(manifests)
    chosen = {m.path for m in scattered(metadata, given)}
    chosen.update(m.path for group in _mergeable(metadata, given) for m in group if m.deleted_files)
    return [m for m in given if m.path in chosen]


def _crowded(metadata: TableMetadata, manifests: list[Manifest]) -> list[Manifest]:
    """Once small manifests are many, the smallest. Leaving out much larger ones keeps the cost of a commit flat."""
    threshold = max(2, metadata.number("commit.manifest.min-count-to-merge", 100))
    if len(manifests) < threshold or not metadata.flag("commit.manifest-merge.enabled", True):
        return []
    chosen: set[str] = set()
    half_full = entries_per_manifest(metadata) / 2
    for group in _mergeable(metadata, (m for m in manifests if m.live_files < half_full)):
        total = 0
        for rank, manifest in enumerate(sorted(group, key=lambda m: m.live_files) if len(group) >= threshold else ()):
            if rank > len(group) // 2 and manifest.live_files > 2 * total:
                break
            chosen.add(manifest.path)
            total += manifest.live_files
    return [m for m in manifests if m.path in chosen]


def _mergeable(metadata: TableMetadata, manifests: Iterable[Manifest]) -> Iterable[list[Manifest]]:
    groups = defaultdict(list)
    for manifest in manifests:
        if all(f.transform.known for f in metadata.specs[manifest.spec_id].fields):
            groups[manifest.spec_id, manifest.content].append(manifest)
    return groups.values()


def _clustered(entries: Iterable[Entry], limit: int) -> list[Draft]:
    """Neighbouring partitions share a manifest, so that its summaries prune well."""
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.file.spec_id, entry.file.content == DATA].append(entry)
    ordered = (sorted(group, key=_partition_order) if len(group) > limit else group for group in groups.values())
    return [Draft(group[start : start + limit]) for group in ordered for start in range(0, len(group), limit)]


def _partition_order(entry: Entry) -> list[tuple[Any, ...]]:
    return [(0,) if value is None else (2,) if value != value else (1, value) for value in entry.file.partition]


def _without(state: TableState, manifests: list[Manifest], change: Change, snapshot_id: int) -> dict[str, Draft]:
    removed = change.removed
    keys = change.once("removed keys", lambda: {file.key for file in removed})
    kinds = change.once("removed kinds", lambda: {file.content == DATA for file in removed})
    holds = holds_any_of(state.metadata, change.once("removed partitions", lambda: {f.partition_key for f in removed}))
    seen: dict[Manifest, tuple[set[FileKey], Draft] | None] = change.once(("without", snapshot_id), dict)
    unseen = [m for m in manifests if m not in seen]
    examined: dict[Manifest, tuple[set[FileKey], Draft] | None] = dict.fromkeys(unseen)
    for manifest, entries in read_all_entries(state, (m for m in unseen if (m.content == DATA) in kinds and holds(m))):
        live = [entry for entry in entries if entry.status != DELETED]
        if hits := keys.intersection(entry.file.key for entry in live):
            marked = [
                e._replace(status=DELETED, snapshot_id=snapshot_id)
                if e.file.key in hits
                else e._replace(status=EXISTING)
                for e in live
            ]
            examined[manifest] = (
                hits,
                Draft(_scrubbed(state.metadata, marked, change.scrub) if change.scrub else marked),
            )
    seen |= examined
    holding = {m.path: outcome for m in manifests if (outcome := seen[m])}
    found = set().union(*(hits for hits, _ in holding.values()))
    if missing := keys - found:  # the last defence: replacing a file that is already gone would double its rows
        raise CommitConflict(f"{min(missing)[0]} is no longer part of {state.name}. Run the operation again.")
    return {path: draft for path, (_, draft) in holding.items()}


def _scrubbed(metadata: TableMetadata, entries: Sequence[Entry], scrub: Scrub) -> list[Entry]:
    """A DELETED entry stays, without its bounds, where it can: Java's writers find their conflicts by it."""
    kept = []
    for entry in entries:
        file = entry.file
        if entry.status != DELETED:
            kept.append(entry)
        elif file.partition_key in scrub.partitions or metadata.specs[file.spec_id].unpartitioned:
            kept.append(entry._replace(file=file._replace(statistics=file.statistics.without_bounds())))
    return kept


def _with_counts(state: TableState, manifest: Manifest) -> Manifest:
    """Format v1 may leave out the counts that later formats require."""
    if manifest.added_rows is not None and manifest.existing_rows is not None and manifest.deleted_rows is not None:
        files = (manifest.added_files, manifest.existing_files, manifest.deleted_files)
        if None not in files:
            return manifest
    entries = read_entries(state, manifest)
    counts: dict[str, Any] = {}
    for name, status in (("added", ADDED), ("existing", EXISTING), ("deleted", DELETED)):
        rows = [entry.file.record_count for entry in entries if entry.status == status]
        counts |= {f"{name}_files": len(rows), f"{name}_rows": sum(rows)}
    return replace(manifest, **counts)
