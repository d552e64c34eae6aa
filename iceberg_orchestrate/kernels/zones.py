"""Between clock times and points in time. Arrow knows no summer time after 2037, so Python does those years."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pyarrow as pa
import pyarrow.compute as pc

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
_LATE = (datetime(2037, 12, 1) - _EPOCH) // _SECOND
_CYCLE = 146_097 * 86_400  # the calendar repeats after 400 years, which keeps any time within Python's range
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_OFFSET = re.compile(r"([+-])([01][0-9]|2[0-3]):?([0-5][0-9])")  # which an old Arrow does not take for a zone


def require_zone(zone: str) -> None:
    """Raises ArrowInvalid for a name that is not a zone."""
    if not _OFFSET.fullmatch(zone):
        pc.assume_timezone(pa.array([0], pa.timestamp("s")), zone, ambiguous="earliest", nonexistent="earliest")


def as_instants(naive: Any, zone: str) -> Any:
    """Raises ArrowInvalid for a time that a change of the clocks skips or repeats."""

    if _OFFSET.fullmatch(zone):
        return _moved(naive, zone, -1).cast(pa.timestamp(naive.type.unit, zone))

    def shift(clock: datetime, rules: ZoneInfo) -> timedelta:
        first, second = (clock.replace(tzinfo=rules, fold=fold).utcoffset() for fold in (0, 1))
        if first is None or first != second:
            raise pa.ArrowInvalid(f"a time is skipped or repeated when the clocks change in {zone}")
        return -first

    return _converted(naive, zone, lambda early: pc.assume_timezone(early, zone), shift)


def as_clock_times(instants: Any, zone: str) -> Any:
    if _OFFSET.fullmatch(zone):
        return _moved(instants, zone, 1).cast(pa.timestamp(instants.type.unit))

    def shift(moment: datetime, rules: ZoneInfo) -> timedelta:
        return moment.replace(tzinfo=UTC).astimezone(rules).utcoffset() or timedelta()

    return _converted(instants.cast(pa.timestamp(instants.type.unit, zone)), zone, pc.local_timestamp, shift)


def _moved(times: Any, offset: str, direction: int) -> Any:
    seconds = (int(offset[1:3]) * 60 + int(offset[-2:])) * (-60 if offset[0] == "-" else 60)
    return pc.add_checked(times.cast(pa.int64()), direction * seconds * _TICKS[times.type.unit])


def _converted(
    times: Any, zone: str, by_arrow: Callable[[Any], Any], shift: Callable[[datetime, ZoneInfo], timedelta]
) -> Any:
    ticks, per_second = times.cast(pa.int64()), _TICKS[times.type.unit]
    is_late = pc.greater_equal(ticks, _LATE * per_second)
    try:
        rules = ZoneInfo(zone) if pc.any(is_late).as_py() else None
    except (ZoneInfoNotFoundError, ValueError):  # a zone that only Arrow knows
        rules = None
    early = by_arrow(times if rules is None else pc.if_else(is_late, None, times))
    if times.type.unit == "ns":  # at the end of its range a time wraps round, and this then overflows
        pc.subtract_checked(early.cast(pa.int64()), ticks)
    if rules is None:
        return early
    late = pc.if_else(is_late, ticks, None)
    seconds = pc.divide(late, per_second)
    distinct = seconds.unique().drop_null()
    moments = (_EPOCH + (_LATE + (second - _LATE) % _CYCLE) * _SECOND for second in distinct.to_pylist())
    shifts = pa.array([shift(moment, rules) // _SECOND * per_second for moment in moments], pa.int64())
    return pc.coalesce(early, pc.add_checked(late, shifts.take(pc.index_in(seconds, distinct))).cast(early.type))
