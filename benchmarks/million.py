"""A table of a million files against one of 30,000, and a process that touches 2,000 tables."""

import itertools
import statistics
import uuid
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pyarrow as pa

from benchmarks.contenders import in_new_process
from benchmarks.harness import duration, lineitem, print_table, scratch_folder
from benchmarks.upkeep_work import FILES_PER_DAY, FIRST_DAY, OPERATIONS, large_table, touch_tables
from examples.spark_story import our_catalog
from iceberg_orchestrate.commit.manifest_layout import entries_per_manifest
from iceberg_orchestrate.spec.manifests import ADDED, Entry, Statistics
from iceberg_orchestrate.spec.metadata import Ref, now_ms
from iceberg_orchestrate.spec.updates import add_snapshot, set_ref
from iceberg_orchestrate.storage.locations import local_path
from iceberg_orchestrate.storage.manifest_writer import encode_manifest, encode_manifest_list

SIZES = (30_000, 1_000_000)
SHIP_DATE = 11  # its field id
SNAPSHOT_ID = 1


def _write_manifest(state, template, numbers):
    """Entries for files that do not exist, a hundred a day, each with a real file's statistics and its own day."""

    def entry(number):
        day = FIRST_DAY + timedelta(number // FILES_PER_DAY)
        days = (day - date(1970, 1, 1)).days
        *counts, lower, upper = template.statistics.maps()
        own = {1: (number * 1000).to_bytes(8, "little"), SHIP_DATE: days.to_bytes(4, "little")}
        known = Statistics(*counts, lower | own, upper | own | {1: (number * 1000 + 999).to_bytes(8, "little")})
        path = f"{state.metadata.location}/data/l_shipdate_day={day}/00000-0-{uuid.uuid4()}-00001.parquet"
        return Entry(ADDED, SNAPSHOT_ID, None, None, template._replace(path=path, partition=(days,), statistics=known))

    location = f"{state.metadata.location}/metadata/{uuid.uuid4()}-m0.avro"
    manifest, data = encode_manifest(state.metadata, location, list(map(entry, numbers)), SNAPSHOT_ID, 1)
    state.storage.write(location, data)
    return manifest


def _new_table(catalog, name):
    return catalog.create_table(name, lineitem().schema, ["day(l_shipdate)"])


def _real_file(catalog):
    table = _new_table(catalog, "db.sample")
    table.append(lineitem().slice(0, 1000).set_column(10, "l_shipdate", pa.repeat(FIRST_DAY, 1000)))
    return table.scan()._tasks()[0].file


def _generated(catalog, name, template, count):
    table = _new_table(catalog, name)
    state = table._handle.load()
    step = entries_per_manifest(state.metadata)
    shares = [range(start, min(start + step, count)) for start in range(0, count, step)]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        manifests = list(pool.map(partial(_write_manifest, state, template), shares))
    return _with_snapshot(table, manifests, template)


def _with_snapshot(table, manifests, template):
    state, count = table._handle.load(), sum(manifest.live_files for manifest in manifests)
    totals = {"data-files": count, "records": count * 1000, "files-size": count * template.size_bytes}
    totals |= dict.fromkeys(("delete-files", "position-deletes", "equality-deletes"), 0)
    snapshot = {
        "sequence-number": 1,
        "snapshot-id": SNAPSHOT_ID,
        "timestamp-ms": now_ms(),
        "summary": {"operation": "append", **{f"total-{key}": str(value) for key, value in totals.items()}},
        "manifest-list": f"{table.location}/metadata/snap-1-1-{uuid.uuid4()}.avro",
    }
    state.storage.write(snapshot["manifest-list"], encode_manifest_list(2, snapshot, manifests))
    table._handle.backend.commit(state, [], [add_snapshot(snapshot), set_ref("main", Ref(SNAPSHOT_ID, "branch"))])
    return table


def million(repeats):
    lines = []
    with scratch_folder() as folder:
        catalog = our_catalog(folder)
        template = _real_file(catalog)
        tables = {count: _generated(catalog, f"db.files{count}", template, count) for count in SIZES}
        with pa.ipc.new_file(str(folder / "rows.arrow"), lineitem().schema) as writer:
            writer.write_table(lineitem().slice(0, 1000))
        for name, per_file in OPERATIONS.items():
            for without_fast in (False, True):
                # Without `fast` one pass over a million files takes a minute, nearly all of it in fastavro.
                turns = 2 * repeats - 1 if not per_file else 1 if without_fast else repeats
                if without_fast and per_file and name != "Full plan":
                    continue
                runs = {count: [] for count in SIZES}
                for _, count in itertools.product(range(turns), SIZES):
                    arguments = name, str(folder), tables[count].name, count
                    if name == "Expiry":  # so that there are files to delete, and every manifest has to be read
                        in_new_process(large_table, "Overwrite of one day", *arguments[1:])
                    runs[count].append(in_new_process(large_table, *arguments, without_fast=without_fast))
                small, large = (statistics.median(seconds for seconds, _, _ in runs[count]) for count in SIZES)
                growth = f"{large / small * SIZES[0] / SIZES[1]:.2f}x per file" if per_file else f"{large / small:.2f}x"
                peak = f"{max(peak for _, _, peak in runs[SIZES[1]]) / 10**6:,.0f} MB"
                lines.append([name + ", without `fast`" * without_fast, duration(small), duration(large), growth, peak])
    print_table(["Work", "30,000 files", "1,000,000 files", "Growth", "Peak memory"], lines)


def many_tables():
    """Each has 2,000 files, in a link to one manifest."""
    with scratch_folder() as folder:
        catalog, names = our_catalog(folder), [f"db.t{number}" for number in range(2000)]
        template = _real_file(catalog)
        manifest = _write_manifest(catalog.load_table("db.sample")._handle.load(), template, range(2000))
        for name in names:
            table = _new_table(catalog, name)
            own = replace(manifest, path=f"{table.location}/metadata/{uuid.uuid4()}-m0.avro")
            Path(local_path(own.path)).hardlink_to(local_path(manifest.path))
            _with_snapshot(table, [own], template)
        _, resident, _ = in_new_process(touch_tables, str(folder), names)
    sizes = [f"{size / 10**6:.0f} MB" for size in resident.values()]
    print_table(["Tables planned, of 2,000 files each", *(f"{count:,}" for count in resident)], [["Memory", *sizes]])
