"""What a maintenance action reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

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
    """The size of a table: the files of a branch's current snapshot, and the snapshots of the whole table.

    Attributes:
        data_files: The number of data files.
        delete_files: The number of delete files and deletion vectors.
        size_bytes: The size of both.
        records: The number of rows in the data files, before deletes are applied.
        manifests: The number of manifests that list those files.
        snapshots: The number of snapshots that the table keeps.
    """

    data_files: int
    delete_files: int
    size_bytes: int
    records: int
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
    """What one maintenance action did. Printing it gives a line for a log.

    Attributes:
        table: The table's name.
        action: "compact", "rewrite_manifests", "expire_snapshots" or "remove_orphan_files".
        dry_run: Whether nothing was changed, so that the figures are estimates.
        before: The table's figures before the action.
        after: Its figures after the action.
        snapshot_ids: The snapshots that it made.
        rewritten_files: The number of files that it replaced.
        added_files: The number of files that it wrote in their place.
        skipped_files: The number of files left alone because a concurrent write changed them.
        expired_snapshots: The number of snapshots that it expired.
        deleted_files: The number of files that it deleted from storage.
        deleted_bytes: The size of those files.
        failed_deletes: The number of files that storage would not delete.
        paths: The paths of the deleted files.
        dropped_refs: The number of tags and branches dropped for being past their maximum age.
        held_back: A sentence for each lease, tag or Flink job that kept more history than retention asks for.
    """

    table: str
    action: Literal["compact", "rewrite_manifests", "expire_snapshots", "remove_orphan_files"]
    dry_run: bool
    before: Figures
    after: Figures
    snapshot_ids: tuple[int, ...] = ()
    rewritten_files: int = 0
    added_files: int = 0
    skipped_files: int = 0
    expired_snapshots: int = 0
    deleted_files: int = 0
    deleted_bytes: int = 0
    failed_deletes: int = 0
    paths: tuple[str, ...] = ()
    dropped_refs: int = 0
    held_back: tuple[str, ...] = ()

    @property
    def snapshot_id(self) -> int | None:
        """The last snapshot that it made, or None."""
        return self.snapshot_ids[-1] if self.snapshot_ids else None

    @property
    def changed(self) -> bool:
        """Whether it did anything or, in a dry run, would."""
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
        """The same as plain JSON values, with snapshot ids as text and without `paths`."""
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
