"""A filter bound to a schema: columns by id, values in stored form, and negation pushed down to the tests.

Pruning and row filtering both work from this one form, so they cannot disagree on what a filter means.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import InvalidFilter
from .expressions import Expression, InPartitions, Junction, Not, Predicate
from .partitioning import Partition
from .transforms import Transform
from .types import FLOATS, OPAQUE, Column, Primitive, Schema
from .values import locate, value_range

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}


@dataclass(frozen=True)
class Test:
    """Null passes only "null" and "not nan". NaN passes only "nan", "not null" and "not in"."""

    operator: str  # < <= > >=, or one of in, null, nan and prefix, with or without "not " before it
    column: Column
    values: tuple[Any, ...] = ()  # sorted


@dataclass(frozen=True)
class PartitionTest:
    terms: tuple[tuple[Column, Transform], ...]
    partitions: frozenset[Partition]


@dataclass(frozen=True)
class AllOf:
    operands: tuple[Bound, ...]


@dataclass(frozen=True)
class AnyOf:
    operands: tuple[Bound, ...]


Bound: TypeAlias = Test | PartitionTest | AllOf | AnyOf

ALWAYS = AllOf(())
NEVER = AnyOf(())


def bind(expression: Expression, schema: Schema, negated: bool = False) -> Bound:
    if isinstance(expression, Not):
        return bind(expression.operand, schema, not negated)
    if isinstance(expression, Junction):
        operands = tuple(bind(operand, schema, negated) for operand in expression.operands)
        return AllOf(operands) if (expression.operator == "and") != negated else AnyOf(operands)
    if isinstance(expression, InPartitions):
        return _bind_partitions(expression, schema, negated)
    assert isinstance(expression, Predicate)
    return _bind_predicate(expression, _filterable(schema.column(expression.column)), negated)


def columns_of(bound: Bound) -> Iterator[Column]:
    if isinstance(bound, Test):
        yield bound.column
    elif isinstance(bound, PartitionTest):
        yield from (column for column, _ in bound.terms)
    else:
        for operand in bound.operands:
            yield from columns_of(operand)


def _filterable(column: Column) -> Column:
    if column.repeated:
        raise InvalidFilter(
            f"{column.name!r} lies inside a list or map, where filters cannot reach. Filter after reading."
        )
    return column


def _bind_partitions(expression: InPartitions, schema: Schema, negated: bool) -> Bound:
    if negated:
        raise InvalidFilter("A filter of changed partitions cannot be negated. Filter on the columns instead.")
    terms = tuple((_filterable(schema.column(name)), transform) for name, transform in expression.terms)
    for column, transform in terms:
        if not isinstance(column.field.type, Primitive) or not transform.accepts(column.field.type):
            raise InvalidFilter(
                f"The partitions are by {transform} of {column.name!r}, which here has type {column.field.type}. "
                "Give the column the type that it has in the source table."
            )
    return PartitionTest(terms, expression.partitions)


def _bind_predicate(predicate: Predicate, column: Column, negated: bool) -> Bound:
    operator, kind = predicate.operator, column.field.type
    prefix = "not " if negated else ""
    if operator == "null":
        return Test(prefix + operator, column)
    needs = {"nan": FLOATS, "prefix": {"string"}}.get(operator)
    if not isinstance(kind, Primitive) or kind.name in OPAQUE or (needs and kind.name not in needs):
        raise InvalidFilter(
            f"The condition `{predicate}` does not apply to a column of type {kind}. Use another condition."
        )
    located = list(_locate_all(column, predicate.values))
    if operator in _OPPOSITE:
        test = _bind_comparison(_OPPOSITE[operator] if negated else operator, column, *located[0])
        # NaN fails a comparison, so it passes the comparison's negation.
        return AnyOf((test, Test("nan", column))) if negated and kind.name in FLOATS else test
    limits = value_range(kind)
    values = sorted({v for v, exact in located if exact and (not limits or limits[0] <= v <= limits[1])})
    if operator == "in" and not values:
        return Test("not null", column) if negated else NEVER
    return Test(prefix + operator, column, tuple(values))


def _locate_all(column: Column, values: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    kind = column.primitive
    for value in values:
        try:
            yield locate(kind, value)
        except (ValueError, OverflowError) as error:
            raise InvalidFilter(
                f"Column {column.name!r} has type {kind} and cannot be compared with {value!r:.80}: {error}."
            ) from None


def _bind_comparison(operator: str, column: Column, floor: Any, exact: bool) -> Bound:
    if not exact:  # the value lies between two that the column can hold
        operator = "<=" if operator in ("<", "<=") else ">"
    limits = value_range(column.primitive)
    if limits and not limits[0] <= floor <= limits[1]:
        return Test("not null", column) if (floor > limits[1]) == (operator in ("<", "<=")) else NEVER
    return Test(operator, column, (floor,))
