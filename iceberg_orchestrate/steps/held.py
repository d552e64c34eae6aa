"""The data of a table's first write, kept so that it can be read more than once."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator

import pyarrow as pa

from ..kernels.common_types import common_schema
from ..write.kept_patches import KeptPatches
from ..write.patches import Patch

MEMORY_BYTES = 32 << 20
DISK_BYTES = 4 << 30


class Held(KeptPatches):
    """The start of a stream, which is all of it unless it outgrows the room on disk. Close it after the write."""

    def __init__(self, *, may_spill: bool) -> None:
        super().__init__(MEMORY_BYTES if may_spill else None)
        self.schema = pa.schema([])  # holds every part

    def fill(self, patches: Iterator[Patch]) -> None:
        """What there is no room for stays in `patches`."""
        room = min(DISK_BYTES, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        for patch in patches:
            rows = patch.rows
            if rows.num_rows and not self.rows:  # the parts before had no rows, so their types may be guesses
                self.schema = rows.schema
            elif rows.num_rows or not self.rows:
                self.schema = common_schema(self.schema, rows.schema) if len(self.schema) else rows.schema
            if rows.num_rows:
                self.add(patch)
            if self.disk_bytes > room:
                return
