"""Where the time goes in the kinds of work that come closest to Arrow's own speed."""

import cProfile
import pstats
from pathlib import Path

import pyarrow as pa

from benchmarks.harness import duration, lineitem, print_table, scratch_catalog
from benchmarks.peers import KEY, upsert_rows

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
    base, rows = upsert_rows()
    with scratch_catalog() as catalog:
        large, small = (catalog.create_table(name, base.schema) for name in ("db.large", "db.small"))
        daily = catalog.create_table("db.daily", base.schema, ["day(l_shipdate)"])
        large.append(lineitem())
        small.append(base)
        for _ in range(2):
            large.scan().to_arrow()
        lines = [
            ["Scan 3M rows", *largest_costs(large.scan().to_arrow)],
            ["Upsert 1,000 rows into 200,000", *largest_costs(lambda: small.upsert(rows, on=KEY))],
            ["Append 1M rows into 2,526 partitions", *largest_costs(lambda: daily.append(lineitem().slice(0, 10**6)))],
        ]
    print_table(["Work", "On one core", "Largest shares"], lines)
