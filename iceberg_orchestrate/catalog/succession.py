"""Making a table's next metadata file, for catalogs that offer only a compare-and-swap."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence

from ..spec.metadata import TableMetadata
from ..spec.updates import Requirement, Update, apply_updates, check_requirements
from ..storage.files import Storage
from ..storage.metadata_files import encode_metadata, metadata_folder, remember_metadata
from ..storage.state import TableState

VERSION_HINT = "version-hint.text"
_VERSIONED = re.compile(r"v(\d+)(\.gz)?\.metadata\.json(\.gz)?")


def version_of(name: str) -> int | None:
    """The N of vN.metadata.json, which is how a Hadoop table names its metadata files."""
    match = _VERSIONED.fullmatch(name)
    return int(match[1]) if match else None


def next_metadata(base: TableState, requirements: Sequence[Requirement], updates: Sequence[Update]) -> TableMetadata:
    """The metadata after a commit, with `base` entered in its log of earlier files."""
    check_requirements(base.metadata, requirements)
    metadata = apply_updates(base.metadata, updates)
    entry = {"timestamp-ms": base.metadata.document["last-updated-ms"], "metadata-file": base.metadata_location}
    keep = max(1, metadata.number("write.metadata.previous-versions-max", 100))
    metadata.document["metadata-log"] = [*metadata.entries("metadata-log"), entry][-keep:]  # nobody has seen it yet
    return metadata


def write_numbered(storage: Storage, metadata: TableMetadata, previous_location: str | None) -> str:
    """Write NNNNN-<uuid>.metadata.json, which no racer can also be writing."""
    previous = re.match(r"v?(\d+)[-.]", (previous_location or "").rpartition("/")[2])
    data, ending = encode_metadata(metadata)
    location = f"{metadata_folder(metadata)}/{int(previous[1]) + 1 if previous else 0:05d}-{uuid.uuid4()}{ending}"
    storage.write(location, data)
    remember_metadata(location, metadata, len(data))
    return location


def unlogged(base: TableState, metadata: TableMetadata) -> list[str]:
    """The metadata files that a commit pushed out of the log, if the table asks for those to be deleted."""
    if not metadata.flag("write.metadata.delete-after-commit.enabled", False):
        return []
    logged = {entry["metadata-file"] for entry in metadata.entries("metadata-log")}
    earlier = (entry["metadata-file"] for entry in base.metadata.entries("metadata-log"))
    return [location for location in earlier if location not in logged]
