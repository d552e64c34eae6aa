"""A task's context in the core's terms: its Run, and its data interval."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from ..errors import InvalidArgument
from ..run import Run
from .compat import log_url, start_times
from .partitions import partition_key, partition_window

ORCHESTRATOR = "airflow"


@dataclass(frozen=True)
class Tries:
    """What came before this try of a task instance. A time is None when this try is the first."""

    generation: str
    first_at: datetime | None
    first_since_clear_at: datetime | None


def tries_of(context: Any) -> Tries:
    """A retry keeps `max_tries`, and a person's clear raises it: so that is the generation.

    A run that is deleted and made again has the same id and `max_tries`. Its time tells it apart.
    """
    ti, dag_run = context["ti"], context["dag_run"]
    first_since_clear = min(ti.max_tries - (context["task"].retries or 0) + 1, ti.try_number)
    # Clearing a run resets its start date, so that says nothing about the tries before.
    earliest = None if dag_run.clear_number else dag_run.start_date
    earliest = earliest or getattr(dag_run, "run_after", None) or dag_run.logical_date
    earlier, shared = start_times(context, earliest)
    return Tries(
        f"{ti.max_tries}@{shared.isoformat() if shared else ''}",
        min(earlier.values(), default=None),
        min((start for number, start in earlier.items() if number >= first_since_clear), default=None),
    )


def map_index_of(context: Any) -> int:
    index = context["ti"].map_index
    return -1 if index is None else int(index)


def run_of(context: Any, *, partition: str | None = None, labels: Mapping[str, str] | None = None) -> Run:
    """Its key is the DAG, the run, the task and the map index, whatever the partition.

    A window outranks the partition's key, which two runs can share: checkpoints are kept by `partition`.
    """
    ti, index = context["ti"], map_index_of(context)
    step = ti.task_id if index < 0 else f"{ti.task_id}[{index}]"
    run = Run(ti.run_id, orchestrator=ORCHESTRATOR, job=ti.dag_id, step=step, url=log_url(ti))
    return replace(run, key=run.write_key, partition=partition or partition_key(context), labels=labels or {})


def data_interval(context: Any) -> tuple[datetime, datetime]:
    """In the DAG's time zone, so that a date column is matched with the DAG's own days. Or its partition's."""
    start, end = context.get("data_interval_start"), context.get("data_interval_end")
    if start is None or end is None or start == end:
        if key := partition_key(context):
            return partition_window(context, key)
        raise InvalidArgument(
            "time_column needs a run with a data interval or a partition, and this one has neither. Schedule the DAG "
            "with CronDataIntervalTimetable or DeltaDataIntervalTimetable (a plain cron string gives no interval in "
            "Airflow 3), and give a manual run a logical date; or name the rows with where=."
        )
    zone = context["dag"].timezone
    return start.astimezone(zone), end.astimezone(zone)
