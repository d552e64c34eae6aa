"""A folder that files land in, and what tables then hold, as PyIceberg reads them."""

import itertools
import os
import time

import pyarrow as pa

from tests.support import pyiceberg_rows, rows

SCHEMA = pa.schema({"id": pa.int64(), "amount": pa.int64(), "origin": pa.string()})


class Landing:
    def __init__(self, folder):
        self.folder, self.pattern, self._clock = folder, f"{folder}/**/*.csv", itertools.count(int(time.time()) - 9999)

    def put(self, name, *lines, header="id,amount"):
        """Each file is newer than the last, and old enough to be finished. A number stands for a good row."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{x},{x * 10}\n" if isinstance(x, int) else f"{x}\n" for x in (header, *lines)))
        os.utime(path, (moment := next(self._clock), moment))
        return str(path)


def ids(table):
    return judged(table, "id")


def judged(table, *columns):
    return rows(pyiceberg_rows(table), *columns)


def loaded(catalog, name="db.t"):
    return [(os.path.basename(f), n) for f, n in judged(catalog.table(f"{name}__files"), "file", "rows")]


def quarantined(catalog, name="db.t"):
    return [
        (os.path.basename(f), *rest)
        for f, *rest in judged(catalog.table(f"{name}__quarantine"), "file", "line", "text")
    ]
