"""The watcher of an `iceberg_asset`. Whatever can block, importing the core included, happens in a thread."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from ..run import JOB, RUN_ID
from .announcements import TableAddress, announcer
from .compat import asset_store, task_state
from .connections import iceberg_catalog

if TYPE_CHECKING:
    from ..consume.watcher import Watcher
    from ..spec.metadata import Snapshot

logger = logging.getLogger("iceberg_orchestrate")

# A stored format: {"cursor": the watcher's, "promised": commits that a task's outlet has yet to report}.
STATE_KEY = "iceberg_orchestrate.watcher"

_NEVER_REPORTS = (None, "failed", "upstream_failed", "skipped", "removed")

Json = dict[str, Any]


class IcebergAssetTrigger(BaseEventTrigger):
    """Airflow stores this class's path and arguments."""

    def __init__(self, iceberg_conn_id: str, table: str, branch: str, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.address = TableAddress(iceberg_conn_id, table, branch)
        self.poll_interval = poll_interval

    def serialize(self) -> tuple[str, Json]:
        to = self.address
        arguments = {"iceberg_conn_id": to.conn_id, "table": to.table, "branch": to.branch}
        return f"{__name__}.{type(self).__name__}", arguments | {"poll_interval": self.poll_interval}

    # Only a shared stream is told when Airflow has stored an event, so the trigger has one, though all to itself.

    def shared_stream_key(self) -> tuple[str, str, float]:
        return STATE_KEY, self.address.uri, self.poll_interval

    @classmethod
    def create_shared_stream_producer(cls, kwargs: Json) -> Any:
        trigger = cls(**kwargs)
        return _Commits(trigger.address, trigger.poll_interval, asset_store(trigger.address.name))

    async def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        async for events in shared_stream:
            for event in events:
                yield TriggerEvent(event)  # type: ignore[no-untyped-call]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """For an Airflow without shared streams. Without a state store too, a restart reports the table once more."""
        commits = _Commits(self.address, self.poll_interval, getattr(self, "asset_state_store", None))
        async for events, state in commits.open_stream():
            for event in events:
                yield TriggerEvent(event)  # type: ignore[no-untyped-call]
            await commits.save(state)


class _Commits:
    """The stream's producer. A state is saved only after its events: a crash may repeat one, and never loses one."""

    def __init__(self, address: TableAddress, poll_interval: float, store: Any) -> None:
        self._address, self._poll_interval, self._store = address, poll_interval, store
        self._watcher: Watcher | None = None

    async def open_stream(self) -> AsyncIterator[tuple[list[Json], Json]]:
        state = None if self._store is None else await asyncio.to_thread(self._store.get, STATE_KEY)
        state = state or {"cursor": None, "promised": []}
        while True:
            try:
                events, new_state = await asyncio.to_thread(self._poll, state)
            except Exception as error:
                # To raise would have the triggerer start this again every second.
                logger.error("Watching %s failed, and will be tried again: %s", self._address.name, error)
                self._watcher = None  # the connection may be what gets corrected
            else:
                if events or new_state != state:
                    state = new_state
                    yield events, state
            await asyncio.sleep(self._poll_interval)

    async def advance(self, batch: Sequence[Any]) -> None:
        if not all(item.outcome.is_clean for item in batch):
            raise RuntimeError(f"An event of {self._address.name} was not stored. Starting again from before it.")
        await self.save(batch[-1].broker_payload)

    async def save(self, state: Json) -> None:
        if self._store is not None:
            await asyncio.to_thread(self._store.set, STATE_KEY, state)

    def get_advance_lane(self, state: Json) -> None:
        return None

    async def aclose(self) -> None:
        self._watcher = None

    def _poll(self, state: Json) -> tuple[list[Json], Json]:
        from ..consume.watcher import TableEvent
        from ..spec.row_counts import rows_changed

        to = self._address
        self._watcher = self._watcher or iceberg_catalog(to.conn_id).table(to.table).watcher(branch=to.branch)
        promised = {promise["event"]["snapshot_id"]: promise for promise in state["promised"]}

        def is_promised(snapshot: Snapshot) -> bool:
            summary = snapshot.summary
            if (task := announcer(summary, to)) is None or JOB not in summary or RUN_ID not in summary:
                return False
            by = [summary[JOB], summary[RUN_ID], *task]
            if task_state(*by) in _NEVER_REPORTS:  # type: ignore[arg-type]
                return False
            event = TableEvent(to.table, to.branch, snapshot.id, "").to_json()
            event |= {"snapshot_count": 1, "operations": [snapshot.operation], "run_ids": [summary[RUN_ID]]}
            event |= {f"{kind}_rows": count for kind, count in rows_changed([snapshot])._asdict().items()}
            promised[str(snapshot.id)] = {"by": by, "event": event}
            return True

        poll = replace(self._watcher, ignore=is_promised).poll(state["cursor"])
        events, waiting = [poll.event.to_json()] if poll.event else [], []
        for promise in promised.values():
            # A task that fails for good after its commit fires no outlet, so then the commit is ours to report.
            if (outcome := task_state(*promise["by"])) in _NEVER_REPORTS:
                events.append(promise["event"])
            elif outcome != "success":
                waiting.append(promise)
        return events, {"cursor": poll.cursor, "promised": waiting}
