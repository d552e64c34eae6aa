"""An upsert keeps each value that its data does not give, whichever way the data comes."""

import json
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import SchemaMismatch
from iceberg_orchestrate.files import json_records, read_files
from tests.dagster_tests.helpers import constant, run
from tests.steps import write
from tests.support import pyiceberg_rows, rows

PLACE = pa.struct({"city": pa.string(), "geo": pa.struct({"x": pa.int64(), "y": pa.int64()})})
SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string(), "place": PLACE})
OLD = {"city": "old", "geo": {"x": 1, "y": 2}}
CHANGES = [
    {"id": 1, "name": "new"},
    {"id": 2, "place": {"geo": {"y": 9}}},
    {"id": 3, "name": None, "place": {"city": None, "geo": {}}},
    {"id": 4, "place": None},
    {"id": 5, "place": {"geo": {"x": 7}}},
]
EXPECTED = [
    (1, "new", OLD),
    (2, "old", {"city": "old", "geo": {"x": 1, "y": 9}}),
    (3, None, {"city": None, "geo": {"x": 1, "y": 2}}),
    (4, "old", None),
    (5, None, {"city": None, "geo": {"x": 7, "y": None}}),
]


@pytest.fixture
def table(catalog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = catalog.create_table("db.t", SCHEMA)
    table.append([{"id": number, "name": "old", "place": OLD} for number in (1, 2, 3, 4)])
    return table


def json_lines():
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in CHANGES))
    return "in.jsonl"


def json_array():
    Path("in.json").write_text(json.dumps(CHANGES, indent=1).replace('"geo"', '"Geo"').replace('"name"', '"NAME"'))
    return "in.json"


def parquet_files():
    for record in CHANGES:  # Parquet has no empty struct
        record = record | {"place": {"city": None}} if record["id"] == 3 else record
        pq.write_table(pa.Table.from_pylist([record]), f"{record['id']}.parquet")
    return "*.parquet"


def csv_files():
    for record in CHANGES:
        cells = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in record.items()}
        pd.DataFrame([cells]).to_csv(f"{record['id']}.csv", index=False)
    return "*.csv"


FILES = [json_lines, json_array, parquet_files, csv_files]


@pytest.mark.parametrize("form", [list, iter, lambda records: [[record] for record in records]])
@pytest.mark.parametrize("where", [None, "id > 0"])
def test_dicts(catalog, table, form, where):
    write(catalog, {"table": "db.t", "mode": "upsert", "on": ["id"], "where": where}, form(CHANGES))
    assert rows(pyiceberg_rows(table)) == EXPECTED


@pytest.mark.parametrize("form", [dict, pd.DataFrame])
def test_dicts_inside_columns(table, form):
    table.upsert(form({"id": [2, 3, 4], "place": [record["place"] for record in CHANGES[1:4]]}), on=["id"])
    assert rows(pyiceberg_rows(table), "id", "place") == [(number, place) for number, _, place in EXPECTED[:4]]


def test_a_dagster_asset(table):
    run(constant(CHANGES, metadata={"write_mode": "upsert", "upsert_options": {"join_cols": ["id"]}}))
    assert rows(pyiceberg_rows(table)) == EXPECTED


@pytest.mark.parametrize("save", FILES)
@pytest.mark.parametrize("flags", ["", "--where 'id > 0'"])
def test_the_command(cli, table, save, flags):
    assert "would load 5 rows" in cli(f"load db.t {save()} --mode upsert --on id --dry-run {flags}").out
    cli(f"load db.t {save()} --mode upsert --on id {flags}")
    assert rows(pyiceberg_rows(table)) == EXPECTED


@pytest.mark.parametrize("save", [json_lines, parquet_files])
@pytest.mark.parametrize("schema", [None, SCHEMA])
def test_the_readers_result_passed_straight_on(table, save, schema):
    table.upsert(read_files(save(), schema=schema), on=["id"])
    assert rows(pyiceberg_rows(table)) == EXPECTED


def test_json_lines_that_arrow_parses(table, monkeypatch):
    parse, parsed = json_records._parse_with_arrow, []
    monkeypatch.setattr(json_records, "_parse_with_arrow", lambda *given: parsed.append(parse(*given)) or parsed[-1])
    filler = [{"id": -number, "name": "filler", "place": OLD} for number in range(3000)]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in filler + CHANGES))
    batches = read_files("in.jsonl", schema=SCHEMA)
    next(batches)  # a batch that the caller has taken is not written
    table.upsert(batches, on=["id"])
    assert any(chunk and chunk.columns["id"][-1].as_py() == 5 for chunk in parsed)
    assert rows(pyiceberg_rows(table, row_filter="id > 0")) == EXPECTED


def test_a_record_may_lack_a_required_column_only_for_a_row_that_exists(cli, catalog):
    table = catalog.create_table("db.t", pa.schema([("id", pa.int64()), pa.field("v", pa.int64(), False)]))
    table.append({"id": [1, 2], "v": [1, 2]})
    Path("in.jsonl").write_text('{"id": 1}\n{"id": 2, "v": 5}\n')
    for flags in ("--dry-run", ""):
        cli(f"load db.t in.jsonl --mode upsert --on id {flags}")
    assert rows(pyiceberg_rows(table)) == [(1, 1), (2, 5)]
    Path("in.jsonl").write_text('{"id": 3}\n{"id": 2, "v": 6}\n')
    with pytest.raises(SchemaMismatch, match="'v' is required"):
        table.upsert(read_files("in.jsonl", schema=table.schema), on=["id"])


def test_an_upsert_warns_only_of_a_null_column_that_it_is_given(table, warnings):
    table.upsert([{"id": 1, "name": "new"}], on=["id"])
    assert warnings() == []
    table.upsert([{"id": 1, "name": None}, {"id": 2, "name": None}], on=["id"])
    assert ["only nulls for 'name'," in message for message in warnings()] == [True]
