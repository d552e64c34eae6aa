"""Consumers and watchers across an erasure, and expiry that they hold back."""

import pytest

from iceberg_orchestrate import ConsumerGap, HistoryExpired, MaintenancePolicy, UnsafeOperation
from iceberg_orchestrate.commit.loop import commit
from iceberg_orchestrate.spec.leases import lease_at
from iceberg_orchestrate.spec.updates import set_ref
from tests.core.test_erasure import EMAIL, SCHEMA, WHERE, ZOE, no_fsync, people  # noqa: F401
from tests.core.warehouse_search import holding
from tests.support import NOW, rows, snapshots_of


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.source", SCHEMA)
    table.append([*people("ann", "eve"), ZOE])
    return table


@pytest.fixture
def target(catalog):
    return catalog.create_table("db.target", SCHEMA)


def drain(consumer, target):
    """The ids of the next batch, which is committed."""
    if (batch := consumer.poll()) is None:
        return None
    found = rows(batch, "id")
    target.append(people("seen"), consumed=batch)
    return found


def tidy(table):
    table.compact()
    table.rewrite_manifests()
    table.expire_snapshots(NOW)


@pytest.mark.parametrize("polls_between", [False, True])
@pytest.mark.parametrize("reads", ["rows", "changelog", "partitions"])
def test_a_consumer_that_is_up_to_date_goes_on(source, target, reads, polls_between):
    source.append(people("bob"))
    source.compact()  # so its watermark is maintenance, which no later snapshot names
    consumer = source.consumer("copy", target, reads=reads)
    drain(consumer, target)
    source.compact(strategy="sort", sort_by=["id"])
    for where in (WHERE, "id = 'eve'"):
        assert source.erase(where).copies == ("db.target",)
        tidy(source)
        assert not polls_between or consumer.poll() is None
        assert [lag.snapshots_behind for lag in source.health().consumers] == [0]
    for name in ("cat", "dan"):
        source.append(people(name))
        tidy(source)
    assert drain(consumer, target) == ["ann", "bob"] * (reads == "partitions") + ["cat", "dan"]
    assert consumer.poll() is None and holding(source.location.removeprefix("file://"), EMAIL) == []


def test_the_changelog_of_the_next_delete_can_be_read(source, target):
    consumer = source.consumer("copy", target, reads="changelog")
    drain(consumer, target)
    source.erase(WHERE)
    source.delete("id = 'ann'")
    tidy(source)
    assert rows(consumer.poll(), "id", "_change_type") == [("ann", "DELETE")]


def test_a_lease_that_only_trails_its_watermark_holds_nothing(source, target):
    consumer, first = source.consumer("copy", target), source.snapshot().id
    source.append(people("bob"))
    drain(consumer, target)
    commit(source._handle, lambda attempt: attempt.apply([set_ref(consumer.lease, lease_at(first))]))
    assert source.erase(WHERE).held_by == ()
    source.append(people("cat"))
    assert drain(consumer, target) == ["cat"]


def test_a_batch_under_way_commits_and_the_consumer_goes_on(source, target):
    consumer = source.consumer("copy", target)
    batch = consumer.poll()
    assert "first batch" in source.erase(WHERE, force=True).held_by[0]
    target.append(people("seen"), consumed=batch)
    source.append(people("bob"))
    assert drain(consumer, target) == ["bob"]


@pytest.mark.parametrize("has_her", [True, False], ids=["read her", "stopped before her"])
def test_a_lagging_consumer_is_named_and_under_force_gets_a_gap(catalog, target, has_her):
    source = catalog.create_table("db.source", SCHEMA)
    source.append([*people("ann"), *[ZOE] * has_her])
    consumer = source.consumer("copy", target)
    drain(consumer, target)
    source.append([*people("bob"), ZOE])
    with pytest.raises(UnsafeOperation, match=r"consumer 'copy' into db\.target, which has 1 write left"):
        source.erase(WHERE)
    assert "Forced past the consumer 'copy'" in str(source.erase(WHERE, force=True))
    source.append(people("cat"))
    with pytest.raises(ConsumerGap, match=r"partly removed by an erasure.*full_refresh"):
        consumer.poll()
    assert rows(consumer.poll(full_refresh=True), "id") == ["ann", "bob", "cat"]


def test_a_consumer_that_lags_only_after_her_rows_holds_nothing(source, target):
    source.delete(WHERE)
    consumer = source.consumer("copy", target)
    drain(consumer, target)
    source.append(people("bob"))
    source.append(people("cat"))
    assert source.erase(WHERE).expired_snapshots == 2
    tidy(source)
    assert drain(consumer, target) == ["bob", "cat"]


def test_a_consumer_lags_only_on_the_branch_that_it_reads(source, target):
    source.create_branch("dev")
    on_dev, on_main = source.consumer("a", target, branch="dev"), source.consumer("b", target)
    drain(on_dev, target), drain(on_main, target)
    source.append(people("bob"), branch="dev")
    (held,) = source.erase(WHERE, dry_run=True).held_by
    assert held.startswith("the consumer 'a'")
    drain(on_dev, target)
    source.erase(WHERE)
    source.append(people("cat"), branch="dev")
    assert (drain(on_dev, target), drain(on_main, target)) == (["cat"], None)


def test_a_watcher_sees_no_event_and_then_the_next_rows(source):
    watcher = source.watcher()
    cursor = watcher.poll().cursor
    source.append(people("bob"))
    cursor = watcher.poll(cursor).cursor
    source.erase(WHERE)
    assert watcher.poll(cursor).event is None
    tidy(source)
    assert watcher.poll(cursor).event is None and len(snapshots_of(source)) == 1
    source.append(people("cat"))
    source.expire_snapshots(NOW)
    event = watcher.poll(cursor).event
    assert (event.reset, rows(event.changes.appended(), "id")) == (None, ["cat"])


def test_changes_across_an_erasure_are_refused_since_they_would_omit_it(source):
    before = source.snapshot().id
    (erasure,) = source.erase(WHERE).snapshot_ids
    source.append(people("bob"))
    with pytest.raises(HistoryExpired):
        source.changes(before)
    assert rows(source.changes(erasure).changelog(), "id") == ["bob"]


def test_expiry_names_the_lease_and_the_tag_that_hold_it_back(source, target):
    source.create_tag("q1")
    source.append(people("bob"))
    consumer, policy = source.consumer("copy", target), MaintenancePolicy(older_than=NOW)
    drain(consumer, target)
    source.append(people("cat"))
    source.append(people("dan"))
    assert source.expire_snapshots().held_back == ()
    result = source.expire_snapshots(NOW)
    lease, tag = result.held_back
    assert lease.startswith("Kept 2 snapshots for the lease of consumer 'copy' into db.target.")
    assert tag == "Kept 1 snapshot for the tag 'q1'." and "nothing to do" not in str(result)
    assert source.health(policy).to_json()["held_back"] == [lease, tag] and lease in str(source.maintain(policy))
    drain(consumer, target)
    source.drop_tag("q1")
    assert source.expire_snapshots(NOW).held_back == () and len(snapshots_of(source)) == 1


def test_rewriting_manifests_drops_the_bounds_of_removed_files(source, isolated_home):
    source.delete(WHERE)
    assert source.rewrite_manifests().changed and not source.rewrite_manifests().changed
    source.expire_snapshots(NOW)
    assert holding(isolated_home, EMAIL) == [] and rows(source, "id") == ["ann", "eve"]
