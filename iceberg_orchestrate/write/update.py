"""Setting columns to given values, in the rows that pass a filter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..commit.change import Change
from ..commit.scratch import Scratch
from ..errors import InvalidArgument, SchemaMismatch
from ..kernels.row_keys import differing
from ..scan.planning import FileTask
from ..scan.reading import read_task
from ..spec.arrow_types import arrow_schema
from ..spec.binding import Bound, bind
from ..spec.expressions import ColumnRef, Expression
from ..spec.manifests import DataFile
from ..spec.metadata import Snapshot
from ..spec.row_counts import RowCounts
from ..spec.types import ROW_ID, Schema
from ..storage.parallel import in_parallel
from ..storage.state import TableState
from .conform import conform
from .data_files import Layout, rewritten_fields, write_files
from .kept_values import Bits, Timeline, absent_in, filled, loosened
from .patches import Patch, patches_of
from .removal import POSITION, Hit, Removal, change_of, remove_rows
from .row_edits import RowEdit
from .steps import WriteStep

_Updated = tuple[Removal, list[DataFile]]


@dataclass
class Update(WriteStep):
    values: Patch  # one row
    where: Expression
    timezone: str | None

    def compute(self, state: TableState, head: Snapshot | None) -> RowEdit[Any]:
        bound, fields = bind(self.where, state.metadata.schema), loosened(state.metadata.schema.fields)
        row = conform(self.values.rows, fields, self.timezone)
        return RowEdit.of(state, head, bound, _Editor(bound, row, absent_in(self.values, row, fields), self.scratch))


def values_row(values: Mapping[str, Any], schema: Schema, timezone: str | None) -> Patch:
    """Checked against the table, so that a wrong value is refused even if no row passes the filter."""
    if not isinstance(values, Mapping) or not values:
        raise InvalidArgument(f"{values!r:.80} sets no column. Give a dict, such as {{'status': 'closed'}}.")
    row: dict[str, Any] = {}
    paths = [schema.column(name).path for name in values]
    for (name, value), path in zip(values.items(), paths, strict=True):
        if isinstance(value, ColumnRef | Expression) or callable(value):
            raise InvalidArgument(f"{name!r} can only be set to a value. To compute it, read the rows and merge them.")
        if schema.column(name).repeated or sum(path[: len(other)] == other for other in paths) > 1:
            raise InvalidArgument(f"{name!r} lies in a list, a map or a struct that is set too. Set that as a whole.")
        if value is None and schema.column(name).field.required:
            raise SchemaMismatch(f"Column {name!r} is required, so it cannot be set to null. Give a value.")
        holder = row
        for part in path[:-1]:
            holder = holder.setdefault(part, {})
        holder[path[-1]] = value
    (patch,) = patches_of([row], schema, timezone)
    conform(patch.rows, loosened(schema.fields), timezone)
    return patch


@dataclass(frozen=True)
class _Editor:
    bound: Bound
    row: pa.Table
    absent: Bits
    scratch: Scratch

    def examine(self, state: TableState, tasks: Sequence[FileTask]) -> list[_Updated | None]:
        layout = Layout.of(state, self.scratch, rewritten_fields(state.metadata))
        threads = min(layout.threads, len(tasks))
        found = list(in_parallel(lambda task: self._update(layout.shared_by(threads), task), tasks, threads))
        removals = remove_rows(state, [hit for hit, _ in found], self.scratch, "write.update.mode")
        return [(removal, files) if removal else None for removal, (_, files) in zip(removals, found, strict=True)]

    def assemble(self, state: TableState, findings: Sequence[_Updated]) -> Change:
        counts = RowCounts(updated=sum(removal.row_count for removal, _ in findings))
        return change_of([removal for removal, _ in findings], [file for _, own in findings for file in own], counts)

    def _update(self, layout: Layout, task: FileTask) -> tuple[Hit | None, list[DataFile]]:
        fields = layout.state.metadata.schema.fields
        loose, lineage, positions = loosened(fields), layout.fields[len(fields) :], []

        def changed_rows() -> Iterator[pa.Table]:
            for rows in read_task(layout.state, task, (*layout.fields, POSITION), self.bound):
                old, count = conform(rows.select(range(len(fields))), loose), rows.num_rows
                order = np.column_stack([np.arange(count), np.full(count, count)]).ravel()
                timeline = Timeline(order, self.absent * (order == count)[:, None], order < count, order < count)
                new = filled(pa.concat_tables([old, self.row]), loose, timeline, np.arange(1, 2 * count, 2))
                # An updated row keeps its id, and takes the sequence number of this commit.
                kept = [rows.column(f.name) if f == ROW_ID else pa.nulls(count, pa.int64()) for f in lineage]
                if (is_changed := differing(old, new)).any():
                    positions.append(rows.columns[-1].to_numpy()[is_changed])
                    whole = pa.table([*conform(new, fields).columns, *kept], schema=arrow_schema(layout.fields))
                    yield whole.filter(is_changed)

        files = write_files(layout, changed_rows())
        return Hit(task, np.concatenate(positions)) if positions else None, files
