"""Where a write's rows come from: files, a query, or a function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ..files import ReadOptions, read_files
from ..ingest.query import Query
from .connections import required_connection


def file_rows(source: Any, schema: pa.Schema | None, options: ReadOptions | Mapping[str, Any] | None) -> Any:
    """Raises NoMatchingFiles at once, and reads the files only when the rows are asked for."""
    settings = options if isinstance(options, ReadOptions) else ReadOptions.from_mapping(options)
    return read_files(source, schema=schema, options=settings)


def query_rows(conn_id: str, sql: str, **options: Any) -> Query:
    return Query(required_connection(conn_id), sql, **options)


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Any) -> Any:
    """As with any Airflow task, the function also gets the values of the context that it names."""
    parameters = inspect.signature(function).parameters.values()
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args)]
    wanted = context if any(p.kind == p.VAR_KEYWORD for p in parameters) else [p.name for p in parameters]
    from_context = {name: context[name] for name in wanted if name in context and name not in positional}
    return function(*args, **{**from_context, **kwargs})
