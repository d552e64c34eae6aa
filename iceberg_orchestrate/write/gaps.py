"""Values that the data leaves out: a column's default fills them, and a column that stays empty is reported."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from ..kernels.arrays import single, with_default
from ..spec.arrow_types import member_names
from ..spec.types import UNKNOWN, Field, Schema, Struct
from .conform import convert
from .patches import Patch

logger = logging.getLogger("iceberg_orchestrate")


def has_defaults(schema: Schema) -> bool:
    return any(column.field.write_default is not None for column in schema.by_id.values())


def with_defaults(patch: Patch, schema: Schema, timezone: str | None) -> pa.Table:
    """A row that lacks a key gets the column's default, as it would if every row lacked it."""
    rows, lacking = patch.rows, {path[0] for path in patch.absent}
    for field in (f for f in schema.fields if f.name in lacking):
        number = rows.column_names.index(field.name)
        filled = _filled(single(rows.column(number)), field, (field.name,), patch, timezone)
        rows = rows.set_column(number, field.name, filled)
    return rows


def _filled(values: pa.Array, field: Field, path: tuple[str, ...], patch: Patch, timezone: str | None) -> pa.Array:
    """Not a closure: one that calls itself would keep each part of a stream until the next garbage collection."""
    if isinstance(field.type, Struct) and pa.types.is_struct(values.type) and values.type.num_fields:
        fields = {f.name: f for f in field.type.fields}
        members = [
            _filled(member, fields[name], (*path, name), patch, timezone) if name in fields else member
            for name, member in zip(member_names(values.type), values.flatten(), strict=True)
        ]
        values = pa.StructArray.from_arrays(members, member_names(values.type), mask=values.is_null())
    if field.write_default is None or path not in patch.absent:
        return values
    return with_default(convert(values, field.type, ".".join(path), timezone), field, patch.absent[path])


class NullColumns:
    """Watches the rows of one write. A whole column of nulls is most often a misspelt name or a broken export."""

    def __init__(self) -> None:
        self._rows = 0
        self._filled: dict[str, bool] = {}

    def watch(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for rows in tables:
            self.note(rows)
            yield rows

    def note(self, rows: pa.Table) -> None:
        self._rows += rows.num_rows
        for name, column in zip(rows.column_names, rows.columns, strict=True) if rows.num_rows else ():
            self._filled[name] = self._filled.get(name, False) or column.null_count < len(column)

    def warn(self, table: str, schema: Schema) -> None:
        empty = [f.name for f in schema.fields if f.type != UNKNOWN and self._filled.get(f.name) is False]
        warn_of_null_columns(table, empty, self._rows)


def warn_of_null_columns(table: str, names: Sequence[str], rows: int) -> None:
    if names and rows:
        logger.warning(
            "%s: this write has only nulls for %s, in all its %s row(s). If that is not meant, check the data's "
            "columns and their names.",
            table,
            ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10} more" if len(names) > 10 else ""),
            f"{rows:,}",
        )
