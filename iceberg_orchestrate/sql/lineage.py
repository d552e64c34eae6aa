"""What a query is made from, as sqlglot alone reads it. Hosts ask while they load definitions, so this stays light."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InvalidArgument, import_extra

logger = logging.getLogger("iceberg_orchestrate")


def table_names(text: str) -> tuple[str, ...]:
    """Each table once, as the query first spells it. Names that differ only by case are one table."""
    names: dict[str, str] = {}
    for name in filter(None, map(_name_of, _tree(text).find_all(import_extra("sqlglot", "sql").exp.Table))):
        names.setdefault(name.lower(), name)
    return tuple(sorted(names.values()))


def column_sources(text: str, columns: Mapping[str, Sequence[str]]) -> dict[str, list[tuple[str, str]]]:
    """For each column of the result, the tables and columns that its values come from. `columns` has each table's.

    It only describes, so a query that sqlglot cannot follow gives nothing, and is no error.
    """
    try:
        return _traced(_tree(text), columns)
    except Exception as error:
        logger.info("The query's column lineage is not known: %s", error)
        return {}


def _traced(tree: Any, columns: Mapping[str, Sequence[str]]) -> dict[str, list[tuple[str, str]]]:
    from sqlglot import exp
    from sqlglot.lineage import lineage
    from sqlglot.optimizer.qualify import qualify

    # sqlglot wants all names equally deep, so each table goes by a stand-in.
    stand_ins = {f"iceberg_source_{number}": name for number, name in enumerate(columns)}
    by_name = {name.lower(): stand_in for stand_in, name in stand_ins.items()}
    for table in list(tree.find_all(exp.Table)):
        if stand_in := by_name.get(_name_of(table).lower()):
            table.replace(exp.table_(stand_in, alias=table.alias or table.name))
    for column in tree.find_all(exp.Column):
        if column.db and f"{column.db}.{column.table}".lower() in by_name:
            column.set("db", None)
    schema: dict[str, object] = {key: dict.fromkeys(columns[name], "unknown") for key, name in stand_ins.items()}
    spelt = {name.lower(): name for names in (*columns.values(), tree.named_selects) for name in names}
    stored = {(key, c.lower()): (name, c) for key, name in stand_ins.items() for c in columns[name]}
    tree = qualify(tree, dialect="duckdb", schema=schema, validate_qualify_columns=False, identify=False)
    found = {}
    for name in tree.named_selects:
        leaves = (n for n in lineage(name, tree, schema, dialect="duckdb").walk() if isinstance(n.source, exp.Table))
        used = {(leaf.source.name, exp.to_column(leaf.name, dialect="duckdb").name.lower()) for leaf in leaves}
        if sources := sorted(stored[each] for each in used if each in stored):
            found[spelt.get(name, name)] = sources
    return found


def _name_of(table: Any) -> str:
    """Empty for a CTE or a function, since a table's name always has a namespace."""
    parts = table.parts
    return ".".join(part.name for part in parts) if len(parts) > 1 and parts[-1].key == "identifier" else ""


def _tree(text: str) -> Any:
    sqlglot = import_extra("sqlglot", "sql")
    try:
        trees = [tree for tree in sqlglot.parse(text, dialect="duckdb") if tree and tree.key != "semicolon"]
    except sqlglot.errors.SqlglotError as error:
        cause = getattr(error, "errors", None)
        where = "{description}, at line {line}, column {col}".format(**cause[0]) if cause else error
        raise InvalidArgument(f"The query cannot be read: {where}\nCorrect it, or word it another way.") from None
    if len(trees) != 1 or not isinstance(trees[0], sqlglot.exp.Query | sqlglot.exp.Values | sqlglot.exp.Pivot):
        raise InvalidArgument(f"{text!r:.80} is not one query. Give a single SELECT, or the path of a .sql file.")
    return trees[0]
