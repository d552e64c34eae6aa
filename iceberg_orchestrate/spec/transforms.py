"""Partition transforms on single values, and the source values that a partition value stands for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import mmh3
import numpy as np

from .types import DATE, INT, OPAQUE, TIMESTAMPS, Primitive
from .values import scaled, ticks_per_day, to_bytes, to_text, unscaled

_TEMPORAL = TIMESTAMPS | {"date"}
_SOURCES = {
    "bucket": _TEMPORAL | {"int", "long", "decimal", "time", "string", "uuid", "fixed", "binary"},
    "truncate": frozenset({"int", "long", "decimal", "string", "binary"}),
    "year": _TEMPORAL,
    "month": _TEMPORAL,
    "day": _TEMPORAL,
    "hour": TIMESTAMPS,
}
NAMES = ("identity", "void", *_SOURCES)
CALENDAR_UNITS = {"year": "datetime64[Y]", "month": "datetime64[M]"}


@dataclass(frozen=True)
class Transform:
    name: str
    size: int = 0  # the number of buckets, or the width to truncate to

    @staticmethod
    def parse(text: str) -> Transform:
        if match := re.fullmatch(r"(bucket|truncate)\[(\d+)\]", text.lower()):
            return Transform(match[1], int(match[2]))
        return Transform(text.lower() if text.lower() in NAMES else text)

    def __str__(self) -> str:
        return f"{self.name}[{self.size}]" if self.size else self.name

    @property
    def known(self) -> bool:
        return self.name in NAMES and (self.size > 0) == (self.name in ("bucket", "truncate"))

    def accepts(self, source: Primitive) -> bool:
        return source.name in _SOURCES[self.name] if self.name in _SOURCES else source.name not in OPAQUE

    def result_type(self, source: Primitive) -> Primitive:
        if self.name == "day":
            return DATE
        return INT if self.name in ("bucket", "year", "month", "hour") else source

    def apply(self, source: Primitive, value: Any) -> Any:
        if value is None or self.name == "void":
            return None
        if self.name == "identity":
            return value
        if self.name == "bucket":
            return (mmh3.hash(_hashed_bytes(source, value), signed=False) & 0x7FFFFFFF) % self.size
        if self.name == "truncate":
            return _truncate(source, value, self.size)
        if self.name == "hour":
            return value // (ticks_per_day(source) // 24)
        days = value // ticks_per_day(source)
        return days if self.name == "day" else _convert(days, "datetime64[D]", CALENDAR_UNITS[self.name])

    def source_range(self, source: Primitive, least: Any, greatest: Any) -> tuple[Any, Any]:
        """Inclusive bounds on the source values whose partition values lie in a range. None is no bound."""
        if self.name == "identity":
            return least, greatest
        if self.name == "truncate":
            return _untruncate(source, least, greatest, self.size)
        if self.name == "hour":
            ticks = ticks_per_day(source) // 24
            return least * ticks, (greatest + 1) * ticks - 1
        if self.name in CALENDAR_UNITS:
            unit = CALENDAR_UNITS[self.name]
            least, greatest = _convert(least, unit, "datetime64[D]"), _convert(greatest + 1, unit, "datetime64[D]") - 1
        elif self.name != "day":
            return None, None
        return least * ticks_per_day(source), (greatest + 1) * ticks_per_day(source) - 1

    def describe(self, source: Primitive, value: Any) -> str:
        """A partition value as Java spells it in paths: 2026-03 for a month, 2026-03-01-09 for an hour."""
        if value is not None and self.name in CALENDAR_UNITS:
            return str(np.int64(value).astype(CALENDAR_UNITS[self.name]))
        if value is not None and self.name == "hour":
            return str(np.datetime64(value, "h")).replace("T", "-")
        return to_text(self.result_type(source), value) if self.known else str(value)


IDENTITY = Transform("identity")
VOID = Transform("void")


def after_prefix(prefix: Any) -> Any:
    """The least string or bytes above all that start with `prefix`, or None if there is none."""
    if isinstance(prefix, bytes):
        kept = prefix.rstrip(b"\xff")
        return kept[:-1] + bytes([kept[-1] + 1]) if kept else None
    kept = prefix.rstrip("\U0010ffff")
    if not kept:
        return None
    following = ord(kept[-1]) + 1
    return kept[:-1] + chr(0xE000 if following == 0xD800 else following)  # surrogates are not text


def _convert(count: int, unit: str, to: str) -> int:
    return int(np.int64(count).astype(unit).astype(to).astype(np.int64))


def _hashed_bytes(source: Primitive, value: Any) -> bytes:
    if isinstance(value, int):
        return (value // 1000 if source.name.endswith("_ns") else value).to_bytes(8, "little", signed=True)
    return to_bytes(source, value)


def _truncate(source: Primitive, value: Any, width: int) -> Any:
    if source.name == "decimal":
        number = unscaled(value, source.scale)
        return scaled(number - number % width, source.scale)
    if source.name in ("int", "long"):
        half = 2**31 if source.name == "int" else 2**63
        return (value - value % width + half) % (2 * half) - half  # wraps around below the minimum, as Java does
    return value[:width]


def _untruncate(source: Primitive, least: Any, greatest: Any, width: int) -> tuple[Any, Any]:
    if source.name == "decimal":
        return least, scaled(unscaled(greatest, source.scale) + width - 1, source.scale)
    if source.name in ("int", "long"):
        may_have_wrapped = any(half - width <= greatest < half for half in (2**31, 2**63))
        return None if may_have_wrapped else least, greatest + width - 1
    if least == greatest and len(least) < width:
        return least, least
    return least, after_prefix(greatest)
