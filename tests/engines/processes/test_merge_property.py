"""A merged table is that of a replay in order, however its events are shuffled, repeated and batched."""

import contextlib
import itertools
import os
import tempfile

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iceberg_orchestrate import IcebergError, Run, StorageError, load_catalog
from tests.core import merge_model as model
from tests.core.faults import intercept
from tests.support import NOW, duckdb_query, rows

EXAMPLES = int(os.environ.get("MERGE_EXAMPLES", 25))
SETTINGS = settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
SCHEMA = pa.schema([pa.field("id", pa.int64(), False), ("lsn", pa.int64()), ("value", pa.string())])
KEYS = range(4)
VALUES = st.sampled_from(["a", "b", None])
LAYOUTS = [
    {},
    {"partition_by": ["value"], "sort_by": ["id"]},
    {"format_version": 3, "properties": {"write.merge.mode": "merge-on-read"}},
    {"properties": {"orchestrate.write.memory-bytes": 2_000}},  # everything spills
]
BETWEEN = st.sampled_from([None, None, "compact", "expire", "crash", "crash", "audit", "branch", "rolled back"])

pytestmark = pytest.mark.usefixtures("no_garbage")


class Crash(BaseException):
    pass


@contextlib.contextmanager
def new_table(layout):
    with tempfile.TemporaryDirectory() as folder:
        catalog = load_catalog("test", uri=f"sqlite:///{folder}/catalog.db", warehouse=folder)
        yield catalog, catalog.create_table("db.t", SCHEMA, **layout)


@contextlib.contextmanager
def failing_at(number, error):
    calls = itertools.count()

    def hook(*_):
        if next(calls) == number:
            raise error("injected")

    with intercept(hook), contextlib.suppress(Crash, IcebergError):
        yield


def deliver(catalog, table, data, number, batch, junk, **options):
    """Merge one batch, after or by way of something that must make no difference."""
    run, between = Run(str(number)), data.draw(BETWEEN)
    tables = [catalog.table(name) for name in catalog.list_tables("db")]  # with the companion
    if between == "compact":
        for each in tables:
            each.compact()
    elif between == "expire":
        for each in tables:
            each.expire_snapshots(NOW, retain_last=1)
            each.remove_orphan_files(NOW, allow_recent=True)
    elif between == "crash":
        with failing_at(data.draw(st.integers(0, 90)), data.draw(st.sampled_from([Crash, StorageError]))):
            table.merge(batch, run=run, **options)
    elif between == "rolled back" and (head := table.snapshot()):
        table.merge(junk, **options)
        table.rollback(head.id)
    elif between == "branch" and table.snapshot():
        table.merge(junk, branch=f"other {number}", **options)
        table.create_branch(f"staging {number}")
        table.merge(batch, run=run, branch=f"staging {number}", **options)
        table.publish(f"staging {number}")
        return
    table.merge(batch, run=run, audit=(lambda scan: None) if between == "audit" else None, **options)


def check(table, events, history):
    if not history:
        assert rows(table) == model.latest(events)
        return
    assert rows(table) == model.versions(events)
    for key in KEYS:
        spans = rows(table.scan(f"id = {key}"), "valid_from", "valid_to")
        assert all(end is not None and start < end <= later for (start, end), (later, _) in itertools.pairwise(spans))


@pytest.mark.parametrize("history", [False, True])
@SETTINGS
@given(data=st.data(), layout=st.sampled_from(LAYOUTS))
def test_a_change_feed(history, data, layout):
    drawn = data.draw(
        st.lists(st.tuples(st.sampled_from(KEYS), VALUES, st.sampled_from("uud")), min_size=6, max_size=24)
    )
    events = [{"id": key, "lsn": lsn, "value": value, "op": op} for lsn, (key, value, op) in enumerate(drawn)]
    for number in data.draw(st.sets(st.integers(0, len(events) - 1))):
        del events[number]["value"]
    arrivals = data.draw(st.permutations(events + data.draw(st.lists(st.sampled_from(events), max_size=8))))
    cuts = sorted(data.draw(st.sets(st.integers(1, len(arrivals) - 1), min_size=2, max_size=9)))
    options = {"on": "id", "order_by": "lsn", "delete_when": "op = 'd'", "exclude": "op", "history": history}
    junk = [{"id": key, "lsn": 99, "value": None, "op": "d"} for key in KEYS]
    with new_table(layout) as (catalog, table):
        for start, end in itertools.pairwise([0, *cuts, len(arrivals)]):
            deliver(catalog, table, data, start, arrivals[start:end], junk, evolve_schema=True, **options)
            check(table, arrivals[:end], history)
        if table.snapshot():
            assert rows(duckdb_query(table)) == rows(table)


@pytest.mark.parametrize("history", [False, True])
@SETTINGS
@given(data=st.data(), layout=st.sampled_from(LAYOUTS), scope=st.sampled_from([True, "id < 100"]))
def test_full_extracts(history, data, layout, scope):
    days = data.draw(st.lists(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1), min_size=3, max_size=6))
    arrivals = data.draw(st.permutations([*range(len(days)), data.draw(st.integers(0, len(days) - 1))]))
    options = {"on": "id", "order_by": "lsn", "delete_missing": scope, "history": history, "evolve_schema": True}
    with new_table(layout) as (catalog, table):
        for number, day in enumerate(arrivals):
            extract = [{"id": key, "lsn": day, "value": value} for key, value in days[day].items()]
            deliver(catalog, table, data, number, extract, [{"id": 0, "lsn": 99, "value": "junk"}], **options)
            check(table, model.events_of_extracts({seen: days[seen] for seen in arrivals[: number + 1]}, KEYS), history)
        assert rows(duckdb_query(table)) == rows(table)
