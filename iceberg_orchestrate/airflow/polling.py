"""How triggers reach catalogs: all of one connection share a client and a few threads, which no other catalog uses."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from ..errors import CatalogError
from .compat import call_from_trigger
from .connections import connection_properties, open_catalog

if TYPE_CHECKING:
    from ..api.catalog import Catalog
    from ..api.table import Table

logger = logging.getLogger("iceberg_orchestrate")

R = TypeVar("R")

POLLS_AT_ONCE = 4  # for each catalog, not counting slow ones
MAX_THREADS = 12  # for each client, with those of polls that are slow or were given up
SLOW_SECONDS = 5.0  # then a poll is logged, and the next one starts beside it
DEADLINE_SECONDS = 60.0
CONNECTION_SECONDS = 30.0  # the longest that a connection goes without being read again


class _DaemonThreads(Executor):
    """A thread for each call. A pool's threads would be joined at exit, and a call that hangs cannot be stopped."""

    def submit(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        future: Future[R] = Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        context = contextvars.copy_context()  # it tells Airflow which trigger's log to write to
        threading.Thread(target=context.run, args=(work,), name="iceberg-poll", daemon=True).start()
        return future


_THREADS = _DaemonThreads()


@dataclass(frozen=True)
class _Client:
    properties: dict[str, Any] | None = field(repr=False)
    catalog: Catalog
    calls: list[Future[Any]] = field(default_factory=list)

    def has_free_thread(self) -> bool:
        self.calls[:] = [call for call in self.calls if not call.done()]
        return len(self.calls) < MAX_THREADS


class _SharedCatalog:
    """Its methods run on the event loop, so they need no lock against each other."""

    def __init__(self, conn_id: str) -> None:
        self.conn_id = conn_id
        self.turns, self.airflow_turn = asyncio.Semaphore(POLLS_AT_ONCE), asyncio.Lock()
        self._client: _Client | None = None
        self._lookup: asyncio.Task[None] | None = None
        self._lookup_started = 0.0

    async def free_client(self, max_age: float) -> _Client:
        """While all its threads hang, the connection is still read: a corrected one gets a client of its own."""
        complain_at = 0.0
        while not (client := await self._current_client(max_age)).has_free_thread():
            if time.monotonic() >= complain_at:
                logger.error(
                    "Catalog %r has left %d polls unanswered. Its tables are not polled until it answers.",
                    self.conn_id,
                    MAX_THREADS,
                )
                complain_at = time.monotonic() + DEADLINE_SECONDS
            await asyncio.sleep(SLOW_SECONDS / 10)
        return client

    async def _current_client(self, max_age: float) -> _Client:
        if self._lookup is None or (self._lookup.done() and time.monotonic() - self._lookup_started >= max_age):
            self._lookup, self._lookup_started = asyncio.create_task(self._look_up()), time.monotonic()
        lookup, patience = self._lookup, SLOW_SECONDS if self._client else DEADLINE_SECONDS
        if not lookup.done():
            await asyncio.wait([lookup], timeout=max(0, self._lookup_started + patience - time.monotonic()))
        if self._client is not None:
            return self._client
        raise (lookup.exception() if lookup.done() else None) or CatalogError(
            f"Airflow has not given the connection {self.conn_id!r} in {patience:g} s. Check its API server and "
            "secrets backend."
        )

    async def _look_up(self) -> None:
        def client() -> _Client:
            properties = connection_properties(self.conn_id)
            if self._client is not None and properties == self._client.properties:
                return self._client
            return _Client(properties, open_catalog(self.conn_id, properties))  # this sends no request

        try:
            self._client = await call_from_trigger(client, _THREADS)
        except Exception as error:
            if self._client is None:
                raise
            # Some Airflows report an outage as a missing connection, and that must not end a long wait.
            logger.warning("Reading the connection %r failed, so it is used as it was: %s", self.conn_id, error)


_shared: WeakValueDictionary[tuple[asyncio.AbstractEventLoop, str], _SharedCatalog] = WeakValueDictionary()


class Poller:
    """One trigger's access to one table. Make it on the event loop. A client lives as long as any of its pollers."""

    def __init__(self, conn_id: str, table: str, poll_interval: float) -> None:
        self._shared = _shared.setdefault((asyncio.get_running_loop(), conn_id), _SharedCatalog(conn_id))
        self._table, self._max_age = table, min(poll_interval, CONNECTION_SECONDS)
        self._deadline = DEADLINE_SECONDS

    async def poll(self, look: Callable[[Table], R]) -> R:
        """`look` must neither call Airflow nor change anything: after the deadline it runs on, and is not heard."""
        shared = self._shared
        async with shared.turns:
            client = await shared.free_client(self._max_age)
            client.calls.append(call := _THREADS.submit(lambda: look(client.catalog.table(self._table))))
            answer = asyncio.wrap_future(call)
            answer.add_done_callback(asyncio.Future.exception)  # or asyncio logs the error of one that was given up
            await asyncio.wait([answer], timeout=SLOW_SECONDS)
        if not answer.done():
            logger.warning("Catalog %r has not answered about %s in %g s.", shared.conn_id, self._table, SLOW_SECONDS)
            await asyncio.wait([answer], timeout=self._deadline - SLOW_SECONDS)
        if not answer.done():
            waited, self._deadline = self._deadline, self._deadline * 2  # so that a poll with much to read ends too
            raise CatalogError(
                f"Catalog {shared.conn_id!r} did not answer about {self._table} in {waited:g} s. Check that it and "
                "the table's storage can be reached from the triggerer."
            )
        result, self._deadline = answer.result(), DEADLINE_SECONDS
        return result

    async def ask_airflow(self, question: Callable[[], R]) -> R:
        """A request that is cancelled half way leaves its answer in the channel that all triggers share."""

        async def ask() -> R:
            async with self._shared.airflow_turn:
                return await call_from_trigger(question, _THREADS)

        return await asyncio.shield(ask())
