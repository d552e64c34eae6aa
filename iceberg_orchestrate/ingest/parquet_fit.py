"""Whether every engine would read a foreign Parquet file's columns as the table's.

Nothing converts an added file, and Spark goes by Parquet's own types. So those decide, not what Arrow makes of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa

from ..errors import SchemaMismatch, did_you_mean
from ..spec.arrow_types import FIELD_ID, arrow_children, is_list, plain_type
from ..spec.name_mapping import PROPERTY, NameMapping
from ..spec.types import Field, List, Map, Primitive, Schema, Struct, children

APPEND_INSTEAD = "Nothing was added. Write the file again, or append its rows, which converts them."

_UNANNOTATED = {
    "BOOLEAN": "boolean",
    "INT32": "int",
    "INT64": "long",
    "FLOAT": "float",
    "DOUBLE": "double",
    "BYTE_ARRAY": "binary",
}
_ANNOTATED = {"String": "string", "JSON": "string", "Enum": "string", "Date": "date", "UUID": "uuid"}
_MICROSECONDS = ("timestamp", "timestamptz")
_WIDENINGS = {("int", "long"), ("float", "double")}


def fitted_columns(name: str, footer: Any, stored: pa.Schema, schema: Schema, mapping: NameMapping) -> dict[int, int]:
    """For each of the table's field ids that has values in the file, its place in a row group. Raises if it misfits."""
    has_ids = any(_id_of(field) is not None for field in stored)
    fit = _Fit(name, footer, has_ids, iter(range(footer.num_columns)))
    return dict(fit.members(list(stored), schema.fields, mapping, "", 0))


@dataclass(frozen=True)
class _Fit:
    name: str
    footer: Any
    has_ids: bool
    places: Iterator[int]

    def members(
        self, stored: Sequence[pa.Field], fields: Sequence[Field], mapping: NameMapping, inside: str, dots: int
    ) -> Iterator[tuple[int, int]]:
        """`dots` is how many the path of a Parquet column has up to here."""
        by_name, by_id, taken = {f.name: f for f in fields}, {f.id: f for f in fields}, set()
        for member in stored:
            column = inside + member.name
            mapped, inner = mapping.get(member.name, (None, {}))
            if (field := by_name.get(member.name) or by_id.get(mapped or -1)) is None:
                raise SchemaMismatch(
                    f"{self.name} has a column {column!r} that the table lacks. Nothing was added. "
                    f"{did_you_mean(member.name, by_name)} Or add the column to the table first."
                )
            if field.id in taken:
                raise self._misfit(column, f"is the second column that maps to {inside + field.name!r}")
            taken.add(field.id)
            self._require_same_id(member, field, mapped, column)
            yield from self._field(member, field, inner, column, dots + member.name.count("."))
        if lacking := next((f for f in fields if inside and f.id not in taken and needs_value(f)), None):
            raise self._misfit(inside + lacking.name, "is required, and the file lacks it")

    def _require_same_id(self, member: pa.Field, field: Field, mapped: int | None, column: str) -> None:
        written = _id_of(member)
        if (written is not None) != self.has_ids:
            raise self._misfit(column, "differs from others in having a field id, and readers need all or none")
        if written not in (None, field.id):
            raise self._misfit(column, f"has the field id {written}, and the table's has {field.id}")
        if written is None and mapped != field.id:
            raise self._misfit(column, f"would be read as an earlier column of that name, which {PROPERTY} still holds")

    def _field(
        self, member: pa.Field, field: Field, mapping: NameMapping, column: str, dots: int
    ) -> Iterator[tuple[int, int]]:
        kind = plain_type(member.type)
        shape = Map if pa.types.is_map(kind) else List if is_list(kind) else Struct if kind.num_fields else Primitive
        if not isinstance(field.type, shape):
            raise self._misfit(column, f"is a {kind}, and the table's is a {field.type}")
        if isinstance(field.type, Primitive):
            place = next(self.places)
            self._require_readable(place, field.type, column, dots)
            yield field.id, place
        else:
            levels = 1 if shape is Struct else 2
            yield from self.members(arrow_children(kind), children(field.type), mapping, f"{column}.", dots + levels)

    def _require_readable(self, place: int, wanted: Primitive, column: str, dots: int) -> None:
        leaf = self.footer.schema.column(place)
        if leaf.path.count(".") != dots:
            raise self._misfit(column, "is in a list of Parquet's old layout, which engines read differently")
        # INT96 does not say whether it has a zone, and all engines take the table's word.
        held = wanted if leaf.physical_type == "INT96" and wanted.name in _MICROSECONDS else _type_of(leaf)
        if held is None or not _reads_as(held, wanted):
            stored = leaf.physical_type if leaf.logical_type.type == "NONE" else _shown(leaf)
            raise self._misfit(column, f"is stored as {stored}, which not every engine reads correctly as {wanted}")
        if wanted.name == "uuid" and any(map(_spans_signs, self._statistics(place))):
            raise self._misfit(
                column, "has statistics that would make Spark skip matching rows, since it orders UUIDs differently"
            )

    def _statistics(self, place: int) -> Iterator[Any]:
        return (self.footer.row_group(index).column(place).statistics for index in range(self.footer.num_row_groups))

    def _misfit(self, column: str, problem: str) -> SchemaMismatch:
        return SchemaMismatch(f"{self.name}: column {column!r} {problem}. {APPEND_INSTEAD}")


def needs_value(field: Field) -> bool:
    """Whether a file without this column could not be read."""
    return field.required and field.initial_default is None


def _id_of(field: pa.Field) -> int | None:
    written = (field.metadata or {}).get(FIELD_ID)
    return None if written is None else int(written)


def _type_of(leaf: Any) -> Primitive | None:
    """None for what Iceberg has no type for: unsigned numbers, say, or times in milliseconds."""
    logical = orjson.loads(leaf.logical_type.to_json())
    annotation, unit = logical["Type"], logical.get("timeUnit")
    if annotation == "None" and leaf.physical_type == "FIXED_LEN_BYTE_ARRAY":
        return Primitive("fixed", length=leaf.length)
    if leaf.physical_type in _UNANNOTATED and (annotation == "None" or logical.get("isSigned")):
        return Primitive(_UNANNOTATED[leaf.physical_type])
    if annotation == "Decimal" and leaf.physical_type != "BYTE_ARRAY":
        return Primitive("decimal", logical["precision"], logical["scale"])
    if annotation == "Timestamp" and unit in ("microseconds", "nanoseconds"):
        zone = "tz" if logical["isAdjustedToUTC"] else ""
        return Primitive(f"timestamp{zone}{'_ns' if unit == 'nanoseconds' else ''}")
    if annotation == "Time" and unit == "microseconds":
        return Primitive("time")
    return Primitive(_ANNOTATED[annotation]) if annotation in _ANNOTATED else None


def _reads_as(held: Primitive, wanted: Primitive) -> bool:
    if held.name == wanted.name == "decimal":
        return held.scale == wanted.scale and held.precision <= wanted.precision
    if wanted.name == "uuid" and held == Primitive("fixed", length=16):
        return True
    return held == wanted or (held.name, wanted.name) in _WIDENINGS


def _shown(leaf: Any) -> str:
    logical = orjson.loads(leaf.logical_type.to_json())
    if logical["Type"] == "Int":
        return f"{'' if logical['isSigned'] else 'u'}int{logical['bitWidth']}"
    if logical["Type"] == "Timestamp":
        return f"a timestamp in {logical['timeUnit']} with{'' if logical['isAdjustedToUTC'] else 'out'} a time zone"
    return f"{leaf.logical_type} in {leaf.physical_type}"


def _spans_signs(statistics: Any) -> bool:
    return bool(statistics and statistics.has_min_max and statistics.min_raw[0] < 0x80 <= statistics.max_raw[0])
