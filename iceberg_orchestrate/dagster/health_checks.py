"""Asset checks on a table's health and freshness. They read metadata only."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg

from ..maintenance.health import Finding, Health
from ..maintenance.policy import MaintenancePolicy
from ..steps.versions import last_write, readable_branch
from .reports import LAST_UPDATED
from .settings import Place
from .sources import Source, identifier, resource_keys

HEALTH = "iceberg_health"
FRESHNESS = "iceberg_freshness"


def checks_for(
    source: Source, policy: MaintenancePolicy, fresh_within: timedelta | None, job: str
) -> dg.AssetChecksDefinition:
    """The checks of one asset, which the job of that name maintains."""
    assert source.spec
    descriptions = {
        HEALTH: "Warns while the table needs compaction, expiry or other maintenance. Fails if its maintenance did."
    }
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
                verdict = health_verdict(place.table.health(policy), policy, job)
            yield dg.AssetCheckResult(check_name=key.name, **verdict)

    return checks


def health_verdict(health: Health, policy: MaintenancePolicy, job: str) -> dict[str, Any]:
    """The arguments of a check's result: the findings, each group followed by its next step."""
    by_step: dict[str, list[str]] = {}
    for finding in health.findings:
        by_step.setdefault(_next_step(finding, health.table, policy, job), []).append(finding.message)
    paragraphs = [" ".join([*messages, step]).strip() for step, messages in by_step.items()]
    figures = asdict(health.figures) | {"small_files": health.small_files}
    branches = {"branches": [branch.name for branch in health.branches]} if health.branches else {}
    return {
        "passed": health.healthy,
        "severity": dg.AssetCheckSeverity.WARN,
        "description": "\n\n".join(paragraphs) or "The table needs no maintenance.",
        "metadata": figures | {"reclaimable_bytes": health.reclaimable_bytes} | branches,
    }


def _next_step(finding: Finding, table: str, policy: MaintenancePolicy, job: str) -> str:
    """Not the command line, which does not know the catalog that a resource configures."""
    if finding.subject:
        return f"To do so, call `catalog.load_table({table!r}).{finding.action}({finding.subject!r})`."
    if finding.policy in (None, policy):
        return f"Launch the job `{job}`, or turn on its schedule." if finding.policy else ""
    return f"Lower `older_than` in the policy of the job `{job}`, and launch it."


def failed_evaluations(sources: Iterable[Source], error: Exception, job: str) -> Iterator[dg.AssetCheckEvaluation]:
    """Without one, an asset whose maintenance failed would go on showing the last check that it passed."""
    text = f"{error}\n\nCorrect the cause, and launch the job `{job}` again."
    for spec in filter(None, (source.spec for source in sources)):
        yield dg.AssetCheckEvaluation(spec.key, HEALTH, False, severity=dg.AssetCheckSeverity.ERROR, description=text)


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
