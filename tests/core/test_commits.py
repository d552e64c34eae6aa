"""Retries, re-runs, races and lost answers."""

import logging
import os
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
import sqlalchemy as sa

from iceberg_orchestrate import (
    AlreadyWritten,
    CatalogError,
    CommitConflict,
    CommitUnknown,
    HistoryExpired,
    InvalidArgument,
    Run,
    load_catalog,
)
from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import intercept, just_before_commit
from tests.support import (
    NOW,
    duckdb_query,
    files_on_disk,
    process_context,
    pyiceberg_catalog,
    pyiceberg_rows,
    rows,
    snapshots_of,
    unreferenced_files,
)

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
QUICK = {"commit.retry.min-wait-ms": 1, "commit.status-check.min-wait-ms": 1}


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA, partition_by=["day"], properties=QUICK)


def day(number, *values):
    return pa.table({"day": [number] * len(values), "n": list(values)}, SCHEMA)


def must_not_be_read():
    raise AssertionError("a retry read its data")
    yield


def in_processes(work, count):
    context = process_context()
    with context.Manager() as manager, context.Pool(count) as pool:
        barrier, properties = manager.Barrier(count), load_catalog()._backend.properties
        return pool.starmap(work, [(properties, barrier, number) for number in range(count)], chunksize=1)


def append_25(properties, barrier, number):
    table = load_catalog("default", **properties).load_table("db.plain")
    barrier.wait()
    for index in range(25):
        table.append(day(number, index), run=Run(f"{number}-{index}"))


def overwrite_a_day(properties, barrier, number):
    barrier.wait()
    table = load_catalog("default", **properties).create_table("new.t", SCHEMA, ["day"], exist_ok=True)
    table.overwrite(day(number, number), where=f"day = {number}")


def append_under_one_key(properties, barrier, number):
    table = load_catalog("default", **properties).load_table("db.t")

    def data():
        barrier.wait()  # every process has looked for the key by now, and found none
        yield day(1, number)

    return table.append(data(), run=Run("same"))


def test_8_processes_land_200_appends_with_default_settings(catalog):
    table = catalog.create_table("db.plain", SCHEMA)
    in_processes(append_25, 8)
    assert rows(duckdb_query(table)) == [(number, index) for number in range(8) for index in range(25)]
    assert len(snapshots_of(table)) == len(files_on_disk(table, ".parquet")) == 200
    assert not unreferenced_files(table)


def test_8_processes_overwrite_8_days_of_a_table_that_does_not_exist(catalog):
    in_processes(overwrite_a_day, 8)
    table = catalog.load_table("new.t")
    assert rows(pyiceberg_rows(table)) == [(number, number) for number in range(8)]
    assert not unreferenced_files(table)


def test_processes_with_one_key_commit_once(table):
    results = in_processes(append_under_one_key, 4)
    assert sorted(result.skipped for result in results) == [False, True, True, True]
    assert {result.snapshot_id for result in results} == {table.snapshot().id}
    assert pyiceberg_rows(table).num_rows == len(files_on_disk(table, ".parquet")) == 1


def test_a_snapshot_carries_its_run(table):
    run = Run(
        "r1",
        orchestrator="cron",
        job="nightly/eu",
        step="load",
        partition="1",
        url="https://user:secret@ui.example/runs/r1",
        inputs={"db.raw": 2**62},
        labels={"team": "sales"},
    )
    table.append(day(1, 1), run=run)
    summary = pyiceberg_catalog(load_catalog()).load_table("db.t").current_snapshot().summary
    expected = {
        "orchestrate.run-id": "r1",
        "orchestrate.orchestrator": "cron",
        "orchestrate.job": "nightly/eu",
        "orchestrate.step": "load",
        "orchestrate.partition": "1",
        "orchestrate.run-url": "https://ui.example/runs/r1",
        "orchestrate.write-key": "cron/nightly%2Feu/r1/load/1",
        "orchestrate.write-mode": "append",
        "orchestrate.generation": "0",
        "orchestrate.inputs": '{"db.raw":"4611686018427387904"}',
        "orchestrate.version": "1",
        "app-id": "r1",
        "engine-name": "iceberg-orchestrate",
        "team": "sales",
    }
    assert {key: summary[key] for key in expected} == expected


WRITES = {
    "append": lambda table, data, run: table.append(data, run=run),
    "overwrite": lambda table, data, run: table.overwrite(data, "day = 1", run=run),
    "overwrite_partitions": lambda table, data, run: table.overwrite_partitions(data, run=run),
    "upsert": lambda table, data, run: table.upsert(data, on=["n"], run=run),
    "delete": lambda table, _, run: table.delete("n <= 1", run=run),
}


@pytest.mark.parametrize("mode", WRITES)
def test_a_retry_writes_nothing_and_gives_the_first_result(table, mode):
    table.append(day(1, 1, 2))
    first = WRITES[mode](table, day(1, 5), Run("r"))
    table.append(day(1, 0))
    before = files_on_disk(table)
    again = WRITES[mode](table, must_not_be_read(), Run("r"))
    assert vars(again) == vars(first) | {"skipped": True}
    assert files_on_disk(table) == before


@pytest.mark.parametrize("mode", sorted(WRITES.keys() - {"append"}))
def test_a_new_generation_runs_again_and_a_late_retry_of_the_old_does_not(table, mode):
    table.append(day(1, 1))
    WRITES[mode](table, day(1, 5), Run("r"))
    table.append(day(1, 0))
    assert not WRITES[mode](table, day(1, 6), Run("r", generation=1)).skipped
    assert WRITES[mode](table, day(1, 7), Run("r")).skipped


def test_an_append_in_a_new_generation(table, caplog):
    table.append(day(1, 1), run=Run("r"))
    with caplog.at_level(logging.WARNING):
        assert table.append(must_not_be_read(), run=Run("r", generation=1)).skipped
    assert "on_rerun='append'" in caplog.text
    with pytest.raises(AlreadyWritten):
        table.append(day(1, 2), run=Run("r", generation=1), on_rerun="error")
    for _ in range(2):
        table.append(day(1, 3), run=Run("r", generation=1), on_rerun="append")
    assert rows(table, "n") == [1, 3]
    with pytest.raises(InvalidArgument, match="Did you mean 'append'"):
        table.append(day(1, 4), on_rerun="apend")


def test_one_key_for_two_kinds_of_write_is_refused_not_skipped(table):
    table.append(day(1, 1))
    table.delete("n = 1", run=Run("r"))
    with pytest.raises(AlreadyWritten, match="transaction"):
        table.append(day(1, 2), run=Run("r"))


def test_different_runs_never_share_a_key():
    assert Run("b", job="a/").write_key != Run("/b", job="a").write_key
    assert Run("a", step="x").write_key != Run("a", partition="x").write_key


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize("expirer", ["ours", "pyiceberg"])
def test_a_retry_after_its_snapshot_was_expired_does_not_guess(catalog, expirer, format_version):
    table = catalog.create_table("db.t", SCHEMA, format_version=format_version)
    started = datetime.now(UTC)
    table.append(day(1, 1), run=Run("r"))
    table.append(day(1, 2))
    table.compact()
    if expirer == "ours":
        table.expire_snapshots(NOW)
    else:  # it also removes the survivor's parent id
        theirs = pyiceberg_catalog(catalog).load_table("db.t")
        theirs.maintenance.expire_snapshots().older_than(datetime.now(UTC) + timedelta(seconds=1)).commit()
    with pytest.raises(HistoryExpired, match="first tried"):
        table.append(day(1, 1), run=Run("r", first_attempt_at=started))
    assert rows(table, "n") == [1, 2]
    later = table.snapshot().committed_at + timedelta(milliseconds=1)
    assert table.append(day(1, 3), run=Run("s", first_attempt_at=later)).added_rows == 1
    assert not table.overwrite(day(1, 4), run=Run("t", first_attempt_at=started)).skipped


def test_a_retry_on_a_whole_history_writes(table):
    started = datetime.now(UTC)
    table.append(day(1, 1), branch="staging")  # takes the first sequence number
    table.append(day(1, 2))
    assert table.append(day(1, 3), run=Run("r", first_attempt_at=started)).added_rows == 1


def test_two_overwrites_of_one_day_leave_one_writers_rows(table):
    table.append(day(1, 0))
    with just_before_commit(lambda: table.overwrite(day(1, 1, 2), "day = 1")):
        table.overwrite(day(1, 3, 4), "day = 1")
    assert rows(pyiceberg_rows(table), "n") == [3, 4]
    assert not unreferenced_files(table)


@pytest.mark.parametrize("partition_by", [["day"], []])
def test_disjoint_writers_retry_without_reading_or_writing_data_again(catalog, calls, partition_by):
    table = catalog.create_table("db.t", SCHEMA, partition_by)
    table.append(day(1, 1, 2))

    def rival():
        table.overwrite(day(2, 9), "day = 2")
        calls.clear()

    with just_before_commit(rival):
        table.delete("day = 1 and n = 1")
    assert not calls.paths("open_input") and not calls.paths("open_output")
    assert len(calls.paths("write")) == 2  # a manifest list and a metadata file
    assert rows(table) == [(1, 2), (2, 9)]


@pytest.mark.parametrize("format_version", [2, 3])
@pytest.mark.parametrize(
    ("rival", "expected"),
    [
        (lambda t: t.upsert(day(2, 7), on=["n"]), [(1, 2), (1, 3), (3, 1), (3, 7)]),
        (lambda t: t.delete("n = 2"), [(1, 3), (3, 1), (3, 7)]),
        (lambda t: t.compact(), [(1, 2), (1, 3), (3, 1), (3, 7)]),
        (lambda t: (t.compact(), t.expire_snapshots(NOW)), [(1, 2), (1, 3), (3, 1), (3, 7)]),
        (lambda t: t.rollback(snapshots_of(t)[0].id), [(1, 2), (3, 1), (3, 7)]),
    ],
)
def test_a_stale_upsert_is_computed_again(catalog, format_version, rival, expected):
    modes = {"write.delete.mode": "merge-on-read", "write.merge.mode": "merge-on-read"}
    table = catalog.create_table("db.t", SCHEMA, ["day"], properties=modes, format_version=format_version)
    table.append(day(1, 1, 2))
    table.append(day(1, 3))
    with just_before_commit(lambda: rival(table)):
        table.upsert(day(3, 1, 7), on=["n"])
    assert rows(table) == rows(duckdb_query(table)) == expected
    assert not unreferenced_files(table)


def test_a_write_whose_input_is_expired_under_it_is_redone(table):
    table.append(day(1, 1, 2))
    table.append(day(1, 3))
    pending = [True]

    def hook(name, _, moment):
        if name == "open_input" and pending and pending.pop():
            table.compact()
            table.expire_snapshots(NOW)

    with intercept(hook):
        table.delete("n = 1")
    assert rows(table, "n") == [2, 3]


def test_the_retry_properties_are_honoured_and_a_failed_write_is_cleaned_up(table):
    table.set_properties({"commit.retry.num-retries": 2})
    with (
        pytest.raises(CommitConflict, match="each of 3 attempts"),
        just_before_commit(lambda: table.append(day(2, 0)), 9),
    ):
        table.append(day(1, 1))
    table.set_properties({"commit.retry.num-retries": None, "commit.retry.total-timeout-ms": 0})
    with pytest.raises(CommitConflict, match="each of 1 attempts"), just_before_commit(lambda: table.append(day(2, 0))):
        table.append(day(1, 1))
    assert rows(table) == [(2, 0)] * 4
    assert not unreferenced_files(table)


def test_a_table_made_anew_during_a_write_is_not_written(catalog, table):
    def rival():
        catalog.drop_table("db.t")
        catalog.create_table("db.t", pa.schema([("other", pa.string())]))

    with pytest.raises(CommitConflict, match="dropped and re-created"), just_before_commit(rival):
        table.append(day(1, 1))
    assert table.snapshot() is None


@pytest.mark.parametrize(
    "answer", [CommitUnknown("timed out"), CommitConflict("409"), TimeoutError(), CatalogError("403")]
)
def test_a_commit_that_was_applied_succeeds_whatever_the_answer(table, monkeypatch, answer):
    table.set_properties({"commit.retry.num-retries": 0})
    real = SqlBackend.commit

    def applied_then_failed(*arguments):
        real(*arguments)
        raise answer

    monkeypatch.setattr(SqlBackend, "commit", applied_then_failed)
    result = table.append(day(1, 1))
    table.create_tag("first")
    table.add_column("extra", "int")
    clear_caches()
    assert (result.snapshot_id, result.skipped) == (table.snapshot(ref="first").id, False)
    assert rows(pyiceberg_rows(table), "n") == [1]


def test_a_request_that_lands_after_it_was_given_up_on_counts_once(table, monkeypatch):
    real, delayed = SqlBackend.commit, []

    def slow(*arguments):
        if not delayed:
            delayed.append(arguments)
            raise CommitUnknown("timed out")
        real(*delayed[0])
        return real(*arguments)

    monkeypatch.setattr(SqlBackend, "commit", slow)
    table.append(day(1, 1))
    clear_caches()
    assert rows(pyiceberg_rows(table), "n") == [1]
    assert not unreferenced_files(table)


def test_an_unknown_commit_that_may_have_been_expired_is_not_repeated(table, monkeypatch):
    real = SqlBackend.commit

    def applied_and_buried(*arguments):
        real(*arguments)
        monkeypatch.setattr(SqlBackend, "commit", real)
        table.append(day(1, 2))
        table.expire_snapshots(NOW)
        raise CommitUnknown("timed out")

    monkeypatch.setattr(SqlBackend, "commit", applied_and_buried)
    with pytest.raises(CommitUnknown):
        table.append(day(1, 1))
    assert rows(pyiceberg_rows(table), "n") == [1, 2]


def test_an_update_whose_commit_fails_is_an_error_and_deletes_nothing(catalog, table):
    engine, updating = catalog._backend._engine, []

    def note_update(connection, cursor, statement, *_):
        updating[:] = [statement.startswith("UPDATE")]

    def fail_commit(connection):
        if updating[0]:
            connection.connection.rollback()
            raise sa.exc.OperationalError("COMMIT", {}, OSError("disk I/O error"))

    sa.event.listen(engine, "after_cursor_execute", note_update)
    sa.event.listen(engine, "commit", fail_commit)
    with pytest.raises(CommitUnknown, match="Retry with the same Run"):
        table.append(day(1, 1), run=Run("r"))
    assert table.snapshot() is None
    assert len(files_on_disk(table, ".parquet")) == 1
    sa.event.remove(engine, "commit", fail_commit)
    table.append(day(1, 1), run=Run("r"))
    assert rows(table) == [(1, 1)]


def test_an_interrupt_during_the_commit_deletes_nothing(table):
    def interrupt(name, _, moment):
        if (name, moment) == ("_swap", "after"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), intercept(interrupt):
        table.append(day(1, 1))
    assert rows(pyiceberg_rows(table)) == [(1, 1)]


def test_files_and_their_folders_are_on_disk_before_the_pointer_moves(table, monkeypatch):
    synced, real = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), real(descriptor)))
    before, checked = files_on_disk(table), []

    def check():
        for path in files_on_disk(table) - before:
            parents = [os.path.dirname(path), os.path.dirname(os.path.dirname(path))][: 1 + path.endswith("parquet")]
            assert {os.stat(each).st_ino for each in (path, *parents)} <= synced, path
            checked.append(path)

    with just_before_commit(check):
        table.append(day(1, 1))
    assert len(checked) == 4


def test_pyiceberg_appends_to_our_table_and_we_to_its(catalog, table):
    theirs = pyiceberg_catalog(catalog)
    table.append(day(1, 1))
    theirs.load_table("db.t").append(day(1, 2))
    made_by_them = theirs.create_table("db.theirs", SCHEMA)
    made_by_them.append(day(1, 1))
    catalog.load_table("db.theirs").append(day(1, 2))
    for name in ("db.t", "db.theirs"):
        catalog.load_table(name).delete("n = 1")
        assert rows(theirs.load_table(name).scan()) == rows(catalog.load_table(name)) == [(1, 2)]
