"""A re-run on a staging branch takes the place of its earlier tries, and starts from main as it is now.

So rows that an audit rejected are gone from the branch, and a conflict with main is got past. A branch counts as a
run's staging branch while all that it has beyond main is by that run, and no other branch or consumer has taken any.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from ..spec.history import ancestry
from ..spec.leases import leases_of
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from ..spec.run import JOB, ORCHESTRATOR, REPLACES, RUN_ID, STEP, WRITE_KEY, WRITE_MODE, Run
from .attempt import Attempt
from .change import Change
from .replay import Replayer
from .rerun import generations_of
from .snapshots import move_branch, new_snapshot_id, stage_snapshot, write_base
from .staged import AUDIT_BRANCH_PREFIX, Divergence, commits_in, is_write, origin_of, origins
from .undone import kept_out
from .watermarks import PREFIX, mirror_updates

logger = logging.getLogger("iceberg_orchestrate")

AWAITS = "orchestrate.awaits"  # on an empty snapshot: the key of a write that has to be staged again


@dataclass(frozen=True)
class Restaging:
    earlier_tries: Sequence[Snapshot]
    others: Sequence[Snapshot]  # the writes of the run's other steps, oldest first

    def tags(self) -> dict[str, str]:
        """By these, a late retry of a replaced try knows that it is not needed."""
        return {REPLACES: orjson.dumps(sorted({g for s in self.earlier_tries for g in generations_of(s)})).decode()}

    def rebuild(self, attempt: Attempt, branch: str, replayer: Replayer) -> None:
        """Put `branch` at main's head, with the other steps' writes on top."""
        metadata, start = attempt.metadata, attempt.metadata.head()
        attempt.read_refs.add(MAIN)
        attempt.apply(mirror_updates(metadata, branch, start, MAIN))
        move_branch(attempt, branch, start.id if start else None)
        awaited = awaiting_restage(self.others)
        for commit in commits_in(s for s in self.others if AWAITS not in s.summary):
            if replayer.is_disturbed(attempt.state, write_base(attempt.metadata, branch), commit):
                awaited[commit[0].summary[WRITE_KEY]] = commit[0]
            else:
                replayer.replay(attempt, branch, commit)
        for key, snapshot in awaited.items():
            logger.warning(
                "The write %r to %s has to be run again before its branch is published.", key, attempt.base.name
            )
            writer = {
                tag: snapshot.summary[tag] for tag in (RUN_ID, ORCHESTRATOR, JOB, STEP) if tag in snapshot.summary
            }
            stage_snapshot(attempt, branch, Change(), new_snapshot_id(), writer | {WRITE_MODE: "append", AWAITS: key})


def restaging(metadata: TableMetadata, branch: str, run: Run) -> Restaging | None:
    """None unless this run has tried this write on this branch before, and the branch is its staging branch."""
    key, head = run.write_key, metadata.head(branch)
    tries = [] if branch == MAIN else [s for s in ancestry(metadata, head) if s.summary.get(WRITE_KEY) == key]
    if not tries or any(str(run.generation) in generations_of(snapshot) for snapshot in tries):
        return None
    sides = Divergence.of(metadata, head, metadata.head())
    published, undone = origins(metadata, sides.target), kept_out(metadata, branch, MAIN)
    own = [s for s in sides.staged if is_write(s) and origin_of(metadata, s) not in published]
    earlier = [s for s in own if s.summary.get(WRITE_KEY) == key]
    others = [s for s in own if key not in (s.summary.get(WRITE_KEY), s.summary.get(AWAITS))]
    others = [s for s in others if origin_of(metadata, s) not in undone]
    if not sides.is_known or not earlier or not all(_is_step_of(run, snapshot) for snapshot in others):
        return None
    if any(name.startswith(PREFIX) for snapshot in own for name in snapshot.summary):
        return None
    readers = {*leases_of(metadata), *metadata.branches} - {MAIN, branch}
    heads = (metadata.head(name) for name in readers if not name.startswith(AUDIT_BRANCH_PREFIX))
    taken = origins(metadata, (snapshot for other in heads for snapshot in ancestry(metadata, other)))
    return Restaging(earlier, others) if taken.isdisjoint(origins(metadata, (*earlier, *others))) else None


def awaiting_restage(snapshots: Sequence[Snapshot]) -> dict[str, Snapshot]:
    """By key, the writes that a rebuild had to leave out and that have not been run since. Give the oldest first."""
    awaited: dict[str, Snapshot] = {}
    for snapshot in snapshots:
        awaited.pop(snapshot.summary.get(WRITE_KEY, ""), None)
        awaited |= {snapshot.summary[AWAITS]: snapshot} if AWAITS in snapshot.summary else {}
    return awaited


def _is_step_of(run: Run, snapshot: Snapshot) -> bool:
    summary = snapshot.summary
    return (summary.get(RUN_ID), summary.get(JOB), summary.get(ORCHESTRATOR)) == (run.id, run.job, run.orchestrator)
