"""Companion tables: where a table keeps state that is too big for a snapshot's summary.

A companion is an ordinary Iceberg table beside its owner. Its name has the start of the owner's uuid, so that it is
found after a rename, and is never taken over by a new table of the old name.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import partial

import orjson

from ..catalog.base import Handle, Identifier
from ..commit.attempt import Attempt
from ..commit.checkpoints import remembered_states
from ..commit.loop import commit
from ..errors import NoSuchNamespace, NoSuchTable
from ..spec.metadata import TableMetadata
from ..spec.types import Column, Field, Schema, can_promote
from ..storage.state import TableState
from .new_rows import schema_updates

OWNER = "orchestrate.companion.owner"  # a property of the companion: its owner's uuid
COLUMNS = "orchestrate.companion.columns"  # JSON: for each of its first columns, the id of the owner's that it copies


def companion_name(owner: TableState, suffix: str) -> Identifier:
    return (*owner.identifier[:-1], f"{owner.identifier[-1]}{_mark(owner.metadata)}{suffix}")


def companions_of(owner: Handle, state: TableState) -> list[Handle]:
    """Also those that no checkpoint names, as after a crash or a rollback."""
    names = {tuple(memory["table"]) for memory in remembered_states(state.metadata)}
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
