import dagster as dg
import pytest

from iceberg_orchestrate import InvalidArgument, UnsafeOperation
from iceberg_orchestrate.dagster import erasure_job
from tests.core.test_erasure import EMAIL, SCHEMA, WHERE, ZOE, ids, people
from tests.core.warehouse_search import holding
from tests.dagster_tests.helpers import QUIET, resources


def erase(instance, branch=None, **config):
    job = erasure_job(namespace="db", catalog="io_manager")
    resolved = dg.Definitions(jobs=[job], resources=resources(branch)).resolve_job_def("iceberg_erasure")
    return resolved.execute_in_process(QUIET | {"ops": {"erase": {"config": config}}}, instance=instance)


def test_the_job_erases_and_dagster_keeps_no_value(catalog, instance, isolated_home, monkeypatch):
    table = catalog.create_table("db.t", SCHEMA)
    table.append([*people("ann"), ZOE])
    table.create_tag("q1")
    monkeypatch.setenv("SUBJECT", WHERE)
    with pytest.raises(UnsafeOperation, match="changes every branch"):
        erase(instance, "review", where={"env": "SUBJECT"}, force=True)
    with pytest.raises(UnsafeOperation, match="the tag 'q1'"):
        erase(instance, where={"env": "SUBJECT"})
    result = erase(instance, where={"env": "SUBJECT"}, force=True)
    assert ids(table) == ["ann"] and holding(isolated_home, EMAIL) == []
    assert table.snapshot().summary["orchestrate.run-id"] == result.run_id
    stored = repr([(run, instance.all_logs(run.run_id)) for run in instance.get_runs()])
    assert "db.t: erase: 1 row erased" in stored and EMAIL not in stored


def test_it_needs_a_table_or_a_namespace():
    with pytest.raises(InvalidArgument, match="either table or namespace"):
        erasure_job()
