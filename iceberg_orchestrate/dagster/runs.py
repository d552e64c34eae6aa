"""A Dagster step as a Run, so that its write happens once."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import replace

import dagster as dg

from ..run import Run
from . import internals

_RETRY_NUMBER = "dagster/retry_number"
_BACKFILL = "dagster/backfill"


def run_of(context: dg.OutputContext, keys: Sequence[str], on_rerun: str, webserver_url: str | None) -> Run:
    """The write key is a stored format: it has to be the same for a retry that a later version of this code runs."""
    partition = None if not keys else str(keys[0]) if len(keys) == 1 else f"{keys[0]}...{keys[-1]}"
    step = internals.Execution.of(context)
    if step is None:
        return Run(internals.run_id_of(context) or str(uuid.uuid4()), orchestrator="dagster", partition=partition)
    lineage = step.lineage()
    run, generation = lineage[0], _generation(lineage)
    root_id = run.root_run_id or run.run_id
    # A re-run that is meant to append again has to rule out only its own earlier attempts.
    first_id = generation if on_rerun == "append" else root_id
    is_later_attempt = step.is_retry or first_id != run.run_id
    labels = {"dagster-run-id": run.run_id, "dagster-partition-key": partition}
    labels["dagster-backfill-id"] = run.tags.get(_BACKFILL)
    first = Run(root_id, orchestrator="dagster", step=output_name(context), partition=partition)
    return replace(
        first,
        id=run.run_id,
        job=run.job_name,
        key=first.write_key,
        generation=0 if generation == root_id else generation,
        first_attempt_at=step.created_at(first_id) if is_later_attempt else None,
        url=webserver_url and f"{webserver_url.rstrip('/')}/runs/{run.run_id}",
        labels={key: value for key, value in labels.items() if value},
    )


def output_name(context: dg.OutputContext) -> str:
    """An asset goes by its key, since a retry of some of a job's assets may give their steps other names."""
    name = context.asset_key.to_user_string() if context.has_asset_key else f"{context.step_key}.{context.name}"
    return f"{name}[{context.mapping_key}]" if context.mapping_key else name


def _generation(lineage: Sequence[dg.DagsterRun]) -> str:
    """The id of the nearest run that a person started. One that only copied its parent's retry number is such a run."""
    for run, parent in itertools.pairwise(lineage):
        if run.tags.get(_RETRY_NUMBER) in (None, parent.tags.get(_RETRY_NUMBER)):
            return run.run_id
    oldest = lineage[-1]
    return (oldest.parent_run_id if _RETRY_NUMBER in oldest.tags else None) or oldest.run_id
