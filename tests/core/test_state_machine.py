"""Random histories against a model in plain Python, with PyIceberg as a second reader."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import Counter

import pyarrow as pa
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from iceberg_orchestrate import ConsumerGap, Run, col, load_catalog
from iceberg_orchestrate.spec.history import ancestry
from tests.core.faults import intercept
from tests.support import NOW, metadata_of, pyiceberg_rows, unreferenced_files

KEYS = st.integers(0, 11)
GROUPS = st.sampled_from(["a", "b", None])
ROWS = st.lists(st.tuples(KEYS, GROUPS), max_size=4)
SPECS = {
    (): lambda row: (),
    ("g",): lambda row: row["g"],
    ("truncate(4, k)",): lambda row: row["k"] // 4,
    ("g", "truncate(4, k)"): lambda row: (row["g"], row["k"] // 4),
}
FILTERS = st.one_of(
    KEYS.map(lambda k: (col("k") < k, lambda row: row["k"] < k)),
    KEYS.map(lambda k: (col("k") != k, lambda row: row["k"] != k)),
    st.just((col("g") != "a", lambda row: row["g"] == "b")),
    st.just((col("g").is_null() | (col("k") == 3), lambda row: row["g"] is None or row["k"] == 3)),
)
WRITES = st.tuples(
    st.sampled_from(["append", "append", "overwrite", "overwrite_partitions", "upsert", "delete"]), ROWS, FILTERS
)
UPKEEP = st.sampled_from(["compact", "sort", "rewrite_manifests", "expire", "compact and expire"])


def bag(rows):
    return Counter(tuple(sorted(row.items())) for row in rows)


class Tables(RuleBasedStateMachine):
    """Every row gets a serial number in `v`, so that a doubled or revived row cannot pass for another."""

    @initialize(version=st.sampled_from([1, 2, 3]), spec=st.sampled_from(list(SPECS)), vectors=st.booleans())
    def create(self, version, spec, vectors):
        self.folder = tempfile.mkdtemp()
        catalog = load_catalog("model", uri=f"sqlite:///{self.folder}/c.db", warehouse=self.folder)
        properties = {"commit.manifest.min-count-to-merge": 4, "commit.retry.min-wait-ms": 0}
        properties |= dict.fromkeys(["write.delete.mode", "write.merge.mode"], "merge-on-read") if vectors else {}
        schema = pa.schema([("k", pa.int32()), ("g", pa.string()), ("v", pa.int64())])
        self.table = catalog.create_table("db.t", schema, spec, properties=properties, format_version=version)
        self.ledger = catalog.create_table("db.ledger", pa.schema([("v", pa.int64()), ("weight", pa.int64())]))
        self.serial, self.spec, self.extra = itertools.count(), spec, None
        self.rows, self.rows_at, self.tags, self.last = [], {}, {}, None

    def teardown(self):
        shutil.rmtree(getattr(self, "folder", ""), ignore_errors=True)

    def prepare(self, write):
        """A function that writes to the table, and one that does the same to the model."""
        mode, pairs, (where, passes) = write
        new = [{"k": k, "g": g, "v": next(self.serial)} for k, g in pairs]
        new = [row | ({self.extra: row["v"]} if self.extra else {}) for row in new]
        table, run, partition = self.table, Run(f"run {next(self.serial)}"), SPECS[self.spec]
        if mode == "append":
            return lambda: table.append(new, run=run), lambda old: old + new
        if mode == "delete":
            return lambda: table.delete(where, run=run), lambda old: [row for row in old if not passes(row)]
        if mode == "overwrite":
            new = list(filter(passes, new))
            return lambda: table.overwrite(new, where, run=run), lambda old: [r for r in old if not passes(r)] + new
        if mode == "overwrite_partitions":
            written = set(map(partition, new))
            return (
                lambda: table.overwrite_partitions(new, run=run),
                lambda old: [row for row in old if partition(row) not in written] + new,
            )
        by_key = {row["k"]: row for row in new}
        return (
            lambda: table.upsert(list(by_key.values()), on=["k"], run=run),
            lambda old: (
                [by_key.get(r["k"], r) for r in old] + [r for k, r in by_key.items() if all(o["k"] != k for o in old)]
            ),
        )

    def apply(self, write):
        self.finish(*self.prepare(write))

    def finish(self, to_table, to_model):
        result = to_table()
        self.rows = to_model(self.rows)
        self.last = to_table if result.snapshot_id else None
        self.remember()

    def remember(self):
        if head := self.table.snapshot():
            self.rows_at[head.id] = self.rows

    @contextlib.contextmanager
    def interleaved(self, rival):
        """The rival commits between our reading and our commit, so it comes first in the serial order."""
        pending = [rival]

        def hook(name, _, moment):
            if (name, moment) == ("_swap", "before") and pending:
                pending.pop()()

        with intercept(hook):
            yield

    @rule(write=WRITES)
    def write(self, write):
        self.apply(write)

    @rule(ours=WRITES, theirs=WRITES)
    def race_a_write(self, ours, theirs):
        with self.interleaved(lambda: self.apply(theirs)):
            self.apply(ours)

    @rule(write=WRITES, action=UPKEEP, writer_waits=st.booleans())
    def race_maintenance(self, write, action, writer_waits):
        steps = [lambda: self.apply(write), lambda: self.maintain(action)][:: 1 if writer_waits else -1]
        with self.interleaved(steps[1]):
            steps[0]()

    @precondition(lambda self: self.last)
    @rule()
    def retry(self):
        assert self.last().skipped

    @rule(action=UPKEEP)
    def maintain(self, action):
        if action in ("compact", "compact and expire"):
            self.table.compact()
        if action == "sort":
            self.table.compact(strategy="sort", sort_by=["v desc"])
        if action == "rewrite_manifests":
            self.table.rewrite_manifests()
        self.remember()
        if "expire" in action:
            self.last = None
            self.table.expire_snapshots(NOW)
            self.ledger.compact()
            self.ledger.expire_snapshots(NOW)

    @rule()
    def remove_orphans(self):
        assert not unreferenced_files(self.table)
        assert not self.table.remove_orphan_files(NOW, allow_recent=True).changed

    @rule(change=st.sampled_from(["column", "column", "widen", "upgrade", "sort"]) | st.sampled_from(list(SPECS)))
    def evolve(self, change):
        if change == "column":
            old, new = self.extra, f"x{next(self.serial)}"
            if old and int(new[1:]) % 2:
                self.table.rename_column(old, new)
            elif old:
                self.table.drop_column(old)
                new = None
            else:
                self.table.add_column(new, "long")

            def changed(rows):
                return [{n: r[n] for n in "kgv"} | ({new: r.get(old)} if new else {}) for r in rows]

            self.extra, self.rows = new, changed(self.rows)
            self.rows_at = {number: changed(rows) for number, rows in self.rows_at.items()}
        elif change == "widen":
            self.table.widen_column("k", "long")
        elif change == "upgrade":
            self.table.upgrade_format(min(3, self.table.format_version + 1))
        elif change == "sort":
            self.table.set_sort_order(["g desc", "k"])
        else:
            self.spec = change
            self.table.set_partitioning(change)

    @precondition(lambda self: self.rows_at)
    @rule(name=st.sampled_from(["x", "y"]))
    def tag(self, name):
        self.tags[name] = self.table.create_tag(name, replace=True)

    @precondition(lambda self: self.rows_at)
    @rule(depth=st.integers(1, 3))
    def roll_back(self, depth):
        metadata = metadata_of(self.table)
        target = list(ancestry(metadata, metadata.head()))[: depth + 1][-1]
        self.table.rollback(target.id)
        self.rows, self.last = self.rows_at[target.id], None

    @rule(limit=st.sampled_from([None, 1]))
    def consume(self, limit):
        """The ledger sums to the table: +1 for an inserted row and -1 for a deleted one."""
        consumer = self.table.consumer("ledger", into=self.ledger, reads="changelog", max_rows=limit)
        while True:
            try:
                batch, write = consumer.poll(), self.ledger.append
            except ConsumerGap:
                metadata = metadata_of(self.table)
                assert consumer.watermark not in {s.id for s in ancestry(metadata, metadata.head())}
                assert consumer.watermark in metadata.snapshots, "only a rollback may cause a gap"
                batch, write = consumer.poll(full_refresh=True), self.ledger.overwrite
            if batch is None:
                break
            changes = batch.to_arrow().to_pylist()
            write(
                [{"v": r["v"], "weight": 1 if r["_change_type"] == "INSERT" else -1} for r in changes], consumed=batch
            )
        totals = Counter()
        for row in self.ledger.scan().to_arrow().to_pylist():
            totals[row["v"]] += row["weight"]
        assert totals == Counter(row["v"] for row in self.rows)

    @invariant()
    def every_reader_sees_the_model(self):
        scan = self.table.scan()
        assert bag(scan.to_arrow().to_pylist()) == bag(pyiceberg_rows(self.table).to_pylist()) == bag(self.rows)
        for name, snapshot_id in self.tags.items():
            found = self.table.scan(columns=["v"], ref=name).to_arrow()["v"].to_pylist()
            assert Counter(found) == Counter(row["v"] for row in self.rows_at[snapshot_id])
        if head := self.table.snapshot():
            tasks = scan.plan_files()
            assert (head.count("total-data-files"), head.count("total-records")) == (
                len(tasks),
                sum(t.record_count for t in tasks),
            )
            if "first-row-id" in head.document:
                ids = self.table.scan(columns=["_row_id"]).to_arrow()["_row_id"].to_pylist()
                assert None not in ids and len(set(ids)) == len(ids)


TestTables = Tables.TestCase
TestTables.settings = settings(
    max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", 25)),
    stateful_step_count=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
