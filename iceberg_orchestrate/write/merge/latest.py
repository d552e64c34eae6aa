"""Deciding without history: each key's row becomes what its latest event says.

An older event counts only for the values that every newer one has left out.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ...kernels.arrays import Indices
from ...kernels.row_filter import Mask
from ...kernels.row_keys import differing
from ...spec.binding import ALWAYS
from ..kept_values import Timeline, filled, gaps, no_bits
from .group import NO_ROW, Decision, Group, Points, first_of_each, last_of_each, numbered
from .versions import require_no_versions_in


def decide_latest(group: Group) -> Decision:
    require_no_versions_in(group)
    return _Keys(group).decide()


class _Keys:
    """A place is a key and an order as one number, which sorts by both."""

    def __init__(self, group: Group) -> None:
        shape, extracts = group.shape, group.extracts
        self.group = group
        listed = extracts.of_table, extracts.of_scope, [] if extracts.stamp is None else [extracts.stamp]
        parts = [shape.order_of(group.events), shape.order_of(group.stored), group.point_orders]
        if shape.order:
            self.ranks = numbered([*parts, *map(group.orders, listed)], in_order=True)
        else:
            counts = len(group.event_keys), len(group.stored_keys), 0, 0, 0, 0
            self.ranks = numbered([[pa.nulls(count)] for count in counts], in_order=False)
        self.of_events, self.of_stored, self.of_points, self.of_table, self.of_scope, self.stamp = self.ranks.parts
        self.width = max(len(self.ranks), 1)
        self.points = Points.of(group.point_keys * self.width + self.of_points, group.point_absent)
        self.stored_order = np.full(len(group.keys), -1)
        np.maximum.at(self.stored_order, group.stored_keys, self.of_stored)

    def decide(self) -> Decision:
        group, rules, stored_keys = self.group, self.group.shape.rules, self.group.stored_keys
        events, barred = self._events_that_count()
        places, timeline = self._timeline(events)
        keys = places // self.width
        firsts, lasts = np.flatnonzero(timeline.starts), np.flatnonzero(last_of_each(keys))
        run_of_key = np.full(len(group.keys), -1)
        run_of_key[keys[lasts]] = np.arange(len(lasts))
        ends_deleted = timeline.rows[lasts] == NO_ROW

        # A key may have several stored rows, if something else wrote them. Each is treated alike.
        matched = np.flatnonzero(run_of_key[stored_keys] >= 0)
        is_deleted = ends_deleted[run_of_key[stored_keys[matched]]]
        updated = matched[~is_deleted] if rules.update else matched[:0]
        is_new = (self.stored_order[keys[lasts]] < 0) & ~ends_deleted & rules.insert
        runs = np.concatenate([run_of_key[stored_keys[updated]], np.flatnonzero(is_new)])
        origins = np.concatenate([updated, np.full(len(runs) - len(updated), NO_ROW)])
        rows = self._applied(timeline, firsts[runs], lasts[runs], origins)
        is_written = np.ones(len(runs), bool)
        is_written[: len(updated)] = differing(group.rows.take(updated), rows.slice(0, len(updated)))
        rows, origins = rows.filter(is_written), origins[is_written]

        missing = group.missing()
        is_newer = missing & (self.of_stored > self.stamp.max(initial=-1)) & bool(len(self.stamp))
        gone = np.concatenate([origins[origins >= 0], matched[is_deleted], np.flatnonzero(missing & ~is_newer)])
        points = self._to_remember(places, timeline, lasts, missing & ~is_newer)
        return Decision(rows, origins, gone, points, int(is_newer.sum()), barred)

    def _events_that_count(self) -> tuple[Indices, int]:
        """And the number of rows that only a later extract keeps out."""
        group = self.group
        known = self.stored_order.copy()
        np.maximum.at(known, group.point_keys, self.of_points)
        has_row = np.flatnonzero((known == self.stored_order) & (known >= 0))
        known[has_row[self.points.absent_at(has_row * self.width + known[has_row]).any(axis=1)]] = -1
        is_outdated = self.of_events < known[group.event_keys]
        is_superseded = self.of_events < self.of_table.max(initial=-1)
        if len(self.of_scope):
            is_superseded |= group.events_in_scope() & (self.of_events < self.of_scope.max())
        barred = is_superseded & ~is_outdated & ~group.deletes & (self.stored_order[group.event_keys] < 0)
        return np.extract(~(is_outdated | is_superseded)[group.arrivals], group.arrivals), int(barred.sum())

    def _timeline(self, events: Indices) -> tuple[Indices, Timeline]:
        """A run for each key with events. Where values are left out, it has the key's past too, with row 0 for now."""
        group, width = self.group, self.width
        keys, past = group.event_keys[events], np.empty(0, np.int64)
        if group.absent.any() or self.points.absent.any():
            stored = (keys * width + self.stored_order[keys])[self.stored_order[keys] >= 0]
            past = np.union1d(stored, self.points.places[np.isin(self.points.places // width, keys)])
        has_row = self.stored_order[past // width] >= 0
        places = np.concatenate([past, keys * width + self.of_events[events]])
        rows = np.concatenate([np.where(has_row, 0, NO_ROW), group.rows_of(events)])
        absent = np.concatenate([self.points.absent_at(past) * has_row[:, None], group.absent[events]])
        order = np.argsort(places, kind="stable")
        return places[order], Timeline(
            rows[order], absent[order], first_of_each(places[order] // width), order < len(past)
        )

    def _applied(self, timeline: Timeline, firsts: Indices, lasts: Indices, origins: Indices) -> pa.Table:
        """For each of these runs, the row that it makes of a stored one, or of none."""
        if not timeline.absent.any():
            return self.group.rows.take(np.where(timeline.is_past[lasts], origins, timeline.rows[lasts]))
        lengths = lasts - firsts + 1
        ends = np.cumsum(lengths)
        own = timeline.at(np.repeat(lasts + 1 - ends, lengths) + np.arange(lengths.sum()))
        own = own._replace(rows=np.where(own.is_past, np.repeat(origins, lengths), own.rows))
        return filled(self.group.rows, self.group.shape.fields, own, ends - 1)

    def _to_remember(self, places: Indices, timeline: Timeline, lasts: Indices, missing: Mask) -> pa.Table:
        """A delete leaves no row to compare a late event with. An extract of the whole table stands for its own."""
        group, width = self.group, self.width
        if not group.shape.order:
            return group.shape.points.empty_table()
        is_delete = timeline.rows[lasts] == NO_ROW
        deleted = places[lasts[is_delete]]
        if len(self.stamp) and group.shape.scope != ALWAYS:
            deleted = np.concatenate([deleted, group.stored_keys[missing] * width + self.stamp[0]])
        new = Points.of(deleted, no_bits(len(deleted), group.shape.fields))
        new = new.only(~self.points.agrees_with(new))
        if not len(self.stamp) and timeline.absent.any():
            new = new.joined(self._origins_of_values(places, timeline, lasts[~is_delete]))
        return group.as_points(new, self.ranks, width)

    def _origins_of_values(self, places: Indices, timeline: Timeline, lasts: Indices) -> Points:
        """For a row whose latest event left values out: that event, and those that gave them.

        A key's are all remembered anew together, so that none is forgotten while a later one relies on it.
        """
        moments = Points.of(places, timeline.absent)
        was_partial = self.points.absent_at(places[lasts]).any(axis=1)
        lasts = lasts[moments.absent_at(places[lasts]).any(axis=1) | was_partial]
        givers = [timeline.givers(lacking)[lasts] for _, lacking in gaps(timeline.absent)]
        found = moments.only(np.isin(moments.places, places[np.concatenate([lasts, *givers])]))
        keys = found.places // self.width
        return found.only(np.isin(keys, keys[~self.points.agrees_with(found)]))
