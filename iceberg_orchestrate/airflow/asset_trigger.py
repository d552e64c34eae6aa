"""The watcher of an `iceberg_asset`. Whatever can block, importing the core included, happens in a thread."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ..run import JOB, RUN_ID
from .announcements import TableAddress, announcer
from .compat import asset_store, task_state
from .watching import STATE_KEY, Json, Stream, Watcher

if TYPE_CHECKING:
    from ..api.table import Table
    from ..spec.metadata import Snapshot

_NEVER_REPORTS = (None, "failed", "upstream_failed", "skipped", "removed")


class IcebergAssetTrigger(Watcher):
    """Airflow stores this class's path and arguments."""

    def __init__(self, iceberg_conn_id: str, table: str, branch: str, poll_interval: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.address = TableAddress(iceberg_conn_id, table, branch)
        self.poll_interval = poll_interval

    def serialize(self) -> tuple[str, Json]:
        to = self.address
        arguments = {"iceberg_conn_id": to.conn_id, "table": to.table, "branch": to.branch}
        return f"{__name__}.{type(self).__name__}", arguments | {"poll_interval": self.poll_interval}

    def shared_stream_key(self) -> tuple[str, str, float]:
        return STATE_KEY, self.address.uri, self.poll_interval

    @classmethod
    def create_shared_stream_producer(cls, kwargs: Json) -> Any:
        trigger = cls(**kwargs)
        return trigger._stream(asset_store(trigger.address.name))

    def _stream(self, store: Any) -> Stream:
        return _Commits(self.address, self.poll_interval, store, {"cursor": None, "promised": []})


class _Commits(Stream):
    """Its state is a stored format: the watcher's cursor, and the commits that a task's outlet has yet to report."""

    async def _poll(self, state: Json) -> tuple[list[Json], Json]:
        # With no store, a start may be a restart. Only a report of the whole table covers what happened meanwhile.
        look = partial(_look, self._address, state["cursor"], self._store is not None or state["cursor"] is not None)
        outcomes: dict[tuple[Any, ...], str | None] = {}

        async def outcome(promise: Json) -> str | None:
            if (task := tuple(promise["by"])) not in outcomes:
                outcomes[task] = await self._poller.ask_airflow(partial(task_state, *task))
            return outcomes[task]

        events, cursor, new = await self._poller.poll(partial(look, ()))
        if broken := {snapshot_id for snapshot_id, promise in new.items() if await outcome(promise) in _NEVER_REPORTS}:
            events, cursor, new = await self._poller.poll(partial(look, broken))  # so that they share one event
        waiting = []
        for promise in ({each["event"]["snapshot_id"]: each for each in state["promised"]} | new).values():
            # A task that fails for good after its commit fires no outlet, so then the commit is ours to report.
            if await outcome(promise) in _NEVER_REPORTS:
                events.append(promise["event"])
            elif await outcome(promise) != "success":
                waiting.append(promise)
        return events, {"cursor": cursor, "promised": waiting}


def _look(
    to: TableAddress, cursor: str | None, trusts_outlets: bool, broken: Collection[str], table: Table
) -> tuple[list[Json], str, dict[str, Json]]:
    """The event if any, the new cursor, and by snapshot id the commits that are left to an outlet: none of `broken`."""
    from ..consume.watcher import TableEvent
    from ..spec.row_counts import rows_changed

    promised = {}

    def is_promised(snapshot: Snapshot) -> bool:
        summary = snapshot.summary
        task = announcer(summary, to)
        if task is None or JOB not in summary or RUN_ID not in summary or str(snapshot.id) in broken:
            return False
        event = TableEvent(to.table, to.branch, snapshot.id, "").to_json()
        event |= {"snapshot_count": 1, "operations": [snapshot.operation], "run_ids": [summary[RUN_ID]]}
        event |= {f"{kind}_rows": count for kind, count in rows_changed([snapshot])._asdict().items()}
        promised[str(snapshot.id)] = {"by": [summary[JOB], summary[RUN_ID], *task], "event": event}
        return True

    poll = replace(table.watcher(branch=to.branch), ignore=is_promised if trusts_outlets else None).poll(cursor)
    return [poll.event.to_json()] if poll.event else [], poll.cursor, promised
