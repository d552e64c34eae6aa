"""Finding the stored rows that a merge has to look at, in only the files that can hold them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...commit.scratch import Scratch
from ...kernels.arrays import Indices, marked
from ...kernels.hashing import Hashes
from ...kernels.row_filter import Mask, matches
from ...scan.deletes import key_fields
from ...scan.planning import FileTask
from ...scan.reading import read_task
from ...spec.binding import ALWAYS, NEVER, AllOf, AnyOf, Bound, Test, columns_of
from ...spec.types import Column, Field
from ...storage.chunks import weight
from ...storage.spill import Buckets
from ...storage.state import TableState
from ..conform import conform
from ..removal import POSITION
from .rules import VALID_TO
from .shape import Shape

_MAX_LISTED_KEYS = 100_000  # beyond this many distinct values, files are pruned by the keys' range alone
_MAX_EXACT_KEYS = 2_000_000  # beyond this many, only a bit for each hash is kept
_MAX_BITS = 1 << 28
_USUAL_COMPRESSION = 4


@dataclass(frozen=True)
class Extent:
    """The values of one column: all of them if they are few, and otherwise the least and the greatest."""

    values: pa.Array
    is_whole: bool = True

    def joined(self, other: Extent, limit: int) -> Extent:
        values = pa.concat_arrays([self.values, other.values])
        if self.is_whole and other.is_whole and len(distinct := values.unique()) <= limit:
            return Extent(distinct)
        ends = [end.as_py() for end in pc.min_max(values).values()]
        return Extent(pa.array(ends + [None] * bool(values.null_count), values.type), False)

    @property
    def ends(self) -> tuple[Any, Any]:
        least, greatest = pc.min_max(self.values).values()
        return least.as_py(), greatest.as_py()

    def could_hold(self, column: Column) -> Bound:
        if self.values.null_count:
            others = Extent(self.values.drop_null(), self.is_whole)
            return AnyOf((Test("null", column), others.could_hold(column) if len(others.values) else NEVER))
        if self.is_whole:
            return Test("in", column, tuple(sorted(self.values.to_pylist())))
        least, greatest = self.ends
        return AllOf((Test(">=", column, (least,)), Test("<=", column, (greatest,))))


@dataclass
class KeySet:
    """The keys of the events, and their orders. It may take a key for one of them that is not, never the reverse."""

    keys: list[Extent]
    order: list[Extent]
    bits: np.ndarray
    exact: Hashes | None  # sorted

    @staticmethod
    def of(shape: Shape, count: int, sides: Sequence[Buckets], _: Scratch) -> KeySet:
        """Of one share of `count` events."""
        empty = [Extent(pa.nulls(0, f.type)) for f in shape.points]
        keys, order = empty[: len(shape.keys)], empty[len(shape.keys) : -1]
        bits, exact = np.zeros(min(1 << (count * 32).bit_length(), _MAX_BITS) // 8 + 1, np.uint8), []
        for rows in sides[0].in_pieces():
            keys = [
                old.joined(Extent(new), _MAX_LISTED_KEYS) for old, new in zip(keys, shape.keys_of(rows), strict=True)
            ]
            order = [old.joined(Extent(new, False), 0) for old, new in zip(order, shape.order_of(rows), strict=True)]
            hashes = shape.hash_rows(rows)
            np.bitwise_or.at(bits, *_places(hashes, bits))
            exact += [hashes] if count <= _MAX_EXACT_KEYS else []
        listed = np.sort(np.concatenate([np.empty(0, np.uint64), *exact])) if count <= _MAX_EXACT_KEYS else None
        return KeySet(keys, order, bits, listed)

    def joined(self, other: KeySet) -> KeySet:
        exact = None if self.exact is None or other.exact is None else np.union1d(self.exact, other.exact)
        return KeySet(
            [one.joined(two, _MAX_LISTED_KEYS) for one, two in zip(self.keys, other.keys, strict=True)],
            [one.joined(two, 0) for one, two in zip(self.order, other.order, strict=True)],
            self.bits | other.bits,
            exact,
        )

    def may_have(self, hashes: Hashes) -> Mask:
        byte, bit = _places(hashes, self.bits)
        found: Mask = (self.bits[byte] & bit) != 0
        if self.exact is not None and len(candidates := hashes[found]):
            found[found] = self.exact.take(np.searchsorted(self.exact, candidates), mode="clip") == candidates
        return found

    def bound(self, columns: Sequence[Column]) -> Bound:
        return AllOf(tuple(extent.could_hold(column) for extent, column in zip(self.keys, columns, strict=True)))

    @property
    def stamp(self) -> tuple[Any, ...] | None:
        """The order that all events share, if they do. That dates an extract."""
        ends = [extent.ends for extent in self.order]
        return tuple(least for least, _ in ends) if ends and all(low == high for low, high in ends) else None


def _places(hashes: Hashes, bits: np.ndarray) -> tuple[Indices, np.ndarray]:
    byte = ((hashes >> np.uint64(3)) & np.uint64(max(len(bits) - 2, 0))).view(np.int64)
    return byte, np.uint8(1) << (hashes.astype(np.uint8) & np.uint8(7))


def rows_at_stake(shape: Shape, keys: KeySet) -> Bound:
    """The stored rows that decide what the merge does."""
    by_key = keys.bound(shape.keys)
    either = by_key if shape.scope is None else AnyOf((by_key, shape.scope))
    return AllOf((either, _not_over(shape, keys))) if shape.rules.history else either


def _not_over(shape: Shape, keys: KeySet) -> Bound:
    """No event changes a version that ended before the earliest of them."""
    if not shape.rules.history:
        return ALWAYS
    end = shape.schema.column(VALID_TO)
    return AnyOf((Test("null", end), Test(">=", end, keys.order[0].ends[:1])))


@dataclass(frozen=True)
class Matcher:
    """Called with a file and its number, it gives the rows that may have an event's key, or that may be missing."""

    state: TableState
    shape: Shape
    keys: KeySet
    room_bytes: int  # a file that takes no more is kept in `whole_files`, so that a rewrite need not decode it again
    whole_files: dict[int, pa.Table] = field(default_factory=dict)

    def __call__(self, numbered: tuple[int, FileTask]) -> Iterator[pa.Table]:
        (number, task), shape = numbered, self.shape
        if not len(positions := self._positions(task)):
            return
        fields = (*shape.schema.fields, *shape.lineage, POSITION)
        if (whole := self._whole_file(task, fields)) is None:
            parts = read_task(self.state, task, fields, only=positions)
        else:
            self.whole_files[number] = whole
            parts = iter([whole.filter(marked(positions, whole.num_rows))])
        for rows in parts:
            rows = conform(rows, (*shape.fields, *shape.lineage, POSITION))
            yield pa.Table.from_arrays([*rows.columns, np.full(rows.num_rows, number)], schema=shape.stored)

    def _positions(self, task: FileTask) -> Indices:
        shape, scope, recent = self.shape, self.shape.scope or NEVER, _not_over(self.shape, self.keys)
        fields = (*key_fields([*shape.keys, *columns_of(scope)]), POSITION)
        found = [np.empty(0, np.int64)]
        for rows in read_task(self.state, task._replace(all_match=False), fields, recent):
            wanted = self.keys.may_have(shape.hash_rows(rows)) | matches(scope, rows)
            found.append(rows.columns[-1].to_numpy()[wanted])
        return np.concatenate(found)

    def _whole_file(self, task: FileTask, fields: tuple[Field, ...]) -> pa.Table | None:
        """None if the rows take too much room, or if deletes keep a row's index from being its position."""
        room, parts = self.room_bytes, []
        if task.deletes or task.size_bytes * _USUAL_COMPRESSION > room:
            return None
        for rows in read_task(self.state, task, fields):
            parts.append(rows)
            if (room := room - weight(rows)) < 0:
                return None
        return pa.concat_tables(parts)
