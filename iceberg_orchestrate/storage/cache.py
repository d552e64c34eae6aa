"""Bounded caches for decoded files. Iceberg never changes a file, so its location identifies its content."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")

_BYTES_PER_ITEM = 400  # its key, and its place in the cache
_CACHES: list[Cache[Any]] = []


class Cache(Generic[V]):
    """Holds at most `capacity_bytes`, and makes room by dropping items at random.

    Plans read a table's manifests in the same order every time. To drop what was used least recently would be to drop
    each one just before it is needed, as soon as the table is a little larger than the cache.

    Each `with` is on one line: a tracer that raises, as a debugger does on quitting, could stop the line that ends it.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._chance = random.Random(0)
        self.clear()
        _CACHES.append(self)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[Hashable, V] = {}
        self._sizes: list[tuple[Hashable, int]] = []
        self._bytes = 0

    def get(self, key: Hashable) -> V | None:
        return self._values.get(key)

    def put(self, key: Hashable, value: V, size_bytes: int) -> None:
        with self._lock: self._put(key, value, size_bytes + _BYTES_PER_ITEM)  # fmt: skip  # noqa: E701

    def _put(self, key: Hashable, value: V, size: int) -> None:
        if key in self._values or size > self._capacity:
            return
        sizes = self._sizes
        while sizes and self._bytes + size > self._capacity:
            index = self._chance.randrange(len(sizes))
            sizes[index], sizes[-1] = sizes[-1], sizes[index]
            dropped, freed = sizes.pop()
            self._bytes -= freed
            self._values.pop(dropped, None)
        sizes.append((key, size))
        self._bytes += size
        self._values[key] = value


def clear_caches() -> None:
    for cache in _CACHES:
        cache.clear()


if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(after_in_child=clear_caches)
