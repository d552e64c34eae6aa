"""A database transaction that holds no lock once it has ended, even if an interrupt ended it.

An exception keeps the frames that it passed through alive, with their cursors, for as long as anyone holds it. So
nothing here is left to a generator's end or to the collector.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

R = TypeVar("R")


def in_transaction(engine: Any, work: Callable[[Any], R]) -> R:
    connection, driver = engine.connect(), None
    try:
        driver = connection.connection.dbapi_connection
        transaction = connection.begin()
        result = work(connection)
        transaction.commit()
        driver = None  # another thread may have it from here on
        connection.close()
    except BaseException:
        # SQLAlchemy may have been stopped halfway through a change of its own state, so the driver is told directly.
        with contextlib.suppress(Exception):
            if driver is not None:
                driver.rollback()
        with contextlib.suppress(Exception):
            connection.close()
        raise
    return result


class SqliteConnection(sqlite3.Connection):
    """A cursor with unread rows keeps other processes from committing, even after a rollback or a close."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # With their threads, since all threads share the one connection to a database in memory.
        self._cursors: weakref.WeakKeyDictionary[sqlite3.Cursor, int] = weakref.WeakKeyDictionary()

    def cursor(self, *arguments: Any) -> Any:
        cursor = super().cursor(*arguments)
        self._cursors[cursor] = threading.get_ident()
        return cursor

    def rollback(self) -> None:
        self._close_cursors()
        super().rollback()

    def close(self) -> None:
        self._close_cursors()
        super().close()

    def _close_cursors(self) -> None:
        for reference in self._cursors.keyrefs():
            if (cursor := reference()) and self._cursors.get(cursor) == threading.get_ident():
                cursor.close()
                del self._cursors[cursor]
