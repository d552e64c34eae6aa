"""Narrowed scans, and what a LazyFrame or a DuckDB relation reads."""

import math
import os
import pickle
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from iceberg_orchestrate import UnknownColumn, col, load_catalog
from iceberg_orchestrate.engines.forms import converter
from iceberg_orchestrate.storage.locations import local_path
from tests.pushdown.reads import with_bytes_read
from tests.support import pyiceberg_catalog, rows

START = datetime(2026, 3, 1, tzinfo=UTC)
COUNT = 48_000


@pytest.fixture
def small(catalog):
    data = [{"id": n, "region": "ab"[n // 3], "home": {"city": f"c{n}", "zip": n}} for n in range(6)]
    table = catalog.create_table("db.small", pa.Table.from_pylist(data).schema, ["region"])
    table.append(data[:3])
    table.append(data[3:])
    return table


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Four files of four row groups, with deletion vectors, and a column that is most of the bytes."""
    folder, ids = tmp_path_factory.mktemp("wide"), np.arange(COUNT)
    catalog = load_catalog("wide", uri=f"sqlite:///{folder}/catalog.db", warehouse=str(folder))
    data = pa.table(
        {
            "id": ids,
            "day": pa.array((ids // 12_000 + 20_513).astype(np.int32), pa.date32()),
            "seen": pa.array(ids * 10**6 + int(START.timestamp()) * 10**6, pa.timestamp("us", "UTC")),
            "x": ids / 4,
            "price": pa.array(ids).cast(pa.decimal128(22, 2)),
            "name": [f"n{n:05}" for n in ids],
            "home": pa.StructArray.from_arrays([ids], ["zip"]),
            "amount": np.random.default_rng(0).integers(10**12, size=COUNT),
            "noise": [os.urandom(64) for _ in ids],
        }
    )
    settings = {"write.parquet.row-group-limit": 3000, "write.delete.mode": "merge-on-read"}
    table = catalog.create_table("db.wide", data.schema, ["day"], properties=settings, format_version=3)
    table.append(data)
    table.delete("id in (5, 12001, 47999)")
    return catalog, table


def test_filter_and_select_stay_on_the_snapshot_and_under_its_schema(small):
    scan, past = small.scan("id > 0"), small.scan(snapshot_id=small.snapshot().id)
    small.delete("id = 4")
    small.rename_column("region", "area")
    narrow = scan.select(["home.zip", "id"]).filter("region = 'b'").filter(col("home.city") != "c3")
    assert narrow.to_arrow().to_pylist() == [{"home": {"zip": n}, "id": n} for n in (4, 5)]
    assert (narrow.count(), len(narrow.plan_files()), narrow.snapshot_id) == (2, 1, scan.snapshot_id)
    assert (scan.count(), past.filter("region = 'b'").count()) == (5, 3)
    assert rows(pickle.loads(pickle.dumps(narrow)), "id") == [4, 5]


def test_select_cannot_widen(small):
    scan = small.scan(columns=["home.zip", "_pos"])
    assert scan.select(["home"]).schema == scan.select(["*"]).select(["home.zip"]).schema
    for name in ("id", "home.city", "_file"):
        with pytest.raises(UnknownColumn, match="left out"):
            scan.select([name])
    with pytest.raises(UnknownColumn, match="no column"):
        scan.filter("nope = 1")


def test_a_filter_chooses_among_the_rows_that_a_limit_took(small):
    scan = small.scan(columns=["id", "home.zip"], limit=4)
    narrow = scan.filter("region = 'b'").filter("home.city != 'c0'").select(["home"])
    assert (narrow.to_arrow().to_pylist(), narrow.count()) == ([{"home": {"zip": 3}}], 1)
    assert scan.to_duckdb().filter("id > 2").select("id").fetchall() == [(3,)]
    assert scan.to_lazy_polars().filter(pl.col("id") > 2).collect()["id"].to_list() == [3]
    assert small.scan().to_lazy_polars().head(4).filter(pl.col("id") > 2).collect()["id"].to_list() == [3]
    assert small.scan().to_lazy_polars().filter(pl.col("id") > 2).head(2).collect()["id"].to_list() == [3, 4]


def test_files_planned_for_a_wider_filter_are_filtered(small):
    scan = small.scan()
    assert rows(scan.of_files(scan.plan_files()).filter("id = 4"), "id") == [4]
    assert scan.filter("id = 4").of_files(scan.plan_files()).count() == 1
    assert rows(small.changes().appended().filter("id < 2"), "id") == [0, 1]


@pytest.mark.parametrize(
    ("text", "expression"),
    [
        ("day = '2026-03-02'", pl.col("day") == date(2026, 3, 2)),
        ("id between 4 and 9", pl.col("id").is_between(4, 9)),
        ("id in (3, 12001, 30000)", pl.col("id").is_in([3, 12001, 30000])),
        ("id < 7 or id > 47990", (pl.col("id") < 7) | (pl.col("id") > 47990)),
        ("seen < '2026-03-01 00:10:00+00:00'", pl.col("seen") < START + timedelta(minutes=10)),
        ("x < 100.5", pl.col("x") < 100.5),
        ("price <= 20.50", pl.col("price") <= Decimal("20.50")),
        ("name like 'n001%'", pl.col("name").str.starts_with("n001")),
        ("home.zip = 13000", pl.col("home").struct.field("zip") == 13000),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_a_lazy_input_reads_little_more_than_a_scan(wide, text, expression):
    catalog, table = wide
    expected, needed = with_bytes_read(lambda: rows(table.scan(text, ["amount"])))
    assert expected and 0 < needed < sum(file.size_bytes for file in table.scan().plan_files()) / 10
    frame, relation = (converter(form)(table.scan()) for form in (pl.LazyFrame, duckdb.DuckDBPyRelation))
    for read in (
        lambda: frame.filter(expression).select("amount").collect().to_arrow(),
        lambda: pa.table(relation.filter(text).select("amount")),
        lambda: catalog.sql(f"select amount from db.wide where {text}").to_arrow(),
    ):
        found, size = with_bytes_read(read)
        assert rows(found) == expected and size <= 1.2 * needed


def test_a_join_and_a_parameter_skip_files_too(wide):
    catalog, _ = wide
    sizes = [
        with_bytes_read(catalog.sql(f"select amount from db.wide {rest}", {"id": 30_000}).to_arrow)[1]
        for rest in ("where id = 30000", "where id = $id", "join (select 30000 + range id from range(1)) using (id)")
    ]
    assert len(set(sizes)) == 1


def test_a_limit_stops_the_reading(catalog):
    table = catalog.create_table("db.t", pa.schema({"part": pa.int64(), "id": pa.int64()}), ["part"])
    table.append({"part": np.arange(40).repeat(5000), "id": np.arange(200_000)})
    os.remove(local_path(table.scan().plan_files()[-1].path))
    threads = pa.cpu_count()
    pa.set_cpu_count(2)  # each thread reads one file ahead
    try:
        with duckdb.connect(config={"threads": 2}) as connection:
            assert len(table.scan().to_duckdb(connection).limit(3).fetchall()) == 3
        assert len(table.scan().to_lazy_polars().head(3).collect()) == 3
    finally:
        pa.set_cpu_count(threads)


def test_new_rows_and_changelogs_are_filtered(catalog, small):
    target = catalog.create_table("db.target", small.schema)
    for reads in ("changelog", "rows"):
        batch = small.consumer(reads, target, reads=reads).poll()
        if reads == "rows":
            os.remove(local_path(small.scan("region = 'a'").plan_files()[0].path))
        assert batch.to_duckdb().filter("id > 3").select("id").fetchall() == [(4,), (5,)]
        assert batch.to_lazy_polars().filter(pl.col("id") > 3).collect()["id"].to_list() == [4, 5]


def test_duckdb_orders_nan_and_zeros_as_in_its_own_tables(catalog):
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "x": pa.float64()}))
    for number, value in enumerate([math.nan, -0.0, 2.0, None]):
        table.append(pa.table({"id": [number], "x": [value]}, table.schema))
    relation = table.scan().to_duckdb()
    cases = {
        "x > 1": [0, 2],
        "x in (0, 7, 9)": [1],
        "x in (2, 'nan')": [0, 2],
        "x <= 'nan'": [0, 1, 2],
        "x < 3": [1, 2],
    }
    assert {text: rows(pa.table(relation.filter(text)), "id") for text in cases} == cases
    assert rows(pa.table(relation.query("t", "select id from t join t other using (x, id)"))) == [0, 1, 2]


def test_names_with_dots_or_that_differ_by_case(catalog):
    data = pa.table({"a": [1, 2], "A": [2, 1], "s.k": [1, 2], "é\nx": [2, 1]})
    allowed = data.rename_columns(["a", "b", "s.k", "é\nx"])
    table = catalog.create_table("db.t", allowed.schema)
    table.append(allowed)
    with pyiceberg_catalog(catalog).load_table("db.t").update_schema() as change:
        change.rename_column("b", "A")
    relation, frame = table.scan().to_duckdb(), table.scan().to_lazy_polars()
    assert relation.columns == ["a", "A_1", "s.k", "é\nx"]
    for name, theirs in zip(data.column_names, relation.columns, strict=True):
        expected = [data[name][0].as_py()]  # where it is 1, `a` has its first value
        assert rows(pa.table(relation.filter(f'"{theirs}" = 1')), "a") == expected
        assert frame.filter(pl.col(name) == 1).collect()["a"].to_list() == expected


def test_versions_with_faulty_filters_apply_them_themselves(small, monkeypatch):
    monkeypatch.setattr(duckdb, "__version__", "1.5.1")
    monkeypatch.setattr(pl, "__version__", "1.20.0")
    scan = small.scan()
    for read in (
        lambda: pa.table(scan.to_duckdb().filter("id = 4")),
        lambda: scan.to_lazy_polars().filter(pl.col("id") == 4).collect().to_arrow(),
    ):
        found, size = with_bytes_read(read)
        assert (rows(found, "id"), size) == ([4], with_bytes_read(scan.to_arrow)[1])


def test_long_chains_of_alternatives(small):
    where = " or ".join(f"id = {n}" for n in range(4, 1200, 2))
    assert small.scan().to_duckdb().filter(where).select("id").fetchall() == [(4,)]
    expression = pl.any_horizontal(pl.col("id") == n for n in range(4, 200, 2))
    assert small.scan().to_lazy_polars().filter(expression).collect()["id"].to_list() == [4]
