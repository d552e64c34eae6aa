"""The order of rows within a partition's files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..kernels.arrays import Indices, values_of
from ..kernels.row_keys import sort_indices, transformed
from ..spec.partitioning import SortOrder
from ..spec.types import Column, Schema

_SAMPLE_ROWS = 32_768
_PREFIX_BYTES = 256  # of text and bytes that count in a z-order, so that the sample is small whatever the values


class Ordering(Protocol):
    def indices(self, rows: pa.Table) -> pa.Array:
        """A stable order. It depends on each row alone, so that sorted parts can be merged."""


@dataclass(frozen=True)
class Sorted:
    order: SortOrder
    schema: Schema

    @staticmethod
    def of(order: SortOrder, schema: Schema) -> Sorted | None:
        """None for no order, or one that we cannot follow: an unsorted file is still right."""
        usable = all(f.transform.known and f.source_id in schema.by_id for f in order.fields)
        return Sorted(order, schema) if order.fields and usable else None

    def indices(self, rows: pa.Table) -> pa.Array:
        keys = []
        for f in self.order.fields:
            column = self.schema.by_id[f.source_id]
            keys.append(
                (transformed(values_of(rows, column), f.transform, column.primitive), f.descending, f.nulls_first)
            )
        return sort_indices(keys)


@dataclass(frozen=True)
class ZOrdered:
    """Interleaves each column's rank among sampled values, so that every column counts alike whatever its range."""

    columns: tuple[Column, ...]
    samples: tuple[pa.Array, ...]  # each in order, with its nulls first

    @staticmethod
    def sampled(columns: Sequence[Column], tables: Iterable[pa.Table], row_count: int) -> ZOrdered | None:
        random, share = np.random.default_rng(0), _SAMPLE_ROWS / max(row_count, 1)
        parts = []
        for rows in tables:
            chosen = rows.filter(random.random(rows.num_rows) < share)
            parts.append([_ranked_values(chosen, column) for column in columns])
        if not parts:
            return None
        samples = map(pa.concat_arrays, zip(*parts, strict=True))
        return ZOrdered(tuple(columns), tuple(s.take(sort_indices([(s, False, True)])) for s in samples))

    def indices(self, rows: pa.Table) -> pa.Array:
        width = len(self.columns)
        bits = min(16, 64 // width)
        keys = np.zeros(rows.num_rows, np.uint64)
        for place, (column, sample) in enumerate(zip(self.columns, self.samples, strict=True)):
            ranks = _ranks(_ranked_values(rows, column), sample).astype(np.uint64)
            scaled = (ranks << np.uint64(bits)) // np.uint64(len(sample) + 1)
            for bit in range(bits):
                keys |= ((scaled >> np.uint64(bit)) & np.uint64(1)) << np.uint64(bit * width + width - 1 - place)
        return pa.array(np.argsort(keys, kind="stable"))


def _ranks(values: pa.Array, sample: pa.Array) -> Indices:
    """How many samples come no later than each value. A binary search, since a merge asks about few rows at a time."""
    ranks = np.full(len(values), sample.null_count, np.int64)
    for power in reversed(range((len(sample) - sample.null_count).bit_length())):
        tried = np.minimum(ranks + (1 << power), len(sample))
        reached = pc.less_equal(sample.take(tried - 1), values).fill_null(False)
        ranks = np.where(reached.to_numpy(zero_copy_only=False), tried, ranks)
    if pa.types.is_floating(values.type):
        ranks[pc.is_nan(values).fill_null(False).to_numpy(zero_copy_only=False)] = len(sample)
    return ranks


def _ranked_values(rows: pa.Table, column: Column) -> pa.Array:
    values = values_of(rows, column)
    if values.type not in (pa.string(), pa.binary()):
        return values
    return pc.binary_slice(values.view(pa.binary()), 0, _PREFIX_BYTES)
