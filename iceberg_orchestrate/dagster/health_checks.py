"""Asset checks on a table's health and freshness. They read metadata only."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg

from ..maintenance.health import Health
from ..maintenance.policy import MaintenancePolicy
from ..steps.versions import last_write, readable_branch
from .reports import LAST_UPDATED
from .settings import Place
from .sources import Source, identifier, resource_keys

HEALTH = "iceberg_health"
FRESHNESS = "iceberg_freshness"


def checks_for(source: Source, policy: MaintenancePolicy, fresh_within: timedelta | None) -> dg.AssetChecksDefinition:
    assert source.spec
    descriptions = {HEALTH: "Warns while the table needs compaction, expiry or other maintenance."}
    descriptions |= {FRESHNESS: f"Fails if no row has changed for {fresh_within}."} if fresh_within else {}

    @dg.multi_asset_check(
        name=f"{identifier(source.label)}_iceberg_checks",
        specs=[dg.AssetCheckSpec(name, asset=source.spec.key, description=text) for name, text in descriptions.items()],
        can_subset=True,
        required_resource_keys=resource_keys([source]),
    )
    def checks(context: dg.AssetCheckExecutionContext) -> Iterator[dg.AssetCheckResult]:
        place = source.place(context.resources)
        for key in sorted(context.selected_asset_check_keys):
            if not place.catalog.table_exists(place.name):
                verdict = {"passed": key.name == HEALTH, "description": f"{place.name} does not exist yet."}
            elif key.name == FRESHNESS and fresh_within:
                verdict = _freshness(place, fresh_within)
            else:
                verdict = health_verdict(place.table.health(policy))
            yield dg.AssetCheckResult(check_name=key.name, **verdict)

    return checks


def health_verdict(health: Health) -> dict[str, Any]:
    figures = asdict(health.figures) | {"small_files": health.small_files}
    return {
        "passed": health.healthy,
        "severity": dg.AssetCheckSeverity.WARN,
        "description": " ".join(finding.message for finding in health.findings) or "The table needs no maintenance.",
        "metadata": figures | {"reclaimable_bytes": health.reclaimable_bytes},
    }


def _freshness(place: Place, limit: timedelta) -> dict[str, Any]:
    newest = last_write(place.table, readable_branch(place.table, place.branch))
    if newest is None:
        return {"passed": False, "description": f"{place.name} has never had rows."}
    if newest.committed_at is None:
        return {"passed": False, "description": "The rows last changed before the oldest snapshot that is kept."}
    age = datetime.now(UTC) - newest.committed_at
    return {
        "passed": age <= limit,
        "description": f"The rows last changed {timedelta(seconds=max(0, int(age.total_seconds())))} ago.",
        "metadata": {LAST_UPDATED: dg.MetadataValue.timestamp(newest.committed_at)},
    }
