"""Filters as text: the WHERE clause of SQL, with columns on the left and values on the right."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache
from typing import Any

import lark

from ..errors import InvalidFilter, did_you_mean
from .expressions import FALSE, MAX_DEPTH, TRUE, ColumnRef, Expression, all_of, any_of, col, is_collection, too_deep

MAX_LENGTH = 8_000_000

_GRAMMAR = r"""
?start: either
?either: both (_OR both)*
?both: negation (_AND negation)*
?negation: _NOT negation -> negated | "(" either ")" | test
?test: TRUE -> always | FALSE -> never
     | column COMPARISON value -> comparison
     | column _IS [NOT] (NULL | NAN) -> state
     | column [NOT] _IN (values | parameter) -> membership
     | column [NOT] _BETWEEN value _AND value -> between
     | column [NOT] _LIKE value -> like
values: "(" value ("," value)* ")"
column: (NAME | QUOTED) ("." (NAME | QUOTED))*
?value: NUMBER -> number | _TYPE? TEXT -> text | HEX -> binary | (TRUE | FALSE | NULL) -> keyword | parameter
parameter: PARAMETER

_OR.2: /or\b/i
_AND.2: /and\b/i
_NOT.2: /not\b/i
NOT.2: /not\b/i
_IS.2: /is\b/i
_IN.2: /in\b/i
_BETWEEN.2: /between\b/i
_LIKE.2: /like\b/i
_TYPE.2: /(date|timestamptz|timestamp|time)\b/i
TRUE.2: /true\b/i
FALSE.2: /false\b/i
NULL.2: /null\b/i
NAN.2: /nan\b/i
HEX.2: /x'([0-9a-f]{2})*'/i
COMPARISON: "<=" | ">=" | "<>" | "!=" | "==" | "=" | "<" | ">"
NUMBER: /[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?(?!\w)/
TEXT: /'[^']*(''[^']*)*'/
QUOTED: /"[^"]*(""[^"]*)*"/ | /`[^`]*(``[^`]*)*`/
PARAMETER: /:[^\W\d]\w*/
NAME: /[^\W\d]\w*/
%ignore /\s+/
"""
_QUOTED_OR_PARENTHESIS = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`|[()]""")
_COMPARISONS = {"=": "eq", "==": "eq", "!=": "ne", "<>": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def parse_filter(text: str, parameters: Mapping[str, Any] | None = None) -> Expression:
    """Parse a filter that has parameters. A parameter stays a value whatever it holds, so it is safe for user input.

    Args:
        text: A condition as in SQL's `where`, with `:name` for each parameter.
        parameters: The value of each parameter.

    Raises:
        InvalidFilter: The text does not parse, or a parameter has no value.

    Example:
        >>> from iceberg_orchestrate import parse_filter
        >>> orders.scan(parse_filter("region in :wanted", {"wanted": ["north", "west"]})).count()
        1
    """
    if len(text) > MAX_LENGTH:
        raise InvalidFilter(f"The filter is longer than {MAX_LENGTH:,} characters. Pass long lists with col().isin().")
    _refuse_deep_nesting(text)
    try:
        tree = _parser().parse(text)
    except lark.UnexpectedInput as error:
        raise _syntax_error(text, error) from None
    try:
        expression: Expression = _Builder(parameters or {}).transform(tree)
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
    return expression


def as_expression(where: str | Expression | None) -> Expression:
    if where is None:
        return TRUE
    if isinstance(where, str):
        return parse_filter(where)
    if not isinstance(where, Expression):
        raise InvalidFilter(
            f"{where!r} is not a filter. Give text such as \"id = 7\", or an expression: col('id') == 7."
        )
    return where


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr", maybe_placeholders=True)


def _refuse_deep_nesting(text: str) -> None:
    depth = 0
    for token in _QUOTED_OR_PARENTHESIS.finditer(text):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth > MAX_DEPTH:
            raise too_deep()


def _syntax_error(text: str, error: lark.UnexpectedInput) -> InvalidFilter:
    token = getattr(error, "token", None)
    position = error.pos_in_stream or 0
    if token is not None and token.type == "$END":
        problem = "it ends too early"
    else:
        problem = f"{text[position : position + 20]!r} at character {position + 1} is not expected"
    shown = text if len(text) <= 120 else text[:120] + "..."
    return InvalidFilter(
        f"The filter {shown!r} does not parse: {problem}. "
        "Write a column, a comparison and a value, with text in single quotes: region = 'EU' AND amount > 10."
    )


def _unquote(token: str) -> str:
    return token[1:-1].replace(token[0] * 2, token[0]) if token[0] in "'\"`" else str(token)


def _unless(negated: object, expression: Expression) -> Expression:
    return ~expression if negated else expression


@lark.v_args(inline=True)
@dataclass
class _Builder(lark.visitors.Transformer_NonRecursive[Any, Any]):
    parameters: Mapping[str, Any]

    def either(self, *operands: Expression) -> Expression:
        return any_of(operands)

    def both(self, *operands: Expression) -> Expression:
        return all_of(operands)

    def negated(self, operand: Expression) -> Expression:
        return ~operand

    def always(self, _: str) -> Expression:
        return TRUE

    def never(self, _: str) -> Expression:
        return FALSE

    def comparison(self, column: ColumnRef, operator: str, value: Any) -> Any:
        return getattr(column, f"__{_COMPARISONS[operator]}__")(value)

    def state(self, column: ColumnRef, negated: object, state: str) -> Expression:
        return _unless(negated, column.is_null() if state.lower() == "null" else column.is_nan())

    def membership(self, column: ColumnRef, negated: object, values: Any) -> Expression:
        return _unless(negated, column.isin(values if is_collection(values) else [values]))

    def between(self, column: ColumnRef, negated: object, least: Any, greatest: Any) -> Expression:
        return _unless(negated, column.between(least, greatest))

    def like(self, column: ColumnRef, negated: object, pattern: Any) -> Expression:
        parts = re.fullmatch(r"((?:[^%_\\]|\\.)*)(%?)", pattern, re.DOTALL) if isinstance(pattern, str) else None
        if not parts:
            raise InvalidFilter(
                f"LIKE {pattern!r} is not a prefix. Only 'text%' is supported; write \\_ and \\% for those characters."
            )
        prefix = re.sub(r"\\(.)", r"\1", parts[1], flags=re.DOTALL)
        return _unless(negated, column.starts_with(prefix) if parts[2] else column == prefix)

    def values(self, *values: Any) -> list[Any]:
        return list(values)

    def column(self, *names: str) -> ColumnRef:
        return col(".".join(map(_unquote, names)))

    def number(self, token: str) -> int | Decimal:
        try:
            return int(token) if len(token) < 40 and token.lstrip("+-").isdigit() else Decimal(token)
        except InvalidOperation:
            raise InvalidFilter(f"The number {token[:40]} is out of range. Give a smaller exponent.") from None

    def text(self, token: str) -> str:
        return _unquote(token)

    def binary(self, token: str) -> bytes:
        return bytes.fromhex(token[2:-1])

    def keyword(self, token: str) -> bool | None:
        return {"t": True, "f": False, "n": None}[token[0].lower()]

    def parameter(self, token: str) -> Any:
        name = token[1:]
        if name not in self.parameters:
            raise InvalidFilter(f"The filter uses :{name}, which has no value. {did_you_mean(name, self.parameters)}")
        return self.parameters[name]
