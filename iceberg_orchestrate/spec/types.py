"""Iceberg types and schemas, and their JSON form."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from ..errors import UnknownColumn, UnsupportedFeature, did_you_mean

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Primitive:
    """Any type without fields of its own, variant included."""

    name: str
    precision: int = 0
    scale: int = 0
    length: int = 0
    parameters: str = ""  # of geometry and geography: the text between the parentheses

    def __str__(self) -> str:
        if self.name == "decimal":
            return f"decimal({self.precision}, {self.scale})"
        if self.name == "fixed":
            return f"fixed[{self.length}]"
        return f"{self.name}({self.parameters})" if self.parameters else self.name


@dataclass(frozen=True)
class Field:
    id: int
    name: str
    type: Type
    required: bool = False
    # The rest of the field's JSON: doc, initial-default, write-default, and keys that we do not know.
    extras: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def initial_default(self) -> Any:
        return self.extras.get("initial-default")

    @property
    def write_default(self) -> Any:
        return self.extras.get("write-default")


@dataclass(frozen=True)
class Struct:
    fields: tuple[Field, ...]

    def __str__(self) -> str:
        return f"struct<{', '.join(f'{f.name}: {f.type}' for f in self.fields)}>"


@dataclass(frozen=True)
class List:
    fields: tuple[Field]  # the element

    def __str__(self) -> str:
        return f"list<{self.fields[0].type}>"


@dataclass(frozen=True)
class Map:
    fields: tuple[Field, Field]  # the key and the value

    def __str__(self) -> str:
        return f"map<{self.fields[0].type}, {self.fields[1].type}>"


Type: TypeAlias = Primitive | Struct | List | Map

INT = Primitive("int")
LONG = Primitive("long")
FLOAT = Primitive("float")
DOUBLE = Primitive("double")
DATE = Primitive("date")
STRING = Primitive("string")
UNKNOWN = Primitive("unknown")

FLOATS = frozenset({"float", "double"})
TIMESTAMPS = frozenset({"timestamp", "timestamptz", "timestamp_ns", "timestamptz_ns"})
SPATIAL = frozenset({"geometry", "geography"})
# Types that have no order and no bounds that we can use.
OPAQUE = SPATIAL | {"variant", "unknown"}
ADDED_IN_V3 = OPAQUE | {"timestamp_ns", "timestamptz_ns"}
_PLAIN = FLOATS | TIMESTAMPS | OPAQUE | {"boolean", "int", "long", "date", "time", "string", "uuid", "binary"}

ROW_ID = Field(2147483540, "_row_id", LONG)
LAST_UPDATED = Field(2147483539, "_last_updated_sequence_number", LONG)
FILE_PATH = Field(2147483646, "_file", STRING)
ROW_POSITION = Field(2147483645, "_pos", LONG)
LINEAGE_FIELDS = (ROW_ID, LAST_UPDATED)
METADATA_FIELDS = {f.name: f for f in (ROW_ID, LAST_UPDATED, FILE_PATH, ROW_POSITION)}
DELETED_PATH = Field(2147483546, "file_path", STRING, required=True)
DELETED_POSITION = Field(2147483545, "pos", LONG, required=True)


def children(of: Type) -> tuple[Field, ...]:
    return () if isinstance(of, Primitive) else of.fields


def with_children(of: Type, fields: tuple[Field, ...]) -> Type:
    return of if isinstance(of, Primitive) else replace(of, fields=fields)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Column:
    """A field, and the way down to it from the top of the schema."""

    trail: tuple[Field, ...]

    @property
    def field(self) -> Field:
        return self.trail[-1]

    @property
    def id(self) -> int:
        return self.trail[-1].id

    @property
    def path(self) -> tuple[str, ...]:
        return tuple(f.name for f in self.trail)

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def repeated(self) -> bool:
        """Whether it lies inside a list or a map."""
        return any(not isinstance(f.type, Struct) for f in self.trail[:-1])

    @property
    def primitive(self) -> Primitive:
        assert isinstance(self.field.type, Primitive)
        return self.field.type


def walk(fields: tuple[Field, ...], above: tuple[Field, ...] = ()) -> Iterator[Column]:
    """Every field, parents first: the order in which Parquet lays out the leaves."""
    for f in fields:
        yield Column((*above, f))
        yield from walk(children(f.type), (*above, f))


@dataclass(frozen=True)
class Schema:
    fields: tuple[Field, ...]
    id: int = field(default=0, compare=False)
    identifier_ids: tuple[int, ...] = ()

    @cached_property
    def by_id(self) -> dict[int, Column]:
        return {column.id: column for column in walk(self.fields)}

    @cached_property
    def by_name(self) -> dict[str, Column]:
        # A column whose own name holds a dot wins over a nested field that is spelt the same.
        deepest_first = sorted(self.by_id.values(), key=lambda column: -len(column.trail))
        return {column.name: column for column in deepest_first}

    @property
    def names(self) -> list[str]:
        return [f.name for f in self.fields]

    def column(self, name: str) -> Column:
        if name in self.by_name:
            return self.by_name[name]
        raise UnknownColumn(f"The table has no column {name!r}. {did_you_mean(str(name), self.by_name)}")

    def to_json(self) -> Json:
        identifiers = {"identifier-field-ids": list(self.identifier_ids)} if self.identifier_ids else {}
        return {"type": "struct", "schema-id": self.id, **identifiers, "fields": _fields_to_json(self.fields)}

    @staticmethod
    def from_json(document: Json) -> Schema:
        identifiers = tuple(document.get("identifier-field-ids") or ())
        return Schema(_fields_from_json(document["fields"]), document.get("schema-id", 0), identifiers)


def can_promote(old: Type, new: Type, format_version: int) -> bool:
    """Whether files written as `old` stay valid when the column becomes `new`."""
    if old == UNKNOWN:
        return True
    if not isinstance(old, Primitive) or not isinstance(new, Primitive):
        return False
    if old.name == new.name == "decimal":
        return old.scale == new.scale and old.precision < new.precision
    if old == DATE:
        return format_version >= 3 and new.name in ("timestamp", "timestamp_ns")
    return (old, new) in ((INT, LONG), (FLOAT, DOUBLE))


def parse_primitive(text: str) -> Primitive:
    name = text.strip().lower()
    if name in _PLAIN:
        return Primitive(name)
    if match := re.fullmatch(r"decimal\s*\(\s*(\d+)\s*,\s*(\d+)\s*\)", name):
        return Primitive("decimal", precision=int(match[1]), scale=int(match[2]))
    if match := re.fullmatch(r"fixed\s*\[\s*(\d+)\s*\]", name):
        return Primitive("fixed", length=int(match[1]))
    if match := re.fullmatch(r"(geometry|geography)\s*\((.*)\)", text.strip(), re.IGNORECASE):
        return Primitive(match[1].lower(), parameters=match[2].strip())
    raise UnsupportedFeature(f"{text!r} is not a type of Iceberg formats 1 to 3. {did_you_mean(name, sorted(_PLAIN))}")


def _type_from_json(document: Any) -> Type:
    if isinstance(document, str):
        return parse_primitive(document)

    def member(name: str, required: bool) -> Field:
        return Field(document[f"{name}-id"], name, _type_from_json(document[name]), required)

    if document["type"] == "list":
        return List((member("element", document["element-required"]),))
    if document["type"] == "map":
        return Map((member("key", True), member("value", document["value-required"])))
    return Struct(_fields_from_json(document["fields"]))


def _fields_from_json(documents: list[Json]) -> tuple[Field, ...]:
    known = ("id", "name", "type", "required")
    return tuple(
        Field(d["id"], d["name"], _type_from_json(d["type"]), d["required"], {k: d[k] for k in d if k not in known})
        for d in documents
    )


def _type_to_json(of: Type) -> Any:
    if isinstance(of, Primitive):
        return str(of)
    if isinstance(of, Struct):
        return {"type": "struct", "fields": _fields_to_json(of.fields)}
    document: Json = {"type": "list" if isinstance(of, List) else "map"}
    for member in of.fields:
        document |= {f"{member.name}-id": member.id, member.name: _type_to_json(member.type)}
        if member.name != "key":
            document[f"{member.name}-required"] = member.required
    return document


def _fields_to_json(fields: tuple[Field, ...]) -> list[Json]:
    return [
        {"id": f.id, "name": f.name, "required": f.required, "type": _type_to_json(f.type), **f.extras} for f in fields
    ]
