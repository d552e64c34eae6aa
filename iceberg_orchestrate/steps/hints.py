"""Columns as an orchestrator's UI describes them. People write those types loosely, so the data has the last word."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..errors import IcebergError, SchemaMismatch
from ..kernels.common_types import is_untyped
from ..spec.arrow_types import field_from_arrow
from ..spec.declared import declared_field, doc_of, parse_type
from ..write.conform import conform

logger = logging.getLogger("iceberg_orchestrate")

_SQL_NAMES = {"bigint": "long", "int64": "long", "float64": "double", "bool": "boolean"}
_SQL_NAMES |= dict.fromkeys(("varchar", "text", "str"), "string") | {"integer": "int", "datetime": "timestamp"}
# These also name a whole family, and "string" is what a column says when nobody gave it a type.
_LOOSE = {"int": "long", "float": "double", "timestamp": "timestamptz", "string": "string"}


@dataclass(frozen=True)
class ColumnHint:
    name: str
    type: str
    required: bool = False
    is_key: bool = False
    doc: str | None = None

    @property
    def type_name(self) -> str:
        return _SQL_NAMES.get(self.type.strip().lower(), self.type.strip().lower())

    def allows(self, iceberg_type: str) -> bool:
        """Whether a column of that type is what the hint could mean."""
        with contextlib.suppress(IcebergError):
            meant = str(field_from_arrow(pa.field("c", parse_type(self.type_name)), 3).type)
            return meant == "string" or iceberg_type.lower() in (meant, _LOOSE.get(meant))
        return True


def with_hints(
    found: pa.Schema, hints: Sequence[ColumnHint], rows: Iterable[pa.Table], timezone: str | None
) -> pa.Schema:
    """A new table's schema, from its data's. `rows` can be read more than once."""
    fields = {field.name: field for field in found}
    for hint in hints:
        field = fields.get(hint.name)
        kind = _type_for(hint, field, rows, timezone)
        if kind is None:
            logger.warning(
                "The declared column %r is not in the data, and its type is not an Iceberg type, so it is left out "
                "of the table.",
                hint.name,
            )
            continue
        is_key = hint.is_key and not (pa.types.is_floating(kind) or pa.types.is_nested(kind) or pa.types.is_null(kind))
        required = (hint.required or (field is not None and not field.nullable)) and not pa.types.is_null(kind)
        fields[hint.name] = declared_field(hint.name, kind, required, is_key, hint.doc or (field and doc_of(field)))
    return pa.schema(fields.values()) if hints and len(found) == len(set(found.names)) else found


def _type_for(hint: ColumnHint, field: pa.Field | None, rows: Iterable[pa.Table], timezone: str | None) -> pa.DataType:
    try:
        declared = parse_type(hint.type_name)
    except IcebergError:
        return field and field.type
    if field is None or is_untyped(field.type):
        return parse_type(_LOOSE[hint.type_name]) if hint.type_name in ("int", "float") else declared
    if hint.allows(str(field_from_arrow(field, 2).type)):
        return field.type
    try:
        wanted = (field_from_arrow(pa.field(hint.name, declared), 3),)
        for part in (part for part in rows if hint.name in part.column_names):
            conform(part.select([hint.name]), wanted, timezone)
    except SchemaMismatch:
        logger.warning(
            "Column %r is declared as %s, but its values do not fit that type. It gets their type instead.",
            hint.name,
            hint.type,
        )
        return field.type
    return parse_type(_LOOSE[hint.type_name]) if hint.type_name in ("int", "float") else declared
