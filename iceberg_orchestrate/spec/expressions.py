"""Filters as users write them: `col("region") == text`. They name columns, and know no schema yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..errors import InvalidFilter

if TYPE_CHECKING:
    from .transforms import Transform

MAX_DEPTH = 100


class Expression:
    """A filter on rows. Make one with `col` or `parse_filter`, and combine filters with `&`, `|` and `~`.

    As in SQL, a comparison with null is neither true nor false, so `col("x") != 2` does not match a null.
    """

    depth: int = 0

    def __and__(self, other: Expression) -> Expression:
        return all_of([self, other])

    def __or__(self, other: Expression) -> Expression:
        return any_of([self, other])

    def __invert__(self) -> Expression:
        return Not(self)

    def __bool__(self) -> bool:
        raise InvalidFilter(
            "A filter has no truth value. Combine filters with &, | and ~, not with and, or, not or a < b < c."
        )


@dataclass(frozen=True)
class Predicate(Expression):
    operator: str  # one of < <= > >= in null nan prefix
    column: str
    values: tuple[Any, ...] = ()

    def __str__(self) -> str:
        shown = [repr(v.isoformat() if hasattr(v, "isoformat") else v) for v in self.values[:5]]
        text = ", ".join(shown) + (", ..." if len(self.values) > 5 else "")
        if self.operator == "in":
            return f"{self.column} = {text}" if len(self.values) == 1 else f"{self.column} in ({text})"
        spelling = {"null": "is null", "nan": "is nan", "prefix": "starts with"}.get(self.operator, self.operator)
        return f"{self.column} {spelling} {text}".rstrip()


@dataclass(frozen=True)
class InPartitions(Expression):
    """Rows whose transformed columns give one of these tuples of stored values."""

    terms: tuple[tuple[str, Transform], ...]
    partitions: frozenset[tuple[Any, ...]]

    def __str__(self) -> str:
        return f"in {len(self.partitions)} partition(s) of {', '.join(f'{t}({name})' for name, t in self.terms)}"


@dataclass(frozen=True)
class Not(Expression):
    operand: Expression
    depth: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        _set_depth(self, self.operand.depth)

    def __str__(self) -> str:
        return f"not ({self.operand})"


@dataclass(frozen=True)
class Junction(Expression):
    """With no operands, "and" is true and "or" is false."""

    operator: str
    operands: tuple[Expression, ...]
    depth: int = field(default=-1, compare=False, repr=False)

    def __str__(self) -> str:
        if not self.operands:
            return "true" if self.operator == "and" else "false"
        shown = [f"({e})" if isinstance(e, Junction) else str(e) for e in self.operands[:6]]
        return f" {self.operator} ".join(shown + ["..."] * (len(self.operands) > 6))


TRUE = Junction("and", (), 0)
FALSE = Junction("or", (), 0)


def too_deep() -> InvalidFilter:
    return InvalidFilter(f"The filter is nested more than {MAX_DEPTH} deep. Flatten it; an IN list can be any length.")


def _set_depth(expression: Expression, below: int) -> None:
    if below >= MAX_DEPTH:
        raise too_deep()
    object.__setattr__(expression, "depth", below + 1)


def _join(operator: str, expressions: Iterable[Expression]) -> Expression:
    """Chains stay flat, so that a thousand alternatives are one level deep."""
    operands: list[Expression] = []
    below = 0
    for expression in expressions:
        if not isinstance(expression, Expression):
            raise InvalidFilter(
                f"{expression!r} is not a filter. Put each comparison in parentheses: (a == 1) & (b == 2)."
            )
        if isinstance(expression, Junction) and expression.operator == operator:
            operands.extend(expression.operands)
            below = max(below, expression.depth - 1)
        else:
            operands.append(expression)
            below = max(below, expression.depth)
    if len(operands) == 1:
        return operands[0]
    joined = Junction(operator, tuple(operands))
    _set_depth(joined, below)
    return joined


def all_of(expressions: Iterable[Expression]) -> Expression:
    return _join("and", expressions)


def any_of(expressions: Iterable[Expression]) -> Expression:
    return _join("or", expressions)


def is_collection(values: Any) -> bool:
    """Whether it stands for several values: a list, a set, an array or a Series, say."""
    is_one = isinstance(values, str | bytes | bytearray) or getattr(values, "ndim", 1) == 0
    return not is_one and (isinstance(values, Iterable) or hasattr(values, "__len__"))


@dataclass(frozen=True, eq=False)
class ColumnRef:
    """A column in a filter, from `col`. Compare it with a value by `==`, `!=`, `<`, `<=`, `>` or `>=`.

    Attributes:
        name: The column's name.
    """

    name: str

    def _compare(self, operator: str, *values: Any) -> Expression:
        if any(value is None for value in values):
            raise InvalidFilter(
                f"Column {self.name!r} is compared with null, which matches no row. Use IS NULL or .is_null()."
            )
        return Predicate(operator, self.name, values)

    def __eq__(self, value: object) -> Expression:  # type: ignore[override]
        return self._compare("in", value)

    def __ne__(self, value: object) -> Expression:  # type: ignore[override]
        return ~self._compare("in", value)

    def __lt__(self, value: Any) -> Expression:
        return self._compare("<", value)

    def __le__(self, value: Any) -> Expression:
        return self._compare("<=", value)

    def __gt__(self, value: Any) -> Expression:
        return self._compare(">", value)

    def __ge__(self, value: Any) -> Expression:
        return self._compare(">=", value)

    def isin(self, values: Iterable[Any]) -> Expression:
        """A filter for rows whose value is one of these.

        Args:
            values: A list, an Arrow array or a series of values, without nulls.

        Raises:
            InvalidFilter: It is a single value, or holds a null.
        """
        if not is_collection(values):
            raise InvalidFilter(f"isin() takes a list of values, not {values!r}. Use == for one value.")
        if hasattr(values, "to_arrow") and str(getattr(values, "dtype", "")).startswith("Datetime"):
            values = values.to_arrow()  # a Polars Series, which would drop nanoseconds from Python's values
        return self._compare("in", *(values.to_pylist() if hasattr(values, "to_pylist") else values))

    def between(self, least: Any, greatest: Any) -> Expression:
        """A filter for rows whose value lies in a range, with both ends included.

        Args:
            least: The lower end.
            greatest: The upper end.
        """
        return self._compare(">=", least) & self._compare("<=", greatest)

    def starts_with(self, prefix: str) -> Expression:
        """A filter for rows whose text starts with a prefix.

        Args:
            prefix: The prefix, in which no character is a wildcard.
        """
        return self._compare("prefix", prefix)

    def is_null(self) -> Expression:
        """A filter for rows whose value is null."""
        return Predicate("null", self.name)

    def is_not_null(self) -> Expression:
        """A filter for rows whose value is not null."""
        return ~self.is_null()

    def is_nan(self) -> Expression:
        """A filter for rows whose floating-point value is NaN."""
        return Predicate("nan", self.name)


def col(name: str) -> ColumnRef:
    """A column to compare with values, which makes a filter.

    Args:
        name: The column's name. A struct's field is named like "address.city".

    Example:
        >>> from iceberg_orchestrate import col
        >>> orders.scan((col("region") == "north") & (col("amount") > 10)).count()
        1
    """
    if not isinstance(name, str):
        raise InvalidFilter(f"col() takes a column's name, not {name!r}.")
    return ColumnRef(name)
