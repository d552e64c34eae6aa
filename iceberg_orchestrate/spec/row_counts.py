"""The rows that a snapshot really changed. Java's counters include those that a rewritten file only carries over."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from .metadata import Snapshot

_KEYS = ("orchestrate.added-rows", "orchestrate.updated-rows", "orchestrate.deleted-rows")


class RowCounts(NamedTuple):
    added: int = 0
    updated: int = 0
    deleted: int = 0

    @property
    def written(self) -> int:
        return self.added + self.updated

    @property
    def changed(self) -> int:
        """A row that takes another's place counts once."""
        return self.updated + max(self.added, self.deleted)

    def tags(self) -> dict[str, str]:
        return dict(zip(_KEYS, map(str, self), strict=True))


def rows_changed(snapshots: Iterable[Snapshot]) -> RowCounts:
    """Exact for appends and for our own writes. Another engine's rewrite has only Java's counters, which are higher."""
    return RowCounts(*map(sum, zip(*map(_counts, snapshots), strict=True)))


def _counts(snapshot: Snapshot) -> RowCounts:
    if snapshot.operation == "replace":
        return RowCounts()
    if _KEYS[0] in snapshot.summary:
        return RowCounts(*map(snapshot.count, _KEYS))
    marked = snapshot.count("added-position-deletes") - snapshot.count("removed-position-deletes")
    deleted = snapshot.count("deleted-records") + marked + snapshot.count("added-equality-deletes")
    return RowCounts(snapshot.count("added-records"), 0, max(deleted, 0))
