"""What Dagster shows of a table."""

from __future__ import annotations

from typing import Any

import dagster as dg
import pyarrow as pa

from ..spec.types import Field
from ..steps.result import StepResult
from ..steps.versions import TableVersion

# Inputs find the snapshot to read under these keys in the event log, which makes them a stored format.
TABLE = "iceberg/table"
BRANCH = "iceberg/branch"
SNAPSHOT_ID = "iceberg/snapshot_id"
LAST_WRITE_ID = "iceberg/last_write_id"
OUTPUT = "iceberg/output"

COLUMN_SCHEMA = "dagster/column_schema"
LAST_UPDATED = "dagster/last_updated_timestamp"

_MAX_CELL_LENGTH = 100
_MAX_PREVIEW_COLUMNS = 50


def identity(table: str, branch: str, snapshot_id: int | None) -> dict[str, Any]:
    return {TABLE: table, BRANCH: branch} | ({} if snapshot_id is None else {SNAPSHOT_ID: str(snapshot_id)})


def outcome(done: StepResult) -> dict[str, Any]:
    result = done.result
    counts = {"added": result.added_rows, "updated": result.updated_rows, "deleted": result.deleted_rows}
    report: dict[str, Any] = {f"iceberg/{name}_rows": count for name, count in counts.items()}
    report |= {f"iceberg/{name}": count for name, count in done.figures.items()}
    report |= {"iceberg/skipped": True} if result.skipped else {}
    report |= {"iceberg/inputs": {name: str(v.snapshot_id) for name, v in done.inputs.items()}} if done.inputs else {}
    return report | identity(done.table, done.branch, result.head_id)


def standard_metadata(
    catalog: str, version: TableVersion, declared: Any = None, may_read: bool = False
) -> dict[str, Any]:
    """The keys that Dagster's UI knows. Of a `declared` TableSchema, what a table cannot hold is shown too."""
    notes = {column.name: column for column in getattr(declared, "columns", ())}

    def column(field: Field) -> dg.TableColumn:
        note = notes.get(field.name) or dg.TableColumn(field.name)
        is_key, other = field.id in version.key_ids, list(note.constraints.other)
        is_unique = note.constraints.unique or version.key_ids == (field.id,)
        rules = dg.TableColumnConstraints(not field.required, is_unique, other + ["key"] * is_key)
        return dg.TableColumn(
            field.name, str(field.type), note.description or field.extras.get("doc"), rules, note.tags
        )

    count = version.row_count(may_read=may_read)
    return {
        "dagster/table_name": f"{catalog}.{version.name}",
        "dagster/uri": version.location,
        "dagster/storage_kind": "iceberg",
        COLUMN_SCHEMA: dg.TableSchema(list(map(column, version.fields))),
    } | ({} if count is None else {"dagster/row_count": count})


def preview(version: TableVersion, rows: pa.Table) -> dg.TableMetadataValue:
    """A table of plain values, not Markdown, so that none can turn into a link or an image."""
    fields = [field for field in version.fields if field.name in rows.column_names][:_MAX_PREVIEW_COLUMNS]
    records = [dg.TableRecord({f.name: _cell(rows[f.name][index]) for f in fields}) for index in range(len(rows))]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(f.name, str(f.type)) for f in fields]))


def _cell(scalar: pa.Scalar) -> str | float | bool | None:
    """Numbers stay numbers, as far as a browser's JSON keeps them exactly."""
    try:
        value = scalar.as_py()
    except (ValueError, OverflowError):  # such as a date past the year 9999
        return "?"
    if value is None or (isinstance(value, int | float) and abs(value) < 2**53):
        return value
    return text if len(text := str(value)) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"
