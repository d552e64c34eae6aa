"""A file's footer and its folders are part of its data."""

import uuid
from datetime import date, datetime
from pathlib import Path

import duckdb
import fastavro
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from iceberg_orchestrate import UnreadableFile
from iceberg_orchestrate.files import ReadOptions, read_files
from tests.support import pyiceberg_rows, rows

SCHEMA = pa.schema({"id": pa.int64(), "v": pa.string()})


def loaded(source, schema=None, **options):
    return pa.Table.from_batches(read_files(source, schema=schema, options=ReadOptions(**options)))


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_a_range_in_the_footer_runs_across_row_groups_and_files(tmp_path):
    for name, index in (("a", pd.RangeIndex(10, 0, -4, name="ID")), ("b", pd.Index([7, 99, 1], name="id"))):
        pd.DataFrame({"v": [f"{name}{n}" for n in index]}, index).to_parquet(tmp_path / f"{name}.pq", row_group_size=2)
    expected = [(1, "b1"), (2, "a2"), (6, "a6"), (7, "b7"), (10, "a10"), (99, "b99")]
    assert rows(loaded(f"{tmp_path}/*.pq", SCHEMA), "id", "v") == expected


def test_a_range_that_is_not_the_files_own_is_not_used(tmp_path, warnings):
    whole = pa.Table.from_pandas(pd.DataFrame({"v": list("abc")}, pd.RangeIndex(1, 4, name="id")))
    pq.write_table(whole.slice(1), tmp_path / "part.parquet")
    assert loaded(tmp_path / "part.parquet").to_pydict() == {"v": ["b", "c"]}
    assert "index 'id' cannot be restored" in warnings()[0]


def test_a_table_read_from_feather_brings_its_range(catalog, tmp_path):
    feather.write_feather(pd.DataFrame({"v": ["a", "b"]}, pd.RangeIndex(5, 7, name="id")), tmp_path / "f.feather")
    table = catalog.create_table("db.t", SCHEMA)
    table.append(feather.read_table(tmp_path / "f.feather"))
    assert rows(pyiceberg_rows(table)) == [(5, "a"), (6, "b")]


@pytest.mark.parametrize(("index", "warns"), [([0, 1, 5], False), (["x", "y", "z"], True)])
def test_an_unnamed_index_is_no_column(cli, catalog, index, warns):
    pd.DataFrame({"v": list("abc")}, index).to_parquet("f.parquet")
    assert ("Warning: " in cli("load db.t f.parquet").err) == warns
    assert catalog.load_table("db.t").schema.names == ["v"]
    kept = catalog.create_table("db.kept", pq.read_schema("f.parquet"))
    assert cli("load db.kept f.parquet").err == ""
    assert rows(kept, "__index_level_0__") == index


@pytest.mark.parametrize("expression", ["INTERVAL 1 MONTH", "{'a': [INTERVAL 2 DAY]}", "'12:00:00+05'::TIMETZ"])
def test_parquet_types_that_arrow_misreads_are_refused(tmp_path, expression):
    database = duckdb.connect()
    database.sql(f"SELECT TIME '12:00' AS plain, {expression} AS odd").write_parquet(f"{tmp_path}/f.parquet")
    with pytest.raises(UnreadableFile, match="f.parquet, column 'odd"):
        loaded(tmp_path / "f.parquet")


def test_periods_in_parquet_and_durations_in_avro_are_refused(tmp_path):
    pd.DataFrame({"odd": [pd.Period("2026-01")]}).to_parquet(tmp_path / "f.parquet")
    duration = {"type": "fixed", "name": "d", "size": 12, "logicalType": "duration"}
    with open(tmp_path / "f.avro", "wb") as file:
        fastavro.writer(file, {"type": "record", "name": "r", "fields": [{"name": "odd", "type": duration}]}, [])
    for name in ("f.parquet", "f.avro"):
        with pytest.raises(UnreadableFile, match=f"{name}.*olumn 'odd'"):
            loaded(tmp_path / name)


def test_text_in_one_file_does_not_become_bytes_for_another(tmp_path):
    for name, value in (("a", "text"), ("b", b"\xff")):
        pq.write_table(pa.table({"v": [[value]]}), tmp_path / f"{name}.parquet")
    with pytest.raises(UnreadableFile, match="'v'.*separately"):
        loaded(f"{tmp_path}/*.parquet")


@pytest.mark.parametrize("source", ["in", "in/day=2026-03-01", "in/*/*/*", "in/day=2026-03-01/Place=a%2Fb+%25/0.csv"])
def test_folders_fill_the_tables_columns_wherever_the_path_starts(cli, catalog, source):
    save("in/day=2026-03-01/Place=a%2Fb+%25/0.csv", "id\n1\n")
    table = catalog.create_table("db.t", pa.schema({"id": pa.int64(), "day": pa.date32(), "place": pa.string()}))
    assert cli(f"load db.t {source}").err == ""
    table.append(read_files(source))
    assert rows(pyiceberg_rows(table)) == [(1, date(2026, 3, 1), "a/b+%")] * 2


def test_what_pyarrow_partitions_reads_back_equal(tmp_path):
    data = pa.table(
        {
            "id": [1, 2, 3],
            "name": ["é =/?", None, "NA"],
            "at": [datetime(2026, 3, 1, 9, 30, 0, 5), datetime(1999, 1, 1), None],
            "ok": [True, False, None],
        }
    )
    pq.write_to_dataset(data, tmp_path / "in", ["name", "at", "ok"])
    for found in (loaded(tmp_path / "in", data.schema), loaded(tmp_path / "in", folder_columns=True)):
        assert found.sort_by("id") == data


def test_the_file_wins_over_its_folder_and_the_inner_folder_over_the_outer():
    store = fsspec.filesystem("memory")
    store.pipe({"/lake/v=outer/v=inner/a.json": b'{"id": 1}', "/lake/v=outer/b.csv": b"id,v\n2,own\n"})
    try:
        assert rows(loaded("memory://lake", SCHEMA)) == [(1, "inner"), (2, "own")]
    finally:
        store.rm("/lake", recursive=True)


def test_a_file_without_a_header_lacks_the_columns_of_its_folders(tmp_path):
    save(tmp_path / "in/id=7/part-0.csv", "tea\n")
    assert rows(loaded(tmp_path / "in", SCHEMA, header_line=0), "id", "v") == [(7, "tea")]


def test_a_folder_that_does_not_fit_its_column_is_refused(tmp_path):
    save(tmp_path / "in/id=1/a.csv", "v\na\n")
    save(tmp_path / "in/id=x/a.csv", "v\nb\n")
    with pytest.raises(UnreadableFile, match="id=x/a.csv, in the name of a folder, column 'id': 'x' is not a number"):
        loaded(tmp_path / "in", SCHEMA)
    assert rows(loaded(tmp_path / "in", SCHEMA, null_values="x"), "id") == [1, None]


def test_a_new_table_gets_folder_columns_by_the_option_and_a_warning_without(cli, catalog):
    save("in/year=2026/month=03/a.csv", "id\n1\n")
    for flags in ("--dry-run", ""):
        assert "'year', 'month', which will not be loaded. Set --folder-columns" in cli(f"load db.t in {flags}").err
    assert catalog.load_table("db.t").schema.names == ["id"]
    assert cli("load db.with in --folder-columns --partition-by year").err == ""
    assert rows(pyiceberg_rows(catalog.load_table("db.with"))) == [(1, 2026, "03")]


def test_the_command_warns_of_a_column_that_it_leaves_null(cli, catalog):
    catalog.create_table("db.t", SCHEMA)
    save("a.csv", "id\n1\n")
    for flags in ("--dry-run", ""):
        assert cli(f"load db.t a.csv {flags}").err.count("Warning: db.t: this write has only nulls for 'v'") == 1


def test_uuids_and_json_in_parquet_keep_their_meaning(tmp_path):
    key = uuid.UUID(int=2**127)
    query = f"SELECT 1 AS n, '{key}'::UUID AS id, [{{'id': id}}] AS ids, '[1]'::JSON AS doc"
    duckdb.sql(query).write_parquet(f"{tmp_path}/f.parquet")
    assert rows(loaded(tmp_path / "f.parquet")) == [(1, key, [{"id": key}], "[1]")]
