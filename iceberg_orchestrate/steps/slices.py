"""The part of a table that one run owns: windows of time, or keys. It becomes a filter once the schema is known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

import pendulum
import pyarrow as pa

from ..errors import InvalidArgument, UnknownColumn, did_you_mean
from ..spec.arrow_types import is_text, plain_type
from ..spec.expressions import Expression, all_of, any_of, col

_SHORTEST_DAY = timedelta(hours=22)


@dataclass(frozen=True)
class Keys:
    """Rows whose column has one of these values. Text is read as the column's type, so "7" is the number 7."""

    column: str
    values: tuple[Any, ...]

    def filter(self, schema: pa.Schema) -> Expression:
        if pa.types.is_boolean(_type_of(self.column, schema)):
            return col(self.column).isin({"true": True, "false": False}.get(str(v).lower(), v) for v in self.values)
        return col(self.column).isin(self.values)

    def partition_term(self, schema: pa.Schema) -> str:
        return self.column


@dataclass(frozen=True)
class Windows:
    """Rows whose column lies in one of these [start, end) windows, which have a time zone.

    A date or a naive timestamp is taken as the clock time of `timezone`, by default the window's own.
    A text or integer column is matched by `keys`, the windows' names, or else as ISO dates.
    """

    column: str
    windows: tuple[tuple[datetime, datetime], ...]
    keys: tuple[str, ...] = ()
    timezone: str | None = None

    def filter(self, schema: pa.Schema) -> Expression:
        kind = _type_of(self.column, schema)
        if self.keys and (is_text(kind) or pa.types.is_integer(kind)):
            return col(self.column).isin(self.keys)
        ranges = _joined(sorted(self._bounds(start, end, kind) for start, end in self.windows))
        return any_of((col(self.column) >= start) & (col(self.column) < end) for start, end in ranges)

    def partition_term(self, schema: pa.Schema) -> str:
        """The partitioning for a new table: the unit of time nearest to the windows' length."""
        kind = _type_of(self.column, schema)
        if not pa.types.is_temporal(kind):
            return self.column
        length = min(_length(start, end) for start, end in self.windows)
        unit = "month" if length > timedelta(days=27) else "day" if length >= _SHORTEST_DAY else "hour"
        return f"{'day' if unit == 'hour' and pa.types.is_date(kind) else unit}({self.column})"

    def _bounds(self, start: datetime, end: datetime, kind: pa.DataType) -> tuple[Any, Any]:
        if start.utcoffset() is None or end.utcoffset() is None or _length(start, end) <= timedelta():
            raise InvalidArgument(
                f"{start} to {end} is not a window of time: it needs a time zone and a length. "
                "Give the schedule a data interval."
            )
        if pa.types.is_timestamp(kind) and kind.tz:
            return _utc(start), _utc(end)
        first, last = (self._clock(moment) for moment in (start, end))
        if pa.types.is_timestamp(kind):
            if first < last:
                return first, last
            problem = "repeats when the clocks go back. Use a column with a time zone, or keep it in UTC"
        elif pa.types.is_date(kind) or is_text(kind):
            if _length(start, end) >= _SHORTEST_DAY:
                return (first.date().isoformat(), last.date().isoformat())
            problem = "is shorter than a day, so its runs would replace each other's rows. Use a timestamp column"
        else:
            problem = "cannot be matched with it. Use a date, timestamp or text column"
        raise InvalidArgument(f"Column {self.column!r} has type {kind}, and the window {start} to {end} {problem}.")

    def _clock(self, moment: datetime) -> datetime:
        try:
            local = _utc(moment).astimezone(pendulum.timezone(self.timezone)) if self.timezone else moment
        except (ValueError, KeyError):
            raise InvalidArgument(f"{self.timezone!r} is not a time zone. Give a name such as 'UTC'.") from None
        return datetime(*local.timetuple()[:6], local.microsecond)


# One part for each dimension; a row has to match them all.
Slice: TypeAlias = tuple[Keys | Windows, ...]


def slices_filter(slices: Sequence[Slice], schema: pa.Schema) -> Expression:
    """Rows in any of the slices. Several are needed for keys of two dimensions that do not form a full grid."""
    return any_of(all_of(part.filter(schema) for part in parts) for parts in slices)


def _type_of(column: str, schema: pa.Schema) -> pa.DataType:
    if column in schema.names:
        return plain_type(schema.field(column).type)
    top, _, rest = column.partition(".")
    if rest and top in schema.names and pa.types.is_struct(schema.field(top).type):
        return _type_of(rest, pa.schema(schema.field(top).type))
    raise UnknownColumn(
        f"The table has no column {column!r} to hold the run's partition or data interval. "
        f"{did_you_mean(column, schema.names)}"
    )


def _utc(moment: datetime) -> datetime:
    wall = datetime(*moment.timetuple()[:6], moment.microsecond, tzinfo=UTC)
    return wall - (moment.utcoffset() or timedelta())


def _length(start: datetime, end: datetime) -> timedelta:
    """Python subtracts two times of one zone by the clock, which is wrong across a change of the clocks."""
    return _utc(end) - _utc(start)


def _joined(ranges: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    joined: list[tuple[Any, Any]] = []
    for start, end in ranges:
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
