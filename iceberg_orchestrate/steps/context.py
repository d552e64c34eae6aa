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
    """The running step: `iceberg_step(context)` in Dagster, and a function's `iceberg_step` argument in Airflow."""

    def __init__(self, step: Step, locate: Callable[..., Input]) -> None:
        self._step, self._locate = step, locate
        step.is_in_users_hands = True

    @property
    def is_full_refresh(self) -> bool:
        """Then checkpoints are None and the own table is empty, and a step that reads either overwrites its output."""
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
        """Any table of the catalog. The snapshot that is read goes into the output's lineage."""
        choices: dict[str, Any] = {"where": where, "branch": branch, "snapshot_id": snapshot_id}
        return self._step.read(self._locate(table, columns=_names(columns), **choices))

    def own_rows(
        self, where: str | Expression | None = None, columns: Sequence[str] | None = None, *, table: str | None = None
    ) -> Rows:
        """The output's table as it is, on the branch that is written. A full refresh hides the rows that it owns.

        The step commits only if no other writer has changed these rows meanwhile. `table` chooses among several.
        """
        return self._step.own_rows(table, where, _names(columns))

    def checkpoint(self, name: str) -> Checkpoint:
        """A value that is kept with every output, and for each partition by itself. Pass its new value to `consume`."""
        return self._step.checkpoint(name)

    def consume(self, checkpoint: Checkpoint) -> None:
        """Commit `checkpoint.advanced_to(value)` with this step's rows. A generator may call it after its last."""
        self._step.consume(checkpoint)


def _names(columns: Sequence[str] | None) -> list[str] | None:
    return None if columns is None else list(as_list(columns))
