"""`catalog.transaction()`: all tables or none. tests/catalogs/contract.py has it on every kind of catalog."""

import pyarrow as pa
import pytest

from iceberg_orchestrate import AlreadyWritten, AuditFailed, CommitUnknown, InvalidArgument, Run, SchemaMismatch
from iceberg_orchestrate.catalog.sql import SqlBackend
from tests.core.faults import answer_lost, just_before_commit
from tests.support import pyiceberg_rows, rows, unreferenced_files

NAMES = ("db.head", "db.lines")


@pytest.fixture
def tables(catalog):
    quick = {"commit.status-check.min-wait-ms": 0}
    return [catalog.create_table(name, pa.schema([("n", pa.int64())]), properties=quick) for name in NAMES]


def write(catalog, head, lines, **options):
    with catalog.transaction(**options) as change:
        change.table("db.head").append([{"n": n} for n in head])
        change.table("db.lines").overwrite([{"n": n} for n in lines])
    return [change_of.result for change_of in map(change.table, NAMES)]


def judged(tables):
    assert not any(map(unreferenced_files, tables))
    return [rows(pyiceberg_rows(table)) for table in tables]


@pytest.mark.parametrize("audit", [None, lambda _: True])
def test_a_retry_adds_nothing_even_to_a_table_that_the_first_attempt_left_alone(catalog, tables, audit):
    write(catalog, [], [1], run=Run("r"), audit=audit)
    assert [result.skipped for result in write(catalog, [2], [2], run=Run("r"), audit=audit)] == [True, True]
    assert judged(tables) == [[], [1]]


def test_a_re_run_follows_the_rules_of_its_append_in_every_table(catalog, tables):
    write(catalog, [1], [1], run=Run("r"))
    write(catalog, [2], [2], run=Run("r", generation=1))
    assert judged(tables) == [[1], [1]]
    write(catalog, [3], [3], run=Run("r", generation=2), on_rerun="append")
    assert judged(tables) == [[1, 3], [3]]


def test_a_run_that_was_undone_in_one_table_is_not_completed_from_another_attempt(catalog, tables):
    write(catalog, [1], [1], run=Run("r"))
    tables[1].undo("r")
    with pytest.raises(AlreadyWritten, match="is in db.head, but not in db.lines"):
        write(catalog, [2], [2], run=Run("r"))
    tables[0].undo("r")
    write(catalog, [2], [2], run=Run("r"))
    assert judged(tables) == [[2], [2]]


def test_a_step_that_fails_leaves_every_table_alone_even_if_the_error_is_caught(catalog, tables):
    with pytest.raises(InvalidArgument, match="one of its steps failed"), catalog.transaction() as change:
        change.table("db.head").append([{"n": 1}])
        with pytest.raises(SchemaMismatch):
            change.table("db.lines").append([{"other": 1}])
    with pytest.raises(KeyError), catalog.transaction() as change:
        with change.table("db.head") as head:
            head.append([{"n": 1}])
        raise KeyError
    assert judged(tables) == [[], []]


@pytest.mark.parametrize("audit", [None, lambda _: True])
@pytest.mark.parametrize("index", [0, 1])
def test_a_rival_on_either_table_is_met_in_both(catalog, tables, index, audit):
    with just_before_commit(lambda: tables[index].append([{"n": 0}]), times=2):
        write(catalog, [1], [1], audit=audit)
    assert judged(tables) == [[0, 0, 1] if index == 0 else [1], [1]]


@pytest.mark.parametrize("audit", [None, lambda _: True])
def test_a_twin_and_a_lost_answer_give_one_commit(catalog, tables, audit):
    with just_before_commit(lambda: write(catalog, [1], [1], run=Run("a"))):
        write(catalog, [2], [2], run=Run("a"), audit=audit)
    with answer_lost(CommitUnknown):
        write(catalog, [3], [3], audit=audit)
    assert judged(tables) == [[1, 3], [3]]


def test_no_table_is_published_unless_every_audit_passes(catalog, tables):
    seen = []
    audits = {"db.head": lambda staged: seen.append(rows(staged)), "db.lines": lambda staged: rows(staged) != [666]}
    with pytest.raises(AuditFailed, match="None of the 2 tables was published") as failure:
        write(catalog, [1], [666], audit=audits)
    assert judged(tables) == [[], []]
    assert [rows(table.scan(ref=failure.value.branch)) for table in tables] == [[1], [666]]
    write(catalog, [1], [2], audit=audits)
    assert (judged(tables), seen) == ([[1], [2]], [[1], [1]])
    with pytest.raises(InvalidArgument, match="db.lnies"):
        write(catalog, [5], [666], audit={"db.lnies": audits["db.lines"]})
    assert judged(tables) == [[1], [2]]


def test_one_tables_checkpoint_decides_for_all_batch_after_batch_also_through_a_branch(catalog, tables):
    def page(mark, branch):
        number = (mark.value or 0) + 1
        with catalog.transaction(run=Run("r"), branch=branch, consumed=mark.advanced_to(number)) as change:
            for name in reversed(NAMES):
                change.table(name).append([{"n": number}])

    for branch in ("main", "main", "staged"):
        mark = tables[0].checkpoint("api", branch=branch)
        page(mark, branch)
        page(mark, branch)
    for table in tables:
        table.append([{"n": 0}])
        table.publish("staged")
    assert judged(tables) == [[0, 1, 2, 3]] * 2


def test_a_batch_that_was_undone_only_where_its_checkpoint_is_does_not_double_the_other_table(catalog, tables):
    def page(value):
        write(catalog, [value], [value], consumed=tables[0].checkpoint("api").advanced_to(value % 2))

    for value in (1, 2, 3, 4):  # the checkpoint's values come again
        page(value)
    tables[0].rollback(tables[0].snapshot().parent_id)
    with pytest.raises(AlreadyWritten, match="is in db.lines, but not in db.head"):
        page(4)
    assert judged(tables) == [[1, 2, 3], [4]]


def test_a_server_that_applies_half_is_found_out(catalog, tables, monkeypatch):
    real = SqlBackend.commit_together

    def half(backend, commits):
        real(backend, commits[:1])
        raise backend.lost_race(commits[1].base)

    monkeypatch.setattr(SqlBackend, "commit_together", half)
    with pytest.raises(CommitUnknown, match="not atomic: db.lines did not change"):
        write(catalog, [1], [1], run=Run("r"))
    assert rows(pyiceberg_rows(tables[0])) == [1]
