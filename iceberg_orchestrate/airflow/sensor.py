"""The sensor, and the trigger to which it defers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from .. import errors
from ..spec.expressions import Expression
from .base import MAIN, UI_COLOR, bound_filter, push_snapshot_id
from .compat import BaseSensorOperator, PokeReturnValue, configuration
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .polling import Poller
from .runs import data_interval

if TYPE_CHECKING:
    from ..api.table import Table

Json = dict[str, Any]


class IcebergSnapshotSensor(BaseSensorOperator):
    """Wait for a commit that changes rows. Maintenance never counts, and a table that does not exist is waited for.

    All the conditions that you give must hold. With none, it waits for a commit after the start of this DAG run.

    Args:
        table: The table, as "namespace.table".
        iceberg_conn_id: The Airflow connection of the catalog.
        branch: The branch to watch.
        after: Wait for a commit after this snapshot id or time.
        run_id: Wait for a commit by this run. Scheduled runs of different DAGs share ids, so give `job` too.
        job: Wait for a commit by this DAG.
        step: Wait for a commit by this task.
        where: Wait for rows that pass this filter, given as text.
        parameters: The values of the `:names` in `where`.
        time_column: Wait for rows whose value in this column lies in this run's data interval.
        deferrable: Wait in the triggerer. By default, Airflow's `default_deferrable` decides.
        **kwargs: The arguments of any sensor, such as `task_id`, `mode` and `timeout`.

    Example:
        >>> from iceberg_orchestrate.airflow import IcebergSnapshotSensor
        >>> wait = IcebergSnapshotSensor(task_id="wait", table="shop.orders", time_column="at", deferrable=True)
    """

    template_fields: Sequence[str] = (
        *("table", "iceberg_conn_id", "branch"),
        *("after", "run_id", "job", "step", "where", "parameters"),
    )
    ui_color = UI_COLOR

    def __init__(
        self,
        *,
        table: str,
        iceberg_conn_id: str = DEFAULT_CONN_ID,
        branch: str = MAIN,
        after: int | str | datetime | None = None,
        run_id: str | None = None,
        job: str | None = None,
        step: str | None = None,
        where: str | None = None,
        parameters: Mapping[str, Any] | None = None,
        time_column: str | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(where, Expression):
            raise errors.InvalidFilter("A sensor's where= has to be text. Pass its values as parameters.")
        self.table, self.iceberg_conn_id, self.branch = table, iceberg_conn_id, branch
        self.after, self.run_id, self.job, self.step = after, run_id, job, step
        self.where, self.parameters, self.time_column = where, parameters, time_column
        by_default = configuration().getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = by_default if deferrable is None else deferrable

    def poke(self, context: Any) -> PokeReturnValue:
        found = _look(iceberg_catalog(self.iceberg_conn_id).table(self.table), self._wanted(context))
        if found is None:
            self.log.info("Still waiting for %s.", self.table)
            return PokeReturnValue(False)
        return PokeReturnValue(True, self._found(context, found))

    def execute(self, context: Any) -> Any:
        if not self.deferrable:
            return super().execute(context)
        try:
            if result := self.poke(context):  # also shows a mistake here, and not in the triggerer
                return result.xcom_value
        except errors.IcebergError:
            if self.silent_fail or self.never_fail:  # what those mean for an error is for Airflow to say
                return super().execute(context)
            raise
        trigger = IcebergSnapshotTrigger(self.iceberg_conn_id, self.table, self._wanted(context), self.poke_interval)
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))

    def execute_complete(self, context: Any, event: Json) -> Json:
        if "error" in event:
            raise getattr(errors, event["error"], errors.IcebergError)(event["message"])
        return self._found(context, event)

    def _found(self, context: Any, found: Json) -> Json:
        self.log.info("%s has what was waited for, in snapshot %s.", self.table, found["snapshot_id"])
        push_snapshot_id(self, context, found)
        return found

    def _wanted(self, context: Any) -> Json:
        """Plain values that do not depend on when they are made, so that all three modes ask the same question."""
        wanted: Json = {"after": self.after, "run_id": self.run_id, "job": self.job, "step": self.step}
        wanted |= {"where": self.where, "time_column": self.time_column}
        if all(value is None for value in wanted.values()):
            wanted["after"] = context["dag_run"].start_date
        if (after := wanted["after"]) is not None:
            wanted["after"] = after.isoformat() if isinstance(after, datetime) else str(after)
        if self.time_column:
            wanted["interval"] = [moment.isoformat() for moment in data_interval(context)]
        return wanted | {"branch": self.branch, "parameters": dict(self.parameters or {})}


class IcebergSnapshotTrigger(BaseTrigger):
    """Airflow stores this class's path and arguments."""

    def __init__(self, iceberg_conn_id: str, table: str, wanted: Json, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.iceberg_conn_id, self.table, self.wanted, self.poll_interval = (
            iceberg_conn_id,
            table,
            wanted,
            poll_interval,
        )

    def serialize(self) -> tuple[str, Json]:
        names = ("iceberg_conn_id", "table", "wanted", "poll_interval")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        poller = Poller(self.iceberg_conn_id, self.table, self.poll_interval)
        while True:
            try:
                found = await poller.poll(lambda table: _look(table, self.wanted))
            except (errors.CatalogError, errors.StorageError) as error:  # an outage should not end a long wait
                self.log.warning("Looking at %s failed, and will be tried again: %s", self.table, error)
                found = None
            except errors.IcebergError as error:
                found = {"error": type(error).__name__, "message": str(error)}
            if found is not None:
                yield TriggerEvent(found)  # type: ignore[no-untyped-call]
                return
            await asyncio.sleep(self.poll_interval)


def _look(table: Table, wanted: Json) -> Json | None:
    from ..steps.slices import Windows
    from ..steps.waiting import Awaited

    window = None
    if wanted["time_column"]:
        start, end = map(datetime.fromisoformat, wanted["interval"])
        window = Windows(wanted["time_column"], ((start, end),))
    writer = {name: wanted[name] for name in ("run_id", "job", "step")}
    where = bound_filter(wanted["where"], wanted["parameters"])
    event = Awaited(branch=wanted["branch"], after=wanted["after"], where=where, window=window, **writer).find(table)
    return event.to_json() if event else None
