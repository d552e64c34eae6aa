"""Every write mode, and data as it really comes. PyIceberg and DuckDB read the result too."""

import math
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import InvalidArgument, InvalidRows, SchemaMismatch, col
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.storage.locations import local_path
from tests.support import (
    duckdb_query,
    files_on_disk,
    needs_arrow,
    pyiceberg_rows,
    rows,
    snapshots_of,
    unreferenced_files,
)

NEW_YORK = ZoneInfo("America/New_York")


def loaded(catalog, data, **options):
    data = pa.table(data)
    table = catalog.create_table("db.t", data.schema, **options)
    table.append(data)
    return table


def agreed(table, *columns):
    found = rows(table, *columns)
    assert rows(pyiceberg_rows(table), *columns) == found
    assert rows(duckdb_query(table), *columns) == found
    return found


def test_a_delete_leaves_nulls(catalog):
    table = loaded(catalog, {"x": [1, 2, None]})
    assert table.delete("x = 2").deleted_rows == 1
    assert agreed(table) == [1, None]
    table.delete("x != 5")
    assert agreed(table) == [None]


def test_a_missing_null_count_proves_nothing(catalog, monkeypatch):
    from iceberg_orchestrate.write import data_files

    write = data_files.write_parquet
    with monkeypatch.context() as patch:
        patch.setattr(data_files, "write_parquet", lambda *arguments: write(*arguments)._replace(null_counts={}))
        table = loaded(catalog, {"x": [1, 2, None]})
    (task,) = table.scan()._tasks()
    assert task.file.lower_bounds and not task.file.null_counts
    table.delete("x > 0")
    assert agreed(table) == [None]


def test_nan_fails_comparisons_and_passes_their_negation(catalog):
    table = loaded(catalog, {"id": [1, 2, 3, 4], "x": [1.0, math.nan, None, -0.0]})
    assert rows(table.scan("x > 0"), "id") == [1]
    assert rows(table.scan("not (x > 0)"), "id") == [2, 4]
    assert rows(table.scan("x in (0, 7)"), "id") == [4]
    table.delete("x >= 0")
    assert agreed(table, "id") == [2, 3]
    table.delete("x is nan")
    assert agreed(table, "id") == [3]


def test_a_write_that_changes_nothing_makes_no_snapshot(catalog):
    table = loaded(catalog, {"k": [1, 3], "v": [[1, None], None]})
    head = table.snapshot().id
    results = [
        table.append([]),
        table.delete("k = 2"),
        table.overwrite([], where="k > 5"),
        table.overwrite_partitions([]),
        table.upsert([{"k": 1, "v": [1, None]}, {"k": 3, "v": None}], on="k"),
    ]
    assert [(result.snapshot_id, result.head_id) for result in results] == [(None, head)] * 5
    assert len(snapshots_of(table)) == 1
    assert not unreferenced_files(table)


def test_an_overwrite_is_one_snapshot_and_keeps_the_rest_of_a_file(catalog):
    table = loaded(catalog, {"day": [1, 1, 2, None], "v": ["a", "b", "c", "d"]})
    result = table.overwrite([{"day": 1, "v": "new"}], where="day = 1")
    assert (result.added_rows, result.deleted_rows) == (1, 2)
    assert [(s.operation, s.summary["total-records"]) for s in snapshots_of(table)] == [
        ("append", "4"),
        ("overwrite", "3"),
    ]
    assert agreed(table, "v") == ["c", "d", "new"]
    table.overwrite([{"day": 9, "v": "only"}])
    assert agreed(table, "v") == ["only"]


def test_an_overwrite_refuses_rows_outside_its_filter(catalog):
    table = loaded(catalog, {"day": [1]})
    stream = (pa.table({"day": pa.array(days, pa.int64())}) for days in ([1, 1], [2, None], [1, 3]))
    with pytest.raises(InvalidRows, match=r"3 row\(s\) lie outside the filter `day = 1`, such as \(day=2\)"):
        table.overwrite(stream, where="day = 1")
    assert rows(table) == [1]
    assert not unreferenced_files(table)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_overwriting_partitions_reaches_files_of_older_specs(catalog, format_version):
    data = {"region": ["eu", "us", None, "eu"], "n": [1, 2, 3, 14]}
    table = loaded(catalog, data, format_version=format_version)
    table.set_partitioning(["truncate(10, n)"])
    table.append(data)
    table.set_partitioning(["region"])
    table.append(data)
    result = table.overwrite_partitions([{"region": "eu", "n": 7}, {"region": None, "n": 8}])
    assert result.deleted_rows == 9
    assert agreed(table) == [("eu", 7), ("us", 2), ("us", 2), ("us", 2), (None, 8)]


def test_nan_is_a_partition_like_any_other(catalog):
    table = loaded(catalog, {"x": [math.nan, 1.0, None, -math.nan], "n": [1, 2, 3, 4]}, partition_by=["x"])
    assert len(table.scan().plan_files()) == 3
    table.overwrite_partitions(pa.table({"x": [math.nan], "n": [5]}))
    assert rows(table, "n") == [2, 3, 5]


def test_an_upsert_sets_a_null_and_sets_to_null(catalog):
    table = loaded(catalog, {"k": ["a", "b"], "v": [None, 1]})
    result = table.upsert([{"k": "a", "v": 7}, {"k": "b", "v": None}, {"k": "c", "v": 3}], on=["k"])
    assert (result.added_rows, result.updated_rows) == (1, 2)
    assert agreed(table) == [("a", 7), ("b", None), ("c", 3)]


def test_an_upsert_after_a_new_column(catalog):
    table = loaded(catalog, {"k": [1, 2], "v": ["a", "b"]})
    table.add_column("z", "long")
    table.upsert([{"k": 1, "v": "A", "z": 9}], on=["k"])
    assert agreed(table) == [(1, "A", 9), (2, "b", None)]


def test_an_upsert_keeps_the_columns_that_its_data_lacks(catalog):
    table = loaded(catalog, {"k": [1], "v": ["a"], "note": ["kept"]})
    table.upsert([{"k": 1, "v": "A"}, {"k": 2, "v": "B"}], on=["k"])
    assert agreed(table) == [(1, "A", "kept"), (2, "B", None)]


def test_update_only_and_insert_only(catalog):
    table = loaded(catalog, {"k": [1], "v": ["old"]})
    table.upsert([{"k": 1, "v": "ignored"}, {"k": 2, "v": "new"}], on=["k"], update=False)
    table.upsert([{"k": 2, "v": "newer"}, {"k": 3, "v": "ignored"}], on=["k"], insert=False)
    assert agreed(table) == [(1, "old"), (2, "newer")]


def test_an_upsert_moves_a_row_to_its_new_partition(catalog):
    table = loaded(catalog, {"k": [1, 2], "region": ["eu", "eu"]}, partition_by=["region"])
    table.upsert([{"k": 1, "region": "us"}], on=["k"])
    assert agreed(table) == [(1, "us"), (2, "eu")]
    assert rows(table.scan("region = 'us'"), "k") == [1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([{"a": 1, "b": None}, {"a": 2, "b": "x"}], r"key column 'b' .* in 1 row\(s\), such as \(a=1, b=null\)"),
        ([{"a": 1}], "key column 'b' is missing"),
        ([{"a": 1, "b": "x"}, {"a": 1, "b": "y"}, {"a": 1, "b": "x"}], r"repeat a key, such as \(a=1, b=x\)"),
    ],
)
def test_an_upsert_refuses_null_and_repeated_keys(catalog, data, message):
    table = loaded(catalog, {"a": [1], "b": ["x"]})
    before = files_on_disk(table)
    with pytest.raises(InvalidRows, match=message):
        table.upsert(data, on=["a", "b"])
    assert files_on_disk(table) == before


def test_a_large_upsert_on_two_columns(catalog):
    count = 200_000
    table = loaded(
        catalog, {"a": [n // 7 for n in range(count)], "b": [f"k{n % 7}" for n in range(count)], "v": [0] * count}
    )
    chosen = range(5, count + 50_000, 12)[:20_000]
    new = pa.table({"a": [n // 7 for n in chosen], "b": [f"k{n % 7}" for n in chosen], "v": [1] * len(chosen)})
    result = table.upsert(new, on=["a", "b"])
    inserted = sum(n >= count for n in chosen)
    assert (result.updated_rows, result.added_rows) == (20_000 - inserted, inserted)
    totals = duckdb_query(table, "SELECT count(*), count(DISTINCT (a, b)), sum(v)::BIGINT FROM t")
    assert rows(totals) == [(count + inserted, count + inserted, 20_000)]


def test_an_upsert_reads_only_files_that_can_hold_a_key_and_rewrites_only_those_that_do(catalog, calls):
    table = catalog.create_table("db.t", pa.schema([("k", pa.int64()), ("v", pa.int64())]))
    for keys in ([1, 9], [11, 19], [21, 29]):
        table.append({"k": keys, "v": [0, 0]})
    holds, could_hold, cannot = (task.path for task in table.scan().plan_files())
    calls.clear()
    table.upsert({"k": [1, 15], "v": [1, 1]}, on=["k"])
    assert set(calls.paths("open_input")) == {holds, could_hold}
    live = {task.path for task in table.scan().plan_files()}
    assert holds not in live and {could_hold, cannot} <= live


@pytest.mark.parametrize(("memory_bytes", "reads_of_the_file"), [(256 << 20, 2), (100_000, 4), (1000, 3)])
def test_an_upsert_decodes_a_file_once_for_comparing_and_rewriting_if_it_fits(
    catalog, calls, memory_bytes, reads_of_the_file
):
    """The first read is of the keys. The middle budget is above the file's size, and below that of its rows."""
    schema = pa.schema([("k", pa.int64()), ("v", pa.string())])
    table = catalog.create_table("db.t", schema, properties={"write.parquet.row-group-limit": 700})
    table.append({"k": range(2000), "v": ["old " * 20] * 2000})
    table.set_properties({"orchestrate.write.memory-bytes": memory_bytes})
    calls.clear()
    result = table.upsert({"k": [1999, 5, 700, 2000], "v": ["new", "old " * 20, "new", "new"]}, on=["k"])
    assert (result.added_rows, result.updated_rows) == (1, 2)
    assert len(calls.paths("open_input")) == reads_of_the_file
    assert rows(duckdb_query(table)) == [(k, "new" if k in (700, 1999, 2000) else "old " * 20) for k in range(2001)]


def test_rising_and_distinct_values_get_no_dictionary(catalog):
    numbers = range(3000)
    data = pa.table({"rising": [n // 4 for n in numbers], "distinct": [str(n) for n in numbers]})
    data = data.append_column("few", [[n // 1000 for n in numbers]]).append_column(
        "cyclic", [[n % 99 for n in numbers]]
    )
    table = catalog.create_table("db.t", data.schema)
    table.append(data)
    (task,) = table.scan().plan_files()
    group = pq.read_metadata(local_path(task.path)).row_group(0)
    assert [group.column(index).has_dictionary_page for index in range(4)] == [False, False, True, True]
    assert rows(duckdb_query(table)) == rows(data)


EVERY_TYPE = pa.table(
    {
        "flag": [True, None],
        "small": pa.array([-(2**31), None], pa.int32()),
        "large": [2**63 - 1, None],
        "single": pa.array([1.5, None], pa.float32()),
        "double": [-1e300, None],
        "money": pa.array([Decimal("-1.25"), None], pa.decimal128(9, 2)),
        "wide": pa.array([Decimal("1234567890123456789012345678.0123456789"), None], pa.decimal128(38, 10)),
        "day": [date(1969, 12, 31), None],
        "clock": [time(23, 59, 59, 999999), None],
        "naive": [datetime(1901, 2, 3, 4, 5, 6, 7), None],
        "zoned": [datetime(2026, 3, 8, 7, tzinfo=UTC), None],
        "text": ["ünï 😀 " * 9, None],
        "id": pa.array([uuid.UUID(int=2**127 + 5).bytes, None], pa.binary(16)).cast(UUID),
        "fixed": pa.array([b"\x00\xff", None], pa.binary(2)),
        "blob": [b"\xff" * 20, None],
        "point": [{"x": 1, "tags": ["a", None]}, None],
        "points": [[{"x": 1}, None], None],
        "lookup": pa.array([[("a", [1])], None], pa.map_(pa.string(), pa.list_(pa.int64()))),
    }
)


def test_every_type_comes_back_as_it_went_in(catalog):
    table = loaded(catalog, EVERY_TYPE)
    table.append(EVERY_TYPE.to_pylist())
    table.compact()
    expected = EVERY_TYPE.to_pylist() * 2
    assert table.scan().to_arrow().to_pylist() == expected
    # PyIceberg 0.12 reads a null list of structs as an empty one, so DuckDB alone judges that value.
    assert pyiceberg_rows(table).to_pylist() == [row | {"points": row["points"] or []} for row in expected]
    from_duckdb = duckdb_query(table).to_pylist()
    assert [row | {"id": row["id"] and uuid.UUID(str(row["id"]))} for row in from_duckdb] == expected


@pytest.mark.parametrize("convert", ["to_pandas", "to_polars", "to_batches"])
def test_what_a_scan_gives_can_be_written_again(catalog, convert):
    table = loaded(catalog, EVERY_TYPE)
    table.append(getattr(table.scan(), convert)())
    assert table.scan().to_arrow().to_pylist() == EVERY_TYPE.to_pylist() * 2


def test_polars_gets_uuids_as_bytes_at_any_depth(catalog):
    value, kind = uuid.UUID(int=7), UUID
    schema = pa.schema({"id": kind, "inner": pa.struct({"ids": pa.list_(kind), "named": pa.map_(pa.string(), kind)})})
    table = catalog.create_table("db.t", schema)
    table.append([{"id": value.bytes, "inner": {"ids": [value.bytes], "named": {"a": value.bytes}}}, {"id": None}])
    frame = table.scan().to_polars()
    assert (frame["id"].to_list(), frame["inner"][0]["ids"]) == ([value.bytes, None], [value.bytes])
    table.append(frame)
    assert table.scan().to_arrow().to_pylist()[2:] == table.scan().to_arrow().to_pylist()[:2]


@needs_arrow(17, "decimals stored as integers")
def test_a_short_decimal_is_stored_as_an_integer(catalog):
    (task,) = loaded(catalog, EVERY_TYPE.select(["money"])).scan().plan_files()
    assert pq.ParquetFile(local_path(task.path)).schema.column(0).physical_type == "INT32"


def test_parquet_files_have_field_ids_and_the_physical_types_of_the_spec(catalog):
    (task,) = loaded(catalog, EVERY_TYPE).scan().plan_files()
    schema = pq.ParquetFile(local_path(task.path)).schema
    physical = {column.path: (column.physical_type, str(column.logical_type)) for column in schema}
    assert physical["id"] == ("FIXED_LEN_BYTE_ARRAY", "UUID")
    assert "isAdjustedToUTC=false" in physical["naive"][1] and "isAdjustedToUTC=true" in physical["zoned"][1]
    assert "points.list.element.x" in physical
    assert [line.split()[-2] for line in str(schema).splitlines() if "field_id=-1" in line] == [
        "schema",
        "list",
        "list",
        "key_value",
        "list",
    ]


def test_pandas_nanoseconds_zones_and_empty_columns(catalog):
    schema = pa.schema([("naive", pa.timestamp("us")), ("zoned", pa.timestamp("us", "UTC")), ("text", pa.string())])
    table = catalog.create_table("db.t", schema)
    moments = pd.to_datetime(["2013-03-10 01:59:59.000001"]).as_unit("ns")
    table.append(pd.DataFrame({"text": [None], "zoned": moments.tz_localize(NEW_YORK), "naive": moments}))
    expected = datetime(2013, 3, 10, 1, 59, 59, 1)
    assert agreed(table) == [(expected, expected.replace(tzinfo=NEW_YORK), None)]


def test_a_null_list_stays_null_and_a_long_stays_exact_in_pandas(catalog):
    exact = 2**53 + 1
    table = loaded(catalog, {"items": [None, [{"n": exact}, {"n": None}], []], "n": [exact, None, 0]})
    frame = table.scan().to_pandas()
    assert list(frame.columns) == ["items", "n"]
    assert list(frame["items"]) == [None, [{"n": exact}, {"n": None}], []]
    assert int(frame["n"][0]) == exact and frame["n"][1] is pd.NA


def test_only_a_named_pandas_index_is_data(catalog):
    frame = pd.DataFrame({"id": [1, 2, 3], "v": ["a", "b", "c"]})
    table = loaded(catalog, {"id": [0], "v": ["z"]})
    table.append(frame[frame["id"] != 2], evolve_schema=True)
    table.append(frame[frame["id"] == 2].set_index("id"))
    assert agreed(table) == [(0, "z"), (1, "a"), (2, "b"), (3, "c")]


def test_a_frame_may_lack_an_optional_column(catalog):
    table = loaded(catalog, {"id": [1], "note": ["old"]})
    table.append(pd.DataFrame({"id": [2]}), evolve_schema=True)
    assert agreed(table) == [(1, "old"), (2, None)]


@pytest.mark.parametrize(
    "data",
    [
        lambda: pl.DataFrame({"s": pl.Series(["x"], dtype=pl.Categorical), "n": pl.Series([7], dtype=pl.UInt8)}),
        lambda: pl.LazyFrame({"n": [7], "s": ["x"]}),
        lambda: pd.DataFrame({"n": [7.0], "s": pd.Categorical(["x"])}),
        lambda: duckdb.sql("SELECT 7::HUGEINT AS n, 'x'::ENUM('x') AS s"),
        lambda: pa.table({"n": pa.array([7], pa.uint64()), "s": pa.array(["x"], pa.string_view())}),
        lambda: pa.record_batch({"n": pa.array([7], pa.int8()), "s": pa.array(["x"], pa.large_string())}),
        lambda: iter([pd.DataFrame({"n": [], "s": []}), [{"n": 7, "s": "x"}]]),
        lambda: ({"n": 7, "s": "x"} for _ in range(1)),
    ],
)
def test_frames_of_every_library(catalog, data):
    table = catalog.create_table("db.t", pa.schema([("n", pa.int64()), ("s", pa.string())]))
    assert table.append(data()).added_rows == 1
    assert rows(pyiceberg_rows(table)) == [(7, "x")]


def test_a_key_that_only_later_dicts_have_is_not_lost(catalog):
    table = catalog.create_table("db.t", pa.schema([("a", pa.int64()), ("b", pa.map_(pa.string(), pa.int64()))]))
    table.append([{"a": 1}, {"a": 2, "b": {"x": 1}}])
    assert agreed(table) == [(1, None), (2, [("x", 1)])]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        (pa.int32(), [2**31 - 1], 2**31 - 1),
        (pa.float32(), [0.5], 0.5),
        (pa.float64(), [2**53], 2.0**53),
        (pa.float64(), [Decimal("0.1")], 0.1),
        (pa.decimal128(9, 2), [0.1], Decimal("0.10")),
        (pa.decimal128(9, 2), [12], Decimal("12.00")),
        (pa.decimal128(9, 2), [Decimal("1.500")], Decimal("1.50")),
        (pa.date32(), [datetime(2026, 1, 2)], date(2026, 1, 2)),
        (pa.timestamp("us"), [date(2026, 1, 2)], datetime(2026, 1, 2)),
        (pa.map_(pa.string(), pa.int64()), [{}], []),
        (UUID, [str(uuid.UUID(int=5))], uuid.UUID(int=5)),
        (pa.list_(pa.int64()), pa.array([[1, 2]], pa.list_(pa.uint8(), 2)), [1, 2]),
        (pa.list_(pa.int64()), pa.array([[9], [1, 2]], pa.large_list_view(pa.int32())).slice(1), [1, 2]),
        (pa.struct([("a", pa.int64()), ("b", pa.string())]), [{"b": "x"}], {"a": None, "b": "x"}),
    ],
)
def test_converts_when_nothing_is_lost(catalog, kind, values, expected):
    table = catalog.create_table("db.t", pa.schema([("c", kind)]))
    table.append({"c": values})
    assert pyiceberg_rows(table)["c"].to_pylist() == [expected]


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (pa.int64(), ["1"], "'c' is long in the table and string in the data. Convert it to int64"),
        (pa.int32(), [2**31], "'c' is int in the table and int64 in the data.*evolve_schema=True"),
        (pa.int64(), pa.array([2**63], pa.uint64()), "does not fit"),
        (pa.int64(), [1.5], "'c' is long in the table and double"),
        (pa.int64(), [float(2**53 + 1)], "too large for a float"),
        (pa.int64(), [True], "bool in the data"),
        (pa.int64(), [1, True], "do not share one type"),
        (pa.int64(), [1, "a"], "do not share one type"),
        (pa.float32(), [0.1], "0.1 would change"),
        (pa.float64(), [2**53 + 1], "would change"),
        (pa.decimal128(9, 2), [Decimal("1.005")], "does not fit"),
        (pa.decimal128(4, 2), [100], "would change a value"),
        (pa.decimal128(9, 2), [0.125], "would change"),
        (pa.timestamp("us"), pa.array([1], pa.timestamp("ns")), "would change a value"),
        (pa.timestamp("us"), [pd.Timestamp(1)], "would change a value"),
        (pa.timestamp("us", "UTC"), [datetime(2026, 1, 1)], "timezone="),
        (pa.timestamp("us"), [datetime(2026, 1, 1, tzinfo=UTC)], "timezone="),
        (pa.timestamp("us", "UTC"), [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1)], "are mixed"),
        (pa.date32(), [date(2026, 1, 1), datetime(2026, 1, 1, 12)], "are mixed"),
        (pa.date32(), [datetime(2026, 1, 1, 12)], "time of day"),
        (UUID, ["nonsense"], "'c' is uuid"),
        (pa.binary(2), [b"abc"], "fixed"),
        (pa.list_(pa.int64()), [1], "the same nested type as the table's column"),
        (pa.map_(pa.string(), pa.timestamp("us", "UTC")), [{"a": datetime(2026, 1, 1)}], "'c.value'.*timezone="),
        (pa.map_(pa.string(), pa.float32()), [[("a", 0.1)]], "0.1 would change"),
        (pa.list_(pa.field("element", pa.int64(), False)), [[1, None]], "'c.element' is required"),
        (pa.struct([("a", pa.int64())]), [{"a": 1, "b": 2}], "lacks: 'c.b'"),
        (pa.struct([pa.field("a", pa.int64(), False)]), [None, {"a": None}, {"a": 1}], "'c.a' is required.* 1 null"),
    ],
)
def test_refuses_what_would_lose_something(catalog, kind, values, message):
    table = catalog.create_table("db.t", pa.schema([("c", kind)]))
    with pytest.raises(SchemaMismatch, match=message):
        table.append({"c": values})
    assert table.snapshot() is None
    assert not unreferenced_files(table)


def test_a_named_zone_settles_naive_times_unless_the_clocks_changed(catalog):
    table = catalog.create_table(
        "db.t", pa.schema([("zoned", pa.timestamp("us", "UTC")), ("naive", pa.timestamp("us"))])
    )
    noon = datetime(2013, 7, 1, 12)
    table.append([{"zoned": noon, "naive": noon.replace(tzinfo=UTC)}], timezone="America/New_York")
    assert agreed(table) == [(datetime(2013, 7, 1, 16, tzinfo=UTC), datetime(2013, 7, 1, 8))]
    with pytest.raises(SchemaMismatch, match="ambiguous"):
        table.append([{"zoned": datetime(2013, 11, 3, 1, 30)}], timezone="America/New_York")
    with pytest.raises(InvalidArgument, match="not a time zone"):
        table.append([{"zoned": noon}], timezone="Mars/Olympus")


def test_required_columns(catalog):
    table = catalog.create_table("db.t", pa.schema([pa.field("id", pa.int64(), False), ("v", pa.int64())]))
    with pytest.raises(SchemaMismatch, match="lacks the required column 'id'"):
        table.append([{"v": 1}])
    with pytest.raises(SchemaMismatch, match="'id' is required"):
        table.append(pa.table({"id": [1, None], "v": [1, 2]}).cast(pa.schema([("id", pa.int64()), ("v", pa.int64())])))


@pytest.mark.parametrize("data", ["a.csv", 7, None, {"a": 1}, [(1,)], pa.chunked_array([[1]])])
def test_what_is_not_a_table_is_refused(catalog, data):
    with pytest.raises(InvalidArgument):
        catalog.create_table("db.t", pa.schema([("a", pa.int64())])).append(data)


def test_text_stays_text_in_filters_and_paths(catalog):
    awkward = ["O'Hare", "x' OR '1'='1", "../../outside", "a/b=c%2F *", "é" * 300, ""]
    table = loaded(catalog, {"name of it": awkward, "n": list(range(6))}, partition_by=["name of it"])
    assert len(files_on_disk(table, ".parquet")) == 6
    assert agreed(table, "name of it") == sorted(awkward, key=repr)
    for left, text in enumerate(awkward):
        assert table.delete(col("name of it") == text).deleted_rows == 1
        assert table.scan().count() == 5 - left
