"""Filters, columns and time travel, and how little a scan or a commit reads."""

import pickle
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iceberg_orchestrate import (
    CorruptFile,
    InvalidArgument,
    InvalidFilter,
    MissingFile,
    NoSuchSnapshot,
    NoSuchTable,
    UnknownColumn,
    UnsupportedFeature,
    col,
    open_table,
    parse_filter,
)
from iceberg_orchestrate.scan.table_scan import bind_filter
from iceberg_orchestrate.spec.arrow_types import schema_from_arrow
from iceberg_orchestrate.storage.cache import clear_caches
from tests.support import NOW, duckdb_query, files_on_disk, rows

DATA = pa.table(
    {
        "id": pa.array([1, 2, 3, 4], pa.int32()),
        "name": ["O'Hare", "a_b", "a%", None],
        "price": pa.array([Decimal("1.10"), Decimal("2.50"), None, Decimal("-3")], pa.decimal128(9, 2)),
        "day": [date(2026, 1, n) for n in (1, 2, 3, 4)],
        "at": [datetime(2026, 1, 1, n, tzinfo=UTC) for n in (0, 6, 12, 18)],
        "ok": [True, False, None, True],
        "odd name": [{"x": 1, "y": 5}, None, {"x": None, "y": 6}, {"x": 4, "y": 7}],
        "order": [b"\x00", b"\x01\xff", b"", None],
    }
)


@pytest.fixture
def table(catalog):
    table = catalog.create_table("db.t", DATA.schema)
    table.append(DATA)
    return table


FILTERS = [
    "id > 1 and id <= 3 or id == 4",
    "NOT id IN (1, 2) AND NOT (ok = true)",
    "id not between 2 and 3",
    "id > 2.5 or id = 1.0 or id = 1.5",
    "id < 99999999999 and id > -1e30 and id <> 3",
    "name = 'O''Hare' or name is null",
    "name not in ('a_b') or name like 'O%'",
    "name not like 'a%'",
    "price >= 1.095 and price < 2.505",
    "price is not null and price != 2.5",
    "day >= DATE '2026-01-03' or day = '2026-01-01'",
    "\"at\" < timestamptz '2026-01-01T07:00:00+01:00'",
    '"odd name".x is null',
    '"odd name" is not null and not "odd name".x = 4',
    "true and not false",
]


def test_filters_mean_what_they_mean_in_duckdb(table):
    for where in FILTERS:
        assert rows(table.scan(where), "id") == rows(duckdb_query(table, f"SELECT id FROM t WHERE {where}")), where
    assert rows(table.scan(r"name like 'a\_%' or order = x'00'"), "id") == [1, 2]


def test_parameters_and_expressions_keep_values_as_values(table):
    hostile = "x' OR name != 'x"
    assert rows(table.scan(parse_filter("name = :n or id in :ids", {"n": hostile, "ids": [2, "3"]})), "id") == [2, 3]
    assert rows(table.scan((col("name") == hostile) | ~col("ok").is_not_null()), "id") == [3]
    assert rows(table.scan(col("id").isin(pa.array([1, 4])) & col("name").starts_with("O")), "id") == [1]
    assert table.scan(col("id").isin([])).count() == 0


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [
        ("id = ", InvalidFilter, "ends too early"),
        ("id = 1; drop table t", InvalidFilter, "'; drop table t' at character 7"),
        ("name = Hare", InvalidFilter, "single quotes"),
        ("", InvalidFilter, "does not parse"),
        ("nmae = 'x'", UnknownColumn, "Did you mean 'name'"),
        ("id = 'one'", InvalidFilter, "type int and cannot be compared with 'one'"),
        ("name = 7", InvalidFilter, "type string"),
        ("name = null", InvalidFilter, "IS NULL"),
        ("name like '%b'", InvalidFilter, "not a prefix"),
        ("id is nan", InvalidFilter, "does not apply"),
        ("at > '2026-01-01'", InvalidFilter, "give it a time zone"),
        ("day = '01/02/2026'", InvalidFilter, "ISO 8601"),
        ("id = :missing", InvalidFilter, ":missing"),
        ("(" * 10_000 + "id = 1" + ")" * 10_000, InvalidFilter, "nested more than 100 deep"),
        ("not " * 10_000 + "id = 1", InvalidFilter, "nested more than 100 deep"),
        ("id = 1 or " * 900_000, InvalidFilter, "longer than"),
        (True, InvalidFilter, "not a filter"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_filter_is_refused_and_changes_nothing(table, where, error, message):
    before = files_on_disk(table)
    for use in (table.scan, table.delete, lambda where: table.overwrite(DATA, where)):
        with pytest.raises(error, match=message):
            use(where)
    assert files_on_disk(table) == before


def test_expressions_have_the_same_limit_and_no_truth_value():
    with pytest.raises(InvalidFilter, match="nested more than"):
        expression = col("id") == 0
        for n in range(10_000):
            expression = (expression | (col("id") == n)) & (col("id") != n)
    with pytest.raises(InvalidFilter, match="no truth value"):
        _ = 1 < col("id") < 3


def test_long_lists_and_long_chains_work(table):
    values = range(3, 100_003)
    assert rows(table.scan(f"id in ({', '.join(map(str, values))})"), "id") == [3, 4]
    assert rows(table.scan(" or ".join(f"id = {n}" for n in range(4, 2004))), "id") == [4]
    assert table.delete(col("id").isin(values)).deleted_rows == 2


TOKENS = 'id name price day at ok order "odd name".x ( ) , = < >= <> and or not in is null nan like between true date '
TOKENS += (
    "1 -2.5 1e999999999999999999999 .5e-400 'a' 'a%' '\\' '2026-01-01' '9999-12-31T23:59-23:00' x'0' x'' :p ' \" ` é 9a"
)


@settings(max_examples=1500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(TOKENS.split()) | st.text(max_size=3), max_size=9), st.sampled_from(FILTERS), st.data())
def test_any_text_is_a_filter_or_a_typed_error(tokens, valid, data):
    words = valid.split()
    words[data.draw(st.integers(0, len(words) - 1))] = "".join(tokens[:1])
    for text in (" ".join(tokens), " ".join(words)):
        try:
            str(parse_filter(text))
            bind_filter(text, schema_from_arrow(DATA.schema, 2))
        except (InvalidFilter, UnknownColumn) as error:
            assert len(str(error)) < 600


def test_columns_in_the_order_asked_and_parts_of_structs(table):
    scan = table.scan('"odd name".x = 4', ["odd name.y", "id", "_pos"])
    assert scan.to_arrow().to_pylist() == [{"odd name": {"y": 7}, "id": 4, "_pos": 3}]
    assert table.scan(limit=3).to_arrow().num_rows == table.scan(limit=3).count() == 3
    with pytest.raises(UnknownColumn):
        table.scan(columns=["nope"])


def test_other_libraries_take_a_scan_as_it_is(table):
    scan = pickle.loads(pickle.dumps(table.scan("id < 3", ["id"])))
    assert duckdb.connect().from_arrow(scan).sum("id").fetchone() == (3,)
    assert pl.DataFrame(scan)["id"].to_list() == [1, 2]


def test_time_travel(table):
    first, pinned, old_file = table.snapshot(), table.scan(), table.metadata_location
    table.delete("id > 1")
    for scan in (
        pinned,
        table.scan(snapshot_id=first.id),
        table.scan(as_of=first.committed_at),
        open_table(old_file).scan(),
    ):
        assert rows(scan, "id") == [1, 2, 3, 4]
    assert rows(table.scan(as_of=datetime.now(UTC) + timedelta(seconds=1)), "id") == [1]
    with pytest.raises(NoSuchSnapshot, match="history starts at"):
        table.scan(as_of=first.committed_at - timedelta(seconds=1))
    with pytest.raises(InvalidArgument, match="time zone"):
        table.scan(as_of=datetime(2026, 1, 1))
    with pytest.raises(UnsupportedFeature, match="read-only"):
        open_table(old_file).append(DATA)
    table.expire_snapshots(NOW)
    with pytest.raises(MissingFile, match="expired"):
        pinned.to_batches().read_all()


def test_a_changed_byte_in_a_data_page_is_noticed(catalog):
    table = catalog.create_table(
        "db.t", pa.schema([("v", pa.string())]), properties={"write.parquet.compression-codec": "uncompressed"}
    )
    table.append({"v": ["a", "paid", "z"]})
    (path,) = map(Path, files_on_disk(table, ".parquet"))
    path.write_bytes(path.read_bytes().replace(b"paid", b"said"))
    with pytest.raises(CorruptFile, match="checksum"):
        table.scan().to_arrow()


def test_a_missing_table_names_itself_and_the_next_step(catalog):
    with pytest.raises(NoSuchTable, match="no table 'db.nope'.*create_table"):
        catalog.load_table("db.nope")
    with pytest.raises(InvalidArgument, match="namespace.table"):
        catalog.load_table("nope")


@pytest.fixture
def thousand_days(catalog):
    """Ten commits of a hundred days each, with nothing cached."""
    schema = pa.schema([("day", pa.date32()), ("n", pa.int64())])
    table = catalog.create_table("db.days", schema, ["day"])
    for start in range(0, 1000, 100):
        days = range(start, start + 100)
        table.append(pa.table({"day": pa.array(days, pa.int32()).cast(pa.date32()), "n": days}, schema))
    clear_caches()
    return table


def test_cost_follows_the_change_not_the_table(thousand_days, calls):
    table, day = thousand_days, date(1970, 1, 1) + timedelta(days=250)

    def cold(action):
        clear_caches()
        calls.clear()
        action()
        return len(calls.manifests_read()), len(calls.paths("open_input"))

    assert cold(lambda: table.scan(col("day") == day).to_arrow()) == (1, 1)
    assert cold(lambda: table.scan("n = 250").to_arrow()) == (10, 1)
    assert cold(lambda: table.scan().count()) == (10, 0)
    assert cold(lambda: table.overwrite([{"day": day, "n": -1}], col("day") == day)) == (1, 0)
    assert cold(lambda: table.overwrite_partitions([{"day": day + timedelta(days=300), "n": -1}])) == (1, 0)
    assert cold(lambda: table.append([{"day": day, "n": -2}])) == (0, 0)

    watcher = table.watcher()
    cursor = watcher.cursor_now()
    assert cold(lambda: watcher.poll(cursor)) == (0, 0)
    assert [name for name, _ in calls] == ["_pointer"]
    table.append([{"day": day, "n": -3}])
    assert cold(lambda: watcher.poll(cursor).event.to_json()) == (1, 0)


def test_appends_merge_manifests_and_keep_every_row(catalog):
    table = catalog.create_table(
        "db.t", pa.schema([("n", pa.int64())]), properties={"commit.manifest.min-count-to-merge": 5}
    )
    for n in range(40):
        table.append([{"n": n}])
        assert table.health().figures.manifests <= 5
    assert table.scan().to_arrow()["n"].to_pylist() == rows(duckdb_query(table)) == list(range(40))


def test_row_groups_are_skipped_by_their_statistics(catalog, monkeypatch):
    import pyarrow.parquet as pq

    data = pa.table({"n": range(1000)})
    table = catalog.create_table("db.t", data.schema, properties={"write.parquet.row-group-limit": 100})
    table.append(data)
    read, real = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda f, i, *a, **k: (read.append(i), real(f, i, *a, **k))[1]
    )
    assert rows(table.scan("n in (250, 950)", ["n", "_pos"])) == [(250, 250), (950, 950)]
    assert read == [2, 9]
