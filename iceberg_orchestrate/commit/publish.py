"""Publishing a branch. The target ends up as if the staged writes ran on it now, in one commit, or this raises."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..errors import AlreadyWritten, CommitConflict, HistoryExpired, InvalidArgument, UnsafeOperation
from ..run import GENERATION, ON_RERUN_KEY, RUN_ID, WRITE_KEY, WRITE_MODE, Run
from ..spec.history import ancestry
from ..spec.metadata import MAIN, Snapshot
from ..storage.state import TableState
from .attempt import Attempt
from .checkpoints import mirror_updates
from .replay import Replayer
from .rerun import earlier_write, is_append, own_key
from .restage import AWAITS
from .snapshots import move_branch, write_base
from .staged import AUDIT_BRANCH_PREFIX, Divergence, commits_in, is_write, origin_of, origins
from .undone import end_restoring, kept_out, undone_on

logger = logging.getLogger("iceberg_orchestrate")

Commit = Sequence[Snapshot]  # one write, or all snapshots of one transaction


def fast_forward(attempt: Attempt, branch: str, into: str) -> None:
    metadata = attempt.metadata
    head = metadata.head(branch)
    assert head
    attempt.read_refs.add(branch)
    attempt.apply(mirror_updates(metadata, into, head, branch))
    move_branch(attempt, into, head.id)


@dataclass(frozen=True)
class Publication:
    """`stage` is the operation. With `expected_id`, the branch must still point to that snapshot."""

    branch: str
    into: str
    expected_id: int | str | None = None
    _replayer: Replayer = field(default_factory=Replayer)

    def stage(self, attempt: Attempt) -> list[Snapshot]:
        """Returns the snapshots that the target gains, newest first."""
        state, metadata = attempt.base, attempt.metadata
        sides = self._divergence(state)
        undone = kept_out(metadata, self.branch, self.into) if sides.staged else set()
        # An empty target has no history to meet, so only a write that was undone there can make that matter.
        if not sides.is_known and (sides.target or undone):
            raise HistoryExpired(
                f"The snapshot where {self.branch!r} left {self.into!r} in {state.name} was expired, so it is not "
                "known what is new on the branch. Stage the work again on a new branch."
            )
        commits = commits_in(sides.staged)
        wanted = self._without_undone(state, commits, undone)
        wanted = self._not_on_target(state, sides, wanted) if sides.gained else wanted
        self._require_all_staged(state, wanted)
        groups = self._grouped(state, wanted)
        if sides.gained or len(wanted) < len(commits) or len(groups) < len(sides.staged):
            gained = [copy for group in groups for copy in self._replay(attempt, group)]
        elif gained := list(sides.staged):
            fast_forward(attempt, self.branch, self.into)
        if gained:
            attempt.read_refs.add(self.branch)
            attempt.apply(end_restoring(metadata, self.branch))
            attempt.needs_receipt = True
        return gained[::-1]

    def _divergence(self, state: TableState) -> Divergence:
        metadata, branch = state.metadata, self.branch
        if branch == self.into:
            raise InvalidArgument(f"{branch!r} cannot be published into itself. Name the branch that was staged.")
        head = metadata.existing_head(branch)
        if self.expected_id is not None and (head is None or str(head.id) != str(self.expected_id)):
            raise CommitConflict(
                f"{branch!r} has moved on from snapshot {self.expected_id}, so it has writes that were not checked. "
                "Check it again before publishing."
            )
        if head and branch.startswith(AUDIT_BRANCH_PREFIX):
            raise UnsafeOperation(
                f"{branch!r} holds a write to {state.name} that has not passed its audit. Correct the data and write "
                f"it again; or, to accept it as it is, make a branch at snapshot {head.id} and publish that."
            )
        return Divergence.of(metadata, head, write_base(metadata, self.into))

    def _without_undone(self, state: TableState, commits: Sequence[Commit], undone: set[str]) -> list[Commit]:
        left_out = [commit for commit in commits if not undone.isdisjoint(origins(state.metadata, commit))]
        kept = [commit for commit in commits if commit not in left_out]
        if left_out:
            last = left_out[-1][-1]
            situation = f"{self.branch!r} has {len(left_out)} write(s) that were undone on {self.into!r}"
            remedy = f"To bring them back, make a branch at snapshot {last.id} and publish that."
            if not any(is_write(snapshot) for commit in kept for snapshot in commit):
                raise UnsafeOperation(f"{situation} of {state.name}, and no others. Nothing was published. {remedy}")
            logger.warning("%s of %s, so they are not published. %s", situation, state.name, remedy)
        return kept

    def _not_on_target(self, state: TableState, sides: Divergence, commits: Sequence[Commit]) -> list[Commit]:
        """A write is on the target if a copy of it is, or its files are, or its key would make it skip there."""
        present = origins(state.metadata, sides.target)
        arrived = self._replayer.files_added_by(state, sides.gained)

        def is_there(snapshot: Snapshot, commit: Commit) -> bool:
            if origin_of(state.metadata, snapshot) in present or _key_is_taken(state, sides, snapshot, commit):
                return True
            if doubled := self._replayer.doubled_file(state, sides.target[0], snapshot):
                raise AlreadyWritten(
                    f"{doubled.path} was added to both {self.branch!r} and {self.into!r} of {state.name}, so "
                    f"publishing could double its rows. Nothing was published. Drop {self.branch!r}, and stage the "
                    "work again without that file."
                )
            files = {file.key in arrived for file in self._replayer.change_of(state, [snapshot]).added}
            return self._all_or_none(state, snapshot, files)

        return [c for c in commits if not self._all_or_none(state, c[0], {is_there(snapshot, c) for snapshot in c})]

    def _all_or_none(self, state: TableState, snapshot: Snapshot, present: set[bool]) -> bool:
        if len(present) > 1:
            raise self._conflict(state, f"already has a part of what snapshot {snapshot.id} wrote")
        return True in present

    def _require_all_staged(self, state: TableState, commits: Sequence[Commit]) -> None:
        if key := next((s.summary[AWAITS] for commit in commits for s in commit if AWAITS in s.summary), None):
            raise CommitConflict(
                f"The write {key!r} could not be kept when an earlier step was re-run on the branch {self.branch!r} "
                f"of {state.name}. Nothing was published. Run that step again; or drop the branch, and run all its "
                "steps."
            )

    def _grouped(self, state: TableState, wanted: Sequence[Commit]) -> list[list[Snapshot]]:
        """Each snapshot by itself, but for a write and its later tries, which main gets as one with all between."""
        snapshots = [snapshot for commit in wanted for snapshot in commit]
        if self.into != MAIN:
            return [[snapshot] for snapshot in snapshots]
        groups: list[list[Snapshot]] = []
        ends = _last_tries(wanted, undone_on(state.metadata, MAIN), state)
        until = -1
        for index, snapshot in enumerate(snapshots):
            if index > until:
                groups.append([])
            elif snapshot.parent_id != groups[-1][-1].id:
                raise self._conflict(state, "has, or has undone, a write staged between two tries of one step")
            groups[-1].append(snapshot)
            until = max(until, ends.get(snapshot.id, index))
        return groups

    def _replay(self, attempt: Attempt, group: Sequence[Snapshot]) -> list[Snapshot]:
        state = attempt.state
        is_maintenance = not any(map(is_write, group))
        if is_maintenance and self._replayer.change_of(state, group).is_empty:
            return []
        if not self._replayer.is_disturbed(state, write_base(state.metadata, self.into), group):
            return self._replayer.replay(attempt, self.into, group)
        if is_maintenance:  # it changes no row. A later write that needs its files conflicts by itself
            return []
        raise self._conflict(state, f"has changed in the rows that {_who(group[0])} read or replaced")

    def _conflict(self, state: TableState, problem: str) -> CommitConflict:
        return CommitConflict(
            f"{self.into!r} of {state.name} {problem}. Nothing was published. Stage the work again: re-run its step "
            f"or, if the branch is shared or a consumer writes to it, drop {self.branch!r} first."
        )


def _who(snapshot: Snapshot) -> str:
    run_id = snapshot.summary.get(RUN_ID)
    return f"snapshot {snapshot.id}" + (f" (run {run_id!r})" if run_id else "")


def _key_is_taken(state: TableState, sides: Divergence, snapshot: Snapshot, commit: Commit) -> bool:
    if (key := own_key(snapshot, commit)) is None:
        return False
    summary = snapshot.summary
    run = Run(summary.get(RUN_ID) or key, key=key, generation=summary.get(GENERATION, "0"))
    before = [s for s in ancestry(state.metadata, snapshot) if s.summary.get(WRITE_KEY) == key and s not in commit]
    on_target = origins(state.metadata, (s for s in sides.target if s.summary.get(WRITE_KEY) == key))
    if on_target and on_target <= origins(state.metadata, before):
        return False  # it was written on top of those very tries, as an attempt that takes their place is
    # Format 1 did not record the choice. A key that its own branch had already was appended again on purpose.
    on_rerun = summary.get(ON_RERUN_KEY, "append" if before else "skip")
    mode = summary.get(WRITE_MODE, "append")
    return bool(earlier_write(state, sides.target[0], run, mode, is_append(snapshot), on_rerun))


def _last_tries(commits: Sequence[Commit], once_on_main: set[str], state: TableState) -> dict[int, int]:
    """For each snapshot whose write was run again later, the index of the last snapshot of the last try."""
    keyed = [(s, own_key(s, commit)) for commit in commits for s in commit]
    last = {key: (index, s.summary.get(GENERATION)) for index, (s, key) in enumerate(keyed)}
    return {
        s.id: last[key][0]
        for s, key in keyed
        if key is not None
        and not is_append(s)
        and last[key][1] != s.summary.get(GENERATION)
        and origin_of(state.metadata, s) not in once_on_main
    }
