"""The counters and totals of a snapshot's summary, as Java writes them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ..spec.manifests import DATA, EQUALITY_DELETES, DataFile
from ..spec.metadata import Snapshot
from ..storage.manifest_reader import live_entries, read_manifest_list
from ..storage.state import TableState
from .change import Change

TOTALS = ("records", "files-size", "data-files", "delete-files", "position-deletes", "equality-deletes")


def measure(files: Iterable[DataFile]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for file in files:
        counts["files-size"] += file.content_size or file.size_bytes
        if file.content == DATA:
            counts["data-files"] += 1
            counts["records"] += file.record_count
            continue
        kind = "equality" if file.content == EQUALITY_DELETES else "position"
        counts.update(("delete-files", "dvs" if file.is_deletion_vector else f"{kind}-delete-files"))
        counts[f"{kind}-deletes"] += file.record_count
    return counts


def totals_of(state: TableState, snapshot: Snapshot | None) -> Counter[str]:
    """From the summary or, where another writer left them out, from the manifests."""
    if snapshot and all(f"total-{name}" in snapshot.summary for name in TOTALS):
        return Counter({name: snapshot.count(f"total-{name}") for name in TOTALS})
    return measure(entry.file for entry in live_entries(state, read_manifest_list(state, snapshot)))


def summarize(state: TableState, parent: Snapshot | None, change: Change) -> dict[str, str]:
    added, removed = change.once("measures", lambda: (measure(change.added), measure(change.removed)))
    partitions = change.once("partitions", lambda: {file.partition_key for file in change.added + change.removed})
    counters, before = {f"added-{name}": count for name, count in added.items()}, totals_of(state, parent)
    for name, count in removed.items():
        counters[f"{'deleted' if name in ('data-files', 'records') else 'removed'}-{name}"] = count
    counters["changed-partition-count"] = len(partitions)
    counters |= {f"total-{name}": before[name] + added[name] - removed[name] for name in TOTALS}
    return {name: str(count) for name, count in counters.items()}
