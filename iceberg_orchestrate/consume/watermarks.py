"""A watermark is the checkpoint of a consumer: how far it has read its source."""

from __future__ import annotations

from dataclasses import dataclass
from urllib.parse import quote

from ..commit.checkpoints import WATERMARK_PREFIX, mirrored_states
from ..spec.metadata import TableMetadata
from ..spec.types import Json


@dataclass(frozen=True)
class Watermark:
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


def watermark_key(consumer: str, source_uuid: str) -> str:
    return f"{WATERMARK_PREFIX}{quote(consumer, safe='')}.{source_uuid}"


def mirrored_watermarks(metadata: TableMetadata, branch: str) -> list[Watermark]:
    states = mirrored_states(metadata, branch)
    return [Watermark.from_json(state) for key, state in states.items() if key.startswith(WATERMARK_PREFIX)]
