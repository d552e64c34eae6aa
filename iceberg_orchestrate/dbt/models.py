"""A model's rows as one snapshot.

They come from DuckDB's own table, in a post-hook. The `external` materialization puts a file in between, which
changes types and can add a row of nulls, and it shows that file to later models even if the write fails.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Any

from ..api.catalog import Catalog
from ..errors import CommitUnknown, InvalidArgument, NoSuchNamespace, NoSuchSnapshot, NoSuchTable, UnsupportedFeature
from ..run import MERGE_OPTIONS, Run
from ..scan.table_scan import Scan
from ..spec.metadata import MAIN
from ..steps.actions import Overwrite
from ..steps.options import output_from
from ..steps.output import Output
from ..steps.step import Step
from .sources import Views
from .words import log, options_in

_RUN_ID, _GENERATION = "ICEBERG_ORCHESTRATE_RUN_ID", "ICEBERG_ORCHESTRATE_GENERATION"
_OPTIONS = (
    *("table", "mode", "on", "where", "branch", "match_outside", "on_rerun", "timezone", *MERGE_OPTIONS),
    *("schema", "partition_by", "sort_by", "table_properties", "format_version"),
    *("evolve_schema", "replace_schema", "alter_table"),
)
_MISPLACED = ("iceberg", "mode", "on", "unique_key", "incremental_strategy")


def write_model(catalog: Catalog, views: Views, target: Any) -> None:
    """Commit the model's rows, and leave its relation showing the rows of the Iceberg table."""
    from dbt.adapters.factory import get_adapter_by_type
    from dbt.flags import get_flags

    relation, model, flags = target.relation, target.config.model, get_flags()
    config = model.config.to_dict(omit_none=True)  # its own `get` warns of a name that is also in meta
    if (kind := config.get("materialized")) != "table":
        raise UnsupportedFeature(
            f"A model that is materialized as {kind!r} cannot be written to Iceberg. Use materialized='table' with the "
            "post-hook store_relation(...). To add to the Iceberg table, set mode in meta.iceberg."
        )
    if stray := next((name for name in _MISPLACED if name in config), None):
        raise InvalidArgument(
            f"The config {stray!r} has no effect on the Iceberg table, which might then be overwritten by mistake. "
            "Remove it, and give options such as mode and on under meta.iceberg."
        )
    options = options_in(config["meta"].get("iceberg"), "a model's meta.iceberg", _OPTIONS)
    table, run = options.pop("table", f"{relation.schema}.{relation.identifier}"), _run_of(model)
    to = output_from(catalog, table, run=run, default_action=Overwrite(), **options)
    # Only the model's own cursor sees its table, which DuckDB has not committed yet.
    cursor = get_adapter_by_type("duckdb").connections.get_thread_connection().handle.cursor()

    def show(scan: Scan) -> None:
        name = views.add_model(table, to.branch, scan)
        cursor.execute(f"DROP TABLE {relation}; CREATE VIEW {relation} AS SELECT * FROM {name}")

    if (is_empty := getattr(flags, "EMPTY", False)) or getattr(flags, "SAMPLE", None) or flags.WHICH == "clone":
        log().warning(f"{table} is left as it is: --empty, --sample and clone do not compute the model's rows.")
        # Or else a later run of only the models after this one would write what they make of no rows.
        with contextlib.suppress(NoSuchTable, NoSuchNamespace, NoSuchSnapshot):
            stored = catalog.table(table).scan(ref=None if to.branch == MAIN else to.branch) if is_empty else None
            if stored and set(cursor.sql(f"FROM {relation}").columns) <= set(stored.schema.names):
                show(stored)
        return
    if config.get("full_refresh", getattr(flags, "FULL_REFRESH", False)):
        to = _rebuilt(to)

    try:
        (done,) = Step(lambda: [to]).commit([(to, cursor.sql(f"SELECT * FROM {relation}"))])
    except CommitUnknown as error:  # dbt gives a retry a new invocation id
        raise CommitUnknown(f"{error} To retry safely, run dbt with {_RUN_ID}={run.id}") from error
    (log().warning if done.result.skipped else log().info)(done.summary())

    if done.result.skipped or not (isinstance(to.chosen, Overwrite) and to.owns_all):
        show(catalog.table(table).scan(snapshot_id=done.result.head_id))


def _run_of(model: Any) -> Run:
    from dbt_common.invocation import get_invocation_id

    generation = os.environ.get(_GENERATION) or "0"
    if not generation.isdecimal():
        raise InvalidArgument(f"{_GENERATION} is {generation!r}. Set it to a whole number, such as 1.")
    return Run(
        os.environ.get(_RUN_ID) or get_invocation_id(),
        orchestrator="dbt",
        job=model.package_name,
        step=model.unique_id.split(".", 2)[2],  # the name, with the version if it has one
        generation=int(generation),
        labels={"dbt.invocation-id": get_invocation_id()},
    )


def _rebuilt(to: Output) -> Output:
    """In dbt, a full refresh leaves nothing of the old rows or columns. Branches share their columns."""
    action = to.chosen.for_refresh(to.owns_all)
    is_whole = action.replaces_all and to.owns_all and to.branch == MAIN
    return replace(to, action=action, replace_schema=to.replace_schema or is_whole)
