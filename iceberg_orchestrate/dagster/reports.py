"""What Dagster shows of a table."""

from __future__ import annotations

from typing import Any

import dagster as dg
import pyarrow as pa

from ..spec.expressions import Expression
from ..storage.redaction import redact
from .settings import Place

# Inputs find the snapshot to read under these keys in the event log, which makes them a stored format.
TABLE = "iceberg/table"
BRANCH = "iceberg/branch"
SNAPSHOT_ID = "iceberg/snapshot_id"
LAST_WRITE_ID = "iceberg/last_write_id"
OUTPUT = "iceberg/output"

LAST_UPDATED = "dagster/last_updated_timestamp"

_MAX_CELL_LENGTH = 100
_MAX_PREVIEW_COLUMNS = 50


def identity(place: Place, snapshot_id: int | None) -> dict[str, Any]:
    found = {} if snapshot_id is None else {SNAPSHOT_ID: str(snapshot_id)}
    return {TABLE: place.name, BRANCH: place.branch, **found}


def standard_metadata(place: Place, snapshot_id: int | None) -> dict[str, Any]:
    """The keys that Dagster's UI knows. No data file is read."""
    table = place.table
    state = table._handle.load()
    columns = [
        dg.TableColumn(f.name, str(f.type), f.extras.get("doc"), dg.TableColumnConstraints(nullable=not f.required))
        for f in state.metadata.schema.fields
    ]
    metadata = {
        "dagster/table_name": f"{place.catalog.name}.{place.name}",
        "dagster/uri": redact(state.metadata.location, {}),
        "dagster/storage_kind": "iceberg",
        "dagster/column_schema": dg.TableSchema(columns),
    }
    if snapshot_id is None:
        return metadata | {"dagster/row_count": 0}
    snapshot = state.metadata.snapshots.get(snapshot_id)
    if snapshot and "total-records" in snapshot.summary and not snapshot.count("total-delete-files"):
        return metadata | {"dagster/row_count": snapshot.count("total-records")}
    return metadata


def preview(place: Place, snapshot_id: int, where: Expression, limit: int) -> dg.TableMetadataValue:
    """A table of plain text, not Markdown, so that no value can turn into a link or an image."""
    names = place.table.scan(snapshot_id=snapshot_id).schema.names[:_MAX_PREVIEW_COLUMNS]
    rows = place.table.scan(where, snapshot_id=snapshot_id, limit=limit).to_arrow().select(names)
    cells = zip(*([_text(value) for value in column] for column in rows.columns), strict=True)
    records = [dg.TableRecord(dict(zip(names, row, strict=True))) for row in cells]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name, "string") for name in names]))


def _text(value: pa.Scalar) -> str | None:
    try:
        text = str(value.as_py()) if value.is_valid else None
    except (ValueError, OverflowError):  # such as a date past the year 9999
        text = "?"
    return text if text is None or len(text) <= _MAX_CELL_LENGTH else text[: _MAX_CELL_LENGTH - 1] + "…"
