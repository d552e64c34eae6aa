"""From a file's columns to a schema's, by field id."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import CorruptFile, Remedy, Setting, UnsupportedFeature
from ..kernels.arrays import default_array, from_stored, nested, repeated, single, unnest
from ..spec.arrow_types import FIELD_ID, arrow_children, arrow_type, plain_type
from ..spec.name_mapping import NameMapping
from ..spec.types import Field, Primitive, Struct


@dataclass(frozen=True)
class Found:
    """A field of a file, and the name mapping for what is inside it."""

    index: int
    field: pa.Field
    mapping: NameMapping | None


def find_fields(
    fields: Iterable[pa.Field], mapping: NameMapping | None, constants: Mapping[int, Any]
) -> dict[int, Found]:
    """The fields by id. A partition value comes before a column that only the name mapping identifies."""
    found = {}
    for index, field in enumerate(fields):
        mapped, inner = (mapping or {}).get(field.name, (None, None))
        written = (field.metadata or {}).get(FIELD_ID)
        if written is not None:
            found[int(written)] = Found(index, field, inner)
        elif mapped is not None and mapped not in constants:
            found.setdefault(mapped, Found(index, field, inner))
    return found


def absent(wanted: Field, length: int, constants: Mapping[int, Any]) -> pa.Array:
    """A column that the file lacks: its identity partition value, else its initial default, else null."""
    if wanted.id in constants and isinstance(wanted.type, Primitive):
        return repeated(from_stored([constants[wanted.id]], wanted.type), length)
    return default_array(wanted.type, wanted.initial_default, length, "initial-default")


def project(column: pa.Array | pa.ChunkedArray, found: Found, wanted: Field, constants: Mapping[int, Any]) -> Any:
    kind = arrow_type(wanted.type)
    if isinstance(wanted.type, Primitive):
        if column.type == kind:
            return column
        if wanted.type.name == "unknown":
            return pa.nulls(len(column))
    if isinstance(column, pa.ChunkedArray):
        return pa.chunked_array([project(chunk, found, wanted, constants) for chunk in column.chunks], kind)
    array = column.storage if isinstance(column, pa.ExtensionArray) else column
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if isinstance(wanted.type, Primitive):
        return _variant(array, wanted, kind) if wanted.type.name == "variant" else _cast(array, kind)
    inner = arrow_children(plain_type(found.field.type))
    if isinstance(wanted.type, Struct):
        by_id = find_fields(inner, found.mapping, constants)
        members = [
            project(array.field(by_id[f.id].index), by_id[f.id], f, constants)
            if f.id in by_id
            else absent(f, len(array), constants)
            for f in wanted.type.fields
        ]
        return nested(kind, members, None, array.is_null())
    if len(inner) != len(wanted.type.fields):
        raise CorruptFile(
            f"Column {wanted.name!r} is a {wanted.type}, but a data file holds {array.type}. Restore that file, or "
            "roll the table back."
        )
    offsets, parts = unnest(array)
    members = [
        project(part, Found(0, field, (found.mapping or {}).get(f.name, (None, None))[1]), f, constants)
        for part, field, f in zip(parts, inner, wanted.type.fields, strict=True)
    ]
    return nested(kind, members, offsets, array.is_null())


def narrow(column: pa.ChunkedArray, full: Field, wanted: Field) -> Any:
    """A column without the struct fields that were not asked for."""
    if full == wanted:
        return column
    assert isinstance(full.type, Struct) and isinstance(wanted.type, Struct)
    array, by_id = single(column), {f.id: f for f in full.type.fields}
    members = [single(narrow(array.field(f.name), by_id[f.id], f)) for f in wanted.type.fields]
    return nested(wanted.type, members, None, array.is_null())


def has_field_ids(fields: Sequence[pa.Field]) -> bool:
    return any(FIELD_ID in (field.metadata or {}) for field in fields)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, array.cast(kind.storage_type))
    # Imported files may hold finer times than the column does; Java drops the excess too.
    return array.cast(kind, safe=not (pa.types.is_timestamp(array.type) and array.type.unit == "ns"))


def _variant(array: pa.Array, wanted: Field, kind: pa.DataType) -> pa.Array:
    if array.type.get_field_index("typed_value") >= 0:
        raise UnsupportedFeature(
            f"Column {wanted.name!r} is a shredded variant, which Arrow cannot yet put together again.",
            Remedy("Leave it out of {}, or read it with Spark.", Setting("columns")),
        )
    return nested(kind, [array.field(f.name).cast(f.type) for f in kind], None, array.is_null())
