"""Query on a real MariaDB, whose zone is New York's. DuckDB reads the tables."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pymysql
import pytest

from iceberg_orchestrate import Query, QueryFailed, SchemaMismatch
from tests.engines.databases.following import follow_while_written, made
from tests.support import duckdb_query, rows

UUID = str(uuid4())
# A column's type, its type in the table, a value as it is inserted (in UTC), and as it is expected.
TYPES = [
    ("tinyint(1)", "int32", "2", 2),
    ("mediumint unsigned", "int32", "16777215", 16777215),
    ("int", "int32", "-2147483648", -(2**31)),
    ("int(3) unsigned zerofill", "int64", "4294967295", 2**32 - 1),
    ("bigint", "int64", "-9223372036854775808", -(2**63)),
    ("bigint unsigned", "decimal128(20, 0)", "18446744073709551615", 2**64 - 1),
    ("year", "int32", "2026", 2026),
    ("decimal(12, 2)", "decimal128(12, 2)", "-9999999999.99", Decimal("-9999999999.99")),
    ("decimal(5, 5) unsigned", "decimal128(5, 5)", "0.99999", Decimal("0.99999")),
    ("decimal(65, 5)", "string", "1" * 60, "1" * 60 + ".00000"),
    ("float", "float", "1234567.875", 1234567.875),
    ("float(7, 2)", "float", "0.1", float(np.float32(0.1))),
    ("double", "double", "0.30000000000000004", 0.1 + 0.2),
    ("bit(9)", "binary", "b'100000001'", b"\1\1"),
    ("varchar(9) COLLATE utf8mb4_bin", "string", "'é😀'", "é😀"),
    ("text CHARACTER SET latin1", "string", "'é'", "é"),
    ("binary(2)", "binary", "x'ff'", b"\xff\0"),
    ("blob", "binary", "x'00ff'", b"\0\xff"),
    ("point", "binary", "point(0, 0)", bytes(4) + b"\1\1" + bytes(19)),
    ("enum('b', 'a')", "string", "'a'", "a"),
    ("set('a', 'b')", "string", "'b,a'", "a,b"),
    ("json", "string", """'{"a": 1.10}'""", '{"a": 1.10}'),
    ("uuid", "string", f"'{UUID}'", UUID),
    ("inet6", "string", "'::1'", "::1"),
    ("date", "date32[day]", "'0001-01-01'", date(1, 1, 1)),
    ("time(6)", "string", "'-838:59:58.5'", "-838:59:58.500000"),
    ("datetime(6)", "timestamp[us]", "'2026-03-08 02:30:00.000001'", datetime(2026, 3, 8, 2, 30, 0, 1)),
    (
        "timestamp(3) NULL",
        "timestamp[us, tz=UTC]",
        "'2026-11-01 06:30:00.5'",
        datetime(2026, 11, 1, 6, 30, 0, 500000, UTC),
    ),
]
INSERT = f"INSERT INTO everything VALUES (%s, now(), 0, {', '.join(entry[2] for entry in TYPES)})"
EXPECTED = tuple(entry[3] for entry in TYPES)


def connect(port, **options):
    return pymysql.connect(host="127.0.0.1", port=port, init_command="SET time_zone = '+00:00'", **options)


@pytest.fixture
def run(mariadb):
    def run(sql, *values):
        with connection.cursor() as cursor:
            cursor.execute(sql, values or None)
            return list(cursor.fetchall())

    with connect(mariadb, autocommit=True) as connection:
        for sql in ("DROP DATABASE IF EXISTS shop", "CREATE DATABASE shop", "USE shop"):
            run(sql)
        columns = ", ".join(f"c{number} {entry[0]}" for number, entry in enumerate(TYPES))
        run(f"CREATE TABLE everything (id int PRIMARY KEY, changed timestamp NULL, version int, {columns})")
        yield run


@pytest.fixture(params=["mysql", "mysql+mysqlconnector"])
def url(request, mariadb, run):
    return f"{request.param}://root@127.0.0.1:{mariadb}/shop?charset=utf8mb4&collation=utf8mb4_general_ci"


def declared(catalog, url, sql, name="db.t"):
    """An empty table, typed through PyMySQL, since MySQL's own connector does not tell a decimal's digits."""
    return made(catalog, Query(url.replace("+mysqlconnector", ""), f"{sql} WHERE false"), name)


def test_every_type_is_kept(catalog, run, url):
    run(INSERT, 1)
    run("INSERT INTO everything (id) VALUES (2)")
    for name, where in (("db.none", "false"), ("db.nulls", "id = 2"), ("db.all", "true")):
        if "connector" in url:
            declared(catalog, url, "SELECT * FROM everything", name)
        table = made(catalog, Query(url, f"SELECT * FROM everything WHERE {where}"), name)
        assert [str(kind) for kind in table.schema.types[3:]] == [entry[1] for entry in TYPES]
    assert [row[3:] for row in rows(duckdb_query(table))] == [EXPECTED, (None,) * len(TYPES)]


def test_a_table_is_followed_while_it_is_written(catalog, run, mariadb, url):
    run("CREATE TABLE events (id int, at datetime DEFAULT now())")
    late = timedelta(seconds=10)
    changes = Query(url, "SELECT * FROM everything", cursor="changed", lookback=late)
    events = Query(url, "SELECT * FROM events", cursor="at", lookback=late)
    copy, log = declared(catalog, url, changes.sql, "db.copy"), made(catalog, events, "db.log")

    def change(cursor, number, chance):
        cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute(INSERT, [number])
        cursor.execute("UPDATE everything SET version = %s, changed = now() WHERE id = %s", [number, number - 9])
        cursor.execute("INSERT INTO events (id) VALUES (%s)", [number % 3])

    def load():
        copy.merge(changes, on=["id"])
        log.append(events)

    follow_while_written(lambda: connect(mariadb, database="shop"), change, load, [copy, log], seconds=14)
    found = run("SELECT id, changed, version FROM everything ORDER BY id")
    assert rows(duckdb_query(copy)) == [(key, at.replace(tzinfo=UTC), n, *EXPECTED) for key, at, n in found]
    assert rows(duckdb_query(log), "id", "at") == rows(
        pa.table(list(zip(*run("SELECT * FROM events"), strict=True)), "ab")
    )
    assert len(found) > 100


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("timestamp NULL", ("2026-11-01 05:50", "2026-11-01 06:10", "2026-11-01 06:55")),  # 01:50, 01:10 and 01:55
        ("datetime(6)", ("2026-01-01", "2026-01-01 00:00:00.000001", "2026-01-02")),
        ("varchar(9) COLLATE utf8mb4_unicode_ci", ("a", "B", "c'\\ %s")),
        ("varbinary(2)", (b"\1", b"\x7f", b"\xff")),
        ("float", ("0.1", "0.7", "1.1")),
        ("time", ("9:00", "20:00", "100:00")),
        ("bigint unsigned", (2**64 - 3, 2**64 - 2, 2**64 - 1)),
        ("decimal(65, 30)", ("1", "1." + "0" * 29 + "1", "2")),
    ],
)
def test_cursors_of_many_types_are_compared_by_the_database(catalog, run, url, kind, values):
    run(f"CREATE TABLE t (id int AUTO_INCREMENT PRIMARY KEY, at {kind})")
    declared(catalog, url, "SELECT * FROM t")
    for value in (values[0], values[0], values[1], values[1], values[2], values[2]):
        run("INSERT INTO t (at) VALUES (%s)", value)
        table = made(catalog, Query(url, "SELECT * FROM t", cursor="at"))
    assert rows(duckdb_query(table), "id") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("place", "parameters"), [("0", None), ("%s", [0]), ("%(n)s", {"n": 0})])
def test_the_users_text_stays_text(catalog, run, url, place, parameters):
    percent = "%%" if parameters and "connector" not in url else "%"
    sql = f"SELECT id AS `a ``{percent} :b?`, '{percent}\\';' AS n FROM everything WHERE id > {place}; # it's all"
    for number in (1, 2):
        run(INSERT, number)
        table = made(catalog, Query(url, sql, cursor="a `% :b?", parameters=parameters))
    assert rows(duckdb_query(table)) == [(1, "%';"), (2, "%';")]


@pytest.mark.parametrize("kind", ["date", "datetime", "timestamp NULL"])
def test_a_zero_date_is_named(catalog, run, url, kind):
    run(f"CREATE TABLE t (odd {kind})")
    run("INSERT INTO t VALUES ('2026-01-01'), ('0000-00-00')")
    with pytest.raises(SchemaMismatch, match="'odd' has the value 0000-00-00.*nullif"):
        made(catalog, Query(url, "SELECT * FROM t"))


def test_a_table_made_from_pythons_values_keeps_loading(catalog, run, mariadb, url):
    run("CREATE TABLE t (id int, f float, n decimal(50, 2), big bigint unsigned, at timestamp NULL, b bit(3))")
    run("INSERT INTO t VALUES (1, 0.1, 1.25, 7, '2026-03-01 12:00', 5)")
    with pymysql.connect(host="127.0.0.1", port=mariadb, cursorclass=pymysql.cursors.DictCursor) as connection:
        cursor = connection.cursor()
        cursor.execute("SELECT * FROM shop.t")
        table = made(catalog, iter([cursor.fetchall()]))
    table.append(Query(url, "SELECT * FROM t"))
    assert rows(duckdb_query(table)) == [(1, 0.1, Decimal("1.25"), 7, datetime(2026, 3, 1, 7), b"\5")] * 2


def test_values_take_a_declared_type_if_they_fit(catalog, url):
    table = catalog.create_table("db.t", pa.schema({"flag": pa.bool_(), "at": pa.time64("us")}))
    table.append(Query(url, "SELECT 1 AS flag, time '23:59:59.5' AS at"))
    for sql in ("SELECT 2 AS flag", "SELECT time '24:00:00' AS at"):
        with pytest.raises(SchemaMismatch, match="cannot hold"):
            table.append(Query(url, sql))
    assert rows(duckdb_query(table)) == [(True, time(23, 59, 59, 500000))]


def test_a_statement_that_is_no_subquery_and_mistakes(catalog, url):
    assert rows(duckdb_query(made(catalog, Query(url, "SHOW TABLES")))) == ["everything"]
    with pytest.raises(SchemaMismatch, match="'id' twice"):
        made(catalog, Query(url, "SELECT id, id FROM everything"))
    with pytest.raises(QueryFailed, match="doesn't exist"):
        made(catalog, Query(url, "SELECT * FROM gone"))
