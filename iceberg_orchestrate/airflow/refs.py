"""Operators that move tags and branches."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from ..errors import InvalidArgument
from .base import MAIN, CommitOperator, TableOperator, as_names
from .connections import iceberg_catalog
from .runs import tries_of


class IcebergTagOperator(TableOperator):
    """Name a snapshot, so that it can be read by that name and expiry keeps it.

    Args:
        table: The table, as "namespace.table".
        tag: The tag's name.
        snapshot_id: The snapshot, by default the current one on main. Give it, so that a retry means the same one.
        max_age: Expiry drops the tag once its snapshot is older than this.
        replace: Move the tag if it points to another snapshot. Otherwise the task fails.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "tag", "snapshot_id")

    def __init__(
        self,
        *,
        tag: str,
        snapshot_id: Any = None,
        max_age: timedelta | None = None,
        replace: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.tag, self.snapshot_id, self.max_age, self.replace = tag, snapshot_id, max_age, replace

    def execute(self, context: Any) -> dict[str, Any]:
        tagged = self._load_table().create_tag(self.tag, self.snapshot_id, max_age=self.max_age, replace=self.replace)
        self.log.info("%s: the tag %r is on snapshot %s.", self.table, self.tag, tagged)
        return self._hand_on(context, MAIN, {"table": self.table, "tag": self.tag, "snapshot_id": str(tagged)})


class IcebergPublishOperator(CommitOperator):
    """Apply a branch's new writes to another branch, as `Table.publish` does. It ends a write-audit-publish.

    Args:
        table: The table, as "namespace.table". With a list, all are published or none.
        branch: The branch that has the writes.
        into: The branch that gets them.
        snapshot_id: Publish only if `branch` still points to this snapshot, such as `stage.output["snapshot_id"]`. For
            a list of tables, a list in the same order.
        drop_branch: Drop `branch` afterwards.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "branch", "into", "snapshot_id")
    publishes = True

    def __init__(
        self, *, branch: str, into: str = MAIN, snapshot_id: Any = None, drop_branch: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.branch, self.into, self.snapshot_id, self.drop_branch = branch, into, snapshot_id, drop_branch

    def execute(self, context: Any) -> dict[str, Any]:
        from ..steps.publishing import publish_once

        catalog, names = iceberg_catalog(self.iceberg_conn_id), as_names(self.table)
        checked = self.snapshot_id if isinstance(self.snapshot_id, list | tuple) else [self.snapshot_id]
        checked = [None] * len(names) if self.snapshot_id is None else checked
        if not names or len(checked) != len(names):
            raise InvalidArgument(f"There are {len(names)} tables and {len(checked)} snapshot ids. Give one for each.")
        staged = list(zip(map(catalog.table, names), checked, strict=True))
        return self._report(context, publish_once(staged, self.branch, self.into, self.drop_branch))


class IcebergRollbackOperator(TableOperator):
    """Move a branch back to a snapshot, or to just before a run. A retry never drops what was committed since.

    Args:
        table: The table, as "namespace.table".
        snapshot_id: The snapshot to go back to.
        run_id: In place of `snapshot_id`, undo the writes of this run. It fails if a later write would be lost.
        branch: The branch to move.
        job: The DAG that is meant, if several have written under that run id.
        iceberg_conn_id: The Airflow connection of the catalog.
        **kwargs: Airflow's own arguments, such as `task_id`.

    Raises:
        InvalidArgument: Both `snapshot_id` and `run_id` are given, or neither; or `job` without `run_id`.
    """

    template_fields: Sequence[str] = (*TableOperator.template_fields, "snapshot_id", "run_id", "branch", "job")

    def __init__(
        self,
        *,
        snapshot_id: Any = None,
        run_id: str | None = None,
        branch: str = MAIN,
        job: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if (snapshot_id is None) == (run_id is None):
            raise InvalidArgument(f"Task {self.task_id!r} needs either snapshot_id or run_id.")
        if job is not None and run_id is None:
            raise InvalidArgument(f"Task {self.task_id!r} has a job and no run to undo. Give run_id, or drop job.")
        self.snapshot_id, self.run_id, self.branch, self.job = snapshot_id, run_id, branch, job

    def execute(self, context: Any) -> dict[str, Any]:
        from ..steps.reverting import roll_back_once, undo_once

        table, since = self._load_table(), tries_of(context).first_since_clear_at
        if self.run_id is not None:
            undo_once(table, self.branch, self.run_id, self.job, since)
        else:
            roll_back_once(table, self.branch, self.snapshot_id, since)
        head = table.snapshot(ref=self.branch)
        self.log.info("%s: %s is %s.", self.table, self.branch, f"at snapshot {head.id}" if head else "empty")
        outcome = {"table": self.table, "branch": self.branch, "snapshot_id": str(head.id) if head else None}
        return self._hand_on(context, self.branch, outcome)
