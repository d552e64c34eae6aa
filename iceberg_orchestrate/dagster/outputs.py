"""Storing an output: handing it to the step, and what Dagster shows of the result."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from ..errors import IcebergError, InvalidArgument
from ..steps.result import StepResult
from . import internals, reports, settings
from .audits import audits_of, verdicts_reported
from .internals import Execution
from .resources import TableStore
from .runs import output_name
from .steps import output_of, step_of

logger = logging.getLogger("iceberg_orchestrate")

_SHOWN_FIRST = ("dagster/partition_row_count", "dagster/row_count", reports.SNAPSHOT_ID, "preview")


def store(manager: TableStore, context: dg.OutputContext, data: object) -> None:
    execution = Execution.of(context)
    waiting = execution.attempt.results if execution else {}  # committed together with an earlier output
    if not waiting and execution and (held := execution.held_outputs()):
        waiting |= {each.name: result for (_, each, _), result in zip(held, _commit(execution, held), strict=False)}
    result = waiting.pop(context.name) if waiting else _commit(execution, [(manager, context, data)])[0]
    given = _given(context, execution)
    report = reports.outcome(result) | ({reports.OUTPUT: output_name(context)} if execution else {})
    try:
        report |= _description(manager, context, result, given)
    except IcebergError as error:  # the rows are committed, so the step has succeeded
        logger.warning(
            "%s was written, but its materialization metadata could not be gathered: %s", result.table, error
        )
    shown = [key for key in (*_SHOWN_FIRST, *report) if key in report]
    context.add_output_metadata({key: report[key] for key in shown if key not in given or key.startswith("iceberg/")})
    internals.log(context, logging.WARNING if result.result.skipped else logging.INFO, result.summary())


def _commit(
    execution: Execution | None, outputs: list[tuple[TableStore, dg.OutputContext, object]]
) -> list[StepResult]:
    if any(data is None for _, _, data in outputs):
        raise InvalidArgument("The output is None. Return rows, or annotate the function `-> None` to store nothing.")
    with verdicts_reported(execution) as verdicts:
        given = []
        for manager, context, data in outputs:
            to = output_of(manager, context, _given(context, execution))
            given.append((replace(to, audit=audits_of(context, to, verdicts)), data))
        if execution is None or execution.has_dynamic_output or not execution.is_later_attempt:
            return step_of(execution).commit(given)
        is_re_run = not execution.is_retry and bool(to.run and to.run.generation == to.run.id)
        return step_of(execution).commit(given, after="re-run" if is_re_run else "retry")


def _given(context: dg.OutputContext, execution: Execution | None) -> dict[str, Any]:
    late = execution.asset_metadata(context.asset_key) if execution and context.has_asset_key else {}
    return settings.plain(context.output_metadata) | settings.plain(late)


def _description(
    manager: TableStore, context: dg.OutputContext, result: StepResult, given: Mapping[str, Any]
) -> dict[str, Any]:
    if (version := result.version) is None:
        return {}
    declared, execution = settings.plain(context.definition_metadata), Execution.of(context)
    catalog = manager.catalog.load().name
    metadata = reports.standard_metadata(catalog, version, declared.get(reports.COLUMN_SCHEMA), may_read=True)
    if newest := version.last_write:
        metadata |= (
            {} if newest.snapshot_id == version.snapshot_id else {reports.LAST_WRITE_ID: str(newest.snapshot_id)}
        )
        if execution and context.has_asset_key:
            execution.suggest_data_version(context.asset_key, str(newest.snapshot_id))
    if version.snapshot_id and context.has_asset_partitions and len(context.asset_partition_keys) == 1:
        metadata["dagster/partition_row_count"] = result.owned_row_count()
    limit = settings.preview_rows({**declared, **given}, manager.preview_rows)
    rows = result.sample(limit) if limit else None
    return metadata | ({} if rows is None else {"preview": reports.preview(version, rows)})
