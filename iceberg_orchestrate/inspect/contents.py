"""The metadata tables of one snapshot: its manifests, files and partitions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import pyarrow as pa

from ..kernels.arrays import from_stored
from ..spec.manifests import DATA, DELETES, EQUALITY_DELETES, POSITION_DELETES, DataFile, Entry, Manifest
from ..spec.metadata import Snapshot, TableMetadata
from ..spec.partitioning import Partition, PartitionField
from ..spec.transforms import VOID
from ..spec.types import OPAQUE, TIMESTAMPS, Primitive
from ..spec.values import from_bytes
from ..storage.manifest_reader import live_entries, read_manifest_list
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
    def statistics(name: str, kind: pa.DataType) -> tuple[pa.DataType, Callable[[DataFile], Any]]:
        # Java leaves out the statistics that a delete file lacks, and gives a data file's as empty.
        return pa.map_(INT, kind), lambda f: list(getattr(f, name).items()) or ([] if f.content == DATA else None)

    columns: Columns[DataFile] = {
        "content": (INT, lambda f: f.content),
        "file_path": (TEXT, lambda f: f.path),
        "file_format": (TEXT, lambda f: f.format),
        "spec_id": (INT, lambda f: f.spec_id),
        "record_count": (LONG, lambda f: f.record_count),
        "file_size_in_bytes": (LONG, lambda f: f.size_bytes),
        **{f"{theirs}s": statistics(ours, LONG) for theirs, ours in _COUNTS.items()},
        **{name: statistics(name, pa.binary()) for name in ("lower_bounds", "upper_bounds")},
        "key_metadata": (pa.binary(), lambda f: f.key_metadata),
        "split_offsets": (pa.list_(LONG), lambda f: f.split_offsets),
        "equality_ids": (pa.list_(INT), lambda f: f.equality_ids),
        "sort_order_id": (INT, lambda f: f.sort_order_id),
        "first_row_id": (LONG, lambda f: f.first_row_id),
        "referenced_data_file": (TEXT, lambda f: f.referenced_data_file),
        "content_offset": (LONG, lambda f: f.content_offset),
        "content_size_in_bytes": (LONG, lambda f: f.content_size),
    }
    live = [entry.file for entry in live_entries(state, read_manifest_list(state, snapshot))]
    table = tabulate(live, columns).append_column("readable_metrics", _readable_metrics(state.metadata, live))
    shape = _PartitionShape.of(state.metadata)
    return table.add_column(4, "partition", shape.column(list(map(shape.widen, live)))) if shape.members else table


class _Group(NamedTuple):
    entries: list[Entry]
    spec_id: int
    last_update: Snapshot | None  # among the snapshots that are kept


def partitions(state: TableState, snapshot: Snapshot | None) -> pa.Table:
    kept, shape = state.metadata.snapshots, _PartitionShape.of(state.metadata)
    by_partition: dict[Partition, list[Entry]] = defaultdict(list)
    for entry in live_entries(state, read_manifest_list(state, snapshot)):
        by_partition[shape.widen(entry.file)].append(entry)

    def group(entries: list[Entry]) -> _Group:
        newest = max(entries, key=lambda e: kept[e.snapshot_id].position if e.snapshot_id in kept else (-1, 0))
        return _Group(entries, newest.file.spec_id, kept.get(newest.snapshot_id))

    def total(content: int, measure: Callable[[DataFile], int] = lambda _: 1) -> Callable[[_Group], int]:
        return lambda g: sum(measure(entry.file) for entry in g.entries if entry.file.content == content)

    records = attrgetter("record_count")
    columns: Columns[_Group] = {
        **({"spec_id": (INT, lambda g: g.spec_id)} if shape.members else {}),
        "record_count": (LONG, total(DATA, records)),
        "file_count": (INT, total(DATA)),
        "total_data_file_size_in_bytes": (LONG, total(DATA, attrgetter("size_bytes"))),
        "position_delete_record_count": (LONG, total(POSITION_DELETES, records)),
        "position_delete_file_count": (INT, total(POSITION_DELETES)),
        "equality_delete_record_count": (LONG, total(EQUALITY_DELETES, records)),
        "equality_delete_file_count": (INT, total(EQUALITY_DELETES)),
        "last_updated_at": (MOMENT, lambda g: g.last_update and g.last_update.committed_at),
        "last_updated_snapshot_id": (LONG, lambda g: g.last_update and g.last_update.id),
    }
    keys = sorted(by_partition, key=lambda key: [(0,) if v is None else (2,) if v != v else (1, v) for v in key])
    table = tabulate((group(by_partition[key]) for key in keys), columns)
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

    def widen(self, file: DataFile) -> Partition:
        values = (None if index is None else file.partition[index] for index in self.positions[file.spec_id])
        # The values of an unknown transform may be of any type, and are shown as text.
        pairs = zip(values, self.members, strict=True)
        return tuple(str(v) if kind.name == "string" and v is not None else v for v, (_, kind) in pairs)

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


def _readable_metrics(metadata: TableMetadata, live: Sequence[DataFile]) -> pa.Array:
    def bounds(name: str, number: int, kind: Primitive) -> pa.Array:
        found = (None if kind.name in OPAQUE else getattr(file, name).get(number) for file in live)
        return from_stored([None if data is None else from_bytes(kind, data) for data in found], kind)

    def metrics(number: int, kind: Primitive) -> pa.Array:
        counts = [pa.array([getattr(file, name).get(number) for file in live], LONG) for name in _COUNTS.values()]
        arrays = [*counts, bounds("lower_bounds", number, kind), bounds("upper_bounds", number, kind)]
        return pa.StructArray.from_arrays(arrays, [*_COUNTS, "lower_bound", "upper_bound"])

    columns = [c for c in metadata.schema.by_id.values() if isinstance(c.field.type, Primitive)]
    columns = sorted((c for c in columns if c.primitive.name != "variant"), key=attrgetter("name"))
    if not columns:
        return pa.nulls(len(live), pa.struct([]))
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
