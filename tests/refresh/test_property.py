"""After any history of its sources, a refreshed table equals DuckDB's answer from nothing.

REFRESH_SEEDS makes a longer run, and `-s` shows the share of refreshes that were incremental.
"""

import itertools
import os
import random
from collections import Counter

import duckdb
import pytest

from tests.refresh.drawing import FROMS, SCHEMAS, SELECTS, WHERES, new_rows, query_of
from tests.support import NOW, metadata_of, pyiceberg_rows

PARAMETERS = {"skip": 5}


def bag(table):
    return Counter(tuple(row.items()) for row in table.to_pylist())


class World:
    def __init__(self, catalog, seed):
        self.catalog, self.chance, self.serial = catalog, random.Random(seed), itertools.count(1)
        self.judge, self.queries = duckdb.connect(), {}
        self.judge.execute("create schema s")
        vectors = dict.fromkeys([f"write.{kind}.mode" for kind in ("delete", "update", "merge")], "merge-on-read")
        for name, schema in SCHEMAS.items():
            parts = ["day"] if "day" in schema.names and self.chance.random() < 0.5 else []
            catalog.create_table(name, schema, parts, properties=vectors, format_version=self.chance.choice([2, 3]))
            self.append(name)

    def append(self, name):
        table = self.catalog.table(name)
        table.append(new_rows(self.chance, name, self.serial, table.scan().to_arrow().column(0).to_pylist()))

    def delete(self, name):
        self.catalog.table(name).delete(f"customer = {self.chance.randrange(6)}")

    def update(self, name):
        values = (
            {"region": self.chance.choice(["n", None])}
            if name == "s.customers"
            else {"day": self.chance.choice([0, None])}
        )
        self.catalog.table(name).update(values, f"customer >= {self.chance.randrange(6)}")

    def maintain(self, name):
        for table in map(self.catalog.table, [name, *self.queries]):
            table.compact()
            table.expire_snapshots(NOW)

    def roll_back(self, name):
        table = self.catalog.table(name)
        if (parent := table.snapshot().parent_id) in metadata_of(table).snapshots:
            table.rollback(parent)

    def erase(self, name):
        self.catalog.table(name).erase(f"customer = {self.chance.randrange(6)}", force=True)

    def meddle(self, _):
        name = self.chance.choice(sorted(self.queries))
        self.roll_back(name) if self.chance.random() < 0.5 else self.catalog.table(name).delete("true")

    def refresh(self):
        """Yields each table's name and result."""
        for name in SCHEMAS:
            self.judge.register("given", self.catalog.table(name).scan().to_arrow())
            self.judge.execute(f"create or replace table {name} as from given")
        for name, (text, on) in self.queries.items():
            result = self.catalog.refresh(name, text, on=on, parameters=PARAMETERS)
            expected = self.judge.execute(text, PARAMETERS if "$" in text else {}).to_arrow_table()
            assert bag(self.catalog.table(name).scan().to_arrow()) == bag(expected), (text, result)
            assert "could not be computed" not in result.reason, (text, result)
            yield name, result


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


CHANGES = [*["append"] * 14, *["delete", "update"] * 5, "maintain", "maintain", "roll_back", "erase", "meddle"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("REFRESH_SEEDS", 1))))
def test_the_table_equals_its_query_after_every_step(catalog, seed):
    world, strategies = World(catalog, seed), Counter()
    chance = world.chance
    for number in range(5):
        # The first eight can be incremental, and are drawn more often.
        drawn = chance.choice([*FROMS, *list(FROMS)[:8]]), chance.choice(sorted(SELECTS)), chance.choice(WHERES)
        world.queries[f"t.q{number}"] = query_of(*drawn)
    list(world.refresh())
    for _ in range(8):
        for change in chance.choices(CHANGES, k=chance.choice([1, 1, 2, 4])):
            getattr(world, change)(chance.choice(["s.orders", *SCHEMAS]))
        strategies.update(result.strategy for _, result in world.refresh())
    print(f"\nseed {seed}: {dict(strategies)}")
    for table in map(catalog.table, world.queries):
        assert bag(pyiceberg_rows(table)) == bag(table.scan().to_arrow())


@pytest.mark.parametrize(
    ("source", "select", "change", "words"),
    [
        ("table", "projection", "append s.orders", "ran on the new ones"),
        ("union all", "projection", "append s.returns", "ran on the new ones"),
        ("left join", "projection", "append s.orders", "ran on the new ones"),
        ("union all", "sums", "append s.orders", "combined"),
        ("cte", "total", "append s.orders", "combined"),
        ("table", "any group by", "append s.orders", "Only the keys"),
        ("inner join", "having", "delete s.orders", "Only the keys"),
        ("left join on", "keyed", "append s.customers", "Only the keys"),
        ("two left joins", "sums", "update s.customers", "Only the keys"),
        ("self join", "distinct", "update s.orders", "Only the keys"),
        ("table", "window", "update s.orders", "Only the keys"),
    ],
)
def test_each_plain_shape_is_incremental(catalog, source, select, change, words):
    world = World(catalog, 1)
    world.queries["t.q"] = query_of(source, select)
    list(world.refresh())
    action, name = change.split()
    before = catalog.table(name).snapshot()
    while catalog.table(name).snapshot() == before:
        getattr(world, action)(name)
    ((_, result),) = world.refresh()
    assert result.strategy == "incremental" and words in result.reason
