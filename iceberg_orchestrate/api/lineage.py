"""Which snapshots of which tables a snapshot was made from, by the summary key orchestrate.inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache

import orjson

from ..errors import CorruptFile, InvalidArgument, NoSuchNamespace, NoSuchTable
from ..run import INPUTS
from ..spec.history import ancestry, changes_rows, last_write_id
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from .overview import Commit, commits_of
from .table import Table


@dataclass(frozen=True)
class Origin:
    """A snapshot, and the one that read it.

    `status` is "ok", "expired", "no_table", "repeated" (its inputs are listed under an earlier mention) or
    "deeper" (it has inputs beyond the depth that was asked for).
    """

    depth: int
    table: str
    snapshot_id: str
    status: str
    read_by_table: str | None
    read_by_snapshot_id: str | None
    committed_at: datetime | None = None
    operation: str | None = None
    run_id: str | None = None
    writer: str | None = None


_History = tuple[TableMetadata, dict[int, Commit]]


def lineage(
    table: Table, find: Callable[[str], Table], snapshot_id: str | None = None, ref: str = MAIN, max_depth: int = 10
) -> list[Origin]:
    """A snapshot, by default the latest write, and then its inputs, depth first. `find` gives a table by name."""
    metadata = table._handle.load().metadata
    head = metadata.existing_head(ref) if snapshot_id is None else metadata.snapshot(snapshot_id)
    if head is None:
        return []
    start = head.id if snapshot_id is not None else _write_behind(metadata, head)

    @cache
    def history_of(name: str) -> _History | None:
        # A run may name inputs that are in another catalog, or are no Iceberg tables at all.
        with contextlib.suppress(NoSuchTable, NoSuchNamespace, InvalidArgument):
            found = metadata if name == table.name else find(name)._handle.load().metadata
            return found, commits_of(found)
        return None

    return list(_walk(table.name, str(start), history_of, max_depth))


def _walk(table: str, start: str, history_of: Callable[[str], _History | None], max_depth: int) -> Iterator[Origin]:
    listed: set[tuple[str, str]] = set()
    pending: list[tuple[int, str, str, tuple[str | None, str | None]]] = [(0, table, start, (None, None))]
    while pending:
        depth, name, number, reader = pending.pop()
        history = history_of(name)
        if history is None or not number.removeprefix("-").isdecimal() or int(number) not in history[1]:
            yield Origin(depth, name, number, "expired" if history else "no_table", *reader)
            continue
        metadata, commit = history[0], history[1][int(number)]
        write = metadata.snapshots.get(_write_behind(metadata, metadata.snapshot(number)))
        inputs = _inputs(name, write) if write else {}
        status = "ok" if write else "expired"
        if inputs and ((name, number) in listed or depth == max_depth):
            status = "repeated" if (name, number) in listed else "deeper"
        elif inputs:
            listed.add((name, number))
            pending += [(depth + 1, *source, (name, number)) for source in sorted(inputs.items(), reverse=True)]
        yield Origin(
            depth, name, number, status, *reader, commit.committed_at, commit.operation, commit.run_id, commit.writer
        )


def _write_behind(metadata: TableMetadata, snapshot: Snapshot) -> int:
    """Maintenance reads no input: its rows are those of the write before it, which may be expired."""
    writes = (s.id for s in ancestry(metadata, snapshot) if changes_rows(s) or INPUTS in s.summary)
    return next(writes, None) or last_write_id(metadata, snapshot) or snapshot.id


def _inputs(table: str, snapshot: Snapshot) -> dict[str, str]:
    try:
        return {name: str(number) for name, number in orjson.loads(snapshot.summary.get(INPUTS, "{}")).items()}
    except (ValueError, AttributeError):
        raise CorruptFile(
            f"The summary of snapshot {snapshot.id} of {table} has an {INPUTS} that is not a JSON object, so its "
            "inputs are not known. Start from another snapshot."
        ) from None
