"""An engine's filter, and the filter of ours that passes at least the same rows.

Polars and DuckDB agree with each other and differ from Iceberg: NaN equals itself and is above every number.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from ...errors import InvalidFilter
from ...spec.arrow_types import arrow_type, is_text, plain_type
from ...spec.binding import ALWAYS, AllOf, AnyOf, Bound, Test, bind
from ...spec.expressions import Predicate
from ...spec.types import FLOATS, OPAQUE, Column, Primitive, Schema

Path: TypeAlias = tuple[str, ...]

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True, eq=False)
class Check:
    """A test of one column. But for "null", it is neither true nor false of a null."""

    operator: str  # one of < <= > >= in null nan prefix
    path: Path
    values: pa.Array | None = None


@dataclass(frozen=True)
class Negation:
    operand: Condition


@dataclass(frozen=True)
class Chain:
    operator: str  # "and" or "or"
    operands: tuple[Condition, ...]


Condition: TypeAlias = Check | Negation | Chain | None  # None is a test that we do not understand


def chained(operator: str, *conditions: Condition) -> Chain:
    """Flat, so that a thousand alternatives are one level deep."""
    groups = (c.operands if isinstance(c, Chain) and c.operator == operator else (c,) for c in conditions)
    return Chain(operator, tuple(operand for group in groups for operand in group))


def weaker_filter(condition: Condition, schema: Schema, negated: bool = False) -> Bound:
    """Passes every row of which the condition is true or, if `negated`, false. When in doubt, it passes all."""
    if condition is None:
        return ALWAYS
    if isinstance(condition, Negation):
        return weaker_filter(condition.operand, schema, not negated)
    if isinstance(condition, Chain):
        operands = [weaker_filter(operand, schema, negated) for operand in condition.operands]
        if (condition.operator == "and") != negated:
            return AllOf(tuple(operand for operand in operands if operand != ALWAYS))
        return ALWAYS if ALWAYS in operands else AnyOf(tuple(operands))
    column = schema.by_name.get(".".join(condition.path))
    if column is None or column.path != condition.path or column.repeated:
        return ALWAYS
    try:
        return _weaker_check(condition, column, schema, negated)
    except (InvalidFilter, pa.ArrowException, ValueError, OverflowError):  # a value that the column cannot hold
        return ALWAYS


def _weaker_check(check: Check, column: Column, schema: Schema, negated: bool) -> Bound:
    operator, values, kind = check.operator, check.values, column.field.type
    if not isinstance(kind, Primitive) or kind.name in OPAQUE:
        return ALWAYS
    if values is None:
        return bind(Predicate(operator, column.name), schema, negated)
    stored_as = plain_type(arrow_type(kind))
    if values.null_count or _family(values.type) != _family(stored_as):
        return ALWAYS
    if negated and operator in _OPPOSITE:
        operator, negated = _OPPOSITE[operator], False
    if pa.types.is_timestamp(stored_as):
        return _weaker_time_check(operator, column, values, stored_as.unit, negated)
    exact = values.cast(stored_as)
    if not exact.cast(values.type).equals(values):  # rounded, or NaN
        return ALWAYS
    bound = bind(Predicate(operator, column.name, tuple(exact.to_pylist())), schema, negated)
    return AnyOf((bound, Test("nan", column))) if kind.name in FLOATS and operator in (">", ">=") else bound


def _weaker_time_check(operator: str, column: Column, values: pa.Array, unit: str, negated: bool) -> Bound:
    """In ticks, since Python's datetime holds neither nanoseconds nor every year."""
    step, rest = divmod(_NANOSECONDS[values.type.unit], _NANOSECONDS[unit])
    if rest or not len(values):
        return ALWAYS
    ticks = sorted({tick * step for tick in values.cast(pa.int64()).to_pylist()})
    # To compare with a coarser value, an engine cuts the column to that unit, upwards or downwards.
    least, greatest = ticks[0] - step + 1, ticks[-1] + step - 1
    if least < -(2**63) or greatest >= 2**63:
        return ALWAYS
    if step == 1:
        return Test("not in" if negated else operator, column, tuple(ticks))
    above, below = Test(">=", column, (least,)), Test("<=", column, (greatest,))
    return ALWAYS if negated else {"<": below, ">": above}.get(operator[0], AllOf((above, below)))


def _family(kind: pa.DataType) -> str:
    """Within one, engines compare by value. Across them, each has its own casts."""
    if pa.types.is_timestamp(kind):
        return "timestamptz" if kind.tz else "timestamp"
    families = {
        "text": is_text(kind),
        "bytes": "binary" in str(kind) and not pa.types.is_nested(kind),
        "integer": pa.types.is_integer(kind),
        "float": pa.types.is_floating(kind),
        "decimal": pa.types.is_decimal(kind),
        "time": pa.types.is_time(kind),
    }
    return next((name for name, fits in families.items() if fits), str(kind))
