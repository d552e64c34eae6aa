"""Expiry: Java's retention rules, plus our leases and what Flink needs. It commits, and only then deletes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from ..catalog.base import Handle
from ..commit.attempt import Attempt
from ..commit.checkpoints import mirror_updates
from ..commit.expired_keys import remember_keys
from ..commit.loop import commit
from ..commit.rerun import is_append, own_key
from ..commit.undone import forget_branch
from ..errors import CatalogError, CorruptFile, InvalidArgument, StorageError, UnsafeOperation
from ..spec.history import ancestry
from ..spec.leases import leases_of, parse_lease_name
from ..spec.metadata import MAIN, Snapshot, TableMetadata, now_ms, to_ms
from ..spec.updates import Update, apply_updates, remove_ref, remove_snapshots
from ..storage.state import TableState
from .flink import holds_of, spent_manifests
from .reachability import only_reached_by
from .results import Figures, MaintenanceResult, Progress
from .statistics import carried_statistics, carry_statistics
from .words import counted

MAX_AGE_PROPERTY = "history.expire.max-snapshot-age-ms"
MIN_SNAPSHOTS_PROPERTY = "history.expire.min-snapshots-to-keep"

_NAMED_TAGS = 5


def cutoff_ms(older_than: timedelta | datetime, now: int) -> int:
    if not isinstance(older_than, timedelta):
        return to_ms(older_than, "older_than")
    if older_than < timedelta():
        raise InvalidArgument(f"older_than={older_than!r} is negative. Give an age, such as timedelta(days=5).")
    return now - older_than // timedelta(milliseconds=1)


def require_gc(state: TableState, action: str) -> None:
    if not state.metadata.flag("gc.enabled", True):
        raise UnsafeOperation(
            f"{state.name} has gc.enabled=false, which says that other tables may share its files, so {action} is "
            "refused. Set the property to true if they do not."
        )


@dataclass(frozen=True)
class Expiry:
    snapshots: tuple[Snapshot, ...]
    refs: tuple[str, ...]
    held_back: tuple[str, ...] = ()  # for each Flink job, lease and tag that keeps more than retention does, a sentence

    def heirs(self, metadata: TableMetadata) -> list[int]:
        """The snapshots that stay, and lose their parent."""
        expired = {snapshot.id for snapshot in self.snapshots}
        return [s.id for s in metadata.snapshots.values() if s.parent_id in expired and s.id not in expired]

    def updates(self, metadata: TableMetadata) -> list[Update]:
        updates = [remove_ref(name) for name in self.refs]
        for name, ref in metadata.refs.items():
            # The mirrors are about to become the only record, so mend any that another engine's rollback left wrong.
            if ref.type == "branch" and (self.snapshots or self.refs):
                updates += mirror_updates(metadata, name, None if name in self.refs else metadata.head(name), name)
        updates += [update for name in self.refs for update in forget_branch(metadata, name)]
        if not self.snapshots:
            return updates
        # A snapshot that a tag keeps is cut off from main too, once a newer one is gone.
        expired = {snapshot.id for snapshot in self.snapshots}
        lost = list(itertools.dropwhile(lambda s: s.id not in expired, ancestry(metadata, metadata.head())))
        keys = (key for s in reversed(lost) if is_append(s) and (key := own_key(s, [s])))
        return [*updates, *remember_keys(metadata, keys), remove_snapshots(expired)]


def choose_expired(metadata: TableMetadata, older_than: timedelta | datetime | None, retain_last: int | None) -> Expiry:
    """A ref's own settings win over the arguments, and those over the table's properties."""
    now = now_ms()
    if retain_last is not None and retain_last < 1:
        raise InvalidArgument(f"retain_last={retain_last} would expire the current snapshot. Give 1 or more.")
    cutoff = (
        now - metadata.number(MAX_AGE_PROPERTY, 5 * 86_400_000) if older_than is None else cutoff_ms(older_than, now)
    )
    least = retain_last or metadata.number(MIN_SNAPSHOTS_PROPERTY, 1)
    holds = holds_of(metadata, now)
    expiry = _past_retention(metadata, now, cutoff, least, {hold.branch: hold.depth for hold in holds})
    by_tags = _kept_by_tags(metadata, expiry, now, cutoff, least)
    if not holds:
        return replace(expiry, held_back=by_tags)
    unheld, reasons = _past_retention(metadata, now, cutoff, least, {}), []
    spared = {snapshot.id for snapshot in unheld.snapshots}
    for hold in holds:
        needed = {s.id for s in itertools.islice(ancestry(metadata, metadata.head(hold.branch)), hold.depth)}
        if count := len(needed if hold.branch in unheld.refs else needed & spared):
            reasons.append(hold.describe(metadata, count))
        spared -= needed
    return replace(expiry, held_back=(*reasons, *by_tags))


def _kept_by_tags(metadata: TableMetadata, expiry: Expiry, now: int, cutoff: int, least: int) -> tuple[str, ...]:
    """A sentence for each lease, and one for all other tags, that keep snapshots which are past retention."""
    tags = {name: ref for name, ref in metadata.refs.items() if ref.type == "tag" and name not in expiry.refs}
    if not tags:
        return ()
    untagged = apply_updates(metadata, [remove_ref(name) for name in tags])
    spared = {s.id for s in _past_retention(untagged, now, cutoff, least, {}).snapshots}
    spared -= {snapshot.id for snapshot in expiry.snapshots}
    histories = [[s.id for s in ancestry(metadata, metadata.head(branch))] for branch in metadata.branches]
    leases, reasons = leases_of(metadata), []
    for name in sorted(leases.keys() & tags.keys()):
        held = leases[name].snapshot_id
        needed = {held}.union(*(history[: history.index(held)] for history in histories if held in history))
        if count := len(needed & spared):
            consumer, target, _ = parse_lease_name(name)
            reasons.append(
                f"Kept {counted(count, 'snapshot')} for the lease of consumer {consumer!r} into {target}. That ends "
                "when it commits its next batch, or its lease is released."
            )
    if names := sorted(name for name, ref in tags.items() if name not in leases and ref.snapshot_id in spared):
        count, more = len({tags[name].snapshot_id for name in names}), len(names) - _NAMED_TAGS
        listed = ", ".join(map(repr, names[:_NAMED_TAGS])) + (f" and {more:,} more" if more > 0 else "")
        reasons.append(f"Kept {counted(count, 'snapshot')} for the tag{'s' * (len(names) > 1)} {listed}.")
    return tuple(reasons)


def _past_retention(metadata: TableMetadata, now: int, cutoff: int, least: int, held: Mapping[str, int]) -> Expiry:
    """`held` has the branches that must stay, each with the number of its snapshots that must."""
    max_ref_age = metadata.number("history.expire.max-ref-age-ms", 2**63)
    refs = {
        name: ref
        for name, ref in metadata.refs.items()
        if name == MAIN
        or name in held
        or now - metadata.snapshots[ref.snapshot_id].timestamp_ms <= (ref.max_ref_age_ms or max_ref_age)
    }
    leased = {ref.snapshot_id for ref in leases_of(metadata).values()}
    kept = {ref.snapshot_id for ref in refs.values()}
    on_a_ref = set(kept)
    for name, ref in refs.items():
        history = list(ancestry(metadata, metadata.head(name))) if ref.type == "branch" else []
        on_a_ref.update(snapshot.id for snapshot in history)
        young = cutoff if ref.max_snapshot_age_ms is None else now - ref.max_snapshot_age_ms
        leased_depth = max((depth + 1 for depth, snapshot in enumerate(history) if snapshot.id in leased), default=0)
        count = max(ref.min_snapshots_to_keep or least, leased_depth, held.get(name, 0))
        for depth, snapshot in enumerate(history):
            if depth >= count and snapshot.timestamp_ms < young:
                break
            kept.add(snapshot.id)
    # A snapshot outside every ref is staged or rolled back; it lasts until the cutoff.
    kept.update(s.id for s in metadata.snapshots.values() if s.id not in on_a_ref and s.timestamp_ms >= cutoff)
    expired = tuple(snapshot for snapshot in metadata.snapshots.values() if snapshot.id not in kept)
    return Expiry(expired, tuple(name for name in metadata.refs if name not in refs))


def reclaimable(state: TableState, expiry: Expiry) -> dict[str, int]:
    if not expiry.snapshots:
        return {}
    carried = carried_statistics(state.metadata, expiry.heirs(state.metadata))
    return _freed(state.after([*carried, *expiry.updates(state.metadata)]), expiry.snapshots, state.metadata)


def _freed(state: TableState, expired: Sequence[Snapshot], earlier: TableMetadata) -> dict[str, int]:
    return spent_manifests(state, expired) | only_reached_by(state, expired, earlier)


def expire_snapshots(
    handle: Handle, older_than: timedelta | datetime | None, retain_last: int | None, dry_run: bool, progress: Progress
) -> MaintenanceResult:
    def operation(attempt: Attempt, statistics_first: bool) -> tuple[Expiry, TableState, Figures, dict[str, int], bool]:
        state = attempt.base
        require_gc(state, "expiry")
        expiry = choose_expired(state.metadata, older_than, retain_last)
        if dry_run:
            return expiry, state, Figures.of(state), reclaimable(state, expiry), False
        waits = statistics_first and bool(carried_statistics(state.metadata, expiry.heirs(state.metadata)))
        attempt.apply(() if waits else expiry.updates(state.metadata))
        return expiry, state, Figures.of(state), {}, waits

    progress("choosing snapshots", 0, 1)
    expiry, base, before, doomed, waits = commit(handle, lambda attempt: operation(attempt, True)).result
    if waits:
        carry_statistics(handle, base.metadata, expiry.heirs(base.metadata))
        expiry, base, before, doomed, _ = commit(handle, lambda attempt: operation(attempt, False)).result
    progress("choosing snapshots", 1, 1)
    failed: list[str] = []
    if expiry.snapshots and not dry_run:
        doomed = _unreachable_now(handle, base, expiry)
        failed = base.storage.delete_all(doomed, lambda done: progress("deleting files", done, len(doomed)))
    deleted = sorted(doomed.keys() - set(failed))
    return MaintenanceResult(
        base.name,
        "expire_snapshots",
        dry_run,
        before,
        replace(before, snapshots=before.snapshots - len(expiry.snapshots)),
        expired_snapshots=len(expiry.snapshots),
        deleted_files=len(deleted),
        deleted_bytes=sum(doomed[path] for path in deleted),
        failed_deletes=len(failed),
        paths=tuple(deleted),
        dropped_refs=len(expiry.refs),
        held_back=expiry.held_back,
    )


def _unreachable_now(handle: Handle, base: TableState, expiry: Expiry) -> dict[str, int]:
    """Judged on a fresh load: a REST catalog may have applied the expiry on top of commits that we did not see."""

    def judge(state: TableState) -> dict[str, int]:
        if state.metadata.uuid != base.metadata.uuid:
            return {}
        gone = [snapshot for snapshot in expiry.snapshots if snapshot.id not in state.metadata.snapshots]
        return _freed(state, gone, base.metadata)

    try:
        return handle.read(judge)
    except (CatalogError, StorageError, CorruptFile) as error:
        raise type(error)(
            f"The snapshots of {base.name} were expired, but none of their files was deleted: {error} "
            "After that, remove_orphan_files() will find them."
        ) from None
