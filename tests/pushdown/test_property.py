"""A lazy query gives what the same engine gives on the whole table, for drawn tables and filters.

PUSHDOWN_TABLES sets the number of tables, PUSHDOWN_QUERIES the queries of each, and PUSHDOWN_SEED the first seed.
"""

import math
import operator
import os
import random
import uuid
from collections import Counter
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import duckdb
import polars as pl
import pyarrow as pa
import pytest

from iceberg_orchestrate import col
from iceberg_orchestrate.spec.arrow_versions import UUID

FIRST = int(os.environ.get("PUSHDOWN_SEED", 0))
SEEDS = range(FIRST, FIRST + int(os.environ.get("PUSHDOWN_TABLES", 1)))
QUERIES = int(os.environ.get("PUSHDOWN_QUERIES", 40))
NOON = datetime(2026, 3, 8, 12)
MOMENTS = [datetime(1969, 12, 31, 23, 59, 59, 999999), *(NOON + timedelta(hours=n) for n in (-12, -5, 0, 12, 40))]
NANOS = [-1001, -1000, -1, 0, 1, 999, 1000, 1001, 2000, 86_400 * 10**9]
FLOATS = [-math.inf, -1.5, -0.0, 0.0, 0.1, 1.0, 2.0**24, math.inf, math.nan]
COLUMNS = {
    "i": (pa.int32(), [-(2**31), -1, 0, 1, 2, 7, 2**31 - 1]),
    "l": (pa.int64(), [-5, 0, 1, 2**53, 2**53 + 1, 2**63 - 1]),
    "f": (pa.float32(), FLOATS),
    "x": (pa.float64(), FLOATS),
    "m": (pa.decimal128(9, 2), [Decimal(text) for text in ("-1.25", "0.00", "1.00", "1.23", "1.24", "9999999.99")]),
    "s": (pa.string(), ["", "A", "a", "ab", "a" * 20, "a" * 20 + "b", "b", "é", "\U0001f600"]),
    "y": (pa.binary(), [b"", b"\x00", b"a", b"\xff"]),
    "g": (pa.binary(2), [b"\x00\x00", b"ab", b"\xff\x00"]),
    "b": (pa.bool_(), [False, True]),
    "d": (pa.date32(), [date(1, 1, 1), date(1969, 12, 31), date(2026, 3, 8), date(2026, 3, 9), date(9999, 12, 31)]),
    "c": (pa.time64("us"), [time(0), time(0, 0, 0, 1), time(12), time(23, 59)]),
    "t": (pa.timestamp("us"), MOMENTS),
    "z": (pa.timestamp("us", "UTC"), [moment.replace(tzinfo=UTC) for moment in MOMENTS]),
    "n": (pa.timestamp("ns"), NANOS),
    "nz": (pa.timestamp("ns", "UTC"), NANOS),
    "u": (UUID, [bytes([first]) * 16 for first in (0, 1, 127, 128, 255)]),
    "r": (pa.struct({"k": pa.int64()}), [{"k": None}, {"k": 0}, {"k": 1}, {"k": 5}]),
}
SCHEMA = pa.schema({"id": pa.int64()} | {name: kind for name, (kind, _) in COLUMNS.items()})
PARTITIONS = ["b", "x", "bucket(2, i)", "truncate(1, s)", "day(z)", "month(t)", "d", "day(n)", "bucket(2, u)", "m"]
SIGNS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "!=": operator.ne}
# Values of another type than the column's, which each engine casts in its own way.
OTHERS = {
    **dict.fromkeys(("i", "l", "r"), (0.5, 1.0, 2**40, float(2**53), Decimal("1.5"))),
    **dict.fromkeys(("f", "x"), (0, 1, 2**24 + 1, 0.10000000149011612, 1e300)),
    "m": (1, 1.23, Decimal("1.235"), Decimal("1.2"), 10**12),
    "d": (NOON, datetime(2026, 3, 8)),
    "t": (date(2026, 3, 8),),
    "n": (datetime(1970, 1, 1), datetime(1970, 1, 1, 0, 0, 0, 1), datetime(1969, 12, 31, 23, 59, 59, 999999)),
    "nz": (datetime(1970, 1, 1, tzinfo=UTC), datetime(1970, 1, 1, 0, 0, 0, 1, UTC)),
}


def drawn_scan(catalog, draw):
    """Few values in each file and row group, so that statistics rule out many of them."""
    properties = {"write.parquet.row-group-limit": 3, "write.delete.mode": draw.choice(["merge-on-read"] * 3 + [None])}
    properties = {key: value for key, value in properties.items() if value}
    table = catalog.create_table("db.t", SCHEMA, draw.sample(PARTITIONS, draw.randint(0, 1)), None, properties, 3)
    for start in range(0, 32, 8):
        columns = {"id": range(start, start + 8)}
        for name, (_, values) in COLUMNS.items():
            columns[name] = draw.choices(draw.sample([*values, None], draw.randint(1, 3)), k=8)
        table.append(pa.table(columns, SCHEMA))
    table.delete(col("id").isin(draw.sample(range(32), 5)))
    if draw.random() < 0.5:  # two columns swap their names, so the files' names and statistics mislead
        for old, new in (("i", "spare"), ("l", "i"), ("spare", "l")):
            table.rename_column(old, new)
    return table.scan(*draw.choice([(), (), ("id != 9",)]), limit=draw.choice([None] * 5 + [20]))


def drawn_value(draw, name):
    if name in OTHERS and draw.random() < 0.3:
        return draw.choice(OTHERS[name])
    value = draw.choice(COLUMNS[name][1])
    return (value["k"] or 0) if name == "r" else value


def polars_filter(draw, depth=2):
    if depth and draw.random() < 0.55:
        left, right = polars_filter(draw, depth - 1), polars_filter(draw, depth - 1)
        return draw.choice([left & right, left | right, ~left, ~(left & right), ~(left | right), left ^ right])
    name = draw.choice([*COLUMNS, "f", "x"])
    column = pl.col(name).struct.field("k") if name == "r" else pl.col(name)
    in_nanoseconds = pl.Datetime("ns", "UTC" if name == "nz" else None)

    def literal():
        value = drawn_value(draw, name)
        if name == "z" and draw.random() < 0.3:
            return pl.lit(value).dt.convert_time_zone("America/New_York")
        return pl.lit(value).cast(in_nanoseconds) if name[0] == "n" and isinstance(value, int) else pl.lit(value)

    def one_of():
        values = draw.choices(COLUMNS[name][1] + [None] * (draw.random() < 0.2), k=draw.randint(0, 3))
        values = [value and value["k"] for value in values] if name == "r" else values
        return column.is_in(pl.Series(values, dtype=in_nanoseconds).implode() if name[0] == "n" else values)

    sign = draw.choice(list(SIGNS.values()))
    forms = [lambda: sign(column, literal())] * 4 + [one_of, one_of, column.is_null, column.is_not_null]
    forms += [lambda: sign(literal(), column), lambda: column.ne_missing(literal())]
    forms += [lambda: column.is_between(literal(), literal(), draw.choice(["both", "left", "right", "none"]))]
    forms += {
        "f": [column.is_nan, column.is_not_nan],
        "x": [column.is_nan, lambda: sign(column.cast(pl.Float32), 0.1)],
        "l": [lambda: sign(column.cast(pl.Int8, strict=False), 1)],
        "s": [lambda: column.str.starts_with(literal()), lambda: column.str.to_lowercase() == "a"],
        "b": [lambda: column],
        "z": [lambda: sign(column.dt.convert_time_zone("Asia/Tokyo").dt.date(), date(2026, 3, 9))],
    }.get(name, []) * 2
    return draw.choice(forms)()


def sql_literal(draw, name):
    value = drawn_value(draw, name)
    if name == "u":
        return f"'{uuid.UUID(bytes=value)}'"
    if name[0] == "n" and isinstance(value, int):
        return "'" + pa.scalar(value, pa.timestamp("ns")).cast(pa.string()).as_py() + "Z'"[name == "n" :]
    if isinstance(value, bytes):
        return "'" + "".join(f"\\x{byte:02x}" for byte in value) + "'::blob"
    if isinstance(value, float):
        return f"'{value}'::{draw.choice(['double', 'float']) if abs(value) != 1e300 else 'double'}"
    if isinstance(value, date) and draw.random() < 0.1:
        return draw.choice(["'infinity'", "'-infinity'"])
    return f"'{value}'" if isinstance(value, str | date | time) else str(value)


def sql_filter(draw, depth=2, name=None):
    if depth and draw.random() < 0.55:
        name = name or draw.choice([None, draw.choice(list(COLUMNS))])  # DuckDB pushes an OR only within one column
        left, right = sql_filter(draw, depth - 1, name), sql_filter(draw, depth - 1, name)
        return draw.choice([f"({left} and {right})"] * 2 + [f"({left} or {right})", f"not ({left})"])
    name = name or draw.choice([*COLUMNS, "f", "x"])
    column, sign = "r.k" if name == "r" else draw.choice([name, name.upper()]), draw.choice(list(SIGNS))
    one, two, three = (sql_literal(draw, name) for _ in range(3))
    forms = [f"{column} {sign} {one}"] * 4 + [f"{column} in ({one}, {two}, {three})", f"{column} in ({one}, null)"]
    forms += [f"{column} not in ({one}, {two})", f"{column} between {one} and {two}", f"{column} is null"]
    forms += [f"{column} is not null", f"{column} is distinct from {one}"]
    forms += {
        "s": [f"s collate nocase {sign} {one}", "s like 'a%'", "s ilike 'a%'"],
        "x": ["isnan(x)"],
        "b": ["b"],
        "t": [f"t::date {sign} '2026-03-08'"],
        "z": [f"z::date {sign} '2026-03-08'", f"z {sign} '2026-03-08 03:00'"],
    }.get(name, []) * 2
    return draw.choice(forms)


def sql_query(draw):
    where, key = sql_filter(draw), draw.choice([name.replace("r", "r.k") for name in COLUMNS])
    order = f"{key} {draw.choice(['asc', 'desc'])} nulls {draw.choice(['first', 'last'])}"
    join = draw.choice(["join", "semi join", "left join", "anti join"])
    few = f"(select {key} as k from t where id % 8 = {draw.randrange(8)})"
    return draw.choice(
        [
            *[f"select id from t where {where}"] * 4,
            f"select count(*) from t where {where}",
            f"select id from t order by {order}, id limit 3",
            f"select id from t {join} {few} on {key} {draw.choice(['=', '=', '<=', '>', 'is not distinct from'])} k",
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_lazy_queries_give_what_the_whole_table_gives(catalog, seed):
    draw = random.Random(seed)
    scan = drawn_scan(catalog, draw)
    assert compared_with_polars(scan, draw) > QUERIES / 3
    assert compared_with_duckdb(scan, draw) > QUERIES / 3


def compared_with_polars(scan, draw):
    whole, lazy, compared = scan.to_polars().lazy(), scan.to_lazy_polars(), 0
    for _ in range(QUERIES):
        where, count = polars_filter(draw), draw.randrange(20)
        query = draw.choice(
            [
                *[lambda frame, where=where: frame.filter(where)] * 4,
                lambda frame, where=where, count=count: frame.head(count).filter(where),
                lambda frame, where=where, count=count: frame.filter(where).head(count // 4),
                lambda frame, where=where: frame.filter(where).sort("id", descending=True).head(2),
            ]
        )
        try:
            expected = query(whole).select("id").collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException):  # types that it does not compare
            continue
        assert query(lazy).select("id").collect().equals(expected), query(lazy).explain()
        compared += 1
    return compared


def compared_with_duckdb(scan, draw):
    """The judge has the rows in a table of its own, and pushes nothing down."""
    zone, compared = draw.choice(["UTC", "America/New_York"]), 0
    with duckdb.connect() as lazy, duckdb.connect() as judge:
        judge.from_arrow(scan.to_arrow()).create("t")
        judge.execute("set disabled_optimizers = 'filter_pushdown,join_filter_pushdown,top_n,statistics_propagation'")
        scan.to_duckdb(lazy).create_view("t")
        for connection in (lazy, judge):
            connection.execute(f"set TimeZone = '{zone}'")
        for query in (sql_query(draw) for _ in range(QUERIES)):
            try:
                expected = judge.sql(query).fetchall()
            except (duckdb.ConversionException, duckdb.BinderException, duckdb.OutOfRangeException):
                continue
            try:
                found = lazy.sql(query).fetchall()
            except duckdb.Error as error:  # the two refusals that docs/reading.md names
                is_unclear = "<= NaN" in str(error) and "'nan'" in query
                assert is_unclear or "DISTINCT_FROM can't be an Arrow Scan Pushdown Filter" in str(error), query
                continue
            assert Counter(found) == Counter(expected), query
            compared += 1
    return compared
