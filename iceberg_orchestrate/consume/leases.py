"""Keeping leases in step with their targets. A target's watermarks name the sources that hold its leases.

The target has already changed by then, so a failure here is a warning: it leaves a lease that keeps more than it must.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable
from functools import partial

from ..catalog.abilities import takes_leases
from ..catalog.base import Backend, Handle, parse_identifier
from ..commit.attempt import Attempt
from ..commit.checkpoints import state_of, stored_document
from ..commit.loop import commit
from ..errors import IcebergError, InvalidArgument, NoSuchNamespace, NoSuchTable, Remedy, Setting
from ..spec.leases import Position, lease_at, lease_name, leases_of, parse_lease_name
from ..spec.updates import remove_ref, set_ref
from ..storage.state import TableState
from .watermarks import Watermark, mirrored_watermarks, watermark_key

logger = logging.getLogger("iceberg_orchestrate")


def follow_rename(backend: Backend, target: TableState, new_name: str) -> None:
    def rename(attempt: Attempt) -> None:
        for lease, ref in leases_of(attempt.base.metadata).items():
            consumer, table, branch = parse_lease_name(lease)
            if table == target.name:
                attempt.apply([remove_ref(lease), set_ref(lease_name(consumer, new_name, branch), ref)])

    _on_sources(backend, _watermarks(target), rename)


def end_leases(backend: Backend, target: TableState, branch: str | None = None) -> None:
    """Those into a branch that was dropped or, with none given, into a table that was. `target` is as it was before."""

    def end(attempt: Attempt) -> None:
        owners = {lease: parse_lease_name(lease) for lease in leases_of(attempt.base.metadata)}
        attempt.apply(
            remove_ref(name) for name, (_, t, b) in owners.items() if t == target.name and branch in (None, b)
        )

    _on_sources(backend, _watermarks(target), end)


def follow_publish(backend: Backend, before: TableState, after: TableState, into: str) -> None:
    """The watermarks that a branch gained need leases in its own name, since the staging branch's end with that."""
    earlier = mirrored_watermarks(before.metadata, into)
    gained = [mark for mark in mirrored_watermarks(after.metadata, into) if mark not in earlier]

    def hold(attempt: Attempt) -> None:
        metadata = attempt.base.metadata
        for mark in gained:
            lease, ref = lease_name(mark.consumer, after.name, into), lease_at(mark.snapshot_id)
            is_here = mark.source_uuid == metadata.uuid and mark.snapshot_id in metadata.snapshots
            if is_here and metadata.refs.get(lease) != ref and takes_leases(attempt.base):
                attempt.apply([set_ref(lease, ref)])

    _on_sources(backend, gained, hold)


def committed_positions(backend: Backend, source: TableState) -> dict[str, Position]:
    """For each lease, the snapshot that its consumer has read up to. A crash can leave the lease itself behind that.

    The lease has to do if its target is in another catalog, or is yet to be made.
    """
    positions = {}
    for lease, ref in leases_of(source.metadata).items():
        consumer, table, branch = parse_lease_name(lease)
        positions[lease] = Position(ref.snapshot_id)
        with contextlib.suppress(NoSuchTable, NoSuchNamespace, InvalidArgument):
            target = backend.load_table(parse_identifier(table)).metadata
            key = watermark_key(consumer, source.metadata.uuid)
            if stored := state_of(stored_document(target, branch, key, lenient=True)):
                mark = Watermark.from_json(stored)
                positions[lease] = Position(mark.snapshot_id, mark.branch)
            else:
                positions[lease] = Position(ref.snapshot_id, is_committed=False)
    return positions


def _watermarks(target: TableState) -> list[Watermark]:
    return [mark for branch in target.metadata.branches for mark in mirrored_watermarks(target.metadata, branch)]


def _on_sources(backend: Backend, marks: Iterable[Watermark], change: Callable[[Attempt], None]) -> None:
    def if_same_table(uuid: str, attempt: Attempt) -> None:
        if attempt.metadata.uuid == uuid:
            change(attempt)

    for source, uuid in dict.fromkeys((mark.source, mark.source_uuid) for mark in marks):
        try:
            with contextlib.suppress(NoSuchTable, NoSuchNamespace):  # it is gone, or in another catalog
                commit(Handle(backend, parse_identifier(source)), partial(if_same_table, uuid))
        except IcebergError as error:
            remedy = Remedy("If it stays, drop it with {}.", Setting("table.release_lease()"))
            logger.warning(
                "A lease on %s (a consumer's tag, which holds back snapshot expiry) could not be moved or ended: %s %s",
                source,
                error,
                remedy,
            )
