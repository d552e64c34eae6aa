"""Deciding with history: each key's versions are made again from its timeline.

A timeline has a moment for every order at which the key's state is known: from a stored version's start and end, a
remembered point, or a new event. A point only says that the stored versions are right at its order.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidRows, Remedy, Setting
from ...kernels.arrays import Indices, as_type, stored
from ...kernels.row_filter import Mask
from ...kernels.row_keys import differing
from ...spec.binding import ALWAYS
from ..kept_values import Timeline, filled
from ..new_rows import describe_row
from .group import NO_ROW, Decision, Group, Points, first_of_each, last_of_each, numbered
from .rules import HISTORY_COLUMNS, VALID_FROM, VALID_TO


class _Versions(NamedTuple):
    """Stored ones, sorted. A place is a key and an order as one number, which sorts by both."""

    rows: Indices
    starts: Indices
    ends: Indices
    changed_at: Indices  # the place of the row's own order value, which an untracked change moves on

    def holding(self, places: Indices) -> Indices:
        """The row that is valid at each place."""
        if not len(self.rows):
            return np.full(len(places), NO_ROW)
        before = np.searchsorted(self.starts, places, side="right") - 1
        return np.where((before >= 0) & (places < self.ends[before]), self.rows[before], NO_ROW)


def decide_history(group: Group) -> Decision:
    return _Timelines(group).decide()


class _Timelines:
    def __init__(self, group: Group) -> None:
        shape, extracts, rows = group.shape, group.extracts, group.stored
        self.group, self.order_name = group, shape.order[0].name
        (own,), begin, end = shape.order_of(rows), stored(rows.column(VALID_FROM)), stored(rows.column(VALID_TO))
        listed = extracts.of_table, extracts.of_scope, [extracts.latest]
        parts = [shape.order_of(group.events), [own], [pc.coalesce(begin, own)], [end], group.point_orders]
        self.ranks = numbered([*parts, *map(group.orders, listed)], in_order=True)
        of_events, of_own, of_begin, of_end, of_points, self.of_table, self.of_scope, (self.latest,) = self.ranks.parts
        self.width = len(self.ranks) + 1  # the last order of each key stands for "never"
        self.event_places = group.event_keys * self.width + of_events
        base = group.stored_keys * self.width
        starts, ends = base + of_begin, base + np.where(end.is_null().to_numpy(False), self.width - 1, of_end)
        self.lacked = self._lacked(starts, ends)
        is_touched = np.zeros(len(group.keys), bool)
        is_touched[np.concatenate([group.event_keys, self.lacked // self.width])] = True
        chosen = np.flatnonzero(is_touched[group.stored_keys] & (starts < ends))
        chosen = chosen[np.argsort(starts[chosen], kind="stable")]
        self.versions = _Versions(chosen, starts[chosen], ends[chosen], (base + of_own)[chosen])
        points = Points.of(group.point_keys * self.width + of_points, group.point_absent)
        self.points = points.only(is_touched[points.places // self.width])
        self._require_no_overlap()

    def decide(self) -> Decision:
        group, versions, width = self.group, self.versions, self.width
        moved_on = versions.changed_at[(versions.changed_at > versions.starts) & (versions.changed_at < versions.ends)]
        known = np.concatenate([self.points.places, self._next_extracts()])
        places, timeline = self._moments(np.concatenate([known, moved_on]))
        moments, rows = Points.of(places, timeline.absent), timeline.rows
        is_final = last_of_each(places)
        living = np.flatnonzero(is_final & (rows != NO_ROW))
        values = filled(group.rows, group.shape.fields, timeline, living)

        places, is_alive = places[is_final], rows[is_final] != NO_ROW
        follows_row = np.roll(is_alive, 1) & ~first_of_each(places // width)
        tracked, untracked = self._columns()
        opens = ~follows_row[is_alive] | _differs_from_previous(values.select(tracked))
        opens |= np.isin(places[is_alive], self._starts_to_keep(tracked))
        changes = opens | _differs_from_previous(values.select(untracked)) | np.isin(places[is_alive], moved_on)
        starts = places[is_alive][opens]
        edges = np.union1d(starts, places[~is_alive & follows_row])
        following = np.append(edges, -width)[np.searchsorted(edges, starts, side="right")]
        ends = np.where(following // width == starts // width, following % width, -1)
        newest = np.flatnonzero(changes)[last_of_each(np.cumsum(opens)[changes])]
        changed_at = places[is_alive][newest]
        made = self._as_versions(values.take(newest), starts, ends, changed_at, living[newest], rows, moved_on)

        # To be remembered: a moment that the versions do not show, and what any moment leaves out.
        is_unseen = ~np.isin(places, np.concatenate([edges, changed_at, known]))
        has_other_gaps = (moments.absent != self.points.absent_at(places)).any(axis=1)
        has_other_gaps &= ~timeline.is_past[is_final]  # the versions around an earlier moment may not have been read
        new = moments.only((is_unseen | has_other_gaps) & ~self._is_implied(places, is_alive))
        points = group.as_points(new, self.ranks, width)
        origins = versions.holding(starts)
        origins[~np.isin(starts, versions.starts)] = NO_ROW
        is_written = origins == NO_ROW
        is_written[~is_written] = differing(group.rows.take(origins[~is_written]), made.filter(~is_written))
        gone = np.setdiff1d(versions.rows, origins[~is_written])
        return Decision(made.filter(is_written), origins[is_written], gone, points)

    def _moments(self, points: Indices) -> tuple[Indices, Timeline]:
        """Sorted places, each with the row that holds from there. Of those at one place, the last one wins."""
        group, versions, events = self.group, self.versions, self.group.arrivals
        ends = versions.ends[versions.ends % self.width < self.width - 1]
        past = np.unique(np.concatenate([ends, points, versions.starts]))
        places = np.concatenate([past, self.lacked, self.event_places[events]])
        rows = np.concatenate([versions.holding(past), np.full(len(self.lacked), NO_ROW), group.rows_of(events)])
        absent = np.concatenate([self.points.absent_at(places[: len(places) - len(events)]), group.absent[events]])
        absent[rows == NO_ROW] = 0
        order = np.argsort(places, kind="stable")
        starts = first_of_each(places[order] // self.width)
        return places[order], Timeline(rows[order], absent[order], starts, order < len(past))

    def _lacked(self, starts: Indices, ends: Indices) -> Indices:
        """Where the keys that an extract lacks are deleted."""
        group = self.group
        missing, places = group.missing(), group.stored_keys * self.width + self.latest
        if group.extracts.stamp is None:
            missing &= ends % self.width == self.width - 1
            if (too_new := missing & (starts >= places)).any():
                raise InvalidRows(
                    f"The data lacks {self._describe(int(too_new.argmax()))}, and has no later {self.order_name!r} at "
                    "which to close that version. Nothing was written.",
                    Remedy(
                        "Give every row the time of the extract in a column, and name it as {}.", Setting("order_by")
                    ),
                )
        return np.unique(places[missing & (starts <= places) & (places < ends)])

    def _next_extracts(self) -> Indices:
        """What a late event changes ends where a later extract has seen its key."""
        late = np.concatenate([self.event_places, self.lacked])
        in_scope = np.concatenate([self.event_places[self.group.events_in_scope()], self.lacked])
        found = []
        for places, extracts in ((late, np.sort(self.of_table)), (in_scope, np.sort(self.of_scope))):
            following = np.searchsorted(extracts, places % self.width, side="right")
            has_one = following < len(extracts)
            found.append((places - places % self.width)[has_one] + extracts[following[has_one]])
        return np.unique(np.concatenate(found))

    def _is_implied(self, places: Indices, is_alive: Mask) -> Mask:
        """By a dated extract, which is remembered as a whole."""
        orders, group = places % self.width, self.group
        if group.extracts.stamp is None:
            return np.isin(orders, self.of_table)
        own = np.isin(orders, np.append(self.of_scope, self.latest)) & (is_alive | (group.shape.scope == ALWAYS))
        return np.isin(orders, self.of_table) | own

    def _columns(self) -> tuple[list[str], list[str]]:
        shape = self.group.shape
        others = [name for name in shape.schema.names if name not in (self.order_name, *HISTORY_COLUMNS)]
        tracked = [name for name in others if shape.rules.tracks(name)]
        return tracked, [name for name in others if name not in tracked]

    def _starts_to_keep(self, tracked: list[str]) -> Indices:
        """Of versions that differ from the one before in nothing that is tracked now. Joining them would lose rows."""
        versions = self.versions
        is_alike = ~_differs_from_previous(self.group.rows.select(tracked or [self.order_name]).take(versions.rows))
        stays: Mask = (is_alike | (not tracked)) & (versions.starts == np.roll(versions.ends, 1))
        return versions.starts[stays]

    def _as_versions(
        self,
        values: pa.Table,
        starts: Indices,
        ends: Indices,
        changed_at: Indices,
        moments: Indices,
        rows: Indices,
        moved_on: Indices,
    ) -> pa.Table:
        versions, width = self.versions, self.width
        # A row that another tool wrote may have any order value, and keeps it for as long as it is not changed.
        foreign = ~np.isin(versions.changed_at, moved_on)
        own = np.full(self.group.rows.num_rows, -1)
        own[versions.rows[foreign]] = versions.changed_at[foreign]
        keeps = np.isin(changed_at, versions.starts) & (own[rows[moments]] >= 0)
        orders = np.where(keeps, own[rows[moments]], changed_at) % width
        for name, ranks in {self.order_name: orders, VALID_FROM: starts % width, VALID_TO: ends}.items():
            number = values.schema.get_field_index(name)
            column = self.ranks.values[0].take(pa.array(ranks, mask=ranks < 0))
            values = values.set_column(number, values.field(number), as_type(column, values.field(number).type))
        return values

    def _require_no_overlap(self) -> None:
        versions = self.versions
        if (overlaps := versions.starts[1:] < versions.ends[:-1]).any():
            raise InvalidRows(
                f"{self.group.shape.table} has versions of one key that overlap, such as "
                f"{self._describe(int(versions.rows[1:][overlaps][0]))}. Nothing was written. Delete one of them, or "
                f"correct its {VALID_TO}."
            )

    def _describe(self, row: int) -> str:
        shape = self.group.shape
        return describe_row(self.group.stored, [*shape.keys, *map(shape.schema.column, HISTORY_COLUMNS)], row)


def _differs_from_previous(rows: pa.Table) -> Mask:
    differs = np.zeros(rows.num_rows, bool)
    differs[1:] = differing(rows.slice(0, max(rows.num_rows - 1, 0)), rows.slice(1))
    return differs
