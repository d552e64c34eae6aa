"""A manifest gives the same entries as objects, as columns from Polars, and as columns from fastavro."""

import io
import json
import pickle
import random
import subprocess
import sys
import uuid
from dataclasses import replace
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from unittest import mock

import fastavro
import pyarrow as pa
import pytest

from iceberg_orchestrate import CorruptFile, MaintenancePolicy, open_table
from iceberg_orchestrate.spec.arrow_versions import UUID
from iceberg_orchestrate.storage import manifest_decoding, native_avro
from iceberg_orchestrate.storage.avro import Container, encode_container, open_container
from iceberg_orchestrate.storage.file_set import FileSet
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.storage.manifest_reader import read_entries, read_files, read_manifest_list
from tests.support import FOREIGN_TABLES, NOW, ROOT, manifests_as_columns, pyiceberg_table, unreferenced_files

FOREIGN = json.loads((FOREIGN_TABLES / "expected.json").read_text()) if FOREIGN_TABLES.is_dir() else []
PARTITIONS = {
    "boolean": pa.array([True, False, None]),
    "double": pa.array([float("nan"), -0.0, None]),
    "float": pa.array([0.1, float("inf"), 0.0], pa.float32()),
    "decimal": pa.array([Decimal("-1.50"), Decimal("99999.99"), None], pa.decimal128(7, 2)),
    "date": pa.array([date(1969, 12, 31), date(2026, 3, 1), None]),
    "string": pa.array(["", "é/\0", None]),
    "binary": pa.array([b"", b"\xff\x00", None]),
    "fixed": pa.array([b"ab", b"\x00\x00", None], pa.binary(2)),
    "uuid": pa.array([uuid.uuid4().bytes, bytes(16), None], pa.binary(16)).cast(UUID),
    "only nulls": pa.nulls(3, pa.int64()),
}


def described(entries):
    """As text, in which 1 is not True, -0.0 is not 0.0, and NaN is NaN."""
    return [repr((*e[:4], *e.file._replace(statistics=e.file.statistics.maps()))) for e in entries]


def by_fastavro(state, manifest):
    with manifests_as_columns(), mock.patch.object(manifest_decoding, "native_columns", return_value=None):
        return described(read_entries(state, manifest))


def by_polars(state, manifest):
    with manifests_as_columns(), mock.patch.object(Container, "records", side_effect=AssertionError("fastavro ran")):
        return described(read_entries(state, manifest))


def manifests_of(table):
    state = table._handle.load()
    return state, {m.path: m for s in state.metadata.snapshots.values() for m in read_manifest_list(state, s)}.values()


@pytest.mark.parametrize(
    ("kind", "version"), [*((kind, 2) for kind in PARTITIONS), ("string", 1), ("string", 3), (None, 3)]
)
def test_our_manifests(catalog, kind, version):
    data = pa.table({"id": [1, 2, 3], "p": PARTITIONS[kind or "double"]})
    data = pa.concat_tables([data, data.set_column(0, "id", pa.array([4, 5, 6]))])
    properties = {"write.delete.mode": "merge-on-read"}
    table = catalog.create_table(
        "db.t", data.schema, ["p"] if kind else [], properties=properties, format_version=version
    )
    table.append(data)
    table.append(data.slice(0, 1))
    table.delete("id in (1, 2)")
    table.rewrite_manifests()
    table.compact()
    state, manifests = manifests_of(table)
    for manifest in manifests:
        assert not isinstance(read_files(state, manifest), FileSet)
        assert described(read_entries(state, manifest)) == by_polars(state, manifest) == by_fastavro(state, manifest)


@pytest.mark.skipif(not FOREIGN, reason="the folder of foreign tables is absent")
def test_other_writers_manifests(monkeypatch):
    monkeypatch.chdir(FOREIGN_TABLES)
    compared = 0
    for case in FOREIGN:
        state = open_table(case["metadata"])._handle.load()
        for manifest in read_manifest_list(state, state.metadata.head()):
            expected = described(read_entries(state, manifest))
            assert by_fastavro(state, manifest) == expected
            if not open_container(state.storage.read(manifest.path), "").may_prefix_fixed:
                assert by_polars(state, manifest) == expected
                compared += 1
    assert compared > 20


@pytest.fixture
def days(catalog):
    data = pa.table(
        {"id": range(12), "day": [date(2026, 1, 1) + timedelta(n // 2) for n in range(12)], "s": ["x"] * 12}
    )
    table = catalog.create_table("db.days", data.schema, ["day"])
    table.append(data)
    return table


def outcome(state, manifest):
    try:
        return described(read_entries(state, manifest))
    except CorruptFile:
        return "corrupt"


def test_the_decoders_agree_on_damaged_manifests(days):
    state, (manifest,) = manifests_of(days)
    path, chance = Path(local_path(manifest.path)), random.Random(0)
    whole = open_container(path.read_bytes(), "")
    ((count, body),) = whole.blocks
    places = (chance.randrange(len(body)) for _ in range(150))
    damaged = [body[:at] + bytes([chance.randrange(256)]) + body[at + 1 :] for at in places]
    results = []
    for bad in [*damaged, body + b"\0", body[:-1], body + body]:
        path.write_bytes(encode_container(whole.header["avro.schema"].encode(), {}, [bad, *[b""] * (count - 1)]))
        expected = outcome(state, manifest)
        with manifests_as_columns():
            found = outcome(state, manifest)
        results.append((expected, found))
    assert results[-3:] == [("corrupt", "corrupt")] * 3
    # With one exception: Polars takes any number but zero for a union's second branch, where fastavro fails.
    differing = [expected for expected, found in results if expected != found]
    assert set(differing) <= {"corrupt"} and len(differing) < len(results) / 8


def test_a_manifest_of_an_unusual_shape_is_left_to_fastavro(days):
    state, (manifest,) = manifests_of(days)
    expected, path = described(read_entries(state, manifest)), Path(local_path(manifest.path))
    reader = fastavro.reader(io.BytesIO(path.read_bytes()))
    schema = json.loads(reader.metadata["avro.schema"])
    for field in [*schema["fields"], *schema["fields"][-1]["type"]["fields"]]:
        if isinstance(field["type"], list):
            field["type"].reverse()
            del field["default"]
    with path.open("wb") as file:
        fastavro.writer(file, schema, list(reader), codec="zstandard")
    with manifests_as_columns():
        assert described(read_entries(state, manifest)) == expected


def test_statistics_outlive_their_manifest_and_travel_alone(days):
    expected = [task.file for task in days.scan("id > 7")._tasks()]
    with manifests_as_columns():
        files = [task.file for task in days.scan("id > 7")._tasks()]
        days.overwrite(days.scan().to_arrow())
        days.expire_snapshots(NOW)
    assert len(files) == 2 and files == expected == pickle.loads(pickle.dumps(files))
    assert len(pickle.dumps(files)) <= len(pickle.dumps(expected)) + 100


def test_maintenance_on_columns(days):
    with manifests_as_columns():
        days.append(days.scan("id < 4").to_arrow())
        assert days.health(MaintenancePolicy(min_input_files=2)).compactable_files == 4
        size = min(file.size_bytes for file in days.scan().plan_files())
        assert days.health(MaintenancePolicy(min_input_files=2, target_file_size_bytes=size)).small_files == 0
        assert days.compact().rewritten_files == 4
        days.delete("id = 11")
        days.expire_snapshots(NOW)
        assert not unreferenced_files(days) and not days.remove_orphan_files(NOW, allow_recent=True).paths
        ours = days.inspect.files()["file_path"].to_pylist()
    theirs = pyiceberg_table(days)
    assert sorted(ours) == sorted(task.file.file_path for task in theirs.scan().plan_files())
    assert sorted(theirs.scan().to_arrow()["id"].to_pylist()) == sorted([*range(11), *range(4)])


def test_a_list_that_names_more_entries_than_a_manifest_has(days):
    state, (manifest,) = manifests_of(days)
    with manifests_as_columns(), pytest.raises(CorruptFile, match="fewer than its manifest list says"):
        read_entries(state, replace(manifest, added_files=7))


def test_without_polars(days, monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    assert not native_avro.can_decode_natively()
    with manifests_as_columns():
        assert days.scan("id > 7").count() == 4


FORKS = """
import os, signal, sys, threading, time
from iceberg_orchestrate import load_catalog
from iceberg_orchestrate.storage import manifest_reader

def plan():
    assert len(load_catalog().table("db.days").scan("id > 7").plan_files()) == 2

def use_polars():
    import polars
    assert polars.DataFrame({"n": range(100_000)}).sort("n").group_by("n").len().height == 100_000

def in_a_fork(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, work

plan()
assert "polars" not in sys.modules
manifest_reader.COLUMNS_FROM_ENTRIES = manifest_reader.COLUMNS_FROM_FILES = 1
manifest_reader._FILES.clear()
planner = threading.Thread(target=plan)
planner.start()
while "polars" not in sys.modules:
    assert planner.is_alive()
    time.sleep(0.001)
in_a_fork(use_polars)  # while it is being imported
planner.join()
in_a_fork(use_polars)
use_polars()
in_a_fork(plan)
"""


def test_neither_our_use_of_polars_nor_the_users_hangs_a_forked_worker(days):
    subprocess.run([sys.executable, "-c", FORKS], check=True, cwd=ROOT)
