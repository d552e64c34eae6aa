"""Pausing Python's garbage collector."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes many objects and no cycles. The collector would walk them all, again and again."""
    collecting = gc.isenabled()
    try:
        if collecting:  # or it could be turned off just after another thread has ended its pause, and stay so
            gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
