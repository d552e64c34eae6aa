"""What a refresh does when the query, the sources or the table change under it."""

from unittest import mock

import duckdb
import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    AuditFailed,
    CommitConflict,
    InvalidArgument,
    InvalidRows,
    Run,
    SchemaMismatch,
    UnknownColumn,
)
from iceberg_orchestrate.sql.refresh import Refreshing
from tests.core.faults import intercept
from tests.support import NOW, duckdb_query, pyiceberg_rows, rows, snapshots_of

SUMS = "select day, sum(amount)::bigint as total from s.orders group by day"
TOTALS = "select day, count(*) as n from s.orders group by day"


@pytest.fixture
def orders(catalog):
    table = catalog.create_table("s.orders", pa.schema({"id": pa.int64(), "day": pa.int64(), "amount": pa.int64()}))
    add(table, (1, 1, 10), (2, None, 20))
    return table


def add(table, *values, **options):
    return table.append([dict(zip(("id", "day", "amount"), row, strict=True)) for row in values], **options)


def held(catalog, name="t.out"):
    return rows(pyiceberg_rows(catalog.table(name)))


def before_the_commit(act):
    finish, due = Refreshing.finish, [act]
    return mock.patch.object(Refreshing, "finish", lambda *a: (due and due.pop()(), finish(*a))[1])


def test_one_snapshot_has_the_rows_and_the_sources_positions(catalog, orders):
    assert catalog.refresh("t.out", TOTALS).strategy == "full"
    written = add(orders, (3, 1, 5), (4, None, 1), (5, 2, 7))
    result = catalog.refresh("t.out", TOTALS, run=Run("nightly"))
    assert (result.strategy, result.added_rows, result.updated_rows) == ("incremental", 1, 2)
    assert rows(duckdb_query(catalog.table("t.out"))) == [(1, 2), (2, 1), (None, 2)]
    _, last = snapshots_of(catalog.table("t.out"))
    assert last.summary["orchestrate.inputs"] == f'{{"s.orders":"{written.snapshot_id}"}}'
    assert (last.summary["orchestrate.run-id"], result.sources) == ("nightly", {"s.orders": str(written.snapshot_id)})


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        (TOTALS, [(1, 1), (2, 2), (None, 1)]),
        ("select day, avg(amount) as mean from s.orders group by day", [(1, 10), (2, 6), (None, 20)]),
    ],
)
def test_new_keys_are_appended_once_and_in_one_duckdb(catalog, orders, query, wanted):
    catalog.refresh("t.out", query, run=Run("nightly"))
    add(orders, (3, 2, 5), (4, 2, 7))
    with mock.patch("duckdb.connect", wraps=duckdb.connect) as connect:
        assert catalog.refresh("t.out", query, run=Run("nightly")).strategy == "incremental"
    assert (connect.call_count, held(catalog)) == (1, wanted)
    assert snapshots_of(catalog.table("t.out"))[-1].summary["orchestrate.write-mode"] == "append"
    assert catalog.refresh("t.out", query, run=Run("nightly")).strategy == "unchanged"
    add(orders, (5, 3, 1))
    catalog.refresh("t.out", query, run=Run("nightly"))
    assert held(catalog) == [*wanted[:2], (3, 1), wanted[2]]


def test_nothing_new_on_a_branch_that_is_never_made_leaves_no_lease(catalog, orders):
    catalog.refresh("t.out", TOTALS)
    before = orders._handle.load().metadata.refs
    assert catalog.refresh("t.out", TOTALS, branch="stage").strategy == "unchanged"
    assert orders._handle.load().metadata.refs == before
    add(orders, (3, 1, 5))
    assert catalog.refresh("t.out", TOTALS, branch="stage").strategy == "incremental"


def test_maintenance_changes_nothing_and_no_row_is_read(catalog, orders):
    add(orders, (3, 1, 5))
    catalog.refresh("t.out", SUMS)
    add(orders, (4, 2, 5))
    catalog.refresh("t.out", SUMS)
    for table in (orders, target := catalog.table("t.out")):
        assert table.compact().changed
        table.expire_snapshots(NOW)
    before, calls = (orders.metadata_location, target.metadata_location), []
    with intercept(lambda name, argument, _: calls.append(str(argument))):
        assert catalog.refresh("t.out", SUMS).strategy == "unchanged"
    assert (orders.metadata_location, target.metadata_location) == before
    assert not [call for call in calls if call.endswith(".parquet")]
    orders.delete("id = 1")
    assert (catalog.refresh("t.out", SUMS).strategy, held(catalog)) == ("incremental", [(1, 5), (2, 5), (None, 20)])


@pytest.mark.parametrize("first", [SUMS, f"{SUMS} order by day limit 9"], ids=["incremental", "full"])
def test_a_chain_stays_incremental_and_an_unchanged_result_wakes_nothing(catalog, orders, first):
    def refresh_both():
        catalog.refresh("t.out", first)
        return catalog.refresh("t.big", "select day, total from t.out where total > 12", on="day").strategy

    refresh_both()
    add(orders, (3, 1, 5))
    assert (refresh_both(), held(catalog, "t.big")) == ("incremental", [(1, 15), (None, 20)])
    watcher = catalog.table("t.out").watcher()
    cursor = watcher.cursor_now()
    add(orders, (4, 1, 0))
    assert refresh_both() == "unchanged" and watcher.poll(cursor).event is None


def overwrite_and_expire(catalog, _):
    (target := catalog.table("t.out")).append([{"day": 9, "total": 9}])
    target.compact()
    target.expire_snapshots(NOW)


def make_anew(catalog, orders):
    schema = orders.schema
    catalog.drop_table("s.orders")
    add(catalog.create_table("s.orders", schema), (1, 7, 7))


@pytest.mark.parametrize(
    ("event", "words"),
    [
        (lambda _, orders: orders.rollback(snapshots_of(orders)[0].id), "rolled back"),
        (lambda _, orders: orders.erase("id = 1", force=True), "erased"),
        (make_anew, "not known what changed"),
        (lambda _, orders: (orders.drop_column("amount"), orders.add_column("amount", "long")), "columns of a source"),
        (lambda catalog, _: catalog.table("t.out").delete("day = 1"), "Something else"),
        (overwrite_and_expire, "Something else"),
    ],
)
def test_what_cannot_be_followed_leads_to_a_full_run(catalog, orders, event, words):
    add(orders, (3, 1, 5))
    catalog.refresh("t.out", SUMS)
    event(catalog, orders)
    assert words in catalog.refresh("t.out", SUMS, dry_run=True).reason
    assert (catalog.refresh("t.out", SUMS).strategy, held(catalog)) == ("full", rows(catalog.sql(SUMS).to_arrow()))
    add(orders, (9, 1, 1))
    assert (catalog.refresh("t.out", SUMS).strategy, held(catalog)) == (
        "incremental",
        rows(catalog.sql(SUMS).to_arrow()),
    )


@pytest.mark.parametrize(
    "part", ["now()", "current_date", "random()", "ago(interval 1 day)", "current_localtimestamp()"]
)
def test_a_query_that_reads_the_clock_always_runs(catalog, orders, part):
    for _ in range(2):
        result = catalog.refresh("t.out", f"select id from s.orders where {part} is not null")
    assert (result.strategy, result.added_rows) == ("full", 0) and part.partition("(")[0] in result.reason


def test_a_changed_query_runs_whole_with_its_new_columns_and_frees_old_sources(catalog, orders):
    above = "select id from s.orders where amount > $least"
    for least, expected in ((0, [1, 2]), (15, [2])):
        assert (catalog.refresh("t.out", above, parameters={"least": least}).strategy, held(catalog)) == (
            "full",
            expected,
        )
    catalog.create_table("s.other", pa.schema({"id": pa.string(), "n": pa.int64()})).append([{"id": "a", "n": 1}])
    catalog.refresh("t.out", "from s.other")
    assert (held(catalog), orders.health().consumers) == ([("a", 1)], ())


def test_a_key_that_is_not_unique_is_an_error(catalog, orders):
    catalog.refresh("t.out", "from s.orders", on="id")
    add(orders, (1, 5, 5))
    for options in ({}, {"full_refresh": True}):
        with pytest.raises(InvalidRows, match=r"2 rows for the key \(id=1\)"):
            catalog.refresh("t.out", "from s.orders", on="id", **options)
    assert held(catalog) == [(1, 1, 10), (2, None, 20)]


def test_a_table_that_was_made_first_keeps_its_types_and_partitions(catalog, orders):
    target = catalog.create_table("t.out", pa.schema({"total": pa.int32(), "day": pa.int64()}), ["day"])
    with pytest.raises(SchemaMismatch, match="has the columns"):
        catalog.refresh("t.out", TOTALS)
    catalog.refresh("t.out", SUMS)
    add(orders, (3, None, 1))
    assert (catalog.refresh("t.out", SUMS).strategy, held(catalog)) == ("incremental", [(10, 1), (21, None)])
    assert (target.schema.field("total").type, target.partition_by) == (pa.int32(), ["day"])


@pytest.mark.parametrize("rival", ["refresh", "write"])
def test_after_a_rival_it_looks_again(catalog, orders, rival):
    catalog.refresh("t.out", TOTALS)
    add(orders, (3, 1, 5))
    acts = {
        "refresh": lambda: catalog.refresh("t.out", TOTALS),
        "write": lambda: catalog.table("t.out").delete("n = 1"),
    }
    with before_the_commit(acts[rival]):
        catalog.refresh("t.out", TOTALS)
    assert held(catalog) == [(1, 2), (None, 1)]


def test_audits_and_branches(catalog, orders):
    plain, target = "select id from s.orders", catalog.table("t.out")
    catalog.refresh("t.out", plain)
    add(orders, (3, 1, 5))
    with pytest.raises(AuditFailed):
        catalog.refresh("t.out", plain, audit=lambda _: False)
    for branch in ("good", "stale"):
        assert catalog.refresh("t.out", plain, branch=branch, audit=lambda _: True).strategy == "incremental"
    target.publish("good")
    with pytest.raises(CommitConflict):
        target.publish("stale")
    assert (catalog.refresh("t.out", plain).strategy, held(catalog)) == ("unchanged", [1, 2, 3])


def test_a_row_that_came_and_went_cannot_fail_the_refresh(catalog, orders):
    query = "select id, amount::tinyint as small from s.orders"
    catalog.refresh("t.out", query, on=["id", "small"])
    add(orders, (3, 1, 999))
    orders.delete("id <> 1")
    catalog.refresh("t.out", query, on=["id", "small"])
    assert held(catalog) == [(1, 10)]


def test_mistakes_are_typed_and_make_no_table(catalog, orders):
    with pytest.raises(UnknownColumn, match="Did you mean 'day'"):
        catalog.refresh("t.out", SUMS, on="Day")
    with pytest.raises(InvalidArgument, match="the table that it fills"):
        catalog.refresh("s.orders", "from s.orders")
    assert catalog.refresh("t.out", SUMS, dry_run=True).strategy == "full"
    assert (catalog.list_tables(), orders.health().consumers) == (["s.orders"], ())


@pytest.mark.parametrize("bad", ["amount::double as n, id", "amount::varchar as n, id", "id, amount as n"])
def test_the_columns_follow_the_query_after_an_undo(catalog, orders, bad):
    good = "select amount as n, id from s.orders"
    catalog.refresh("t.out", good)
    catalog.refresh("t.out", f"select {bad} from s.orders", run=Run("bad"))
    assert catalog.table("t.out").schema.names == [item.split()[-1] for item in bad.split(", ")]
    catalog.table("t.out").undo("bad")
    catalog.refresh("t.out", good)
    assert pyiceberg_rows(catalog.table("t.out")).schema.equals(pa.schema({"n": pa.int64(), "id": pa.int64()}))
    assert held(catalog) == [(10, 1), (20, 2)]


def test_a_failed_audit_blocks_no_later_query(catalog, orders):
    with pytest.raises(AuditFailed):
        catalog.refresh("t.out", "select id::varchar as id from s.orders", audit=lambda _: False)
    catalog.refresh("t.out", "select id from s.orders")
    with pytest.raises(AuditFailed):
        catalog.refresh("t.out", "select id, day from s.orders", audit=lambda _: False)
    add(orders, (3, 1, 1))
    catalog.refresh("t.out", "select id from s.orders", audit=lambda _: True)
    assert rows(catalog.table("t.out"), "id") == [1, 2, 3]
    with pytest.raises(SchemaMismatch, match="cannot change on a branch"):
        catalog.refresh("t.out", "select id::varchar as id from s.orders", branch="staged")


def test_a_new_column_leaves_the_types_that_were_chosen(catalog, orders):
    target = catalog.create_table("t.out", pa.schema({"total": pa.int32(), "day": pa.int64()}), ["total"])
    catalog.refresh("t.out", SUMS)
    catalog.refresh("t.out", SUMS.replace(" from", ", count(*) as n from"))
    assert (target.schema.types, held(catalog)) == ([pa.int32(), pa.int64(), pa.int64()], [(10, 1, 1), (20, None, 1)])
