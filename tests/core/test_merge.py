"""Merge, history and update, case by case. The property test is in tests/engines/processes."""

import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from iceberg_orchestrate import (
    InvalidArgument,
    InvalidRows,
    Run,
    SchemaMismatch,
    UnknownColumn,
    UnsafeOperation,
    col,
    unwrap_debezium,
)
from iceberg_orchestrate.steps.slices import Keys
from tests.core.faults import just_before_commit
from tests.steps import write
from tests.support import NOW, duckdb_query, pyiceberg_rows, rows, snapshots_of, unreferenced_files

SCHEMA = pa.schema([pa.field("id", pa.int64(), False), ("lsn", pa.int64()), ("v", pa.string())])
FEED = {"on": "id", "order_by": "lsn", "delete_when": "op = 'd'", "exclude": "op"}
HISTORY = FEED | {"history": True, "evolve_schema": True}
SPANS = ("v", "valid_from", "valid_to")


def put(key, lsn, v="x", **others):
    return {"id": key, "lsn": lsn, "v": v, "op": "u", **others}


def drop(key, lsn):
    return {"id": key, "lsn": lsn, "op": "d"}


def counts(result):
    return result.added_rows, result.updated_rows, result.deleted_rows


@pytest.fixture
def table(catalog):
    return catalog.create_table("db.t", SCHEMA)


def test_one_snapshot_with_its_counts_and_its_run(table):
    table.merge([put(1, 1), put(2, 1), put(3, 5), put(4, 1)], **FEED)
    events = [put(1, 2, "new"), drop(2, 2), put(3, 4, "late"), put(4, 1), put(5, 1), drop(6, 1)]
    assert counts(table.merge(events, run=Run("r"), **FEED)) == (1, 1, 1)
    assert table.merge(events, run=Run("r"), **FEED).skipped
    assert table.merge(events, **FEED).snapshot_id is None
    assert [s.summary["orchestrate.write-mode"] for s in snapshots_of(table)] == ["merge"] * 2
    assert rows(pyiceberg_rows(table)) == [(1, 2, "new"), (3, 5, "x"), (4, 1, "x"), (5, 1, "x")]
    assert not unreferenced_files(table)


def test_of_a_tie_the_later_arrival_wins(table):
    for events, expected in [
        ([put(1, 1, "a"), put(1, 1, "b")], ["b"]),
        ([put(1, 1, "c")], ["c"]),
        ([drop(1, 1)], []),
        ([put(1, 1, "d")], ["d"]),
    ]:
        table.merge(events, **FEED)
        assert rows(table, "v") == expected


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (pa.timestamp("us", "UTC"), [datetime(1969, 1, n, tzinfo=UTC) for n in (1, 2, 3)]),
        (pa.date32(), [date(2026, 1, n) for n in (1, 2, 3)]),
        (pa.decimal128(9, 2), [Decimal("-1.50"), Decimal("2.00"), Decimal("10.00")]),
        (pa.float32(), [-1.5, 0.0, 2.5]),
        (pa.string(), ["", "z", "é"]),
        ("uuid", [uuid.UUID(int=n << 126) for n in (0, 1, 3)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("history", [False, True])
def test_keys_and_orders_of_any_type(catalog, kind, values, history):
    table = catalog.create_table("db.t", pa.schema([("v", pa.string())]))
    for name in ("id", "lsn"):
        table.add_column(name, kind)
    first, second, third = values
    for event in (drop(first, third), put(first, second), put(second, third, "new"), put(second, first, "old")):
        table.merge([event], **HISTORY if history else FEED)
    assert rows(table, "v") == (["new", "old", "x"] if history else ["new"])
    assert rows(table.scan(col("lsn") == third), "v") == ["new"]


def test_several_key_and_order_columns_also_nested(catalog):
    schema = pa.schema([("k", pa.struct([("a", pa.int32()), ("b", pa.string())])), ("file", "string"), ("at", "int64")])
    table, options = catalog.create_table("db.t", schema), FEED | {"on": ["k.a", "k.b"], "order_by": ["file", "at"]}
    for b, file, at, op in [("x", "2", 1, "u"), ("x", "1", 9, "u"), ("y", "2", 1, "d"), ("y", "1", 9, "u")]:
        table.merge([{"k": {"a": 1, "b": b}, "file": file, "at": at, "op": op}], **options)
        options["on"] = options["on"][::-1]
    assert rows(table) == [({"a": 1, "b": "x"}, "2", 1)]


def test_values_that_events_leave_out_come_from_the_event_before(catalog):
    table = catalog.create_table("db.t", SCHEMA.append(pa.field("big", pa.string())))
    table.merge([put(1, 1, big="stored"), put(2, 1, big="stored"), put(3, 1, big="stored")], **FEED)
    table.merge([put(1, 3), put(1, 2, big="second"), put(2, 2), put(3, 3), drop(3, 2), put(2, 0, big="old")], **FEED)
    assert rows(table, "id", "lsn", "big") == [(1, 3, "second"), (2, 2, "stored"), (3, 3, None)]


@pytest.mark.parametrize("history", [False, True])
def test_a_late_event_gives_what_all_newer_ones_left_out(catalog, history):
    kinds = {"big": pa.string(), "place": pa.struct([("city", pa.string()), ("zip", pa.int32())])}
    table = catalog.create_table("db.t", pa.schema([*SCHEMA, *(pa.field(*pair) for pair in kinds.items())]))
    for event, expected in [
        (put(1, 20, place={"zip": 20}), (None, {"city": None, "zip": 20})),
        (put(1, 10, big="ten", place={"city": "Rome", "zip": 10}), ("ten", {"city": "Rome", "zip": 20})),
        (put(1, 5, big="five", place={"city": "Oslo"}), ("ten", {"city": "Rome", "zip": 20})),
        (put(1, 12, place=None), ("ten", {"city": None, "zip": 20})),
        (drop(1, 15), (None, {"city": None, "zip": 20})),
        (put(1, 14, big="before the delete"), (None, {"city": None, "zip": 20})),
    ]:
        table.merge([event], **HISTORY if history else FEED)
        assert rows(table.scan("valid_to is null" if history else None), "big", "place") == [expected]


def test_a_late_insert_fills_all_versions_that_left_its_value_out(catalog):
    table = catalog.create_table("db.t", SCHEMA.append(pa.field("big", pa.string())))
    for event in (put(1, 2, "b"), put(1, 3, "c"), put(1, 4, "d"), put(1, 1, "a", big="kept")):
        table.merge([event], **HISTORY)
    assert rows(table, "v", "big") == [(v, "kept") for v in "abcd"]


def test_a_later_extract_keeps_rows_out_and_says_so_also_after_its_column_is_widened(catalog, caplog):
    table = catalog.create_table("db.t", SCHEMA.set(0, pa.field("id", pa.int32())))
    options = {"on": "id", "order_by": "lsn", "delete_missing": "id < 10"}
    table.merge([{"id": 1, "lsn": 99}], **options)
    table.widen_column("id", "long")
    assert table.merge([{"id": 2, "lsn": 1}], **options).snapshot_id is None
    assert "1 row(s) are not added to db.t, since a later extract lacks their keys" in caplog.text
    table.set_properties({"orchestrate.merge.remember-ms": 0})
    assert table.merge([{"id": 2, "lsn": 1}], **options).added_rows == 1


def test_a_delete_needs_no_required_column_and_only_some_rows_need_the_flag(catalog):
    table = catalog.create_table("db.t", SCHEMA.set(2, pa.field("v", pa.string(), False)))
    table.append([{"id": n, "lsn": 1, "v": "x"} for n in (1, 2)])
    parts = [pa.table({"id": [3], "v": ["x"]}), pa.table({"id": [1], "v": [None], "gone": [True]})]
    table.merge(iter(parts), "id", delete_when="gone = true", exclude="gone")
    table.merge([{"id": 2, "v": "y", "gone": None}], "id", delete_when="not (gone = false)", exclude="gone")
    assert rows(table, "id", "v") == [(2, "y"), (3, "x")]
    assert catalog.list_tables("db") == ["db.t"]


def test_delete_missing(table, caplog):
    table.append([{"id": n, "lsn": n, "v": "ab"[n % 2]} for n in range(8)])
    assert counts(table.merge([{"id": 1}], "id", delete_missing="v = 'b'")) == (0, 0, 3)
    table.merge([{"id": 0, "lsn": 4}], "id", order_by="lsn", delete_missing=True)
    assert rows(table, "id") == [0, 6] and "1 row(s) of db.t are not in the extract, and stay" in caplog.text
    table.merge([{"id": 0, "lsn": 4}, {"id": 9, "lsn": 1}], "id", order_by="lsn", delete_missing=True)
    assert rows(table, "id") == [0, 9], "an undated extract is the current state"


@pytest.mark.parametrize(
    ("data", "options", "error", "words"),
    [
        ([put(None, 1, "shown")], FEED, InvalidRows, "key column 'id'.*v=shown"),
        ([put(1, None, "shown")], FEED, InvalidRows, "order column 'lsn'.*v=shown"),
        ([put(7, 1), drop(7, 2)], FEED | {"order_by": None}, InvalidRows, r"repeat a key, such as \(id=7\).*order_by"),
        ([put(1, 2, "shown")], FEED | {"delete_when": "opp is null"}, UnknownColumn, "v=shown.*mean 'op'"),
        ([put(1, 2)], FEED | {"exclude": None}, SchemaMismatch, r"exclude=\['op'\]"),
        ([put(1, 2, "shown")], FEED | {"history": True}, SchemaMismatch, "'valid_from' and 'valid_to'.*v=shown"),
        ([put(1, 2, valid_to=3)], HISTORY, InvalidArgument, "fills the column 'valid_to'"),
        ([put(1, 2)], FEED | {"delete_missing": "w = 1"}, UnknownColumn, "'w'"),
        ([put(1, 2)], FEED | {"order_by": "when"}, UnknownColumn, "'when'"),
        ([put(1, 2)], FEED | {"order_by": "id"}, InvalidArgument, "part of the key"),
        ([put(1, 2)], FEED | {"exclude": ["op", "lsn"]}, InvalidArgument, "has to be stored"),
        ([put(1, 2)], FEED | {"track": "v"}, InvalidArgument, "only apply to a merge with history"),
        ([put(1, 2)], HISTORY | {"track": "w"}, UnknownColumn, "'w'"),
        ([put(1, 2)], HISTORY | {"order_by": None}, InvalidArgument, "exactly one"),
        ([put(1, 2)], FEED | {"history": "false"}, InvalidArgument, "neither True nor False"),
        ([], {"on": "id", "delete_missing": True}, UnsafeOperation, "would empty db.t"),
        (SCHEMA.empty_table(), {"on": "id", "delete_missing": "id > 0"}, UnsafeOperation, "no rows"),
    ],
)
def test_bad_input_writes_nothing(catalog, table, data, options, error, words):
    table.append([{"id": 1, "lsn": 1}])
    before = table.metadata_location
    with pytest.raises(error, match=words):
        table.merge(data, **options)
    assert (table.metadata_location, catalog.list_tables("db"), unreferenced_files(table)) == (before, ["db.t"], set())
    with pytest.raises(error, match=words):
        write(catalog, {"table": "db.t", **options}, data)


def test_only_files_that_can_hold_a_key_are_opened_and_only_changed_ones_written(table, calls):
    for start in (0, 10, 20):
        table.append([{"id": n, "lsn": 5, "v": "x"} for n in range(start, start + 10)])
    first, second, third = (file.path for file in table.scan().plan_files())
    calls.clear()
    table.merge([put(1, 6), put(25, 4)], **FEED)
    opened = {path for name in ("read", "open_input") for path in calls.paths(name, ".parquet")}
    assert opened == {first, third}
    assert {file.path for file in table.scan().plan_files()} & {first, second, third} == {second, third}


@pytest.mark.parametrize("history", [False, True])
def test_a_stream_that_spills_gives_the_rows_of_sql(catalog, history):
    table = catalog.create_table("db.t", SCHEMA, properties={"orchestrate.write.memory-bytes": 400_000})
    random = np.random.default_rng(1)
    lsn = random.permutation(20_000)
    events = pa.table(
        {"id": lsn * 7 % 4_001, "lsn": lsn, "v": lsn.astype(str), "op": random.choice([*"uuud"], len(lsn))}
    )
    for half in (events.slice(0, 10_000), events.slice(10_000)):
        table.merge(iter(half.to_batches(1_000)), **HISTORY if history else FEED)
    spans = duckdb.sql(
        "FROM (SELECT *, lead(lsn) OVER (PARTITION BY id ORDER BY lsn) AS until FROM events) WHERE op = 'u'"
    )
    expected = (
        spans.select("id, lsn, v, lsn AS since, until")
        if history
        else spans.filter("until IS NULL").select("id, lsn, v")
    )
    assert rows(duckdb_query(table)) == sorted(expected.fetchall())


def test_an_untracked_column_changes_in_place(catalog):
    table, options = catalog.create_table("db.t", SCHEMA.append(pa.field("seen", pa.int64()))), HISTORY | {"track": "v"}
    for event in (put(1, 1, "a", seen=1), put(1, 5, "a", seen=5), put(1, 3, "a", seen=3), put(1, 5, "a", seen=5)):
        table.merge([event], **options)
    assert rows(table, *SPANS, "seen", "lsn") == [("a", 1, None, 5, 5)]
    table.merge([put(1, 4, "b", seen=4)], **options)
    assert rows(table, *SPANS) == [("a", 1, 4), ("a", 5, None), ("b", 4, 5)]


def test_tracking_fewer_columns_keeps_the_versions_that_there_are(table):
    table.merge([put(1, 1, "a"), put(1, 3, "b")], **HISTORY)
    table.merge([put(1, 0, "first"), put(1, 4, "c")], **HISTORY | {"track": []})
    assert rows(table, *SPANS) == [("a", 0, 3), ("c", 3, None)]


def test_an_unchanged_extract_writes_no_row(table):
    options = {"on": "id", "order_by": "lsn", "delete_missing": True, "history": True, "evolve_schema": True}
    table.merge([{"id": n, "lsn": 1, "v": "x"} for n in range(3)], **options)
    files = table.scan().plan_files()
    assert table.merge([{"id": n, "lsn": 2, "v": "x"} for n in range(3)], **options).snapshot_id is None
    assert table.scan().plan_files() == files
    with pytest.raises(InvalidRows, match=r"lacks \(id=2.*no later 'lsn'"):
        table.merge([{"id": 0, "lsn": 0, "v": "x"}, {"id": 1, "lsn": 1, "v": "x"}], **options)
    table.merge([{"id": 0, "lsn": 1, "v": "x"}, {"id": 1, "lsn": 7, "v": "x"}], **options)
    assert rows(table, "id", "valid_to") == [(0, None), (1, None), (2, 7)]


def test_a_partitioned_runs_extract_closes_the_versions_of_other_days_in_its_region(catalog, caplog):
    def run(day, region, keys, **options):
        destination = {"table": "db.t", "on": "id", "order_by": "day", "delete_missing": True, "history": True}
        slices = [(Keys("day", (str(day),)), Keys("region", (region,)))]
        extract = [{"id": key, "day": day, "region": region} for key in keys]
        return write(catalog, destination | {"slices": slices, "match_outside": "error"} | options, extract).table

    for day, region, keys in [(1, "north", [1, 2]), (1, "south", [8]), (3, "north", [1]), (2, "north", [2])]:
        table = run(day, region, keys)
    assert rows(table, "id", "valid_from", "valid_to") == [(1, 1, 2), (1, 3, None), (2, 1, 3), (8, 1, None)]
    changes = [{"id": key, "day": key + 3, "region": "north"} for key in (1, 2)]
    with pytest.raises(InvalidRows, match="not one extract with a single time"):
        write(
            catalog,
            {
                "table": "db.t",
                **HISTORY,
                "order_by": "day",
                "delete_when": None,
                "delete_missing": True,
                "where": "day > 3",
            },
            changes,
        )
    for day in (1, 2):
        table = run(day, "north", [day], table="db.latest", history=False)
    assert rows(table, "id") == [1, 2] and "are deleted if they are missing" in caplog.text
    for day in (4, 3):
        run(day, "north", [day], table="db.latest", history=False, delete_missing="day is not null")
    assert rows(table, "id") == [4]


def test_rows_from_before_the_history_count_from_their_order(table):
    table.append([{"id": 1, "lsn": 5, "v": "a"}, {"id": 2, "v": "b"}, {"id": 3, "lsn": 1, "v": "c"}])
    table.merge([put(1, 3, "before"), put(2, 3, "after")], **HISTORY)
    expected = [("a", 5, None), ("after", 3, None), ("b", None, 3), ("before", 3, 5), ("c", None, None)]
    assert rows(table, *SPANS) == expected


def test_versions_are_not_changed_by_mistake(table):
    table.merge([put(1, 1, "a"), put(2, 1), drop(2, 2)], **HISTORY)
    for forgetful in (lambda: table.merge([drop(2, 4)], **FEED), lambda: table.upsert([{"id": 1, "v": "z"}], "id")):
        with pytest.raises(InvalidArgument, match="keeps the versions.*history=True"):
            forgetful()
    table.merge([put(1, 3, "b")], **HISTORY)
    assert table.upsert([{"id": 2, "valid_from": 1, "v": "corrected"}], ["id", "valid_from"]).updated_rows == 1
    table.delete("id = 2")
    table.expire_snapshots(NOW)
    with pytest.raises(InvalidArgument, match="keeps the versions"):
        table.merge([put(1, 4)], **FEED)
    table.append([{"id": 1, "lsn": 2, "valid_from": 2}])
    with pytest.raises(InvalidRows, match="overlap"):
        table.merge([put(1, 0)], **HISTORY)
    assert table.scan().count() == 3


@pytest.mark.parametrize("history", [False, True])
def test_a_rival_that_changes_the_key_first(table, history):
    options = HISTORY if history else FEED
    table.merge([put(1, 1, "first"), put(2, 1)], **options)
    with just_before_commit(lambda: table.merge([put(1, 3, "rival")], **options)):
        table.merge([put(1, 2, "ours"), put(2, 2, "ours")], **options)
    assert rows(table.scan("id = 1"), "v") == (["first", "ours", "rival"] if history else ["rival"])
    assert not unreferenced_files(table)


def mirror(source, copy, **options):
    batch = source.consumer("copy", into=copy, reads="changelog").poll()
    copy.merge(batch.to_arrow().sort_by([("_change_type", "descending")]), "id", consumed=batch, **options)


def test_a_changelog_mirrors_its_source_in_any_order_of_rows(catalog, table):
    copy = catalog.create_table("db.copy", SCHEMA)
    table.append([{"id": n, "v": "a"} for n in range(6)])
    mirror(table, copy)
    table.update({"v": "b"}, "id < 2")
    table.delete("id in (1, 2)")
    table.append([{"id": 2, "v": "again"}, {"id": 7}])
    table.delete("id = 7")
    with table.transaction() as change:  # the new row first, and then the old one goes
        change.append([{"id": 3, "v": "twin"}])
        change.delete("id = 3 and v = 'a'")
    mirror(table, copy, evolve_schema=True)
    assert rows(pyiceberg_rows(copy)) == rows(table) and copy.schema == SCHEMA
    table.append([{"id": 8}, {"id": 8}])
    with pytest.raises(InvalidRows, match="repeat a key"):
        mirror(table, copy)
    with pytest.raises(InvalidArgument, match="when a row was deleted"):
        mirror(table, copy, order_by="lsn", history=True)


def test_a_mirror_deletes_what_is_missing_after_a_gap_and_only_then(catalog, table):
    copy, start = catalog.create_table("db.copy", SCHEMA), table.append([{"id": 1}, {"id": 2}]).snapshot_id
    mirror(table, copy, delete_missing=True)
    table.append([{"id": 3}])
    with pytest.raises(InvalidArgument, match="only the rows that changed"):
        mirror(table, copy, delete_missing=True)
    mirror(table, copy)
    table.rollback(start)
    batch = table.consumer("copy", into=copy, reads="changelog").poll(full_refresh=True)
    with pytest.raises(UnsafeOperation, match="delete_missing=True"):
        copy.merge(batch, "id", consumed=batch)
    copy.merge(batch, "id", consumed=batch, delete_missing=True)
    assert rows(copy, "id") == [1, 2]


def test_debeziums_events_can_be_tried_again_and_their_deletes_are_never_stored(table):
    source = {"connector": "postgresql", "table": "t", "lsn": 1}
    events = unwrap_debezium([{"op": "c", "source": source, "after": {"id": 1}}])
    options = {"on": "id", "order_by": "_lsn", "exclude": "_op", "evolve_schema": True}
    with pytest.raises(InvalidArgument, match="delete_when"):
        table.merge(events, **options)
    assert table.merge(events, delete_when="_op = 'd'", **options).added_rows == 1


def test_a_target_with_the_change_columns_goes_on_storing_them(catalog, table, caplog):
    table.append([{"id": 1}, {"id": 2}])
    copy = catalog.create_table("db.copy", table.changes().changelog().schema)
    mirror(table, copy)
    for options, expected in (({}, [(1, "DELETE"), (2, "INSERT")]), ({"exclude": "_change_type"}, [(1, "DELETE")])):
        table.delete(f"id = {len(options) + 1}")
        mirror(table, copy, **options)
        assert rows(copy, "id", "_change_type") == expected
    assert "stored there as rows" in caplog.text


def test_a_step_makes_the_table_that_the_merge_needs(catalog):
    table = write(catalog, {"table": "db.t", **FEED, "history": True}, [put(1, 1), drop(1, 2)]).table
    assert table.schema.names == ["id", "lsn", "v", "valid_from", "valid_to"]
    assert rows(pyiceberg_rows(table)) == [(1, 1, "x", 1, 2)]
    with pytest.raises(InvalidRows):
        write(catalog, {"table": "db.refused", **FEED}, [put(1, 1), put(2, None)])
    assert not catalog.table_exists("db.refused")


@pytest.mark.parametrize("properties", [{}, {"format-version": 3, "write.update.mode": "merge-on-read"}])
def test_update(catalog, properties):
    place = pa.struct([("city", pa.string()), ("zip", pa.int32())])
    table = catalog.create_table("db.t", SCHEMA.append(pa.field("place", place)), ["v"], properties=properties)
    table.append([{"id": n, "v": "ab"[n % 2], "place": {"city": "Rome", "zip": n} if n else None} for n in range(4)])
    assert counts(table.update({"v": "b"}, "id < 3", run=Run("r"))) == (0, 2, 0)
    assert table.update({"v": "b"}, "id < 3").snapshot_id is None
    table.update({"place.city": "Oslo", "lsn": 7}, col("id") <= 1)
    table.update({"place": None}, "place.zip = 3")
    places = [{"city": "Oslo", "zip": None}, {"city": "Oslo", "zip": 1}, {"city": "Rome", "zip": 2}, None]
    assert rows(duckdb_query(table)) == [(n, 7 if n < 2 else None, "b", places[n]) for n in range(4)]
    assert any(file.content for task in table.scan()._tasks() for *_, file in task.deletes) == bool(properties)
    with just_before_commit(lambda: table.append([{"id": 9, "v": "b"}])):
        assert table.update({"v": "c"}, "v = 'b'").updated_rows == 5


@pytest.mark.parametrize(
    ("values", "where", "error"),
    [
        ({}, "true", InvalidArgument),
        ({"v": "x"}, None, InvalidArgument),
        ({"w": 1}, "true", UnknownColumn),
        ({"v": "x"}, "w = 1", UnknownColumn),
        ({"lsn": "text"}, "false", SchemaMismatch),
        ({"id": None}, "false", SchemaMismatch),
        ({"lsn": col("id")}, "true", InvalidArgument),
    ],
)
def test_a_bad_update_is_refused_even_if_no_row_passes(table, values, where, error):
    with pytest.raises(error):
        table.update(values, where)
