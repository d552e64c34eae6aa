"""Changes that Java could not live with are refused. tests/engines/spark/ shows that it takes the others."""

from datetime import date, datetime

import pyarrow as pa
import pytest

from iceberg_orchestrate import SchemaMismatch
from tests.support import NOW, pyiceberg_table, rows

NOON = datetime(2026, 5, 1, 12)
ROW = {"ts": NOON, "v": "x", "s": {"a": 1}}


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", pa.Table.from_pylist([ROW]).schema, partition_by=["day(ts)"], format_version=3)


@pytest.mark.parametrize(
    ("name", "message"), [("ts_day", "partition field of that name on 'ts'"), ("s.a", "would name both")]
)
def test_no_way_leads_to_a_name_that_java_cannot_load(table, name, message):
    table.set_partitioning([])
    before = table.metadata_location
    for change in (
        lambda: table.rename_column("v", name),
        lambda: table.append([ROW | {name: 1}], evolve_schema=True),
        lambda: table.overwrite([ROW | {name: 1}], replace_schema=True),
    ):
        with pytest.raises(SchemaMismatch, match=message):
            change()
    assert table.metadata_location == before


def test_a_renamed_partition_column_keeps_its_old_name_taken(table):
    table.set_partitioning(["v"])
    table.rename_column("v", "w")
    with pytest.raises(SchemaMismatch, match="cannot be named 'v'.* on 'w'"):
        table.add_column("v", "long")
    table.rename_column("w", "v")


def test_a_new_partition_field_takes_no_columns_name(table, caplog):
    table.set_partitioning(["v"])
    table.set_partitioning([])
    table.drop_column("v")
    for name in ("v", "v_2"):
        table.add_column(name, "long")
    table.set_partitioning(["v"])
    assert [field.name for field in pyiceberg_table(table).spec().fields] == ["v_3"]
    assert ["once partitioned by 'v'" in caplog.text, caplog.text.count("name of a former partition field")] == [
        True,
        1,
    ]


def test_a_table_that_has_such_a_name_is_reported_and_can_be_mended(table, edited):
    table = edited(table, lambda document: document["schemas"][0]["fields"][1].update(name="ts_day"))
    assert [finding.kind for finding in table.health().findings] == ["column_name"]
    table.add_column("other", "long")
    table.rename_column("ts_day", "weekday")
    assert table.health().healthy


def test_the_struct_round_an_identifier_stays_required(catalog, edited):
    schema = pa.schema([pa.field("s", pa.struct([pa.field("id", pa.int64(), False)]), False)])
    table = catalog.create_table("db.t", schema)
    table = edited(table, lambda document: document["schemas"][0].update({"identifier-field-ids": [2]}))
    with pytest.raises(SchemaMismatch, match="'s' is .* identifier"):
        table.make_optional("s")


def test_a_date_is_widened_only_while_no_snapshot_can_hold_one(table):
    table.add_column("d", "date")
    table.append([ROW | {"d": NOON.date()}])
    table.delete("v = 'x'")
    with pytest.raises(SchemaMismatch, match="files hold its dates.*replace_schema"):
        table.widen_column("d", "timestamp")
    table.expire_snapshots(NOW)
    table.widen_column("d", "timestamp")
    assert table.schema.field("d").type == pa.timestamp("us")


def test_dates_that_were_written_during_the_widening_are_written_again(table):
    table.add_column("d", "date")
    with table.transaction() as change:
        change.append([ROW | {"d": date(2026, 5, 1)}])
        table.widen_column("d", "timestamp")
    (task,) = pyiceberg_table(table).scan().plan_files()
    assert len(task.file.upper_bounds[pyiceberg_table(table).schema().find_field("d").field_id]) == 8
    assert rows(table, "d") == [datetime(2026, 5, 1)]


def test_a_table_can_refuse_what_only_newer_java_reads(table):
    table.set_properties({"orchestrate.keep-older-java": True})
    table.set_partitioning(["v"])
    table.set_partitioning([])
    with pytest.raises(SchemaMismatch, match="once partitioned by 'v'.*Nothing was changed"):
        table.drop_column("v")
    assert "v" in table.schema.names
