"""Exactly once: looking for a Run's write key in a branch's ancestry, and what follows from finding it."""

from __future__ import annotations

import itertools
import logging

from ..errors import AlreadyWritten, HistoryExpired
from ..spec.history import ancestry, is_first
from ..spec.metadata import Snapshot, to_ms
from ..spec.run import GENERATION, WRITE_KEY, WRITE_MODE, Run
from ..storage.state import TableState

logger = logging.getLogger("iceberg_orchestrate")


def key_tags(run: Run, mode: str) -> dict[str, str]:
    return {WRITE_KEY: run.write_key, GENERATION: str(run.generation), WRITE_MODE: mode}


def earlier_write(
    state: TableState, head: Snapshot | None, run: Run, mode: str, appends: bool, on_rerun: str
) -> list[Snapshot]:
    """The snapshots, newest first, that make this write needless. None of them means: go on and write.

    Only a write that appends can double rows, so only it is refused or skipped for anything but a plain retry.
    """
    key, generation = run.write_key, str(run.generation)
    history = list(ancestry(state.metadata, head))
    same_key = [snapshot for snapshot in history if snapshot.summary.get(WRITE_KEY) == key]
    if retried := [snapshot for snapshot in same_key if snapshot.summary.get(GENERATION) == generation]:
        if (first_mode := retried[0].summary.get(WRITE_MODE, mode)) != mode:
            raise AlreadyWritten(
                f"The write key {key!r} was already used on {state.name} for another kind of write ({first_mode}), so "
                f"this one ({mode}) would be taken for its retry. Give each write its own step= or key=, or put both "
                "in one table.transaction()."
            )
        logger.info("%s already has the write %r, in snapshot %d. Nothing is written.", state.name, key, retried[0].id)
        return retried
    if not appends:
        return []
    if same_key and on_rerun != "append":
        situation = f"{state.name} already has the rows of {key!r}, from snapshot {same_key[0].id}"
        if on_rerun == "error":
            raise AlreadyWritten(f"{situation}. Undo that run first, or overwrite instead of appending.")
        logger.warning("%s. This re-run appends nothing; pass on_rerun='append' to add them again.", situation)
        newest = same_key[0].summary.get(GENERATION)
        return list(itertools.takewhile(lambda snapshot: snapshot.summary.get(GENERATION) == newest, same_key))
    if run.first_attempt_at and history:
        oldest = history[-1]
        if oldest.timestamp_ms >= to_ms(run.first_attempt_at, "first_attempt_at") and not is_first(
            state.metadata, oldest
        ):
            raise HistoryExpired(
                f"Snapshots of {state.name} were expired after {key!r} was first tried, at "
                f"{run.first_attempt_at.isoformat()}, so it is not known whether its rows were appended. Look for them "
                "in the table; if they are missing, write them under a new run."
            )
    return []
