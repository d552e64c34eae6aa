"""What an asset's or a task's own code can ask of its step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..consume.checkpoint import Checkpoint
from ..scan.rows import Rows
from ..scan.table_scan import Scan
from ..spec.expressions import Expression
from ..spec.partitioning import as_list
from .inputs import Input
from .step import Step


class StepContext:
    """What the code of an asset or a task can ask for while it runs: checkpoints, its own table and other tables.

    In Dagster, call `iceberg_step(context)`. In Airflow, give the function an argument named `iceberg_step`.
    """

    def __init__(self, step: Step, locate: Callable[..., Input]) -> None:
        self._step, self._locate = step, locate
        step.is_in_users_hands = True

    @property
    def is_full_refresh(self) -> bool:
        """Whether this is a full refresh, in which checkpoints are None and `own_rows` hides the rows to be replaced.

        A step that reads either then overwrites its output.
        """
        return self._step.full_refresh

    def read(
        self,
        table: str,
        where: str | Expression | None = None,
        columns: Sequence[str] | None = None,
        *,
        branch: str | None = None,
        snapshot_id: int | str | None = None,
    ) -> Scan:
        """Scan any table of the catalog, and record the snapshot in the output's lineage.

        Args:
            table: The table, as "namespace.table".
            where: A filter on the rows.
            columns: The columns to read.
            branch: Read this branch or tag.
            snapshot_id: Read this snapshot.
        """
        choices: dict[str, Any] = {"where": where, "branch": branch, "snapshot_id": snapshot_id}
        return self._step.read(self._locate(table, columns=_names(columns), **choices))

    def own_rows(
        self, where: str | Expression | None = None, columns: Sequence[str] | None = None, *, table: str | None = None
    ) -> Rows:
        """The rows that the step's output table has now, on the branch that is written.

        If another writer changes these rows before the step commits, the step fails with `CommitConflict`.

        Args:
            where: A filter on the rows. It keeps runs of different partitions from conflicting.
            columns: The columns to read.
            table: Which output's table, if the step has several.
        """
        return self._step.own_rows(table, where, _names(columns))

    def checkpoint(self, name: str) -> Checkpoint:
        """Read a JSON value that is committed with the step's rows. Each partition has its own.

        Args:
            name: The checkpoint's name.
        """
        return self._step.checkpoint(name)

    def consume(self, checkpoint: Checkpoint) -> None:
        """Commit a checkpoint's new value together with this step's rows. A generator may call it after its last rows.

        Args:
            checkpoint: The result of `checkpoint.advanced_to(value)`.
        """
        self._step.consume(checkpoint)


def _names(columns: Sequence[str] | None) -> list[str] | None:
    return None if columns is None else list(as_list(columns))
