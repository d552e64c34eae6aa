"""Changes between snapshots, consumers and their leases, and the watcher."""

import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    CommitConflict,
    ConsumerGap,
    HistoryExpired,
    InvalidArgument,
    MaintenancePolicy,
    NotAppendOnly,
    Run,
    UnsafeOperation,
)
from iceberg_orchestrate.consume.consumer import Batch
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import just_before_commit
from tests.support import NOW, metadata_of, pyiceberg_catalog, pyiceberg_rows, rows, snapshots_of, unreferenced_files

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
VECTORS = {"write.delete.mode": "merge-on-read", "write.merge.mode": "merge-on-read"}


def day(number, *values):
    return pa.table({"day": [number] * len(values), "n": list(values)}, SCHEMA)


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.source", SCHEMA, ["day"])
    table.append(day(1, 1))
    return table


@pytest.fixture
def target(catalog):
    return catalog.create_table("db.target", SCHEMA)


def copy_new(source, target, **options):
    """One step of a pipeline. Returns the values that it copied."""
    batch = source.consumer("copy", into=target, **options).poll()
    if batch:
        target.append(batch.to_arrow(), run=Run("always the same"), consumed=batch)
    return batch and rows(batch, "n")


def foreign_expiry(catalog, table):
    later = datetime.now(UTC) + timedelta(seconds=1)
    pyiceberg_catalog(catalog).load_table(table.name).maintenance.expire_snapshots().older_than(later).commit()


def foreign_rollback(catalog, table, snapshot_id):
    pyiceberg_catalog(catalog).load_table(table.name).manage_snapshots().rollback_to_snapshot(snapshot_id).commit()


def test_appended_rows_skip_compactions_and_refuse_removals(source):
    start = source.snapshot().id
    source.append(day(1, 2))
    source.compact()
    end = source.append(day(2, 3)).snapshot_id
    source.delete("n = 1")
    assert rows(source.changes(start, end).appended(), "n") == [2, 3]
    assert rows(source.changes(until=end).appended("n != 2", ["n"])) == [1, 3]
    with pytest.raises(NotAppendOnly, match="changelog"):
        source.changes(start).appended()
    assert rows(source.changes(start).appended(skip_others=True), "n") == [2, 3]
    assert source.changes(end).partitions() == [{"day": "1"}]
    assert not source.changes(source.snapshot().id)
    with pytest.raises(HistoryExpired):
        source.changes(end, start)


@pytest.mark.parametrize("options", [{}, {"format_version": 3, "properties": VECTORS}])
def test_the_changelog_leaves_out_carried_rows_and_counts_duplicates(catalog, options):
    schema = pa.schema([("k", pa.int64()), ("v", pa.list_(pa.struct([("a", pa.int64())])))])
    table = catalog.create_table("db.t", schema, **options)
    twin, other = {"k": 1, "v": [{"a": 1}]}, {"k": 2, "v": None}
    start = table.append([twin, twin, twin, other, {"k": 3, "v": []}]).snapshot_id
    ids = [table.upsert([{"k": 2, "v": []}], on=["k"]).snapshot_id]
    table.compact()
    ids += [table.overwrite([twin], "k = 1").snapshot_id, table.delete("k = 3").snapshot_id]
    assert rows(table.changes(start).changelog()) == [
        (1, [{"a": 1}], "DELETE", 1, ids[1]),
        (1, [{"a": 1}], "DELETE", 1, ids[1]),
        (2, [], "INSERT", 0, ids[0]),
        (2, None, "DELETE", 0, ids[0]),
        (3, [], "DELETE", 2, ids[2]),
    ]
    assert rows(table.changes(start).changelog("k = 2", ["k"]), "_change_type") == ["DELETE", "INSERT"]


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(("merge_at", "most_lists_read"), [(100, 1), (4, 12)])
def test_a_backlog_of_appends_is_found_without_reading_every_list(
    catalog, calls, format_version, merge_at, most_lists_read
):
    """A later list lacks the manifests that were merged or rewritten, and may keep only some of one append's."""
    small_manifests = {"commit.manifest.min-count-to-merge": merge_at, "commit.manifest.target-size-bytes": 4 * 4096}
    table = catalog.create_table("db.t", SCHEMA, ["day"], properties=small_manifests, format_version=format_version)
    added = [[(d, n) for d in range(5 if n % 3 == 0 else 1)] for n in range(16)]
    for pairs in added:
        table.append([{"day": d, "n": n} for d, n in pairs])
    expected = sorted(pair for pairs in added for pair in pairs)
    clear_caches()
    calls.clear()
    assert rows(table.changes().appended()) == expected
    assert table.watcher(where="day = 4").poll().event.added_rows == 6 * 5
    assert len(calls.paths("read", "/snap-")) <= most_lists_read
    table.delete("day = 4")
    table.append(day(9, 99))
    assert rows(table.changes().appended(skip_others=True)) == [*expected, (9, 99)]


def test_the_first_batch_is_the_whole_table_and_then_only_what_is_new(catalog, source, target):
    source.append(day(1, 2, 3))
    source.delete("n = 2")
    assert copy_new(source, target) == [1, 3]
    assert copy_new(source, target) is None
    source.append(day(1, 4))
    source.compact()
    assert copy_new(source, target) == [4]
    source.rewrite_manifests()
    assert copy_new(source, target) is None
    assert rows(pyiceberg_rows(target), "n") == [1, 3, 4]
    assert catalog.create_table("db.empty", SCHEMA).consumer("c", into="db.not_yet").poll() is None


def test_a_batch_commits_once_and_a_stale_one_not_at_all(source, target):
    consumer = source.consumer("copy", into=target)
    first, twin = consumer.poll(), consumer.poll()
    source.append(day(1, 2))
    overlapping = consumer.poll()
    with just_before_commit(lambda: target.append(twin, consumed=twin)):
        assert target.append(first, consumed=first).skipped
    with pytest.raises(CommitConflict, match="Poll again"):
        target.append(overlapping, consumed=overlapping)
    with pytest.raises(InvalidArgument, match="is kept in db.target"):
        source.append(overlapping, consumed=overlapping)
    assert copy_new(source, target) == [2]
    assert rows(target, "n") == [1, 2] and not unreferenced_files(target)


def test_a_twins_later_first_poll_does_not_take_the_lease_from_an_earlier_batch(source, target):
    consumer = source.consumer("copy", into=target)
    earlier = consumer.poll()
    source.append(day(1, 2))
    source.append(day(1, 3))
    consumer.poll()
    source.expire_snapshots(NOW)
    target.append(earlier, consumed=earlier)
    assert copy_new(source, target) == [2, 3]


def test_a_batch_with_no_output_still_advances_and_wakes_no_watcher(source, target):
    consumer, cursor = source.consumer("copy", into=target), target.watcher().cursor_now()
    assert target.append([], consumed=consumer.poll()).snapshot_id
    assert consumer.poll() is None and consumer.watermark == source.snapshot().id
    assert target.watcher().poll(cursor).event is None


def test_expiry_keeps_everything_from_the_lease_and_frees_it_afterwards(source, target):
    source.set_properties({"history.expire.max-ref-age-ms": 1})
    copy_new(source, target)
    for n in (2, 3):
        source.append(day(1, n))
        source.compact()
        source.expire_snapshots(NOW)
    (lag,) = source.health().consumers
    assert (lag.consumer, lag.target, lag.snapshots_behind, lag.rows_behind, lag.stale) == (
        "copy",
        "db.target",
        2,
        2,
        False,
    )
    assert copy_new(source, target) == [2, 3]
    assert source.expire_snapshots(NOW).after.snapshots == 1


def test_the_lease_is_taken_before_the_first_read_and_mended_after_a_crash(source, target, monkeypatch):
    batch = source.consumer("copy", into=target).poll()
    source.append(day(1, 2))
    source.compact()
    source.expire_snapshots(NOW)
    monkeypatch.setattr(Batch, "acknowledge", lambda _: None)
    target.append(batch, consumed=batch)
    assert copy_new(source, target) == [2]
    assert copy_new(source, target) is None
    assert source.expire_snapshots(NOW).after.snapshots == 1


def test_a_stale_lease_shows_in_health_and_is_released_by_name(source, target):
    copy_new(source, target)
    source.append(day(1, 2))
    assert source.health(MaintenancePolicy(stale_lease_after=NOW)).calls_for("release_lease")
    source.release_lease("copy")
    assert list(metadata_of(source).refs) == ["main"]


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("expire", [foreign_expiry, lambda _, table: table.expire_snapshots(NOW)])
def test_the_watermark_outlives_compaction_and_expiry_of_the_target(catalog, source, expire, format_version):
    target = catalog.create_table("db.target", SCHEMA, format_version=format_version)
    copy_new(source, target)
    target.append(day(9, 9))
    target.compact()
    expire(catalog, target)
    assert len(snapshots_of(target)) == 1
    source.append(day(1, 2))
    assert copy_new(source, target) == [2]


@pytest.mark.parametrize("roll_back", [foreign_rollback, lambda _, table, to: table.rollback(to)])
def test_a_rollback_of_the_target_takes_the_watermark_back(catalog, source, target, roll_back):
    copy_new(source, target)
    base = target.append(day(9, 9)).snapshot_id
    target.expire_snapshots(NOW)  # only the mirror knows the first watermark now
    source.append(day(1, 2))
    assert copy_new(source, target) == [2]
    roll_back(catalog, target, base)
    target.append(day(9, 10))
    target.expire_snapshots(NOW)
    assert copy_new(source, target) == [2]
    assert rows(target, "n") == [1, 2, 9, 10]


def test_a_watermark_lost_to_another_engine_is_never_taken_for_zero(catalog, source, target):
    copy_new(source, target)
    base = target.append(day(9, 9)).snapshot_id
    source.append(day(1, 2))
    copy_new(source, target)
    foreign_rollback(catalog, target, base)
    foreign_expiry(catalog, target)
    with pytest.raises(ConsumerGap, match="full_refresh=True"):
        copy_new(source, target)
    batch = source.consumer("copy", into=target).poll(full_refresh=True)
    target.overwrite(batch, consumed=batch)
    assert copy_new(source, target) is None


def expired_by_another_engine(catalog, source):
    source.append(day(1, 3))
    source.append(day(1, 4))
    foreign_expiry(catalog, source)


def rolled_back(catalog, source):
    source.rollback(snapshots_of(source)[0].id)


def made_anew(catalog, source):
    catalog.drop_table(source.name)
    catalog.create_table(source.name, SCHEMA).append(day(1, 1))


@pytest.mark.parametrize("upset", [expired_by_another_engine, rolled_back, made_anew])
def test_a_gap_raises_and_a_full_refresh_recovers(catalog, source, target, upset):
    source.append(day(1, 2))
    copy_new(source, target)
    upset(catalog, source)
    consumer = source.consumer("copy", into=target)
    with pytest.raises(ConsumerGap, match="full_refresh=True"):
        consumer.poll()
    batch = consumer.poll(full_refresh=True)
    with pytest.raises(UnsafeOperation, match="Overwrite"):
        target.append(batch, consumed=batch)
    target.overwrite(batch, consumed=batch)
    source.append(day(1, 5))
    assert copy_new(source, target) == [5]
    assert rows(target) == rows(source)


def test_a_limit_cuts_batches_at_snapshots(source, target):
    copy_new(source, target)
    for values in ([2], [3], [4, 5, 6], [7]):
        source.append(day(1, *values))
    assert [copy_new(source, target, max_rows=2) for _ in range(4)] == [[2, 3], [4, 5, 6], [7], None]


def test_several_sources_into_one_target_in_one_commit(catalog, source, target):
    other = catalog.create_table("db.other", SCHEMA)
    other.append(day(2, 2))
    batches = [table.consumer("copy", into=target).poll() for table in (source, other)]
    target.append(batches, consumed=batches)
    inputs = json.loads(target.snapshot().summary["orchestrate.inputs"])
    assert inputs == {table.name: str(table.snapshot().id) for table in (source, other)}
    other.append(day(2, 3))
    assert (copy_new(source, target), copy_new(other, target)) == (None, [3])


def test_recomputing_changed_partitions(source, target):
    consumer = source.consumer("copy", into=target, reads="partitions")

    def recompute():
        batch = consumer.poll()
        target.overwrite(batch, where=batch.where, consumed=batch)
        assert rows(target) == rows(source)
        return rows(batch, "n")

    source.append(pa.concat_tables([day(2, 2), day(3, 3), day(None, 4)]))
    assert recompute() == [1, 2, 3, 4]
    source.append(day(None, 5))
    source.delete("day = 2")
    assert recompute() == [4, 5]
    with pytest.raises(NotAppendOnly):
        source.delete("day = 3")
        copy_new(source, target)


def test_a_changelog_consumer_starts_with_inserts(source, target):
    consumer = source.consumer("copy", into=target, reads="changelog", columns=["n"])
    batch = consumer.poll()
    assert rows(batch.to_batches().read_all(), "n", "_change_type") == [(1, "INSERT")]
    target.append([], consumed=batch)
    source.overwrite(day(1, 2))
    assert rows(consumer.poll(), "n", "_change_type") == [(1, "DELETE"), (2, "INSERT")]


def test_a_consumer_on_a_branch_leaves_main_alone_until_it_is_published(source, target):
    copy_new(source, target)
    target.append(day(9, 9))
    target.expire_snapshots(NOW)
    source.append(day(1, 2))
    batch = source.consumer("copy", into=target, target_branch="dev").poll()
    target.append(batch, consumed=batch, branch="dev")
    assert rows(source.consumer("copy", into=target).poll(), "n") == [2]
    target.append(day(9, 10))
    target.publish("dev")
    target.drop_branch("dev")
    target.append(day(9, 11))
    target.expire_snapshots(NOW)
    assert copy_new(source, target) is None


@pytest.mark.parametrize("interfere", [False, True])
def test_an_audited_write_advances_the_watermark_only_when_it_is_published(source, target, interfere):
    consumer = source.consumer("copy", into=target)
    batch = consumer.poll()

    def check(_):
        assert consumer.watermark is None
        return target.append(day(9, 9)) if interfere else None

    target.append(batch, consumed=batch, audit=check)
    target.append(day(9, 10))
    target.expire_snapshots(NOW)
    assert consumer.poll() is None
    assert [key.rpartition("@")[2] for key in target.properties if "watermark" in key] == ["main"]


class Sensor:
    def __init__(self, watcher, cursor=None):
        self.watcher, self.cursor = watcher, cursor

    def __call__(self):
        poll = self.watcher.poll(self.cursor)
        assert getattr(self.watcher.poll(self.cursor).event, "key", None) == getattr(poll.event, "key", None)
        self.cursor = poll.cursor
        return poll.event


def test_a_watcher_waits_for_the_table_and_names_what_changed(catalog):
    tick = Sensor(catalog.table("db.later").watcher())
    assert tick() is None
    table = catalog.create_table("db.later", SCHEMA, ["day"])
    assert tick() is None
    table.append(day(1, 1), run=Run("a"))
    table.append(day(2, 2, 3))
    event = tick().to_json()
    assert (event["snapshot_id"], event["added_rows"], event["run_ids"]) == (str(table.snapshot().id), 3, ["a"])
    assert event["partitions"] == [{"day": "1"}, {"day": "2"}]
    assert tick() is None
    pyiceberg_catalog(catalog).load_table("db.later").delete("n = 2")
    assert tick().changes.value_ranges("day", "n") == [((2, 2), (3, 3)), ((2, 2), (2, 3))]


def test_maintenance_never_wakes_a_watcher_even_when_it_is_expired_unseen(source):
    source.append(day(2, 2))
    source.append(day(1, 3))
    tick = Sensor(source.watcher(), source.watcher().cursor_now())
    unseen = Sensor(source.watcher(), tick.cursor)
    for action in (source.compact, source.rewrite_manifests, lambda: source.expire_snapshots(NOW)):
        assert action().changed and tick() is None
    assert Sensor(source.watcher(), unseen.cursor)() is None
    source.append(day(3, 4))
    source.expire_snapshots(NOW)
    for sensor in (tick, unseen):
        event = sensor()
        assert (event.reset, event.changes.partitions()) == (None, [{"day": "3"}])


@pytest.mark.parametrize(
    ("upset", "reset"), [(rolled_back, "rollback"), (made_anew, "recreated"), (expired_by_another_engine, "expired")]
)
def test_a_watcher_reports_resets_once(catalog, source, upset, reset):
    tick = Sensor(source.watcher())
    keys = [tick().key]
    source.append(day(1, 2))
    keys.append(tick().key)
    upset(catalog, source)
    event = tick()
    assert (event.reset, event.changes) == (reset, None) and event.key not in keys
    assert tick() is None
    source.append(day(1, 9))
    assert tick().added_rows == 1


def test_a_watchers_filters(source):
    def sensor(**filters):
        return Sensor(source.watcher(**filters), source.watcher(**filters).cursor_now())

    source.create_branch("dev")
    sensors = [sensor(branch="dev"), sensor(operations=["delete"]), sensor(where="day = 2"), sensor(min_rows=3)]
    for write, expected in (
        (lambda: source.append(day(1, 2, 3)), [False, False, False, False]),
        (lambda: source.append(day(1, 4), branch="dev"), [True, False, False, False]),
        (lambda: source.append(day(2, 5)), [False, False, True, True]),
        (lambda: source.delete("day = 1"), [False, True, False, False]),
    ):
        write()
        assert [tick() is not None for tick in sensors] == expected
    with pytest.raises(InvalidArgument, match="not a cursor"):
        source.watcher().poll("12345")
