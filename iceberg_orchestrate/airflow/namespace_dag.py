"""A DAG that maintains a namespace, with each compaction spread over mapped tasks."""

from __future__ import annotations

import logging
from functools import partial
from typing import TYPE_CHECKING, Any

from ..errors import IcebergError, InvalidArgument
from ..maintenance.policy import MaintenancePolicy
from .compat import DAG, configuration, task
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .runs import run_of

if TYPE_CHECKING:
    from ..steps.maintenance import TableMaintenance

logger = logging.getLogger("iceberg_orchestrate")

Json = dict[str, Any]


def maintenance_dag(
    namespace: str,
    *,
    dag_id: str | None = None,
    schedule: Any = "@daily",
    policy: MaintenancePolicy | None = None,
    max_units: int = 16,
    iceberg_conn_id: str = DEFAULT_CONN_ID,
    **dag_arguments: Any,
) -> DAG:
    """A DAG that maintains every table in and below a namespace, and shares each compaction between mapped tasks.

    The tables are listed when it runs. One that fails stops no other, and fails the run.

    Args:
        namespace: The namespace.
        dag_id: The DAG's id. By default, `maintain_<namespace>`.
        schedule: The DAG's schedule.
        policy: Thresholds and retention. By default, `MaintenancePolicy()`.
        max_units: The most compaction tasks for one table. Their files are committed as one snapshot.
        iceberg_conn_id: The Airflow connection of the catalog.
        **dag_arguments: Further arguments of the `DAG`.

    Example:
        >>> from iceberg_orchestrate.airflow import maintenance_dag
        >>> dag = maintenance_dag("shop", schedule="0 3 * * *")
    """
    if not isinstance(max_units, int) or max_units < 1:
        raise InvalidArgument(f"max_units={max_units!r} leaves no task to compact. Give 1 or more.")

    def stages(table: str) -> TableMaintenance:
        from ..steps.maintenance import TableMaintenance

        rules = policy or MaintenancePolicy()
        return TableMaintenance(table, lambda: iceberg_catalog(iceberg_conn_id).table(table), rules)

    @task
    def list_tables() -> list[str]:
        return iceberg_catalog(iceberg_conn_id).list_tables(namespace, recursive=True)

    @task(**_for_each("{{ task.op_kwargs.table }}"))
    def plan(table: str, ti: Any = None) -> Json:
        units = _or_fail(stages(table).plan(max_units), ti)["units"]
        logger.info("%s: its compaction is split into %d task(s).", table, len(units))
        return {"table": table, "units": units}

    @task(trigger_rule="all_done", show_return_value_in_logs=False)
    def share_out(plans: Any, ti: Any = None) -> list[Json]:
        from ..steps.maintenance import share_out

        work, by_table = share_out(filter(None, plans or ()), configuration().getint("core", "max_map_length"))
        for key, value in by_table.items():
            ti.xcom_push(key=key, value=value)
        return work

    @task(**_for_each("{{ task.op_kwargs.work.table }} #{{ task.op_kwargs.work.number }}"))
    def rewrite(work: Json, ti: Any = None) -> Json:
        return _or_fail(stages(work["table"]).rewrite(work["unit"]), ti)

    # Every failure above leads here, to the table that it belongs to. So this last task decides the run's state.
    @task(trigger_rule="all_done", **_for_each("{{ task.op_kwargs.table }}"))
    def commit_and_expire(table: str, **context: Any) -> Json:
        from ..steps.maintenance import NO_RESULT, raise_if_failed

        ti = context["ti"]

        def outcome(task_id: str, index: int) -> Json:
            pull = partial(ti.xcom_pull, task_ids=task_id, map_indexes=index)
            return pull() or {"error": pull(key="error") or NO_RESULT}

        share, waiting = ((ti.xcom_pull(task_ids="share_out", key=k) or {}).get(table) for k in ("shares", "waiting"))
        results = [outcome("rewrite", index) for index in share or ()]
        plan_error = outcome("plan", ti.map_index).get("error", NO_RESULT) if share is None else None
        report = stages(table).finish(results, run_of(context), plan_error=plan_error, waiting=waiting or 0)
        logger.info("%s", report)
        raise_if_failed(report)
        return report.to_json()

    defaults = {"catchup": False, "max_active_runs": 1, "description": f"Compact and expire the tables of {namespace}"}
    with DAG(dag_id or f"maintain_{namespace}", schedule=schedule, **{**defaults, **dag_arguments}) as dag:
        tables = list_tables()
        rewrite.expand(work=share_out(plan.expand(table=tables))) >> commit_and_expire.expand(table=tables)
    return dag


def _or_fail(outcome: Json, ti: Any) -> Json:
    """A failed task can be retried or cleared. It leaves its cause for the table's last task."""
    if "error" in outcome:
        ti.xcom_push(key="error", value=outcome["error"])
        raise IcebergError(outcome["error"])
    return outcome


def _for_each(name: str) -> Json:
    """The options of a mapped task: its instances have names in the UI, and its JSON stays out of the log."""
    return {"map_index_template": name, "multiple_outputs": False, "show_return_value_in_logs": False}
