"""Following a table while it is written to."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.steps import write
from tests.support import NOW


def made(catalog, data, name="db.t", **options):
    """The table, which the data's first load makes."""
    return write(catalog, {"table": name, **options}, data).table


def follow_while_written(connect, change, load, tables, seconds):
    """`change(cursor, number, chance)` is one transaction, which commits late. Two loaders race."""
    done, numbers = threading.Event(), itertools.count(1000)

    def writer(seed):
        chance, connection = random.Random(seed), connect()
        while not done.is_set():
            change(connection.cursor(), next(numbers), chance)
            time.sleep(chance.choice([0.005, 0.005, 0.01, 0.4]))
            connection.commit()
        connection.close()

    def loader():
        while not done.is_set():
            load()

    with ThreadPoolExecutor(5) as pool:
        jobs = [*(pool.submit(writer, seed) for seed in range(3)), pool.submit(loader), pool.submit(loader)]
        time.sleep(seconds)
        done.set()
        for job in jobs:
            job.result()
    for table in tables:
        table.compact()
        table.expire_snapshots(NOW)
    load()
