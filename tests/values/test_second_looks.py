"""Values that depend on the year, on a neighbouring row, or on what was read before."""

import gc
import uuid
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest

from iceberg_orchestrate import IcebergError, InvalidArgument, SchemaMismatch
from iceberg_orchestrate.files import ReadOptions, batches, read_files
from tests.support import pyiceberg_rows, rows

CLOCK_TIMES = [datetime(year, month, 1, 12) for year in (1990, 2037, 2038, 2100, 9999) for month in (1, 7, 12)]


@pytest.mark.parametrize("zone", ["Europe/Paris", "America/New_York", "Australia/Lord_Howe", "Asia/Tokyo"])
@pytest.mark.parametrize("as_file", [False, True])
def test_summer_time_goes_on_after_2037(catalog, tmp_path, zone, as_file):
    instants = [moment.replace(tzinfo=ZoneInfo(zone)).astimezone(UTC) for moment in CLOCK_TIMES]
    table = catalog.create_table("db.t", pa.schema([("at", pa.timestamp("us", "UTC")), ("clock", pa.timestamp("us"))]))
    data = {"at": [*CLOCK_TIMES, None], "clock": [*instants, None]}
    if as_file:
        lines = (f"{a.isoformat()},{b.isoformat()}\n" for a, b in zip(CLOCK_TIMES, instants, strict=True))
        (tmp_path / "f.csv").write_text("at,clock\n" + "".join(lines) + ",\n")
        data = read_files(tmp_path / "f.csv", schema=table.schema, options=ReadOptions(timezone=zone))
    table.append(data, timezone=zone)
    stored = pyiceberg_rows(table).drop_null().to_pydict()
    assert stored == {"at": instants, "clock": CLOCK_TIMES}


@pytest.mark.parametrize("moment", [datetime(2038, 3, 28, 2, 30), datetime(2038, 10, 31, 2, 30)])
def test_and_so_do_the_hours_that_it_skips_and_repeats(catalog, moment):
    table = catalog.create_table("db.t", pa.schema([("at", pa.timestamp("us", "UTC"))]))
    with pytest.raises(SchemaMismatch, match="'at'.*skipped or repeated"):
        table.append({"at": [moment]}, timezone="Europe/Paris")
    table.append({"at": [moment]}, timezone="+02:00")
    assert rows(pyiceberg_rows(table)) == [moment.replace(hour=0, tzinfo=UTC)]


@pytest.mark.parametrize("taken", [0, 1])
def test_files_are_read_again_for_the_second_try_of_a_write(catalog, tmp_path, taken):
    for n in range(4):
        (tmp_path / f"{n}.csv").write_text(f"id,new\n{n},x\n")
    table, reader = catalog.create_table("db.t", pa.schema([("id", pa.int64())])), read_files(f"{tmp_path}/*.csv")
    for _ in range(taken):
        next(reader)
    with pytest.raises(SchemaMismatch):
        table.append(reader)
    table.append(reader, evolve_schema=True)
    assert rows(pyiceberg_rows(table), "id") == list(range(taken, 4))


@pytest.mark.parametrize("wrap", [list, lambda reader: (batch for batch in reader)])
def test_an_upsert_of_a_readers_batches_keeps_what_their_files_lack(catalog, tmp_path, wrap):
    table = catalog.create_table("db.t", pa.schema(dict.fromkeys(["id", "a", "b"], pa.int64())))
    table.append([{"id": n, "a": 0, "b": 0} for n in (1, 2, 3)])
    (tmp_path / "in1.csv").write_text("id,a\n1,5\n")
    (tmp_path / "in2.jsonl").write_text('{"id": 2, "b": 6}\n{"id": 3, "a": null}\n')
    table.upsert(wrap(read_files(f"{tmp_path}/in*", schema=table.schema)), on=["id"])
    assert rows(pyiceberg_rows(table)) == [(1, 5, 0), (2, 0, 6), (3, None, 0)]
    gc.collect()
    assert not batches._ABSENT


def test_a_default_inside_a_list_does_not_depend_on_other_rows(catalog):
    schema = pa.schema([("l", pa.list_(pa.struct([("x", pa.int64())])))])
    table = catalog.create_table("db.t", schema, format_version=3)
    table.add_column("l.element.e", "string", default="E")
    table.append([{"l": [{"x": 1}, {"x": 2, "e": None}, None]}, {"l": [{"x": 3, "e": "given"}]}])
    stored = [item and item["e"] for row in table.scan().to_arrow()["l"].to_pylist() for item in row]
    assert stored == ["E", None, None, "given"]


def test_rows_that_may_be_paired_wrongly_get_a_warning(catalog, caplog):
    table = catalog.create_table("db.t", pa.schema(dict.fromkeys(["id", "v"], pa.int64())))
    frame = pd.DataFrame({"id": [1, 2], "v": [20, 10]})
    table.append({"id": frame.id, "v": frame.v})
    assert not caplog.records
    table.append({"id": frame.id, "v": frame.v.sort_values()})
    assert "paired by position" in caplog.text
    table.append(pa.Table.from_pandas(frame[["v"]].set_axis(pd.RangeIndex(1, 3, name="id"))))
    assert "still in pandas' order" in caplog.text


def test_refusals_give_advice_that_works(catalog):
    table = catalog.create_table("db.t", pa.schema([("id", pa.int64()), ("u", pa.null())]), format_version=3)
    with pytest.raises(InvalidArgument, match="'u' is not a list"):
        table.append({"id": [1], "u": 5})
    with pytest.raises(IcebergError, match="'id'.*a column of another type"):
        table.append({"id": [10.5]}, evolve_schema=True)
    with pytest.raises(SchemaMismatch, match="'u'.*evolve_schema=True"):
        table.append({"id": [1], "u": ["x"]})
    assert table.append({"id": [1], "u": ["x"]}, evolve_schema=True).added_rows == 1


def test_uuids_inside_a_list_reach_pandas(catalog):
    table, value = catalog.create_table("db.t", [{"name": "ids", "type": "list<uuid>"}]), uuid.uuid4()
    table.append([{"ids": [value]}, {"ids": None}])
    assert table.scan().to_pandas()["ids"].tolist() == [[value], None]
