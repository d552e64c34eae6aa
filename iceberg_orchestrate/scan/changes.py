"""What happened between two snapshots: appended rows, changed partitions, or a changelog."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ..errors import HistoryExpired, NotAppendOnly, Remedy, Setting
from ..spec.expressions import FALSE, TRUE, Expression, InPartitions, any_of
from ..spec.history import changes_rows, snapshots_after
from ..spec.manifests import ADDED, DATA, DataFile, Entry
from ..spec.metadata import Snapshot
from ..spec.pruning import file_bounds, partition_bounds
from ..spec.transforms import VOID
from ..spec.values import to_python
from ..storage.state import TableState
from .changed_files import changed_entries
from .changelog import Changelog, changelog_schema, labelled, parent_of, tasks_touched
from .planning import FileTask, matching
from .rows import Rows
from .table_scan import Scan, bind_filter, select

__all__ = ["Changes", "changelog_schema", "labelled", "new_changes", "parent_of", "tasks_touched"]


def new_changes(state: TableState, since: int | str | None, until: int | str | None, branch: str) -> Changes:
    metadata = state.metadata
    end = metadata.existing_head(branch) if until is None else metadata.snapshot(until)
    start = None if since is None else int(since) if str(since).isdecimal() else metadata.snapshot(since).id
    between = snapshots_after(metadata, start, end)
    if between is None:
        origin = "its first snapshot" if since is None else f"snapshot {since}"
        raise HistoryExpired(
            f"The history of {state.name} does not lead back to {origin}: it was expired or rolled back, or is on "
            "another branch.",
            Remedy("Start from a snapshot in {}, or scan the whole table.", Setting("table.inspect.history()")),
        )
    return Changes(state, tuple(filter(changes_rows, between)))


@dataclass(frozen=True, repr=False)
class Changes:
    """What changed between two snapshots. Get it from `Table.changes`.

    It is false if no row changed. Maintenance does not count. Rows have the table's current schema.

    Attributes:
        snapshots: The snapshots that changed rows, oldest first.
    """

    _state: TableState
    snapshots: tuple[Snapshot, ...]

    def __repr__(self) -> str:
        return f"Changes({self._state.name!r}, {len(self.snapshots)} snapshots)"

    def __bool__(self) -> bool:
        return bool(self.snapshots)

    def appended(
        self, where: str | Expression | None = None, columns: Sequence[str] | None = None, *, skip_others: bool = False
    ) -> Scan:
        """A scan of the appended rows.

        Args:
            where: A filter on the rows.
            columns: The columns to read.
            skip_others: Leave out the snapshots that remove rows, with any rows that they add.

        Raises:
            NotAppendOnly: A snapshot deletes or overwrites rows, and `skip_others` is false.
        """
        state, schema = self._state, self._state.metadata.schema
        bound, tasks = bind_filter(where, schema), []
        for snapshot, entries in zip(self.snapshots, self._entries, strict=True):
            if all(entry.status == ADDED and entry.file.content == DATA for entry in entries):
                tasks += matching(state, [FileTask(entry) for entry in entries], bound)
            elif not skip_others:
                raise NotAppendOnly(
                    f"Snapshot {snapshot.id} of {state.name} ({snapshot.operation}) removes rows, so the appended rows "
                    "are not the whole change.",
                    Remedy(
                        "Read the changelog or the changed partitions; or rebuild the target with {}.",
                        Setting("full_refresh", True),
                    ),
                )
        last = self.snapshots[-1] if self.snapshots else None
        return Scan(state, last, select(schema, columns), bound, None, tuple(tasks))

    def changelog(self, where: str | Expression | None = None, columns: Sequence[str] | None = None) -> Rows:
        """The deleted and inserted rows, with Spark's `_change_type`, `_change_ordinal` and `_commit_snapshot_id`.

        An update is a "DELETE" and an "INSERT". A snapshot's deletes come before its inserts, and otherwise its rows
        come in no particular order. Rows that were only copied into a rewritten file are left out.

        Args:
            where: A filter on the rows.
            columns: The table's columns to read.
        """
        schema = self._state.metadata.schema
        fields, bound = select(schema, columns), bind_filter(where, schema)
        return Changelog(self._state, self.snapshots, partial(getattr, self, "_entries"), fields, bound)

    def partitions(self) -> list[dict[str, str]]:
        """The changed partitions, such as `{"ts_day": "2026-03-01"}`. An unpartitioned table has one, which is `{}`."""
        keys = dict.fromkeys(file.partition_key for file in self._files)
        return sorted((self._state.metadata.describe_partition(*key) for key in keys), key=lambda p: list(p.items()))

    def partition_filter(self) -> Expression:
        """A filter for all rows of the changed partitions. It works on any table that has their source columns."""
        metadata, parts = self._state.metadata, []
        columns = metadata.schema.by_id
        for spec_id in dict.fromkeys(file.spec_id for file in self._files):
            usable = [
                (index, (columns[f.source_id].name, f.transform))
                for index, f in enumerate(metadata.specs[spec_id].fields)
                if f.source_id in columns and f.transform.known and f.transform != VOID
            ]
            if not usable:
                return TRUE
            values = {tuple(f.partition[index] for index, _ in usable) for f in self._files if f.spec_id == spec_id}
            parts.append(InPartitions(tuple(term for _, term in usable), frozenset(values)))
        return any_of(parts) if parts else FALSE

    def may_touch(self, where: str | Expression | None) -> bool:
        """Whether a changed row may pass a filter. It is false only if metadata proves that none does.

        Args:
            where: The filter.
        """
        bound = bind_filter(where, self._state.metadata.schema)
        return bool(matching(self._state, [FileTask(Entry(ADDED, 0, 0, 0, file)) for file in self._files], bound))

    def value_ranges(self, *columns: str) -> list[tuple[tuple[Any, Any], ...]]:
        """The ranges of values that the changed files hold, from metadata.

        Args:
            *columns: The columns to report.

        Returns:
            For each changed file, an inclusive `(least, greatest)` for each column. None stands for an unknown bound.
            Files with the same ranges share an entry.
        """
        metadata = self._state.metadata

        def bounds_of(file: DataFile, name: str) -> tuple[Any, Any]:
            column = metadata.schema.column(name)
            known = [file_bounds(file, column), *partition_bounds(file, metadata.specs[file.spec_id], column)]
            least = max((b.least for b in known if b.least is not None), default=None)
            greatest = min((b.greatest for b in known if b.greatest is not None), default=None)
            return to_python(column.primitive, least), to_python(column.primitive, greatest)

        return list(dict.fromkeys(tuple(bounds_of(file, name) for name in columns) for file in self._files))

    def _one_by_one(self) -> list[Changes]:
        """Each snapshot by itself, oldest first. What has been read is not read again."""
        parts = [Changes(self._state, (snapshot,)) for snapshot in self.snapshots]
        for part, entries in zip(parts, self._entries, strict=True):
            vars(part)["_entries"] = [entries]
        return parts

    @cached_property
    def _entries(self) -> list[list[Entry]]:
        return changed_entries(self._state, self.snapshots)

    @cached_property
    def _files(self) -> list[DataFile]:
        # A delete file's statistics are not about the rows that it deletes; only its partition is.
        files = (entry.file for entries in self._entries for entry in entries)
        return [f if f.content == DATA else DataFile(*f[:7]) for f in files]
