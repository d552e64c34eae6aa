"""Trino and this library on the same tables."""

import pytest
from trino.exceptions import TrinoQueryError

from iceberg_orchestrate import MaintenancePolicy, SchemaMismatch
from tests.support import NOW, files_on_disk, metadata_of, rows
from tests.wide.jobs import SCHEMA, as_values, data, run_main_jobs


def distinct_counts(trino, name):
    return {row[0]: row[2] for row in trino(f"SHOW STATS FOR {name}") if row[0]}


@pytest.mark.parametrize("version", [1, 2])
def test_the_main_jobs(lake, trino, version):
    run_main_jobs(
        lake,
        f"db.jobs_{version}",
        lambda name: trino(f"SELECT * FROM {name}"),
        lambda name, values: trino(f"INSERT INTO {name} VALUES {as_values(values)}"),
        format_version=version,
    )


def test_our_jobs_on_the_table_and_the_deletes_of_trino(lake, trino):
    def agreed():
        assert sorted(trino("SELECT * FROM db.theirs")) == rows(table)
        return rows(table)

    trino("CREATE TABLE db.theirs (id bigint, day integer, note varchar) WITH (partitioning = ARRAY['day'])")
    trino("INSERT INTO db.theirs VALUES (1, 1, 'a'), (2, 1, 'b'), (3, 2, 'c'), (4, 2, 'd')")
    table = lake.load_table("db.theirs")
    table.append(data((5, 1, "e"), (6, 1, "f")))
    before = table.snapshot().id
    trino("DELETE FROM db.theirs WHERE id IN (1, 5)")
    trino("UPDATE db.theirs SET note = 'C' WHERE id = 3")
    assert table.health().figures.delete_files
    changes = rows(table.changes(before).changelog().to_arrow(), "id", "note", "_change_type")
    assert [(*row[:2], row[2].lower()) for row in changes] == [
        (1, "a", "delete"),
        (3, "C", "insert"),
        (3, "c", "delete"),
        (5, "e", "delete"),
    ]
    table.upsert(data((1, 1, "A"), (2, 1, "B")), on=["id"])
    left = [(1, 1, "A"), (2, 1, "B"), (3, 2, "C"), (4, 2, "d"), (6, 1, "f")]
    assert agreed() == left
    assert table.compact().after.delete_files == 0
    table.expire_snapshots(NOW)
    assert agreed() == left

    trino("ALTER TABLE db.theirs RENAME COLUMN note TO remark")
    trino("ALTER TABLE db.theirs ADD COLUMN size bigint")
    table.append([{"id": 7, "day": 1, "remark": "g", "size": 1}])
    for procedure in ("optimize", "expire_snapshots('0s')", "remove_orphan_files('0s')"):
        trino(f"ALTER TABLE db.theirs EXECUTE {procedure}")
    assert agreed() == [*((*row, None) for row in left), (7, 1, "g", 1)]


def test_distinct_counts_outlive_maintenance(lake, trino):
    table = lake.create_table(name := "db.counted", SCHEMA)
    for number in range(3):
        trino(f"INSERT INTO {name} VALUES ({number}, {number % 2}, 'same')")
    counts = {"id": 3, "day": 2, "note": 1}
    assert distinct_counts(trino, name) == counts

    assert table.rewrite_manifests().changed
    report = table.maintain(MaintenancePolicy(older_than=NOW, min_input_files=2))
    table.remove_orphan_files(NOW, allow_recent=True)
    assert (report.after.data_files, report.after.snapshots) == (1, 1)
    assert distinct_counts(trino, name) == counts and len(files_on_disk(table, ".stats")) == 1

    trino(f"INSERT INTO {name} VALUES (3, 0, 'other')")  # which reads the carried file, to merge its sketches
    counts = {"id": 4, "day": 2, "note": 2}
    assert distinct_counts(trino, name) == counts

    table.compact()
    for procedure in ("expire_snapshots('0s')", "remove_orphan_files('0s')"):
        trino(f"ALTER TABLE {name} EXECUTE {procedure}")
    assert len(metadata_of(table).snapshots) == 1
    assert distinct_counts(trino, name) == counts and len(files_on_disk(table, ".stats")) == 1


def test_a_former_partition_column_is_kept_on_request_since_trino_needs_it(lake, trino, caplog):
    table = lake.create_table("db.former", SCHEMA, ["day"], properties={"orchestrate.keep-older-java": True})
    table.append(data((1, 1, "a")))
    table.set_partitioning([])
    with pytest.raises(SchemaMismatch, match="once partitioned by 'day'.*Nothing was changed"):
        table.drop_column("day")
    assert trino("SELECT id FROM db.former") == [(1,)]
    table.set_properties({"orchestrate.keep-older-java": False})
    table.drop_column("day")
    assert "Trino 476" in caplog.text
    with pytest.raises(TrinoQueryError):
        trino("SELECT id FROM db.former")


def test_deletion_vectors_fail_in_trino_until_they_are_compacted(lake, trino):
    table = lake.create_table("db.vectors", SCHEMA, format_version=3, properties={"write.delete.mode": "merge-on-read"})
    table.append(data((1, 1, "a"), (2, 1, "b")))
    assert trino("SELECT id FROM db.vectors ORDER BY id") == [(1,), (2,)]
    table.delete("id = 1")
    for query in ("SELECT * FROM db.vectors", "SELECT count(*) FROM db.vectors"):
        with pytest.raises(TrinoQueryError, match="Unexpected PUFFIN file format"):
            trino(query)
    table.compact()
    trino("INSERT INTO db.vectors VALUES (3, 1, 'c')")
    with pytest.raises(TrinoQueryError, match="Must use DVs"):
        trino("DELETE FROM db.vectors WHERE id = 2")
    assert sorted(trino("SELECT * FROM db.vectors")) == rows(table) == [(2, 1, "b"), (3, 1, "c")]
