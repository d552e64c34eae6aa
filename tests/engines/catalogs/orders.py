"""A table in PostgreSQL, and writers that fight over its few keys."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pyarrow as pa

from tests.support import duckdb_query, pyiceberg_rows, rows

MERGE = {"on": ["id"], "order_by": "_lsn", "delete_when": "_op = 'd'", "exclude": ["_op"]}
SETTINGS = "wal_level=logical", "deadlock_timeout=20ms"
COLUMNS = pa.schema(
    [
        pa.field("id", pa.int64(), False),
        pa.field("quantity", pa.int32(), False),
        ("price", pa.decimal128(9, 2)),
        ("note", pa.string()),
        ("doc", pa.string()),
    ]
)
SCHEMA = COLUMNS.append(pa.field("_lsn", pa.string()))

_INSERT = "INSERT INTO orders VALUES (%(id)s, %(number)s, %(number)s / 100.0, %(note)s, %(doc)s)"
_STATEMENTS = {
    _INSERT: 1,
    _INSERT + " ON CONFLICT DO NOTHING": 5,
    "UPDATE orders SET quantity = quantity + 1 WHERE id BETWEEN %(id)s AND %(id)s + 2": 5,
    "UPDATE orders SET note = %(note)s, price = NULL WHERE id = %(id)s": 2,
    "UPDATE orders SET doc = %(doc)s WHERE id = %(id)s": 2,
    "DELETE FROM orders WHERE id = %(id)s": 3,
}


def create_orders(database, identity):
    database.execute(
        f"""
        CREATE TABLE orders (id bigint PRIMARY KEY, quantity int NOT NULL, price numeric(9, 2), note text, doc text);
        ALTER TABLE orders ALTER doc SET STORAGE EXTERNAL, REPLICA IDENTITY {identity};
        INSERT INTO orders SELECT n, 0, n, 'first', repeat(md5(n::text), 100) FROM generate_series(0, 99, 2) n;
        CREATE PUBLICATION feed FOR TABLE orders
        """
    )


@contextlib.contextmanager
def writers(uri, identity, lead=40):
    """Three of them, until the block ends. Yields a function that waits for a number of transactions.

    They stay at most `lead` transactions ahead of those waited for, so a slow machine does not get more to merge.
    """
    # Without the whole old row, a new key's event has a large value only if the statement writes it again.
    new_key = "UPDATE orders SET id = %(other)s{} WHERE id = %(id)s".format(", doc = doc || ''" * (identity != "FULL"))
    stop, allowed, ended = threading.Event(), threading.Semaphore(lead), threading.Semaphore(0)

    def wait_for(count):
        for _ in range(count):
            assert ended.acquire(timeout=60)
            allowed.release()

    def turns():
        while allowed.acquire() and not stop.is_set():
            yield
            ended.release()

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(_write, uri, _STATEMENTS | {new_key: 2}, random.Random(n), turns()) for n in range(3)]
        try:
            yield wait_for
        finally:
            stop.set()
            allowed.release(len(jobs))
            for job in jobs:
                job.result()


def _write(uri, statements, rng, turns):
    lost = psycopg.errors.UniqueViolation, psycopg.errors.DeadlockDetected
    with psycopg.connect(uri, autocommit=True) as database:
        for _ in turns:
            with database.transaction(force_rollback=rng.random() < 0.2):
                for statement in rng.choices(list(statements), list(statements.values()), k=rng.randint(1, 5)):
                    values = {"id": rng.randrange(100), "other": rng.randrange(100), "number": rng.randrange(10_000)}
                    values["note"] = rng.choice([None, "", "café"])
                    values["doc"] = rng.choice([None, "short", *[rng.randbytes(1500).hex()] * 4])
                    with contextlib.suppress(*lost), database.transaction(force_rollback=rng.random() < 0.1):
                        database.execute(statement, values)
                    time.sleep(0.005)  # so that transactions overlap


def assert_mirrors(table, database):
    expected = database.execute("SELECT * FROM orders ORDER BY id").fetchall()
    assert expected
    assert rows(pyiceberg_rows(table), *COLUMNS.names) == expected
    assert rows(duckdb_query(table), *COLUMNS.names) == expected
