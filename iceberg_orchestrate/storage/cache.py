"""Bounded caches for decoded files. Iceberg never changes a file, so its location identifies its content."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")

_CACHES: list[Cache[Any]] = []


class Cache(Generic[V]):
    """Drops what was used least recently once the weights add up to more than `capacity`.

    Each `with` is on one line: a tracer that raises, as a debugger does on quitting, could stop the line that ends it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()
        _CACHES.append(self)

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._items: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._weight = 0

    def get(self, key: Hashable) -> V | None:
        with self._lock: return self._get(key)  # fmt: skip  # noqa: E701

    def put(self, key: Hashable, value: V, weight: int) -> None:
        with self._lock: self._put(key, value, weight)  # fmt: skip  # noqa: E701

    def _get(self, key: Hashable) -> V | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def _put(self, key: Hashable, value: V, weight: int) -> None:
        if key in self._items or weight > self._capacity:
            return
        self._items[key] = value, weight
        self._weight += weight
        while self._weight > self._capacity and self._items:
            self._weight -= self._items.popitem(last=False)[1][1]


def clear_caches() -> None:
    for cache in _CACHES:
        cache.clear()


if hasattr(os, "register_at_fork"):  # a child must not inherit a lock that another thread holds
    os.register_at_fork(after_in_child=clear_caches)
