"""A re-run on a staging branch takes the place of its earlier tries, and the branch starts from main as it is now.

So rows that an audit rejected are gone from the branch, and a conflict with main is got past. A branch counts as a
run's staging branch while all that it has beyond main is by that run, and no other branch or consumer has taken any.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from ..errors import HistoryExpired
from ..run import JOB, ORCHESTRATOR, REPLACES, RUN_ID, STEP, WRITE_KEY, WRITE_MODE, Run
from ..spec.history import ancestry
from ..spec.leases import leases_of
from ..spec.metadata import MAIN, Snapshot, TableMetadata
from .attempt import Attempt
from .change import Change
from .checkpoints import carries_checkpoint, keys_in, mirror_updates
from .replay import Replayer, moved_checkpoint
from .rerun import generations_of
from .snapshots import move_branch, new_snapshot_id, stage_snapshot, write_base
from .staged import AUDIT_BRANCH_PREFIX, Divergence, commits_in, is_write, origin_of, origins
from .undone import keeps_own_start, kept_out

logger = logging.getLogger("iceberg_orchestrate")

AWAITS = "orchestrate.awaits"  # on an empty snapshot that holds the place of a write which has to be staged again


@dataclass(frozen=True)
class Restaging:
    """The run's other steps keep their order: a step that clears a day must stay before the one that loads it."""

    start: Snapshot | None
    found_on: str  # the branch that `start` is on
    before: Sequence[Snapshot]  # oldest first, like the next two
    earlier_tries: Sequence[Snapshot]
    after: Sequence[Snapshot]

    def tags(self) -> dict[str, str]:
        """By these, a late retry of a replaced try knows that it is not needed."""
        replaced = {generation for snapshot in self.earlier_tries for generation in generations_of(snapshot)}
        return {REPLACES: orjson.dumps(sorted(replaced - {""})).decode()}

    def begin(self, attempt: Attempt, onto: str, replayer: Replayer) -> None:
        """Make `onto` ready for the write."""
        attempt.read_refs.add(self.found_on)
        attempt.apply(mirror_updates(attempt.metadata, onto, self.start, self.found_on))
        move_branch(attempt, onto, self.start.id if self.start else None)
        _carry_over(attempt, onto, replayer, self.before)

    def finish(self, attempt: Attempt, onto: str, replayer: Replayer) -> None:
        _carry_over(attempt, onto, replayer, self.after)


def _carry_over(attempt: Attempt, onto: str, replayer: Replayer, snapshots: Sequence[Snapshot]) -> None:
    for commit in commits_in(snapshots):
        summary, head = commit[0].summary, write_base(attempt.metadata, onto)
        with contextlib.suppress(HistoryExpired):  # what it was staged on is gone, so it may not fit
            still_fits = AWAITS not in summary and not _has_other_memory(attempt, onto, commit)
            if still_fits and not replayer.is_disturbed(attempt.state, head, commit):
                replayer.replay(attempt, onto, commit)
                continue
        key = _key_of(commit[0])
        logger.warning("The write %r to %s has to be run again before its branch is published.", key, attempt.base.name)
        writer = {tag: value for tag, value in summary.items() if tag in (RUN_ID, ORCHESTRATOR, JOB, STEP)}
        stage_snapshot(attempt, onto, Change(), new_snapshot_id(), writer | {WRITE_MODE: "append", AWAITS: key})


def _has_other_memory(attempt: Attempt, onto: str, commit: Sequence[Snapshot]) -> bool:
    first = next((snapshot for snapshot in commit if keys_in(snapshot)), None)
    return first is not None and not carries_checkpoint(first) and moved_checkpoint(attempt, onto, first) is not None


def restaging(metadata: TableMetadata, branch: str, run: Run, *, replaces: bool, consumes: bool) -> Restaging | None:
    """None unless this write has a place on this branch already, and that is its run's staging branch.

    Without `replaces`, only an empty place is taken. With `consumes`, the earlier tries may have moved watermarks.
    """
    key, head = run.write_key, metadata.head(branch)
    tries = [snapshot for snapshot in ancestry(metadata, head) if _key_of(snapshot) == key]
    if not tries or any(str(run.generation) in generations_of(snapshot) for snapshot in tries):
        return None
    sides = Divergence.of(metadata, head, metadata.head())
    published, undone = origins(metadata, sides.target), kept_out(metadata, branch, MAIN)
    own = [s for s in sides.staged if is_write(s) and origin_of(metadata, s) not in published]
    earlier = [s for s in own if _key_of(s) == key and (replaces or AWAITS in s.summary)]
    others = [s for s in own if s not in earlier and origin_of(metadata, s) not in undone]
    if not sides.is_known or not earlier or not all(_is_step_of(run, snapshot) for snapshot in others):
        return None
    if any(map(carries_checkpoint, others if consumes else own)):
        return None
    if _is_taken(metadata, branch, [*earlier, *others]):
        return None
    place = sides.staged.index(earlier[0])
    if keeps_own_start(metadata, branch):
        start, later = metadata.snapshots.get(earlier[0].parent_id or -1), sides.staged[place:]
        after = [snapshot for snapshot in later if is_write(snapshot) and snapshot not in earlier]
        is_clear = start is not None and all(snapshot in others for snapshot in after)
        return Restaging(start, branch, (), earlier, after) if is_clear else None
    before = [snapshot for snapshot in others if sides.staged.index(snapshot) < place]
    return Restaging(metadata.head(), MAIN, before, earlier, others[len(before) :])


def is_stuck_on(metadata: TableMetadata, branch: str, run: Run) -> bool:
    """Whether the run's own staging branch still has an unpublished earlier try that moved a checkpoint."""
    sides = Divergence.of(metadata, metadata.head(branch), metadata.head())
    published = origins(metadata, sides.target)
    own = [s for s in sides.staged if is_write(s) and origin_of(metadata, s) not in published]
    tries = [s for s in own if _key_of(s) == run.write_key and carries_checkpoint(s)]
    is_earlier = any(str(run.generation) not in generations_of(snapshot) for snapshot in tries)
    return is_earlier and all(_is_step_of(run, snapshot) for snapshot in own)


def _key_of(snapshot: Snapshot) -> str:
    return snapshot.summary.get(WRITE_KEY) or snapshot.summary.get(AWAITS, "")


def _is_taken(metadata: TableMetadata, branch: str, snapshots: Sequence[Snapshot]) -> bool:
    readers = {*leases_of(metadata), *metadata.branches} - {MAIN, branch}
    heads = (metadata.head(name) for name in readers if not name.startswith(AUDIT_BRANCH_PREFIX))
    taken = origins(metadata, (snapshot for other in heads for snapshot in ancestry(metadata, other)))
    return not taken.isdisjoint(origins(metadata, snapshots))


def _is_step_of(run: Run, snapshot: Snapshot) -> bool:
    summary = snapshot.summary
    return (summary.get(RUN_ID), summary.get(JOB), summary.get(ORCHESTRATOR)) == (run.id, run.job, run.orchestrator)
