"""Assets that return NewFiles, and the sensor that starts them."""

from datetime import UTC, datetime

import dagster as dg
import pytest

from iceberg_orchestrate import InvalidArgument, NewFiles, UnsafeOperation
from iceberg_orchestrate.dagster import audit_check, new_files_sensor, published_together
from iceberg_orchestrate.files import read_files
from tests.dagster_tests.helpers import QUIET, Ticker, constant, judged, metadata_of, run, version_of
from tests.ingest.landing import Landing, ids

DAYS = {"partitions_def": dg.StaticPartitionsDefinition(["1", "2", "3"]), "metadata": {"partition_expr": "day"}}
REFRESH = {"iceberg/full_refresh": "true"}
RETRY = dg.RetryPolicy(max_retries=1)


@pytest.fixture
def landing(tmp_path):
    return Landing(tmp_path / "landing")


def counts(result, node="t"):
    shown = metadata_of(result, node)
    return shown.get("iceberg/loaded_files"), shown["iceberg/added_rows"]


def daily(landing, make=NewFiles, **options):
    @dg.asset(**DAYS)
    def t(context):
        return make(f"{landing.folder}/{context.partition_key}/*.csv", **options)

    return t


def test_each_file_once_and_a_full_refresh(catalog, landing):
    asset = constant(NewFiles(landing.pattern))
    landing.put("a.csv", 1, 2)
    first, idle = run(asset), run(asset)
    assert (counts(first), counts(idle)) == ((1, 2), (None, 0))
    assert version_of(idle, "t") == version_of(first, "t")
    assert catalog.table("db.t").snapshot().parent_id is None

    landing.put("a.csv", 3)
    landing.put("b.csv", 4)
    assert counts(run(asset, tags=REFRESH)) == (2, 2)
    assert judged(catalog, "db.t", "id") == [3, 4]


def test_a_retry_after_the_commit_reports_the_first_result(catalog, landing):
    landing.put("a.csv", 1, 2)

    @dg.asset(retry_policy=RETRY)
    def t(context):
        yield dg.Output(NewFiles(landing.pattern))
        if not context.retry_number:
            raise RuntimeError("died after the commit")

    last = run(t).asset_materializations_for_node("t")[-1].metadata
    assert (last["iceberg/skipped"].value, last["iceberg/added_rows"].value) == (True, 2)
    assert judged(catalog, "db.t", "id") == [1, 2]


def test_a_retry_finishes_a_backlog_and_a_failed_audit_leaves_its_file_new(catalog, landing):
    for number in (1, 2, 3):
        landing.put(f"{number}.csv", number)
    asset, verdicts = constant(NewFiles(landing.pattern, max_files=1), retry_policy=RETRY), [True, False, True, True]

    @audit_check(asset=asset)
    def flaky(staged):
        return verdicts.pop(0)

    assert counts(run(asset, flaky))[1] == 3
    assert (judged(catalog, "db.t", "id"), verdicts) == ([1, 2, 3], [])


def test_a_merge_takes_each_file_once(catalog, landing):
    asset = constant(NewFiles(landing.pattern, max_files=1), metadata={"on": ["id"]})
    landing.put("z.csv", "1,10", "2,20")
    landing.put("a.csv", "1,11")
    run(asset)
    catalog.table("db.t").delete("id = 2")
    run(asset)
    assert judged(catalog, "db.t") == [(1, 11)]


def test_partitions_share_the_record_and_a_refresh_takes_only_its_own(catalog, landing):
    asset, put = daily(landing), lambda name, row: landing.put(name, row, header="id,day")
    put("1/a.csv", "1,1")
    put("2/a.csv", "2,2")
    run(asset, partition_key="2")
    run(asset, partition_key="1")
    put("1/late.csv", "3,1")
    assert counts(run(asset, partition_key="1")) == (1, 1)
    put("1/a.csv", "4,1")
    run(asset, partition_key="1", tags=REFRESH)
    assert counts(run(asset, partition_key="2")) == (None, 0)
    assert judged(catalog, "db.t", "id") == [2, 3, 4]


def test_a_backfill_does_not_double_a_partition_from_before_the_record(catalog, landing):
    for day in "12":
        landing.put(f"{day}/a.csv", f"{day},{day}", header="id,day")
    run(daily(landing, read_files), partition_key="1")
    run(daily(landing), partition_key="2")
    with pytest.raises(UnsafeOperation, match="loaded_until"):
        run(daily(landing), partition_key="1")
    asset = daily(landing, loaded_until=datetime.now(UTC))
    run(asset, partition_key="1")
    landing.put("1/late_with_an_old_time.csv", "3,1", header="id,day")
    run(asset, partition_key="1")
    assert judged(catalog, "db.t", "id") == [1, 2, 3]


def test_rows_from_before_need_loaded_until_though_their_files_are_gone(catalog, landing):
    run(constant([{"id": 1, "amount": 10}]))
    landing.put("b.csv", 2)
    with pytest.raises(UnsafeOperation, match="loaded_until"):
        run(constant(NewFiles(landing.pattern)))
    run(constant(NewFiles(landing.pattern, loaded_until=datetime(2020, 1, 1, tzinfo=UTC))))
    assert judged(catalog, "db.t", "id") == [1, 2]


@pytest.mark.parametrize("wrap", [lambda function: function, published_together], ids=["one by one", "together"])
def test_a_multi_asset_that_is_retried_while_files_arrive(catalog, landing, wrap):
    landing.put("head/a.csv", 1)
    landing.put("lines/a.csv", 1)

    @dg.multi_asset(outs={"head": dg.AssetOut(), "lines": dg.AssetOut()}, retry_policy=RETRY)
    @wrap
    def both(context):
        for name in ("head", "lines"):
            yield dg.Output(NewFiles(landing.folder / name), name)
            if not (landing.folder / "head/b.csv").exists():
                landing.put("head/b.csv", 2)
                raise ConnectionError

    run(both)
    assert [judged(catalog, name, "id") for name in ("db.head", "db.lines")] == [[1, 2], [1]]
    landing.put("lines/b.csv", 3)
    run(both)
    assert [judged(catalog, name, "id") for name in ("db.head", "db.lines")] == [[1, 2], [1, 3]]


class Daemon(Ticker):
    def __init__(self, instance, landing, branch=None, audit=lambda staged: True):
        files = NewFiles(landing.pattern)
        asset, job = constant(files), dg.define_asset_job("load", "t")
        checks = [audit_check(asset=asset, name="audit")(audit)]
        super().__init__(instance, new_files_sensor(files, asset, job), [asset], branch, asset_checks=checks)
        self.job, self.run_keys = self.defs.resolve_job_def("load"), set()

    def launch(self):
        """Whether the tick's run succeeded. Dagster starts none for a run key that it has seen."""
        (request,) = self.tick().run_requests
        assert request.run_key not in self.run_keys
        self.run_keys.add(request.run_key)
        return self.job.execute_in_process(QUIET, self.instance, tags=request.tags, raise_on_error=False).success


def test_the_sensor_runs_once_for_the_same_files_and_again_after_a_rollback(catalog, instance, landing):
    daemon = Daemon(instance, landing, audit=lambda staged: min(staged.to_arrow()["id"].to_pylist()) > 0)
    assert daemon.tick().skip_message == "No new file for db.t."
    landing.put("a.csv", 1)
    assert daemon.launch()

    landing.put("b.csv", -2)
    assert not daemon.launch()
    assert "b.csv, and nothing has changed. Correct the files" in daemon.tick().skip_message
    landing.put("b.csv", 2)
    assert daemon.launch()

    table = catalog.table("db.t")
    table.rollback(table.snapshot().parent_id)  # with no tick since the load
    assert daemon.launch()
    assert (daemon.tick().run_requests, judged(catalog, "db.t", "id")) == ([], [1, 2])


def test_the_sensor_waits_for_its_run(catalog, instance, landing):
    daemon = Daemon(instance, landing)
    landing.put("a.csv", 1)
    (request,), (repeated,) = daemon.tick().run_requests, daemon.tick().run_requests
    assert repeated.run_key == request.run_key
    going = instance.create_run_for_job(daemon.job, tags=request.tags, status=dg.DagsterRunStatus.STARTED)
    landing.put("b.csv", 2)
    assert daemon.tick().skip_message == f"Run {going.run_id} is still going."
    instance.report_run_failed(going)
    assert len(daemon.tick().run_requests) == 1


def test_a_branch_deployment_has_its_own_record(catalog, instance, landing):
    production, preview = Daemon(instance, landing), Daemon(instance, landing, "pr")
    landing.put("a.csv", 1)
    assert production.launch()
    assert preview.tick().run_requests == []
    landing.put("b.csv", 2)
    assert preview.launch()
    table = catalog.table("db.t")
    assert (preview.tick().run_requests, ids(table), table.scan(ref="pr").count()) == ([], [1], 2)
    assert len(production.tick().run_requests) == 1
    table.rollback(table.snapshot().id, branch="pr")
    assert len(preview.tick().run_requests) == 1


def test_mistakes_show_when_the_sensor_is_defined(landing):
    files = NewFiles(landing.pattern)
    for arguments, message in [
        ((landing.pattern, "db.t", "job"), "Give the asset's NewFiles"),
        ((files, ["db.t", "db.u"], "job"), "one table"),
        ((files, "db.t", None), "not a job"),
        ((files, daily(landing), "job"), "which partition"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            new_files_sensor(*arguments)
