"""Every use of a part of Dagster that is not public. When an upgrade of Dagster breaks something, it is here."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import dagster as dg
from dagster._core.definitions.dependency import NodeHandle
from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster._core.execution.plan.outputs import StepOutputHandle
from dagster_shared.record import replace as replace_in_record

from ..errors import InvalidArgument
from ..steps.result import StepResult
from ..steps.step import Step
from .resources import TableStore

DATA_VERSION_TAG = "dagster/data_version"
TOGETHER = "publishes_iceberg_together"  # an attribute of an op's function

Context = dg.InputContext | dg.OutputContext
Partitions = dg.PartitionsDefinition[str]


@dataclass
class Attempt:
    """What the inputs and outputs of one attempt of a step share."""

    step: Step | None = None
    read: dict[dg.AssetKey, tuple[str, str, str]] = field(default_factory=dict)  # each input's table
    held: dict[str, tuple[object, Mapping[str, Any]]] = field(default_factory=dict)  # each output's value and metadata
    results: dict[str, StepResult] = field(default_factory=dict)  # committed, and not yet reported


_STUB = "dagster/auto_created_stub_asset"


@dataclass(frozen=True)
class OtherAsset:
    key: dg.AssetKey
    metadata: Mapping[str, Any]
    has_same_manager: bool
    is_written: bool
    is_declared: bool  # or else Dagster made it up, for a dependency on a key that nothing defines
    is_partitioned: bool


class Execution:
    """The running step behind an input or output. A context from `build_output_context` has none."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @staticmethod
    def of(context: Context) -> Execution | None:
        return Execution(context._step_context) if context._step_context else None

    @staticmethod
    def behind(context: dg.AssetExecutionContext | dg.OpExecutionContext) -> Execution:
        try:
            return Execution(context.get_step_execution_context())
        except (AttributeError, dg.DagsterError):
            raise InvalidArgument(
                "This is not the context of a running step. In a test, run the asset with dagster.materialize() "
                "instead of calling it."
            ) from None

    @staticmethod
    def current() -> Execution | None:
        """None where a test calls the function by itself."""
        with contextlib.suppress(InvalidArgument, dg.DagsterError):
            return Execution.behind(dg.OpExecutionContext.get())
        return None

    @property
    def attempt(self) -> Attempt:
        """It is kept on the step's context, since it leads back to that, and so must go when that goes."""
        found: Attempt = vars(self._context).setdefault("_iceberg_attempt", Attempt())
        return found

    @property
    def tags(self) -> Mapping[str, str]:
        return dict(self._context.dagster_run.tags)

    @property
    def is_retry(self) -> bool:
        return bool(self._context.previous_attempt_count)

    @property
    def is_later_attempt(self) -> bool:
        return self.is_retry or bool(self._context.dagster_run.parent_run_id)

    @property
    def publishes_together(self) -> bool:
        return hasattr(getattr(self._context.op_def.compute_fn, "decorated_fn", None), TOGETHER)

    def lineage(self) -> list[dg.DagsterRun]:
        """This run, the one that it repeats, and so on, as far as they have not been deleted."""
        runs = [self._context.dagster_run]
        while runs[-1].parent_run_id and (parent := self._context.instance.get_run_by_id(runs[-1].parent_run_id)):
            runs.append(parent)
        return runs

    def created_at(self, run_id: str) -> datetime | None:
        record = self._context.instance.get_run_record_by_id(run_id)
        return record.create_timestamp if record else None

    def stored_outputs(self) -> Iterator[dict[str, Any]]:
        """The metadata of each output that this run and those before it stored, newest first."""
        for run in self.lineage():
            for event in reversed(_events(self._context.instance, run.run_id, dg.DagsterEventType.HANDLED_OUTPUT)):
                yield {key: value.value for key, value in event.event_specific_data.metadata.items()}

    def inputs(self) -> dict[str, Mapping[str, Any]]:
        """The metadata of each, but for dependencies that only order the steps."""
        inputs = self._context.op_def.input_defs
        return {i.name: i.metadata for i in inputs if not i.dagster_type.is_nothing or "incremental" in i.metadata}

    def outputs(self) -> list[tuple[TableStore, dg.OutputContext]]:
        """The IO manager and context of each selected output that holds data, if it is stored as a table."""
        step, selected = self._context.step, self._context.selected_output_names
        names = [o.name for o in step.step_outputs if not o.properties.asset_check_key and o.name in selected]
        found = []
        for handle in (StepOutputHandle(step.key, name) for name in names):
            given = {**(self._context.get_output_metadata(handle.output_name) or {})}
            given |= self.attempt.held.get(handle.output_name, (None, {}))[1]
            manager, context = self._context.get_io_manager(handle), self._context.get_output_context(handle, given)
            found += (
                [(manager, context)] if isinstance(manager, TableStore) and not context.dagster_type.is_nothing else []
            )
        return found

    def held_outputs(self) -> list[tuple[TableStore, dg.OutputContext, object]]:
        held = self.attempt.held
        return [(manager, c, held[c.name][0]) for manager, c in self.outputs() if c.name in held] if held else []

    def hold(self, event: Any, name: str | None = None) -> None:
        """`event` is an Output or a MaterializeResult or, with `name`, also a plain value."""
        if isinstance(event, dg.MaterializeResult):
            assets = self._context.assets_def
            if not isinstance(event.value, type):  # Dagster marks a missing value with a class
                name = assets.get_output_name_for_asset_key(event.asset_key or assets.key)
                self.attempt.held[str(name)] = event.value, event.metadata or {}
        elif isinstance(event, dg.Output):
            self.attempt.held[name or event.output_name] = event.value, event.metadata
        elif name:
            self.attempt.held[name] = event, {}

    def hold_returned(self, result: Any) -> None:
        """A tuple has a value for each output. With one output there is nothing to wait for."""
        selected = self._context.selected_output_names
        outputs = [o.name for o in self._context.step.step_outputs if not o.properties.asset_check_key]
        if isinstance(result, tuple) and len(outputs) > 1:
            names = [name for name in outputs if name in selected or len(result) == len(outputs)]
            for name, value in itertools.zip_longest(names[: len(result)], result):
                self.hold(value, name)

    def is_inside_asset(self, step_key: str | None = None) -> bool:
        graph, _, inner = (step_key or self._context.step.key).partition(".")
        return bool(inner and self._context.job_def.asset_layer.get_assets_def_for_node(NodeHandle(graph, None)))

    def asset_tags(self, key: dg.AssetKey) -> Mapping[str, str]:
        return dict(self._context.job_def.asset_layer.get(key).tags)

    def other_assets(self, key: dg.AssetKey) -> Iterator[OtherAsset]:
        """All that the code location has, also those that this run did not select."""
        graph = self._context.job_def.asset_layer.asset_graph.source_asset_graph
        manager = graph.get(key).io_manager_key
        for node in (node for node in graph.asset_nodes if node.key != key):
            is_declared, is_managed = _STUB not in node.metadata, node.io_manager_key == manager
            yield OtherAsset(
                node.key, node.metadata, is_managed, node.is_materializable, is_declared, node.is_partitioned
            )

    def missing_upstream_partitions(self) -> dict[dg.AssetKey, list[str]]:
        """Those that this step's partitions depend on, of assets that Dagster makes, and that were never made."""
        step, found = self._context, {}
        graph = step.job_def.asset_layer.asset_graph.source_asset_graph
        for name, key in step.assets_def.node_keys_by_input_name.items():
            if graph.get(key).is_materializable and step.has_asset_partitions_for_input(name):
                wanted = step.asset_partitions_subset_for_input(name, require_valid_partitions=False)
                found[key] = sorted(set(wanted.get_partition_keys()) - step.instance.get_materialized_partitions(key))
        return {key: missing for key, missing in found.items() if missing}

    def materializes(self, key: dg.AssetKey) -> bool:
        return key in self._context.get_output_asset_keys()

    @property
    def has_dynamic_output(self) -> bool:
        return any(output.is_dynamic for output in self._context.step.step_outputs)

    def job_partitions(self) -> tuple[Partitions, list[str]] | None:
        """For an op, which has no partitions of its own."""
        definition = self._context.job_def.partitions_def
        if definition is None or not self._context.has_partitions:
            return None
        with dg.partition_loading_context(dynamic_partitions_store=self._context.instance):
            return definition, list(definition.get_partition_keys_in_range(self._context.partition_key_range))

    def asset_metadata(self, key: dg.AssetKey) -> Mapping[str, Any]:
        return self._context.get_asset_metadata(key) or {}

    def check_specs(self, key: dg.AssetKey) -> list[dg.AssetCheckSpec]:
        """All that the code location has for the asset, also those that this run did not select."""
        graph = self._context.job_def.asset_layer.asset_graph.source_asset_graph
        return [graph.get_check_spec(check) for check in sorted(graph.asset_check_keys) if check.asset_key == key]

    def report_check(self, evaluation: dg.AssetCheckEvaluation) -> None:
        dg.DagsterEvent.asset_check_evaluation(self._context, evaluation)  # making the event stores it

    def suggest_data_version(self, key: dg.AssetKey, version: str) -> None:
        if not self._context.has_data_version(key):
            self._context.set_data_version(key, dg.DataVersion(version))


def partitions_definition(context: Context) -> Partitions | None:
    return context._asset_partitions_def


def annotation_of(context: dg.InputContext) -> Any:
    return context._dagster_type.typing_type if context._dagster_type else Any


def log(context: Context, level: int, message: str) -> None:
    (context._log or dg.get_dagster_logger()).log(level, message)


def run_id_of(context: dg.OutputContext) -> str | None:
    return context._run_id


def note_input(context: dg.InputContext, metadata: Mapping[str, str]) -> None:
    """`add_input_metadata` would also observe the upstream asset, and fails for more than one partition."""
    context._user_generated_metadata = {key: dg.MetadataValue.text(value) for key, value in metadata.items()}


def check_evaluations(context: dg.AssetCheckExecutionContext) -> list[dg.AssetCheckEvaluation]:
    kind = dg.DagsterEventType.ASSET_CHECK_EVALUATION
    return [event.event_specific_data for event in _events(context.instance, context.run.run_id, kind)]


def _events(instance: dg.DagsterInstance, run_id: str, kind: dg.DagsterEventType) -> list[Any]:
    return [entry.dagster_event for entry in instance.all_logs(run_id, of_type=kind)]


def changed(evaluation: dg.AssetCheckEvaluation, **fields: Any) -> dg.AssetCheckEvaluation:
    return replace_in_record(evaluation, **fields)


def wrap_object(value: object) -> object:
    """As metadata that stays in the process. The UI shows only its class."""
    return ObjectMetadataValue(value)


def unwrap_object(value: object) -> object:
    return value.instance if isinstance(value, ObjectMetadataValue) else None


def specs_of(asset: object) -> list[tuple[dg.AssetSpec, str]]:
    """Each asset of a definition, with the key of its IO manager."""
    if isinstance(asset, dg.AssetsDefinition):
        specs = [asset.specs_by_key[key] for key in sorted(asset.keys)]
        return [(spec, asset.get_io_manager_key_for_asset_key(spec.key)) for spec in specs]
    if isinstance(asset, dg.AssetSpec):
        return [(asset, asset.metadata.get("dagster/io_manager_key", "io_manager"))]
    if isinstance(asset, dg.SourceAsset):
        spec = dg.AssetSpec(asset.key, metadata=asset.raw_metadata, partitions_def=asset.partitions_def)
        return [(spec, asset.get_io_manager_key())]
    raise InvalidArgument(f"{asset!r:.80} is not a table. Give a name such as 'db.orders', an asset or an AssetSpec.")


def windows_of(definition: dg.TimeWindowPartitionsDefinition, keys: Sequence[str]) -> list[tuple[datetime, datetime]]:
    """In the order of time, and many times faster than asking for each key's."""
    return [(w.start, w.end) for w in definition.time_windows_for_partition_keys(frozenset(keys), validate=False)]


def job_specs(repository: dg.RepositoryDefinition, job_name: str) -> list[dg.AssetSpec]:
    layer = repository.get_job(job_name).asset_layer
    return [layer.get(key).to_asset_spec() for key in sorted(layer.executable_asset_keys)]


def downstream_keys(
    context: dg.SensorEvaluationContext, parent: dg.AssetKey, child: dg.AssetKey, keys: Sequence[str], at: datetime
) -> list[str]:
    """The child's partitions that depend on these of its parent, among those that will exist by `at`."""
    assert context.repository_def
    graph = context.repository_def.asset_graph
    above, below = graph.get(parent).partitions_def, graph.get(child).partitions_def
    assert above and below
    with dg.partition_loading_context(effective_dt=at, dynamic_partitions_store=context.instance):
        subset = above.subset_with_partition_keys(keys)
        mapped = graph.get_partition_mapping(child, parent).get_downstream_partitions_for_partitions(
            subset, above, below
        )
        return list(mapped.get_partition_keys())
