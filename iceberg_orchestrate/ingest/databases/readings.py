"""A query's rows for one commit: all of them, or those that are new.

A cursor's position is a window: its values from `from` on. Every run reads the window again, and passes over the rows
whose fingerprints it has. The next window is fixed before the rows are read, so no row can slip in between.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import InvalidArgument, InvalidRows, Remedy, Setting, UnsafeOperation
from ...spec.metadata import now_ms
from ...spec.types import Json
from ...storage.state import TableState
from ..feeds import LOAD_ANEW, Destination, Reading, Taken
from .columns import Column
from .connecting import Server
from .database import IN_WINDOW, NO_CURSOR, Chunk, Database, Request, Window
from .fingerprints import NONE, Fingerprints, Known, Mask, column_tag, fingerprints
from .loaded import keep, recall
from .positions import Lookback, as_time, from_stored_form, looking_back, stored_form

logger = logging.getLogger("iceberg_orchestrate")

_FORM = 1  # of the checkpoint's value, and of the fingerprints


class AllRows(Reading):
    """It connects only once its rows are asked for."""

    def __init__(self, server: Server, request: Request) -> None:
        self.rows = self._tables(server, request)

    def finish(self, state: TableState) -> None:
        """It keeps no position."""

    def close(self) -> None:
        self.rows.close()

    @staticmethod
    def _tables(server: Server, request: Request) -> Generator[pa.Table, None, None]:
        with server.open(request) as database:
            columns, chunks = database.read()
            is_empty = True
            for chunk in chunks:
                is_empty = False
                yield _table(columns, chunk)
            if is_empty:
                yield _no_rows(columns)


@dataclass(frozen=True)
class Following:
    """How a query is followed."""

    name: str
    cursor: str
    lookback: Lookback | None
    digest: str  # of what decides which rows it has
    continues: str | None


class NewRows(Reading):
    """It reads up to the first new row at once, to tell whether there is one."""

    def __init__(self, server: Server, request: Request, how: Following, into: Destination) -> None:
        self._how, self._into, self._opened_ms = how, into, now_ms()
        self.start = into.checkpoint("query", how.name, restarts=into.taken is Taken.WHOLE)
        self._before: Json = self.start.value or {}
        self._after: Json | None = None
        self._window: list[Fingerprints] = []
        self._read_count = 0
        self._require_same_query()
        self._tables = self._new_tables(server, request)
        first = next(self._tables)
        self.rows = itertools.chain([first], self._tables)
        self.is_empty = not first.num_rows and into.taken is not Taken.WHOLE

    def finish(self, state: TableState) -> Json:
        assert self._after is not None, "a position may not pass rows that were not read"
        return self._after | keep(self._into.handle.backend, state, np.concatenate(self._window), self._opened_ms)

    def figures(self) -> Mapping[str, int]:
        return {"rows_read": self._read_count}

    def close(self) -> None:
        self._tables.close()

    def _new_tables(self, server: Server, request: Request) -> Generator[pa.Table, None, None]:
        """At least one. An empty one is the only one."""
        cursor, before = self._how.cursor, self._before
        loaded = recall(self._into.handle.backend, before) if before else NONE
        with server.open(request) as database:
            kind = database.cursor_kind(cursor)
            self._require_same_cursor(kind)
            start, last = from_stored_form(before.get("from")), from_stored_form(before.get("last"))
            newest = database.greatest(cursor, last)
            after = {"form": _FORM, "query": self._how.digest, "cursor": [cursor, kind]}
            after["last"] = stored_form(cursor, last if newest is None else newest)
            window = Window(cursor, start, start if newest is None else self._next_start(start, newest))
            after["from"] = stored_form(cursor, window.next_start)
            columns, chunks = database.read(window)
            after["columns"] = sorted(map(column_tag, columns))
            compared = self._compared(columns) if len(loaded) else []
            known, has_new = Known(loaded if compared else NONE), False
            for table in self._unknown(columns, chunks, compared, known, after["from"] == before.get("from")):
                has_new = True
                yield table
            if last is not None and newest is None and not self._read_count:
                self._check_source_behind(database, start)
        self._after = after
        if not has_new:
            yield _no_rows(columns)

    def _unknown(
        self, columns: list[Column], chunks: Iterator[Chunk], compared: list[Column], known: Known, stays: bool
    ) -> Iterator[pa.Table]:
        """Also gathers the next window. `stays` says that it starts where this one does."""
        cursor, self._window = self._how.cursor, [NONE]
        for *values, marked in chunks:
            marks, pairs = np.asarray(marked), list(zip(columns, values, strict=True))
            if (marks == NO_CURSOR).any():
                raise InvalidRows(
                    f"The query has rows whose cursor {cursor!r} is null, and no run could tell whether they are new. "
                    "Nothing was written. Give them a value, as with coalesce(), or leave them out with IS NOT NULL."
                )
            self._read_count += len(marks)
            is_kept, is_new = marks == IN_WINDOW, np.ones(len(marks), np.bool_)
            is_doubtful = known.may_have(*next(p for p in pairs if p[0].name == cursor)) if known else ~is_new
            if is_doubtful.any():
                found = fingerprints(cursor, [pair for pair in pairs if pair[0] in compared], is_doubtful)
                is_new[is_doubtful] = ~known.take(found)
                if len(compared) == len(columns):
                    self._window.append(found[is_kept[is_doubtful]])
                    is_kept &= ~is_doubtful
            self._window.append(fingerprints(cursor, pairs, is_kept))
            if is_new.any():
                yield _table(columns, values if is_new.all() else [_only(each, is_new) for each in values])
        # A merge has to forget a version that is gone, since the row may change back. An append has it for good.
        if self._into.taken is Taken.ADDED and len(gone := known.untaken()):
            self._window += [gone] if stays and len(compared) == len(columns) else []
            self._check_changes(*known.changes())

    def _next_start(self, start: Any, newest: Any) -> Any:
        """Never before `start`, since the rows before that have no fingerprints."""
        cursor, moment = self._how.cursor, as_time(newest)
        if moment and moment.replace(tzinfo=UTC) > datetime.now(UTC) + timedelta(days=1):
            logger.warning(
                "The cursor %r has reached %s, which is in the future. Later runs will miss rows with an earlier "
                "time. If the value is wrong, correct it and reload the table with an overwrite or a full refresh.",
                cursor,
                newest,
            )
        if not self._how.lookback:
            return newest
        reached = looking_back(cursor, newest, self._how.lookback)
        with contextlib.suppress(TypeError):  # one of them is None, or SQLite's values have changed their class
            return max(start, reached)
        return reached if start is None else start

    def _compared(self, columns: list[Column]) -> list[Column]:
        """Those that the stored fingerprints were taken of. None if the window is to be merged again."""
        tags = set(self._before["columns"])
        compared = [column for column in columns if column_tag(column) in tags]
        if self._into.taken is not Taken.ADDED:
            return compared if len(compared) == len(tags) == len(columns) else []
        if len(compared) < len(tags):
            raise UnsafeOperation(
                "The query has lost a column since the last run, or one has another kind of type, so the newest loaded "
                "rows cannot be told from new ones. Nothing was written.",
                LOAD_ANEW,
            )
        return compared

    def _require_same_query(self) -> None:
        if self._before and self._before["form"] != _FORM:
            raise UnsafeOperation("A newer release has stored this query's position. Upgrade iceberg-orchestrate.")
        if (stored := self._before.get("query")) not in (None, self._how.digest, self._how.continues):
            raise InvalidArgument(
                f"The stored cursor position {self._how.name!r} of {self._into.handle.name} belongs to a query with "
                "another database, text, parameters or cursor. Nothing was written.",
                Remedy(
                    "For a second query into this table, give it a position of its own with {}, and it loads all its "
                    "rows. If it is the same query, edited or moved, go on from there with {}.",
                    Setting("name"),
                    Setting("continues", stored),
                ),
            )

    def _require_same_cursor(self, kind: str) -> None:
        if self._before and self._before["cursor"] != [self._how.cursor, kind]:
            raise UnsafeOperation(
                "The stored position is a value of the cursor {!r} ({}), and the cursor is now {!r} ({}). Nothing "
                "was written.".format(*self._before["cursor"], self._how.cursor, kind),
                LOAD_ANEW,
            )

    def _check_source_behind(self, database: Database, start: Any) -> None:
        """A clock goes on after a restore. A counter gives out its values again, and those rows would be missed."""
        if (newest := database.greatest(self._how.cursor, None)) is None:
            return
        cause = (
            f"The greatest value of the cursor {self._how.cursor!r} is {newest}, but the table has already loaded up "
            f"to at least {start}."
        )
        if as_time(newest) is None:
            raise UnsafeOperation(
                f"{cause} If only the newest rows were deleted, the load goes on once there is a newer one. If the "
                "source was restored or its counter was reset, new rows would be missed.",
                LOAD_ANEW,
            )
        logger.warning(
            "%s The newest rows were deleted or corrected, or the source was restored. This load deletes no row, and "
            "skips rows behind its position. Only a restored source calls for action: %s That drops any history which "
            "the table keeps.",
            cause,
            LOAD_ANEW,
        )

    def _check_changes(self, possible: int, likely: int) -> None:
        """Without a key, a changed row looks like one that was deleted and a new one that ties with it."""
        cursor, table = self._how.cursor, self._into.handle.name
        if likely:
            raise UnsafeOperation(
                f"{likely:,} row(s) that {table} has already seem to have changed without their cursor {cursor!r}, or "
                "the query has a value such as now(). An append would double them, so nothing was written.",
                Remedy("Merge by a key, with {}, which goes on from the same position.", Setting("on")),
            )
        if possible:
            logger.warning(
                "%s new row(s) have the same %r as rows that are gone. If they are those rows, changed, %s now has "
                "both versions. To keep one row for each key, merge instead of appending.",
                f"{possible:,}",
                cursor,
                table,
            )


def _table(columns: Sequence[Column], chunk: Chunk) -> pa.Table:
    arrays = [column.decode(values) for column, values in zip(columns, chunk, strict=True)]
    return pa.Table.from_arrays(arrays, names=[column.name for column in columns])


def _no_rows(columns: Sequence[Column]) -> pa.Table:
    return _table(columns, [() if column.wire is None else pa.array([], column.wire) for column in columns])


def _only(values: Any, rows: Mask) -> Any:
    return values.filter(pa.array(rows)) if isinstance(values, pa.Array) else list(itertools.compress(values, rows))
