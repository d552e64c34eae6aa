"""Taking rows out of data files: by writing the files again without them, or with deletion vectors."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..commit.loop import Scratch
from ..scan.deletes import deleted_positions
from ..scan.planning import FileTask, target_of
from ..scan.reading import read_task
from ..scan.table_scan import count_rows
from ..spec.arrays import Indices
from ..spec.binding import Bound
from ..spec.manifests import DataFile
from ..spec.types import ROW_POSITION
from ..storage.metadata_files import data_folder
from ..storage.parallel import in_parallel
from ..storage.puffin import write_deletion_vectors
from ..storage.state import TableState
from .data_files import Layout, rewritten_fields, write_files


class Hit(NamedTuple):
    task: FileTask
    positions: Indices | None  # sorted; None for every row that is still live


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


def remove_rows(state: TableState, hits: Sequence[Hit], scratch: Scratch, mode_property: str | None) -> Removal:
    """`mode_property` may ask for merge-on-read, which is honoured in format v3: we write no position delete files."""
    metadata = state.metadata
    count = sum(
        count_rows(state, task._replace(all_match=True)) if positions is None else len(positions)
        for task, positions in hits
    )
    partial: list[tuple[FileTask, Indices]] = []
    removed = [file for task, _ in hits for file in own_deletes(task)]
    for task, positions in hits:
        gone = None if positions is None else np.union1d(positions, deleted_positions(state, task))
        if gone is None or len(gone) == task.record_count:
            removed.append(task.file)
        else:
            partial.append((task, gone))
    if not partial:
        return Removal((), tuple(removed), count)
    if metadata.format_version > 2 and metadata.properties.get(mode_property or "", "").lower() == "merge-on-read":
        location = scratch.add(f"{data_folder(metadata)}/00000-0-{uuid.uuid4()}-00001-deletes.puffin")
        vectors = write_deletion_vectors(state.storage, location, [(task.file, gone) for task, gone in partial])
        return Removal(tuple(vectors), tuple(removed), count)
    rewritten = _rewrite_without(Layout.of(state, scratch, rewritten_fields(metadata)), partial)
    return Removal(tuple(rewritten), (*removed, *(task.file for task, _ in partial)), count)


def own_deletes(task: FileTask) -> list[DataFile]:
    """The delete files that are about this data file alone, and so go when it goes."""
    return [delete.file for delete in task.deletes if target_of(delete.file) == task.path]


def _rewrite_without(layout: Layout, partial: list[tuple[FileTask, Indices]]) -> list[DataFile]:
    threads = min(layout.threads, len(partial))
    each = layout.shared_by(threads)

    def rewrite(item: tuple[FileTask, Indices]) -> list[DataFile]:
        file = item[0].file
        survivors = read_task(layout.state, item[0], layout.fields, without=item[1])
        if file.spec_id != layout.state.metadata.spec.id:
            return write_files(each, survivors)
        in_order = file.sort_order_id == layout.sort_order_id
        return write_files(replace(each, ordering=None) if in_order else each, survivors, partition=file.partition)

    return [file for files in in_parallel(rewrite, partial, threads) for file in files]
