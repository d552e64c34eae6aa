"""A step's output into a table: create it if need be, write in the chosen mode, and report."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..api.catalog import Catalog
from ..api.table import Audit, Consumed, Table
from ..engines.spark import SparkRows
from ..errors import IcebergError, InvalidArgument, NoSuchTable, require_choice
from ..run import MODES, ON_RERUN, Run
from ..scan.changes import Changes
from ..spec.expressions import TRUE, Expression, all_of
from ..spec.filter_parser import as_expression
from ..spec.metadata import MAIN
from ..write.new_rows import confine
from ..write.python_kinds import is_instance
from ..write.results import WriteResult
from ..write.sources import RemoteRows
from .first_write import create_for
from .slices import Slice, slices_filter

_MAX_LISTED_PARTITIONS = 100


@dataclass(frozen=True, kw_only=True)
class Destination:
    table: str
    mode: str = "append"
    branch: str = MAIN
    # The rows that the run owns. An overwrite replaces exactly them, and every mode refuses rows outside them.
    where: str | Expression | None = None
    slices: Sequence[Slice] = ()
    on: Sequence[str] = ()
    update: bool = True
    insert: bool = True
    on_rerun: str = "skip"
    evolve_schema: bool = False
    timezone: str | None = None
    # These shape a new table, and leave one that exists alone. With no partition_by, the slices suggest one.
    schema: pa.Schema | None = None
    partition_by: Sequence[str] | None = None
    sort_by: Sequence[str] = ()
    properties: Mapping[str, Any] = field(default_factory=dict)
    format_version: int = 2

    def __post_init__(self) -> None:
        require_choice("write mode", self.mode, MODES)
        require_choice("value for on_rerun", self.on_rerun, ON_RERUN)
        if self.mode == "upsert" and not self.update and not self.insert:
            raise InvalidArgument("An upsert with update=False and insert=False can do nothing. Allow one of them.")
        if self.on and self.mode != "upsert":
            raise InvalidArgument(f"Key columns mean nothing to the mode {self.mode!r}. Use 'upsert', or drop them.")

    def owned_rows(self, schema: pa.Schema) -> Expression:
        parts = [slices_filter(self.slices, schema)] if self.slices else []
        parts += [] if self.where is None else [as_expression(self.where)]
        return all_of(parts) if parts else TRUE


@dataclass(frozen=True)
class Written:
    name: str
    table: Table | None  # None if there was neither a table nor data to make one from
    branch: str
    result: WriteResult

    def to_json(self) -> dict[str, Any]:
        """For an XCom or an event. `snapshot_id` is the snapshot that shows the outcome, as text."""
        result, partitions = self.result, self.partitions()
        return {
            "table": self.name,
            "branch": self.branch,
            "snapshot_id": None if result.head_id is None else str(result.head_id),
            "changed": result.snapshot_id is not None,
            "skipped": result.skipped,
            "added_rows": result.added_rows,
            "updated_rows": result.updated_rows,
            "deleted_rows": result.deleted_rows,
            "added_files": result.added_files,
            "added_bytes": result.added_bytes,
            "partition_count": len(partitions),
            "partitions": partitions[:_MAX_LISTED_PARTITIONS],
        }

    def partitions(self) -> list[dict[str, str]]:
        # The write is committed, so a report must not fail it, even if its snapshot is already expired.
        with contextlib.suppress(IcebergError):
            if self.table and self.result.snapshot_id:
                state = self.table._handle.load()
                return Changes(state, (state.metadata.snapshot(self.result.snapshot_id),)).partitions()
        return []


def write(
    catalog: Catalog,
    destination: Destination,
    data: Any,
    *,
    run: Run | None = None,
    consumed: Consumed = None,
    audit: Audit = None,
) -> Written:
    """For a table that exists, `data` is not read at all if the run has written before."""
    with contextlib.ExitStack() as cleanup:
        if is_instance(data, "ray.data", "Dataset"):
            from ..engines.ray_datasets import on_workers  # only here, since it imports Ray

            data = on_workers(data)
        elif is_instance(data, "pyspark.sql", "DataFrame"):
            data = cleanup.enter_context(contextlib.closing(SparkRows(data, catalog.table(destination.table)._handle)))
        try:
            table: Table | None = catalog.load_table(destination.table)
        except NoSuchTable:
            table = None
        if table is None:
            table, data = create_for(catalog, destination, data, cleanup)
        if table is None:
            return Written(destination.table, None, destination.branch, WriteResult(None))
        return _write(table, destination, data, {"run": run, "consumed": consumed, "audit": audit})


def _write(table: Table, to: Destination, data: Any, options: dict[str, Any]) -> Written:
    owned = to.owned_rows(table.schema)
    options |= {"branch": to.branch, "evolve_schema": to.evolve_schema, "timezone": to.timezone}
    if to.mode == "overwrite":
        return Written(table.name, table, to.branch, table.overwrite(data, owned, **options))
    if isinstance(data, RemoteRows) and to.mode != "upsert":
        data.within = owned
    elif owned is not TRUE:
        data = confine(data, owned, table._handle.load().metadata.schema, to.timezone, for_upsert=to.mode == "upsert")
    if to.mode == "append":
        result = table.append(data, on_rerun=to.on_rerun, **options)
    elif to.mode == "upsert":
        result = table.upsert(data, to.on, update=to.update, insert=to.insert, **options)
    else:
        result = table.overwrite_partitions(data, **options)
    return Written(table.name, table, to.branch, result)
