"""From a table's event to the partition keys that it concerns."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from ..consume.watcher import TableEvent
from ..errors import InvalidArgument, UnknownColumn
from ..steps.changed_partitions import may_be_touched, touched_by
from . import internals, settings
from .internals import Partitions
from .partitions import Partitioning, dimensions_of
from .sources import Source

# Rows often arrive before their window has ended, and so before Dagster has the partition. This far ahead they count.
_WINDOWS_AHEAD = 100


def existing_keys(context: dg.SensorEvaluationContext, definition: Partitions, keys: list[str]) -> list[str]:
    with dg.partition_loading_context(dynamic_partitions_store=context.instance):
        return [key for key in keys if definition.has_partition_key(key)]


def changed_keys(
    context: dg.SensorEvaluationContext, event: TableEvent, partitioning: Partitioning
) -> dict[str, int | None]:
    """Each changed key, with the snapshot that last changed it. If that is not known, every key has changed."""
    until = _horizon(partitioning.definition, 1 if event.changes is None else _WINDOWS_AHEAD)
    axes = []
    for dimension in partitioning.dimensions:
        keys = dimension.definition.get_partition_keys(until, context.instance)
        axes.append(keys if event.changes is None else may_be_touched(event.changes, keys, dimension.slices))
    candidates = ["|".join(parts) for parts in itertools.product(*axes)]
    if event.changes is None:
        return dict.fromkeys(candidates, event.snapshot_id)
    return dict(touched_by(event.changes, candidates, partitioning.slices))


def target_keys(
    context: dg.SensorEvaluationContext,
    event: TableEvent,
    source: Source,
    job_name: str,
    definition: Partitions,
    partition_expr: Any,
) -> dict[str, int | None]:
    """The partitions of a job that have to run."""
    specs = internals.job_specs(context.repository_def, job_name) if context.repository_def else []
    targets = [spec for spec in specs if spec.partitions_def]
    spec = source.spec
    children = [target for target in targets if spec and spec.key in (dep.asset_key for dep in target.deps)]
    if partition_expr is not None:
        metadata: Mapping[str, Any] = {"partition_expr": partition_expr}
    elif spec and spec.partitions_def and children:
        return _through_mappings(context, event, spec, children, _horizon(definition, _WINDOWS_AHEAD))
    else:
        described = (settings.plain(each.metadata) for each in [*children, *targets])
        metadata = next((each for each in described if "partition_expr" in each), {})
        if not metadata:
            raise InvalidArgument(
                f"The job {job_name} is partitioned, and it is not known which rows of {event.table} belong to a "
                "partition. Give snapshot_sensor the column, as partition_expr."
            )
    try:
        return changed_keys(context, event, Partitioning(definition, metadata, f"The job {job_name}"))
    except UnknownColumn as error:
        raise UnknownColumn(f"{error} Give snapshot_sensor a column of {event.table}, as partition_expr.") from None


def source_partitioning(spec: dg.AssetSpec) -> Partitioning:
    assert spec.partitions_def
    return Partitioning(spec.partitions_def, settings.plain(spec.metadata), f"The asset {spec.key.to_user_string()}")


def _through_mappings(
    context: dg.SensorEvaluationContext,
    event: TableEvent,
    parent: dg.AssetSpec,
    children: list[dg.AssetSpec],
    until: datetime,
) -> dict[str, int | None]:
    changed = changed_keys(context, event, source_partitioning(parent))
    assert parent.partitions_def
    until = max(until, _horizon(parent.partitions_def, _WINDOWS_AHEAD))
    found: dict[str, int | None] = {}
    oldest_first: list[int | None] = [snapshot.id for snapshot in event.snapshots]
    for snapshot_id in oldest_first or [event.snapshot_id]:
        keys = [key for key, changed_by in changed.items() if changed_by == snapshot_id]
        for child in children if keys else ():
            found |= dict.fromkeys(internals.downstream_keys(context, parent.key, child.key, keys, until), snapshot_id)
    return found


def _horizon(definition: Partitions, windows: int) -> datetime:
    now = datetime.now(UTC)
    for part in dimensions_of(definition).values():
        if isinstance(part, dg.TimeWindowPartitionsDefinition):
            key = part.get_partition_key_for_timestamp(now.timestamp())
            ((start, end),) = internals.windows_of(part, [key])
            return end + (end - start) * (windows - 1)
    return now
