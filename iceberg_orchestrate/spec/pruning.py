"""What metadata alone proves about a filter: that no row matches, that all do, or neither.

Column statistics, partition values and a manifest's partition summaries are each turned into Bounds on a source
column, and one function judges those. A missing statistic proves nothing.
"""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from .binding import AllOf, AnyOf, Bound, PartitionTest, Test
from .manifests import DataFile, FieldSummary, Manifest
from .partitioning import Partition, PartitionSpec
from .transforms import VOID, Transform
from .types import FLOATS, OPAQUE, Column, Primitive
from .values import from_bytes

NONE, SOME, ALL = 0, 1, 2  # ordered, so that "and" is min and "or" is max

T = TypeVar("T")
Judge: TypeAlias = Callable[[T], int]


class Bounds(NamedTuple):
    """What a set of rows may hold in one column. `least` and `greatest` are inclusive; None is no bound."""

    least: Any = None
    greatest: Any = None
    nulls: bool = True
    nans: bool = True
    values: bool = True  # anything but null and NaN


def judge_files(bound: Bound, spec: PartitionSpec) -> Judge[DataFile]:
    """A judge for the files of one spec, by partition value and column statistics."""

    def leaf(test: Test | PartitionTest) -> Judge[DataFile]:
        by_partition = judge_partitions(test, spec)
        if isinstance(test, Test):
            by_statistics: Judge[DataFile] = lambda file: verdict(test, file_bounds(file, test.column))  # noqa: E731
        else:
            by_statistics = lambda file: _partitions_within(test, lambda c: file_bounds(file, c))  # noqa: E731
        return lambda file: known if (known := by_partition(file.partition)) != SOME else by_statistics(file)

    return _compile(bound, leaf)


def judge_bounds(bound: Bound) -> Judge[Callable[[Column], Bounds]]:
    """A judge for anything that can give the Bounds of a column, such as a Parquet row group."""

    def leaf(test: Test | PartitionTest) -> Judge[Callable[[Column], Bounds]]:
        if isinstance(test, Test):
            return lambda bounds_of: verdict(test, bounds_of(test.column))
        return lambda bounds_of: _partitions_within(test, bounds_of)

    return _compile(bound, leaf)


def judge_manifests(bound: Bound, spec: PartitionSpec) -> Judge[Manifest]:
    def leaf(test: Test | PartitionTest) -> Judge[Manifest]:
        if isinstance(test, PartitionTest):
            positions = _positions(test, spec)
            types = [transform.result_type(column.primitive) for column, transform in test.terms]

            def holds_one(manifest: Manifest) -> int:
                summaries = manifest.partitions or ()
                ranges = [
                    Bounds() if index is None else _summary_bounds(summaries[index], kind)
                    for index, kind in zip(positions, types, strict=True)
                ]
                return SOME if _any_within(test.partitions, ranges) else NONE

            return holds_one
        fields = [
            (index, transform.result_type(test.column.primitive), judge)
            for index, transform, judge in _field_judges(test, spec)
        ]
        return lambda m: _agree(judge(_summary_bounds((m.partitions or ())[i], kind)) for i, kind, judge in fields)

    judge = _compile(bound, leaf)
    return lambda manifest: judge(manifest) if len(manifest.partitions or ()) == len(spec.fields) else SOME


def may_hold(manifest: Manifest, types: Sequence[Primitive], partitions: Iterable[Partition]) -> bool:
    """Whether the manifest's summaries allow a file in one of these partitions of its spec."""
    if len(manifest.partitions or ()) != len(types):
        return True
    return _any_within(partitions, list(map(_summary_bounds, manifest.partitions or (), types)))


def file_bounds(file: DataFile, column: Column) -> Bounds:
    kind, number, known = column.field.type, column.id, file.statistics
    if not isinstance(kind, Primitive) or kind.name in OPAQUE:
        return Bounds()
    nulls = known.null_counts.get(number)
    nans = known.nan_counts.get(number) if kind.name in FLOATS else 0
    only_gaps = known.value_counts.get(number) == (nulls or 0) + (nans or 0) == file.record_count
    least, greatest = decode_bounds(kind, known.lower_bounds.get(number), known.upper_bounds.get(number))
    return Bounds(least, greatest, nulls != 0, nans != 0 and nulls != file.record_count, not only_gaps)


def partition_bounds(file: DataFile, spec: PartitionSpec, column: Column) -> list[Bounds]:
    """What each of the file's partition values says of a column."""
    return [
        _source_bounds(f.transform, column.primitive, _value_bounds(value))
        for f, value in zip(spec.fields, file.partition, strict=True)
        if f.source_id == column.id and f.transform.known and f.transform != VOID
    ]


def verdict(test: Test, bounds: Bounds) -> int:
    operator = test.operator
    outcomes = set()
    if bounds.nulls:
        outcomes.add(ALL if operator in ("null", "not nan") else NONE)
    if bounds.nans:
        outcomes.add(ALL if operator in ("nan", "not null", "not in") else NONE)
    if bounds.values:
        positive = _verdict_on_values(operator.removeprefix("not "), test.values, bounds.least, bounds.greatest)
        outcomes.add(ALL - positive if operator.startswith("not ") else positive)
    return SOME if len(outcomes) > 1 else next(iter(outcomes), NONE)


def _verdict_on_values(operator: str, values: tuple[Any, ...], least: Any, greatest: Any) -> int:
    if operator in ("null", "nan"):
        return NONE
    value = values[0]
    if operator == "in":
        first = 0 if least is None else bisect_left(values, least)
        if first == len(values) or (greatest is not None and values[first] > greatest):
            return NONE
        return ALL if least is not None and least == greatest else SOME
    if operator == "prefix":
        least, greatest = (None if end is None else end[: len(value)] for end in (least, greatest))
        if (least is not None and least > value) or (greatest is not None and greatest < value):
            return NONE
        return ALL if least == greatest == value else SOME
    strict = operator in ("<", ">=")  # whether `value` itself falls on the upper side
    all_below = greatest is not None and (greatest < value if strict else greatest <= value)
    all_above = least is not None and (least >= value if strict else least > value)
    if all_below == all_above:
        return SOME
    return ALL if all_below == (operator in ("<", "<=")) else NONE


def _compile(bound: Bound, leaf: Callable[[Test | PartitionTest], Judge[T]]) -> Judge[T]:
    if not isinstance(bound, AllOf | AnyOf):
        return leaf(bound)
    judges = [_compile(operand, leaf) for operand in bound.operands]
    neutral, decisive = (ALL, NONE) if isinstance(bound, AllOf) else (NONE, ALL)

    def combined(subject: T) -> int:
        result = neutral
        for judge in judges:
            outcome = judge(subject)
            if outcome == decisive:
                return decisive
            if outcome == SOME:
                result = SOME
        return result

    return combined


def _agree(verdicts: Iterable[int]) -> int:
    """Each verdict is about the same rows, so the first that is certain stands."""
    return next((outcome for outcome in verdicts if outcome != SOME), SOME)


def judge_partitions(test: Test | PartitionTest, spec: PartitionSpec) -> Judge[Partition]:
    if isinstance(test, PartitionTest):
        shared = [(term, index) for term, index in enumerate(_positions(test, spec)) if index is not None]
        wanted = {tuple(partition[term] for term, _ in shared) for partition in test.partitions}
        found = ALL if len(shared) == len(test.terms) else SOME
        return lambda partition: found if tuple(partition[index] for _, index in shared) in wanted else NONE
    fields = _field_judges(test, spec)
    if not fields:
        return lambda _: SOME
    return lambda partition: _agree(judge(_value_bounds(partition[index])) for index, _, judge in fields)


def _positions(test: PartitionTest, spec: PartitionSpec) -> list[int | None]:
    positions = {(f.source_id, f.transform): index for index, f in enumerate(spec.fields)}
    return [positions.get((column.id, transform)) for column, transform in test.terms]


def _field_judges(test: Test, spec: PartitionSpec) -> list[tuple[int, Transform, Judge[Bounds]]]:
    """For each partition field on the test's column, a judge of bounds on that field's values."""

    def judge_for(transform: Transform) -> Judge[Bounds]:
        source = test.column.primitive
        if transform.name == "bucket" and test.operator == "in":
            buckets = Test("in", test.column, tuple(sorted({transform.apply(source, v) for v in test.values})))
            return lambda bounds: min(verdict(buckets, bounds), SOME)
        return lambda bounds: verdict(test, _source_bounds(transform, source, bounds))

    return [
        (index, f.transform, judge_for(f.transform))
        for index, f in enumerate(spec.fields)
        if f.source_id == test.column.id and f.transform.known and f.transform != VOID
    ]


def _source_bounds(transform: Transform, source: Primitive, bounds: Bounds) -> Bounds:
    if bounds.least is None or bounds.greatest is None:
        return bounds._replace(least=None, greatest=None)
    return Bounds(*transform.source_range(source, bounds.least, bounds.greatest), *bounds[2:])


def _value_bounds(value: Any) -> Bounds:
    if value is None or value != value:
        return Bounds(nulls=value is None, nans=value is not None, values=False)
    return Bounds(value, value, nulls=False, nans=False)


def _summary_bounds(summary: FieldSummary, kind: Primitive) -> Bounds:
    least, greatest = decode_bounds(kind, summary.lower_bound, summary.upper_bound)
    nans = kind.name in FLOATS and summary.contains_nan is not False
    # Absent bounds mean "only nulls and NaNs", unless the summary denies having those too.
    values = summary.lower_bound is not None or not (summary.contains_null or summary.contains_nan)
    return Bounds(least, greatest, summary.contains_null, nans, values)


def decode_bounds(kind: Primitive, lower: bytes | None, upper: bytes | None) -> tuple[Any, Any]:
    try:
        least = None if lower is None else from_bytes(kind, lower)
        greatest = None if upper is None else from_bytes(kind, upper)
    except (UnicodeDecodeError, struct.error):
        return None, None
    # Old writers put NaN in bounds, and Java orders UUIDs as signed numbers. Neither bounds anything.
    if least != least or greatest != greatest or (least is not None and greatest is not None and least > greatest):
        return None, None
    return least, greatest


def _partitions_within(test: PartitionTest, bounds_of: Callable[[Column], Bounds]) -> int:
    ranges = []
    for column, transform in test.terms:
        bounds = bounds_of(column)
        ordered = transform.name != "bucket" and not (transform.name == "truncate" and isinstance(bounds.least, int))
        ends = [transform.apply(column.primitive, end) if ordered else None for end in bounds[:2]]
        ranges.append(Bounds(ends[0], ends[1], *bounds[2:]))
    return SOME if _any_within(test.partitions, ranges) else NONE


def _any_within(partitions: Iterable[Partition], ranges: Sequence[Bounds]) -> bool:
    return any(all(map(_within, partition, ranges)) for partition in partitions)


def _within(value: Any, bounds: Bounds) -> bool:
    if value is None or value != value:
        return bounds.nulls if value is None else bounds.nans
    least, greatest = bounds[:2]
    return bounds.values and (least is None or least <= value) and (greatest is None or value <= greatest)
