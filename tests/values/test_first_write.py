"""A table's first write does not break its second, and leaves no table if it is refused."""

import json
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import IcebergError, InvalidRows, SchemaMismatch, UnsupportedFeature, open_table
from iceberg_orchestrate.steps import held
from iceberg_orchestrate.storage.locations import local_path
from tests.dagster_tests.helpers import constant, run, shared_instance, warnings_of
from tests.steps import write
from tests.support import pyiceberg_rows, rows


def written(catalog, data, **options):
    return write(catalog, dict(table="db.t", **options), data).table


@pytest.mark.parametrize(
    "form", [lambda v: [{"c": v}], lambda v: pd.DataFrame({"c": [v]}), lambda v: {"c": [[{"a": v}]]}]
)
@pytest.mark.parametrize("by_evolution", [False, True])
def test_decimals_from_values_have_room_on_both_sides(catalog, form, by_evolution):
    if by_evolution:
        written(catalog, [{"id": 1}])
    written(catalog, form(Decimal("1.5")), evolve_schema=by_evolution)
    later = Decimal("123456789012345.123456789012345")
    assert str(later) in str(pyiceberg_rows(written(catalog, form(later)))["c"].to_pylist())


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([Decimal("1.5")], pa.decimal128(38, 18)),
        ([Decimal("1.5"), 10**24], pa.decimal128(38, 7)),
        ([Decimal(1) / 3], pa.decimal128(38, 33)),
        ([1, 2**64], pa.decimal128(38, 0)),
        (pa.array([Decimal("1.5")], pa.decimal128(5, 1)), pa.decimal128(5, 1)),
        (pa.array([1], pa.uint64()), pa.int64()),
        (pa.array([2**63], pa.uint64()), pa.decimal128(20, 0)),
    ],
)
def test_the_type_of_a_new_column_of_exact_numbers(catalog, values, kind):
    table = written(catalog, {"c": values})
    assert table.schema.field("c").type == kind
    assert pyiceberg_rows(table)["c"].to_pylist() == (values if isinstance(values, list) else values.to_pylist())


@pytest.mark.parametrize(
    "data",
    [
        pd.DataFrame(columns=["id", "name"]),
        pd.DataFrame({"id": pd.Series([], dtype="int64"), "name": []}),
        pl.DataFrame({"id": [], "name": []}),
        {"id": [], "name": []},
    ],
)
@pytest.mark.parametrize("format_version", [2, 3])
def test_no_rows_and_no_types_make_no_table_and_no_column(catalog, data, format_version):
    assert written(catalog, data, format_version=format_version) is None
    assert catalog.list_tables() == []
    table = written(catalog, [{"id": 1}], format_version=format_version)
    table.append(data, evolve_schema=True)
    table.upsert(data, on=["id"], evolve_schema=True)
    assert table.schema.names == ["id"]


def test_no_rows_with_real_types_make_the_table(catalog):
    schema = pa.schema({"id": pa.int32(), "price": pa.float64()})
    assert written(catalog, schema.empty_table()).schema == schema


def test_files_without_rows_make_no_table_unless_they_state_types(cli, catalog):
    Path("quiet.csv").write_text("id,name\n")
    pd.DataFrame({"id": [], "name": []}).to_parquet("quiet.parquet")
    for name in ("quiet.csv", "quiet.parquet"):
        assert "would load 0 rows" in cli(f"load db.t {name} --dry-run").out
        assert "no table was created" in cli(f"load db.t {name}").out
    pd.DataFrame({"id": [1], "name": ["tea"]}).to_parquet("busy.parquet")
    cli("load db.t quiet.csv quiet.parquet busy.parquet")
    assert rows(pyiceberg_rows(catalog.load_table("db.t"))) == [(1, "tea")]
    pq.write_table(pa.schema({"id": pa.int32()}).empty_table(), "typed.parquet")
    cli("load db.typed typed.parquet")
    assert catalog.load_table("db.typed").schema == pa.schema({"id": pa.int32()})


PARTS = [
    pd.DataFrame({"n": [], "s": []}),
    [{"n": 1, "s": None, "at": date(2026, 1, 1), "p": {"x": []}}],
    pa.table({"n": [0.5], "s": ["late"], "at": [datetime(2026, 1, 1, 9)], "p": [{"x": [1], "y": "new"}]}),
]
WHOLE = [
    (0.5, "late", datetime(2026, 1, 1, 9), {"x": [1], "y": "new"}),
    (1.0, None, datetime(2026, 1, 1), {"x": [], "y": None}),
]


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_new_table_is_typed_from_every_part(catalog, monkeypatch, form, memory):
    monkeypatch.setattr(held, "MEMORY_BYTES", memory)
    assert rows(pyiceberg_rows(written(catalog, form(PARTS)))) == WHOLE


@pytest.mark.parametrize("options", [{}, {"mode": "upsert", "on": ["n"]}])
def test_new_columns_are_typed_from_every_part_in_memory(catalog, options):
    catalog.create_table("db.t", pa.schema({"n": pa.float64()}))
    assert rows(pyiceberg_rows(written(catalog, PARTS, evolve_schema=True, **options))) == WHOLE


def test_a_new_column_of_a_stream_waits_for_its_type(catalog):
    table = written(catalog, [{"id": 0}])
    table.append(iter([[{"id": 1, "s": None}], [{"id": 2, "s": "late"}]]), evolve_schema=True)
    assert rows(pyiceberg_rows(table)) == [(0, None), (1, None), (2, "late")]
    with pytest.raises(SchemaMismatch, match="'never' holds only nulls"):
        table.append(iter([[{"id": 3, "never": None}]]), evolve_schema=True)


def test_a_stream_that_outgrows_the_disk_is_still_written_whole(catalog, monkeypatch):
    monkeypatch.setattr(held, "MEMORY_BYTES", 20)
    monkeypatch.setattr(held, "DISK_BYTES", 1000)
    tables_seen = []

    def stream():
        for number in range(30):
            tables_seen.append(len(catalog.list_tables()))
            yield [{"id": number}]

    assert rows(pyiceberg_rows(written(catalog, stream()))) == list(range(30))
    assert 3 < tables_seen.count(0) < 30


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([[{"id": 1}], [{"id": "two"}]], {}),
        ([[{"id": 1}], [{"id": 2}]], {"mode": "overwrite", "where": "id = 1"}),
        ([[{"id": 1}], [{"id": 1}]], {"mode": "upsert", "on": ["id"]}),
        ([[{"id": 1.5}]], {"schema": pa.schema({"id": pa.int64()})}),
        ([[{"id": 1, "more": 2}]], {"schema": pa.schema({"id": pa.int64()})}),
        ([[{"at": datetime(2026, 3, 29, 2, 30)}]], {"timezone": "Europe/Paris"}),
        ([[{"id": 1}]], {"timezone": "Mars/Olympus"}),
        ([[{"id": 1}]], {"branch": ""}),
        ([[{"id": 1}]], {"properties": {"write.parquet.compression-codec": "zip"}}),
    ],
)
def test_a_refused_first_write_leaves_nothing(catalog, monkeypatch, parts, options):
    monkeypatch.setattr(held, "MEMORY_BYTES", 0)
    with pytest.raises(IcebergError):
        written(catalog, iter(parts), **options)
    assert (catalog.list_tables(), catalog.list_namespaces()) == ([], [])


def test_a_load_that_its_last_file_spoils_leaves_no_table(cli, catalog):
    Path("1.csv").write_text("day\n2026-03-25\n")
    Path("2.csv").write_text("day\n03/04/2026\n")
    Path("fine.json").write_text('{"at": "2026-03-01T10:00:00.123456789"}')
    cli("load db.t 1.csv 2.csv", code=4)
    assert "--format-version 3" in cli("load db.t fine.json", code=4).err
    assert catalog.list_tables() == []
    cli("load db.t fine.json --format-version 3")
    assert catalog.load_table("db.t").scan().to_arrow()["at"][0].value % 10**9 == 123456789


@pytest.mark.parametrize(("last", "expected"), [(2, [1, 2, 9]), (5, [9])])
def test_a_table_that_a_rival_made_meanwhile_is_kept(catalog, last, expected):
    def stream():
        yield [{"id": 1}]
        written(catalog, [{"id": 9}])
        yield [{"id": last}]

    try:
        written(catalog, stream(), where="id < 3")
    except InvalidRows:
        assert last == 5
    assert rows(pyiceberg_rows(catalog.load_table("db.t"))) == expected


def test_the_dry_run_shows_the_types_that_the_load_makes(cli, catalog):
    pq.write_table(pa.table({"at": [datetime(2026, 1, 1)], "tags": [{"a": []}]}), "a.parquet")
    plan = cli("load db.t a.parquet --timezone UTC --dry-run --output-format json").json
    assert [column["type"] for column in plan["new_columns"]] == ["timestamptz", "struct<a: list<string>>"]


def test_dagster_shows_the_warnings_in_the_run(catalog):
    catalog.create_table("db.t", pa.schema({"id": pa.int64(), "name": pa.string()}))
    (message,) = warnings_of(shared_instance(), run(constant([{"id": 1}])))
    assert "only nulls for 'name'" in message


TWINS = pa.struct({"x": pa.int64(), "X": pa.int64()})


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("ID", pa.int64(), "'ID'.*case"),
        ("inner", pa.list_(TWINS), "'inner.element.X' differ only by case"),
        *(
            (name, pa.int64(), f"'{name}' is reserved")
            for name in ("_file", "_POS", "_deleted", "_spec_id", "_partition")
        ),
        ("_last_updated_sequence_number", pa.int64(), "reserved"),
    ],
)
def test_no_route_makes_a_column_that_other_engines_cannot_name(catalog, name, kind, message):
    schema = pa.schema({"id": pa.int64(), name: kind})
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "other": pa.int64()}))
    changes = [
        lambda: catalog.create_table("db.new", schema),
        lambda: table.add_column(name, kind),
        lambda: table.append(schema.empty_table(), evolve_schema=True),
    ]
    for change in changes + [lambda: table.rename_column("other", name)] * (kind == pa.int64()):
        with pytest.raises(SchemaMismatch, match=message):
            change()
    assert (catalog.list_tables(), table.schema.names) == (["db.t"], ["id", "other"])


def test_reserved_names_are_free_inside_a_struct(catalog):
    table = written(catalog, [{"s": {"_file": "a", "b": 1}, "_change_type": "INSERT"}])
    table.rename_column("s.b", "_pos")
    assert rows(pyiceberg_rows(table)) == [({"_file": "a", "_pos": 1}, "INSERT")]


@pytest.mark.parametrize("format_version", [2, 3])
@pytest.mark.parametrize("name", ["ID", "_pos", "_row_id"])
def test_a_table_that_has_such_names_goes_on_working(catalog, name, format_version):
    made = catalog.create_table(
        "db.made", pa.schema({"id": pa.int64(), "other": pa.int64()}), format_version=format_version
    )
    path = Path(local_path(made.metadata_location))
    document = json.loads(path.read_text().replace('"other"', f'"{name}"'))
    path.with_name("old.metadata.json").write_text(json.dumps(document))
    catalog.drop_table("db.made")
    table = catalog.register_table("db.t", path.with_name("old.metadata.json"))
    table.append([{"id": 1, name: 10}, {"id": 2, name: 20}, {"id": 3, name: 30, "new": 1}], evolve_schema=True)
    if (name, format_version) == ("_row_id", 3):
        with pytest.raises(UnsupportedFeature, match="'_row_id'.*rename_column"):
            table.delete("id = 2")
        table.rename_column(name, name := "row_id")
    table.upsert([{"id": 1, name: 11}], on=["id"])
    table.delete("id = 2")
    assert rows(open_table(table.metadata_location), "id", name) == [(1, 11), (3, 30)]
    table.rename_column(name, "renamed")
    assert rows(table, "renamed") == [11, 30]
