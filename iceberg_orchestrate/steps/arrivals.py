"""Which files wait for a table, as sensors and watchers ask it."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from urllib.parse import quote

from ..api.table import Table
from ..errors import NoSuchTable
from ..ingest.file_record import RECORD_PREFIX
from ..ingest.new_files import Arrivals, NewFiles, arrivals
from ..spec.history import ancestry
from ..spec.metadata import MAIN


def waiting_files(files: NewFiles, table: Table, branch: str) -> Arrivals | None:
    """A failed load leaves the `key` as it was. One that was rolled back, even between two looks, does not."""
    if (found := arrivals(files, table._handle, branch)) is None:
        return None
    identity = f"{found.key}/{_last_load(files, table, branch)}"
    return replace(found, key=hashlib.sha256(identity.encode()).hexdigest()[:32])


def _last_load(files: NewFiles, table: Table, branch: str) -> int | None:
    """The newest that the branch has had. One that was only staged, as for a failed audit, does not count."""
    try:
        metadata = table._handle.load().metadata
    except NoSuchTable:
        return None
    had = {snapshot.id for snapshot in ancestry(metadata, metadata.head(branch))}
    had |= {entry["snapshot-id"] for entry in metadata.entries("snapshot-log")} if branch == MAIN else set()
    key = RECORD_PREFIX + quote(files.name, safe="")
    loads = (snapshot for snapshot in metadata.snapshots.values() if snapshot.id in had and key in snapshot.summary)
    newest = max(loads, key=lambda snapshot: snapshot.position, default=None)
    return newest.id if newest else None
