"""A merge's rules, bound to a table's schema; and the three kinds of rows that it works on.

Events are the data's rows, stored rows are the table's, and points are what earlier merges remembered. All three are
hashed by key, so that those of one key meet.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import orjson
import pyarrow as pa

from ...errors import InvalidArgument, Remedy, SchemaMismatch, Setting
from ...kernels.arrays import single, stored_type, values_of
from ...kernels.hashing import Hashes, row_hashes
from ...spec.arrow_types import arrow_schema, arrow_type
from ...spec.binding import ALWAYS, AllOf, AnyOf, Bound, Test, bind
from ...spec.metadata import TableMetadata
from ...spec.types import OPAQUE, Column, Field, Primitive, Schema
from ..data_files import rewritten_fields
from ..kept_values import as_column, loosened, no_bits
from ..new_rows import Conversion
from ..removal import POSITION
from .rules import HISTORY_COLUMNS, VALID_FROM, VALID_TO, Rules

# Beside the table's columns.
ABSENT, DELETES, SEQUENCE = "orchestrate: absent", "orchestrate: deletes", "orchestrate: sequence"
FILE = "orchestrate: file"

WHOLE_TABLE = "all"  # the name of the scope of an extract that has no filter


@dataclass(frozen=True)
class Shape:
    table: str
    rules: Rules
    conversion: Conversion
    schema: Schema
    lineage: tuple[Field, ...]
    keys: tuple[Column, ...]
    order: tuple[Column, ...]
    scope: Bound | None  # the rows that go if their key is not in the data
    owned: Bound

    @staticmethod
    def of(table: str, metadata: TableMetadata, rules: Rules, conversion: Conversion, sample: str = "") -> Shape:
        """`sample` is a row of the data, for errors."""
        schema = metadata.schema
        keys, order = key_columns(schema, rules.on), [_plain(schema.column(n), "an order") for n in rules.order_by]
        if both := [column.name for column in order if column in keys]:
            raise InvalidArgument(
                f"{both[0]!r} is part of the key, so it cannot order a key's rows. Order by another column, such as "
                "the time of the change."
            )
        if rules.history:
            _require_history_columns(table, schema, rules, sample)
        scope = None if rules.scope is None else bind(rules.scope, schema)
        lineage = rewritten_fields(metadata)[len(schema.fields) :]
        return Shape(table, rules, conversion, schema, lineage, (*keys,), (*order,), scope, bind(rules.owned, schema))

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """The table's, all optional: a delete or a partial update may leave out what a stored row must have."""
        return loosened(self.schema.fields)

    @cached_property
    def events(self) -> pa.Schema:
        marks = {ABSENT: self.points.field(ABSENT).type, DELETES: pa.bool_(), SEQUENCE: pa.int64()}
        return pa.schema([*arrow_schema(self.fields), *(pa.field(*mark) for mark in marks.items())])

    @cached_property
    def stored(self) -> pa.Schema:
        return arrow_schema((*self.fields, *self.lineage, POSITION)).append(pa.field(FILE, pa.int64()))

    @cached_property
    def points(self) -> pa.Schema:
        """The key's columns and then the order's, in stored form; and what the event there left out."""
        columns = (*self.keys, *self.order)
        copies = [(str(number), stored_type(arrow_type(c.primitive))) for number, c in enumerate(columns)]
        return pa.schema([*copies, (ABSENT, as_column(no_bits(0, self.fields)).type)])

    @property
    def scope_name(self) -> str | None:
        """The same for all extracts of the same rows. It is stored, so it does not show the filter's values."""
        if self.scope is None or self.scope == ALWAYS:
            return None if self.scope is None else WHOLE_TABLE
        return hashlib.sha256(_spelled(self.scope).encode()).hexdigest()[:16]

    def keys_of(self, rows: pa.Table) -> list[pa.Array]:
        return [values_of(rows, key) for key in self.keys]

    def order_of(self, rows: pa.Table) -> list[pa.Array]:
        return [values_of(rows, column) for column in self.order]

    def hash_rows(self, rows: pa.Table) -> Hashes:
        return row_hashes(self.keys_of(rows))

    def hash_points(self, points: pa.Table) -> Hashes:
        return row_hashes([single(column) for column in points.columns[: len(self.keys)]])


def _spelled(bound: Bound) -> str:
    """The same after a column is renamed or widened, and whatever the order of the filter's parts. A stored form."""
    if isinstance(bound, Test):
        return f"{bound.column.id} {bound.operator} {orjson.dumps(list(map(str, bound.values))).decode()}"
    if isinstance(bound, AllOf | AnyOf):
        parts = sorted(map(_spelled, bound.operands))
        return parts[0] if len(parts) == 1 else f"{'and' if isinstance(bound, AllOf) else 'or'}({', '.join(parts)})"
    terms = [f"{transform}({column.id})" for column, transform in bound.terms]
    return orjson.dumps([terms, sorted(list(map(str, values)) for values in bound.partitions)]).decode()


def key_columns(schema: Schema, on: Sequence[str]) -> list[Column]:
    columns = [schema.column(name) for name in on] or [schema.by_id[number] for number in schema.identifier_ids]
    if not columns:
        raise InvalidArgument(
            "An upsert or a merge needs a key, and the table has no identifier columns.",
            Remedy("Give {}, say.", Setting("on", ["id"])),
        )
    return [_plain(column, "a key") for column in columns]


def _plain(column: Column, role: str) -> Column:
    if column.repeated or not isinstance(column.field.type, Primitive) or column.field.type.name in OPAQUE:
        raise InvalidArgument(
            f"{column.name!r}, of type {column.field.type}, cannot be {role}. Use columns of a primitive type, "
            "outside lists and maps."
        )
    return column


def _require_history_columns(table: str, schema: Schema, rules: Rules, sample: str) -> None:
    (name,) = rules.order_by
    order = schema.column(name)
    for column in (order, *map(schema.column, rules.track or ())):
        if len(column.trail) > 1:
            raise InvalidArgument(
                f"A merge with history takes only top-level columns, and {column.name!r} is nested. Name a top-level "
                "one."
            )
    if lacking := [column for column in HISTORY_COLUMNS if column not in schema.names]:
        raise SchemaMismatch(
            f"{table} lacks {' and '.join(map(repr, lacking))}, where history keeps when a row{sample and ' such as '}"
            f"{sample} was valid. Nothing was written.",
            Remedy("Use {}, or add them with the type {}.", Setting("evolve_schema", True), str(order.primitive)),
        )
    for column in map(schema.column, HISTORY_COLUMNS):
        if column.field.type != order.primitive:
            raise SchemaMismatch(
                f"{column.name!r} of {table} is {column.field.type}, but it has to hold values of {name!r}, which is "
                f"{order.primitive}. Nothing was written. Give {VALID_FROM}, {VALID_TO} and {name} one type."
            )
    if schema.column(VALID_TO).field.required:
        raise SchemaMismatch(
            f"{VALID_TO!r} of {table} is required, and a current version has null there. Nothing was written.",
            Remedy("Allow nulls with {}.", Setting("table.make_optional()")),
        )
