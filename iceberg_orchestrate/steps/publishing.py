"""Publishing staged tables as a step: all in one commit, and safe to repeat."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..api.table import Table
from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.loop import Target, commit_together
from ..commit.publish import Publication
from ..commit.refs import drop_ref
from ..commit.rerun import generations_of, own_key
from ..commit.staged import origin_of
from ..consume import leases
from ..ingest.load_logs import follow_main
from ..run import GENERATION, WRITE_KEY
from ..spec.history import ancestry
from ..spec.metadata import Snapshot, TableMetadata
from ..storage.state import TableState
from ..write.results import WriteResult, result_of
from .result import StepResult


def publish_once(
    staged: Sequence[tuple[Table, int | str | None]], branch: str, into: str, drop: bool
) -> list[StepResult]:
    """Each table may come with its checked snapshot. If that is published, a branch that is gone is no error."""
    backend = staged[0][0]._writable.backend
    if len(staged) > 1:
        backend.require_transactions()
    publications = [Publication(branch, into, snapshot_id) for _, snapshot_id in staged]
    targets = [Target(table._writable) for table, _ in staged]
    done = commit_together(targets, lambda attempts: list(map(partial(_publish, drop), publications, attempts)))
    results = []
    for after, (before, result) in zip(done.states, done.result, strict=True):
        leases.follow_publish(backend, before, after, into)
        follow_main(Handle(backend, after.identifier), after)
        if drop:
            leases.end_leases(backend, after, branch)
        results.append(StepResult(after.name, into, after, result))
    return results


def _publish(drop: bool, publication: Publication, attempt: Attempt) -> tuple[TableState, WriteResult]:
    metadata, expected = attempt.metadata, publication.expected_id
    is_gone = expected is not None and publication.branch not in metadata.refs
    if is_gone and (published := _as_published(metadata, str(expected), publication.into)):
        return attempt.base, result_of([published], published, skipped=True)
    gained = publication.stage(attempt)
    if drop:  # in the same commit, so that no write to the branch can come in between
        drop_ref(attempt, publication.branch, "branch")
    return attempt.base, result_of(gained, attempt.metadata.head(publication.into), skipped=not gained)


def _as_published(metadata: TableMetadata, snapshot_id: str, into: str) -> Snapshot | None:
    """The target's snapshot for a staged one: itself, its copy, or the write whose key made it needless."""
    staged = metadata.snapshots.get(int(snapshot_id)) if snapshot_id.isdecimal() else None
    origin = origin_of(metadata, staged) if staged else snapshot_id
    history = list(ancestry(metadata, metadata.head(into)))
    if copy := next((s for s in history if origin in (str(s.id), origin_of(metadata, s))), None):
        return copy
    if staged is None or (key := own_key(staged, [staged])) is None:
        return None
    tries = (s for s in history if s.summary.get(WRITE_KEY) == key)
    return next((s for s in tries if staged.summary.get(GENERATION) in generations_of(s)), None)
