"""A query as DuckDB's own parser sees it. A strategy must be certainly right, which a second parser's tree is not."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import orjson

from ..scan.pushdown.duckdb_source import folded
from .statement import parser

Node: TypeAlias = dict[str, Any]

# They read the clock, though DuckDB lists them as consistent, or parses them as columns.
_CLOCK = {"age", "current_localtime", "current_localtimestamp"}
_CLOCK_WORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


def tree_of(text: str) -> Node | None:
    """None for a query that DuckDB cannot give as a tree."""
    with parser() as connection:
        answer = orjson.loads(connection.execute("SELECT json_serialize_sql(?)", [text]).fetchone()[0])
    return None if answer["error"] else dict(answer["statements"][0]["node"])


def text_of(connection: Any, node: Node) -> str:
    document = {"error": False, "statements": [{"node": node, "named_param_map": []}]}
    return str(connection.execute("SELECT json_deserialize_sql(?)", [orjson.dumps(document).decode()]).fetchone()[0])


def nodes(part: Any) -> Iterator[Node]:
    """Every node in it, parents first."""
    if isinstance(part, dict):
        yield part
    for child in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from nodes(child)


def has(part: Any, kind: str) -> bool:
    return any(node.get("class") == kind for node in nodes(part))


def calls(part: Any) -> set[str]:
    return {folded(node["function_name"]) for node in nodes(part) if node.get("class") == "FUNCTION"}


def aggregates(part: Any) -> bool:
    return not calls(part).isdisjoint(_functions()[0])


def bare_name(node: Node) -> str | None:
    """Of a column that is named without its table."""
    names = node["column_names"] if node.get("class") == "COLUMN_REF" else []
    return folded(names[0]) if len(names) == 1 else None


def unstable_part(tree: Node) -> str | None:
    """What can make the query give other rows for the same tables."""
    if any(node.get("sample") for node in nodes(tree)):
        return "a sample"
    two_times = {id(n) for n in nodes(tree) if n.get("function_name") == "age" and len(n["children"]) == 2}
    named = {folded(n["function_name"]) for n in nodes(tree) if n.get("class") == "FUNCTION" and id(n) not in two_times}
    found = sorted(f"{name}()" for name in named & _functions()[1])
    return next(iter([*found, *sorted(_CLOCK_WORDS & set(map(bare_name, nodes(tree))))]), None)


def same_expression(one: Node, other: Node) -> bool:
    return bool(_essence(one | {"alias": ""}) == _essence(other | {"alias": ""}))


def _essence(part: Any) -> Any:
    if isinstance(part, dict):
        return {
            key: list(map(folded, value)) if key == "column_names" else _essence(value)
            for key, value in part.items()
            if key != "query_location"
        }
    return list(map(_essence, part)) if isinstance(part, list) else part


@functools.cache
def _functions() -> tuple[frozenset[str], frozenset[str]]:
    """The aggregates, and the unstable ones. A macro is what its definition uses."""
    with parser() as connection:
        query = "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
        listed = connection.execute(query).fetchall()
    uses = [
        (name, set(re.findall(r'(\w+)"?\(', body)) | _CLOCK_WORDS & set(re.findall(r"\w+", body)))
        for name, _, _, body in listed
        if body
    ]

    def with_macros(names: set[str]) -> frozenset[str]:
        more = {name for name, used in uses if not used.isdisjoint(names)} - names
        return with_macros(names | more) if more else frozenset(names)

    unstable = {name for name, _, stability, _ in listed if stability not in (None, "CONSISTENT")} - {"error"}
    gathering = {name for name, kind, _, _ in listed if kind == "aggregate"}
    return with_macros(gathering), with_macros(unstable | _CLOCK | _CLOCK_WORDS)
