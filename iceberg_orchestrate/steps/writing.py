"""One output's data into a pending write: make or mend the table, and apply the action to the rows that it owns."""

from __future__ import annotations

import contextlib
from typing import Any

import pyarrow as pa

from ..engines.spark import SparkRows
from ..errors import UnknownColumn
from ..spec.arrow_types import arrow_schema
from ..spec.expressions import Expression
from ..storage.state import TableState
from ..write.merge.rules import HISTORY_COLUMNS
from ..write.new_rows import Conversion
from ..write.pending import PendingWrite
from ..write.python_kinds import is_instance
from . import drafts, guards
from .actions import Append, Merge
from .declarations import declare
from .first_write import create, schema_for
from .output import Output


def as_data(to: Output, data: Any, cleanup: contextlib.ExitStack) -> Any:
    if is_instance(data, "ray.data", "Dataset"):
        from ..engines.ray_datasets import on_workers  # only here, since it imports Ray

        return on_workers(data)
    if is_instance(data, "pyspark.sql", "DataFrame"):
        return cleanup.enter_context(contextlib.closing(SparkRows(data, to.handle)))
    return data


def expected_schema(to: Output, state: TableState | None) -> pa.Schema | None:
    """The types that the data is bound for, as far as they are known. History fills its own columns."""
    is_open = state is None or to.replace_schema or drafts.is_draft(state.metadata)
    schema = to.definition.schema if is_open or state is None else arrow_schema(state.metadata.schema.fields)
    if schema is not None and isinstance(to.chosen, Merge) and to.chosen.rules.history:
        return pa.schema(column for column in schema if column.name not in HISTORY_COLUMNS)
    return schema


def table_for(
    to: Output, state: TableState | None, data: Any, cleanup: contextlib.ExitStack
) -> tuple[TableState | None, Any]:
    """The table, ready for the data, unless there is none and the data shows none; and the data, still whole."""
    if state is None:
        schema, data = schema_for(to, data, cleanup)
        return None if schema is None else create(to, schema, drafts.draft_mark(to)), data
    # A draft that is added to, or has other partitions, keeps the columns of the rows that stay.
    if drafts.is_draft(state.metadata) and (not to.is_draft or (to.chosen.replaces_all and not to.slices)):
        schema, data = schema_for(to, data, cleanup)
        return state if schema is None else drafts.redefine(to, state, schema), data
    return (state, data) if to.is_draft else drafts.settle_columns(to, state, data)


def declared_before_write(to: Output, state: TableState) -> TableState | None:
    """None if that has to wait for a column that the write adds."""
    try:
        return declare(to, state)
    except UnknownColumn:
        if to.evolve_schema or to.replace_schema or to.is_draft or not to.definition.alters:
            return None
        raise


def add_rows(
    to: Output, write: PendingWrite, data: Any, cleanup: contextlib.ExitStack, instead_of: Expression | None = None
) -> None:
    conversion = to.conversion
    if to.replace_schema and not (to.is_draft and drafts.is_draft(write.base.metadata)):
        guards.require_whole_overwrite(to)
        write.require_schema_replaceable()
        if not write.is_done():
            schema, data = schema_for(to, data, cleanup, is_new=False)
            assert schema is not None
            is_declared = to.definition.schema is not None
            write.replace_schema(data, schema, is_declared=is_declared)
            conversion = Conversion(to.evolve_schema or not is_declared, to.timezone)
    action = to.chosen if instead_of is None else Append(instead_of)
    action.add(write, data, to.owned_rows(arrow_schema(write.preview.metadata.schema.fields)), conversion)
    if to.is_draft:
        drafts.note_new_columns(to, write)
