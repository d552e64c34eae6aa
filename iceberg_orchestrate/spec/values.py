"""Single values: their stored form, their bytes in bounds, and their JSON form.

In stored form a date, time or timestamp is an int (days, or ticks of the type's unit), a UUID is 16 bytes, and a
decimal is a Decimal at the column's scale. Stored values of one type compare in Iceberg's order.
"""

from __future__ import annotations

import base64
import math
import re
import struct
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Context, Decimal, InvalidOperation
from fractions import Fraction
from typing import Any

from .types import FLOATS, TIMESTAMPS, Primitive

EPOCH = datetime(1970, 1, 1)
NAN = math.nan  # every NaN in a partition tuple is this one object, so that equal tuples compare equal
EXACT = Context(prec=80)  # Python's default context would round a decimal of more than 28 digits

_NANOS_PER_DAY = 86_400 * 10**9
_FOUR_BYTES = ("int", "date")
_BYTES = ("binary", "fixed", "uuid")


def ticks_per_day(of: Primitive) -> int:
    if of.name == "date":
        return 1
    return _NANOS_PER_DAY if of.name.endswith("_ns") else _NANOS_PER_DAY // 1000


def unscaled(value: Decimal, scale: int) -> int:
    return int(value.scaleb(scale, EXACT))


def scaled(number: int, scale: int) -> Decimal:
    return Decimal(number).scaleb(-scale, EXACT)


def unscaled_bytes(number: int) -> bytes:
    return number.to_bytes((number if number >= 0 else ~number).bit_length() // 8 + 1, "big", signed=True)


def to_bytes(of: Primitive, value: Any) -> bytes:
    if of.name == "string":
        return str.encode(value)
    if of.name in _BYTES:
        return bytes(value)
    if of.name == "decimal":
        return unscaled_bytes(unscaled(value, of.scale))
    if of.name in FLOATS:
        return struct.pack("<f" if of.name == "float" else "<d", value)
    if of.name == "boolean":
        return b"\x01" if value else b"\x00"
    return int(value).to_bytes(4 if of.name in _FOUR_BYTES else 8, "little", signed=True)


def from_bytes(of: Primitive, data: bytes) -> Any:
    """Decode by length, because a bound keeps the width that its column had before a promotion."""
    if of.name == "string":
        return data.decode()
    if of.name in _BYTES:
        return data
    if of.name == "decimal":
        return scaled(int.from_bytes(data, "big", signed=True), of.scale)
    if of.name in FLOATS:
        return struct.unpack("<f" if len(data) == 4 else "<d", data)[0]
    if of.name == "boolean":
        return data != b"\x00"
    number = int.from_bytes(data, "little", signed=True)
    return number * ticks_per_day(of) if len(data) == 4 and of.name in TIMESTAMPS else number


def to_python(of: Primitive, value: Any) -> Any:
    """The value as a user would write it. Nanoseconds are rounded down to microseconds."""
    if value is None:
        return None
    if of.name == "date":
        return EPOCH.date() + timedelta(days=value)
    if of.name == "time":
        return (EPOCH + timedelta(microseconds=value)).time()
    if of.name in TIMESTAMPS:
        moment = EPOCH + timedelta(microseconds=value // 1000 if of.name.endswith("_ns") else value)
        return moment.replace(tzinfo=UTC) if "tz" in of.name else moment
    return uuid.UUID(bytes=value) if of.name == "uuid" else value


def to_text(of: Primitive, value: Any) -> str:
    if value is None:
        return "null"
    if of.name in ("binary", "fixed"):
        return base64.b64encode(value).decode()
    if of.name == "boolean":
        return "true" if value else "false"
    try:
        plain = to_python(of, value)
    except OverflowError:  # outside the years 1 to 9999
        return str(value)
    return plain.isoformat() if isinstance(plain, date | time) else str(plain)


def from_json(of: Primitive, value: Any) -> Any:
    return bytes.fromhex(value) if of.name in ("binary", "fixed") else locate(of, value)[0]


def to_json(of: Primitive, value: Any) -> Any:
    if of.name in ("binary", "fixed"):
        return value.hex()
    if of.name in TIMESTAMPS and of.name.endswith("_ns"):
        text = str(to_python(of, value).isoformat(timespec="microseconds"))
        return f"{text[:26]}{value % 1000:03d}{text[26:]}"
    return value if of.name in ("boolean", "int", "long", "float", "double", "string") else to_text(of, value)


def value_range(of: Primitive) -> tuple[Any, Any] | None:
    """The least and greatest value of a type that counts in whole steps."""
    if of.name == "decimal":
        greatest = 10**of.precision - 1
        return scaled(-greatest, of.scale), scaled(greatest, of.scale)
    if of.name in _FOUR_BYTES:
        return -(2**31), 2**31 - 1
    return (-(2**63), 2**63 - 1) if of.name in TIMESTAMPS or of.name in ("long", "time") else None


def locate(of: Primitive, value: Any) -> tuple[Any, bool]:
    """The greatest stored value that is not above a user's value, and whether the two are equal.

    Raises ValueError, with the fix as its text, when the value is of another kind.
    """
    name = of.name
    if type(value) is int and name in ("int", "long"):
        return value, True
    if hasattr(value, "as_py"):  # an Arrow scalar
        value = value.as_py()
    elif hasattr(value, "dtype"):  # a NumPy scalar; item() would turn a datetime64[ns] into a bare int
        if getattr(value, "ndim", 1):
            raise ValueError("give one value, or compare with several by IN or .isin()")
        value = str(value) if value.dtype.kind == "M" else value.item()
    if name == "boolean" and isinstance(value, bool):
        return value, True
    if name == "string" and isinstance(value, str):
        value.encode()  # refuses a lone surrogate
        return value, True
    if name == "uuid" and isinstance(value, str | uuid.UUID):
        return uuid.UUID(str(value)).bytes, True
    if name in _BYTES and isinstance(value, bytes | bytearray):
        if len(value) != (size := 16 if name == "uuid" else of.length or len(value)):
            raise ValueError(f"give exactly {size} bytes")
        return bytes(value), True
    if name in FLOATS and _is_number(value):
        return _nearest_float(_finite_or_infinite(value), name), True
    if name in ("int", "long", "decimal") and _is_number(value):
        steps = _exact(_finite_or_infinite(value)) * 10**of.scale
        floor = math.floor(steps)
        return scaled(floor, of.scale) if name == "decimal" else floor, floor == steps
    if name == "time" and isinstance(value, str | time):
        clock = time.fromisoformat(value) if isinstance(value, str) else value
        if clock.tzinfo:
            raise ValueError("give a time without a zone")
        return (datetime.combine(EPOCH, clock) - EPOCH) // timedelta(microseconds=1), True
    if (name == "date" or name in TIMESTAMPS) and isinstance(value, str | date):
        ticks, rest = divmod(_nanoseconds(value, zoned="tz" in name), _NANOS_PER_DAY // ticks_per_day(of))
        return ticks, rest == 0
    raise ValueError(f"give a value of type {of}")


def _is_number(value: Any) -> bool:
    # Text counts, since partition keys and templated parameters arrive as text.
    return isinstance(value, int | float | Decimal | str) and not isinstance(value, bool)


def _finite_or_infinite(value: Any) -> Decimal:
    try:
        number = Decimal(repr(value) if isinstance(value, float) else value)
    except InvalidOperation:
        raise ValueError("give a number") from None
    if number.is_nan():
        raise ValueError("NaN equals nothing; test for it with IS NAN or .is_nan()")
    return number


def _exact(number: Decimal) -> Fraction:
    # Far outside any column's range or scale only the side matters, and 1e999999999 must not be expanded.
    sign = -1 if number < 0 else 1
    if number.is_infinite() or (number and number.adjusted() > 40):
        return Fraction(sign * 10**41)
    return Fraction(sign, 10**41) if number and number.adjusted() < -40 else Fraction(number)


def _nearest_float(number: Decimal, name: str) -> float:
    wide = float(number)
    try:
        return float(struct.unpack("<f", struct.pack("<f", wide))[0]) if name == "float" else wide
    except OverflowError:
        return wide


def _nanoseconds(value: str | date, zoned: bool) -> int:
    extra = getattr(value, "nanosecond", 0)
    if isinstance(value, str):
        if digits := re.search(r"[.,]\d{6}(\d{1,3})", value):
            extra = int(digits[1].ljust(3, "0"))
        try:
            value = datetime.fromisoformat(value)
        except ValueError:
            raise ValueError("write it as in ISO 8601, such as '2026-03-01' or '2026-03-01T09:30:00'") from None
    moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    offset = moment.utcoffset()
    if zoned and offset is None:
        raise ValueError("give it a time zone, such as '2026-03-01T00:00:00+00:00'")
    if offset is not None and not zoned:
        raise ValueError("give it without a time zone")
    # Field by field, since subclasses of datetime (pandas, pendulum) have their own arithmetic.
    wall = datetime(*moment.timetuple()[:6], moment.microsecond)
    return int((wall - EPOCH - (offset or timedelta())) // timedelta(microseconds=1) * 1000 + extra)
