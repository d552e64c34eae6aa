"""Each value is converted by its meaning, at every depth, or refused with its column's name."""

import enum
import math
import re
import uuid
from collections import namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from types import MappingProxyType

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidFilter, SchemaMismatch, col, parse_filter
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.write import objects
from tests.steps import write
from tests.support import duckdb_query, needs_arrow, pyiceberg_rows, rows

KEY = uuid.UUID(int=9)
NOON = datetime(2026, 5, 1, 12)
STAMP, INSTANT = pa.timestamp("us"), pa.timestamp("us", "UTC")
Point = namedtuple("Point", ["y", "x"])
Level = enum.Enum("Level", {"LOW": "low"})


def table_with(catalog, kind, **options):
    return catalog.create_table("db.t", pa.schema([("c", kind)]), **options)


def stored(table):
    return pyiceberg_rows(table)["c"].to_pylist()


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (pa.decimal128(38, 4), [Decimal("0.5"), 10**30, 0.25], [Decimal("0.5"), 10**30, Decimal("0.25")]),
        (pa.decimal128(2, 2), [Decimal("0.25"), Decimal("0E+9")], [Decimal("0.25"), 0]),
        (pa.list_(pa.decimal128(30, 1)), [[Decimal("1.5"), 2**70]], [[Decimal("1.5"), 2**70]]),
        (pa.int64(), [1.0, 2**60 + 1, math.nan, pd.NA], [1, 2**60 + 1, None, None]),
        (pa.int64(), [np.int8(-1), np.uint64(2**62), Decimal(3)], [-1, 2**62, 3]),
        (pa.float64(), [np.float32(0.5), 0.1, 2**80], [0.5, 0.1, 2.0**80]),
        (pa.string(), [math.nan, "a", Level.LOW, pd.NA], [None, "a", "low", None]),
        (pa.string(), np.array(["a\0b"]), ["a\0b"]),
        (STAMP, np.array([3], "M8[10s]"), [datetime(1970, 1, 1, 0, 0, 30)]),
        pytest.param(
            pa.decimal128(9, 3),
            lambda: pa.array([Decimal("1.5")], pa.decimal32(5, 2)),
            [Decimal("1.5")],
            marks=needs_arrow(19, "decimal32"),
        ),
        (pa.list_(pa.int64()), [pd.Series([1, 2])], [[1, 2]]),
        (UUID, [KEY, str(KEY), KEY.bytes], [KEY] * 3),
        (pa.list_(UUID), [[KEY, str(KEY)]], [[KEY, KEY]]),
        (STAMP, [date(2026, 5, 1), NOON, np.datetime64("2026-05-01T12")], [datetime(2026, 5, 1), NOON, NOON]),
        (pa.list_(STAMP), [[NOON.date(), NOON, pd.NaT]], [[datetime(2026, 5, 1), NOON, None]]),
        (pa.list_(pa.int64()), [{30, 2, 100}, (1,), range(2), np.array([7])], [[2, 30, 100], [1], [0, 1], [7]]),
        (
            pa.struct({"x": pa.int64(), "y": pa.int64()}),
            [Point(1, 2), MappingProxyType({"y": 3})],
            [{"x": 2, "y": 1}, {"x": None, "y": 3}],
        ),
        (pa.map_(pa.string(), pa.string()), [[{"value": "v", "key": "k"}]], [[("k", "v")]]),
        (pa.map_(pa.int64(), pa.decimal128(9, 1)), [{1: Decimal("0.5"), 2: 1000}], [[(1, Decimal("0.5")), (2, 1000)]]),
        pytest.param(
            pa.bool_(),
            lambda: pa.ExtensionArray.from_storage(pa.bool8(), pa.array([2, 0], pa.int8())),
            [True, False],
            marks=needs_arrow(18, "bool8"),
        ),
        (pa.decimal128(38, 0), pl.Series([10**37], dtype=pl.Int128), [10**37]),
        (pa.list_(pa.int64()), pl.Series([[5]], dtype=pl.List(pl.Int128)), [[5]]),
        (UUID, pl.Series([KEY], dtype=pl.Object), [KEY]),
        (STAMP, pd.Series([NOON.date(), NOON], dtype="category"), [datetime(2026, 5, 1), NOON]),
    ],
)
def test_each_value_is_converted_to_the_columns_type(catalog, kind, values, expected):
    table = table_with(catalog, kind)
    table.append({"c": values() if callable(values) else values})
    assert stored(table) == expected


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (pa.binary(), [b"a", "b"], "binary and string are mixed"),
        (pa.list_(pa.float64()), [[0.5, True]], "'c.element'"),
        (pa.list_(pa.date32()), [[NOON.date(), NOON]], "time of day"),
        (pa.date32(), [NOON.date(), 20_000], "date32.* and int64 are mixed"),
        (pa.struct({"t": pa.time64("us")}), [{"t": time(1)}, {"t": 5}], "'c.t'"),
        (pa.list_(pa.time64("us")), [[time(1, tzinfo=UTC)]], "'c.element' holds a time of day with a zone"),
        (pa.list_(STAMP), [[NOON, pd.Timestamp(NOON) + pd.Timedelta(1)]], "Round it to microseconds"),
        (pa.list_(pa.string()), [["a"], "bc"], "are mixed"),
        (pa.string(), ["\ud800"], "'c' holds a value that cannot be stored"),
        (pa.struct({"a": pa.int64()}), [{"\ud800": 1}], "not valid Unicode"),
        (pa.float64(), [10**30], "would round an integer"),
        (pa.decimal128(38, 0), [2.0**60], "would change"),
        (pa.decimal128(38, 0), [10**38], "39 digit"),
        (pa.decimal128(9, 2), [Decimal("NaN")], "NaN or infinite"),
        (pa.int64(), [timedelta(1)], "class timedelta"),
        (pa.int64(), pd.Series(pd.period_range("2026-01", periods=1, freq="M")), "pandas.period.*to_timestamp"),
        (
            pa.int64(),
            pd.Series([pd.Period("2026-01")], dtype="category"),
            "pandas.period" if pd.__version__ >= "2.2" else "class Period",
        ),
        (pa.struct({"left": pa.int64(), "right": pa.int64()}), pd.Series([pd.Interval(1, 2)]), "pandas.interval"),
        (pa.decimal128(38, 0), pl.Series([2**127 - 1], dtype=pl.Int128), "'c' is Int128 in Polars"),
    ],
)
def test_a_value_that_would_change_is_refused(catalog, kind, values, message):
    table = table_with(catalog, kind)
    with pytest.raises(SchemaMismatch, match=message):
        table.append({"c": values})
    assert table.snapshot() is None


def test_the_timezone_settles_only_the_naive_times_of_a_mixed_column(catalog):
    table = table_with(catalog, pa.map_(pa.string(), INSTANT))
    table.append([{"c": {"naive": NOON, "aware": NOON.replace(tzinfo=UTC)}}], timezone="Asia/Tokyo")
    assert stored(table) == [[("naive", NOON.replace(hour=3, tzinfo=UTC)), ("aware", NOON.replace(tzinfo=UTC))]]


def test_a_pandas_timestamp_beyond_the_year_9999_keeps_its_year(catalog):
    table = table_with(catalog, STAMP)
    table.append([{"c": pd.Timestamp(np.datetime64("12000-01-01", "s"))}])
    assert rows(duckdb_query(table, "SELECT year(c) FROM t")) == [12000]


@pytest.mark.parametrize("nest", [lambda field: field, lambda field: pa.field("c", pa.list_(field))])
def test_an_extension_type_that_is_only_named_in_metadata_is_refused(catalog, nest):
    field = nest(pa.field("c", pa.int64(), metadata={"ARROW:extension:name": "acme.cents"}))
    data = pa.table([pa.nulls(1, field.type)], schema=pa.schema([field]))
    with pytest.raises(SchemaMismatch, match="'c.*acme.cents"):
        catalog.create_table("db.t", data.schema)
    with pytest.raises(SchemaMismatch, match="'c.*acme.cents"):
        table_with(catalog, nest(pa.field("c", pa.int64())).type).append(data)


@pytest.mark.parametrize(
    "expression",
    [
        f"{{'a': ['{2**128 - 7}'::UHUGEINT]}}",
        f"{2**127 - 1}::HUGEINT",
        "[5::VARINT]",
        "map(['a'], ['12:00:00+05'::TIMETZ])",
        "'101'::BIT",
        "'24:00:00'::TIME",
        "['-infinity'::DATE]",
        "'infinity'::TIMESTAMP",
    ],
)
def test_what_duckdb_exports_as_another_value_is_refused(catalog, expression):
    with pytest.raises(SchemaMismatch, match=r"Column 'odd(\.a\.element)?'"):
        write(catalog, {"table": "db.t"}, duckdb.sql(f"SELECT 1 AS id, {expression} AS odd"))
    assert catalog.list_tables() == []


@pytest.mark.skipif(
    re.match(r"1\.[1-4]\.", duckdb.__version__) is not None, reason="DuckDB before 1.5 exports a UHUGEINT as bytes"
)
def test_duckdbs_widest_integers_are_written_where_they_fit(catalog):
    query = f"SELECT [{10**38 - 1}::UHUGEINT]::UHUGEINT[1] AS c, -5::HUGEINT AS d"
    table = write(catalog, {"table": "db.t"}, duckdb.sql(query)).table
    assert rows(pyiceberg_rows(table)) == [([10**38 - 1], -5)]


@pytest.mark.parametrize(
    ("kind", "values", "helps"),
    [
        (pa.int32(), [1.0, 2**40 + 1, Decimal(2)], True),
        (pa.float32(), [0.1], True),
        (pa.decimal128(4, 2), [Decimal("123.4"), 7], True),
        (pa.map_(pa.string(), pa.int32()), [{"a": 2**40}], True),
        (pa.decimal128(4, 2), [Decimal("1.234")], False),
        (pa.int64(), [2**64], False),
        (pa.int64(), pa.array([2**63], pa.uint64()), False),
        (pa.float64(), [2**53 + 1], False),
    ],
)
def test_evolve_schema_is_advised_only_where_it_helps(catalog, kind, values, helps):
    table = table_with(catalog, kind)
    with pytest.raises(SchemaMismatch, match="'c") as refusal:
        table.append({"c": values})
    assert ("evolve_schema" in str(refusal.value)) == helps
    if helps:
        table.append({"c": values}, evolve_schema=True)
        assert stored(table) == [list(value.items()) if isinstance(value, dict) else value for value in values]


def test_a_column_too_large_for_one_array_is_split(catalog, monkeypatch):
    typed = objects._typed

    def with_little_room(values, kind, target):
        if len(values) > 2:
            raise objects._TooLarge
        return typed(values, kind, target)

    monkeypatch.setattr(objects, "_typed", with_little_room)
    table = table_with(catalog, pa.struct({"s": pa.string()}))
    values = [{"s": letter} for letter in "abcde"]
    table.append({"c": values})
    assert stored(table) == values


def test_a_row_that_lacks_a_key_gets_the_default_whatever_other_rows_have(catalog):
    table = table_with(catalog, pa.struct({"x": pa.int64()}), format_version=3)
    table.add_column("unit", "string", default="kg", required=True)
    table.add_column("c.y", "long", default=7)
    table.append([{"c": {"x": 1}, "unit": "g"}, {"c": {"x": 2, "y": None}}, {"c": None}])
    assert rows(duckdb_query(table)) == [({"x": 1, "y": 7}, "g"), ({"x": 2, "y": None}, "kg"), (None, "kg")]


def test_a_write_warns_once_of_columns_that_it_leaves_null(catalog, warnings):
    table = catalog.create_table("db.t", pa.schema({name: pa.int64() for name in ("id", "lacked", "empty", "late")}))
    table.append(iter([[{"id": 1, "empty": None}], [{"id": 2, "late": 5}]]))
    (message,) = warnings()
    assert "db.t: this write has only nulls for 'lacked', 'empty', in all its 2 row" in message
    table.append([])
    table.append([dict.fromkeys(table.schema.names, 1)])
    assert warnings() == []


@pytest.mark.parametrize("convert", [lambda frame: frame, pa.Table.from_pandas])
def test_dropping_an_index_that_holds_data_warns(catalog, warnings, convert):
    table = table_with(catalog, pa.int64())
    table.append(convert(pd.DataFrame({"c": [1, 2, 3, 4]}).iloc[[0, 1, 3]]))
    assert warnings() == []
    table.append(convert(pd.DataFrame({"c": [5]}, index=[NOON])) for _ in range(2))
    assert ["pandas index has no name" in message for message in warnings()] == [True]
    assert rows(table) == [1, 2, 4, 5, 5]


def test_an_index_named_like_a_column_warns_unless_it_repeats_it(catalog, warnings):
    table, frame = table_with(catalog, pa.int64()), pd.DataFrame({"c": [4, 5]}).set_index("c", drop=False)
    table.append(frame)
    assert warnings() == []
    table.append(frame + 1)
    assert len(warnings()) == 1


@pytest.mark.parametrize(
    "ids", [np.array([1, 3]), pd.Series([1, 3]), pl.Series([1, 3]), pa.array([1, 3]), range(1, 4, 2), frozenset({1, 3})]
)
def test_any_collection_is_a_filter_parameter(catalog, ids):
    table = table_with(catalog, pa.int64())
    table.append({"c": [1, 2, 3]})
    table.delete(parse_filter("c not in :ids", {"ids": ids}))
    assert stored(table) == [1, 3]


def test_an_array_is_not_one_value(catalog):
    with pytest.raises(InvalidFilter, match="isin"):
        table_with(catalog, pa.int64()).scan(col("c") == np.array([1, 2])).count()
