"""Tables in a Hive metastore. Spark, with Java's own Hive catalog, reads the rows back."""

import contextlib
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from hive_metastore.ttypes import LockComponent, LockLevel, LockRequest, LockState, LockType, UnlockRequest
from pyiceberg.catalog.hive import _HiveClient

from iceberg_orchestrate import Run, load_catalog
from iceberg_orchestrate.steps.doctor import examine
from tests.core.test_statistics import check_that_statistics_last
from tests.support import process_context, snapshots_of
from tests.wide.jobs import SCHEMA, as_values, data, run_main_jobs

WRITERS, APPENDS = 6, 4


def test_the_main_jobs(lake, spark):
    run_main_jobs(
        lake,
        "db.jobs",
        lambda name: spark(f"SELECT * FROM {name}"),
        lambda name, values: spark(f"INSERT INTO {name} VALUES {as_values(values)}"),
    )


def test_statistics_outlive_maintenance(lake):
    check_that_statistics_last(lake)


def append_and_retry(settings, writer):
    table = load_catalog("lake", **settings).load_table("db.busy")
    for number in range(APPENDS):
        row, run = data((writer, number, "ours")), Run(f"{writer}-{number}")
        assert not table.append(row, run=run).skipped
        assert table.append(row, run=run).skipped


def test_six_writers_lose_and_double_nothing(settings, lake, spark):
    table = lake.create_table("db.busy", SCHEMA)
    with ProcessPoolExecutor(WRITERS, process_context()) as pool:
        list(pool.map(append_and_retry, [settings] * WRITERS, range(WRITERS)))
    expected = [(writer, number) for writer in range(WRITERS) for number in range(APPENDS)]
    assert sorted(spark("SELECT id, day FROM db.busy")) == expected
    assert len(snapshots_of(table)) == len(expected)


@contextlib.contextmanager
def locked(settings, name):
    part = LockComponent(type=LockType.EXCLUSIVE, level=LockLevel.TABLE, dbname="db", tablename=name)
    with _HiveClient(settings["uri"]) as client:
        lock = client.lock(LockRequest(component=[part], user="another", hostname="localhost"))
        assert lock.state == LockState.ACQUIRED
        try:
            yield
        finally:
            client.unlock(UnlockRequest(lockid=lock.lockid))


def test_a_write_waits_for_the_lock_of_another_client(settings, lake, spark):
    table = lake.create_table("db.locked", SCHEMA)
    with ThreadPoolExecutor() as pool, locked(settings, "locked"):
        write = pool.submit(table.append, data((1, 1, "a")))
        time.sleep(25)  # longer than PyIceberg waits by default
        assert not write.done(), write.exception()
    assert write.result().added_rows == 1
    spark("INSERT INTO db.locked VALUES (2, 1, 'b')")  # so we have left no lock behind
    assert sorted(spark("SELECT id FROM db.locked")) == [(1,), (2,)]


def test_the_doctor_misses_only_commits_to_two_tables(lake):
    lacking = [verdict for verdict in examine(lake, None) if verdict.outcome != "ok"]
    assert [(verdict.check, verdict.outcome) for verdict in lacking] == [("two tables", "limited")], lacking
