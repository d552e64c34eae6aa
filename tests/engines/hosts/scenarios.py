"""Each scenario runs through every host that can express it, and DuckDB must find the same stated rows after each step.

To work on one: python -m tests.airflow_tests.launch tests/engines/hosts/scenarios.py -k NAME
"""

from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from iceberg_orchestrate import Run
from iceberg_orchestrate.catalog.sql import SqlBackend
from tests.airflow_tests.inside.harness import judged
from tests.engines.hosts.hosts import Airflow, Attempts, Command, Dagster, Task
from tests.support import NOW, rows, unreferenced_files

SCHEMA = pa.schema([("k", pa.int64()), ("g", pa.string()), ("part", pa.string()), ("v", pa.string())])
MODES = ["append", "overwrite", "overwrite_partitions", "upsert"]
with_functions = pytest.mark.parametrize("host", ["dagster", "airflow"], indirect=True)


@pytest.fixture(params=["dagster", "airflow", "command"])
def host(request, catalog, tmp_path):
    yield Command(tmp_path) if request.param == "command" else {"dagster": Dagster, "airflow": Airflow}[request.param]()
    table = catalog.load_table("db.t")
    assert (table.partition_by, unreferenced_files(table)) == (["g"], set())


def some(v, *keys, part="p"):
    """Odd and even keys are the table's two partitions."""
    return [{"k": k, "g": "odd" if k % 2 else "even", "part": part, "v": v} for k in keys]


def once(data):
    return Attempts([data])


def held(catalog, branch="main"):
    table = catalog.load_table("db.t")
    found = judged(table, "k, v") if branch == "main" else rows(table.scan(ref=branch), "k", "v")
    return " ".join(f"{k}{v}" for k, v in found)


@pytest.mark.parametrize(
    ("mode", "after_retry", "after_re_run"),
    [
        ("append", "1a 1b 2a 3a", "1a 1b 2a 3a"),
        ("overwrite", "1b", "5d"),
        ("overwrite_partitions", "1b 2a", "2a 5d"),
        ("upsert", "1b 2a 3a", "1b 2a 3a 5d"),
    ],
)
def test_a_run_a_retry_and_a_re_run(host, catalog, mode, after_retry, after_re_run):
    task = Task("db.t", mode)
    assert host.run(task, once(some("a", 1, 2, 3)))
    assert host.run(task, Attempts([some("b", 1), some("c", 4)], dies_once=True))
    assert (held(catalog), catalog.table("db.t").schema) == (after_retry, SCHEMA)
    catalog.table("db.t").compact()
    assert host.run(task, once(some("d", 5)), again=True)
    assert held(catalog) == after_re_run


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("append", "1a 3q 5b"), ("overwrite", "3q 5b"), ("overwrite_partitions", "3q 5b"), ("upsert", "1a 3q 5b")],
)
def test_a_run_owns_its_rows_and_no_others(host, catalog, mode, expected):
    assert host.run(Task("db.t", mode, "p"), once(some("a", 1)))
    assert host.run(Task("db.t", mode, "q"), once(some("q", 3, part="q")))
    assert not host.run(Task("db.t", mode, "p"), once(some("stray", 7, part="q")))
    assert host.run(Task("db.t", mode, "p"), once(some("b", 5)))
    assert held(catalog) == expected


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("append", "1a 2a 3c"), ("overwrite", "3c"), ("overwrite_partitions", "2a 3c"), ("upsert", "1a 2a 3c")],
)
def test_a_staged_re_run_replaces_its_try_and_is_published(host, catalog, mode, expected):
    assert host.run(Task("db.t", mode), once(some("a", 1, 2)))
    assert host.run(Task("db.t", mode, branch="x"), once(some("bad", 1, 2)))
    assert host.run(Task("db.t", mode, branch="x"), once(some("c", 3)), again=True)
    assert (held(catalog), held(catalog, "x")) == ("1a 2a", expected)
    catalog.table("db.t").publish("x")
    assert held(catalog) == expected


def test_a_schema_changes_only_when_that_is_asked_for(host, catalog):
    new = [{"k": "one", "g": "odd", "v": "b"}]
    assert host.run(Task("db.t", "overwrite"), once(some("a", 1)))
    assert not host.run(Task("db.t", "append", replaces_schema=True), once(new))
    assert not host.run(Task("db.t", "overwrite"), once(new))
    assert host.run(Task("db.t", "overwrite", replaces_schema=True), Attempts([new], dies_once=True))
    assert (held(catalog), catalog.table("db.t").schema.names) == ("oneb", ["k", "g", "v"])


@with_functions
@pytest.mark.parametrize(("mode", "expected"), [*zip(MODES, ["1a 1b", "1b", "1b", "1b"], strict=True)])
def test_a_failed_audit_leaves_main_alone_and_its_re_run_writes(host, catalog, mode, expected):
    task = Task("db.t", mode, is_audited=True)
    assert host.run(task, once(some("a", 1)))
    assert not host.run(task, once(some("bad", 1)))
    assert held(catalog) == "1a"
    assert host.run(task, once(some("b", 1)), again=True)
    assert held(catalog) == expected


@with_functions
@pytest.mark.parametrize("branch", ["main", "x"])
@pytest.mark.parametrize(
    ("mode", "reads"), [(None, "rows"), ("upsert", "rows"), ("overwrite_partitions", "partitions")]
)
def test_following_with_a_retry_a_gap_and_a_full_refresh(host, catalog, mode, reads, branch):
    source, task = catalog.create_table("db.source", SCHEMA, ["g"]), Task("db.t", mode, None, branch, reads, True)
    copy = lambda _, new: new  # noqa: E731
    first = source.append(some("a", 1, 2)).snapshot_id
    assert host.run(task, once(copy))
    source.append(some("b", 3))
    source.compact()
    assert host.run(task, Attempts([copy], dies_once=True))
    assert host.run(task, once(copy))
    assert held(catalog, branch) == "1a 2a 3b"
    source.rollback(first)
    source.delete("k = 2")
    assert not host.run(task, once(copy))
    assert host.run(task, once(copy), refresh=True)
    source.append(some("c", 4))
    source.expire_snapshots(NOW)
    assert host.run(task, once(copy))
    assert held(catalog, branch) == "1a 4c"


FEED = {"on": "k", "order_by": "lsn", "delete_when": "op = 'd'", "exclude": "op"}


def events(lsn, v, *keys, part="p"):
    """Without a value they are deletes, which give no more than they must."""
    found = some(v, *keys, part=part) if v else [{"k": k} for k in keys]
    return [row | {"lsn": lsn, "op": "u" if v else "d"} for row in found]


@pytest.mark.parametrize(("history", "expected"), [(False, "1b 3c"), (True, "1a 1b 1late 2a 2late 3c")])
def test_a_change_feed_through_a_retry_a_late_batch_and_a_re_run(host, catalog, history, expected):
    task = Task("db.t", "merge", merge=FEED | ({"history": True} if history else {}))
    assert host.run(task, once(events(1, "a", 1, 2)))
    assert catalog.table("db.t").schema.names == [*SCHEMA.names, "lsn", *["valid_from", "valid_to"] * history]
    assert host.run(task, Attempts([events(5, "b", 1) + events(5, None, 2), events(9, "twice", 1)], dies_once=True))
    assert host.run(task, once(events(3, "late", 1, 2) + events(3, "c", 3)), again=True)
    assert held(catalog) == expected
    assert not history or judged(catalog.table("db.t"), "k, valid_from, valid_to") == [
        *[(1, 1, 3), (1, 3, 5), (1, 5, None)],
        *[(2, 1, 3), (2, 3, 5), (3, 3, None)],
    ]


def test_an_extract_deletes_only_missing_rows_that_its_run_owns(host, catalog):
    task = Task("db.t", "merge", "p", merge={"on": "k", "delete_missing": True})
    assert host.run(task, once(some("a", 1, 2)))
    assert host.run(replace(task, part="q"), once(some("q", 3, part="q")))
    assert not host.run(task, once([]))
    assert host.run(task, once(some("b", 2)))
    assert held(catalog) == "2b 3q"


@with_functions
def test_an_audited_mirror_of_a_changelog_through_a_retry_and_a_full_refresh(host, catalog):
    source, copy = catalog.create_table("db.source", SCHEMA, ["g"]), lambda _, new: new
    task = Task("db.t", follows="changelog", is_audited=True, merge={"on": "k"})
    first = source.append(some("a", 1, 2, 3)).snapshot_id
    assert host.run(task, once(copy))
    source.update({"v": "bad"}, "k = 1")
    source.delete("k = 2")
    assert (host.run(task, once(copy)), held(catalog)) == (False, "1a 2a 3a")
    source.update({"v": "b"}, "k = 1")
    assert host.run(task, Attempts([copy], dies_once=True))
    assert (held(catalog), catalog.table("db.t").schema) == ("1b 3a", SCHEMA)
    source.rollback(first)
    source.delete("k = 3")
    assert (host.run(task, once(copy), refresh=True), held(catalog)) == (True, "1a 2a")


def next_page(step, _):
    mark = step.checkpoint("api")
    page = (mark.value or 0) + 1
    yield some("", page)
    step.consume(mark.advanced_to(page))


def after_own_rows(step, _):
    own = step.own_rows().to_arrow()
    return some("", (pc.max(own["k"]).as_py() if len(own) else 0) + 1)


@with_functions
@pytest.mark.parametrize(("mode", "function"), [(None, next_page), ("append", after_own_rows)])
def test_a_checkpoint_or_the_own_table_through_a_retry_a_rollback_a_branch_and_a_refresh(host, catalog, mode, function):
    task, table = Task("db.t", mode), catalog.table("db.t")
    assert host.run(task, Attempts([function], dies_once=True))
    assert host.run(task, once(function), again=True)
    first = table.snapshot().id
    assert (host.run(task, once(function)), held(catalog)) == (True, "1 2")
    table.rollback(first)
    table.append(some("rival", 0), run=Run("rival"))
    table.expire_snapshots(NOW)
    for _ in range(2):
        assert host.run(replace(task, branch="x"), once(function))
    assert (held(catalog), held(catalog, "x")) == ("0rival 1", "0rival 1 2 3")
    assert host.run(task, once(function), refresh=True)
    assert (host.run(task, once(function)), held(catalog)) == (True, "1 2")


@pytest.fixture
def loads(monkeypatch):
    """How often each table has been asked for."""
    counts, real = Counter(), SqlBackend._pointer
    monkeypatch.setattr(SqlBackend, "_pointer", lambda self, name: (counts.update([name[-1]]), real(self, name))[1])
    return counts


@pytest.mark.parametrize("mode", MODES)
def test_a_plain_step_loads_its_table_at_most_three_times(host, loads, mode):
    for k in (1, 2):  # the first makes the table
        loads.clear()
        assert host.run(Task("db.t", mode, "p"), once(some("a", k)))
        assert 1 <= loads["t"] <= 3, loads


@with_functions
def test_so_does_one_that_reads_or_follows_another(host, catalog, loads):
    source = catalog.create_table("db.source", SCHEMA)
    catalog.create_table("db.other", SCHEMA).append(some("o", 0))
    for k in (1, 2):
        source.append(some("a", k))
        loads.clear()
        assert host.run(Task("db.t", follows="rows"), once(lambda step, new: [new, step.read("db.other").to_arrow()]))
        assert set(loads) == {"t", "source", "other"} and max(loads.values()) <= 3, loads
