"""What `million` runs in new processes."""

import gc
import os
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa

from benchmarks.contenders import open_catalog

FIRST_DAY, FILES_PER_DAY = date(2000, 1, 1), 100
# For each, whether its cost may grow with the table.
OPERATIONS = {
    "Plan of one day": False,
    "Append": False,
    "Overwrite of one day": False,
    "Full plan": True,
    "Plan by statistics alone": True,
    "Health": True,
    "Compaction plan": True,
    "Expiry": True,
    "Orphan removal": True,
}


def large_table(operation, folder, name, count):
    """Each overwrite takes a day that still has its hundred files."""
    catalog = open_catalog(folder)
    day = FIRST_DAY + timedelta(10 + len(list(Path(folder).glob(f"{name}.*.overwritten"))))
    if operation in ("Append", "Overwrite of one day"):
        rows = pa.ipc.open_file(f"{folder}/rows.arrow").read_all()
        rows = rows.set_column(10, "l_shipdate", pa.repeat(FIRST_DAY if operation == "Append" else day, len(rows)))
    if operation == "Overwrite of one day":
        Path(folder, f"{name}.{day}.overwritten").touch()
    nearly_all = range(count * 9 // 10, count + 100)
    work, is_right = {
        "Plan of one day": (lambda t: len(t.scan(f"l_shipdate = '{day}'").plan_files()), lambda n: n == FILES_PER_DAY),
        "Append": (lambda t: t.append(rows).added_rows, lambda n: n == len(rows)),
        "Overwrite of one day": (
            lambda t: t.overwrite(rows, f"l_shipdate = '{day}'").deleted_rows,
            lambda n: n == FILES_PER_DAY * 1000,
        ),
        "Full plan": (lambda t: len(t.scan().plan_files()), lambda n: n in nearly_all),
        "Plan by statistics alone": (lambda t: len(t.scan("l_orderkey = 500500").plan_files()), lambda n: n == 1),
        "Health": (lambda t: t.health().compactable_files, lambda n: n in nearly_all),
        "Compaction plan": (
            lambda t: sum(len(group["paths"]) for unit in t.plan_compaction() for group in unit["groups"]),
            lambda n: n in nearly_all,
        ),
        "Expiry": (lambda t: t.expire_snapshots(timedelta(0)).deleted_files, lambda n: n > FILES_PER_DAY),
        "Orphan removal": (lambda t: t.remove_orphan_files().deleted_files, lambda n: n == 0),
    }[operation]

    def check(result):
        assert is_right(result), (operation, result)

    return lambda: work(catalog.load_table(name)), check


def touch_tables(folder, names):
    catalog = open_catalog(folder)

    def work():
        resident = {}
        for number, name in enumerate(names, 1):
            assert len(catalog.load_table(name).scan("l_orderkey = 500").plan_files()) == 1
            if number % (len(names) // 8) == 0:
                gc.collect()
                resident[number] = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident

    return work, dict
