"""The caller's rows as data files. They are written once, however often the commit is tried."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..commit.loop import Scratch
from ..errors import InvalidRows
from ..scan.deletes import key_fields
from ..scan.planning import FileTask
from ..scan.reading import read_tasks
from ..spec.arrow_types import arrow_schema, require_distinct_names
from ..spec.binding import bind, columns_of
from ..spec.evolution import files_fit, merge, with_current_names
from ..spec.expressions import TRUE, Expression
from ..spec.manifests import ADDED, DataFile, Entry
from ..spec.metadata import TableMetadata
from ..spec.name_mapping import follow_schema
from ..spec.row_filter import matches
from ..spec.types import Column, Schema
from ..spec.updates import Update, change_properties, change_schema
from ..storage.state import TableState
from .conform import conform
from .data_files import Layout, write_files
from .sources import RemoteRows, is_in_memory, tables_of


@dataclass(frozen=True)
class Conversion:
    """What a write may do to make its data fit."""

    evolve_schema: bool = False
    timezone: str | None = None


def schema_updates(metadata: TableMetadata, schema: Schema) -> list[Update]:
    updates = change_schema(metadata, schema)
    return updates + change_properties(metadata, follow_schema(metadata.properties, schema)) if updates else []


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
        tasks = [FileTask(Entry(ADDED, 0, 0, 0, file)) for file in self.files]
        return write_new_rows(
            state, self.last_shared_id, read_tasks(self.written_under, tasks, renamed.fields), scratch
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
) -> NewRows:
    """`within` is the filter that every row has to pass."""
    layout = Layout.of(state, scratch)  # refuse what we cannot write before any of the data is consumed
    files: list[DataFile] = []
    if isinstance(data, RemoteRows):
        if conversion.evolve_schema:
            state = state.after(evolution_for(state.metadata, data.schema, conversion))
        within = within if data.within is TRUE else within & data.within
        files = data.write_files(state, scratch, conversion.timezone, within)
        return NewRows(state, last_shared_id, conversion, tuple(files))
    # A later part of a stream may bring further columns. Ids only ever grow, so the earlier files stay right.
    for under, tables in itertools.groupby(_evolving(state, data, conversion), key=lambda pair: pair[0]):
        state, schema = under, under.metadata.schema
        rows = (conform(table, schema.fields, conversion.timezone) for _, table in tables)
        checked = rows if within == TRUE else _confined(((part, part) for part in rows), within, schema)
        layout = layout if layout.state is state else Layout.of(state, scratch)
        files += write_files(layout, checked, in_memory=is_in_memory(data))
    return NewRows(state, last_shared_id, conversion, tuple(files))


def _evolving(state: TableState, data: Any, conversion: Conversion) -> Iterator[tuple[TableState, pa.Table]]:
    seen = None
    for rows in tables_of(data, state.metadata.schema):
        if seen is None or not rows.schema.equals(seen):
            state, seen = state.after(evolution_for(state.metadata, rows.schema, conversion)), rows.schema
        yield state, rows


def confine(data: Any, within: Expression, schema: Schema, timezone: str | None) -> Iterator[pa.Table]:
    """The data as it is, raising InvalidRows at its end if a row does not pass the filter."""
    fields = key_fields(columns_of(bind(within, schema)))

    def judged(rows: pa.Table) -> pa.Table:
        return conform(rows.select([f.name for f in fields if f.name in rows.column_names]), fields, timezone)

    return _confined(((rows, judged(rows)) for rows in tables_of(data, schema)), within, schema)


def _confined(tables: Iterable[tuple[pa.Table, pa.Table]], within: Expression, schema: Schema) -> Iterator[pa.Table]:
    """A row outside an overwrite's filter would be doubled by the next run, which would not replace it.

    Each pair is the rows to pass on, and the same rows in the table's types.
    """
    bound = bind(within, schema)
    outside, sample = 0, ""
    for original, rows in tables:
        strays = ~matches(bound, rows)
        if strays.any():
            sample = sample or describe_row(rows, columns_of(bound), int(strays.argmax()))
            outside += int(strays.sum())
        if not outside:
            yield original
    if outside:
        raise InvalidRows(
            f"{outside:,} row(s) lie outside the filter `{within}`, such as {sample}. Nothing was written. "
            "Filter the data to the rows that this write owns, or widen the filter."
        )


def describe_row(rows: pa.Table, columns: Iterable[Column], index: int) -> str:
    names = dict.fromkeys(column.path[0] for column in columns)
    values = {name: rows.column(name)[index] for name in names}
    return (
        "("
        + ", ".join(f"{name}={str(value)[:80] if value.is_valid else 'null'}" for name, value in values.items())
        + ")"
    )
