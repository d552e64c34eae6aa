from datetime import UTC, date, datetime, timedelta

import dagster as dg
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument
from iceberg_orchestrate.dagster import IcebergCatalogResource, observable_tables, snapshot_sensor
from tests.dagster_tests.helpers import QUIET, Ticker, constant, ids, resources
from tests.support import NOW, pyiceberg_catalog

DAYS = dg.DailyPartitionsDefinition("2013-03-01", end_date="2013-04-01", timezone="America/New_York")
BY_AT = {"partition_expr": "at"}
TARGET = constant(None, "target")
JOB = dg.define_asset_job("job", ["target"])


def evenings(*days):
    """In UTC, each is the next day."""
    return pa.table({"at": [datetime(2013, 3, day + 1, 2, tzinfo=UTC) for day in days]})


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", ids().schema)


@pytest.fixture
def events(catalog):
    return catalog.create_table("db.events", evenings(1).schema)


def test_it_fires_for_rows_and_resets_but_not_for_maintenance(catalog, instance):
    ticker = Ticker(instance, snapshot_sensor("db.t", JOB), [TARGET])
    assert "db.t is not in the catalog 'default' yet" in ticker.tick().skip_message
    table = catalog.create_table("db.t", ids().schema)
    first = table.append(ids(1)).snapshot_id
    pyiceberg_catalog(catalog).load_table("db.t").append(ids(2))

    (request,) = ticker.tick().run_requests
    assert request.tags["iceberg/snapshot_id"] == str(table.snapshot().id)
    assert table.compact().changed
    assert ticker.tick().run_requests == []

    table.rollback(first)
    (reset,) = ticker.tick().run_requests
    assert reset.tags["iceberg/reset"] == "rollback"
    table.expire_snapshots(NOW)
    assert ticker.tick().run_requests == []


def test_many_tables_make_one_run(catalog, instance, table, events):
    ticker = Ticker(instance, snapshot_sensor(["db.t", dg.AssetSpec("events")], JOB), [TARGET])
    table.append(ids(1))
    events.append(evenings(1))

    assert [request.tags["iceberg/table"] for request in ticker.tick().run_requests] == ["db.t,db.events"]
    events.append(evenings(2))
    assert [request.tags["iceberg/table"] for request in ticker.tick().run_requests] == ["db.events"]


def test_a_job_does_not_start_itself(catalog, instance, table):
    ticker = Ticker(instance, snapshot_sensor(["db.t", "db.target"], JOB), [constant(ids(1), "target")])

    ticker.defs.resolve_job_def("job").execute_in_process(QUIET)

    assert catalog.table("db.target").snapshot() and ticker.tick().run_requests == []


def test_options_choose_which_commits_count(instance, table):
    table.append(ids(100, 101))
    ticker = Ticker(instance, snapshot_sensor("db.t", JOB, skip_existing=True, where="id > 9", min_rows=2), [TARGET])

    counts = [len(ticker.tick().run_requests)]
    for data in (ids(1, 2), ids(10), ids(11)):
        table.append(data)
        counts.append(len(ticker.tick().run_requests))

    assert counts == [0, 0, 0, 1]


def daily_ticker(instance, definition=DAYS):
    target = constant(None, "target", partitions_def=definition, metadata=BY_AT)
    return Ticker(instance, snapshot_sensor("db.events", JOB), [target])


def test_only_the_changed_partitions_run(catalog, instance, events):
    ticker = daily_ticker(instance)
    events.append(evenings(2, 9, 20))  # one file, whose statistics span 19 days
    assert ticker.partitions() == ["2013-03-02", "2013-03-09", "2013-03-20"]

    events.delete("at = '2013-03-10T02:00:00Z'")  # carries the other days over into a new file
    pyiceberg_catalog(catalog).load_table("db.events").append(evenings(25))
    assert ticker.partitions() == ["2013-03-09", "2013-03-25"]
    assert ticker.partitions() == []


def test_a_commit_too_large_to_read_runs_all_that_it_may_have_changed(instance, events, monkeypatch):
    monkeypatch.setattr("iceberg_orchestrate.steps.changed_partitions._MAX_BYTES_READ", 0)
    events.append(evenings(2, 4))

    assert daily_ticker(instance).partitions() == ["2013-03-02", "2013-03-03", "2013-03-04"]


def test_a_tick_repeated_after_a_crash_gives_the_same_run_keys(instance, events):
    ticker = daily_ticker(instance)
    events.append(evenings(2))
    (lost,) = ticker.tick(keep_cursor=False).run_requests
    events.append(evenings(3))

    again, new = ticker.tick().run_requests
    events.append(evenings(2))
    (later,) = ticker.tick().run_requests

    assert again.run_key == lost.run_key
    assert len({lost.run_key, new.run_key, later.run_key}) == 3


def test_a_reset_runs_every_partition_over_several_ticks(instance, events, monkeypatch):
    monkeypatch.setattr("iceberg_orchestrate.dagster.sensor._MAX_PER_TICK", 20)
    ticker = daily_ticker(instance)
    first = events.append(evenings(2)).snapshot_id
    events.append(evenings(3))
    ticker.tick()

    events.rollback(first)

    assert ticker.partitions() + ticker.partitions() == DAYS.get_partition_keys()


def test_rows_of_a_window_that_has_not_ended_are_not_forgotten(instance, events):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    ticker = daily_ticker(instance, dg.DailyPartitionsDefinition(f"{tomorrow - timedelta(days=5):%Y-%m-%d}"))
    events.append(pa.table({"at": [tomorrow]}))

    assert "Waiting for 1 changed partition" in ticker.tick().skip_message
    with dg.partition_loading_context(effective_dt=tomorrow + timedelta(days=1)):
        assert ticker.partitions() == [f"{tomorrow:%Y-%m-%d}"]
        assert ticker.partitions() == []


def test_partition_mappings_are_followed(instance, events):
    source = dg.AssetSpec("events", partitions_def=DAYS, metadata=BY_AT)
    two_days = dg.AssetDep(source, partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1))
    target = constant(None, "target", partitions_def=DAYS, deps=[two_days])
    events.append(evenings(5))

    assert Ticker(instance, snapshot_sensor(source, JOB), [source, target]).partitions() == ["2013-03-05", "2013-03-06"]


def test_two_dimensions_of_an_op_job(catalog, stored_instance):
    instance = stored_instance
    instance.add_dynamic_partitions("sites", ["1", "2", "3"])
    grid = dg.MultiPartitionsDefinition({"day": DAYS, "site": dg.DynamicPartitionsDefinition(name="sites")})
    job = dg.GraphDefinition("job").to_job(partitions_def=grid)
    data = pa.table({"on": [date(2013, 3, 2), date(2013, 3, 4)], "id": [1, 3]})
    catalog.create_table("db.t", data.schema).append(data)

    with pytest.raises(InvalidArgument, match="partition_expr"):
        Ticker(instance, snapshot_sensor("db.t", job)).tick()
    sensor = snapshot_sensor("db.t", job, partition_expr={"day": "on", "site": "id"})
    assert Ticker(instance, sensor).partitions() == ["2013-03-02|1", "2013-03-04|3"]


def test_a_branch_deployment_watches_what_it_would_read(instance, table):
    ticker = Ticker(instance, snapshot_sensor("db.t", JOB, catalog="io_manager"), [TARGET], branch="pr")

    counts = []
    for branch in ("main", "pr", "main"):
        table.append(ids(1), branch=branch)
        counts.append(len(ticker.tick().run_requests))

    assert counts == [1, 1, 0]


def test_a_catalog_given_to_the_sensor_reads_the_environment(instance, tmp_path, monkeypatch):
    monkeypatch.setenv("LAKE_URI", f"sqlite:///{tmp_path}/lake.db")
    lake = IcebergCatalogResource(name="lake", properties={"uri": dg.EnvVar("LAKE_URI"), "warehouse": str(tmp_path)})
    lake.process_config_and_initialize().load().create_table("db.t", ids().schema).append(ids(1))

    assert len(Ticker(instance, snapshot_sensor("db.t", JOB, catalog=lake), [TARGET]).tick().run_requests) == 1


def test_declarative_automation_follows_reported_materializations(instance, events):
    source = dg.AssetSpec("events", partitions_def=DAYS, metadata=BY_AT)
    updated = dg.AutomationCondition.any_deps_updated()
    target = constant(None, "target", partitions_def=DAYS, deps=[source], automation_condition=updated)
    ticker = Ticker(instance, snapshot_sensor(source, report_materializations=True), [source, target])
    before = dg.evaluate_automation_conditions(ticker.defs, instance)
    snapshot_id = events.append(evenings(5, 7)).snapshot_id

    reported = ticker.tick(keep_cursor=False).asset_events
    assert {(e.partition, e.tags["dagster/data_version"]) for e in reported} == {
        ("2013-03-05", str(snapshot_id)),
        ("2013-03-07", str(snapshot_id)),
    }
    assert ticker.tick().asset_events == []
    after = dg.evaluate_automation_conditions(ticker.defs, instance, cursor=before.cursor)
    assert after.get_requested_partitions(target.key) == {"2013-03-05", "2013-03-07"}


def test_an_observed_data_version_changes_with_rows_only(instance, table):
    defs = dg.Definitions([observable_tables(dg.AssetSpec("t"))], resources=resources())

    def observe():
        defs.resolve_implicit_global_asset_job_def().execute_in_process(QUIET, instance=instance)
        (record,) = instance.fetch_observations(dg.AssetKey("t"), limit=1).records
        return record.asset_observation.data_version

    assert observe() == "empty"
    table.append(ids(1))
    last = table.append(ids(2)).snapshot_id
    assert observe() == str(last)
    table.compact()
    table.expire_snapshots(NOW)
    assert observe() == str(last)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"tables": "db.t"}, "would do nothing"),
        ({"tables": [], "job": JOB}, "no table"),
        ({"tables": "db.t", "job": JOB, "operations": ["apend"]}, "Did you mean 'append'"),
        ({"tables": "db.t", "report_materializations": True}, "AssetSpec"),
        ({"tables": 7, "job": JOB}, "not a table"),
    ],
)
def test_mistakes_show_when_the_definitions_load(arguments, advice):
    with pytest.raises(InvalidArgument, match=advice):
        snapshot_sensor(**arguments)
