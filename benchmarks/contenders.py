"""Work for a new process. Each function imports its library, reads its input, and returns the work to be timed.

This module imports nothing else, so that one contender's process holds nothing of another's.
"""

import multiprocessing
import sys
import time
from pathlib import Path

KEY = ["l_orderkey", "l_linenumber"]


def in_new_process(prepare, *arguments, without_fast=False):
    """The seconds that the work took, its result, and the process's peak resident size."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (prepare, arguments, without_fast))


def _measure(prepare, arguments, without_fast):
    if without_fast:
        sys.modules["polars"] = None
    work, summarize = prepare(*arguments)
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    return seconds, summarize(result), peak_bytes()


def peak_bytes():
    status = Path("/proc/self/status").read_text()  # unlike getrusage, it does not count the parent's peak
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def _nothing(_):
    return None


def _rows(path):
    """A task that has rows has used Arrow's conversions, which import pandas."""
    import pyarrow as pa

    pa.array([0])
    with pa.OSFile(path) as file:
        return pa.ipc.open_file(file).read_all()


def _digest(rows):
    import pyarrow as pa
    import pyarrow.compute as pc

    rows = pa.table(rows)
    return rows.num_rows, pc.sum(rows[0]).as_py(), pc.sum(pc.binary_length(rows[-1].cast(pa.large_string()))).as_py()


def open_catalog(folder):
    from iceberg_orchestrate import load_catalog

    catalog = load_catalog(
        "lake", type="sql", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}/tables"
    )
    catalog.list_namespaces()
    return catalog


def ours(action, folder, name, path=None):
    catalog, rows = open_catalog(folder), path and _rows(path)
    actions = {
        "append": lambda table: table.append(rows),
        "upsert": lambda table: table.upsert(rows, on=KEY),
        "compact": lambda table: table.compact(),
        "scan": lambda table: table.scan().to_arrow(),
    }
    return lambda: actions[action](catalog.load_table(name)), _digest if action == "scan" else _nothing


def delta_rs(action, folder, path=None):
    import pyarrow.dataset  # noqa: F401
    from deltalake import DeltaTable, WriterProperties, write_deltalake

    rows, zstd = path and _rows(path), WriterProperties(compression="ZSTD", compression_level=1)

    def upsert(table):
        same_key = " and ".join(f"t.{column} = s.{column}" for column in KEY)
        merger = table.merge(rows, same_key, source_alias="s", target_alias="t", writer_properties=zstd)
        return merger.when_matched_update_all().when_not_matched_insert_all().execute()

    actions = {
        "append": lambda table: write_deltalake(table, rows, mode="append", writer_properties=zstd),
        "upsert": upsert,
        "compact": lambda table: table.optimize.compact(writer_properties=zstd),
        "scan": lambda table: table.to_pyarrow_table(),
    }
    return lambda: actions[action](DeltaTable(folder)), _digest if action == "scan" else _nothing


def our_plan(folder, name, where):
    catalog = open_catalog(folder)
    return lambda: catalog.load_table(name).scan(where).plan_files(), lambda files: frozenset(f.path for f in files)


def pyiceberg_plan(folder, name, where):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("lake", uri=f"sqlite:///{folder}/catalog.db", warehouse=f"file://{folder}/tables")
    catalog.list_namespaces()
    return (
        lambda: list(catalog.load_table(name).scan(where).plan_files()),
        lambda tasks: frozenset(task.file.file_path for task in tasks),
    )
