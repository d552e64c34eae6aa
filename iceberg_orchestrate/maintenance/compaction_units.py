"""Running one unit of a compaction. It writes files and commits nothing, so it is safe to run twice or to kill."""

from __future__ import annotations

import base64
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ..commit.scratch import Scratch
from ..errors import CommitConflict, UnsafeOperation
from ..scan.deletes import key_fields
from ..scan.planning import FileTask, plan_partitions
from ..scan.reading import read_tasks
from ..scan.table_scan import count_rows
from ..spec.binding import ALWAYS
from ..spec.manifests import DataFile
from ..spec.metadata import TableMetadata
from ..spec.types import Field
from ..storage.manifest_reader import decode_files
from ..storage.manifest_writer import encode_files
from ..storage.parallel import in_parallel
from ..storage.state import TableState
from ..write.data_files import Layout, rewritten_fields, write_files
from ..write.ordering import Sorted, ZOrdered
from .compaction_plan import CompactionOptions, CompactionUnit, FileGroup
from .results import Progress, no_progress


@dataclass(frozen=True)
class RewrittenGroup:
    group: FileGroup
    sequence_number: int  # of the snapshot that was read
    inputs: tuple[tuple[str, int | None, tuple[str, ...]], ...]  # each file's path, first row id and deletes
    outputs: tuple[DataFile, ...]


@dataclass(frozen=True)
class CompactedUnit:
    unit: CompactionUnit
    rewritten: tuple[RewrittenGroup, ...]

    def to_json(self, metadata: TableMetadata) -> dict[str, Any]:
        groups = [
            {
                "index": self.unit.groups.index(done.group),
                "sequence_number": done.sequence_number,
                "inputs": [[path, first_row_id, list(deletes)] for path, first_row_id, deletes in done.inputs],
                "outputs": base64.b64encode(encode_files(metadata, done.outputs)).decode(),
            }
            for done in self.rewritten
        ]
        return {"unit": self.unit.to_json(), "rewritten": groups}

    @staticmethod
    def from_json(document: dict[str, Any], metadata: TableMetadata) -> CompactedUnit:
        unit = CompactionUnit.from_json(document["unit"])
        groups = (
            RewrittenGroup(
                unit.groups[done["index"]],
                done["sequence_number"],
                tuple((path, first_row_id, tuple(deletes)) for path, first_row_id, deletes in done["inputs"]),
                decode_files(metadata, base64.b64decode(done["outputs"])),
            )
            for done in document["rewritten"]
        )
        return CompactedUnit(unit, tuple(groups))


def delete_name(file: DataFile) -> str:
    return f"{file.path}#{file.content_offset or 0}"


def run_unit(
    state: TableState, unit: CompactionUnit, scratch: Scratch, progress: Progress = no_progress
) -> CompactedUnit:
    """It reads the branch's head, not the snapshot that was planned on, which may be expired by now."""
    metadata = state.metadata
    if metadata.uuid != unit.table_uuid:
        raise CommitConflict(f"This unit was planned for another table than {state.name}. Plan the compaction again.")
    head = metadata.existing_head(unit.options.branch)
    live = {t.path: t for t in plan_partitions(state, head, (group.partition_key(metadata) for group in unit.groups))}
    layout = Layout.of(state, scratch, rewritten_fields(metadata))
    threads = max(1, min(layout.threads, len(unit.groups)))
    layout = replace(layout.shared_by(threads), target_bytes=unit.options.target_bytes(metadata))

    def rewrite(group: FileGroup) -> RewrittenGroup | None:
        tasks = [live[path] for path in group.paths if path in live]
        if head is None or not tasks:
            return None
        inputs = tuple((t.path, t.file.first_row_id, tuple(delete_name(d.file) for d in t.deletes)) for t in tasks)
        return RewrittenGroup(group, head.sequence_number, inputs, _rewrite(layout, tasks, unit.options))

    rewritten, done = [], 0
    for group, result in zip(unit.groups, in_parallel(rewrite, unit.groups, threads), strict=True):
        rewritten += [result] if result else []
        done += len(group.paths)
        progress("rewriting files", done, unit.file_count)
    return CompactedUnit(unit, tuple(rewritten))


def _rewrite(layout: Layout, tasks: Sequence[FileTask], options: CompactionOptions) -> tuple[DataFile, ...]:
    state, first = layout.state, tasks[0].file
    metadata = state.metadata
    expected = sum(count_rows(state, task) for task in tasks)

    def read(fields: tuple[Field, ...]) -> Iterator[pa.Table]:
        return read_tasks(state, tasks, fields, ALWAYS, True, layout.memory_bytes // 4)

    if options.strategy != "binpack":
        order = options.order(metadata)
        columns = [metadata.schema.by_id[f.source_id] for f in order.fields]
        ordering = (
            Sorted.of(order, metadata.schema)
            if options.strategy == "sort"
            else ZOrdered.sampled(columns, read(key_fields(columns)), expected)
        )
        follows_table = options.strategy == "sort" and order == metadata.sort_order
        write_id = options.mark(metadata) + str(uuid.uuid4())[8:]
        layout = replace(
            layout, ordering=ordering, write_id=write_id, sort_order_id=layout.sort_order_id * follows_table
        )
    partition = first.partition if first.spec_id == metadata.spec.id else None
    outputs = write_files(layout, read(layout.fields), partition=partition)
    if (written := sum(file.record_count for file in outputs)) != expected:
        raise UnsafeOperation(
            f"Compacting {first.path} and its neighbours gave {written:,} rows where {expected:,} are live, so nothing "
            "was committed. Check those files with another engine."
        )
    return tuple(outputs)
