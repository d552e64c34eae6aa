"""Deciding without history: each key's row becomes what its latest event says."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from ...errors import InvalidArgument, Remedy, Setting
from ...kernels.arrays import Indices
from ...kernels.row_filter import Mask
from ...kernels.row_keys import differing
from ...spec.binding import ALWAYS
from ..kept_values import filled, given_columns
from ..new_rows import describe_row
from .group import Decision, Group, Numbered, first_of_each, last_of_each, numbered
from .rules import HISTORY_COLUMNS


def decide_latest(group: Group) -> Decision:
    shape, stored_keys, key_count = group.shape, group.stored_keys, len(group.keys)
    _require_no_versions(group)
    ranks = _ranks(group) if shape.order else None
    events, missing, spared = group.arrivals, group.missing(), 0
    if ranks is not None:
        events = _not_outdated(group, ranks)
        if group.extracts.stamp is not None:
            newer = missing & (ranks.parts[1] > ranks.parts[5][0])
            missing, spared = missing & ~newer, int(newer.sum())
    else:
        events = events[np.argsort(group.event_keys[events], kind="stable")]
    keys = group.event_keys[events]
    firsts, lasts = np.flatnonzero(first_of_each(keys)), np.flatnonzero(last_of_each(keys))
    run_of_key = np.full(key_count, -1)
    run_of_key[keys[lasts]] = np.arange(len(lasts))
    ends_deleted = group.deletes[events[lasts]]

    # A key may have several stored rows, if something else wrote them. Each is treated alike.
    matched = np.flatnonzero(run_of_key[stored_keys] >= 0)
    is_deleted = ends_deleted[run_of_key[stored_keys[matched]]]
    updated = matched[~is_deleted] if shape.rules.update else matched[:0]
    is_new = (np.bincount(stored_keys, minlength=key_count)[keys[lasts]] == 0) & ~ends_deleted & shape.rules.insert
    runs = np.concatenate([run_of_key[stored_keys[updated]], np.flatnonzero(is_new)])
    origins = np.concatenate([updated, np.full(len(runs) - len(updated), -1)])
    rows = _applied(group, events, firsts[runs], lasts[runs], origins)
    is_written = np.ones(len(runs), bool)
    is_written[: len(updated)] = differing(group.rows.take(updated), rows.slice(0, len(updated)))
    rows, origins = rows.filter(is_written), origins[is_written]
    gone = np.concatenate([origins[origins >= 0], matched[is_deleted], np.flatnonzero(missing)])
    points = _points(group, ranks, events[lasts[ends_deleted]], missing)
    return Decision(rows, origins, gone, points, spared)


def _ranks(group: Group) -> Numbered:
    shape, extracts = group.shape, group.extracts
    listed = extracts.of_table, extracts.of_scope, [] if extracts.stamp is None else [extracts.stamp]
    parts = [shape.order_of(group.events), shape.order_of(group.stored), group.point_orders]
    return numbered([*parts, *map(group.orders, listed)], in_order=True)


def _not_outdated(group: Group, ranks: Numbered) -> Indices:
    """The events that are no older than what is known of their key, by key and then oldest first."""
    of_events, of_stored, of_points, of_table, of_scope, _ = ranks.parts
    known = np.full(len(group.keys), of_table.max(initial=-1))
    np.maximum.at(known, group.stored_keys, of_stored)
    np.maximum.at(known, group.point_keys, of_points)
    is_outdated = of_events < known[group.event_keys]
    if len(of_scope):
        is_outdated |= group.events_in_scope() & (of_events < of_scope.max())
    events = group.arrivals[~is_outdated[group.arrivals]]
    return events[np.lexsort((of_events[events], group.event_keys[events]))]


def _applied(group: Group, events: Indices, firsts: Indices, lasts: Indices, origins: Indices) -> pa.Table:
    """For each stretch of the events, the row that they make of a stored one, or of none."""
    has_origin, offset = origins >= 0, group.stored.num_rows
    if not group.absent.any():
        return group.rows.take(events[lasts] + offset)
    lengths = lasts - firsts + 1 + has_origin
    ends = np.cumsum(lengths)
    begins = ends - lengths
    taken = events[np.maximum(np.repeat(lasts + 1 - ends, lengths) + np.arange(lengths.sum()), 0)]
    order, is_delete = taken + offset, group.deletes[taken]
    order[begins[has_origin]], is_delete[begins[has_origin]] = origins[has_origin], False
    starts = np.roll(is_delete, 1)
    starts[begins] = True
    return filled(group.rows, group.absent, group.shape.fields, order, starts, ends - 1)


def _points(group: Group, ranks: Numbered | None, deletes: Indices, missing: Mask) -> pa.Table:
    """A delete leaves no row to compare a late event with. An extract of the whole table stands for its own."""
    if ranks is None:
        return group.shape.points.empty_table()
    keys, orders = group.event_keys[deletes], ranks.parts[0][deletes]
    if group.extracts.stamp is not None and group.shape.scope != ALWAYS:
        lacked = np.unique(group.stored_keys[missing])
        keys, orders = np.concatenate([keys, lacked]), np.concatenate([orders, np.repeat(ranks.parts[5], len(lacked))])
    is_known = np.isin(keys * len(ranks) + orders, group.point_keys * len(ranks) + ranks.parts[2])
    return group.points(keys[~is_known], ranks.values_at(orders[~is_known]))


def _require_no_versions(group: Group) -> None:
    """A forgotten history=True would give every version of a key the values of the newest."""
    shape, keys = group.shape, group.stored_keys
    if shape.rules.is_upsert or not set(HISTORY_COLUMNS) <= set(shape.schema.names) or not len(keys):
        return
    is_repeated = (np.bincount(keys)[keys] > 1) & np.isin(keys, group.event_keys)
    given = given_columns(group.absent[len(keys) :], shape.fields)
    if is_repeated.any() and set(HISTORY_COLUMNS).isdisjoint(given):
        key = describe_row(group.stored, shape.keys, int(is_repeated.argmax()))
        raise InvalidArgument(
            f"{shape.table} keeps several versions of {key}, and this would change them all. Nothing was written.",
            Remedy("Use {}.", Setting("history", True)),
        )
