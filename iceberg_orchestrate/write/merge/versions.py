"""Noticing a forgotten history=True, which would write over a table's past versions."""

from __future__ import annotations

import numpy as np

from ...errors import InvalidArgument, Remedy, Setting
from ...run import WRITE_MODE
from ...spec.history import ancestry
from ...spec.metadata import Snapshot
from ...storage.state import TableState
from ..kept_values import given_columns
from .group import Group
from .rules import HISTORY_COLUMNS, VALID_FROM
from .source import Source

VERSIONS = "orchestrate.versions"  # in the summary of a merge with history


def require_no_history_in(state: TableState, head: Snapshot | None, source: Source) -> None:
    """Data that has its own valid_from is taken to be about single versions."""
    if source.rules.history or source.rules.afresh or not set(HISTORY_COLUMNS) <= set(state.metadata.schema.names):
        return
    summaries = (snapshot.summary for snapshot in ancestry(state.metadata, head))
    last = next((s for s in summaries if VERSIONS in s or s.get(WRITE_MODE) == "overwrite"), {})
    if VERSIONS in last and source.schemas and not any(VALID_FROM in schema.names for schema in source.schemas):
        raise _error(state.name)


def require_no_versions_in(group: Group) -> None:
    """For a table whose snapshots no longer show it. An upsert has always been allowed to change all rows of a key."""
    shape, keys = group.shape, group.stored_keys
    if shape.rules.is_upsert or not set(HISTORY_COLUMNS) <= set(shape.schema.names) or not len(keys):
        return
    is_repeated = (np.bincount(keys)[keys] > 1) & np.isin(keys, group.event_keys)
    if is_repeated.any() and VALID_FROM not in given_columns(group.absent[~group.deletes], shape.fields):
        raise _error(shape.table)


def _error(table: str) -> InvalidArgument:
    return InvalidArgument(
        f"{table} keeps the versions of its rows, and this would write over them. Nothing was written.",
        Remedy(
            "Merge with {}. To correct the versions themselves, use {}.",
            Setting("history", True),
            Setting("table.update()"),
        ),
    )
