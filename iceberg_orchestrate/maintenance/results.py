"""What a maintenance action reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeAlias

from ..commit.summary import totals_of
from ..spec.metadata import MAIN
from ..storage.manifest_reader import read_manifest_list
from ..storage.state import TableState

# Called with what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], object]


def no_progress(stage: str, done: int, total: int) -> None:
    pass


@dataclass(frozen=True)
class Figures:
    """The files of a branch's head, and the snapshots of the whole table."""

    data_files: int
    delete_files: int
    size_bytes: int
    records: int  # in the data files, before deletes are applied
    manifests: int
    snapshots: int

    @staticmethod
    def of(state: TableState, branch: str = MAIN) -> Figures:
        head = state.metadata.head(branch)
        totals = totals_of(state, head)
        manifests = sum(manifest.may_have_live_files for manifest in read_manifest_list(state, head))
        return Figures(
            totals["data-files"],
            totals["delete-files"],
            totals["files-size"],
            totals["records"],
            manifests,
            len(state.metadata.snapshots),
        )


@dataclass(frozen=True)
class MaintenanceResult:
    """After a dry run the figures are estimates of what would happen."""

    table: str
    action: str
    dry_run: bool
    before: Figures
    after: Figures
    snapshot_ids: tuple[int, ...] = ()  # of the snapshots that it made
    rewritten_files: int = 0
    added_files: int = 0
    skipped_files: int = 0  # left alone, because a concurrent write changed them
    expired_snapshots: int = 0
    deleted_files: int = 0  # from storage
    deleted_bytes: int = 0
    failed_deletes: int = 0
    paths: tuple[str, ...] = ()  # of the deleted files
    dropped_refs: int = 0  # tags and branches that were past their age
    held_back: tuple[str, ...] = ()  # why expiry kept more than retention asks for: a lease, a tag or a Flink job

    @property
    def snapshot_id(self) -> int | None:
        return self.snapshot_ids[-1] if self.snapshot_ids else None

    @property
    def changed(self) -> bool:
        removed = self.expired_snapshots or self.dropped_refs or self.deleted_files
        return bool(self.snapshot_ids or self.rewritten_files or removed)

    def then(self, later: MaintenanceResult) -> MaintenanceResult:
        """This result and a later one of the same compaction, as one."""
        return replace(
            self,
            after=later.after,
            snapshot_ids=self.snapshot_ids + later.snapshot_ids,
            rewritten_files=self.rewritten_files + later.rewritten_files,
            added_files=self.added_files + later.added_files,
            skipped_files=self.skipped_files + later.skipped_files,
        )

    def to_json(self) -> dict[str, Any]:
        """Plain values, with snapshot ids as text and without the paths."""
        document = asdict(replace(self, paths=())) | {"snapshot_ids": [str(number) for number in self.snapshot_ids]}
        del document["paths"]
        return document | {"held_back": list(self.held_back)}

    def __str__(self) -> str:
        before, after = self.before, self.after
        deleted = f"{self.deleted_files:,} files ({human_bytes(self.deleted_bytes)}) deleted"
        outcome = {
            "compact": f"{before.data_files:,} data files ({human_bytes(before.size_bytes)}) -> "
            f"{after.data_files:,} ({human_bytes(after.size_bytes)})",
            "rewrite_manifests": f"{before.manifests:,} manifests -> {after.manifests:,}",
            "expire_snapshots": f"{before.snapshots:,} snapshots -> {after.snapshots:,}, {deleted}"
            + f", {self.dropped_refs:,} aged tag(s) or branch(es) dropped" * bool(self.dropped_refs),
        }.get(self.action, deleted)
        outcome = outcome if self.changed else "held back" if self.held_back else "nothing to do"
        line = f"{self.table}: {self.action}{' (dry run)' * self.dry_run}: {outcome}"
        return f"{line}. {' '.join(self.held_back)}" if self.held_back else line


def human_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
