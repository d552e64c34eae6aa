"""Errors and warnings in a host's words: each setting that a remedy names, as that host's users write it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import IcebergError, Remedy, Spelling


@contextmanager
def in_the_words_of(spell: Spelling, show_warning: Callable[[str], None] | None = None) -> Iterator[None]:
    """Reword what this thread raises and logs. Other threads may be running steps of their own."""
    thread, logger = threading.get_ident(), logging.getLogger("iceberg_orchestrate")

    def reword(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            if isinstance(record.args, tuple):
                record.args = tuple(a.worded(spell) if isinstance(a, Remedy | IcebergError) else a for a in record.args)
            if show_warning and record.levelno >= logging.WARNING:
                show_warning(record.getMessage())
        return True

    logger.addFilter(reword)
    try:
        yield
    except IcebergError as error:
        error.args = (error.worded(spell),)
        raise
    finally:
        logger.removeFilter(reword)
