"""Assets in SQL under Dagster's automation, retries, audits and branch deployments."""

from datetime import UTC, date, datetime
from types import ModuleType

import dagster as dg
import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, InvalidArgument, UnsafeOperation
from iceberg_orchestrate.dagster import (
    IcebergCatalogResource,
    IcebergIOManager,
    audit_check,
    observable_tables,
    outputs,
    sql_asset,
)
from tests.dagster_tests.helpers import judged, metadata_of, resources, run, warnings_of
from tests.dagster_tests.test_sql import DAILY, TOTALS, by_day, order, seed


@pytest.fixture
def instance():
    with dg.DagsterInstance.ephemeral() as ephemeral:
        yield ephemeral


class Automation:
    """Evaluates the conditions as the daemon does."""

    def __init__(self, instance, *assets):
        self.instance, self.assets, self.cursor = instance, assets, None

    def tick(self):
        defs, now = dg.Definitions(self.assets, resources=resources()), datetime(2026, 3, 4, 1, tzinfo=UTC)
        found = dg.evaluate_automation_conditions(defs, self.instance, cursor=self.cursor, evaluation_time=now)
        self.cursor = found.cursor
        wanted = ((asset.key, found.get_requested_partitions(asset.key)) for asset in self.assets)
        return sorted(key.path[-1] + (f" {day}" if day else "") for key, days in wanted for day in days)

    def run(self, name, **options):
        return run(*self.assets, selection=[name], instance=self.instance, **options)


def test_automation_runs_an_asset_only_when_rows_of_a_source_changed(catalog, instance):
    catalog.create_table("raw.rates", pa.schema({"rate": pa.int64()})).append([{"rate": 1}])  # which is no asset
    rows = [order(1, 1)]
    orders = dg.asset(name="orders", metadata={"write_mode": "append"})(lambda: rows)
    regions = sql_asset("regions", "select distinct region from db.orders, raw.rates")
    auto = Automation(instance, orders, regions, sql_asset("counted", "select count(*) as n from db.regions"))
    assert auto.tick() == []
    for name, woken in [("orders", ["regions"]), ("regions", ["counted"]), ("counted", [])]:
        auto.run(name)
        assert auto.tick() == woken

    auto.run("orders")  # more rows, and no new region
    assert auto.tick() == ["regions"]
    auto.run("regions")
    assert auto.tick() == []

    rows[:] = [order(1, 1, "south")]
    auto.run("orders")
    assert auto.tick() == ["regions"]
    auto.run("regions")
    rows[:] = [order(1, 1, "west")]
    auto.run("orders")  # too late for that run, and before the next tick
    assert auto.tick() == ["regions"]
    auto.run("regions")
    assert auto.tick() == ["counted"]
    auto.run("counted")
    assert (auto.tick(), judged(catalog, "db.counted")) == ([], [3])


def test_automation_follows_an_observed_table_and_a_changed_query(catalog, instance):
    table, orders = seed(catalog), observable_tables(dg.AssetSpec("orders"))
    auto = Automation(instance, orders, sql_asset("totals", TOTALS))

    def woken():
        auto.run("orders")
        if names := auto.tick():
            auto.run("totals")
        return names

    assert (woken(), woken()) == (["totals"], [])
    table.append([order(3, 8)])
    assert woken() == ["totals"]
    table.compact()
    assert table.snapshot().operation == "replace"
    assert woken() == []
    auto.assets = orders, sql_asset("totals", f"{TOTALS} having total > 2")
    assert (woken(), judged(catalog, "db.totals")) == (["totals"], [("north", 13)])


def daily_orders(partitions):
    @dg.asset(partitions_def=partitions, metadata={"partition_expr": "day"})
    def orders(context):
        return [order(int(context.partition_key[-2:]), int(context.run.tags.get("amount", 1)))]

    return orders


def test_a_late_partition_is_waited_for_or_warned_of(catalog, instance):
    daily = by_day(DAILY.format("day >= $start_date and day < $end_date"))
    auto = Automation(instance, daily_orders(daily.partitions_def), daily)
    assert auto.tick() == []
    assert warnings_of(instance, auto.run("orders", partition_key="2026-03-02")) == []
    assert auto.tick() == ["daily 2026-03-02"]
    assert warnings_of(instance, auto.run("daily", partition_key="2026-03-02")) == []
    (warning,) = warnings_of(instance, auto.run("daily", partition_key="2026-03-01"))
    assert "such as 2026-03-01, were never materialized" in warning
    auto.run("orders", partition_key="2026-03-01")
    assert auto.tick() == ["daily 2026-03-01"]


def test_a_changed_query_runs_every_partition_that_was_made(catalog, instance):
    query = DAILY.format("day >= $start_date and day < $end_date")
    orders = daily_orders(by_day(query).partitions_def)
    auto = Automation(instance, orders, by_day(query))
    auto.tick()
    for day in ("2026-03-01", "2026-03-02"):
        auto.run("orders", partition_key=day)
        assert auto.tick() == [f"daily {day}"]
        auto.run("daily", partition_key=day)
    assert auto.tick() == []
    auto.assets = orders, by_day(query.replace("sum(", "-sum("))
    assert auto.tick() == ["daily 2026-03-01", "daily 2026-03-02"]
    assert auto.tick() == []


def test_a_running_total_is_warned_of_or_follows_earlier_partitions(catalog, instance):
    query = "select day, sum(amount) over (order by day)::bigint as total from db.orders"
    orders = daily_orders(by_day(query).partitions_def)
    auto = Automation(instance, orders, by_day(query))
    for day in ("2026-03-01", "2026-03-02", "2026-03-03"):
        auto.run("orders", partition_key=day)
    (warning,) = warnings_of(instance, auto.run("daily", partition_key="2026-03-02"))
    assert "running total" in warning

    auto.assets = (
        orders,
        by_day(query, sources={"db.orders": dg.AssetDep(orders, partition_mapping=dg.AllPartitionMapping())}),
    )
    auto.tick()
    auto.run("orders", partition_key="2026-03-01", tags={"amount": "10"})
    for name in auto.tick():
        assert "running total" not in str(warnings_of(instance, auto.run("daily", partition_key=name.split()[1])))
    assert judged(catalog, "db.daily", "total") == [10, 11, 12]


def test_a_query_without_a_window_keeps_the_partitions_rows_of_its_whole_result(catalog):
    seed(catalog)
    run(
        by_day("select date_trunc('month', day)::date as day, count(*) as n from db.orders group by 1"),
        partition_key="2026-03-01",
    )
    run(by_day("select day, count(*) as n from db.orders group by 1"), partition_key="2026-03-02")
    assert judged(catalog, "db.daily") == [(date(2026, 3, 1), 3), (date(2026, 3, 2), 1)]


@pytest.mark.parametrize(
    ("partitions", "key", "expected"),
    [
        (dg.MonthlyPartitionsDefinition("2026-01-01", timezone="Europe/Berlin"), "2026-02-01", 0),
        (dg.MonthlyPartitionsDefinition("2026-01-01", timezone="America/New_York"), "2026-03-01", 3),
        (dg.DailyPartitionsDefinition("2026-03-01", timezone="Europe/Berlin"), "2026-03-29", 0),
        (dg.HourlyPartitionsDefinition("2026-03-01-00:00", timezone="America/New_York"), "2026-03-01-07:00", 1),
    ],
)
def test_windows_of_any_length_and_zone(catalog, partitions, key, expected):
    seed(catalog)
    query = "select $start as since, count(*) as n from db.orders where ts >= $start and ts < $end"
    run(sql_asset("t", query, partitions_def=partitions, metadata={"partition_expr": "since"}), partition_key=key)
    assert judged(catalog, "db.t", "n") == [expected]


def test_a_retry_after_the_commit_doubles_nothing_and_takes_in_what_is_new(catalog, monkeypatch):
    orders, describe = seed(catalog), outputs._description
    copy = sql_asset("copy", "select amount from db.orders", retry_policy=dg.RetryPolicy(max_retries=1))
    run(copy)
    orders.append([order(3, 8)])

    def die(*_):
        monkeypatch.setattr(outputs, "_description", describe)
        orders.append([order(3, 16)])
        raise RuntimeError("The worker is gone.")

    monkeypatch.setattr(outputs, "_description", die)
    assert metadata_of(run(copy), "copy")["iceberg/added_rows"] == 2
    refreshed = run(copy, tags={"iceberg/full_refresh": "true"})
    assert metadata_of(refreshed, "copy")["iceberg/strategy"] == "full"
    assert metadata_of(run(copy), "copy")["iceberg/strategy"] == "unchanged"
    assert judged(catalog, "db.copy") == [1, 2, 4, 8, 16]


def test_rows_that_fail_an_audit_are_not_published_and_not_lost(catalog):
    orders, totals = seed(catalog), sql_asset("totals", TOTALS)

    @audit_check(asset=totals)
    def positive(rows):
        return min(rows.to_arrow()["total"].to_pylist()) > 0

    run(totals, positive)
    orders.append([order(3, -8)])
    with pytest.raises(AuditFailed):
        run(totals, positive)
    assert judged(catalog, "db.totals") == [("north", 5), ("south", 2)]
    orders.append([order(3, 16)])
    run(totals, positive)
    assert judged(catalog, "db.totals") == [("north", 13), ("south", 2)]


def test_a_branch_deployment_reads_its_branch_and_leaves_production_alone(catalog):
    orders = seed(catalog)
    orders.append([order(3, 8)], branch="pr")
    run(sql_asset("totals", "select max(amount) as draft from db.orders"), resources=resources("pr"))
    assert catalog.table("db.totals").scan(ref="pr").to_arrow().to_pylist() == [{"draft": 8}]
    assert set(orders._handle.load().metadata.refs) == {"main", "pr"}

    for _ in range(2):
        run(sql_asset("totals", TOTALS))
    assert judged(catalog, "db.totals") == [("north", 5), ("south", 2)]

    wider = sql_asset("totals", TOTALS.replace(" from", ", count(*) as n from"))
    careful = IcebergIOManager(catalog=IcebergCatalogResource(branch="next", protect_schema=True), namespace="db")
    with pytest.raises(UnsafeOperation, match="which main shares"):
        run(wider, resources={"io_manager": careful})
    assert judged(catalog, "db.totals") == [("north", 5), ("south", 2)]


def test_a_loader_may_give_all_keys_a_prefix(catalog):
    module = ModuleType("assets")
    module.orders, module.totals = dg.asset(name="orders")(lambda: [order(1, 1)]), sql_asset("totals", TOTALS)
    result = run(*dg.load_assets_from_modules([module], key_prefix="lake"))
    (source,) = metadata_of(result, "totals")["dagster/column_lineage"].deps_by_column["total"]
    assert (source.asset_key.to_user_string(), judged(catalog, "db.totals")) == ("lake/orders", [("north", 1)])


def test_a_write_mode_is_refused(catalog):
    seed(catalog)
    with pytest.raises(InvalidArgument, match="write_mode='append'"):
        run(sql_asset("totals", TOTALS, metadata={"write_mode": "append"}))
