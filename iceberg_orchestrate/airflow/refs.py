"""Operators that move tags and branches."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from ..errors import InvalidArgument
from .base import MAIN, TableOperator, describe
from .lineage import TableVersion, operator_lineage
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


class IcebergPublishOperator(TableOperator):
    """Bring a branch's new snapshots to `into`. With `snapshot_id`, only if the branch is still at that one."""

    template_fields: Sequence[str] = (*TableOperator.template_fields, "branch", "into", "snapshot_id")

    def __init__(
        self, *, branch: str, into: str = MAIN, snapshot_id: Any = None, drop_branch: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.branch, self.into, self.snapshot_id, self.drop_branch = branch, into, snapshot_id, drop_branch
        self._lineage: tuple[TableVersion | None, dict[str, Any]] = (None, {})

    def execute(self, context: Any) -> dict[str, Any]:
        from ..steps.reruns import publish_once

        table = self._load_table()
        outcome = publish_once(table, self.branch, self.into, self.snapshot_id, self.drop_branch).to_json()
        self.log.info("%s", describe(outcome))
        self._lineage = (TableVersion.of(self.iceberg_conn_id, table, outcome["snapshot_id"]), outcome)
        return self._hand_on(context, self.into, outcome)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return operator_lineage(None, *self._lineage)


class IcebergRollbackOperator(TableOperator):
    """Move a branch back to `snapshot_id`, or to just before the writes of `run_id`."""

    template_fields: Sequence[str] = (*TableOperator.template_fields, "snapshot_id", "run_id", "branch")

    def __init__(
        self, *, snapshot_id: Any = None, run_id: str | None = None, branch: str = MAIN, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if (snapshot_id is None) == (run_id is None):
            raise InvalidArgument(f"Task {self.task_id!r} needs either snapshot_id or run_id.")
        self.snapshot_id, self.run_id, self.branch = snapshot_id, run_id, branch

    def execute(self, context: Any) -> dict[str, Any]:
        from ..steps.reruns import roll_back_once, undo_once

        table = self._load_table()
        if self.run_id is not None:
            undo_once(table, self.branch, self.run_id)
        else:
            roll_back_once(table, self.branch, self.snapshot_id, tries_of(context).first_since_clear_at)
        head = table.snapshot(ref=self.branch)
        self.log.info("%s: %s is %s.", self.table, self.branch, f"at snapshot {head.id}" if head else "empty")
        outcome = {"table": self.table, "branch": self.branch, "snapshot_id": str(head.id) if head else None}
        return self._hand_on(context, self.branch, outcome)
