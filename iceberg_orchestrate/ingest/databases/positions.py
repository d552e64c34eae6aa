"""A cursor's values: their stored form, and how far a lookback reaches."""

from __future__ import annotations

import contextlib
import math
import re
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from ...errors import InvalidArgument, InvalidRows, Remedy, Setting

Lookback = timedelta | int | float | Decimal

# A subclass comes before its parent.
_FORMS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "boolean": (bool, str, "True".__eq__),
    "integer": (int, str, int),
    "float": (float, repr, float),
    "decimal": (Decimal, str, Decimal),
    "text": (str, str, str),
    "bytes": (bytes | bytearray | memoryview, lambda value: value.hex(), bytes.fromhex),
    "timestamp": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "uuid": (uuid.UUID, str, uuid.UUID),
}
_TIME_AS_TEXT = re.compile(r"\d{4}-\d\d-\d\d(?:([ T])\d\d:\d\d(:\d\d)?|$)")


def stored_form(cursor: str, value: Any) -> list[str] | None:
    if value is None:
        return None
    form = next(([name, write(value)] for name, (kind, write, _) in _FORMS.items() if isinstance(value, kind)), None)
    if form is None or (isinstance(value, float | Decimal) and not Decimal(value).is_finite()):
        raise InvalidRows(
            f"The cursor {cursor!r} has the value {value!r:.60}, which no later row could follow. Leave such rows out "
            "of the query, or take a column that grows, such as a time or an id."
        )
    return form


def from_stored_form(form: list[str] | None) -> Any:
    return None if form is None else _FORMS[form[0]][2](form[1])


def as_time(value: Any) -> datetime | None:
    """Also of a date, and of text in ISO 8601's order, as SQLite has it. The zone of text is left out."""
    if isinstance(value, date):
        return value if isinstance(value, datetime) else datetime.combine(value, time())
    with contextlib.suppress(ValueError):
        if isinstance(value, str) and (found := _TIME_AS_TEXT.match(value)):
            return datetime.fromisoformat(found[0])
    return None


def looking_back(cursor: str, last: Any, lookback: Lookback) -> Any:
    """In the type of `last`, and rounded down. None if it is before all values."""
    moment = as_time(last)
    if isinstance(lookback, timedelta) and moment is not None:
        if lookback >= moment.replace(tzinfo=None) - datetime.min:
            return None
        earlier = moment - lookback
        if isinstance(last, str) and (found := _TIME_AS_TEXT.match(last)):
            return earlier.isoformat(found[1] or "T")[: found.end()]  # which sorts before any fraction and zone
        return earlier if isinstance(last, datetime) else earlier.date()
    if not isinstance(lookback, timedelta) and isinstance(last, Decimal):
        return Context(prec=MAX_PREC).subtract(last, Decimal(str(lookback)))
    if not isinstance(lookback, timedelta) and type(last) in (int, float):
        return last - (math.ceil(lookback) if isinstance(last, int) else float(lookback))
    raise InvalidArgument(
        f"The cursor {cursor!r} has values such as {last!r:.60}, and {lookback!r} cannot be subtracted from those.",
        Remedy("Give {} a timedelta for times, a number for numbers, or nothing.", Setting("lookback")),
    )
