"""What a branch deployment makes is a draft. Iceberg has one schema for all branches, so production may redo it."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import orjson
import pyarrow as pa

from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..errors import Remedy, Setting, UnsafeOperation
from ..scan.table_scan import new_scan
from ..spec.arrow_types import field_from_arrow
from ..spec.evolution import drop_column
from ..spec.expressions import col
from ..spec.metadata import MAIN, TableMetadata, as_properties
from ..spec.partitioning import build_sort_order
from ..spec.redefinition import redefined_schema
from ..spec.updates import Update, change_properties, change_sort_order
from ..storage.state import TableState
from ..write.alterations import partitioning_updates
from ..write.new_rows import first_schema, schema_updates
from ..write.pending import PendingWrite
from .first_write import partition_terms
from .output import Output

logger = logging.getLogger("iceberg_orchestrate")

DRAFT = "orchestrate.draft"  # on a table that a branch deployment made: the keys of the properties that it declared
DRAFT_COLUMNS = "orchestrate.draft-columns"  # the ids of those that one added to production's table


def draft_mark(to: Output) -> dict[str, str]:
    return {DRAFT: orjson.dumps(sorted(to.definition.properties)).decode()} if to.is_draft else {}


def is_draft(metadata: TableMetadata) -> bool:
    return DRAFT in metadata.properties and metadata.head() is None


def redefine(to: Output, state: TableState, schema: pa.Schema) -> TableState:
    """Make a draft what the output would have created. Main has no rows, so it loses nothing."""

    def operation(attempt: Attempt) -> None:
        if not is_draft(attempt.metadata):
            return
        attempt.needs_receipt = True
        dropped = dict.fromkeys([DRAFT, *orjson.loads(attempt.metadata.properties[DRAFT])])
        attempt.apply(schema_updates(attempt.metadata, redefined_schema(attempt.metadata, schema, is_declared=True)))
        attempt.apply(partitioning_updates(attempt.metadata, partition_terms(to, schema)))
        order = build_sort_order(to.definition.sort_by, attempt.metadata.schema)
        attempt.apply(change_sort_order(attempt.metadata, order))
        declared = {
            key: value for key, value in as_properties(to.definition.properties).items() if key != "format-version"
        }
        attempt.apply(change_properties(attempt.metadata, dropped | declared | draft_mark(to)))

    return commit(to.handle, operation, table_uuid=state.metadata.uuid).state


def note_new_columns(to: Output, write: PendingWrite) -> None:
    """For a draft's write to production's table, once its data is read."""
    before, after = write.base.metadata.schema, write.preview.metadata.schema
    if before == after or is_draft(write.base.metadata):
        return
    change = f"This branch deployment's data changes the schema of {write.base.name}, which main shares"
    if to.protects_schema:
        raise UnsafeOperation(f"{change}. Nothing was written. Change the table from production first.")
    logger.warning("%s. %s", change, Remedy("{} refuses that.", Setting("protect_schema", True)))
    added = [name for name in after.names if name not in before.names]

    def mark(metadata: TableMetadata) -> list[Update]:
        ids = {field.id for field in metadata.schema.fields if field.name in added}
        return _marking(metadata, _draft_ids(metadata) | ids)

    write.work.steps.append(mark)


def settle_columns(to: Output, state: TableState, data: Any) -> tuple[TableState, Any]:
    """Production takes over the draft columns that its data has. One of another type is dropped, to be added anew."""
    schema, ids = state.metadata.schema, _draft_ids(state.metadata)
    if not (drafts := {field.name: field for field in schema.fields if field.id in ids}):
        return state, data
    guide = replace(schema, fields=tuple(field for field in schema.fields if field.name not in drafts))
    incoming, data = first_schema(data, guide, to.timezone)
    given = [field for field in incoming if field.name in drafts and not pa.types.is_null(field.type)]
    version = state.metadata.format_version
    retyped = [f.name for f in given if str(field_from_arrow(f, version).type) != str(drafts[f.name].type)]
    settle = partial(_settle, {drafts[field.name].id for field in given}, retyped if to.evolve_schema else [])
    return (commit(to.handle, settle, table_uuid=state.metadata.uuid).state if given else state), data


def _settle(taken: set[int], retyped: Sequence[str], attempt: Attempt) -> None:
    drafts = _draft_ids(attempt.metadata)
    attempt.needs_receipt = True
    attempt.read_refs.add(MAIN)
    for name in retyped:
        column = attempt.metadata.schema.by_name.get(name)
        if column and column.id in drafts and not new_scan(attempt.base, col(name).is_not_null()).count():
            attempt.apply(schema_updates(attempt.metadata, drop_column(attempt.metadata, name)))
    attempt.apply(_marking(attempt.metadata, drafts - taken))


def _draft_ids(metadata: TableMetadata) -> set[int]:
    return {int(number) for number in metadata.properties.get(DRAFT_COLUMNS, "").split() if number.isdecimal()}


def _marking(metadata: TableMetadata, ids: set[int]) -> list[Update]:
    return change_properties(metadata, {DRAFT_COLUMNS: " ".join(map(str, sorted(ids))) or None})
