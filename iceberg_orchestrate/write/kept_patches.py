"""A caller's data as it was given, kept so that it can be read more than once."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..storage.spill import Block, SpillFile
from .patches import Patch


class KeptPatches:
    """What takes more than `memory_bytes` goes to a temporary file. None is for data that is in memory anyway."""

    def __init__(self, memory_bytes: int | None) -> None:
        self.rows = self.disk_bytes = 0
        self._room = memory_bytes
        self._parts: list[Patch | tuple[Block, dict[tuple[str, ...], Block]]] = []
        self._file = SpillFile()

    def add(self, patch: Patch) -> None:
        self.rows += patch.rows.num_rows
        self._room = None if self._room is None else self._room - patch.rows.nbytes
        if self._room is None or self._room >= 0 or not patch.rows.num_rows:
            self._parts.append(patch)
            return
        for piece in patch.in_pieces():
            self._spill(piece)

    def _spill(self, patch: Patch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, patch.rows.schema) as writer:
            writer.write_table(patch.rows)
        masks = {path: self._file.write(pa.py_buffer(np.packbits(mask))) for path, mask in patch.absent.items()}
        self._parts.append((block := self._file.write(sink.getvalue()), masks))
        self.disk_bytes += block.length

    def __iter__(self) -> Iterator[Patch]:
        for part in self._parts:
            if isinstance(part, Patch):
                yield part
                continue
            rows = pa.ipc.open_stream(self._file.read(part[0])).read_all()
            packed = {path: np.frombuffer(self._file.read(block), np.uint8) for path, block in part[1].items()}
            yield Patch(
                rows, {path: np.unpackbits(bits, count=rows.num_rows).view(bool) for path, bits in packed.items()}
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (list(self),)

    def close(self) -> None:
        self._file.close()


def _kept(patches: list[Patch]) -> KeptPatches:
    kept = KeptPatches(None)
    for patch in patches:
        kept.add(patch)
    return kept
