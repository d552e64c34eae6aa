"""The sensor on new files, and the trigger to which it defers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from .. import errors
from ..run import OnChange
from .base import MAIN, UI_COLOR
from .compat import BaseSensorOperator, PokeReturnValue, configuration, templatable
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .landing import Json, Landing, LandingPoller
from .polling import Poller


class IcebergNewFilesSensor(BaseSensorOperator):
    """Wait until there is a file that a table has not loaded. A table that does not exist has loaded none.

    The XCom has `file_count` and the first 100 `files`.

    Args:
        source: The `source` of the task that loads the files.
        table: The table, as "namespace.table".
        iceberg_conn_id: The Airflow connection of the catalog.
        branch: The branch that the files end up on.
        load_name: The `load_name` of the task that loads the files.
        on_change: The `on_change` of that task. Unless it is "skip", a loaded file that has changed counts as new.
        min_age: The `min_age` of that task. Younger files do not count.
        deferrable: Wait in the triggerer. By default, Airflow's `default_deferrable` decides.
        **kwargs: The arguments of any sensor, such as `task_id`, `mode` and `timeout`.

    Raises:
        InvalidArgument: `source` holds credentials, which Airflow would store.
    """

    template_fields: Sequence[str] = ("source", "table", "iceberg_conn_id", "branch", "load_name")
    ui_color = UI_COLOR

    def __init__(
        self,
        *,
        source: Any,
        table: str,
        iceberg_conn_id: str = DEFAULT_CONN_ID,
        branch: str = MAIN,
        load_name: str | None = None,
        on_change: OnChange | None = None,
        min_age: timedelta | None = None,
        deferrable: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source, self.table, self.iceberg_conn_id, self.branch = templatable(source), table, iceberg_conn_id, branch
        self.load_name, self.on_change, self.min_age = load_name, on_change, min_age
        by_default = configuration().getboolean("operators", "default_deferrable", fallback=False)
        self.deferrable = by_default if deferrable is None else deferrable
        # A secret is refused before the DAG is stored. What another task gives is checked once it is there.
        given = source if isinstance(source, list | tuple) else [source]
        if known := [each for each in given if not hasattr(each, "iter_references")]:
            Landing.of(known if given is source else source, load_name, on_change, min_age)

    def poke(self, context: Any) -> PokeReturnValue:
        landing = self._landing()
        # One that defers looks as its trigger will, which knows no file system that a DAG file has attached.
        sources = landing.sources() if self.deferrable else getattr(self.source, "sources", self.source)
        found = landing.look(sources, self.branch, iceberg_catalog(self.iceberg_conn_id).table(self.table))
        if found is None:
            self.log.info("No new file for %s yet.", self.table)
            return PokeReturnValue(False)
        return PokeReturnValue(True, self._found(found))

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
        place = self.iceberg_conn_id, self.table, self.branch
        trigger = IcebergNewFilesTrigger(*place, self._landing().text, self.poke_interval)
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))

    def execute_complete(self, context: Any, event: Json) -> Json:
        if "error" in event:
            raise getattr(errors, event["error"], errors.IcebergError)(event["message"])
        return self._found(event)

    def _landing(self) -> Landing:
        return Landing.of(self.source, self.load_name, self.on_change, self.min_age)

    def _found(self, found: Json) -> Json:
        self.log.info("%d file(s) wait for %s, such as %s.", found["file_count"], self.table, found["files"][0])
        return found


class IcebergNewFilesTrigger(BaseTrigger):
    """Airflow stores this class's path and arguments."""

    def __init__(self, iceberg_conn_id: str, table: str, branch: str, landing: str, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.iceberg_conn_id, self.table, self.branch = iceberg_conn_id, table, branch
        self.landing, self.poll_interval = landing, poll_interval

    def serialize(self) -> tuple[str, Json]:
        names = ("iceberg_conn_id", "table", "branch", "landing", "poll_interval")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        poller = Poller(self.iceberg_conn_id, self.table, self.poll_interval)
        files = LandingPoller(Landing.parse(self.landing), self.branch, poller)
        while True:
            try:
                found = await files.look()
            except (errors.CatalogError, errors.StorageError, errors.UnreadableFile, errors.NoMatchingFiles) as error:
                # An outage, or a folder that goes while it is listed, should not end a long wait.
                self.log.warning("Looking for files for %s failed, and will be tried again: %s", self.table, error)
                found = None
            except errors.IcebergError as error:
                found = {"error": type(error).__name__, "message": str(error)}
            if found is not None:
                yield TriggerEvent(found)  # type: ignore[no-untyped-call]
                return
            await asyncio.sleep(self.poll_interval)
