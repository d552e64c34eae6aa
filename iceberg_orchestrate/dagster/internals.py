"""Every use of a part of Dagster that is not public. When an upgrade of Dagster breaks something, it is here."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import dagster as dg
from dagster._core.definitions.metadata.metadata_value import ObjectMetadataValue
from dagster._core.execution.plan.outputs import StepOutputHandle

from ..consume.consumer import Batch
from ..errors import InvalidArgument

DATA_VERSION_TAG = "dagster/data_version"

Context = dg.InputContext | dg.OutputContext
Partitions = dg.PartitionsDefinition[str]


@dataclass
class Reads:
    """What one attempt of a step has read, which its outputs record."""

    snapshots: dict[str, str] = field(default_factory=dict)
    batches: list[Batch] = field(default_factory=list)
    incremental: list[str] = field(default_factory=list)  # what each incremental input reads
    resumed: bool = False  # whether any of them has a watermark


_READS: weakref.WeakKeyDictionary[object, Reads] = weakref.WeakKeyDictionary()


class Step:
    """The running step behind an input or output. A context from `build_output_context` has none."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @staticmethod
    def of(context: Context) -> Step | None:
        return Step(context._step_context) if context._step_context else None

    @property
    def reads(self) -> Reads:
        return _READS.setdefault(self._context, Reads())

    @property
    def tags(self) -> Mapping[str, str]:
        return dict(self._context.dagster_run.tags)

    @property
    def is_retry(self) -> bool:
        return bool(self._context.previous_attempt_count)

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

    def outputs(self) -> list[tuple[object, dg.OutputContext]]:
        """The IO manager and context of each output that holds data."""
        step = self._context.step
        names = [output.name for output in step.step_outputs if not output.properties.asset_check_key]
        handles = [StepOutputHandle(step.key, name) for name in names]
        pairs = [(self._context.get_io_manager(h), self._context.get_output_context(h)) for h in handles]
        return [(manager, output) for manager, output in pairs if not output.dagster_type.is_nothing]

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


def warn(context: Context, message: str) -> None:
    (context._log or dg.get_dagster_logger()).warning(message)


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
