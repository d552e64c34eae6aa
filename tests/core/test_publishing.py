"""Publishing equals running the staged writes on the target now, or it raises."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from iceberg_orchestrate import (
    AlreadyWritten,
    AuditFailed,
    CommitConflict,
    HistoryExpired,
    Run,
    UnsafeOperation,
    col,
    parse_filter,
)
from iceberg_orchestrate.spec.binding import ALWAYS, bind
from iceberg_orchestrate.spec.history import ancestry
from iceberg_orchestrate.spec.stored_filter import filter_from_text, filter_to_text
from iceberg_orchestrate.steps.draining import run_step
from iceberg_orchestrate.steps.inputs import Followed, Input
from tests.steps import output
from tests.support import NOW, duckdb_query, metadata_of, pyiceberg_catalog, pyiceberg_rows, rows, unreferenced_files

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
BAD = 666


def day(number, *values):
    return pa.table({"day": [number] * len(values), "n": list(values)}, SCHEMA)


def judged(table):
    assert rows(duckdb_query(table)) == rows(table)
    return rows(table, "n")


def ever_on_main(table):
    metadata = metadata_of(table)
    history = ancestry(metadata, metadata.head())
    return {n for snapshot in history for n in rows(pyiceberg_rows(table, snapshot_id=snapshot.id), "n")}


@pytest.fixture(params=[2, 3])
def table(catalog, request):
    modes = dict.fromkeys(["write.delete.mode", "write.merge.mode"], "merge-on-read")
    table = catalog.create_table("db.t", SCHEMA, ["day"], properties=modes, format_version=request.param)
    table.append(day(1, 1), run=Run("first"))
    return table


# A write arrives once


def test_a_write_that_goes_round_three_branches_arrives_once(table):
    for n, branch in enumerate(["a", "b", "main"], 2):
        table.append(day(n, n), branch=branch)
    for source, target in [("a", "b"), ("b", "main"), ("main", "a"), ("a", "b"), ("a", "main"), ("b", "a")]:
        table.publish(source, into=target)
        table.compact(branch=target, min_input_files=1)
    assert judged(table) == rows(table.scan(ref="a"), "n") == rows(table.scan(ref="b"), "n") == [1, 2, 3, 4]


def test_a_file_that_another_engine_added_to_both_branches_is_live_once(catalog, tmp_path):
    table = catalog.create_table("db.plain", SCHEMA)
    table.append(day(1, 1))
    table.create_branch("dev")
    pq.write_table(day(2, 2), path := str(tmp_path / "old.parquet"))
    for branch in ("dev", "main"):
        pyiceberg_catalog(catalog).load_table("db.plain").add_files([path], check_duplicate_files=False, branch=branch)
    assert table.publish("dev").skipped
    assert rows(pyiceberg_rows(table), "n") == [1, 2]


def test_mains_delete_comes_back_from_a_branch_without_deleting_later_rows(table):
    table.append(day(2, 2), branch="dev")
    table.delete("day = 1")
    table.publish("main", into="dev")
    table.append(day(1, 3))
    table.publish("dev")
    assert judged(table) == [2, 3]


def test_keys_decide_as_they_would_on_the_target(table):
    table.append(day(1, 2), run=Run("first", generation=1), on_rerun="append", branch="again")
    table.append(day(1, 3), run=Run("x", generation=1), on_rerun="error", branch="strict")
    with table.transaction(run=Run("y", generation=1), branch="both") as changes:
        changes.append(day(1, 4))
    table.append(day(2, 5), run=Run("x"))
    with table.transaction(run=Run("y")) as changes:
        changes.append(day(2, 6))
    assert table.publish("again").added_rows == 1
    assert table.publish("both").skipped
    with pytest.raises(AlreadyWritten):
        table.publish("strict")
    assert judged(table) == [1, 2, 5, 6]


def test_each_transaction_of_a_consumer_is_published_whole_under_one_key(catalog, table):
    source = catalog.create_table("db.source", SCHEMA)
    consumer = source.consumer("c", into=table, target_branch="dev")
    for n in (2, 3):
        source.append(day(n, n))
        with table.transaction(run=Run("drain"), branch="dev", consumed=(batch := consumer.poll())) as changes:
            changes.append(batch)
            changes.append(day(n, 10 * n))
        table.append(day(9, 100 * n))
        table.publish("dev")
    assert judged(table) == [1, 2, 3, 20, 30, 200, 300]


# Filters

STAGED = {
    "overwrite": lambda t: t.overwrite(day(1, 5), "n >= 5", branch="dev"),
    "delete": lambda t: (t.append(day(1, 5), branch="dev"), t.delete("n >= 5", branch="dev")),
    "delete of nothing": lambda t: t.delete("n >= 5", branch="dev"),
    "upsert": lambda t: t.upsert(day(1, 5, 7), on=["n"], branch="dev"),
    "partitions": lambda t: t.overwrite_partitions(day(2, 5), branch="dev"),
}


@pytest.mark.parametrize("write", STAGED)
def test_a_staged_write_conflicts_by_its_filter(table, write):
    STAGED[write](table)
    table.append(day(2, 7))
    with pytest.raises(CommitConflict, match="Nothing was published"):
        table.publish("dev")
    assert judged(table) == [1, 7]


@pytest.mark.parametrize("write", STAGED)
def test_and_not_with_rows_outside_it(table, write):
    STAGED[write](table)
    staged = rows(table.scan(ref="dev"), "n")
    table.append(day(1, 2, 4))
    table.publish("dev")
    assert judged(table) == sorted([*staged, 2, 4])
    assert not unreferenced_files(table)


def test_a_transactions_delete_counts_although_it_found_nothing(table):
    with table.transaction(branch="dev") as changes:
        changes.delete("day = 2")
        changes.append(day(2, 5))
    table.append(day(2, 5))
    with pytest.raises(CommitConflict):
        table.publish("dev")


def test_a_write_that_changes_nothing_on_a_branch_reports_so(table):
    for skipped in (False, True):
        result = table.delete("n = 9", run=Run("r"), branch="dev")
        assert (result.snapshot_id, result.head_id, result.skipped) == (None, table.snapshot(ref="dev").id, skipped)


def test_another_engines_delete_may_depend_on_any_row(catalog):
    table = catalog.create_table("db.plain", SCHEMA, ["day"])
    table.append(day(1, 1))
    table.create_branch("dev")
    pyiceberg_catalog(catalog).load_table("db.plain").delete("n = 1", branch="dev")
    table.append(day(2, 1))
    with pytest.raises(CommitConflict):
        table.publish("dev")


def test_a_staged_compaction_that_no_longer_fits_is_left_out(table):
    table.append(day(1, 2))
    table.create_branch("dev")
    table.compact(branch="dev")
    table.append(day(2, 3), branch="dev")
    table.delete("n = 2")
    assert table.publish("dev").added_rows == 1
    assert judged(table) == [1, 3]


def test_a_filter_is_stored_only_while_there_is_another_branch(table):
    table.overwrite(day(1, 2), "day = 1", audit=lambda _: True)
    assert "orchestrate.filter" not in table.snapshot().summary


def test_a_stored_filter_reads_back_the_same_or_wider(catalog):
    columns = {"s": pa.string(), "d": pa.date32(), "m": pa.decimal128(9, 2), "f": pa.float32(), "n": pa.int32()}
    table = catalog.create_table("db.types", pa.schema(columns), ["month(d)", "bucket(4, s)", "f"])
    table.append([{"s": "é'", "d": date(1969, 1, 5), "m": Decimal("-1.50"), "f": float("nan"), "n": None}])
    before = metadata_of(table).schema
    exact = parse_filter("(s like 'é%' or not d < '2026-01-01') and m in (1.5, -2) and not f > 0.1 and n is null")
    table.widen_column("n", "long")
    table.rename_column("m", "money")
    schema = metadata_of(table).schema
    for where in (exact, table.changes().partition_filter(), col("n").isin([3, 1])):
        text = filter_to_text(bind(where, before))
        assert filter_from_text(text, before) == bind(where, before)
    assert filter_from_text(text, schema) == bind(where, schema)
    many = filter_to_text(bind(col("n").isin(range(5, 5000)), schema))
    assert filter_from_text(many, schema) == bind(col("n").between(5, 4999), schema)
    table.drop_column("n")
    assert filter_from_text(text, metadata_of(table).schema) == ALWAYS


# What was undone


@pytest.mark.parametrize("main_moves", [False, True])
@pytest.mark.parametrize("undoer", ["ours", "pyiceberg"])
def test_an_undone_run_does_not_come_back_with_a_branch_that_has_it(catalog, undoer, main_moves, caplog):
    table = catalog.create_table("db.plain", SCHEMA)
    good = table.append(day(1, 1)).snapshot_id
    table.append(day(1, BAD), run=Run("bad"))
    table.append(day(1, 2), branch="dev")
    if undoer == "ours":
        table.undo("bad")
    else:
        pyiceberg_catalog(catalog).load_table("db.plain").manage_snapshots().rollback_to_snapshot(good).commit()
    if main_moves:
        table.append(day(1, 3))
    table.publish("dev")
    assert ever_on_main(table) == {1, 2, *[3] * main_moves}
    assert "undone" in caplog.text


@pytest.mark.parametrize("replayed", [False, True])
def test_a_publish_that_was_undone_is_repeated_only_on_purpose(table, replayed):
    staged = table.append(day(1, 2), run=Run("r"), branch="dev").snapshot_id
    if replayed:
        table.append(day(2, 0))
        table.delete("n = 0")
    table.publish("dev")
    for _ in range(2):
        table.undo("r")
        with pytest.raises(UnsafeOperation, match=f"make a branch at snapshot {staged}"):
            table.publish("dev")
        table.create_branch("forward", staged)
        table.publish("forward")
        assert judged(table) == [1, 2]


def test_a_write_that_builds_on_an_undone_one_conflicts(table):
    table.append(day(2, BAD, 2), run=Run("bad"))
    table.delete("n = 2", branch="dev")
    table.undo("bad")
    with pytest.raises(CommitConflict):
        table.publish("dev")


# What an audit rejected

STAGES = {
    "append": lambda t, n, **options: t.append(day(2, n), **options),
    "overwrite": lambda t, n, **options: t.overwrite(day(2, n), "day = 2", **options),
    "upsert": lambda t, n, **options: t.upsert(day(2, n), on=["n"], **options),
}


@pytest.mark.parametrize("audit", [None, lambda _: True])
@pytest.mark.parametrize("mode", STAGES)
def test_a_corrected_stage_takes_the_place_of_the_rejected_one(table, mode, audit):
    for generation, n in enumerate([BAD, BAD, 2]):
        STAGES[mode](table, n, run=Run("r", generation=generation), branch="wap", audit=audit)
    assert STAGES[mode](table, BAD, run=Run("r"), branch="wap").skipped, "a late retry of the first try"
    assert table.publish("wap").added_rows == 1
    assert ever_on_main(table) == {1, 2}


def test_staging_again_gets_past_a_conflict(table):
    STAGES["overwrite"](table, 2, run=Run("r"), branch="wap")
    table.append(day(2, 9))
    with pytest.raises(CommitConflict, match="re-run its step"):
        table.publish("wap")
    STAGES["overwrite"](table, 2, run=Run("r", generation=1), branch="wap")
    assert table.publish("wap").deleted_rows == 1
    assert judged(table) == [1, 2]


def test_a_re_run_keeps_the_runs_other_steps_or_waits_for_them(table):
    def stage(step, n, generation):
        table.overwrite(
            day(step, n), f"day = {step}", run=Run("r", step=str(step), generation=generation), branch="wap"
        )

    for step, n in [(2, BAD), (3, 3), (4, 4)]:
        stage(step, n, 0)
    table.append(day(4, 9))
    stage(2, 2, 1)
    with pytest.raises(CommitConflict, match="'//r/4/' could not be kept when an earlier step was re-run"):
        table.publish("wap")
    stage(4, 4, 1)
    table.publish("wap")
    assert judged(table) == [1, 2, 3, 4]
    assert BAD not in ever_on_main(table)


def clear(table, generation):
    return table.delete("day = 2", run=Run("r", step="clear", generation=generation), branch="wap")


def load(table, generation):
    return table.append(day(2, 20 + generation), run=Run("r", step="load", generation=generation), branch="wap")


@pytest.mark.parametrize(("again", "expected"), [([clear], 20), ([clear, load], 21), ([load, clear], 21)])
def test_a_re_run_keeps_its_place_among_the_runs_steps(table, again, expected):
    table.append(day(2, 7))
    clear(table, 0)
    load(table, 0)
    table.append(day(2, 8))
    results = [step(table, 1) for step in again]
    table.publish("wap", snapshot_id=results[-1].head_id)
    assert judged(table) == [1, expected]


def test_staging_again_gets_past_the_expiry_of_the_branchs_start(table):
    clear(table, 0)
    cutoff = table.snapshot(ref="wap").committed_at
    load(table, 0)
    table.append(day(2, 8))
    assert table.expire_snapshots(cutoff).expired_snapshots == 1
    with pytest.raises(HistoryExpired):
        table.publish("wap")
    load(table, 1)
    clear(table, 1)
    table.publish("wap")
    assert judged(table) == [1, 21]


def test_an_awaited_step_may_have_no_rows_any_more(table):
    table.upsert(day(2, 2), on=["n"], run=Run("r", step="upsert"), branch="wap")
    load(table, 0)
    table.append(day(3, 2))
    load(table, 1)
    with pytest.raises(CommitConflict, match="could not be kept when an earlier step was re-run"):
        table.publish("wap")
    table.upsert([], on=["n"], run=Run("r", step="upsert", generation=1), branch="wap")
    table.publish("wap")
    assert judged(table) == [1, 2, 21]


@pytest.mark.parametrize("how", ["undo", "pin"])
def test_a_re_run_does_not_bring_in_what_a_person_kept_off_the_branch(table, how):
    first = table.snapshot().id
    table.append(day(1, BAD), run=Run("bad"))
    table.create_branch("wap", first if how == "pin" else None)
    if how == "undo":
        table.undo("bad", branch="wap")
    for generation in range(2):
        load(table, generation)
    assert rows(table.scan(ref="wap"), "n") == [1, 21]


def test_a_consumers_re_run_is_given_its_staged_batches_again(catalog, table):
    source = catalog.create_table("db.source", SCHEMA)
    source.append(day(2, 2))
    followed = {"source": Followed(Input(source), consumer="c")}
    for generation, produce in enumerate([lambda *_: [day(2, BAD)], lambda _, batches: [batches["source"]]]):
        for _retry in range(2):
            run_step([output(catalog, branch="wap", run=Run("r", generation=generation))], produce, followed)
    table.publish("wap")
    assert ever_on_main(table) == {1, 2}
    assert source.consumer("c", into=table).poll() is None


def test_a_rollback_cannot_leave_half_a_transaction_with_its_key(table):
    with table.transaction(run=Run("r")) as changes:
        changes.delete("day = 1")
        changes.append(day(1, 2))
    with pytest.raises(UnsafeOperation, match="middle of a transaction"):
        table.rollback(table.snapshot().parent_id)
    assert judged(table) == [2]


async def never_awaited(_):
    return True


VERDICTS = {
    "an array": lambda staged: pc.less(staged.to_arrow()["n"], BAD),
    "a scalar": lambda staged: pc.all(pc.less(staged.to_arrow()["n"], BAD)),
    "a generator": lambda staged: (n < BAD for n in rows(staged, "n")),
    "a list": lambda staged: [n < BAD for n in staged.to_arrow()["n"].to_numpy()],
}


@pytest.mark.parametrize("kind", VERDICTS)
def test_a_check_that_gives_a_verdict_for_each_row_passes_only_if_all_do(table, kind):
    table.append(day(1, 2), audit=VERDICTS[kind])
    for check in (VERDICTS[kind], never_awaited, lambda staged: staged.to_pandas()["n"] < BAD):
        with pytest.raises(AuditFailed):
            table.append(day(1, BAD), audit=check)
    assert judged(table) == [1, 2]


@pytest.mark.parametrize("main_moves", [False, True])
def test_a_shared_branch_keeps_its_history_and_main_gets_only_the_last_try(table, main_moves):
    first = STAGES["overwrite"](table, BAD, run=Run("r"), branch="dev").snapshot_id
    table.append(day(2, 7, 8), run=Run("other"), branch="dev")
    table.append(day(3, 3), run=Run("third"), branch="dev")
    table.compact(branch="dev")
    STAGES["overwrite"](table, 2, run=Run("r", generation=1), branch="dev")
    assert table.changes(first, branch="dev")
    if main_moves:
        table.append(day(5, 5))
    table.publish("dev")
    assert ever_on_main(table) == set(judged(table)) == {1, 2, 3, *[5] * main_moves}
    assert table.publish("dev").skipped
    assert table.append(day(3, 3), run=Run("third")).skipped
    for run in ("r", "third"):
        with pytest.raises(UnsafeOperation, match="as one change"):
            table.undo(run)


def test_a_branch_that_a_consumer_has_read_is_not_rewound(catalog, table):
    target = catalog.create_table("db.copy", SCHEMA)
    consumer = table.consumer("c", into=target, reads="partitions", branch="dev")
    for generation in range(2):
        STAGES["overwrite"](table, generation, run=Run("r", generation=generation), branch="dev")
        target.overwrite(batch := consumer.poll(), batch.where, consumed=batch)
    assert rows(target) == [(1, 1), (2, 1)]


def test_the_branch_of_a_failed_audit_is_published_only_on_purpose(table):
    with pytest.raises(AuditFailed) as failure:
        table.append(day(1, 2), audit=lambda _: False)
    with pytest.raises(UnsafeOperation, match="has not passed its audit"):
        table.publish(failure.value.branch)
    table.create_branch("accepted", failure.value.snapshot_id)
    table.publish("accepted")
    table.expire_snapshots(NOW)
    assert judged(table) == [1, 2]


@pytest.mark.parametrize("has_record", [False, True])  # of deleted keys, when the branch was made
@pytest.mark.parametrize(("source", "target"), [("x", "main"), ("main", "x")])
def test_a_published_late_event_does_not_bring_back_a_deleted_key(catalog, has_record, source, target):
    table = catalog.create_table("db.feed", pa.schema({"k": pa.int64(), "lsn": pa.int64()}))
    rules = {"on": ["k"], "order_by": "lsn", "delete_when": "op = 'd'", "exclude": ["op"]}
    table.append([{"k": 1, "lsn": 1}])
    if has_record:
        table.merge([{"k": 3, "lsn": 2, "op": "d"}], **rules)
    table.create_branch("x")
    table.append([{"k": 4, "lsn": 3}], branch=target)
    table.merge([{"k": 5, "lsn": 4, "op": "u"}], branch=source, **rules)
    table.publish(source, into=target)
    table.merge([{"k": 2, "lsn": 9, "op": "d"}], branch=target, **rules)
    table.merge([{"k": 2, "lsn": 5, "op": "u"}], branch=source, **rules)
    with pytest.raises(CommitConflict, match="keys that merges have deleted"):
        table.publish(source, into=target)
    assert rows(table.scan(ref=target), "k") == [1, 4, 5]
