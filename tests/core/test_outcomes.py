"""Interrupts and lost answers: what may have landed keeps its files, and what has landed is not run again."""

import contextlib
import itertools
import signal
from pathlib import Path

import pyarrow as pa
import pytest
import sqlalchemy

import iceberg_orchestrate
from iceberg_orchestrate import CommitConflict, CommitUnknown, IcebergError, NoSuchSnapshot, Run, UnsafeOperation
from iceberg_orchestrate.catalog.sql import SqlBackend
from iceberg_orchestrate.steps.publishing import publish_once
from iceberg_orchestrate.steps.reverting import undo_once
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import answer_lost, each_line, intercept, is_unlocked
from tests.support import NOW, duckdb_query, metadata_of, pyiceberg_catalog, pyiceberg_rows, rows, unreferenced_files

PACKAGE = Path(iceberg_orchestrate.__file__).parent
QUICK = {"commit.retry.min-wait-ms": 0, "commit.status-check.min-wait-ms": 0}
SCHEMA = pa.schema([("n", pa.int64())])


@pytest.fixture
def table(catalog):
    table = catalog.create_table("db.t", SCHEMA, properties=QUICK)
    table.append({"n": [1, 2]}, run=Run("first"))
    table.create_tag("first")
    table.append({"n": [3]}, run=Run("second"))
    return table


def test_an_interrupt_at_any_line_after_the_swap_deletes_nothing(table, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    for count in range(1000):
        swapped, left = [], [count]

        def interrupt(_, swapped=swapped, left=left):
            left[0] -= bool(swapped)
            if left[0] < 0:
                raise SystemExit

        def note(name, _, moment, swapped=swapped):
            swapped.extend([True] * ((name, moment) == ("_swap", "after")))

        owners = [PACKAGE / "commit" / "loop.py", PACKAGE / "transaction.py"]
        with contextlib.suppress(SystemExit), intercept(note), each_line(owners, interrupt):
            table.append({"n": [10 + count]})
        if left[0] >= 0:
            break
    assert count > 10
    assert rows(duckdb_query(table)) == [1, 2, 3, *range(10, 11 + count)]


@pytest.mark.parametrize("statement", ["SELECT", "UPDATE"])
def test_an_interrupt_inside_the_database_library_leaves_no_lock(catalog, table, monkeypatch, statement):
    """At each line from the statement's start until its transaction has ended."""
    monkeypatch.setattr("os.fsync", lambda _: None)
    backend, started = catalog._backend, []
    state = table._handle.load()
    sqlalchemy.event.listen(backend._engine, "before_cursor_execute", lambda *_: started.append(True))
    calls = {
        "SELECT": lambda: backend._pointer(state.identifier),
        "UPDATE": lambda: backend._swap(state, state.metadata_location),
    }
    for count in range(5000):
        left = [count]

        def interrupt(_, left=left):
            left[0] -= bool(started)
            if left[0] < 0:
                raise KeyboardInterrupt

        started.clear()
        try:
            with each_line([PACKAGE, Path(sqlalchemy.__file__).parent, contextlib.__file__], interrupt):
                calls[statement]()
        except (KeyboardInterrupt, AssertionError, IcebergError):  # SQLAlchemy asserts about its half-changed state
            assert left[0] < 0 and is_unlocked(catalog), count
        if backend._engine.pool.checkedout():  # one that was on its way back to the pool waits for the collector
            backend._engine.dispose()
        if left[0] >= 0:
            break
    assert count > 100
    assert table.append({"n": [4]}).added_rows == 1


@pytest.mark.parametrize("kind", [RuntimeError, TimeoutError])
def test_a_time_out_is_passed_on_as_it_is_from_wherever_it_strikes(table, monkeypatch, kind):
    def time_out(*_):
        raise kind("the task's time is up")

    monkeypatch.setattr("os.fsync", lambda _: None)
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)
    watched = [PACKAGE / "storage" / name for name in ("files.py", "row_files.py", "metadata_files.py", "avro.py")]
    watched += [PACKAGE / "catalog" / "sql_transaction.py", PACKAGE / "write" / "audit.py"]
    lines, serial = {}, itertools.count(10)

    def write(hook):
        clear_caches()
        with each_line(watched, hook):
            table.upsert({"n": [1, next(serial)]}, on=["n"], audit=lambda staged: staged.count())

    write(lambda _: None)  # some lines run only the first time
    write(lines.setdefault)
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        for line in list(lines)[::6]:
            with pytest.raises(kind, match="time is up"):
                write(lambda reached, line=line: reached == line and signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert rows(table)[:3] == [1, 2, 3]


def test_an_audited_write_that_an_expiry_restarts_is_checked_again(table):
    audits, armed = [], []

    def check(staged):
        audits.append(rows(staged))
        if len(audits) == 1:
            table.overwrite({"n": [7, 1]}, "n = 7 or n <= 2")
            armed.append(True)

    def hook(name, path, moment):
        if name == "open_output" and moment == "after" and armed and armed.pop():  # the rewrite has just been redone
            table.append({"n": [100]})
            table.expire_snapshots(NOW)
            clear_caches()

    with intercept(hook):
        table.delete("n = 1", audit=check)
    assert audits == [[2, 3], [3, 7, 100]]
    assert rows(pyiceberg_rows(table)) == [3, 7, 100]


def test_the_audit_of_an_empty_write_is_repeated_if_what_it_reads_is_expired(table):
    audits, pending = [], [True]

    def check(staged):
        if pending and pending.pop():
            table.overwrite({"n": [9]})
            table.expire_snapshots(NOW)
        audits.append(rows(staged))

    assert table.append([], audit=check).snapshot_id is None
    assert audits == [[9]]


def test_an_audited_write_whose_branch_was_dropped_and_expired_is_not_staged_again(table):
    def check(staged):
        table.delete("n = 2")
        for name in metadata_of(table).branches[1:]:
            table.drop_branch(name)
        table.expire_snapshots(NOW)

    with pytest.raises(NoSuchSnapshot, match="dropped or moved"):
        table.overwrite({"n": [1]}, "n = 1", audit=check)
    assert rows(pyiceberg_rows(table)) == [1, 3]


MOVES = {
    "rollback": (lambda t: t.rollback(t.snapshot(ref="first").id), [1, 2]),
    "undo": (lambda t: t.undo("second"), [1, 2]),
    "publish": (lambda t: t.publish("staged", snapshot_id=t.snapshot(ref="staged").id), [1, 2, 3, 4]),
    "publish and drop": (lambda t: publish_once([(t, None)], "staged", "main", True)[0].result, [1, 2, 3, 4]),
    "audit": (lambda t: t.append({"n": [5]}, audit=lambda _: True), [1, 2, 3, 5]),
}
RIVALS = {
    "ours": lambda _, table: table.append({"n": [9]}),
    "pyiceberg": lambda catalog, _: pyiceberg_catalog(catalog).load_table("db.t").append(pa.table({"n": [9]})),
    "and expiry": lambda _, table: (table.append({"n": [9]}), table.compact(), table.expire_snapshots(NOW)),
}


@pytest.mark.parametrize("answer", [CommitUnknown, CommitConflict])
@pytest.mark.parametrize("rival", RIVALS)
@pytest.mark.parametrize("move", MOVES)
def test_a_moved_ref_is_recognised_after_others_have_committed(catalog, table, move, rival, answer):
    table.append({"n": [4]}, branch="staged")
    head, (act, expected) = table.snapshot(), MOVES[move]
    with answer_lost(answer, lambda: RIVALS[rival](catalog, table), lambda: table.snapshot() != head):
        result = act(table)
    assert not getattr(result, "skipped", False)
    assert rows(pyiceberg_rows(table)) == [*expected, 9]


def test_tags_and_columns_are_not_changed_twice(table):
    head = table.snapshot().id
    with answer_lost(CommitUnknown, lambda: (table.append({"n": [4]}), table.drop_tag("last"))):
        assert table.create_tag("last", replace=True) == head
    assert "last" not in metadata_of(table).refs
    with answer_lost(CommitConflict, lambda: table.create_tag("first")):
        table.drop_tag("first")
    assert rows(table.scan(ref="first")) == [1, 2, 3, 4]
    with answer_lost(CommitUnknown, lambda: table.add_column("b", "int")):
        table.add_column("a", "int")
    assert table.schema.names == ["n", "a", "b"]


def test_a_move_that_never_arrived_is_judged_anew(table, monkeypatch):
    real = SqlBackend.commit

    def lost(*_):
        monkeypatch.setattr(SqlBackend, "commit", real)
        table.append({"n": [9]})
        raise CommitUnknown("timed out")

    monkeypatch.setattr(SqlBackend, "commit", lost)
    with pytest.raises(UnsafeOperation, match="later write"):
        table.undo("second")
    assert rows(table) == [1, 2, 3, 9]


def test_receipts_are_few_and_a_move_that_they_cannot_show_is_not_repeated(table):
    properties = table.properties

    def busy():
        table.append({"n": [9]})
        for number in range(40):
            table.create_tag(f"tag {number}")

    with pytest.raises(CommitUnknown), answer_lost(CommitUnknown, busy):
        table.rollback(table.snapshot(ref="first").id)
    assert rows(table) == [1, 2, 9]
    assert table.properties == properties
    assert len(metadata_of(table).properties) == len(properties) + 32


@pytest.mark.parametrize("compacted", [False, True])
def test_a_refusal_of_a_write_that_landed_and_was_expired_does_not_repeat_it(table, compacted):
    def bury():
        for n in (8, 9):
            table.append({"n": [n]})
        if compacted:
            table.compact()
        table.expire_snapshots(NOW)

    with pytest.raises(CommitUnknown), answer_lost(CommitConflict, bury):
        table.append({"n": [4]})
    assert rows(pyiceberg_rows(table)) == [1, 2, 3, 4, 8, 9]


def test_a_repeated_publish_succeeds_after_it_dropped_a_branch_that_had_nothing_new(table):
    staged = table.append({"n": [4]}, run=Run("r"), branch="wap").snapshot_id
    table.append({"n": [4]}, run=Run("r"))
    for _ in range(2):
        assert publish_once([(table, staged)], "wap", "main", True)[0].result.skipped
    assert (rows(table), metadata_of(table).branches) == ([1, 2, 3, 4], ["main"])


def test_a_repeated_undo_succeeds_while_another_branch_has_the_run(table):
    table.create_branch("dev")
    for _ in range(2):
        undo_once(table, "main", "second")
    assert rows(table) == [1, 2]
    assert not unreferenced_files(table)
