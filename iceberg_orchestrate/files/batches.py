"""What `read_files` returns: batches to whoever iterates, and more than batches to a write."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import pyarrow as pa

from ..kernels.arrays import Absent

# Finding the absent values can mean parsing the records again, so it is done only on request.
Parts = Generator[tuple[pa.RecordBatch, Callable[[], Absent]], None, None]


@dataclass(frozen=True)
class Purpose:
    """What a write can tell the reader."""

    table: pa.Schema | None = None  # for a caller who gave `read_files` no schema
    is_write: bool = False  # then data without rows makes no guess at its types
    with_absent: bool = False  # then a value that is missing may be one that the table already has


# For the batches that a caller has taken and still holds, by id. A batch has no room for this itself.
_ABSENT: dict[int, Absent] = {}


def absent_from(batch: pa.RecordBatch) -> Absent:
    """The values that its file does not give, if this very batch came from `read_files`."""
    return _ABSENT.get(id(batch), {})


class FileBatches(Iterator[pa.RecordBatch]):
    """Read from the first use on. `on_progress` is told how many rows a write has taken."""

    def __init__(self, read: Callable[[Purpose], Parts]) -> None:
        self._read = read
        self._parts: Parts | None = None
        self._taken = 0  # by the caller, before any write
        self._is_written = False
        self.on_progress: Callable[[int], object] = lambda _: None

    def __next__(self) -> pa.RecordBatch:
        batch, find_absent = next(self._started(Purpose()))
        self._taken += not self._is_written
        if absent := find_absent():
            _ABSENT[id(batch)] = absent
            weakref.finalize(batch, _ABSENT.pop, id(batch))
        return batch

    def close(self) -> None:
        self._started(Purpose()).close()

    def for_write(self, table: pa.Schema | None, *, with_absent: bool) -> Iterator[tuple[pa.RecordBatch, Absent]]:
        """The batches that the caller has not taken; with `with_absent`, each with what its file does not give.

        Every write gets them all, or the retry of a refused write would miss those that the first try had read.
        """
        purpose, done = Purpose() if self._taken else Purpose(table, True, with_absent), 0
        skipped = self._taken if self._is_written else 0
        self._parts, self._is_written = None if self._is_written else self._parts, True
        for batch, find_absent in itertools.islice(self._started(purpose), skipped, None):
            yield batch, find_absent() if with_absent else {}
            self.on_progress(done := done + batch.num_rows)

    def _started(self, purpose: Purpose) -> Parts:
        if self._parts is None:
            self._parts = self._read(purpose)
        return self._parts
