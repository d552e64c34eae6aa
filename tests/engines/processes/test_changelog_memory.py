"""A changelog takes far less memory than the files that it compares."""

from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from tests.core.test_memory import MIB, peak_of

COUNT, STEP = 30_000, 1000  # of rows, which take 300 MB


def documents(changed):
    for start in range(0, COUNT, STEP):
        ids = np.arange(start, start + STEP)
        yield pa.table({"id": ids, "doc": [f"{n:09}{int(changed and n % 2)}" * 1000 for n in ids.tolist()]})


def read_changelog(since, deleted, inserted, table):
    ids = {"DELETE": [], "INSERT": []}
    for batch in table.changes(since).changelog().to_batches():
        ids[batch["_change_type"][0].as_py()] += batch["id"].to_pylist()
    assert (sorted(ids["DELETE"]), sorted(ids["INSERT"])) == (list(deleted), list(inserted))


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", next(documents(False)).schema)


def test_a_rewrite(table):
    first = table.append(documents(False)).snapshot_id
    table.overwrite(documents(True))
    assert peak_of(partial(read_changelog, first, range(1, COUNT, 2), range(1, COUNT, 2))) < 250 * MIB


def test_a_delete_of_whole_files(table):
    first = table.append(documents(False)).snapshot_id
    table.delete("id >= 0")
    assert peak_of(partial(read_changelog, first, range(COUNT), ())) < 100 * MIB
