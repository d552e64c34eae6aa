"""Companion tables: where a table keeps state that is too big for a snapshot's summary.

A companion is an ordinary Iceberg table beside its owner. Its name has the start of the owner's uuid, so that it is
found after a rename, and is never taken over by a new table of the old name.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import orjson
import pyarrow as pa

from ..catalog.base import Backend, Handle, Identifier, NewTable
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.checkpoints import companion_states, is_feeds_key
from ..commit.loop import commit
from ..commit.scratch import Scratch
from ..commit.snapshots import new_snapshot_id, stage_snapshot
from ..errors import AlreadyExists, CatalogError, NoSuchNamespace, NoSuchTable
from ..spec.arrow_types import arrow_schema
from ..spec.binding import NEVER, Bound
from ..spec.metadata import MAIN, TableMetadata, now_ms
from ..spec.partitioning import build_sort_order, build_spec
from ..spec.types import Column, Field, Primitive, Schema, can_promote
from ..storage.state import TableState
from .data_files import Layout, write_files
from .new_rows import schema_updates
from .removal import Replacement
from .row_edits import RowEdit

OWNER = "orchestrate.companion.owner"  # a property of the companion: its owner's uuid
COLUMNS = "orchestrate.companion.columns"  # JSON: for each of its first columns, the id of the owner's that it copies
# Logs are the tables beside a target that NewFiles keeps for users to read. They hold no state of the target's.
LOG_OF = "orchestrate.log.owner"  # a property of a log: its target's uuid
FILES, QUARANTINE = "__files", "__quarantine"
STAGED = "rows"  # the suffix of a quarantine's companion


def log_name(owner: Identifier, suffix: str) -> Identifier:
    return (*owner[:-1], owner[-1] + suffix)


def logs_of(backend: Backend, owner: TableState) -> dict[str, Handle]:
    """By suffix. A table that never had a feed has none, so the catalog is not asked."""
    holders = (owner.metadata.properties, *(snapshot.summary for snapshot in owner.metadata.snapshots.values()))
    found = {}
    for suffix in (FILES, QUARANTINE) if any(is_feeds_key(key) for holder in holders for key in holder) else ():
        handle = Handle(backend, log_name(owner.identifier, suffix))
        with contextlib.suppress(NoSuchTable, NoSuchNamespace):
            if handle.load().metadata.properties.get(LOG_OF) == str(owner.metadata.uuid):
                found[suffix] = handle
    return found


def companion_name(owner: TableState, suffix: str) -> Identifier:
    return (*owner.identifier[:-1], f"{owner.identifier[-1]}{_mark(owner.metadata)}{suffix}")


def open_companion(
    backend: Backend,
    owner: TableState,
    name: Identifier,
    columns: Mapping[str, Primitive],
    purpose: str,
    *,
    copies: Sequence[int] = (),
    partition_by: Sequence[str] = (),
    mark: str = OWNER,
    way_out: str = "",
) -> TableState:
    """Made if need be. `purpose` completes "the table that holds"; `way_out` is for one who may not make tables."""
    handle = Handle(backend, name)
    with contextlib.suppress(NoSuchTable):
        return handle.load()
    schema = Schema(tuple(Field(number, *column) for number, column in enumerate(columns.items(), 1)))
    properties = {
        mark: str(owner.metadata.uuid),
        **({COLUMNS: orjson.dumps(list(copies)).decode()} if mark == OWNER else {}),
        "comment": f"Kept for {owner.name}. It holds {purpose}.",
        "write.metadata.delete-after-commit.enabled": "true",
    }
    spec, order = build_spec(list(partition_by), schema), build_sort_order([], schema)
    try:
        with contextlib.suppress(AlreadyExists):
            version = max(2, owner.metadata.format_version)
            backend.create_table(name, NewTable(schema, spec, order, properties, version, None))
    except CatalogError as error:
        raise CatalogError(
            f"Nothing was written, since the table {handle.name}, which holds {purpose}, could not be made: {error} "
            f"Let this writer create it{way_out}."
        ) from error
    return handle.load()


def write_companion(
    backend: Backend,
    companion: TableState,
    parts: Iterable[pa.Table],
    stale: Bound = NEVER,
) -> int:
    """One commit adds the rows, and deletes those that are `stale`. Returns how many it added."""
    scratch, snapshot_id, schema = Scratch(), new_snapshot_id(), arrow_schema(companion.metadata.schema.fields)

    def typed(rows: pa.Table) -> pa.Table:
        given = dict(zip(rows.column_names, rows.columns, strict=True))
        columns = [given[f.name] if f.name in given else pa.nulls(rows.num_rows, f.type) for f in schema]
        return pa.Table.from_arrays(columns, schema=schema)

    try:
        files = tuple(write_files(Layout.of(companion, scratch), map(typed, parts)))

        def operation(attempt: Attempt) -> None:
            change = Change(added=files)
            if stale != NEVER:
                editor = Replacement(stale, files, scratch, None)
                change = RowEdit.of(attempt.state, attempt.metadata.head(), stale, editor).change
            stage_snapshot(attempt, MAIN, change, snapshot_id, {})

        commit(Handle(backend, companion.identifier), operation, scratch, companion.metadata.uuid)
    finally:
        scratch.discard(companion.storage)
    return sum(file.record_count for file in files)


def new_batch_id() -> str:
    """They sort by the time of their making."""
    return f"{now_ms():011x}{secrets.token_hex(5)}"


def companions_of(owner: Handle, state: TableState) -> list[Handle]:
    """Also those that no checkpoint names, as after a crash or a rollback."""
    names = {tuple(named["table"]) for named in companion_states(state.metadata)}
    with contextlib.suppress(NoSuchNamespace):
        beside = owner.backend.list_tables(owner.identifier[:-1])
        names.update(name for name in beside if _mark(state.metadata) in name[-1])
    found = []
    for handle in (Handle(owner.backend, name) for name in sorted(names)):
        with contextlib.suppress(NoSuchTable, NoSuchNamespace):
            found += [handle] if handle.load().metadata.properties.get(OWNER) == str(state.metadata.uuid) else []
    return found


def follow_owner(companion: Handle, owner: Schema) -> TableState:
    """Give its columns the names and types that the owner's have now, so that a filter on the one fits the other."""
    return commit(companion, partial(_follow, owner)).state


def _follow(owner: Schema, attempt: Attempt) -> None:
    schema = attempt.metadata.schema
    copied = [owner.by_id.get(number) for number in orjson.loads(attempt.metadata.properties[COLUMNS])]
    if all(copied):
        fields = [
            _like(f, column, attempt.metadata) for f, column in zip(schema.fields, copied, strict=False) if column
        ]
        followed = replace(schema, fields=(*fields, *schema.fields[len(fields) :]))
        attempt.apply(schema_updates(attempt.metadata, followed))


def _like(field: Field, copied: Column, companion: TableMetadata) -> Field:
    """Never narrower: a write that widened the column here may have failed before it widened the owner's."""
    is_wider = can_promote(field.type, copied.field.type, companion.format_version)
    return replace(field, name=copied.name, type=copied.field.type if is_wider else field.type)


def _mark(owner: TableMetadata) -> str:
    return f"__state_{str(owner.uuid)[:8]}"
