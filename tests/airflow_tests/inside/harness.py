"""A pytest plugin: real Airflow in this process, 2.10 or later, driven by `dag.test()`."""

import asyncio
import functools
import gc
import itertools
import json
import os
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import pytest
from airflow.models import DagRun, TaskInstance
from airflow.models.taskinstance import clear_task_instances
from airflow.utils.db import upgradedb
from airflow.utils.session import create_session

from iceberg_orchestrate.airflow.compat import AIRFLOW_3, AIRFLOW_VERSION, DAG
from tests.support import duckdb_query, rows

if AIRFLOW_3:
    from airflow.dag_processing.bundles.manager import DagBundlesManager
    from airflow.models.asset import AssetEvent
    from airflow.models.xcom import XComModel
else:
    from airflow.models.dataset import DatasetEvent as AssetEvent
    from airflow.models.xcom import XCom as XComModel

if AIRFLOW_VERSION >= (3, 2):
    from airflow.dag_processing.dagbag import DagBag, sync_bag_to_db
elif AIRFLOW_VERSION == (3, 1):
    from airflow.models.dagbag import DagBag, sync_bag_to_db
elif AIRFLOW_3:
    from airflow.models.dagbag import DagBag

    sync_bag_to_db = DagBag.sync_to_db

HAS_STATE_STORES = AIRFLOW_VERSION >= (3, 3)
FOLDER = Path(os.environ["AIRFLOW__CORE__DAGS_FOLDER"])
_numbers = itertools.count()
_errors = {}


@pytest.fixture(scope="session", autouse=True)
def airflow_database():
    gc.set_threshold(200_000)  # Airflow keeps millions of objects, and walking them is a third of the time
    upgradedb()
    if AIRFLOW_3:
        from airflow.sdk.execution_time import supervisor

        DagBundlesManager().sync_bundles_to_db()
        # Before 3.3, `dag.test()` spends a second or two on a new one for every task.
        supervisor.in_process_api_server = functools.cache(supervisor.in_process_api_server)


@pytest.fixture(autouse=True)
def gaps_of_early_airflow_3(monkeypatch):
    """A failure callback is not told what was raised, and `dag.test()` leaves a sensor's start as text."""
    if not (3, 0) <= AIRFLOW_VERSION < (3, 3):
        return
    from airflow.sdk.execution_time import task_runner

    finalize, first_poke = task_runner.finalize, task_runner.RuntimeTaskInstance.get_first_reschedule_date

    def with_exception(ti, state, context, log, error):
        finalize(ti, state, {**context, "exception": error}, log, error)

    def parsed(ti, context):
        return (start := first_poke(ti, context)) and datetime.fromisoformat(str(start))

    monkeypatch.setattr(task_runner, "finalize", with_exception)
    monkeypatch.setattr(task_runner.RuntimeTaskInstance, "get_first_reschedule_date", parsed)


@pytest.fixture(autouse=True)
def start_dates(monkeypatch):
    """An Airflow 2 worker marks each try as running, which gets it recorded, and its `dag.test()` does not."""
    if not AIRFLOW_3:
        run_task = TaskInstance._run_raw_task

        def started(ti, *, session, **options):
            ti.start_date, ti.state = datetime.now(UTC), "running"
            session.merge(ti)
            session.commit()
            return run_task(ti, session=session, **options)

        monkeypatch.setattr(TaskInstance, "_run_raw_task", started)


@pytest.fixture(autouse=True)
def no_idling(monkeypatch):
    """`dag.test()` sleeps for a second whenever a round of its scheduling starts no task."""
    sleep, main = time.sleep, threading.current_thread()
    monkeypatch.setattr(time, "sleep", lambda s: sleep(min(s, 0.02) if threading.current_thread() is main else s))


@pytest.fixture
def connection(monkeypatch):
    def add(conn_id, conn_type, **fields):
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": conn_type, **fields}))

    return add


def new_dag(**arguments):
    def keep_error(context):
        _errors[context["ti"].dag_id, context["ti"].task_id] = context["exception"]

    defaults = {"retry_delay": timedelta(0), "on_failure_callback": keep_error}
    return DAG(f"dag_{next(_numbers)}", **{"schedule": None, "default_args": defaults, **arguments})


def register(*dags):
    """As the DAG processor would, had they come from a file."""
    if not AIRFLOW_3:
        return DAG.bulk_write_to_db(dags)
    bag = DagBag(FOLDER, collect_dags=False)
    for dag in dags:
        dag.relative_fileloc = f"{dag.dag_id}.py"
        bag.dags[dag.dag_id] = dag
    sync_bag_to_db(bag, "dags-folder", None)
    assert not bag.import_errors
    return None


def run(dag, when=None, **conf):
    register(dag)
    logical_date = {"logical_date" if AIRFLOW_3 else "execution_date": when} if when else {}
    return Outcome(dag, dag.test(run_conf=conf or None, **logical_date).run_id)


class Outcome:
    def __init__(self, dag, run_id):
        self.dag, self.run_id = dag, run_id
        self._key = {"dag_id": dag.dag_id, "run_id": run_id}

    def _all(self, model, **key):
        with create_session() as session:
            return session.query(model).filter_by(**key).all()

    @property
    def state(self):
        return self._all(DagRun, **self._key)[0].state

    def states(self, task_id):
        found = self._all(TaskInstance, task_id=task_id, **self._key)
        return [ti.state for ti in sorted(found, key=lambda ti: ti.map_index)]

    def xcom(self, task_id, map_index=-1):
        (row,) = self._all(XComModel, task_id=task_id, map_index=map_index, key="return_value", **self._key)
        return row.value

    def events(self):
        return [
            event.extra for event in self._all(AssetEvent, source_dag_id=self.dag.dag_id, source_run_id=self.run_id)
        ]

    def error(self, task_id, kind):
        assert "failed" in self.states(task_id)
        error = _errors[self.dag.dag_id, task_id]
        assert isinstance(error, kind), repr(error)
        return str(error)

    def clear(self, *task_ids):
        """What the UI's Clear does, to these tasks or to all; then the same run goes on."""
        with create_session() as session:
            instances = session.query(TaskInstance).filter_by(**self._key).all()
            chosen = [ti for ti in instances if not task_ids or ti.task_id in task_ids]
            clear_task_instances(chosen, session, **({} if AIRFLOW_3 else {"dag": self.dag}))

        def same_run(*, dag, session, **_):
            dag_run = session.query(DagRun).filter_by(**self._key).one()
            dag_run.state, dag_run.dag = "running", dag
            session.commit()
            return dag_run

        maker = "dagrun.get_or_create_dagrun" if AIRFLOW_VERSION >= (3, 1) else "dag._get_or_create_dagrun"
        with mock.patch(f"airflow.models.{maker}", same_run):
            self.dag.test()
        return self


def dies_on_try(*numbers, then=lambda: None):
    """For `post_execute`: the task has committed, and Airflow has yet to hear of it."""

    def die(context, result=None):
        if context["ti"].try_number in numbers:
            then()
            raise RuntimeError("The worker is gone.")

    return die


def judged(table, columns="*"):
    """The table's rows as DuckDB reads them."""
    return rows(duckdb_query(table, f"SELECT {columns} FROM t"))


def live_as_triggerer(coroutine):
    """Runs a trigger beside tasks. A real triggerer's threads end with its process, so these must end here.

    `dag.test()` keeps its channel in a global that each request takes away and puts back. A request from a thread
    that outlived the loop would take it from the next task.
    """
    earlier = set(threading.enumerate())
    try:
        return asyncio.run(asyncio.wait_for(coroutine, 120))
    finally:
        for thread in set(threading.enumerate()) - earlier:
            if thread.name == "iceberg-poll":
                thread.join(60)
