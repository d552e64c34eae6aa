"""Bringing each partition's rows together, in order, within a memory budget.

Rows that do not fit are spilled to a temporary file as sorted runs. So each partition is written once, at the end,
in files of full size, however its rows were spread over the input.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from ..kernels.sizes import ONE_ARRAY_BYTES, fits_one_array
from ..spec.partitioning import Partition
from ..storage.chunks import drained, pieces, weight
from ..storage.parallel import cpu_count, in_parallel
from ..storage.spill import Block, SpillFile
from .ordering import Ordering

Splitter = Callable[[pa.Table], list[tuple[Partition, pa.Table]]]

_FEW_ROWS = 10_000  # cheaper to copy together than to encode chunk by chunk, unless they are wide
_FEW_BYTES = 8 << 20
_STEP_BYTES = 4 << 20  # the most that a merge takes of a run at once
_PIECE_BYTES = ONE_ARRAY_BYTES // 8  # fits one array even as a list of booleans


class Shuffle:
    def __init__(self, schema: pa.Schema, ordering: Ordering | None, memory_bytes: int) -> None:
        self._schema, self._ordering, self._memory_bytes = schema, ordering, memory_bytes
        self._held: dict[Partition, list[pa.Table]] = defaultdict(list)
        self._runs: dict[Partition, list[list[Block]]] = defaultdict(list)
        self._file = SpillFile()
        self._may_copy_any = False  # then no partition needs weighing, which takes as long as the copy
        # A merge holds about two blocks of each run.
        self._block_bytes = min(max(memory_bytes // 512, 1 << 14), _STEP_BYTES)

    def close(self) -> None:
        self._file.close()

    def fill(self, tables: Iterable[pa.Table], split: Splitter, hold_all: bool) -> list[Partition]:
        """Take in all rows, and return their partitions. `hold_all` is for rows that are in memory anyway."""
        held_bytes, threads = 0, min(cpu_count(), 4)
        piece_bytes = min(self._memory_bytes // (4 if hold_all else 8 * threads), _PIECE_BYTES)
        for size, parts in in_parallel(lambda rows: (weight(rows), split(rows)), pieces(tables, piece_bytes), threads):
            for partition, rows in parts:
                self._held[partition].append(rows)
            held_bytes += size + 200 * len(parts) * len(self._schema)
            if held_bytes > self._memory_bytes // 2 and not hold_all:
                self._spill()
                held_bytes = 0
        if self._runs:
            self._spill()
        self._may_copy_any = hold_all and held_bytes <= self._memory_bytes * 2
        return list(self._runs or self._held)

    def rows_of(self, partition: Partition) -> Iterator[pa.Table]:
        """A partition's rows, once. Different partitions may be read on different threads."""
        if not self._runs:
            return map(self._joined_if_few, self._sorted(drained(self._held[partition])))
        runs = self._runs[partition]
        if self._ordering is None or len(runs) == 1:
            return (self._read(block) for run in runs for block in run)
        # A block is at least one row, so with very wide rows or very many runs, some runs are merged beforehand.
        while (count := self._mergeable(runs)) < len(runs):
            runs = [*runs[count:], self._write(self._merge(runs[:count]))]
        return self._merge(runs)

    def _sorted(self, rows: pa.Table) -> Iterator[pa.Table]:
        ordering = self._ordering
        if ordering is None:
            return iter([rows])
        if weight(rows) <= _PIECE_BYTES or all(map(fits_one_array, rows.columns)):
            return iter([rows.take(ordering.indices(rows))])
        parts = (part.take(ordering.indices(part)) for part in pieces([rows], _PIECE_BYTES))
        return _merged([pieces([part], _STEP_BYTES) for part in parts], ordering)

    def _mergeable(self, runs: list[list[Block]]) -> int:
        """How many of the first runs one merge has room for."""
        room = min(max(self._memory_bytes // 2, _FEW_BYTES), ONE_ARRAY_BYTES // 2)
        needed = np.cumsum([max(block.plain_length for block in run) for run in runs])
        return max(2, int(np.searchsorted(needed, room, side="right")))

    def _merge(self, runs: list[list[Block]]) -> Iterator[pa.Table]:
        assert self._ordering
        # A step of the merge may pass on only what it holds of one run, so it takes several blocks if there is room.
        share = min(max(self._memory_bytes // 8, _FEW_BYTES) // len(runs), _STEP_BYTES)

        def steps(run: list[Block]) -> Iterator[pa.Table]:
            places = np.cumsum([block.plain_length for block in run]) // max(share, 1)
            for _, blocks in itertools.groupby(zip(places, run, strict=True), key=lambda pair: pair[0]):
                yield pa.concat_tables([self._read(block) for _, block in blocks])

        return _merged(list(map(steps, runs)), self._ordering)

    def _spill(self) -> None:
        def write(partition: Partition) -> tuple[Partition, list[Block]]:
            return partition, self._write(self._sorted(drained(self._held[partition])))

        for partition, run in in_parallel(write, list(self._held), cpu_count()):
            self._runs[partition].append(run)
        self._held.clear()

    def _write(self, tables: Iterable[pa.Table]) -> list[Block]:
        return [block for rows in pieces(tables, self._block_bytes) for block in self._file.write_rows(rows)]

    def _read(self, block: Block) -> pa.Table:
        return self._file.read_rows(block, self._schema)

    def _joined_if_few(self, rows: pa.Table) -> pa.Table:
        if rows.num_rows >= _FEW_ROWS or rows.column(0).num_chunks == 1:
            return rows
        return rows.combine_chunks() if self._may_copy_any or weight(rows) < _FEW_BYTES else rows


def _merged(runs: list[Iterator[pa.Table]], ordering: Ordering) -> Iterator[pa.Table]:
    """Merge sorted runs a block at a time. Whatever sorts before the least of the blocks' last rows is final."""
    fronts = {run: next(run) for run in runs}
    full = {run: front.num_rows for run, front in fronts.items()}
    while fronts:
        # Firsts come before lasts, so that the stable sort puts a run's first row before an equal last one.
        ends = [f.slice(0, 1) for f in fronts.values()] + [f.slice(f.num_rows - 1) for f in fronts.values()]
        order = ordering.indices(pa.concat_tables(ends)).to_numpy()
        cut, waiting = int(np.argmax(order >= len(fronts))), list(fronts)
        limiting = waiting[order[cut] - len(fronts)]
        involved = [waiting[index] for index in order[:cut] if waiting[index] is not limiting] + [limiting]
        rows = pa.concat_tables([fronts[run] for run in involved])
        ranked = ordering.indices(rows).to_numpy()
        final = ranked[: int(np.flatnonzero(ranked == rows.num_rows - 1)[0]) + 1]
        yield rows.take(final)
        starts = np.cumsum([fronts[run].num_rows for run in involved])
        taken = np.bincount(np.searchsorted(starts, final, side="right"), minlength=len(involved))
        for run, count in zip(involved, taken, strict=True):
            fronts[run] = fronts[run].slice(count)
            if fronts[run].num_rows <= full[run] // 2 and (more := next(run, None)) is not None:
                fronts[run], full[run] = pa.concat_tables([fronts[run], more]).combine_chunks(), more.num_rows
            if not fronts[run].num_rows:
                del fronts[run]
