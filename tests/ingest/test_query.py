"""Query on SQLite. The judges are SQLite itself and PyIceberg."""

import logging
import sqlite3
import traceback
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import duckdb
import pyarrow as pa
import pytest
import sqlalchemy as sa

from iceberg_orchestrate import (
    AuditFailed,
    ConfigurationError,
    InvalidArgument,
    InvalidRows,
    Query,
    QueryFailed,
    Run,
    SchemaMismatch,
    UnknownColumn,
    UnsafeOperation,
)
from iceberg_orchestrate.ingest.databases import loaded
from tests.steps import write
from tests.support import NOW, metadata_of, pyiceberg_rows, rows, snapshots_of


class Source:
    def __init__(self, path):
        self.url, self.connection = f"sqlite:///{path}", sqlite3.connect(path, isolation_level=None)
        self.run("PRAGMA synchronous = OFF; CREATE TABLE t (id INTEGER, at INTEGER, note TEXT)")

    def run(self, script):
        self.connection.executescript(script)

    def add(self, *records):
        self.connection.executemany("INSERT INTO t VALUES (?, ?, ?)", records)

    def query(self, sql="SELECT * FROM t", **options):
        return Query(self.url, sql, **{"cursor": "at", **options})

    def assert_equals(self, table, **scan):
        assert sorted(judged(table, **scan)) == sorted(self.connection.execute("SELECT * FROM t"))


@pytest.fixture
def source(tmp_path):
    source = Source(tmp_path / "source.db")
    yield source
    source.connection.close()


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", pa.schema({"id": pa.int64(), "at": pa.int64(), "note": pa.string()}))


def judged(table, **scan):
    return rows(pyiceberg_rows(table, **scan))


def made(catalog, query, name="db.new"):
    return write(catalog, {"table": name}, query).table


@pytest.mark.parametrize("where", ["", "WHERE 0"])
def test_types_are_the_declared_ones_also_without_values(catalog, source, where):
    declared = "a BIGINT, b VARCHAR(3), c DOUBLE, d BLOB, e BOOLEAN, f DECIMAL(6, 2), g NUMERIC, h DATETIME"
    source.run(f"CREATE TABLE u ({declared}); INSERT INTO u (a) VALUES (NULL)")
    schema = made(catalog, Query(source.url, f"SELECT * FROM u {where}")).schema
    assert [str(kind) for kind in schema.types] == [
        *("int64", "string", "double", "binary", "bool", "decimal128(6, 2)", "double", "string")
    ]


def test_an_expression_is_typed_by_all_its_values(catalog, source):
    sql = "SELECT id + 1 AS a, iif(id = ?, 1, 0.5) AS b, coalesce(note, 0.1) AS c, NULL AS d FROM t"
    query = Query(source.url, sql, parameters=[1], chunk_rows=1)
    assert made(catalog, query) is None
    source.add((1, 1, None), (2, 2, "x"))
    assert judged(made(catalog, query)) == [(2, 1, "0.1", None), (3, 0.5, "x", None)]


@pytest.mark.parametrize(
    ("declared", "value"), [("INTEGER", "'n/a'"), ("INTEGER", "1.5"), ("BOOLEAN", "2"), ("DECIMAL(4, 1)", "0.25")]
)
def test_a_value_outside_its_declared_type_is_refused(catalog, source, declared, value):
    source.run(f"CREATE TABLE u (odd {declared}); INSERT INTO u VALUES (1), ({value})")
    with pytest.raises(SchemaMismatch, match=f"'odd' has the value {value}.*cast"):
        made(catalog, Query(source.url, "SELECT * FROM u"))


def test_values_take_the_tables_types(catalog, source):
    kinds = [pa.timestamp("us", "UTC"), pa.timestamp("us", "UTC"), pa.date32(), pa.bool_(), pa.decimal128(5, 2)]
    table = catalog.create_table("db.u", pa.schema(zip("abcde", kinds, strict=True)))
    sql = "SELECT '2026-03-01 12:00:00' a, '2026-03-01T12:00:00+02:00' b, '2026-03-01' c, 1 d, 0.1 e"
    table.append(Query(source.url, sql), timezone="Europe/Paris")
    times = [datetime(2026, 3, 1, hour, tzinfo=UTC) for hour in (11, 10)]
    assert judged(table) == [(*times, date(2026, 3, 1), True, Decimal("0.1"))]


@pytest.mark.parametrize(
    ("placeholder", "parameters"), [("0", None), ("?", [0]), ("?1", [0]), (":least", {"least": 0})]
)
def test_the_users_text_stays_text(catalog, source, placeholder, parameters):
    sql = f"""SELECT id AS "a ""?"" %s :b", note || ';? -- :c' AS n FROM t WHERE id > {placeholder}; -- it's all; ?"""
    query = Query(source.url, sql, cursor='a "?" %s :b', parameters=parameters)
    for number in (1, 2):
        source.add((number, 0, "x"))
        table = made(catalog, query)
    assert judged(table) == [(1, "x;? -- :c"), (2, "x;? -- :c")]


def test_a_statement_that_is_no_subquery(catalog, source):
    table = made(catalog, Query(source.url, "PRAGMA table_list(t)"))
    assert pyiceberg_rows(table)["name"].to_pylist() == ["t"]


def test_another_driver_is_followed_with_the_types_that_it_tells(catalog, tmp_path):
    hook = SimpleNamespace(get_conn=lambda: duckdb.connect(str(tmp_path / "source.duckdb")))
    with hook.get_conn() as connection:
        connection.execute("CREATE TABLE t (id INT, price DECIMAL(7, 2), day DATE, never TIMESTAMP)")
    for number in (1, 2):
        with hook.get_conn() as connection:
            connection.execute("INSERT INTO t VALUES (?, 1.5, '2026-03-01', NULL)", [number])
        table = made(catalog, Query(hook, "SELECT * FROM t", cursor="day"))
    assert table.schema.types == [pa.int64(), pa.decimal128(7, 2), pa.date32(), pa.timestamp("us")]
    assert judged(table) == [(number, Decimal("1.5"), date(2026, 3, 1), None) for number in (1, 2)]


def test_a_skipped_retry_does_not_connect(table, source, tmp_path):
    source.add((1, 1, "a"))
    table.append(Query(source.url, "SELECT * FROM t"), run=Run("load"))
    gone = Query(f"sqlite:///{tmp_path}/gone.db", "SELECT * FROM t")
    assert table.append(gone, run=Run("load")).skipped
    with pytest.raises(ConfigurationError, match="no SQLite database"):
        table.append(gone)
    source.assert_equals(table)


@pytest.mark.parametrize("chunk_rows", [1, 100])
def test_ties_and_equal_rows_are_appended_once(table, source, chunk_rows):
    query = source.query(chunk_rows=chunk_rows)
    assert table.append(query).snapshot_id is None
    for new in ([(1, 1, "a"), (2, 5, "b"), (2, 5, "b")], [(3, 5, "c")], [(2, 5, "b")], [(2, 5, "b"), (4, 6, "d")]):
        source.add(*new)
        assert table.append(query).added_rows == len(new)
        assert table.append(query).snapshot_id is None
    source.assert_equals(table)
    assert len(snapshots_of(table)) == 4


def test_a_lookback_catches_late_rows_and_may_be_changed(table, source):
    source.add((1, 80, "a"), (2, 96, "b"), (3, 100, "c"))
    table.append(source.query(lookback=5))
    for late, lookback in (((4, 95, "d"), 50), ((5, 130, "e"), 50), ((6, 97, "f"), 0), ((7, 130, "g"), 50)):
        source.add(late)
        assert table.append(source.query(lookback=lookback)).added_rows == 1
    source.assert_equals(table)


@pytest.mark.parametrize("form", ["2026-03-01 12:{}:00", "2026-03-01T12:{}:00.250Z"])
def test_a_lookback_on_times_that_are_text(catalog, source, form):
    query = source.query(cursor="note", lookback=timedelta(minutes=10))
    for number, minute in enumerate((30, 20, 45, 35)):
        source.add((number, 0, form.format(minute)))
        table = made(catalog, query)
    source.assert_equals(table)
    with pytest.raises(InvalidArgument, match="a timedelta for times"):
        table.append(source.query(cursor="note", lookback=5))


def test_text_is_ordered_by_the_databases_collation(table, source):
    source.run("DROP TABLE t; CREATE TABLE t (id INTEGER, at INTEGER, note TEXT COLLATE NOCASE)")
    for new in (["a", "B"], ["b"], ["C"], ["c", "d'"], ["D'", "E"]):
        source.add(*((0, 0, note) for note in new))
        table.append(source.query(cursor="note"))
    source.assert_equals(table)


def test_a_merge_follows_a_value_that_changes_back(table, source):
    source.add((1, 5, "a"))
    for note in "aba":
        source.run(f"UPDATE t SET note = '{note}'")
        table.merge(source.query(), on=["id"])
        source.assert_equals(table)


def test_an_append_remembers_a_row_that_was_out_of_sight(table, source, caplog):
    source.add((1, 5, "a"), (2, 5, "b"))
    table.append(source.query())
    source.run("UPDATE t SET id = 3, note = 'c' WHERE id = 2")
    table.append(source.query())
    assert "1 new row(s) have the same 'at' as rows that are gone" in caplog.text
    source.add((2, 5, "b"))
    assert table.append(source.query()).snapshot_id is None
    source.assert_equals(table)


def test_an_append_refuses_a_row_that_changed_without_its_cursor(table, source):
    source.add((1, 5, "a"), (2, 5, "b"))
    query = source.query(cursor="id", lookback=5)
    table.append(query)
    source.run("UPDATE t SET note = 'c' WHERE id = 1; INSERT INTO t VALUES (3, 5, 'd')")
    with pytest.raises(UnsafeOperation, match=r"1 row\(s\) .* changed without their cursor"):
        table.append(query)
    table.merge(query, on=["id"])
    source.assert_equals(table)


def test_an_append_refuses_a_value_that_differs_in_every_run(table, source):
    source.add((1, 5, "a"), (2, 5, "b"))
    query = source.query("SELECT id, at, hex(randomblob(9)) AS note FROM t")
    table.append(query)
    with pytest.raises(UnsafeOperation, match=r"such as now\(\)"):
        table.append(query)


def test_an_append_takes_each_version_that_moves_the_cursor(table, source, caplog):
    source.add((1, 5, "a"))
    table.append(source.query(lookback=9))
    source.run("UPDATE t SET at = 6")
    table.append(source.query(lookback=9))
    assert judged(table) == [(1, 5, "a"), (1, 6, "a")] and not caplog.records


def test_a_new_column_doubles_nothing(table, source):
    source.add((1, 5, "a"))
    table.append(source.query())
    source.run("ALTER TABLE t ADD COLUMN size INTEGER DEFAULT 7")
    assert table.append(source.query(), evolve_schema=True).snapshot_id is None
    for number in (2, 3):
        source.run(f"INSERT INTO t VALUES ({number}, 5, 'b', 8)")
        table.append(source.query(), evolve_schema=True)
    assert judged(table) == [(1, 5, "a", None), (2, 5, "b", 8), (3, 5, "b", 8)]


def test_a_lost_column_stops_an_append_but_not_a_merge(table, source):
    source.add((1, 5, "a"))
    table.append(source.query())
    source.run("ALTER TABLE t DROP COLUMN note; INSERT INTO t VALUES (2, 5)")
    with pytest.raises(UnsafeOperation, match="lost a column.*Reload the whole table"):
        table.append(source.query())
    table.merge(source.query(), on=["id"])
    assert judged(table) == [(1, 5, "a"), (2, 5, None)]


def test_a_null_cursor_is_refused_in_every_run(table, source):
    for earlier in (0, 1):
        source.add((1, 5 + earlier, "a"), (2, None, "b"))
        with pytest.raises(InvalidRows, match="cursor 'at' is null"):
            table.append(source.query())
        assert len(snapshots_of(table)) == earlier
        source.run("DELETE FROM t WHERE at IS NULL")
        table.append(source.query())
    source.assert_equals(table)


def test_a_counter_that_went_back_is_refused_and_a_clock_reported(catalog, table, source, caplog):
    source.add((1, 1, "2026-01-01"), (2, 9, "2026-01-09"))
    table.append(source.query())
    by_time = made(catalog, source.query(cursor="note"))
    source.run("DELETE FROM t WHERE id = 2")
    assert by_time.append(source.query(cursor="note")).snapshot_id is None
    assert "restored" in caplog.text
    source.add((3, 2, "2026-01-10"))
    with pytest.raises(UnsafeOperation, match="is 2, but the table has already loaded up to at least 9"):
        table.append(source.query())
    table.overwrite(source.query())
    source.add((4, 3, "2026-01-11"))
    table.append(source.query())
    source.assert_equals(table)


def test_a_cursor_in_the_future_is_reported(table, source, caplog):
    source.add((1, 1, "2999-01-01"))
    table.append(source.query(cursor="note"))
    assert "in the future" in caplog.text


def test_queries_share_no_position_and_an_edit_reloads_nothing(table, source):
    source.add((1, 9, "a"), (2, 3, "b"))
    first, second = "SELECT * FROM t WHERE note = 'a'", "SELECT * FROM t WHERE note = 'b'"
    table.append(source.query(first))
    assert table.append(source.query(first.replace(" ", "\n  "))).snapshot_id is None
    with pytest.raises(InvalidArgument, match="a position of its own with name") as refusal:
        table.append(source.query(second))
    table.append(source.query(second, name="second"))
    source.add((3, 9, "c"))
    edited, stored = "SELECT * FROM t WHERE note <> 'b'", refusal.value.remedy.settings[1].value
    with pytest.raises(UnsafeOperation, match="cursor is now 'id'"):
        table.append(source.query(edited, cursor="id", continues=stored))
    table.append(source.query(edited, continues=stored))
    assert table.append(source.query(edited)).snapshot_id is None
    source.assert_equals(table)


@pytest.mark.parametrize("ties", [2, 200])
def test_the_position_goes_with_the_tables_history(table, source, ties):
    def grow():
        source.add(*[(len(snapshots_of(table)), 5, "tie")] * ties)

    query = source.query()
    grow()
    first = table.append(query).snapshot_id
    grow()
    table.append(query)
    table.rollback(first)
    assert table.append(query, run=Run("second")).added_rows == ties
    table.undo(Run("second"))
    with pytest.raises(AuditFailed) as failure:
        table.append(query, audit=lambda staged: False)
    table.drop_branch(failure.value.branch)
    assert table.append(query, branch="staging").added_rows == ties
    table.publish("staging")
    table.drop_branch("staging")
    assert table.append(query).snapshot_id is None
    table.compact()
    table.expire_snapshots(NOW)
    grow()
    assert table.append(query, audit=lambda staged: True).added_rows == ties
    source.assert_equals(table)


@pytest.mark.parametrize("ties", [2, 200])
def test_the_loser_of_a_race_loads_what_the_winner_left(catalog, table, source, ties):
    source.add(*[(1, 5, "tie")] * ties)

    def overtaken(*arguments):
        monkeypatch.undo()
        source.add((1, 5, "tie"))
        catalog.load_table("db.t").append(source.query())
        source.add((2, 5, "later"))
        return loaded.keep(*arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("iceberg_orchestrate.ingest.databases.readings.keep", overtaken)
        assert table.append(source.query()).added_rows == 1
    source.assert_equals(table)


def test_a_companion_loses_only_the_batches_that_nothing_can_name(catalog, table, source, monkeypatch):
    def batches_after_a_load():
        source.add(*[(1, 5, "tie")] * 100)
        table.append(source.query())
        (name,) = [name for name in catalog.list_tables("db") if "__state_" in str(name)]
        return catalog.load_table(name), len(set(pyiceberg_rows(catalog.load_table(name))["_batch"].to_pylist()))

    batches_after_a_load()
    table.create_branch("old")
    for _ in range(3):
        batches_after_a_load()
    table.expire_snapshots(NOW)
    assert batches_after_a_load()[1] == 5, "another loader may be about to name one"
    monkeypatch.setattr(loaded, "_GRACE_MS", 0)
    companion, count = batches_after_a_load()
    assert count == 5, "the branch's, the two that the oldest snapshot names, and two newer"
    assert table.append(source.query(), branch="old").added_rows == 500
    source.assert_equals(table)
    assert all(len(text) < 1000 for text in metadata_of(table).properties.values())

    companion.delete("true")
    with pytest.raises(UnsafeOperation, match="dropped, renamed or changed"):
        table.append(source.query())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sql": "SELECT * FROM gone"}, QueryFailed, "no such table"),
        ({"sql": "SELECT id, at, note AS id FROM t"}, SchemaMismatch, "'id' twice"),
        ({"cursor": "AT"}, UnknownColumn, "Did you mean 'at'"),
        ({"cursor": None, "lookback": 1}, InvalidArgument, "Give cursor"),
        ({"lookback": -1}, InvalidArgument, "0 or more"),
        ({"parameters": "x"}, InvalidArgument, "a dict or a list"),
    ],
)
def test_mistakes_are_named(table, source, options, error, message):
    with pytest.raises(error, match=message):
        table.append(source.query(**options))


def test_a_cursor_cannot_delete_what_is_missing(table, source):
    with pytest.raises(InvalidArgument, match="deleted as missing"):
        table.merge(source.query(), on=["id"], delete_missing=True)


def test_no_password_is_shown(table, caplog):
    def refuse():
        raise OSError("login as scott with hunter2 failed")

    caplog.set_level(logging.DEBUG)
    sources = ["scott:hunter2", "postgresql://scott:x@hunter2@127.0.0.1/db", "nothing://scott:hunter2@127.0.0.1/db"]
    sources.append(SimpleNamespace(password="hunter2", get_hook=lambda: SimpleNamespace(get_conn=refuse)))
    for each in sources:
        with pytest.raises((InvalidArgument, ConfigurationError, QueryFailed)) as failure:
            table.append(Query(each, "SELECT 1"))
        assert failure.value.__context__ is None
        assert "hunter2" not in "".join(traceback.format_exception(failure.value)) + caplog.text
    assert "hunter2" not in repr(Query(sa.engine.make_url("mysql://scott@127.0.0.1/db?password=hunter2"), "SELECT 1"))
