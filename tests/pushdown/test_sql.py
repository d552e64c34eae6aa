"""catalog.sql."""

import math
import os
import pickle
import subprocess
import sys
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    InvalidArgument,
    MissingExtra,
    MissingFile,
    NoSuchTable,
    SchemaMismatch,
    UnknownColumn,
    UnsupportedFeature,
)
from iceberg_orchestrate.scan.rows import NoRows
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.sql.running import run_query
from iceberg_orchestrate.sql.statement import parse_query
from iceberg_orchestrate.storage.locations import local_path
from tests.support import rows

MARCH = [date(2026, 3, day) for day in (1, 2, 2)]


def filled(catalog, name, data, **options):
    table = catalog.create_table(name, pa.table(data).schema, **options)
    table.append(data)
    return table


@pytest.fixture
def orders(catalog):
    return filled(catalog, "shop.orders", {"id": [1, 2, 3], "day": MARCH, "amount": [10, 20, 30]}, partition_by=["day"])


def test_a_result_is_pinned_and_can_be_read_again_and_written(catalog, orders):
    given = {"day": MARCH[1], "ids": [1, 2, 3], "unused": 1}
    text = "select id + 10 id, day, amount from shop.orders where day = $Day and id in $ids; -- the end"
    result, expected = catalog.sql(text, given), [(12, MARCH[1], 20), (13, MARCH[1], 30)]
    given["ids"].clear()
    assert orders.append(result).added_rows == 2
    orders.delete("id = 2")
    for form in (result, result.to_batches().read_all(), result.to_polars(), pickle.loads(pickle.dumps(result))):
        assert rows(form) == expected
    assert result.to_duckdb().filter("id = 13").fetchall() == expected[1:]
    assert (result.count(), len(result.to_pandas())) == (2, 2)
    orders.merge(catalog.sql("select id, day, 0 amount from shop.orders where id > 10"), on=["id"])
    assert rows(orders, "id", "amount") == [(1, 10), (3, 30), (12, 0), (13, 0)]
    assert catalog.sql("from shop.orders where false").to_arrow().schema == orders.schema


def test_all_spellings_of_a_table_read_one_snapshot(catalog, orders, monkeypatch):
    load = catalog._backend.load_table
    other = pickle.loads(pickle.dumps(orders))

    def load_and_write(name):
        state = load(name)
        other.append([{"id": 9}])
        return state

    monkeypatch.setattr(catalog._backend, "load_table", load_and_write)
    assert rows(catalog.sql('select id from shop.orders union all select id from "SHOP".Orders')) == [1, 1, 2, 2, 3, 3]


def test_names(catalog):
    names = ["a.t", "a.b.t", "a.b.c.t", "b.t", "temp.u", "main.v", "memory.w", ("my db", 'x."y'), "Mixed.T", "Mixed.t"]
    for number, name in enumerate(names):
        filled(catalog, name, {"n": [number]})
    spelt = ["a.t", "A.b.t", '"a.b.c".t', "b.t", "temp.u", "main.v", "memory.w", '"my db"."x.""y"', "Mixed.T"]
    text = "select " + ", ".join(f"(from {name})" for name in spelt)
    assert rows(catalog.sql(f"with t as (select -1), u as (select -1) {text}")) == [tuple(range(9))]
    assert rows(catalog.sql("select a.t.n, b.t.n from a.t, b.t")) == [(0, 3)]
    assert rows(catalog.sql("with t as (select n + 1 n from b.t) select t.n from t, unnest([1]), range(1)")) == [4]
    assert rows(catalog.sql("from Mixed.t")) == [9]
    for text, cause in {"from Mixed.t, Mixed.T x": "cannot tell", "from mixed.t": "could be"}.items():
        with pytest.raises(InvalidArgument, match=cause):
            catalog.sql(text)


def test_what_cannot_run_is_refused_with_its_type(catalog, orders, tmp_path):
    local = pa.table({"id": [1]})  # noqa: F841
    (tmp_path / "x.csv").write_text("id\n1\n")
    for text, error, cause in [
        ("from shop.nope", NoSuchTable, "shop.nope"),
        ("from nope.orders", NoSuchTable, "nope.orders"),
        ("from local", NoSuchTable, "namespace.table"),
        ("from shop.orders, orders o", NoSuchTable, "namespace.table"),
        ("select amont from shop.orders", UnknownColumn, "amount"),
        ("select o.nope from shop.orders o", UnknownColumn, "nope"),
        ("select $day", InvalidArgument, r"\$day"),
        ("select ?", InvalidArgument, "by name"),
        ("selec 1", InvalidArgument, "cannot be read"),
        (f"from read_csv('{tmp_path}/x.csv')", InvalidArgument, "disabled"),
        ("select '1'::bit", SchemaMismatch, "Cast it"),
        *(
            (text, InvalidArgument, "one read-only query")
            for text in ("", "select 1; select 2", "delete from shop.orders", "pragma version", "set threads = 1")
        ),
    ]:
        with pytest.raises(error, match=cause):
            catalog.sql(text)


def test_a_failure_while_reading_keeps_its_type_and_writes_nothing(catalog, orders):
    late = "select if(n < 900_000, n, error('too far')) id from range(1_000_000) t(n)"
    with pytest.raises(InvalidArgument, match="too far"):
        orders.append(catalog.sql(late))
    assert orders.scan().count() == 3
    os.remove(local_path(orders.scan("id = 1").plan_files()[0].path))
    assert rows(catalog.sql("select id from shop.orders where day > $day", {"day": "2026-03-01"})) == [2, 3]
    with pytest.raises(MissingFile):
        catalog.sql("from shop.orders").to_arrow()


def test_filters_that_duckdb_cannot_hand_over(catalog):
    filled(catalog, "db.t", {"id": [1, 2, 3], "x": [math.nan, None, 1.0], "y": [None, 1.0, 1.0]})
    assert rows(catalog.sql("select id, y from db.t where x <= 'nan'")) == [(1, None), (3, 1.0)]
    assert rows(catalog.sql("select id from db.t where id is distinct from 3 or id < 0")) == [1, 2]
    assert rows(catalog.sql("select id from db.t where x = $x", {"x": math.nan})) == [1]


def test_values_come_back_as_they_were(catalog):
    data = {
        "u": pa.array([uuid.UUID(int=2**127).bytes, None], UUID),
        "m": [Decimal("1.50"), None],
        "n": pa.array([1, None], pa.timestamp("ns")),
        "z": pa.array([1000, None], pa.timestamp("ns", "UTC")),
        "l": [[{"k": 1}], None],
    }
    table = filled(catalog, "db.t", data, format_version=3)
    before = table.scan().to_arrow()
    table.overwrite(catalog.sql("from db.t"))
    assert table.scan().to_arrow() == before
    assert catalog.sql("from db.t join db.t other using (u)").count() == 1
    table.append({"z": pa.array([1001], pa.timestamp("ns", "UTC"))})
    with pytest.raises(UnsupportedFeature, match="nanoseconds"):
        catalog.sql("select z from db.t").to_arrow()
    cases = NoRows(pa.schema({"a": pa.int64(), "A": pa.int64()}))  # as other engines can make them
    with pytest.raises(UnsupportedFeature, match="only by case"):
        run_query(parse_query("select A from db.cases"), {("db", "cases"): cases})


def test_the_zone_is_utc_and_a_half_read_result_lets_the_process_end(catalog):
    filled(catalog, "db.t", {"seen": pa.repeat(datetime(2026, 3, 1, 23, tzinfo=UTC), 2_000_000)})
    program = """
from iceberg_orchestrate import load_catalog
batches = load_catalog().sql("select seen::date from db.t").to_batches()
print(batches.read_next_batch()[0][0])
"""
    settings = os.environ | {"TZ": "Asia/Tokyo", "LC_ALL": "th_TH.UTF-8"}
    done = subprocess.run([sys.executable, "-c", program], env=settings, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "2026-03-01\n", "")


def test_a_query_runs_over_any_rows_given_for_its_tables(orders):
    statement = parse_query("with o as (from shop.orders) select sum(amount) from o where id > $id")
    assert (statement.tables, statement.parameters) == ((("shop", "orders"),), {"id"})
    assert rows(run_query(statement, {("shop", "orders"): orders.scan("id < 3")}, {"id": 1})) == [20]
    with pytest.raises(NoSuchTable):
        run_query(statement, {}, {"id": 1})


def test_without_the_extra(catalog, monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlglot", None)
    with pytest.raises(MissingExtra, match=r"\[sql\]"):
        catalog.sql("select 1")
