"""Exactly once: looking for a Run's write key in a branch's ancestry, and what follows from finding it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence

import orjson

from ..catalog.abilities import keeps_history
from ..errors import AlreadyWritten, HistoryExpired, Remedy, Setting
from ..run import GENERATION, ON_RERUN_KEY, REPLACES, WRITE_KEY, WRITE_MODE, Run
from ..spec.history import ancestry
from ..spec.metadata import Snapshot, to_ms
from ..storage.state import TableState
from .checkpoints import carries_checkpoint
from .expired_keys import was_erased, was_expired
from .key_ledger import hidden_writes, known_since_ms

logger = logging.getLogger("iceberg_orchestrate")

_AGAIN = Setting("on_rerun", "append")


def key_tags(run: Run, mode: str) -> dict[str, str]:
    return {WRITE_KEY: run.write_key, GENERATION: str(run.generation), WRITE_MODE: mode}


def own_key(snapshot: Snapshot, commit: Sequence[Snapshot]) -> str | None:
    """None also for a write that moves a checkpoint: that decides, and one key serves batch after batch."""
    key = snapshot.summary.get(WRITE_KEY)
    alike = (other for other in commit if other.summary.get(WRITE_KEY) == key)
    return None if any(map(carries_checkpoint, alike)) else key


def is_append(snapshot: Snapshot) -> bool:
    """Whether its write follows the rules of an append, as a transaction that holds one does."""
    return snapshot.summary.get(WRITE_MODE) == "append" or ON_RERUN_KEY in snapshot.summary


def generations_of(snapshot: Snapshot) -> list[str]:
    """Its own, and those of the tries that it took the place of on a staging branch."""
    replaced = orjson.loads(snapshot.summary[REPLACES]) if REPLACES in snapshot.summary else []
    return [snapshot.summary.get(GENERATION, ""), *replaced]


def earlier_write(
    state: TableState, head: Snapshot | None, run: Run, mode: str, appends: bool, on_rerun: str
) -> list[Snapshot]:
    """The snapshots, newest first, that make this write needless. None of them means: go on and write.

    Only a write that appends can double rows, so only it is refused or skipped for anything but a plain retry.
    """
    key, generation = run.write_key, str(run.generation)
    history = list(ancestry(state.metadata, head))
    same_key = [snapshot for snapshot in history if snapshot.summary.get(WRITE_KEY) == key] + hidden_writes(state, key)
    if retried := [snapshot for snapshot in same_key if generation in generations_of(snapshot)]:
        if (first_mode := retried[0].summary.get(WRITE_MODE, mode)) != mode:
            raise AlreadyWritten(
                f"The write key {key!r}, which identifies this run and step, was already used on {state.name} for "
                f"another kind of write ({first_mode}), so this one ({mode}) would be taken for its retry.",
                Remedy("Give each write its own {}, or make both in one transaction.", Setting("step")),
            )
        logger.info("%s already has the write %r, in snapshot %d. Nothing is written.", state.name, key, retried[0].id)
        return retried
    if was_erased(state.metadata, key, generation):
        raise HistoryExpired(
            f"{key!r} was written to {state.name} before an erasure, which expired its snapshot. Writing it again "
            "could bring erased rows back, so nothing was written. If it is needed again, as on a dropped branch, take "
            "those rows out of its data and write it under a new run."
        )
    if not appends:
        return []
    if same_key and on_rerun != "append":
        situation = f"{state.name} already has the rows of {key!r}, from snapshot {same_key[0].id}"
        if on_rerun == "error":
            raise AlreadyWritten(f"{situation}. Undo that run first, or overwrite instead of appending.")
        logger.warning("%s. This re-run appends nothing. %s", situation, Remedy("To add them again, use {}.", _AGAIN))
        newest = same_key[0].summary.get(GENERATION)
        return list(itertools.takewhile(lambda snapshot: snapshot.summary.get(GENERATION) == newest, same_key))
    if (since := known_since_ms(state, history)) is not None:
        _require_known_since_first_attempt(state, since, run)
        _require_not_expired(state, run, on_rerun)
    return []


def require_history_since_first_attempt(state: TableState, oldest: Snapshot, run: Run) -> None:
    """For a step that needs an earlier try's snapshot itself, which no ledger has."""
    since = known_since_ms(state, [oldest])
    if since is not None or hidden_writes(state, run.write_key):
        _require_known_since_first_attempt(state, max(since or 0, oldest.timestamp_ms), run)


def _require_known_since_first_attempt(state: TableState, since_ms: int, run: Run) -> None:
    key, started = run.write_key, run.first_attempt_at
    if started and since_ms >= to_ms(started, "first_attempt_at"):
        gone = "expired" if keeps_history(state) else "hidden by its catalog, which keeps no history,"
        raise HistoryExpired(
            f"Snapshots of {state.name} were {gone} after {key!r} was first tried, at {started.isoformat()}, so it is "
            "not known whether its rows were written. Look for them in the table; if they are missing, write them "
            "under a new run."
        )


def _require_not_expired(state: TableState, run: Run, on_rerun: str) -> None:
    """For an append whose key is not in a history that has lost its beginning."""
    key, started = run.write_key, run.first_attempt_at
    if on_rerun == "append":
        return
    if was_expired(state.metadata, key):
        raise HistoryExpired(
            f"{key!r} was appended to {state.name} before, in a snapshot that has been expired. Nothing was written.",
            Remedy("Overwrite its rows instead or, to add them again, use {}.", _AGAIN),
        )
    if started is None and isinstance(run.generation, int) and run.generation > 0:
        doubt = f"Snapshots of {state.name} have been expired, so it is not known whether {key!r} was appended before"
        if on_rerun == "error":
            raise HistoryExpired(f"{doubt}.", Remedy("Look for its rows; if they are missing, use {}.", _AGAIN))
        logger.warning(
            "%s. %s", doubt, Remedy("This re-run appends its rows; {} would refuse to.", Setting("on_rerun", "error"))
        )
