"""The main jobs on one table, with another engine as the judge of its rows after each."""

import pyarrow as pa
import pytest

from iceberg_orchestrate import AuditFailed, Run
from tests.support import NOW, files_on_disk, rows, unreferenced_files

SCHEMA = pa.schema([("id", pa.int64()), ("day", pa.int32()), ("note", pa.string())])


def data(*values):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in values], SCHEMA)


def run_main_jobs(catalog, name, read, insert, **options):
    """The other engine's `read(name)` gives the table's rows as tuples, and its `insert(name, rows)` appends."""
    table = catalog.create_table(name, SCHEMA, ["day"], **options)

    def expect(*wanted):
        assert sorted(read(name)) == rows(table) == sorted(wanted)

    first = [(1, 1, "a"), (2, 1, "b"), (3, 2, "c"), (4, 2, None)]
    assert table.append(data(*first), run=Run("load")).added_rows == 4
    assert table.append(data(*first), run=Run("load")).skipped
    expect(*first)

    archive = catalog.create_table(f"{name}_archive", SCHEMA)
    consumer = table.consumer("archive", into=archive)
    batch = consumer.poll()
    archive.append(batch.to_arrow(), consumed=batch)
    theirs = [(5, 1, "é"), (6, 3, "f")]
    insert(name, theirs)
    assert table.append(data(*first), run=Run("load")).skipped
    batch = consumer.poll()
    assert rows(batch.to_arrow()) == theirs
    archive.append(batch.to_arrow(), consumed=batch)
    assert consumer.poll() is None and sorted(read(archive.name)) == first + theirs
    table.release_lease("archive")

    table.overwrite(data((7, 2, "g")), "day = 2")
    expect((1, 1, "a"), (2, 1, "b"), (7, 2, "g"), *theirs)
    table.upsert(data((5, 1, "E"), (8, 3, "h")), on=["id"])
    table.delete("id in (1, 6)")
    left = [(2, 1, "b"), (5, 1, "E"), (7, 2, "g"), (8, 3, "h")]
    expect(*left)

    with pytest.raises(AuditFailed) as failure:
        table.append(data((9, 3, None)), audit=lambda staged: False)
    expect(*left)
    table.drop_branch(failure.value.branch)
    table.append(data((9, 3, "i")), audit=lambda staged: staged.count() == 5)
    table.append(data((10, 1, "j")), branch="staging")
    insert(name, [(11, 2, "k")])
    left += [(9, 3, "i"), (11, 2, "k")]
    expect(*left)
    table.publish("staging")
    table.drop_branch("staging")
    left += [(10, 1, "j")]
    expect(*left)

    table.rename_column("note", "remark")
    table.widen_column("day", "long")
    table.add_column("size", "long")
    table.set_partitioning(["bucket(2, id)"])
    table.append([{"id": 12, "day": 2**40, "remark": "l", "size": 1}])
    insert(name, [(13, 4, "m", 2)])
    left = [(*row, None) for row in left] + [(12, 2**40, "l", 1), (13, 4, "m", 2)]
    expect(*left)
    table.drop_column("remark")
    left = [(number, day, size) for number, day, _, size in left]
    expect(*left)

    assert table.rewrite_manifests().changed
    expect(*left)
    assert table.compact().after.data_files == 2
    assert table.expire_snapshots(NOW).deleted_files
    stray = f"{min(files_on_disk(table, '.parquet'))}.stray"
    open(stray, "x").close()
    assert any(path.endswith(".stray") for path in table.remove_orphan_files(NOW, allow_recent=True).paths)
    assert all(path.endswith(".crc") for path in unreferenced_files(table))
    insert(name, [(14, 4, 3)])
    expect(*left, (14, 4, 3))


def as_values(rows):
    """For an INSERT statement."""
    return ", ".join(map(repr, rows))
