"""The Arrow type for a new column whose values come in several types."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from ..spec.arrow_types import arrow_children, arrow_type, is_list, plain_type, primitive_from_arrow
from ..spec.types import FLOATS, TIMESTAMPS, Primitive

MAX_PRECISION = 38
_INTEGER_DIGITS = {"int": 10, "long": 19}


def common_schema(first: pa.Schema, second: pa.Schema) -> pa.Schema:
    return first if first.equals(second) else pa.schema(_common_fields(first, second))


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Only a proposal: converting to it refuses what it does not hold. If the two have nothing in common, `first`."""
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    one, other = plain_type(first), plain_type(second)
    for test, build in ((pa.types.is_struct, pa.struct), (is_list, _list_of), (pa.types.is_map, _map_of)):
        if test(one) and test(other):
            return build(_common_fields(arrow_children(one), arrow_children(other)))
    left, right = primitive_from_arrow(first, 3), primitive_from_arrow(second, 3)
    common = left and right and _common_primitive(left, right)
    return arrow_type(common) if common else first


def is_untyped(kind: pa.DataType) -> bool:
    """Whether some part of it has shown nothing but nulls, or empty lists or dicts."""
    inner = arrow_children(kind)
    return pa.types.is_null(kind) or kind == pa.struct([]) or any(is_untyped(f.type) for f in inner)


def _list_of(fields: list[pa.Field]) -> pa.DataType:
    return pa.list_(*fields)


def _map_of(fields: list[pa.Field]) -> pa.DataType:
    return pa.map_(*fields)


def _common_fields(first: Iterable[pa.Field], second: Iterable[pa.Field]) -> list[pa.Field]:
    others = {f.name: f for f in second}
    fields = []
    for field in first:
        other = others.pop(field.name, None) or pa.field(field.name, pa.null())
        fields.append(
            field.with_nullable(field.nullable or other.nullable).with_type(common_type(field.type, other.type))
        )
    return fields + [f.with_nullable(True) for f in others.values()]


def _common_primitive(one: Primitive, other: Primitive) -> Primitive | None:
    names = {one.name, other.name}
    if one == other:
        return one
    if names <= {"int", "long", *FLOATS}:
        return Primitive("double" if names & FLOATS else "long")
    if names <= {"int", "long", "decimal"}:
        digits = max(_INTEGER_DIGITS.get(p.name, p.precision - p.scale) for p in (one, other))
        scale = max(one.scale, other.scale)
        return Primitive("decimal", min(digits + scale, MAX_PRECISION), scale)
    if names <= {"decimal", *FLOATS}:
        return one if one.name == "decimal" else other
    if names <= {"date", *TIMESTAMPS}:
        zoned, fine = (any(mark in name for name in names) for mark in ("tz", "_ns"))
        return Primitive("timestamp" + "tz" * zoned + "_ns" * fine)
    if names <= {"binary", "fixed"}:
        return Primitive("binary")
    return Primitive("uuid") if names == {"uuid", "string"} else None
