"""Query on a real PostgreSQL, with and without ADBC. DuckDB reads the tables, and PostgreSQL compares the values."""

import sys
import traceback
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import psycopg
import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidRows, Query, QueryFailed, SchemaMismatch
from iceberg_orchestrate.ingest.databases.postgres import Postgres
from iceberg_orchestrate.spec.arrow_versions import UUID
from tests.engines.databases.following import follow_while_written, made
from tests.support import duckdb_query, rows

STRING, MOMENT = "string", "timestamp[us, tz=UTC]"
# A column's type, its type in the table, and values.
TYPES = [
    ("boolean", "bool", "t", "f"),
    ("smallint", "int32", "-32768", "1"),
    ("integer", "int32", "2147483647", "0"),
    ("bigint", "int64", "-9223372036854775808", "9007199254740993"),
    ("oid", "int64", "4294967295", "1"),
    ("real", "float", "7.038531e-26", "NaN"),
    ("double precision", "double", "0.30000000000000004", "-Infinity"),
    ("numeric(12, 2)", "decimal128(12, 2)", "-9999999999.99", "0"),
    ("numeric(3, -2)", "decimal128(5, 0)", "12300", "0"),
    ("numeric(2, 4)", "decimal128(4, 4)", "0.0012", "0"),
    (
        "numeric",
        "decimal128(38, 18)",
        "99999999999999999999.000000000000000001",
        "1.500000000000000000000000000000000000000000",
    ),
    ("numeric(60, 10)", STRING, "1" * 50 + ".5", "NaN"),
    ("money", "decimal128(19, 2)", "-92233720368547758.08", "1000.5"),
    ("text", STRING, 'é\n"😀\\N', ""),
    ("char(4)", STRING, "a", "abcd"),
    ("bytea", "binary", "\\x00ff", ""),
    ("uuid", str(UUID), "00112233-4455-6677-8899-aabbccddee00", "00000000-0000-0000-0000-000000000000"),
    ("date", "date32[day]", "0044-03-15 BC", "12026-01-01"),
    ("time", "time64[us]", "23:59:59.999999", "00:00"),
    ("timetz", STRING, "12:00:00.5+05:30", "24:00-08"),
    ("timestamp", "timestamp[us]", "1969-12-31 23:59:59.999999", "9999-12-31"),
    ("timestamptz", MOMENT, "2026-11-01 01:30-04", "2026-11-01 01:30-05"),
    ("interval", STRING, "1 year 2 mons -3 days 04:05:06.000007", "30 days"),
    ("json", STRING, '{"a": 1,  "a": 1e400}', "null"),
    ("jsonb", STRING, '{"a": [0.10000000000000000001]}', "{}"),
    ("xml", STRING, "<a>b</a>", "c"),
    ("inet", STRING, "10.0.0.1", "::1/64"),
    ("macaddr", STRING, "08:00:2b:01:02:03", "00:00:00:00:00:00"),
    ("varbit", STRING, "00101", ""),
    ("point", STRING, "(0.1,2)", "(0,0)"),
    ("tstzrange", STRING, "[2026-01-01,infinity)", "empty"),
    ("int4multirange", STRING, "{[1,3),[5,9)}", "{}"),
    ("mood", STRING, "sad", "glad"),
    ("pair", STRING, '(1,"a b")', "(,)"),
    ("price", "decimal128(6, 2)", "1.25", "0"),
    ("integer[]", "list<element: int32>", "{1,NULL,-3}", "{}"),
    ("boolean[]", "list<element: bool>", "{t,NULL,f}", "{}"),
    ("text[]", "list<element: string>", '{"NULL",NULL,"","a,\\"b"}', "{}"),
    ("float8[][]", "list<element: list<element: double>>", "{{1,2,3},{4,NULL,0.1}}", "{}"),
    ("numeric(5, 1)[]", "list<element: decimal128(5, 1)>", "{1.5,NULL}", "{}"),
    ("price[]", "list<element: decimal128(6, 2)>", "{1.25}", "{}"),
    ("money[]", "list<element: decimal128(19, 2)>", "{1000.25}", "{}"),
    ("uuid[]", f"list<element: {UUID}>", "{00112233-4455-6677-8899-aabbccddeeff,NULL}", "{}"),
    ("timestamptz[]", f"list<element: {MOMENT}>", '{"2026-03-01 12:00+02"}', "{NULL}"),
    ("mood[]", "list<element: string>", "{sad,glad}", "{}"),
    ("jsonb[]", "list<element: string>", '{"{\\"a\\": 1}"}', "{}"),
]
COLUMNS = ", ".join(f"c{number}" for number in range(len(TYPES)))
VALUES = [[entry[2] for entry in TYPES], [entry[3] for entry in TYPES], [None] * len(TYPES)]
INSERT = f"INSERT INTO everything (id, {COLUMNS}) VALUES (%s{', %s' * len(TYPES)})"


@pytest.fixture
def database(postgres):
    with psycopg.connect(postgres, autocommit=True) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        yield connection


@pytest.fixture(params=["adbc", "psycopg"])
def url(request, postgres, database, monkeypatch):
    if request.param == "adbc":
        calls, through_adbc = [], Postgres._through_adbc
        monkeypatch.setattr(Postgres, "_through_adbc", lambda *given: calls.append(1) or through_adbc(*given))
        yield postgres
        assert calls
    else:
        without_adbc(monkeypatch)
        yield postgres


def without_adbc(monkeypatch):
    monkeypatch.setitem(sys.modules, "adbc_driver_postgresql.dbapi", None)


def create_everything(database):
    columns = ", ".join(f"c{number} {entry[0]}" for number, entry in enumerate(TYPES))
    database.execute(
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TYPE pair AS (a int, b text);"
        "CREATE DOMAIN price AS numeric(6, 2);"
        f"CREATE TABLE everything (id int PRIMARY KEY, changed timestamptz(1) DEFAULT now(), {columns})"
    )
    for number, values in enumerate(VALUES):
        database.execute(INSERT, [number, *values])


def assert_equal(database, table, name="everything"):
    """The table's values go back as text, into columns of the source's types."""

    def as_text(field):
        if pa.types.is_binary(field.type):
            return f"'\\x' || hex({field.name})"
        if str(field.type).startswith("date"):
            return f"replace({field.name}::varchar, '(BC)', 'BC')"
        if pa.types.is_list(field.type):
            return (
                field.name
                if pa.types.is_string(field.type.value_type)
                else f"translate({field.name}::varchar, '[]''', '{{}}\"')"
            )
        return f"{field.name}::varchar"

    found = duckdb_query(table, f"SELECT {', '.join(map(as_text, table.schema))} FROM t")
    database.execute(f"DROP TABLE IF EXISTS back; CREATE TABLE back (LIKE {name})")
    with database.cursor().copy("COPY back FROM STDIN") as copy:
        for row in zip(*(column.to_pylist() for column in found.columns), strict=True):
            copy.write_row(row)
    unscaled = {f"c{number}" for number, entry in enumerate(TYPES) if entry[0] == "numeric"}
    texts = ", ".join(f"trim_scale({name})" if name in unscaled else f"{name}::text" for name in table.schema.names)
    source, back = (database.execute(f"SELECT {texts} FROM {each} ORDER BY id").fetchall() for each in (name, "back"))
    assert back == source


def test_every_type_is_kept(catalog, database, url):
    create_everything(database)
    for name, where in (("db.none", "false"), ("db.nulls", "id = 2"), ("db.all", "true")):
        table = made(catalog, Query(url, f"SELECT * FROM everything WHERE {where}"), name)
        assert [str(kind) for kind in table.schema.types] == ["int32", MOMENT, *(entry[1] for entry in TYPES)]
    assert_equal(database, table)


def test_a_table_is_followed_while_it_is_written(catalog, database, postgres, url):
    create_everything(database)
    database.execute("CREATE TABLE events (id int, at timestamptz(0) DEFAULT now())")
    late = timedelta(seconds=10)
    changes = Query(url, "SELECT * FROM everything", cursor="changed", lookback=late)
    events = Query(url, "SELECT * FROM events", cursor="at", lookback=late)
    copy, log = made(catalog, changes, "db.copy"), made(catalog, events, "db.log")

    def change(cursor, number, chance):
        cursor.execute(INSERT, [number, *chance.choice(VALUES)])
        cursor.execute("UPDATE everything SET c2 = %s, changed = now() WHERE id = %s", [number % 2, number - 9])
        cursor.execute("INSERT INTO events (id) VALUES (%s)", [number % 3])

    def load():
        copy.merge(changes, on=["id"])
        log.append(events)

    follow_while_written(lambda: psycopg.connect(postgres), change, load, [copy, log], seconds=2)
    assert_equal(database, copy)
    assert sorted(rows(duckdb_query(log))) == sorted(database.execute("SELECT * FROM events"))
    assert len(rows(log)) > 10


def test_a_change_of_driver_or_of_width_doubles_nothing(catalog, database, postgres, monkeypatch):
    create_everything(database)
    query = Query(postgres, "SELECT *, 1 AS tie FROM everything", cursor="tie")
    table = made(catalog, query)
    without_adbc(monkeypatch)
    database.execute("ALTER TABLE everything ALTER c2 TYPE bigint, ALTER c7 TYPE numeric(20, 4)")
    assert table.append(query).snapshot_id is None


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("'NaN'::numeric(5, 2)", "NaN"),
        ("'-Infinity'::numeric", "-Infinity"),
        ("1 / 3::numeric", "0.33333333333333333333"),
        ("1e60::numeric", "1000000"),
        ("'infinity'::timestamptz", "infinity"),
        ("'-infinity'::date", "-infinity"),
        ("'24:00'::time", "24:00:00"),
        ("'{{1},{2}}'::int[]", r"of an array\[1:2\]\[1:1\]"),
        ("'[0:1]={1,2}'::int[]", r"of an array\[0:1\]"),
    ],
)
def test_a_value_that_cannot_be_kept_is_named(catalog, database, postgres, value, shown):
    with pytest.raises(SchemaMismatch, match=f"'odd' has the value {shown}.*cast the column to text"):
        made(catalog, Query(postgres, f"SELECT {value} AS odd"))
    table = catalog.create_table("db.text", pa.schema({"odd": pa.string()}))
    table.append(Query(postgres, f"SELECT {value} AS odd"))
    assert rows(duckdb_query(table)) == list(database.execute(f"SELECT ({value})::text").fetchone())


def test_cursors_of_many_types_are_compared_by_the_database(catalog, database, url):
    database.execute("CREATE TYPE mood AS ENUM ('sad', 'glad', 'elated')")
    steps = {
        'text COLLATE "und-x-icu"': ("a", "B", "c'; --"),
        "char(3)": ("ab", "ac", "ad"),
        "mood": ("sad", "glad", "elated"),
        "real": ("0.1", "0.7", "1.1"),
        "numeric": ("1e-30", "1.5", "1e30"),
        "uuid": [f"{digit}0000000-0000-0000-0000-000000000000" for digit in "08f"],
        "timestamptz": ("2026-11-01 01:30-04", "2026-11-01 01:10-05", "2026-11-01 01:10:00.000001-05"),
    }
    for number, (kind, values) in enumerate(steps.items()):
        database.execute(f"CREATE TABLE t{number} (id serial, at {kind})")
        wanted = pa.schema({"id": pa.int32(), "at": pa.string()})
        table = catalog.create_table(f"db.t{number}", wanted)
        for pair in (values[:2], values[1:], values[2:]):
            database.execute(f"INSERT INTO t{number} (at) VALUES (%s), (%s)", [pair[0], pair[-1]])
            table.append(Query(url, f"SELECT * FROM t{number}", cursor="at"))
        assert rows(duckdb_query(table), "id") == [1, 2, 3, 4, 5, 6], kind


def test_the_users_text_stays_text(catalog, database, url):
    database.execute("CREATE TABLE t (id int)")
    template = """SELECT id AS "%s ""a"":b?", $x$;%$x$ || E'\\';' AS n FROM t
        WHERE '{}'::jsonb ? 'a' OR id > 0; -- it's"""
    bound = template.replace("%", "%%")
    queries = [(template, None), (bound.replace("> 0", "> %s"), [0]), (bound.replace("> 0", "> %(n)s"), {"n": 0})]
    for number in (1, 2):
        database.execute("INSERT INTO t VALUES (%s)", [number])
        tables = [
            made(catalog, Query(url, sql, cursor='%s "a":b?', parameters=parameters), f"db.t{index}")
            for index, (sql, parameters) in enumerate(queries)
        ]
    assert [rows(duckdb_query(table)) for table in tables] == [[(1, ";%';"), (2, ";%';")]] * 3
    database.execute("INSERT INTO t VALUES (NULL)")
    with pytest.raises(InvalidRows, match="is null"):
        made(catalog, Query(url, "SELECT id FROM t", cursor="id"), "db.null")


@pytest.mark.parametrize("fault", ["1 / (n - 60000)", "(n = 60000 AND pg_terminate_backend(pg_backend_pid()))::int"])
def test_a_failure_amid_the_rows_writes_nothing(catalog, url, fault):
    table = catalog.create_table("db.t", pa.schema({"v": pa.int32(), "pad": pa.string()}))
    with pytest.raises(QueryFailed):
        table.append(Query(url, f"SELECT {fault} AS v, repeat('x', 200) AS pad FROM generate_series(1, 70000) n"))
    assert table.snapshot() is None


def test_a_table_made_from_pythons_values_keeps_loading(catalog, database, url):
    sql = """
    SELECT {0} AS id, 0.1::real AS f, {0}.25::numeric AS n, 1.5::numeric(4, 1) AS fixed, 1000::money AS m,
        'a'::char(3) AS padded, '{{"a": {0}, "b": {{"c": [1.5]}}}}'::jsonb AS struct, '[1, 2]'::json AS list,
        'true'::jsonb AS flag, '{{{{1}},{{2}}}}'::int[] AS grid, ARRAY['{{"a": 1}}'::jsonb] AS documents,
        '00112233-4455-6677-8899-aabbccddeeff'::uuid AS u, timestamptz '2026-03-01 12:00+02' AS at, B'101' AS bits
    """

    def by_python(number):
        return database.cursor(row_factory=psycopg.rows.dict_row).execute(sql.format(number)).fetchall()

    old, new = (made(catalog, iter([by_python(1)]), name) for name in ("db.old", "db.new"))
    old.append(by_python(2))
    new.append(Query(url, sql.format(2)), evolve_schema=True)
    assert new.schema == old.schema and pa.types.is_struct(new.schema.field("struct").type)
    assert duckdb_query(new, "FROM t ORDER BY id") == duckdb_query(old, "FROM t ORDER BY id")

    new.merge(Query(url, """SELECT 2 AS id, '{"b": {}}'::jsonb AS struct"""), on=["id"])
    assert rows(duckdb_query(new, "SELECT struct, n FROM t WHERE id = 2")) == [
        ({"a": None, "b": {"c": None}}, Decimal("2.25"))
    ]


def test_no_password_is_shown_or_stored(catalog, database, postgres, caplog):
    url = postgres.replace("postgres@", "postgres:p%40ss%20w0rd@")
    table = made(catalog, Query(url, "SELECT 1 AS id", cursor="id"))
    assert table.append(Query(postgres, "SELECT 1 AS id", cursor="id")).snapshot_id is None, (
        "a new password is no new query"
    )
    with pytest.raises(QueryFailed, match="does not exist") as failure:
        table.append(Query(f"{url}_gone", "SELECT 1 AS id"))
    stored = Path(table.metadata_location.removeprefix("file://")).read_text()
    assert "w0rd" not in stored + caplog.text + "".join(traceback.format_exception(failure.value))
