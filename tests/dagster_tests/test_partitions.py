from datetime import UTC, date, datetime, timedelta

import dagster as dg
import pandas as pd
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, InvalidRows
from tests.dagster_tests.helpers import (
    QUIET,
    constant,
    ids,
    judged,
    key_range,
    metadata_of,
    resources,
    run,
    shared_instance,
)
from tests.support import pyiceberg_catalog, snapshots_of

NEW_YORK = "America/New_York"
DAYS = dg.DailyPartitionsDefinition("2013-03-01", end_date="2013-12-01", timezone=NEW_YORK)
BY_AT = {"partition_expr": "at"}


def utc(*parts):
    return datetime(*parts, tzinfo=UTC)


def hours(start, count):
    return [start + timedelta(hours=number) for number in range(count)]


def at(values, mark="old"):
    return pa.table({"at": values, "mark": [mark] * len(values)})


def seeded(catalog, data, partition_by=()):
    table = catalog.create_table("db.t", data.schema, partition_by)
    table.append(data)
    return table


@pytest.mark.parametrize(
    ("day", "start", "length"),
    [("2013-03-10", utc(2013, 3, 10, 5), 23), ("2013-11-03", utc(2013, 11, 3, 4), 25)],
)
def test_a_day_with_a_clock_change_replaces_only_its_own_hours(catalog, day, start, length):
    seeded(catalog, at(hours(start - timedelta(days=1), 72)), ["day(at)"])

    result = run(constant(at(hours(start, length), "new"), partitions_def=DAYS, metadata=BY_AT), partition_key=day)

    assert [mark for _, mark in judged(catalog, "db.t")].count("new") == length
    assert sorted(judged(catalog, "db.t", "at")) == hours(start - timedelta(days=1), 72)
    assert metadata_of(result, "t")["dagster/partition_row_count"] == length


HOURLY = dg.HourlyPartitionsDefinition("2013-11-02-00:00", end_date="2013-11-05-00:00", timezone=NEW_YORK)
WEEKLY = dg.WeeklyPartitionsDefinition("2013-03-03", end_date="2013-04-07", timezone="Asia/Tokyo")
MONTHLY = dg.MonthlyPartitionsDefinition("2013-01-01", end_date="2013-12-01")
SHIFTS = dg.TimeWindowPartitionsDefinition(
    "2013-03-01-00", "%Y-%m-%d-%H", "2013-03-05-00", timezone="Asia/Kolkata", cron_schedule="0 */8 * * *"
)
COMPACT = dg.DailyPartitionsDefinition("20130301", end_date="20130401", fmt="%Y%m%d")


@pytest.mark.parametrize(
    ("definition", "key", "inside", "outside", "term"),
    [
        (HOURLY, "2013-11-03-01:00-0500", [utc(2013, 11, 3, 6, 59)], [utc(2013, 11, 3, 5, 59)], "hour(at)"),
        (HOURLY, "2013-11-02-05:00", ["2013-11-02-05:00"], ["2013-11-02-06:00"], "at"),
        (DAYS, "2013-03-10", [datetime(2013, 3, 10, 23, 59)], [datetime(2013, 3, 11)], "day(at)"),
        (WEEKLY, "2013-03-10", [date(2013, 3, 10), date(2013, 3, 16)], [date(2013, 3, 9)], "day(at)"),
        (MONTHLY, "2013-02-01", [date(2013, 2, 1), date(2013, 2, 28)], [date(2013, 3, 1)], "month(at)"),
        (MONTHLY, "2013-02-01", ["2013-02-01", "2013-02-28"], ["2013-01-31", "2013-03-01"], "at"),
        (SHIFTS, "2013-03-02-08", [utc(2013, 3, 2, 2, 30)], [utc(2013, 3, 2, 10, 30)], "hour(at)"),
        (COMPACT, "20130310", [20130310], [20130311], "at"),
        (dg.StaticPartitionsDefinition(["7", "8"]), "7", [7], [8], "at"),
        (dg.StaticPartitionsDefinition(["O'Hare", "x"]), "O'Hare", ["O'Hare"], ["x"], "at"),
        (dg.DynamicPartitionsDefinition(name="sites"), "a' OR 'b", ["a' OR 'b"], ["a", "b"], "at"),
    ],
)
def test_a_run_replaces_and_reads_exactly_its_key(catalog, definition, key, inside, outside, term):
    shared_instance().add_dynamic_partitions("sites", [key])

    @dg.asset(partitions_def=definition, metadata=BY_AT)
    def below(t: pa.Table):
        return t

    run(constant(at(inside), partitions_def=definition, metadata=BY_AT), partition_key=key)
    catalog.load_table("db.t").append(at(outside))
    again = constant(at(inside, "new"), partitions_def=definition, metadata=BY_AT)
    run(again, below, partition_key=key)

    assert set(judged(catalog, "db.t")) == {(v, "new") for v in inside} | {(v, "old") for v in outside}
    assert len(judged(catalog, "db.t")) == len(inside + outside)
    assert judged(catalog, "db.below", "at") == inside
    assert catalog.load_table("db.t").partition_by == [term]


@pytest.mark.parametrize("mode", ["overwrite", "append"])
def test_rows_outside_the_partition_are_refused(catalog, mode):
    table = seeded(catalog, at([date(2013, 3, 9)]))
    data = at([date(2013, 3, 10), date(2013, 3, 11), None])

    with pytest.raises(InvalidRows, match=r"(?s)2 .*2013"):
        run(constant(data, partitions_def=DAYS, metadata=BY_AT | {"write_mode": mode}), partition_key="2013-03-10")

    assert len(snapshots_of(table)) == 1


def test_a_single_run_backfill_is_one_snapshot_that_replaces_the_range(catalog):
    table = seeded(catalog, at([date(2013, 3, day) for day in range(8, 13)]))
    data = at([date(2013, 3, 9), date(2013, 3, 11)], "new")
    backfilled = constant(data, partitions_def=DAYS, metadata=BY_AT, backfill_policy=dg.BackfillPolicy.single_run())

    result = run(backfilled, tags=key_range("2013-03-09", "2013-03-11"))

    assert sorted((d.day, m) for d, m in judged(catalog, "db.t")) == [(8, "old"), (9, "new"), (11, "new"), (12, "old")]
    assert [s.summary.get("orchestrate.partition") for s in snapshots_of(table)] == [None, "2013-03-09...2013-03-11"]
    assert len(result.asset_materializations_for_node("t")) == 3


def test_an_empty_frame_clears_its_day_even_before_there_is_a_table(catalog):
    @dg.asset(partitions_def=DAYS, metadata=BY_AT)
    def below(t: pd.DataFrame):
        return t

    empty = constant(pd.DataFrame(), partitions_def=DAYS, metadata=BY_AT)
    run(empty, below, partition_key="2013-03-10")
    assert catalog.list_tables() == []
    seeded(catalog, at([date(2013, 3, 9), date(2013, 3, 10)]))

    run(empty, partition_key="2013-03-10")

    assert judged(catalog, "db.t", "at") == [date(2013, 3, 9)]


def test_the_partitioning_of_a_table_from_pyiceberg_is_left_alone(catalog):
    from pyiceberg.transforms import DayTransform

    catalog.create_namespace("db")
    theirs = pyiceberg_catalog(catalog).create_table("db.t", at([date(2013, 3, 9)]).schema)
    theirs.update_spec().add_identity("mark").add_field("at", DayTransform(), "part_at").commit()
    theirs.append(at([date(2013, 3, 9), date(2013, 3, 10)]))

    for mode in ("error", "update"):
        metadata = BY_AT | {"partition_spec_update_mode": mode}
        run(constant(at([date(2013, 3, 10)], mode), partitions_def=DAYS, metadata=metadata), partition_key="2013-03-10")

    assert theirs.refresh().spec() == theirs.specs()[1] and len(theirs.specs()) == 2
    assert judged(catalog, "db.t", "mark") == ["old", "update"]


def test_two_dimensions_with_a_range_and_a_mapping(catalog):
    sites = dg.StaticPartitionsDefinition(["a", "b", "c"])
    grid = dg.MultiPartitionsDefinition({"site": sites, "day": DAYS})
    options = {"partitions_def": grid, "metadata": {"partition_expr": {"day": "at", "site": "mark"}}}
    days = [date(2013, 3, day) for day in (9, 10, 11)]
    seeded(catalog, pa.concat_tables(at(days, site) for site in "abc"))

    @dg.asset(partitions_def=sites, metadata={"partition_expr": "mark"})
    def by_site(t: pa.Table):
        return t

    run(constant(at(days[2:], "c"), **options), partition_key=dg.MultiPartitionKey({"day": "2013-03-11", "site": "c"}))
    run(constant(at(days[:1], "b"), **options), tags=key_range("2013-03-09|a", "2013-03-10|b"))
    run(constant(None, **options), by_site, selection=[by_site], partition_key="b")

    assert sorted(f"{d.day}{s}" for d, s in judged(catalog, "db.t")) == ["10c", "11a", "11b", "11c", "9b", "9c"]
    assert sorted(f"{d.day}{s}" for d, s in judged(catalog, "db.by_site")) == ["11b", "9b"]


def test_mapped_partitions_need_not_be_a_range(catalog):
    seeded(catalog, at([date(2013, 3, day) for day in range(8, 13)]))
    two_days = dg.SpecificPartitionsPartitionMapping(["2013-03-09", "2013-03-11"])

    @dg.asset(ins={"t": dg.AssetIn(partition_mapping=two_days)})
    def below(t: pa.Table):
        return t

    run(dg.AssetSpec("t", partitions_def=DAYS, metadata=BY_AT), below)

    assert set(judged(catalog, "db.below", "at")) == {date(2013, 3, 9), date(2013, 3, 11)}


def test_an_asset_can_depend_on_its_own_previous_partition(catalog):
    yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

    @dg.asset(partitions_def=DAYS, metadata=BY_AT, ins={"t": dg.AssetIn(partition_mapping=yesterday)})
    def t(context, t: pa.Table):
        return [{"at": context.partition_key, "count": 1 + sum(row["count"] for row in t.to_pylist())}]

    for day in ("2013-03-01", "2013-03-02", "2013-03-03"):
        run(t, partition_key=day)

    assert judged(catalog, "db.t", "count") == [1, 2, 3]


def test_an_op_of_a_partitioned_job_replaces_only_its_partition(catalog):
    seeded(catalog, at([date(2013, 3, 9), date(2013, 3, 10)]))

    @dg.op(out={"t": dg.Out(metadata=BY_AT)})
    def load():
        return at([date(2013, 3, 10)], "new")

    @dg.job(partitions_def=DAYS, resource_defs=resources())
    def job():
        load()

    job.execute_in_process(QUIET, partition_key="2013-03-10")

    assert judged(catalog, "db.t", "mark") == ["new", "old"]


def test_a_partitioned_asset_never_falls_back_to_the_whole_table(catalog):
    with pytest.raises(InvalidArgument, match="partition_expr"):
        run(constant(ids(1), partitions_def=DAYS), partition_key="2013-03-10")
    with pytest.raises(InvalidArgument, match="this run has no partition"):
        run(constant(ids(1), partitions_def=DAYS, metadata=BY_AT))
    with pytest.raises(InvalidArgument, match="Did you mean 'id'"):
        run(constant(ids(1), partitions_def=DAYS, metadata={"partition_expr": "idd"}), partition_key="2013-03-10")
    assert catalog.list_tables() == []
