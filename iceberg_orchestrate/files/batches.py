"""What `read_files` returns: batches to whoever iterates, and more than batches to a write."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import pyarrow as pa

from ..spec.arrays import Absent

# Finding the absent values can mean parsing the records again, so it is done only on request.
Parts = Generator[tuple[pa.RecordBatch, Callable[[], Absent]], None, None]


@dataclass(frozen=True)
class Purpose:
    """What a write can tell the reader."""

    table: pa.Schema | None = None  # for a caller who gave `read_files` no schema
    is_write: bool = False  # then data without rows makes no guess at its types
    with_absent: bool = False  # then a value that is missing may be one that the table already has


class FileBatches(Iterator[pa.RecordBatch]):
    """Read once, from the first use on. `on_progress` is told how many rows a write has taken."""

    def __init__(self, read: Callable[[Purpose], Parts]) -> None:
        self._read = read
        self._parts: Parts | None = None
        self.on_progress: Callable[[int], object] = lambda _: None

    def __next__(self) -> pa.RecordBatch:
        return next(self._started(Purpose()))[0]

    def close(self) -> None:
        self._started(Purpose()).close()

    def for_write(self, table: pa.Schema | None, *, with_absent: bool) -> Iterator[tuple[pa.RecordBatch, Absent]]:
        """The remaining batches. With `with_absent`, each comes with the values that its file does not give."""
        done = 0
        for batch, find_absent in self._started(Purpose(table, True, with_absent)):
            yield batch, find_absent() if with_absent else {}
            self.on_progress(done := done + batch.num_rows)

    def _started(self, purpose: Purpose) -> Parts:
        if self._parts is None:
            self._parts = self._read(purpose)
        return self._parts
