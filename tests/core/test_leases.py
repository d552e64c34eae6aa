"""A lease follows its target, and ends with it."""

import pyarrow as pa
import pytest

from iceberg_orchestrate.steps.publishing import publish_once
from tests.support import NOW, pyiceberg_catalog, rows

SCHEMA = pa.schema([("n", pa.int64())])


@pytest.fixture
def source(catalog):
    catalog.create_table("db.old", SCHEMA)
    table = catalog.create_table("db.source", SCHEMA)
    table.append([{"n": 1}])
    return table


def copy(catalog, source, into="db.old", branch="main"):
    if batch := source.consumer("c", into=into, target_branch=branch).poll():
        catalog.table(into).append(batch, consumed=batch, branch=branch)


def leases(source):
    return sorted(lag.lease.removeprefix("orchestrate-lease/c/") for lag in source.health().consumers)


@pytest.mark.parametrize("by", ["us", "pyiceberg"])
def test_a_rename_keeps_what_is_unread_and_then_lets_it_go(catalog, source, by):
    copy(catalog, source)
    (catalog if by == "us" else pyiceberg_catalog(catalog)).rename_table("db.old", "db.new")
    assert leases(source) == ["db.new" if by == "us" else "db.old"]
    for n in (2, 3):
        source.append([{"n": n}])
    source.expire_snapshots(NOW)
    copy(catalog, source, "db.new")
    assert (leases(source), source.expire_snapshots(NOW).after.snapshots) == (["db.new"], 1)
    assert rows(catalog.table("db.new")) == [1, 2, 3]


def test_a_second_target_does_not_take_the_firsts_lease(catalog, source):
    catalog.create_table("db.second", SCHEMA)
    for name in ("db.old", "db.second"):
        copy(catalog, source, name)
    source.consumer("c", into="db.second").release()
    copy(catalog, source, "db.second")
    assert leases(source) == ["db.old", "db.second"]


def test_a_drop_ends_the_leases_of_that_branch_or_table_alone(catalog, source):
    catalog.create_table("db.second", SCHEMA)
    for into, branch in [("db.old", "x"), ("db.old", "y"), ("db.old", "main"), ("db.second", "main")]:
        copy(catalog, source, into, branch)
    catalog.table("db.old").drop_branch("x")
    assert leases(source) == ["db.old", "db.old/y", "db.second"]
    catalog.drop_table("db.old")
    assert leases(source) == ["db.second"]


def test_a_branch_that_another_engine_dropped_loses_its_lease_once_main_has_passed_it(catalog, source):
    copy(catalog, source, branch="x")
    pyiceberg_catalog(catalog).load_table("db.old").manage_snapshots().remove_branch("x").commit()
    source.append([{"n": 2}])
    for _ in range(2):
        copy(catalog, source)
    assert leases(source) == ["db.old"]


def test_a_consumer_that_stages_each_run_keeps_one_lease(catalog, source):
    for n in (2, 3, 4):
        copy(catalog, source, branch=f"run-{n}")
        publish_once([(catalog.table("db.old"), None)], f"run-{n}", "main", True)
        for _ in range(2):
            source.append([{"n": n}])
        assert (leases(source), source.expire_snapshots(NOW).after.snapshots) == (["db.old"], 3)
    assert rows(catalog.table("db.old")) == [1, 2, 2, 3, 3]
