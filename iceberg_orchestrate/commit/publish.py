"""Publishing a branch: all of its new snapshots reach the target in one commit, or none does."""

from __future__ import annotations

from collections.abc import Sequence

import orjson

from ..errors import CommitConflict, HistoryExpired, InvalidArgument, UnsupportedFeature
from ..scan.changed_files import changed_entries
from ..scan.planning import plan_files, plan_partitions
from ..spec.history import FIRST_SNAPSHOT, PREVIOUS_WRITE, ancestry, is_first
from ..spec.manifests import ADDED, EQUALITY_DELETES, Entry
from ..spec.metadata import Snapshot
from ..spec.run import GENERATION, WRITE_KEY, WRITE_MODE
from .change import Change
from .loop import Attempt
from .snapshots import move_branch, new_snapshot_id, stage_snapshot, write_base
from .watermarks import PREFIX, Watermark, mirror_snapshot, mirror_updates, stored_watermark

SOURCE_SNAPSHOT = "source-snapshot-id"


def fast_forward(attempt: Attempt, branch: str, into: str) -> None:
    metadata = attempt.metadata
    head = metadata.head(branch)
    assert head
    attempt.read_refs.add(branch)
    attempt.apply(mirror_updates(metadata, into, head, branch))
    move_branch(attempt, into, head.id)


def publish(attempt: Attempt, branch: str, into: str, expected_id: int | str | None) -> list[Snapshot]:
    """Returns the snapshots that the target gained, newest first."""
    metadata, name = attempt.metadata, attempt.base.name
    if branch == into:
        raise InvalidArgument(f"{branch!r} cannot be published into itself. Name the branch that was staged.")
    source = list(ancestry(metadata, metadata.existing_head(branch)))
    if expected_id is not None and (not source or str(source[0].id) != str(expected_id)):
        raise CommitConflict(f"{branch!r} has moved on from snapshot {expected_id}. Check it again before publishing.")
    target = list(ancestry(metadata, write_base(metadata, into)))
    shared = {snapshot.id for snapshot in target}
    staged = [snapshot for snapshot in source if snapshot.id not in shared]
    if not staged:
        return []
    if not target or any(snapshot.id == target[0].id for snapshot in source):
        fast_forward(attempt, branch, into)
        return staged
    fork = staged[-1].parent_id
    unrelated = is_first(metadata, staged[-1]) and is_first(metadata, target[-1])
    if not unrelated and (fork is None or (fork not in shared and fork != target[-1].parent_id)):
        raise HistoryExpired(
            f"The snapshot where {branch!r} left {into!r} in {name} was expired, so it is not known what is new on "
            "the branch. Stage the work again on a new branch."
        )
    attempt.read_refs.add(branch)
    return [_replay(attempt, into, s) for s in reversed(staged) if not _is_published(s, target)][::-1]


def _is_published(staged: Snapshot, target: Sequence[Snapshot]) -> bool:
    summary = staged.summary
    key = None if any(name.startswith(PREFIX) for name in summary) else summary.get(WRITE_KEY)
    return any(
        other.get(SOURCE_SNAPSHOT) == str(staged.id)
        or (
            key is not None
            and other.get(WRITE_KEY) == key
            and (other.get(GENERATION) == summary.get(GENERATION) or summary.get(WRITE_MODE) == "append")
        )
        for other in (snapshot.summary for snapshot in target)
    )


def _replay(attempt: Attempt, into: str, staged: Snapshot) -> Snapshot:
    """Make the same change on the target's head, if the target has not touched what the change depends on."""
    state = attempt.state
    head, (entries,) = write_base(state.metadata, into), changed_entries(state, [staged])
    if any(e.status == ADDED and e.file.content == EQUALITY_DELETES for e in entries):
        raise UnsupportedFeature(f"Snapshot {staged.id} adds equality deletes, which can only be fast-forwarded.")
    if staged.operation != "append" or staged.summary.get(WRITE_MODE, "append") != "append":
        _require_undisturbed(attempt, head, staged, entries, into)
    for key in (key for key in staged.summary if key.startswith(PREFIX)):
        previous = orjson.loads(staged.summary[key])["previous"]
        if stored_watermark(state.metadata, into, head, key) != (previous and Watermark.from_json(previous)):
            raise CommitConflict(f"The consumer has also advanced on {into!r}. Stage its batch again from there.")
    change = Change(
        # Row ids are given out again, by the commit that the rows reach the target in.
        added=tuple(e.file._replace(first_row_id=None) for e in entries if e.status == ADDED),
        removed=tuple(e.file for e in entries if e.status != ADDED),
        keeps_rows=staged.operation == "replace",
    )
    recomputed: tuple[str, ...] = ("operation", "added-", "deleted-", "removed-", "total-", "changed-", "manifests-")
    recomputed += (PREVIOUS_WRITE, FIRST_SNAPSHOT)
    tags = {key: value for key, value in staged.summary.items() if not key.startswith(recomputed)}
    snapshot = stage_snapshot(attempt, into, change, new_snapshot_id(), tags | {SOURCE_SNAPSHOT: str(staged.id)})
    attempt.apply(mirror_snapshot(attempt.metadata, into, snapshot))
    return snapshot


def _require_undisturbed(
    attempt: Attempt, head: Snapshot | None, staged: Snapshot, entries: list[Entry], into: str
) -> None:
    state = attempt.state
    parent = state.metadata.snapshots.get(staged.parent_id or -1)
    if parent is None and not is_first(state.metadata, staged):
        raise HistoryExpired(f"The snapshot that {staged.id} was staged on was expired. Stage the work again.")
    keys = {entry.file.partition_key for entry in entries}
    # An upsert's keys may be in any partition, and so may the same rows under another spec.
    everywhere = staged.summary.get(WRITE_MODE) in ("upsert", "transaction") or len(state.metadata.specs) > 1
    then, now = (plan_files(state, s) if everywhere else plan_partitions(state, s, keys) for s in (parent, head))
    if {(t.path, t.fingerprint[2]) for t in then} != {(t.path, t.fingerprint[2]) for t in now}:
        raise CommitConflict(
            f"{into!r} of {state.name} has changed in the partitions that snapshot {staged.id} ({staged.operation}) "
            f"depends on. Nothing was published. Stage the work again on a new branch from {into!r}."
        )
