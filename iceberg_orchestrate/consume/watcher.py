"""The watcher behind both orchestrators' sensors: has a table's data changed since a cursor?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

import orjson

from ..catalog.base import Handle
from ..errors import InvalidArgument, MissingFile, NoSuchTable, require_choice
from ..run import RUN_ID, Operation
from ..scan.changes import Changes
from ..spec.expressions import Expression
from ..spec.history import ancestry, changes_rows, last_write_id, snapshots_after
from ..spec.metadata import MAIN, Snapshot
from ..spec.row_counts import rows_changed
from ..storage.state import TableState

OPERATIONS: tuple[Operation, ...] = get_args(Operation)
Reset = Literal["rollback", "recreated", "expired"]
_CURSOR_VERSION = 1
_MAX_LISTED = 100  # partitions and runs in an event's JSON, which orchestrators keep in their databases


@dataclass(frozen=True)
class _Cursor:
    """Its JSON is a stored format. Snapshot ids are text, since browsers round long numbers."""

    table_uuid: str = ""  # empty while the table does not exist
    head: str | None = None
    last_write: str | None = None  # finds the way back when `head` was maintenance that has been expired
    metadata_location: str = ""  # while the catalog still gives this, nothing needs reading
    resets: int = 0
    position: tuple[int, int] = (0, 0)  # the sequence number and time of `head`
    version: int = _CURSOR_VERSION

    @staticmethod
    def parse(text: str) -> _Cursor:
        try:
            cursor = _Cursor(**orjson.loads(text))
            if cursor.version == _CURSOR_VERSION and all(
                n is None or n.isdecimal() for n in (cursor.head, cursor.last_write)
            ):
                return cursor
        except (ValueError, TypeError, AttributeError):
            pass
        raise InvalidArgument(f"{text!r:.100} is not a cursor that this version wrote. Clear it to start afresh.")

    def __str__(self) -> str:
        return orjson.dumps(asdict(self)).decode()


@dataclass(frozen=True)
class TableEvent:
    """A change that a `Watcher` saw: new commits, or a reset, after which anything may have changed.

    Attributes:
        table: The table's name.
        branch: The branch that is watched.
        snapshot_id: The newest snapshot that changed rows. None if the branch is empty.
        key: An id for deduplication. A repeated poll gives the same one for the same event.
        reset: "rollback", "recreated" or "expired" if history no longer leads back to the cursor. Otherwise None.
        changes: What changed. None if that is not known, so that the whole table counts as new.
    """

    table: str
    branch: str
    snapshot_id: int | None
    key: str
    reset: Reset | None = None
    changes: Changes | None = None

    @property
    def snapshots(self) -> tuple[Snapshot, ...]:
        """The snapshots that make up the event, oldest first. Empty if `changes` is None."""
        return self.changes.snapshots if self.changes else ()

    @property
    def added_rows(self) -> int:
        """The number of rows that those snapshots inserted."""
        return rows_changed(self.snapshots).added

    def to_json(self) -> dict[str, Any]:
        """The event as plain JSON values, with its row counts and up to 100 run ids and changed partitions."""
        partitions = self.changes.partitions() if self.changes else None
        runs = dict.fromkeys(s.summary[RUN_ID] for s in self.snapshots if RUN_ID in s.summary)
        rows = rows_changed(self.snapshots)
        return {
            "table": self.table,
            "branch": self.branch,
            "snapshot_id": None if self.snapshot_id is None else str(self.snapshot_id),
            "reset": self.reset,
            "snapshot_count": len(self.snapshots),
            "operations": list(dict.fromkeys(snapshot.operation for snapshot in self.snapshots)),
            "added_rows": rows.added,
            "run_ids": list(runs)[-_MAX_LISTED:],
            "partition_count": None if partitions is None else len(partitions),
            "partitions": partitions and partitions[:_MAX_LISTED],
            "updated_rows": rows.updated,
            "deleted_rows": rows.deleted,
        }


@dataclass(frozen=True)
class Poll:
    """The result of `Watcher.poll`.

    Store the cursor only after you have acted on the event. Then a crash repeats an event, and never loses one.

    Attributes:
        event: What changed, or None.
        cursor: The text to give to the next poll.
    """

    event: TableEvent | None
    cursor: str


@dataclass(frozen=True)
class Watcher:
    """Tells whether a table's rows have changed since a cursor that you store. Get it from `Table.watcher`.

    It writes nothing to the table. Maintenance, and snapshots that change no row, make no event.

    Attributes:
        branch: The branch that is watched.
        operations: The snapshot operations that count.
        where: Only commits whose files may hold rows that pass this filter count.
        min_rows: Events are held back until this many rows have been added or updated.
        ignore: A function that returns true for a `Snapshot` that should not count, or None.
    """

    _handle: Handle = field(repr=False)
    branch: str = MAIN
    operations: tuple[Operation, ...] = OPERATIONS
    where: str | Expression | None = None
    min_rows: int = 0
    ignore: Callable[[Snapshot], bool] | None = None

    def __post_init__(self) -> None:
        for operation in self.operations:
            require_choice("operation to watch", operation, OPERATIONS)

    def cursor_now(self) -> str:
        """A cursor that skips all that the table holds so far."""
        try:
            return str(self._cursor_at(self._handle.load(), 0))
        except NoSuchTable:
            return str(_Cursor())

    def poll(self, cursor: str | None = None) -> Poll:
        """Look for commits since a cursor. A table that does not exist yet gives no event.

        Args:
            cursor: From the last poll, or from `cursor_now`. Without one, all that the table holds is new.

        Raises:
            InvalidArgument: The text is not a cursor.
        """
        old = _Cursor.parse(cursor) if cursor else _Cursor()
        try:
            state = self._handle.backend.load_if_changed(self._handle.identifier, old.metadata_location)
            try:
                return self._compare(old, state) if state else Poll(None, str(old))
            except MissingFile:
                return self._handle.read(partial(self._compare, old))
        except NoSuchTable:
            return Poll(None, str(old))

    def _cursor_at(self, state: TableState, resets: int) -> _Cursor:
        head = state.metadata.head(self.branch)
        last_write = last_write_id(state.metadata, head)
        ids = (str(head.id) if head else None, str(last_write) if last_write else None)
        return _Cursor(state.metadata.uuid, *ids, state.metadata_location, resets, head.position if head else (0, 0))

    def _compare(self, old: _Cursor, state: TableState) -> Poll:
        metadata = state.metadata
        head, new = metadata.head(self.branch), self._cursor_at(state, old.resets)
        recreated = old.table_uuid not in ("", metadata.uuid) and old.head is not None
        starts = [None] if old.head is None else [int(n) for n in (old.head, old.last_write) if n]
        ways = (snapshots_after(metadata, start, head, past_erasures=True) for start in starts)
        since = None if recreated else next((way for way in ways if way is not None), None)

        def event(reset: Reset | None, changes: Changes | None) -> Poll:
            # A rollback can bring back an id that was reported before, so resets are counted into the key.
            cursor = replace(new, resets=old.resets + (reset is not None))
            key = f"{metadata.uuid}/{self.branch}/{new.last_write or new.head}/{cursor.resets}"
            snapshot_id = int(new.last_write) if new.last_write else head.id if head else None
            return Poll(TableEvent(state.name, self.branch, snapshot_id, key, reset, changes), str(cursor))

        if since is None and not recreated and old.last_write and old.last_write == new.last_write:
            return Poll(None, str(new))
        if since is None:
            if old.head is None:  # the first poll of a table whose early history is gone
                return event(None, None)
            # Had the branch only moved on, all that is kept of it would be newer than the cursor.
            undone = head is None or any(s.position <= tuple(old.position) for s in ancestry(metadata, head))
            return event("recreated" if recreated else "rollback" if undone else "expired", None)
        wanted = tuple(
            snapshot
            for snapshot in since
            if changes_rows(snapshot)
            and snapshot.operation in self.operations
            and not (self.ignore and self.ignore(snapshot))
        )
        if self.where is not None:
            each = Changes(state, wanted)._one_by_one()
            wanted = tuple(one.snapshots[0] for one in each if one.may_touch(self.where))
        if not wanted:
            return Poll(None, str(new))
        if rows_changed(wanted).written < self.min_rows:  # they count towards the next
            return Poll(None, str(replace(old, table_uuid=metadata.uuid, metadata_location=state.metadata_location)))
        changes = Changes(state, wanted)
        changes.partitions()  # read now, while the snapshots are there
        return event(None, changes)
