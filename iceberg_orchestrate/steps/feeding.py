"""Opening a feed for one of a step's outputs."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..ingest.feeds import Destination, Feed, Reading, Taken
from ..storage.state import TableState
from . import guards
from .actions import Merge, ReplacePartitions
from .output import Output
from .retries import done_before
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
    into = replace(into, rules=action.rules if isinstance(action, Merge) else None)
    into = replace(into, by_partitions=isinstance(action, ReplacePartitions) and not to.slices)
    reading = cleanup.enter_context(contextlib.closing(feed._open(into)))
    is_first = reading.start and (reading.start.advance.start is None or (reading.has_new_source and to.slices))
    if is_first and not (reading.is_empty or reading.knows_table):
        guards.require_known_origin(to, state, [], has_position=False, to_keep=feed._to_keep_rows)
    return reading


def is_retried_overwrite(to: Output, state: TableState | None) -> bool:
    """Done again, it would drop the rows of whatever has been loaded and archived since."""
    replaces = to.chosen.replaces_all or (to.chosen.replaces and not isinstance(to.chosen, Merge))
    return replaces and done_before([to], [state]) is not None


def with_untracked(to: Output, reading: Reading) -> Output:
    if not isinstance(action := to.chosen, Merge):
        return to
    return replace(to, action=replace(action, rules=replace(action.rules, untracked=reading.untracked)))


def versions_read(reading: Reading) -> dict[str, TableVersion]:
    """For lineage. A table without a snapshot has no version."""
    read = reading.inputs()
    return {state.name: TableVersion(state, int(read[state.name])) for state in reading.tables() if state.name in read}
