"""Dry runs: they make the checks of the real thing, and write nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..catalogs import Catalog
from ..commit.attempt import Attempt
from ..commit.refs import create_ref
from ..commit.snapshots import write_base
from ..errors import NoSuchTable
from ..scan.table_scan import Scan, bind_filter
from ..spec.arrow_types import arrow_schema, schema_from_arrow
from ..spec.expressions import TRUE
from ..spec.partitioning import build_sort_order, build_spec
from ..spec.run import Run
from ..spec.types import Schema
from ..storage.state import TableState
from ..table import Table
from ..write.conform import conform
from ..write.new_rows import Conversion, confine, evolution_for
from ..write.sources import tables_of
from ..write.unit_of_work import UnitOfWork
from ..write.upsert import index_keys, key_columns
from .writing import Destination


@dataclass(frozen=True)
class Rehearsal:
    rows: int = 0
    creates_table: bool = False
    new_columns: tuple[tuple[str, str], ...] = ()  # names and types
    skipped: bool = False


def rows_at_stake(catalog: Catalog, to: Destination, run: Run) -> int:
    """The rows that an overwrite would remove: exactly for "overwrite", and at most for "overwrite_partitions"."""
    state = _state(catalog, to) if to.mode.startswith("overwrite") else None
    if state is None or _done_before(state, to, run):
        return 0
    schema = state.metadata.schema
    bound = bind_filter(to.owned_rows(arrow_schema(schema.fields)), schema)
    return Scan(state, write_base(state.metadata, to.branch), schema.fields, bound).count()


def rehearse(catalog: Catalog, to: Destination, data: Any, run: Run) -> Rehearsal:
    """`writing.write`, for data whose parts have one schema."""
    state = _state(catalog, to)
    if state and _done_before(state, to, run):
        return Rehearsal(skipped=True)
    tables = tables_of(data)
    first = next(tables)
    schema = _schema_for(first.schema, state, to)
    keys = key_columns(schema, to.on) if to.mode == "upsert" else []

    def conformed() -> Iterator[pa.Table]:
        yield conform(first, schema.fields, to.timezone)
        yield from (conform(rows, schema.fields, to.timezone) for rows in tables)

    owned = to.owned_rows(arrow_schema(schema.fields))
    checked = conformed() if owned is TRUE else confine(conformed(), owned, schema, to.timezone)
    key_names = list(dict.fromkeys(key.path[0] for key in keys))
    parts = [rows.select(key_names) for rows in checked]  # with no key, these hold only their number of rows
    count = sum(rows.num_rows for rows in parts)
    if keys and count:
        index_keys(pa.concat_tables(parts), keys)
    known = state.metadata.schema.names if state else ()
    new_columns = tuple((f.name, str(f.type)) for f in schema.fields if f.name not in known)
    return Rehearsal(count, state is None, new_columns)


def rehearse_tag(table: Table, name: str, snapshot_id: int | str | None, replace: bool) -> int:
    """The snapshot that `table.create_tag` would tag."""
    return create_ref(Attempt(table._writable.load(), {}), name, "tag", snapshot_id, replace)


def _state(catalog: Catalog, to: Destination) -> TableState | None:
    try:
        return catalog.table(to.table)._handle.load()
    except NoSuchTable:
        return None


def _done_before(state: TableState, to: Destination, run: Run) -> bool:
    work = UnitOfWork(to.mode, to.branch, run, to.on_rerun, (), appends=to.mode == "append")
    return work.done_before(state) is not None


def _schema_for(incoming: pa.Schema, state: TableState | None, to: Destination) -> Schema:
    if state:
        updates = evolution_for(state.metadata, incoming, Conversion(to.evolve_schema, to.timezone))
        return state.after(updates).metadata.schema
    schema = schema_from_arrow(incoming, to.format_version)
    build_spec(to.partition_by or (), schema)
    build_sort_order(to.sort_by, schema)
    return schema
