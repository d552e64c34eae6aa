"""Making a table for its first write.

A table is never dropped again, since another writer may have found it. So whatever can refuse the write is checked
before the table is made, on the table as it is going to be.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ..api.catalog import Catalog, new_table
from ..api.table import Table
from ..catalog.base import parse_identifier
from ..commit.scratch import Scratch
from ..commit.snapshots import require_ref_name
from ..kernels.common_types import is_untyped
from ..spec.arrow_types import arrow_schema
from ..spec.binding import bind
from ..spec.expressions import TRUE
from ..spec.partitioning import as_list
from ..spec.types import Schema
from ..storage.state import TableState
from ..write.conform import require_timezone
from ..write.data_files import Layout
from ..write.new_rows import Conversion, confined, conformed
from ..write.patches import is_in_memory, patches_of
from ..write.sources import RemoteRows
from ..write.upsert import index_keys, key_columns
from .held import Held

if TYPE_CHECKING:
    from .writing import Destination

logger = logging.getLogger("iceberg_orchestrate")


def create_for(catalog: Catalog, to: Destination, data: Any, cleanup: ExitStack) -> tuple[Table | None, Any]:
    """The table, unless the data has nothing to make one from; and the data, still whole."""
    require_timezone(to.timezone)
    is_upsert = to.mode == "upsert"
    if isinstance(data, RemoteRows) and not is_upsert:  # its rows are out of reach
        held, schema = None, data.schema if to.schema is None else to.schema
    else:
        declared = None if to.schema is None else planned(catalog, to, to.schema).metadata.schema
        patches = patches_of(data, declared, to.timezone, with_absent=is_upsert)
        held = cleanup.enter_context(closing(Held()))
        held.fill(patches, may_spill=not (is_upsert or is_in_memory(data)))
        schema = held.schema if to.schema is None else to.schema
        data = list(held) if is_in_memory(data) else itertools.chain(held, patches)
    if not makes_table(to, schema, has_rows=held is None or held.rows > 0):
        return None, []
    schema = with_zones(schema, to)
    state = planned(catalog, to, schema)
    if held:
        parts = conformed(state, iter(held), Conversion(to.evolve_schema, to.timezone))
        check_rows(parts, to)
    settings = _partition_by(to, schema), to.sort_by, to.properties, to.format_version
    return catalog.create_table(to.table, schema, *settings, exist_ok=True), data


def makes_table(to: Destination, schema: pa.Schema, *, has_rows: bool) -> bool:
    """Types that are guessed from no rows would refuse the next write."""
    if to.schema is not None or (len(schema) and has_rows):
        return True
    if untyped := [f.name for f in schema if is_untyped(f.type)]:
        logger.warning("%s is not created: the data has no rows to show the type of %r.", to.table, untyped[0])
    return len(schema) > 0 and not untyped


def with_zones(schema: pa.Schema, to: Destination) -> pa.Schema:
    """Naming the zone of naive times says that they are points in time."""
    if not to.timezone or to.schema is not None:
        return schema
    is_timestamp = pa.types.is_timestamp
    return pa.schema(f.with_type(pa.timestamp(f.type.unit, "UTC")) if is_timestamp(f.type) else f for f in schema)


def planned(catalog: Catalog, to: Destination, schema: pa.Schema) -> TableState:
    """The table as it would be made. Raises for a mistake in the destination."""
    require_ref_name(to.branch)
    table = new_table(schema, _partition_by(to, schema), to.sort_by, to.properties, to.format_version)
    state = TableState(parse_identifier(to.table), table.metadata_at("/"), "", catalog._backend.storage)
    Layout.of(state, Scratch())
    bind(to.owned_rows(arrow_schema(table.schema.fields)), table.schema)
    if to.mode == "upsert":
        key_columns(table.schema, as_list(to.on))
    return state


def check_rows(parts: Iterable[tuple[TableState, pa.Table]], to: Destination) -> tuple[int, Schema | None]:
    """Make the checks that a write makes of conformed rows. Returns their number, and the schema that they need."""
    count, schema = 0, None
    key_parts: list[pa.Table] = []
    for state, pairs in itertools.groupby(parts, key=lambda pair: pair[0]):
        schema = state.metadata.schema
        keys = key_columns(schema, as_list(to.on)) if to.mode == "upsert" else []
        tables: Iterable[pa.Table] = (rows for _, rows in pairs)
        if (owned := to.owned_rows(arrow_schema(schema.fields))) is not TRUE:
            tables = confined(((rows, rows) for rows in tables), owned, schema)
        for rows in tables:
            count += rows.num_rows
            key_parts += [rows.select(list(dict.fromkeys(key.path[0] for key in keys)))] if keys else []
    if key_parts and count:
        index_keys(pa.concat_tables(key_parts, promote_options="permissive"), keys)
    return count, schema


def _partition_by(to: Destination, schema: pa.Schema) -> Any:
    if to.partition_by is not None:
        return to.partition_by
    return [part.partition_term(schema) for part in to.slices[0]] if to.slices else []
