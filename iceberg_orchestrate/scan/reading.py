"""The live rows of planned files: deletes applied, then the filter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..kernels.arrays import Indices, marked, table_of, values_of
from ..kernels.row_filter import matches
from ..spec.arrow_types import arrow_schema
from ..spec.binding import ALWAYS, Bound, columns_of
from ..spec.pruning import NONE, Bounds, judge_bounds
from ..spec.types import Column, Field
from ..storage.batches import BATCH_BYTES
from ..storage.parallel import in_parallel
from ..storage.state import TableState
from .deletes import deleted_keys, deleted_positions, key_fields
from .file_reader import read_file
from .planning import FileTask
from .projection import narrow

# A stream starts on the next files early, unless they are large on disk: those would be fetched a row group at a time.
_READ_AHEAD_BYTES = 64 << 20  # of decoded rows, for all those files together
_SMALL_FILE_BYTES = 4 << 20
_LEAST_BATCH_BYTES = 1 << 20


def read_task(
    state: TableState,
    task: FileTask,
    fields: tuple[Field, ...],
    bound: Bound = ALWAYS,
    *,
    only: Indices | None = None,
    without: Indices | None = None,
    bounded: bool = True,
    batch_bytes: int = BATCH_BYTES,
) -> Iterator[pa.Table]:
    """`only` and `without` are sorted positions in the file."""
    bound = ALWAYS if task.all_match else bound
    gone, keys = deleted_positions(state, task), deleted_keys(state, task)
    if without is not None:
        gone = np.union1d(gone, without) if len(gone) else without
    # The filter needs its columns whole, even where only part of a struct was asked for.
    by_name = {f.name: f for f in (*fields, *key_fields(columns_of(bound)))}
    needed = (*by_name.values(), *key_fields(column for key in keys for column in key.columns))
    judge = judge_bounds(bound)

    def wanted(start: int, length: int, bounds_of: Callable[[Column], Bounds]) -> bool:
        return (only is None or len(_within(only, start, length)) > 0) and judge(bounds_of) != NONE

    for start, rows in read_file(state, task.entry, needed, wanted, batch_bytes if bounded else None):
        keep: Any = None
        if bound is not ALWAYS or len(gone) or keys or only is not None:
            keep = matches(bound, rows)
            if only is not None:
                keep = keep & marked(_within(only, start, len(keep)), len(keep))
            keep = np.require(keep, requirements="W")
            keep[_within(gone, start, len(keep))] = False
            for columns, index in keys:
                keep[index.find([values_of(rows, column) for column in columns])[0]] = False
        if needed != fields:
            kept = [narrow(rows.column(f.name), by_name[f.name], f) for f in fields]
            rows = table_of(kept, arrow_schema(fields), rows.num_rows)
        if keep is not None and not keep.all():
            rows = rows.filter(keep) if fields else table_of([], rows.schema, int(keep.sum()))
        if rows.num_rows:
            yield rows


def read_tasks(
    state: TableState,
    tasks: Iterable[FileTask],
    fields: tuple[Field, ...],
    bound: Bound = ALWAYS,
    bounded: bool = True,
    memory_bytes: int = _READ_AHEAD_BYTES,
) -> Iterator[pa.Table]:
    """All rows in order. With `bounded`, about `memory_bytes` of them are held, whatever the files are like."""
    threads = state.storage.data_threads(state.metadata.location)
    share = min(BATCH_BYTES, max(memory_bytes // (threads + 1), _LEAST_BATCH_BYTES))

    def start(task: FileTask) -> Iterable[pa.Table]:
        if not bounded:
            return list(read_task(state, task, fields, bound, bounded=False))
        if task.size_bytes > _SMALL_FILE_BYTES:
            return read_task(state, task, fields, bound, batch_bytes=max(share, min(BATCH_BYTES, memory_bytes // 2)))
        return _started(read_task(state, task, fields, bound, batch_bytes=share), share // 2)

    for rows in in_parallel(start, tasks, threads):
        yield from rows


def _started(tables: Iterator[pa.Table], size_bytes: int) -> Iterator[pa.Table]:
    """The same tables, of which the first are read now, until they take this much."""
    first = []
    while size_bytes > 0 and (rows := next(tables, None)) is not None:
        first.append(rows)
        size_bytes -= rows.get_total_buffer_size()
    return itertools.chain((first.pop(0) for _ in range(len(first))), tables)  # popped, to be freed


def _within(positions: Indices, start: int, length: int) -> Indices:
    first, last = np.searchsorted(positions, [start, start + length])
    return positions[first:last] - start
