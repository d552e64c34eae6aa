"""A merge whose data is larger than its memory."""

import multiprocessing

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import duration, print_table, scratch_catalog
from benchmarks.scale import peak_of
from tests.support import duckdb_query

ROWS = 50_000_000
EVENTS = 16_000_000
SPREAD = 60_000_011  # a prime, so that the events' keys are distinct, in no order, and a sixth of them new
STEP = 7_919_993
BATCH = 100_000


def _rows(ids, lsn):
    """About 120 bytes each, with text that compresses as a name and an address might."""
    numbers = [pa.array(ids * factor % 10**18 + lsn).cast(pa.string()) for factor in (6_364_136_223, 1_442_695_040)]
    return {
        "id": ids,
        "lsn": np.full(len(ids), lsn),
        "amount": ids % 1000 + lsn,
        "name": pc.binary_join_element_wise("customer number ", numbers[0], ""),
        "address": pc.binary_join_element_wise("flat ", numbers[1], " in the long street by the river", ""),
    }


def _events():
    """Of ten, one is a delete and one is older than its row."""
    for start in range(0, EVENTS, BATCH):
        numbers = np.arange(start, start + BATCH)
        rows = _rows(numbers * STEP % SPREAD, 2) | {"lsn": np.where(numbers % 10 == 1, 0, 2)}
        yield pa.table(rows | {"op": pa.array(["d", *"u" * 9]).take(numbers % 10)})


def _merge(table):
    result = table.merge(_events(), on=["id"], order_by="lsn", delete_when="op = 'd'", exclude=["op"])
    return result.added_rows, result.updated_rows, result.deleted_rows


def _expected():
    """The count, and the sums of the keys and the orders, from arrays alone."""
    numbers, lsn = np.arange(EVENTS), np.full(SPREAD, -1, np.int8)
    ids, lsn[:ROWS] = numbers * STEP % SPREAD, 1
    lsn[ids] = np.where(numbers % 10 == 0, -1, np.maximum(lsn[ids], np.where(numbers % 10 == 1, 0, 2)))
    (live,) = np.nonzero(lsn >= 0)
    return len(live), int(live.sum()), int(lsn[live].sum(dtype=np.int64))


def _measured(layout, **options):
    with scratch_catalog() as catalog:
        table = catalog.create_table("db.t", pa.table(_rows(np.arange(1), 1)).schema, **options)
        table.append(pa.table(_rows(np.arange(start, start + BATCH), 1)) for start in range(0, ROWS, BATCH))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            counts, seconds, peak = pool.apply(peak_of, (_merge, table))
        (found,) = duckdb_query(table, "SELECT count(*), sum(id), sum(lsn) FROM t").to_pylist()
        assert tuple(found.values()) == _expected(), found
    return [layout, *(f"{count:,}" for count in counts), duration(seconds), f"{peak / 10**6:.0f} MB"]


def memory():
    """DuckDB checks each result."""
    lines = [
        _measured("Unpartitioned"),
        _measured("16 buckets, sorted", partition_by=["bucket(16, id)"], sort_by=["id"]),
    ]
    work = f"A {sum(rows.nbytes for rows in _events()) / 10**9:.1f} GB feed into {ROWS:,} rows"
    print_table([work, "Added", "Updated", "Deleted", "Time", "Peak memory (under 1.2 GB)"], lines)
