"""Assets that are declared in SQL. The slower checks are in tests/wide/sql_hosts/."""

from datetime import UTC, date, datetime

import dagster as dg
import pyarrow as pa
import pytest

from iceberg_orchestrate import ConfigurationError, InvalidArgument, InvalidRows
from iceberg_orchestrate.dagster import observable_tables, sql_asset, sql_assets
from tests.dagster_tests.helpers import judged, key_range, metadata_of, run, version_of

TOTALS = "select region, sum(amount)::bigint as total from db.orders group by region"
DAILY = "select day, sum(amount)::bigint as total from db.orders where {} group by day"


def order(day, amount, region="north", hour=12):
    return {
        "ts": datetime(2026, 3, day, hour, tzinfo=UTC),
        "day": date(2026, 3, day),
        "region": region,
        "amount": amount,
    }


def seed(catalog):
    rows = pa.Table.from_pylist([order(1, 1), order(1, 2, "south", hour=23), order(2, 4)])
    table = catalog.create_table("db.orders", rows.schema)
    table.append(rows)
    return table


def by_day(query, zone="UTC", **options):
    days = dg.DailyPartitionsDefinition("2026-03-01", end_date="2026-04-01", timezone=zone)
    return sql_asset("daily", query, partitions_def=days, metadata={"partition_expr": "day"}, **options)


def test_a_table_follows_its_query_and_says_how(catalog):
    orders, totals = seed(catalog), sql_asset("totals", TOTALS, metadata={"partition_by": ["region"]})
    first = run(totals)
    read = orders.append([order(3, 8)]).snapshot_id
    second, third = run(totals), run(totals)

    assert judged(catalog, "db.totals") == [("north", 13), ("south", 2)]
    shown = [metadata_of(result, "totals") for result in (first, second, third)]
    assert [each["iceberg/strategy"] for each in shown] == ["full", "incremental", "unchanged"]
    assert all(each["iceberg/reason"] for each in shown)
    assert shown[1]["iceberg/inputs"] == shown[2]["iceberg/inputs"] == {"db.orders": str(read)}
    assert version_of(first, "totals") != version_of(second, "totals") == version_of(third, "totals")
    assert shown[0]["dagster/column_lineage"].deps_by_column == {
        "region": [dg.TableColumnDep("orders", "region")],
        "total": [dg.TableColumnDep("orders", "amount")],
    }


@pytest.mark.parametrize(
    ("name", "options", "keys"),
    [
        ("t", {}, {"orders", "clicks"}),
        ("db.t", {}, {"db/orders", "raw/clicks"}),
        ("clicks", {}, {"orders", "raw/clicks"}),
        ("t", {"sources": {"RAW.clicks": dg.AssetSpec(["web", "hits"])}, "deps": ["x"]}, {"orders", "web/hits", "x"}),
    ],
)
def test_dependencies_come_from_the_query(name, options, keys):
    asset = sql_asset(name, "with c as (from raw.clicks) select * from db.orders join c using (id);", **options)
    assert {key.to_user_string() for key in asset.dependency_keys} == keys


def test_a_source_under_another_key_is_not_silently_unwired(catalog):
    orders = dg.asset(key=["bronze", "orders"], group_name="bronze")(lambda: [order(1, 1)])
    with pytest.raises(ConfigurationError, match=r"sources=\{'db.orders': \['bronze', 'orders'\]\}"):
        run(orders, sql_asset("totals", TOTALS), selection=["totals"])
    run(orders, sql_asset("totals", TOTALS, group_name="bronze"))  # within a group, Dagster finds a key by its name
    assert judged(catalog, "db.totals") == [("north", 1)]


@pytest.mark.parametrize("declare", [observable_tables, lambda spec: spec])
@pytest.mark.parametrize(("name", "query"), [("db.totals", TOTALS), ("totals", TOTALS.replace("orders", "ORDERS"))])
def test_nor_is_a_table_that_others_write(catalog, declare, name, query):
    seed(catalog)
    orders = declare(dg.AssetSpec("orders", group_name="outside"))
    with pytest.raises(ConfigurationError, match=r"stands for.*sources=\{'db.orders': \['orders'\]\}"):
        run(orders, totals := sql_asset(name, query), selection=[totals])
    run(orders, totals := sql_asset(name, query, sources={"db.orders": orders}), selection=[totals])
    assert judged(catalog, "db.totals") == [("north", 5), ("south", 2)]


def test_a_backfill_gives_each_partition_its_own_window_and_keeps_the_others(catalog):
    orders = seed(catalog)
    query = "select $start_date as day, count(*) as n from db.orders where ts >= $start and ts < $end having n > 0"
    daily = by_day(query, "Europe/Berlin")
    run(daily, tags=key_range("2026-03-01", "2026-03-03"))
    assert judged(catalog, "db.daily") == [(date(2026, 3, 1), 1), (date(2026, 3, 2), 2)]
    orders.delete("amount < 4")
    run(daily, partition_key="2026-03-01")
    assert judged(catalog, "db.daily") == [(date(2026, 3, 2), 2)]


@pytest.mark.parametrize(
    ("query", "zone", "key"),
    [
        (
            "select date_trunc('month', day)::date as day, count(*) as n from db.orders "
            "where ts >= $start and ts < $end group by 1",
            "UTC",
            "2026-03-01",
        ),
        (DAILY.format("ts >= $start and ts < $end"), "Europe/Berlin", "2026-03-01"),  # its last hour is cut off
        (DAILY.format("day >= $start and day < $end"), "America/New_York", "2026-03-02"),  # it would be empty
    ],
)
def test_a_partition_that_would_come_out_short_is_refused(catalog, query, zone, key):
    seed(catalog)
    with pytest.raises(InvalidRows, match="would lack some of its rows"):
        run(by_day(query, zone), partition_key=key)
    assert catalog.list_tables() == ["db.orders"]


def test_a_folder_is_wired_by_its_queries_and_a_cycle_is_refused(catalog, tmp_path):
    seed(catalog)
    (folder := tmp_path / "mart").mkdir()
    (folder / "totals.sql").write_text(f"{TOTALS};\n-- by region\n")
    (folder / "best.sql").write_text("select region from MART.Totals where total > $least")
    run(*sql_assets(folder, per_table={"mart.best": {"parameters": {"least": 2}}}))
    assert judged(catalog, "mart.best") == ["north"]

    (folder / "totals.sql").write_text("from mart.best")
    with pytest.raises(ConfigurationError, match=r"cycle: mart\.\w+ reads mart\.\w+ reads mart"):
        sql_assets(folder)


@pytest.mark.parametrize(
    ("query", "options", "words"),
    [
        ("delete from db.orders", {}, "read-only"),
        ("from db.orders where region = '{{ region }}'", {}, "not filled in"),
        (TOTALS, {"sources": {"db.order": "x"}}, "db.orders"),
        (TOTALS, {"partitions_def": dg.StaticPartitionsDefinition(["a"])}, "by time"),
        (TOTALS, {"partitions_def": dg.DailyPartitionsDefinition("2026-03-01"), "on": "region"}, "no effect"),
    ],
)
def test_mistakes_show_when_the_definitions_load(query, options, words):
    with pytest.raises(InvalidArgument, match=words):
        sql_asset("t", query, **options)
