"""What every catalog has to do. A test module imports these classes, and gives them a `catalog` fixture."""

import multiprocessing
import pickle
import uuid
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pyarrow as pa
import pytest

from iceberg_orchestrate import Run
from iceberg_orchestrate.catalog.bridge import BridgeBackend
from iceberg_orchestrate.catalog.hadoop import HadoopBackend
from iceberg_orchestrate.errors import (
    AlreadyExists,
    CommitConflict,
    CommitUnknown,
    NamespaceNotEmpty,
    NoSuchNamespace,
    NoSuchSnapshot,
    NoSuchTable,
    UnsupportedFeature,
)
from iceberg_orchestrate.maintenance.reachability import every_file
from iceberg_orchestrate.spec.metadata import Ref
from iceberg_orchestrate.spec.updates import requirements_for, set_ref
from iceberg_orchestrate.storage.files import Storage
from iceberg_orchestrate.storage.locations import parse_location
from tests.support import NOW, duckdb_query, metadata_of, rows, snapshots_of

SCHEMA = pa.schema([("id", pa.int64()), ("region", pa.string())])
SHORT_LOG = {"write.metadata.previous-versions-max": 1}  # every commit deletes an old metadata file
EAGER = {"commit.retry.max-wait-ms": 100}


def some(*ids, region="north"):
    return pa.table({"id": list(ids), "region": [region] * len(ids)}, SCHEMA)


def unique():
    return f"db_{uuid.uuid4().hex[:12]}"


def new_table(catalog, **options):
    if options.get("format_version") == 3 and isinstance(catalog._backend, BridgeBackend):
        with pytest.raises(UnsupportedFeature, match="format version 3"):
            catalog.create_table(f"{unique()}.t", SCHEMA, **options)
        options["format_version"] = 2
    return catalog.create_table(f"{unique()}.t", SCHEMA, **options)


def agreed(table, *columns):
    """The table's rows, once PyIceberg has read the same."""
    from pyiceberg.table import StaticTable

    state = table._handle.load()
    settings = {key: value for key, value in state.storage.properties.items() if key.startswith("s3.")}
    settings["py-io-impl"] = "pyiceberg.io.fsspec.FsspecFileIO"  # the default would ask AWS for a bucket's region
    theirs = StaticTable.from_metadata(state.metadata_location, settings).scan().to_arrow()
    assert rows(theirs) == rows(table)
    return rows(table, *columns)


def strays(table):
    state = table._handle.load()
    stored = {parse_location(f.location) for f in state.storage.list_files(table.location)}
    used = set(map(parse_location, every_file(state)))
    assert used <= stored
    return {location.path for location in stored - used if not location.path.endswith("version-hint.text")}


def has_transactions(catalog):
    return not isinstance(catalog._backend, BridgeBackend | HadoopBackend)


def _write_both(catalog, tables, ids, run=None, audit=None):
    for number in ids:
        with catalog.transaction(run=run, audit=audit) as change:
            for table in tables:
                change.table(table.name).append(some(number))


def interleave(table, other_writer):
    """Have `other_writer` commit just before the table's next commit reaches the catalog."""
    backend = table._handle.backend

    def late_commit(*arguments):
        patch.undo()
        other_writer()
        return backend.commit(*arguments)

    patch = pytest.MonkeyPatch()
    patch.setattr(backend, "commit", late_commit)


class SingleWriter:
    def test_tables_and_namespaces(self, catalog):
        db = unique()
        for ask in (catalog.list_tables, catalog.list_namespaces, catalog.drop_namespace):
            with pytest.raises(NoSuchNamespace):
                ask(db)
        catalog.create_namespace(db)
        catalog.create_namespace(db)
        assert db in catalog.list_namespaces()
        assert catalog.list_tables(db) == catalog.list_namespaces(db) == []
        for act in (catalog.load_table, catalog.drop_table):
            with pytest.raises(NoSuchTable):
                act(f"{db}.data")

        table = catalog.create_table(f"{db}.data", SCHEMA, ["bucket(4, id)"], ["region"], {"owner": "ops"})
        catalog.create_table(f"{db}.metadata", SCHEMA)
        assert (table.partition_by, table.sort_by) == (["bucket(4, id)"], ["region"])
        assert table.properties["owner"] == "ops"
        assert catalog.list_tables(db, recursive=True) == [f"{db}.data", f"{db}.metadata"]
        with pytest.raises(AlreadyExists):
            catalog.create_table(table.name, SCHEMA)
        assert catalog.create_table(table.name, SCHEMA, exist_ok=True).uuid == table.uuid
        with pytest.raises(NamespaceNotEmpty):
            catalog.drop_namespace(db)

        table.append(some(1))
        storage, location = table._handle.load().storage, table.location
        for name in catalog.list_tables(db):
            catalog.drop_table(name, purge=True)
        assert storage.list_files(location) == []
        assert catalog.list_tables(db) == catalog.list_namespaces(db) == []
        catalog.drop_namespace(db)
        assert db not in catalog.list_namespaces()

    def test_rename(self, catalog):
        table, taken, name = new_table(catalog), new_table(catalog), f"{unique()}.renamed"
        table.append(some(1))
        if isinstance(catalog._backend, HadoopBackend):
            with pytest.raises(UnsupportedFeature, match="cannot be renamed"):
                catalog.rename_table(table.name, name)
            assert rows(table, "id") == [1]
            return
        with pytest.raises(AlreadyExists, match=taken.name):
            catalog.rename_table(table.name, taken.name)
        catalog.rename_table(table.name, name).append(some(2))
        assert not catalog.table_exists(table.name)
        assert agreed(catalog.load_table(name), "id") == [1, 2]

    def test_register_what_was_dropped(self, catalog):
        table, name = new_table(catalog), f"{unique()}.adopted"
        table.append(some(1))
        state = table._handle.load()
        backup = f"{table.location}/metadata/00009-{uuid.uuid4()}.metadata.json"
        state.storage.write(backup, state.storage.read(state.metadata_location))
        catalog.drop_table(table.name)
        assert catalog.list_tables(state.identifier[0], recursive=True) == []
        catalog.register_table(name, backup).append(some(2))
        assert agreed(catalog.load_table(name), "id") == [1, 2]
        with pytest.raises(AlreadyExists):
            catalog.register_table(name, backup)

    def test_nested_columns_keep_their_meaning_whoever_assigns_the_ids(self, catalog):
        point = pa.struct([("x", pa.int32()), ("tags", pa.list_(pa.string()))])
        schema = pa.schema([("point", point), ("counts", pa.map_(pa.string(), pa.int64())), ("id", pa.int64())])
        table = catalog.create_table(f"{unique()}.t", schema, ["id"], ["point.x"])
        data = [{"point": {"x": 1, "tags": ["a"]}, "counts": [("k", 2)], "id": 7}]
        table.append(pa.Table.from_pylist(data, schema))
        assert (table.partition_by, table.sort_by) == (["id"], ["point.x"])
        assert agreed(table) == [tuple(data[0].values())]

    @pytest.mark.parametrize("version", [1, 2, 3])
    def test_every_write_mode(self, catalog, version):
        properties = {"write.delete.mode": "merge-on-read"} if version == 3 else {}
        table = new_table(catalog, partition_by=["region"], format_version=version, properties=properties)
        assert table.format_version == (min(version, 2) if isinstance(catalog._backend, BridgeBackend) else version)
        run = Run("first")
        table.append(pa.concat_tables([some(1, 2), some(3, region="south"), some(4, region="a/b ü+%")]), run=run)
        assert table.append(some(1, 2), run=run).skipped
        table.overwrite(some(5, region="south"), where="region = 'south'")
        table.overwrite_partitions(some(6, 7, 8))
        table.upsert(some(7, 9, region="east"), on=["id"])
        table.delete("id = 8")
        expected = [(4, "a/b ü+%"), (5, "south"), (6, "north"), (7, "east"), (9, "east")]
        assert agreed(table) == expected
        if table.location.startswith("file:"):
            assert rows(duckdb_query(table)) == expected
        assert len(snapshots_of(table)) == 5
        assert strays(table) == set()

    def test_schema_spec_order_and_format_changes(self, catalog):
        table = new_table(catalog, format_version=1, partition_by=["region"])
        table.append(some(1))
        table.rename_column("id", "key")
        table.append([{"key": 2, "region": "south", "amount": 1.5}], evolve_schema=True)
        table.set_partitioning(["bucket(2, key)"])
        table.upgrade_format(2)
        with table.transaction() as transaction:
            transaction.add_column("note", "string")
            transaction.set_sort_order(["key"])
            transaction.set_partitioning(["truncate(2, note)"])
            transaction.set_properties({"owner": "ops", "write.parquet.compression-codec": None})
            transaction.append([{"key": 3, "region": "east", "note": "hello"}])
        table.drop_column("amount")
        assert (table.partition_by, table.sort_by, table.format_version) == (["truncate(2, note)"], ["key"], 2)
        assert table.properties["owner"] == "ops" and "write.parquet.compression-codec" not in table.properties
        table.set_sort_order([])
        table.set_partitioning([])
        table.append([{"key": 4}])
        assert (table.partition_by, table.sort_by) == ([], [])
        assert agreed(table, "key", "note") == [(1, None), (2, None), (3, "hello"), (4, None)]
        assert rows(table.scan("note = 'hello'"), "key") == [3]

    def test_refs(self, catalog):
        table = new_table(catalog)
        first = table.append(some(1)).snapshot_id
        table.create_tag("v1")
        table.create_branch("staging", retain_last=3)
        table.append(some(2), branch="staging")
        assert rows(table, "id") == [1]
        table.publish("staging")
        table.append(some(3), audit=lambda staged: True)
        assert agreed(table, "id") == [1, 2, 3]
        assert rows(table.scan(ref="v1"), "id") == [1]
        assert metadata_of(table).refs["staging"].min_snapshots_to_keep == 3
        table.rollback(first)
        table.drop_tag("v1")
        table.drop_branch("staging")
        assert list(metadata_of(table).refs) == ["main"]
        assert agreed(table, "id") == [1]

    def test_a_first_write_is_audited_on_a_branch(self, catalog):
        table = new_table(catalog)
        table.append(some(1), audit=lambda staged: True)
        assert (agreed(table, "id"), list(metadata_of(table).refs)) == ([1], ["main"])

    def test_maintenance(self, catalog):
        table = new_table(catalog, properties=SHORT_LOG | {"write.metadata.compression-codec": "gzip"})
        for number in range(4):
            table.append(some(number))
        table.rewrite_manifests()
        table.compact()
        table.expire_snapshots(NOW)
        assert len(table.scan().plan_files()) == len(snapshots_of(table)) == 1
        assert strays(table) == set()
        orphan = f"{table.location}/data/left behind.parquet"
        table._handle.load().storage.write(orphan, b"x")
        assert table.remove_orphan_files().paths == ()
        assert table.remove_orphan_files(NOW, allow_recent=True).paths == (orphan,)
        assert strays(table) == set()
        assert agreed(table, "id") == [0, 1, 2, 3]

    def test_consumer(self, catalog):
        source, target = new_table(catalog), new_table(catalog)
        consumer = source.consumer("copy", into=target)
        for number in range(3):
            source.append(some(number))
            source.compact()
            source.expire_snapshots(NOW)
            batch = consumer.poll()
            target.append(batch.to_arrow(), consumed=batch)
            assert target.append(batch.to_arrow(), consumed=batch).skipped
            target.compact()
            target.expire_snapshots(NOW)
        assert consumer.poll() is None
        assert agreed(target, "id") == [0, 1, 2]

    def test_a_checkpoint_outlives_expiry_and_a_schema_is_replaced(self, catalog):
        table = new_table(catalog, partition_by=["region"])
        for page in (1, 2):
            table.append(some(page), consumed=table.checkpoint("api").advanced_to({"page": page}))
        table.overwrite([{"region": "south", "id": "text now"}], replace_schema=True)
        table.expire_snapshots(NOW)
        assert (table.checkpoint("api").value, agreed(table)) == ({"page": 2}, [("south", "text now")])

    @pytest.mark.parametrize("audit", [None, lambda staged: staged.count() > 0])
    def test_two_tables_in_one_commit_or_a_refusal_by_name(self, catalog, monkeypatch, audit):
        if not has_transactions(catalog):
            with pytest.raises(UnsupportedFeature, match="no transactions over several tables"):
                catalog.transaction()
            return
        head, lines, backend = new_table(catalog), new_table(catalog), catalog._backend

        def after_a_rival(commits):
            monkeypatch.undo()
            lines.append(some(0))
            with pytest.raises(CommitConflict) as refusal:
                backend.commit_together(commits)
            assert not snapshots_of(head)
            raise refusal.value

        monkeypatch.setattr(backend, "commit_together", after_a_rival)
        for _retry in range(2):
            _write_both(catalog, [head, lines], [1], Run("r"), audit)
        assert (agreed(head, "id"), agreed(lines, "id"), strays(head), strays(lines)) == ([1], [0, 1], set(), set())

    def test_watcher(self, catalog):
        name = f"{unique()}.t"
        watcher = catalog.table(name).watcher()
        assert (poll := watcher.poll()).event is None
        table = catalog.create_table(name, SCHEMA)
        table.append(some(1, 2))
        assert (poll := watcher.poll(poll.cursor)).event.added_rows == 2
        assert (poll := watcher.poll(poll.cursor)).event is None
        catalog.drop_table(name, purge=True)
        catalog.create_table(name, SCHEMA).append(some(3))  # in a Hadoop catalog, v2.metadata.json once more
        assert watcher.poll(poll.cursor).event.reset == "recreated"
        assert rows(table, "id") == [3]

    @pytest.mark.parametrize("answer", [CommitUnknown, CommitConflict])
    def test_a_commit_that_lands_and_is_reported_as_failed(self, catalog, monkeypatch, answer):
        table = new_table(catalog, properties={"commit.retry.num-retries": 0})
        real = catalog._backend.commit

        def misreported(*arguments):
            real(*arguments)
            raise answer("injected")

        monkeypatch.setattr(catalog._backend, "commit", misreported)
        table.append(some(1))
        assert agreed(table, "id") == [1]
        assert strays(table) == set()

    @pytest.mark.parametrize("commits", [1, 4])
    def test_a_stale_commit_is_a_conflict(self, catalog, commits):
        table = new_table(catalog, properties=SHORT_LOG)
        updates = [set_ref("name", Ref(table.append(some(0)).snapshot_id, "tag"))]
        base = table._handle.load()
        for number in range(commits):
            table.append(some(number + 1), branch="name")
        with pytest.raises(CommitConflict):
            catalog._backend.commit(base, requirements_for(base.metadata, updates), updates)
        assert metadata_of(table).refs["name"].type == "branch"
        assert strays(table) == set()

    @pytest.mark.parametrize("version", [1, 2, 3])
    @pytest.mark.parametrize("empty", [False, True])
    def test_commits_to_another_branch_come_between(self, catalog, version, empty):
        table = new_table(catalog, format_version=version)
        if not empty:
            table.append(some(0))
        interleave(table, lambda: [table.append(some(n), branch="side") for n in (1, 2)])
        table.append(some(3))
        assert agreed(table, "id") == ([3] if empty else [0, 3])
        assert_numbered_once(table)
        assert strays(table) == set()

    def test_an_upgrade_comes_between(self, catalog):
        newest = 2 if isinstance(catalog._backend, BridgeBackend) else 3
        table = new_table(catalog, format_version=newest - 1)
        table.append(some(0))
        interleave(table, partial(table.upgrade_format, newest))
        table.append(some(1))
        assert agreed(table, "id") == [0, 1]
        assert table.snapshot().sequence_number == newest - 1
        assert ("first-row-id" in table.snapshot().document) == (newest == 3)

    def test_a_tag_comes_before_an_expiry(self, catalog):
        table = new_table(catalog)
        first = table.append(some(1)).snapshot_id
        table.overwrite(some(2))
        interleave(table, partial(table.create_tag, "keep", first))
        table.expire_snapshots(NOW)
        assert rows(table.scan(ref="keep"), "id") == [1]

    def test_an_expiry_comes_before_a_tag(self, catalog):
        table = new_table(catalog)
        first = table.append(some(1)).snapshot_id
        table.overwrite(some(2))
        interleave(table, partial(table.expire_snapshots, NOW))
        with pytest.raises(NoSuchSnapshot):
            table.create_tag("late", first)

    def test_a_write_does_not_land_in_a_table_that_was_made_anew(self, catalog):
        table = new_table(catalog)
        table.append(some(1))

        def recreate():
            catalog.drop_table(table.name)
            catalog.create_table(table.name, SCHEMA).append(some(7))

        interleave(table, recreate)
        with pytest.raises((CommitConflict, CommitUnknown), match="dropped and re-created"):
            table.append(some(2))
        assert agreed(table, "id") == [7]

    def test_an_idle_poll_reads_no_file(self, catalog, monkeypatch):
        monkeypatch.setattr("iceberg_orchestrate.storage.files._COARSEST_CLOCK_NS", 0)  # as if time had passed
        table = new_table(catalog)
        table.append(some(1))
        cursor = table.watcher().poll().cursor
        monkeypatch.setattr(Storage, "read", lambda _, location, *__: pytest.fail(f"read {location}"))
        assert table.watcher().poll(cursor).event is None

    def test_handles_and_states_pickle(self, catalog):
        table = new_table(catalog)
        pickle.loads(pickle.dumps(table)).append(some(1))
        state = pickle.loads(pickle.dumps(table._handle.load()))
        assert state.metadata.uuid == table.uuid
        assert all(map(state.storage.exists, every_file(state)))


class SqlRaces:
    """Java's REST server commits a transaction's tables one after the other, so it is no judge of these."""

    def test_transactions_in_either_order_beside_single_writes(self, catalog):
        pair = [new_table(catalog, properties=EAGER) for _ in range(2)]
        race(
            partial(_write_both, catalog, pair, range(8)),
            partial(_write_both, catalog, pair[::-1], range(8, 16)),
            partial(_append_each, pair[1], range(16, 24)),
        )
        assert [agreed(table, "id") for table in pair] == [list(range(16)), list(range(24))]


class OwnCatalog:
    """Beyond what the bridge can promise for the catalogs behind it."""

    def test_nested_namespaces_and_awkward_names(self, catalog):
        db = unique()
        names = [(db, "a b", "Ünï+%2F&#"), (db, "a b", "c", "O'Hare;"), (db, "a_b", "t")]
        for name in names:
            catalog.create_table(name, SCHEMA).append(some(1))
        assert catalog.list_namespaces(db) == [f"{db}.a b", f"{db}.a_b"]
        assert catalog.list_tables(db) == []
        assert catalog.list_tables((db, "a b")) == [".".join(names[0])]
        assert catalog.list_tables(db, recursive=True) == sorted(map(".".join, names))
        assert [rows(catalog.load_table(name), "id") for name in names] == [[1]] * 3

    def test_a_forked_child_and_its_parent_both_go_on(self, catalog):
        table = new_table(catalog)
        table.append(some(1))
        child = multiprocessing.get_context("fork").Process(target=table.append, args=[some(2)])
        child.start()
        table.append(some(3))
        child.join(120)
        child.kill()
        table.append(some(4))
        assert (child.exitcode, rows(table, "id")) == (0, [1, 2, 3, 4])


def assert_numbered_once(table):
    snapshots = snapshots_of(table)
    if table.format_version > 1:
        assert sorted(s.sequence_number for s in snapshots) == list(range(1, len(snapshots) + 1))
    if table.format_version > 2:
        ranges = [(s.document["first-row-id"], s.document["added-rows"]) for s in snapshots]
        ids = [number for first, count in ranges for number in range(first, first + count)]
        assert len(ids) == len(set(ids)) and max(ids) < metadata_of(table).next_row_id


def race(*jobs):
    """Run each job in a process of its own, all from the same moment, and return their results."""
    context = multiprocessing.get_context("forkserver")
    ours = [f"iceberg_orchestrate.{module}" for module in ("catalogs", "catalog.sql", "catalog.rest")]
    context.set_forkserver_preload([__name__, *ours, "pandas", "pyarrow.dataset", "s3fs", "psycopg"])  # to start fast
    with ProcessPoolExecutor(len(jobs), context, _keep_barrier, (context.Barrier(len(jobs)),)) as pool:
        return list(pool.map(_start_together, jobs))


_barriers = []


def _keep_barrier(barrier):
    _barriers.append(barrier)


def _start_together(job):
    _barriers[0].wait(120)
    return job()


def _append_each(table, ids, branch="main"):
    for number in ids:
        table.append(some(number), branch=branch)


def _create_and_overwrite(catalog, name, region):
    table = catalog.create_table(name, SCHEMA, ["region"], exist_ok=True)
    table.overwrite(some(1, region=region), where=f"region = '{region}'")
    return table.uuid


def _maintain(table, times):
    for _ in range(times):
        table.compact()
        table.expire_snapshots(NOW, retain_last=3)


def _delete_each(table, ids):
    for number in ids:
        table.delete(f"id = {number}")


class Races:
    """`appends` is a fixture: how many each of the processes makes."""

    def test_appends_all_land_once(self, catalog, appends):
        table = new_table(catalog, properties=SHORT_LOG)
        race(*(partial(_append_each, table, range(n * appends, (n + 1) * appends)) for n in range(4)))
        assert agreed(table, "id") == list(range(4 * appends))
        assert len(snapshots_of(table)) == 4 * appends
        assert not [path for path in strays(table) if path.endswith(".parquet")]

    def test_all_create_one_table_and_overwrite_their_own_partition(self, catalog):
        name, regions = f"{unique()}.t", ["a", "b", "c", "d"]
        assert len(set(race(*(partial(_create_and_overwrite, catalog, name, r) for r in regions)))) == 1
        assert agreed(catalog.load_table(name), "region") == regions


class MoreRaces:
    @pytest.mark.parametrize("version", [2, 3])
    def test_appends_across_branches(self, catalog, version):
        table, branches = new_table(catalog, format_version=version, properties=EAGER), ["main", "main", "a", "b"]
        table.append(some(-1))
        table.create_branch("a")
        table.create_branch("b")
        race(*(partial(_append_each, table, range(n * 6, n * 6 + 6), b) for n, b in enumerate(branches)))
        assert agreed(table, "id") == list(range(-1, 12))
        assert rows(table.scan(ref="a"), "id") == [-1, *range(12, 18)]
        assert rows(table.scan(ref="b"), "id") == [-1, *range(18, 24)]
        assert_numbered_once(table)

    def test_overwrites_leave_one_writers_rows(self, catalog):
        table = new_table(catalog)
        race(*(partial(table.overwrite, some(n, n, n)) for n in range(4)))
        assert agreed(table, "id") in [[n, n, n] for n in range(4)]
        assert len(snapshots_of(table)) == 4

    def test_upserts_of_one_key_leave_one_row(self, catalog):
        table = new_table(catalog)
        race(*(partial(table.upsert, some(0, n + 1, region=str(n)), ["id"]) for n in range(4)))
        assert agreed(table, "id") == [0, 1, 2, 3, 4]

    def test_one_run_from_several_processes_writes_once(self, catalog):
        table = new_table(catalog)
        results = race(*[partial(table.append, some(1), run=Run("same"))] * 4)
        assert sorted(result.skipped for result in results) == [False, True, True, True]
        assert agreed(table, "id") == [1]

    def test_new_columns_all_land(self, catalog):
        table = new_table(catalog)
        race(*(partial(table.append, [{"id": n, f"c{n}": n}], evolve_schema=True) for n in range(4)))
        assert agreed(table, "id", "c0", "c1", "c2", "c3") == [
            (n, *(n if n == column else None for column in range(4))) for n in range(4)
        ]

    def test_writers_beside_compaction_and_expiry(self, catalog):
        table = new_table(catalog, properties=EAGER)
        _append_each(table, range(6))
        writers = partial(_append_each, table, range(10, 18)), partial(_delete_each, table, range(5))
        race(*writers, partial(_maintain, table, 4))
        assert agreed(table, "id") == [5, *range(10, 18)]
