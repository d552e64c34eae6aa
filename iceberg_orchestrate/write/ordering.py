"""The order of rows within a partition's files."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from ..spec.arrays import values_of
from ..spec.partitioning import SortOrder
from ..spec.row_keys import sort_indices, transformed
from ..spec.types import Column, Schema

_SAMPLE_ROWS = 32_768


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
    samples: tuple[pa.Array, ...]

    @staticmethod
    def sampled(columns: Sequence[Column], tables: Iterable[pa.Table], row_count: int) -> ZOrdered | None:
        random, share = np.random.default_rng(0), _SAMPLE_ROWS / max(row_count, 1)
        parts = [rows.filter(random.random(rows.num_rows) < share) for rows in tables]
        if not parts:
            return None
        sample = pa.concat_tables(parts)
        return ZOrdered(tuple(columns), tuple(values_of(sample, column) for column in columns))

    def indices(self, rows: pa.Table) -> pa.Array:
        width = len(self.columns)
        bits = min(16, 64 // width)
        keys = np.zeros(rows.num_rows, np.uint64)
        for place, (column, sample) in enumerate(zip(self.columns, self.samples, strict=True)):
            # Sorted together, the samples before a value are its rank.
            order = sort_indices([(pa.concat_arrays([sample, values_of(rows, column)]), False, True)]).to_numpy()
            ranks = np.empty(len(order), np.uint64)
            ranks[order] = np.cumsum(order < len(sample))
            scaled = (ranks[len(sample) :] << np.uint64(bits)) // np.uint64(len(sample) + 1)
            for bit in range(bits):
                keys |= ((scaled >> np.uint64(bit)) & np.uint64(1)) << np.uint64(bit * width + width - 1 - place)
        return pa.array(np.argsort(keys, kind="stable"))
