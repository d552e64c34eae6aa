"""Which snapshots an erasure expires, and what that means for the tags, consumers and Flink jobs that need them."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..spec.history import ancestry, changes_rows, ids_leading_to, last_write_id, snapshots_after
from ..spec.leases import Position, leases_of, parse_lease_name
from ..spec.metadata import Snapshot, TableMetadata, now_ms
from ..spec.updates import apply_updates, remove_snapshots
from .flink import holds_of
from .words import counted

_REMEMBERED_IDS = 50  # beside the consumers' own. Every later commit writes them again


@dataclass(frozen=True)
class ErasurePlan:
    branches: tuple[str, ...]  # that get a new snapshot
    dropped_refs: tuple[str, ...]
    # The leases that go on: each with its consumer's branch, and the snapshot that it has read up to.
    followers: Mapping[str, tuple[str, int]]
    held_by: tuple[str, ...]

    def ids_before(self, metadata: TableMetadata, branch: str) -> str:
        """The snapshots at which a reader of the branch has nothing left to read."""
        head, ids = metadata.head(branch), []
        for snapshot in ancestry(metadata, head):
            ids.append(str(snapshot.id))
            if changes_rows(snapshot):
                break
            ids += ids_leading_to(snapshot)
        # A watcher goes by the last write, however much maintenance has come since.
        own = [last_write_id(metadata, head)]
        own += [read for _, read in self.followers.values() if _is_up_to_date(metadata, read, head)]
        return " ".join(dict.fromkeys([*map(str, filter(None, own)), *list(dict.fromkeys(ids))[:_REMEMBERED_IDS]]))


def plan_erasure(metadata: TableMetadata, doomed: Collection[int], positions: Mapping[str, Position]) -> ErasurePlan:
    """`positions` has, for each lease, the snapshot that its consumer has read up to."""
    refs, leases = metadata.refs, leases_of(metadata)
    branches = [name for name in metadata.branches if name in refs and refs[name].snapshot_id in doomed]
    tags = sorted(n for n, ref in refs.items() if ref.type == "tag" and n not in leases and ref.snapshot_id in doomed)
    held_by, dropped, followers = [f"the tag {name!r}" for name in tags], list(tags), {}
    remaining = apply_updates(metadata, [remove_snapshots(doomed)])
    for lease, position in sorted(positions.items()):
        read, (branch, unread) = position.snapshot_id, _unread(metadata, position)
        consumer, target, _ = parse_lease_name(lease)
        if not position.is_committed and read in doomed:
            held_by.append(f"the consumer {consumer!r} into {target}, which has yet to commit its first batch")
            dropped.append(lease)
            continue
        if unread is None:  # it has a gap already, and needs a full refresh whatever is erased
            dropped += [lease] * (leases[lease].snapshot_id in doomed)
            continue
        goes_on = branch not in branches and _can_read_on(remaining, read, branch)
        if goes_on or not (writes := sum(map(changes_rows, unread))):
            followers[lease] = branch, read
            branches += [branch] * (not goes_on and branch not in branches)  # a new snapshot bridges the gap
        else:
            held_by.append(
                f"the consumer {consumer!r} into {target}, which has {counted(writes, 'write')} left to read"
            )
            dropped.append(lease)
    for hold in holds_of(metadata, now_ms()):
        needed = itertools.islice(ancestry(metadata, metadata.head(hold.branch)), hold.depth)
        if any(snapshot.id in doomed for snapshot in needed):
            held_by.append(f"the Flink job {hold.job}, which needs the history of {hold.branch!r} to commit or resume")
    return ErasurePlan(tuple(branches), tuple(dropped), followers, tuple(held_by))


def _unread(metadata: TableMetadata, position: Position) -> tuple[str, list[Snapshot] | None]:
    """Where the branch is not known, the first that leads back to the position is taken, and main is the first."""
    for branch in (name for name in metadata.branches if position.branch in (None, name)):
        way = snapshots_after(metadata, position.snapshot_id, metadata.head(branch), past_erasures=True)
        if way is not None:
            return branch, way
    return "", None


def _is_up_to_date(metadata: TableMetadata, read: int, head: Snapshot | None) -> bool:
    way = snapshots_after(metadata, read, head, past_erasures=True)
    return way is not None and not any(map(changes_rows, way))


def _can_read_on(remaining: TableMetadata, read: int, branch: str) -> bool:
    """The changelog of a write that removes rows needs that write's parent too."""
    way = snapshots_after(remaining, read, remaining.head(branch), past_erasures=True)
    removing = (s for s in way or () if changes_rows(s) and s.operation != "append")
    return way is not None and all(snapshot.parent_id in remaining.snapshots for snapshot in removing)
