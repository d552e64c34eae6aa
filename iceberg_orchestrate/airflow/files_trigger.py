"""The watcher of a `new_files_asset`."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from .announcements import TableAddress
from .compat import asset_store
from .landing import Landing, LandingPoller
from .watching import STATE_KEY, Json, Stream, Watcher


class NewFilesAssetTrigger(Watcher):
    """Airflow stores this class's path and arguments."""

    def __init__(self, iceberg_conn_id: str, table: str, branch: str, landing: str, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.address = TableAddress(iceberg_conn_id, table, branch)
        self.landing, self.poll_interval = Landing.parse(landing), poll_interval

    def serialize(self) -> tuple[str, Json]:
        to = self.address
        arguments = {"iceberg_conn_id": to.conn_id, "table": to.table, "branch": to.branch}
        asked = {"landing": self.landing.text, "poll_interval": self.poll_interval}
        return f"{__name__}.{type(self).__name__}", arguments | asked

    def shared_stream_key(self) -> tuple[str, str, str, float]:
        return STATE_KEY, self.address.uri, self.landing.text, self.poll_interval

    @classmethod
    def create_shared_stream_producer(cls, kwargs: Json) -> Any:
        trigger = cls(**kwargs)
        return trigger._stream(asset_store(trigger.landing.asset_name(trigger.address)))

    def _stream(self, store: Any) -> Stream:
        return _Arrivals(self.address, self.landing, self.poll_interval, store)


class _Arrivals(Stream):
    """The table says which files wait. So the state only keeps an event from repeating, and losing it loses no file."""

    def __init__(self, address: TableAddress, landing: Landing, poll_interval: float, store: Any) -> None:
        super().__init__(address, poll_interval, store, {"reported": None})
        self._landing = landing

    @cached_property
    def _files(self) -> LandingPoller:
        return LandingPoller(self._landing, self._address.branch, self._poller)

    async def _poll(self, state: Json) -> tuple[list[Json], Json]:
        if (found := await self._files.look()) is None:
            return [], {"reported": None}
        return [] if found["key"] == state["reported"] else [found], {"reported": found["key"]}
