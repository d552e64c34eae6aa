"""Iceberg types as Arrow types, and the reverse."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import orjson
import pyarrow as pa

from ..errors import SchemaMismatch
from .arrow_versions import UUID, is_bool8, is_uuid
from .types import METADATA_FIELDS, SPATIAL, Field, List, Map, Primitive, Schema, Struct, Type, children, with_children

FIELD_ID = b"PARQUET:field_id"
MAX_NESTING = 30  # Parquet readers stop at 100 levels, and a list takes two

_ARROW = {
    "unknown": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": pa.time64("us"),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamptz_ns": pa.timestamp("ns", "UTC"),
    "string": pa.string(),
    "uuid": UUID,
    "binary": pa.binary(),
    "geometry": pa.binary(),  # well-known binary
    "geography": pa.binary(),
    "variant": pa.struct([pa.field("metadata", pa.binary(), False), pa.field("value", pa.binary(), False)]),
}

# The metadata columns that engines add to every table. A changelog's columns are not among them: it may be stored.
_RESERVED_NAMES = {*METADATA_FIELDS, "_deleted", "_spec_id", "_partition"}
# Extension types whose meaning a column keeps. Any other would leave only its storage, such as a month's number.
_KNOWN_EXTENSIONS = {"arrow.uuid", "arrow.json", "arrow.bool8", "geoarrow.wkb", "ogc.wkb"}
_EXTENSION_ADVICE = {
    "pandas.period": "Convert it with .dt.to_timestamp() or .astype(str).",
    "pandas.interval": "Store its .left and .right, or convert it with .astype(str).",
}


class _WellKnownBinary(pa.ExtensionType):  # type: ignore[misc]
    """GeoArrow's type, from which the Parquet writer takes the GEOMETRY or GEOGRAPHY annotation."""

    def __init__(self, description: bytes) -> None:
        self.description = description
        super().__init__(pa.binary(), "geoarrow.wkb")

    def __arrow_ext_serialize__(self) -> bytes:
        return self.description

    @classmethod
    def __arrow_ext_deserialize__(cls, _: pa.DataType, description: bytes) -> _WellKnownBinary:
        return cls(description)


def arrow_type(of: Type, for_file: bool = False) -> pa.DataType:
    """With `for_file`, the type to write to Parquet: it has field ids, and no fields of type unknown."""
    if isinstance(of, Primitive):
        if for_file and of.name in SPATIAL:
            crs, _, edges = (part.strip() for part in of.parameters.partition(","))
            curved = {"edges": edges or "spherical"} if of.name == "geography" else {}
            return _WellKnownBinary(orjson.dumps({"crs": crs or "OGC:CRS84", **curved}))
        if of.name == "decimal":
            return pa.decimal128(of.precision, of.scale)
        return pa.binary(of.length) if of.name == "fixed" else _ARROW[of.name]
    fields = _arrow_fields(of.fields, for_file)
    if isinstance(of, Struct):
        return pa.struct(fields)
    return pa.list_(*fields) if isinstance(of, List) else pa.map_(*fields)


def arrow_schema(fields: tuple[Field, ...], for_file: bool = False) -> pa.Schema:
    return _arrow_schema(fields, for_file)


@lru_cache(maxsize=256)
def _arrow_schema(fields: tuple[Field, ...], for_file: bool) -> pa.Schema:
    return pa.schema(_arrow_fields(fields, for_file))


def _arrow_fields(fields: Iterable[Field], for_file: bool) -> list[pa.Field]:
    return [
        pa.field(f.name, arrow_type(f.type, for_file), not f.required, {FIELD_ID: str(f.id)} if for_file else None)
        for f in fields
        if not (for_file and f.type == Primitive("unknown"))
    ]


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type of the values, whatever their encoding."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    return plain_type(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else kind


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind)


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view)
    return any(test(kind) for test in tests)


def arrow_children(kind: pa.DataType) -> list[pa.Field]:
    """The fields inside a nested type, under Iceberg's names for them."""
    if not kind.num_fields:
        return []
    if pa.types.is_map(kind):
        return [kind.key_field.with_name("key"), kind.item_field.with_name("value")]
    if is_list(kind):
        return [kind.value_field.with_name("element")]
    return list(kind) if pa.types.is_struct(kind) else []


def member_names(struct: pa.DataType) -> list[str]:
    return [field.name for field in struct]


def require_distinct_names(names: Iterable[str], inside: str = "") -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise SchemaMismatch(f"The data has two columns named {inside + repeated[0]!r}. Rename or drop one of them.")


def require_distinct_in_any_case(names: Sequence[str], inside: str = "") -> None:
    """Spark and Trino ignore case, and could not tell two such columns apart."""
    require_distinct_names(names, inside)
    seen: dict[str, str] = {}
    for name in names:
        if (twin := seen.setdefault(name.lower(), name)) != name:
            raise SchemaMismatch(
                f"The columns {inside + twin!r} and {inside + name!r} differ only by case, and other engines could "
                "not tell them apart. Rename or drop one of them."
            )


def require_unreserved(name: str) -> None:
    """For a column at the top level."""
    if name.lower() in _RESERVED_NAMES:
        raise SchemaMismatch(
            f"The name {name!r} is reserved for one of Iceberg's metadata columns. Rename the column, for example to "
            f"{'source' + name!r}."
        )


def require_known_meaning(field: pa.Field, inside: str = "") -> None:
    """Refuse a type, at any depth, that means more than its storage."""
    name, kind = inside + field.name, field.type
    while pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        kind = kind.value_type
    # Arrow leaves the name of a type in the field's metadata if its library has not been imported.
    extension = getattr(kind, "extension_name", (field.metadata or {}).get(b"ARROW:extension:name", b"").decode())
    is_vector = len(getattr(kind, "shape", ())) == 1  # a tensor of one dimension is a list
    if extension and extension not in _KNOWN_EXTENSIONS and not is_vector:
        advice = _EXTENSION_ADVICE.get(extension, "Convert it to a plain type that keeps its meaning, such as text.")
        shown = getattr(kind, "type_name", extension)
        raise SchemaMismatch(f"Column {name!r} has the type {shown}, which Iceberg has no type for. {advice}")
    for child in arrow_children(plain_type(kind)):
        require_known_meaning(child, f"{name}.")


def field_from_arrow(field: pa.Field, format_version: int, inside: str = "", depth: int = 0) -> Field:
    """The field that holds an Arrow field's values. Its ids are still to be assigned."""
    name, kind = inside + field.name, plain_type(field.type)
    if not field.name:
        raise SchemaMismatch("The data has a column with an empty name. Name it, or drop it.")
    if depth > MAX_NESTING:
        raise SchemaMismatch(f"Column {name[:60]!r} is nested more than {MAX_NESTING} deep. Flatten it.")
    if not depth:
        require_known_meaning(field, inside)
    converted: Type | None
    if inner := arrow_children(kind):
        require_distinct_in_any_case([f.name for f in inner], f"{name}.")
        fields = tuple(field_from_arrow(f, format_version, f"{name}.", depth + 1) for f in inner)
        converted = (Map if pa.types.is_map(kind) else List if is_list(kind) else Struct)(fields)  # type: ignore[arg-type]
    else:
        converted = primitive_from_arrow(field.type, format_version)
    if pa.types.is_null(kind) and (format_version < 3 or name.endswith((".element", ".key", ".value"))):
        raise SchemaMismatch(
            f"Column {name!r} holds only nulls, so its type is not known. Cast it to the type that it should have."
        )
    if converted is None:
        raise SchemaMismatch(
            f"Column {name!r} has the Arrow type {field.type}, which Iceberg has no type for. {_cast_advice(kind)}"
        )
    doc = (field.metadata or {}).get(b"doc")
    return Field(0, field.name, converted, not field.nullable, {"doc": doc.decode()} if doc else {})


def _cast_advice(kind: pa.DataType) -> str:
    if pa.types.is_struct(kind):
        return "A struct needs a field: give it one, or create the column as a map."
    if pa.types.is_decimal(kind):
        return "Cast it to a decimal of at most 38 digits, or to text."
    return "Cast it first, for example a duration to an integer." if pa.types.is_temporal(kind) else "Cast it first."


def primitive_from_arrow(original: pa.DataType, format_version: int) -> Primitive | None:
    kind, types = plain_type(original), pa.types
    if is_uuid(original):
        return Primitive("uuid")
    if is_bool8(original):
        return Primitive("boolean")
    if types.is_integer(kind):
        return Primitive("int" if kind.bit_width < 32 or kind == pa.int32() else "long")
    if types.is_floating(kind):
        return Primitive("double" if kind == pa.float64() else "float")
    if types.is_decimal(kind):
        fits = 0 <= kind.scale <= kind.precision <= 38
        return Primitive("decimal", kind.precision, kind.scale) if fits else None
    if types.is_timestamp(kind):
        nanoseconds = kind.unit == "ns" and format_version >= 3
        return Primitive(("timestamptz" if kind.tz else "timestamp") + ("_ns" if nanoseconds else ""))
    if types.is_fixed_size_binary(kind):
        return Primitive("fixed", length=kind.byte_width)
    tests = {"boolean": types.is_boolean, "date": types.is_date, "time": types.is_time, "unknown": types.is_null}
    tests |= {"string": is_text, "binary": is_bytes}
    return next((Primitive(name) for name, test in tests.items() if test(kind)), None)


def with_fresh_ids(fields: tuple[Field, ...], ids: Iterator[int]) -> tuple[Field, ...]:
    """Siblings first, then their insides: the order in which Java numbers a new table's columns."""
    numbered = [replace(f, id=next(ids)) for f in fields]
    return tuple(replace(f, type=with_children(f.type, with_fresh_ids(children(f.type), ids))) for f in numbered)


def schema_from_arrow(schema: pa.Schema, format_version: int) -> Schema:
    if not len(schema):
        raise SchemaMismatch("A table needs at least one column, and the schema has none. Give it the columns.")
    require_distinct_in_any_case(schema.names)
    for name in schema.names:
        require_unreserved(name)
    return Schema(with_fresh_ids(tuple(field_from_arrow(f, format_version) for f in schema), itertools.count(1)))
