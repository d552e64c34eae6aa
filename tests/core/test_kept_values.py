"""An upsert keeps the values that its data does not give."""

import pyarrow as pa
import pytest

from iceberg_orchestrate import SchemaMismatch
from tests.support import duckdb_query

PLACE = pa.struct([("city", pa.string()), ("at", pa.struct([("x", pa.int64()), ("y", pa.int64())]))])
SCHEMA = pa.schema([("id", pa.int64()), pa.field("name", pa.string(), False), ("v", pa.int64()), ("place", PLACE)])


def row(id, name="n", v=7, city="Oslo", x=1, y=2):
    return {"id": id, "name": name, "v": v, "place": {"city": city, "at": {"x": x, "y": y}}}


def judged(table):
    return duckdb_query(table, "SELECT * FROM t ORDER BY id").to_pylist()


@pytest.fixture(params=["copy-on-write", "merge-on-read"])
def table(catalog, request):
    table = catalog.create_table("db.t", SCHEMA, properties={"write.merge.mode": request.param}, format_version=3)
    table.append([row(1), row(2), row(3)])
    return table


def test_each_part_changes_only_its_own_columns(table):
    parts = [pa.table({"id": [1], "name": ["m"]}), pa.table({"id": [2], "v": [None]}), pa.table({"id": [3]})]
    assert table.upsert(iter(parts), on=["id"]).updated_rows == 2
    assert judged(table) == [row(1, name="m"), row(2, v=None), row(3)]


def test_a_structs_other_fields_are_kept_unless_it_is_given_as_null(table):
    table.upsert(pa.table({"id": [1, 2], "place": [{"at": {"y": 9}}, None]}), on=["id"])
    assert judged(table) == [row(1, y=9), row(2) | {"place": None}, row(3)]
    table.upsert(pa.table({"id": [2, 3], "place": [{"city": "Rome"}] * 2}), on=["id"])
    assert judged(table)[1:] == [row(2) | {"place": {"city": "Rome", "at": None}}, row(3, city="Rome")]


def test_a_new_row_needs_the_required_columns_and_gets_the_defaults(table):
    table.add_column("tier", "int", default=4)
    table.upsert(pa.table({"id": [1], "tier": [5]}), on=["id"])
    with pytest.raises(SchemaMismatch, match="'name'"):
        table.upsert(pa.table({"id": [1, 4], "v": [0, 0]}), on=["id"])
    parts = [pa.table({"id": [1, 4], "name": ["m", "m"]}), pa.table({"id": [5], "name": ["m"], "tier": [6]})]
    table.upsert(parts, on=["id"])
    assert [found["tier"] for found in table.scan().to_arrow().sort_by("id").to_pylist()] == [5, 4, 4, 4, 6]
