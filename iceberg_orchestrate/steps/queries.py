"""An output that is declared in SQL: the whole table is refreshed, or the query runs for each of the run's windows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import pendulum
import pyarrow as pa

from ..api.catalog import new_table
from ..errors import InvalidArgument, InvalidRows, Remedy, Setting
from ..ingest.feeds import Destination, Feed, Reading
from ..kernels.row_filter import matches
from ..scan.table_scan import Scan, new_scan
from ..spec.binding import bind
from ..spec.expressions import any_of
from ..spec.history import changes_rows
from ..spec.metadata import MAIN
from ..sql.refresh import Refresh, Refreshing
from ..sql.running import QueryRows, run_query
from ..sql.statement import Statement, TableName
from ..sql.tables import pin_tables
from ..storage.state import TableState
from ..write.conform import conform
from . import drafts
from .output import Output
from .result import StepResult
from .retries import tries_of
from .slices import Windows

_WINDOW = ("start", "end", "start_date", "end_date")  # the parameters that a run's window gives


def query_feed(
    to: Output,
    statement: Statement,
    parameters: Mapping[str, Any] | None,
    on: Sequence[str],
    home_branch: str = MAIN,
    partitions: Sequence[Windows] = (),
) -> Feed:
    """The output's data. `partitions` are those that the run owns, one window each, in the order of time."""
    if to.action is not None:
        raise InvalidArgument(
            f"{to.table} is declared in SQL, so its query decides how it is written.",
            Remedy(
                "Drop {} and the options of a merge. A key goes in the argument on=.", Setting("mode", to.action.mode)
            ),
        )
    if not partitions:
        # A branch deployment may be forgotten at any time, so it must not keep production's history from expiry.
        return _Refresh(statement, parameters, tuple(on), home_branch, holds_leases=not to.is_draft)
    if taken := [name for name in parameters or () if name.lower() in _WINDOW]:
        raise InvalidArgument(f"${taken[0]} is given by the run's partition. Choose another name for the parameter.")
    return _PerWindow(statement, parameters or {}, home_branch, tuple(partitions))


def uses_window(statement: Statement) -> bool:
    """Or else each partition's run reads the whole of its sources."""
    return any(name.lower() in _WINDOW for name in statement.parameters)


def has_changed_rows(to: Output, done: StepResult) -> bool:
    """Earlier tries of the run count too, since one may have ended between its commit and its report."""
    result = done.result
    return bool(result.added_rows or result.updated_rows or result.deleted_rows) or any(
        map(changes_rows, tries_of(to, done.state))
    )


class _Refresh(Refresh):
    def _open(self, into: Destination) -> Refreshing:
        """A table that only a branch deployment has written is about to be redefined, so its columns do not count."""
        is_taken_over = (
            self.holds_leases and into.branch == MAIN and into.state and drafts.is_draft(into.state.metadata)
        )
        return super()._open(replace(into, state=None) if is_taken_over else into)


@dataclass(frozen=True, eq=False)
class _PerWindow(Feed):
    statement: Statement
    parameters: Mapping[str, Any]
    home_branch: str
    partitions: tuple[Windows, ...]

    @property
    def _keeps_position(self) -> bool:
        return False

    def _open(self, into: Destination) -> Reading:
        pinned, scans = pin_tables(into.handle.backend, self.statement.tables), dict[int, Scan]()
        for scan in pinned.values():
            state = scan._state
            if into.state and (state.name, state.metadata.uuid) == (into.state.name, into.state.metadata.uuid):
                raise InvalidArgument(
                    f"The query reads {state.name}, the table that it fills. Write the result to another table."
                )
            scans[id(scan)] = new_scan(state, ref=self.home_branch) if self.home_branch in state.metadata.refs else scan
        return _WindowRows(self, {name: scans[id(scan)] for name, scan in pinned.items()})


class _WindowRows(Reading):
    """The query runs once for each partition, so that a backfill gives the same rows as one run after the other."""

    def __init__(self, asked: _PerWindow, sources: Mapping[TableName, Scan]) -> None:
        self._asked, self._sources = asked, sources
        self.rows = self._rows()

    def _rows(self) -> Iterator[pa.Table]:
        partitions = self._asked.partitions
        first = self._query(*partitions[0].windows[0])
        yield first.schema.empty_table()  # no rows still show the types
        if not uses_window(self._asked.statement):
            yield from (rows.filter(_within(partitions, rows)) for rows in first._tables(bounded=True))
            return
        self._require_none_from(*_beside(*partitions[0].windows[0])[0])
        self._require_none_from(*_beside(*partitions[-1].windows[0])[1])
        for partition in partitions:
            for rows in self._query(*partition.windows[0])._tables(bounded=True):
                if (strays := rows.filter(~_within([partition], rows))).num_rows:
                    raise _crossing(strays, partition.column, *partition.windows[0])
                yield rows

    def _require_none_from(self, start: datetime, end: datetime) -> None:
        """Rows that a neighbouring window gives for our partitions are the ones that ours would lack."""
        partitions = self._asked.partitions
        for rows in self._query(start, end)._tables(bounded=True):
            if (ours := rows.filter(_within(partitions, rows))).num_rows:
                raise _crossing(ours, partitions[0].column, start, end)

    def _query(self, start: datetime, end: datetime) -> QueryRows:
        zone = self._asked.partitions[0].timezone
        days = (moment.astimezone(pendulum.timezone(zone)).date() if zone else moment.date() for moment in (start, end))
        window = dict(zip(_WINDOW, (start.astimezone(UTC), end.astimezone(UTC), *days), strict=True))
        return run_query(self._asked.statement, self._sources, {**self._asked.parameters, **window})

    def finish(self, state: TableState) -> None:
        """It keeps no position."""

    def inputs(self) -> Mapping[str, str]:
        return {scan._state.name: str(scan.snapshot_id) for scan in self._sources.values() if scan.snapshot_id}

    def tables(self) -> Sequence[TableState]:
        return [scan._state for scan in self._sources.values()]

    def notes(self) -> Mapping[str, str]:
        return {"strategy": "full", "reason": "A partitioned run computes all rows of its own partitions."}


def _within(partitions: Sequence[Windows], rows: pa.Table) -> Any:
    """A mask, by the filter that the write replaces rows by."""
    where, column = any_of(partition.filter(rows.schema) for partition in partitions), partitions[0].column
    keys = rows.select([column if column in rows.column_names else column.partition(".")[0]])
    schema = new_table(keys.schema, (), (), {}, 2).schema
    return matches(bind(where, schema), conform(keys, schema.fields, partitions[0].timezone))


def _beside(start: datetime, end: datetime) -> tuple[tuple[datetime, datetime], tuple[datetime, datetime]]:
    """The windows before and after. They reach as far as a mix-up of UTC and local time would move a row."""
    first, last = (pendulum.naive(*moment.timetuple()[:6]) for moment in (start, end))
    if (days := round((last - first).total_seconds() / 86_400)) < 1:
        length = max(end.astimezone(UTC) - start.astimezone(UTC), abs(start.utcoffset() or timedelta()))
        before, after = start.astimezone(UTC) - length, end.astimezone(UTC) + length
        return (before.astimezone(start.tzinfo), start), (end, after.astimezone(end.tzinfo))
    step = {"months": round(days / 30.4)} if days >= 28 and first.day == last.day else {"days": days}
    before, after = (
        datetime(*clock.timetuple()[:6], tzinfo=start.tzinfo) for clock in (first.subtract(**step), last.add(**step))
    )
    return (before, start), (end, after)


def _crossing(rows: pa.Table, column: str, start: datetime, end: datetime) -> InvalidRows:
    value = rows[column if column in rows.column_names else column.partition(".")[0]][0]
    return InvalidRows(
        f"For the window from {start} until {end}, the query gives a row with {column}={value}, which is outside it. "
        "So a partition would lack some of its rows. Nothing was written. Filter with `>= $start and < $end`, or a "
        "date with $start_date and $end_date; group by nothing longer than a partition; and mind that the query runs "
        "in UTC. Or use none of these parameters: each run then keeps its own rows of the whole result."
    )
