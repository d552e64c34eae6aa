"""A Dagster step as a Step: its outputs as they are declared, and what its own code can ask of it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dagster as dg

from ..errors import IcebergError, InvalidArgument, require_choice
from ..steps.context import StepContext
from ..steps.inputs import Input
from ..steps.output import Output, Sharing
from ..steps.step import Step
from . import keys, settings
from .internals import Execution
from .partitions import partitions_of
from .resources import TableStore
from .runs import run_of
from .settings import Place


def iceberg_step(context: dg.AssetExecutionContext | dg.OpExecutionContext) -> StepContext:
    """The running asset's or op's `StepContext`, which gives it checkpoints, its own table and any other table.

    Args:
        context: Dagster's execution context.

    Raises:
        InvalidArgument: The step has no output that an `IcebergIOManager` stores.

    Example:
        >>> import dagster as dg
        >>> from iceberg_orchestrate.dagster import iceberg_step
        >>> @dg.asset
        ... def pages(context):
        ...     step = iceberg_step(context)
        ...     last = step.checkpoint("page")
        ...     page = (last.value or 0) + 1
        ...     step.consume(last.advanced_to(page))
        ...     return [{"page": page}]
    """
    execution = Execution.behind(context)
    if not (outputs := execution.outputs()):
        raise InvalidArgument("This step has no output that the Iceberg IO manager stores. Give it one.")
    resource = outputs[0][0].catalog

    def locate(table: str, **choices: Any) -> Input:
        place = Place.of(resource, table)
        return Input(place.table, home_branch=place.branch, **choices)

    return StepContext(step_of(execution), locate)


def step_of(execution: Execution | None) -> Step:
    """The same for all inputs and outputs of one attempt. A context that a test has built gets one of its own."""
    if execution is None:
        return Step(list)

    def declared() -> list[Output]:
        if execution.has_dynamic_output:  # the first of its commits would mark the whole input as consumed
            raise InvalidArgument(
                "A step with a dynamic output cannot have an incremental input or a checkpoint. Give it outputs that "
                "are not dynamic."
            )
        return [output_of(manager, context, {}) for manager, context in execution.outputs()]

    if execution.attempt.step is None:
        refresh = execution.tags.get(keys.FULL_REFRESH_TAG, "false").lower()
        require_choice(f"value for the tag {keys.FULL_REFRESH_TAG}", refresh, ("true", "false"))
        execution.attempt.step = Step(
            declared,
            full_refresh=refresh == "true",
            incremental_inputs=[name for name, given in execution.inputs().items() if settings.is_incremental(given)],
            commits_together=execution.publishes_together,
        )
    return execution.attempt.step


def place_of_output(manager: TableStore, context: dg.OutputContext, execution: Execution | None) -> Place:
    path = list(context.asset_key.path) if context.has_asset_key else [op_table(context, execution)]
    return settings.place_of(manager, path, settings.plain(context.definition_metadata))


def op_table(context: dg.OutputContext, execution: Execution | None) -> str:
    """The ops inside a graph asset mostly leave their output unnamed, and each needs a table of its own."""
    if execution and context.name == "result" and execution.is_inside_asset(context.step_key):
        return context.step_key.partition("[")[0].replace(".", "__")
    return context.name


def output_of(manager: TableStore, context: dg.OutputContext, given: Mapping[str, Any]) -> Output:
    execution = Execution.of(context)
    place, declared = place_of_output(manager, context, execution), settings.plain(context.definition_metadata)
    tags = execution.asset_tags(context.asset_key) if execution and context.has_asset_key else {}
    metadata = keys.output_settings(declared, given, tags)
    inputs = execution.inputs().values() if execution else []
    keys.require_input_keys_on_inputs(declared, bool(inputs) and not any(map(settings.is_incremental, inputs)))
    partitioning, partition_keys = partitions_of(context, metadata) or (None, [])
    to = settings.output(place, metadata, declared, given)
    return replace(
        to,
        slices=partitioning.slices(partition_keys) if partitioning else (),
        run=run_of(context, partition_keys, to.on_rerun, manager.webserver_url),
        sharing=_sharing(manager, context, place, execution),
    )


def _sharing(manager: TableStore, context: dg.OutputContext, place: Place, execution: Execution | None) -> Sharing:
    """An asset of another IO manager may be in any namespace, so it counts if the rest of its table's name fits."""
    if execution is None or not context.has_asset_key:
        return Sharing(is_exclusive=True)
    is_named, sources = "table" in settings.plain(context.definition_metadata), []
    writers: dict[str, bool] = {}
    for other in execution.other_assets(context.asset_key):
        metadata = settings.plain(other.metadata)
        namespace = manager.namespace if other.has_same_manager else place.name.rpartition(".")[0]
        with contextlib.suppress(IcebergError):
            if settings.table_name(list(other.key.path), metadata, namespace) == place.name:
                on_purpose = is_named or "table" in metadata
                writers |= {other.key.to_user_string(): on_purpose} if other.is_written else {}
                is_read = execution.attempt.read.get(other.key) == place.address
                sources += [other.key.to_user_string()] if is_read and not on_purpose else []
    return Sharing(is_exclusive=not any(writers.values()), writers=writers, sources=sources)
