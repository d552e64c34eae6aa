"""Work on threads. Pools live for one call, so that a forked worker never inherits a dead one."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")


def cpu_count() -> int:
    return int(pa.cpu_count())


def in_parallel(function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 0) -> Iterator[R]:
    """Like `map`, with at most one item in hand beyond those being worked on. Nothing runs on after an error.

    With `ahead`, that many more may be started while an earlier one is still awaited.
    """
    remaining = iter(items)
    first = list(itertools.islice(remaining, 2 if threads > 1 else 0))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, remaining))
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="iceberg")
    try:
        pending = deque(pool.submit(function, first.pop(0)) for _ in range(2))
        for item in remaining:
            pending.append(pool.submit(function, item))
            del item
            if len(pending) > threads + ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
