"""Erasing from a table that Spark wrote with delete files. Spark then reads it, writes to it and expires it."""

import pytest

from iceberg_orchestrate.storage.locations import local_path
from tests.core.warehouse_search import holding
from tests.engines.spark.judging import MERGE_ON_READ, agreed, call, create_with_spark

EMAIL = "zoe@x.test"


@pytest.mark.parametrize(("version", "partition_by"), [(2, "bucket(1, id)"), (3, "email")])
def test_nothing_of_her_is_left_in_sparks_files(spark, lake, name, version, partition_by):
    settings = MERGE_ON_READ | {"write.summary.partition-limit": "10", "write.delete.granularity": "partition"}
    table = create_with_spark(spark, lake, name, "id bigint, email string", version, partition_by, **settings)
    values = f"(1, 'a'), (2, 'a'), (3, '{EMAIL}'), (4, '{EMAIL}')"
    spark.sql(f"INSERT INTO {name} SELECT /*+ COALESCE(1) */ * FROM VALUES {values}")
    spark.sql(f"INSERT INTO {name} SELECT /*+ COALESCE(1) */ * FROM VALUES (5, 'b'), (6, 'b')")
    spark.sql(f"DELETE FROM {name} WHERE id IN (2, 3, 5)")
    assert table.snapshot().count("total-delete-files") and holding(local_path(table.location), EMAIL)

    assert table.erase(f"email = '{EMAIL}'").complete

    assert holding(local_path(table.location), EMAIL) == []
    assert sorted(row["id"] for row in agreed(spark, table)) == [1, 6]
    spark.sql(f"UPDATE {name} SET id = 7 WHERE id = 1")
    call(spark, "expire_snapshots", table, "older_than => TIMESTAMP '2999-01-01 00:00:00'")
    assert sorted(row["id"] for row in agreed(spark, table)) == [6, 7]
