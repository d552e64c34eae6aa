"""Reading a query: that it is one, and the tables and parameters that it names."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from typing import Any, TypeAlias

from ..errors import InvalidArgument, import_extra

TableName: TypeAlias = tuple[str, ...]  # its parts as the query spells them, without quotes


@dataclass(frozen=True)
class Statement:
    """One read-only query. `text` is what the user wrote, up to a closing semicolon."""

    text: str
    tables: tuple[TableName, ...]
    parameters: frozenset[str]


def parse_query(text: str) -> Statement:
    """Calls no catalog. A table's name always has a namespace, so no CTE can be taken for one, or hide one."""
    duckdb, sqlglot = import_extra("duckdb", "sql"), import_extra("sqlglot", "sql")
    if not isinstance(text, str) or "\0" in text:  # DuckDB would stop reading at a NUL
        raise InvalidArgument(f"{text!r:.80} is not a query. Give its text, such as 'select * from shop.orders'.")
    dialect = sqlglot.Dialect.get_or_raise("duckdb")
    try:
        with parser() as connection:
            statements = connection.extract_statements(text)
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            raise _not_one_query()
        tokens = dialect.tokenize(text)
        words = [token for token in tokens if token.token_type != sqlglot.TokenType.SEMICOLON]
        # DuckDB counts these as queries too, since it rewrites them into one.
        if words[0].text.lower() in ("pragma", "show", "describe", "desc", "summarize"):
            raise _not_one_query()
        (tree,) = dialect.parser().parse(words, text)
    except (duckdb.Error, sqlglot.errors.SqlglotError) as error:
        cause = getattr(error, "errors", None)
        where = "{description}, at line {line}, column {col}".format(**cause[0]) if cause else error
        raise InvalidArgument(f"The query cannot be read: {where}\nCorrect it, or word it another way.") from None
    found = (table.parts for table in tree.find_all(sqlglot.exp.Table))
    named = (parts for parts in found if len(parts) > 1 and isinstance(parts[-1], sqlglot.exp.Identifier))
    tables = dict.fromkeys(tuple(part.name for part in parts) for parts in named)
    end = min((token.start for token in tokens if token.start > words[-1].end), default=len(text))
    start = max((token.end + 1 for token in tokens if token.end < words[0].start), default=0)
    return Statement(text[start:end], tuple(tables), frozenset(statements[0].named_parameters))


def connect(**settings: Any) -> Any:
    """An empty DuckDB that loads nothing, and takes no file or Python variable for a table."""
    closed = ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements")
    connection = import_extra("duckdb", "sql").connect(":memory:", config=dict.fromkeys(closed, False) | settings)
    # The zone and the calendar would otherwise be those of the machine.
    connection.execute("SET TimeZone = 'UTC'; SET Calendar = 'gregorian'; SET enable_progress_bar = false")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


def parser() -> Any:
    """A connection for reading SQL, not for running it. They share a DuckDB, since one is slow to start."""
    return _shared_database(os.getpid()).cursor()


@functools.cache
def _shared_database(process_id: int) -> Any:
    """It has no thread of its own, and a forked process makes another."""
    return connect(threads=1)


def _not_one_query() -> InvalidArgument:
    return InvalidArgument(
        "The SQL is not one read-only query. Give a single SELECT, and pass its result to a write to change a table. "
        "A PIVOT has to list its values with IN."
    )
