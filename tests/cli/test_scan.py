import csv
import datetime as dt
import io
import json
import math
import uuid
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

from iceberg_orchestrate.engines.cells import as_json
from iceberg_orchestrate.spec.arrow_versions import UUID
from tests.support import FOREIGN_TABLES, duckdb_connection

TEXT = 'a,"b"\\ \r\n\x1b[31m\x9b\u202e é😀'
KEY = uuid.UUID("f79c3e09-677c-4bbd-a479-3f349cb785e7")
# For each column: its type, a value, and that value in JSON.
TYPES = {
    "flag": (pa.bool_(), False, False),
    "long": (pa.int64(), 2**63 - 1, 2**63 - 1),
    "float": (pa.float32(), 0.1, 0.1),
    "whole": (pa.float64(), 2.0, 2.0),
    "huge": (pa.float64(), 1.5e300, 1.5e300),
    "nan": (pa.float64(), math.nan, "NaN"),
    "low": (pa.float64(), -math.inf, "-Infinity"),
    "tiny": (pa.decimal128(38, 12), Decimal("1e-12"), "0.000000000001"),
    "day": (pa.date32(), dt.date(1, 2, 3), "0001-02-03"),
    "time": (pa.time64("us"), dt.time(1, 2, 0), "01:02:00"),
    "naive": (pa.timestamp("us"), dt.datetime(1969, 1, 2, 3, 4, 5, 60), "1969-01-02T03:04:05.000060"),
    "instant": (pa.timestamp("us", "UTC"), dt.datetime(2024, 1, 2, tzinfo=dt.UTC), "2024-01-02T00:00:00+00:00"),
    "nanos": (pa.timestamp("ns"), 1, "1970-01-01T00:00:00.000000001"),
    'the "text"': (pa.string(), TEXT, TEXT),
    "empty": (pa.string(), "", ""),
    "uuid": (UUID, KEY.bytes, str(KEY)),
    "binary": (pa.binary(), b"\x00\xff", "AP8="),
    "fixed": (pa.binary(2), b"ab", "YWI="),
    "list": (pa.list_(pa.float64()), [1.5, None, math.inf], [1.5, None, "Infinity"]),
    "map": (pa.map_(pa.int32(), pa.list_(pa.binary())), [(1, [b"a"]), (2, [])], {"1": ["YQ=="], "2": []}),
    "struct": (pa.struct({"s": pa.string(), "d": pa.date32()}), {"s": TEXT, "d": None}, {"s": TEXT, "d": None}),
}


@pytest.fixture
def typed(catalog):
    """A row of nulls, and a row of values."""
    data = pa.table({"id": [1, 2]} | {name: pa.array([None, value], kind) for name, (kind, value, _) in TYPES.items()})
    table = catalog.create_table("db.typed", data.schema, format_version=3)
    table.append(data)
    return table


def test_json_holds_every_type(cli, typed):
    shown = cli("scan db.typed --format json")
    assert shown.json == [{"id": 1} | dict.fromkeys(TYPES), {"id": 2} | {name: row[2] for name, row in TYPES.items()}]
    assert not set(shown.out) & set("\x1b\x9b\u202e\r")


def test_csv_holds_every_type(cli, typed):
    Path("out.csv").write_bytes(cli("scan db.typed --format csv").out.encode())
    query = "SELECT * FROM read_csv('out.csv', all_varchar = true, allow_quoted_nulls = false)"
    nulls, values = pa.table(duckdb_connection().execute(query).arrow()).to_pylist()
    assert nulls == {"id": "1"} | dict.fromkeys(TYPES)
    for name, (_, _, expected) in TYPES.items():
        assert (values[name] if isinstance(expected, str) else json.loads(values[name])) == expected


@pytest.mark.parametrize("format", ["csv", "json"])
def test_load_reads_back_what_scan_wrote(cli, typed, catalog, format):
    Path(f"out.{format}").write_bytes(cli(f"scan db.typed --format {format}").out.encode())
    copy = catalog.create_table("db.copy", typed.schema, format_version=3)
    cli(f"load db.copy out.{format}")
    got, expected = copy.scan().to_arrow(), typed.scan().to_arrow()
    assert got.drop_columns("nan") == expected.drop_columns("nan")
    assert got["nan"].is_nan().to_pylist() == [None, True]


def test_slices_of_nested_columns_keep_their_own_values():
    values = [[{"m": [("a", [n, None])]}, None] if n % 3 else None for n in range(7)]
    array = pa.array(values, pa.list_(pa.struct({"m": pa.map_(pa.string(), pa.list_(pa.int32()))})))
    expected = [[{"m": {"a": [n, None]}}, None] if n % 3 else None for n in range(7)]
    for start in range(7):
        assert list(map(json.loads, as_json(array.slice(start, 2)).to_pylist())) == expected[start : start + 2]


def test_the_far_future_is_still_a_date():
    assert as_json(pa.array([2**31 - 1, None], pa.date32())).to_pylist() == ['"5881580-07-11"', "null"]
    assert as_json(pa.array([2**63 - 1], pa.timestamp("us"))).to_pylist() == ['"294247-01-10T04:00:54.775807"']


def test_long_output_is_whole_and_only_the_preview_is_cut(cli, catalog):
    data = pa.table({"n": range(40_000)})
    catalog.create_table("db.t", data.schema).append(data)
    assert cli("scan db.t --format json").json == data.to_pylist()
    assert cli("scan db.t --format csv").out.split() == ["n", *map(str, range(40_000))]
    preview = cli("scan db.t")
    assert (len(preview.out.splitlines()), "first 100 rows" in preview.err) == (101, True)
    assert len(cli("scan db.t --limit 150").out.splitlines()) == 151
    assert cli("scan db.t --count --where 'n >= 100'").out == "39900\n"
    assert cli("scan db.t --where 'n < 0' --format json").json == []
    assert cli("scan db.t --where 'n < 0' --format csv").out == "n\n"


def test_values_stay_text(cli, typed):
    shown = cli("scan db.typed --columns", 'id,the "text"').out
    assert shown.splitlines()[2] == r' 2  a,"b"\ \r\n\x1b[31m\x9b\u202e é😀'


def test_time_travel(cli, orders):
    first = orders.inspect.snapshots().to_pylist()[0]
    orders.create_tag("first", first["snapshot_id"])
    assert cli("scan shop.orders --count --ref first").out == "1\n"
    assert cli("scan shop.orders --count --snapshot-id", first["snapshot_id"]).out == "1\n"
    assert cli("scan shop.orders --count --as-of 2999-01-01T00:00Z").out == "3\n"
    assert "offset" in cli("scan shop.orders --as-of 2999-01-01", code=2).err
    assert "--snapshot-id, --as-of and --ref" in cli("scan shop.orders --ref first --snapshot-id 1", code=2).err


@pytest.mark.skipif(not FOREIGN_TABLES.exists(), reason="the tables of other engines are not here")
def test_every_reading_command_takes_other_engines_tables(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(FOREIGN_TABLES)
    for expected in json.loads(Path("expected.json").read_text()):
        location = expected["metadata"]
        assert len(cli("scan --format json", location).json) == expected["row_count"]
        assert len(list(csv.reader(io.StringIO(cli("scan --format csv", location).out)))) == expected["row_count"] + 1
        for command in ("describe", "history", "files", "lineage", "consumers", "tag"):
            cli(command, location)
        cli("health --html", tmp_path / "page.html", location)
