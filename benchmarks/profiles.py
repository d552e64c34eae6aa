"""Where the time goes in the kinds of work that come closest to Arrow's own speed."""

import cProfile
import itertools
import pstats
from pathlib import Path

import pyarrow as pa

from benchmarks.contenders import KEY
from benchmarks.delta import VECTORS, scattered_upsert
from benchmarks.harness import duration, print_table, scratch_catalog

LEAST_SHARE = 0.04


def largest_costs(work):
    """On one thread, so that the profiler sees all of it. Time inside Arrow goes to the function that calls it."""
    cores, profiler = pa.cpu_count(), cProfile.Profile()
    pa.set_cpu_count(1)
    try:
        profiler.runcall(work)
    finally:
        pa.set_cpu_count(cores)
    stats = pstats.Stats(profiler)
    own = {
        f"`{'/'.join(Path(path).parts[-2:])}` {name}" if line else f"`{name}`": seconds
        for (path, line, name), (_, _, seconds, _, _) in stats.stats.items()
    }
    notable = [name for name in sorted(own, key=own.get, reverse=True) if own[name] > LEAST_SHARE * stats.total_tt]
    return duration(stats.total_tt), ", ".join(f"{name} {own[name] / stats.total_tt:.0%}" for name in notable)


def profile():
    parts, changed = scattered_upsert()
    rows = pa.concat_tables(parts).combine_chunks()
    with scratch_catalog() as catalog:
        large, copied, compacted = (catalog.create_table(f"db.{name}", rows.schema) for name in "abc")
        vectors = catalog.create_table("db.vectors", rows.schema, **VECTORS)
        daily = catalog.create_table("db.daily", rows.schema, ["day(l_shipdate)"])
        for table, part in itertools.product((copied, vectors), parts):
            table.append(part)
        for start in range(0, 10**6, 5000):
            compacted.append(rows.slice(start, 5000))
        work = {
            "Append 1.5M rows": lambda: large.append(rows),
            "Scan those rows": lambda: large.scan().to_arrow(),
            "Upsert 15,000 scattered keys": lambda: copied.upsert(changed, on=KEY),
            "The same, with deletion vectors": lambda: vectors.upsert(changed, on=KEY),
            "Compact 200 files": compacted.compact,
            "Append 1M rows into 2,526 partitions": lambda: daily.append(rows.slice(0, 10**6)),
        }
        lines = [[name, *largest_costs(each)] for name, each in work.items()]
    print_table(["Work", "On one core", "Largest shares"], lines)
