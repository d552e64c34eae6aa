"""Every kind of commit, each safe to run again, and a table to run them on."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from iceberg_orchestrate import Run
from iceberg_orchestrate.api.catalog import Catalog
from iceberg_orchestrate.steps.step import Step
from iceberg_orchestrate.storage.cache import clear_caches
from iceberg_orchestrate.storage.locations import local_path
from tests.steps import output
from tests.support import NOW, metadata_of, rows

SCHEMA = pa.schema([("day", pa.int64()), ("n", pa.int64())])
RUN = Run("the same on every try")
STAGING = Run("staging")
ATTEMPTS = Run("attempts")
NEW = [{"day": 1, "n": 1}, {"day": 3, "n": 9}]
FEED = {"on": ["n"], "order_by": "day", "delete_when": "op = 'd'", "exclude": ["op"]}
# An update, and deletes of a key that has a row and of one that has none yet.
EVENTS = [{"day": 3, "n": 2, "op": "u"}, {"day": 3, "n": 1, "op": "d"}, {"day": 3, "n": 9, "op": "d"}]
MERGES = {"merge": FEED, "merge_with_history": FEED | {"history": True, "evolve_schema": True}}


def consume(catalog, table):
    if batch := catalog.load_table("db.source").consumer("copy", into=table).poll():
        table.append(batch, run=RUN, consumed=batch)


def transact(_, table):
    with table.transaction(run=RUN) as changes:
        changes.add_column("extra", "string")
        changes.delete("n = 1")
        changes.append([{"day": 3, "n": 9, "extra": "x"}])


def audit_beside_a_rival(_, table):
    """The rival's write during the first audit means a second one, and a second rewrite."""

    def check(staged):
        table.delete("n = 2", run=Run("rival"))

    table.delete("n = 1", run=RUN, audit=check)


def next_page(_, table):
    mark = table.checkpoint("api")
    if mark.value is None:
        table.append(NEW, consumed=mark.advanced_to({"page": 1}))


def two_tables(catalog, _, **options):
    with catalog.transaction(**options) as change:
        change.table("db.source").append([{"day": 8, "n": 8}])
        change.table("db.t").overwrite(NEW, "n = 1 or day = 3")


def two_audited_tables_and_a_checkpoint(catalog, table):
    mark = table.checkpoint("api")
    if mark.value is None:
        two_tables(catalog, table, consumed=mark.advanced_to(1), audit=lambda _: True)


def retake(catalog, _):
    """Takes back the write that `prepare` made, and makes another."""
    outputs = [output(catalog, name, "upsert", ["n"], run=ATTEMPTS) for name in ("db.source", "db.never_reached")]
    Step(lambda: outputs, commits_together=False).commit([(outputs[0], [{"day": 2, "n": 2}])], after="retry")


def on_a_plain_catalog(catalog, _):
    """The audit has no branch, and the write key goes into the ledger."""
    backend = catalog._backend
    plain = type(backend)(
        backend.name, backend.properties | {"orchestrate.refs": "false", "orchestrate.history": "false"}
    )
    Catalog(plain).table("db.t").upsert([{"day": 3, "n": 1}], on=["n"], run=RUN, audit=lambda _: True)


def given_files(table):
    """A failed try that deleted one would leave the next without its rows."""
    return Path(local_path(table.location)).parents[1] / "given"


def undo(_, table):
    if table.snapshot().summary.get("orchestrate.run-id") == "last":
        table.undo("last")


OPERATIONS = {
    "create": lambda c, _: c.create_table("new.t", SCHEMA, exist_ok=True).append(NEW, run=RUN),
    "append": lambda _, t: t.append(NEW, run=RUN),
    "add_files": lambda _, t: t.add_files(given_files(t), run=RUN),
    "evolve": lambda _, t: t.append([{"day": 1, "n": 7, "extra": "x"}], run=RUN, evolve_schema=True),
    "overwrite": lambda _, t: t.overwrite(NEW, "n = 1 or day = 3", run=RUN),
    "overwrite_partitions": lambda _, t: t.overwrite_partitions(NEW, run=RUN),
    "upsert": lambda _, t: t.upsert([{"day": 3, "n": 1}, {"day": 3, "n": 9}], on=["n"], run=RUN),
    **{name: lambda _, t, rules=rules: t.merge(EVENTS, run=RUN, **rules) for name, rules in MERGES.items()},
    "update": lambda _, t: t.update({"day": 3}, "n = 1", run=RUN),
    "delete": lambda _, t: t.delete("n = 1", run=RUN),
    "transaction": transact,
    "audit": lambda _, t: t.append(NEW[:1], run=RUN, audit=lambda _: True),
    "publish": lambda _, t: t.publish("staged"),
    "fast_forward": lambda _, t: t.publish("ahead"),
    "fold_tries": lambda _, t: t.publish("shared"),
    "restage": lambda _, t: t.append(NEW, run=replace(STAGING, generation=1), branch="staged"),
    "audit_beside_a_rival": audit_beside_a_rival,
    "on_a_plain_catalog": on_a_plain_catalog,
    "checkpoint": next_page,
    "two_tables": lambda c, t: two_tables(c, t, run=RUN),
    "two_audited_tables": two_audited_tables_and_a_checkpoint,
    "retake": retake,
    "replace_schema": lambda c, _: c.table("db.source").overwrite([{"n": "text"}], run=RUN, replace_schema=True),
    "undo": undo,
    "tag": lambda _, t: t.create_tag("last"),
    "consume": consume,
    "rollback": lambda _, t: t.rollback(t.snapshot(ref="first").id),
    "compact": lambda _, t: t.compact(run=RUN),
    "rewrite_manifests": lambda _, t: t.rewrite_manifests(run=RUN),
    "expire": lambda _, t: t.expire_snapshots(NOW),
    "remove_orphans": lambda _, t: t.remove_orphan_files(NOW, allow_recent=True),
}


def prepare(catalog):
    quick = {"commit.status-check.min-wait-ms": 0, "write.delete.mode": "merge-on-read"}
    table = catalog.create_table("db.t", SCHEMA, ["day"], properties=quick, format_version=3)
    table.append([{"day": 1, "n": 1}, {"day": 1, "n": 2}, {"day": 1, "n": 0}])
    table.create_tag("first")
    table.append([{"day": 4, "n": 5}], run=STAGING, branch="staged")
    table.append([{"day": 2, "n": 3}])
    table.overwrite([{"day": 1, "n": 4}], "n > 2", run=Run("last"))
    table.append([{"day": 5, "n": 6}], branch="ahead")
    table.append([{"day": 6, "n": 6}], branch="shared", run=Run("another"))
    for generation in range(2):
        table.overwrite([{"day": 7, "n": generation}], "day = 7", branch="shared", run=Run("x", generation=generation))
    Path(local_path(table.location), "data", "orphan.parquet").write_text("")
    given_files(table).mkdir()
    for index, row in enumerate(NEW):
        pq.write_table(pa.Table.from_pylist([row]), given_files(table) / f"{index}.parquet")
    catalog.create_table("db.source", SCHEMA, properties=quick).append(NEW)
    catalog.table("db.source").upsert([{"day": 9, "n": 9}], ["n"], run=ATTEMPTS)


def contents(catalog):
    """Reading every snapshot shows that no file that one needs is gone."""
    clear_caches()
    found = {}
    for name in catalog.list_tables():
        table = catalog.load_table(name)
        for snapshot_id in metadata_of(table).snapshots:
            table.scan(snapshot_id=snapshot_id).to_arrow()
        found |= {name: rows(table)} if table.snapshot() and not is_companion(name) else {}
    return found | {"staged": rows(catalog.load_table("db.t").scan(ref="staged"))}


def is_companion(name):
    """Its rows differ from try to try, and some never count. `remembers` shows whether the right ones do."""
    return "__state_" in name


def remembers(name, table):
    """After a merge, whether an event from before its delete still gives no current row. It may write."""
    if name not in MERGES:
        return True
    table.merge([{"day": 2, "n": 9, "op": "c"}], **MERGES[name])
    return rows(table.scan("n = 9")) == ([(2, 9, 2, 3)] if "history" in MERGES[name] else [])


def halfway(name, before):
    """What the rival's own commit leaves, in the one operation that has a rival."""
    return [before | {"db.t": [row for row in before["db.t"] if row[1] != 2]}] * (name == "audit_beside_a_rival")
