"""Keeping other engines' statistics files, such as Trino's distinct counts, over snapshots that change no row.

Trino uses the file of the nearest ancestor that has one, and Spark only a snapshot's own. An entry goes when its
snapshot is expired, so a later snapshot with the same rows gets an entry for the same file. Partition statistics
are not carried: they count files and bytes, which a rewrite changes.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.loop import commit
from ..errors import IcebergError
from ..spec.history import ancestry, changes_rows
from ..spec.metadata import TableMetadata
from ..spec.updates import Update, set_statistics

logger = logging.getLogger("iceberg_orchestrate")

_ATTEMPTS = 8  # statistics are not worth the half hour for which a write would keep trying


def carried_statistics(metadata: TableMetadata, snapshot_ids: Iterable[int]) -> list[Update]:
    """For each of the snapshots that has no statistics, those of an ancestor with the same rows."""
    files = {entry["snapshot-id"]: entry for entry in metadata.entries("statistics")}
    updates = []
    for snapshot_id in sorted(set(snapshot_ids) - files.keys()) if files else ():
        for snapshot in ancestry(metadata, metadata.snapshots.get(snapshot_id)):
            if snapshot.id in files:  # its blobs still name the snapshot that they were computed from
                updates.append(set_statistics(files[snapshot.id] | {"snapshot-id": snapshot_id}))
            if snapshot.id in files or changes_rows(snapshot):
                break
    return updates


def carry_statistics(handle: Handle, seen: TableMetadata, snapshot_ids: Sequence[int]) -> None:
    """A commit of its own, so that a catalog that refuses it fails nothing else."""
    attempts = 0

    def operation(attempt: Attempt) -> bool:
        nonlocal attempts
        attempts += 1
        updates = carried_statistics(attempt.metadata, snapshot_ids)
        attempt.apply(updates if attempts <= _ATTEMPTS else ())
        return attempts <= _ATTEMPTS or not updates

    try:
        if not carried_statistics(seen, snapshot_ids) or commit(handle, operation, table_uuid=seen.uuid).result:
            return
        cause = f"The catalog accepted none of {_ATTEMPTS} attempts."
    except IcebergError as error:
        cause = str(error)
    logger.warning(
        "The statistics of %s were not carried over to its newer snapshot, and expiry may remove them. If it does, "
        "compute them again, as with Trino's ANALYZE. %s",
        handle.name,
        cause,
    )
