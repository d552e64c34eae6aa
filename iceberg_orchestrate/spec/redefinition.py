"""A new schema in place of a table's, for when all its rows are replaced too."""

from __future__ import annotations

import itertools
from dataclasses import replace

import pyarrow as pa

from ..errors import Remedy, SchemaMismatch, Setting
from .arrow_types import arrow_type, schema_from_arrow, with_fresh_ids
from .declared import key_names, with_keys
from .metadata import TableMetadata
from .transforms import VOID
from .types import Field, Schema, can_promote


def redefined_schema(metadata: TableMetadata, incoming: pa.Schema, is_declared: bool) -> Schema:
    """A column keeps its id if its old files stay readable, and so its values in the snapshots before.

    A declared schema is taken as it is. Data says less: it leaves a wider type, a description and a key as they are.
    """
    old, version = {field.name: field for field in metadata.schema.fields}, metadata.format_version
    untyped = {f.name: old[f.name] for f in incoming if pa.types.is_null(f.type) and f.name in old}
    typed = pa.schema(f.with_type(arrow_type(untyped[f.name].type)) if f.name in untyped else f for f in incoming)
    ids = itertools.count(metadata.last_column_id + 1)

    def column(new: Field) -> Field:
        was = old.get(new.name)
        if was and not is_declared and (new.name in untyped or can_promote(new.type, was.type, version)):
            return was
        if was and (str(was.type) == str(new.type) or _widens(was, new, version)):
            kept = replace(was, type=new.type) if _widens(was, new, version) else was
            return replace(kept, required=new.required, extras={**kept.extras, **new.extras}) if is_declared else kept
        return with_fresh_ids((replace(new, required=new.required and is_declared),), ids)[0]

    schema = Schema(tuple(map(column, schema_from_arrow(typed, version).fields)))
    if is_declared:
        return with_keys(schema, key_names(incoming))
    keys = metadata.schema.identifier_ids
    return replace(schema, identifier_ids=keys if all(number in schema.by_id for number in keys) else ())


def replaced_schema(metadata: TableMetadata, incoming: pa.Schema, is_declared: bool) -> Schema:
    """The same, for a table that keeps its partitioning and sort order."""
    schema = redefined_schema(metadata, incoming, is_declared)
    partitioning = [f.source_id for f in metadata.spec.fields if f.transform != VOID]
    users = {"partitioning": partitioning, "sort order": [f.source_id for f in metadata.sort_order.fields]}
    for user, ids in users.items():
        for column in (metadata.schema.by_id[n] for n in ids if n in metadata.schema.by_id and n not in schema.by_id):
            call = Setting("table.set_partitioning()" if ids is partitioning else "table.set_sort_order()")
            raise SchemaMismatch(
                f"The new schema drops {column.name!r} or changes its type, and it is part of the table's {user}.",
                Remedy("Change that first, with {}.", call),
            )
    return schema


def _widens(was: Field, new: Field, version: int) -> bool:
    """Not from a date, which would change the values of its partitions."""
    return str(was.type) not in ("date", "unknown") and can_promote(was.type, new.type, version)
