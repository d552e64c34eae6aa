"""A PySpark DataFrame as a step's output: Spark writes the files, and the Run makes it happen once."""

import dagster as dg
import pytest

from iceberg_orchestrate import ConfigurationError, InvalidRows, Run, SchemaMismatch
from iceberg_orchestrate.dagster import IcebergCatalogResource, IcebergIOManager
from iceberg_orchestrate.steps.slices import Keys
from tests.dagster_tests.helpers import run
from tests.engines.spark.judging import written_by_spark
from tests.steps import write
from tests.support import NOW, metadata_of, rows, unreferenced_files


def frame(spark, day, count, *more):
    return spark.range(count).selectExpr("id", f"{day} AS day", *more)


@pytest.mark.parametrize("format_version", [2, 3])
def test_spark_writes_the_files_once_under_our_run(spark, lake, name, format_version):
    def day(number, **options):
        slices = [(Keys("day", (number,)),)]
        return dict(table=name, slices=slices, format_version=format_version, **options)

    table = write(lake, day(1), frame(spark, 1, 3), run=Run("a", job="nightly")).table
    never_run = frame(spark, 1, 3).where("raise_error('a retry ran the job') IS NULL")
    assert write(lake, day(1), never_run, run=Run("a", job="nightly")).result.skipped
    assert table.snapshot().summary["orchestrate.job"] == "nightly"
    write(lake, day(2, evolve_schema=True), frame(spark, 2, 1, "'x' AS `a note`"), run=Run("b"))
    result = write(lake, day(1, mode="overwrite"), frame(spark, 1, 2), run=Run("c")).result
    assert (result.added_rows, result.deleted_rows) == (2, 3)

    table.expire_snapshots(NOW)
    spark.catalog.refreshTable(name)
    assert rows(spark.table(name).toArrow()) == rows(table) == [(0, 1, None), (0, 2, "x"), (1, 1, None)]
    assert list(metadata_of(table).refs) == ["main"]
    assert all(path.endswith(".crc") for path in unreferenced_files(table))
    assert written_by_spark(table)


def test_a_dagster_asset_that_dies_after_its_commit_is_written_once(spark, lake, name):
    @dg.asset(metadata={"table": name, "write_mode": "append"}, retry_policy=dg.RetryPolicy(max_retries=1))
    def numbers(context):
        yield dg.Output(frame(spark, context.retry_number, 2))
        if not context.retry_number:
            raise RuntimeError("died after the commit")

    resource = IcebergCatalogResource(name="lake", properties=dict(lake._backend.properties))
    result = run(numbers, resources={"io_manager": IcebergIOManager(catalog=resource)})
    table = lake.load_table(name)
    assert "STEP_RESTARTED" in [event.event_type_value for event in result.all_events]
    assert rows(spark.table(name).toArrow()) == [(0, 0), (1, 0)]
    assert written_by_spark(table) and table.snapshot().summary["orchestrate.run-id"] == result.run_id


def test_what_does_not_fit_is_refused_and_main_is_untouched(spark, lake, name, catalog):
    table = write(lake, {"table": name}, frame(spark, 1, 1)).table
    head = table.snapshot().id
    with pytest.raises(InvalidRows, match="2 row"):
        write(lake, {"table": name, "mode": "overwrite", "where": "id = 0"}, frame(spark, 1, 3))
    with pytest.raises(SchemaMismatch, match="'day' is int in the table and double"):
        write(lake, {"table": name}, frame(spark, "1.5D", 1))
    with pytest.raises(SchemaMismatch, match="evolve_schema"):
        write(lake, {"table": name}, frame(spark, 1, 1, "1 AS extra"))
    with pytest.raises(ConfigurationError, match="no catalog 'default'"):
        write(catalog, {"table": name}, frame(spark, 1, 1))
    assert (table.snapshot().id, list(metadata_of(table).refs)) == (head, ["main"])
