"""Which files a compaction rewrites, as units of plain values that can be sent anywhere."""

from __future__ import annotations

import heapq
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, get_args

from ..errors import InvalidArgument, Remedy, Setting, require_choice
from ..run import CompactionStrategy
from ..scan.planning import FileTask, plan_files, target_of
from ..spec.binding import ALWAYS, Bound
from ..spec.manifests import DATA, PartitionKey
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.partitioning import SortOrder, build_sort_order
from ..spec.transforms import IDENTITY
from ..spec.values import NAN, from_bytes, to_bytes
from ..storage.manifest_reader import read_manifest_list
from ..storage.state import TableState
from ..write.data_files import target_file_bytes

STRATEGIES = get_args(CompactionStrategy)

_SMALL, _LARGE = 0.75, 1.8  # of the target size, as in Java
_TARGETS_PER_GROUP = 20  # a larger partition is bin-packed in several groups, so that workers can share it
_MAX_ZORDER_COLUMNS = 8


@dataclass(frozen=True)
class CompactionOptions:
    strategy: str = "binpack"
    sort_by: tuple[str, ...] = ()
    target_file_size_bytes: int | None = None
    min_input_files: int = 2
    min_deleted_ratio: float = 0.0
    branch: str = "main"

    def __post_init__(self) -> None:
        require_choice("compaction strategy", self.strategy, STRATEGIES)
        if self.strategy == "binpack" and self.sort_by:
            raise InvalidArgument(
                "sort_by has no effect with the strategy binpack.",
                Remedy(
                    "Give {} or {} with {}.",
                    Setting("strategy", "sort"),
                    Setting("strategy", "zorder"),
                    Setting("sort_by"),
                ),
            )
        if self.min_input_files < 1 or (self.target_file_size_bytes is not None and self.target_file_size_bytes < 1):
            raise InvalidArgument("min_input_files and target_file_size_bytes must be positive. Correct them.")

    def target_bytes(self, metadata: TableMetadata) -> int:
        return self.target_file_size_bytes or target_file_bytes(metadata)

    def order(self, metadata: TableMetadata) -> SortOrder:
        order = build_sort_order(self.sort_by, metadata.schema) if self.sort_by else metadata.sort_order
        if self.strategy == "sort" and not order.fields:
            raise InvalidArgument("The table has no sort order to compact by.", Remedy("Give {}.", Setting("sort_by")))
        plain = all(f.transform == IDENTITY for f in order.fields)
        if self.strategy == "zorder" and not (plain and 0 < len(self.sort_by) <= _MAX_ZORDER_COLUMNS):
            raise InvalidArgument(
                f"Z-order needs sort_by with 1 to {_MAX_ZORDER_COLUMNS} plain column names. Pass them."
            )
        return order

    def mark(self, metadata: TableMetadata) -> str:
        """The first digits of the UUID in a clustered file's name. By them a later run knows that it has no work."""
        return f"{zlib.crc32(repr((self.strategy, self.order(metadata).to_json()['fields'])).encode()):08x}"


@dataclass(frozen=True)
class FileGroup:
    """Files of one partition that are rewritten together, and committed or dropped together."""

    spec_id: int
    partition: tuple[str | None, ...]  # the hex of each value's bytes
    paths: tuple[str, ...]
    size_bytes: int

    @staticmethod
    def of(metadata: TableMetadata, tasks: Sequence[FileTask]) -> FileGroup:
        first = tasks[0].file
        spec = metadata.specs[first.spec_id]
        spec.require_known_transforms()
        values = zip(metadata.partition_types(spec), first.partition, strict=True)
        partition = tuple(None if value is None else to_bytes(kind, value).hex() for kind, value in values)
        return FileGroup(spec.id, partition, tuple(t.path for t in tasks), sum(t.size_bytes for t in tasks))

    def partition_key(self, metadata: TableMetadata) -> PartitionKey:
        texts = zip(metadata.partition_types(metadata.specs[self.spec_id]), self.partition, strict=True)
        values = (None if text is None else from_bytes(kind, bytes.fromhex(text)) for kind, text in texts)
        return self.spec_id, tuple(value if value == value else NAN for value in values)


@dataclass(frozen=True)
class CompactionUnit:
    """A share of a compaction. It holds no credentials, and can be pickled or sent as JSON."""

    table_uuid: str
    options: CompactionOptions
    groups: tuple[FileGroup, ...]

    @property
    def file_count(self) -> int:
        return sum(len(group.paths) for group in self.groups)

    @property
    def size_bytes(self) -> int:
        return sum(group.size_bytes for group in self.groups)

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = _as_lists(asdict(self))
        return document

    @staticmethod
    def from_json(document: dict[str, Any]) -> CompactionUnit:
        options = CompactionOptions(**document["options"] | {"sort_by": tuple(document["options"]["sort_by"])})
        groups = (
            FileGroup(g["spec_id"], tuple(g["partition"]), tuple(g["paths"]), g["size_bytes"])
            for g in document["groups"]
        )
        return CompactionUnit(document["table_uuid"], options, tuple(groups))


def _as_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_lists(item) for key, item in value.items()}
    return [_as_lists(item) for item in value] if isinstance(value, tuple | list) else value


def files_to_consider(
    state: TableState, head: Snapshot | None, options: CompactionOptions, bound: Bound = ALWAYS
) -> list[FileTask]:
    """Where only its size could call for a file's rewrite, the files of a good size are left out."""
    if options.strategy != "binpack" or any(m.content != DATA for m in read_manifest_list(state, head)):
        return plan_files(state, head, bound)
    target = options.target_bytes(state.metadata)
    return plan_files(state, head, bound, range(math.ceil(target * _SMALL), math.floor(target * _LARGE) + 1))


def is_small(task: FileTask, target_bytes: int) -> bool:
    return task.size_bytes < target_bytes * _SMALL


def choose_groups(
    metadata: TableMetadata, tasks: Sequence[FileTask], options: CompactionOptions
) -> list[list[FileTask]]:
    """Only rewrites that gain something, so that compacting the result again finds nothing."""
    target = options.target_bytes(metadata)
    mark = options.mark(metadata)
    by_partition: dict[PartitionKey, list[FileTask]] = defaultdict(list)
    for task in tasks:
        by_partition[task.file.partition_key].append(task)
    groups: list[list[FileTask]] = []
    for files in by_partition.values():
        rows = sum(task.record_count for task in files)

        def must_rewrite(task: FileTask, rows: int = rows) -> bool:
            too_large = task.size_bytes > max(target * _LARGE, 1 << 16) and task.record_count > 1
            burdened = bool(task.deletes) and _deleted_ratio(task, rows) >= options.min_deleted_ratio
            return too_large or burdened or task.file.spec_id != metadata.spec.id

        chosen = [task for task in files if must_rewrite(task) or is_small(task, target)]
        fewer = math.ceil(sum(task.size_bytes for task in chosen) / target) < len(chosen)
        worthwhile = any(map(must_rewrite, chosen)) or (fewer and len(chosen) >= options.min_input_files)
        if options.strategy == "binpack":
            groups += _bounded(chosen, target * _TARGETS_PER_GROUP) if worthwhile else []
            continue
        writes = {task.path.rpartition("/")[2][:44] for task in files}  # 00000-0-<uuid>
        if worthwhile or len(writes) > 1 or not writes.pop().startswith(f"00000-0-{mark}"):
            groups.append(files)
    return groups


def _deleted_ratio(task: FileTask, rows_in_partition: int) -> float:
    """Exact for deletes that name the file; the others are taken to be spread evenly over the partition."""
    shares = (
        delete.file.record_count / max(task.record_count if target_of(delete.file) else rows_in_partition, 1)
        for delete in task.deletes
    )
    return sum(shares)


def _bounded(tasks: list[FileTask], limit_bytes: int) -> Iterator[list[FileTask]]:
    """Equal shares, so that the last is not a stub."""
    total = sum(task.size_bytes for task in tasks)
    share = total / math.ceil(max(total, 1) / limit_bytes)
    group: list[FileTask] = []
    size = 0
    for task in tasks:
        if size >= share:
            yield group
            group, size = [], 0
        group.append(task)
        size += task.size_bytes
    yield group


def into_units(
    metadata: TableMetadata, groups: Sequence[Sequence[FileTask]], options: CompactionOptions, max_units: int
) -> list[CompactionUnit]:
    """Units of about equal size."""
    if max_units < 1:
        raise InvalidArgument(f"max_units={max_units} is not a positive number. Give 1 or more.")
    shares: list[tuple[int, int, list[FileGroup]]] = [(0, number, []) for number in range(min(max_units, len(groups)))]
    for group in sorted((FileGroup.of(metadata, tasks) for tasks in groups), key=lambda group: -group.size_bytes):
        size, number, members = shares[0]
        members.append(group)
        heapq.heapreplace(shares, (size + group.size_bytes, number, members))
    return [CompactionUnit(metadata.uuid, options, tuple(members)) for _, _, members in shares if members]
