"""Taking rows out of data files: by writing the files again without them, or with deletion vectors."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..commit.change import Change
from ..commit.scratch import Scratch
from ..kernels.arrays import Indices
from ..scan.deletes import deleted_positions
from ..scan.planning import FileTask, target_of
from ..scan.reading import read_task
from ..scan.table_scan import count_rows
from ..spec.binding import Bound
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.row_counts import RowCounts
from ..spec.types import ROW_POSITION
from ..storage.data_locations import data_location
from ..storage.parallel import in_parallel
from ..storage.puffin import write_deletion_vectors
from ..storage.state import TableState
from .data_files import Layout, rewritten_fields, write_files

# Under a name of its own, since a table of an earlier release may have a column called _pos.
POSITION = replace(ROW_POSITION, name="orchestrate: position")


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
    """What it takes to remove some rows from one data file."""

    added: tuple[DataFile, ...]
    removed: tuple[DataFile, ...]
    row_count: int


@dataclass(frozen=True)
class Replacement:
    """The editor of a delete or an overwrite: the rows that pass the filter go, and `files` come."""

    bound: Bound
    files: tuple[DataFile, ...]
    scratch: Scratch
    mode_property: str | None

    def examine(self, state: TableState, tasks: Sequence[FileTask]) -> list[Removal | None]:
        return remove_rows(state, _find_rows(state, tasks, self.bound), self.scratch, self.mode_property)

    def assemble(self, state: TableState, findings: Sequence[Removal]) -> Change:
        counts = RowCounts(sum(file.record_count for file in self.files), 0, sum(r.row_count for r in findings))
        return change_of(findings, self.files, counts)


def change_of(removals: Sequence[Removal], files: Sequence[DataFile], counts: RowCounts) -> Change:
    added = (*(file for removal in removals for file in removal.added), *files)
    return Change(added, tuple(file for removal in removals for file in removal.removed), summary=counts.tags())


def _find_rows(state: TableState, tasks: Sequence[FileTask], bound: Bound) -> list[Hit | None]:
    """Only the filter's columns are read, and nothing at all of a file that metadata settles."""

    def search(task: FileTask) -> Hit | None:
        if task.all_match:
            return Hit(task, None)
        found = [rows.column(0).to_numpy() for rows in read_task(state, task, (POSITION,), bound)]
        return Hit(task, np.concatenate(found)) if found else None

    threads = state.storage.data_threads(state.metadata.location) if not all(t.all_match for t in tasks) else 1
    return list(in_parallel(search, tasks, threads))


def uses_vectors(metadata: TableMetadata, mode_property: str | None) -> bool:
    """`mode_property` may ask for merge-on-read, which is honoured in format v3: we write no position delete files."""
    return metadata.format_version > 2 and metadata.properties.get(mode_property or "", "").lower() == "merge-on-read"


def remove_rows(
    state: TableState, hits: Sequence[Hit | None], scratch: Scratch, mode_property: str | None
) -> list[Removal | None]:
    """One for each hit, in order."""
    metadata, partial = state.metadata, []
    for task, positions, survivors in filter(None, hits):
        gone = positions
        if positions is not None and len(earlier := deleted_positions(state, task)):
            gone = np.union1d(positions, earlier)
        if gone is not None and len(gone) < task.record_count:
            partial.append(_Partial(task, gone, survivors))
    by_vectors, written = uses_vectors(metadata, mode_property), []
    if partial and by_vectors:
        location = scratch.add(data_location(metadata, f"00000-0-{uuid.uuid4()}-00001-deletes.puffin"))
        vectors = write_deletion_vectors(state.storage, location, [(part.task.file, part.gone) for part in partial])
        written = [[vector] for vector in vectors]
    elif partial:
        written = _rewrite_without(Layout.of(state, scratch, rewritten_fields(metadata)), partial)
    new_files = {part.task.path: files for part, files in zip(partial, written, strict=True)}

    def removal(task: FileTask, positions: Indices | None) -> Removal:
        count = count_rows(state, task._replace(all_match=True)) if positions is None else len(positions)
        stays = by_vectors and task.path in new_files
        removed = (*own_deletes(task), *(() if stays else (task.file,)))
        return Removal(tuple(new_files.get(task.path, ())), removed, count)

    return [hit and removal(hit.task, hit.positions) for hit in hits]


def own_deletes(task: FileTask) -> list[DataFile]:
    """The delete files that are about this data file alone, and so go when it goes."""
    return [delete.file for delete in task.deletes if target_of(delete.file) == task.path]


def _rewrite_without(layout: Layout, partial: list[_Partial]) -> list[list[DataFile]]:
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

    return list(in_parallel(rewrite, partial, threads))
