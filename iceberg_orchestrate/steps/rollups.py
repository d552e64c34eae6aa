"""A row that sums up several partitions of its source comes out short if it is made from the changed ones alone."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..commit.snapshots import write_base
from ..consume.consumer import Batch
from ..scan.table_scan import Scan
from ..spec.binding import AllOf, AnyOf, Bound, PartitionTest, bind
from ..spec.types import Column
from ..storage.state import TableState

logger = logging.getLogger("iceberg_orchestrate")

_PERIODS: dict[str, dict[str, Any]] = {unit: {"unit": unit} for unit in ("year", "quarter", "month", "week", "day")}
_PERIODS |= {"week from Sunday": {"unit": "week", "week_starts_monday": False}, "hour": {"unit": "hour"}}
# The periods that never reach beyond one partition of each transform.
_INSIDE = {
    "hour": {"hour"},
    "day": {"hour", "day"},
    "month": {"hour", "day", "month"},
    "year": {"hour", "day", "month", "quarter", "year"},
}


def enough_for(targets: Sequence[tuple[TableState | None, str]], batch: Batch) -> Batch:
    """The changed partitions, or else the whole source. `targets` are the step's tables, each with its branch."""
    source = batch._state
    for column, transform in _terms(bind(batch.where, source.metadata.schema)):
        for target, branch in targets:
            if target and (problem := _coarser(target, branch, batch, column, transform)):
                logger.warning(
                    "%s is partitioned by %r, and %s %s. Its rows may each sum up several partitions, so this step "
                    "gets all of the source. To read less, keep that column as it is, or declare the output in SQL.",
                    *(source.name, column.name, target.name, problem),
                )
                return replace(batch, changes=None)
    return batch


def _terms(bound: Bound) -> Iterator[tuple[Column, str]]:
    for column, transform in bound.terms if isinstance(bound, PartitionTest) else ():
        yield column, str(transform)
    for operand in bound.operands if isinstance(bound, AllOf | AnyOf) else ():
        yield from _terms(operand)


def _coarser(target: TableState, branch: str, batch: Batch, column: Column, transform: str) -> str | None:
    """Why the target's rows may not say which partition they are from."""
    own, kind = target.metadata.schema.by_name.get(column.name), str(column.field.type)
    if own is None or not (str(own.field.type) == kind or {str(own.field.type), kind} == {"int", "long"}):
        return f"has no such column of the type {kind}"
    if len(column.path) > 1 or not kind.startswith(("date", "timestamp")):
        return None
    # Frame libraries keep a column's name when they truncate it, so only its values tell.
    inside = _INSIDE.get(transform, _INSIDE["day"] if kind == "date" else set())
    stored = Scan(target, write_base(target.metadata, branch), (own.field,))
    periods = _starts_of(stored, [period for period in _PERIODS if period not in inside])
    kept = _starts_of(Scan(batch._state, batch._end, (column.field,)), periods) if periods else ()
    return next((f"has only the start of each {period} there" for period in periods if period not in kept), None)


def _starts_of(scan: Scan, periods: Collection[str]) -> list[str]:
    """The periods at whose start all values lie; none if there is no value. It stops reading once none is left."""
    left, has_values = list(periods), False
    for rows in scan.to_batches():
        if len(values := rows.column(0).drop_null()):
            times, has_values = values.cast(pa.timestamp("s")) if pa.types.is_date(values.type) else values, True
            if not (left := [period for period in left if pc.floor_temporal(times, **_PERIODS[period]).equals(times)]):
                break
    return left if has_values else []
