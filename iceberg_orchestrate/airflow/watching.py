"""What asset watchers share: a poll loop whose state is saved only once Airflow has stored its events."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from functools import cached_property, partial
from typing import Any

from airflow.triggers.base import BaseEventTrigger, TriggerEvent

from .announcements import TableAddress
from .polling import Poller

logger = logging.getLogger("iceberg_orchestrate")

STATE_KEY = "iceberg_orchestrate.watcher"  # a stored format, in the asset's state store

Json = dict[str, Any]


class Stream(ABC):
    """A stream's producer. A state is saved only after its events: a crash may repeat one, and never loses one."""

    def __init__(self, address: TableAddress, poll_interval: float, store: Any, first_state: Json) -> None:
        self._address, self._poll_interval, self._store, self._first_state = address, poll_interval, store, first_state

    @abstractmethod
    async def _poll(self, state: Json) -> tuple[list[Json], Json]:
        """The events, and the state after them."""

    @cached_property
    def _poller(self) -> Poller:
        return Poller(self._address.conn_id, self._address.table, self._poll_interval)

    async def open_stream(self) -> AsyncIterator[tuple[list[Json], Json]]:
        state = None if self._store is None else await self._poller.ask_airflow(partial(self._store.get, STATE_KEY))
        state = state or self._first_state
        while True:
            try:
                events, new_state = await self._poll(state)
            except Exception as error:
                # To raise would have the triggerer start this again every second.
                logger.error("Watching %s failed, and will be tried again: %s", self._address.name, error)
            else:
                if events or new_state != state:
                    state = new_state
                    yield events, state
            await asyncio.sleep(self._poll_interval)

    async def advance(self, batch: Sequence[Any]) -> None:
        if not all(item.outcome.is_clean for item in batch):
            raise RuntimeError(
                f"An event of {self._address.name} was not stored by Airflow. The watcher restarts, and will send it "
                "again."
            )
        await self.save(batch[-1].broker_payload)

    async def save(self, state: Json) -> None:
        if self._store is not None:
            await self._poller.ask_airflow(partial(self._store.set, STATE_KEY, state))

    def get_advance_lane(self, state: Json) -> None:
        return None

    async def aclose(self) -> None:  # noqa: B027
        """The catalog's client is shared, and goes with the last of its users."""


class Watcher(BaseEventTrigger):
    """Only a shared stream is told when Airflow has stored an event, so each watcher has one, though all to itself."""

    @abstractmethod
    def _stream(self, store: Any) -> Stream: ...

    async def filter_shared_stream(self, shared_stream: AsyncIterator[Any]) -> AsyncIterator[TriggerEvent]:
        async for events in shared_stream:
            for event in events:
                yield TriggerEvent(event)  # type: ignore[no-untyped-call]

    async def run(self) -> AsyncIterator[TriggerEvent]:
        """For an Airflow without shared streams. Without a state store too, a restart reports once more."""
        stream = self._stream(getattr(self, "asset_state_store", None))
        async for events, state in stream.open_stream():
            for event in events:
                yield TriggerEvent(event)  # type: ignore[no-untyped-call]
            await stream.save(state)
