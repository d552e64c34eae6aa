"""One file's rows under a schema, before any delete or filter is applied."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import UnsupportedFeature
from ..kernels.arrays import repeated, table_of
from ..kernels.sizes import ONE_ARRAY_BYTES
from ..spec.arrow_types import arrow_schema
from ..spec.manifests import DATA, DataFile, Entry
from ..spec.name_mapping import PROPERTY, parse_name_mapping
from ..spec.pruning import file_bounds
from ..spec.transforms import IDENTITY
from ..spec.types import DATE, FILE_PATH, INT, LAST_UPDATED, LONG, ROW_ID, ROW_POSITION, STRING, Column, Field
from ..storage.row_files import Wanted, open_rows
from ..storage.state import TableState
from .projection import absent, find_fields, has_field_ids, project


def read_file(
    state: TableState, entry: Entry, fields: tuple[Field, ...], wanted: Wanted | None, batch_bytes: int | None
) -> Iterator[tuple[int, pa.Table]]:
    """Stretches of rows, each with the position of its first. `batch_bytes` bounds their size in memory."""
    file, schema = entry.file, arrow_schema(fields)
    partition = zip(state.metadata.specs[file.spec_id].fields, file.partition, strict=True)
    constants = {f.source_id: value for f, value in partition if f.transform == IDENTITY}
    with open_rows(state.storage, file) as rows:
        present = list(rows.schema)
        mapping = None if has_field_ids(present) else parse_name_mapping(state.metadata.properties)
        if mapping is None and file.content == DATA and not has_field_ids(present):
            raise UnsupportedFeature(
                f"{file.path} has no field ids, and the table has no name mapping to supply them. "
                f"Set the table property {PROPERTY}."
            )
        found = find_fields(present, mapping, constants)
        for known in (f for f in fields if _is_partition_value(f, constants, file)):
            found.pop(known.id, None)
        names = list(dict.fromkeys(found[f.id].field.name for f in fields if f.id in found))
        # A value that the file does not hold is copied into every row, and so adds to the size of a batch.
        filled = (_with_inherited(absent(f, 1, constants), f, entry, 0) for f in fields if f.id not in found)
        max_rows = max(1, (batch_bytes or ONE_ARRAY_BYTES // 2) // max(sum(one.nbytes for one in filled), 1))
        for start, table in _at_most(max_rows, rows.read(names, wanted, batch_bytes)):
            length = table.num_rows
            columns = [
                project(table.column(found[f.id].field.name), found[f.id], f, constants)
                if f.id in found
                else absent(f, length, constants)
                for f in fields
            ]
            columns = [_with_inherited(column, f, entry, start) for column, f in zip(columns, fields, strict=True)]
            yield start, table_of(columns, schema, length)


def _is_partition_value(field: Field, constants: Mapping[int, Any], file: DataFile) -> bool:
    """Whether the partition and the statistics agree on a column's one value, so that it need not be fetched.

    An engine asks for the columns of its filter too, and a remote read of one also takes the columns beside it.
    """
    value = constants.get(field.id)
    if value is None or file.content != DATA or field.type not in (INT, LONG, DATE, STRING):
        return False
    bounds = file_bounds(file, Column((field,)))
    return not bounds.nulls and bool(bounds.least == bounds.greatest == value)


def _at_most(max_rows: int, stretches: Iterator[tuple[int, pa.Table]]) -> Iterator[tuple[int, pa.Table]]:
    for start, rows in stretches:
        if rows.num_rows <= max_rows:
            yield start, rows
        else:
            for skipped in range(0, rows.num_rows, max_rows):
                yield start + skipped, rows.slice(skipped, min(max_rows, rows.num_rows - skipped))


def _with_inherited(column: Any, field: Field, entry: Entry, start: int) -> Any:
    """Fill the metadata columns, whose values come from where a row is."""
    if field.id < LAST_UPDATED.id:
        return column
    first_row_id = entry.file.first_row_id
    if field.id == ROW_POSITION.id:
        return pa.array(np.arange(start, start + len(column)))
    if field.id == FILE_PATH.id:
        return repeated(pa.array([entry.file.path]), len(column))
    if field.id == ROW_ID.id and first_row_id is not None:
        return pc.coalesce(column, pa.array(np.arange(first_row_id + start, first_row_id + start + len(column))))
    if field.id == LAST_UPDATED.id and first_row_id is not None:
        return column.fill_null(entry.sequence_number)
    return column
