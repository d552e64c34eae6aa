"""Schema changes. Each function takes a schema and gives a new one; ids are never reused."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..errors import InvalidArgument, Remedy, SchemaMismatch, Setting, UnsupportedFeature
from .arrow_types import (
    arrow_children,
    field_from_arrow,
    is_list,
    plain_type,
    primitive_from_arrow,
    require_unreserved,
    with_fresh_ids,
)
from .metadata import TableMetadata
from .transforms import VOID
from .types import (
    DATE,
    OPAQUE,
    UNKNOWN,
    Column,
    Field,
    List,
    Map,
    Primitive,
    Schema,
    Struct,
    Type,
    can_promote,
    children,
    parse_primitive,
    with_children,
)
from .values import locate, to_json, value_range

Fields = tuple[Field, ...]


def merge(schema: Schema, incoming: pa.Schema, last_column_id: int, format_version: int) -> Schema:
    """The schema with the data's new columns added, and widened where the data's type is wider. Nothing is dropped."""
    ids = itertools.count(max(last_column_id, *schema.by_id) + 1)
    return replace(schema, fields=_merge_fields(schema.fields, list(incoming), ids, format_version, ""))


def _merge_fields(fields: Fields, incoming: list[pa.Field], ids: Iterator[int], version: int, inside: str) -> Fields:
    given = {f.name: f for f in incoming}
    merged = [
        replace(f, type=_merge_type(f, given[f.name], ids, version, inside)) if f.name in given else f for f in fields
    ]
    existing = {f.name for f in fields}
    for new in (f for f in incoming if f.name not in existing):
        _require_free_name(merged, new.name, inside)
        # Old rows have no value for it, so it cannot be required.
        merged += with_fresh_ids((replace(field_from_arrow(new, version, inside), required=False),), ids)
    return tuple(merged)


def _merge_type(field: Field, incoming: pa.Field, ids: Iterator[int], version: int, inside: str) -> Type:
    kind, old = plain_type(incoming.type), field.type
    if pa.types.is_null(kind):
        return old
    if old == UNKNOWN:
        return with_fresh_ids((field_from_arrow(incoming, version, inside),), itertools.chain([field.id], ids))[0].type
    if isinstance(old, Primitive):
        wider = primitive_from_arrow(incoming.type, version)
        # pandas has no date type, so a timestamp offered for a date is no sign that the column should change.
        return wider if wider and old != DATE and can_promote(old, wider, version) else old
    if isinstance(old, Map) and is_list(kind) and [f.name for f in arrow_children(kind.value_type)] == ["key", "value"]:
        kind = pa.map_(pa.string(), kind.value_type.field("value"))  # a map as a list of pairs
    same_shape = {Struct: pa.types.is_struct, List: is_list, Map: pa.types.is_map}[type(old)](kind)
    if not same_shape:
        return old
    merged = _merge_fields(old.fields, arrow_children(kind), ids, version, f"{inside}{field.name}.")
    return with_children(old, (old.fields[0], merged[1]) if isinstance(old, Map) else merged)  # keys keep their type


def with_current_names(written: Schema, current: Schema, last_column_id: int) -> Schema:
    """A writer's schema after others changed the table's: renamed as they renamed, without what they dropped.

    Ids above `last_column_id` are the writer's own new columns, whatever the table has since used those ids for.
    """

    def follow(fields: Fields) -> Fields:
        kept = [f for f in fields if f.id > last_column_id or f.id in current.by_id]
        named = [f if f.id > last_column_id else replace(f, name=current.by_id[f.id].field.name) for f in kept]
        return tuple(replace(f, type=with_children(f.type, follow(children(f.type)))) for f in named)

    return Schema(follow(written.fields))


def files_fit(written: Fields, target: Fields, format_version: int) -> bool:
    """Whether files with the `written` fields mean the same under the `target` ones."""
    by_name = {f.name: f for f in written}
    for wanted in target:
        have = by_name.pop(wanted.name, None)
        if have is None:
            if wanted.required and wanted.initial_default is None:
                return False
        elif have.id != wanted.id or (wanted.required and not have.required):
            return False
        elif isinstance(have.type, Primitive) or type(have.type) is not type(wanted.type):
            # Java cannot read dates as timestamps.
            if have.type != wanted.type and (
                have.type == DATE or not can_promote(have.type, wanted.type, format_version)
            ):
                return False
        elif not files_fit(children(have.type), children(wanted.type), format_version):
            return False
    return not by_name


def add_column(
    metadata: TableMetadata, name: str, kind: str | pa.DataType, doc: str | None, default: Any, required: bool
) -> Schema:
    schema = metadata.schema
    parent_name, _, leaf = name.rpartition(".")
    parent = schema.by_name.get(parent_name)
    if parent and not isinstance(parent.field.type, Struct):
        raise SchemaMismatch(f"{parent_name!r} has type {parent.field.type}. Only a struct can take a new field.")
    leaf = leaf if parent else name
    _require_free_name(
        children(parent.field.type) if parent else schema.fields, leaf, f"{parent_name}." if parent else ""
    )
    if required and default is None:
        raise SchemaMismatch(f"Rows that exist have no value for {name!r}. Give it a default, or make it optional.")
    new_type = _as_type(kind, name, metadata.format_version)
    extras = {"doc": doc} if doc else {}
    if default is not None:
        extras |= dict.fromkeys(("initial-default", "write-default"), _default_json(name, new_type, default))
    added = with_fresh_ids((Field(0, leaf, new_type, required, extras),), itertools.count(metadata.last_column_id + 1))
    if parent is None:
        return replace(schema, fields=schema.fields + added)
    return _edit(schema, parent, lambda f: replace(f, type=Struct(children(f.type) + added)))


def rename_column(metadata: TableMetadata, name: str, new_name: str) -> Schema:
    column = _struct_member(metadata.schema, name)
    others = (f for f in _siblings(metadata.schema, column) if f.id != column.id)
    _require_free_name(others, new_name, "".join(f"{parent}." for parent in column.path[:-1]))
    return _edit(metadata.schema, column, lambda f: replace(f, name=new_name))


def drop_column(metadata: TableMetadata, name: str) -> Schema:
    schema = metadata.schema
    column = _struct_member(schema, name)
    if len(_siblings(schema, column)) == 1:
        raise SchemaMismatch(
            f"{name!r} is the only column at its level, which cannot be left empty. Add another first."
        )
    dropped = _edit(schema, column, lambda _: None)
    partitioning = [f for f in metadata.spec.fields if f.transform != VOID]  # format v1 keeps dropped fields, as void
    users = (
        ("the partitioning", Setting("table.set_partitioning()"), [f.source_id for f in partitioning]),
        ("the sort order", Setting("table.set_sort_order()"), [f.source_id for f in metadata.sort_order.fields]),
        ("the table's identifier", "the engine that set it", list(schema.identifier_ids)),
    )
    for user, way, ids in users:
        if any(number in schema.by_id and number not in dropped.by_id for number in ids):
            raise SchemaMismatch(f"Column {name!r} is part of {user}.", Remedy("Change that first, with {}.", way))
    return dropped


def widen_column(metadata: TableMetadata, name: str, kind: str | pa.DataType) -> Schema:
    column, version = metadata.schema.column(name), metadata.format_version
    old, new = column.field.type, _as_type(kind, name, version)
    if old != new and not can_promote(old, new, version):
        raise SchemaMismatch(
            f"Column {name!r} cannot change from {old} to {new}: Iceberg widens int to long, float to double, a "
            "decimal's precision and, in format 3, a date that no file holds to timestamp. Add a new column instead."
        )
    fields = (f for spec in metadata.specs.values() for f in spec.fields if f.source_id == column.id)
    if old == DATE != new and any(f.transform.name in ("identity", "bucket") for f in fields):
        raise SchemaMismatch(f"Widening {name!r} would change its partition values. Add a new column instead.")
    ids = itertools.chain([column.id], itertools.count(metadata.last_column_id + 1))
    extras = dict(column.field.extras)
    if old == DATE != new:  # Java cannot load a timestamp whose default is spelt as a date
        extras |= {key: f"{extras[key]}T00:00:00" for key in ("initial-default", "write-default") if extras.get(key)}
    return _edit(metadata.schema, column, lambda f: with_fresh_ids((replace(f, type=new, extras=extras),), ids)[0])


def make_optional(metadata: TableMetadata, name: str) -> Schema:
    column = metadata.schema.column(name)
    is_key = len(column.trail) > 1 and isinstance(column.trail[-2].type, Map) and column.field.name == "key"
    # Java cannot load a table whose identifier lies in an optional struct.
    identifying = {f.id for number in metadata.schema.identifier_ids for f in metadata.schema.by_id[number].trail}
    if is_key or column.id in identifying:
        raise SchemaMismatch(f"{name!r} is a map key or part of the table's identifier, so it has to stay required.")
    return _edit(metadata.schema, column, lambda f: replace(f, required=False))


def _as_type(kind: str | pa.DataType, name: str, format_version: int) -> Type:
    if isinstance(kind, str):
        return parse_primitive(kind)
    if not isinstance(kind, pa.DataType):
        raise InvalidArgument(
            f"{kind!r} is not a type. Give an Arrow type such as pa.int64(), or a name such as 'long'."
        )
    return field_from_arrow(pa.field(name, kind), format_version).type


def _default_json(name: str, kind: Type, default: Any) -> Any:
    if not isinstance(kind, Primitive) or kind.name in OPAQUE:
        raise UnsupportedFeature(f"A column of type {kind} cannot be given a default. Add {name!r} without one.")
    try:
        value, exact = locate(kind, default)
        limits = value_range(kind)
        if not exact or (limits and not limits[0] <= value <= limits[1]):
            raise ValueError("give a value that the type holds exactly")
    except ValueError as error:
        raise InvalidArgument(f"{default!r} cannot be the default of {name!r}, of type {kind}: {error}.") from None
    return to_json(kind, value)


def _require_free_name(fields: Iterable[Field], name: str, inside: str) -> None:
    if not name:
        raise InvalidArgument("A column's name must not be empty. Give it one.")
    if not inside:
        require_unreserved(name)
    # Spark and Trino ignore case, and could no longer tell the two apart.
    if twin := next((f for f in fields if f.name.lower() == name.lower()), None):
        raise SchemaMismatch(
            f"Column {inside + name!r} cannot be added: the table has {inside + twin.name!r}. "
            "Use that column's exact name, or a name that differs by more than case."
        )


def _struct_member(schema: Schema, name: str) -> Column:
    column = schema.column(name)
    if len(column.trail) > 1 and not isinstance(column.trail[-2].type, Struct):
        raise SchemaMismatch(f"{name!r} is a fixed part of a list or map. Change the column that holds it instead.")
    return column


def _siblings(schema: Schema, column: Column) -> Fields:
    return children(column.trail[-2].type) if len(column.trail) > 1 else schema.fields


def _edit(schema: Schema, column: Column, change: Callable[[Field], Field | None]) -> Schema:
    def visit(fields: Fields) -> Fields:
        edited = (
            change(f) if f.id == column.id else replace(f, type=with_children(f.type, visit(children(f.type))))
            for f in fields
        )
        return tuple(f for f in edited if f is not None)

    return replace(schema, fields=visit(schema.fields))
