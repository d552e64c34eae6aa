"""The data of a table's first write, kept so that it can be read more than once."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from typing import IO

import pyarrow as pa

from ..errors import StorageError
from ..kernels.common_types import common_schema
from ..write.patches import Patch

MEMORY_BYTES = 32 << 20
DISK_BYTES = 4 << 30


class Held:
    """The start of a stream, which is all of it unless it outgrows the room on disk. Close it after the write."""

    def __init__(self) -> None:
        self.schema = pa.schema([])  # holds every part
        self.rows = 0
        self._in_memory: list[Patch] = []
        self._file: IO[bytes] | None = None
        self._sizes: list[int] = []  # of the parts in the file

    def fill(self, patches: Iterator[Patch], *, may_spill: bool) -> None:
        """What there is no room for stays in `patches`."""
        memory, disk = MEMORY_BYTES, min(DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        for patch in patches:
            rows = patch.rows
            if rows.num_rows and not self.rows:  # the parts before had no rows, so their types may be guesses
                self.schema = rows.schema
            elif rows.num_rows or not self.rows:
                self.schema = common_schema(self.schema, rows.schema) if len(self.schema) else rows.schema
            if not rows.num_rows:
                continue
            self.rows += rows.num_rows
            memory -= rows.nbytes if may_spill else 0
            if memory >= 0:
                self._in_memory.append(patch)
            elif (disk := disk - self._spill(rows)) < 0:
                return

    def __iter__(self) -> Iterator[Patch]:
        yield from self._in_memory
        if self._file:
            self._file.seek(0)
            for size in self._sizes:
                yield Patch(pa.ipc.open_stream(self._file.read(size)).read_all())

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _spill(self, rows: pa.Table) -> int:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            writer.write_table(rows)
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._sizes.append(self._file.write(sink.getvalue()))
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"The rows of a new table could not be kept in {tempfile.gettempdir()}: {error}. Free some space "
                "there, or set TMPDIR."
            ) from error
        return self._sizes[-1]
