"""add_files, judged by DuckDB and PyIceberg."""

import math
import os
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import (
    AlreadyWritten,
    AuditFailed,
    CatalogError,
    CommitConflict,
    InvalidArgument,
    InvalidRows,
    NoMatchingFiles,
    Run,
    SchemaMismatch,
    UnreadableFile,
    UnsafeOperation,
)
from iceberg_orchestrate.commit.registered import identities
from tests.core.faults import intercept
from tests.support import (
    NOW,
    duckdb_connection,
    duckdb_query,
    files_on_disk,
    pyiceberg_catalog,
    pyiceberg_rows,
    rows,
    snapshots_of,
)

SCHEMA = pa.schema({"id": pa.int64(), "name": pa.string()})
MAPPING = "schema.name-mapping.default"
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA)


@pytest.fixture
def write(tmp_path):
    def write(name, data=None, **options):
        path = tmp_path / "old" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [1, 2], "name": ["a", "b"]} if data is None else data), path, **options)
        return path

    return write


def agreed(table, *columns):
    found = rows(table, *columns)
    assert found == rows(duckdb_query(table), *columns) == rows(pyiceberg_rows(table), *columns)
    return found


def refused(table, paths, error, match, **options):
    before = table.metadata_location, files_on_disk(table)
    with pytest.raises(error, match=match):
        table.add_files(paths, **options)
    assert (table.metadata_location, files_on_disk(table)) == before


def statistics(table):
    (file,) = table.inspect.files().to_pylist()
    kinds = ("value_counts", "null_value_counts", "nan_value_counts", "lower_bounds", "upper_bounds")
    return {kind: dict(file[kind] or {}) for kind in kinds}


def before_the_commit(action):
    pending = [action]
    return intercept(lambda name, _, moment: (name, moment) == ("_swap", "before") and pending and pending.pop()())


@pytest.mark.parametrize("version", [1, 2, 3])
def test_files_of_pyarrow_duckdb_and_polars(catalog, write, version):
    import polars as pl

    def data(number):
        columns = {"id": [number], "name": [f"n{number}"], "at": [NOON], "day": [date(2026, 3, number)]}
        columns |= {"price": pa.array([Decimal("-1.50")], pa.decimal128(9, 2)), "tags": [["x", None]]}
        return pa.table(columns | {"point": [{"x": 1.5, "y": number}]})

    table, folder = (
        catalog.create_table("db.t", data(1).schema, ["day"], format_version=version),
        write("a", data(1)).parent,
    )
    duckdb_connection().from_arrow(data(2)).write_parquet(str(folder / "b"))
    pl.from_arrow(data(3)).write_parquet(folder / "c")
    write("empty", data(1).slice(0, 0))
    (folder / "_SUCCESS").touch()
    result = table.add_files(folder)
    assert (result.added_rows, result.added_files) == (3, 3)
    assert [snapshot.operation for snapshot in snapshots_of(table)] == ["append"]
    assert agreed(table) == rows(pa.concat_tables(map(data, (1, 2, 3))).cast(table.schema))
    assert not files_on_disk(table, ".parquet")
    for where in ("id = 2", "name = 'n2'", "day = '2026-03-02'", "point.y = 2"):
        assert [task.path for task in table.scan(where).plan_files()] == [f"file://{folder}/b"]
        assert rows(duckdb_query(table, f"SELECT id FROM t WHERE {where}")) == [2]


def test_paths_and_globs(table, write, monkeypatch):
    for number, name in enumerate(["a.parquet", "x/b.parquet", "x/y/c.parquet", "x/_temporary/d.parquet", "x/e.bak"]):
        path = write(name, {"id": [number]})
    monkeypatch.chdir(path.parents[1])
    table.add_files(["a.parquet", f"file://{path.parent}/**/*.parquet"])
    assert agreed(table) == [(0, None), (1, None), (2, None)]
    refused(table, ["x/e.bak", "*.csv"], NoMatchingFiles, r"\*\.csv")
    refused(table, [], NoMatchingFiles, "No file was given")
    refused(table, [7], InvalidArgument, "not a path")
    path.write_bytes(path.read_bytes()[:-9])
    refused(table, path, UnreadableFile, "e.bak cannot be read as Parquet")


@pytest.mark.parametrize(("mode", "footer"), [("truncate(2)", True), ("full", False), ("counts", True), ("none", True)])
def test_statistics_are_those_of_our_own_files(catalog, write, mode, footer):
    data = pa.table(
        {
            "text": ["é" * 40, None, "\U0010ffff" * 3, "abc"],
            "bytes": [b"\xff\xff\xff", b"\x00", b"\x7f\x80\x81", None],
            "nans": [math.nan, math.nan, 0.0, None],
            "all_nan": [math.nan] * 4,
            "nulls": pa.nulls(4, pa.int64()),
            "small": pa.array([-3, 1, 2, 100], pa.int8()),
            "price": pa.array([Decimal("-1.50"), None, Decimal("2.00"), None], pa.decimal128(20, 2)),
            "at": [datetime(1500, 1, 1, tzinfo=UTC), NOON, None, NOON],
            "point": [{"x": 1}, None, {"x": None}, {"x": -1}],
            "list": [[1], [], None, [None]],
        }
    )
    properties = {"write.metadata.metrics.default": mode}
    added, appended = (catalog.create_table(name, data.schema, properties=properties) for name in ("db.a", "db.b"))
    added.add_files(write("a", data, write_statistics=footer, row_group_size=2, use_deprecated_int96_timestamps=True))
    appended.append(data)
    assert statistics(added) == statistics(appended)
    assert bool(statistics(added)["lower_bounds"]) == (mode not in ("counts", "none"))
    assert added.scan("nans is nan").count() == 2
    assert added.scan("at < '1600-01-01T00:00Z'").count() == 1


def test_narrower_types_get_bounds_of_the_tables_type(catalog, write):
    wide = pa.schema({"id": pa.int64(), "x": pa.float64(), "price": pa.decimal128(20, 2)})
    narrow = pa.schema({"id": pa.int16(), "x": pa.float32(), "price": pa.decimal128(4, 2)})
    table = catalog.create_table("db.t", wide)
    table.add_files(write("a", pa.table({"id": [-7], "x": [0.5], "price": [Decimal("1.25")]}, narrow)))
    assert agreed(table) == [(-7, 0.5, Decimal("1.25"))]
    assert rows(pyiceberg_rows(table, row_filter="id = -7 and x = 0.5"), "id") == [-7]
    assert not table.scan("id > -7 or x < 0.5 or price > 1.25").plan_files()


MISFITS = {
    "long": [pa.array([1], pa.uint32()), pa.array([1], pa.uint64()), pa.array(["1"]), pa.array([[1]]), pa.nulls(1)],
    "int": [pa.array([1], pa.int64()), pa.array([1], pa.uint8()), pa.array([1], pa.date32())],
    "float": [pa.array([1.0])],
    "string": [pa.array([b"a"])],
    "timestamptz": [pa.array([1], pa.timestamp(*how)) for how in (("ms", "UTC"), ("ns", "UTC"), ("us",))],
    "timestamp": [pa.array([1], pa.timestamp("us", "UTC"))],
    "time": [pa.array([1], pa.time32("ms"))],
    "decimal(9, 2)": [pa.array([1], pa.decimal128(*digits)) for digits in ((9, 1), (10, 2))],
    "uuid": [pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=2**127).bytes], pa.binary(16))],
}


@pytest.mark.parametrize("kind", MISFITS)
def test_types_that_an_engine_would_misread(table, write, kind):
    table.add_column("c", kind)
    for values in MISFITS[kind]:
        refused(table, [write("a"), write("b", {"c": values})], SchemaMismatch, "old/b: column 'c' .* append its rows")


def test_columns_that_do_not_fit(catalog, write):
    inner = pa.struct([pa.field("x", pa.int64(), False), ("y", pa.int64())])
    tags = pa.list_(pa.field("element", pa.int64(), False))
    schema = pa.schema([pa.field("id", pa.int64(), False), ("point", inner), ("tags", tags), ("name", pa.string())])
    table = catalog.create_table("db.t", schema)
    for data, problem in [
        ({"id": [1], "Name": ["a"]}, "'Name' that the table lacks.*Did you mean 'name'"),
        ({"id": [1], "point": [{"x": 1, "z": 1}]}, "'point.z' that the table lacks"),
        (pa.table([[1], [2]], ["id", "id"]), "second column that maps to 'id'"),
        ({"name": ["a"]}, "lacks the required column 'id'"),
        ({"id": [1], "point": [{"y": 1}]}, "'point.x' is required"),
        ({"id": [1, None]}, "nulls in the required column 'id'"),
        ({"id": [1, 2], "point": [{"x": 1}, {"x": None}]}, "required column 'point.x'"),
        ({"id": [1], "tags": [[1, None]]}, "required column 'tags.element'"),
    ]:
        refused(table, write("a", data, write_statistics=False), SchemaMismatch, problem)
    refused(table, write("a", {"id": [1], "name": pa.array([b"\xff"]).view(pa.string())}), UnreadableFile, "UTF")
    table.add_files(write("a", {"id": [1, 2], "point": [{"x": 1}, None], "tags": [[1], None]}))
    assert rows(table) == rows(duckdb_query(table)) == [(1, {"x": 1, "y": None}, [1], None), (2, None, None, None)]


def test_field_ids_have_to_be_the_tables(table, write):
    def numbered(*ids):
        fields = (f.with_metadata({"PARQUET:field_id": str(n)}) if n else f for f, n in zip(SCHEMA, ids, strict=True))
        return write("a", pa.table({"id": [1], "name": ["a"]}, pa.schema(fields)))

    refused(table, numbered(2, 1), SchemaMismatch, "has the field id 2, and the table's has 1")
    refused(table, numbered(1, None), SchemaMismatch, "all or none")
    table.add_files(numbered(1, 2))
    assert agreed(table) == [(1, "a")]


@pytest.mark.parametrize(
    ("term", "together", "apart"),
    [
        ("c", ["a", "a"], ["a", None]),
        ("truncate(1, c)", ["ab", "ac"], ["ab", "bb"]),
        ("bucket(2, c)", [1, 2, 4], [1, 3, 4]),  # the least and the greatest share a bucket
        ("day(c)", [NOON, NOON.replace(hour=23)], [NOON, NOON.replace(day=2)]),
    ],
)
def test_a_file_belongs_to_one_partition(catalog, write, term, together, apart):
    table = catalog.create_table("db.t", pa.table({"c": together}).schema, [term])
    refused(table, write("a", {"c": apart}, row_group_size=1), InvalidRows, "old/a has rows of several partitions")
    table.add_files([write("a", {"c": together}), write("b", pa.table({"c": [None]}, table.schema))])
    table.append(pa.table({"c": [*together, None]}))
    assert rows(table.inspect.partitions(), "file_count") == [2, 2]


def test_hive_folders(catalog, write):
    table = catalog.create_table("db.t", SCHEMA.append(pa.field("day", pa.date32())), ["name", "day"])
    for name, problem in [
        ("name=a/p", "lacks the column 'day'"),
        ("name=a/day=03-01/p", "'03-01' for 'day'"),
        ("name=a/day=2026-03-01T09%3A00/p", "for 'day'"),
        ("name=NULL/day=2026-03-01/p", "'NULL' for 'name'"),
    ]:
        refused(table, write(name, {"id": [1]}), SchemaMismatch, problem)
    refused(table, write("id=1/p", {"name": ["a"]}), SchemaMismatch, "'id' only in a folder's name")
    write("good/name=a%2Fb/day=2026-03-01/p", {"id": [1, 2]})
    table.add_files(write("good/name=__HIVE_DEFAULT_PARTITION__/day=2026-03-02/p", {"id": [3]}).parents[2])
    expected = [(1, "a/b", date(2026, 3, 1)), (2, "a/b", date(2026, 3, 1)), (3, None, date(2026, 3, 2))]
    assert agreed(table) == expected
    assert rows(duckdb_query(table, "SELECT id FROM t WHERE name = 'a/b' OR id = 9")) == [1, 2]
    table.set_partitioning([])
    table.delete("id = 1")
    assert agreed(table) == expected[1:]


def test_a_name_stays_with_the_column_that_had_it(catalog, write):
    table = catalog.create_table("db.t", pa.schema(dict.fromkeys("abc", pa.int64())))
    table.add_files(write("a", {"a": [1], "b": [2], "c": [3]}))
    table.rename_column("a", "first")
    table.add_column("later", "long")
    table.add_files([write("b", {"first": [4], "later": [5]}), write("c", {"a": [6]})])
    table.drop_column("b")
    table.rename_column("c", "b")
    table.add_column("a", "long")
    assert agreed(table, "first", "b", "later", "a") == [(1, 3, None, None), (4, None, 5, None), (6, None, None, None)]
    refused(table, write("d", {"a": [7]}), SchemaMismatch, "would be read as an earlier column")


def test_an_existing_mapping_is_completed(table, write):
    table.set_properties({MAPPING: '[{"field-id": 1, "names": ["key"]}]'})
    table.add_files([write("a"), write("b", {"key": [3]})])
    assert agreed(table) == [(1, "a"), (2, "b"), (3, None)]


def test_every_spelling_of_a_path(catalog, table, write, tmp_path):
    path = write("a.parquet")
    (tmp_path / "link").symlink_to(path.parent)
    (tmp_path / "soft.parquet").symlink_to(path)
    (tmp_path / "hard.parquet").hardlink_to(path)
    spellings = [path, f"file:{path}", f"file://localhost{path}", f"{path.parent}/../old//a.parquet", path.parent]
    spellings += [tmp_path / "link/a.parquet", tmp_path / "soft.parquet", tmp_path / "hard.parquet"]
    for spelling in spellings:
        refused(table, [path, spelling], InvalidArgument, "named twice")
    pyiceberg_catalog(catalog).load_table("db.t").add_files([str(tmp_path / "soft.parquet")])
    for spelling in spellings:
        refused(table, [write("../new"), spelling], AlreadyWritten, r"\.parquet is in db.t already")
    assert identities("s3a://lake//a/./b", by_inode=True) == identities("s3://lake/a/b", by_inode=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_whose_rows_have_moved_on(catalog, write, version):
    table = catalog.create_table("db.t", SCHEMA, format_version=version)
    path = write("a")
    table.add_files(path)
    table.create_tag("keeps the file")
    table.delete("id = 1")
    refused(table, path, AlreadyWritten, "or was until")
    refused(table, files_on_disk(table, ".parquet"), AlreadyWritten, "already")
    table.append([{"id": 3}])
    table.compact()
    table.append([{"id": 4}])
    table.expire_snapshots(NOW)
    refused(table, path, AlreadyWritten, "or was until")
    table.add_files(other := write("b", {"id": [5]}), run=Run("undone"))
    table.undo("undone")
    table.add_files(other)
    assert agreed(table, "id") == [2, 3, 4, 5]


@pytest.mark.parametrize("audit", [None, lambda _: True])
def test_a_rival_adds_the_same_file(table, write, audit):
    path = write("a")
    with before_the_commit(lambda: table.add_files(path)), pytest.raises(AlreadyWritten, match="old/a"):
        table.add_files([path, other := write("b", {"id": [3]})], audit=audit)
    with before_the_commit(lambda: table.set_partitioning(["id"])):
        table.add_files(other, audit=audit)
    assert agreed(table, "id") == [1, 2, 3]
    assert {"id": 3} in table.inspect.files()["partition"].to_pylist()


def test_a_rival_gives_the_name_to_another_column(table, write):
    def rival():
        table.rename_column("name", "label")
        table.add_column("name", "long")

    with before_the_commit(rival), pytest.raises(SchemaMismatch, match="'name'"):
        table.add_files(write("a"))
    assert table.snapshot() is None


def test_an_expiry_deletes_an_undone_file_while_it_is_added_again(table, write):
    table.append([{"id": 0}])
    table.add_files(path := write("a"), run=Run("undone"))
    table.undo("undone")
    with before_the_commit(lambda: table.expire_snapshots(NOW)), pytest.raises(CommitConflict, match="expired"):
        table.add_files(path)
    assert (path.exists(), agreed(table, "id")) == (False, [0])


def test_added_to_a_branch_and_to_main(table, write):
    table.append([{"id": 0}])
    path, other = write("a"), write("b", {"id": [3]})
    table.add_files([path, other], branch="both")
    table.add_files(other, branch="fine")
    table.add_files(path)
    table.compact()
    with pytest.raises(AlreadyWritten, match="old/a was added to both 'both' and 'main'"):
        table.publish("both")
    table.publish("fine")
    assert table.publish("fine").skipped
    assert agreed(table, "id") == [0, 1, 2, 3]


def test_a_branch_that_is_staged_again_does_not_carry_a_file_onto_itself(table, write):
    table.append([{"id": 0}])
    table.add_files(path := write("a"), branch="staged", run=Run("r", step="files"))
    table.add_files(path, branch="staged", run=Run("r", step="files", generation=1))
    table.append([{"id": 3}], branch="staged", run=Run("r", step="rows"))
    table.add_files(path)
    table.append([{"id": 4}], branch="staged", run=Run("r", step="rows", generation=1))
    assert rows(table.scan(ref="staged"), "id") == [0, 1, 2, 4]
    with pytest.raises(CommitConflict, match="Run that step again"):
        table.publish("staged")


def test_no_failure_deletes_a_file(table, write):
    def refuse():
        raise CatalogError("No.")

    path = write("a")
    refused(table, path, AuditFailed, "untouched", audit=lambda staged: staged.count() != 2)
    with before_the_commit(refuse), pytest.raises(CatalogError):
        table.add_files(path)
    with pytest.raises(AlreadyWritten), table.transaction() as changes:
        changes.add_files(path)
        changes.add_files(path)
    table.expire_snapshots(NOW)
    assert MAPPING not in table.properties
    first = table.add_files(path, run=Run("r"), audit=lambda staged: rows(staged, "id") == [1, 2])
    for run in (Run("r"), Run("r", generation=1)):
        again = table.add_files(path, run=run)
        assert (again.skipped, again.snapshot_id) == (True, first.snapshot_id)
    refused(table, path, AlreadyWritten, "already has the rows", run=Run("r", generation=1), on_rerun="error")
    refused(table, path, AlreadyWritten, "old/a is in", run=Run("r", generation=1), on_rerun="append")
    assert agreed(table, "id") == [1, 2]


def test_in_a_transaction_with_a_checkpoint(table, write):
    with table.transaction(consumed=table.checkpoint("import").advanced_to(1)) as changes:
        changes.add_column("n", "long")
        changes.add_files(write("a", {"id": [1, 2], "n": [10, 20]}))
        changes.rename_column("n", "amount")
        changes.delete("amount = 10")
    assert agreed(table) == [(2, None, 20)]
    assert table.checkpoint("import").value == 1


@pytest.mark.parametrize("mode", ["copy-on-write", "merge-on-read"])
def test_row_ids_and_later_work(catalog, write, mode):
    properties = {f"write.{kind}.mode": mode for kind in ("delete", "merge")}
    table = catalog.create_table("db.t", SCHEMA, properties=properties, format_version=3)
    start = table.append([{"id": 0, "name": "own"}]).snapshot_id
    paths = [write("a"), write("b", {"id": [3, 4, 5], "name": list("cde")}, row_group_size=2)]
    table.add_files(paths)
    table.append([{"id": 6, "name": "own"}])
    assert rows(table.scan(columns=["id", "_row_id"])) == [(n, n) for n in range(7)]
    assert table.remove_orphan_files(NOW, allow_recent=True).deleted_files == 0
    table.merge([{"id": 5, "name": "new"}], on=["id"])
    table.delete("id = 3")
    changes = rows(table.changes(start).changelog(), "id", "_change_type")
    assert [change for change in changes if change[1] != "INSERT"] == [(3, "DELETE"), (5, "DELETE")]
    table.erase("name = 'a'")
    assert not paths[0].exists()
    table.compact(strategy="sort", sort_by=["id"])
    table.expire_snapshots(NOW)
    assert not paths[1].exists()
    assert rows(table.scan(columns=["id", "_row_id"])) == [(n, n) for n in (0, 2, 4, 5, 6)]
    assert agreed(table, "name") == ["b", "d", "new", "own", "own"]


def test_a_column_that_is_only_a_pandas_range_is_refused(catalog, tmp_path):
    import pandas as pd

    table = catalog.create_table("db.ranged", pa.schema({"id": pa.int64(), "v": pa.int64()}))
    pd.DataFrame({"v": [7, 8]}, pd.RangeIndex(1, 3, name="id")).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(SchemaMismatch, match="'id' only as a pandas index"):
        table.add_files([tmp_path / "a.parquet"])


def test_another_tables_data_folder_is_refused(catalog):
    one, other = (catalog.create_table(name, pa.schema({"id": pa.int64()})) for name in ("db.one", "db.other"))
    one.append([{"id": 1}])
    with pytest.raises(UnsafeOperation, match="folder of an Iceberg table"):
        other.add_files([f"{one.location}/data"])
