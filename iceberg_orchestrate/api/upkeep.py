"""The part of the Table facade that looks after its files: compaction, expiry, erasure and health."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from ..catalog.base import Handle
from ..catalog.pinned import require_writable
from ..consume.leases import committed_positions
from ..maintenance import compaction, upkeep
from ..maintenance.compaction_plan import CompactionOptions
from ..maintenance.compaction_units import CompactedUnit
from ..maintenance.erasure import Erasing, erase_table
from ..maintenance.erasure_result import ErasureResult
from ..maintenance.expiry import expire_snapshots
from ..maintenance.health import Health, assess
from ..maintenance.manifests import rewrite_manifests
from ..maintenance.orphans import remove_orphan_files
from ..maintenance.policy import MaintenancePolicy
from ..maintenance.results import MaintenanceResult, Progress, no_progress
from ..run import Run
from ..spec.expressions import Expression
from ..spec.metadata import MAIN
from ..spec.partitioning import as_list

Filter = str | Expression | None


class Upkeep:
    """Methods of a Table."""

    _handle: Handle

    def compact(
        self,
        where: Filter = None,
        *,
        strategy: str = "binpack",
        sort_by: Sequence[str] | None = None,
        target_file_size_bytes: int | None = None,
        min_input_files: int = 2,
        min_deleted_ratio: float = 0.0,
        partial_progress: bool = False,
        branch: str = MAIN,
        executor: compaction.Executor | None = None,
        dry_run: bool = False,
        run: Run | None = None,
        progress: Progress | None = None,
    ) -> MaintenanceResult:
        """`strategy` is "binpack", "sort" or "zorder". Files that a concurrent write touches are left for next time."""
        options = CompactionOptions(
            strategy, tuple(as_list(sort_by)), target_file_size_bytes, min_input_files, min_deleted_ratio, branch
        )
        return compaction.compact(
            self._handle if dry_run else self._writable,
            where,
            options,
            partial_progress=partial_progress,
            executor=executor,
            dry_run=dry_run,
            run=run,
            progress=progress or no_progress,
        )

    def plan_compaction(
        self, policy: MaintenancePolicy | None = None, *, where: Filter = None, max_units: int = 16
    ) -> list[dict[str, Any]]:
        """The compaction that `maintain` would do, as units of plain JSON for `run_compaction` on any machine."""
        return self._handle.read(
            partial(upkeep.plan_units, policy=policy or MaintenancePolicy(), where=where, max_units=max_units)
        )

    def run_compaction(self, unit: dict[str, Any]) -> dict[str, Any]:
        """Write one unit's files, and return plain JSON for `commit_compaction`. It is safe to run twice."""
        return upkeep.run_planned_unit(self._writable, unit)

    def commit_compaction(self, results: Iterable[dict[str, Any]], *, run: Run | None = None) -> MaintenanceResult:
        """One commit for any of the units' results. Committing them again does nothing."""
        metadata = self._handle.load().metadata
        return compaction.commit_units(
            self._writable, [CompactedUnit.from_json(r, metadata) for r in results], MAIN, run
        )

    def rewrite_manifests(
        self, *, branch: str = MAIN, dry_run: bool = False, run: Run | None = None, progress: Progress | None = None
    ) -> MaintenanceResult:
        return rewrite_manifests(
            self._handle if dry_run else self._writable, branch, dry_run, run, progress or no_progress
        )

    def expire_snapshots(
        self,
        older_than: timedelta | datetime | None = None,
        retain_last: int | None = None,
        *,
        dry_run: bool = False,
        run: Run | None = None,
        progress: Progress | None = None,
    ) -> MaintenanceResult:
        """By default the table's history.expire.* properties decide: five days, and at least one snapshot.

        Expiry makes no snapshot, so `run` tags nothing; every action accepts it, so that they can be called alike.
        """
        handle = self._handle if dry_run else self._writable
        return expire_snapshots(handle, older_than, retain_last, dry_run, progress or no_progress)

    def remove_orphan_files(
        self,
        older_than: timedelta | datetime = timedelta(days=3),
        *,
        allow_recent: bool = False,
        dry_run: bool = False,
        run: Run | None = None,
        progress: Progress | None = None,
    ) -> MaintenanceResult:
        """An age under a day needs `allow_recent`, since it can delete the files of a write that is under way."""
        return remove_orphan_files(self._writable, older_than, allow_recent, dry_run, progress or no_progress)

    def erase(
        self, where: str | Expression, *, force: bool = False, dry_run: bool = False, run: Run | None = None
    ) -> ErasureResult:
        """Remove the rows from every branch and snapshot, and their values from storage. There is no way back.

        It refuses while a tag, a lagging consumer or a Flink job needs a snapshot that holds them, unless `force`.
        Check `complete` on the result. It is safe to run again, and the filter's values are never stored or shown.
        """
        handle = self._handle if dry_run else self._writable
        return erase_table(handle, where, Erasing(force, dry_run, run, partial(committed_positions, handle.backend)))

    def health(self, policy: MaintenancePolicy | None = None) -> Health:
        return self._handle.read(lambda state: assess(state, policy or MaintenancePolicy()))

    def maintain(
        self,
        policy: MaintenancePolicy | None = None,
        *,
        executor: compaction.Executor | None = None,
        dry_run: bool = False,
        run: Run | None = None,
        progress: Progress | None = None,
    ) -> upkeep.MaintenanceReport:
        """Do what `health(policy)` calls for, and nothing else."""
        return upkeep.maintain(
            self._writable, policy or MaintenancePolicy(), executor, dry_run, run, progress or no_progress
        )

    @property
    def _writable(self) -> Handle:
        require_writable(self._handle.backend)
        return self._handle
