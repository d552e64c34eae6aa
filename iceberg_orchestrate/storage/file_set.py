"""A manifest's entries as Arrow columns. Python objects are built only for the rows that are asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import repeat
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from ..kernels.arrays import Indices, arrow_view, numpy_view
from ..spec.manifests import ADDED, DATA, DELETED, STATISTICS, DataFile, Entry, Manifest, Statistics
from ..spec.partitioning import Partition
from ..spec.types import FLOATS, Primitive
from ..spec.values import NAN, from_bytes
from .collector import collector_paused

_FORMATS = {name: name for name in ("PARQUET", "ORC", "AVRO", "PUFFIN")}  # so that entries share one string


class MapColumn(NamedTuple):
    """One kind of statistic, for many files. The pairs of file `n` lie from `offsets[n]` up to `offsets[n + 1]`."""

    offsets: Indices
    keys: pa.Array
    values: pa.Array

    @property
    def nbytes(self) -> int:
        return int(self.offsets.nbytes + self.keys.get_total_buffer_size() + self.values.get_total_buffer_size())

    def of_field(self, field_id: int) -> pa.Array:
        """Each file's value for one column of the table, or null."""
        places = np.flatnonzero(numpy_view(self.keys) == field_id)
        chosen = np.full(len(self.offsets) - 1, -1)
        chosen[np.searchsorted(self.offsets, places, "right") - 1] = places
        return self.values.take(arrow_view(chosen, valid=chosen >= 0))

    def of_file(self, row: int) -> dict[int, Any]:
        start, end = self.offsets[row : row + 2].tolist()
        if start == end:
            return {}
        return dict(zip(self.keys[start:end].to_pylist(), self.values[start:end].to_pylist(), strict=True))

    def take(self, rows: Indices) -> MapColumn:
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        places = arrow_view(np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1]))
        return MapColumn(offsets, self.keys.take(places), self.values.take(places))


StatisticsColumns: TypeAlias = Mapping[str, MapColumn]  # by the names of the fields of Statistics


@dataclass(frozen=True, eq=False)
class FileSet:
    """The entries of one manifest. Statistics are most of it, so they are decoded only when something needs them."""

    manifest: Manifest
    columns: Mapping[str, pa.Array]  # by the names of the fields of Entry and DataFile
    partition_columns: Sequence[tuple[Primitive, pa.Array]]
    statistics: Callable[[], StatisticsColumns]

    def __len__(self) -> int:
        return len(self.columns["status"])

    def live_rows(self) -> Indices:
        return np.flatnonzero(numpy_view(self.columns["status"]) != DELETED)

    def column(self, name: str, rows: Indices) -> pa.Array:
        """`rows` are ascending here and below, and none is there twice."""
        return _taken(self.columns[name], rows)

    def partitions(self, rows: Indices) -> list[Partition]:
        return partitions_from([(kind, _listed(_taken(a, rows))) for kind, a in self.partition_columns], len(rows))

    def entries(self, rows: Indices | None = None) -> list[Entry]:
        chosen = np.arange(len(self)) if rows is None else rows
        if not len(chosen):
            return []
        with collector_paused():
            lists = {name: _listed(self.column(name, chosen)) for name in self.columns}
            deferred = map(_DeferredStatistics, repeat(_Chosen(self.statistics, chosen)), range(len(chosen)))
            return entries_from(self.manifest, lists, self.partitions(chosen), deferred)


def entries_from(
    manifest: Manifest, lists: Mapping[str, list[Any]], partitions: list[Partition], statistics: Iterable[Statistics]
) -> list[Entry]:
    """Entries from a list for each field, with what they inherit from the manifest's row in the manifest list."""
    statuses, own = lists["status"], manifest.sequence_number
    inherited = [own if status == ADDED or own == 0 else None for status in statuses]
    fields: dict[str, Iterable[Any]] = {
        **lists,
        "format": [_FORMATS.get(name) or name.upper() for name in lists["format"]],
        "spec_id": repeat(manifest.spec_id),
        "partition": partitions,
        "content": [content or DATA for content in lists["content"]],
        "statistics": statistics,
    }
    files = map(partial(tuple.__new__, DataFile), zip(*(fields[name] for name in DataFile._fields), strict=False))
    columns = (
        statuses,
        [number or manifest.snapshot_id for number in lists["snapshot_id"]],
        [(other or 0) if n is None else n for n, other in zip(lists["sequence_number"], inherited, strict=True)],
        [other if n is None else n for n, other in zip(lists["file_sequence_number"], inherited, strict=True)],
        files,
    )
    return list(map(partial(tuple.__new__, Entry), zip(*columns, strict=True)))


def partitions_from(columns: Sequence[tuple[Primitive, list[Any]]], count: int) -> list[Partition]:
    if not columns:
        return [()] * count
    return list(zip(*(_stored_values(kind, values) for kind, values in columns), strict=True))


def _stored_values(kind: Primitive, values: list[Any]) -> list[Any]:
    if kind.name == "decimal":
        return [None if value is None else from_bytes(kind, value) for value in values]
    if kind.name == "uuid":
        return [bytes.fromhex(value.replace("-", "")) if isinstance(value, str) else value for value in values]
    return [value if value == value else NAN for value in values] if kind.name in FLOATS else values


def _taken(array: pa.Array, rows: Indices) -> pa.Array:
    return array if len(rows) == len(array) else array.take(arrow_view(rows))


def _listed(array: pa.Array) -> list[Any]:
    if array.null_count == len(array):
        return [None] * len(array)
    values: list[Any] = (
        numpy_view(array).tolist() if pa.types.is_integer(array.type) and not array.null_count else array.to_pylist()
    )
    return values


@dataclass(frozen=True)
class _Chosen:
    """The statistics of some rows. Once loaded they stay, or entries in mixed order could decode a manifest each."""

    load: Callable[[], StatisticsColumns]
    rows: Indices

    @cached_property
    def columns(self) -> StatisticsColumns:
        whole = self.load().items()
        return {name: each if len(self.rows) == len(each.offsets) - 1 else each.take(self.rows) for name, each in whole}


class _DeferredStatistics(Statistics):
    """Builds each of its maps when that is first read."""

    __slots__ = ("_chosen", "_row")

    def __init__(self, chosen: _Chosen, row: int) -> None:
        self._chosen, self._row = chosen, row

    def __getattr__(self, name: str) -> Mapping[int, Any]:
        if name not in STATISTICS:
            raise AttributeError(name)
        found = self._chosen.columns[name].of_file(self._row)
        setattr(self, name, found)
        return found
