"""A write's filter as text for its snapshot's summary, so that publishing can tell what the write depends on.

What is read back passes every row that the filter did, and may pass more: a part that is too long, or whose column
is gone, is widened. docs/reference.md gives the stored form.
"""

from __future__ import annotations

import contextlib
from typing import Any

import orjson

from .binding import ALWAYS, AllOf, AnyOf, Bound, PartitionTest, Test
from .transforms import Transform
from .types import Column, Primitive, Schema
from .values import NAN, from_bytes, to_bytes

FILTER = "orchestrate.filter"

_MAX_VALUES = 400
_MAX_BYTES = 16 << 10
_EVERY_ROW = ["and"]


def filter_to_text(bound: Bound) -> str:
    for max_values in (_MAX_VALUES, 2):
        with contextlib.suppress(OverflowError):  # a value beyond a float column's range
            if len(text := orjson.dumps(_encode(bound, max_values))) <= _MAX_BYTES:
                return text.decode()
    return orjson.dumps(_EVERY_ROW).decode()


def filter_from_text(text: str, schema: Schema) -> Bound:
    try:
        return _decode(orjson.loads(text), schema)
    except (ValueError, TypeError):
        return ALWAYS


def _encode(bound: Bound, max_values: int) -> list[Any]:
    if isinstance(bound, AllOf | AnyOf):
        return ["and" if isinstance(bound, AllOf) else "or", *(_encode(part, max_values) for part in bound.operands)]
    if isinstance(bound, PartitionTest):
        kinds = _result_types(bound.terms)
        terms = [[column.id, str(transform)] for column, transform in bound.terms]
        if len(bound.partitions) > max_values:
            return _EVERY_ROW
        return ["partitions", terms, *(list(map(_hex, kinds, values)) for values in bound.partitions)]
    column, values = bound.column, bound.values
    if len(values) <= max_values:
        return [bound.operator, column.id, *(_hex(column.primitive, value) for value in values)]
    ends = AllOf((Test(">=", column, values[:1]), Test("<=", column, values[-1:])))
    return _encode(ends, max_values) if bound.operator == "in" else _EVERY_ROW


def _decode(document: list[Any], schema: Schema) -> Bound:
    operator, *operands = document
    if operator in ("and", "or"):
        return (AllOf if operator == "and" else AnyOf)(tuple(_decode(operand, schema) for operand in operands))
    subject, *values = operands
    if operator != "partitions":
        column = schema.by_id.get(subject)
        return Test(operator, column, tuple(_value(column.primitive, v) for v in values)) if column else ALWAYS
    if any(number not in schema.by_id for number, _ in subject):
        return ALWAYS
    terms = tuple((schema.by_id[number], Transform.parse(transform)) for number, transform in subject)
    kinds = _result_types(terms)
    return PartitionTest(terms, frozenset(tuple(map(_value, kinds, partition)) for partition in values))


def _result_types(terms: tuple[tuple[Column, Transform], ...]) -> list[Primitive]:
    return [transform.result_type(column.primitive) for column, transform in terms]


def _hex(kind: Primitive, value: Any) -> str | None:
    return None if value is None else to_bytes(kind, value).hex()


def _value(kind: Primitive, text: str | None) -> Any:
    value = None if text is None else from_bytes(kind, bytes.fromhex(text))
    return value if value == value else NAN
