"""What `table.inspect` offers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from ..catalog.base import Handle
from ..spec.metadata import Snapshot
from ..storage.state import TableState
from . import contents, timeline


@dataclass(frozen=True, repr=False)
class Inspect:
    """Each call reads the table as it is at that moment. Without `snapshot_id`, that is the head of main."""

    _handle: Handle

    def __repr__(self) -> str:
        return f"Inspect({self._handle.name!r})"

    def snapshots(self) -> pa.Table:
        """Every snapshot that is kept, on any branch, oldest first."""
        return timeline.snapshots(self._handle.load().metadata)

    def history(self) -> pa.Table:
        """Each time that main moved, rollbacks included."""
        return timeline.history(self._handle.load().metadata)

    def refs(self) -> pa.Table:
        """Branches and tags. Consumers' leases are tags."""
        return timeline.refs(self._handle.load().metadata)

    def runs(self) -> pa.Table:
        """Who wrote each snapshot, oldest first, as far as its summary says."""
        return timeline.runs(self._handle.load().metadata)

    def manifests(self, snapshot_id: int | str | None = None) -> pa.Table:
        return self._at(snapshot_id, contents.manifests)

    def files(self, snapshot_id: int | str | None = None) -> pa.Table:
        """Live data files (`content` 0), position deletes and deletion vectors (1) and equality deletes (2)."""
        return self._at(snapshot_id, contents.files)

    def partitions(self, snapshot_id: int | str | None = None) -> pa.Table:
        """As in Spark, `record_count` includes rows that delete files hide."""
        return self._at(snapshot_id, contents.partitions)

    def _at(self, snapshot_id: int | str | None, build: Callable[[TableState, Snapshot | None], pa.Table]) -> pa.Table:
        def read(state: TableState) -> pa.Table:
            return build(state, state.metadata.head() if snapshot_id is None else state.metadata.snapshot(snapshot_id))

        return self._handle.read(read)
