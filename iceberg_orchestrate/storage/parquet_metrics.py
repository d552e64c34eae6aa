"""The statistics that a manifest carries for a Parquet file: from its footer or, where that lacks them, its rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import ConfigurationError
from ..kernels.arrays import values_of
from ..spec.column_properties import METRICS, STATISTICS
from ..spec.manifests import DataFile, Statistics
from ..spec.metadata import TableMetadata
from ..spec.transforms import after_prefix
from ..spec.types import FLOATS, OPAQUE, Column, Field, Primitive, walk
from ..spec.values import to_bytes
from .parquet_reader import stored_range

_NONE, _COUNTS, _FULL = -1, 0, 1 << 30  # metrics modes; any other is the length to truncate bounds to


class Leaf(NamedTuple):
    """A column of the file. What can be worked out once is here, since a write may have thousands of files."""

    column: Column
    id: int
    kind: Primitive
    mode: int
    chunks: range  # its place in a row group; a variant takes two
    measured: bool  # whether it gets more than a size


class _Chunk(NamedTuple):
    """What a row group holds in one column."""

    nulls: int
    has_values: bool
    range: tuple[Any, Any] | None


def leaves_of(metadata: TableMetadata, fields: tuple[Field, ...]) -> tuple[Leaf, ...]:
    leaves: list[Leaf] = []
    for column in walk(fields):
        kind = column.field.type
        if isinstance(kind, Primitive) and kind.name != "unknown":
            start, mode = leaves[-1].chunks.stop if leaves else 0, _metrics_mode(metadata, column, len(leaves))
            if not metadata.flag(STATISTICS + column.name, True):  # bounds would give away what the footer leaves out
                mode = min(mode, _COUNTS)
            measured = mode != _NONE and kind.name not in OPAQUE and not column.repeated
            leaves.append(
                Leaf(column, column.id, kind, mode, range(start, start + 1 + (kind.name == "variant")), measured)
            )
    return tuple(leaves)


def _metrics_mode(metadata: TableMetadata, column: Column, index: int) -> int:
    properties = metadata.properties
    inferred = index < metadata.number("write.metadata.metrics.max-inferred-column-defaults", 100)
    default = properties.get("write.metadata.metrics.default", "truncate(16)" if inferred else "none")
    if default in ("none", "counts") and any(f.source_id == column.id for f in metadata.sort_order.fields):
        default = "truncate(16)"
    mode = properties.get(METRICS + column.name, default).strip().lower()
    length = mode.removeprefix("truncate(").removesuffix(")")
    if mode.startswith("truncate(") and length.isdecimal() and int(length) > 0:
        return int(length)
    if mode not in ("none", "counts", "full"):
        raise ConfigurationError(
            f"The metrics mode of {column.name!r} is {mode!r}. Use none, counts, truncate(N) or full."
        )
    return {"none": _NONE, "counts": _COUNTS, "full": _FULL}[mode]


class Metrics:
    """Of one file, while it is written."""

    def __init__(self, leaves: tuple[Leaf, ...]) -> None:
        self._leaves = leaves
        self._nans: Counter[int] = Counter()
        self._uuids: dict[int, list[_Chunk]] = defaultdict(list)

    def add_row_group(self, rows: pa.Table) -> None:
        for leaf in self._leaves:
            if leaf.measured and leaf.kind.name in FLOATS:
                self._nans[leaf.id] += pc.is_nan(values_of(rows, leaf.column)).true_count
            elif leaf.measured and leaf.kind.name == "uuid":
                values = values_of(rows, leaf.column)
                least, greatest = (end.as_py() for end in pc.min_max(values).values())
                self._uuids[leaf.id].append(_Chunk(values.null_count, least is not None, least and (least, greatest)))

    def describe(self, file: DataFile, footer: Any) -> DataFile:
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        sizes, values, nulls, lower, upper = {}, {}, {}, {}, {}
        for _, number, kind, mode, indices, measured in self._leaves:
            if mode == _NONE:
                continue
            size, held = 0, self._uuids.get(number) or []
            for group in groups:
                for index in indices:
                    chunk = group.column(index)
                    size += chunk.total_compressed_size
                    if measured and (statistics := chunk.statistics) is not None:
                        held.append(
                            _Chunk(statistics.null_count, statistics.num_values > 0, stored_range(statistics, kind))
                        )
            sizes[number] = size
            if len(held) != len(groups):
                continue
            whole = held[0] if len(held) == 1 else _combined(held, kind)
            values[number], nulls[number] = file.record_count, whole.nulls
            least, greatest = _bounds(kind, mode, *whole.range) if whole.range and mode != _COUNTS else (None, None)
            if least is not None:
                lower[number] = to_bytes(kind, least)
            if greatest is not None:
                upper[number] = to_bytes(kind, greatest)
        firsts = [group.column(0) for group in groups]
        return file._replace(
            statistics=Statistics(sizes, values, nulls, dict(self._nans), lower, upper),
            split_offsets=[c.dictionary_page_offset if c.has_dictionary_page else c.data_page_offset for c in firsts],
        )


class RowMetrics:
    """Of a file that another program wrote, from its rows alone."""

    def __init__(self, leaves: tuple[Leaf, ...]) -> None:
        self._leaves = leaves
        self._nans: Counter[int] = Counter()
        self._held: dict[int, _Chunk] = {}

    def add(self, rows: pa.Table) -> None:
        """Take in more of the file's rows, which have the table's types."""
        for leaf in (leaf for leaf in self._leaves if leaf.measured):
            values = values_of(rows, leaf.column)
            nulls = values.null_count
            if leaf.kind.name in FLOATS:
                values = values.filter(pc.invert(pc.is_nan(values)))
                self._nans[leaf.id] += rows.num_rows - nulls - len(values)
            least, greatest = (end.as_py() for end in pc.min_max(values).values())
            chunk = _Chunk(nulls, least is not None, None if least is None else (least, greatest))
            self._held[leaf.id] = _combined([self._held[leaf.id], chunk], leaf.kind) if leaf.id in self._held else chunk

    def describe(self, file: DataFile, footer: Any, places: Mapping[int, int]) -> DataFile:
        """`places` has, for each field id that the file holds, its place in a row group."""
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        sized = (leaf.id for leaf in self._leaves if leaf.mode != _NONE and leaf.id in places)
        lower: dict[int, bytes] = {}
        upper: dict[int, bytes] = {}
        for _, number, kind, mode, _, measured in self._leaves:
            if measured and mode != _COUNTS and (ends := self._held[number].range):
                least, greatest = _bounds(kind, mode, *ends)
                lower |= {} if least is None else {number: to_bytes(kind, least)}
                upper |= {} if greatest is None else {number: to_bytes(kind, greatest)}
        statistics = Statistics(
            column_sizes={n: sum(group.column(places[n]).total_compressed_size for group in groups) for n in sized},
            value_counts=dict.fromkeys(self._held, file.record_count),
            null_counts={number: chunk.nulls for number, chunk in self._held.items()},
            nan_counts=dict(self._nans),
            lower_bounds=lower,
            upper_bounds=upper,
        )
        return file._replace(statistics=statistics)


def _combined(chunks: list[_Chunk], kind: Primitive) -> _Chunk:
    """Parquet leaves out the range of a chunk with a very long value, and then the file has none."""
    ranges = [chunk.range for chunk in chunks if chunk.has_values]
    known = [found for found in ranges if found]
    whole = known and (len(known) == len(ranges) or kind.name in FLOATS)  # a chunk of only NaNs has no range either
    overall = (min(low for low, _ in known), max(high for _, high in known)) if whole else None
    return _Chunk(sum(chunk.nulls for chunk in chunks), bool(ranges), overall)


def _bounds(kind: Primitive, length: int, least: Any, greatest: Any) -> tuple[Any, Any]:
    if kind.name in FLOATS:
        return least or -0.0, greatest or 0.0
    if kind.name in ("string", "binary"):
        return least[:length], after_prefix(greatest[:length]) if len(greatest) > length else greatest
    if kind.name == "uuid" and least[0] < 0x80 <= greatest[0]:
        return None, None  # Java compares UUIDs as signed numbers, and would skip rows by these bounds
    return least, greatest
