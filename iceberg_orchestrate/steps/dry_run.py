"""Dry runs: they make the checks of the real thing, and write nothing."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..api.table import Table
from ..commit.attempt import Attempt
from ..commit.refs import create_ref
from ..commit.snapshots import write_base
from ..ingest.feeds import Feed
from ..scan.table_scan import Scan, bind_filter
from ..spec.arrow_types import arrow_schema
from ..spec.redefinition import replaced_schema
from ..storage.state import TableState
from ..write.new_rows import schema_updates
from ..write.patches import patches_of
from . import feeding
from .actions import Merge
from .first_write import check_rows, makes_table, planned, shaped
from .guards import deleted_if_missing, require_whole_overwrite
from .output import Output
from .retries import done_before


@dataclass(frozen=True)
class Rehearsal:
    rows: int = 0
    creates_table: bool = False
    new_columns: tuple[tuple[str, str], ...] = ()  # names and types
    skipped: bool = False
    figures: Mapping[str, int] = field(default_factory=dict)  # a feed's


def rows_at_stake(to: Output) -> int:
    """The rows that the write would remove: exactly if it replaces all that it owns, and otherwise at most."""
    state = to.load() if to.chosen.replaces else None
    if state is None or done_before([to], [state]):
        return 0
    schema = state.metadata.schema
    scope = deleted_if_missing(to, schema)
    bound = bind_filter(to.owned_rows(arrow_schema(schema.fields)) if scope is None else scope, schema)
    return Scan(state, write_base(state.metadata, to.branch), schema.fields, bound).count()


def rehearse(to: Output, data: Any) -> Rehearsal:
    """A step's commit, for data whose parts have one schema."""
    state = to.load()
    if isinstance(data, Feed):  # its first commit stands for a backlog
        with contextlib.ExitStack() as cleanup:
            reading = feeding.opened(data, to, state, False, cleanup)
            found = Rehearsal() if reading.rows == [] else _rehearse(to, state, reading.rows)
            return replace(found, figures=reading.figures())
    return Rehearsal(skipped=True) if done_before([to], [state]) else _rehearse(to, state, data)


def _rehearse(to: Output, state: TableState | None, data: Any) -> Rehearsal:
    known, creates_table = state.metadata.schema.names if state else [], state is None
    if state is None or to.replace_schema:
        patches = patches_of(data, None, to.timezone, with_absent=isinstance(to.chosen, Merge))
        first = next(patches)
        schema, data = shaped(to, first.rows.schema, [first.rows]), itertools.chain([first], patches)
        if state:
            require_whole_overwrite(to)
            replaced = replaced_schema(state.metadata, schema, to.definition.schema is not None)
            state = state.after(schema_updates(state.metadata, replaced))
        elif makes_table(to, schema, has_rows=first.rows.num_rows > 0):
            state = planned(to, schema)
        else:
            return Rehearsal()
    count, needed = check_rows(state, to, data, warns=True)
    return Rehearsal(count, creates_table, tuple((f.name, str(f.type)) for f in needed.fields if f.name not in known))


def rehearse_tag(table: Table, name: str, snapshot_id: int | str | None, replace: bool) -> int:
    """The snapshot that `table.create_tag` would tag."""
    return create_ref(Attempt(table._writable.load(), {}), name, "tag", snapshot_id, replace)
