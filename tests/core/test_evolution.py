"""Changing a table's definition, alone and in the same commit as data."""

from decimal import Decimal

import pyarrow as pa
import pytest

from iceberg_orchestrate import InvalidArgument, Run, SchemaMismatch, UnknownColumn, UnsupportedFeature
from tests.core.faults import just_before_commit
from tests.support import duckdb_query, metadata_of, pyiceberg_rows, pyiceberg_table, rows, unreferenced_files

SCHEMA = pa.schema([("id", pa.int32()), ("v", pa.string())])


@pytest.fixture
def table(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    table.append([{"id": 1, "v": "a"}])
    return table


def commits(table):
    return len(metadata_of(table).entries("metadata-log"))


def test_a_new_column_is_refused_by_default(table):
    with pytest.raises(SchemaMismatch, match="lacks: 'extra'.*evolve_schema=True"):
        table.append([{"id": 2, "extra": 1}])
    with pytest.raises(SchemaMismatch, match="Did you mean 'v'"):
        table.append([{"id": 2, "V": "b"}])
    with pytest.raises(SchemaMismatch, match="differs by more than case"):
        table.append([{"id": 2, "V": "b"}], evolve_schema=True)
    with pytest.raises(SchemaMismatch, match="only nulls"):
        table.append([{"id": 2, "extra": None}], evolve_schema=True)
    assert table.schema == SCHEMA


@pytest.mark.parametrize("mode", ["append", "overwrite", "overwrite_partitions", "upsert"])
def test_columns_are_added_and_widened_in_the_commit_of_the_data(table, mode):
    before = commits(table)
    options = {"on": ["id"]} if mode == "upsert" else {}
    getattr(table, mode)([{"id": 2**40, "new": {"a": [{"b": 1}]}}], evolve_schema=True, **options)
    assert commits(table) == before + 1
    table.append([{"id": 3, "new": {"a": [{"b": 2, "c": "x"}], "d": 1.5}}], evolve_schema=True)
    assert pyiceberg_rows(table, row_filter="id > 1").sort_by("id").to_pylist() == [
        {"id": 3, "v": None, "new": {"a": [{"b": 2, "c": "x"}], "d": 1.5}},
        {"id": 2**40, "v": None, "new": {"a": [{"b": 1, "c": None}], "d": None}},
    ]
    assert rows(table) == rows(duckdb_query(table))


def test_a_failed_write_leaves_the_schema_alone(table):
    with pytest.raises(SchemaMismatch):
        table.append([{"id": "text", "extra": 1}], evolve_schema=True)
    assert table.schema == SCHEMA


def test_a_stream_may_gain_columns_on_the_way(table):
    table.append(iter([[{"id": 2}], [{"id": 3, "x": 1}], [{"id": 2**40, "y": "b"}]]), evolve_schema=True)
    assert rows(pyiceberg_rows(table), "id", "x", "y") == [
        (1, None, None),
        (2, None, None),
        (3, 1, None),
        (2**40, None, "b"),
    ]


@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (lambda t: t.append([{"id": 3, "theirs": "x"}], evolve_schema=True), {"v": "b", "theirs": None, "mine": 7}),
        (lambda t: t.append([{"id": 3, "mine": 8}], evolve_schema=True), {"v": "b", "mine": 7}),
        (lambda t: (t.add_column("gone", "string"), t.drop_column("gone")), {"v": "b", "mine": 7}),
        (lambda t: t.rename_column("v", "w"), {"w": "b", "mine": 7}),
        (lambda t: t.drop_column("v"), {"mine": 7}),
        (lambda t: t.set_partitioning(["v"]), {"v": "b", "mine": 7}),
    ],
)
def test_a_racing_change_of_definition_never_puts_values_in_the_wrong_column(table, rival, expected):
    with just_before_commit(lambda: rival(table)):
        table.append([{"id": 2, "v": "b", "mine": 7}], evolve_schema=True)
    assert pyiceberg_rows(table, row_filter="id = 2").to_pylist() == [{"id": 2, **expected}]
    assert not unreferenced_files(table)


def test_racing_partition_specs_do_not_share_an_id(table):
    with just_before_commit(lambda: table.set_partitioning(["v"])), table.transaction() as changes:
        changes.set_partitioning(["id"])
        changes.append([{"id": 2, "v": "b"}])
    assert rows(pyiceberg_rows(table, row_filter="id = 2 and v = 'b'")) == [(2, "b")]


def test_old_files_follow_renames_and_do_not_leak_into_a_reused_name(table):
    first = table.snapshot().id
    table.rename_column("id", "key")
    table.drop_column("v")
    table.add_column("v", pa.string(), doc="made anew")
    table.widen_column("key", "long")
    assert rows(table) == rows(pyiceberg_rows(table)) == rows(table.scan("key = 1")) == [(1, None)]
    assert table.scan(snapshot_id=first).to_arrow().to_pylist() == [{"id": 1, "v": "a"}]


def test_nested_fields_and_wider_types(catalog):
    point = pa.struct([("x", pa.float32()), ("y", pa.decimal128(4, 1))])
    table = catalog.create_table("db.t", pa.schema([pa.field("p", point, False)]))
    table.append([{"p": {"x": 1.5, "y": Decimal("2.5")}}])
    table.widen_column("p.x", "double")
    table.widen_column("p.y", pa.decimal128(20, 1))
    table.rename_column("p.x", "east")
    table.add_column("p.z", "long")
    table.make_optional("p")
    table.append([{"p": None}])
    expected = [{"east": 1.5, "y": Decimal("2.5"), "z": None}]
    assert rows(table.scan("p.east = 1.5 and p.y = 2.5")) == rows(pyiceberg_rows(table))[:1] == expected


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.drop_column("vv"), UnknownColumn, "Did you mean 'v'"),
        (lambda t: t.rename_column("v", "ID"), SchemaMismatch, "has 'id'"),
        (lambda t: t.widen_column("v", "long"), SchemaMismatch, "cannot change from string to long"),
        (lambda t: t.add_column("x", "long", required=True), SchemaMismatch, "Give it a default"),
        (lambda t: t.add_column("x", "long", default=1), UnsupportedFeature, "upgrade_format"),
        (lambda t: t.add_column("x", "timestamp_ns"), UnsupportedFeature, "format version 3"),
        (lambda t: t.add_column("x", "lung"), UnsupportedFeature, "Did you mean 'long'"),
        (lambda t: t.add_column("x", pa.duration("s")), SchemaMismatch, "Iceberg has no type"),
        (lambda t: t.set_partitioning(["day(v)"]), InvalidArgument, "does not apply"),
        (lambda t: t.set_partitioning(["buckit(4, id)"]), InvalidArgument, "Did you mean 'bucket'"),
        (lambda t: t.set_partitioning(["bucket(id)"]), InvalidArgument, "wrong arguments"),
        (lambda t: t.set_partitioning(["v", "v"]), InvalidArgument, "twice"),
        (lambda t: t.set_sort_order(["nope desc"]), UnknownColumn, "'nope'"),
        (lambda t: t.upgrade_format(1), InvalidArgument, "higher version"),
    ],
)
def test_a_change_that_cannot_work_is_refused(table, change, error, message):
    before = table.metadata_location
    with pytest.raises(error, match=message):
        change(table)
    assert table.metadata_location == before


def test_a_dotted_name_may_not_shadow_a_nested_field(catalog):
    with pytest.raises(SchemaMismatch, match="'a.b' would name both"):
        catalog.create_table("db.t", pa.schema([("a", pa.struct([("b", pa.int64())])), ("a.b", pa.int64())]))


def test_a_column_in_use_is_dropped_only_after_its_partitioning(table):
    table.set_partitioning(["truncate(1, v)"])
    table.append([{"id": 2, "v": "b"}, {"id": 3, "v": "b"}])
    with pytest.raises(SchemaMismatch, match="set_partitioning"):
        table.drop_column("v")
    table.set_partitioning([])
    table.drop_column("v")
    table.delete("id = 2")
    table.compact()
    assert rows(table) == [1, 3]


@pytest.mark.parametrize(("format_version", "ids"), [(1, [1000, 1001, 1002]), (2, [1001, 1000])])
def test_partition_fields_keep_their_ids(catalog, format_version, ids):
    table = catalog.create_table("db.t", SCHEMA, ["v"], format_version=format_version)
    for terms in (["v"], ["bucket(4, id)"], ["bucket(4, id)", "v"]):
        table.set_partitioning(terms)
        table.append([{"id": len(terms), "v": terms[0]}])
    assert [field.field_id for field in pyiceberg_table(table).spec().fields] == ids
    assert table.partition_by == ["bucket(4, id)", "v"]
    assert rows(pyiceberg_rows(table, row_filter="id = 1"), "v") == ["bucket(4, id)", "v"]


def test_sort_order_and_properties(table):
    table.set_sort_order(["v desc nulls first", "truncate(10, id)"])
    table.set_properties({"a": True, "b": 2})
    table.set_properties({"b": None})
    theirs = pyiceberg_table(table)
    assert [(str(f.transform), f.direction.value, f.null_order.value) for f in theirs.sort_order().fields] == [
        ("identity", "desc", "nulls-first"),
        ("truncate[10]", "asc", "nulls-first"),
    ]
    assert table.sort_by == ["v desc nulls first", "truncate(10, id)"]
    assert (theirs.properties["a"], "b" in theirs.properties) == ("true", False)
    table.set_sort_order([])
    assert pyiceberg_table(table).sort_order().order_id == 0


def migrate(table, run):
    with table.transaction(run=run) as changes:
        changes.add_column("z", "long")
        changes.append([{"id": 2, "v": "b", "z": 1}, {"id": 3}])
        changes.rename_column("v", "name")
        changes.delete("name = 'a' or id = 3")
        changes.upsert([{"id": 2, "z": 5}], on=["id"])
        changes.set_properties({"migrated": True})
    return changes.result


def test_a_transaction_is_one_commit_and_happens_once(table):
    before = commits(table)
    first, again = migrate(table, Run("r")), migrate(table, Run("r"))
    assert commits(table) == before + 1
    assert (first.added_rows, first.updated_rows, first.deleted_rows) == (2, 1, 2)
    assert vars(again) == vars(first) | {"skipped": True}
    assert pyiceberg_rows(table).to_pylist() == [{"id": 2, "name": "b", "z": 5}]
    assert len(pyiceberg_table(table).history()) == 2  # its inner snapshots were never current


def test_a_transaction_is_replayed_after_a_race(table):
    with just_before_commit(lambda: table.append([{"id": 9, "v": "a", "y": "theirs"}, {"id": 8}], evolve_schema=True)):
        migrate(table, None)
    assert rows(pyiceberg_rows(table), "id", "name", "y", "z") == [(2, "b", None, 5), (8, None, None, None)]
    assert not unreferenced_files(table)


def test_a_failed_transaction_changes_nothing_even_if_the_error_is_caught(table):
    before = table.metadata_location
    with pytest.raises(InvalidArgument, match="steps failed"), table.transaction() as changes:
        changes.delete("true")
        changes.append([{"id": 2}])
        with pytest.raises(SchemaMismatch):
            changes.append([{"id": "text"}])
    assert table.metadata_location == before
    assert not unreferenced_files(table)
