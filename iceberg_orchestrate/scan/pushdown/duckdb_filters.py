"""The filter that DuckDB gives to an Arrow dataset, read back into what DuckDB meant by it.

DuckDB does not apply it again, and Arrow would get it wrong for NaN, -0.0 and nanoseconds. So it is applied here.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import UnsupportedFeature
from ...kernels.arrays import single
from .arrow_expressions import Call, parts_of
from .conditions import Chain, Check, Condition, Negation, Path, chained

_COMPARISONS = {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "in"}
_KERNELS = {operator: name for name, operator in _COMPARISONS.items()}
_CHAINS = {"and_kleene": "and", "or_kleene": "or"}
_TRUE, _FALSE = Chain("and", ()), Chain("or", ())


class UnclearFilter(UnsupportedFeature):
    """DuckDB left a filter to us without saying all of it. The query works if DuckDB pushes nothing down."""


def condition_of(expression: Any, schema: pa.Schema) -> Condition:
    """`schema` has the columns that DuckDB asked for. None in the result stands for `<= NaN` on one of them."""
    try:
        return _condition(parts_of(expression), schema)
    except ValueError as error:
        raise UnclearFilter(
            f"The filter {expression} of this version of DuckDB cannot be applied: {error}. "
            "Give DuckDB the rows from to_arrow() or to_batches()."
        ) from error


def passing(condition: Condition, rows: pa.Table) -> pa.Table:
    """The rows that DuckDB's own filter would keep."""
    doubted = [_values(rows, path).is_valid() for path in _float_paths(rows.schema)] if _has_doubt(condition) else []
    mask = _mask(condition, rows, reduce(pc.and_, doubted) if doubted else None).fill_null(False)
    if len(doubted) > 1 and not mask.equals(_mask(condition, rows, reduce(pc.or_, doubted)).fill_null(False)):
        raise UnclearFilter(
            "The query tests a float column with <= NaN, or joins on one that holds NaN, and DuckDB does not say "
            "which column that is. Test with IS NOT NULL, or leave the NaN keys out of the join."
        )
    return rows if mask.true_count == rows.num_rows else rows.filter(mask)


def _condition(part: Any, schema: pa.Schema) -> Condition:
    match part:
        case Call(function, _) if function in _CHAINS:
            return chained(_CHAINS[function], *(_condition(operand, schema) for operand in _operands(part)))
        case Call("invert", [Call("is_nan", [tuple(path)])]):
            return Negation(Check("nan", path))
        case Call("is_nan", [tuple(path)]):
            return Check("nan", path)
        case Call("is_null", [tuple(path)]):
            return Check("null", path)
        case Call("is_valid", [tuple(path)]):
            return Negation(Check("null", path))
        case Call("not_equal", arguments):
            return Negation(_condition(Call("equal", arguments), schema))
        case Call(function, [tuple(path), pa.Array() as value]) if function in _COMPARISONS:
            return Check(_COMPARISONS[function], path, _as_duckdb_has_it(value))
        case Call("is_in", [tuple(path)], {"value_set": values}):
            return _one_of(path, values.flatten(), _values(schema.empty_table(), path).type)
        case pa.BooleanArray():  # DuckDB writes `x > NaN` as false, and `x <= NaN` as true although a null fails it
            return None if part[0].as_py() else _FALSE
    raise ValueError(f"it uses {getattr(part, 'function', part)}")


def _operands(chain: Call) -> Iterator[Any]:
    """Without recursion, since each further alternative is one level deeper."""
    waiting: list[Any] = [chain]
    while waiting:
        part = waiting.pop()
        if isinstance(part, Call) and part.function == chain.function:
            waiting += part.arguments
        else:
            yield part


def _one_of(path: Path, values: pa.Array, kind: pa.DataType) -> Condition:
    """DuckDB checks an IN list again, so it can be left out where its values suffered on their way through Python."""
    if values.null_count or pa.types.is_floating(kind) != pa.types.is_floating(values.type):
        return _TRUE
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        if values.type.id != kind.id or getattr(kind, "unit", None) != getattr(values.type, "unit", None):
            return _TRUE
        years = pc.min_max(pc.year(values.cast(kind))).as_py()
        if years["min"] <= 1 or years["max"] >= 9999:  # which may stand for infinity
            return _TRUE
    try:
        values = values.cast(kind)
    except pa.ArrowException:
        return _TRUE
    if pa.types.is_floating(kind) and pc.any(nans := pc.is_nan(values)).as_py():
        return chained("or", Check("in", path, values.filter(pc.invert(nans))), Check("nan", path))
    return Check("in", path, values)


def _as_duckdb_has_it(values: pa.Array) -> pa.Array:
    """It keeps a timestamp with a zone in microseconds."""
    is_zoned = pa.types.is_timestamp(values.type) and values.type.tz
    return values.cast(pa.timestamp("us", "UTC"), safe=False) if is_zoned else values


def _values(rows: pa.Table, path: Path) -> pa.Array:
    values = single(rows.column(path[0]))
    for name in path[1:]:
        values = pc.struct_field(values, [values.type.get_field_index(name)])
    return _as_duckdb_has_it(values)


def _float_paths(fields: Any, above: Path = ()) -> Iterator[Path]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _float_paths(field.type, (*above, field.name))
        elif pa.types.is_floating(field.type):
            yield (*above, field.name)


def _has_doubt(condition: Condition) -> bool:
    return condition is None or (isinstance(condition, Chain) and any(map(_has_doubt, condition.operands)))


def _mask(condition: Condition, rows: pa.Table, if_unknown: pa.Array | None) -> pa.Array:
    if condition is None:
        return pa.repeat(True, rows.num_rows) if if_unknown is None else if_unknown
    if isinstance(condition, Negation):
        return pc.invert(_mask(condition.operand, rows, if_unknown))
    if isinstance(condition, Chain):
        needs_all = condition.operator == "and"
        masks = (_mask(operand, rows, if_unknown) for operand in condition.operands)
        return reduce(pc.and_kleene if needs_all else pc.or_kleene, masks, pa.repeat(needs_all, rows.num_rows))
    values, wanted = _values(rows, condition.path), condition.values
    if wanted is None:
        return values.is_null() if condition.operator == "null" else pc.is_nan(values)
    is_float = pa.types.is_floating(values.type)
    if len(wanted) != 1:
        if is_float:  # adding zero makes -0.0 into 0.0
            values, wanted = pc.add(values, 0.0), pc.add(wanted, 0.0)
        return pc.is_in(values, value_set=wanted)
    passed = pc.call_function(_KERNELS[condition.operator], [values, wanted[0]])
    return pc.or_(passed, pc.is_nan(values)) if is_float and condition.operator in (">", ">=") else passed
