"""Where a catalog may show only the current snapshot, a table property lists the write keys that history would.

It is written in the commit of the rows. docs/reference.md gives the stored form.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

import orjson

from ..catalog.abilities import HISTORY, keeps_history, may_hide_history
from ..run import GENERATION, WRITE_KEY, WRITE_MODE
from ..spec.history import ancestry, is_first
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.types import Json
from ..spec.updates import change_properties, remove_ref
from ..storage.state import TableState
from .attempt import Attempt

LEDGER = "orchestrate.written-keys"

_KEPT = 500


def keep_ledger(attempt: Attempt) -> None:
    """Call it once the attempt has all its updates."""
    base = attempt.base
    empties_main = remove_ref(MAIN) in attempt.updates
    if empties_main or not may_hide_history(base):  # a rollback would leave the ledger wrong
        attempt.apply(change_properties(attempt.metadata, {LEDGER: None}))
    elif any(not keeps_history(base) or WRITE_KEY in snapshot.summary for snapshot in _snapshots_added(attempt)):
        _enter(attempt, attempt.metadata)
        attempt.needs_receipt = True  # the next commit may hide this one's snapshot


def mark_without_history(seen: TableMetadata, attempt: Attempt) -> None:
    """The operation that follows `lost_its_history`. `seen` still has the snapshots that are hidden now."""
    attempt.apply(change_properties(attempt.base.metadata, {HISTORY: "false"}))
    _enter(attempt, seen)


def _enter(attempt: Attempt, seen: TableMetadata) -> None:
    """Add the writes on main of `seen`. A ledger that is new is whole from the oldest of those on."""
    history, stored = list(ancestry(seen, seen.head()))[::-1], _stored(attempt.base.metadata)
    is_whole = not history or is_first(seen, history[0])
    ledger = stored or {"since-ms": 0 if is_whole else history[0].timestamp_ms, "writes": []}
    known = {write["snapshot-id"] for write in ledger["writes"]}
    writes = ledger["writes"] + [_entry(s) for s in history if WRITE_KEY in s.summary and str(s.id) not in known]
    since = max([ledger["since-ms"], *(write["ms"] for write in writes[:-_KEPT])])
    text = orjson.dumps({"since-ms": since, "writes": writes[-_KEPT:]}).decode()
    attempt.read_refs.add(MAIN)
    attempt.apply(change_properties(attempt.base.metadata, {LEDGER: text}))


def lost_its_history(attempt: Attempt, answer: TableState) -> bool:
    """Whether the catalog's own answer to a commit shows, for the first time, that it forgets a snapshot's parent."""
    shown = list(answer.metadata.snapshots.values())
    is_stated = HISTORY in answer.metadata.properties or HISTORY in answer.storage.properties
    if len(shown) != 1 or shown[0].parent_id is not None or is_stated or not keeps_history(attempt.base):
        return False
    return any(sent.id == shown[0].id and sent.parent_id is not None for sent in _snapshots_added(attempt))


def hidden_writes(state: TableState, key: str) -> list[Snapshot]:
    """The key's snapshots that the catalog no longer shows, newest first, with only what the ledger knows of them."""
    ledger, digest = _stored(state.metadata) if may_hide_history(state) else None, _digest(key)
    own = (write for write in reversed(ledger["writes"] if ledger else ()) if write["key"] == digest)
    return [_snapshot(write, key) for write in own if int(write["snapshot-id"]) not in state.metadata.snapshots]


def known_since_ms(state: TableState, history: Sequence[Snapshot]) -> int | None:
    """The time before which a write key may be missing from a branch's `history` and the ledger. None if none can."""
    if not keeps_history(state) and (ledger := _stored(state.metadata)):
        return int(ledger["since-ms"]) or None
    return history[-1].timestamp_ms if history and not is_first(state.metadata, history[-1]) else None


def _snapshots_added(attempt: Attempt) -> list[Snapshot]:
    return [Snapshot(update["snapshot"]) for update in attempt.updates if update["action"] == "add-snapshot"]


def _stored(metadata: TableMetadata) -> Json | None:
    """Without the writes that are newer than main's head, which another engine has rolled back.

    By sequence number, since a later writer's clock may be behind.
    """
    if LEDGER not in metadata.properties:
        return None
    ledger, head = orjson.loads(metadata.properties[LEDGER]), metadata.head()
    writes = [write for write in ledger["writes"] if head and write["sequence-number"] <= head.sequence_number]
    return {**ledger, "writes": writes}


def _entry(snapshot: Snapshot) -> dict[str, Any]:
    summary = snapshot.summary
    names = {"key": _digest(summary[WRITE_KEY]), "generation": summary.get(GENERATION, "")}
    return names | {
        "mode": summary.get(WRITE_MODE, "append"),
        "snapshot-id": str(snapshot.id),
        "sequence-number": snapshot.sequence_number,
        "ms": snapshot.timestamp_ms,
    }


def _snapshot(write: Json, key: str) -> Snapshot:
    summary = {WRITE_KEY: key, GENERATION: write["generation"], WRITE_MODE: write["mode"]}
    return Snapshot({"snapshot-id": int(write["snapshot-id"]), "timestamp-ms": write["ms"], "summary": summary})


def _digest(key: str) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()[:12]).decode()  # a clash would skip a write
