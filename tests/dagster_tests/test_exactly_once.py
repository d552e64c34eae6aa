"""Steps that die after their commit, and each way in which Dagster runs them again."""

import dagster as dg
import pyarrow as pa
import pytest

from iceberg_orchestrate import load_catalog
from tests.dagster_tests.helpers import QUIET, ids, judged, resources, run, warnings_of
from tests.support import NOW, snapshots_of

# A job that can be re-executed is built by a function without arguments, so the tests steer it from here.
plan = {}


@pytest.fixture(autouse=True)
def fresh_plan():
    plan.clear()
    plan.update(attempts=0, deaths=0, fail_below=False)


def job_with(**metadata):
    @dg.asset(metadata=metadata)
    def t():
        plan["attempts"] += 1
        yield dg.Output(ids(plan["attempts"]))
        if plan["attempts"] <= plan["deaths"]:
            raise RuntimeError("died after the commit")

    @dg.asset
    def below(t: pa.Table):
        if plan["fail_below"]:
            raise RuntimeError("failed")
        return t

    job = dg.define_asset_job("job", executor_def=dg.in_process_executor)
    return dg.Definitions([t, below], jobs=[job], resources=resources()).resolve_job_def("job")


def overwriting():
    return job_with()


def appending():
    return job_with(write_mode="append")


def appending_again():
    return job_with(write_mode="append", on_rerun="append")


@pytest.fixture
def execute(stored_instance):
    def execute(parent=None, retry=None, steps=None, build=overwriting):
        job = dg.reconstructable(build)
        options = parent and dg.ReexecutionOptions(parent.run_id, steps or [])
        tags = {"dagster/retry_number": str(retry)} if retry else {}
        return dg.execute_job(job, stored_instance, run_config=QUIET, tags=tags, reexecution_options=options)

    return execute


def test_a_retry_policy_appends_once(catalog):
    @dg.asset(metadata={"write_mode": "append"}, retry_policy=dg.RetryPolicy(max_retries=2))
    def t(context):
        yield dg.Output(ids(context.retry_number))
        if context.retry_number < 2:
            raise RuntimeError("died after the commit")

    assert run(t).success
    assert judged(catalog, "db.t") == [0]
    run(t)
    assert judged(catalog, "db.t") == [0, 0]


def test_a_retry_does_not_guess_once_history_is_expired(catalog):
    @dg.asset(metadata={"write_mode": "append"}, retry_policy=dg.RetryPolicy(max_retries=1))
    def t(context):
        yield dg.Output(ids(1))
        load_catalog().table("db.t").append(ids(2))
        load_catalog().table("db.t").expire_snapshots(NOW)
        raise RuntimeError("died after the commit")

    result = run(t, raise_on_error=False)

    assert "HistoryExpired" in result.failure_data_for_node("t").error.to_string()
    assert judged(catalog, "db.t") == [1, 2]


def test_a_run_retry_writes_nothing_and_a_re_execution_overwrites(catalog, execute):
    plan["deaths"] = 3
    first = execute()
    retry = execute(first, retry=1)
    assert judged(catalog, "db.t") == [1]

    by_hand = execute(retry, retry=1)  # with the tags of the run that it repeats
    assert judged(catalog, "db.t") == [3]
    assert execute(by_hand, retry=3).success
    assert judged(catalog, "db.t") == judged(catalog, "db.below") == [3]
    assert len(snapshots_of(catalog.table("db.t"))) == 2


def test_a_re_execution_appends_only_if_asked_to(catalog, execute, stored_instance):
    first = execute(build=appending)
    again = execute(first, build=appending)
    assert judged(catalog, "db.t") == [1]
    assert any("on_rerun" in message for message in warnings_of(stored_instance, again))

    execute(again, build=appending_again)
    assert judged(catalog, "db.t") == [1, 3]


def test_a_re_executed_step_reads_what_the_parent_run_wrote(catalog, execute):
    plan["fail_below"] = True
    failed = execute()
    plan["fail_below"] = False
    execute()
    assert judged(catalog, "db.below") == [2]

    execute(failed, steps=["below"])

    assert judged(catalog, "db.below") == [1]
