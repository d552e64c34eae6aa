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
    """Name a snapshot, by default the head of main, so that it can be read by that name and expiry keeps it."""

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
    """Bring a branch's new snapshots to `into`. With `snapshot_id`, only if the branch still points to that one.

    `table` may be a list, and `snapshot_id` a list in the same order: then all tables are published, or none.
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
    """Move a branch back to `snapshot_id`, or to just before the writes of `run_id`.

    If several DAGs have written under that id, `job` has to name the one that is meant.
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
