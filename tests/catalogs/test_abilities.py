"""Catalogs without history, tags or branches: each feature works another way, or is refused by name."""

import random
from datetime import UTC, datetime

import pytest

from iceberg_orchestrate import Run, load_catalog
from iceberg_orchestrate.commit import key_ledger
from iceberg_orchestrate.errors import (
    AlreadyWritten,
    AuditFailed,
    CatalogError,
    CommitUnknown,
    ConfigurationError,
    HistoryExpired,
    UnsupportedFeature,
)
from iceberg_orchestrate.spec.metadata import TableMetadata
from iceberg_orchestrate.steps.waiting import Awaited
from tests.catalogs.contract import SCHEMA, some
from tests.catalogs.hosted import Nessie, without_refs
from tests.catalogs.loopback import HANG_UP, error
from tests.catalogs.test_rest import QUICK, TABLE, table_on
from tests.core.faults import just_before_commit
from tests.support import NOW, files_on_disk, metadata_of, pyiceberg_rows, rows, unreferenced_files

pytestmark = pytest.mark.usefixtures("clock")


@pytest.fixture(params=[True, False], ids=["recognised", "found-out"])
def nessie(request, tmp_path):
    with Nessie(f"file://{tmp_path}/warehouse", says_so=request.param) as server:
        yield server


def anew(server):
    """As the next task sees it, in a process of its own."""
    return load_catalog("lake", uri=server.uri).table("db.t")


def test_a_run_writes_once_without_history(nessie):
    table_on(nessie).append(some(1), run=Run("monday"))
    anew(nessie).overwrite(some(2, region="south"), "region = 'south'", run=Run("tuesday"))
    anew(nessie).overwrite(some(3, region="south"), "region = 'south'")
    anew(nessie).compact()
    table, started = anew(nessie), datetime(2020, 1, 1, tzinfo=UTC)
    for run in (Run("monday"), Run("monday", first_attempt_at=started), Run("monday", generation=1)):
        result = table.append(some(1), run=run)
        assert result.skipped and result.head_id == table.snapshot().id
    assert table.overwrite(some(2, region="south"), "region = 'south'", run=Run("tuesday")).skipped
    with pytest.raises(AlreadyWritten, match="already has the rows"):
        table.append(some(1), run=Run("monday", generation=1), on_rerun="error")
    with pytest.raises(AlreadyWritten, match="another kind of write"):
        table.delete("id = 1", run=Run("monday"))
    assert table.append(some(4), run=Run("wednesday", first_attempt_at=started)).added_rows == 1
    assert rows(table, "id") == [1, 3, 4]
    assert not any("written-keys" in key for key in table.properties)


def test_a_retry_from_before_what_the_ledger_knows_is_refused(nessie, monkeypatch):
    monkeypatch.setattr(key_ledger, "_KEPT", 2)
    table, started = table_on(nessie), datetime.now(UTC)
    for number in range(4):
        table.append(some(number), run=Run(f"r{number}"))
    assert table.append(some(2), run=Run("r2", first_attempt_at=started)).skipped
    with pytest.raises(HistoryExpired, match="not known whether"):
        table.append(some(0), run=Run("r0", first_attempt_at=started))
    assert rows(table, "id") == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(3))
def test_lost_answers_rivals_and_retries_give_each_row_once(nessie, seed):
    draw, table, written = random.Random(seed), table_on(nessie), set()

    def rival_then(answer):
        def fault(request):
            written.add(number := 100 + len(written))
            anew(nessie).append(some(number))
            return answer

        return fault

    for _ in range(12):
        number, answer = draw.randrange(6), draw.choice([HANG_UP, error(504), error(409)])
        nessie.fail("POST", TABLE, draw.choice([answer, rival_then(answer)]), applied=draw.random() < 0.5)
        try:
            table.append(some(number), run=Run(f"r{number}"))
        except CommitUnknown:
            pytest.fail("A receipt tells whether the commit landed.")
        written.add(number)
        nessie._faults.clear()
        assert rows(table, "id") == sorted(written)


def by_another_engine(server, **changed):
    """It moves main, and leaves the properties as they are."""
    metadata = server.tables["db", "t"][0]
    head = metadata.head().document | changed
    refs = {"main": {"snapshot-id": head["snapshot-id"], "type": "branch"}}
    server._store(("db", "t"), TableMetadata(metadata.document | {"snapshots": [head], "refs": refs}))


def test_a_first_write_is_remembered_before_the_catalog_is_found_out(nessie):
    table = table_on(nessie)
    table.append(some(1), run=Run("first"))
    with_a_slow_clock = {"timestamp-ms": table.snapshot().timestamp_ms - 30_000, "summary": {"operation": "append"}}
    by_another_engine(nessie, **{"snapshot-id": 7, "sequence-number": 2}, **with_a_slow_clock)
    assert table.append(some(1), run=Run("first")).skipped


def test_a_write_that_another_engine_has_rolled_back_is_made_again(nessie):
    table = table_on(nessie)
    table.append(some(1))
    first = table.snapshot().document
    table.append(some(2), run=Run("undone"))
    by_another_engine(nessie, **first)
    table.append(some(3))
    assert not table.append(some(2), run=Run("undone")).skipped
    assert rows(table, "id") == [1, 2, 3]


def test_a_catalog_that_shows_its_history_is_left_with_no_ledger(server):
    table = table_on(server)
    first = table.append(some(1), run=Run("a")).snapshot_id
    table.append(some(2), run=Run("b"))
    table.rollback(first)
    assert not any("written-keys" in key or "history" in key for key in metadata_of(table).properties)
    table.expire_snapshots(NOW)
    assert not table.append(some(2), run=Run("b")).skipped


def test_undoing_the_only_write_ends_the_ledger(server):
    table = table_on(server)
    table.append(some(1), run=Run("a"))
    table.undo("a")
    assert not any("written-keys" in key for key in metadata_of(table).properties)


def test_a_consumer_that_may_not_write_to_its_source(server, caplog):
    source = table_on(server)
    source.append(some(1))
    server.fail("POST", TABLE, error(403, "Forbidden", "read-only user"))
    assert rows(source.consumer("copy", "db.copy").poll(), "id") == [1]
    assert (
        "read-only user). Snapshot expiry may then remove what it has not read. "
        "Allow it to create tags there, or set orchestrate.leases=false" in caplog.text
    )


def test_checkpoints_and_watchers_work_without_history(nessie):
    table = table_on(nessie)
    table.append(some(1), consumed=table.checkpoint("api").advanced_to(1))
    cursor, stale = table.watcher().poll().cursor, table.checkpoint("api")
    table.append(some(2), consumed=stale.advanced_to(2))
    table.append(some(3))
    assert table.append(some(2), consumed=stale.advanced_to(2)).skipped
    assert (table.checkpoint("api").value, rows(table, "id")) == (2, [1, 2, 3])
    poll = table.watcher().poll(cursor)
    assert poll.event.snapshot_id == table.snapshot().id
    table.compact()
    assert table.watcher().poll(poll.cursor).event is None


def test_a_sensor_that_could_miss_its_commit_says_so(nessie, caplog):
    table = table_on(nessie)
    for name in "ab":
        table.append(some(1), run=Run(name))
    caplog.clear()
    assert Awaited().find(table) and not caplog.text
    assert Awaited(run_id="b").find(table) and "the awaited commit is missed" in caplog.text


def test_what_needs_history_is_refused_by_name(nessie):
    table = table_on(nessie)
    first = table.append(some(1), run=Run("a")).snapshot_id
    table.append(some(2), run=Run("b"))
    files, consumer = files_on_disk(table), table.consumer("copy", "db.copy")
    refused = {
        "a rollback": lambda: table.rollback(first),
        "undoing a run": lambda: table.undo("b"),
        "reading only what is new": consumer.poll,
        "orphan removal": lambda: table.remove_orphan_files(NOW, allow_recent=True),
    }
    for name, action in refused.items():
        with pytest.raises(UnsupportedFeature, match=f"keeps no history.*{name} cannot work"):
            action()
    assert (files_on_disk(table), rows(consumer.poll(full_refresh=True), "id")) == (files, [1, 2])


def test_a_table_that_moves_to_a_catalog_with_history_loses_its_ledger(server):
    table_on(server, **{"orchestrate.history": False}).append(some(1), run=Run("a"))
    table = anew(server)
    table.append(some(2), run=Run("b"))
    table.append(some(3), run=Run("c"))
    table.undo("c")
    table.undo("b")
    assert not table.append(some(2), run=Run("b")).skipped
    assert (rows(table, "id"), [key for key in metadata_of(table).properties if "written-keys" in key]) == ([1, 2], [])


@pytest.mark.parametrize("is_declared", [True, False])
def test_without_refs(server, caplog, is_declared):
    server.quirk = without_refs
    catalog = load_catalog("lake", uri=server.uri, **{"orchestrate.refs": not is_declared})
    source, target = (catalog.create_table(name, SCHEMA, properties=QUICK) for name in ("db.t", "db.copy"))
    for number in (1, 2):
        source.append(some(number), audit=lambda scan, number=number: scan.count() == number)
        target.append(batch := source.consumer("copy", target).poll(), consumed=batch)
    assert ("goes on without a lease" in caplog.text) is not is_declared
    files = files_on_disk(source)
    with pytest.raises(AuditFailed, match="'main' is untouched") as failure:
        source.append(some(3), audit=lambda scan: scan.count() < 3)
    assert (failure.value.branch, failure.value.snapshot_id) == ("", None)
    expected = (UnsupportedFeature, "has no tags") if is_declared else (CatalogError, "must be 'main'.*refs=false")
    for action in (lambda: source.create_tag("v1"), lambda: source.append(some(4), branch="dev")):
        with pytest.raises(expected[0], match=expected[1]):
            action()
    assert (rows(source, "id"), rows(target, "id"), files_on_disk(source)) == ([1, 2], [1, 2], files)


def test_an_audit_without_a_branch_sees_what_is_committed():
    catalog, seen = load_catalog(**{"orchestrate.refs": False}), []
    table = catalog.create_table("db.t", SCHEMA)
    table.append(some(1, 2))

    def audit(scan):
        seen.append(rows(scan, "id"))

    with just_before_commit(lambda: table.append(some(3))):  # it changes what the delete does
        table.delete("id > 1", audit=audit)
    with just_before_commit(lambda: table.append(some(4))):  # it does not change what the append does
        table.append(some(5), audit=audit)
    assert (seen, rows(pyiceberg_rows(table), "id")) == ([[1], [1], [1, 5]], [1, 4, 5])
    other = catalog.create_table("db.u", SCHEMA)
    with pytest.raises(AuditFailed), catalog.transaction(audit={"db.u": lambda scan: False}) as change:
        change.table("db.t").append(some(6))
        change.table("db.u").append(some(6))
    assert (rows(table, "id"), rows(other, "id"), unreferenced_files(table)) == ([1, 4, 5], [], set())


@pytest.mark.parametrize("on", ["catalog", "table"])
def test_leases_can_be_switched_off(catalog, on):
    source, target = catalog.create_table("db.t", SCHEMA), catalog.create_table("db.copy", SCHEMA)
    source.append(some(1))
    target.append(batch := source.consumer("copy", target).poll(), consumed=batch)
    if on == "table":
        source.set_properties({"orchestrate.leases": False})
    source = load_catalog(**{"orchestrate.leases": on != "catalog"}).table("db.t")
    source.append(some(2))
    target.append(batch := source.consumer("copy", target).poll(), consumed=batch)
    source.append(some(3))
    target.append(batch := source.consumer("copy", target, target_branch="dev").poll(), consumed=batch, branch="dev")
    catalog_of_source = type(catalog)(source._handle.backend)
    catalog_of_source.table("db.copy").publish("dev")
    assert (list(metadata_of(source).refs), rows(target, "id")) == (["main"], [1, 2, 3])


def test_a_lease_on_s3_tables_comes_with_a_warning(server, caplog):
    table = table_on(server, warehouse="arn:aws:s3tables:eu-west-1:1:bucket/b")
    table.append(some(1))
    table.consumer("copy", "db.copy").poll()
    assert "S3 Tables stops its own expiry" in caplog.text


def test_a_switch_that_is_neither_true_nor_false():
    with pytest.raises(ConfigurationError, match="orchestrate.history is 'off'"):
        load_catalog(**{"orchestrate.history": "off"}).create_table("db.t", SCHEMA).append(some(1))
