"""The tables and columns that a query is made from, as the hosts show them."""

import pytest

from iceberg_orchestrate import InvalidArgument
from iceberg_orchestrate.sql.lineage import column_sources, table_names
from iceberg_orchestrate.sql.statement import parse_query

COLUMNS = {"db.a": ["id", "Big Name"], "x.y.a": ["id", "v"]}
A_ID, A_NAME, B_ID, B_V = ((table, column) for table, columns in COLUMNS.items() for column in columns)


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("from db.a; -- all", {"id": [A_ID], "Big Name": [A_NAME]}),
        ("select db.a.id as Key, 1 as one from db.a where id > $least", {"Key": [A_ID]}),
        ('select p.id + v as n from db.a p join "x.y".a q using (id), range(3)', {"n": [A_ID, B_V]}),
        ("with c as (select id from db.a union all select id from x.y.a) from c", {"id": [A_ID, B_ID]}),
        ("(select sum(v) as s from x.y.a where id in (select id from db.a))", {"s": [B_V]}),
        ("select id from db.unknown", {}),
    ],
)
def test_tables_and_columns(query, expected):
    assert set(table_names(query)) == {".".join(name) for name in parse_query(query).tables}
    assert column_sources(query, COLUMNS) == expected


@pytest.mark.parametrize("query", ["", "drop table db.a", "from db.a; from db.a", "select (", "models"])
def test_what_is_not_one_query_is_refused(query):
    with pytest.raises(InvalidArgument, match="query"):
        table_names(query)
