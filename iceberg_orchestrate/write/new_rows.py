"""The caller's rows as data files. They are written once, however often the commit is tried."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa

from ..commit.scratch import Scratch
from ..errors import InvalidRows
from ..kernels.common_types import is_untyped
from ..kernels.row_filter import matches
from ..scan.deletes import key_fields
from ..scan.planning import FileTask
from ..scan.reading import read_tasks
from ..spec.arrow_types import arrow_schema, require_distinct_names
from ..spec.binding import bind, columns_of
from ..spec.column_properties import follow_columns
from ..spec.evolution import files_fit, merge, with_current_names
from ..spec.expressions import TRUE, Expression
from ..spec.java_rules import (
    STRICT,
    require_loadable,
    require_no_risk_if_strict,
    require_no_stored_dates,
    risks_for_older_java,
)
from ..spec.manifests import ADDED, DataFile, Entry
from ..spec.metadata import TableMetadata
from ..spec.name_mapping import follow_schema
from ..spec.types import Column, Schema
from ..spec.updates import Update, change_properties, change_schema
from ..storage.state import TableState
from .conform import conform
from .data_files import Layout, warn_once, write_files
from .gaps import NullColumns, has_defaults, warn_of_null_columns, with_defaults
from .patches import Patch, is_in_memory, patches_of
from .sources import RemoteRows

_Part = TypeVar("_Part")
_MAX_SHOWN_COLUMNS = 10


@dataclass(frozen=True)
class Conversion:
    """What a write may do to make its data fit."""

    evolve_schema: bool = False
    timezone: str | None = None


def schema_updates(metadata: TableMetadata, schema: Schema) -> list[Update]:
    updates = change_schema(metadata, schema)
    if not updates:
        return []
    require_loadable(metadata, schema)
    require_no_stored_dates(metadata, schema)
    require_no_risk_if_strict(metadata, risks := risks_for_older_java(metadata, schema))
    for message in risks:
        warn_once(metadata.uuid, f"{message} The table property {STRICT}=true refuses such changes.")
    properties = metadata.properties
    return updates + change_properties(
        metadata, follow_columns(properties, metadata.schema, schema) | follow_schema(properties, schema)
    )


def evolution_for(metadata: TableMetadata, incoming: pa.Schema, conversion: Conversion) -> list[Update]:
    if not conversion.evolve_schema:
        return []
    require_distinct_names(incoming.names)
    return schema_updates(metadata, merge(metadata.schema, incoming, metadata.last_column_id, metadata.format_version))


@dataclass(frozen=True)
class NewRows:
    written_under: TableState  # with the schema changes that the rows need, which are not committed yet
    last_shared_id: int  # the table's own last column id at that time; higher ids are this writer's
    conversion: Conversion
    files: tuple[DataFile, ...]

    @property
    def tasks(self) -> list[FileTask]:
        return [FileTask(Entry(ADDED, 0, 0, 0, file)) for file in self.files]

    def evolution(self, metadata: TableMetadata) -> list[Update]:
        """The schema changes that the rows need of the table as it is now."""
        if not self.conversion.evolve_schema:
            return []
        return evolution_for(metadata, arrow_schema(self._renamed(metadata).fields), self.conversion)

    def fitted_to(self, state: TableState, scratch: Scratch) -> NewRows:
        """These files, or new ones if another writer has meanwhile given their ids another meaning."""
        then, now = self.written_under.metadata, state.metadata
        renamed = self._renamed(now)
        same_layout = (
            now.specs.get(then.spec.id) == then.spec and now.sort_orders.get(then.sort_order.id) == then.sort_order
        )
        if same_layout and (
            then.schema == now.schema or files_fit(renamed.fields, now.schema.fields, now.format_version)
        ):
            return self
        return write_new_rows(
            state, self.last_shared_id, read_tasks(self.written_under, self.tasks, renamed.fields), scratch, warns=False
        )

    def _renamed(self, metadata: TableMetadata) -> Schema:
        return with_current_names(self.written_under.metadata.schema, metadata.schema, self.last_shared_id)


def write_new_rows(
    state: TableState,
    last_shared_id: int,
    data: Any,
    scratch: Scratch,
    conversion: Conversion = Conversion(),
    within: Expression = TRUE,
    *,
    warns: bool = True,
) -> NewRows:
    """`within` is the filter that every row has to pass. `warns` is off for a share of a write, or a repeat of one."""
    layout = Layout.of(state, scratch)  # refuse what we cannot write before any of the data is consumed
    files: list[DataFile] = []
    if isinstance(data, RemoteRows):
        if conversion.evolve_schema:
            state = state.after(evolution_for(state.metadata, data.schema, conversion))
        within = within if data.within is TRUE else within & data.within
        files = data.write_files(state, scratch, conversion.timezone, within)
        count = sum(file.record_count for file in files)
        nulls = {
            f.name: sum((file.null_counts or {}).get(f.id, 0) for file in files) for f in state.metadata.schema.fields
        }
        warn_of_null_columns(state.name, [name for name in nulls if nulls[name] == count], count)
        return NewRows(state, last_shared_id, conversion, tuple(files))
    null_columns, in_memory = NullColumns(), is_in_memory(data)
    # A later part of a stream may bring further columns. Ids only ever grow, so the earlier files stay right.
    for under, tables in itertools.groupby(conformed(state, data, conversion), key=lambda pair: pair[0]):
        state, schema = under, under.metadata.schema
        rows = null_columns.watch(table for _, table in tables)
        checked = rows if within == TRUE else confined(((part, part) for part in rows), within, schema)
        layout = layout if layout.state is state else Layout.of(state, scratch)
        files += write_files(layout, checked, in_memory=in_memory)
    if warns:
        null_columns.warn(state.name, state.metadata.schema)
    return NewRows(state, last_shared_id, conversion, tuple(files))


def conformed(state: TableState, data: Any, conversion: Conversion) -> Iterator[tuple[TableState, pa.Table]]:
    """Each part of the data in the table's types, with the table as it has to be for that part."""
    schema, timezone = state.metadata.schema, conversion.timezone
    patches = patches_of(data, schema, timezone, with_absent=has_defaults(schema))
    for under, patch in evolving(state, patches, conversion):
        schema = under.metadata.schema
        yield under, conform(with_defaults(patch, schema, timezone), schema.fields, timezone)


def first_schema(data: Any, guide: Schema | None, timezone: str | None) -> tuple[pa.Schema, Any]:
    """The columns of the data's first part; and the data, still whole."""
    if isinstance(data, RemoteRows):
        return data.schema, data
    patches = patches_of(data, guide, timezone)
    first = list(itertools.islice(patches, 1))
    return first[0].rows.schema if first else pa.schema([]), itertools.chain(first, patches)


def evolving(state: TableState, patches: Iterable[Patch], conversion: Conversion) -> Iterator[tuple[TableState, Patch]]:
    """A new column is added by the first part that shows its type."""
    seen: pa.Schema | None = None
    waiting: dict[str, pa.Field] = {}
    for patch in patches:
        if conversion.evolve_schema:
            rows, metadata = patch.rows, state.metadata
            new = [f for f in rows.schema if f.name not in metadata.schema.names]
            if rows.num_rows:  # format 3 has a type for a column of nulls
                untyped = {f.name: f for f in new if pa.types.is_null(f.type) and metadata.format_version < 3}
                waiting |= untyped
            else:
                untyped = {f.name: f for f in new if is_untyped(f.type)}
            patch = patch.without(untyped)
            if seen is None or not patch.rows.schema.equals(seen):
                state, seen = state.after(evolution_for(metadata, patch.rows.schema, conversion)), patch.rows.schema
        yield state, patch
    if waiting:
        evolution_for(state.metadata, pa.schema(waiting.values()), conversion)  # refuses those that never showed one


def confine(data: Any, within: Expression, schema: Schema, timezone: str | None) -> Iterator[Patch]:
    """The data as it is, raising InvalidRows at its end if a row does not pass the filter."""
    fields = key_fields(columns_of(bind(within, schema)))

    def judged(patch: Patch) -> pa.Table:
        rows = with_defaults(patch, schema, timezone) if has_defaults(schema) else patch.rows
        return conform(rows.select([f.name for f in fields if f.name in rows.column_names]), fields, timezone)

    patches = patches_of(data, schema, timezone, with_absent=has_defaults(schema))
    return confined(((patch, judged(patch)) for patch in patches), within, schema)


def confined(parts: Iterable[tuple[_Part, pa.Table]], within: Expression, schema: Schema) -> Iterator[_Part]:
    """A row outside an overwrite's filter would be doubled by the next run, which would not replace it.

    Each pair is the part to pass on, and its rows in the table's types.
    """
    bound = bind(within, schema)
    outside, sample = 0, ""
    for original, rows in parts:
        strays = ~matches(bound, rows)
        if strays.any():
            sample = sample or describe_row(rows, columns_of(bound), int(strays.argmax()))
            outside += int(strays.sum())
        if not outside:
            yield original
    if outside:
        raise outside_error(outside, within, sample)


def outside_error(count: int, within: Expression, sample: str) -> InvalidRows:
    return InvalidRows(
        f"{count:,} row(s) lie outside the filter `{within}`, such as {sample}. Nothing was written. Filter the data "
        "to the rows that this write replaces, or widen the filter."
    )


def describe_row(rows: pa.Table, columns: Iterable[Column], index: int) -> str:
    return sample_row(rows.select(list(dict.fromkeys(column.path[0] for column in columns))), index)


def sample_row(rows: pa.Table, index: int) -> str:
    """For a message."""
    values = {name: rows.column(name)[index] for name in rows.column_names[:_MAX_SHOWN_COLUMNS]}
    shown = [f"{name}={str(value)[:80] if value.is_valid else 'null'}" for name, value in values.items()]
    return f"({', '.join(shown + ['...'] * (rows.num_columns > len(shown)))})"
