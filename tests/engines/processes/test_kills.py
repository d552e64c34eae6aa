"""Real processes, killed with SIGKILL at random moments and started again as an orchestrator would."""

import itertools
import random
import time
from collections import Counter
from datetime import UTC, datetime

import pyarrow as pa

from iceberg_orchestrate import HistoryExpired, Run, col, load_catalog
from iceberg_orchestrate.storage.cache import clear_caches
from tests.support import NOW, metadata_of, process_context, pyiceberg_rows, pyiceberg_table, rows, unreferenced_files

SCHEMA = pa.schema([("part", pa.int64()), ("key", pa.int64()), ("step", pa.int64())])


class Task:
    """Runs `work(catalog, step, first_attempt_at)` for step after step. A step counts once it has returned."""

    def __init__(self, catalog, work, pause=0):
        self.context, self.catalog, self.work, self.pause = process_context(), catalog, work, pause
        self.done, self.began, self.last = (self.context.RawValue(kind) for kind in "qdq")
        self.last.value = 10**9
        self.start()

    def start(self):
        receiver, sender = self.context.Pipe(duplex=False)
        self.process = self.context.Process(
            target=run_steps, args=(self.catalog, self.work, self.pause, self.done, self.began, self.last, sender)
        )
        self.process.start()
        sender.close()
        assert receiver.poll(120) and receiver.recv()

    def kill_and_restart(self):
        assert self.process.is_alive(), f"it ended by itself, with code {self.process.exitcode}"
        self.kill()
        self.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def finish(self):
        self.last.value = self.done.value + 2
        self.process.join(240)
        assert self.process.exitcode == 0
        return self.done.value


def run_steps(catalog, work, pause, done, began, last, ready):
    catalog.list_tables()
    ready.send(True)
    while done.value < last.value:
        retry_of = datetime.fromtimestamp(began.value, UTC) if began.value else None
        began.value = began.value or time.time()
        work(catalog, done.value, retry_of)
        done.value += 1
        began.value = 0
        time.sleep(pause)


def new_rows(step):
    return [{"part": (step + n) % 3, "key": step * 10 + n, "step": step} for n in range(3)]


def write_in_turn(catalog, step, first_attempt_at):
    table, run = catalog.table("db.t"), Run(str(step), first_attempt_at=first_attempt_at)
    if step % 5 == 2:
        table.upsert([row | {"step": step} for row in new_rows(step - 1)[:1] + new_rows(step)], on=["key"], run=run)
    elif step % 5 == 3 or (step and step % 5 == 0):  # a delete, and two steps later an older event of its key
        op, order = ("d", step) if step % 5 else ("u", step - 3)
        event = {"part": 0, "key": step * 10 - (9 if op == "d" else 29), "step": order, "op": op}
        table.merge([event, *new_rows(step)], ["key"], order_by="step", delete_when="op = 'd'", exclude="op", run=run)
    elif step % 5 == 4:
        table.overwrite(new_rows(step), (col("key") >= step * 10 - 8), run=run)
    else:
        table.append(new_rows(step), run=run)


def test_50_kills_lose_and_double_no_row(catalog):
    table, moments = catalog.create_table("db.t", SCHEMA, ["part"]), random.Random(1)
    task = Task(catalog, write_in_turn)
    try:
        for _ in range(50):
            time.sleep(moments.uniform(0, 0.25))
            task.kill_and_restart()
            keys = rows(table, "key")
            assert len(keys) == len(set(keys))
        steps = task.finish()
    finally:
        task.kill()
    expected = {}
    for step in range(steps):
        expected |= {row["key"]: row for row in new_rows(step)}
        if step % 5 == 2:
            expected[step * 10 - 10]["step"] = step
        if step % 5 == 3:
            del expected[step * 10 - 9]
        if step % 5 == 4:
            del expected[step * 10 - 8]
    assert rows(pyiceberg_rows(table)) == rows(pa.Table.from_pylist(list(expected.values())))
    assert [s.summary["orchestrate.run-id"] for s in metadata_of(table).snapshots.values()] == list(
        map(str, range(steps))
    )
    assert unreferenced_files(table), "no kill fell inside a write"


def append_as(writer, catalog, step, first_attempt_at):
    table, batch = catalog.table("db.source"), new_rows(writer * 10**6 + step)
    try:
        table.append(batch, run=Run(str(step), job=str(writer), first_attempt_at=first_attempt_at))
    except HistoryExpired:  # do as the error says: look, and write only what is missing
        if not table._handle.read(lambda _: table.scan(col("key") == batch[0]["key"]).count()):
            table.append(batch, run=Run(f"{step} again", job=str(writer)))


def first_writer(*arguments):
    append_as(1, *arguments)


def second_writer(*arguments):
    append_as(2, *arguments)


def upserter(catalog, step, _):
    catalog.table("db.source").upsert(
        [{"part": step % 3, "key": step % 7, "step": step}], on=["key"], run=Run(str(step))
    )


def totals(source_rows):
    summed = source_rows.group_by("part").aggregate([("key", "count"), ("step", "sum")])
    return summed.select(["part", "key_count", "step_sum"]).rename_columns(SCHEMA.names)


def consumer(catalog, *_):
    target = catalog.table("db.totals")
    if batch := catalog.table("db.source").consumer("totals", into=target, reads="partitions").poll():
        target.overwrite(totals(batch.to_arrow()), batch.where, consumed=batch)


def maintenance(catalog, step, _):
    for name in ("db.source", "db.totals"):
        table = catalog.table(name)
        table.compact()
        table.rewrite_manifests()
        if step % 4 == 1 and table.snapshot():
            table.create_tag(f"step {step}", replace=True)
        table.expire_snapshots(NOW)


def test_a_soak_with_zero_retention_and_random_kills(catalog):
    source = catalog.create_table("db.source", SCHEMA, ["part"])
    target = catalog.create_table("db.totals", SCHEMA)
    tasks, chance = [], random.Random(2)
    try:
        tasks += (Task(catalog, work, 0.05) for work in (first_writer, second_writer, upserter, consumer, maintenance))
        for kills in itertools.count():
            if kills >= 40 and min(task.done.value for task in tasks) >= 10:
                break
            assert kills < 200, f"some task is starved: {[task.done.value for task in tasks]}"
            time.sleep(chance.uniform(0.2, 1))
            chance.choice(tasks).kill_and_restart()
        for task in tasks:
            task.last.value = task.done.value + 2
        first, second, upserts, _, _ = [task.finish() for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    consumer(load_catalog())
    clear_caches()

    expected = [
        row for writer, steps in ((1, first), (2, second)) for n in range(steps) for row in new_rows(writer * 10**6 + n)
    ]
    expected += [{"part": step % 3, "key": step % 7, "step": step} for step in range(upserts)[-7:]]
    assert Counter(rows(pyiceberg_rows(source))) == Counter(tuple(row.values()) for row in expected)
    assert rows(pyiceberg_rows(target)) == rows(totals(pa.Table.from_pylist(expected)))
    for table in (source, target):
        theirs = pyiceberg_table(table)
        assert len(theirs.refs()) > 1
        for snapshot in theirs.snapshots():
            assert theirs.scan(snapshot_id=snapshot.snapshot_id).to_arrow().num_rows == int(
                snapshot.summary["total-records"]
            )
        table.expire_snapshots(NOW)
        table.remove_orphan_files(NOW, allow_recent=True)
        assert not unreferenced_files(table)
        assert rows(pyiceberg_rows(table)) == rows(table)
    print(f"{kills} kills; steps: {[task.done.value for task in tasks]}")
