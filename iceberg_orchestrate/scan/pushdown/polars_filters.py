"""Reading the filter that Polars gives to a source.

Polars shows an expression only as JSON, whose form changes between versions. What is not known here skips nothing.
"""

from __future__ import annotations

import json
import sys
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import pass_on_if_interrupt
from .conditions import Check, Condition, Negation, Path, chained

_COMPARISONS = {"Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">=", "Eq": "in", "NotEq": "in"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "in": "in"}
_CHAINS = {"And": "and", "LogicalAnd": "and", "Or": "or", "LogicalOr": "or"}
_TESTS = {"IsNull": "null", "IsNotNull": "null", "IsNan": "nan", "IsNotNan": "nan"}
_ENDS = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}

_Literals = dict[str, Any]  # expressions by their JSON


def condition_of(predicate: Any) -> Condition:
    """What we understand of a Polars expression."""
    try:
        return _condition(_tree(predicate), _literals(predicate))
    except Exception as error:  # a Python function inside it, say, or a form of another version
        pass_on_if_interrupt(error)
        return None


def without_hints(predicate: Any) -> Any:
    """The predicate without the optional bound that some versions add for a top-k, and panic if asked to apply."""
    if predicate is None or "dynamic_pred" not in str(predicate):
        return predicate
    match _tree(predicate):
        case {"Display": {"fmt_str": str(text)}} if text.startswith("dynamic_pred"):
            return None
        case {"BinaryExpr": {"op": "And"}}:
            kept = [part for part in map(without_hints, predicate.meta.pop()) if part is not None]
            return sys.modules["polars"].all_horizontal(kept) if kept else None
    return predicate


def _tree(expression: Any) -> Any:
    return json.loads(expression.meta.serialize(format="json"))


def _literals(predicate: Any) -> _Literals:
    """Their values are asked of Polars, since its JSON does not keep them all."""
    found, waiting = {}, [predicate]
    while waiting:
        expression = waiting.pop()
        waiting += (inputs := expression.meta.pop())
        if not inputs and "Literal" in (tree := _tree(expression)):
            found[json.dumps(tree)] = expression
    return found


def _condition(node: Any, literals: _Literals) -> Condition:
    match node:
        case {"BinaryExpr": {"left": left, "op": name, "right": right}} if name in _CHAINS:
            return chained(_CHAINS[name], _condition(left, literals), _condition(right, literals))
        case {"BinaryExpr": {"left": left, "op": name, "right": right}} if name in _COMPARISONS:
            operator = _COMPARISONS[name]
            check = _check(operator, left, right, literals) or _check(_MIRRORED[operator], right, left, literals)
            return Negation(check) if name == "NotEq" else check
        case {"Function": {"input": inputs, "function": {"Boolean": function}}}:
            return _boolean_function(function, inputs, literals)
        case {"Function": {"input": [column, prefix], "function": {"StringExpr": "StartsWith"}}}:
            return _check("prefix", column, prefix, literals)
    return Check("in", path, pa.array([True])) if (path := _path(node)) else None


def _boolean_function(function: Any, inputs: list[Any], literals: _Literals) -> Condition:
    match function, inputs:
        case "Not", [operand]:
            return Negation(_condition(operand, literals))
        case str(), [column] if function in _TESTS and (path := _path(column)):
            check = Check(_TESTS[function], path)
            return Negation(check) if "Not" in function else check
        case {"IsBetween": {"closed": closed}}, [column, *ends]:
            checks = (_check(sign, column, end, literals) for sign, end in zip(_ENDS[closed], ends, strict=True))
            return chained("and", *checks)
        case "IsIn" | {"IsIn": {"nulls_equal": False}}, [column, values]:
            return _check("in", column, values, literals, is_list=True)
    return None


def _check(operator: str, column: Any, literal: Any, literals: _Literals, is_list: bool = False) -> Check | None:
    path, expression = _path(column), literals.get(json.dumps(literal))
    if path is None or expression is None:
        return None
    values = sys.modules["polars"].select(expression).to_series().to_arrow()
    if is_list and len(values) == 1 and pa.types.is_large_list(values.type) and not values.null_count:
        values = values.flatten()
    if not (len(values) if is_list else len(values) == 1):
        return None
    # JSON spells NaN and both infinities alike, so this may be the wrong one of them.
    if pa.types.is_floating(values.type) and not pc.all(pc.is_finite(values)).as_py():
        return None
    return Check(operator, path, values)


def _path(node: Any) -> Path | None:
    match node:
        case {"Column": str(name)}:
            return (name,)
        case {"Function": {"input": [struct], "function": {"StructExpr": {"FieldByName": str(name)}}}}:
            return (*above, name) if (above := _path(struct)) else None
    return None
