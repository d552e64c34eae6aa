"""The Step's guards, without a host. tests/engines/hosts runs whole scenarios through each of those."""

import itertools
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from iceberg_orchestrate import (
    CommitConflict,
    ConsumerGap,
    HistoryExpired,
    InvalidArgument,
    InvalidRows,
    Run,
    SchemaMismatch,
    UnsafeOperation,
)
from iceberg_orchestrate.spec.declared import as_schema
from iceberg_orchestrate.steps.actions import Merge, Overwrite
from iceberg_orchestrate.steps.draining import run_step
from iceberg_orchestrate.steps.inputs import Followed, Input
from iceberg_orchestrate.steps.output import Output, Sharing
from iceberg_orchestrate.steps.reverting import undo_once
from iceberg_orchestrate.steps.slices import Keys, Windows
from iceberg_orchestrate.steps.step import Step
from iceberg_orchestrate.write import retake
from iceberg_orchestrate.write.merge.rules import Rules
from tests.core.faults import just_before_commit
from tests.steps import output
from tests.support import NOW, duckdb_query, metadata_of, pyiceberg_rows, pyiceberg_table, rows, unreferenced_files

SCHEMA = pa.schema([("k", pa.int64()), ("g", pa.string())])


def some(*keys, g="a"):
    return pa.table({"k": list(keys), "g": [g] * len(keys)}, SCHEMA)


def commit(to, data, **options):
    return Step(lambda: [to], **options).commit([(to, data)])[0]


def judged(catalog, *columns, name="db.t"):
    table = catalog.table(name)
    assert rows(duckdb_query(table)) == rows(pyiceberg_rows(table))
    return rows(pyiceberg_rows(table), *columns)


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.source", SCHEMA, ["g"])
    table.append(some(1))
    return table


def follow(source, *outputs, reads="rows", refresh=False, consumer="c", **chosen):
    followed = {"s": Followed(Input(source, **chosen), reads, consumer)}
    return run_step(outputs, lambda _, batches: [batches["s"]] * len(outputs), followed, refresh)


# A run replaces only the rows that it owns, and all of them


@pytest.mark.parametrize("is_exclusive", [True, False])
def test_a_days_run_keeps_the_months_other_days_and_drops_the_partitions_that_it_lost(catalog, is_exclusive):
    def load(day, *regions, generation=0):
        start = datetime(2026, 3, day, tzinfo=UTC)
        to = output(
            catalog,
            mode="overwrite_partitions",
            slices=[(Windows("day", ((start, start + timedelta(1)),)),)],
            partition_by=["month(day)", "g"],
            run=Run(f"{day}", step="load", partition=f"{day}", generation=generation),
            sharing=Sharing(is_exclusive=is_exclusive),
        )
        commit(to, [{"day": date(2026, 3, day), "g": g} for g in regions])
        return [(day.day, g) for day, g in judged(catalog)]

    load(1, "a", "b")
    assert load(2, "a", "b") == [(1, "a"), (1, "b"), (2, "a"), (2, "b")]
    assert load(2, "a", generation=1) == [(1, "a"), (1, "b"), (2, "a")]
    assert load(2, generation=2) == [(1, "a"), (1, "b")]


def test_steps_that_share_a_day_and_a_filter_that_only_validates_keep_the_others_partitions(catalog):
    for step in ("eu", "us"):
        slices, run = [(Keys("k", (1,)),)], Run("r", step=step, partition="1")
        commit(
            output(catalog, mode="overwrite_partitions", slices=slices, partition_by=["k", "g"], run=run),
            some(1, g=step),
        )
    commit(output(catalog, mode="overwrite_partitions", where="k > 0"), some(2))
    assert judged(catalog) == [(1, "eu"), (1, "us"), (2, "a")]


def test_a_staged_replacement_conflicts_with_rows_that_arrive_in_a_partition_that_it_owns_but_left_empty(catalog):
    table = catalog.create_table("db.t", SCHEMA, ["k", "g"])
    table.append(some(2))
    owner = {"slices": [(Keys("k", (1,)),)], "run": Run("r"), "sharing": Sharing(is_exclusive=True)}
    commit(output(catalog, mode="overwrite_partitions", branch="x", **owner), some(1))
    table.append(some(1, g="b"))
    with pytest.raises(CommitConflict):
        table.publish("x")


@pytest.mark.parametrize("mode", [None, "overwrite_partitions"])
def test_a_partition_that_the_source_lost_goes_and_the_unchanged_stay(catalog, source, mode):
    source.append([some(2, g="b"), some(3, g="c")])
    follow(source, output(catalog, mode=mode), reads="partitions")
    source.delete("g = 'b'")
    source.append(some(4, g="c"))
    follow(source, output(catalog, mode=mode), reads="partitions")
    assert judged(catalog, "k") == [1, 3, 4]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("all", {}),
        ("all", {"mode": "overwrite_partitions", "partition_by": ["all"]}),
        ("all", {"on": "all"}),
        ("all", {"on": "all", "delete_missing": True}),
        ("g", {}),  # the name of the source's column, and another type
    ],
)
def test_a_total_over_several_partitions_is_made_from_them_all(catalog, source, caplog, column, options):
    def total(_, batches):
        return [[{column: 0, "total": sum(batches["s"].to_arrow()["k"].to_pylist())}]]

    for more in (some(2, g="b"), some(4, g="b")):
        source.append(more)
        run_step([output(catalog, **options)], total, {"s": Followed(Input(source), "partitions", "c")})
    assert judged(catalog) == [(0, 7)]
    assert "gets all of the source" in caplog.text


@pytest.mark.parametrize(("unit", "totals", "rows_read"), [("month", [7], 3), ("week", [5, 2], 3), ("day", [5, 2], 2)])
@pytest.mark.parametrize("is_date", [True, False])
def test_a_rollup_that_truncates_the_partition_column_under_its_own_name(catalog, is_date, unit, totals, rows_read):
    def sale(day, k):
        return pa.table({"ts": [date(2026, 3, day) if is_date else datetime(2026, 3, day, 9, tzinfo=UTC)], "k": [k]})

    def total(_, batches):
        read.append(new := batches["s"].to_arrow())
        return [
            new.set_column(0, "ts", pc.floor_temporal(new["ts"], unit=unit)).group_by("ts").aggregate([("k", "sum")])
        ]

    source, read = catalog.create_table("db.sales", sale(1, 1).schema, ["day(ts)"]), []
    for more in ([sale(1, 1), sale(3, 2)], [sale(1, 4)]):  # a Sunday and a Tuesday
        source.append(more)
        run_step([output(catalog)], total, {"s": Followed(Input(source), "partitions", "c")})
    found = catalog.table("db.t").scan().to_arrow().sort_by("ts")["k_sum"].to_pylist()
    assert (found, len(read[-1])) == (totals, rows_read)


@pytest.mark.parametrize("mode", [None, "overwrite_partitions"])
def test_a_copy_that_looks_like_a_rollup_still_loses_the_partitions_that_its_source_lost(catalog, caplog, mode):
    first = pa.table({"day": [date(2026, 3, 1)]})
    source, to = (
        catalog.create_table("db.days", first.schema, ["day"]),
        output(catalog, mode=mode, partition_by=["day"]),
    )
    source.append(first)
    follow(source, to, reads="partitions")
    source.overwrite([{"day": date(2026, 3, 3)}])
    follow(source, to, reads="partitions")
    assert "gets all of the source" in caplog.text
    assert judged(catalog) == [date(2026, 3, 3)]


def test_an_upsert_that_matches_another_partitions_row_warns_or_is_refused(catalog, caplog):
    def upsert(g, choice):
        caplog.clear()
        commit(
            Output(catalog, "db.t", action=Merge(Rules(("k",), match_outside=choice)), slices=[(Keys("g", (g,)),)]),
            some(1, g=g),
        )
        return judged(catalog), "outside this run's rows" in caplog.text

    upsert("a", "error")
    with pytest.raises(InvalidRows, match=r"\(k=1\) matches a row of db.t outside"):
        upsert("b", "error")
    assert upsert("b", "warn") == ([(1, "b")], True)
    assert upsert("c", "allow") == ([(1, "c")], False)


def test_a_full_refresh_of_an_upsert_keeps_keys_unique_and_drops_the_rest(catalog, source):
    to = output(catalog, on=["k"])
    follow(source, to)
    source.append(some(1, 2, g="b"))
    follow(source, to)
    with pytest.raises(InvalidRows, match="repeat a key"):
        follow(source, to, refresh=True)
    assert judged(catalog) == [(1, "b"), (2, "b")]
    source.delete("g = 'b'")
    follow(source, to, refresh=True)
    assert judged(catalog) == [(1, "a")]
    assert not unreferenced_files(catalog.table("db.t"))


def test_a_full_refresh_has_the_tables_other_consumers_start_again(catalog, source):
    other = catalog.create_table("db.other", SCHEMA)
    other.append(some(2))
    for refresh in (False, True, False):
        follow(other, output(catalog), consumer="d")
        follow(source, output(catalog), refresh=refresh)
        catalog.table("db.t").compact()
        catalog.table("db.t").expire_snapshots(NOW)
    assert judged(catalog, "k") == [1, 2]


def test_a_full_refresh_does_not_overwrite_a_plain_append(catalog):
    for k in (1, 2):
        commit(output(catalog), some(k), full_refresh=True)
    assert judged(catalog, "k") == [1, 2]


# Several outputs

RETAKES = {
    "append": [(1, "old"), (2, "old"), (2, "second"), (4, "second")],
    "upsert": [(1, "old"), (2, "second"), (4, "second")],
    "overwrite_partitions": [(1, "old"), (2, "second"), (4, "second")],
    "overwrite": [(2, "second"), (4, "second")],
}


def attempt(catalog, mode, data, is_later=True):
    on = ["k"] * (mode == "upsert")
    outputs = [output(catalog, name, mode, on, run=Run("r", step=name)) for name in ("db.t", "db.never_reached")]
    return Step(lambda: outputs, commits_together=False).commit(
        [(outputs[0], data)], after="retry" if is_later else None
    )[0]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("mode", RETAKES)
def test_a_retry_leaves_nothing_of_the_earlier_attempt_and_the_same_rows_write_nothing(catalog, mode, version):
    spec = ["k"] * (mode == "overwrite_partitions")
    table = catalog.create_table("db.t", SCHEMA, spec, None, {"write.merge.mode": "merge-on-read"}, version)
    table.append(some(1, 2, g="old"))
    first = attempt(catalog, mode, some(1, 3, g="first"), is_later=False)
    assert attempt(catalog, mode, some(3, 1, g="first")).result.skipped
    assert table.snapshot().id == first.result.snapshot_id
    attempt(catalog, mode, [])
    assert judged(catalog) == [(1, "old"), (2, "old")] * (mode != "overwrite")
    attempt(catalog, mode, some(5))
    attempt(catalog, mode, some(2, 4, g="second"))
    assert judged(catalog) == RETAKES[mode]
    assert not unreferenced_files(table)


@pytest.mark.parametrize("since", ["nothing", "a delete of an old row"])
@pytest.mark.parametrize("mode", ["append", "upsert"])
def test_a_retry_that_is_published_over_its_earlier_attempt_is_never_taken_for_it(catalog, mode, since):
    table = catalog.create_table("db.t", SCHEMA)
    table.append(some(1, 2, g="old"))
    first = attempt(catalog, mode, some(1, 3, g="first"), is_later=False).result.snapshot_id
    second = attempt(catalog, mode, some(4, g="second")).result.snapshot_id
    expected = judged(catalog)
    table.rollback(first)
    table.create_branch("forward", second)
    if since == "nothing":
        table.append([], run=Run("r2"), consumed=table.checkpoint("page").advanced_to(1))  # main moves, its rows do not
        table.publish("forward")
    else:
        table.delete("k = 2")
        expected = judged(catalog)
        with pytest.raises(CommitConflict, match="Stage the work again"):
            table.publish("forward")
    assert judged(catalog) == expected


def test_a_retry_keeps_a_rivals_rows_and_refuses_once_the_earlier_ones_are_compacted(catalog, monkeypatch):
    monkeypatch.setattr(retake, "_MAX_COMPARED_BYTES", 0)
    attempt(catalog, "append", some(1), is_later=False)
    table = catalog.table("db.t")
    with just_before_commit(lambda: table.append(some(0))):
        attempt(catalog, "append", some(2))
    table.compact()
    assert attempt(catalog, "append", some(2)).result.skipped
    with pytest.raises(UnsafeOperation, match="compacted or changed since"):
        attempt(catalog, "append", some(3))
    assert judged(catalog, "k") == [0, 2]


def test_several_outputs_consume_as_one_or_not_at_all(catalog, source):
    both = [output(catalog, name, run=Run("r")) for name in ("db.t", "db.u")]
    follow(source, *both)
    first = catalog.table("db.u").snapshot().id
    source.append(some(2))
    follow(source, *both)
    assert judged(catalog, "k") == judged(catalog, "k", name="db.u") == [1, 2]
    catalog.table("db.u").rollback(first)
    with pytest.raises(ConsumerGap, match="have not consumed the same part"):
        follow(source, *both)
    follow(source, *both, refresh=True)
    assert judged(catalog, "k") == judged(catalog, "k", name="db.u") == [1, 2]


# What a step reads


def test_a_followed_input_takes_a_filter_and_a_branch(catalog, source):
    for k in (2, 3):
        source.append([some(k), some(-k, g="b")], branch="x")
        follow(source, output(catalog), where="g = 'a'", branch="x")
    assert judged(catalog, "k") == [1, 2, 3]


def test_a_step_that_read_its_own_table_commits_only_if_those_rows_stayed(catalog):
    def run(rival):
        step = Step(lambda: [output(catalog, mode="append")])
        count = step.own_rows(None, "g = 'a'", None).to_arrow().num_rows
        rival()
        step.commit([(step.outputs[0], some(count))])

    run(lambda: None)
    table = catalog.table("db.t")
    run(lambda: (table.append(some(9, g="b")), table.compact()))
    with pytest.raises(CommitConflict, match="after this step had read it"):
        run(lambda: run(lambda: None))
    assert judged(catalog, "k") == [0, 1, 2, 9]


@pytest.mark.parametrize("keeps", ["own rows", "checkpoint"])
def test_a_staged_re_run_starts_from_what_main_has(catalog, keeps):
    catalog.create_table("db.t", SCHEMA).append(some(0))

    def produce(step, g):
        if keeps == "own rows":
            return [some(step.own_rows(None, None, None).count(), g=g)]
        mark = step.checkpoint("api")
        step.consume(mark.advanced_to(page := (mark.value or 0) + 1))
        return [some(page, g=g)]

    for generation, g in enumerate(["rejected", "good"]):
        for _retry in range(2):
            to = output(catalog, mode="append", branch="x", run=Run("r", generation=generation))
            run_step([to], lambda step, _, g=g: produce(step, g), {})
    catalog.table("db.t").publish("x")
    assert judged(catalog) == [(0, "a"), (1, "good")]


def next_page(*outputs, refresh=False):
    def produce(step, _):
        mark = step.checkpoint("api")
        step.consume(mark.advanced_to(page := (mark.value or 0) + 1))
        return [some(page, g=to.slices[0][0].values[0] if to.slices else "a") for to in outputs]

    return run_step(outputs, produce, {}, refresh)


@pytest.mark.parametrize("event", ["undo first", "undo second", "drop first", "run first alone"])
def test_outputs_that_no_longer_share_their_checkpoint_are_noticed(catalog, event):
    both = [output(catalog, name) for name in ("db.t", "db.u")]
    first = next_page(*both)
    next_page(*both)
    if event.startswith("undo"):
        done = first[event == "undo second"]
        catalog.table(done.table).rollback(done.result.snapshot_id)
    else:
        catalog.drop_table("db.t") if event == "drop first" else next_page(both[0])
    with pytest.raises(ConsumerGap, match="do not have the same value"):
        next_page(*both)
    next_page(*both, refresh=True)
    next_page(*both)
    assert judged(catalog, "k") == judged(catalog, "k", name="db.u") == [1, 2]


def test_each_partition_has_its_own_checkpoint_and_refreshes_alone(catalog):
    def partition(g, **options):
        return output(catalog, slices=[(Keys("g", (g,)),)], run=Run(str(next(runs)), partition=g), **options)

    runs = itertools.count()
    for g, refresh in [("a", False), ("b", False), ("a", False), ("a", True), ("b", False)]:
        next_page(partition(g, sharing=Sharing(is_exclusive=True)), refresh=refresh)
    assert judged(catalog) == [(1, "a"), (1, "b"), (2, "b")]
    with pytest.raises(InvalidRows, match="outside this run's rows"):
        next_page(replace(partition("a"), action=Merge(Rules(("k",), match_outside="error"))), refresh=True)
    next_page(replace(partition("b"), action=Merge(Rules(("k",), match_outside="allow"))), refresh=True)
    assert judged(catalog) == [(1, "b")]
    step = Step(lambda: [partition("a")], full_refresh=True)
    assert rows(step.own_rows(None, None, None)) == [(1, "b")]


@pytest.mark.parametrize("edit", ["a second input is followed", "a checkpoint is added", "it was overwritten"])
def test_a_step_that_would_start_from_nothing_does_not_append_to_its_own_old_rows(catalog, source, edit):
    other, to = (
        catalog.create_table("db.other", SCHEMA),
        output(catalog, run=Run("r"), sharing=Sharing(is_exclusive=True)),
    )
    other.append(some(2))
    followed = {table.name: Followed(Input(table), consumer="c") for table in (source, other)}
    run_step(
        [to], lambda step, new: [[new["db.source"], step.read(Input(other))]], {"db.source": followed["db.source"]}
    )
    if edit == "it was overwritten":
        commit(replace(to, action=Overwrite(), run=Run("plain")), some(1, 2))
        followed.pop("db.other")
    with pytest.raises(UnsafeOperation, match="no record of how far this step has read"):
        if edit == "a checkpoint is added":
            next_page(replace(to, run=Run("next")))
        run_step([to], lambda _, new: [[batch for batch in new.values() if batch]], followed)
    assert judged(catalog, "k") == [1, 2]


def test_rows_that_were_made_from_the_own_table_are_published_only_if_that_is_unchanged(catalog):
    def add_one(**options):
        run_step([output(catalog, **options)], lambda step, _: [some(step.own_rows(None, None, None).count())], {})

    table = catalog.create_table("db.t", SCHEMA)
    table.append(some(0))
    with pytest.raises(InvalidArgument, match="mode='overwrite' or mode='append'"):
        add_one()
    for branch in ("pr", "main"):
        add_one(mode="append", branch=branch)
    with pytest.raises(CommitConflict):
        table.publish("pr")
    assert judged(catalog, "k") == [0, 1]


def test_a_retry_that_cannot_know_the_earlier_attempts_rows_is_refused(catalog):
    run = Run("r", first_attempt_at=datetime.now(UTC) - timedelta(seconds=1))
    outputs = [output(catalog, name, on=["k"], run=run) for name in ("db.t", "db.u")]
    commit(outputs[0], some(1))
    catalog.table("db.t").append(some(0))
    catalog.table("db.t").expire_snapshots(NOW)
    with pytest.raises(HistoryExpired):
        Step(lambda: outputs, commits_together=False).commit([(outputs[0], some(2))], after="retry")


@pytest.mark.parametrize("clash", ["overwrite", "overwrite_partitions", "checkpoint"])
def test_instances_of_a_mapped_step_do_not_take_each_others_rows_or_checkpoint(catalog, clash):
    def instance(index, run_id="r"):
        run = Run(run_id, step=f"load[{index}]")
        to = output(catalog, mode=None if clash == "checkpoint" else clash, run=run, sharing=Sharing(siblings="load["))
        next_page(to) if clash == "checkpoint" else commit(to, some(index))

    instance(1)
    with pytest.raises(
        InvalidArgument, match=r"load\[2\] would replace the rows, or take the checkpoint, of load\[1\]"
    ):
        instance(2)
    instance(2, "another run")
    assert judged(catalog, "k") == ([1, 2] if clash == "checkpoint" else [2])


def test_a_mapped_instance_replaces_its_old_rows_in_a_file_that_another_has_rewritten(catalog):
    catalog.create_table("db.t", SCHEMA).append(some(1, 2, g="old"))
    for k in (1, 2):
        to = output(catalog, mode="overwrite", run=Run("r", step=f"load[{k}]"), sharing=Sharing(siblings="load["))
        commit(replace(to, where=f"k = {k}"), some(k, g="new"))
    assert judged(catalog) == [(1, "new"), (2, "new")]


def test_filtered_recomputations_of_one_table_each_need_their_own_rows(catalog, source):
    source.append(some(2))
    follow(source, output(catalog), reads="partitions", where="k = 1")
    with pytest.raises(InvalidArgument, match="would replace their rows"):
        follow(source, output(catalog), reads="partitions", where="k = 2", consumer="d")
    follow(source, output(catalog, where="k = 2"), reads="partitions", where="k = 2", consumer="d")
    assert judged(catalog, "k") == [1, 2]


def test_a_re_run_that_cannot_replace_its_staged_batch_says_so(catalog, source):
    def stage(step, generation=0):
        follow(source, output(catalog, branch="x", run=Run("r", step=step, generation=generation)), consumer=step)

    for step in ("a", "b", "a"):
        stage(step)
    with pytest.raises(UnsafeOperation, match="Drop the branch"):
        stage("a", generation=1)
    catalog.table("db.t").publish("x")
    stage("a", generation=1)


def test_a_checkpoint_is_not_left_behind_for_want_of_a_table(catalog):
    def empty_page(step, _):
        step.consume(step.checkpoint("api").advanced_to(1))
        return [[]]

    with pytest.raises(InvalidArgument, match="cannot be made from data without rows"):
        run_step([output(catalog)], empty_page, {})
    run_step([output(catalog, schema=SCHEMA)], empty_page, {})
    assert catalog.table("db.t").checkpoint("api").value == 1


def test_a_full_refresh_recovers_from_a_source_that_was_made_anew_and_is_empty(catalog, source):
    follow(source, output(catalog))
    catalog.drop_table("db.source")
    catalog.create_table("db.source", SCHEMA)
    follow(source, output(catalog), refresh=True)
    source.append(some(2))
    follow(source, output(catalog))
    assert judged(catalog, "k") == [2]


def test_a_retried_undo_leaves_what_its_run_has_written_since(source):
    source.append(some(666), run=Run("load"))
    undo_once(source, "main", "load")
    first_try = source.snapshot(source.append(some(2), run=Run("load", generation=1)).snapshot_id).committed_at
    undo_once(source, "main", "load", first_attempt_at=first_try)
    assert rows(source, "k") == [1, 2]


# Schemas


def test_an_upsert_goes_by_the_declared_key_even_if_the_table_cannot_take_it(catalog, caplog):
    for is_key, g in [(False, "a"), (True, "b")]:
        declared = [{"name": "k", "type": "long", "key": True}, {"name": "g", "type": "string", "key": is_key}]
        commit(output(catalog, mode="upsert", schema=as_schema(declared), alters=True), some(1, g=g))
    assert judged(catalog) == [(1, "a"), (1, "b")]
    assert "its key is not ['k', 'g']" in caplog.text


DECLARED = [
    {"name": "k", "type": "int", "key": True, "doc": "The key"},
    {"name": "price", "type": "decimal(9, 2)", "required": True},
    {"name": "tags", "type": "map<string, list<long>>"},
]


def test_a_declared_schema_reaches_the_table_and_its_key_serves_an_upsert(catalog, caplog):
    for price in (1, 2):
        commit(output(catalog, mode="upsert", schema=as_schema(DECLARED)), [{"k": 1, "price": price}])
    schema = pyiceberg_table(catalog.table("db.t")).schema()
    assert [(str(f.field_type), f.required, f.doc) for f in schema.fields] == [
        ("int", True, "The key"),
        ("decimal(9, 2)", True, None),
        ("map<string, list<long>>", False, None),
    ]
    assert (schema.identifier_field_names(), judged(catalog, "price")) == ({"k"}, [Decimal(2)])
    changed = as_schema(
        [DECLARED[0] | {"type": "long", "doc": "Wider"}, *DECLARED[1:], {"name": "g", "type": "string"}]
    )
    commit(output(catalog, schema=changed, sort_by=["k"]), [])
    assert "'k' is int, not long" in caplog.text and "it lacks 'g'; it is sorted by []" in caplog.text
    caplog.clear()
    commit(output(catalog, schema=changed, sort_by=["k"], alters=True), [])
    field = pyiceberg_table(catalog.table("db.t")).schema().fields[0]
    assert (str(field.field_type), field.doc, catalog.table("db.t").sort_by, caplog.text) == (
        "long",
        "Wider",
        ["k"],
        "",
    )


@pytest.mark.parametrize("through", ["step", "table"])
def test_an_overwrite_can_replace_the_schema_in_its_own_commit(catalog, through):
    def replace(data, **options):
        if through == "table":
            return table.overwrite(data, replace_schema=True, **options)
        return commit(output(catalog, mode="overwrite", replace_schema=True, **options), data)

    table = catalog.create_table("db.t", pa.schema([*SCHEMA, ("gone", pa.int64())]), ["g"])
    before = table.append([{"k": 1, "g": "a", "gone": 1}]).snapshot_id
    new, version = [{"g": "b", "k": "text now", "new": 1.5}], len(metadata_of(table).schemas)
    for refused in ({"where": "g = 'b'"}, {"branch": "x"}, {"audit": lambda _: True}):
        with pytest.raises(InvalidArgument, match="replace_schema=True"):
            replace(new, **refused)
    with pytest.raises(SchemaMismatch, match="drops 'g' or changes its type"):
        replace([{"k": 1}])
    assert len(metadata_of(table).schemas) == version
    with just_before_commit(lambda: table.append([{"k": 2, "g": "rival"}])):
        replace(new, run=Run("r"))
    replace([{"g": "retry"}], run=Run("r"))
    assert pyiceberg_rows(table).to_pylist() == duckdb_query(table).to_pylist() == new
    assert rows(table.scan(snapshot_id=before)) == [(1, "a", 1)]


# Branch deployments


def test_production_redoes_a_table_that_only_a_branch_deployment_has_written(catalog):
    draft = {"mode": "overwrite", "branch": "pr", "is_draft": True}
    commit(output(catalog, partition_by=["typo"], properties={"owner": "me"}, **draft), [{"k": "1", "typo": "x"}])
    commit(
        output(catalog, partition_by=["typo"], properties={"owner": "me"}, **draft),
        [{"k": "1", "typo": "x", "more": 1}],
    )
    commit(output(catalog, partition_by=["g"]), some(1))
    table = catalog.table("db.t")
    assert (table.schema, table.partition_by, judged(catalog)) == (SCHEMA, ["g"], [(1, "a")])
    assert not {"owner", "orchestrate.draft"} & set(table.properties)
    assert table.scan(ref="pr").count() == 1
    table.drop_branch("pr")
    table.expire_snapshots(NOW)
    with pytest.raises(SchemaMismatch):
        commit(output(catalog), [{"other": 1}])


def test_a_drafts_column_gives_way_to_productions_unless_main_has_values_in_it(catalog):
    draft = {"branch": "pr", "is_draft": True, "evolve_schema": True}
    commit(output(catalog), some(1))
    with pytest.raises(UnsafeOperation, match="which main shares"):
        commit(output(catalog, protects_schema=True, **draft), [{"k": 2, "score": "high"}])
    commit(output(catalog, **draft), [{"k": 2, "score": "high", "note": "x"}])
    catalog.table("db.t").append([{"k": 3, "note": "kept"}])
    commit(output(catalog, evolve_schema=True), [{"k": 4, "score": 0.5}])
    with pytest.raises(SchemaMismatch):
        commit(output(catalog, evolve_schema=True), [{"k": 5, "note": 5}])
    assert judged(catalog, "k", "score", "note") == [(1, None, None), (3, None, "kept"), (4, 0.5, None)]


def test_a_branch_deployment_holds_none_of_productions_history(catalog, source):
    follow(source, output(catalog, branch="pr"))  # as release 5b9e116 did, with a lease
    for k in (2, 3):
        source.append(some(k))
        follow(source, output(catalog, branch="pr", is_draft=True))
    assert (source.health().consumers, source.expire_snapshots(NOW).after.snapshots) == ((), 1)
    assert rows(catalog.table("db.t").scan(ref="pr"), "k") == [1, 2, 3]


def test_undo_refuses_a_run_id_that_several_jobs_have_used(catalog, source):
    for k, job in [(2, "eu"), (3, "us")]:
        source.append(some(k), run=Run("daily", job=job))
    with pytest.raises(InvalidArgument, match="'eu', 'us'.*job='us'"):
        source.undo("daily")
    with pytest.raises(UnsafeOperation, match="later write"):
        source.undo("daily", job="eu")
    source.undo("daily", job="us")
    assert rows(source, "k") == [1, 2]
