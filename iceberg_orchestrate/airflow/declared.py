"""A write task's arguments as a Step's inputs and outputs. It is imported only once the task runs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..api.catalog import Catalog
from ..consume.consumer import Batch
from ..errors import InvalidArgument, require_choice
from ..run import Run
from ..spec.declared import as_schema
from ..steps.actions import Append, Overwrite, Upsert, action_named
from ..steps.context import StepContext
from ..steps.inputs import Followed, Input
from ..steps.output import Definition, Output
from ..steps.slices import Windows
from ..steps.step import Step
from .base import STEP_ARGUMENT, as_flag, as_names, bound_filter
from .runs import data_interval

_PER_SOURCE = ("table", "reads", "where", "parameters", "columns", "branch")


def output(catalog: Catalog, table: str, given: Mapping[str, Any], context: Any, run: Run, **common: Any) -> Output:
    column, zone, schema = given.get("time_column"), given.get("timezone"), given.get("schema")
    upsert = Upsert(as_names(given.get("on")), match_outside=given.get("match_outside", "warn"))
    mode, alters = given.get("mode"), as_flag("alter_table", given.get("alter_table"))
    action = action_named(mode, upsert if upsert.on or mode == upsert.mode else None)
    if column and action and action.appends:
        raise InvalidArgument("time_column replaces the data interval, which an append cannot do. Drop one of them.")
    return Output(
        catalog,
        table,
        action=action or (Overwrite() if column else None),
        default_action=Append(),
        run=run,
        audit=given.get("audit"),
        where=bound_filter(given.get("where"), given.get("parameters")),
        slices=[(Windows(column, (data_interval(context),), timezone=zone),)] if column else (),
        evolve_schema=as_flag("evolve_schema", given.get("evolve_schema")),
        replace_schema=as_flag("replace_schema", given.get("replace_schema")),
        timezone=zone,
        definition=Definition(
            schema=None if schema is None else as_schema(schema() if callable(schema) else schema),
            partition_by=None if given.get("partition_by") is None else as_names(given["partition_by"]),
            sort_by=as_names(given.get("sort_by")),
            properties=given.get("table_properties") or {},
            alters=alters,
            repartitions=alters and given.get("partition_by") is not None,
        ),
        **common,
    )


def followed(catalog: Catalog, consumes: Any, consumer: Any, reads: str, max_rows: int | None) -> dict[str, Followed]:
    found = {}
    for source in [] if consumes is None else consumes if isinstance(consumes, list | tuple) else [consumes]:
        given = source if isinstance(source, Mapping) else {"table": source}
        for key in given:
            require_choice("option of a table to follow", key, _PER_SOURCE)
        table, where = catalog.table(given.get("table", "")), bound_filter(given.get("where"), given.get("parameters"))
        if table.name in found:
            raise InvalidArgument(f"consumes has {table.name} twice. Keep one, and split its rows in the function.")
        chosen = Input(table, where=where, columns=as_names(given.get("columns")) or None, branch=given.get("branch"))
        found[table.name] = Followed(chosen, given.get("reads", reads), str(consumer), max_rows)
    return found


def given_to(
    function: Callable[..., Any], catalog: Catalog, step: Step, batches: Mapping[str, Batch | None], consumes: Any
) -> dict[str, Any]:
    """The function's arguments that come from the step."""

    def locate(table: str, **choices: Any) -> Input:
        return Input(catalog.table(table), **choices)

    extra: dict[str, Any] = {}
    if batches:
        extra = (
            {"batches": dict(batches)}
            if isinstance(consumes, list | tuple)
            else {"batch": next(iter(batches.values()))}
        )
    wants_step = STEP_ARGUMENT in inspect.signature(function).parameters
    return extra | ({STEP_ARGUMENT: StepContext(step, locate)} if wants_step else {})


def rows_by_table(rows: Any, tables: Sequence[str], task_id: str) -> list[Any]:
    if len(tables) > 1 and not (isinstance(rows, Mapping) and set(rows) == set(tables)):
        raise InvalidArgument(
            f"The function of {task_id!r} has to return a dict of rows, with the keys {list(tables)}."
        )
    found = [rows[table] for table in tables] if len(tables) > 1 else [rows]
    if any(each is None for each in found):
        raise InvalidArgument(f"The function of {task_id!r} returned None. Return its rows, or [] for none.")
    return found
