"""The many classes in which Python, NumPy and pandas hold a value, reduced to the few kinds that Iceberg has."""

from __future__ import annotations

import enum
import sys
import uuid
from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

LISTS = (list, tuple, np.ndarray)

# A subclass comes before its parent.
_FAMILIES = (bool, int, float, Decimal, str, bytes, datetime, date, time, uuid.UUID, dict, list, pa.Scalar)
_ARROW_UNITS = ("s", "ms", "us", "ns")


def is_instance(value: Any, module: str, name: str) -> bool:
    return _is_subclass(type(value), module, name)


def family_of(cls: type) -> type:
    """The class itself, if it is of no kind that can be stored."""
    return list if issubclass(cls, tuple) else next((family for family in _FAMILIES if issubclass(cls, family)), cls)


def plain_values(values: Sequence[Any], classes: set[type], *, as_records: bool) -> tuple[Sequence[Any], set[type]]:
    """The same values in plain classes, and those classes. With `as_records`, a named tuple is a dict."""
    converters = {cls: found for cls in classes if (found := _converter(cls, as_records))}
    if not converters:
        return values, classes
    plain = [converters[type(value)](value) if type(value) in converters else value for value in values]
    found_classes = set(map(type, plain)) - {type(None)}
    if any(issubclass(cls, enum.Enum | np.ndarray) for cls in converters):  # what they held may be of any class
        return plain_values(plain, found_classes, as_records=as_records)
    return plain, found_classes


def _is_subclass(cls: type, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, this cannot be one of its classes."""
    parent = getattr(sys.modules.get(module), name, None)
    return isinstance(parent, type) and issubclass(cls, parent)


def _converter(cls: type, as_records: bool) -> Callable[[Any], Any] | None:
    if cls in _FAMILIES:
        return None
    pandas = sys.modules.get("pandas")
    if pandas and cls in (type(pandas.NA), type(pandas.NaT)):
        return lambda _: None
    if _is_subclass(cls, "pandas", "Timestamp"):
        return _from_timestamp
    if _is_subclass(cls, "pandas", "Series") or _is_subclass(cls, "pandas", "Index"):
        return list
    if as_records and issubclass(cls, tuple) and hasattr(cls, "_asdict"):
        return lambda value: value._asdict()
    return next((convert for parents, convert in _CONVERTERS if issubclass(cls, parents)), None)


def _from_timestamp(value: Any) -> Any:
    """It is a datetime, but may hold more than one can."""
    if not value.nanosecond and 1 <= value.year <= 9999:
        return value
    return pa.scalar(int(value.asm8.view("i8")), pa.timestamp(value.unit, "UTC" if value.tzinfo else None))


def _from_datetime64(value: Any) -> Any:
    item, (unit, step) = value.item(), np.datetime_data(value.dtype)
    if not isinstance(item, int):
        return item
    return pa.scalar(item * step, pa.timestamp(unit)) if unit in _ARROW_UNITS else value


def _from_array(value: Any) -> Any:
    return list(value) if value.ndim else None if np.ma.is_masked(value) else value[()]


def _from_scalar(value: Any) -> Any:
    if not value.is_valid:
        return None
    if isinstance(value, pa.StructScalar):
        return dict(value)
    return list(value.values) if isinstance(value, pa.ListScalar) else value


def _ordered(items: Set[Any]) -> list[Any]:
    """A set's own order changes from one process to the next."""
    try:
        return sorted(items)
    except (TypeError, ArithmeticError):
        return sorted(items, key=repr)


_CONVERTERS: tuple[tuple[Any, Callable[[Any], Any]], ...] = (
    (enum.Enum, lambda value: value.value),
    (np.datetime64, _from_datetime64),
    (np.timedelta64, lambda value: None if np.isnat(value) else value),  # NumPy counts it among the integers
    (np.longdouble, lambda value: float(value) if float(value) == value or value != value else value),
    ((np.bool_, np.integer, np.floating, np.str_, np.bytes_), lambda value: value.item()),
    (np.ndarray, _from_array),
    (pa.Scalar, _from_scalar),
    ((bytearray, memoryview), bytes),
    (Mapping, lambda value: dict(value.items())),
    (Set, _ordered),
    ((range, deque, array, pa.Array, pa.ChunkedArray), list),
)
