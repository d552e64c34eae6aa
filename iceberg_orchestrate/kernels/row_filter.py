"""A bound filter on Arrow rows."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ..spec.binding import AllOf, Bound, PartitionTest, Test
from .arrays import values_of
from .row_keys import partitions_of, transformed

Mask = npt.NDArray[np.bool_]

_COMPARE = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}


def matches(bound: Bound, rows: pa.Table) -> Mask:
    """True for each row that passes. Negation is already pushed down, so "unknown" can count as false."""
    if isinstance(bound, Test):
        passed: Mask = _test(bound, values_of(rows, bound.column)).fill_null(False).to_numpy(zero_copy_only=False)
        return passed
    if isinstance(bound, PartitionTest):
        keys = [transformed(values_of(rows, c), transform, c.primitive) for c, transform in bound.terms]
        codes, partitions = partitions_of(keys)
        return np.array([partition in bound.partitions for partition in partitions], bool)[codes]
    conjunction = isinstance(bound, AllOf)
    result = np.full(rows.num_rows, conjunction)
    for operand in bound.operands:
        result = result & matches(operand, rows) if conjunction else result | matches(operand, rows)
    return result


def _test(test: Test, values: pa.Array) -> pa.Array:
    operator = test.operator.removeprefix("not ")
    floating = pa.types.is_floating(values.type)
    if operator == "null":
        passed = values.is_null()
    elif operator == "nan":
        passed = pc.is_nan(values).fill_null(False)
    elif operator == "prefix":
        passed = pc.starts_with(values, test.values[0])
    elif operator in _COMPARE or len(test.values) == 1:
        # Compared as doubles, since a literal may lie beyond the range of a float.
        passed = _COMPARE.get(operator, pc.equal)(values, pa.scalar(test.values[0], None if floating else values.type))
    else:
        zeros = (0.0, -0.0) if floating and 0 in test.values else ()
        wanted = pa.array([*test.values, *zeros], pa.float64() if floating else values.type)
        passed = pc.if_else(values.is_valid(), pc.is_in(values.cast(wanted.type), value_set=wanted), None)
    return pc.invert(passed) if test.operator.startswith("not ") else passed
