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
    """A table's metadata tables, as Arrow tables with Spark's columns. Get it from `Table.inspect`.

    Each call reads the table as it is at that moment.

    Example:
        >>> orders.inspect.snapshots()["operation"].to_pylist()
        ['append']
    """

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
        """The run, job and step that wrote each snapshot, oldest first, as far as its summary says."""
        return timeline.runs(self._handle.load().metadata)

    def manifests(self, snapshot_id: int | str | None = None) -> pa.Table:
        """The manifests of a snapshot.

        Args:
            snapshot_id: The snapshot to describe. By default, the current one on main.
        """
        return self._at(snapshot_id, contents.manifests)

    def files(self, snapshot_id: int | str | None = None) -> pa.Table:
        """The files of a snapshot. `content` is 0 for data, 1 for position deletes and 2 for equality deletes.

        Args:
            snapshot_id: The snapshot to describe. By default, the current one on main.
        """
        return self._at(snapshot_id, contents.files)

    def partitions(self, snapshot_id: int | str | None = None) -> pa.Table:
        """The partitions of a snapshot. As in Spark, `record_count` includes rows that delete files hide.

        Args:
            snapshot_id: The snapshot to describe. By default, the current one on main.
        """
        return self._at(snapshot_id, contents.partitions)

    def _at(self, snapshot_id: int | str | None, build: Callable[[TableState, Snapshot | None], pa.Table]) -> pa.Table:
        def read(state: TableState) -> pa.Table:
            return build(state, state.metadata.head() if snapshot_id is None else state.metadata.snapshot(snapshot_id))

        return self._handle.read(read)
