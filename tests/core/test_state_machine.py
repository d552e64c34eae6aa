"""Random histories against a model in plain Python, with PyIceberg as a second reader.

STATE_MACHINE_EXAMPLES and STATE_MACHINE_SEED make a longer or another run. tests/core/put_back.py shows what it finds.
"""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from iceberg_orchestrate import (
    AlreadyWritten,
    AuditFailed,
    CommitConflict,
    CommitUnknown,
    ConsumerGap,
    HistoryExpired,
    NoMatchingFiles,
    NoSuchSnapshot,
    Run,
    SchemaMismatch,
    UnsafeOperation,
    col,
    load_catalog,
)
from iceberg_orchestrate.spec.history import ancestry
from iceberg_orchestrate.steps import step as running
from iceberg_orchestrate.storage import parquet_threads
from iceberg_orchestrate.storage.cache import clear_caches
from tests.core.faults import answer_lost, intercept
from tests.core.model import (
    FEEDS,
    MAIN,
    Rows,
    Step,
    Write,
    checkpoint_after,
    rows_after,
    serials,
    superseded,
    to_publish,
)
from tests.steps import output
from tests.support import NOW, manifests_as_columns, metadata_of, pyiceberg_rows, unreferenced_files

pytestmark = pytest.mark.usefixtures("no_garbage")

ROW_MODES = [f"write.{kind}.mode" for kind in ("delete", "update", "merge")]
KEYS = st.integers(0, 11)
GROUPS = st.sampled_from(["a", "b", None])
ROWS = st.lists(st.tuples(KEYS, GROUPS), min_size=1, max_size=4) | st.lists(st.tuples(KEYS, GROUPS), max_size=2)
SPECS = {
    (): lambda row: (),
    ("g",): lambda row: row["g"],
    ("truncate(4, k)",): lambda row: row["k"] // 4,
    ("g", "truncate(4, k)"): lambda row: (row["g"], row["k"] // 4),
}
FILTERS = st.tuples(st.sampled_from(["below", "other than", "not a", "null or 3"]), KEYS)
APPENDS = ["append", "append", "add_files"]
MODES = st.sampled_from(
    [*APPENDS, "overwrite", "overwrite_partitions", "upsert", "delete", "merge", "extract", "update"]
)
BY_FILTER = ("delete", "overwrite", "update")
STEPS = st.tuples(MODES, ROWS, FILTERS)
BRANCHES = st.sampled_from([MAIN, MAIN, "x", "x", "y"])
WRITES = st.fixed_dictionaries(
    {
        "branch": BRANCHES,
        "steps": st.one_of(*[STEPS.map(lambda step: [step])] * 2, st.lists(STEPS, min_size=1, max_size=3)),
        "keyed": st.sampled_from([False, True, "next step"]),
        "audit": st.sampled_from(
            [None, None, None, None, "pass", "pass", "fail", "pass without a branch", "fail without a branch"]
        ),
        # For a write without a key: whether it moves a checkpoint, and shares its commit with a second table.
        "extras": st.sets(st.sampled_from(["checkpoint", "twin"])),
    }
)
UPKEEP = st.tuples(st.sampled_from(["compact", "sort", "rewrite_manifests", "expire", "compact and expire"]), BRANCHES)
EVENTS = ["refresh", "publish", "next step", "next step", "re-run", "re-run the step before", "append again"]
RIVALS = st.one_of(WRITES, WRITES, UPKEEP)
# What another process does during an operation: just before its commit, at one of its reads, or after its commit and
# before the answer, which is then lost or is the refusal of a request that was sent twice.
TROUBLES = st.one_of(
    st.none(),
    st.none(),
    st.tuples(st.just("race"), RIVALS),
    st.tuples(st.integers(0, 8), WRITES),
    st.tuples(st.sampled_from([CommitUnknown, CommitConflict]), RIVALS),
)


def filter_of(name, k):
    """For the table and for the model."""
    return {
        "below": (col("k") < k, lambda row: row["k"] < k),
        "other than": (col("k") != k, lambda row: row["k"] != k),
        "not a": (col("g") != "a", lambda row: row["g"] == "b"),
        "null or 3": (col("g").is_null() | (col("k") == 3), lambda row: row["g"] is None or row["k"] == 3),
    }[name]


def event_of(mode, row):
    is_late = mode == "merge late" or (mode == "merge" and row["v"] % 2)
    deletes = mode == "merge deletes" or (mode == "merge" and row["v"] % 3 == 0)
    return row | {"v": -1 - row["v"] if is_late else row["v"], "op": "d" if deletes else "u"}


def bag(rows):
    return Counter(tuple(sorted(row.items())) for row in rows)


class Tables(RuleBasedStateMachine):
    @initialize(version=st.sampled_from([1, 2, 3]), spec=st.sampled_from(list(SPECS)), vectors=st.booleans())
    def create(self, version, spec, vectors):
        self.folder, self.no_flush = tempfile.mkdtemp(), mock.patch("os.fsync")
        self.no_flush.start()
        self.catalog = load_catalog("model", uri=f"sqlite:///{self.folder}/c.db", warehouse=self.folder)
        properties = {"commit.manifest.min-count-to-merge": 4}
        properties |= {"commit.retry.min-wait-ms": 0, "commit.status-check.min-wait-ms": 0}
        properties |= dict.fromkeys(ROW_MODES, "merge-on-read") if vectors else {}
        schema = pa.schema([("k", pa.int32()), ("g", pa.string()), ("v", pa.int64())])
        self.table = self.catalog.create_table("db.t", schema, spec, properties=properties, format_version=version)
        self.ledger = self.catalog.create_table("db.ledger", pa.schema([("v", pa.int64()), ("weight", pa.int64())]))
        self.twin = self.catalog.create_table("db.twin", pa.schema([("v", pa.int64())]), properties=properties)
        self.without_refs = load_catalog("model", **self.catalog._backend.properties, **{"orchestrate.refs": False})
        self.in_twin, self.added_files = set(), {}
        self.serial, self.spec = itertools.count(), spec
        self.extra = {}  # the model's name for a column that comes and goes, and the table's
        self.writes, self.heads, self.undone = {MAIN: []}, {MAIN: None}, defaultdict(set)
        self.writes_at, self.tags, self.keyed, self.checked = {}, {}, [], set()
        self.expiries, self.may_have_orphans = 0, False

    def teardown(self):
        if hasattr(self, "folder"):
            self.no_flush.stop()
            shutil.rmtree(self.folder, ignore_errors=True)

    # Running an operation on the table, and then on the model

    def perform(self, branch, act, effect, trouble=None, refusals=()):
        """`effect` changes the model, as soon as `act` has committed to the branch or returned."""
        kind, rival = trouble or (None, None)
        pending, due, expiries = [rival], [effect], self.expiries

        def meet_rival():
            if pending:
                other = pending.pop()
                self.write(other, None) if isinstance(other, dict) else self.maintain(other, None)

        def has_committed():
            return bool(pending) and self.head_of(branch) != self.heads.get(branch)

        def after_commit():
            due.pop()()
            meet_rival()

        calls = itertools.count()

        def hook(name, _, moment):
            if moment == "before" and kind == "race" and name == "_swap":
                meet_rival()
            if moment == "before" and name in ("read", "open_input") and pending and next(calls) == kind:
                if self.head_of(branch) == self.heads.get(branch):
                    meet_rival()
                    self.maintain(("compact and expire", branch), None)
                    clear_caches()
                pending.clear()

        if isinstance(kind, int):
            clear_caches()
        watch = answer_lost(kind, after_commit, has_committed) if isinstance(kind, type) else intercept(hook)
        try:
            with watch if kind is not None else contextlib.nullcontext(), mock.patch("pyarrow.cpu_count", lambda: 1):
                act()
        except CommitUnknown:
            assert not due and self.expiries > expiries, "only an expiry can hide a commit"
            self.may_have_orphans = True
        except refusals:
            assert due, "it committed, and reported failure"
            return False
        if isinstance(kind, int) and not pending and self.head_of(branch) == self.heads.get(branch):
            return True  # it found nothing to do in the table as it was before the rival came
        for remaining in due:
            remaining()
        return True

    def head_of(self, branch):
        head = self.table.snapshot(ref=branch)
        return head and head.id

    def history_of(self, branch):
        metadata = metadata_of(self.table)
        return [snapshot.id for snapshot in ancestry(metadata, metadata.head(branch))]

    def summaries_of(self, branch):
        metadata = metadata_of(self.table)
        return [snapshot.summary for snapshot in ancestry(metadata, metadata.head(branch))]

    def settle(self, branch, writes):
        head = self.head_of(branch)
        self.writes[branch], self.heads[branch], self.writes_at[head] = writes, head, writes
        self.undone[branch] -= set(writes)

    # Writes

    def step_of(self, mode, pairs, where):
        """The step for the model, and a function that makes it on a table or in a transaction."""
        (where, passes), partition, names = filter_of(*where), SPECS[self.spec], self.extra
        new = [{"k": k, "g": g, "v": next(self.serial)} for k, g in pairs]
        new = [row | dict.fromkeys(names, row["v"]) for row in new]
        if mode == "delete":
            return Step(mode, [], passes), lambda target, **options: target.delete(where, **options)
        if mode == "update":
            values = {"g": pairs[0][1] if pairs else "b"}
            return Step(mode, [], passes, values), lambda target, **options: target.update(values, where, **options)
        if mode == "add_files":
            step, paths = Step("append", new), [self.parquet_file([row]) for row in new] or [self.parquet_file([])]
            self.added_files[step] = paths[: len(new)]
            return step, lambda target, **options: target.add_files(paths, **options)
        method, arguments, rules = mode, (), {}
        if mode in FEEDS:
            new = [event_of(mode, row) for row in new]
            method, rules = "merge", {"on": "k", "order_by": "v", "delete_when": "op = 'd'", "exclude": "op"}
        elif mode == "extract":  # one without rows is refused
            new = list({r["k"]: r for r in new}.values()) or [{"k": 0, "g": "a", "v": next(self.serial)}]
            method, rules = "merge", {"on": "k", "delete_missing": where}
        elif mode == "overwrite":
            new, arguments = list(filter(passes, new)), (where,)
        elif mode == "overwrite_partitions":
            written = set(map(partition, new))
            passes = lambda row: partition(row) in written  # noqa: E731
        elif mode == "upsert":  # some rows leave a value out
            new = [{n: v for n, v in r.items() if n != "g" or r["v"] % 3} for r in {r["k"]: r for r in new}.values()]
            arguments = (["k"],)
        data = [{names.get(name, name): value for name, value in row.items()} for row in new]
        step = Step(mode, new, passes, forgets=mode == "overwrite_partitions" and bool(new) and not self.spec)
        return step, lambda target, **options: getattr(target, method)(data, *arguments, **rules, **options)

    def parquet_file(self, rows):
        path = f"{self.folder}/given-{next(self.serial)}.parquet"
        named = [{self.extra.get(name, name): value for name, value in row.items()} for row in rows]
        pq.write_table(pa.Table.from_pylist(named, self.table.schema), path)
        return path

    @precondition(lambda self: self.added_files)
    @rule(upkeep=st.none() | UPKEEP)
    def add_files_again(self, upkeep):
        """Whatever has become of a file since, it is refused, unless expiry has deleted it."""
        if upkeep:
            self.maintain(upkeep, None)
        for branch, writes in self.writes.items():
            for path in (path for write in writes for step in write.steps for path in self.added_files.get(step, ())):
                assert self.expiries or os.path.exists(path)
                with pytest.raises((AlreadyWritten, SchemaMismatch) if os.path.exists(path) else NoMatchingFiles):
                    self.table.add_files(path, branch=branch)

    def commit_write(self, branch, steps, run, on_rerun, audit, trouble, extras=()):
        steps, makers = zip(*(self.step_of(*step) for step in steps), strict=True)
        write, audited, number = Write(list(steps), run, on_rerun), [], next(self.serial)
        catalog = self.without_refs if audit and "without" in audit and branch == MAIN else self.catalog
        audit, table = audit and audit.split()[0], catalog.table("db.t")
        write.checkpoint, mark = number if "checkpoint" in extras else None, self.table.checkpoint("c", branch=branch)

        def check(staged):
            audited.append(serials(staged.to_arrow().to_pylist()))
            return audit == "pass"

        def act():
            options = {"run": run, "branch": branch, "audit": audit and check}
            options |= {"on_rerun": on_rerun} if write.appends else {}
            options |= {"consumed": mark.advanced_to(number)} if "checkpoint" in extras else {}
            if "twin" in extras:
                with catalog.transaction(**options | {"audit": {"db.t": options["audit"]}}) as changes:
                    changes.table("db.twin").append([{"v": number}])
                    return [make(changes.table("db.t")) for make in makers]
            if len(makers) == 1:
                return makers[0](table, **options)
            with table.transaction(**options) as changes:
                for make in makers:
                    make(changes)
            return None

        def effect():
            before, after, main = self.writes.get(branch, self.writes[MAIN]), [], self.writes[MAIN]
            tries = [w for w in before if w.key and w.key == write.key and w not in main]
            tries = [w for w in tries if w.is_awaited or on_rerun == "skip"]
            others = [w for w in before if w not in (*main, *tries, *self.undone[MAIN])]
            elsewhere = {w for name, writes in self.writes.items() if name != branch for w in writes}
            may_replace = bool(tries) and all(w.run and w.run.id == run.id for w in others)
            may_replace = may_replace and elsewhere.isdisjoint(tries + others) and not write.is_retry_of(before)
            keeps_start = not self.undone[branch].isdisjoint(main)
            must_replace = may_replace and not keeps_start and not self.expiries and not self.table.health().consumers
            if self.head_of(branch) == self.heads.get(branch):
                is_idle = branch == MAIN or not any(step.new or step.mode in BY_FILTER for step in steps)
                unchanged = is_idle and write(rows_after(before)) == rows_after(before)
                assert unchanged or write.is_skipped_after(main + before * (not must_replace))
                return
            assert audit != "fail"
            own = run and (run.write_key, str(run.generation))
            summaries = (s for s in self.summaries_of(branch) if "orchestrate.replaces" in s)
            if all((s["orchestrate.write-key"], s["orchestrate.generation"]) != own for s in summaries):
                assert not must_replace, "a re-run was staged on top of its earlier try"
            else:
                assert may_replace, "the branch has lost writes"
                earlier = before[: before.index(tries[0])]
                after = self.carried_over(branch, [w for w in others if w not in earlier])
                before = (
                    earlier if keeps_start else main + self.carried_over(branch, [w for w in others if w in earlier])
                )
                write.replaced = tries
            assert not write.is_skipped_after(before), "a write was made twice"
            while branch == MAIN and len(write.steps) > 1 and self.ends_idle(write, before):
                write.steps.pop()  # main keeps no note of what changed nothing
            if audit:
                assert set(serials(rows_after([*before, write, *after]))) & write.serials <= set(audited[-1])
            self.settle(branch, [*before, write, *after])
            self.keyed += [(write, [step.mode for step in steps])] if run else []

        refusals = (AuditFailed,) * (audit == "fail") + (CommitConflict,) * ("checkpoint" in extras)
        # The twin may have the batch that the table has since undone, or never had on this branch.
        refusals += (AlreadyWritten,) * (len(extras) == 2)
        if self.perform(branch, act, effect, trouble, refusals):
            self.in_twin |= {number} if "twin" in extras else set()
        elif audit != "fail" and len(extras) < 2:
            assert checkpoint_after(self.writes.get(branch, self.writes[MAIN])) != mark.value, "it has not moved"

    def carried_over(self, branch, writes):
        """The library may ask for a write again, but only if that depends on the table."""
        awaited = {summary.get("orchestrate.awaits") for summary in self.summaries_of(branch)}
        assert not any(w.key in awaited and [step.mode for step in w.steps] == ["append"] for w in writes)
        return [Write([], w.run, is_awaited=True) if w.key in awaited else w for w in writes]

    @staticmethod
    def ends_idle(write, before):
        rows = rows_after([*before, *write.steps[:-1]])
        return write.steps[-1](rows) == rows

    @rule(write=WRITES, trouble=TROUBLES)
    def write(self, write, trouble):
        run = Run(f"run {next(self.serial)}") if write["keyed"] else None
        if write["keyed"] == "next step" and self.keyed:
            run = Run(self.keyed[-1][0].run.id, step=run.id)
        self.commit_write(
            write["branch"], write["steps"], run, "skip", write["audit"], trouble, () if run else write["extras"]
        )

    @rule(
        mode=st.sampled_from(["append", "upsert", "overwrite_partitions"]),
        first=ROWS,
        second=ROWS,
        between=st.none() | RIVALS,
    )
    def retake(self, mode, first, second, between):
        """A later attempt of a step with several outputs, which takes the earlier one's rows back."""
        on, run = ["k"] * (mode == "upsert"), Run(f"attempts {next(self.serial)}")
        outputs = [output(self.catalog, name, mode, on, run=run) for name in ("db.t", "db.never_reached")]

        def attempt(pairs, *undoing):
            (step, make), data = self.step_of(mode, pairs, ("below", 0)), mock.Mock()
            make(data)
            given = [(outputs[0], getattr(data, mode).call_args.args[0])]
            running.Step(lambda: outputs, commits_together=False).commit(given, after="retry" if undoing else None)
            if self.head_of(MAIN) != self.heads[MAIN]:
                self.settle(MAIN, [*self.writes[MAIN], Write([*undoing, step], None)])

        before, expiries = rows_after(self.writes[MAIN]), self.expiries
        attempt(first)
        after = rows_after(self.writes[MAIN])
        lost, gained = [row for row in before if row not in after], {row["v"] for row in after if row not in before}
        if between:
            self.write(between, None) if isinstance(between, dict) else self.maintain(between, None)
        if self.expiries == expiries:
            with contextlib.suppress(*[UnsafeOperation] * bool(between)):
                attempt(second, Step("overwrite", lost, lambda row: row["v"] in gained))

    @rule(pairs=ROWS, write=WRITES, trouble=TROUBLES, between=RIVALS, branch=BRANCHES, publish=st.booleans())
    def delete_before_a_late_event(self, pairs, write, trouble, between, branch, publish):
        """Single draws would seldom give the same keys."""
        self.write(write | {"steps": [("merge deletes", pairs, ("below", 0))]}, trouble)
        self.write(between, None) if isinstance(between, dict) else self.maintain(between, None)
        if publish and write["branch"] in self.writes.keys() - {MAIN}:
            self.publish_into(write["branch"], MAIN, None)
        self.commit_write(branch, [("merge late", pairs, ("below", 0))], None, "skip", None, None)

    @rule(pairs=ROWS)
    def replace_schema(self, pairs):
        new = [{"k": k, "g": g, "v": next(self.serial)} for k, g in pairs]
        schema = pa.schema(self.table.schema.field(name) for name in "kgv")
        self.table.overwrite(pa.Table.from_pylist(new, schema), replace_schema=True)
        self.extra, self.checked = {}, set()
        if self.head_of(MAIN) != self.heads[MAIN]:
            self.settle(MAIN, [*self.writes[MAIN], Write([Step("overwrite", new, lambda _: True, forgets=True)], None)])

    @precondition(lambda self: self.keyed)
    @rule(back=st.integers(1, 3), branch=st.none() | BRANCHES, rerun=st.booleans(), twice=st.booleans(), write=WRITES)
    def write_again(self, back, branch, rerun, twice, write):
        """A retry or a re-run, with other rows, on the same or another branch."""
        earlier, modes = self.keyed[-back:][0]
        branch = branch or next((name for name, writes in reversed(self.writes.items()) if earlier in writes), MAIN)
        run = replace(earlier.run, generation=next(self.serial) + 1) if rerun else earlier.run
        steps = [(mode, *step[1:]) for mode, step in zip(modes, itertools.cycle(write["steps"]))]
        on_rerun = "append" if twice and "append" in modes else "skip"
        self.commit_write(branch, steps, run, on_rerun, write["audit"], None)

    # Branches

    @precondition(lambda self: len(self.writes) > 1)
    @rule(choice=st.integers(0, 5), trouble=TROUBLES)
    def publish(self, choice, trouble):
        pairs = list(itertools.permutations(self.writes, 2))
        self.publish_into(*pairs[choice % len(pairs)], trouble)

    @rule(staged=WRITES, events=st.lists(WRITES | st.sampled_from(EVENTS), max_size=4), again=WRITES)
    def stage_and_publish(self, staged, events, again):
        """The usual order of events, which single draws would seldom give."""
        self.write(staged | {"branch": "x", "keyed": True}, None)
        for event in events if "x" in self.writes else ():
            if event == "refresh":
                self.write(again | {"branch": MAIN}, None)
                self.publish_into(MAIN, "x", None)
            elif event == "publish":
                self.publish_into("x", MAIN, None)
            elif event == "next step":
                self.write(again | {"branch": "x", "keyed": event}, None)
            elif isinstance(event, dict):
                self.write(event, None)
            elif self.keyed:
                self.write_again(1 + event.endswith("before"), "x", True, event == "append again", again)
        if "x" in self.writes:
            self.publish_into("x", MAIN, None)

    def publish_into(self, source, target, trouble, restored=()):
        def staged():
            return to_publish(self.writes[source], self.writes[target], self.undone[target] - set(restored))

        def effect():
            before, gained, old_head = self.writes[target], staged(), self.heads[target]
            hidden = [w for w in superseded(gained) if w not in self.undone[MAIN]]
            assert not any(write.is_awaited for write in gained)
            self.settle(target, before + gained)
            ends = {write.key: index + 1 for index, write in enumerate(gained)}  # of each key's last try
            rejected = {n for w in hidden for n in w.serials - set(serials(rows_after(before + gained[: ends[w.key]])))}
            for number in itertools.takewhile(lambda n: n != old_head, self.history_of(target) if rejected else ()):
                seen = self.table.scan(snapshot_id=number, columns=["v"]).to_arrow()["v"].to_pylist()
                assert target != MAIN or rejected.isdisjoint(seen), "a replaced try is in main's history"

        refusals = (CommitConflict, HistoryExpired, UnsafeOperation)
        if not self.perform(target, lambda: self.table.publish(source, into=target), effect, trouble, refusals):
            own = [w for w in self.writes[source] if w not in self.writes[target]]
            only_appends = all([step.mode for step in w.steps] == ["append"] for w in own) and own == staged()
            only_appends = only_appends and checkpoint_after(own) is None
            assert self.expiries or not only_appends or self.has_reruns(), "appends can always be published"

    def has_reruns(self):
        return any(superseded(writes) for writes in self.writes_at.values())

    @precondition(lambda self: len(self.writes) > 1)
    @rule(name=st.sampled_from(["x", "y"]))
    def drop_branch(self, name):
        if name in self.writes:
            self.perform(name, lambda: self.table.drop_branch(name), lambda: self.forget(name))

    def forget(self, name):
        del self.writes[name], self.heads[name]
        self.undone.pop(name, None)

    @precondition(lambda self: self.heads[MAIN])
    @rule(name=st.sampled_from(["x", "y"]))
    def create_branch(self, name):
        if name not in self.writes:
            self.table.create_branch(name)
            self.settle(name, self.writes[MAIN])

    @precondition(lambda self: self.heads[MAIN])
    @rule(name=st.sampled_from(["t", "u"]))
    def tag(self, name):
        self.table.create_tag(name, replace=True)
        self.tags[name] = self.writes[MAIN]

    def go_back(self, branch, writes):
        assert self.writes[branch][: len(writes)] == writes
        self.undone[branch] |= set(self.writes[branch][len(writes) :])
        self.settle(branch, writes)
        if branch != MAIN and self.heads[branch] is None:
            self.forget(branch)

    @rule(branch=BRANCHES, depth=st.integers(1, 3), trouble=TROUBLES)
    def roll_back(self, branch, depth, trouble):
        if known := [number for number in self.history_of(branch) if number in self.writes_at]:
            target = known[: depth + 1][-1]
            act = lambda: self.table.rollback(target, branch=branch)  # noqa: E731
            self.perform(branch, act, lambda: self.go_back(branch, self.writes_at[target]), trouble, NoSuchSnapshot)

    @precondition(lambda self: self.heads[MAIN])
    @rule(depth=st.integers(1, 3), meanwhile=st.none() | WRITES)
    def roll_back_and_go_forward(self, depth, meanwhile):
        head, writes = self.heads[MAIN], self.writes[MAIN]
        self.roll_back(MAIN, depth, None)
        if meanwhile:
            self.write(meanwhile, None)
        self.table.create_branch("forward", head)
        self.settle("forward", writes)
        self.publish_into(
            "forward", MAIN, None, restored=writes if writes and writes[-1] not in self.writes[MAIN] else ()
        )
        self.table.drop_branch("forward")
        self.forget("forward")

    @rule(branch=BRANCHES, trouble=TROUBLES, then_publish=st.booleans())
    def undo(self, branch, trouble, then_publish):
        if run := next((write.run for write in reversed(self.writes.get(branch, ())) if write.generations), None):

            def effect():
                writes = self.writes[branch]
                first = next(
                    index for index, write in enumerate(writes) if write.key == run.write_key and write.generations
                )
                assert {write.key for write in writes[first:]} == {run.write_key}, "another run was undone too"
                self.go_back(branch, writes[:first])

            refusals = (UnsafeOperation, HistoryExpired, NoSuchSnapshot)
            self.perform(branch, lambda: self.table.undo(run, branch=branch), effect, trouble, refusals)
            for other in (
                [name for name in self.writes if name != branch] if then_publish and branch in self.writes else ()
            ):
                self.publish_into(other, branch, None)

    # Maintenance, evolution and consumers

    @rule(upkeep=UPKEEP, trouble=st.none() | st.tuples(st.just("race"), WRITES))
    def maintain(self, upkeep, trouble):
        action, branch = upkeep[0], upkeep[1] if upkeep[1] in self.writes else MAIN
        rewrites = {
            "compact": lambda: self.table.compact(branch=branch),
            "sort": lambda: self.table.compact(strategy="sort", sort_by=["v desc"], branch=branch),
            "rewrite_manifests": lambda: self.table.rewrite_manifests(branch=branch),
        }
        if rewrite := rewrites.get(action.removesuffix(" and expire")):
            self.perform(branch, rewrite, lambda: self.settle(branch, self.writes[branch]), trouble)
        if "expire" in action:
            self.expiries, self.keyed = self.expiries + 1, []
            self.perform(MAIN, lambda: self.table.expire_snapshots(NOW), self.keyed.clear, trouble)
            self.ledger.compact()
            self.ledger.expire_snapshots(NOW)

    @rule()
    def remove_orphans(self):
        assert self.may_have_orphans or not unreferenced_files(self.table)
        assert self.may_have_orphans or not self.table.remove_orphan_files(NOW, allow_recent=True).changed
        self.table.remove_orphan_files(NOW, allow_recent=True)
        self.may_have_orphans, self.checked = False, set()

    @rule(change=st.sampled_from(["column", "column", "widen", "upgrade", "sort"]) | st.sampled_from(list(SPECS)))
    def evolve(self, change):
        if change == "column":
            new, (own, old) = f"x{next(self.serial)}", next(iter(self.extra.items()), (None, None))
            if old and int(new[1:]) % 2:
                self.table.rename_column(old, new)
                self.extra = {own: new}
            elif old:
                self.table.drop_column(old)
                self.extra = {}
            else:
                self.table.add_column(new, "long")
                self.extra = {new: new}
        elif change == "widen":
            self.table.widen_column("k", "long")
        elif change == "upgrade":
            self.table.upgrade_format(min(3, self.table.format_version + 1))
        elif change == "sort":
            self.table.set_sort_order(["g desc", "k"])
        else:
            self.spec = change
            self.table.set_partitioning(change)
        self.checked = set()

    @precondition(lambda self: self.heads[MAIN])
    @rule(limit=st.sampled_from([None, 1]))
    def consume(self, limit):
        """The ledger sums to the table: +1 for an inserted row and -1 for a deleted one."""
        consumer = self.table.consumer("ledger", into=self.ledger, reads="changelog", max_rows=limit)
        states = [serials(rows) for rows in itertools.accumulate(self.writes[MAIN], lambda r, w: w(r), initial=Rows())]
        while True:
            try:
                batch, write = consumer.poll(), self.ledger.append
            except ConsumerGap:
                assert consumer.watermark not in self.history_of(MAIN)
                assert consumer.watermark in metadata_of(self.table).snapshots, "only a rollback may cause a gap"
                batch, write = consumer.poll(full_refresh=True), self.ledger.overwrite
            if batch is None:
                break
            changes = batch.to_arrow().to_pylist()
            write(
                [{"v": r["v"], "weight": 1 if r["_change_type"] == "INSERT" else -1} for r in changes], consumed=batch
            )
            assert self.ledger_totals() in states, "a batch has ended inside a transaction"
        assert self.ledger_totals() == states[-1]

    def ledger_totals(self):
        totals = Counter()
        for row in self.ledger.scan().to_arrow().to_pylist():
            totals[row["v"]] += row["weight"]
        return totals

    @invariant()
    def every_reader_sees_the_model(self):
        assert {name: self.head_of(name) for name in self.heads} == self.heads
        for name, writes in (self.writes | self.tags).items():
            if (seen := (name, self.head_of(name), len(writes), self.expiries)) not in self.checked:
                self.checked.add(seen)
                self.check(name, rows_after(writes))
                assert name in self.tags or self.table.checkpoint("c", branch=name).value == checkpoint_after(writes)
        if (seen := ("twin", self.twin.metadata_location, len(self.in_twin))) not in self.checked:
            self.checked.add(seen)
            held = [self.twin.scan(ref=name) for name in {MAIN, "x", "y"} & set(metadata_of(self.twin).refs)]
            counts = [serials(scan.to_arrow().to_pylist()) for scan in held]
            assert {pair for count in counts for pair in count.items()} == {(number, 1) for number in self.in_twin}

    def check(self, name, rows):
        scan, head = self.table.scan(ref=name), self.table.snapshot(ref=name)
        assert serials(scan.to_arrow().to_pylist()) == serials(rows)
        if name in self.tags:
            return
        expected = bag({n: r[n] for n in "kgv"} | {new: r.get(own) for own, new in self.extra.items()} for r in rows)
        assert bag(scan.to_arrow().to_pylist()) == expected
        if name == MAIN:
            assert bag(pyiceberg_rows(self.table).to_pylist()) == expected
        else:
            assert serials(pyiceberg_rows(self.table, snapshot_id=head.id).to_pylist()) == serials(rows)
        if head:
            tasks = scan.plan_files()
            assert head.count("total-data-files") == len(tasks) == len({task.path for task in tasks})
            assert head.count("total-records") == sum(task.record_count for task in tasks)
            if "first-row-id" in head.document:
                ids = self.table.scan(columns=["_row_id"], ref=name).to_arrow()["_row_id"].to_pylist()
                assert None not in ids and len(set(ids)) == len(ids)


SEED = os.environ.get("STATE_MACHINE_SEED")
SETTINGS = settings(
    max_examples=int(os.environ.get("STATE_MACHINE_EXAMPLES", 25)),
    stateful_step_count=30,
    derandomize=SEED is None,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestTables = (Tables if SEED is None else seed(SEED)(Tables)).TestCase
TestTables.settings = SETTINGS


class TestLargeTables(TestTables):
    """The same histories, with manifests as columns and files encoded on threads."""

    def setUp(self):
        self.enterContext(manifests_as_columns())
        self.enterContext(mock.patch.object(parquet_threads, "_WORTH_THREADS_BYTES", 0))
