"""The events, stored rows and points of some keys, with keys and orders as numbers; and what is decided for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...errors import InvalidRows, Remedy, Setting
from ...kernels.arrays import Indices, single
from ...kernels.row_filter import Mask, matches
from ...kernels.row_keys import comparable, dense_codes, first_rows, sort_indices
from ...spec.arrow_types import arrow_schema
from ...spec.row_counts import RowCounts
from ..kept_values import Bits, as_bits, as_column, given_columns
from ..new_rows import describe_row
from .shape import ABSENT, DELETES, SEQUENCE, Shape

NO_ROW = -1
Order = tuple[Any, ...]  # a value for each order column, in stored form


@dataclass(frozen=True)
class Extracts:
    """A dated extract says of every key in its scope what held at its order, also of those that it lacks."""

    of_table: Sequence[Order] = ()  # earlier ones, of all rows
    of_scope: Sequence[Order] = ()  # earlier ones, with this merge's filter
    stamp: Order | None = None  # this merge's, if it is one
    latest: Order = ()  # the greatest of each order column in the data


class Decision(NamedTuple):
    rows: pa.Table  # to be written
    origins: Indices  # for each, the stored row that it takes the place of, or -1
    gone: Indices  # the stored rows to be removed, with those that are replaced
    points: pa.Table  # to be remembered
    spared: int = 0  # rows that an extract lacks, and that stay since they are newer
    barred: int = 0  # events for keys without a row, that only a later extract keeps out

    @property
    def counts(self) -> RowCounts:
        updated = int((self.origins >= 0).sum())
        return RowCounts(self.rows.num_rows - updated, updated, len(self.gone) - updated)


class Numbered(NamedTuple):
    """Equal values have one number, in all the parts that were numbered together."""

    parts: list[Indices]
    values: list[pa.Array]  # of each column, by number

    def values_at(self, numbers: Indices) -> list[pa.Array]:
        return [values.take(numbers) for values in self.values]

    def __len__(self) -> int:
        return len(self.values[0])


def numbered(parts: Sequence[Sequence[pa.Array]], *, in_order: bool) -> Numbered:
    """Each part is a list of columns. With `in_order`, a greater value has a greater number, and null the least."""
    columns = [comparable(pa.chunked_array(pieces)) for pieces in zip(*parts, strict=True)]
    codes, count = dense_codes(columns)
    values = [column.take(first) for first in [first_rows(codes, count)] for column in columns]
    if in_order:
        order = sort_indices([(column, False, True) for column in values]).to_numpy()
        codes, values = np.argsort(order)[codes], [column.take(order) for column in values]
    return Numbered(np.split(codes, np.cumsum([len(part[0]) for part in parts[:-1]])), values)


class Points(NamedTuple):
    """Places at which a key's state is known, sorted; and what the events there left out."""

    places: Indices
    absent: Bits

    @staticmethod
    def of(places: Indices, absent: Bits) -> Points:
        """At a place that comes several times, a value is left out only if none of them gives it."""
        order = np.argsort(places, kind="stable")
        firsts = np.flatnonzero(first_of_each(places[order]))
        return Points(places[order][firsts], np.bitwise_and.reduceat(absent[order], firsts) if len(firsts) else absent)

    def absent_at(self, places: Indices) -> Bits:
        found, is_known = np.zeros((len(places), self.absent.shape[1]), np.uint8), np.isin(places, self.places)
        found[is_known] = self.absent[np.searchsorted(self.places, places[is_known])]
        return found

    def agrees_with(self, other: Points) -> Mask:
        """For each of the other's."""
        is_same: Mask = (self.absent_at(other.places) == other.absent).all(axis=1)
        return is_same & np.isin(other.places, self.places)

    def only(self, chosen: Mask) -> Points:
        return Points(self.places[chosen], self.absent[chosen])

    def joined(self, other: Points) -> Points:
        return Points.of(np.concatenate([self.places, other.places]), np.concatenate([self.absent, other.absent]))


class Group:
    """`rows` has the stored rows and then the events. `arrivals` lists the events that count, in their sequence."""

    def __init__(self, shape: Shape, extracts: Extracts, events: pa.Table, stored: pa.Table, points: pa.Table) -> None:
        self.shape, self.extracts, self.events, self.stored = shape, extracts, events, stored
        width, count = len(shape.fields), len(shape.keys)
        columns = [single(column) for column in points.columns]
        self.keys = numbered([shape.keys_of(events), shape.keys_of(stored), columns[:count]], in_order=False)
        self.event_keys, self.stored_keys, self.point_keys = self.keys.parts
        self.point_orders, self.point_absent = columns[count:-1], as_bits(columns[-1])
        self.rows = pa.Table.from_arrays(
            [
                pa.chunked_array(old.chunks + new.chunks, old.type)
                for old, new in zip(stored.columns[:width], events.columns, strict=False)
            ],
            schema=arrow_schema(shape.fields),
        )
        self.absent: Bits = as_bits(events.column(ABSENT))
        self.deletes: Mask = events.column(DELETES).to_numpy()
        self.sequence: Indices = events.column(SEQUENCE).to_numpy()
        self.arrivals = self._arrivals()

    def orders(self, listed: Sequence[Order]) -> list[pa.Array]:
        kinds = self.shape.points.types[len(self.shape.keys) : -1]
        return [pa.array([order[number] for order in listed], kind) for number, kind in enumerate(kinds)]

    def rows_of(self, events: Indices) -> Indices:
        return np.where(self.deletes[events], NO_ROW, events + self.stored.num_rows)

    def as_points(self, points: Points, ranks: Numbered, width: int) -> pa.Table:
        columns = *self.keys.values_at(points.places // width), *ranks.values_at(points.places % width)
        return pa.Table.from_arrays([*columns, as_column(points.absent)], schema=self.shape.points)

    def missing(self) -> Mask:
        """For each stored row, whether the data should have its key, and does not."""
        if self.shape.scope is None:
            return np.zeros(self.stored.num_rows, bool)
        has_events = np.bincount(self.event_keys, minlength=len(self.keys)) > 0
        return matches(self.shape.scope, self.stored) & ~has_events[self.stored_keys]

    def events_in_scope(self) -> Mask:
        return np.zeros(len(self.deletes), bool) if self.shape.scope is None else matches(self.shape.scope, self.events)

    def _arrivals(self) -> Indices:
        rules = self.shape.rules
        if not rules.reads_changelog:
            if not rules.order_by:
                self._require_once(self.event_keys, np.arange(len(self.deletes)))
            return np.arange(len(self.deletes))
        order = np.lexsort((self.sequence, self.event_keys))
        keys, sequence = self.event_keys[order], self.sequence[order]
        commits, _ = dense_codes([pa.array(keys), pa.array(sequence // 2)])
        adds = sequence % 2 == 1
        if not rules.order_by:
            self._require_once(commits[adds], order[adds])
        # An update is the delete of the old row and the insert of the new one. Only the second counts.
        order = order[adds | (np.bincount(commits[adds], minlength=len(order))[commits] == 0)]
        return np.asarray(order[~self._deletes_an_older_twin(order)])

    def _deletes_an_older_twin(self, order: Indices) -> Mask:
        """A source may add a key's new row before it deletes the old one. That delete is not about the new row."""
        keys, removes = self.event_keys[order], self.sequence[order] % 2 == 0
        follows_insert: Mask = removes & (keys == np.roll(keys, 1)) & ~np.roll(removes, 1)
        follows_insert[:1] = False
        if not follows_insert.any():
            return follows_insert
        given = given_columns(self.absent[~self.deletes], self.shape.fields)
        codes, _ = dense_codes([single(self.rows.column(name)) for name in given])
        old, new = codes[: self.stored.num_rows], codes[self.stored.num_rows :][order]
        is_older: Mask = (new != np.roll(new, 1)) & np.isin(new, np.concatenate([old, new[~removes]]))
        return follows_insert & is_older

    def _require_once(self, codes: Indices, events: Indices) -> None:
        if len(codes) and (counts := np.bincount(codes)).max() > 1:
            sample = describe_row(self.events, self.shape.keys, int(events[np.argmax(counts[codes] > 1)]))
            raise InvalidRows(
                f"{int((counts[counts > 0] - 1).sum()):,} row(s) repeat a key, such as {sample}, so it is not clear "
                "which should win. Nothing was written.",
                Remedy("Keep one row for each key, or merge with {} to let the greatest win.", Setting("order_by")),
            )


def last_of_each(*columns: Indices) -> Mask:
    """For sorted rows: whether each is the last of those with its values."""
    is_last = np.ones(len(columns[0]), bool)
    is_last[:-1] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return is_last


def first_of_each(*columns: Indices) -> Mask:
    return np.roll(last_of_each(*columns), 1)
