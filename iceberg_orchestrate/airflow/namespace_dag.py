"""A DAG that maintains a namespace, with each compaction spread over mapped tasks."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from ..errors import IcebergError, InvalidArgument
from ..maintenance.policy import MaintenancePolicy
from .compat import DAG, configuration, task
from .connections import DEFAULT_CONN_ID, iceberg_catalog
from .runs import run_of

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
    """Each table's compaction becomes at most `max_units` tasks, and one commit. Further arguments go to the DAG.

    The tables are listed when it runs. One that fails stops no other, and fails the run.
    """
    if not isinstance(max_units, int) or max_units < 1:
        raise InvalidArgument(f"max_units={max_units!r} leaves no task to compact. Give 1 or more.")
    rules = policy or MaintenancePolicy()

    def open_table(name: str) -> Any:
        return iceberg_catalog(iceberg_conn_id).load_table(name)

    @task
    def list_tables() -> list[str]:
        return iceberg_catalog(iceberg_conn_id).list_tables(namespace, recursive=True)

    @task(**_for_each("{{ task.op_kwargs.table }}"))
    def plan(table: str) -> Json:
        units = open_table(table).plan_compaction(rules, max_units=max_units)
        logger.info("%s: tasks that will share its compaction: %d.", table, len(units))
        return {"table": table, "units": units}

    @task(trigger_rule="all_done", show_return_value_in_logs=False)
    def share_out(plans: Any, ti: Any = None) -> list[Json]:
        room = configuration().getint("core", "max_map_length")
        work: list[Json] = []
        shares = {}
        for planned in filter(None, plans or ()):
            table, units = planned["table"], planned["units"]
            if len(units) > (left := room - len(work)):
                logger.warning("%s: %d units wait for the next run, for max_map_length.", table, len(units) - left)
            shares[table] = list(range(len(work), len(work) + min(left, len(units))))
            work += [{"table": table, "number": n, "unit": unit} for n, unit in enumerate(units[:left], 1)]
        ti.xcom_push(key="shares", value=shares)
        return work

    @task(**_for_each("{{ task.op_kwargs.work.table }} #{{ task.op_kwargs.work.number }}"))
    def rewrite(work: Json) -> Json:
        result: Json = open_table(work["table"]).run_compaction(work["unit"])
        return result

    # Every failure above leads here, to the table that it belongs to. So this last task decides the run's state.
    @task(trigger_rule="all_done", **_for_each("{{ task.op_kwargs.table }}"))
    def commit_and_expire(table: str, **context: Any) -> Json:
        ti, run, live = context["ti"], run_of(context), open_table(table)
        share = (ti.xcom_pull(task_ids="share_out", key="shares") or {}).get(table)
        if share is None:
            raise IcebergError(f"Planning the compaction of {table} failed. See the log of the task 'plan'.")
        results = list(filter(None, (ti.xcom_pull(task_ids="rewrite", map_indexes=index) for index in share)))
        compaction = [live.commit_compaction(results, run=run)] if results else []
        report = live.maintain(replace(rules, compact=False), run=run)
        report = replace(report, actions=(*compaction, *report.actions))
        logger.info("%s", report)
        if len(results) < len(share):
            raise IcebergError(
                f"{len(share) - len(results)} of {len(share)} units of {table} failed, and the others are committed. "
                "See the logs of the task 'rewrite'."
            )
        outcome: Json = report.to_json()
        return outcome

    defaults = {"catchup": False, "max_active_runs": 1, "description": f"Compact and expire the tables of {namespace}"}
    with DAG(dag_id or f"maintain_{namespace}", schedule=schedule, **{**defaults, **dag_arguments}) as dag:
        tables = list_tables()
        rewrite.expand(work=share_out(plan.expand(table=tables))) >> commit_and_expire.expand(table=tables)
    return dag


def _for_each(name: str) -> Json:
    """The options of a mapped task: its instances have names in the UI, and its JSON stays out of the log."""
    return {"map_index_template": name, "multiple_outputs": False, "show_return_value_in_logs": False}
