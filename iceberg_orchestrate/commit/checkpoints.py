"""Checkpoints: named JSON values that are committed with a table's rows. A consumer's watermark is one kind.

A checkpoint is in the summary of the snapshot that holds its rows. A table property for each branch mirrors the
newest one, for when that snapshot is expired. docs/reference.md gives the stored form.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import orjson

from ..errors import ConsumerGap, Remedy, Setting
from ..spec.history import ancestry, is_first
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.types import Json
from ..spec.updates import Update, change_properties

WATERMARK_PREFIX = "orchestrate.watermark."
CHECKPOINT_PREFIX = "orchestrate.checkpoint."
# What a merge remembers. It goes with branches and rollbacks as the others do, but says nothing of what a run has read.
MEMORY_PREFIX = "orchestrate.remembered."
REBUILD = Remedy("Rebuild the target table: run once with {}, which overwrites it.", Setting("full_refresh", True))

_POSITIONS = (WATERMARK_PREFIX, CHECKPOINT_PREFIX)
_PREFIXES = (*_POSITIONS, MEMORY_PREFIX)
_LOST: Json = {"lost": True}
_CLEARED: Json = {"cleared": True}
_NEVER_SET: Json = _CLEARED | {"written-at": [0, 0]}


@dataclass(frozen=True)
class Advance:
    """A checkpoint as a commit sees it: the state that must still be stored, and the one to store. None is none."""

    key: str
    label: str  # for messages
    start: Json | None
    end: Json | None
    restarts: bool = False  # a full refresh, which may also follow a checkpoint that was lost
    inputs: Mapping[str, str] = field(default_factory=dict)  # the snapshot that it has read each table up to
    started_at: tuple[int, ...] = ()  # the position of the snapshot that stored `start`, since a value may come again

    @property
    def moves(self) -> bool:
        return self.restarts or not same(self.start, self.end)

    def tags(self) -> dict[str, str]:
        return {self.key: _dump((self.end or _CLEARED) | {"previous": self.start})}

    def is_stored_in(self, document: Json | None) -> bool:
        """A watermark at the end has all rows before it. A user's value may come again, so its start must match too."""
        is_position = self.key.startswith(WATERMARK_PREFIX) or not self.moves
        return same(state_of(document), self.end) and (
            is_position or same((document or {}).get("previous"), self.start)
        )


def key_after(advances: Sequence[Advance]) -> str:
    """A write key for the tables that share a commit with these checkpoints. It is the same only for the same batch."""
    starts = [(a.key, a.start, a.started_at, a.restarts) for a in sorted(advances, key=lambda advance: advance.key)]
    return "after/" + hashlib.sha256(orjson.dumps(starts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def written_at(document: Json | None) -> tuple[int, ...]:
    return tuple((document or {}).get("written-at", ()))


def same(one: object, other: object) -> bool:
    """As JSON, where 1, 1.0 and true differ."""
    return orjson.dumps(one, option=orjson.OPT_SORT_KEYS) == orjson.dumps(other, option=orjson.OPT_SORT_KEYS)


def keys_in(snapshot: Snapshot) -> list[str]:
    return [key for key in snapshot.summary if key.startswith(_PREFIXES)]


def carries_checkpoint(snapshot: Snapshot) -> bool:
    """Whether it moves a position: a watermark, or a user's checkpoint."""
    return any(key.startswith(_POSITIONS) for key in snapshot.summary)


def state_of(document: Json | None) -> Json | None:
    """What a checkpoint says, without the record of how it got there."""
    if document is None or "cleared" in document or document == _LOST:
        return None
    return {name: value for name, value in document.items() if name not in ("previous", "written-at")}


def stored_document(metadata: TableMetadata, branch: str, key: str, *, lenient: bool = False) -> Json | None:
    """A branch that does not exist yet has main's. Unless `lenient`, it raises ConsumerGap rather than guess."""
    branch = branch if branch in metadata.refs else MAIN
    document = _resolve(metadata, branch, metadata.head(branch), key)
    if document == _LOST and not lenient:
        raise ConsumerGap(
            f"The checkpoint {key} is lost: another engine rolled the target back or branched it, and the snapshots "
            "that held it are expired.",
            REBUILD,
        )
    return document


def document_at(metadata: TableMetadata, branch: str, head: Snapshot | None, key: str) -> Json | None:
    """At a snapshot that the branch has, or had. One that is lost says so: see `is_lost`."""
    return _resolve(metadata, branch if branch in metadata.refs else MAIN, head, key)


def is_lost(document: Json | None) -> bool:
    return document == _LOST


def mirrored_states(metadata: TableMetadata, branch: str) -> dict[str, Json]:
    """The positions that a branch keeps."""
    mirrors = _mirrors(metadata, branch if branch in metadata.refs else MAIN)
    return {key: state for key, d in mirrors.items() if key.startswith(_POSITIONS) and (state := state_of(d))}


def memory_keys(metadata: TableMetadata) -> list[str]:
    """Of any branch."""
    return sorted({name.partition("@")[0] for name in metadata.properties if name.startswith(MEMORY_PREFIX)})


def is_feeds_key(key: str) -> bool:
    """Of a checkpoint that NewFiles or Query keeps. Users' names are stored without a colon."""
    return key.startswith(CHECKPOINT_PREFIX) and ":" in key.partition("@")[0]


def companion_states(metadata: TableMetadata) -> list[Json]:
    """Every state that names a companion table, and that a branch has or a rollback could bring back."""
    holders = (metadata.properties, *(snapshot.summary for snapshot in metadata.snapshots.values()))
    stored = {(name, text) for holder in holders for name, text in holder.items() if name.startswith(_PREFIXES)}
    states: list[Json | None] = []
    for name, text in stored:
        if name.startswith(MEMORY_PREFIX) or is_feeds_key(name):
            document = orjson.loads(text)
            found = [state or {} for state in (state_of(document), document.get("previous"))]
            states += found[:1] if name.startswith(MEMORY_PREFIX) else [state.get("value") for state in found]
    return [state for state in states if state and "table" in state]


def mirror_snapshot(metadata: TableMetadata, branch: str, snapshot: Snapshot) -> list[Update]:
    """Mirror the checkpoints that a new snapshot carries."""
    return _mirroring(metadata, branch, {key: _carried_by(snapshot, key) for key in keys_in(snapshot)})


def mirror_updates(metadata: TableMetadata, branch: str, snapshot: Snapshot | None, found_on: str) -> list[Update]:
    """Make a branch's mirrors say what held at `snapshot`, which is on the branch `found_on`. None removes them."""
    if snapshot is None:
        return change_properties(metadata, {f"{key}@{branch}": None for key in _mirrors(metadata, branch)})
    keys = {key for name in (branch, found_on, MAIN) for key in _mirrors(metadata, name)}
    # A rollback to before a checkpoint's first value removes its mirror, and a branch can bring that value back.
    keys.update(key for older in ancestry(metadata, snapshot) for key in keys_in(older))
    return _mirroring(metadata, branch, {key: _resolve(metadata, found_on, snapshot, key) for key in keys})


def _mirroring(metadata: TableMetadata, branch: str, documents: Mapping[str, Json | None]) -> list[Update]:
    """A branch that lacks one of main's mirrors looks like another engine's. So ours say that they have no such key."""
    on_main, wanted = _mirrors(metadata, MAIN), {}
    for key, document in documents.items():
        wanted[key, branch] = document or (_NEVER_SET if branch != MAIN and key in on_main else None)
        for other in metadata.branches if branch == MAIN and document and key not in on_main else ():
            if other != MAIN and key not in _mirrors(metadata, other):
                wanted[key, other] = _resolve(metadata, other, metadata.head(other), key) or _NEVER_SET
    return change_properties(metadata, {"@".join(name): _dump(d) if d else None for name, d in wanted.items()})


def _resolve(metadata: TableMetadata, branch: str, head: Snapshot | None, key: str) -> Json | None:
    oldest = None
    for oldest in ancestry(metadata, head):
        if key in oldest.summary:
            return _carried_by(oldest, key)
    if oldest is None or is_first(metadata, oldest):
        return None
    mirror = _mirrors(metadata, branch).get(key)
    if mirror is None and key not in _mirrors(metadata, MAIN):
        return None
    if mirror and (mirror == _LOST or tuple(mirror["written-at"]) < oldest.position):
        return mirror
    # The mirror is from a snapshot that was rolled back, or from main after this branch left it.
    # The first snapshot that went on from our ancestry knows what came before it.
    ancestors = {snapshot.id for snapshot in ancestry(metadata, head)}
    undone = (s for s in metadata.snapshots.values() if key in s.summary and _descends(metadata, s, ancestors))
    first = min(undone, key=lambda snapshot: snapshot.position, default=None)
    if first is None:
        return _LOST
    previous = orjson.loads(first.summary[key])["previous"]
    return {**previous, "written-at": [0, 0]} if previous else None


def _descends(metadata: TableMetadata, snapshot: Snapshot, ancestors: set[int]) -> bool:
    return any(older.id in ancestors for older in ancestry(metadata, snapshot))


def _carried_by(snapshot: Snapshot, key: str) -> Json:
    return {**orjson.loads(snapshot.summary[key]), "written-at": list(snapshot.position)}


def _mirrors(metadata: TableMetadata, branch: str) -> Mapping[str, Json]:
    parts = ((name.partition("@"), text) for name, text in metadata.properties.items() if name.startswith(_PREFIXES))
    return {key: orjson.loads(text) for (key, _, owner), text in parts if owner == branch}


def _dump(document: Json) -> str:
    return orjson.dumps(document).decode()
