"""python -m benchmarks [--repeats N] [--no-spark] [PART ...]"""

import argparse
import contextlib
import os
import platform
import sys

import pyarrow as pa

from benchmarks import delta, ingest, lazy, merge, million, peers, profiles, refresh, scale, services
from benchmarks.chart import chart
from benchmarks.harness import FOLDER, OURS, PEER, duration, print_table, scratch_folder
from benchmarks.peers import BARE, Arena
from examples.spark_story import our_catalog, start_spark

OTHERS = (BARE, "DuckDB", "Polars", "Spark")
RACES = delta.RACES | peers.RACES
GROUPS = {"ingest": ["postgres", "poll"], "delta": list(delta.RACES)}
# The example's Spark is tuned to start quickly. This one gets its optimising compiler, and room.
SPARK_SETTINGS = {"spark.driver.extraJavaOptions": "", "spark.driver.memory": "8g", "spark.driver.maxResultSize": "0"}


def race(names, repeats, with_spark):
    with (
        scratch_folder() as folder,
        start_spark(folder, SPARK_SETTINGS) if with_spark else contextlib.nullcontext() as spark,
    ):
        arena = Arena(our_catalog(folder), folder, spark, repeats)
        rows = []
        for row in (row for name in names for row in RACES[name](arena)):
            print(f"measured: {row.work}: {row.seconds}", file=sys.stderr, flush=True)
            rows.append(row)
    lines = []
    for row in rows:
        verdict = f"{row.goal}x{'' if row.ratio >= row.goal else ', missed'}" if row.goal else ""
        others = [duration(row.seconds.get(name)) for name in OTHERS]
        times = [duration(row.seconds[OURS]), row.peer, duration(row.seconds[PEER])]
        lines.append([row.work, *times, f"**{row.ratio:.1f}x**", verdict, *others])
    print_table(["Work", "Ours", "Peer", "Its time", "Ratio", "Goal", "Bare pyarrow", *OTHERS[1:]], lines)
    (FOLDER / "performance.svg").write_text(chart(rows))


def main():
    parts = {
        "profile": lambda _: profiles.profile(),
        "backfill": services.backfill,
        "latency": services.latency,
        "tenfold": scale.tenfold,
        "million": million.million,
        "tables": lambda _: million.many_tables(),
        "year": lambda _: scale.year(),
        "memory": lambda _: scale.memory(),
        "merge": lambda _: merge.memory(),
        "refresh": refresh.one_more_day,
        "lazy": lambda _: lazy.bytes_read(),
        "postgres": ingest.from_postgres,
        "poll": ingest.poll,
    }
    os.environ["POLARS_ICEBERG_PLANNER"] = "pyiceberg"  # its other planner is a package of its own
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join([*RACES, *parts, *GROUPS])}; by default all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-spark", action="store_true")
    options = parser.parse_args()
    chosen = [part for name in options.parts for part in GROUPS.get(name, [name])] or [*RACES, *parts]
    if unknown := set(chosen) - {*RACES, *parts}:
        parser.error(f"no such part: {', '.join(unknown)}")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, pyarrow {pa.__version__}\n", flush=True)
    if races := [name for name in chosen if name in RACES]:
        race(races, options.repeats, not options.no_spark)
    for name in (name for name in chosen if name in parts):
        parts[name](options.repeats)


if __name__ == "__main__":
    main()
