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
from ..run import CompactionStrategy, Run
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
        strategy: CompactionStrategy = "binpack",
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
        """Rewrite small data files into larger ones, and apply their deletes. No row changes, and no sensor fires.

        Files that a concurrent write touches are left for next time.

        Args:
            where: Compact only files that may hold rows that pass this filter.
            strategy: "binpack" combines files. "sort" and "zorder" also reorder whole partitions.
            sort_by: The columns for "sort" or "zorder". By default, the table's sort order.
            target_file_size_bytes: The size of the new files. By default, the table's `write.target-file-size-bytes`.
            min_input_files: How many small files a partition needs before they are combined.
            min_deleted_ratio: The share of a file's rows, from 0 to 1, that must be deleted to rewrite it for that.
            partial_progress: Commit in up to ten steps, so that a failure keeps what was done.
            branch: The branch to compact.
            executor: Runs the compaction elsewhere, such as `ray.ray_executor`. By default it runs in this process.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.
            progress: A function that is called with `(stage, done, total)`.

        Raises:
            InvalidArgument: The strategy is unknown, needs an order and has none, or is "binpack" with `sort_by`.

        Example:
            >>> _ = orders.append([{"id": 3}])
            >>> result = orders.compact()
            >>> result.before.data_files, result.after.data_files
            (2, 1)
        """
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
        """Split the compaction that `maintain` would do into units, to share it between machines.

        Args:
            policy: Thresholds and retention. By default, `MaintenancePolicy()`.
            where: Compact only files that may hold rows that pass this filter.
            max_units: The most units to make.

        Returns:
            Units of plain JSON without credentials, each for one call of `run_compaction`.

        Example:
            >>> from iceberg_orchestrate import MaintenancePolicy
            >>> _ = orders.append([{"id": 3}])
            >>> units = orders.plan_compaction(MaintenancePolicy(min_input_files=2))
            >>> orders.commit_compaction([orders.run_compaction(unit) for unit in units]).rewritten_files
            2
        """
        return self._handle.read(
            partial(upkeep.plan_units, policy=policy or MaintenancePolicy(), where=where, max_units=max_units)
        )

    def run_compaction(self, unit: dict[str, Any]) -> dict[str, Any]:
        """Write the new files of one unit, and commit nothing. It is safe to run twice.

        Args:
            unit: One of the units from `plan_compaction`.

        Returns:
            Plain JSON for `commit_compaction`.
        """
        return upkeep.run_planned_unit(self._writable, unit)

    def commit_compaction(self, results: Iterable[dict[str, Any]], *, run: Run | None = None) -> MaintenanceResult:
        """Commit compacted units as one snapshot. Committing them again does nothing.

        Args:
            results: What `run_compaction` returned, for all of the units or for some.
            run: Recorded in the snapshots that are made.
        """
        metadata = self._handle.load().metadata
        return compaction.commit_units(
            self._writable, [CompactedUnit.from_json(r, metadata) for r in results], MAIN, run
        )

    def rewrite_manifests(
        self, *, branch: str = MAIN, dry_run: bool = False, run: Run | None = None, progress: Progress | None = None
    ) -> MaintenanceResult:
        """Merge small manifests and group them by partition, so that planning a scan reads fewer files.

        Args:
            branch: The branch whose manifests to rewrite.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.
            progress: A function that is called with `(stage, done, total)`.
        """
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
        """Remove old snapshots, and delete the files that only they use.

        Snapshots that a tag, a consumer or a Flink job needs are kept, and the result's `held_back` says so. Keep
        history for longer than a task can be retried or re-run: a retry looks there for its earlier write.

        Args:
            older_than: An age, or a time with a zone. By default `history.expire.max-snapshot-age-ms`, or five days.
            retain_last: The fewest snapshots to keep. By default `history.expire.min-snapshots-to-keep`, or one.
            dry_run: Report what would be done, and change nothing.
            run: Accepted as by every maintenance action. Expiry makes no snapshot to record it in.
            progress: A function that is called with `(stage, done, total)`.

        Raises:
            UnsafeOperation: The table has `gc.enabled=false`.

        Example:
            >>> from datetime import timedelta
            >>> _ = orders.append([{"id": 3}])
            >>> orders.expire_snapshots(older_than=timedelta(0)).expired_snapshots
            1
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
        """Delete files in the table's folder that its metadata does not name, such as those of a killed write.

        Args:
            older_than: Delete only files older than this age, or this time. It must outlast your longest write.
            allow_recent: Allow an age under a day, which can delete the files of a write that is under way.
            dry_run: Report what would be done, and change nothing.
            run: Accepted as by every maintenance action. This one makes no snapshot to record it in.
            progress: A function that is called with `(stage, done, total)`.

        Raises:
            UnsafeOperation: The age is under a day without `allow_recent`, the table has `gc.enabled=false`, or its
                folder holds another table.
        """
        return remove_orphan_files(self._writable, older_than, allow_recent, dry_run, progress or no_progress)

    def erase(
        self, where: str | Expression, *, force: bool = False, dry_run: bool = False, run: Run | None = None
    ) -> ErasureResult:
        """Remove rows from every branch and snapshot, and their values from storage. There is no way back.

        Check `complete` on the result. It is safe to run again, and the filter's values are never stored or shown.

        Args:
            where: A filter for the rows to erase.
            force: Go on although a tag, a lagging consumer or a Flink job needs a snapshot that has the rows. The tag
                is dropped, the consumer needs a full refresh, and the job cannot resume.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.

        Raises:
            UnsafeOperation: One of those needs such a snapshot and `force` is false, or the table has
                `gc.enabled=false`.

        Example:
            >>> result = orders.erase("id = 2")
            >>> result.erased_rows, result.complete
            (1, True)
        """
        handle = self._handle if dry_run else self._writable
        return erase_table(handle, where, Erasing(force, dry_run, run, partial(committed_positions, handle.backend)))

    def health(self, policy: MaintenancePolicy | None = None) -> Health:
        """Report what maintenance the table needs. It reads only metadata, and changes nothing.

        Args:
            policy: Thresholds and retention. By default, `MaintenancePolicy()`.

        Example:
            >>> from iceberg_orchestrate import MaintenancePolicy
            >>> _ = orders.append([{"id": 3}])
            >>> [finding.kind for finding in orders.health(MaintenancePolicy(min_input_files=2)).findings]
            ['small_files']
        """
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
        """Compact, rewrite manifests and expire snapshots, each only if `health` calls for it.

        Orphan files are removed too if the policy has `remove_orphans`.

        Args:
            policy: Thresholds and retention. By default, `MaintenancePolicy()`.
            executor: Runs the compaction elsewhere, such as `ray.ray_executor`. By default it runs in this process.
            dry_run: Report what would be done, and change nothing.
            run: Recorded in the snapshots that are made.
            progress: A function that is called with `(stage, done, total)`.

        Example:
            >>> from iceberg_orchestrate import MaintenancePolicy
            >>> _ = orders.append([{"id": 3}])
            >>> [result.action for result in orders.maintain(MaintenancePolicy(min_input_files=2)).actions]
            ['compact']
        """
        return upkeep.maintain(
            self._writable, policy or MaintenancePolicy(), executor, dry_run, run, progress or no_progress
        )

    @property
    def _writable(self) -> Handle:
        require_writable(self._handle.backend)
        return self._handle
