"""Making a table for its first write.

A table is never dropped again, since another writer may have found it. So whatever can refuse the write is checked
before the table is made, on the table as it is going to be.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..api.catalog import new_table
from ..catalog.base import NewTable
from ..commit.scratch import Scratch
from ..commit.snapshots import require_ref_name
from ..errors import AlreadyExists
from ..kernels.common_types import is_untyped
from ..spec.arrow_types import arrow_schema
from ..spec.binding import bind
from ..spec.expressions import TRUE
from ..spec.types import Schema
from ..storage.state import TableState
from ..write.conform import require_timezone
from ..write.data_files import Layout
from ..write.gaps import NullColumns
from ..write.merge.editor import rehearse_merge
from ..write.merge.rules import Rules
from ..write.merge.shape import Shape
from ..write.merge.source import take_in
from ..write.new_rows import confined, conformed
from ..write.patches import is_in_memory, patches_of
from ..write.sources import RemoteRows
from .actions import Merge
from .held import Held
from .hints import with_hints
from .output import Output

logger = logging.getLogger("iceberg_orchestrate")


def schema_for(to: Output, data: Any, cleanup: ExitStack, *, is_new: bool = True) -> tuple[pa.Schema | None, Any]:
    """The schema of a table made for this data, unless the data shows none; and the data, still whole."""
    require_timezone(to.timezone)
    declared, merges = to.definition.schema, isinstance(to.chosen, Merge)
    if isinstance(data, RemoteRows):  # its rows are out of reach
        held, found = None, data.schema if declared is None else declared
    else:
        guide = None if declared is None else planned(to, shaped(to, declared, ())).metadata.schema
        patches = patches_of(data, guide, to.timezone, with_absent=merges)
        held = cleanup.enter_context(closing(Held(may_spill=not is_in_memory(data))))
        held.fill(patches)
        found, data = held.schema, list(held) if is_in_memory(data) else itertools.chain(held, patches)
    schema = shaped(to, found, _Tables(held))
    if not is_new:
        return schema, data
    if not makes_table(to, schema, has_rows=held is None or held.rows > 0):
        return None, []
    if held:
        check_rows(planned(to, schema), to, iter(held))
    return schema, data


class _Tables:
    def __init__(self, held: Held | None) -> None:
        self._held = held

    def __iter__(self) -> Any:
        return (patch.rows for patch in self._held or ())


def shaped(to: Output, found: pa.Schema, rows: Iterable[pa.Table]) -> pa.Schema:
    """What is declared wins over what the data shows. Naming the zone of naive times says that they are instants."""
    rules = to.chosen.rules if isinstance(to.chosen, Merge) else Rules()
    if to.definition.schema is not None:
        return rules.with_history_columns(to.definition.schema)
    unstored = rules.for_data(found.names, ()).exclude
    zoned = (
        f.with_type(pa.timestamp(f.type.unit, "UTC")) if to.timezone and pa.types.is_timestamp(f.type) else f
        for f in found
        if f.name not in unstored
    )
    return rules.with_history_columns(with_hints(pa.schema(zoned), to.definition.hints, rows, to.timezone))


def makes_table(to: Output, schema: pa.Schema, *, has_rows: bool) -> bool:
    """Types that are guessed from no rows would refuse the next write."""
    if to.definition.schema is not None or (len(schema) and has_rows):
        return True
    if untyped := [f.name for f in schema if is_untyped(f.type)]:
        logger.warning("%s is not created: the data has no rows to show the type of %r.", to.table, untyped[0])
    return len(schema) > 0 and not untyped


def create(to: Output, schema: pa.Schema, properties: dict[str, str]) -> TableState:
    """A table that a rival has just made is taken as it is."""
    planned(to, schema)
    backend, identifier = to.handle.backend, to.handle.identifier
    backend.ensure_namespace(identifier[:-1], {})
    try:
        return backend.create_table(identifier, _new_table(to, schema, properties))
    except AlreadyExists:
        return to.handle.load()


def planned(to: Output, schema: pa.Schema) -> TableState:
    """The table as it would be made. Raises for a mistake in the output."""
    require_ref_name(to.branch)
    table = _new_table(to, schema, {})
    state = TableState(to.handle.identifier, table.metadata_at("/"), "", to.handle.backend.storage)
    Layout.of(state, Scratch())
    bind(to.owned_rows(arrow_schema(table.schema.fields)), table.schema)
    if isinstance(to.chosen, Merge):
        Shape.of(state.name, state.metadata, to.chosen.rules, to.conversion)
    return state


def check_rows(state: TableState, to: Output, data: Any, *, warns: bool = False) -> tuple[int, Schema]:
    """Make the checks that a write makes of the rows. Returns their number, and the schema that they need."""
    if isinstance(to.chosen, Merge):
        owned = to.owned_rows(arrow_schema(state.metadata.schema.fields))
        state, source = take_in(state, data, replace(to.chosen.rules, owned=owned), to.conversion, warns=warns)
        return rehearse_merge(state, source, is_empty=not state.metadata.snapshots), state.metadata.schema
    count, null_columns = 0, NullColumns()
    for under, pairs in itertools.groupby(conformed(state, data, to.conversion), key=lambda pair: pair[0]):
        state, schema = under, under.metadata.schema
        tables: Iterable[pa.Table] = null_columns.watch(rows for _, rows in pairs)
        if (owned := to.owned_rows(arrow_schema(schema.fields))) is not TRUE:
            tables = confined(((rows, rows) for rows in tables), owned, schema)
        count += sum(rows.num_rows for rows in tables)
    if warns:
        null_columns.warn(state.name, state.metadata.schema)
    return count, state.metadata.schema


def partition_terms(to: Output, schema: pa.Schema) -> Sequence[str]:
    if to.definition.partition_by is not None:
        return to.definition.partition_by
    return [part.partition_term(schema) for part in to.slices[0]] if to.slices else []


def _new_table(to: Output, schema: pa.Schema, properties: dict[str, str]) -> NewTable:
    wanted = to.definition
    settings = {**wanted.properties, **properties}
    return new_table(schema, partition_terms(to, schema), wanted.sort_by, settings, wanted.format_version)
