"""An erasure's filter. Its values identify a person, so they must reach no message, log line or snapshot."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from urllib.parse import quote_plus

from ..errors import IcebergError, InvalidFilter, Remedy
from ..spec.binding import Bound, bind
from ..spec.expressions import Expression, InPartitions, Junction, Not, Predicate, any_of
from ..spec.filter_parser import as_expression, parse_filter
from ..storage.redaction import raise_alone
from ..storage.state import TableState

logger = logging.getLogger("iceberg_orchestrate")

_PARTITION_FOLDER = re.compile(r"(/[^/=\s]+=)[^/\s]*(?=/)")
_WORD = re.compile(r"[^\W_]")
_SHORTEST_MASKED = 4  # a shorter value is also a count or a word of our own, where the gap would give it away


@dataclass(frozen=True)
class PrivateFilter:
    expression: Expression = field(repr=False)

    @staticmethod
    def of(where: str | Expression, parameters: Mapping[str, Any] | None = None) -> PrivateFilter:
        try:
            expression = parse_filter(where, parameters) if isinstance(where, str) else as_expression(where)
        except InvalidFilter:
            raise_alone(
                InvalidFilter(
                    "The filter does not parse, or lacks a parameter. It is not shown, since it may identify a person. "
                    "Write a column, a comparison and a value, with text in single quotes: email = 'a@example.org'."
                )
            )
        if not any(True for _ in _tests(expression)):
            raise InvalidFilter("An erasure needs a filter on a column. To remove all rows, drop and purge the table.")
        return PrivateFilter(expression)

    @cached_property
    def columns(self) -> list[str]:
        tests = _tests(self.expression)
        names = ([t.column] if isinstance(t, Predicate) else [name for name, _ in t.terms] for t in tests)
        return list(dict.fromkeys(name for each in names for name in each))

    def part_on(self, columns: Collection[str]) -> PrivateFilter | None:
        """The alternatives of an "or" that name only these columns. Whatever passes them passes the filter."""
        whole = self.expression
        parts = whole.operands if isinstance(whole, Junction) and whole.operator == "or" else (whole,)
        kept = [part for part in parts if (own := PrivateFilter(part).columns) and set(own) <= set(columns)]
        return PrivateFilter(any_of(kept)) if kept else None

    def bound_to(self, state: TableState) -> Bound:
        schema = state.metadata.schema
        columns = [schema.column(name) for name in self.columns]
        try:
            return bind(self.expression, schema)
        except InvalidFilter:
            types = ", ".join(f"{column.name!r} has type {column.field.type}" for column in columns)
            raise_alone(
                InvalidFilter(
                    f"The filter does not fit {state.name}, where {types}. Nothing was erased. Give values of the "
                    "column's type, for columns that are not inside a list or map."
                )
            )

    @cached_property
    def _texts(self) -> list[str]:
        values = (value for test in _tests(self.expression) if isinstance(test, Predicate) for value in test.values)
        texts = {value.hex() if isinstance(value, bytes) else str(value) for value in values}
        return sorted({*texts, *map(quote_plus, texts)} - {""}, key=len, reverse=True)

    def shows_in(self, text: str) -> bool:
        """Whether a value is in the text, other than as a part of a longer word or number."""
        return any(_as_word(value).search(text) for value in self._texts if value in text)

    def masked(self, text: str) -> str:
        """Without the filter's values, and without any partition value in a path."""
        text = _PARTITION_FOLDER.sub(r"\1***", text)
        for value in self._texts:
            if len(value) >= _SHORTEST_MASKED and value in text:
                text = _as_word(value).sub("***", text)
        return text

    @contextmanager
    def kept_private(self) -> Iterator[None]:
        """Mask what is raised, and what any thread logs: storage names the paths that it fails on."""

        def mask(record: logging.LogRecord) -> bool:
            if (masked := self.masked(message := record.getMessage())) != message:
                record.msg, record.args = masked, ()
            return True

        logger.addFilter(mask)
        try:
            yield
        except IcebergError as error:
            if remedy := error.remedy:
                parts = (self.masked(part) if isinstance(part, str) else part for part in remedy.parts)
                error.remedy = Remedy(remedy.template, *parts)
            error.cause = self.masked(error.cause)
            error.args = (error.worded(str) if remedy else error.cause,)
            raise_alone(error)
        finally:
            logger.removeFilter(mask)


def _as_word(value: str) -> re.Pattern[str]:
    return re.compile(f"(?<!{_WORD.pattern}){re.escape(value)}(?!{_WORD.pattern})")


def _tests(expression: Expression) -> Iterator[Predicate | InPartitions]:
    if isinstance(expression, Not):
        yield from _tests(expression.operand)
    elif isinstance(expression, Junction):
        for operand in expression.operands:
            yield from _tests(operand)
    elif isinstance(expression, Predicate | InPartitions):
        yield expression
