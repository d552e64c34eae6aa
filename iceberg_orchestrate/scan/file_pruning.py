"""The verdicts of `spec.pruning.judge_files`, for all the files of a FileSet at once."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..kernels.arrays import Indices, numpy_view, validity
from ..spec.binding import AllOf, AnyOf, Bound, PartitionTest, Test
from ..spec.partitioning import Partition, PartitionSpec
from ..spec.pruning import ALL, NONE, SOME, decode_bounds, judge_files, judge_partitions
from ..spec.types import FLOATS, OPAQUE, TIMESTAMPS, Column, Primitive
from ..storage.file_set import FileSet, StatisticsColumns

Mask: TypeAlias = npt.NDArray[np.bool_]
Verdicts: TypeAlias = npt.NDArray[np.int8]

_INTEGERS = {"int", "long", "date", "time", *TIMESTAMPS}


class _End(NamedTuple):
    """The least, or the greatest, value of each file. `values` mean nothing where they are not `known`."""

    values: npt.NDArray[Any]
    known: Mask


class _Bounds(NamedTuple):
    """`spec.pruning.Bounds` of each file."""

    least: _End
    greatest: _End
    nulls: Mask
    nans: Mask
    values: Mask


class _Subject:
    """One FileSet, and what the tests of a filter have needed of it so far."""

    def __init__(self, files: FileSet) -> None:
        self.files, self._bounds = files, dict[int, _Bounds]()

    @cached_property
    def partitions(self) -> tuple[Indices, list[Partition]]:
        """The distinct partitions, and which of them each file has."""
        codes: dict[Partition, int] = {}
        each = self.files.partitions(np.arange(len(self.files)))
        return np.array([codes.setdefault(partition, len(codes)) for partition in each], np.int64), list(codes)

    @cached_property
    def statistics(self) -> StatisticsColumns:
        return self.files.statistics()

    def bounds(self, column: Column) -> _Bounds:
        if column.id not in self._bounds:
            self._bounds[column.id] = _file_bounds(self, column)
        return self._bounds[column.id]


# From a subject, and the files whose verdict still matters, to verdicts. Those of the other files mean nothing.
_Judge: TypeAlias = Callable[[_Subject, Mask], Verdicts]


def judge_file_sets(bound: Bound, spec: PartitionSpec) -> Callable[[FileSet], Verdicts]:
    judge = _compile(bound, spec)
    return lambda files: judge(_Subject(files), np.ones(len(files), np.bool_))


def _compile(bound: Bound, spec: PartitionSpec) -> _Judge:
    if not isinstance(bound, AllOf | AnyOf):
        return _leaf(bound, spec)
    judges = [_compile(operand, spec) for operand in bound.operands]
    neutral, decisive, combine = (ALL, NONE, np.minimum) if isinstance(bound, AllOf) else (NONE, ALL, np.maximum)

    def combined(subject: _Subject, open_files: Mask) -> Verdicts:
        result = np.full(len(open_files), neutral, np.int8)
        for judge in judges:
            if not (undecided := open_files & (result != decisive)).any():
                break
            result = combine(result, judge(subject, undecided))
        return result

    return combined


def _leaf(test: Test | PartitionTest, spec: PartitionSpec) -> _Judge:
    by_partition = cache(judge_partitions(test, spec))
    partitioned = isinstance(test, PartitionTest) or any(f.source_id == test.column.id for f in spec.fields)

    def judge(subject: _Subject, open_files: Mask) -> Verdicts:
        result = np.full(len(open_files), SOME, np.int8)
        if partitioned:
            codes, distinct = subject.partitions
            result = np.array(list(map(by_partition, distinct)), np.int8)[codes]
        rows = np.flatnonzero(open_files & (result == SOME))
        if len(rows) and isinstance(test, Test):
            result[rows] = _verdicts(test, subject.bounds(test.column))[rows]
        elif len(rows):  # files of an earlier spec, whose bounds have to go through a transform
            one_by_one = judge_files(test, spec)
            result[rows] = [one_by_one(entry.file) for entry in subject.files.entries(rows)]
        return result

    return judge


def _file_bounds(subject: _Subject, column: Column) -> _Bounds:
    kind, count = column.field.type, len(subject.files)
    anything, nothing = np.ones(count, np.bool_), np.zeros(count, np.bool_)
    if not isinstance(kind, Primitive) or kind.name in OPAQUE:
        return _Bounds(_End(nothing, nothing), _End(nothing, nothing), anything, anything, anything)

    def counts(name: str) -> tuple[Indices, Mask]:
        array = subject.statistics[name].of_field(column.id)
        return np.where(known := validity(array), numpy_view(array), 0), known

    records = numpy_view(subject.files.columns["record_count"])
    (nulls, knows_nulls), (values, knows_values) = counts("null_counts"), counts("value_counts")
    nans, knows_nans = counts("nan_counts") if kind.name in FLOATS else (np.zeros(count, np.int64), anything)
    least, greatest = _ends(
        kind, *(subject.statistics[n].of_field(column.id) for n in ("lower_bounds", "upper_bounds"))
    )
    return _Bounds(
        least,
        greatest,
        ~knows_nulls | (nulls != 0),
        (~knows_nans | (nans != 0)) & ~(knows_nulls & (nulls == records)),
        ~(knows_values & (values == records) & (nulls + nans == records)),
    )


def _ends(kind: Primitive, lower: pa.Array, upper: pa.Array) -> tuple[_End, _End]:
    least, greatest = _numbers(kind, lower), _numbers(kind, upper)
    if least is None or greatest is None:
        pairs = [decode_bounds(kind, *pair) for pair in zip(lower.to_pylist(), upper.to_pylist(), strict=True)]
        low, high = (np.array(side, object) for side in zip(*pairs, strict=True))
        return _End(low, np.not_equal(low, None)), _End(high, np.not_equal(high, None))  # type: ignore[call-overload]
    is_nan = (least.values != least.values) | (greatest.values != greatest.values)
    sound = ~is_nan & ~(least.known & greatest.known & (least.values > greatest.values))
    return _End(least.values, least.known & sound), _End(greatest.values, greatest.known & sound)


def _numbers(kind: Primitive, bounds: pa.Array) -> _End | None:
    """Bounds that are numbers of one width, read in place. After a type's promotion the widths may be mixed."""
    if kind.name not in _INTEGERS and kind.name not in FLOATS:
        return None
    known, present = validity(bounds), bounds.drop_null()
    widths = pc.binary_length(present).unique().to_pylist() or [8]
    if widths != [8] and (widths != [4] or kind.name in TIMESTAMPS):
        return None
    letter, values = "f" if kind.name in FLOATS else "i", present.cast(pa.binary(widths[0]))
    numbers = np.zeros(len(bounds), f"{letter}8")
    if len(values):
        with np.errstate(invalid="ignore"):  # a signalling NaN
            numbers[known] = np.frombuffer(values.buffers()[1], f"<{letter}{widths[0]}")[values.offset :][: len(values)]
    return _End(numbers, known)


def _verdicts(test: Test, bounds: _Bounds) -> Verdicts:
    operator = test.operator
    none, every = _on_values(operator.removeprefix("not "), test.values, bounds.least, bounds.greatest)
    if operator.startswith("not "):
        none, every = every, none
    nulls_pass, nans_pass = operator in ("null", "not nan"), operator in ("nan", "not null", "not in")
    may_pass = (bounds.values & ~none) | (bounds.nulls & nulls_pass) | (bounds.nans & nans_pass)
    may_fail = (bounds.values & ~every) | (bounds.nulls & (not nulls_pass)) | (bounds.nans & (not nans_pass))
    return np.where(may_pass, np.where(may_fail, SOME, ALL), NONE).astype(np.int8)


def _on_values(operator: str, values: tuple[Any, ...], least: _End, greatest: _End) -> tuple[Mask, Mask]:
    """The files in which no value passes, and those in which every value does."""
    if operator in ("null", "nan"):
        return np.ones_like(least.known), np.zeros_like(least.known)
    wanted = np.array(values, object)
    with contextlib.suppress(OverflowError):
        if least.values.dtype != object and (native := wanted.astype(least.values.dtype)).tolist() == list(values):
            wanted = native

    def rank(end: _End, side: Any, unknown: int) -> Indices:
        """How many of the wanted values lie below each file's end or, from the right, at or below it."""
        ranks = np.full(len(end.known), unknown)
        ranks[end.known] = np.searchsorted(wanted, end.values[end.known], side)
        return ranks

    if operator == "in":
        none = rank(least, "left", 0) >= rank(greatest, "right", len(values))
        return none, ~none & least.known & greatest.known & (least.values == greatest.values)
    if operator == "prefix":
        starts, ends = (
            np.array([text is not None and text.startswith(values[0]) for text in end.values], np.bool_)
            for end in (least, greatest)
        )
        return ((rank(least, "left", 0) == 1) & ~starts) | (rank(greatest, "right", 1) == 0), starts & ends
    side = "right" if operator in ("<", ">=") else "left"  # whether the value itself falls on the upper side
    all_below, all_above = rank(greatest, side, 1) == 0, rank(least, side, 0) == 1
    return (all_above, all_below) if operator in ("<", "<=") else (all_below, all_above)
