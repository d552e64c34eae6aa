import dagster as dg
import pandas as pd
import pyarrow as pa
import pytest

from iceberg_orchestrate import Batch, ConsumerGap, InvalidArgument, NotAppendOnly, UnsafeOperation
from tests.dagster_tests.helpers import QUIET, ids, judged, resources, run, version_of
from tests.support import NOW, snapshots_of

SOURCE = dg.AssetSpec("source")
FULL_REFRESH = {"iceberg/full_refresh": "true"}


def new_in(reads=True, *names):
    return {name: dg.AssetIn(metadata={"incremental": reads}) for name in names or ["source"]}


@dg.asset(ins=new_in())
def copy(source: pd.DataFrame):
    return source


@pytest.fixture
def source(catalog):
    table = catalog.create_table("db.source", ids().schema)
    table.append(ids(1, 2))
    return table


def test_each_row_is_consumed_once_across_maintenance(catalog, source):
    run(SOURCE, copy)
    source.append(ids(3))
    source.compact()
    source.expire_snapshots(NOW)
    second = run(SOURCE, copy)
    idle = run(SOURCE, copy)

    assert judged(catalog, "db.copy") == [1, 2, 3]
    assert len(snapshots_of(catalog.table("db.copy"))) == 2
    assert version_of(idle, "copy") == version_of(second, "copy")


@pytest.mark.parametrize("commits_first", [True, False])
def test_a_step_that_dies_loses_and_doubles_nothing(catalog, source, commits_first):
    @dg.asset(ins=new_in(), retry_policy=dg.RetryPolicy(max_retries=1))
    def copy(context, source: Batch | None):
        if context.retry_number or commits_first:
            yield dg.Output(source or [])
        if not context.retry_number:
            catalog.table("db.source").append(ids(3))
            raise RuntimeError("died")

    run(SOURCE, copy)

    assert judged(catalog, "db.copy") == [1, 2, 3]


def test_two_inputs_keep_their_own_places(catalog, source):
    @dg.asset(ins=new_in(True, "source", "other"))
    def union(source: pa.Table, other: pa.Table):
        return pa.concat_tables([source, other])

    other = catalog.create_table("db.other", ids().schema)
    run(SOURCE, dg.AssetSpec("other"), union)
    other.append(ids(7))
    run(SOURCE, dg.AssetSpec("other"), union)

    assert judged(catalog, "db.union") == [1, 2, 7]


def test_a_rewritten_source_calls_for_a_full_refresh(catalog, source):
    first = source.snapshot().id
    source.append(ids(3))
    run(SOURCE, copy)
    source.delete("id = 1")
    with pytest.raises(NotAppendOnly):
        run(SOURCE, copy)
    source.rollback(first)
    with pytest.raises(ConsumerGap, match="iceberg/full_refresh"):
        run(SOURCE, copy)

    run(SOURCE, copy, tags=FULL_REFRESH)
    source.append(ids(4))
    run(SOURCE, copy)

    assert judged(catalog, "db.copy") == [1, 2, 4]


def test_an_asset_that_becomes_incremental_is_not_doubled(catalog, source):
    catalog.create_table("db.copy", ids().schema).append(ids(1, 2))

    with pytest.raises(UnsafeOperation, match="full_refresh"):
        run(SOURCE, copy)
    run(SOURCE, copy, tags=FULL_REFRESH)

    assert judged(catalog, "db.copy") == [1, 2]


def test_changed_partitions_are_recomputed(catalog):
    @dg.asset(ins=new_in("partitions"))
    def counts(source: pa.Table):
        return source.group_by("id").aggregate([([], "count_all")])

    source = catalog.create_table("db.source", ids().schema, ["id"])
    source.append(ids(1, 2, 3))
    run(SOURCE, counts)
    source.append(ids(2))
    source.delete("id = 3")
    run(SOURCE, counts)
    run(SOURCE, counts)

    assert judged(catalog, "db.counts") == [(1, 1), (2, 2)]


def test_a_changelog_has_its_columns_also_when_nothing_is_new(catalog, source):
    @dg.asset(ins=new_in("changelog"))
    def log(source: pa.Table):
        return source.select(["id", "_change_type"])

    run(SOURCE, log)
    source.delete("id = 1")
    run(SOURCE, log)
    run(SOURCE, log)

    assert judged(catalog, "db.log") == [(1, "DELETE"), (1, "INSERT"), (2, "INSERT")]


def test_a_branch_deployment_goes_on_from_main_without_moving_it(catalog, source):
    run(SOURCE, copy)
    source.append(ids(3))

    run(SOURCE, copy, resources=resources(branch="pr"))
    assert (judged(catalog, "db.copy"), catalog.table("db.copy").scan(ref="pr").count()) == ([1, 2], 3)
    run(SOURCE, copy)
    assert judged(catalog, "db.copy") == [1, 2, 3]


def test_what_cannot_be_incremental_is_refused(source):
    @dg.asset(ins=new_in(), partitions_def=dg.StaticPartitionsDefinition(["1"]), metadata={"partition_expr": "id"})
    def partitioned(source):
        return source

    @dg.multi_asset(ins=new_in(), outs={"a": dg.AssetOut(), "b": dg.AssetOut()})
    def two(source):
        return source, source

    with pytest.raises(InvalidArgument, match="written by partitioned runs"):
        run(SOURCE, partitioned, partition_key="1")
    with pytest.raises(InvalidArgument, match="published_together"):
        run(SOURCE, two)

    appended = dg.asset(name="appended", ins=new_in("partitions"), metadata={"write_mode": "append"})
    with pytest.raises(InvalidArgument, match="would double their rows"):
        run(SOURCE, appended(lambda source: source))

    @dg.op(ins={"source": dg.In(metadata={"incremental": True})}, out=dg.DynamicOut())
    def split(source):
        yield dg.DynamicOutput(source, "all")

    @dg.job(resource_defs=resources())
    def job():
        split(dg.SourceAsset("source"))

    with pytest.raises(InvalidArgument, match="dynamic output"):
        job.execute_in_process(QUIET)
