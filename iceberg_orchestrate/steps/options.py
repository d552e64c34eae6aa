"""Inputs and outputs from options by their Python names, as every host spells or translates them."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..api.catalog import Catalog
from ..errors import InvalidArgument, Remedy, Setting, require_choice
from ..ingest.new_files import NewFiles
from ..run import MATCH_OUTSIDE, MERGE_OPTIONS, Reads
from ..spec.declared import as_schema
from ..spec.expressions import Expression
from ..spec.filter_parser import parse_filter
from ..spec.partitioning import as_list
from ..write.merge.rules import Rules
from .actions import MERGE, UPSERT, action_named
from .inputs import Followed, Input
from .output import Definition, Output

logger = logging.getLogger("iceberg_orchestrate")

_PER_SOURCE = ("table", "reads", "where", "parameters", "columns", "branch")


def output_from(
    catalog: Catalog,
    table: str,
    *,
    mode: str | None = None,
    on: str | Sequence[str] | None = None,
    upsert: Mapping[str, Any] | None = None,
    match_outside: str = "warn",
    schema: Any = None,
    hints: Sequence[Any] = (),
    partition_by: str | Sequence[str] | None = None,
    sort_by: str | Sequence[str] | None = None,
    table_properties: Mapping[str, Any] | None = None,
    format_version: int = 2,
    alter_table: bool = False,
    repartition: bool | None = None,
    **others: Any,
) -> Output:
    """`upsert` has further options of one. `schema` may be a function.

    `others` are the options of a merge, and the Output's own fields.
    """
    require_choice("value for match_outside", match_outside, MATCH_OUTSIDE)
    merge = {name: others.pop(name) for name in MERGE_OPTIONS if name in others}
    rules = replace(Rules.of(on, **merge, **upsert or {}), match_outside=match_outside)
    is_merge = rules.on or not rules.is_upsert or upsert is not None or mode in (UPSERT, MERGE)
    action = action_named(mode, rules if is_merge else None)
    if match_outside != "warn" and not is_merge:
        logger.warning(
            "%s", Remedy("{} has no effect, since this is not an upsert or a merge.", Setting("match_outside"))
        )
    definition = Definition(
        schema=None if schema is None else as_schema(schema() if callable(schema) else schema),
        hints=hints,
        partition_by=None if partition_by is None else as_list(partition_by),
        sort_by=as_list(sort_by),
        properties=table_properties or {},
        format_version=format_version,
        alters=alter_table,
        repartitions=alter_table and partition_by is not None if repartition is None else repartition,
    )
    return Output(catalog, table, action=action, definition=definition, **others)


def followed_from(
    catalog: Catalog, sources: Any, consumer: str, reads: Reads, max_rows: int | None
) -> dict[str, Followed]:
    """`sources` is a table's name, a dict with that and its options, a list of those, or None."""
    found = {}
    for source in [] if sources is None else sources if isinstance(sources, list | tuple) else [sources]:
        given = source if isinstance(source, Mapping) else {"table": source}
        for key in given:
            require_choice("option of a table to follow", key, _PER_SOURCE)
        table, where = catalog.table(given.get("table", "")), given.get("where")
        if table.name in found:
            raise InvalidArgument(
                f"{table.name} is named twice as an incremental input. Name it once, and split its rows in the step."
            )
        bound: Expression | None = parse_filter(where, given.get("parameters")) if isinstance(where, str) else where
        chosen = Input(table, where=bound, columns=as_list(given.get("columns")) or None, branch=given.get("branch"))
        found[table.name] = Followed(chosen, given.get("reads", reads), consumer, max_rows)
    return found


def new_files_from(
    new_only: bool, sources: Any, options: Any, storage_options: Mapping[str, Any] | None, asked: Mapping[str, Any]
) -> NewFiles | None:
    """`asked` has NEW_FILES_OPTIONS, with None for those that were not given."""
    given = {name.removeprefix("load_"): value for name, value in asked.items() if value is not None}
    if new_only:
        return NewFiles(sources, options=options, storage_options=storage_options, **given)
    if idle := next((name for name, value in asked.items() if value is not None), None):
        remedy = Remedy("{} needs {}.", Setting(idle), Setting("new_only", True))
        raise InvalidArgument("This load takes every file each time, and keeps no record of them.", remedy)
    return None
