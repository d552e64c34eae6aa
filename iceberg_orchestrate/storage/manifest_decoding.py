"""From a manifest's bytes to its entries: as a FileSet or, where they are few, as objects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from ..errors import CorruptFile
from ..kernels.arrays import numpy_view
from ..spec.manifests import DATA, DELETED, Entry, Manifest, Statistics
from ..spec.metadata import TableMetadata
from ..spec.types import Primitive
from .avro import Container
from .collector import collector_paused
from .file_set import FileSet, MapColumn, StatisticsColumns, entries_from, partitions_from
from .native_avro import native_columns

C = TypeVar("C")

_INT, _LONG, _TEXT, _BYTES = pa.int32(), pa.int64(), pa.string(), pa.binary()
# For each field of Entry and DataFile, the ids that lead to it, and its type.
_FIELDS = {
    "status": ("0", _INT),
    "snapshot_id": ("1", _LONG),
    "sequence_number": ("3", _LONG),
    "file_sequence_number": ("4", _LONG),
    "path": ("2.100", _TEXT),
    "format": ("2.101", _TEXT),
    "record_count": ("2.103", _LONG),
    "size_bytes": ("2.104", _LONG),
    "content": ("2.134", _INT),
    "key_metadata": ("2.131", _BYTES),
    "split_offsets": ("2.132", pa.list_(_LONG)),
    "equality_ids": ("2.135", pa.list_(_INT)),
    "sort_order_id": ("2.140", _INT),
    "first_row_id": ("2.142", _LONG),
    "referenced_data_file": ("2.143", _TEXT),
    "content_offset": ("2.144", _LONG),
    "content_size": ("2.145", _LONG),
}
_REQUIRED = ("status", "path", "format", "record_count", "size_bytes")
_PARTITION = "2.102."
# For each field of Statistics, its id, the id of its keys, and the type of its values. Theirs is the next id.
_MAPS = {
    "column_sizes": ("108", 117, _LONG),
    "value_counts": ("109", 119, _LONG),
    "null_counts": ("110", 121, _LONG),
    "nan_counts": ("137", 138, _LONG),
    "lower_bounds": ("125", 126, _BYTES),
    "upper_bounds": ("128", 129, _BYTES),
}
_MAP_IDS = frozenset(number for number, _, _ in _MAPS.values())
_MAP_COLUMNS = {f"2.{number}" for number in _MAP_IDS}
_PAIRS = [(number, itemgetter(str(key), str(key + 1))) for number, key, _ in _MAPS.values()]


class Decoded(NamedTuple):
    columns: dict[str, pa.Array]
    partition: dict[str, pa.Array]  # by field id, in the file's order
    statistics: StatisticsColumns | None


@contextmanager
def decoding(location: str) -> Iterator[None]:
    try:
        with collector_paused():
            yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"field {error} is missing" if isinstance(error, KeyError) else error
        raise CorruptFile(f"{location} is not a valid manifest file: {problem}. Restore it, or roll back.") from None


def decode_entries(metadata: TableMetadata, manifest: Manifest, container: Container) -> list[Entry]:
    with decoding(container.location):
        if not (records := container.records()):
            return []
        lists, partition = _lists(records)
        if _assigns_row_ids(manifest):
            lists["first_row_id"] = _row_ids(manifest, lists.__getitem__)
        statistics = [Statistics(*(dict(map(pair, r["2"].get(n) or ())) for n, pair in _PAIRS)) for r in records]
        partitions = partitions_from(_in_spec_order(metadata, manifest, partition), len(records))
        return entries_from(manifest, lists, partitions, statistics)


def decode_columns(container: Container, with_statistics: bool, natively: bool) -> Decoded:
    with decoding(container.location):
        arrays = native_columns(container, lambda n: with_statistics or n not in _MAP_COLUMNS) if natively else None
        if arrays is None:
            records = container.records(without=frozenset() if with_statistics else _MAP_IDS)
            return _from_records(records, with_statistics)
        columns = {
            name: _cast(arrays[ids], kind) if ids in arrays else pa.nulls(container.count, kind)
            for name, (ids, kind) in _FIELDS.items()
        }
        if lacking := next((name for name in _REQUIRED if columns[name].null_count), None):
            raise KeyError(_FIELDS[lacking][0].removeprefix("2."))
        partition = {ids.removeprefix(_PARTITION): a for ids, a in arrays.items() if ids.startswith(_PARTITION)}
        maps = ((name, _map_of_array(arrays, container.count, *each)) for name, each in _MAPS.items())
        return Decoded(columns, partition, dict(maps) if with_statistics else None)


def file_set(
    metadata: TableMetadata, manifest: Manifest, decoded: Decoded, statistics: Callable[[], StatisticsColumns]
) -> FileSet:
    columns = dict(decoded.columns)
    with decoding(manifest.path):
        if _assigns_row_ids(manifest):
            columns["first_row_id"] = pa.array(_row_ids(manifest, lambda name: columns[name].to_pylist()), _LONG)
        return FileSet(manifest, columns, _in_spec_order(metadata, manifest, decoded.partition), statistics)


def no_files(metadata: TableMetadata) -> FileSet:
    columns = {name: pa.nulls(0, kind) for name, (_, kind) in _FIELDS.items()}
    statistics = {name: _map_of_array({}, 0, *each) for name, each in _MAPS.items()}
    partition = [(kind, pa.nulls(0)) for kind in metadata.partition_types(metadata.spec)]
    return FileSet(Manifest("", 0, metadata.spec.id, DATA, 0, 0, 0), columns, partition, lambda: statistics)


def _lists(records: Sequence[Any]) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
    """A list of values for each field, and for each member of the partition."""
    files = [record["2"] for record in records]
    lists = {}
    for name, (ids, _) in _FIELDS.items():
        holders, key = (files, ids[2:]) if ids.startswith("2.") else (records, ids)
        lists[name] = [holder[key] for holder in holders] if key in holders[0] else [None] * len(holders)
        if name in _REQUIRED and None in lists[name]:
            raise KeyError(key)
    return lists, {key: [file["102"][key] for file in files] for key in files[0]["102"]}


def _from_records(records: Sequence[Any], with_statistics: bool) -> Decoded:
    lists, partition = _lists(records)

    def map_column(number: str, key: int, kind: pa.DataType) -> MapColumn:
        maps = [record["2"].get(number) or () for record in records]
        # One pass over the pairs, which are most of a manifest and far larger than the processor's cache.
        flat = list(chain.from_iterable(map(itemgetter(str(key), str(key + 1)), chain.from_iterable(maps))))
        keys, values = flat[::2], flat[1::2]
        return MapColumn(np.cumsum([0, *map(len, maps)]), pa.array(keys, _INT), pa.array(values, kind))

    return Decoded(
        {name: pa.array(lists[name], kind) for name, (_, kind) in _FIELDS.items()},
        {key: pa.array(values) for key, values in partition.items()},
        {name: map_column(*each) for name, each in _MAPS.items()} if with_statistics else None,
    )


def _map_of_array(arrays: Mapping[str, pa.Array], count: int, number: str, key: int, kind: pa.DataType) -> MapColumn:
    if (array := arrays.get(f"2.{number}")) is None:
        return MapColumn(np.zeros(count + 1, np.int64), pa.nulls(0, _INT), pa.nulls(0, kind))
    offsets = numpy_view(array.offsets)
    pairs = array.values[: offsets[-1]]
    return MapColumn(offsets, _cast(pairs.field(f"f{key}"), _INT), _cast(pairs.field(f"f{key + 1}"), kind))


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    return array if array.type == kind else array.cast(kind)


def _in_spec_order(metadata: TableMetadata, manifest: Manifest, members: Mapping[str, C]) -> list[tuple[Primitive, C]]:
    """Old writers give the members of a partition no ids."""
    spec, in_order = metadata.specs[manifest.spec_id], list(members.values())
    return [
        (kind, members[str(f.id)] if str(f.id) in members else in_order[index])
        for index, (f, kind) in enumerate(zip(spec.fields, metadata.partition_types(spec), strict=True))
    ]


def _assigns_row_ids(manifest: Manifest) -> bool:
    return manifest.first_row_id is not None and manifest.content == DATA


def _row_ids(manifest: Manifest, values_of: Callable[[str], list[Any]]) -> list[int | None]:
    """Live files without a first row id take the manifest's ids in turn."""
    filled, following = [], manifest.first_row_id
    for status, first, count in zip(*map(values_of, ("status", "first_row_id", "record_count")), strict=True):
        if first is None and status != DELETED:
            first, following = following, following + count
        filled.append(first)
    return filled
