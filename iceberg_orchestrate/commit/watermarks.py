"""Consumers' watermarks, which are stored in the table that the consumer writes.

A watermark is in the summary of the snapshot that holds its batch's output. A table property for each branch
mirrors the newest one, for when that snapshot is expired. docs/reference.md gives the stored form.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import quote

import orjson

from ..errors import ConsumerGap
from ..spec.history import ancestry, is_first
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.types import Json
from ..spec.updates import Update, change_properties

PREFIX = "orchestrate.watermark."
_LOST: Json = {"lost": True}


@dataclass(frozen=True)
class Watermark:
    """How far a consumer has read its source."""

    consumer: str
    source: str
    source_uuid: str
    branch: str
    snapshot_id: int
    sequence_number: int

    def to_json(self) -> Json:
        document = {key.replace("_", "-"): value for key, value in vars(self).items()}
        return document | {"snapshot-id": str(self.snapshot_id)}

    @staticmethod
    def from_json(document: Json) -> Watermark:
        values = {name: document[name.replace("_", "-")] for name in Watermark.__dataclass_fields__}
        values["snapshot_id"] = int(values["snapshot_id"])
        return Watermark(**values)


@dataclass(frozen=True)
class Advance:
    """One batch, as the commit sees it: the watermark that must still be stored, and the one to store."""

    start: Watermark | None
    end: Watermark
    restarts: bool = False  # a full refresh, which may also follow a watermark that was lost

    @property
    def key(self) -> str:
        return watermark_key(self.end.consumer, self.end.source_uuid)

    def tags(self) -> dict[str, str]:
        return {self.key: _dump(self.end.to_json() | {"previous": self.start and self.start.to_json()})}


def watermark_key(consumer: str, source_uuid: str) -> str:
    return f"{PREFIX}{quote(consumer, safe='')}.{source_uuid}"


def carries_watermark(snapshot: Snapshot) -> bool:
    return any(key.startswith(PREFIX) for key in snapshot.summary)


def stored_watermark(metadata: TableMetadata, branch: str, head: Snapshot | None, key: str) -> Watermark | None:
    """None means that the consumer has written nothing on this branch. Raises ConsumerGap rather than guess."""
    document = _resolve(metadata, branch, head, key)
    if document == _LOST:
        raise ConsumerGap(
            f"The watermark {key} is lost: another engine rolled the target back or branched it, and the snapshots "
            "that held it are expired. Rebuild the target with consumer.poll(full_refresh=True) and an overwrite."
        )
    return Watermark.from_json(document) if document else None


def mirrored_watermarks(metadata: TableMetadata, branch: str) -> Iterator[Watermark]:
    return (Watermark.from_json(document) for document in _mirrors(metadata, branch).values() if document != _LOST)


def mirror_snapshot(metadata: TableMetadata, branch: str, snapshot: Snapshot) -> list[Update]:
    """Mirror the watermarks that a new snapshot carries."""
    keys = (key for key in snapshot.summary if key.startswith(PREFIX))
    return change_properties(metadata, {f"{key}@{branch}": _dump(_carried_by(snapshot, key)) for key in keys})


def mirror_updates(metadata: TableMetadata, branch: str, snapshot: Snapshot | None, found_on: str) -> list[Update]:
    """Make a branch's mirrors say what held at `snapshot`, which is on the branch `found_on`. None removes them."""
    keys = _mirrors(metadata, branch).keys() | _mirrors(metadata, found_on).keys()
    documents = {key: _resolve(metadata, found_on, snapshot, key) for key in keys}
    return change_properties(metadata, {f"{key}@{branch}": _dump(d) if d else None for key, d in documents.items()})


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
    parts = ((name.partition("@"), text) for name, text in metadata.properties.items() if name.startswith(PREFIX))
    return {key: orjson.loads(text) for (key, _, owner), text in parts if owner == branch}


def _dump(document: Json) -> str:
    return orjson.dumps(document).decode()
