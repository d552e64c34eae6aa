"""Updating rows for a host, whose values may be text: a flag's, or a rendered template's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..api.table import Table
from ..api.transaction import Audit
from ..commit.rerun import earlier_write
from ..commit.snapshots import write_base
from ..errors import SchemaMismatch
from ..run import Run
from ..scan.table_scan import Scan, bind_filter
from ..spec.expressions import Expression
from ..spec.types import Primitive, Schema
from ..spec.values import locate, to_python
from ..write.pending import PendingWrite, commit_pending
from ..write.update import values_row
from .result import StepResult

_MODE = "update"
_BOOLEANS = {"true": True, "false": False}


def rows_to_update(
    table: Table, values: Mapping[str, Any], where: str | Expression, branch: str, run: Run
) -> int | None:
    """How many rows pass the filter now, once the values are checked. None if the run has done it before."""
    state = table._writable.load()
    head, schema = write_base(state.metadata, branch), state.metadata.schema
    if earlier_write(state, head, run, _MODE, False, "skip"):
        return None
    values_row(_typed(values, schema), schema, None)
    return Scan(state, head, schema.fields, bind_filter(where, schema)).count()


def update_rows(
    table: Table, values: Mapping[str, Any], where: str | Expression, branch: str, run: Run, audit: Audit = None
) -> StepResult:
    """Text is read as its column's type, as in a filter."""
    handle = table._writable
    write = PendingWrite(handle, state := handle.load(), _MODE, run, branch, "skip", audit)
    try:
        write.update(_typed(values, state.metadata.schema), where, None)
        done = commit_pending([write])
    finally:
        write.discard()
    return StepResult(table.name, branch, done.states[0], done.result[0])


def _typed(values: Mapping[str, Any], schema: Schema) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        return values  # the write says what is wrong with it
    kinds = {name: schema.column(name).field.type for name, value in values.items() if isinstance(value, str)}
    read = {name: _read(name, values[name], kind) for name, kind in kinds.items() if isinstance(kind, Primitive)}
    return {**values, **read}


def _read(name: str, text: str, kind: Primitive) -> Any:
    """Exactly or not at all: 1.5 is no integer."""
    try:
        stored, is_exact = locate(kind, _BOOLEANS.get(text.lower(), text) if kind.name == "boolean" else text)
        value = to_python(kind, stored)
        if not is_exact or locate(kind, value)[0] != stored:
            raise ValueError("give a value that needs no rounding")
    except (ValueError, OverflowError) as error:
        raise SchemaMismatch(f"Column {name!r} is {kind}, so it cannot be set to {text!r:.80}: {error}.") from None
    return value
