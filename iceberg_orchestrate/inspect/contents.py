"""The metadata tables of one snapshot: its manifests, files and partitions."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..kernels.arrays import from_stored, nested, numpy_view
from ..spec.manifests import DATA, DELETED, DELETES, EQUALITY_DELETES, POSITION_DELETES, Manifest
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.partitioning import Partition, PartitionField
from ..spec.transforms import VOID
from ..spec.types import OPAQUE, TIMESTAMPS, Primitive
from ..spec.values import from_bytes
from ..storage.file_set import FileSet, StatisticsColumns
from ..storage.manifest_decoding import no_files
from ..storage.manifest_reader import for_manifests, read_all_entries, read_file_set, read_manifest_list
from ..storage.state import TableState
from .columns import INT, LONG, MOMENT, TEXT, Columns, tabulate

_SUMMARY = pa.struct(
    {"contains_null": pa.bool_(), "contains_nan": pa.bool_(), "lower_bound": TEXT, "upper_bound": TEXT}
)
# Spark's name for each count of a column, and ours.
_COUNTS = {
    "column_size": "column_sizes",
    "value_count": "value_counts",
    "null_value_count": "null_counts",
    "nan_value_count": "nan_counts",
}
_SAME_NAMES = (
    "key_metadata",
    "split_offsets",
    "equality_ids",
    "sort_order_id",
    "first_row_id",
    "referenced_data_file",
    "content_offset",
)


def manifests(state: TableState, snapshot: Snapshot | None) -> pa.Table:
    def count(content: int, status: str) -> Callable[[Manifest], int | None]:
        return lambda m: getattr(m, f"{status}_files") if m.content == content else 0

    columns: Columns[Manifest] = {
        "content": (INT, lambda m: m.content),
        "path": (TEXT, lambda m: m.path),
        "length": (LONG, lambda m: m.length),
        "partition_spec_id": (INT, lambda m: m.spec_id),
        "added_snapshot_id": (LONG, lambda m: m.snapshot_id),
        **{
            f"{status}_{word}_files_count": (INT, count(content, status))
            for content, word in ((DATA, "data"), (DELETES, "delete"))
            for status in ("added", "existing", "deleted")
        },
        "partition_summaries": (pa.list_(_SUMMARY), lambda m: _summaries(state.metadata, m)),
    }
    return tabulate(read_manifest_list(state, snapshot), columns)


def files(state: TableState, snapshot: Snapshot | None) -> pa.Table:
    metadata, shape = state.metadata, _PartitionShape.of(state.metadata)

    def describe(manifest: Manifest) -> tuple[pa.Table, list[Partition]]:
        return _files(metadata, shape, read_file_set(state, manifest))

    listed = (m for m in read_manifest_list(state, snapshot) if m.may_have_live_files)
    parts = list(for_manifests(state, describe, listed)) or [_files(metadata, shape, no_files(metadata))]
    table = pa.concat_tables(part for part, _ in parts)
    partitions = [partition for _, each in parts for partition in each]
    return table.add_column(4, "partition", shape.column(partitions)) if shape.members else table


def _files(metadata: TableMetadata, shape: _PartitionShape, held: FileSet) -> tuple[pa.Table, list[Partition]]:
    rows, spec_id = held.live_rows(), held.manifest.spec_id
    statistics = {name: each.take(rows) for name, each in held.statistics().items()}
    content = held.column("content", rows).fill_null(DATA)

    def as_map(name: str) -> pa.Array:
        # Java leaves out the statistics that a delete file lacks, and gives a data file's as empty.
        offsets, keys, values = statistics[name]
        lacking = pa.array((np.diff(offsets) == 0) & (numpy_view(content) != DATA))
        return nested(pa.map_(INT, values.type), [keys, values], offsets, lacking)

    columns = {
        "content": content,
        "file_path": held.column("path", rows),
        "file_format": pc.ascii_upper(held.column("format", rows)),
        "spec_id": pa.repeat(pa.scalar(spec_id, INT), len(rows)),
        "record_count": held.column("record_count", rows),
        "file_size_in_bytes": held.column("size_bytes", rows),
        **{f"{theirs}s": as_map(ours) for theirs, ours in _COUNTS.items()},
        **{name: as_map(name) for name in ("lower_bounds", "upper_bounds")},
        **{name: held.column(name, rows) for name in _SAME_NAMES},
        "content_size_in_bytes": held.column("content_size", rows),
        "readable_metrics": _readable_metrics(metadata, statistics, len(rows)),
    }
    return pa.table(columns), shape.widen(spec_id, held.partitions(rows))


@dataclasses.dataclass
class _Group:
    """The files of one partition, added up by their content."""

    spec_id: int
    last_update: Snapshot | None  # among the snapshots that are kept
    files: Counter[int] = dataclasses.field(default_factory=Counter)
    records: Counter[int] = dataclasses.field(default_factory=Counter)
    size_bytes: Counter[int] = dataclasses.field(default_factory=Counter)


def partitions(state: TableState, snapshot: Snapshot | None) -> pa.Table:
    kept, shape = state.metadata.snapshots, _PartitionShape.of(state.metadata)
    groups: dict[Partition, _Group] = {}
    listed = (m for m in read_manifest_list(state, snapshot) if m.may_have_live_files)
    for manifest, entries in read_all_entries(state, listed):
        live = [entry for entry in entries if entry.status != DELETED]
        for entry, key in zip(live, shape.widen(manifest.spec_id, [e.file.partition for e in live]), strict=True):
            file, update = entry.file, kept.get(entry.snapshot_id)
            group = groups.get(key) or groups.setdefault(key, _Group(file.spec_id, update))
            if update and (group.last_update is None or update.position > group.last_update.position):
                group.spec_id, group.last_update = file.spec_id, update
            group.files[file.content] += 1
            group.records[file.content] += file.record_count
            group.size_bytes[file.content] += file.size_bytes
    columns: Columns[_Group] = {
        **({"spec_id": (INT, lambda g: g.spec_id)} if shape.members else {}),
        "record_count": (LONG, lambda g: g.records[DATA]),
        "file_count": (INT, lambda g: g.files[DATA]),
        "total_data_file_size_in_bytes": (LONG, lambda g: g.size_bytes[DATA]),
        "position_delete_record_count": (LONG, lambda g: g.records[POSITION_DELETES]),
        "position_delete_file_count": (INT, lambda g: g.files[POSITION_DELETES]),
        "equality_delete_record_count": (LONG, lambda g: g.records[EQUALITY_DELETES]),
        "equality_delete_file_count": (INT, lambda g: g.files[EQUALITY_DELETES]),
        "last_updated_at": (MOMENT, lambda g: g.last_update and g.last_update.committed_at),
        "last_updated_snapshot_id": (LONG, lambda g: g.last_update and g.last_update.id),
    }
    keys = sorted(groups, key=lambda key: [(0,) if v is None else (2,) if v != v else (1, v) for v in key])
    table = tabulate((groups[key] for key in keys), columns)
    return table.add_column(0, "partition", shape.column(keys)) if shape.members else table


class _PartitionShape(NamedTuple):
    """One struct for the partitions of all specs: each field that ever was, unless its column has been dropped."""

    members: list[tuple[str, Primitive]]
    positions: Mapping[int, list[int | None]]  # for each spec, where its partitions hold each member

    @staticmethod
    def of(metadata: TableMetadata) -> _PartitionShape:
        names: dict[int, str] = {}
        types: dict[int, Primitive] = {}
        for _, spec in sorted(metadata.specs.items()):
            for field, kind in zip(spec.fields, metadata.partition_types(spec), strict=True):
                if field.source_id in metadata.schema.by_id:
                    names[field.id] = field.name
                    # Format v1 drops a field by making it void, and old files still hold values of the old type.
                    types[field.id] = types.get(field.id, kind) if field.transform == VOID else kind
        numbers = sorted(names)
        places = {spec.id: {f.id: index for index, f in enumerate(spec.fields)} for spec in metadata.specs.values()}
        positions = {spec_id: [place.get(number) for number in numbers] for spec_id, place in places.items()}
        return _PartitionShape([(names[n], types[n]) for n in numbers], positions)

    def widen(self, spec_id: int, partitions: Sequence[Partition]) -> list[Partition]:
        def member(index: int | None, kind: Primitive) -> list[Any]:
            values = [None if index is None else partition[index] for partition in partitions]
            # The values of an unknown transform may be of any type, and are shown as text.
            return [None if value is None else str(value) for value in values] if kind.name == "string" else values

        members = [member(index, kind) for index, (_, kind) in zip(self.positions[spec_id], self.members, strict=True)]
        return list(zip(*members, strict=True)) if members else [()] * len(partitions)

    def column(self, partitions: Sequence[Partition]) -> pa.Array:
        arrays = [
            _partition_values([p[index] for p in partitions], kind) for index, (_, kind) in enumerate(self.members)
        ]
        return pa.StructArray.from_arrays(arrays, [name for name, _ in self.members])


def _partition_values(values: Sequence[Any], kind: Primitive) -> pa.Array:
    """Truncation rounds down, so -9.99 may be filed under -10.00, which has more digits than its column."""
    if kind.name == "decimal":
        digits = max((value.adjusted() + 1 + kind.scale for value in values if value), default=0)
        if digits > kind.precision:
            return pa.array(values, (pa.decimal128 if digits <= 38 else pa.decimal256)(digits, kind.scale))
    return from_stored(values, kind)


def _readable_metrics(metadata: TableMetadata, statistics: StatisticsColumns, count: int) -> pa.Array:
    def bounds(name: str, number: int, kind: Primitive) -> pa.Array:
        found = pa.nulls(count, pa.binary()) if kind.name in OPAQUE else statistics[name].of_field(number)
        distinct = found.dictionary_encode()
        return from_stored([from_bytes(kind, data) for data in distinct.dictionary.to_pylist()], kind).take(
            distinct.indices
        )

    def metrics(number: int, kind: Primitive) -> pa.Array:
        counts = [statistics[name].of_field(number) for name in _COUNTS.values()]
        arrays = [*counts, bounds("lower_bounds", number, kind), bounds("upper_bounds", number, kind)]
        return pa.StructArray.from_arrays(arrays, [*_COUNTS, "lower_bound", "upper_bound"])

    columns = [c for c in metadata.schema.by_id.values() if isinstance(c.field.type, Primitive)]
    columns = sorted((c for c in columns if c.primitive.name != "variant"), key=attrgetter("name"))
    if not columns:
        return pa.nulls(count, pa.struct([]))
    return pa.StructArray.from_arrays([metrics(c.id, c.primitive) for c in columns], [c.name for c in columns])


def _summaries(metadata: TableMetadata, manifest: Manifest) -> list[tuple[Any, ...]] | None:
    if manifest.partitions is None:
        return None
    return [
        (s.contains_null, s.contains_nan, *(_bound_text(metadata, field, b) for b in (s.lower_bound, s.upper_bound)))
        for field, s in zip(metadata.specs[manifest.spec_id].fields, manifest.partitions, strict=False)
    ]


def _bound_text(metadata: TableMetadata, field: PartitionField, bound: bytes | None) -> str:
    """As Java spells it, which is "null" where there is no bound."""
    if bound is None or not field.transform.known:
        return "null" if bound is None else bound.hex()
    source = metadata.source_type(field)
    kind = field.transform.result_type(source)
    text = field.transform.describe(source, from_bytes(kind, bound))
    if kind.name in TIMESTAMPS and "." in text:
        clock, plus, zone = text.partition("+")
        return clock.rstrip("0") + plus + zone
    return text
