"""The same step, as each host declares and runs it. All are real: Dagster's jobs, Airflow's `dag.test()`, and click."""

import json
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

import dagster as dg
from click.testing import CliRunner

from iceberg_orchestrate.airflow import IcebergWriteOperator
from iceberg_orchestrate.cli.app import main
from iceberg_orchestrate.dagster import audit_check, iceberg_step
from tests.airflow_tests.inside import harness
from tests.dagster_tests.helpers import QUIET, resources


@dataclass(frozen=True)
class Task:
    table: str
    mode: str | None = None
    part: str | None = None  # the value of the column `part` that the run owns
    branch: str = "main"
    follows: str | None = None  # how it reads db.source
    is_audited: bool = False  # against a row with v = "bad"
    replaces_schema: bool = False
    merge: dict = field(default_factory=dict)  # its options, under the names that all hosts share


@dataclass
class Attempts:
    """What the step's function gives, one for each attempt: rows, or a function of the step and the new rows."""

    data: list
    dies_once: bool = False  # after its first commit
    calls: int = field(default=0, init=False)

    def next(self, step, new=None):
        self.calls += 1
        found = self.data[min(self.calls, len(self.data)) - 1]
        return found(step, new) if callable(found) else found


def passes(staged):
    return not staged.count() or "bad" not in staged.to_arrow()["v"].to_pylist()


class Dagster:
    def __init__(self):
        self.instance = dg.DagsterInstance.ephemeral()

    def run(self, task, attempts, refresh=False, again=False):
        metadata = {"table": task.table, "branch": task.branch, "partition_by": ["g"], **task.merge}
        metadata |= {"write_mode": task.mode} if task.mode else {}
        metadata |= {"upsert_options": {"join_cols": ["k"]}} if task.mode == "upsert" else {}
        metadata |= {"partition_expr": "part"} if task.part else {}
        metadata |= {"schema_update_mode": "replace"} if task.replaces_schema else {}

        @dg.multi_asset(
            outs={"out": dg.AssetOut(metadata=metadata)},
            ins={"source": dg.AssetIn(metadata={"incremental": task.follows})} if task.follows else None,
            partitions_def=dg.StaticPartitionsDefinition(["p", "q"]) if task.part else None,
            retry_policy=dg.RetryPolicy(max_retries=int(attempts.dies_once)),
        )
        def step(context, **inputs):
            yield dg.Output(attempts.next(iceberg_step(context), inputs.get("source")), "out")
            if attempts.dies_once and not context.retry_number:
                raise ConnectionError

        checks = [audit_check(asset=step)(passes)] if task.is_audited else []
        definitions = dg.Definitions([step, dg.AssetSpec("source")], asset_checks=checks, resources=resources())
        job, run_id = definitions.resolve_implicit_global_asset_job_def(), str(uuid4())
        tags = {"iceberg/full_refresh": str(refresh)} | ({"dagster/partition": task.part} if task.part else {})
        lineage = {"root_run_id": self.root, "parent_run_id": self.last} if again else {}
        self.root, self.last = self.root if again else run_id, run_id
        run = self.instance.create_run_for_job(job, run_id=run_id, run_config=QUIET, tags=tags, **lineage)
        return _execute(job, run, self.instance)


def _execute(job, run, instance):
    """As a run launcher does. Only so does a re-execution need no job that another process could load."""
    from dagster._core.definitions.job_base import InMemoryJob
    from dagster._core.execution.api import execute_run

    return execute_run(InMemoryJob(job.with_executor_def(dg.in_process_executor)), run, instance).success


class Airflow:
    def run(self, task, attempts, refresh=False, again=False):
        self.attempts = attempts
        if again:
            return self.last.clear().state == "success"

        def rows(iceberg_step, batch=None):
            return self.attempts.next(iceberg_step, batch and batch.to_arrow())

        with harness.new_dag() as dag:
            IcebergWriteOperator(
                task_id="step",
                table=task.table,
                python_callable=rows,
                mode=task.mode,
                partition_by="g",
                branch=task.branch,
                audit=passes if task.is_audited else None,
                replace_schema=task.replaces_schema,
                full_refresh=refresh,
                retries=int(attempts.dies_once),
                post_execute=harness.dies_on_try(*[1] * attempts.dies_once),
                **{"on": "k" if task.mode == "upsert" else None} | task.merge,
                **{"where": "part = :p", "parameters": {"p": task.part}} if task.part else {},
                **{"consumes": "db.source", "consumer": "c", "reads": task.follows} if task.follows else {},
            )
        self.last = harness.run(dag)
        return self.last.state == "success"


class Command:
    """It has no function to call, so it cannot follow a table or audit one."""

    def __init__(self, folder):
        self.file = Path(folder, "rows.jsonl")

    def run(self, task, attempts, refresh=False, again=False):
        self.run_id, self.generation = (self.run_id, self.generation + 1) if again else (uuid4().hex, 0)
        line = f"load {task.table} {self.file} --run-id {self.run_id} --generation {self.generation} --partition-by g"
        line += f" --branch {task.branch} --mode {task.mode}" + " --on k" * (task.mode == "upsert")
        line += f" --where \"part = '{task.part}'\"" * bool(task.part) + " --replace-schema" * task.replaces_schema
        for name, value in task.merge.items():
            line += f" --{name.replace('_', '-')}" + ("" if value is True else f" {shlex.quote(value)}")
        for _ in range(1 + attempts.dies_once):
            self.file.write_text("".join(json.dumps(row) + "\n" for row in attempts.next(None)))
            code = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False).exit_code
        return code == 0
