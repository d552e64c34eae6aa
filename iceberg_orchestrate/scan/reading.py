"""The live rows of planned files: deletes applied, then the filter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from ..spec.arrays import Indices, marked, table_of, values_of
from ..spec.arrow_types import arrow_schema
from ..spec.binding import ALWAYS, Bound, columns_of
from ..spec.pruning import NONE, Bounds, judge_bounds
from ..spec.row_filter import matches
from ..spec.types import Column, Field
from ..storage.parallel import in_parallel
from ..storage.state import TableState
from .deletes import deleted_keys, deleted_positions, key_fields
from .file_reader import read_file
from .planning import FileTask
from .projection import narrow

# A stream reads files below both limits ahead, and whole; it reads larger ones a batch at a time.
_SMALL_FILE_BYTES = 4 << 20
_SMALL_FILE_ROWS = 131_072


def read_task(
    state: TableState,
    task: FileTask,
    fields: tuple[Field, ...],
    bound: Bound = ALWAYS,
    *,
    only: Indices | None = None,
    without: Indices | None = None,
    bounded: bool = True,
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

    for start, rows in read_file(state, task.entry, needed, wanted, bounded):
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
    state: TableState, tasks: Iterable[FileTask], fields: tuple[Field, ...], bound: Bound = ALWAYS, bounded: bool = True
) -> Iterator[pa.Table]:
    """All rows in order. With `bounded`, memory does not grow with the number or size of the files."""

    def start(task: FileTask) -> Iterable[pa.Table]:
        rows = read_task(state, task, fields, bound, bounded=bounded)
        is_large = task.size_bytes > _SMALL_FILE_BYTES or task.record_count > _SMALL_FILE_ROWS
        return rows if bounded and is_large else list(rows)

    for rows in in_parallel(start, tasks, state.storage.data_threads(state.metadata.location)):
        yield from rows


def _within(positions: Indices, start: int, length: int) -> Indices:
    first, last = np.searchsorted(positions, [start, start + length])
    return positions[first:last] - start
