"""Rows that may not fit in memory: kept in a temporary file, and given back a few keys at a time."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from ..errors import StorageError
from ..kernels.hashing import Hashes
from ..kernels.sizes import ONE_ARRAY_BYTES
from .chunks import drained, pieces, weight

Hasher = Callable[[pa.Table], Hashes]

_BITS = 8
_BUCKETS = 1 << _BITS
_LEVELS = 4  # what shares 32 bits of its hash is most likely one key, which no further level would split
_PIECE_BYTES = 8 << 20
_MAX_BYTES = ONE_ARRAY_BYTES // 4  # whatever the budget, so that each column fits one array


class Block(NamedTuple):
    offset: int
    length: int
    plain_length: int


class SpillFile:
    """Compressed buffers in a file without a name, which goes when this object does. Threads may share it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()

    def write(self, plain: pa.Buffer) -> Block:
        data = pa.compress(plain, "lz4")
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="iceberg-spill-")  # noqa: SIM115
                    weakref.finalize(self, _close, self._file)
                block = Block(self._file.seek(0, os.SEEK_END), data.size, plain.size)
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Could not spill rows to {tempfile.gettempdir()}: {error}. Free space there, or set TMPDIR."
            ) from None
        return block

    def read(self, block: Block) -> pa.Buffer:
        assert self._file
        with self._lock:
            self._file.seek(block.offset)
            data = self._file.read(block.length)
        return pa.decompress(data, block.plain_length, "lz4")

    def write_rows(self, rows: pa.Table) -> list[Block]:
        return [self.write(batch.serialize()) for batch in rows.combine_chunks().to_batches()]

    def read_rows(self, block: Block, schema: pa.Schema) -> pa.Table:
        return pa.Table.from_batches([pa.ipc.read_record_batch(self.read(block), schema)])

    def close(self) -> None:
        if self._file:
            _close(self._file)


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # a full disk refuses the last bytes again
        file.close()


class Buckets:
    """Tables of one schema. Once they take more than `memory_bytes`, they go to disk, grouped by their hashes.

    They can be read any number of times. Rows with one hash keep their order. Threads may add to it at once.
    """

    def __init__(self, schema: pa.Schema, hasher: Hasher, memory_bytes: int, level: int = 0) -> None:
        self.schema, self._hasher, self._level = schema, hasher, level
        self._memory_bytes = min(memory_bytes, _MAX_BYTES)
        self._held: list[pa.Table] = []
        self._held_bytes = self.size_bytes = 0
        self._blocks: list[list[Block]] = [[] for _ in range(_BUCKETS)]
        self._file, self._lock = SpillFile(), threading.Lock()

    def add(self, rows: pa.Table) -> None:
        for piece in pieces([rows], min(_PIECE_BYTES, max(self._memory_bytes, 1 << 16))):
            with self._lock:
                size = weight(piece)
                self._held.append(piece)
                self._held_bytes, self.size_bytes = self._held_bytes + size, self.size_bytes + size
                if self._held_bytes > self._memory_bytes:
                    self._spill()

    def __iter__(self) -> Iterator[pa.Table]:
        yield from self._tables(range(_BUCKETS))
        yield from self._held

    def in_pieces(self) -> Iterator[pa.Table]:
        """All rows, in tables that are neither tiny nor huge."""
        return pieces(self, _PIECE_BYTES)

    def _spill(self) -> None:
        if not self._held:
            return
        shift = np.uint64(64 - _BITS * (self._level + 1))
        numbers = np.concatenate([(self._hasher(piece) >> shift).astype(np.uint8) for piece in self._held])
        rows, self._held_bytes = drained(self._held).take(np.argsort(numbers, kind="stable")), 0
        start = 0
        for blocks, count in zip(self._blocks, np.bincount(numbers).tolist(), strict=False):
            blocks += self._file.write_rows(rows.slice(start, count)) if count else []
            start += count

    def _tables(self, numbers: range) -> Iterator[pa.Table]:
        return (self._file.read_rows(block, self.schema) for number in numbers for block in self._blocks[number])

    def _split(self, numbers: range) -> Buckets:
        finer = Buckets(self.schema, self._hasher, self._memory_bytes, self._level + 1)
        for rows in self._tables(numbers):
            finer.add(rows)
        return finer


def in_groups(sides: Sequence[Buckets], group_bytes: int) -> Iterator[list[pa.Table]]:
    """A table of each side at a time, of about `group_bytes` together. All rows with one hash are in one group."""
    group_bytes = min(group_bytes, _MAX_BYTES)
    if sum(side.size_bytes for side in sides) <= group_bytes:
        yield [_joined(side, iter(side)) for side in sides]
        return
    for side in sides:
        side._spill()
    sizes = [sum(block.plain_length for side in sides for block in side._blocks[n]) for n in range(_BUCKETS)]
    start = 0
    while start < _BUCKETS:
        end = start + max(1, int(np.searchsorted(np.cumsum(sizes[start:]), group_bytes, side="right")))
        numbers, size, start = range(start, end), sum(sizes[start:end]), end
        if size > group_bytes and sides[0]._level + 1 < _LEVELS:
            yield from in_groups([side._split(numbers) for side in sides], group_bytes)
        elif size:
            yield [_joined(side, side._tables(numbers)) for side in sides]


def _joined(side: Buckets, tables: Iterator[pa.Table]) -> pa.Table:
    parts = list(tables) or [pa.Table.from_arrays([pa.nulls(0, f.type) for f in side.schema], schema=side.schema)]
    return drained(parts).combine_chunks()
