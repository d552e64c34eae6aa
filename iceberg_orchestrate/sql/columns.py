"""The columns that a refreshed table should have: its query's, in the types that a user has chosen for them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection

import pyarrow as pa

from ..errors import Remedy, SchemaMismatch, Setting
from ..spec.arrow_types import arrow_schema, schema_from_arrow
from ..storage.state import TableState

MADE = "orchestrate.made-by-refresh"  # a table property: no user has chosen its columns


def natural(result: pa.Schema) -> pa.Schema:
    """As a table that is made for the result has them."""
    return arrow_schema(schema_from_arrow(result, 3).fields)


def conversions(result: pa.Schema, table: pa.Schema) -> dict[str, str]:
    """For each column that the table has in another type, a digest of its name and both types. A stored form."""
    return {
        f.name: hashlib.sha256(f"{f.name} {f.type} {table.field(f.name).type}".encode()).hexdigest()[:8]
        for f in natural(result)
        if f.name in table.names and str(table.field(f.name).type) != str(f.type)
    }


def wanted_columns(result: pa.Schema, state: TableState, accepted: Collection[str] | None, *, anew: bool) -> pa.Schema:
    """`accepted` are the conversions of the branch's last refresh, if it has one. A schema outlives a rollback."""
    table, is_ours = arrow_schema(state.metadata.schema.fields), MADE in state.metadata.properties
    if accepted is None and not (is_ours or anew):
        if set(table.names) != set(result.names):
            raise SchemaMismatch(
                f"{state.name} has the columns {table.names}, and the query gives {result.names}. Nothing was written.",
                Remedy(
                    "Correct the query or the table's name; or replace the table, with {}.",
                    Setting("full_refresh", True),
                ),
            )
        return table
    changed = {name for name, digest in conversions(result, table).items() if digest not in (accepted or ())}
    fields = {f.name: table.field(f.name) if f.name in set(table.names) - changed else f for f in result}
    order = result.names if is_ours else dict.fromkeys([*table.names, *result.names])
    return pa.schema(fields[name] for name in order if name in fields)
