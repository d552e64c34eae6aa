"""Fingerprints of rows, by which those that are read again are told from new ones. They are stored."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from .columns import Column, Values, without_idle_zeros

Fingerprints = npt.NDArray[np.bytes_]
Mask = npt.NDArray[np.bool_]

WIDTH = 24
NONE: Fingerprints = np.zeros(0, f"S{WIDTH}")

_CURSOR_BYTES = 8  # the first, which depend on the cursor's value alone
_PRIMITIVES = {type(None), bool, int, float, str, bytes}


def column_tag(column: Column) -> str:
    """Short, so that those of a wide table fit into a checkpoint."""
    return base64.b64encode(_digest((column.name, column.kind), 6)).decode()


def fingerprints(cursor: str, columns: Sequence[tuple[Column, Values]], rows: Mask) -> Fingerprints:
    """Of these rows, as they arrived. So they depend neither on the driver nor on the order of the columns."""
    if not rows.any():
        return NONE
    values = {column.name: _comparable(column, each, rows) for column, each in columns}
    pairs = zip(values[cursor], zip(*(values[name] for name in sorted(values)), strict=True), strict=True)
    digests = (_digest(at, _CURSOR_BYTES) + _digest(row, WIDTH - _CURSOR_BYTES) for at, row in pairs)
    return np.frombuffer(b"".join(digests), NONE.dtype)


class Known:
    """A multiset: of three equal rows, where two were loaded, one is new."""

    def __init__(self, loaded: Fingerprints) -> None:
        self._distinct, self._loaded = np.unique(loaded, return_counts=True)
        self._left, self._cursors = self._loaded.copy(), np.unique(_cursors_of(self._distinct))
        self._strangers = [NONE]

    def __bool__(self) -> bool:
        return bool(len(self._distinct))

    def may_have(self, cursor: Column, values: Values) -> Mask:
        """By the cursor alone, which spares a backlog its fingerprints."""
        each = _comparable(cursor, values, np.ones(len(values), np.bool_))
        found = np.frombuffer(b"".join(_digest(value, _CURSOR_BYTES) for value in each), np.uint64)
        places = np.minimum(np.searchsorted(self._cursors, found), len(self._cursors) - 1)
        return np.asarray(self._cursors[places] == found)

    def take(self, found: Fingerprints) -> Mask:
        """Which of these were loaded."""
        places = np.minimum(np.searchsorted(self._distinct, found), len(self._distinct) - 1)
        (hits,) = np.nonzero(self._distinct[places] == found)
        hits = hits[np.argsort(places[hits], kind="stable")]
        earlier_equals = np.arange(len(hits)) - np.searchsorted(places[hits], places[hits])
        taken = hits[earlier_equals < self._left[places[hits]]]
        np.subtract.at(self._left, places[taken], 1)
        is_known = np.zeros(len(found), np.bool_)
        is_known[taken] = True
        self._strangers.append(found[~is_known])
        return is_known

    def untaken(self) -> Fingerprints:
        return np.repeat(self._distinct, self._left)

    def changes(self) -> tuple[int, int]:
        """How many new rows have the cursor of a loaded row that is gone; and how many, of only such rows."""
        new = _cursors_of(np.concatenate(self._strangers))
        follows = np.isin(new, _cursors_of(self.untaken()))
        replaces = follows & ~np.isin(new, _cursors_of(self._distinct[self._left < self._loaded]))
        return int(follows.sum()), int(replaces.sum())


def _cursors_of(rows: Fingerprints) -> npt.NDArray[np.uint64]:
    return np.ascontiguousarray(rows).view(np.uint64)[:: WIDTH // _CURSOR_BYTES]


def _comparable(column: Column, values: Values, rows: Mask) -> list[Any]:
    if isinstance(values, pa.Array):
        values = values.filter(pa.array(rows))
        return list((without_idle_zeros(values) if column.kind == "decimal" else values).to_pylist())
    kept = [value for value, is_wanted in zip(values, rows.tolist(), strict=True) if is_wanted]
    return kept if set(map(type, kept)) <= _PRIMITIVES else list(map(plain, kept))


def plain(value: Any) -> Any:
    """Without what differs between processes, such as the address in a repr."""
    if type(value) in _PRIMITIVES:
        return value
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, dict):
        return sorted(ascii((plain(key), plain(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(ascii(plain(item)) for item in value)
    if isinstance(value, list | tuple | np.ndarray):
        return [plain(item) for item in value]
    if isinstance(value, Decimal) and value.is_finite():
        return value.as_integer_ratio()
    if getattr(value, "tzinfo", None) and hasattr(value, "timestamp"):
        return str(value.replace(tzinfo=None) - value.utcoffset())
    return str(value)


def _digest(value: Any, size: int) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).digest()
