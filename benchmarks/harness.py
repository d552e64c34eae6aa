"""Data, scratch catalogs, and timing contenders in turn."""

import contextlib
import functools
import gc
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from examples.spark_story import our_catalog

FOLDER = Path(__file__).parents[1] / ".bench"
OURS, PEER, WITHOUT_FAST = "ours", "peer", "ours without fast"


@dataclass
class Row:
    work: str
    goal: float | None
    seconds: dict
    peer: str = "PyIceberg"

    @property
    def ratio(self):
        return self.seconds[PEER] / self.seconds[OURS]


@functools.cache
def tpch(name):
    """A TPC-H table at scale 0.5."""
    path = FOLDER / f"{name}.parquet"
    if not path.exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([generator, "parquet", "-s", "0.5", "--tables", name, "--output-dir", FOLDER], check=True)
    rows = pq.read_table(path)
    plain = pa.schema((f.name, pa.string() if f.type == pa.string_view() else f.type) for f in rows.schema)
    return rows.cast(plain).combine_chunks()


def lineitem():
    """2,999,671 rows of 16 columns."""
    return tpch("lineitem")


@contextlib.contextmanager
def scratch_folder():
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        yield Path(folder)


@contextlib.contextmanager
def scratch_catalog():
    with scratch_folder() as folder:
        yield our_catalog(folder)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def digest(rows):
    """Enough of a table to tell a lost, doubled or changed row."""
    sums = (pc.sum(rows[name]).as_py() for name in ("l_orderkey", "l_quantity"))
    return rows.num_rows, *sums, pc.sum(pc.binary_length(rows["l_comment"])).as_py()


def in_turn(contenders, turns):
    """Median seconds by name. A contender sets itself up, and returns the work and a function from its result to a
    value. Only the work is timed, and every contender's value must be the same."""
    seconds, values = defaultdict(list), {}
    for turn in range(max(turns.values())):
        for name in (name for name in contenders if turn < turns[name]):
            work, check = contenders[name]()
            gc.collect()
            elapsed, result = timed(work)
            seconds[name].append(elapsed)
            values[name, turn] = check(result)
            del work, check, result
    if len(set(values.values())) > 1:
        raise AssertionError(f"The contenders disagree: {values}")
    return {name: statistics.median(times) for name, times in seconds.items()}


def duration(seconds):
    if seconds is None:
        return ""
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.2f} s"


def print_table(header, rows):
    print(
        "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]),
        "\n",
        flush=True,
    )
