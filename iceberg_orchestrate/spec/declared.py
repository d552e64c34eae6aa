"""A schema as people declare it: Arrow's, or a list of columns such as {"name": "id", "type": "long", "key": True}.

Either becomes an Arrow schema. A field's metadata has its description under "doc", and "key": "true" if it is a key.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import pyarrow as pa

from ..errors import InvalidArgument, Remedy, SchemaMismatch, Setting, UnsupportedFeature, require_choice
from .arrow_types import MAX_NESTING, arrow_type
from .types import FLOATS, OPAQUE, Primitive, Schema, parse_primitive

Declaration: TypeAlias = "pa.Schema | Sequence[Mapping[str, Any]]"

_SPELT_OUT = b"nanoseconds"  # in a field's metadata
_COLUMN_KEYS = {"name": str, "type": str | pa.DataType, "required": bool, "key": bool, "doc": str}


def as_schema(declared: Declaration) -> pa.Schema:
    if isinstance(declared, pa.Schema) or hasattr(declared, "__arrow_c_schema__"):
        return pa.schema(declared)
    if isinstance(declared, list | tuple) and all(isinstance(column, Mapping) for column in declared):
        return pa.schema(map(_field_of, declared))
    raise InvalidArgument(
        f"A {type(declared).__name__} is not a schema. Give a pyarrow.Schema, such as data.schema, or a list of "
        "columns such as {'name': 'id', 'type': 'long'}."
    )


def declared_field(name: str, kind: pa.DataType, required: bool, is_key: bool, doc: str | None) -> pa.Field:
    notes = ({"doc": doc} if doc else {}) | ({"key": "true"} if is_key else {})
    return pa.field(name, kind, not (required or is_key), notes or None)


def doc_of(field: pa.Field) -> str | None:
    return (field.metadata or {}).get(b"doc", b"").decode() or None


def key_names(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if (field.metadata or {}).get(b"key") == b"true"]


def require_nanoseconds_kept(schema: pa.Schema, format_version: int) -> None:
    """Arrow's nanoseconds become microseconds before version 3. A type that was spelt out must not."""
    for field in schema if format_version < 3 else ():
        if _SPELT_OUT in (field.metadata or {}):
            raise UnsupportedFeature(
                f"Column {field.name!r} holds nanoseconds, which need format version 3.",
                Remedy("Use timestamp or timestamptz, or give {}.", Setting("format_version", 3)),
            )


def with_keys(schema: Schema, names: Sequence[str]) -> Schema:
    """With these as its identifier fields, by Iceberg's rules for those."""
    fields = [schema.column(name).field for name in names]
    for field in fields:
        if not field.required or not isinstance(field.type, Primitive) or field.type.name in FLOATS | OPAQUE:
            raise SchemaMismatch(
                f"Column {field.name!r} cannot be a key: a key is required, and is neither nested nor a float. "
                "Change the column, or choose another."
            )
    return replace(schema, identifier_ids=tuple(field.id for field in fields))


def parse_type(text: str, depth: int = 0) -> pa.DataType:
    """An Iceberg type as `describe` prints it, such as "decimal(9, 2)" or "map<string, list<long>>"."""
    if not (nested := re.fullmatch(r"\s*(list|map|struct)\s*<(.*)>\s*", text, re.IGNORECASE | re.DOTALL)):
        kind = parse_primitive(text)
        if kind.name in OPAQUE:
            raise UnsupportedFeature(f"A column of type {kind} cannot be declared. Add it to the table afterwards.")
        if kind.name == "decimal" and not (0 < kind.precision <= 38 and kind.scale <= kind.precision):
            raise InvalidArgument(f"{text!r} is not a type. A decimal has 1 to 38 digits, and no greater scale.")
        return arrow_type(kind)
    shape, parts = nested[1].lower(), _members(nested[2]) if depth < MAX_NESTING else []
    if shape == "struct" and parts and all(":" in part for part in parts):
        pairs = (part.split(":", 1) for part in parts)
        return pa.struct([(name.strip(), parse_type(kind, depth + 1)) for name, kind in pairs])
    if len(parts) == {"list": 1, "map": 2}.get(shape):
        return (pa.list_ if shape == "list" else pa.map_)(*(parse_type(part, depth + 1) for part in parts))
    raise InvalidArgument(f"{text!r:.80} is not a type. Write list<long>, map<string, long> or struct<id: long>.")


def _members(text: str) -> list[str]:
    """Split at the commas that no bracket encloses."""
    members, depth = [""], 0
    for character in text:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            members.append("")
        else:
            members[-1] += character
    return members


def _field_of(column: Mapping[str, Any]) -> pa.Field:
    for key, value in column.items():
        require_choice("key of a declared column", key, _COLUMN_KEYS)
        if value is not None and not isinstance(value, _COLUMN_KEYS[key]):
            raise InvalidArgument(f"A declared column's {key!r} cannot be {value!r:.60}. Correct it.")
    if not column.get("name") or column.get("type") is None:
        raise InvalidArgument(f"The declared column {dict(column)!r:.80} lacks its 'name' or its 'type'. Give both.")
    kind = parse_type(column["type"]) if isinstance(column["type"], str) else column["type"]
    required, is_key = bool(column.get("required")), bool(column.get("key"))
    field = declared_field(column["name"], kind, required, is_key, column.get("doc"))
    is_spelt_out = isinstance(column["type"], str) and "timestamp[ns" in str(kind)
    return field.with_metadata({**(field.metadata or {}), _SPELT_OUT: b"true"}) if is_spelt_out else field
