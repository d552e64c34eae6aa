"""Maintenance operators. Each passes its arguments to the Table method of its name; its XCom is the result."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, get_args

from ..errors import IcebergError, InvalidArgument, require_choice
from ..run import CompactionStrategy, RunOn
from .base import MAIN, UI_COLOR, TableOperator, as_names, bound_filter
from .compat import BaseOperator
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .runs import run_of

if TYPE_CHECKING:
    from ..api.table import Table
    from ..maintenance.compaction import Executor
    from ..maintenance.policy import MaintenancePolicy
    from ..maintenance.results import MaintenanceResult
    from ..spec.expressions import Expression


class _ActionOperator(TableOperator):
    def __init__(self, *, dry_run: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.is_dry_run = dry_run  # BaseOperator has a method called dry_run

    def execute(self, context: Any) -> dict[str, Any]:
        result = self._act(self._load_table(), dry_run=self.is_dry_run, run=run_of(context))
        self.log.info("%s", result)
        return result.to_json()

    @abstractmethod
    def _act(self, table: Table, **common: Any) -> MaintenanceResult: ...


class IcebergCompactOperator(_ActionOperator):
    """Rewrite small data files into larger ones, as `Table.compact` does. No sensor or asset takes that for new data.

    Args:
        table: The table, as "namespace.table".
        where: Compact only files that may hold rows that pass this filter.
        parameters: The values of the `:names` in `where`.
        strategy: "binpack" combines files. "sort" and "zorder" also reorder whole partitions.
        sort_by: The columns for "sort" or "zorder". By default, the table's sort order.
        target_file_size_bytes: The size of the new files. By default, the table's `write.target-file-size-bytes`.
        min_input_files: How many small files a partition needs before they are combined.
        partial_progress: Commit in up to ten steps, so that a failure keeps what was done.
        branch: The branch to compact.
        run_on: "local" compacts in the task, and "ray" in Ray tasks.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "where", "parameters", "branch")

    def __init__(
        self,
        *,
        where: str | Expression | None = None,
        parameters: Mapping[str, Any] | None = None,
        strategy: CompactionStrategy = "binpack",
        sort_by: str | Sequence[str] | None = None,
        target_file_size_bytes: int | None = None,
        min_input_files: int = 2,
        partial_progress: bool = False,
        branch: str = MAIN,
        run_on: RunOn = "local",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.where, self.parameters, self.branch = where, parameters, branch
        self.strategy, self.sort_by, self.target_file_size_bytes = strategy, sort_by, target_file_size_bytes
        self.min_input_files, self.partial_progress, self.run_on = min_input_files, partial_progress, _place(run_on)

    def _act(self, table: Table, **common: Any) -> MaintenanceResult:
        return table.compact(
            bound_filter(self.where, self.parameters),
            strategy=self.strategy,
            sort_by=as_names(self.sort_by),
            target_file_size_bytes=self.target_file_size_bytes,
            min_input_files=self.min_input_files,
            partial_progress=self.partial_progress,
            branch=self.branch,
            executor=_executor(self.run_on),
            **common,
        )


class IcebergExpireSnapshotsOperator(_ActionOperator):
    """Remove old snapshots and delete the files that only they use, as `Table.expire_snapshots` does.

    Args:
        table: The table, as "namespace.table".
        older_than: An age, or a time, which may be a template. By default the table's own setting, or five days. Keep
            history for longer than you go on clearing tasks.
        retain_last: The fewest snapshots to keep. By default the table's own setting, or one.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "older_than")

    def __init__(
        self, *, older_than: timedelta | datetime | str | None = None, retain_last: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.older_than, self.retain_last = older_than, retain_last

    def _act(self, table: Table, **common: Any) -> MaintenanceResult:
        limit = None if self.older_than is None else _age_limit(self.older_than)
        return table.expire_snapshots(limit, self.retain_last, **common)


class IcebergRemoveOrphanFilesOperator(_ActionOperator):
    """Delete files in the table's folder that its metadata does not name, as `Table.remove_orphan_files` does.

    Args:
        table: The table, as "namespace.table".
        older_than: Delete only files older than this age, or this time. It must outlast your longest write.
        allow_recent: Allow an age under a day, which can delete the files of a write that is under way.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "older_than")

    def __init__(
        self, *, older_than: timedelta | datetime | str = timedelta(days=3), allow_recent: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.older_than, self.allow_recent = older_than, allow_recent

    def _act(self, table: Table, **common: Any) -> MaintenanceResult:
        return table.remove_orphan_files(_age_limit(self.older_than), allow_recent=self.allow_recent, **common)


class IcebergRewriteManifestsOperator(_ActionOperator):
    """Merge a table's manifests, so that planning a scan reads fewer files.

    Args:
        table: The table, as "namespace.table".
        branch: The branch whose manifests to rewrite.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "branch")

    def __init__(self, *, branch: str = MAIN, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.branch = branch

    def _act(self, table: Table, **common: Any) -> MaintenanceResult:
        return table.rewrite_manifests(branch=self.branch, **common)


class IcebergMaintenanceOperator(BaseOperator):
    """Do the maintenance that a table needs, as `Table.maintain` does. The XCom is the report.

    Args:
        table: The table, as "namespace.table".
        namespace: In place of `table`, every table in and below this namespace. One that fails stops no other, and
            fails the task at the end.
        policy: Thresholds and retention. By default, `MaintenancePolicy()`.
        run_on: "local" compacts in the task, and "ray" in Ray tasks.
        dry_run: Report what would be done, and change nothing.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.

    Raises:
        InvalidArgument: Both `table` and `namespace` are given, or neither.

    Example:
        >>> from iceberg_orchestrate.airflow import IcebergMaintenanceOperator
        >>> maintain = IcebergMaintenanceOperator(task_id="maintain", namespace="shop")
    """

    template_fields: Sequence[str] = ("table", "namespace", "iceberg_conn_id")
    ui_color = UI_COLOR

    def __init__(
        self,
        *,
        table: str | None = None,
        namespace: str | None = None,
        policy: MaintenancePolicy | None = None,
        run_on: RunOn = "local",
        dry_run: bool = False,
        iceberg_conn_id: str = DEFAULT_CONN_ID,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (table is None) == (namespace is None):
            raise InvalidArgument(f"Task {self.task_id!r} needs either table or namespace.")
        self.table, self.namespace, self.iceberg_conn_id = table, namespace, iceberg_conn_id
        self.policy, self.run_on, self.is_dry_run = policy, _place(run_on), dry_run

    def execute(self, context: Any) -> dict[str, Any] | list[dict[str, Any]]:
        catalog = iceberg_catalog(self.iceberg_conn_id)
        options: dict[str, Any] = {"executor": _executor(self.run_on), "dry_run": self.is_dry_run}
        if self.table is not None:
            report = catalog.load_table(self.table).maintain(self.policy, run=run_of(context), **options)
            self.log.info("%s", report)
            return report.to_json()
        reports = catalog.maintain(str(self.namespace), self.policy, run=run_of(context), **options)
        for report in reports:
            self.log.info("%s", report)
        if failed := [str(report) for report in reports if report.error]:
            raise IcebergError(f"{len(failed)} of {len(reports)} tables were not maintained. {' '.join(failed)}")
        return [report.to_json() for report in reports]


def _place(run_on: str) -> str:
    require_choice("value for run_on", run_on, get_args(RunOn))
    return run_on


def _executor(run_on: str) -> Executor | None:
    from ..steps.maintenance import executor_named

    return executor_named(run_on)


def _age_limit(value: timedelta | datetime | str) -> timedelta | datetime:
    """A template gives a time as text."""
    try:
        return datetime.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise InvalidArgument(f"older_than={value!r} is not a time. Give a timedelta, or an ISO time.") from None
