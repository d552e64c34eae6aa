"""Dry runs: they make the checks of the real thing, and write nothing."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..api.catalog import Catalog
from ..api.table import Table
from ..commit.attempt import Attempt
from ..commit.refs import create_ref
from ..commit.snapshots import write_base
from ..errors import NoSuchTable
from ..run import Run
from ..scan.table_scan import Scan, bind_filter
from ..spec.arrow_types import arrow_schema
from ..storage.state import TableState
from ..write.gaps import NullColumns
from ..write.kept_values import GivenRows
from ..write.new_rows import Conversion, conformed, upsert_patches
from ..write.patches import patches_of
from ..write.unit_of_work import UnitOfWork
from .first_write import check_rows, makes_table, planned, with_zones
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
    known = state.metadata.schema.names if state else []
    creates_table = state is None
    if state is None:
        patches = patches_of(data, None, to.timezone, with_absent=False)
        first = next(patches)
        if not makes_table(to, first.rows.schema, has_rows=first.rows.num_rows > 0):
            return Rehearsal()
        state, data = planned(catalog, to, with_zones(first.rows.schema, to)), itertools.chain([first], patches)
    count, needed = check_rows(_parts(state, to, data), to)
    schema = needed or state.metadata.schema
    return Rehearsal(count, creates_table, tuple((f.name, str(f.type)) for f in schema.fields if f.name not in known))


def rehearse_tag(table: Table, name: str, snapshot_id: int | str | None, replace: bool) -> int:
    """The snapshot that `table.create_tag` would tag."""
    return create_ref(Attempt(table._writable.load(), {}), name, "tag", snapshot_id, replace)


def _parts(state: TableState, to: Destination, data: Any) -> Iterator[tuple[TableState, pa.Table]]:
    """The rows in the table's types, with the warnings of the real write."""
    conversion = Conversion(to.evolve_schema, to.timezone)
    if to.mode == "upsert":
        state, patches = upsert_patches(state, data, conversion)
        yield state, GivenRows.of(patches, state.metadata.schema.fields, to.timezone).rows
        return
    null_columns = NullColumns()
    for under, rows in conformed(state, data, conversion):
        null_columns.note(rows)
        yield (state := under), rows
    null_columns.warn(state.name, state.metadata.schema)


def _state(catalog: Catalog, to: Destination) -> TableState | None:
    try:
        return catalog.table(to.table)._handle.load()
    except NoSuchTable:
        return None


def _done_before(state: TableState, to: Destination, run: Run) -> bool:
    work = UnitOfWork(to.mode, to.branch, run, to.on_rerun, (), appends=to.mode == "append")
    return work.done_before(state) is not None
