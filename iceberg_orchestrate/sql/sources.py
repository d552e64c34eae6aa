"""The tables that a refresh reads: each at one snapshot, with what has changed since the last refresh."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..catalog.abilities import keeps_history
from ..catalog.base import Handle, Identifier, parse_identifier
from ..consume.consumer import Batch, Consumer, poll
from ..consume.watermarks import mirrored_watermarks
from ..errors import ConsumerGap, IcebergError, InvalidArgument, NotAppendOnly
from ..ingest.feeds import Destination
from ..scan.changes import Changes
from ..scan.rows import Rows
from ..scan.table_scan import Scan
from ..spec.history import changes_rows, snapshots_after
from ..spec.metadata import MAIN, Snapshot
from ..spec.row_counts import rows_changed
from ..spec.types import Json
from ..storage.state import TableState

CONSUMER = "refresh"  # whose leases keep the sources' history


@dataclass(frozen=True, eq=False)
class Source:
    state: TableState
    head: Snapshot | None
    start_id: int | None  # the snapshot that the last refresh read
    changes: Changes | None  # None if they are not known
    batch: Batch | None  # which moves the watermark and the lease

    @property
    def has_changed(self) -> bool:
        return self.changes is None or bool(self.changes)

    @property
    def position(self) -> str | None:
        """After maintenance alone it stays at the snapshot that the lease holds."""
        number = (self.head.id if self.head else None) if self.has_changed or self.batch else self.start_id
        return None if number is None else str(number)

    @property
    def now(self) -> Scan:
        return Scan(self.state, self.head, self.state.metadata.schema.fields)

    @property
    def before(self) -> Scan | None:
        """None if that snapshot is expired."""
        metadata = self.state.metadata
        if not self.has_changed:
            return self.now
        if self.start_id is not None and self.start_id not in metadata.snapshots:
            return None
        return Scan(self.state, metadata.snapshots.get(self.start_id or -1), metadata.schema.fields)

    @property
    def appended(self) -> Scan | None:
        """None if rows were removed too."""
        assert self.changes is not None
        with contextlib.suppress(NotAppendOnly):
            return self.changes.appended()
        return None

    @property
    def changed(self) -> Rows:
        """Every row that came or went."""
        assert self.changes is not None
        return self.appended or _Unlabelled(self.changes.changelog(), self.now.schema)

    @property
    def changed_count(self) -> int:
        return rows_changed(self.changes.snapshots).changed if self.changes else 0


@dataclass(frozen=True)
class _Unlabelled(Rows):
    _changelog: Rows
    _schema: pa.Schema

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def _tables(self, bounded: bool) -> Iterator[pa.Table]:
        return (rows.select(range(len(self._schema))) for rows in self._changelog._tables(bounded))


@dataclass(frozen=True)
class Following:
    """How a refresh follows its sources."""

    into: Destination
    home_branch: str = MAIN  # of each source that has it
    holds_leases: bool = True
    is_dry: bool = False

    def source(self, state: TableState, positions: Mapping[str, Json] | None, *, restarts: bool) -> Source:
        """`positions` are the last refresh's, if it can be built on."""
        into, batch = self.into, None
        if into.state and (state.name, state.metadata.uuid) == (into.state.name, into.state.metadata.uuid):
            raise InvalidArgument(
                f"The query reads {state.name}, the table that it fills. Write the result to another table."
            )
        branch = self.home_branch if self.home_branch in state.metadata.refs else MAIN
        if not self.is_dry and keeps_history(state):
            consumer, target = self._consumer(state.identifier, branch), into.state.metadata if into.state else None
            try:
                polled = poll(consumer, restarts, lambda: target)
            except ConsumerGap:
                polled, positions = poll(consumer, True, lambda: target), None
            state, batch = polled.source, polled.batch
        head, known = state.metadata.head(branch), (positions or {}).get(state.name)
        if known is None or known["uuid"] != state.metadata.uuid:
            return Source(state, head, None, None, batch)
        start = None if known["snapshot"] is None else int(known["snapshot"])
        since = snapshots_after(state.metadata, start, head)
        changes = None if since is None else Changes(state, tuple(filter(changes_rows, since)))
        return Source(state, head, start, changes, batch)

    def release_all_but(self, sources: Sequence[Source]) -> None:
        """A table that the query no longer reads must not keep its history for it."""
        into, read = self.into, {source.state.name for source in sources}
        marks = mirrored_watermarks(into.state.metadata, into.branch) if into.state else ()
        self.release(parse_identifier(m.source) for m in marks if m.consumer == CONSUMER and m.source not in read)

    def release(self, sources: Iterable[Identifier]) -> None:
        for source in sources:
            with contextlib.suppress(IcebergError):
                self._consumer(source, MAIN).release()

    def _consumer(self, identifier: Identifier, branch: str) -> Consumer:
        source, into = Handle(self.into.handle.backend, identifier), self.into
        return Consumer(
            CONSUMER, source, into.handle, "changelog", None, None, branch, into.branch, None, self.holds_leases
        )
