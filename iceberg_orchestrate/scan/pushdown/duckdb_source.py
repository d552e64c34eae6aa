"""Rows as a DuckDB relation."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.dataset as ds

from ...spec.arrow_versions import is_uuid
from .conditions import Chain, Check, Condition, Negation
from .duckdb_filters import condition_of, passing

if TYPE_CHECKING:
    from ..rows import Rows


class Source(ds.Dataset):  # type: ignore[misc]
    """DuckDB tells only an Arrow dataset its columns and filter. This has the two members that DuckDB uses.

    The inherited ones would crash, since no dataset of Arrow's is behind it, so it is given to nobody else.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._own_names = dict(zip(_distinct(rows.schema.names), rows.schema.names, strict=True))
        self._schema = pa.schema(f.with_name(name) for f, name in zip(rows.schema, self._own_names, strict=True))

    @property
    def schema(self) -> pa.Schema:
        return self._schema

    def relation(self, connection: Any) -> Any:
        """Each query of it reads the rows anew."""
        relation = connection.from_arrow(self)
        # DuckDB pushes no filter through an expression. On a UUID it would try for a join, and fail.
        names = [quoted(f.name) for f in self._schema if is_uuid(f.type) or not _pushes_true_filters()]
        hidden = ", ".join(f"CASE WHEN {name} IS NOT NULL THEN {name} END AS {name}" for name in names)
        return relation.project(f"* REPLACE ({hidden})") if names else relation

    def scanner(self, columns: Sequence[str] | None = None, filter: Any = None) -> _Scanner:
        """What DuckDB calls for each scan in a query. The filter's columns are among `columns`."""
        schema = pa.schema(self._schema.field(name) for name in columns or self._schema.names)
        return _Scanner(pa.RecordBatchReader.from_batches(schema, self._batches(schema, filter)))

    def _batches(self, schema: pa.Schema, expression: Any) -> Iterator[pa.RecordBatch]:
        condition = None if expression is None else condition_of(expression, schema)
        names = [self._own_names[name] for name in schema.names]
        for rows in self._rows._for_engine(names, self._in_own_names(condition)):
            rows = pa.Table.from_arrays(rows.columns, schema=schema)
            yield from (rows if expression is None else passing(condition, rows)).to_batches()

    def _in_own_names(self, condition: Condition) -> Condition:
        if isinstance(condition, Check):
            return replace(condition, path=(self._own_names[condition.path[0]], *condition.path[1:]))
        if isinstance(condition, Chain):
            return Chain(condition.operator, tuple(map(self._in_own_names, condition.operands)))
        return condition and Negation(self._in_own_names(condition.operand))


@dataclass(frozen=True)
class _Scanner:
    """Arrow's own would read ahead without a bound."""

    reader: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.reader


def quoted(*parts: str) -> str:
    """A name for DuckDB's SQL."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def folded(name: str) -> str:
    """A name as DuckDB compares it, which ignores the case of ASCII letters only."""
    return name.encode().lower().decode()


def _pushes_true_filters() -> bool:
    """1.5.0 to 1.5.2 push only the `is null` of a top-N with nulls first, and 1.1 pushes bytes as their escapes."""
    version = tuple(map(int, re.findall(r"\d+", sys.modules["duckdb"].__version__)[:3]))
    return version >= (1, 5, 3) or (1, 4, 4) <= version < (1, 5)


def _distinct(names: Sequence[str]) -> Iterator[str]:
    """DuckDB would number names that differ only by case, and then ask for columns that are not there."""
    reserved = set(map(folded, names))
    given: set[str] = set()
    for name in names:
        chosen, number = name, 0
        while folded(chosen) in (given | reserved if number else given):
            number += 1
            chosen = f"{name}_{number}"
        given.add(folded(chosen))
        yield chosen
