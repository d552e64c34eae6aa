"""The two tables that users query beside a target: its loaded files, and its quarantine.

They show what counts on the target's main branch. Each has a checkpoint that says which batch it shows, and is brought
up to the target's after a commit. A loader that dies in between leaves that to the next one, and doubles nothing.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

import pyarrow as pa

from ..catalog.base import Backend, Handle
from ..commit.attempt import Attempt
from ..commit.checkpoints import same
from ..commit.loop import commit
from ..consume.checkpoint import read_checkpoint
from ..errors import AlreadyExists, ConsumerGap, IcebergError, NoSuchTable
from ..scan.planning import plan_files
from ..scan.reading import read_tasks
from ..spec.binding import NEVER, Test
from ..spec.expressions import Expression, col
from ..spec.metadata import MAIN
from ..spec.types import Primitive
from ..storage.state import TableState
from ..write.companions import (
    FILES,
    LOG_OF,
    QUARANTINE,
    STAGED,
    companion_name,
    log_name,
    open_companion,
    write_companion,
)
from ..write.new_rows import Conversion
from ..write.pending import PendingWrite, commit_pending
from ..write.unit_of_work import PositionMoved
from .file_record import KIND, RECORD_PREFIX, Entry, read_record

logger = logging.getLogger("iceberg_orchestrate")

_OF_A_LOAD = {"name": "string", "loaded_at": "timestamptz", "run_id": "string"}
BAD_ROW = {"file": "string", "line": "long", "text": "string", "reason": "string"}
_SHOWN = "shown"  # the kind of a log's own checkpoint
_MAX_RACES = 20
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Log:
    suffix: str
    purpose: str
    columns: Mapping[str, str]
    follows: str  # in the target's checkpoint: the last batch that changed this log
    rows: Callable[[Backend, TableState, str, Sequence[Entry]], Iterable[pa.Table]]


def open_logs(backend: Backend, owner: TableState, *, with_quarantine: bool) -> None:
    """Before the target's commit, so that a log which cannot be made stops the load."""
    for log in _LOGS if with_quarantine else _LOGS[:1]:
        _open(backend, owner, log)


def stage_bad_rows(backend: Backend, owner: TableState, batch: str, parts: Iterable[pa.Table]) -> None:
    """They wait in a companion of the quarantine, where erasing the one reaches the other, until their batch counts."""
    quarantine = _open(backend, owner, _LOGS[1])
    columns = {name: Primitive(kind) for name, kind in (BAD_ROW | {"_batch": "string"}).items()}
    copies = [quarantine.metadata.schema.column(name).id for name in BAD_ROW]
    name, purpose = companion_name(quarantine, STAGED), "every load's bad rows, and must not be changed"
    staged = open_companion(backend, quarantine, name, columns, purpose, copies=copies)
    labelled = (rows.append_column("_batch", pa.repeat(batch, rows.num_rows)) for rows in parts)
    write_companion(backend, staged, labelled, NEVER)


def update_logs(target: Handle, names: Iterable[str]) -> None:
    """Never raises for a fault outside, since the target's own commit has been made."""
    for name in sorted(names):
        for log in _LOGS:
            try:
                for _ in range(_MAX_RACES):
                    with contextlib.suppress(PositionMoved):
                        _update(target, name, log)
                        break
            except IcebergError as error:
                logger.warning("%s%s is out of date until the next load: %s", target.name, log.suffix, error)


def record_names(*states: TableState) -> set[str]:
    keys = {key for state in states for key in state.metadata.properties if key.startswith(RECORD_PREFIX)}
    return {unquote(key.removeprefix(RECORD_PREFIX).partition("@")[0]) for key in keys}


def follow_main(target: Handle, *states: TableState) -> None:
    """After a publish or a rollback. `states` are the table before and after it."""
    update_logs(target, record_names(*states))


def move_branch(target: Handle, move: Callable[[Attempt], _Result], table_uuid: str | None = None) -> _Result:
    """Commit a rollback or an undo, and let the logs follow it."""
    done = commit(target, lambda attempt: (attempt.base, move(attempt)), table_uuid=table_uuid)
    follow_main(target, done.result[0], done.state)
    return done.result[1]


def _open(backend: Backend, owner: TableState, log: _Log) -> TableState:
    columns = {name: Primitive(kind) for name, kind in log.columns.items()}
    state = open_companion(backend, owner, log_name(owner.identifier, log.suffix), columns, log.purpose, mark=LOG_OF)
    if state.metadata.properties.get(LOG_OF) != str(owner.metadata.uuid):
        whose = (
            "is left from an earlier table of that name"
            if LOG_OF in state.metadata.properties
            else "was not created by this library"
        )
        raise AlreadyExists(
            f"{owner.name} keeps {log.purpose} in {state.name}, but a table of that name exists, and {whose}. Nothing "
            "was written. Rename or drop it."
        )
    return state


def _update(target: Handle, name: str, log: _Log) -> None:
    handle = Handle(target.backend, log_name(target.identifier, log.suffix))
    try:
        state = handle.load()
    except NoSuchTable:
        return
    owner = target.load()  # after the log, so that what the log shows is never newer
    if state.metadata.properties.get(LOG_OF) != str(owner.metadata.uuid):
        return
    value = read_checkpoint(owner.name, owner.metadata, name, MAIN, False, kind=KIND).value
    wanted = {"root": value["root"], "batch": value[log.follows]} if value and value[log.follows] else None
    try:
        mark = read_checkpoint(state.name, state.metadata, name, MAIN, False, kind=_SHOWN)
    except ConsumerGap:
        mark = read_checkpoint(state.name, state.metadata, name, MAIN, True, kind=_SHOWN)
    if same(mark.value, wanted) and not mark.advance.restarts:
        return
    record, _ = read_record(target.backend, owner.name, value)
    files = record.files_at(wanted["batch"] if wanted else None) or {}
    # What it shows of another chain, or of a checkpoint that is lost, is not known. Then all of that goes.
    shown = None if mark.advance.restarts else record.files_at(mark.value and mark.value["batch"])
    stale: Expression | None = col("name") == name
    if shown is not None:
        gone = [file for file, entry in shown.items() if files.get(file) is not entry]
        stale = (col("name") == name) & col("file").isin(gone) if gone else None
    entries = [entry for file, entry in files.items() if (shown or {}).get(file) is not entry]
    write = PendingWrite(handle, state, "append" if stale is None else "overwrite", None, MAIN, "skip", None)
    write.warns = False
    try:
        write.consume([mark.advanced_to(wanted)])
        rows = log.rows(target.backend, state, name, entries)
        if stale is None:
            write.append(rows, Conversion())
        else:
            write.replace_rows(rows, lambda _: stale, Conversion())
        commit_pending([write])
    finally:
        write.discard()


def _of_a_load(name: str, entries: Sequence[Entry]) -> dict[str, pa.Array]:
    return {
        "name": pa.array([name] * len(entries), pa.string()),
        "loaded_at": pa.array([entry.loaded_ms * 1000 for entry in entries], pa.timestamp("us", "UTC")),
        "run_id": pa.array([entry.run_id for entry in entries], pa.string()),
    }


def _file_rows(_: Backend, __: TableState, name: str, entries: Sequence[Entry]) -> Iterator[pa.Table]:
    kinds = {"file": pa.string(), "size": pa.int64(), "version": pa.string(), "rows": pa.int64()}
    kinds["bad_rows"] = pa.int64()
    own = {column: pa.array([getattr(entry, column) for entry in entries], kind) for column, kind in kinds.items()}
    yield pa.table(own | _of_a_load(name, entries))


def _bad_rows(backend: Backend, quarantine: TableState, name: str, entries: Sequence[Entry]) -> Iterator[pa.Table]:
    wanted = {(entry.batch, entry.file): entry for entry in entries if entry.bad_rows}
    try:
        staged = Handle(backend, companion_name(quarantine, STAGED)).load()
    except NoSuchTable:  # the quarantine was dropped to be rid of them
        return
    schema = staged.metadata.schema
    bound = Test("in", schema.column("_batch"), tuple(sorted({batch for batch, _ in wanted}))) if wanted else NEVER
    for rows in read_tasks(staged, plan_files(staged, staged.metadata.head(), bound), schema.fields, bound):
        owners = list(map(wanted.get, zip(rows["_batch"].to_pylist(), rows.column(0).to_pylist(), strict=True)))
        kept = rows.filter(pa.array([entry is not None for entry in owners], pa.bool_()))
        yield pa.table(dict(zip(BAD_ROW, kept.columns, strict=False)) | _of_a_load(name, list(filter(None, owners))))


_OF_A_FILE = {"file": "string", "size": "long", "version": "string", "rows": "long", "bad_rows": "long"}
_LOGS = (
    _Log(FILES, "the files that it has loaded", _OF_A_FILE | _OF_A_LOAD, "batch", _file_rows),
    _Log(QUARANTINE, "the rows that it could not load", BAD_ROW | _OF_A_LOAD, "bad", _bad_rows),
)
