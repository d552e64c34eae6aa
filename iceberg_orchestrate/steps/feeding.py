"""Opening a feed for one of a step's outputs."""

from __future__ import annotations

import contextlib

from ..ingest.feeds import Destination, Feed, Reading, Taken
from ..storage.state import TableState
from . import guards
from .actions import Merge
from .output import Output
from .versions import TableVersion
from .writing import expected_schema


def opened(
    feed: Feed, to: Output, state: TableState | None, full_refresh: bool, cleanup: contextlib.ExitStack
) -> Reading:
    """The output's action has to be the final one."""
    action = to.chosen
    if isinstance(action, Merge) and not full_refresh:
        taken = Taken.by_merge(action.rules)
    else:
        taken = Taken.ADDED if action.appends else Taken.WHOLE
    owns_all = to.owns_all and (action.replaces_all or taken is not Taken.WHOLE)
    schema = expected_schema(to, state)
    into = Destination(to.handle, state, to.branch, taken, schema, to.run, owns_all, bool(to.slices), to.timezone)
    reading = cleanup.enter_context(contextlib.closing(feed._open(into)))
    if reading.start and reading.start.advance.start is None and not (reading.is_empty or reading.knows_table):
        guards.require_known_origin(to, state, [], has_position=False, to_keep=feed._to_keep_rows)
    return reading


def versions_read(reading: Reading) -> dict[str, TableVersion]:
    """For lineage. A table without a snapshot has no version."""
    read = reading.inputs()
    return {state.name: TableVersion(state, int(read[state.name])) for state in reading.tables() if state.name in read}
