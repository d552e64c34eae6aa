"""Rewriting a branch's manifests into few, each holding neighbouring partitions and only live files."""

from __future__ import annotations

from dataclasses import replace

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.change import Change
from ..commit.loop import commit
from ..commit.manifest_layout import lay_out, untidy
from ..commit.snapshots import new_snapshot_id, stage_snapshot
from ..run import Run
from ..storage.manifest_reader import read_manifest_list
from .results import Figures, MaintenanceResult, Progress
from .statistics import carry_statistics


def rewrite_manifests(
    handle: Handle, branch: str, dry_run: bool, run: Run | None, progress: Progress
) -> MaintenanceResult:
    snapshot_id, change = new_snapshot_id(), None

    def operation(attempt: Attempt) -> MaintenanceResult:
        nonlocal change
        state = attempt.base
        manifests = read_manifest_list(state, state.metadata.existing_head(branch))
        # Manifests that arrive during the rewrite are left, or each would make it start again.
        change = change or Change(keeps_rows=True, recluster=frozenset(m.path for m in manifests))
        chosen = [m for m in manifests if m.path in change.recluster]
        before, due = Figures.of(state, branch), untidy(state.metadata, chosen)
        replaced, still_live = len(due), sum(m.may_have_live_files for m in due)
        result = MaintenanceResult(state.name, "rewrite_manifests", dry_run, before, before, rewritten_files=replaced)
        if not replaced:
            return result
        progress("rewriting manifests", 0, replaced)
        if dry_run:
            drafts, kept = lay_out(state, manifests, change, snapshot_id)
            after = replace(before, manifests=len(drafts) + len(kept))
        else:
            stage_snapshot(attempt, branch, change, snapshot_id, run.tags() if run else {})
            after, result = Figures.of(attempt.state, branch), replace(result, snapshot_ids=(snapshot_id,))
        progress("rewriting manifests", replaced, replaced)
        return replace(result, after=after, added_files=after.manifests - before.manifests + still_live)

    committed = commit(handle, operation)
    carry_statistics(handle, committed.state.metadata, committed.result.snapshot_ids)
    return committed.result
