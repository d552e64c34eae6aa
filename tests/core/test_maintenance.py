"""Compaction, expiry, orphan removal, manifest rewriting, and the policy that drives them."""

import json
import os
import pickle
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import (
    ConfigurationError,
    CorruptFile,
    InvalidArgument,
    MaintenancePolicy,
    MissingFile,
    Run,
    StorageError,
    UnsafeOperation,
)
from iceberg_orchestrate.commit import snapshots
from iceberg_orchestrate.maintenance import compaction_units, expiry
from iceberg_orchestrate.spec import metadata, updates
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path
from tests.core.faults import intercept, just_before_commit
from tests.support import (
    NOW,
    duckdb_query,
    files_on_disk,
    metadata_of,
    pyiceberg_catalog,
    pyiceberg_rows,
    pyiceberg_table,
    rows,
    snapshots_of,
    unreferenced_files,
)

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
VECTORS = {"write.delete.mode": "merge-on-read"}


def day(number, *values):
    return pa.table({"day": [number] * len(values), "n": list(values)}, SCHEMA)


def fragmented(catalog, name="db.t", files=3, **options):
    table = catalog.create_table(name, SCHEMA, options.pop("partition_by", ["day"]), **options)
    for n in range(files):
        table.append(pa.concat_tables([day(1, 2 * n, 2 * n + 1), day(2, n)]))
    return table


@pytest.fixture
def table(catalog):
    return fragmented(catalog)


@pytest.fixture
def clock(monkeypatch):
    """Moves the library's time forward by a number of days."""
    offset, real = [0], metadata.now_ms
    for module in (metadata, updates, snapshots, expiry):
        monkeypatch.setattr(module, "now_ms", lambda: real() + offset[0])
    return lambda days: offset.__setitem__(0, offset[0] + days * 86_400_000)


def age_files(table, days=4):
    for path in files_on_disk(table):
        os.utime(path, (os.stat(path).st_mtime - days * 86_400,) * 2)


def stray(table, name):
    path = Path(local_path(table.location), name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("stray")
    return str(path)


@pytest.mark.parametrize("format_version", [1, 2, 3])
def test_compaction_is_one_tagged_replace_and_a_second_does_nothing(catalog, format_version):
    table = fragmented(catalog, format_version=format_version)
    expected, steps = rows(table), []
    estimate = table.compact(dry_run=True)
    result = table.compact(run=Run("upkeep"), progress=lambda *step: steps.append(step))
    assert (result.before.data_files, estimate.after.data_files, result.after.data_files) == (6, 2, 2)
    assert steps[-1] == ("rewriting files", 6, 6)
    assert [(s.operation, s.summary.get("orchestrate.run-id")) for s in snapshots_of(table)[3:]] == [
        ("replace", "upkeep")
    ]
    assert rows(pyiceberg_rows(table)) == expected
    assert not table.compact().changed


def test_compaction_within_a_filter_and_into_the_current_spec(table):
    assert table.compact("day = 2").after.data_files == 4
    expected = rows(table)
    table.set_partitioning(["truncate(3, n)"])
    table.append(day(3, 0))
    table.compact()
    assert sorted((t.file.spec_id, t.file.partition) for t in table.scan()._tasks()) == [(1, (0,)), (1, (3,))]
    assert rows(pyiceberg_rows(table)) == [*expected, (3, 0)]
    assert not table.compact().changed


def test_compressible_rows_give_files_near_the_target_on_disk(catalog):
    random, target = np.random.default_rng(0), 1 << 20
    schema = pa.schema([("n", pa.int64()), ("text", pa.string())])
    table = catalog.create_table("db.t", schema, properties={"write.target-file-size-bytes": target})
    for _ in range(40):  # 40 MB in memory, and a tenth of that on disk
        table.append(pa.table([random.integers(0, 2**62, 10_000), pa.repeat("x" * 88, 10_000)], schema))
    table.compact()
    sizes = [task.size_bytes for task in table.scan().plan_files()]
    assert len(sizes) >= 3 and all(0.85 * target < size < 1.15 * target for size in sizes[:-1])
    assert not table.compact().changed
    assert table.compact(target_file_size_bytes=target // 4).after.data_files > 3 * len(sizes)


def grid(catalog, **properties):
    random = np.random.default_rng(0)
    schema = pa.schema([("x", pa.int64()), ("y", pa.string())])
    table = catalog.create_table("db.t", schema, properties={"orchestrate.write.memory-bytes": 1 << 19, **properties})
    for _ in range(4):
        numbers = random.integers(0, 10**6, (2, 20_000))
        table.append(pa.table([numbers[0] * 10**9, [f"a common prefix {n:06}" for n in numbers[1]]], schema))
    return table


def test_a_sorted_compaction_larger_than_its_memory(catalog):
    table = grid(catalog)
    expected = rows(table, "x")
    assert table.compact(strategy="sort", sort_by=["x desc"], target_file_size_bytes=100_000).added_files > 5
    assert table.scan().to_arrow()["x"].to_pylist() == expected[::-1]
    assert not table.compact(strategy="sort", sort_by=["x desc"], target_file_size_bytes=100_000).changed
    assert table.compact(strategy="sort", sort_by=["y"], target_file_size_bytes=100_000).changed


def test_z_order_lets_either_column_prune(catalog):
    table = grid(catalog, **{"write.metadata.metrics.default": "full"})
    expected = rows(table)
    files = table.compact(strategy="zorder", sort_by=["x", "y"], target_file_size_bytes=30_000).added_files
    assert rows(pyiceberg_rows(table)) == expected
    for where in (f"x < {10**14}", "y > 'a common prefix 9'"):
        assert len(table.scan(where).plan_files()) < files / 2
    assert not table.compact(strategy="zorder", sort_by=["x", "y"], target_file_size_bytes=30_000).changed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "z-order"}, "Did you mean 'zorder'"),
        ({"strategy": "sort"}, "no sort order"),
        ({"strategy": "zorder"}, "needs sort_by"),
        ({"sort_by": ["n"]}, "no effect"),
    ],
)
def test_bad_compaction_options(table, options, message):
    with pytest.raises(InvalidArgument, match=message):
        table.compact(**options)


def test_compaction_applies_deletion_vectors_drops_them_and_keeps_row_ids(catalog):
    table = fragmented(catalog, properties=VECTORS, format_version=3)
    table.delete("day = 1 and n in (0, 2)")
    lineage = ["day", "n", "_row_id", "_last_updated_sequence_number"]
    expected = rows(table.scan(columns=lineage))
    result = table.compact()
    assert (result.before.delete_files, result.after.delete_files, result.after.records) == (2, 0, 7)
    assert rows(table.scan(columns=lineage)) == expected
    table.expire_snapshots(NOW)
    assert not files_on_disk(table, ".puffin")


@pytest.mark.parametrize("properties", [{}, VECTORS])
def test_a_row_deleted_during_a_compaction_stays_deleted(catalog, properties):
    table = fragmented(catalog, properties=properties, format_version=3)
    with just_before_commit(lambda: (table.delete("day = 1 and n = 0"), table.append(day(2, 9)))):
        result = table.compact()
    assert (result.rewritten_files, result.skipped_files) == (5, 1)
    assert rows(duckdb_query(table)) == [(1, n) for n in range(1, 6)] + [(2, 0), (2, 1), (2, 2), (2, 9)]
    assert not unreferenced_files(table)


def test_a_file_that_is_rewritten_all_the_time_does_not_hold_back_its_neighbours(catalog):
    table = fragmented(catalog, files=5, partition_by=[])
    table.append(day(0, 100))
    values = iter(range(10, 20))
    table.compact(progress=lambda *_: table.upsert(day(next(values), 100), on=["n"]))
    assert len(table.scan().plan_files()) == 2


def test_two_compactions_at_once_do_not_double_rows(table):
    expected = rows(table)
    with just_before_commit(table.compact):
        assert table.compact().snapshot_id is None
    assert rows(pyiceberg_rows(table)) == expected
    assert not unreferenced_files(table)


def test_compaction_checks_row_counts(table, monkeypatch):
    real = compaction_units.read_tasks
    monkeypatch.setattr(compaction_units, "read_tasks", lambda *a: (part.slice(1) for part in real(*a)))
    with pytest.raises(UnsafeOperation, match="rows where"):
        table.compact()
    assert len(snapshots_of(table)) == 3
    assert not unreferenced_files(table)


def test_partial_progress_keeps_what_was_done_before_a_failure(table):
    started = []

    def fail_on_the_second_file(name, path, moment):
        if (name, moment) == ("open_output", "before"):
            started.append(path)
            if len(started) == 2:
                raise StorageError("disk full")

    for partial_progress, files in ((False, 6), (True, 4)):
        started.clear()
        with pytest.raises(StorageError), intercept(fail_on_the_second_file):
            table.compact(partial_progress=partial_progress)
        assert len(table.scan().plan_files()) == files
        assert not unreferenced_files(table)


def test_units_travel_as_json_and_may_run_and_commit_twice(table):
    def sent(value):
        return json.loads(json.dumps(value))

    expected, worker = rows(table), pickle.loads(pickle.dumps(table))
    units = sent(table.plan_compaction(MaintenancePolicy(min_input_files=2)))
    results = [sent(worker.run_compaction(unit)) for unit in units + units]
    assert len(units) == 2
    assert table.commit_compaction(results, run=Run("r")).after.data_files == 2
    assert not table.commit_compaction(results).changed
    clear_caches()
    assert rows(pyiceberg_rows(table)) == expected


def test_outputs_that_are_gone_are_not_committed(table):
    results = [table.run_compaction(unit) for unit in table.plan_compaction(MaintenancePolicy(min_input_files=2))]
    table.remove_orphan_files(NOW, allow_recent=True)
    with pytest.raises(MissingFile, match="run it again"):
        table.commit_compaction(results)


def test_expiry_deletes_dead_data_manifests_and_lists(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    table.append(day(1, 1))
    first = files_on_disk(table) - files_on_disk(table, ".json")
    table.overwrite(day(1, 2))
    estimate = table.expire_snapshots(NOW, dry_run=True)
    assert len(snapshots_of(table)) == 2 and first <= files_on_disk(table)
    result = table.expire_snapshots(NOW, retain_last=1)
    assert {local_path(path) for path in result.paths} == first and result.paths == estimate.paths
    assert not first & files_on_disk(table) and not unreferenced_files(table)
    assert rows(pyiceberg_rows(table)) == [(1, 2)]
    assert not table.expire_snapshots(NOW).changed


def test_a_tag_that_ages_out_does_not_take_a_live_file_with_it(catalog, clock):
    table = catalog.create_table("db.t", SCHEMA)
    table.append(day(0, 0))
    table.create_tag("early", max_age=timedelta(days=1))
    with table.transaction() as changes:
        changes.set_partitioning(["day"])
        changes.append(pa.concat_tables([day(1, 1), day(2, 2)]))
    table.delete("day = 1")
    clock(2)
    table.expire_snapshots(NOW)
    assert list(metadata_of(table).refs) == ["main"]
    assert rows(pyiceberg_rows(table)) == [(0, 0), (2, 2)]
    assert len(files_on_disk(table, ".parquet")) == 2


def test_an_old_side_branch_keeps_its_head_and_files(table):
    table.append(day(3, 3), branch="side")
    expected = rows(table.scan(ref="side"))
    table.overwrite(day(9, 9))
    table.expire_snapshots(NOW)
    assert len(snapshots_of(table)) == 2
    assert rows(pyiceberg_rows(table, snapshot_id=table.snapshot(ref="side").id)) == expected


def test_retention_comes_from_the_ref_then_the_call_then_the_table(catalog, clock):
    table = catalog.create_table("db.t", SCHEMA, properties={"history.expire.min-snapshots-to-keep": 2})
    ids = []
    for n in range(8):
        ids.append(table.append(day(1, n)).snapshot_id)
        clock(1)

    def kept(*arguments):
        chosen = expiry.choose_expired(metadata_of(table), *arguments)
        return [n for n, number in enumerate(ids) if number not in {s.id for s in chosen.snapshots}]

    assert kept(None, None) == [4, 5, 6, 7]
    assert kept(NOW, None) == [6, 7]
    assert kept(NOW, 3) == kept(table.snapshot(ids[5]).committed_at, 1) == [5, 6, 7]
    table.set_properties({"history.expire.max-snapshot-age-ms": 1})
    table.create_tag("one", ids[1])
    assert kept(None, 1) == [1, 7]
    table.create_branch("deep", ids[4], retain_last=2)
    assert kept(NOW, 1) == [1, 3, 4, 7]
    table.create_branch("deep", ids[4], retain_for=timedelta(days=6, hours=12), replace=True)
    assert kept(NOW, 1) == [1, 2, 3, 4, 7]
    table.set_properties({"history.expire.max-ref-age-ms": 86_400_000})
    table.rollback(ids[5])  # 6 and 7 are outside every ref now, and last until the cutoff
    assert kept(timedelta(days=1, hours=12), 1) == [5, 7]


def test_expiry_deletes_nothing_when_it_cannot_read_what_is_retained(table):
    table.delete("day = 2")
    live = table.snapshot().manifest_list

    def damage(name, _, moment):
        if (name, moment) == ("_swap", "after"):
            Path(local_path(live)).write_bytes(b"damaged")
            clear_caches()

    before = files_on_disk(table, ".parquet")
    with pytest.raises(CorruptFile, match="none of their files was deleted"), intercept(damage):
        table.expire_snapshots(NOW)
    assert files_on_disk(table, ".parquet") == before


def test_a_tag_made_during_an_expiry_is_honoured(table):
    first = snapshots_of(table)[0].id
    table.overwrite(day(9, 9))
    with just_before_commit(lambda: table.create_tag("late", first)):
        table.expire_snapshots(NOW)
    assert rows(pyiceberg_rows(table, snapshot_id=first)) == [(1, 0), (1, 1), (2, 0)]


def test_gc_can_be_turned_off(catalog, table):
    table.set_properties({"gc.enabled": False})
    for action in (table.expire_snapshots, table.remove_orphan_files, lambda: catalog.drop_table("db.t", purge=True)):
        with pytest.raises(UnsafeOperation, match="gc.enabled"):
            action()
    assert not table.maintain(MaintenancePolicy(older_than=NOW, remove_orphans=True)).actions


def test_old_metadata_files_stay_bounded(catalog):
    table = catalog.create_table("db.t", SCHEMA)
    for n in range(110):
        table.set_properties({"n": n})
    assert len(files_on_disk(table, ".json")) == 101


def test_orphan_removal_takes_only_old_strays(catalog, table):
    from pyiceberg.table.statistics import StatisticsFile

    statistics = stray(table, "metadata/table.stats")
    sizes = {"file_size_in_bytes": 5, "file_footer_size_in_bytes": 1, "blob_metadata": []}
    with pyiceberg_catalog(catalog).load_table("db.t").update_statistics() as update:
        update.set_statistics(StatisticsFile(snapshot_id=table.snapshot().id, statistics_path=statistics, **sizes))
    old = {
        stray(table, name) for name in ("data/day=1/old.parquet", "data/_x=1/old.parquet", "metadata/9.metadata.json")
    }
    hidden = {stray(table, name) for name in ("_SUCCESS", ".trash/old.parquet")}
    age_files(table)
    young = stray(table, "data/young.parquet")
    assert {local_path(path) for path in table.remove_orphan_files(dry_run=True).paths} == old
    with just_before_commit(table.remove_orphan_files):  # while a write is under way
        table.append(day(3, 3))
    assert unreferenced_files(table) == hidden | {young}
    assert os.path.exists(statistics) and pyiceberg_rows(table).num_rows == 10
    with pytest.raises(UnsafeOperation, match="allow_recent=True"):
        table.remove_orphan_files(timedelta(hours=23))
    table.expire_snapshots(NOW)
    assert not os.path.exists(statistics)


@pytest.mark.parametrize("spelling", ["file:{}", "{}", "file://localhost{}", "file://{}/../linked"])
def test_every_spelling_of_a_path_is_the_same_file(catalog, spelling):
    table = catalog.create_table("db.t", SCHEMA)
    root = local_path(table.location)
    os.symlink(root, f"{root}/../linked")
    table.set_properties({"write.data.path": spelling.format(root) + "/data"})
    table.append(day(1, 1))
    assert not table.remove_orphan_files(NOW, allow_recent=True).changed


def test_paths_that_cannot_be_matched_stop_the_run(catalog, tmp_path):
    table = catalog.create_table("db.t", SCHEMA, properties={"write.data.path": str(tmp_path / "mount")})
    table.append(day(1, 1))
    shutil.copytree(tmp_path / "mount", Path(local_path(table.location), "data"))
    before = files_on_disk(table)
    with pytest.raises(UnsafeOperation, match="may be the same file"):
        table.remove_orphan_files(NOW, allow_recent=True)
    assert files_on_disk(table) == before


@pytest.mark.parametrize("inside", ["", "/nested"])
def test_a_location_that_holds_another_table_is_refused(catalog, table, inside):
    other = catalog.create_table("db.other", SCHEMA, location=table.location + inside)
    assert not table.remove_orphan_files(NOW, allow_recent=True).changed
    other.append(day(1, 1))
    with pytest.raises(UnsafeOperation, match="another table"):
        table.remove_orphan_files(NOW, allow_recent=True)
    catalog.drop_table("db.t", purge=True)
    assert rows(pyiceberg_rows(other)) == [(1, 1)] and not unreferenced_files(other)


def test_rewritten_manifests_are_few_and_cluster_partitions(catalog):
    table = fragmented(catalog, properties={"commit.manifest.target-size-bytes": 3 * 4096}, format_version=3)
    expected = rows(table.scan(columns=["day", "n", "_row_id"]))
    assert table.rewrite_manifests(dry_run=True).after.manifests == 2
    assert table.rewrite_manifests(run=Run("r")).after.manifests == 2
    summaries = pyiceberg_table(table).inspect.manifests()["partition_summaries"].to_pylist()
    assert [(s["lower_bound"], s["upper_bound"]) for (s,) in summaries] == [("1", "1"), ("2", "2")]
    assert (table.snapshot().operation, rows(table.scan(columns=["day", "n", "_row_id"]))) == ("replace", expected)
    assert not table.rewrite_manifests().changed


def test_health_names_each_problem_with_its_action_and_maintain_cures_them(catalog, calls):
    table = fragmented(catalog, files=5, properties=VECTORS, format_version=3)
    table.delete("day = 1 and n = 0")
    policy = MaintenancePolicy(older_than=NOW, max_manifests=2)
    calls.clear()
    health = table.health(policy)
    assert not calls.paths("open_input") and not calls.paths("list_files")
    assert [(finding.kind, finding.action) for finding in health.findings] == [
        ("small_files", "compact"),
        ("deletes", "compact"),
        ("manifests", "rewrite_manifests"),
        ("snapshots", "expire_snapshots"),
    ]
    assert (health.small_files, health.delete_records, health.expirable_snapshots) == (10, 1, 5)
    before = table.metadata_location
    assert len(table.maintain(policy, dry_run=True).actions) == 3 and table.metadata_location == before
    report = table.maintain(policy, run=Run("r"))
    assert [action.action for action in report.actions] == ["compact", "expire_snapshots"]
    assert json.loads(json.dumps(report.to_json()))["actions"][0]["snapshot_ids"] == [str(table.snapshot().id)]
    assert table.health(policy).healthy and not table.maintain(policy).actions
    assert pq.read_metadata(local_path(table.scan("day = 1").plan_files()[0].path)).num_rows == 9


def test_table_properties_override_the_policy_and_one_failure_stops_no_other_table(catalog):
    prefix = "orchestrate.maintenance."
    fragmented(catalog, "db.a_misspelt", properties={prefix + "compakt": False})
    fragmented(catalog, "db.b_off", properties={prefix + "enabled": False})
    fragmented(
        catalog, "db.inner.c", properties={prefix + "min-input-files": 2, "history.expire.min-snapshots-to-keep": 3}
    )
    misspelt, off, done = catalog.maintain("db", MaintenancePolicy(older_than=NOW))
    assert "Did you mean 'orchestrate.maintenance.compact'" in misspelt.error
    assert (off.error, off.actions) == (None, ())
    assert (done.before.data_files, done.after.data_files, done.after.snapshots) == (6, 2, 3)
    with pytest.raises(ConfigurationError, match="cannot be 'soon'"):
        MaintenancePolicy().for_table({prefix + "older-than-ms": "soon"})
