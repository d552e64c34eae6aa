"""Taking rows out of data files: by writing the files again without them, or with deletion vectors."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..commit.loop import Scratch
from ..scan.deletes import deleted_positions
from ..scan.planning import FileTask, target_of
from ..scan.reading import read_task
from ..scan.table_scan import count_rows
from ..spec.arrays import Indices
from ..spec.binding import Bound
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.types import ROW_POSITION
from ..storage.metadata_files import data_folder
from ..storage.parallel import in_parallel
from ..storage.puffin import write_deletion_vectors
from ..storage.state import TableState
from .data_files import Layout, rewritten_fields, write_files


class Hit(NamedTuple):
    task: FileTask
    positions: Indices | None  # sorted; None for every row that is still live
    survivors: pa.Table | None = None  # the file's other live rows, if the caller has had to read them anyway


class _Partial(NamedTuple):
    task: FileTask
    gone: Indices  # with the rows that were deleted before
    survivors: pa.Table | None


@dataclass(frozen=True)
class Removal:
    added: tuple[DataFile, ...]
    removed: tuple[DataFile, ...]
    row_count: int


def find_rows(state: TableState, tasks: Sequence[FileTask], bound: Bound) -> list[Hit]:
    """Only the filter's columns are read, and nothing at all of a file that metadata settles."""

    def search(task: FileTask) -> Hit | None:
        if task.all_match:
            return Hit(task, None)
        found = [rows.column(0).to_numpy() for rows in read_task(state, task, (ROW_POSITION,), bound)]
        return Hit(task, np.concatenate(found)) if found else None

    threads = state.storage.data_threads(state.metadata.location) if not all(t.all_match for t in tasks) else 1
    return [hit for hit in in_parallel(search, tasks, threads) if hit]


def uses_vectors(metadata: TableMetadata, mode_property: str | None) -> bool:
    """`mode_property` may ask for merge-on-read, which is honoured in format v3: we write no position delete files."""
    return metadata.format_version > 2 and metadata.properties.get(mode_property or "", "").lower() == "merge-on-read"


def remove_rows(state: TableState, hits: Sequence[Hit], scratch: Scratch, mode_property: str | None) -> Removal:
    metadata = state.metadata
    count = sum(
        count_rows(state, task._replace(all_match=True)) if positions is None else len(positions)
        for task, positions, _ in hits
    )
    partial: list[_Partial] = []
    removed = [file for hit in hits for file in own_deletes(hit.task)]
    for task, positions, survivors in hits:
        gone = None if positions is None else np.union1d(positions, deleted_positions(state, task))
        if gone is None or len(gone) == task.record_count:
            removed.append(task.file)
        else:
            partial.append(_Partial(task, gone, survivors))
    if not partial:
        return Removal((), tuple(removed), count)
    if uses_vectors(metadata, mode_property):
        location = scratch.add(f"{data_folder(metadata)}/00000-0-{uuid.uuid4()}-00001-deletes.puffin")
        vectors = write_deletion_vectors(state.storage, location, [(part.task.file, part.gone) for part in partial])
        return Removal(tuple(vectors), tuple(removed), count)
    rewritten = _rewrite_without(Layout.of(state, scratch, rewritten_fields(metadata)), partial)
    return Removal(tuple(rewritten), (*removed, *(part.task.file for part in partial)), count)


def own_deletes(task: FileTask) -> list[DataFile]:
    """The delete files that are about this data file alone, and so go when it goes."""
    return [delete.file for delete in task.deletes if target_of(delete.file) == task.path]


def _rewrite_without(layout: Layout, partial: list[_Partial]) -> list[DataFile]:
    threads = min(layout.threads, len(partial))
    each = layout.shared_by(threads)

    def rewrite(part: _Partial) -> list[DataFile]:
        task, gone, held = part
        file = task.file
        survivors = read_task(layout.state, task, layout.fields, without=gone) if held is None else [held]
        if file.spec_id != layout.state.metadata.spec.id:
            return write_files(each, survivors)
        in_order = file.sort_order_id == layout.sort_order_id
        return write_files(replace(each, ordering=None) if in_order else each, survivors, partition=file.partition)

    return [file for files in in_parallel(rewrite, partial, threads) for file in files]
